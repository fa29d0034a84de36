"""The buffers that a user's function holds, and the regions and addresses taken from them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import values
from tl2triton.frontend.builder import current
from tl2triton.frontend.dtypes import LANES
from tl2triton.frontend.values import Ref, Symbolic, Value, Vector, constant_of, describe, dtype, integer, plain
from tl2triton.ir import build
from tl2triton.ir.dtypes import INT32, INT64
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space
from tl2triton.ir.printer import show
from tl2triton.ir.stmt import Atomic, Stmt

ZERO, ONE = build.const(0), build.const(1)
_SCOPES = {Space.SHARED: "shared.dyn", Space.FRAGMENT: "local.fragment", Space.LOCAL: "local"}


def _from_end(index: Expr, size: Expr) -> Expr:
    positive = build.binary("ge", index, 0)
    return index if current().scope.proves(positive) else build.select(positive, index, build.add(index, size))


def _has_step(key: Any) -> bool:
    return isinstance(key, slice) and key.step is not None and constant_of(integer(key.step, "a step")) != 1


class Array:
    """A tensor or an on-chip buffer. `extents` has one more axis than `shape` if the dtype is a vector."""

    def __init__(
        self,
        buffer: Buffer,
        element_type: dtype,
        extents: Sequence[Expr] | None = None,
        locate: Callable[[Sequence[Expr]], Sequence[Expr]] = tuple,
    ) -> None:
        self.buffer, self.dtype, self._locate = buffer, element_type, locate
        self.extents = buffer.shape if extents is None else tuple(extents)
        self.rank = len(self.extents) - (element_type.lanes > 1)
        self.space = buffer.space
        """Where the program put it, which is the buffer's space unless its shape is known only at run time."""
        self.combiner: str | None = None
        """How a reducer combines its updates."""
        self.has_start = False
        """Whether a reducer was given a value to start from."""

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def shape(self) -> list[Any]:
        return [plain(extent) for extent in self.extents[: self.rank]]

    @property
    def strides(self) -> list[Any]:
        return [plain(stride) for stride in self.buffer.strides or build.row_major(self.extents[: self.rank])]

    @property
    def data(self) -> Pointer:
        return Pointer(self, (ZERO,) * len(self.extents))

    def scope(self) -> str:
        return _SCOPES.get(self.space, "global")

    def access_ptr(self, access_mask: Any = "r", *_: Any, offset: Any = 0, **__: Any) -> Pointer:
        return replace(self.data, offset=integer(offset, "an offset"))

    def element(self, indices: Sequence[Expr]) -> Load:
        if self.buffer.space is Space.BARRIER:
            raise CompileError(f"{self.name} is a barrier, which only barrier operations can use")
        return build.load(self.buffer, self._locate(indices))

    def contains(self, indices: Sequence[Expr], axes: Iterable[int]) -> Expr:
        """Whether `indices` are in range along `axes`, where that is neither known nor checked by the buffer."""
        if self.buffer.space is Space.GLOBAL:
            return build.TRUE
        tests = ((build.binary("ge", indices[n], 0), build.binary("lt", indices[n], self.extents[n])) for n in axes)
        return build.all_of(test for pair in tests for test in pair if not current().scope.proves(test))

    def _guard(self, indices: Sequence[Expr]) -> Expr:
        """A tensor at a computed address is checked on each axis like any other, but here and not by its buffer."""
        return self.contains(indices, range(self.rank) if self.buffer.space is Space.POINTER else ())

    def read(self, indices: Sequence[Expr]) -> Expr:
        element, inside = self.element(indices), self._guard(indices)
        return element if inside is build.TRUE else build.select(inside, element, build.const(0, element.dtype))

    def whole(self) -> Region:
        return Region(self, (ZERO,) * len(self.extents), self.extents, (True,) * len(self.extents), is_whole=True)

    def __repr__(self) -> str:
        return self.name

    def __iter__(self) -> Any:
        raise CompileError(f"cannot iterate over the buffer {self.name}", hint="loop over its indices")

    def _keys(self, key: Any) -> list[Any]:
        keys = list(key) if isinstance(key, tuple | list) else [key]
        for position, item in enumerate(keys):
            if item is Ellipsis:
                keys[position : position + 1] = [slice(None)] * (self.rank - len(keys) + 1)
                break
        if len(keys) != self.rank:
            hint = f"its shape is {show(self.extents[: self.rank])}; write `:` for an axis that is taken whole"
            raise CompileError(f"{self.name} has {self.rank} dimension(s), but {len(keys)} are indexed", hint=hint)
        return keys + [slice(None)] * (len(self.extents) - self.rank)

    def _index(self, value: Any, axis: int) -> Expr:
        """An index, counted from the end if it is provably negative."""
        node = integer(value, f"an index of {self.name}")
        return build.add(node, self.extents[axis]) if current().scope.bounds(node)[1] < 0 else node

    def _span(self, key: Any, axis: int) -> tuple[Expr, Expr]:
        if not isinstance(key, slice):
            return self._index(key, axis), ONE
        if _has_step(key):
            hint = "as in TileLang, only the last axis of a store's target may; use a T.Ramp or a T.Parallel loop"
            raise UnsupportedError(f"a slice of {self.name} has a step", hint=hint)
        start = ZERO if key.start is None else self._index(key.start, axis)
        stop = self.extents[axis] if key.stop is None else self._index(key.stop, axis)
        length = constant_of(build.sub(stop, start))
        if length is not None and length < 0 and key.start is not None and key.stop is not None:
            length = constant_of(build.sub(values.expr(key.stop), values.expr(key.start)))
        if length is not None and length < 0:
            raise CompileError(f"a slice of {self.name} ends before it starts")
        return start, build.sub(stop, start) if length is None else build.const(length)

    def _region(self, keys: Sequence[Any]) -> Region:
        spans = [self._span(key, axis) for axis, key in enumerate(keys)]
        sliced = tuple(isinstance(key, slice) for key in keys)
        return Region(self, tuple(start for start, _ in spans), tuple(length for _, length in spans), sliced)

    def _gathered(self, keys: Sequence[Any]) -> tuple[Load, ...]:
        """The elements that vector indices name. A lane that is negative at run time counts from the end."""
        pairs = zip(keys, self.extents, strict=True)
        keys = [
            Vector([_from_end(lane, size) for lane in k.parts]) if isinstance(k, Vector) else k for k, size in pairs
        ]
        lanes = max(len(key.parts) for key in keys if isinstance(key, Vector))
        columns = (values.broadcast(values.parts_of(key), lanes) for key in keys)
        return tuple(self.element(self._region(row).origin) for row in zip(*columns, strict=True))

    def _stepped(self, key: slice, value: Any) -> Any:
        """The lanes of a last index `start:stop:step` that `value` is stored to."""
        step = values.static(key.step, f"the step of a slice of {self.name}")
        if step == 0 or (step < 0 and (key.start is None or key.stop is None)):
            raise CompileError(f"a slice of {self.name} needs a positive step, or a negative one and both its ends")
        start = ZERO if key.start is None else self._index(key.start, -1)
        stop = self.extents[-1] if key.stop is None else self._index(key.stop, -1)
        length = values.static(build.sub(stop, start), f"the length of a slice of {self.name} that has a step")
        # For a negative step, TileLang's count is not Python's.
        lanes, given = (length + step - 1) // step, len(values.parts_of(value))
        if not 1 <= lanes <= max(LANES) or (given != lanes and (given > 1 or step < 0)):
            raise CompileError(f"this slice of {self.name} has {lanes} element(s), but its value has {given} lane(s)")
        return values.wrap([build.add(start, lane * step) for lane in range(lanes)])

    def __getitem__(self, key: Any) -> Any:
        keys = self._keys(key)
        if self.buffer.space is Space.BARRIER:
            return Barrier(self.buffer, self._index(keys[0], 0))
        if any(isinstance(item, Vector) for item in keys):
            return Vector(self._gathered(keys))
        region = self._region(keys)
        if any(region.sliced):
            return region
        value = Value(self.read(region.origin))
        value.origin = region
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        keys = self._keys(key)
        if keys and _has_step(keys[-1]) and not any(isinstance(item, slice) for item in keys[:-1]):
            keys[-1] = self._stepped(keys[-1], value)
        if any(isinstance(item, Vector) for item in keys):
            return values.store(self._gathered(keys), value)
        region = self._region(keys)
        if not any(region.sliced) and isinstance(value, Vector | Region):
            region = region.along_last_axis(len(value.parts))
        targets = region.elements()
        update = self._update(targets[0], value) if self.combiner and len(targets) == 1 else None
        with current().nested():
            current().guard(self._guard(region.origin))
            return current().emit(update) if update else values.store(targets, value)

    def _update(self, target: Load, value: Any) -> Stmt | None:
        """`r[i] = r[i] + v` on a reducer, as one update."""
        node = values.expr(value)
        if isinstance(node, Op) and node.name == self.combiner and target in node.args:
            return Atomic(node.name, target, build.cast(node.args[node.args[0] is target], target.dtype))
        return None


@dataclass(eq=False)
class Region(Symbolic):
    """A box of an array. As an operand of arithmetic, it is a vector of its elements."""

    array: Array
    origin: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    sliced: tuple[bool, ...]
    is_whole: bool = False
    reserved: list[Stmt] | None = None
    """For a region bound to a name: the place where its elements are read, should it be used as a vector."""
    read: tuple[Expr, ...] = ()

    @property
    def buffer(self) -> Array:
        return self.array

    @property
    def space(self) -> Space:
        return self.array.space

    @property
    def shape(self) -> list[Any]:
        return [plain(extent) for extent in self.extents]

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(values.static(extent, f"the extent of {self.array.name} here") for extent in self.extents)

    @property
    def long_axes(self) -> list[int]:
        """The axes whose extent is not 1."""
        return [axis for axis, extent in enumerate(self.extents) if build.as_int(extent) != 1]

    @property
    def parts(self) -> tuple[Expr, ...]:
        if self.reserved is not None and not self.read:
            self.read = tuple(current().snapshot(element, self.reserved) for element in self.elements())
        return self.read or self.elements()

    def indices(self, offsets: Sequence[build.Operand], axes: Sequence[int]) -> list[Expr]:
        moved = dict(zip(axes, offsets, strict=True))
        return [build.add(start, moved[axis]) if axis in moved else start for axis, start in enumerate(self.origin)]

    def at(self, offsets: Sequence[build.Operand], axes: Sequence[int]) -> Load:
        """The element that lies `offsets` from the origin along `axes`."""
        return self.array.element(self.indices(offsets, axes))

    def elements(self) -> tuple[Load, ...]:
        if math.prod(self.dims) > max(LANES) or 0 in self.dims:
            hint = "use T.copy or T.fill, or compute the elements in a T.Parallel loop"
            raise CompileError(f"{self!r} has {math.prod(self.dims)} elements, so it is not a vector", hint=hint)
        return tuple(self.at(at, range(len(at))) for at in itertools.product(*map(range, self.dims)))

    def along_last_axis(self, count: int) -> Region:
        return replace(self, extents=(*self.extents[:-1], build.const(count)))

    def settled(self) -> Region:
        """The same region, whatever is later written to the memory that its bounds were read from."""
        settle = current().settled
        return replace(self, origin=tuple(map(settle, self.origin)), extents=tuple(map(settle, self.extents)))

    def __getitem__(self, key: Any) -> Any:
        return self.array[self._outer_key(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.array[self._outer_key(key)] = value

    def _outer_key(self, key: Any) -> tuple[Any, ...]:
        keys = key if isinstance(key, tuple) else (key,)
        axes = [axis for axis, sliced in enumerate(self.sliced) if sliced or len(keys) == len(self.sliced)]
        if len(keys) != len(axes) or any(isinstance(item, slice) for item in keys):
            raise CompileError(f"{self!r} takes {len(axes)} integer indices", hint=f"index {self.array.name} itself")
        return tuple(self.indices([integer(item, "an index") for item in keys], axes)[: self.array.rank])

    def __repr__(self) -> str:
        return f"{self.array.name}{show(self.extents)}"


@dataclass(frozen=True)
class Barrier:
    """One mbarrier of a `T.alloc_barrier`."""

    buffer: Buffer
    index: Expr


@dataclass(frozen=True, eq=False)
class Pointer(Symbolic):
    """The address `offset` elements past one element of an array."""

    array: Array
    indices: tuple[Expr, ...]
    offset: Expr = ZERO

    @property
    def parts(self) -> tuple[Expr, ...]:
        if self.array.buffer.space is not Space.GLOBAL:
            raise UnsupportedError(f"{self.array.name} has no address in Triton", hint="index the buffer instead")
        return (Op("address", (self.element(0),), INT64),)

    def settled(self) -> Pointer:
        settle = current().settled
        return replace(self, indices=tuple(map(settle, self.indices)), offset=settle(self.offset))

    def element(self, step: build.Operand) -> Load:
        """The element `step` further on in row-major order."""
        array, step = self.array, build.add(self.offset, step)
        if not self.indices:
            if step is not ZERO:
                raise CompileError(f"{array.name} has one element only")
            return array.element(())
        last = build.add(self.indices[-1], step)
        stays = current().scope.proves(build.binary("lt", last, array.extents[-1]))
        if stays or len(self.indices) == 1 or step is ZERO:
            return array.element((*self.indices[:-1], last))
        if array.buffer.space is Space.GLOBAL and (self.offset is ZERO and self.indices[-1] is not ZERO):
            return array.element((*self.indices[:-1], last))
        flat = build.add(build.flatten(self.indices, build.row_major(array.extents)), step)
        return array.element([current().scope.simplify(index) for index in build.unflatten(flat, array.extents)])


def region(value: Any, what: str) -> Region:
    """An operand of a tile operation: a buffer, a slice of one, or one element."""
    if isinstance(value, Array):
        return value.whole()
    if isinstance(value, Region):
        return value
    if isinstance(value, Value) and value.origin is not None:
        return value.origin
    if isinstance(value, Ref | Vector | Value) and isinstance(first := value.parts[0], Load):
        rank = len(first.indices)
        point = Region(Array(first.buffer, dtype(first.dtype.name)), first.indices, (ONE,) * rank, (False,) * rank)
        whole = point.along_last_axis(len(value.parts)) if len(value.parts) > 1 else point
        if whole.elements() == value.parts:
            return whole
    raise CompileError(f"{what} must be a buffer or a part of one, got {describe(value)}")


def array(value: Any, what: str) -> Array:
    if not isinstance(value, Array):
        raise CompileError(f"{what} must be a whole buffer, got {describe(value)}")
    return value


def pointer(value: Any, what: str) -> Pointer:
    if isinstance(value, Pointer):
        return value
    if isinstance(value, Barrier):
        return Pointer(Array(value.buffer, dtype("uint64")), (value.index,))
    box = region(value, what)
    return Pointer(box.array, box.origin)


def extent(value: Any, what: str) -> Expr:
    """A size: an int32 constant where it can be one."""
    node = integer(value, what)
    known = constant_of(node)
    if known is not None and known < 0:
        raise CompileError(f"{what} is negative: {known}")
    return build.const(known) if known is not None else node if node.dtype is INT64 else build.cast(node, INT32)
