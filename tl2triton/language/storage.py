"""Where an annotated layout puts each element, for instructions that name registers and addresses themselves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tl2triton.errors import CompileError, Location, UnsupportedError
from tl2triton.frontend import arrays, values
from tl2triton.frontend.arrays import Array, Pointer
from tl2triton.frontend.builder import Launch, current
from tl2triton.frontend.values import Value
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.intrinsics import WARP
from tl2triton.ir.program import BufferLayout
from tl2triton.ir.schedule import Copy
from tl2triton.ir.stmt import Block, Gemm
from tl2triton.language import directives, tables
from tl2triton.language.layout import Fragment, Layout, make_swizzled_layout
from tl2triton.language.tables import Digits

SWIZZLES = (0, 32, 64, 128)
"""The widths in bytes of the hardware's swizzles."""


def _stated(launch: Launch, buffer: Buffer, loc: Location | None = None) -> BufferLayout | None:
    found = [layout for layout in launch.kernel.layouts if layout.buffer.root is buffer.root]
    if any(layout.buffer is not buffer for layout in found):
        message = f"a raw instruction names {buffer.name}, but another view of it has the layout"
        raise UnsupportedError(message, loc, "give it the view that is annotated")
    return found[-1] if found else None


def _check_unchanged(
    launch: Launch, buffer: Buffer, used: BufferLayout | None, loc: Location | None, body: Block
) -> Block:
    if _stated(launch, buffer, loc) is not used:
        message = f"{buffer.name} gets another layout after a raw instruction has used it"
        raise UnsupportedError(message, loc, "annotate its layout once, before that instruction")
    return body


def layout_of(array: Array) -> BufferLayout | None:
    """The layout that a buffer has, and must keep."""
    launch = current().launched()
    found = _stated(launch, array.buffer)
    launch.rewrites.append(partial(_check_unchanged, launch, array.buffer, found, current().here()))
    return found


def has_layout(array: Array, layout: Any) -> bool:
    """Whether a buffer is annotated with a layout, written in the same way."""
    stated = layout_of(array)
    if not stated or not isinstance(layout, Layout) or layout.extents != array.extents:
        return False
    names: dict[Var, Expr] = dict(zip(layout.axes, stated.axes, strict=True))
    if isinstance(layout, Fragment) and stated.replica:
        names[layout.copy_axis] = stated.replica
    places = [visit.substitute(place, names) for place in layout.places]
    return places == [*filter(None, [stated.thread]), *stated.index]


def _tables(layout: BufferLayout, nodes: Sequence[Expr]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Some of a layout's results, and the indices that give them. The last axis counts replicas."""
    axes, dims = (*layout.axes, layout.replica or Var("copy")), (*layout.buffer.dims, layout.replicas)
    given = tables.grid(axes, dims) if len(axes) == len(dims) else {}
    found = [table for node in nodes if (table := tables.tabulated(node, given)) is not None]
    if not given or len(found) < len(nodes):
        raise _irregular(layout)
    return found, list(given.values())[:-1]


def _irregular(layout: BufferLayout) -> UnsupportedError:
    message = f"a raw instruction needs the inverse of the layout of {layout.buffer.name}, which has none"
    return UnsupportedError(message, hint="a layout must leave no gaps, and only reorder the digits of the indices")


@dataclass(frozen=True)
class Registers:
    """A fragment as `slots` registers in each of some threads."""

    layout: BufferLayout
    threads: range
    slots: int
    indices: list[Digits]
    """Those of the element, from the thread's number among them and the slot."""
    slot_of: Digits | None

    def thread(self) -> Value:
        """A layout counts from the first thread of a role, if it is not for the whole block."""
        teams, own, count = list(tables.teams()), Value(current().launched().kernel.thread), len(self.threads)
        for team in teams:
            if len(team) == count == team[-1] - team[0] + 1:
                return own - team[0]
        if not all(thread in self.threads for thread in teams[-1]):
            name = self.layout.buffer.name
            raise UnsupportedError(f"{len(teams[-1])} threads use the registers of {name}, whose layout is for {count}")
        return own - self.threads.start

    def slot(self, pointer: Pointer) -> Value:
        if all(index is arrays.ZERO for index in pointer.indices):
            return Value(pointer.offset)
        if self.slot_of is None:
            raise _irregular(self.layout)
        return self.slot_of(*map(Value, pointer.indices)) + Value(pointer.offset)

    def elements(self, pointer: Pointer, count: int, what: str) -> list[Load]:
        thread, first = self.thread(), self.slot(pointer)
        if current().scope.proves(values.expr(first + count > self.slots)):
            name = self.layout.buffer.name
            raise CompileError(f"{what} takes {count} elements, which reach past a thread's {self.slots} of {name}")
        places = ([index(thread, first + n) for index in self.indices] for n in range(count))
        return [pointer.array.element([tables.simplified(index) for index in place]) for place in places]

    def check_copies_agree(self, sources: Sequence[Expr] | None) -> None:
        """Replicas are one element here, so they must be written alike: from the same place in memory."""
        if self.layout.replicas == 1:
            return
        builder, own = current(), current().launched().kernel.thread
        rank, firsts = values.expr(self.thread()), dict[tuple[int, ...], tuple[int, list[Expr]]]()
        nodes = [builder.expanded(node) for node in sources or ()]
        agree = sources is not None and all(tables.is_common(node, own) for node in nodes)
        for thread in tables.active_threads() if agree else ():
            number, *seen = (visit.substitute(node, {own: build.const(thread)}) for node in (rank, *nodes))
            held = tuple(index(build.as_int(number), 0) for index in self.indices)
            agree &= firsts.setdefault(held, (thread % WARP, seen)) == (thread % WARP, seen)
        if not agree:
            message = f"this may give the replicas of {self.layout.buffer.name} different values"
            raise UnsupportedError(message, hint="keep each thread's values in T.alloc_local")


@lru_cache(maxsize=64)
def _registers(layout: BufferLayout) -> Registers:
    assert layout.thread
    (thread, *index), indices = _tables(layout, (layout.thread, *layout.index))
    slot, threads = tables.row_major(index), range(int(thread.min()), int(thread.max()) + 1)
    if not (inverse := tables.inverted((thread - threads.start, slot), indices)):
        raise _irregular(layout)
    return Registers(layout, threads, int(slot.max()) + 1, inverse, tables.fitted(slot[..., 0]))


def registers_of(array: Array) -> Registers:
    layout = layout_of(array)
    if not layout or not layout.thread or not layout.index:
        message = f"a raw instruction names the registers of {array.name}, but no layout says what they hold"
        raise UnsupportedError(message, hint="first give T.annotate_layout a T.Fragment with a thread and an index")
    return _registers(layout)


def swizzled(offset: Any, width: int, bits: int) -> Any:
    """The hardware permutes the 16-byte words of a line of 128 bytes by the line's number. It is its own inverse."""
    word = 128 // bits
    return offset ^ offset // (8 * word) % (width // 16) * word if width else offset


@dataclass(frozen=True)
class Shared:
    """A shared buffer as its elements lie: at `offset_of` their indices, and then swizzled."""

    array: Array
    swizzle: int
    offset_of: Digits
    indices: list[Digits]

    def offset(self, pointer: Pointer) -> Any:
        """In elements from the start of the buffer."""
        load = pointer.element(0)
        offset, bits = Value(tables.simplified(self.offset_of(*map(Value, load.indices)))), load.dtype.bits
        line = tables.possible(tables.simplified(offset // (1024 // bits) % max(self.swizzle // 16, 1)))
        return offset if line == [0] else swizzled(offset, self.swizzle, bits)

    def at(self, offset: Any, swizzle: int) -> list[Expr]:
        """The indices of what a unit with that swizzle finds at an offset."""
        offset = offset if swizzle == self.swizzle else swizzled(offset, swizzle, self.array.dtype.bits)
        return [tables.simplified(index(offset)) for index in self.indices]


@lru_cache(maxsize=64)
def _unswizzled(layout: BufferLayout) -> tuple[int, Digits, list[Digits]]:
    places, indices = _tables(layout, layout.index)
    for width in SWIZZLES:
        offset = swizzled(tables.row_major(places), width, layout.buffer.dtype.bits)
        if (forward := tables.fitted(offset[..., 0])) and (inverse := tables.inverted([offset], indices)):
            return width, forward, inverse
    raise _irregular(layout)


def unswizzled(layout: Layout, array: Array) -> tuple[int, Digits]:
    """A layout as one of the hardware's swizzles, and the offset of each element before it."""
    layout = layout.expand(array.shape[: max(array.rank - len(layout.axes), 0)])
    if layout.extents != array.extents:
        raise CompileError(f"a layout of shape {layout.get_input_shape()} does not fit {array.whole()!r}")
    return _unswizzled(BufferLayout(array.buffer, layout.axes, layout.places))[:2]


@dataclass
class _Guess:
    """TileLang swizzles a buffer that has no layout only if a `T.gemm` reads it."""

    buffer: Buffer
    is_swizzled: bool
    loc: Location | None
    raw: set[Var]
    """The first axis of each raw instruction's statement."""

    def __call__(self, body: Block) -> Block:
        copies = (stmt for stmt in visit.walk(body) if isinstance(stmt, Copy) and stmt.unit == "tma")
        own = {x for copy in copies if self._is_raw(copy.body) for x in visit.walk((copy,))}
        others = [x for x in visit.walk(body) if x not in own and not (isinstance(x, Gemm) and self._is_raw((x,)))]
        loads = ((stmt, load) for stmt in others for node in visit.expressions(stmt) for load in node.loads)
        users = [(stmt, load.buffer) for stmt, load in loads if load.buffer.root is self.buffer.root]
        by_gemm = [view for stmt, view in users if isinstance(stmt, Gemm)]
        if (users and set(by_gemm) != {self.buffer}) if self.is_swizzled else by_gemm:
            message = f"what this instruction finds in {self.buffer.name} depends on a layout that is not stated"
            raise UnsupportedError(message, self.loc, "give it one with T.annotate_layout")
        return body

    def _is_raw(self, body: Block) -> bool:
        return any(not self.raw.isdisjoint(visit.bound_by(stmt)) for stmt in visit.walk(body))


def mark_raw(axes: Sequence[Var]) -> None:
    """Records that the statement which binds these is a raw instruction."""
    for guess in current().launched().rewrites:
        if isinstance(guess, _Guess):
            guess.raw.update(axes)


def shared_of(array: Array, swizzle: int, what: str) -> Shared:
    """For a unit with that swizzle, which a buffer adopts if it has no layout and `T.gemm` would give it the same."""
    launch, buffer = current().launched(what), array.buffer
    if buffer.space is not Space.SHARED or array.dtype.lanes > 1 or array.dtype.bits < 8 or buffer.strides:
        raise CompileError(f"{what} must be a contiguous shared buffer of whole bytes, which {array.name} is not")
    if not _stated(launch, buffer):
        natural = make_swizzled_layout(array)
        if adopts := natural.swizzle == swizzle and buffer.dims[-2] % 8 == 0:
            directives.annotate_layout({array: natural})
        if not any(isinstance(x, _Guess) and x.buffer is buffer for x in launch.rewrites):
            launch.rewrites.append(_Guess(buffer, adopts, current().here(), set()))
    if layout := layout_of(array):
        found = Shared(array, *_unswizzled(layout))
    else:
        steps = [values.static(step, "a stride") for step in array.strides]
        forward = Digits(0, tuple((axis, 1, None, step) for axis, step in enumerate(steps)))
        radixes = zip(steps, (None, *buffer.dims[1:]), strict=True)
        found = Shared(array, 0, forward, [Digits(0, ((0, step, radix, 1),)) for step, radix in radixes])
    if found.swizzle not in (0, swizzle):
        message = f"{what} is swizzled by {swizzle} bytes, but the layout of {array.name} by {found.swizzle}"
        raise UnsupportedError(message, hint="make the two agree")
    return found
