"""The lowered IR: typed whole-tile values, masks, structured loops, loads, stores and dots.

Its operations, listed in `ops.py`, have Triton's meaning. A `Symbol` is a mutable variable that keeps one type.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tl2triton.errors import Location
from tl2triton.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType
from tl2triton.ir.expr import Buffer, Expr
from tl2triton.ir.program import Kernel, Note, Program
from tl2triton.lir.types import STATIC, VOID, Compound, Type, tuple_of


class Value:
    """An expression of the lowered IR."""

    type: Type


@dataclass(frozen=True, eq=False)
class Symbol(Value):
    """`hint` suggests its name, and `spares` others. Cleanup makes up hints for a symbol that has an empty one."""

    hint: str
    type: Type
    spares: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Literal(Value):
    """A Python constant; a `DType` stands for its Triton type."""

    value: bool | int | float | str | DType | None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))

    @property
    def type(self) -> Type:  # type: ignore[override]
        """The type that Triton gives it when it stands alone."""
        value = self.value
        if isinstance(value, bool):
            return Type(BOOL)
        if isinstance(value, int):
            return Type(next((t for t in (INT32, UINT32, INT64) if t.lowest <= value <= t.highest), UINT64))
        if isinstance(value, float):
            return Type(FLOAT64 if 0 < abs(value) < 2.0**-126 or FLOAT32.highest < abs(value) < math.inf else FLOAT32)
        return STATIC


@dataclass(frozen=True)
class Call(Value):
    """The operation named `op`. Make one with `ops.call`; the verifier checks `type` against the operation's row."""

    op: str
    type: Type
    args: tuple[Value, ...] = ()
    keywords: tuple[tuple[str, Value], ...] = ()


@dataclass(frozen=True)
class Combiner(Value):
    """An operation as the argument of a reduction or a scan."""

    op: str
    type = STATIC


@dataclass(frozen=True)
class UserFunction(Value):
    """A user's `@triton.jit` or libdevice function, as the first argument of "user_function"."""

    function: Any
    type = STATIC


KERNEL_NAME = "<kernel>"
"""In inline PTX, stands for the name of the function that holds it."""


@dataclass(frozen=True)
class Assembly(Value):
    """Inline PTX on scalars, as the first argument of "ptx". The first `tied` parameters are also its results."""

    name: str
    lines: tuple[str, ...]
    params: tuple[tuple[str, DType], ...]
    results: tuple[DType, ...]
    is_pure: bool = False
    tied: int = 0
    immediates: int = 0
    """How many of the last parameters must be constants."""
    type = STATIC

    @property
    def result(self) -> Type:
        count = len(self.results)
        return Type(self.results[0] if count == 1 else tuple_of(self.results[0], count)) if count else VOID


@dataclass(frozen=True)
class Expand(Value):
    """`value[:, None]`: `kept` is True for each of the value's axes and False for each new one."""

    value: Value
    kept: tuple[bool, ...]

    @property
    def type(self) -> Type:  # type: ignore[override]
        sizes = iter(self.value.type.shape)
        return replace(self.value.type, shape=tuple(next(sizes) if keep else 1 for keep in self.kept))


@dataclass(frozen=True)
class Items(Value):
    """A tuple, or a list if `brackets`."""

    items: tuple[Value, ...]
    brackets: bool = False
    type = STATIC


@dataclass(frozen=True)
class Item(Value):
    """One of the tiles that an operation returns together."""

    value: Value
    index: int

    @property
    def type(self) -> Type:  # type: ignore[override]
        dtype = self.value.type.dtype
        assert isinstance(dtype, Compound)
        return replace(self.value.type, dtype=dtype.element)


def lift(value: Any) -> Value:
    """A Python constant, tuple or list as a value."""
    if isinstance(value, Value):
        return value
    if isinstance(value, tuple | list):
        return Items(tuple(map(lift, value)), isinstance(value, list))
    return Literal(value)


def parts(value: Value) -> tuple[Value, ...]:
    """The values directly inside a value."""
    if isinstance(value, Call):
        return (*value.args, *(item for _, item in value.keywords)) if value.keywords else value.args
    if isinstance(value, Items):
        return value.items
    return (value.value,) if isinstance(value, Expand | Item) else ()


@dataclass(frozen=True, eq=False)
class Stmt:
    """A statement of the lowered IR. `loc` is the source line that it came from."""

    loc: Location | None = field(default=None, kw_only=True, repr=False)


Block = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Assign(Stmt):
    target: Symbol
    value: Value


@dataclass(frozen=True, eq=False)
class Do(Stmt):
    value: Value


@dataclass(frozen=True, eq=False)
class Return(Stmt):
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
    swizzle: int | None = None
    """In Gluon, whose descriptors state it: the width in bytes of the block's panels in shared memory, or 0."""

    @property
    def layout(self) -> dict[str, int]:
        """The arguments of its `NVMMASharedLayout`."""
        return {"swizzle_byte_width": self.swizzle or 0, "element_bitwidth": self.dtype.bits, "rank": len(self.block)}

    @property
    def layout_text(self) -> str:
        return f"NVMMASharedLayout({', '.join(f'{name}={value}' for name, value in self.layout.items())})"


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
    backend: str = "triton"
    """Also the language that the function is written in."""
    shared_bytes: int | None = None
    """Where the function addresses shared memory itself: all that it may have."""
    cluster: int = 1
    """The blocks that each program of the grid stands for."""
    stage_bytes: tuple[int, int] = (0, 0)
    """The shared memory that a stage of its pipelined loops is expected to take, and that the rest takes."""

    @property
    def params(self) -> tuple[Symbol, ...]:
        return tuple(arg.symbol for arg in self.args)


@dataclass(frozen=True, eq=False)
class LoweredFunction:
    """A device function. Its body ends in a `Return`."""

    source: Kernel
    params: tuple[Symbol, ...]
    body: Block


Lowered = TypeVar("Lowered", LoweredKernel, LoweredFunction)


@dataclass(frozen=True, eq=False)
class LoweredProgram:
    source: Program
    kernels: tuple[LoweredKernel, ...]
    notes: tuple[Note, ...]
