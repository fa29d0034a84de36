"""Expressions and buffers of the tile IR.

Expressions have no side effects. They are interned: two with the same structure are the same object.
Build them with `tl2triton.ir.build`, which converts operands and folds constants.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from typing import Any

from tl2triton.errors import Location
from tl2triton.interning import InternTable
from tl2triton.ir.dtypes import INT32, DType

BULKY_DEPTH = 64
BULKY_SIZE = 2048
_BULKY_INDIRECTION = 5
_HUGE = 1 << 62


class _Interned(type):
    _table: InternTable[tuple[Any, ...], Any] = InternTable()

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
    size: int
    """The number of nodes, were the expression written out as a tree."""
    depth: int
    """The number of nodes on the longest path to a leaf."""
    indirection: int
    """The most loads on one path to a leaf. Each one's indices are computed for its address and for its mask."""

    def __post_init__(self) -> None:
        size = depth = loads = 0
        for operand in self.operands:
            size, depth, loads = size + operand.size, max(depth, operand.depth), max(loads, operand.indirection)
        vars(self).update(size=min(size + 1, _HUGE), depth=depth + 1, indirection=loads + isinstance(self, Load))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle, or a deep copy, is a flat table from which the expression is interned again."""
        places = {node: place for place, node in enumerate(post_order(self))}
        rows = [node if isinstance(node, Var) else _row(node, places.__getitem__) for node in places]
        return _from_rows, (rows,)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    @property
    def is_bulky(self) -> bool:
        """Whether it is too deep to recurse over, or too large to walk as a tree. The front end splits such ones."""
        return self.depth > BULKY_DEPTH or self.size > BULKY_SIZE or self.indirection > _BULKY_INDIRECTION

    @cached_property
    def variables(self) -> frozenset[Var]:
        """Every variable in the expression."""
        if self.is_bulky:
            return frozenset(node for node in post_order(self) if isinstance(node, Var))
        return frozenset().union(*(operand.variables for operand in self.operands))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """Every load in the expression, inner ones first."""
        if self.is_bulky:
            return tuple(node for node in post_order(self) if isinstance(node, Load))
        inner = dict.fromkeys(load for operand in self.operands for load in operand.loads)
        return (*inner, self) if isinstance(self, Load) else tuple(inner)


def post_order(*roots: Expr, skip: Callable[[Expr], bool] = lambda node: False) -> Iterator[Expr]:
    """Each distinct node once, operands first, at any depth. The walk does not enter a node that `skip` accepts."""
    seen: set[Expr] = set()
    path: list[tuple[Any, Iterator[Expr]]] = [(None, iter(roots))]
    while path:
        for node in path[-1][1]:
            if node not in seen and not skip(node):
                seen.add(node)
                path.append((node, iter(node.operands)))
                break
        else:
            finished, _ = path.pop()
            if path:
                yield finished


def _row(node: Any, convert: Callable[[Expr], Any]) -> tuple[Any, ...]:
    """A node's class and fields, with each operand converted."""
    values = (getattr(node, name) for name in node.__dataclass_fields__)
    return type(node), *(tuple(map(convert, value)) if type(value) is tuple else value for value in values)


def _from_rows(rows: list[Any]) -> Expr:
    """Pickles name this function."""
    nodes: list[Expr] = []
    for row in rows:
        if not isinstance(row, Var):
            row = row[0](*(tuple(nodes[n] for n in value) if type(value) is tuple else value for value in row[1:]))
        nodes.append(row)
    return nodes[-1]


def intern_fields(owner: Any) -> None:
    """Interns, in place, every expression that a dataclass holds, directly or not.

    A pickle of release 0.1 holds an expression as a plain object, which loads without being interned.
    """
    twins: dict[Expr, Expr] = {}
    seen: set[int] = set()

    def interned(item: Any) -> Any:
        if isinstance(item, Expr):
            for node in post_order(item, skip=twins.__contains__):
                if isinstance(node, Var):
                    node.__post_init__()
                    twins[node] = node
                else:
                    kind, *values = _row(node, twins.__getitem__)
                    twins[node] = kind(*(interned(v) if isinstance(v, Buffer) else v for v in values))
            return twins[item]
        if type(item) in (tuple, frozenset):
            return type(item)(map(interned, item))
        if type(item) is dict:
            return {interned(key): interned(value) for key, value in item.items()}
        if type(item).__module__.startswith(__package__) and is_dataclass(item) and id(item) not in seen:
            seen.add(id(item))
            held = vars(item)
            held.update({name: interned(held[name]) for name in item.__dataclass_fields__ if name in held})
        return item

    interned(owner)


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

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.name, self.dtype)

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

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.bits // 8
