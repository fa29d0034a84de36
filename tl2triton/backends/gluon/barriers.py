"""Places the barriers that keep a block's statements in order, and turns the program's own into the hardware's.

Shared memory gets a barrier wherever two threads may touch one element, and only a warp's where they are in one warp.
As in TileLang, per-thread accesses to global memory are the program's to order, unless a statement lies between them
before which TileLang may have put a barrier.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tl2triton.backends.gluon.divergence import BETWEEN_WARPS, Divergence, Region, Team
from tl2triton.backends.gluon.footprints import Footprint, Hazard
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.sites import sites_of
from tl2triton.backends.gluon.stmts import Barrier, Plan
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import AsyncWait, Copy, Expect
from tl2triton.ir.stmt import Arrive, Atomic, Block, For, Gemm, If, Let, Parallel, Stmt, Sync, While
from tl2triton.passes.analysis import effects
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.analysis.uniformity import Uniformity
from tl2triton.passes.context import OWN_BARRIERS, Context
from tl2triton.passes.serialize.skeleton import has_events, is_event


@dataclass(frozen=True)
class _Pending:
    """An earlier access, and the barriers since. None stands for a warp's."""

    footprint: Footprint
    passed: frozenset[Team | None] = frozenset()
    earlier_in: For | While | None = None
    is_exposed: bool = False
    """Whether TileLang may have put a barrier after it."""
    in_role: bool = False
    is_tracked: bool = False
    """Whether it is a copy that an mbarrier awaits. Then only an arrival by other threads must follow it."""


@dataclass(frozen=True)
class _Place:
    region: Region
    team: Team
    """The threads that are sure to come to a barrier here, all of them or none."""
    in_divergent_loop: bool = False
    is_asynchronous: bool = False
    repeats: bool = False


_State = tuple[_Pending, ...]


def insert_barriers(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    placer = _Placer(kernel, context, plan)
    body, _ = placer.block(kernel.body, _Place(placer.divergence.top, placer.whole), ())
    return replace(kernel, body=body)


def _blocks(stmt: Stmt) -> bool:
    return any(is_event(inner) and not isinstance(inner, Arrive) for inner in visit.walk((stmt,)))


def _are_apart(a: Footprint, b: Footprint) -> bool:
    return not (a.site.region.active & b.site.region.active).any()


def _union(*states: Iterable[_Pending]) -> _State:
    return tuple(dict.fromkeys(entry for state in states for entry in state))


class _Placer:
    def __init__(self, kernel: Kernel, context: Context, plan: Plan) -> None:
        self.plan, self.divergence, self.whole = plan, Divergence(kernel, context), Team(0, kernel.threads)
        self.conflicts = effects.Conflicts(kernel.body, context.facts, Uniformity(kernel))
        written = visit.written(kernel.body)
        self.changing = {
            x for x in visit.buffers(kernel.body) if any(effects.may_alias(x, y, context.facts) for y in written)
        }
        self.changing = self.changing.union(plan.channels) - plan.private
        self.orders_itself = bool(context.program.pass_configs.get(OWN_BARRIERS))
        self.has_roles = any(map(has_events, kernel.body))
        self._own: dict[Stmt, list[Footprint]] = {}
        self._hazards: dict[tuple[Footprint, Footprint, Stmt | None], Hazard | None] = {}
        self._settled: dict[Stmt, _State] = {}
        regions = list(self.divergence.regions(kernel.body))
        copies = ((stmt, self.inside(stmt, region)) for stmt, region in regions if isinstance(stmt, Copy))
        self.asynchronous = {x: copy for copy, found in copies for x in found if self._is_shared_write(x)}
        products = (stmt for stmt, _ in regions if isinstance(stmt, Gemm))
        by_wgmma = (stmt for stmt in products if plan.products[stmt.c.axes[0]].instruction == "wgmma")
        self.operands = {load.buffer for stmt in by_wgmma for load in (*stmt.a.element.loads, *stmt.b.element.loads)}
        self.operands |= {box.buffer for box in plan.boxes.values()}

    @staticmethod
    def _is_shared_write(footprint: Footprint) -> bool:
        return footprint.access.writes and footprint.access.load.buffer.space is Space.SHARED

    def own(self, stmt: Stmt, region: Region) -> list[Footprint]:
        if stmt not in self._own:
            self._own[stmt] = [
                Footprint(
                    site,
                    access,
                    site.layout(self.plan.layouts),
                    self.divergence,
                    any(x in self.plan.boxes for x in site.axes),
                )
                for site in sites_of(stmt, region)
                for access in site.accesses
                if access.load.buffer in self.changing and access.load.buffer.space not in (Space.LOCAL, Space.FRAGMENT)
                if access.writes or not access.is_atomic
            ]
        return self._own[stmt]

    def inside(self, stmt: Stmt, region: Region) -> list[Footprint]:
        return [x for pair in self.divergence.regions((stmt,), region) for x in self.own(*pair)]

    # Hazards

    def _between(self, a: Footprint, b: Footprint, loop: For | While | None) -> Hazard | None:
        x, y = a.access.load, b.access.load
        if (a.is_bulk or b.is_bulk) and not x.buffer.on_chip:
            return None  # TMA gets only the accesses to tensors that need no order.
        if not (a.access.writes or b.access.writes) or x.buffer.on_chip != y.buffer.on_chip:
            return None
        if x.buffer.on_chip and x.buffer is not y.buffer:
            return a.may_meet(b) if self.plan.storage[x.buffer].overlaps(self.plan.storage[y.buffer]) else None
        if x.buffer.on_chip:
            return None if self._commute(a, b) else a.meets(b)
        if self._by_same_threads(a, b, loop) or not self.conflicts(self._effect(a, loop), self._effect(b, None)):
            return None
        hazard = a.may_meet(b)
        # TileLang has no barrier for the block in code that only some threads run.
        is_apart = not (a.site.axes or b.site.axes) and bool(
            a.site.region.control & b.site.region.control & self.whole.cuts
        )
        return replace(hazard, within_warps=True) if hazard and is_apart else hazard

    @staticmethod
    def _commute(a: Footprint, b: Footprint) -> bool:
        s, t = a.access.stmt, b.access.stmt
        if not (isinstance(s, Atomic) and isinstance(t, Atomic) and a.access.writes and b.access.writes):
            return False
        return s.op == t.op and bool(s.result) == bool(t.result) and s.op not in ("store", "exchange")

    def _by_same_threads(self, a: Footprint, b: Footprint, loop: For | While | None) -> bool:
        """Whether each element of a tensor that both touch is touched by one thread."""
        x, y = a.access.load, b.access.load
        changing = (
            {var for stmt in visit.walk((loop,)) for var in visit.bound_by(stmt)} - set(a.site.axes) if loop else set()
        )
        if x.buffer is y.buffer and x.buffer.space is Space.GLOBAL and x.buffer.strides is None:
            # Which row it is makes no difference, if it is the same one for all threads.
            x, y = (self._without_rows(footprint) for footprint in (a, b))
        if (
            a.layout is not b.layout
            or not a.site.axes
            or a.layout.is_replicated
            or len(x.loads) > 1
            or changing & x.variables
        ):
            return False
        long = {axis for axis, extent in zip(a.site.axes, a.site.extents, strict=True) if extent > 1}
        return long <= x.variables and visit.substitute(x, dict(zip(a.site.axes, b.site.axes, strict=True))) is y

    def _without_rows(self, footprint: Footprint) -> Load:
        def kept(index: Expr) -> Expr:
            return index if self.divergence(index) else build.const(0)

        return Load(footprint.access.load.buffer, tuple(map(kept, footprint.access.load.indices)))

    def _effect(self, footprint: Footprint, loop: For | While | None) -> effects.Access:
        access, stmt = footprint.access, footprint.access.stmt
        commutes = isinstance(stmt, Atomic) and stmt.op not in ("store", "exchange", "load") and not stmt.result
        effect = (stmt.op if commutes else "write") if access.writes else "read"  # type: ignore[attr-defined]
        return effects.Access(stmt, access.load, self.divergence.scope, effect, loop)

    def hazards(self, state: _State, new: list[Footprint], in_role: bool = False) -> Iterator[Hazard]:
        for entry in (entry for entry in state if not entry.is_tracked):
            a = entry.footprint
            for b in new:
                is_threads_own = not (a.site.axes or b.site.axes)
                is_same = (
                    a.access.load.buffer is b.access.load.buffer and a.access.load.buffer not in self.plan.temporaries
                )
                if is_threads_own and (
                    (self.orders_itself and is_same) or not (a.access.load.buffer.on_chip or entry.is_exposed)
                ):
                    continue
                key = a, b, None if a.access.load.buffer.on_chip else entry.earlier_in
                if key not in self._hazards:
                    self._hazards[key] = self._between(*key)
                if (hazard := self._hazards[key]) and not (in_role and entry.in_role and _are_apart(a, b)):
                    covering = (team.holds(hazard.threads) if team else hazard.within_warps for team in entry.passed)
                    is_guessed = visit.takes_addresses(a.access.stmt) or visit.takes_addresses(b.access.stmt)
                    hazard = replace(hazard, drains=self._is_sending(entry), is_guessed=is_guessed)
                    yield from () if any(covering) else (hazard,)

    def _is_sending(self, entry: _Pending) -> bool:
        """Among roles, a TMA store is waited for at once."""
        return entry.footprint.is_stored and not entry.passed and not self.has_roles

    # Barriers

    def _needs_fence(self, entry: _Pending) -> bool:
        """Whether it is a thread's write that an asynchronous unit is yet to be shown.

        Whoever waits for a tracked copy fences it, and so has any barrier that all the writers have passed.
        """
        footprint = entry.footprint
        is_shown = footprint.is_bulk or entry.is_tracked or any(x and x.holds(footprint.threads) for x in entry.passed)
        return footprint.access.writes and footprint.access.load.buffer in self.operands and not is_shown

    def barrier(self, team: Team | None, state: _State, like: Stmt, drains: bool = False) -> tuple[Barrier, _State]:
        fences = any(map(self._needs_fence, state)) or (isinstance(like, Barrier) and like.fences)
        drains |= isinstance(like, Barrier) and like.drains
        sending = [
            x for x in state if self._is_sending(x) and not (drains and team and team.holds(x.footprint.threads))
        ]
        passed = () if team == self.whole else (replace(x, passed=x.passed | {team}) for x in state if x not in sending)
        spans_grid = like.spans_grid if isinstance(like, Barrier) else isinstance(like, Sync) and like.scope == "grid"
        return Barrier(team, fences, spans_grid, drains, loc=like.loc), _union(passed, sending)

    def block(self, body: Block, place: _Place, state: _State) -> tuple[Block, _State]:
        out: list[Stmt] = []
        todo = list(reversed(body))
        has_run_role = False
        while todo:
            stmt = todo.pop()
            halves = self._halves(stmt, place) if isinstance(stmt, If) else ()
            if isinstance(stmt, Barrier) or (isinstance(stmt, Sync) and stmt.name is None):
                stmt, state = self._stated(stmt, place, state)
                out.append(stmt)
                continue
            if visit.is_collective(stmt) or any(
                x.site.axes or x.access.load.buffer.on_chip for x in self.own(stmt, place.region)
            ):
                state = _union(
                    x if x.footprint.access.load.buffer.on_chip else replace(x, is_exposed=True) for x in state
                )
            is_role = (
                isinstance(stmt, If) and has_events(stmt) and bool(self.divergence(stmt.condition) & place.team.cuts)
            )
            if found := [*self._entering(stmt, place, state, is_role), *self._signalling(stmt, place, state)]:
                # Where threads cannot meet, TileLang has no barrier either, so C code must need none.
                can_meet = place.region.is_converged and place.region.span == place.team
                within_warps = all(hazard.within_warps or (hazard.is_guessed and not can_meet) for hazard in found)
                if place.in_divergent_loop and not within_warps:
                    raise Inexpressible("threads must meet inside a loop that they leave at different times", stmt.loc)
                roles_later = (place.repeats and any(map(has_events, body))) or (
                    has_run_role and any(map(has_events, (stmt, *todo)))
                )
                if roles_later and not within_warps and any(self._forks(other, place) for other in body):
                    raise Inexpressible("a barrier for the whole block would stand between warp roles", stmt.loc)
                drains = any(hazard.drains for hazard in found)
                barrier, state = self.barrier(None if within_warps and not drains else place.team, state, stmt, drains)
                if out and isinstance(out[-1], Barrier) and out[-1].team == barrier.team and not out[-1].spans_grid:
                    barrier = replace(barrier, fences=barrier.fences or out[-1].fences, drains=drains or out[-1].drains)
                    out.pop()
                out.append(barrier)
            if halves:
                todo += reversed(halves)
                continue
            stmt, after = self._through(stmt, place, state)
            state = _union(replace(x, in_role=True) if is_role and x not in state else x for x in after)
            has_run_role |= is_role
            out.append(stmt)
        return tuple(out), state

    def _forks(self, stmt: Stmt, place: _Place) -> bool:
        branches = (inner for inner in visit.walk((stmt,)) if isinstance(inner, If) and _blocks(inner))
        return any(self.divergence(branch.condition) & place.team.cuts for branch in branches)

    def _stated(self, stmt: Barrier | Sync, place: _Place, state: _State) -> tuple[Stmt, _State]:
        if isinstance(stmt, Barrier):
            return self.barrier(stmt.team, state, stmt)
        if stmt.scope == "grid" and not (place.region.active.all() and place.region.is_converged):
            raise Inexpressible("only some threads come to this barrier across the grid", stmt.loc)
        if stmt.scope == "block" and place.in_divergent_loop:
            raise Inexpressible("this barrier is in a loop that threads leave at different times", stmt.loc)
        return self.barrier(None if stmt.scope == "warp" else place.team, state, stmt)

    def _arm(self, place: _Place, region: Region) -> _Place:
        team = region.team
        can_meet = region.is_converged and team == region.span and (team.is_aligned() or team.is_in_one_warp)
        return replace(place, region=region, team=team if can_meet else place.team)

    def _halves(self, branch: If, place: _Place) -> Block:
        """A branch whose second arm needs the work of other threads in its first, as two."""
        if not (branch.body and branch.orelse and self.divergence(branch.condition) & place.team.cuts) or has_events(
            branch
        ):
            return ()
        arms = zip(visit.blocks(branch), self.divergence.inside(branch, place.region), strict=True)
        then, orelse = ([x for stmt in arm for x in self.inside(stmt, region)] for arm, region in arms)
        if not any(self.hazards(tuple(map(_Pending, then)), orelse)):
            return ()
        test = Var("taken", BOOL) if branch.condition.loads else branch.condition
        lets = (
            (Let(test, branch.condition, loc=branch.loc),)
            if isinstance(test, Var) and test is not branch.condition
            else ()
        )
        self.divergence.learn(lets)
        return (
            *lets,
            If(test, branch.body, loc=branch.loc),
            If(build.unary("not", test), branch.orelse, loc=branch.loc),
        )

    def _entering(self, stmt: Stmt, place: _Place, state: _State, is_role: bool) -> Iterator[Hazard]:
        """The hazards that cannot wait for a barrier inside the statement."""
        if not state:
            return
        if not isinstance(stmt, If):
            yield from self.hazards(
                state, self.inside(stmt, place.region), has_events(stmt) and self._forks(stmt, place)
            )
            return
        yield from self.hazards(state, self.own(stmt, place.region))
        if self.divergence(stmt.condition) & place.team.cuts:
            for arm, region in zip(visit.blocks(stmt), self.divergence.inside(stmt, place.region), strict=True):
                team = self._arm(place, region).team
                found = self.hazards(state, [x for inner in arm for x in self.inside(inner, region)], is_role)
                yield from (hazard for hazard in found if team == place.team or not team.holds(hazard.threads))

    def _signalling(self, stmt: Stmt, place: _Place, state: _State) -> Iterator[Hazard]:
        """Where some threads of a role arrive at an mbarrier, they speak for the rest."""
        if not (isinstance(stmt, If) and self.divergence(stmt.condition) & place.team.cuts):
            return
        for arm, region in zip(visit.blocks(stmt), self.divergence.inside(stmt, place.region), strict=True):
            own = region.span
            if not any(isinstance(x, Arrive) for x in visit.walk(arm)) or (own.is_aligned() and _blocks(stmt)):
                continue
            for entry in state:
                theirs, is_near = entry.footprint.threads, (entry.footprint.site.region.active & region.active).any()
                first = min(own.first, theirs.first)
                both = Team(first, max(own.stop, theirs.stop) - first)
                is_covered = any(team.holds(both) if team else both.is_in_one_warp for team in entry.passed)
                if (
                    (is_near or not entry.in_role)
                    and not is_covered
                    and not (own.holds(theirs) and region.is_converged)
                ):
                    yield Hazard(both, both.is_in_one_warp)

    def _through(self, stmt: Stmt, place: _Place, state: _State) -> tuple[Stmt, _State]:
        own = [x for x in self.own(stmt, place.region) if not (place.is_asynchronous and x in self.asynchronous)]
        if isinstance(stmt, Expect) or (isinstance(stmt, AsyncWait) and stmt.queue == "copy"):
            started = [x for x in self.asynchronous if (x.site.region.active & place.region.active).any()]
            own = [x for x in started if isinstance(stmt, Expect) or not self.asynchronous[x].barrier]
        state = _union(state, (_Pending(x, is_tracked=isinstance(stmt, Expect)) for x in own))
        if (
            isinstance(stmt, Sync)
            and stmt.wait
            and stmt.count == place.team.count
            and not self.divergence(stmt.name or build.TRUE)
        ):
            state = self.barrier(place.team, state, stmt)[1]
        if isinstance(stmt, Copy):
            body, state = self.block(stmt.body, replace(place, is_asynchronous=True), state)
            return replace(stmt, body=body), state
        if isinstance(stmt, If):
            return self._branch(stmt, place, state)
        if isinstance(stmt, For | While):
            return self._loop(stmt, place, state)
        assert isinstance(stmt, Parallel) or not visit.blocks(stmt)
        return stmt, state

    def _branch(self, stmt: If, place: _Place, state: _State) -> tuple[Stmt, _State]:
        cuts = self.divergence(stmt.condition) & place.team.cuts
        arms, states = [], []
        for arm, region in zip(visit.blocks(stmt), self.divergence.inside(stmt, place.region), strict=True):
            inner = self._arm(place, region)
            outside = tuple(
                x for x in state if cuts and (inner.team == place.team or not inner.team.holds(x.footprint.threads))
            )
            body, after = self.block(arm, inner, tuple(x for x in state if x not in outside or not x.in_role))
            arms.append(body)
            states += [_forgetting_warps(after, state) if cuts & ~BETWEEN_WARPS else after, outside]
        return replace(stmt, body=arms[0], orelse=arms[1]), _union(*states)

    def _loop(self, loop: For | While, place: _Place, state: _State) -> tuple[Stmt, _State]:
        if loop not in self._settled:
            (region,) = self.divergence.inside(loop, place.region)
            cuts = self.divergence.inside(loop, Region(region.active))[0].control & place.team.cuts
            inner = replace(place, region=region, in_divergent_loop=place.in_divergent_loop or bool(cuts), repeats=True)
            test = self.own(loop, place.region)
            body, left = self.block(loop.body, inner, tuple(map(_Pending, test)))
            carried = tuple(
                replace(x, earlier_in=loop)
                for x in left
                if not (cuts and _only_overwrites(x, self.inside(loop, place.region)))
            )
            if isinstance(loop, While) and any(self.hazards(carried, test)):
                if inner.in_divergent_loop:
                    raise Inexpressible("threads leave this loop at different times, on each other's results", loop.loc)
                body, left, carried = (*body, self.barrier(place.team, carried, loop)[0]), (), ()
            if carried and not (isinstance(loop, For) and loop.kind == "vectorized"):
                body, _ = self.block(body, inner, carried)
            loop = replace(loop, body=body)
            self._own[loop] = test
            self._settled[loop] = _forgetting_warps(left, ()) if cuts & ~BETWEEN_WARPS else left
        runs = isinstance(loop, For) and constant_trips(loop)
        clears = runs and any(isinstance(x, Barrier) and x.team == self.whole for x in loop.body)
        clears = clears and not any(x.footprint.access.load.buffer in self.operands for x in state)
        # Beside a producer, a product may run on past the barriers of its loop.
        running = (
            _Pending(x) for x in self.inside(loop, place.region) if self.plan.producer and isinstance(x.site.stmt, Gemm)
        )
        return loop, _union(() if clears else state, self._settled[loop], running)


def _forgetting_warps(state: _State, before: _State) -> _State:
    """A warp's barrier that only some of its lanes came to says nothing of the others."""
    return _union(x if x in before else replace(x, passed=x.passed - {None}) for x in state)


def _only_overwrites(entry: _Pending, loop: list[Footprint]) -> bool:
    """Whether a loop never reads a buffer. Threads that go their own ways in it then race only if they would anyway."""
    buffer = entry.footprint.access.load.buffer
    return all(x.access.writes for x in loop if x.access.load.buffer is buffer)
