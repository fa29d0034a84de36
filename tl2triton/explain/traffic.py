"""A sample of the addresses that one block touches, and an estimate of how often it runs each statement.

Sizes get a typical value, a long loop shows its second step, and loaded integers are taken to be scattered.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tl2triton.errors import Location
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.stmt import Block, For, If, Let, Parallel, Stmt, Store, While
from tl2triton.passes.analysis.threads import Value, evaluate
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.context import Facts

SECTOR = 32
"""The bytes that global memory moves at once."""
VECTOR = 16
_SIZE, _TRIPS = 4096, 16
"""Stand for a run-time size, and for the steps of a loop that the data decide."""
_SHORT_LOOP = 32
"""A thread's accesses in a loop that is no longer are made together, or meet in the cache."""
_MOST_LANES = 1 << 16


class Source(enum.IntEnum):
    """What a sample depends on, beside places and sizes."""

    PLAIN = 0
    ONE_LOAD = 1
    GATHER = 2
    UNKNOWN = 3


Sample = tuple[Value, Source]


@dataclass
class Stream:
    """A block's reads of one tensor, or its writes, in one loop. Those that fill one another's gaps count together."""

    tensor: Buffer
    writes: bool
    loc: Location | None
    repeats: float
    source: Source = Source.PLAIN
    offsets: list[np.ndarray] = field(default_factory=list)

    @cached_property
    def _addresses(self) -> np.ndarray:
        return np.unique(np.concatenate(self.offsets) * self.tensor.dtype.bits // 8)

    @property
    def width(self) -> int:
        return max(self.tensor.dtype.bits // 8, 1)

    @property
    def used_bytes(self) -> float:
        return len(self._addresses) * self.width * self.repeats

    @cached_property
    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first byte and the length of each run of neighbours."""
        firsts = np.flatnonzero(np.diff(self._addresses, prepend=self._addresses[0] - 2 * self.width) != self.width)
        return self._addresses[firsts], np.diff(firsts, append=len(self._addresses)) * self.width

    @property
    def moved_bytes(self) -> float:
        return len(np.unique(self._addresses // SECTOR)) * SECTOR * self.repeats


@dataclass(frozen=True)
class _Lanes:
    """The threads, or the iterations of the loops that run at once, `repeats` times over."""

    active: np.ndarray
    values: dict[Var | Buffer, Sample | None]
    repeats: float = 1
    loop: Stmt | None = None
    parent: _Lanes | None = None
    origin: np.ndarray | slice = field(default_factory=lambda: slice(None))
    """The lane of `parent` that each one continues."""

    def find(self, key: Var | Buffer) -> Sample | None:
        if key not in self.values and self.parent and (found := self.parent.find(key)):
            value, source = found
            self.values[key] = value[self.origin] if isinstance(value, np.ndarray) else value, source
        return self.values.get(key)

    def times(self, axes: Sequence[Var], extents: Sequence[int], keep: bool = True) -> _Lanes:
        """With an inner box for each lane; or, unless they `keep`, with that box in place of them."""
        own, shown = len(self.active) if keep else 1, list(extents)
        while own * math.prod(shown) > _MOST_LANES and max(shown) > 1:
            shown[shown.index(max(shown))] = (max(shown) + 1) // 2
        outer, *inner = np.indices((own, *shown)).reshape(len(shown) + 1, -1)
        active = self.active[outer] if keep else np.ones(len(outer), bool)
        lanes = _Lanes(active, {}, self.repeats * math.prod(extents) / math.prod(shown), self.loop, self, outer)
        lanes.values.update((axis, (index, Source.PLAIN)) for axis, index in zip(axes, inner, strict=True))
        return lanes


class Traffic:
    def __init__(self, program: Program, kernel: Kernel, facts: Facts) -> None:
        self.runs: dict[Stmt, float] = {}
        """How often the block runs a statement; in a parallel loop, each iteration counts."""
        self._streams: dict[tuple[Buffer, bool, Stmt | None, float], Stream] = {}
        stores = [stmt for stmt in visit.walk(kernel.body) if visit.target_of(stmt)]
        self._computed = visit.written(stmt for stmt in stores if not (isinstance(stmt, Store) and _copies(stmt.value)))
        values: dict[Var | Buffer, Sample | None] = {kernel.thread: (np.arange(kernel.threads), Source.PLAIN)}
        for var in (*program.sizes, *(param for param in program.params if isinstance(param, Var))):
            values[var] = _SIZE + (var.name in facts.ragged), Source.PLAIN
        for tensor in (param for param in program.params if isinstance(param, Buffer) and param.strides):
            if isinstance(last := build.strides_of(tensor)[-1], Var):
                values[last] = 1, Source.PLAIN
        for block, extent in zip(kernel.blocks, kernel.grid, strict=True):
            values[block] = int(build.as_int(extent) != 1), Source.PLAIN
        with np.errstate(all="ignore"):
            self._follow(kernel.body, _Lanes(np.ones(kernel.threads, bool), values), False)
        self.streams = list(self._streams.values())
        self.bytes = sum(stream.used_bytes for stream in self.streams)

    def _sample(self, node: Expr, lanes: _Lanes) -> Sample:
        worst = Source.PLAIN

        def leaf(part: Expr) -> Value:
            nonlocal worst
            value, source = self._leaf(part, lanes)
            worst = max(worst, source)
            return value

        try:
            return evaluate(node, leaf), worst
        except OverflowError:  # NumPy refuses the largest uint64 constants.
            return np.arange(len(lanes.active)), Source.UNKNOWN

    def _leaf(self, node: Expr, lanes: _Lanes) -> Sample:
        key = node.buffer if isinstance(node, Load) else node
        if isinstance(key, Var | Buffer) and (found := lanes.find(key)):
            return found
        operands = [self._sample(operand, lanes) for operand in node.operands]
        seed: Value = 0
        for value, _ in operands:
            seed = (seed + value + 1) * 48271 % 2147483647
        is_own = isinstance(node, Var) or (isinstance(node, Load) and node.buffer.space is Space.LOCAL)
        if not is_own and np.ptp(seed) == 0 and all(source < Source.UNKNOWN for _, source in operands):
            return 1, Source.ONE_LOAD
        if isinstance(node, Load) and not is_own and not (node.buffer.on_chip and node.buffer.root in self._computed):
            return seed * seed % 1000003, Source.GATHER
        return np.arange(len(lanes.active)), Source.UNKNOWN

    def _count(self, node: Expr, lanes: _Lanes) -> int:
        value, source = self._sample(node, lanes)
        return max(int(np.max(value)), 1) if source is Source.PLAIN else _TRIPS

    def _follow(self, body: Block, lanes: _Lanes, in_parallel: bool) -> None:
        for stmt in body:
            self.runs[stmt] = lanes.repeats * (int(lanes.active.sum()) if in_parallel else 1)
            for tile in visit.tiles(stmt):
                if all(tile.extents):
                    self._record(stmt, tile.element.loads, lanes.times(tile.axes, tile.extents, keep=False))
            if not visit.tiles(stmt):
                self._record(stmt, (*visit.loads_of(stmt), *visit.targets_of(stmt)), lanes)
            if isinstance(stmt, Let):
                lanes.values[stmt.var] = self._sample(stmt.value, lanes)
            elif isinstance(stmt, Store) and stmt.target.buffer.on_chip and stmt.target.buffer.count == 1:
                lanes.values[stmt.target.buffer] = self._sample(stmt.value, lanes)
            elif isinstance(stmt, Parallel):
                extents = [self._count(extent, lanes) for extent in stmt.extents]
                self._follow(stmt.body, lanes.times(stmt.axes, extents, in_parallel or stmt.per_thread), True)
            elif isinstance(stmt, For):
                self._follow(stmt.body, self._steps(stmt, lanes), in_parallel)
            elif isinstance(stmt, While):
                self._follow(stmt.body, replace(lanes, repeats=lanes.repeats * _TRIPS, loop=stmt), in_parallel)
            elif isinstance(stmt, If):
                holds, source = self._sample(stmt.condition, lanes)
                for arm, taken in (
                    (stmt.body, lanes.active & (holds != 0)),
                    (stmt.orelse, lanes.active & (holds == 0)),
                ):
                    is_known = source is Source.PLAIN and taken.any()
                    self._follow(arm, replace(lanes, active=taken) if is_known else lanes, in_parallel)
            for buffer in visit.written((stmt,)) if visit.blocks(stmt) or not isinstance(stmt, Store) else ():
                lanes.values[buffer] = None

    def _steps(self, loop: For, lanes: _Lanes) -> _Lanes:
        step = Var("step")
        trips = self._count(build.binary("ceildiv", build.sub(loop.stop, loop.start), loop.step), lanes)
        fits = len(lanes.active) * trips * _breadth(loop.body) <= _MOST_LANES
        if trips <= _SHORT_LOOP and fits and not any(map(visit.is_tile_operation, visit.walk(loop.body))):
            inner = lanes.times((step,), (trips,))
        else:
            inner = _Lanes(lanes.active, {step: (int(trips > 1), Source.PLAIN)}, lanes.repeats * trips, loop, lanes)
        inner.values[loop.var] = self._sample(build.add(loop.start, build.mul(step, loop.step)), inner)
        return inner

    def _record(self, stmt: Stmt, elements: Sequence[Load], lanes: _Lanes) -> None:
        for element in (element for element in elements if element.buffer.space is Space.GLOBAL):
            tensor, writes = element.buffer, element in visit.targets_of(stmt)
            offsets, source = np.zeros(len(lanes.active), np.int64), Source.PLAIN
            for index, stride in zip(element.indices, build.strides_of(tensor), strict=True):
                value, of = self._sample(index, lanes)
                offsets, source = offsets + value * self._sample(stride, lanes)[0], max(source, of)
            key = tensor, writes, lanes.loop, lanes.repeats
            stream = self._streams.setdefault(key, Stream(tensor, writes, stmt.loc, lanes.repeats))
            stream.offsets.append(offsets[lanes.active])
            stream.source = max(stream.source, source)


def _breadth(body: Block) -> int:
    """The most lanes that a block's short loops make of one. Inner loops have the first claim on the sample."""

    def own(stmt: Stmt) -> int:
        if isinstance(stmt, Parallel):
            return math.prod(build.as_int(extent) or 1 for extent in stmt.extents)
        trips = (constant_trips(stmt) or 1) if isinstance(stmt, For) else 1
        return trips if trips <= _SHORT_LOOP else 1

    return max((own(stmt) * _breadth(block) for stmt in body for block in visit.blocks(stmt)), default=1)


def _copies(value: Expr) -> bool:
    while isinstance(value, Op) and value.name == "cast":
        value = value.args[0]
    return isinstance(value, Load) and not value.buffer.on_chip
