"""The speed problems of what a kernel computes, and of how it fills the device."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tl2triton.explain.problems import Problem, Subject
from tl2triton.explain.traffic import Traffic
from tl2triton.hardware.target import PORTABLE
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import padded
from tl2triton.ir.dtypes import FLOAT16
from tl2triton.ir.expr import Expr, Op, Space, Var, post_order
from tl2triton.ir.stmt import Atomic, For, Gemm, Let, Parallel, Print, Store

_TENSOR_CORES = {"tcgen05", "wgmma", "mma", "mfma", "wmma"}
_SMALLEST_SIDE = 16
_FEW_SPILLS = 32
"""Bytes for each thread. The slow path of a sine takes as much stack."""
_BUSY_BLOCK = 32 << 10
"""A block that moves fewer bytes is over in about the time of a launch."""
_BUSY_ITERATIONS = 1 << 10
_PRODUCTS_PER_OPERATION = 16


def printing(subject: Subject) -> Iterator[Problem]:
    for stmt in [stmt for stmt in subject.stmts if isinstance(stmt, Print)][:1]:
        yield Problem(100, "T.print makes a call to the driver for each line", "remove it before timing", stmt.loc)


def spills(subject: Subject) -> Iterator[Problem]:
    code = subject.code
    if code and code.spilled_bytes > _FEW_SPILLS and not any(printing(subject)):
        held = [x for x in visit.buffers(subject.written.body) if x.space in (Space.FRAGMENT, Space.LOCAL)]
        threads = subject.written.threads
        largest = max(held, key=lambda x: x.nbytes * (threads if x.space is Space.LOCAL else 1), default=None)
        what = f"each thread spills {code.spilled_bytes} bytes to memory, beyond its {code.registers} registers"
        change = f"make {largest.name if largest else 'the tiles'} smaller, or keep fewer tiles alive at once"
        loc = (largest and largest.loc) or subject.written.loc
        yield Problem(min(1.2 + code.spilled_bytes / 256, 8), what, change, loc)


def off_tensor_cores(subject: Subject) -> Iterator[Problem]:
    """Triton uses them from sm_80 on. For the rest, and for unusual types, the machine code tells."""
    target, code = subject.target, subject.code
    if _TENSOR_CORES.isdisjoint(code.instructions) if code else 0 < target.capability < 80:
        for product in (stmt for stmt in visit.walk(subject.lowered.source.body) if isinstance(stmt, Gemm)):
            dtype = product.a.element.dtype
            change = "use a newer GPU" if dtype is FLOAT16 or 0 < target.capability < 80 else "use float16 operands"
            yield Problem(6, f"this {dtype} product does not run on tensor cores on {target.name}", change, product.loc)


def products_by_hand(subject: Subject) -> Iterator[Problem]:
    """A sum of products over a loop, in which each factor has an axis of the result that the other lacks."""
    long: dict[Var, frozenset[Var]] = {}
    parallel = {axis for stmt in subject.stmts if isinstance(stmt, Parallel) for axis in stmt.axes}

    def axes(node: Expr) -> frozenset[Var]:
        return frozenset().union(*(long.get(var, ()) for var in node.variables))

    for stmt in subject.stmts:
        if isinstance(stmt, Parallel | For):
            extents = stmt.extents if isinstance(stmt, Parallel) else (build.sub(stmt.stop, stmt.start),)
            pairs = zip(visit.bound_by(stmt), map(build.as_int, extents), strict=True)
            long.update((var, frozenset([var])) for var, n in pairs if n is None or n >= _SMALLEST_SIDE)
        elif isinstance(stmt, Let):
            long[stmt.var] = axes(stmt.value)
        elif isinstance(stmt, Atomic) or (isinstance(stmt, Store) and stmt.target in stmt.value.loads):
            # A sum in a variable belongs to an element of the parallel loop round it.
            result = axes(stmt.target) if stmt.target.buffer.space is not Space.LOCAL else axes(stmt.target) | parallel
            for node in post_order(stmt.value):
                if isinstance(node, Op) and node.name == "mul" and all(arg.loads for arg in node.args):
                    a, b = map(axes, node.args)
                    if (a - b) & result and (b - a) & result and (a & b) - result:
                        what = "these loops make a matrix product without the tensor cores"
                        cost = min(1 + subject.traffic.runs[stmt] / _other_work(subject), 10)
                        yield Problem(cost, what, "copy the operands to tiles, and use T.gemm", stmt.loc)


def _other_work(subject: Subject) -> float:
    """In the time of one multiplication by a thread. A byte of global memory takes about eight."""
    runs = subject.traffic.runs
    products = sum(runs[x] * math.prod((*x.c.extents, x.a.extents[1])) for x in subject.products)
    return 1 + 8 * subject.traffic.bytes + products / _PRODUCTS_PER_OPERATION


def padding(subject: Subject) -> Iterator[Problem]:
    """The tile back end pads each axis to a power of two, unless a pass has cut the tile into such pieces."""
    kernel = subject.lowered.source
    if subject.lowered.backend != "triton":
        return
    runs = Traffic(subject.program, kernel, subject.facts).runs
    work = []
    for stmt in runs:
        if isinstance(stmt, Gemm):
            extents, weight = (*stmt.c.extents, stmt.a.extents[1]), 1 / _PRODUCTS_PER_OPERATION
        elif isinstance(stmt, Parallel) and not stmt.per_thread:
            extents, weight = tuple(build.as_int(extent) or 1 for extent in stmt.extents), 1
        else:
            continue
        real, whole = (math.prod(sides) * weight * runs[stmt] for sides in (extents, map(padded, extents)))
        work.append((whole - real, real, extents, stmt))
    if (total := sum(real for _, real, _, _ in work)) >= _BUSY_ITERATIONS:
        _, _, extents, stmt = max(work, key=lambda item: item[0])
        sides, full = (" x ".join(map(str, x)) for x in (extents, map(padded, extents)))
        added = sum(idle for idle, *_ in work) / total
        what = f"a tile of {sides} is padded to {full}; in all, padding adds {added:.0%} to the work"
        yield Problem(1 + added * 0.7, what, "choose tile sizes that are powers of two", stmt.loc)


def small_grid(subject: Subject) -> Iterator[Problem]:
    kernel, target = subject.lowered, subject.target
    sizes = [build.as_int(extent) for extent in kernel.grid]
    blocks = math.prod(size or 0 for size in sizes) * kernel.cluster
    if 0 < blocks <= target.multiprocessors // 2:
        idle = target.multiprocessors / blocks
        device = (
            "any large GPU" if target is PORTABLE else f"the {target.multiprocessors} multiprocessors of {target.name}"
        )
        what = f"the grid has only {blocks} block{'s' * (blocks > 1)}, which leaves most of {device} idle"
        change = "use smaller tiles, or divide the longest loop among blocks and combine their results"
        yield Problem(min(idle, subject.traffic.bytes / _BUSY_BLOCK, 16), what, change, subject.written.loc)
