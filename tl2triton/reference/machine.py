"""The state of a running block, and the value of an expression in it."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np

from tl2triton.errors import SanitizerError, UnsupportedError
from tl2triton.ir import build, sizes
from tl2triton.ir.dtypes import BOOL, INT64, DType
from tl2triton.ir.expr import Apply, Buffer, Const, Expr, Load, Op, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Stmt
from tl2triton.reference import memory, scalars
from tl2triton.reference.barriers import Barrier
from tl2triton.reference.coroutines import Scheduler
from tl2triton.reference.lanes import THREAD, Lanes
from tl2triton.reference.memory import Elements
from tl2triton.reference.monitor import Monitor, cite
from tl2triton.reference.scalars import Array
from tl2triton.reference.survey import Survey

TritonCaller = Callable[[Any, Sequence[Array], tuple[int, ...]], Array]
"""Runs a user's `@triton.jit` function on arrays (one of no dimensions is a scalar) for a result of a given shape."""


class Follower(abc.ABC):
    """Unlike a monitor, it sees the machine, and can work out how a value came about."""

    def begin(self, machine: Machine, stmt: Stmt, lanes: Lanes) -> None:  # noqa: B027
        """`lanes` start a statement, or test a `While` again."""

    def out_of_range(self, machine: Machine, element: Load, lanes: Lanes) -> None:  # noqa: B027
        """For some of the lanes, `element` is outside its buffer."""

    @abc.abstractmethod
    def following(self, machine: Machine, stmt: Stmt, lanes: Lanes) -> AbstractContextManager[None]:
        """Stands round a statement that holds no others."""

    @abc.abstractmethod
    def block_ended(self, block: tuple[int, ...]) -> None:
        """The block's on-chip memory is gone."""


@dataclass
class Call:
    """What the kernels of one evaluation share."""

    values: dict[Var, sizes.Number]
    monitor: Monitor
    triton_caller: TritonCaller | None
    memory: dict[Buffer, Array] = field(default_factory=dict)
    follower: Follower | None = None

    def __post_init__(self) -> None:
        self.geometry = cache(self._geometry)

    def _geometry(self, buffer: Buffer) -> tuple[list[int], list[int]]:
        """A buffer's shape and strides in this call."""
        shape = [sizes.evaluate(extent, self.values) for extent in buffer.shape]
        strides = buffer.strides or build.row_major([build.const(extent, INT64) for extent in shape])
        return shape, [sizes.evaluate(stride, self.values) for stride in strides]

    def span(self, buffer: Buffer) -> int:
        return memory.span(*self.geometry(buffer), buffer.dtype)

    def call_triton(self, function: Any, args: Sequence[Array], shape: tuple[int, ...], dtype: DType) -> Array:
        if self.triton_caller is None:
            raise UnsupportedError(
                "the reference evaluator cannot run T.call_triton by itself",
                hint="pass triton_caller=tl2triton.runtime.sanitize.call_triton",
            )
        return scalars.convert(self.triton_caller(function, args, shape).reshape(-1), dtype)


@dataclass
class Launch:
    """What the blocks of one kernel share."""

    call: Call
    kernel: Kernel
    blocks: int
    grid_arrivals: int = 0
    machines: dict[tuple[int, ...], Machine] = field(default_factory=dict)
    """The blocks that have started and not ended."""
    cluster_barriers: dict[tuple[int, ...], Barrier] = field(default_factory=dict)

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.kernel)


class Machine:
    """One block: its on-chip memory, its barriers and its tasks."""

    def __init__(self, launch: Launch, block: tuple[int, ...]) -> None:
        self.launch, self.block = launch, block
        self.cluster_phases = np.zeros(launch.kernel.threads, np.int64)
        """How often each thread has arrived at its cluster's barrier."""
        self.call = launch.call
        self.monitor, self.follower = launch.call.monitor, launch.call.follower
        self.scheduler = Scheduler(self.monitor)
        self.on_chip: dict[Buffer, Array] = {}
        self.barriers: dict[Hashable, Barrier] = {}

    def begin(self, stmt: Stmt, lanes: Lanes) -> None:
        self.scheduler.progress += 1
        self.monitor.begin(stmt, lanes)
        if self.follower:
            self.follower.begin(self, stmt, lanes)

    def value(self, node: Expr, lanes: Lanes, known: dict[Expr, Array] | None = None) -> Array:
        if isinstance(node, Var):
            return lanes[node]
        known = {} if known is None else known
        if node not in known:
            known[node] = self._compute(node, lanes, known)
        return known[node]

    def integer(self, node: Expr, lanes: Lanes) -> Array:
        return self.value(node, lanes).astype(np.int64)

    def member(self, rank: int) -> tuple[int, ...]:
        """The index of a block of this one's cluster."""
        sizes = self.launch.kernel.cluster
        places = zip(self.block, sizes, np.unravel_index(rank, sizes, "F"), strict=True)
        return tuple(index - index % size + int(place) for index, size, place in places)

    def neighbours(self, stmt: Stmt, rank: Expr, lanes: Lanes) -> Iterator[tuple[Machine, Lanes]]:
        """Each block of the cluster that a statement reaches into, and the lanes that do."""
        ranks = lanes.each(self.integer(rank, lanes))
        for number in np.unique(ranks).tolist():
            if not 0 <= number < math.prod(self.launch.kernel.cluster):
                raise SanitizerError(f"{cite(stmt.loc)}\n  no block of the cluster has the rank {number}")
            if (block := self.member(number)) not in self.launch.machines:
                raise SanitizerError(f"{cite(stmt.loc)}\n  block {block} may have ended; end with T.cluster_sync")
            yield self.launch.machines[block], lanes.where(ranks == number)

    def locate(self, element: Load, lanes: Lanes, home: Machine | None = None) -> tuple[Elements, Array]:
        """Where `element` is for each lane, and whether it is inside its buffer."""
        buffer = element.buffer
        indices = [self.integer(index, lanes) for index in element.indices]
        if buffer.space is Space.POINTER:
            return memory.pointed_to(buffer, *indices), np.ones(1, bool)
        data = (home or self)._bytes_of(buffer.root)
        length = len(data) * 8 // buffer.dtype.bits
        offsets, inside = np.zeros(1, np.int64), np.ones(1, bool)
        for index, extent, stride in zip(indices, *self.call.geometry(buffer), strict=True):
            offsets, inside = offsets + index * stride, inside & (index >= 0) & (index < extent)
        if buffer.space is Space.LOCAL:
            offsets = offsets + lanes[THREAD].astype(np.int64) * (length // self.launch.kernel.threads)
        if buffer.base:
            inside = inside & (offsets < length)
        return Elements(buffer, indices, data, offsets, (home or self).block if buffer.on_chip else None), inside

    def reach(self, element: Load, lanes: Lanes, home: Machine | None = None) -> tuple[Elements, Array, Lanes]:
        """The elements that are inside their buffer, which lanes have one, and those lanes."""
        elements, inside = self.locate(element, lanes, home)
        if inside.all():
            return elements, inside, lanes
        self.monitor.out_of_range(elements, inside, lanes)
        if self.follower:
            self.follower.out_of_range(self, element, lanes)
        inside = lanes.each(inside)
        return elements[inside], inside, lanes.where(inside)

    def store(self, elements: Elements, values: Array, lanes: Lanes) -> None:
        self.monitor.access("write", elements, lanes, values)
        elements.write(values)
        lanes.task.stored_bits += lanes.count * elements.buffer.dtype.bits

    def _bytes_of(self, root: Buffer) -> Array:
        if not root.on_chip:
            return self.call.memory[root]
        if root not in self.on_chip:
            size = self.call.span(root)
            if root.space is Space.LOCAL:
                self.on_chip[root] = np.zeros(-(-size // 8) * 8 * self.launch.kernel.threads, np.uint8)
            else:
                self.on_chip[root] = np.full(size, memory.UNDEFINED, np.uint8)
        return self.on_chip[root]

    def _compute(self, node: Expr, lanes: Lanes, known: dict[Expr, Array]) -> Array:
        if isinstance(node, Const):
            return scalars.constant(node.value, node.dtype)
        if isinstance(node, Load):
            return self._load(node, lanes)
        if isinstance(node, Apply):
            values = (self.value(arg, lanes, known) for arg in node.args)
            args = [
                x.reshape(()) if isinstance(a, Const) else lanes.each(x) for a, x in zip(node.args, values, strict=True)
            ]
            return self.call.call_triton(node.function, args, (lanes.count,), node.dtype)
        assert isinstance(node, Op)
        if node.name == "address":
            assert isinstance(node.args[0], Load)
            elements, _ = self.locate(node.args[0], lanes)
            return elements.memory.ctypes.data + elements.offsets * elements.buffer.dtype.bits // 8
        if node.name == "select":
            return self._select(self.value(node.args[0], lanes, known), node.args[1], node.args[2], lanes, known)
        if node.dtype is BOOL and node.name in ("and", "or"):
            # Skipping the right side changes no value, and keeps `i < n and x[i] > 0` clean for the sanitizer.
            then, otherwise = (node.args[1], build.FALSE) if node.name == "and" else (build.TRUE, node.args[1])
            return self._select(self.value(node.args[0], lanes, known), then, otherwise, lanes, known)
        return scalars.apply(node.name, node.dtype, *(self.value(arg, lanes, known) for arg in node.args))

    def _select(self, chosen: Array, then: Expr, otherwise: Expr, lanes: Lanes, known: dict[Expr, Array]) -> Array:
        if chosen.all() or not chosen.any():
            return self.value(then if chosen[0] else otherwise, lanes, known)
        if not then.loads and not otherwise.loads:
            return np.where(chosen, self.value(then, lanes, known), self.value(otherwise, lanes, known))
        result = np.empty(lanes.count, then.dtype.numpy)
        result[chosen] = self.value(then, lanes.where(chosen))
        result[~chosen] = self.value(otherwise, lanes.where(~chosen))
        return result

    def _load(self, node: Load, lanes: Lanes) -> Array:
        elements, inside, readers = self.reach(node, lanes)
        if readers.count:
            self.monitor.access("read", elements, readers)
        if readers is lanes:
            return elements.read()
        safe = self.launch.kernel.safe_value(node.buffer)
        result = np.zeros(lanes.count, node.dtype.numpy)
        if safe is not None:
            result[:] = scalars.convert(self.value(safe, lanes), node.dtype)
        if readers.count:
            result[inside] = elements.read()
        return result
