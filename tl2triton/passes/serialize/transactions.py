"""Puts an arrival that expects bytes after the copies that bring them, since only then is its phase complete."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.expr import Expr
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import Copy
from tl2triton.ir.stmt import Arrive, Block, If, Jump, Stmt, Wait
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_wait


def arrive_after_copies(kernel: Kernel, context: Context) -> Kernel:
    """Expects the schedule. An arrival that cannot move stays, and the race that it seems to allow is then reported."""
    if not any(_expects(stmt) for stmt in visit.walk(kernel.body)):
        return kernel
    return replace(kernel, body=_block(kernel.body))


def _expects(stmt: Stmt) -> bool:
    return isinstance(stmt, Arrive) and stmt.bytes is not None


def _block(body: Block) -> Block:
    out = [visit.map_blocks(stmt, _block) for stmt in body]
    for position in reversed(range(len(out))):
        for arrival, guard in reversed(list(_guarded_arrivals(out[position], build.TRUE))):
            moved = If(guard, (arrival,), loc=arrival.loc)
            if (end := _last_copy(arrival, moved, out[position:])) is not None:
                out.insert(position + end + 1, arrival if guard is build.TRUE else moved)
                out[position : position + 1] = _without(out[position], arrival)
    return tuple(out)


def _guarded_arrivals(stmt: Stmt, guard: Expr) -> Iterator[tuple[Arrive, Expr]]:
    if isinstance(stmt, Arrive) and _expects(stmt):
        yield stmt, guard
    elif isinstance(stmt, If):
        for arm, test in ((stmt.body, stmt.condition), (stmt.orelse, build.unary("not", stmt.condition))):
            yield from (found for inner in arm for found in _guarded_arrivals(inner, build.all_of((guard, test))))


def _last_copy(arrival: Arrive, moved: If, rest: list[Stmt]) -> int | None:
    """The last statement after the arrival's own that copies for its phase, and after which it means the same."""
    own = list(visit.walk(rest[:1]))
    if not visit.variables((moved,)).isdisjoint(var for stmt in own for var in visit.bound_by(stmt)):
        return None
    last, read = None, visit.read((moved,))
    for position, stmt in enumerate(rest):
        inner = list(visit.walk((stmt,)))
        waits = [x for x in inner if is_wait(x)] if position else []
        awaited = any(isinstance(x, Wait) and x.barrier is arrival.barrier for x in waits)
        if read & visit.written(inner) or any(isinstance(x, Jump) for x in inner) or awaited or (last and waits):
            break
        if position and any(isinstance(x, Copy) and x.barrier is arrival.barrier for x in inner):
            last = position
    return last


def _without(stmt: Stmt, arrival: Stmt) -> Block:
    return visit.transform((stmt,), lambda inner: () if inner is arrival else inner)
