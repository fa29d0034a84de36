"""The tensor cores' own instructions. Each lane names its part of the matrices, as PTX lays them out."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, values
from tl2triton.frontend.arrays import Pointer
from tl2triton.frontend.builder import current
from tl2triton.ir import build, dtypes
from tl2triton.ir.dtypes import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64, INT32, UINT32, DType
from tl2triton.ir.expr import Expr, Load, Space, Var
from tl2triton.ir.intrinsics import ROW_BITS, WARP, LoadMatrices, Mma, carrier
from tl2triton.ir.stmt import Intrinsic, Store
from tl2triton.language import storage, tables, threads

__all__ = ["mma_fill", "mma_store", "mma_store_index_map", "ptx_ldmatrix", "ptx_mma", "ptx_mma_sm70", "ptx_mma_sp"]

TYPES = {
    "fp16": FLOAT16,
    "bf16": BFLOAT16,
    "tf32": FLOAT32,
    "fp32": FLOAT32,
    "fp64": FLOAT64,
    "e4m3": E4M3,
    "e5m2": E5M2,
}
TYPES |= {name: dtypes.named(name) for name in ("int4", "uint4", "int8", "uint8", "int32")}
"""By the names that TileLang gives them in an instruction."""

_SHAPES = {
    4: ("8x32", "16x32", "16x64"),
    8: ("8x16", "16x16", "16x32"),
    16: ("16x8", "16x16"),
    32: ("16x4", "16x8"),
    64: ("8x4", "16x4", "16x8", "16x16"),
}
"""The rows and the depth of the dense products that PTX has, by the bits of an operand."""
_SPARSE_SHAPES = {8: ("16x32", "16x64"), 16: ("16x16", "16x32"), 32: ("16x8", "16x16")}


def start_of(operand: Any, offset: Any, what: str) -> Pointer:
    pointer = arrays.pointer(operand, what)
    moved = build.add(pointer.offset, build.mul(values.integer(offset, "an offset"), pointer.array.dtype.lanes))
    return Pointer(pointer.array, pointer.indices, moved).settled()


def _count(pointer: Pointer, bits: int) -> int:
    count, rest = divmod(bits, pointer.array.buffer.dtype.bits)
    if rest:
        raise CompileError(f"{bits} bits are not a whole number of the elements of {pointer.array.name}")
    return count


def _elements(pointer: Pointer, bits: int) -> list[Load]:
    return [pointer.element(n) for n in range(_count(pointer, bits))]


def registers(operand: Any, offset: Any, bits: int, what: str) -> list[Load]:
    """The elements of a thread's array, or of its part of a fragment, that fill some bits, from an offset on."""
    pointer = start_of(operand, offset, what)
    buffer = pointer.array.buffer
    if buffer.space is Space.FRAGMENT:
        return storage.registers_of(pointer.array).elements(pointer, _count(pointer, bits), what)
    if buffer.space is not Space.LOCAL:
        raise CompileError(
            f"{what} must be a thread's own registers, and {buffer.name} is not", hint="use T.alloc_local"
        )
    elements = _elements(pointer, bits)
    for index, extent in zip(elements[-1].indices, buffer.shape, strict=True):
        if current().scope.proves(build.binary("ge", index, extent)):
            raise CompileError(f"{what} takes {len(elements)} elements, which reach past the end of {buffer.name}")
    return elements


def check_written(operand: Any, sources: Sequence[Expr] | None) -> None:
    """For registers that get what lies at `sources` or, with None, values that may differ in any two threads."""
    array = arrays.pointer(operand, "a thread's registers").array
    if array.space is Space.FRAGMENT:
        storage.registers_of(array).check_copies_agree(sources)


def _run(op: Mma | LoadMatrices, args: Sequence[Expr], targets: Sequence[Load], dtype: DType) -> None:
    builder = current()
    if builder.launched().kernel.threads % WARP:
        raise CompileError(
            f"a tensor core's instruction needs whole warps, got {builder.launched().kernel.threads} threads"
        )
    outputs = tuple(
        Var(targets[0].buffer.name, dtype) for _ in range(len(targets) * targets[0].dtype.bits // dtype.bits)
    )
    builder.emit(Intrinsic(op, outputs, tuple(args)))
    for target, value in zip(targets, values.repacked(outputs, targets[0].dtype), strict=True):
        builder.emit(Store(target, value))


def ptx_ldmatrix(*args: Any, **named: Any) -> None:
    """(trans, num, row, registers): lane 8 m + r names row r of matrix m, and each lane gets a word of each matrix."""
    named.pop("dtype", None)
    if len(args) >= 7:  # TVM's order: (dtype, trans, num, type, registers, offset, row, offset)
        trans, num, _, local, local_offset, shared, shared_offset = args[-7:]
        args = trans, num, start_of(shared, shared_offset, "a row"), start_of(local, local_offset, "the registers")
    _load_matrices(*args, **named)


def _load_matrices(trans: Any, num: Any, src_access_ptr: Any, dst_access_ptr: Any) -> None:
    op = LoadMatrices(values.static(num, "num"), bool(values.static(trans, "trans")))
    row = start_of(src_access_ptr, 0, "the source of T.ptx_ldmatrix")
    if op.count not in (1, 2, 4) or row.array.space is not Space.SHARED:
        raise CompileError(f"T.ptx_ldmatrix loads 1, 2 or 4 matrices of shared memory, got {num} of {row.array.name}")
    targets = registers(dst_access_ptr, 0, 32 * op.count, "the destination of T.ptx_ldmatrix")
    check_written(dst_access_ptr, [row.element(0)])
    dtype = carrier(targets[0].dtype) if targets[0].dtype.bits <= 32 else UINT32
    is_used = current().scope.simplify(values.expr(threads.get_lane_idx() < 8 * op.count))
    parts = values.repacked(_elements(row, ROW_BITS), dtype)
    _run(op, [build.select(is_used, part, build.const(0, dtype)) for part in parts], targets, dtype)


def type_named(name: Any) -> DType:
    if str(name) in ("e2m1", "e2m3", "e3m2", "int1", "b1"):
        raise UnsupportedError(f"Hopper's tensor cores have no instruction for {name}", hint="convert it to 8 bits")
    return TYPES.get(str(name)) or values.dtype(name).element


def _instruction(shape: Any, layouts: Sequence[Any], kinds: Sequence[Any], saturate: Any, selector: int | None) -> Mma:
    found, (left, right, total) = re.fullmatch(r"m(\d+)n8k(\d+)", str(shape)), map(type_named, kinds)
    size, is_fp8 = "x".join(found.groups()) if found else "", left.is_float and left.bits == 8
    shapes = (_SHAPES if selector is None else _SPARSE_SHAPES).get(left.bits, ())
    totals = {FLOAT16: (FLOAT16, FLOAT32), FLOAT64: (FLOAT64,)}.get(left, (FLOAT32 if left.is_float else INT32,))
    is_alike = left is right or (left.bits == right.bits <= 8 and left.is_float == right.is_float)
    if not found or size not in shapes[-1 if is_fp8 else 0 :] or total not in (*totals, *[FLOAT16] * is_fp8):
        raise CompileError(f"PTX has no {'sparse ' * (selector is not None)}mma {shape} of {left} into {total}")
    if not is_alike or tuple(layouts) != ("row", "col"):
        raise CompileError(f'an mma takes a "row" A and a "col" B of one kind, got {layouts} and {left}, {right}')
    saturates = total is INT32 and bool(values.static(saturate, "saturate"))
    op = Mma(int(found[1]), int(found[2]), left, right, total, saturates, selector)
    if op.has_bad_selector:
        raise CompileError(f"a sparse mma {shape} of {left} has no selector {selector}")
    return op


def _multiply(op: Mma, operands: Sequence[Any], places: Sequence[Expr] = ()) -> None:
    args: list[Expr] = []
    for n, (dtype, count) in enumerate(zip((op.left, op.right, op.total), op.counts, strict=True)):
        held = registers(operands[2 * n], operands[2 * n + 1], count * dtype.bits, f"operand {'ABC'[n]} of an mma")
        args += values.repacked(held, carrier(dtype))
    check_written(operands[4], None)
    _run(op, (*args, *places), held, op.total)


def ptx_mma(
    dtype: Any,
    shape: Any,
    A_layout: Any,
    B_layout: Any,
    A_dtype: Any,
    B_dtype: Any,
    C_dtype: Any,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
    saturate: Any = False,
    operator: Any = None,
) -> None:
    """One `mma.sync` of a warp: C += A @ B, on the registers that start at the three offsets."""
    op = _instruction(shape, (A_layout, B_layout), (A_dtype, B_dtype, C_dtype), saturate, None)
    _multiply(op, (multiplicand_a, a_index, multiplicand_b, b_index, accumulator, c_index))


def ptx_mma_sp(
    dtype: Any,
    shape: Any,
    A_layout: Any,
    B_layout: Any,
    A_dtype: Any,
    B_dtype: Any,
    C_dtype: Any,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
    metadata: Any,
    meta_index: Any,
    sparse_selector: Any,
    saturate: Any = False,
) -> None:
    """`T.ptx_mma` with a 2:4 sparse A. The lanes that the selector picks have 32 bits of its places each."""
    selector = values.static(sparse_selector, "sparse_selector")
    op = _instruction(shape, (A_layout, B_layout), (A_dtype, B_dtype, C_dtype), saturate, selector)
    places = values.repacked(registers(metadata, meta_index, 32, "the metadata of an mma"), UINT32)
    _multiply(op, (multiplicand_a, a_index, multiplicand_b, b_index, accumulator, c_index), places)


def _quad_pair_lines(held: Sequence[Expr], runs_along_k: bool) -> Callable[[Any, int], Any]:
    """Element k of a row of A or a column of B. Lanes 4 q to 4 q + 3, and those 16 on, share one product."""
    first = threads.get_lane_idx() % 16 // 4 * 4

    @cache
    def fetched(position: int, lane: Expr) -> Any:
        return threads.shfl_sync(values.Value(held[position]), values.Value(lane)).astype("float32")

    def element(line: Any, k: int) -> Any:
        if runs_along_k:
            return fetched(k, tables.simplified(first + line // 4 * 16 + line % 4))
        options = [values.expr(fetched(n, tables.simplified(first + line // 4 * 16 + k))) for n in range(4)]
        chosen = options[0]
        for n in range(1, 4):
            chosen = build.select(values.expr(line % 4 == n), options[n], chosen)
        return values.Value(chosen)

    return element


def ptx_mma_sm70(
    shape: Any,
    A_layout: Any,
    B_layout: Any,
    A_dtype: Any,
    B_dtype: Any,
    C_dtype: Any,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
) -> None:
    """Volta's `mma.sync`: four products of 8 by 4 by 8. Later GPUs have no such unit, so it is made of shuffles."""
    left, right, total = map(type_named, (A_dtype, B_dtype, C_dtype))
    is_known = {left, right} == {FLOAT16} and total in (FLOAT16, FLOAT32) and {A_layout, B_layout} <= {"row", "col"}
    if shape != "m16n16k4" or not is_known:
        raise CompileError(f"Volta has no mma {shape} {A_layout} {B_layout} of {left} and {right} into {total}")
    a, b = (
        _quad_pair_lines(values.repacked(registers(*operand, 64, "an operand of an mma"), FLOAT16), runs_along_k)
        for operand, runs_along_k in (
            ((multiplicand_a, a_index), A_layout == "row"),
            ((multiplicand_b, b_index), B_layout == "col"),
        )
    )
    held = registers(accumulator, c_index, 8 * total.bits, "operand C of an mma")
    lane, sums = threads.get_lane_idx(), []
    check_written(accumulator, None)
    for n, old in enumerate(values.repacked(held, total)):
        row, column = (lane % 4, n) if total is FLOAT16 else (lane % 2 + (n & 2), lane % 4 // 2 * 2 + (n & 5))
        products = (a(lane // 16 * 4 + row, k) * b(column, k) for k in range(4))
        sums.append(current().snapshot(build.cast(values.expr(sum(products, values.Value(old))), total)))
    for target, value in zip(held, values.repacked(sums, held[0].dtype), strict=True):
        current().emit(Store(target, value))


def mma_fill(dtype: Any, local_size: Any, local_ptr: Any, offset: Any) -> None:
    """Sets `local_size` of a thread's registers to 0."""
    start = start_of(local_ptr, offset, "the operand of T.mma_fill")
    bits = values.static(local_size, "local_size") * start.array.buffer.dtype.bits
    for target in registers(start, 0, bits, "the operand of T.mma_fill"):
        values.store([target], 0)


def mma_store_index_map(thread_id: Any, local_id: Any) -> tuple[Any, Any]:
    """The row and the column of a lane's element of the result of two products side by side, which is 16 by 16."""
    return thread_id // 4 + local_id % 4 // 2 * 8, local_id // 4 * 8 + thread_id % 4 * 2 + local_id % 2


def mma_store(dtype: Any, m: Any, n: Any, dst_ptr: Any, src_ptr: Any, src_offset: Any, dst_stride: Any) -> None:
    """Writes a warp's result of 16 by 16 to rows that are `dst_stride` elements apart."""
    if (values.static(m, "m"), values.static(n, "n")) != (16, 16):
        raise CompileError(f"T.mma_store writes a result of 16 by 16, got {m} by {n}")
    source, target = start_of(src_ptr, src_offset, "the source of T.mma_store"), start_of(dst_ptr, 0, "its destination")
    for position, held in enumerate(registers(source, 0, 8 * source.array.buffer.dtype.bits, "T.mma_store")):
        row, column = mma_store_index_map(threads.get_lane_idx(), position)
        place = start_of(target, row * dst_stride + column, "its destination")
        values.store([place.element(0)], values.Value(held))
