"""Counting a loop's iterations, and finding what its body touches on chip."""

from __future__ import annotations

from tl2triton.ir import build, visit
from tl2triton.ir.expr import Expr, Load, Var
from tl2triton.ir.stmt import Block, For, Stmt
from tl2triton.passes.analysis.rewriting import own_loads

MAX_UNROLLED_TRIPS = 64


def constant_trips(loop: For) -> int | None:
    start, stop, step = map(build.as_int, (loop.start, loop.stop, loop.step))
    return None if start is None or stop is None or not step else len(range(start, stop, step))


def trip_count(loop: For) -> Expr:
    """The number of iterations, or a negative number where there are none."""
    return build.cast(build.binary("ceildiv", build.sub(loop.stop, loop.start), loop.step), loop.var.dtype)


def counted(var: Var, count: build.Operand, body: Block, like: Stmt) -> For:
    """`for var in range(count)`, at the source line of `like`."""
    zero, one = build.const(0, var.dtype), build.const(1, var.dtype)
    return For(var, zero, build.cast(count, var.dtype), one, body, loc=like.loc)


def on_chip_accesses(body: Block) -> list[Load]:
    loads = (load for stmt in visit.walk(body) for load in own_loads(stmt))
    return [load for load in dict.fromkeys(loads) if load.buffer.on_chip]
