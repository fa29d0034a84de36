"""Writes each call as a kernel with no parameters, whose operands come and go as words through marks in its PTX."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, dtypes
from tl2triton.ir.dtypes import BOOL, INT32, INT64, DType
from tl2triton.ir.expr import Const, Expr
from tl2triton.ir.intrinsics import CFunction, CPointer, CValue

ENTRY = "tl2triton_call_"
IN, OUT = "TL_CALL_IN", "TL_CALL_OUT"

_SCALARS = {
    **{"bool": "bool", "float16": "half_t", "bfloat16": "bfloat16_t", "float32": "float", "float64": "double"},
    **{"float8_e4m3fn": "fp8_e4_t", "float8_e5m2": "fp8_e5_t", "int4": "int8_t"},
    **{f"{kind}{bits}": f"{kind}{bits}_t" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_VECTORS = {"float32": "float", "float64": "double", "int32": "int", "uint32": "uint"}
_VECTORS |= {"int64": "longlong", "uint64": "ulonglong", "int16": "short", "uint16": "ushort"}

Word = tuple[tuple[int, ...], int]
"""The positions of the values that lie side by side in 32 bits, and which half it is of a value of 64."""


@dataclass
class Wrapper:
    text: str = ""
    inputs: list[Word] = field(default_factory=list)
    outputs: list[Word] = field(default_factory=list)
    origins: dict[int, int] = field(default_factory=dict)
    """For each word that is given back, the one that it came in as."""


def _type(dtype: DType | None, lanes: int = 1) -> str:
    """TileLang's name in C. It holds a vector of narrow elements as whole words."""
    if dtype is None:
        return "void"
    if lanes == 1:
        return _SCALARS.get(dtype.name, "uint8_t")
    words, rest = divmod(dtype.bits * lanes, 32)
    if lanes <= 4 and dtype.name in _VECTORS:
        return f"{_VECTORS[dtype.name]}{lanes}"
    if rest or words > 4:
        raise UnsupportedError(f"C has no type for {lanes} lanes of {dtype}", hint="pass the address of a local array")
    stem = "int" if dtype.kind == "int" else "uint"
    return stem if (words, dtype.bits) == (1, 8) else f"{stem}{words}"


def _words(dtype: DType, first: int, count: int) -> list[Word]:
    each, positions = max(32 // dtype.bits, 1), range(first, first + count)
    groups = (tuple(positions[n : n + each]) for n in range(0, count, each))
    return [(group, half) for group in groups for half in range(-(-dtype.bits // 32))]


def _literal(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode()) + '"'


class _Writer:
    def __init__(self, args: Sequence[Expr]) -> None:
        self.args, self.wrapper = args, Wrapper()
        self.before: list[str] = []
        self.after: list[str] = []
        self.taken = self.given = 0
        self.names = (f"tl2triton_{n}" for n in itertools.count())

    def storage(self, dtype: DType, count: int, padding: int = 0) -> tuple[str, dict[int, int]]:
        """Declares memory that holds the next operands, after `padding` bytes. Gives its words' numbers too."""
        name, words, numbers = next(self.names), _words(dtype, self.taken, count), {}
        self.before.append(f"alignas(16) unsigned char {name}[{padding + 4 * len(words)}];")
        for place, word in enumerate(words):
            first = self.args[word[0][0]]
            if count == 1 and isinstance(first, Const) and dtype.bits >= 32:
                bits = build.as_int(build.reinterpret(first, dtypes.integer(dtype.bits, signed=False)))
                if bits is not None:
                    self.before.append(f"tl2triton::put({name}, {4 * place}, {bits >> 32 * word[1] & 0xFFFFFFFF}u);")
                    continue
            numbers[place] = len(self.wrapper.inputs)
            self.before.append(f"{IN}({name}, {padding + 4 * place}, {numbers[place]});")
            self.wrapper.inputs.append(word)
        self.taken += count
        return name, numbers

    def give(self, name: str, dtype: DType, count: int, origins: dict[int, int], padding: int = 0) -> None:
        for place, word in enumerate(_words(dtype, self.given, count)):
            if place in origins:
                self.wrapper.origins[len(self.wrapper.outputs)] = origins[place]
            self.after.append(f"{OUT}({name}, {padding + 4 * place}, {len(self.wrapper.outputs)});")
            self.wrapper.outputs.append(word)
        self.given += count

    def scalar(self, dtype: DType) -> str:
        return f"tl2triton::get<{_type(dtype)}>({self.storage(dtype, 1)[0]})"

    def arrays(self, op: CFunction) -> Iterator[str]:
        """The address of each one's origin, which is aligned as a whole array is."""
        for array in op.arrays:
            padding = -array.origin % 16
            name, origins = self.storage(array.dtype, array.count, padding)
            self.give(name, array.dtype, array.count, origins, padding)
            yield f"{name} + {padding + array.origin}"

    def argument(self, argument: CValue | CPointer | str, arrays: Sequence[str]) -> str:
        if isinstance(argument, str):
            return _literal(argument)
        kind = _type(argument.dtype, argument.lanes)
        if isinstance(argument, CPointer):
            if argument.space == "local":
                return f"({kind} *)({arrays[argument.array]} + {self.scalar(INT32)})"
            address = self.scalar(INT64) if argument.space == "global" else f"(unsigned){self.scalar(INT64)}"
            return f"({kind} *)__cvta_{argument.space}_to_generic({address})"
        name, origins = self.storage(argument.dtype, argument.lanes)
        if not argument.lvalue:
            return f"tl2triton::get<{kind}>({name})"
        self.before.append(f"auto {name}_value = tl2triton::get<{kind}>({name});")
        self.after.append(f"tl2triton::put({name}, 0, {name}_value);")
        self.give(name, argument.dtype, 1, origins)
        return f"{name}_value"


def wrap(op: CFunction, args: Sequence[Expr], number: int) -> Wrapper:
    """A constant operand is written into the C, so that loops over it unroll."""
    writer = _Writer(args)
    arrays = list(writer.arrays(op))
    arguments = [writer.argument(argument, arrays) for argument in op.arguments]
    call = f"{op.name}({', '.join(arguments)})"
    if op.is_kernel:
        call = f"tl2triton::enter({', '.join((op.name, *arguments))})"
    elif result := op.result:
        size, name = max(result.dtype.bits * result.lanes // 8, 4), next(writer.names)
        writer.before.append(f"alignas(16) unsigned char {name}[{size}] = {{}};")
        kind = "bool" if result.dtype is BOOL else _type(result.dtype, result.lanes)
        call = f"tl2triton::put({name}, 0, tl2triton::result<{kind}>([&] {{ return\n{call}; }}))"
        writer.give(name, result.dtype, result.lanes, {})
    lines = [f'extern "C" __attribute__((global)) void {ENTRY}{number}() {{', *writer.before, f"{call};", *writer.after]
    writer.wrapper.text = "\n".join([*lines, "}"])
    return writer.wrapper
