"""Unrolls short loops whose index selects part of an on-chip buffer, so that the selection is constant.

Triton's compile time grows as a kernel's memory accesses times the square of its size. So a kernel has a budget, and
past it the loops that lose least stay loops.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, Gemm, Let, Reduce, Scan, Stmt
from tl2triton.passes.analysis.trips import MAX_UNROLLED_TRIPS, constant_trips, on_chip_accesses
from tl2triton.passes.context import Context

_BUDGET = 2e7
"""In accesses times nodes squared; Triton then needs a second or two."""
_BUDGET_FOR_LARGE_TILES = 10 * _BUDGET
"""For loops that select from a large tile, which may otherwise fall to scratch."""
_SMALL_TILE = 1024
"""Beside a reduction, selecting part of a tile this small at run time costs nothing that shows."""


def unroll_loops(kernel: Kernel, context: Context) -> Kernel:
    wanted = {s: held for s in visit.walk(kernel.body) if isinstance(s, For) and (held := _selected_from(s))}
    if not wanted:
        return kernel
    sizes = _Sizes(kernel.body)
    for budget, loops in ((_BUDGET, [x for x in wanted if _is_small(wanted[x])]), (_BUDGET_FOR_LARGE_TILES, [*wanted])):
        while sizes.cost(wanted) > budget and (loops := [loop for loop in loops if loop in wanted]):
            dropped = sizes.largest(loops, wanted)
            del wanted[dropped]
            context.note("loop", dropped.var.name, "not unrolled", "the kernel would compile too slowly", dropped.loc)

    def unrolled(stmt: Stmt, body: Block) -> Block:
        assert isinstance(stmt, For)
        values = range(*(build.as_int(bound) or 0 for bound in (stmt.start, stmt.stop, stmt.step)))
        return tuple(s for value in values for s in visit.clone(body, {stmt.var: build.const(value, stmt.var.dtype)}))

    def block(body: Block) -> Block:
        parts = (unrolled(s, block(*visit.blocks(s))) if s in wanted else (visit.map_blocks(s, block),) for s in body)
        return tuple(stmt for part in parts for stmt in part)

    return replace(kernel, body=block(kernel.body))


def _is_small(buffers: Collection[Buffer]) -> bool:
    return all(b.count <= (MAX_UNROLLED_TRIPS if b.space is Space.LOCAL else _SMALL_TILE) for b in buffers)


def _selected_from(loop: For) -> list[Buffer]:
    """The buffers that a loop's index selects from; none if unrolling it would not pay."""
    trips = constant_trips(loop)
    if trips is None or trips > MAX_UNROLLED_TRIPS or loop.kind == "pipelined":
        return []
    derived, inside = {loop.var}, list(visit.walk(loop.body))
    for stmt in inside:
        if isinstance(stmt, Let) and not stmt.value.loads and stmt.value.variables & derived:
            derived.add(stmt.var)
    held = [load.buffer for load in on_chip_accesses(loop.body) if load.variables & derived]
    if trips > 8 and any(isinstance(stmt, Gemm) for stmt in inside):
        return []
    reduces = any(isinstance(stmt, Reduce | Scan) for stmt in inside)
    long = trips > 16 and all(buffer.count > MAX_UNROLLED_TRIPS for buffer in held)
    return [] if loop.kind == "serial" and (long or (reduces and _is_small(held))) else held


class _Sizes:
    """Estimates a kernel's size with some of its loops unrolled."""

    def __init__(self, body: Block) -> None:
        self._statements: list[tuple[tuple[Stmt, ...], int, int]] = []
        """For each statement: the loops around it, its nodes and its global accesses."""
        self._survey(body, ())

    def _survey(self, body: Block, around: tuple[Stmt, ...]) -> None:
        for stmt in body:
            nodes = visit.expressions(stmt)
            accesses = sum(not load.buffer.on_chip for node in nodes for load in node.loads)
            self._statements.append((around, sum(min(node.size, 64) for node in nodes), accesses))
            for block in visit.blocks(stmt):
                self._survey(block, (*around, stmt) if isinstance(stmt, For) else around)

    def _weighted(self, unrolled: Collection[For]) -> list[tuple[tuple[Stmt, ...], int, int]]:
        trips: dict[Stmt, int] = {loop: constant_trips(loop) or 0 for loop in unrolled}
        copies = (math.prod(trips.get(loop, 1) for loop in around) for around, _, _ in self._statements)
        return [
            (around, n * nodes, n * used) for n, (around, nodes, used) in zip(copies, self._statements, strict=True)
        ]

    def cost(self, unrolled: Collection[For]) -> float:
        weighted = self._weighted(unrolled)
        return (sum(used for _, _, used in weighted) + 8) * sum(nodes for _, nodes, _ in weighted) ** 2

    def largest(self, loops: list[For], unrolled: Collection[For]) -> For:
        """The loop that adds most; an access counts as many nodes."""
        added = dict.fromkeys(loops, 0.0)
        for around, nodes, used in self._weighted(unrolled):
            for loop in around:
                if isinstance(loop, For) and loop in added:
                    added[loop] += (nodes + 16 * used) * (1 - 1 / (constant_trips(loop) or 1))
        return max(added, key=added.__getitem__)
