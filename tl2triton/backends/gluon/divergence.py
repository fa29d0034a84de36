"""Which threads reach a statement, and between which of them a value may differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import conjuncts
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tl2triton.ir.intrinsics import WARP
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, Collective, For, If, Intrinsic, Let, Parallel, Stmt, While
from tl2triton.passes.analysis.rewriting import whole_scope
from tl2triton.passes.analysis.threads import Threads
from tl2triton.passes.context import Context

Cuts = int
"""A set of bits. Bit t says that a value may differ between the threads t - 1 and t."""

EVERYWHERE: Cuts = (1 << 1024) - 2
BETWEEN_WARPS: Cuts = sum(1 << first for first in range(WARP, 1024, WARP))


def cuts_of(values: np.ndarray) -> Cuts:
    return int.from_bytes(np.packbits(values[1:] != values[:-1], bitorder="little").tobytes(), "little") << 1


@dataclass(frozen=True)
class Team:
    """Consecutive threads that carry out a tile operation together."""

    first: int
    count: int

    @staticmethod
    def of(active: np.ndarray) -> Team:
        """The first run of active threads."""
        first = int(active.argmax())
        return Team(first, max(int(np.append(active[first:], False).argmin()), 1))

    @property
    def stop(self) -> int:
        return self.first + self.count

    @property
    def cuts(self) -> Cuts:
        """Those that part its threads."""
        return (1 << self.stop) - (2 << self.first)

    def is_aligned(self, size: int = WARP) -> bool:
        return self.first % size == 0 and self.count % size == 0

    @property
    def is_in_one_warp(self) -> bool:
        return self.first // WARP == (self.stop - 1) // WARP

    def holds(self, other: Team) -> bool:
        return self.first <= other.first and other.stop <= self.stop

    def mask(self, threads: int) -> np.ndarray:
        index = np.arange(threads)
        return (self.first <= index) & (index < self.stop)


@dataclass(frozen=True, eq=False)
class Region:
    """Where a statement stands."""

    active: np.ndarray
    """The threads that the conditions on the thread index let through."""
    control: Cuts = 0
    """Between which of those threads the other conditions and the loops' bounds may differ."""
    loops: tuple[For, ...] = ()

    @property
    def team(self) -> Team:
        return Team.of(self.active)

    @property
    def span(self) -> Team:
        """From the first active thread to the last."""
        threads = np.flatnonzero(self.active)
        return Team(int(threads[0]), int(threads[-1] - threads[0]) + 1) if len(threads) else self.team

    @property
    def is_converged(self) -> bool:
        """Whether all the active threads come if one does."""
        return not self.control & self.span.cuts


class Divergence:
    """Calling it gives the cuts of an expression that stands outside parallel loops."""

    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.scope = kernel, whole_scope(kernel, context)
        self.threads = Threads(kernel, self.scope)
        self.top = Region(self.threads.all)
        self._static: dict[Expr, np.ndarray | None] = {}
        self._held: dict[Var | Buffer, Cuts] = {kernel.thread: EVERYWHERE}
        self._known: dict[Expr, Cuts] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._flow(kernel.body, 0)

    def learn(self, body: Block) -> None:
        """Takes in bindings that are new to the kernel."""
        self._flow(body, 0)

    def static(self, node: Expr) -> np.ndarray | None:
        """An integer for each thread, if nothing but the thread index decides it."""
        if node not in self._static:
            self._static[node] = None if node.loads or node.dtype.is_float else self.threads.values(node)
        return self._static[node]

    def __call__(self, node: Expr) -> Cuts:
        if node not in self._known:
            self._known[node] = self._cuts(node)
        return self._known[node]

    def _cuts(self, node: Expr) -> Cuts:
        if isinstance(node, Var):
            return self._held.get(node, 0)
        if node.variables == {self.kernel.thread} and (values := self.static(node)) is not None:
            return cuts_of(values)
        parts = node.operands
        if isinstance(node, Op) and node.name in ("floordiv", "truncdiv", "shr"):
            atoms = tuple(self.scope.linear(node).terms)
            parts = parts if any(atom.size >= node.size for atom in atoms) else atoms
        cuts = self._held.get(node.buffer.root, 0) if isinstance(node, Load) else 0
        for part in parts:
            cuts |= self(part)
        return cuts

    def _hold(self, holder: Var | Buffer, cuts: Cuts) -> None:
        if cuts & ~self._held.get(holder, 0):
            self._held[holder] = self._held.get(holder, 0) | cuts
            self._changed = True
            self._known.clear()

    def _flow(self, body: Block, control: Cuts) -> None:
        for stmt in body:
            own = 0
            for node in visit.expressions(stmt):
                own |= self(node)
            if isinstance(stmt, Let):
                self._hold(stmt.var, own)
            elif isinstance(stmt, For):
                self._hold(stmt.var, self(stmt.start) | self(stmt.step))
            elif isinstance(stmt, Collective):
                self._hold(stmt.result, self._of_collective(stmt))
            elif isinstance(stmt, Atomic | Parallel | Intrinsic):
                own = own if isinstance(stmt, Intrinsic) and not stmt.op.varies else EVERYWHERE
                for var in visit.bound_by(stmt):
                    self._hold(var, own)
            if (target := visit.target_of(stmt)) and target.buffer.space is Space.LOCAL:
                self._hold(target.buffer.root, own | control)
            for block in visit.blocks(stmt):
                self._flow(block, control | own)

    def _of_collective(self, stmt: Collective) -> Cuts:
        if stmt.lane is not None:
            return self(stmt.lane) | BETWEEN_WARPS
        if stmt.op == "match" or stmt.stride > 1:
            return EVERYWHERE
        return cuts_of(self.threads.index // stmt.group)

    def inside(self, stmt: Stmt, region: Region) -> list[Region]:
        """The region of each block of a statement."""
        if isinstance(stmt, If):
            return [self._arm(test, region) for test in (stmt.condition, build.unary("not", stmt.condition))]
        if isinstance(stmt, For):
            cuts = self(stmt.start) | self(stmt.stop) | self(stmt.step)
            return [Region(region.active, region.control | cuts, (*region.loops, stmt))]
        return [replace(region, control=region.control | self(stmt.condition)) if isinstance(stmt, While) else region]

    def _arm(self, condition: Expr, region: Region) -> Region:
        active, control = region.active, region.control
        for part in conjuncts(self.scope.definitions.get(condition, condition)):  # type: ignore[call-overload]
            if (values := self.static(part)) is not None:
                active = active & (values != 0)
            else:
                control |= self(part)
        return Region(active, control, region.loops)

    def regions(self, body: Block, region: Region | None = None) -> Iterator[tuple[Stmt, Region]]:
        """Every statement outside parallel loops, parents first."""
        region = region or self.top
        for stmt in body:
            yield stmt, region
            if not isinstance(stmt, Parallel):
                for block, inner in zip(visit.blocks(stmt), self.inside(stmt, region), strict=False):
                    yield from self.regions(block, inner)

    def rewritten(self, change: dict[Stmt, Block]) -> Kernel:
        """The kernel with some statements replaced. The blocks inside a replacement are rewritten too."""

        def block(body: Block) -> Block:
            return tuple(visit.map_blocks(new, block) for stmt in body for new in change.get(stmt, (stmt,)))

        return replace(self.kernel, body=block(self.kernel.body)) if change else self.kernel
