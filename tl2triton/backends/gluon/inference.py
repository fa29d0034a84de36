"""Gives each fragment and parallel loop a layout.

Products and annotations fix some layouts, and the rest follow through the loops that use them, largest first. That is
guesswork, and `registers_of` checks it for every thread. Where it fails for a read, the reader gets a copy in shared
memory. Where it fails for a write, the fragment itself moves there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np

from tl2triton.backends.gluon import layouts
from tl2triton.backends.gluon.divergence import Divergence, Team
from tl2triton.backends.gluon.layouts import Layout
from tl2triton.backends.gluon.prefetch import inside_copies
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.sites import Access, Site, long_extents, offset_of, points, sites_of, values_at
from tl2triton.backends.gluon.stmts import Plan, Registers
from tl2triton.ir import visit
from tl2triton.ir.algebra import padded
from tl2triton.ir.expr import Buffer, Expr, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Gemm, Parallel
from tl2triton.passes.analysis.rewriting import inlined
from tl2triton.passes.canonicalize.threads import stated_owner
from tl2triton.passes.context import Context

_MAX_REGISTERS = 512
_MAX_SPARE_REGISTERS = 32
"""A layout that gives a thread more than its share of a fragment may give it this many elements."""
_MAX_SCALARS = 8
"""A fragment of more elements that single threads read is not copied to them all."""


class Inference:
    """One attempt. `layouts` starts from those of the plan."""

    def __init__(self, kernel: Kernel, context: Context, plan: Plan) -> None:
        self.kernel, self.plan, self.divergence = kernel, plan, Divergence(kernel, context)
        self.unaligned = context.facts.unaligned
        self.copies = inside_copies(kernel)
        self.regions = list(self.divergence.regions(kernel.body))
        self.sites = [site for pair in self.regions for site in sites_of(*pair)]
        self.layouts = dict(plan.layouts)
        self.users: dict[Buffer, list[tuple[Site, Access]]] = defaultdict(list)
        for site in self.sites:
            for access in self.fragments(site):
                self.users[access.load.buffer].append((site, access))
        self._checked: dict[tuple[Access, Layout], Registers | None] = {}
        self._plain, self._natural = cache(self._blocked), cache(self._for_fragments)

    @staticmethod
    def fragments(site: Site) -> list[Access]:
        return [access for access in site.accesses if access.load.buffer.space is Space.FRAGMENT]

    def layout_of(self, site: Site) -> Layout:
        return site.layout(self.layouts)

    def is_update(self, access: Access) -> bool:
        """Whether it adds to a thread's own part of a reduction."""
        return access.load.buffer in self.plan.partials and access.is_atomic

    # Guessing

    def run(self) -> None:
        operands = [site for site in self.sites if isinstance(site.stmt, Gemm)]
        loops = [site for site in self.sites if isinstance(site.stmt, Parallel)]
        for site in operands[2::3]:
            self._spread(site)
        for buffer, users in self.users.items():
            if buffer not in self.layouts and (layout := self._annotated(buffer, users[0][0].region.team)):
                self.layouts[buffer] = layout
        for buffer, users in self.users.items():
            reads = [site for site, access in users if not site.axes and not access.load.variables]
            if (
                reads
                and buffer not in self.layouts
                and buffer.count <= _MAX_SCALARS
                and buffer not in self.plan.partials
            ):
                present = np.logical_or.reduce([site.region.active for site, _ in users])
                self.layouts[buffer] = Layout.of(
                    buffer.dims, np.indices(buffer.dims).reshape(-1, 1, buffer.count), present
                )
        for site in (site for site in loops if site.key in self.plan.owned):
            self.layouts[site.key] = self._owned(site)
            self._spread(site)
        pending = sorted((site for site in loops if site.key not in self.layouts), key=self._priority)
        while pending:
            largest = [site for site in pending if site.count == pending[0].count]
            if not sum(map(self._follow, largest)):
                left = [
                    site
                    for site in operands[::3]
                    if any(x.load.buffer not in self.layouts for x in self.fragments(site))
                ]
                if not sum(map(self._spread, left)):
                    self._seed(
                        next((site for site in largest if not self._waits(site)), None) or self._first_free(pending)
                    )
            pending = [site for site in pending if site.key not in self.layouts]
        for site in (*operands, *(site for site in self.sites if not site.axes)):
            self._spread(site)

    def _priority(self, site: Site) -> tuple[int, ...]:
        return -site.count, not any(map(self.is_update, site.accesses))

    def _waits(self, site: Site) -> bool:
        """A loop that starts or ends a reduction takes its layout from the loop that gathers it."""
        partials = (access for access in self.fragments(site) if access.load.buffer in self.plan.partials)
        return any(not self.is_update(access) and access.load.buffer not in self.layouts for access in partials)

    def _first_free(self, pending: list[Site]) -> Site:
        return next((site for site in pending if not self._waits(site)), pending[0])

    def _follow(self, site: Site) -> bool:
        """Takes a loop's layout from the fragments that have one."""
        accesses = sorted(self.fragments(site), key=lambda access: not access.writes)
        known = [access for access in accesses if access.load.buffer in self.layouts]
        if self._waits(site) or not known:
            return False
        ending = [x for x in known if x.load.buffer in self.plan.partials and not self.is_update(x)]
        distinct = {(self.layouts[x.load.buffer], x.load.indices): x for x in reversed(known)}
        whole = (
            layout for x in reversed(distinct.values()) if (layout := self._backwards(site, x)) and layout.is_whole
        )
        found = list(whole)
        if ending and not (self.layouts[ending[0].load.buffer].is_whole and found):
            found = [self.layouts[ending[0].load.buffer]]
        if found:
            self._settle(site, [*found, *self._stated(site)])
        return bool(found)

    def _seed(self, site: Site) -> None:
        team = site.region.team
        if not self.fragments(site):
            vector = self._vector([site])
            if site.stmt in self.copies and not self.plan.producer:
                # cp.async takes no less than a word, and is at its best with 16 bytes.
                team = Team(team.first, min(team.count, padded(-(-site.count // vector))))
            self.layouts[site.key] = (self._stated(site) or [self._plain(site.extents, team, vector, frozenset())])[0]
            return
        natural = self._natural(site.extents, team)
        for access in self.fragments(site):
            buffer = access.load.buffer
            is_larger = buffer not in self.layouts and buffer not in self.plan.partials and buffer.count > site.count
            if is_larger and not self._forwards(site, access, natural):
                self.layouts[buffer] = self._natural(buffer.dims, team)
                if self._follow(site):
                    return
        alike = (self.layouts.get(other.key) for other in self.sites if other.axes and other.extents == site.extents)
        usable = [
            x for x in dict.fromkeys(alike) if x and x.is_whole and not (x.valid.any(1) & ~site.region.active).any()
        ]
        self._settle(site, [*self._stated(site), natural, *usable[:4]])

    def _settle(self, site: Site, candidates: list[Layout]) -> None:
        def misses(layout: Layout) -> int:
            known = (access for access in self.fragments(site) if access.load.buffer in self.layouts)
            return sum(1 + 8 * access.writes for access in known if not self.registers_of(site, access, layout))

        fitted = [self._fitted(site, layout) for layout in candidates]
        self.layouts[site.key] = next((layout for layout in fitted if not misses(layout)), None) or min(
            fitted, key=misses
        )
        self._spread(site)

    def _fitted(self, site: Site, layout: Layout) -> Layout:
        """Several threads run one iteration only to fill their copies of a fragment, and only if that is harmless."""
        if not layout.is_replicated:
            return layout
        memory = [access for access in site.accesses if access.load.buffer.space not in (Space.FRAGMENT, Space.LOCAL)]
        changed = {access.load.buffer.root for access in memory if access.writes}
        shows = any(
            not access.writes and access.load.buffer.root in changed and not _is_blind(access) for access in memory
        )
        fills = any(access.writes and not self.is_update(access) for access in self.fragments(site))
        return layout if fills and not shows else layout.primary

    def _spread(self, site: Site) -> bool:
        """Gives a layout to the fragments of a site that has one."""
        before = len(self.layouts)
        for access in sorted(self.fragments(site), key=lambda access: not access.writes):
            buffer = access.load.buffer
            may_lead = buffer not in self.plan.partials or self.is_update(access)
            if (
                buffer not in self.layouts
                and may_lead
                and (layout := self._forwards(site, access, self.layout_of(site)))
            ):
                self.layouts[buffer] = layout
        return len(self.layouts) > before

    def _forwards(self, site: Site, access: Access, layout: Layout) -> Layout | None:
        """The layout in which each thread holds just the elements that it touches here."""
        buffer, found = access.load.buffer, points(site, access, layout, self.divergence)
        if found is None:
            return None
        threads = len(layout.valid)
        index = [column.transpose(1, 0, 2).reshape(threads, -1) for column in found.index]
        held = Layout.of(buffer.dims, index or [], layout.present)
        if index:
            used = set().union(*(inlined(x, self.divergence.scope).variables for x in access.load.indices))
            for axis, column, extent in zip(site.axes, layout.index, site.extents, strict=True):
                real = layout.valid if used >= set(site.axes) else (column >= 0) & (column < extent)
                held = held.where(np.tile(real, len(found.steps))) if axis in used else held
            held = held.where(found.active.any(1).reshape(1, -1))
        held = held.compact()
        room = min(max(_MAX_SPARE_REGISTERS, layout.slots, 2 * buffer.count // threads), _MAX_REGISTERS)
        complete = held.is_whole or buffer in self.plan.partials
        return held if 0 < held.slots <= room and complete and not held.holds_twice else None

    def _backwards(self, site: Site, access: Access) -> Layout | None:
        """The layout in which each iteration is run by the holders of the element that it touches."""
        scope, held = self.divergence.scope, self.layouts[access.load.buffer]
        index: dict[Var, np.ndarray] = {
            axis: 0 * held.flat for axis, n in zip(site.axes, site.extents, strict=True) if n == 1
        }
        valid, counters = held.valid, {loop.var: scope.bounds(loop.var)[0] for loop in access.loops}
        for node, column in zip(access.load.indices, held.index, strict=True):
            moving, fixed = scope.expanded(scope.linear(node)).partition(
                lambda x: not x.variables.isdisjoint(site.axes)
            )
            if (start := values_at(inlined(fixed.expr(), scope), dict(counters))) is None:
                return None
            column = column - start
            for axis, step in sorted(moving.terms.items(), key=lambda term: -term[1]):
                if not isinstance(axis, Var) or axis in index or step < 0:
                    return None
                index[axis], column = np.divmod(column, step)
            valid = valid & (column == 0)
        if len(index) < len(site.axes):
            return None
        layout = Layout.of(site.extents, [index[axis] for axis in site.axes], held.present & site.region.active)
        return layout.where(valid).compact()

    def _blocked(self, extents: tuple[int, ...], team: Team, vector: int, together: frozenset[int]) -> Layout:
        return layouts.blocked(extents, team, self.kernel.threads, vector, together)

    def _for_fragments(self, extents: tuple[int, ...], team: Team) -> Layout:
        """The same for all loops of a shape: as many neighbours as make 16 bytes of the widest type in memory."""
        alike = [
            site for site in self.sites if long_extents(site.extents) == long_extents(extents) and self.fragments(site)
        ]
        return self._plain(extents, team, self._vector(alike), frozenset(self._walked(long_extents(extents))))

    def _walked(self, sizes: tuple[int, ...]) -> Iterator[int]:
        """The dimensions of a shape that some loop reduces along, or indexes a fragment by without running over."""
        for site, access in (pair for users in self.users.values() for pair in users):
            used = [inlined(index, self.divergence.scope).variables for index in access.load.indices]
            if self.is_update(access) and long_extents(site.extents) == sizes:
                long = (axis for axis, extent in zip(site.axes, site.extents, strict=True) if extent > 1)
                yield from (n for n, axis in enumerate(long) if not any(axis in variables for variables in used))
            elif long_extents(access.load.buffer.dims) == sizes and site.axes:
                indices = (variables for variables, n in zip(used, access.load.buffer.dims, strict=True) if n > 1)
                yield from (n for n, variables in enumerate(indices) if variables.isdisjoint(site.axes))

    def _vector(self, sites: list[Site]) -> int:
        """No more than can be stored at once, since narrow stores fill a sector only if its lanes are neighbours."""
        runs = [run for site in sites for run in self._runs(site)]
        vector = 128 // max((access.load.dtype.bits for access, _ in runs), default=32)
        stored = [self._stored_together(*run) for run in runs if run[0].writes and not run[0].load.buffer.on_chip]
        return min(vector, max(stored, default=vector) or vector)

    def _stored_together(self, access: Access, axis: Var) -> int:
        """What the alignment of the rows allows; 0 for any number. A mask that is loaded allows only one."""
        scope, load = self.divergence.scope, access.load
        masks = (mask for test in access.conditions for mask in inlined(test, scope).loads)
        if any(axis in mask.variables for mask in masks) or load.buffer.root.name in self.unaligned:
            return 1
        offset = scope.expanded(offset_of(load, scope))
        start = scope.divisor_of(offset.partition(lambda atom: atom is axis)[1])
        return start & -start

    def _runs(self, site: Site) -> Iterator[tuple[Access, Var]]:
        """The accesses to memory that a whole loop makes, and that run along its last axis."""
        long = [axis for axis, extent in zip(site.axes, site.extents, strict=True) if extent > 1]
        for access in site.accesses if long and isinstance(site.stmt, Parallel) else ():
            buffer, scope = access.load.buffer, self.divergence.scope
            if buffer.space in (Space.FRAGMENT, Space.LOCAL) or not access.load.indices:
                continue
            if scope.expanded(scope.linear(access.load.indices[-1])).terms.get(long[-1]) == 1:
                spans = set(long) <= inlined(access.load, scope).variables
                yield from [(access, long[-1])] * spans

    def _owners(self, owner: Expr, axes: tuple[Var, ...], extents: tuple[int, ...], team: Team) -> np.ndarray | None:
        found = values_at(owner, dict(zip(axes, np.indices(extents).reshape(len(axes), -1), strict=True)))
        return None if found is None else np.broadcast_to(found, int(np.prod(extents))) % team.count + team.first

    def _annotated(self, buffer: Buffer, team: Team) -> Layout | None:
        stated = next((layout for layout in self.kernel.layouts if layout.buffer is buffer and layout.thread), None)
        if stated and stated.thread and stated.replica:
            axes, extents = (stated.replica, *stated.axes), (stated.replicas, *buffer.dims)
            owners = self._owners(stated.thread, axes, extents, team)
        elif owner := self.kernel.owners.get(buffer):
            owners = self._owners(owner.thread, owner.axes, buffer.dims, team)
        else:
            return None
        layout = (
            None
            if owners is None
            else layouts.owned(buffer.dims, owners.reshape(-1, buffer.count), self.kernel.threads)
        )
        return layout if layout and layout.slots <= _MAX_REGISTERS else None

    def _stated(self, site: Site) -> list[Layout]:
        assert isinstance(site.stmt, Parallel)
        owner = stated_owner(site.stmt, self.kernel) if site.stmt.layout or site.key in self.plan.owned else None
        owners = None if owner is None else self._owners(owner, site.axes, site.extents, site.region.team)
        if owners is None and owner is not None and site.key in self.plan.owned:
            raise Inexpressible("the thread that runs an iteration is known only at run time", site.stmt.loc)
        return [] if owners is None else [layouts.owned(site.extents, owners[None], self.kernel.threads)]

    def _owned(self, site: Site) -> Layout:
        team = site.region.team
        in_turn = np.arange(site.count)[None] % team.count + team.first
        return (self._stated(site) or [layouts.owned(site.extents, in_turn, self.kernel.threads)])[0]

    # Checking

    def registers_of(self, site: Site, access: Access, layout: Layout) -> Registers | None:
        """The registers of an access, if each thread holds what it reads, and a write reaches every holder."""
        if (access, layout) not in self._checked:
            self._checked[access, layout] = self._check(site, access, layout)
        return self._checked[access, layout]

    def _check(self, site: Site, access: Access, layout: Layout) -> Registers | None:
        held = self.layouts.get(access.load.buffer)
        found = points(site, access, layout.primary if self.is_update(access) else layout, self.divergence)
        if held is None or found is None or (access.is_atomic and not self.is_update(access)):
            return None
        if found.strays and site.axes:
            raise Inexpressible(f"this loop runs past the end of {access.load.buffer.name}", access.stmt.loc)
        first = found.active.argmax(1)[:, None]
        slots = held.slot_of(first, np.take_along_axis(found.flat, first, 1))
        threads = np.arange(len(layout.valid))[:, None]
        if (found.active & (held.flat[threads, slots] != found.flat)).any():
            return None
        if (
            access.writes
            and not self.is_update(access)
            and not self._reaches_all(site, access, layout, found.flat, found.active)
        ):
            return None
        table = np.where(found.active.any(1), slots[:, 0], -1)
        return Registers(found.counters, dict(zip(found.steps, table, strict=True)))

    def _reaches_all(self, site: Site, access: Access, layout: Layout, flat: np.ndarray, active: np.ndarray) -> bool:
        holders = self.layouts[access.load.buffer].holders
        if site.axes:
            return bool(
                (holders[flat[active]] == np.broadcast_to(layout.holders[layout.flat], flat.shape)[active]).all()
            )
        cuts = site.region.control
        for node in visit.expressions(access.stmt):
            cuts |= self.divergence(node)
        alike = (holders == 1).all() or not cuts & site.region.span.cuts
        writers = (
            np.unique(elements[chosen], return_counts=True) for elements, chosen in zip(flat, active, strict=True)
        )
        return bool(alike) and all((holders[elements] == count).all() for elements, count in writers)


def _is_blind(access: Access) -> bool:
    """Whether a read is only that of an atomic whose old value goes unused."""
    stmt = access.stmt
    return (
        isinstance(stmt, Atomic)
        and not stmt.result
        and access.load is stmt.target
        and access.load not in stmt.value.loads
    )
