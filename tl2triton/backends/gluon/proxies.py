"""Which shared buffers threads and the asynchronous units both use. Only those need a proxy fence between the two."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tl2triton.backends.gluon.products import described_operands
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import visit
from tl2triton.ir.expr import Buffer
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, Gemm, Parallel, Stmt, While
from tl2triton.passes.analysis.rewriting import own_loads
from tl2triton.passes.serialize.skeleton import has_events


class Proxies(NamedTuple):
    asynchronously_read: set[Buffer]
    touched_by_threads: set[Buffer]
    written_by_threads: set[Buffer]
    handed_over: set[Buffer]
    """Those that a role may write and then tell another of."""


def proxies(kernel: Kernel, plan: Plan) -> Proxies:
    found = Proxies({box.buffer for box in plan.boxes.values() if box.kind != "load"}, set(), set(), set())
    stmts = list(visit.walk(kernel.body))
    by_tma = {x.body[0] for x in stmts if isinstance(x, Parallel) and x.axes[0] in plan.boxes}
    for stmt in (stmt for stmt in stmts if stmt not in by_tma):
        described = described_operands(stmt, plan.products[stmt.c.axes[0]]) if isinstance(stmt, Gemm) else []
        found.asynchronously_read.update(load.buffer for load in described)
        found.touched_by_threads.update(load.buffer for load in own_loads(stmt) if load not in described)
        found.written_by_threads.update(target.buffer for target in visit.targets_of(stmt))
    found.handed_over.update(
        x.buffer for stmt in _signalled(kernel.body, False) if stmt not in by_tma for x in visit.targets_of(stmt)
    )
    return found


def _signalled(body: Block, is_followed: bool) -> Iterator[Stmt]:
    """The statements that an arrival at an mbarrier or a named barrier may follow."""
    for stmt in reversed(body):
        repeats = isinstance(stmt, For | While) and has_events(stmt)
        yield from [stmt] * is_followed
        for block in visit.blocks(stmt):
            yield from _signalled(block, is_followed or repeats)
        is_followed = is_followed or has_events(stmt)
