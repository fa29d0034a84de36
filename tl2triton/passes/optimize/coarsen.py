"""Gives a product larger tiles than it was written with: fewer, deeper steps, and fewer, larger blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, scoped, transform_scoped
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import (
    Assert,
    Assume,
    Atomic,
    Block,
    Collective,
    For,
    Gemm,
    Intrinsic,
    Let,
    Parallel,
    Print,
    Stmt,
    Store,
    Sync,
)
from tl2triton.passes.analysis.footprint import Footprint, blocks_per_sm, has_product, tile_bytes
from tl2triton.passes.analysis.rewriting import covered_by, inlined, with_annotations
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.analysis.uniformity import axes_inside
from tl2triton.passes.context import Context
from tl2triton.passes.optimize.stretch import Stretch

_STEP_BYTES = 128
"""A step this deep fills a row of the widest shared-memory swizzle."""
_MAX_STAGE_BYTES = 48 << 10
_MAX_ACCUMULATOR_WORDS = 128 * 256
_TENSOR_CORE_SHARE = {64 * 64: 0.45, 64 * 128: 0.62, 128 * 128: 0.88, 128 * 256: 1.0}
"""By a block's elements, the speed that its product reaches on sm_90."""
_ROUNDS_WHEN_LARGE = 4
_BLOCK_OVERHEAD = 200
"""What the start and end of a block cost where it has a multiprocessor to itself, as a depth of product."""


def _past_the_end(loads: Iterable[Load], var: Var, stop: Expr, scope: Scope) -> bool:
    """Whether the accesses are all out of range once `var` reaches `stop`."""
    later = Var(var.name, var.dtype)
    scope = scope.assuming(build.binary("ge", later, stop))

    def is_outside(load: Load) -> bool:
        indices = (visit.substitute(inlined(index, scope), {var: later}) for index in load.indices)
        return any(scope.proves(build.binary("ge", i, n)) for i, n in zip(indices, load.buffer.shape, strict=True))

    return all(load.buffer.space is Space.GLOBAL and is_outside(load) for load in loads)


def fuse_steps(kernel: Kernel, context: Context) -> Kernel:
    """Fuses consecutive steps of a loop that only fills operands and accumulates their products."""
    renamed: dict[Buffer, Buffer] = {}

    def change(loop: Stmt, scope: Scope) -> Stmt:
        if not isinstance(loop, For) or not (gemms := [stmt for stmt in loop.body if isinstance(stmt, Gemm)]):
            return loop
        factor = context.options.fuse_steps or (_worthwhile_steps(loop, gemms) if context.may_reshape_products else 1)
        if factor < 2 or (sources := _operand_sources(loop, gemms, kernel)) is None:
            return loop
        if scope.divisor(loop.stop) % factor and not _zero_after(loop, sources, kernel, scope):
            return loop
        stretch = Stretch(loop.body, loop.var, loop.stop, factor, scope)
        if not stretch.possible or any(gemm.a.axes[1] not in stretch.dimensions for gemm in gemms):
            return loop
        if any(not isinstance(d, Var) and d[0] not in sources for d in stretch.dimensions):
            return loop
        loop = replace(loop, var=stretch.var, stop=stretch.count, body=stretch.result())
        renamed.update(stretch.buffers)
        context.note("loop", loop.var.name, f"{factor} steps fused into one", "deeper steps wait less", loop.loc)
        return loop

    if not has_product(kernel.body):
        return kernel
    return with_annotations(replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change)), renamed)


def _worthwhile_steps(loop: For, gemms: list[Gemm]) -> int:
    depth = max(gemm.a.extents[1] * gemm.a.element.dtype.bits // 8 for gemm in gemms)
    staged = depth * sum(sum(gemm.c.extents) for gemm in gemms)
    factor = min(_STEP_BYTES // depth, _MAX_STAGE_BYTES // staged, (constant_trips(loop) or 64) // 4)
    return 1 << max(factor.bit_length() - 1, 0)


def _operand_sources(loop: For, gemms: list[Gemm], kernel: Kernel) -> dict[Buffer, Expr] | None:
    """What fills each buffer, if all that a step hands on to the next, or out of the loop, is a sum of products."""
    sums = {gemm.c.target.buffer for gemm in gemms}
    if (build.as_int(loop.start), build.as_int(loop.step)) != (0, 1) or not all(buffer.on_chip for buffer in sums):
        return None
    changing, sources = visit.written(loop.body), {}
    for stmt in loop.body:
        if isinstance(stmt, Gemm):
            reads = [*stmt.a.element.loads, *stmt.b.element.loads]
            if stmt.clear is not build.FALSE:
                return None
        elif isinstance(stmt, Let | Assume | Sync | Parallel):
            reads = [load for inner in visit.walk((stmt,)) for load in visit.loads_of(inner)]
        else:
            return None
        if any(load.buffer in changing and load.buffer not in sources for load in reads):
            return None
        for inner in stmt.body if isinstance(stmt, Parallel) else ():
            if isinstance(stmt, Parallel) and isinstance(inner, Store) and _fills(stmt, inner.target):
                # Of two fills, neither says what every product sees.
                sources[inner.target.buffer] = Var("unknown") if inner.target.buffer in sources else inner.value
            elif not isinstance(inner, Let):
                return None
    inside = {load for stmt in visit.walk(loop.body) for load in visit.loads_of(stmt)}
    elsewhere = {x.buffer for stmt in visit.walk(kernel.body) for x in visit.loads_of(stmt) if x not in inside}
    return None if sources.keys() & (sums | elsewhere) else sources


def _fills(loop: Parallel, target: Load) -> bool:
    dims = target.buffer.dims if target.buffer.space in (Space.SHARED, Space.FRAGMENT) else None
    return dims is not None and len(covered_by(target, axes_inside(loop, {}))) == len(dims)


def _zero_after(loop: For, sources: dict[Buffer, Expr], kernel: Kernel, scope: Scope) -> bool:
    """Whether steps past the loop's last would multiply zeros by zeros."""
    loads = []
    for node in (tile.element for stmt in loop.body if isinstance(stmt, Gemm) for tile in (stmt.a, stmt.b)):
        while (isinstance(node, Op) and node.name == "cast") or (isinstance(node, Load) and node.buffer in sources):
            node = sources[node.buffer] if isinstance(node, Load) else node.operands[0]
            if isinstance(node, Load) and node.buffer in sources and node in sources[node.buffer].loads:
                return False
        if not isinstance(node, Load) or kernel.safe_value(node.buffer):
            return False
        loads.append(node)
    return not _reads_unchecked(loop.body) and _past_the_end(loads, loop.var, loop.stop, scope)


def _reads_unchecked(body: Block) -> bool:
    return any(buffer.space is Space.POINTER for buffer in visit.buffers(body))


def merge_blocks(kernel: Kernel, context: Context, hides_waits: bool = False) -> Kernel:
    """Merges neighbouring blocks of a kernel with one product, while the grid still fills the device.

    With `hides_waits`, one warp group's product runs while the other waits for its own.
    """
    wanted = context.options.merge_blocks
    gemms = [stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, Gemm)]
    if (
        wanted == 1
        or (not wanted and (len(gemms) != 1 or not context.may_reshape_products))
        or not _has_plain_blocks(kernel)
    ):
        return kernel
    best = trial = kernel
    merged = factor = 1
    least = math.inf if wanted else _cost(kernel, context, hides_waits)
    while factor < (wanted or 8) and (wanted or _area(trial) < _MAX_ACCUMULATOR_WORDS):
        options = [found for axis in range(3) if (found := _doubled(trial, axis, context))]
        if not options:
            break
        trial, factor = min(options, key=_squareness), factor * 2
        cost = 0.0 if wanted else _cost(trial, context, hides_waits)
        if cost == math.inf:
            break
        if cost <= 0.97 * least:
            best, merged, least = trial, factor, cost
    if merged > 1:
        reason = "as asked" if wanted else "a larger tile loads less for each product, and the grid still fills the GPU"
        context.note("launch", kernel.name, f"{merged} neighbouring blocks merged into one", reason, kernel.loc)
    return best


def _has_plain_blocks(kernel: Kernel) -> bool:
    """Whether nothing that a block does depends on its threads, or shows how many blocks there are."""
    for stmt in visit.walk(kernel.body):
        ordered = isinstance(stmt, Atomic) and stmt.is_ordered
        spans_grid = isinstance(stmt, Sync) and stmt.scope == "grid"
        if ordered or spans_grid or isinstance(stmt, Collective | Intrinsic | Print):
            return False
    return kernel.thread not in visit.variables(kernel.body) and not _reads_unchecked(kernel.body)


def _doubled(kernel: Kernel, axis: int, context: Context) -> Kernel | None:
    var, count, scope = kernel.blocks[axis], kernel.grid[axis], context.scope(kernel)
    if build.as_int(count) in (0, 1):
        return None
    stmts = [stmt for stmt, _ in scoped(kernel.body, scope)]
    writes = [target for stmt in stmts if (target := visit.target_of(stmt)) and not target.buffer.on_chip]
    # An odd count gains a block, which must write nothing and was promised nothing.
    promises = any(isinstance(stmt, Assert | Assume) for stmt in stmts)
    if scope.divisor(count) % 2 and (promises or not _past_the_end(writes, var, count, scope)):
        return None
    stretch = Stretch(kernel.body, var, count, 2, scope)
    if not stretch.possible or any(s.a.axes[1] in stretch.dimensions for s in stmts if isinstance(s, Gemm)):
        return None
    grown = {inner for stmt in stmts if stretch.grows(stmt) for inner in visit.walk((stmt,))}
    if any(s not in grown for s in stmts if (target := visit.target_of(s)) and not target.buffer.on_chip):
        return None
    grid, blocks = list(kernel.grid), list(kernel.blocks)
    grid[axis], blocks[axis] = stretch.count, stretch.var
    doubled = replace(kernel, grid=tuple(grid), blocks=tuple(blocks), body=stretch.result())  # type: ignore[arg-type]
    return with_annotations(doubled, stretch.buffers)


def _area(kernel: Kernel) -> int:
    return sum(math.prod(stmt.c.extents) for stmt in visit.walk(kernel.body) if isinstance(stmt, Gemm))


def _squareness(kernel: Kernel) -> list[tuple[int, int]]:
    """Less is better: the operands' size, then the rows, since one instruction covers up to 256 columns."""
    return [(sum(stmt.c.extents), stmt.c.extents[0]) for stmt in visit.walk(kernel.body) if isinstance(stmt, Gemm)]


def _cost(kernel: Kernel, context: Context, hides_waits: bool) -> float:
    """The time of a kernel with one product, in arbitrary units; infinite where it does not fit."""
    use = Footprint(kernel, context)
    (gemm,) = use.gemms
    room = min(context.planned_for.shared_bytes // 3, context.facts.target.shared_bytes * 3 // 4)
    (rows, columns), depth = gemm.c.extents, gemm.a.extents[1]
    area = rows * columns
    if (
        not use.product_loops
        or area not in _TENSOR_CORE_SHARE
        or not 64 <= min(rows, columns) <= max(rows, columns) <= 256
    ):
        return math.inf
    loop = use.product_loops[-1]
    # Where each step waits for its product, two small blocks on a multiprocessor do better than one large one.
    words = sum(map(tile_bytes, use.accumulators())) // 4 * (2 if use.waits() and not hides_waits else 1)
    if words > _MAX_ACCUMULATOR_WORDS or use.staged_bytes(loop.body) > room:
        return math.inf
    rounds = blocks_per_sm(kernel, context)
    if None in map(build.as_int, kernel.grid) and not context.facts.small_grid:
        rounds = _MAX_ACCUMULATOR_WORDS * _ROUNDS_WHEN_LARGE / area
    overhead = _BLOCK_OVERHEAD * area / _MAX_ACCUMULATOR_WORDS
    return math.ceil(rounds) * area * (depth * (constant_trips(loop) or 32) / _TENSOR_CORE_SHARE[area] + overhead)
