"""Raw `wgmma`. An instruction is a `Gemm` on the tiles that its descriptors and registers denote."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import values
from tl2triton.frontend.arrays import Array, Pointer
from tl2triton.frontend.builder import current
from tl2triton.frontend.values import Value
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, UINT32, DType
from tl2triton.ir.expr import Space, Var
from tl2triton.ir.intrinsics import WARP, Mma
from tl2triton.ir.stmt import Gemm
from tl2triton.language import lane_layouts, memory, products, storage, tables, tensor_cores
from tl2triton.language.barriers import WARP_GROUP
from tl2triton.language.descriptors import Descriptor, Matrix
from tl2triton.language.wgmma_joins import Steps, join_groups

__all__ = ["ptx_wgmma_rs", "ptx_wgmma_sp_rs", "ptx_wgmma_sp_ss", "ptx_wgmma_ss", "wgmma_mma"]

ROWS = 64
wgmma_mma = products.wgmma_gemm

Place = Callable[[Any, Any], tuple[Any, Any]]
"""The row and the column of a lane's element in its warp's 16 rows."""


def _instruction(prefix: Any, kinds: Sequence[Any], selector: int | None) -> tuple[Mma, int]:
    """What each warp does for 8 columns, and the number of columns."""
    found, (left, right, total) = re.fullmatch(r"m64n(\d+)k(\d+)", str(prefix)), map(tensor_cores.type_named, kinds)
    columns, depth = map(int, found.groups()) if found else (0, 0)
    totals = (FLOAT32, *[FLOAT16] * (left is FLOAT16 or left.bits == 8)) if left.is_float else (INT32,)
    is_alike = left is right or (left.bits == right.bits == 8 and left.is_float == right.is_float)
    is_known = left.bits in ((8, 16, 32) if left.is_float else (8,)) and is_alike and total in totals
    if not is_known or columns not in range(8, 257, 8) or depth * left.bits != (256 if selector is None else 512):
        raise CompileError(f"PTX has no {'sparse ' * (selector is not None)}wgmma {prefix} of {left} into {total}")
    op = Mma(16, depth, left, right, total, selector=selector)
    if op.has_bad_selector:
        raise CompileError(f"a sparse wgmma of {left} has no selector {selector}")
    return op, columns


def warp_groups() -> list[int]:
    """The first thread of each warp group that comes here."""
    active = tables.active_threads()
    firsts = [thread for thread in active if thread % WARP_GROUP == 0]
    if active != [first + n for first in firsts for n in range(WARP_GROUP)]:
        raise CompileError(f"a wgmma needs whole warp groups, but {len(active)} threads reach this one")
    return firsts


@dataclass
class _Group:
    """One warp group's part in an instruction."""

    first: int
    is_known: bool = True
    """Whether its operands follow from the thread index and from what all threads share."""

    @property
    def thread(self) -> Value:
        return Value(current().launched().kernel.thread) - self.first

    def common(self, value: Any) -> Value:
        builder, own = current(), current().launched().kernel.thread
        node = builder.expanded(values.expr(value))
        found = {visit.substitute(node, {own: build.const(self.first + n)}) for n in range(WARP_GROUP)}
        if len(found) > 1:
            raise UnsupportedError("the threads of a warp group give this wgmma different offsets or flags")
        self.is_known &= tables.is_common(node, own)
        return Value(found.pop())

    def place(self, place: Place, position: Any, thread: Any = None) -> tuple[Any, Any]:
        thread = self.thread if thread is None else thread
        row, column = place(thread % WARP, position)
        return thread // WARP * 16 + row, column

    def in_fragment(self, held: Pointer, place: Place, columns: int, dtype: DType) -> Matrix | None:
        """The part of a fragment that the registers are, if that is a plain tile."""
        if held.array.space is not Space.FRAGMENT or held.array.rank < 2 or held.array.buffer.dtype is not dtype:
            return None
        registers = storage.registers_of(held.array)
        start = values.static(self.common(registers.thread() - self.thread), "a thread")
        slot = self.common(registers.slot(held))
        if not (slots := tables.possible(values.expr(slot))) or slots[-1] + columns // 2 > registers.slots:
            return None
        thread, position, firsts = np.ix_(range(WARP_GROUP), range(columns // 2), slots)
        steps = (*[0] * (held.array.rank - 2), *self.place(place, position, thread))
        for index, step in zip(registers.indices, steps, strict=True):
            if np.any(index(start + thread, firsts + position) != index(start, firsts) + step):
                return None
        *outer, top, left = (index(start, slot) for index in registers.indices)
        return Matrix(held.array, (ROWS, columns), lambda i, j: [*outer, top + i, left + j])

    def staged(self, held: Pointer, place: Place, columns: int, dtype: DType, what: str, unused: Any = False) -> Array:
        tile = memory.alloc_fragment((ROWS, columns), dtype.name)
        own = tensor_cores.registers(held, 0, columns // 2 * dtype.bits, what)
        for position, value in enumerate(values.repacked(own, dtype)):
            tile[self.place(place, position)] = Value(build.select(values.truth(unused), build.const(0, dtype), value))
        return tile

    def metadata(self, held: Pointer, op: Mma) -> Array:
        """As `T.gemm_sp` takes it."""
        (word,) = values.repacked(tensor_cores.registers(held, 0, 32, "the metadata of a wgmma"), UINT32)
        each = 4 if op.left.bits == 32 else 8
        tile, lane = memory.alloc_shared((ROWS, op.depth // 2 // each), "uint16"), self.thread % WARP
        for half, column in np.ndindex(2, tile.shape[1]):
            giver, bit = op.place_of_kept(half, column * each)
            with current().nested():
                current().guard(values.expr(lane % 4 == giver))
                tile[self.thread // WARP * 16 + half * 8 + lane // 4, column] = Value(word) >> bit & 0xFFFF
        return tile


def multiply(
    prefix: Any,
    kinds: Sequence[Any],
    a: tuple[Any, ...],
    b: tuple[Any, ...],
    c: tuple[Any, Any],
    scales: Sequence[Any],
    sparsity: tuple[Any, Any, Any] | None = None,
) -> None:
    """An operand is (descriptor, offset, whether it is K-major), or (registers, offset)."""
    builder, selector = current(), sparsity and values.static(sparsity[2], "sparse_selector")
    op, columns = _instruction(prefix, kinds, selector)
    kept, total = op.counts[0] * 2, tensor_cores.start_of(*c, "operand C of a wgmma")
    held = tensor_cores.start_of(a[0], a[1], "operand A of a wgmma") if len(a) == 2 else None
    signs = [values.static(build.cast(values.expr(scale), INT32), "a scale of a wgmma") for scale in scales[1:]]
    is_negated = (signs[0] > 0) != (signs[1] > 0)
    if is_negated and not op.left.is_float:
        raise CompileError("a wgmma of integers cannot negate an operand")
    if total.array.space is Space.FRAGMENT:
        storage.registers_of(total.array).check_copies_agree(None)
    of_total, axes = partial(lane_layouts.of_total, op), list[Var]()
    firsts = warp_groups()
    for first in firsts:
        group = _Group(first)
        with builder.nested():
            builder.guard(values.expr((group.thread >= 0) & (group.thread < WARP_GROUP)))
            right = Descriptor.of(b[0]).matrix(group.common, b[1], b[2], (columns, op.depth), op.right)
            if held is None:
                left: Array = Descriptor.of(a[0]).matrix(group.common, a[1], a[2], (ROWS, kept), op.left)
            else:
                left = group.in_fragment(held, op.of_left, kept, op.left) or group.staged(
                    held, op.of_left, kept, op.left, "operand A of a wgmma"
                )
            direct = group.in_fragment(total, of_total, columns, op.total)
            clear = group.common(build.unary("not", build.cast(values.expr(scales[0]), BOOL)))
            result = direct or group.staged(total, of_total, columns, op.total, "operand C of a wgmma", clear)
            options: dict[str, Any] = {"transpose_B": True, "clear_accum": clear}
            if sparsity:
                places = group.metadata(tensor_cores.start_of(*sparsity[:2], "the metadata of a wgmma"), op)
                products.gemm_sp(left, places, right, result, **options)
            else:
                is_in_place = direct and isinstance(left, Matrix)
                products.wgmma_gemm(left, right, result, wg_wait=-1 if is_in_place else 0, **options)
            made = builder.frames[-1].items[-1]
            assert isinstance(made, Gemm)
            storage.mark_raw(made.c.axes)
            axes += made.c.axes[:1] * group.is_known
            if is_negated:
                negated = replace(made.b, element=build.unary("neg", made.b.element))
                builder.frames[-1].items[-1] = replace(made, b=negated, pending=0, loc=made.loc)
            if not direct:
                own = tensor_cores.registers(total, 0, columns // 2 * op.total.bits, "operand C of a wgmma")
                sums = [values.expr(result[group.place(of_total, n)]) for n in range(columns // 2)]
                for target, value in zip(own, values.repacked(sums, own[0].dtype), strict=True):
                    values.store([target], Value(value))
    rewrites = builder.launched().rewrites
    if len(axes) == len(firsts) > 1 and tables.come_together():
        rewrites.append(partial(join_groups, axes))
    steps = next((x for x in rewrites if isinstance(x, Steps)), Steps())
    steps.axes.update(axes)
    rewrites[:] = [*(x for x in rewrites if x is not steps), steps]


def ptx_wgmma_ss(
    dtype: Any,
    wgmma_prefix: Any,
    a_is_k_major: Any,
    b_is_k_major: Any,
    a_dtype_abbrv: Any,
    b_dtype_abbrv: Any,
    accum_dtype_abbrv: Any,
    A_desc: Any,
    A_offset: Any,
    B_desc: Any,
    B_offset: Any,
    C_data: Any,
    C_offset: Any,
    scale_out: Any,
    scale_in_a: Any,
    scale_in_b: Any,
) -> None:
    """One `wgmma` of a warp group: C = A @ B + C * scale_out. A descriptor's offset counts 16 bytes."""
    kinds, scales = (a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv), (scale_out, scale_in_a, scale_in_b)
    a, b = (A_desc, A_offset, a_is_k_major), (B_desc, B_offset, b_is_k_major)
    multiply(wgmma_prefix, kinds, a, b, (C_data, C_offset), scales)


def ptx_wgmma_rs(
    dtype: Any,
    wgmma_prefix: Any,
    b_is_k_major: Any,
    a_dtype_abbrv: Any,
    b_dtype_abbrv: Any,
    accum_dtype_abbrv: Any,
    A_buf: Any,
    A_offset: Any,
    B_desc: Any,
    B_offset: Any,
    C_data: Any,
    C_offset: Any,
    scale_out: Any,
    scale_in_a: Any,
    scale_in_b: Any,
) -> None:
    """`T.ptx_wgmma_ss` with A in registers."""
    kinds, scales = (a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv), (scale_out, scale_in_a, scale_in_b)
    multiply(wgmma_prefix, kinds, (A_buf, A_offset), (B_desc, B_offset, b_is_k_major), (C_data, C_offset), scales)


def ptx_wgmma_sp_ss(dtype: Any, wgmma_prefix: Any, a_is_k_major: Any, b_is_k_major: Any, *args: Any) -> None:
    """`T.ptx_wgmma_ss` with a 2:4 sparse A. The metadata's registers, their offset and a selector follow A's offset."""
    kinds, a, sparsity, b, c, scales = _sparse_arguments(args)
    multiply(wgmma_prefix, kinds, (*a, a_is_k_major), (*b, b_is_k_major), c, scales, sparsity)


def ptx_wgmma_sp_rs(dtype: Any, wgmma_prefix: Any, b_is_k_major: Any, *args: Any) -> None:
    """`T.ptx_wgmma_sp_ss` with A in registers."""
    kinds, a, sparsity, b, c, scales = _sparse_arguments(args)
    multiply(wgmma_prefix, kinds, a, (*b, b_is_k_major), c, scales, sparsity)


def _sparse_arguments(args: tuple[Any, ...]) -> list[Any]:
    if len(args) != 15:
        raise CompileError(f"a sparse wgmma takes 15 arguments from its three types on, got {len(args)}")
    return [args[:3], args[3:5], args[5:8], args[8:10], args[10:12], args[12:]]
