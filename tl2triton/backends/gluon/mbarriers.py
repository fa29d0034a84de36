"""Roles that run side by side meet at the hardware's mbarriers.

A role's TMA loads first become cp.async copies by its threads. Each thread has the barrier await its copies, as it
would have awaited their bytes. `bulk.py` then gives TMA those that it can make.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tl2triton.backends.gluon.divergence import WARP, Divergence, Region
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import UINT64
from tl2triton.ir.expr import Buffer, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import AsyncWait, Commit, Copy, Expect
from tl2triton.ir.stmt import Arrive, Block, If, Stmt, Wait
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.races import Race


def has_mbarriers(kernel: Kernel) -> bool:
    return any(isinstance(stmt, Arrive | Wait) for stmt in visit.walk(kernel.body))


def mbarriers_of(kernel: Kernel) -> list[Buffer]:
    named = (stmt.barrier for stmt in visit.walk(kernel.body) if isinstance(stmt, Arrive | Wait | Expect))
    return list(dict.fromkeys((*named, *(x for x in visit.buffers(kernel.body) if x.space is Space.BARRIER))))


def track_copies(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Afterwards an `Expect` is a thread's own copies, and an `Arrive` is by each thread that reaches it."""
    divergence, change = Divergence(kernel, context), dict[Stmt, Block]()
    regions = list(divergence.regions(kernel.body))
    for position, (stmt, region) in enumerate(regions):
        if isinstance(stmt, Copy) and stmt.barrier and stmt.index:
            is_shared = region.team.count >= WARP and any(map(visit.is_tile_operation, visit.walk(stmt.body)))
            if not (is_shared or plan.is_as_written):
                raise Inexpressible("single threads would have to make this TMA copy", stmt.loc)
            _check_tracked(stmt, region, regions[:position], regions[position:])
            copy = replace(stmt, unit="cp_async", commits=False)
            change[stmt] = copy, Expect(stmt.barrier, stmt.index, spelling="tma_copy", loc=stmt.loc)
        elif isinstance(stmt, Expect) and stmt.bytes is not None:
            change[stmt] = ()
        elif isinstance(stmt, Arrive):
            change[stmt] = tuple(_arrival(stmt, region, kernel))
    return divergence.rewritten(change)


def _check_tracked(
    copy: Copy, region: Region, before: list[tuple[Stmt, Region]], after: list[tuple[Stmt, Region]]
) -> None:
    """The phase must stay open until every thread of the copy has joined it."""

    def arrivals(pairs: list[tuple[Stmt, Region]]) -> list[tuple[Arrive, Region]]:
        return [(stmt, inner) for stmt, inner in pairs if isinstance(stmt, Arrive) and stmt.barrier is copy.barrier]

    counts_bytes = any(stmt.bytes is not None for stmt, _ in arrivals(before + after))
    if not any(region.span.holds(inner.span) for _, inner in arrivals(after if counts_bytes else before + after)):
        raise Inexpressible("the threads of this copy do not arrive at its barrier", copy.loc)


def _arrival(stmt: Arrive, region: Region, kernel: Kernel) -> Iterator[Stmt]:
    if stmt.after == "copy" and stmt.block is not None:
        yield from (Commit("copy", spelling="copy", loc=stmt.loc), AsyncWait("copy", build.const(0), spelling="copy"))
    elif stmt.after == "copy":
        yield Expect(stmt.barrier, stmt.index, spelling="cp_async_barrier_noinc", loc=stmt.loc)
    plain = replace(stmt, elected=False, bytes=None, after=None if stmt.after == "copy" else stmt.after)
    if stmt.elected and not region.is_converged:
        raise Inexpressible("threads decide at run time which of them arrives here", stmt.loc)
    yield If(build.binary("eq", kernel.thread, region.team.first), (plain,), loc=stmt.loc) if stmt.elected else plain


def settle_races(kernel: Kernel, context: Context, races: list[Race]) -> Kernel:
    """Makes the loser of each race wait for its winner, at a new mbarrier. Both must run once in each block."""
    divergence = Divergence(kernel, context)
    regions = list(divergence.regions(kernel.body))

    def place(access: Stmt) -> tuple[Stmt, Region]:
        path = [pair for pair in regions if access in visit.walk(pair[:1])]
        if not path or not all(isinstance(x, If) and divergence.static(x.condition) is not None for x, _ in path[:-1]):
            raise Inexpressible("two roles race here, perhaps many times", access.loc)
        return path[-1]

    change: dict[Stmt, Block] = {}
    for (winner, region), (loser, _) in dict.fromkeys((place(race.winner), place(race.loser)) for race in races):
        one, zero = build.const(1), build.const(0)
        barrier = Buffer("order", UINT64, (one,), Space.BARRIER, arrive_counts=(int(region.active.sum()),))
        change[winner] = *change.get(winner, (winner,)), Arrive(barrier, zero, loc=winner.loc)
        change[loser] = Wait(barrier, zero, zero, loc=loser.loc), *change.get(loser, (loser,))
    return divergence.rewritten(change)
