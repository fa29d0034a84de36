"""Calls into CUDA C, and kernels that are written in it."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tl2triton import limits
from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, lazy, values
from tl2triton.frontend.arrays import Array, Barrier, Pointer
from tl2triton.frontend.builder import current
from tl2triton.ir import build
from tl2triton.ir.dtypes import INT32, INT64, UINT64
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tl2triton.ir.intrinsics import CArray, CFunction, CPointer, CValue, carrier
from tl2triton.ir.stmt import Intrinsic, Store
from tl2triton.language import c_sources, launch, memory, storage

__all__ = ["CUDASourceCodeKernel"]

_NAME = re.compile(r"(::)?[A-Za-z_]\w*(::\w+)*(<[^;{}#\n]*>(::\w+)*)*", re.ASCII)
_ENTRY = re.compile(r"__global__[^;{]*?\b(?!__)(\w+)\s*\(")
_ANYWHERE = Buffer("memory", INT32, (), Space.POINTER)
"""What a bare address leads to."""


@dataclass
class _Window:
    """The elements of a local array that a call may reach, counted from the one that moves with its first pointer."""

    root: Buffer
    base: Expr
    offsets: range

    @staticmethod
    def round(pointer: Pointer) -> _Window:
        root, scope = pointer.array.buffer.root, current().scope
        form = scope.expanded(scope.linear(_first_bit(pointer)))
        whole, rest = (form - form.offset).divmod(max(root.dtype.bits, 8))
        base = build.const(0) if rest.terms else build.mul(whole.expr(INT32), max(8 // root.dtype.bits, 1))
        base, (low, high) = current().settled(base), scope.bounds(base)
        # The constant part of the offset may bring a base back from outside the array.
        shift = form.offset // root.dtype.bits
        offsets = range(-min(high, root.count - shift), root.count - max(low, -shift))
        if len(offsets) > limits.MAX_C_ELEMENTS:
            message = f"a call into C takes at most {limits.MAX_C_ELEMENTS} elements of a local array"
            raise UnsupportedError(f"{message}, and {root.name} has {root.count}", hint="keep it in shared memory")
        each = max(8 // root.dtype.bits, 1)
        return _Window(root, base, range(offsets.start // each * each, -(-offsets.stop // each) * each))

    def elements(self) -> Iterator[tuple[Load, Expr]]:
        """Each, and whether it is inside the array."""
        scope = current().scope
        for offset in self.offsets:
            index = build.add(self.base, offset)
            tests = build.binary("ge", index, 0), build.binary("lt", index, self.root.count)
            element = build.load(self.root, build.unflatten(index, self.root.shape) if self.root.shape else ())
            yield element, build.all_of(test for test in tests if not scope.proves(test))


def _first_bit(pointer: Pointer) -> Expr:
    element = pointer.element(0)
    position = build.flatten(element.indices, build.strides_of(element.buffer))
    return build.mul(build.cast(position, INT32), element.dtype.bits)


def _carried(parts: Sequence[Expr]) -> tuple[Expr, ...]:
    """The elements of an array as an intrinsic takes them."""
    return values.repacked(parts, carrier(parts[0].dtype))


class _Call:
    """Collects the operands of one call, and where its outputs go."""

    def __init__(self, operands: Sequence[Any]) -> None:
        self.windows: dict[Buffer, _Window] = {}
        self.args: list[Expr] = []
        self.lvalues: list[Load] = []
        self.reached: dict[Buffer, Expr] = {}
        self.fragments: dict[Buffer, tuple[Array, list[Load]]] = {}
        self.arguments = tuple(map(self._argument, operands))

    def _argument(self, operand: Any) -> CValue | CPointer | str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Array | Pointer | Barrier):
            return self._pointer(operand)
        parts = values.parts_of(operand)
        first = parts[0]
        if first in current().addresses:
            self._reach(first, _ANYWHERE)
            return CPointer(None)
        if first.dtype.bits < 8:
            raise UnsupportedError(f"C has no value of type {first.dtype}", hint="convert it with T.cast")
        self.args += (build.reinterpret(part, carrier(part.dtype)) if part.dtype.is_float else part for part in parts)
        is_lvalue = len(parts) == 1 and isinstance(first, Load) and first.buffer.space is Space.LOCAL
        self.lvalues += [Load(x.buffer, tuple(map(current().settled, x.indices))) for x in first.loads[-1:] * is_lvalue]
        return CValue(first.dtype, len(parts), is_lvalue)

    def _pointer(self, operand: Array | Pointer | Barrier) -> CPointer:
        pointer = arrays.pointer(operand, "an argument of a call into C")
        buffer, lanes = pointer.array.buffer, pointer.array.dtype.lanes
        if buffer.space is Space.BARRIER:
            self.args.append(Op("address", (Load(buffer, (build.add(pointer.indices[0], pointer.offset),)),), INT64))
            return CPointer(UINT64, space="shared")
        if buffer.space is Space.FRAGMENT:
            return self._pointer(self._in_array(pointer))
        if buffer.space is Space.LOCAL:
            if buffer.root not in self.windows:
                self.windows[buffer.root] = _Window.round(pointer)
            window = self.windows[buffer.root]
            bits = current().scope.linear(
                build.sub(_first_bit(pointer), build.mul(window.base, window.root.dtype.bits))
            )
            self.args.append(build.binary("floordiv", current().scope.expanded(bits).expr(INT32), 8))
            return CPointer(buffer.dtype, lanes, "local", list(self.windows).index(buffer.root))
        if buffer.on_chip and buffer.root.dtype.bits < 8:
            message = f"{buffer.name} is 4-bit shared memory, which has no address that C could use"
            raise UnsupportedError(message, hint="pass its elements, or keep them in shared bytes")
        self._reach(Op("address", (pointer.element(0),), INT64), buffer)
        return CPointer(buffer.dtype, lanes, "shared" if buffer.on_chip else "global")

    def _in_array(self, pointer: Pointer) -> Pointer:
        """The same place in a copy of the thread's registers of a fragment."""
        array = pointer.array
        if current().in_parallel or not storage.layout_of(array):
            hint = "pass its elements, copy them to T.alloc_local, or annotate its layout and call outside T.Parallel"
            raise UnsupportedError(f"{array.name} is a fragment, which has no address that C could use here", hint=hint)
        registers = storage.registers_of(array)
        if array.buffer not in self.fragments:
            registers.check_copies_agree(None)
            copy = memory.alloc_local((registers.slots,), array.buffer.dtype.name)
            own = registers.elements(arrays.pointer(array, "a fragment"), registers.slots, "a call into C")
            for slot, element in enumerate(own):
                copy[slot] = values.Value(element)
            self.fragments[array.buffer] = copy, own
        return arrays.pointer(self.fragments[array.buffer][0][registers.slot(pointer)], "a fragment")

    def _reach(self, address: Expr, buffer: Buffer) -> None:
        self.args.append(address)
        rank = 2 if buffer.space is Space.POINTER else len(buffer.shape)
        self.reached.setdefault(buffer, Load(buffer, (build.cast(address, INT32),) * rank))

    def emit(self, name: str, result: CValue | None, is_kernel: bool = False) -> list[Var]:
        """Gives the lanes of the result."""
        builder, held = current(), defaultdict[Buffer, list[tuple[Load, Expr]]](list)
        args, outputs, described = list[Expr](), list[Var](), []
        for root, window in self.windows.items():
            held[root] += window.elements()
            parts = _carried([build.select(inside, x, build.const(0, x.dtype)) for x, inside in held[root]])
            described.append(CArray(parts[0].dtype, len(parts), -window.offsets.start * root.dtype.bits // 8))
            args += parts
        outputs += (Var(root.name, x.dtype) for root, x in zip(held, described, strict=True) for _ in range(x.count))
        outputs += (Var(x.buffer.name, carrier(x.dtype) if x.dtype.is_float else x.dtype) for x in self.lvalues)
        kind = result and (carrier(result.dtype) if result.dtype.is_float else result.dtype)
        lanes = [builder.variable("result", kind) for _ in range(result.lanes if result else 0)]
        op = CFunction(name, self.arguments, tuple(described), result, builder.launched().thread_extents, is_kernel)
        reached = tuple(self.reached.values())
        builder.emit(Intrinsic(op, (*outputs, *lanes), (*args, *self.args), reached, reached))
        for root, array in zip(held, described, strict=True):
            given, outputs = values.repacked(outputs[: array.count], root.dtype), outputs[array.count :]
            for (element, inside), value in zip(held[root], given, strict=True):
                with builder.nested():
                    builder.guard(inside)
                    builder.emit(Store(element, value))
        for element, output in zip(self.lvalues, outputs, strict=True):
            builder.emit(Store(element, build.reinterpret(output, element.dtype)))
        for copy, own in self.fragments.values():
            for slot, element in enumerate(own):
                values.store([element], copy[slot])
        return lanes


def call(dtype: Any, name: Any, operands: Sequence[Any]) -> Any:
    """A call of a C function, whose result is converted to `dtype`. A "handle" is an address, or 0 if there is none."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise CompileError(f"expected the name of a C function, got {values.describe(name)}")
    builder = current()
    builder.launched("a call into C")
    kind = None if dtype in ("void", "") else values.dtype("int64" if dtype == "handle" else dtype)
    kind = None if kind and kind.element.bits < 8 else kind
    with lazy.effect("result", INT32) as token:
        lanes = _Call(operands).emit(name, kind and CValue(kind.element, kind.lanes))
    builder.effects.update(dict.fromkeys(lanes, builder.effects.pop(token)))
    return values.wrap([build.reinterpret(lane, kind.element) for lane in lanes]) if kind else None


def CUDASourceCodeKernel(
    *blocks: Any,
    threads: Any = None,
    source_code_or_path: str | os.PathLike[str],
    entry_name: str = "main_kernel",
    cluster_dims: Any = None,
    prelude: str | None = None,
) -> None:
    """Launches a `__global__` function. It gets the program's tensors in the order of their names, then their sizes."""
    source = os.fspath(source_code_or_path)
    if not isinstance(source_code_or_path, str) or not re.search(r"[\n{#]", source):
        try:
            source = Path(source).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise CompileError(f"cannot read the CUDA source {source!r}: {error}") from None
    entries = _ENTRY.findall(c_sources.COMMENT.sub(" ", source))
    if entries and entry_name not in entries:
        raise CompileError(f"the source has no kernel {entry_name!r}. Available entries: {', '.join(entries)}")
    builder = current()
    with launch.Kernel(*blocks, threads=threads, cluster_dims=cluster_dims, prelude=prelude):
        c_sources.import_source(source)
        builder.launched().join_blocks()
        tensors = [x for x in (*builder.params.values(), *builder.empties) if isinstance(x, Buffer)]
        sizes = {
            x.name: x for tensor in tensors for x in (*tensor.shape, *(tensor.strides or ())) if isinstance(x, Var)
        }
        pointers = (Array(x, values.dtype(x.dtype.name)) for x in sorted(tensors, key=lambda tensor: tensor.name))
        _Call([*pointers, *(values.Value(sizes[name]) for name in sorted(sizes))]).emit(entry_name, None, True)
