"""Expressions and buffers of the tile IR.

Expressions have no side effects. They are interned: two with the same structure are the same object.
Build them with `tl2triton.ir.build`, which converts operands and folds constants.
"""

from __future__ import annotations

import enum
import math
import weakref
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tl2triton.errors import Location
from tl2triton.ir.dtypes import INT32, DType


class _Interned(type):
    _table: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        if cls is Var:
            return super().__call__(*fields)
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        key = (cls, repr(fields[0]), fields[1]) if cls is Const else (cls, *fields)
        node = cls._table.get(key)
        return node if node is not None else cls._table.setdefault(key, super().__call__(*fields))


class Expr(metaclass=_Interned):
    """A scalar expression. Constructors take positional arguments only."""

    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def variables(self) -> frozenset[Var]:
        """Every variable in the expression."""
        return frozenset().union(*(operand.variables for operand in self.operands))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """Every load in the expression, inner ones first."""
        inner = dict.fromkeys(load for operand in self.operands for load in operand.loads)
        return (*inner, self) if isinstance(self, Load) else tuple(inner)

    @cached_property
    def size(self) -> int:
        """The number of nodes, were the expression written out as a tree."""
        return 1 + sum(operand.size for operand in self.operands)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """A value that `dtype` holds exactly."""

    value: bool | int | float
    dtype: DType


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """An immutable value, bound in one place: a parameter, size, block id, thread id, loop index or `Let`."""

    name: str
    dtype: DType = INT32

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset((self,))


@dataclass(frozen=True, eq=False)
class Op(Expr):
    """An operation from `tl2triton.ir.ops`, on operands that already have the types it needs."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A user's `@triton.jit` function applied to elements; its result is converted to `dtype`."""

    function: Any
    args: tuple[Expr, ...]
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """One element of a buffer, read when the enclosing statement runs. Also names the target of a write."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.indices


class Space(enum.Enum):
    """Where a buffer lives in the TileLang program, which fixes who shares it."""

    GLOBAL = "global"
    """Checked on each axis: a read out of range gives the safe value (0), a write is dropped."""
    POINTER = "pointer"
    """Memory at an integer address, unchecked. Its two indices are the byte address and an element offset."""
    SHARED = "shared"
    """One tile for each block; starts undefined."""
    FRAGMENT = "fragment"
    """One tile for each block; starts undefined."""
    LOCAL = "local"
    """One array for each thread; starts as zero. `T.alloc_var` is a local of shape ()."""
    BARRIER = "barrier"
    """A row of mbarriers, used only by `Arrive` and `Wait`."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor, an on-chip allocation, or a view of either.

    A global's shape and strides use only sizes and scalar parameters; other shapes are constant. Strides count
    elements, and None means row-major. A view starts at the first bit of `base`, which is never itself a view.
    4-bit elements are packed in pairs, low half first.
    """

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    space: Space
    strides: tuple[Expr, ...] | None = None
    base: Buffer | None = None
    arrive_counts: tuple[int, ...] = ()
    loc: Location | None = field(default=None, repr=False)

    @property
    def root(self) -> Buffer:
        """The buffer that owns the storage."""
        return self.base or self

    @property
    def on_chip(self) -> bool:
        return self.space not in (Space.GLOBAL, Space.POINTER)

    @cached_property
    def dims(self) -> tuple[int, ...]:
        """The shape of a buffer whose shape is constant."""
        return tuple(int(extent.value) for extent in self.shape)  # type: ignore[attr-defined]

    @property
    def count(self) -> int:
        return math.prod(self.dims)
