"""The scopes of TVM's script: launched threads, and blocks with their predicates and safe values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tl2triton import limits
from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, values
from tl2triton.frontend.builder import Builder, Frame, current
from tl2triton.frontend.values import Symbolic, Value
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Buffer, Expr
from tl2triton.ir.printer import show
from tl2triton.ir.stmt import Assume, Block, If, Let
from tl2triton.language import launch, safe_values

_TAGS = [f"{kind}Idx.{axis}" for kind in ("block", "thread") for axis in "xyz"]
_LAUNCHED, _BLOCK = "launched threads", "open block"


class env_thread(Symbolic):
    """The block or thread index that a tag such as "threadIdx.x" names. `T.launch_thread` gives it its value."""

    def __init__(self, thread_tag: str, dtype: Any = "int32") -> None:
        if thread_tag not in _TAGS:
            raise UnsupportedError(f"{thread_tag!r} is no block or thread index", hint=f"use one of {', '.join(_TAGS)}")
        self.tag, self.element = thread_tag, values.dtype(dtype).element
        self.index: Expr | None = None

    @property
    def parts(self) -> tuple[Expr, ...]:
        if self.index is None:
            raise CompileError(f"{self.tag} is used before T.launch_thread")
        return (build.cast(self.index, self.element),)


class _Launched(Value):
    """An index, which `with` may bind. A kernel that its launch began ends with that block."""

    def __init__(self, index: Expr, depth: int | None) -> None:
        super().__init__(index)
        self._depth = depth

    def __enter__(self) -> Value:
        return Value(values.expr(self))

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is None and self._depth is not None:
            current().close(self._depth)


def launch_thread(thread: Any, extent: Any) -> Any:
    """The index along "blockIdx.x", "threadIdx.y" and so on. Outside T.Kernel, it begins a kernel."""
    builder, named = current(), thread if isinstance(thread, env_thread) else env_thread(thread)
    size, place = builder.expanded(arrays.extent(extent, f"the extent of {named.tag}")), _TAGS.index(named.tag)
    depth = _begin(builder) if builder.launch is None else None
    started = builder.launched()
    declared = builder.attributes.get(_LAUNCHED)
    if declared is not None and place not in declared and not builder.probing:
        _extend(builder, declared, place, size)
    have = (*started.kernel.grid, *map(build.const, started.thread_extents))[place]
    if values.constant_of(build.sub(have, size)) != 0 and not builder.probing:
        raise UnsupportedError(f"T.launch_thread asks for {show(size)} along {named.tag}, the kernel has {show(have)}")
    if place < 3:
        named.index = started.kernel.blocks[place]
    elif declared is None:
        named.index = values.expr(launch.get_thread_binding(place - 3))
    else:
        inner = math.prod(started.thread_extents[: place - 3])
        named.index = build.binary("floormod", build.binary("floordiv", started.kernel.thread, inner), have)
    return _Launched(values.expr(named), depth)


def takes_launches(builder: Builder) -> bool:
    """Whether no T.Kernel has set the extents."""
    return builder.launch is None or _LAUNCHED in builder.attributes


def _begin(builder: Builder) -> int:
    """Opens a kernel that lasts as long as the block around it. Its extents come one by one, so nothing is assumed."""
    depth, outer = len(builder.frames), builder.attributes
    launch.Kernel(*[INT32.highest] * 3, threads=limits.MAX_THREADS).__enter__()
    started = builder.launched()
    started.kernel, started.thread_extents = replace(started.kernel, grid=(arrays.ONE,) * 3, threads=1), (1, 1, 1)
    builder.attributes = {**outer, _LAUNCHED: set()}

    def finish(body: Block) -> Block:
        builder.kernels.append(started.finished(body))
        builder.launch, builder.attributes = None, outer
        return ()

    builder.frames[-1].finish = finish
    return depth


def _extend(builder: Builder, declared: set[int], place: int, size: Expr) -> None:
    started, frame = builder.launched(), builder.frames[-1]
    is_start = frame.kind == "kernel" and all(isinstance(item, Let | Assume) for item in frame.items)
    if not is_start or (place >= 3 and place < max(declared, default=0)):
        hint = "launch all indices before the first statement, the threads' in the order x, y, z; or use T.Kernel"
        raise UnsupportedError(f"{_TAGS[place]} is launched too late", hint=hint)
    declared.add(place)
    if place < 3:
        if not builder.is_known_at_launch(size):
            raise CompileError(f"the extent `{show(size)}` is not known when the kernel is launched")
        builder.check(size)
        grid: Any = (*started.kernel.grid[:place], size, *started.kernel.grid[place + 1 :])
        started.kernel = replace(started.kernel, grid=grid)
        return
    extents = list(started.thread_extents)
    extents[place - 3] = values.static(size, f"the extent of {_TAGS[place]}")
    if not 1 <= math.prod(extents) <= limits.MAX_THREADS:
        raise CompileError(f"a block has 1 to {limits.MAX_THREADS} threads, got {math.prod(extents)}")
    started.kernel, started.thread_extents = replace(started.kernel, threads=math.prod(extents)), tuple(extents)


@dataclass
class OpenBlock:
    """A `T.sblock`: the frame that holds it, and how many items and names that had before it."""

    frame: Frame
    items: int
    names: int
    depth: int | None = None
    """How many frames stay open after it, if a `T.where` or a kernel has begun inside."""
    safe_values: dict[Buffer, Expr] = field(default_factory=dict)


def innermost_block() -> OpenBlock | None:
    """The `T.sblock` that is open, if it is inside the kernel."""
    builder = current()
    found = builder.attributes.get(_BLOCK)
    inside = itertools.dropwhile(lambda frame: frame.kind != "kernel", builder.frames)
    return found if found and found.frame in inside else None


@contextmanager
def block() -> Iterator[None]:
    """The body of a `T.sblock`, with which a `T.where`, a safe value or a kernel that begins in it ends."""
    builder = current()
    outer, frame, depth = builder.attributes, builder.frames[-1], len(builder.frames)
    own = OpenBlock(frame, len(frame.items), len(frame.bound), None if builder.launch else depth)
    builder.attributes = {**outer, _BLOCK: own}
    yield
    builder.close(depth if own.safe_values else own.depth or len(builder.frames))
    for tensor, value in own.safe_values.items():
        frame.items[own.items :] = safe_values.scoped(builder.launched(), frame.items[own.items :], tensor, value)
    builder.attributes = outer


def where(predicate: Any) -> None:
    """The condition under which the whole of the `T.sblock` or `T.Kernel` around it runs."""
    builder, test = current(), values.truth(predicate)
    started = builder.launched("T.where")
    kernel = next(frame for frame in builder.frames if frame.kind == "kernel")
    own = innermost_block() or OpenBlock(kernel, 0, len(started.kernel.blocks) + 1)
    if (frame := own.frame) is not builder.frames[-1]:
        raise CompileError("T.where must be directly inside T.sblock or T.Kernel, once", hint="use `if`")
    test, earlier, names = builder.expanded(test), frame.items[own.items :], frame.bound[own.names :]
    if not test.variables.isdisjoint(names):
        raise CompileError("the condition of T.where is needed before its block, which computes it", hint="use `if`")
    by_thread, loc = builder.differs_by_thread(test), builder.here()

    def finish(branch: If) -> Block:
        if by_thread and any(map(visit.is_tile_operation, visit.walk(branch.body))):
            raise UnsupportedError("T.where keeps threads from their share of a tile operation", loc, "use `if`")
        return (branch,)

    del frame.items[own.items :], frame.bound[own.names :]
    own.depth = len(builder.frames)
    builder.open_statement("branch", If(test, ()), finish)
    builder.frames[-1].items += earlier
    builder.frames[-1].bound += names
