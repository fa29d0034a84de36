"""Runs the loads of a loop some steps ahead, by cp.async into rings of shared buffers.

A load can run ahead if its tensor never changes, and if its indices and the conditions round it come from such loads
and from the loop's index. The copies are marked `awaited`, since none outlasts its loop.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tl2triton.backends.gluon.divergence import Divergence, Region
from tl2triton.backends.gluon.sites import extents_of, offset_of
from tl2triton.backends.gluon.stmts import Barrier, Plan
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import AsyncWait, Commit, Copy
from tl2triton.ir.stmt import Block, For, If, Let, Parallel, Reduce, Scan, Stmt, Store, Wait, While
from tl2triton.passes.analysis.effects import may_alias
from tl2triton.passes.analysis.footprint import has_product, most_blocks_per_sm
from tl2triton.passes.analysis.rewriting import allocate, covered_by, own_loads
from tl2triton.passes.analysis.trips import constant_trips, counted, trip_count
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_event

_SPARE_BYTES = 32 << 10
"""The most for the rings of loads that the program has no shared buffer for."""
_BYTES_PER_THREAD = 160
"""Up to this, shared memory costs a multiprocessor few of its threads."""
_MOST_STAGES = 8
_SPELLING = "Pipelined"
_FEWEST_STEPS = 4
_RESIDENT_THREADS = 1024
"""What a multiprocessor usually holds."""
_BYTES_UNDER_WAY = 48 << 10
"""What it takes to hide the latency of a multiprocessor's loads."""
_LONG_STEP_BYTES = 16
"""A loop whose threads load less in a step is unrolled instead."""
_HELD_BYTES = 32
"""What each thread of a role may load into registers, on its way to shared memory."""


def prefetch_loads(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Inner loops come first. A loop round one that prefetches is left as it is."""
    done: set[Var] = set()
    while True:
        divergence = Divergence(kernel, context)
        regions = divergence.regions(kernel.body)
        loops = [(s, r) for s, r in regions if isinstance(s, For) and s.var not in done]
        loops = [(s, r) for s, r in loops if s.stages or (not plan.frugal and _is_starved(s, divergence, context))]
        if not loops:
            return kernel
        loop, region = loops[-1]
        done.add(loop.var)
        (inside,) = divergence.inside(loop, region)
        steps, team = constant_trips(loop), inside.team
        is_plain = inside.is_converged and team.is_aligned() and team.count == inside.active.sum()
        has_waits = any(isinstance(stmt, Copy | AsyncWait) or is_event(stmt) for stmt in visit.walk(loop.body))
        if is_plain and not has_waits and (build.as_int(loop.step) or 0) > 0 and (steps is None or steps > 1):
            kernel = _Prefetcher(loop, inside, divergence, context, plan).rewritten()


def _is_starved(loop: For, divergence: Divergence, context: Context) -> bool:
    """Whether a loop that the program does not pipeline has too few loads under way, and cannot overlap its steps."""
    kernel, scope = divergence.kernel, divergence.scope
    if context.options.schedule != "auto" or loop.kind == "unroll" or has_product(kernel.body):
        return False
    stmts = list(visit.walk(loop.body))
    inner = visit.walk(stmt for stmt in stmts if isinstance(stmt, For | While))
    if scope.bounds(trip_count(loop))[1] < _FEWEST_STEPS or any(map(visit.is_tile_operation, inner)):
        return False
    size = 0
    for tile in (stmt for stmt in stmts if isinstance(stmt, Parallel)):
        extents = dict(zip(tile.axes, extents_of(tile), strict=True))
        loads = {x for part in visit.walk(tile.body) for x in visit.loads_of(part) if x.buffer.space is Space.GLOBAL}
        size += sum(math.prod(extents.get(var, 1) for var in x.variables) * x.dtype.bits // 8 for x in loads)
    resident = min(most_blocks_per_sm(kernel, context) or _RESIDENT_THREADS, -(-_RESIDENT_THREADS // kernel.threads))
    return 0 < resident * size < _BYTES_UNDER_WAY and (_meets(loop) or size >= _LONG_STEP_BYTES * kernel.threads)


def _meets(loop: For) -> bool:
    """Whether threads wait for one another in each step."""
    shares = any(buffer.space is Space.SHARED for buffer in visit.written(loop.body))
    return shares or any(isinstance(stmt, Reduce | Scan) for stmt in visit.walk(loop.body))


def is_prefetched(loop: For) -> bool:
    return any(isinstance(stmt, AsyncWait) and stmt.spelling == _SPELLING for stmt in loop.body)


def fetch_in_roles(kernel: Kernel, context: Context) -> Kernel:
    """A role that fills a large shared tile from global memory does so by cp.async, which takes no registers."""
    if not any(isinstance(stmt, Wait) for stmt in visit.walk(kernel.body)):
        return kernel
    divergence, change = Divergence(kernel, context), dict[Stmt, Block]()
    copies = inside_copies(kernel)
    for stmt, region in divergence.regions(kernel.body):
        if not isinstance(stmt, Parallel) or stmt in copies or region.team.count == kernel.threads:
            continue
        match [part for part in visit.walk(stmt.body) if not isinstance(part, Let | If)]:
            case [Store(target, value)] if target.buffer.space is Space.SHARED and source_of(value):
                size = math.prod(extents_of(stmt)) * value.dtype.bits // 8
                if size > _HELD_BYTES * region.team.count and target.buffer not in visit.read((stmt,)):
                    change[stmt] = (
                        Copy("cp_async", visit.clone((stmt,)), awaited=True, loc=stmt.loc),
                        Commit("copy", spelling="copy", loc=stmt.loc),
                        AsyncWait("copy", build.const(0), spelling="copy", loc=stmt.loc),
                    )
    return divergence.rewritten(change)


def inside_copies(kernel: Kernel) -> set[Stmt]:
    return {inner for stmt in visit.walk(kernel.body) if isinstance(stmt, Copy) for inner in visit.walk(stmt.body)}


def source_of(value: Expr) -> Load | None:
    """The global element that a stored value is, or else is zero."""
    while isinstance(value, Op) and value.name in ("reinterpret", "select"):
        if value.name == "select" and not is_zero(value.args[2]):
            return None
        value = value.args[value.name == "select"]
    return value if isinstance(value, Load) and not value.buffer.on_chip else None


def is_in_words(load: Load, sizes: dict[Var, int], scope: Scope) -> bool:
    """Whether a loop with these axes reads whole words, the least that cp.async copies."""
    (*_, axis), size = sizes, load.dtype.bits // 8
    offset = offset_of(load, scope)
    own, others = offset.partition(lambda atom: atom is axis)
    return size >= 4 or (own.terms == {axis: 1} and math.gcd(scope.divisor_of(others), sizes[axis]) * size % 4 == 0)


def is_zero(node: Expr) -> bool:
    """Whether all its bits are."""
    return node is build.const(0, node.dtype)


def whole_stores(stmt: Stmt) -> list[Store]:
    """The stores of a parallel loop that write all of an on-chip buffer."""
    if not isinstance(stmt, Parallel):
        return []
    axes = dict(zip(stmt.axes, extents_of(stmt), strict=True))
    stores = (part for part in stmt.body if isinstance(part, Store) and part.target.buffer.on_chip)
    return [x for x in stores if len(covered_by(x.target, axes)) == len(x.target.indices)]


class _Prefetcher:
    def __init__(self, loop: For, region: Region, divergence: Divergence, context: Context, plan: Plan) -> None:
        self.loop, self.region, self.divergence, self.context, self.plan = loop, region, divergence, context, plan
        self.kernel, self.written = divergence.kernel, visit.written(loop.body)
        if not loop.stages:  # Another block may be writing what a later step reads.
            self.written |= {buffer for buffer in visit.written(self.kernel.body) if not buffer.on_chip}
        self.late = {var for stmt in visit.walk(loop.body) for var in visit.bound_by(stmt)}
        """The variables that cannot be known ahead."""
        self.formulas: dict[Buffer, Store] = {}
        """The tiles that hold values which can be."""
        self.buffers: list[Buffer] = []
        shared = (buffer for buffer in visit.buffers(self.kernel.body) if buffer.space is Space.SHARED)
        self.other_bytes = sum(buffer.nbytes for buffer in shared)
        self.staged_bytes = 0

    def early(self, node: Expr, own: tuple[Var, ...] = ()) -> Expr | None:
        """An equal expression that can be evaluated in an earlier step."""

        def change(part: Expr) -> Expr:
            if isinstance(part, Load) and (formula := self.formulas.get(part.buffer)):
                pairs = zip(formula.target.indices, part.indices, strict=True)
                return visit.substitute(
                    formula.value, {a: build.cast(x, a.dtype) for a, x in pairs if isinstance(a, Var)}
                )
            return part

        node = visit.bottom_up(change)(node)
        changes = any(may_alias(x.buffer, other, self.context.facts) for x in node.loads for other in self.written)
        return None if changes or not self.late.isdisjoint(node.variables - set(own)) else node

    def split(self, body: Block) -> tuple[Block, Block]:
        """What runs ahead, and what stays."""
        ahead: list[Stmt] = []
        rest: list[Stmt] = []
        for position, stmt in enumerate(body):
            if isinstance(stmt, Let) and (value := self.early(stmt.value)):
                self.late.discard(stmt.var)
                ahead.append(replace(stmt, value=value))
            elif isinstance(stmt, If) and not self.divergence(stmt.condition) and (test := self.early(stmt.condition)):
                formulas = dict(self.formulas)
                then = self.split(stmt.body)
                self.formulas = dict(formulas)
                orelse = self.split(stmt.orelse)
                self.formulas = formulas
                ahead.append(replace(stmt, condition=test, body=then[0], orelse=orelse[0]))
                stmt = replace(stmt, body=then[1], orelse=orelse[1])
            elif isinstance(stmt, Parallel):
                copies, stmt = self._copies(stmt, body[position + 1 :])
                ahead += copies
            rest.append(stmt)
            self._learn(body[position])
        return tuple(ahead), tuple(stmt for stmt in rest if not isinstance(stmt, Parallel) or stmt.body)

    def _learn(self, stmt: Stmt) -> None:
        written = visit.written((stmt,))
        own = stmt.axes if isinstance(stmt, Parallel) else ()
        targets = [target.buffer for part in visit.walk((stmt,)) for target in visit.targets_of(part)]
        once = (
            x
            for x in whole_stores(stmt)
            if targets.count(x.target.buffer) == 1 and x.value.variables <= self._outer(x, own)
        )
        known = {
            x.target.buffer: replace(x, value=v)
            for x in once
            if not x.value.dtype.is_float and (v := self.early(x.value, own))
        }
        self.formulas = {buffer: x for buffer, x in self.formulas.items() if buffer not in written} | known

    def _outer(self, store: Store, own: tuple[Var, ...]) -> frozenset[Var]:
        return store.value.variables.difference(own) | store.target.variables

    def _copies(self, loop: Parallel, later: Block) -> tuple[list[Stmt], Parallel]:
        """Takes the copies out of a parallel loop."""
        if loop.axes[0] in self.plan.owned:
            return [], loop
        ahead: list[Stmt] = []
        lets = {stmt.var: stmt.value for stmt in loop.body if isinstance(stmt, Let)}
        kept = list(loop.body)

        def spelt_out(node: Expr) -> Expr | None:
            while not lets.keys().isdisjoint(node.variables):
                node = visit.substitute(node, lets)
            return None if node.is_bulky else self.early(node, loop.axes)

        def copy(target: Load, value: Expr, axes: tuple[Var, ...], like: Stmt) -> None:
            extents = tuple(loop.extents[loop.axes.index(axis)] for axis in axes)
            fill = Parallel(axes, extents, (Store(target, value, loc=like.loc),), loc=like.loc)
            ahead.append(Copy("cp_async", visit.clone((fill,)), awaited=True, loc=like.loc))
            self.buffers.append(target.buffer)

        for store in whole_stores(loop):
            buffer, value = store.target.buffer, spelt_out(store.value)
            if not value or not (source := source_of(value)) or buffer.space is not Space.SHARED:
                continue
            sizes = dict(zip(loop.axes, extents_of(loop), strict=True))
            is_worthwhile = self.loop.stages or is_in_words(source, sizes, self.divergence.scope)
            if is_worthwhile and self._is_private(store, loop, later):
                copy(store.target, value, loop.axes, store)
                kept.remove(store)
        for position, stmt in enumerate(kept):
            staged: dict[Expr, Expr] = {}
            for load in _certain_loads(stmt):
                if (
                    (early := spelt_out(load))
                    and isinstance(early, Load)
                    and (axes := self._worth_staging(early, loop))
                ):
                    dims = [extents_of(loop)[loop.axes.index(axis)] for axis in axes]
                    staged[load] = place = Load(
                        allocate(f"{load.buffer.name}_ahead", load.dtype, dims, Space.SHARED, stmt), axes
                    )
                    copy(place, early, axes, stmt)
                    self.staged_bytes += place.buffer.nbytes
            kept[position] = visit.map_expressions(stmt, visit.bottom_up(lambda node: staged.get(node, node)))  # noqa: B023
        has_work = any(not isinstance(stmt, Let) for stmt in kept)
        return ahead, replace(loop, body=tuple(kept) if has_work else ())

    def _worth_staging(self, load: Load, loop: Parallel) -> tuple[Var, ...]:
        """The axes of a load into registers, if cp.async can fetch it and there is room."""
        axes = tuple(
            axis for axis, n in zip(loop.axes, extents_of(loop), strict=True) if n > 1 and axis in load.variables
        )
        if (
            not axes
            or load.buffer.space is not Space.GLOBAL
            or self.loop.var not in self._origins(load)
            or self.plan.frugal
        ):
            return ()
        size = load.dtype.bits // 8
        extents = [extents_of(loop)[loop.axes.index(axis)] for axis in axes]
        in_words = is_in_words(load, dict(zip(axes, extents, strict=True)), self.divergence.scope)
        room = _SPARE_BYTES // max(self.loop.stages, 2) - self.staged_bytes
        return (
            axes
            if in_words and math.prod(extents) * size <= room and self.kernel.safe_value(load.buffer) is None
            else ()
        )

    def _origins(self, node: Expr) -> set[Var]:
        found = set(node.variables)
        for stmt in reversed(list(visit.walk(self.loop.body))):
            found |= stmt.value.variables if isinstance(stmt, Let) and stmt.var in found else set()
        return found

    def _is_private(self, store: Store, fill: Parallel, later: Block) -> bool:
        """Whether what a store leaves is used only by the rest of its block, and nothing older is."""
        buffer = store.target.buffer

        def users(body: Block) -> list[Stmt]:
            return [stmt for stmt in visit.walk(body) if any(load.buffer is buffer for load in own_loads(stmt))]

        in_place = users((fill,))[0] is store and len(users(self.loop.body)) == len(users((fill, *later)))
        return in_place and buffer not in self.buffers and self._is_fresh(self.kernel.body, buffer, True) is not None

    def _is_fresh(self, body: Block, buffer: Buffer, fresh: bool) -> bool | None:
        """Whether a buffer ends up owing nothing to the loop; None if something reads what the loop left in it."""
        for stmt in body:
            if stmt is self.loop:
                fresh = False
            elif not fresh and any(x.buffer is buffer for part in self._heads(stmt) for x in visit.loads_of(part)):
                return None
            elif isinstance(stmt, Parallel):
                fresh |= any(store.target.buffer is buffer for store in whole_stores(stmt))
            elif arms := [block * (2 if isinstance(stmt, For | While) else 1) for block in visit.blocks(stmt)]:
                results = [self._is_fresh(arm, buffer, fresh) for arm in arms]
                if None in results:
                    return None
                fresh = all(results) and (fresh or not isinstance(stmt, For | While))
        return fresh

    @staticmethod
    def _heads(stmt: Stmt) -> Iterator[Stmt]:
        return visit.walk((stmt,)) if isinstance(stmt, Parallel) else iter((stmt,))

    def _stages(self) -> int:
        """As many as were asked for, and more while they cost no blocks."""
        target, ring = self.context.facts.target, sum(buffer.nbytes for buffer in self.buffers)
        others = self.other_bytes - ring + self.staged_bytes
        room = _BYTES_PER_THREAD * self.kernel.threads - others
        if resident := most_blocks_per_sm(self.kernel, self.context):
            room = max(room, (target.shared_bytes - (8 << 10)) // resident - (1 << 10) - others)
        most = 4 if has_product(self.loop.body) else _MOST_STAGES
        wanted = 2 if self.plan.frugal else max(self.loop.stages or 2, min(room // ring, most))
        fitting = (target.shared_bytes - others) // ring
        return min(
            wanted, fitting, (constant_trips(self.loop) or wanted) + 1, self.context.options.num_stages or wanted
        )

    def _loads_tiles(self, body: Block) -> bool:
        """Whether some parallel loop still takes new elements of a tensor in each step."""
        for tile in (stmt for stmt in visit.walk(body) if isinstance(stmt, Parallel)):
            loads = (x for part in visit.walk(tile.body) for x in visit.loads_of(part) if not x.buffer.on_chip)
            if any(self.loop.var in x and not x.isdisjoint(tile.axes) for x in map(self._origins, loads)):
                return True
        return False

    def rewritten(self) -> Kernel:
        loop, loc = self.loop, self.loop.loc
        ahead, rest = self.split(loop.body)
        if not self.buffers or (stages := self._stages()) < 2:
            return self.kernel
        if not (loop.stages or _meets(loop)) and self._loads_tiles(rest):
            return self.kernel  # The ring's barriers would keep those loads apart.
        rings = {x: replace(x, shape=(build.const(stages), *x.shape), strides=None) for x in self.buffers}
        first, steps, step = Var("first", loop.var.dtype), Var("steps"), Var(loop.var.name)

        def at(body: Block, number: Expr) -> Block:
            slot = build.binary("floormod", number, stages)
            index = build.add(first, build.mul(build.cast(number, loop.var.dtype), loop.step))

            def change(node: Expr) -> Expr:
                if isinstance(node, Load) and node.buffer in rings:
                    return Load(rings[node.buffer], (slot, *node.indices))
                return index if node is loop.var else node

            return visit.rewrite_block(body, change)

        def fetch(number: Expr) -> Block:
            copies = If(build.binary("lt", number, steps), at(visit.clone(ahead), number), loc=loc)
            return copies, Commit("copy", spelling=_SPELLING, loc=loc)

        wait = AsyncWait("copy", build.const(stages - 2), spelling=_SPELLING, loc=loc)
        body = (wait, Barrier(self.region.team, loc=loc), *fetch(build.add(step, stages - 1)), *at(rest, step))
        early = Var("ahead")
        new = (
            Let(first, build.cast(loop.start, first.dtype), loc=loc),
            Let(steps, build.cast(trip_count(loop), INT32), loc=loc),
            counted(early, stages - 1, fetch(early), loop),
            counted(step, steps, body, loop),
        )
        names = ", ".join(buffer.name for buffer in self.buffers)
        self.context.note("loop", loop.var.name, f"{stages} stages", f"cp.async fetches {names} ahead", loc)
        layouts = (
            replace(layout, buffer=rings[layout.buffer]) for layout in self.kernel.layouts if layout.buffer in rings
        )
        return replace(self.divergence.rewritten({loop: new}), layouts=(*self.kernel.layouts, *layouts))


def _certain_loads(stmt: Stmt) -> Iterator[Load]:
    """The global values that a statement of a parallel loop is sure to use, other than as indices."""

    def certain(node: Expr) -> Iterator[Load]:
        if isinstance(node, Load):
            yield from [node] * (not node.buffer.on_chip)
        elif isinstance(node, Op) and node.name != "address":
            for operand in node.args[: 1 if node.name in ("select", "and", "or") else None]:
                yield from certain(operand) if operand.loads else ()

    if isinstance(stmt, Store | Let) and (stmt.value.dtype.is_float or isinstance(stmt, Store)):
        yield from dict.fromkeys(certain(stmt.value))
