"""The lowered IR: whole-tile values, masks, structured loops, loads, stores and dots.

Its operations have Triton's meaning. A `Symbol` is a mutable variable that keeps one type and shape; codegen names it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tl2triton.errors import Location
from tl2triton.ir.dtypes import DType
from tl2triton.ir.expr import Buffer, Expr
from tl2triton.ir.program import Kernel, Note, Program


class Value:
    """An expression of the lowered IR."""


@dataclass(frozen=True, eq=False)
class Symbol(Value):
    hint: str


@dataclass(frozen=True, eq=False)
class Literal(Value):
    """A Python constant; a `DType` stands for its Triton type."""

    value: bool | int | float | str | DType | None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Global(Value):
    """A dotted name under `tl` or `libdevice`, or `helpers.<name>` for a function of `codegen/helpers.py`."""

    path: str


@dataclass(frozen=True)
class UserFunction(Value):
    """A user's `@triton.jit` or libdevice function."""

    function: Any


@dataclass(frozen=True)
class Attribute(Value):
    value: Value
    name: str


@dataclass(frozen=True)
class Call(Value):
    function: Value
    args: tuple[Value, ...] = ()
    keywords: tuple[tuple[str, Value], ...] = ()


@dataclass(frozen=True)
class Operator(Value):
    """A Python operator, by its spelling, on one or two operands."""

    spelling: str
    args: tuple[Value, ...]


@dataclass(frozen=True)
class Expand(Value):
    """`value[:, None]`: `kept` is True for each of the value's axes and False for each new one."""

    value: Value
    kept: tuple[bool, ...]


@dataclass(frozen=True)
class Items(Value):
    """A tuple, or a list if `brackets`."""

    items: tuple[Value, ...]
    brackets: bool = False


@dataclass(frozen=True)
class Item(Value):
    value: Value
    index: int


def lift(value: Any) -> Value:
    """A Python constant, tuple or list as a value."""
    if isinstance(value, Value):
        return value
    if isinstance(value, tuple | list):
        return Items(tuple(map(lift, value)), isinstance(value, list))
    return Literal(value)


def call(function: str | Value, *args: Any, **keywords: Any) -> Call:
    """A call; keywords that are None are left out."""
    named = tuple((name, lift(value)) for name, value in keywords.items() if value is not None)
    return Call(Global(function) if isinstance(function, str) else function, tuple(map(lift, args)), named)


def method(receiver: Value, name: str, *args: Any, **keywords: Any) -> Call:
    return call(Attribute(receiver, name), *args, **keywords)


def operator(spelling: str, *args: Any) -> Operator:
    return Operator(spelling, tuple(map(lift, args)))


def parts(value: Value) -> tuple[Value, ...]:
    """The values directly inside a value."""
    if isinstance(value, Call):
        return (value.function, *value.args, *(item for _, item in value.keywords))
    if isinstance(value, Operator):
        return value.args
    if isinstance(value, Items):
        return value.items
    return (value.value,) if isinstance(value, Attribute | Expand | Item) else ()


@dataclass(frozen=True, eq=False)
class Stmt:
    """A statement of the lowered IR. `loc` is the source line that it came from."""

    loc: Location | None = field(default=None, kw_only=True, repr=False)


Block = tuple[Stmt, ...]
Step, Steps = Stmt, Block


@dataclass(frozen=True, eq=False)
class Assign(Stmt):
    """`target = value`. With `effect`, the value must be computed even if nothing reads the target."""

    target: Symbol
    value: Value
    effect: bool = False


@dataclass(frozen=True, eq=False)
class Do(Stmt):
    value: Value


@dataclass(frozen=True, eq=False)
class Loop(Stmt):
    """`for index in range(...)`, or `tl.range(..., **options)` where there are options."""

    index: Symbol
    start: Value
    stop: Value
    step: Value
    body: Block
    options: tuple[tuple[str, Value], ...] = ()


@dataclass(frozen=True, eq=False)
class While(Stmt):
    """`while condition`."""

    condition: Value
    body: Block


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Value
    body: Block
    orelse: Block = ()


@dataclass(frozen=True)
class PointerArg:
    """A parameter's or workspace's tensor, passed as a pointer to `dtype`, which may differ from the buffer's."""

    symbol: Symbol
    buffer: Buffer
    dtype: DType


@dataclass(frozen=True)
class ScalarArg:
    """A value that the host computes from sizes and scalar parameters, passed as `value.dtype`."""

    symbol: Symbol
    value: Expr


@dataclass(frozen=True)
class DescriptorArg:
    """A host-side tensor descriptor over a tensor's memory, seen as elements of `dtype`. It pads with zero."""

    symbol: Symbol
    buffer: Buffer
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    block: tuple[int, ...]


@dataclass(frozen=True)
class ScratchArg:
    """A fresh array with `count` elements for each launched program; uninitialised unless `zeroed`."""

    symbol: Symbol
    dtype: DType
    count: int
    zeroed: bool = False


Argument = PointerArg | ScalarArg | DescriptorArg | ScratchArg


@dataclass(frozen=True, eq=False)
class LoweredKernel:
    """One Triton function and how to launch it.

    With `programs_per_sm`, the grid has one axis, the launch is capped at that many programs for each
    multiprocessor, and the function loops over the blocks. `cooperative` needs every program resident at once.
    """

    source: Kernel
    args: tuple[Argument, ...]
    body: Block
    grid: tuple[Expr, ...]
    num_warps: int
    num_stages: int
    programs_per_sm: int | None = None
    cooperative: bool = False
    max_registers: int | None = None


@dataclass(frozen=True, eq=False)
class LoweredProgram:
    source: Program
    kernels: tuple[LoweredKernel, ...]
    notes: tuple[Note, ...]
