"""Divides a multiprocessor's registers between a block's warp groups, by `setmaxnreg`.

Triton launches a power of two of warps, all with the same count. The spare groups and the light roles give theirs up.
A group that asks for more waits until they are free, so the counts must never sum to more than the launch had.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tl2triton.backends.gluon.divergence import WARP, Divergence, Region
from tl2triton.backends.gluon.products import WARP_GROUP
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.stmts import Barrier, Exit, Plan
from tl2triton.hardware.target import RESERVED_SHARED_BYTES
from tl2triton.ir import visit
from tl2triton.ir.algebra import padded
from tl2triton.ir.expr import Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import SetRegisters
from tl2triton.ir.stmt import Block, If
from tl2triton.passes.analysis.footprint import has_product, most_blocks_per_sm
from tl2triton.passes.context import Context

FEWEST, _FEWEST_AT_WORK, _LIGHT, _MOST, _STEP = 24, 32, 40, 248, 8
_MOST_THREADS = 1536
"""What any multiprocessor can hold."""


@dataclass(eq=False)
class _Role:
    """The last code that some warp groups run."""

    body: Block
    groups: int
    stated: int | None
    count: int = _FEWEST_AT_WORK

    @property
    def is_heavy(self) -> bool:
        return any(buffer.space is Space.FRAGMENT for buffer in visit.buffers(self.body))


def launched_warps(kernel: Kernel, plan: Plan) -> int:
    return padded(-(-(kernel.threads + WARP_GROUP * plan.has_spare_warps) // WARP))


def fit_grid(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """A barrier across the grid needs every block resident, which limits what each may take."""
    syncs = [stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, Barrier) and stmt.spans_grid]
    if not syncs:
        return kernel
    target, resident = context.facts.target, most_blocks_per_sm(kernel, context) or 0
    threads, room = resident * WARP * launched_warps(kernel, plan), target.shared_bytes + RESERVED_SHARED_BYTES
    if not 0 < threads <= _MOST_THREADS or resident * (plan.shared_bytes + RESERVED_SHARED_BYTES) > room:
        raise Inexpressible("the blocks that meet here are not known to fit on the device at once", syncs[0].loc)
    plan.cooperative, plan.resident_blocks = True, max(plan.resident_blocks, -(-threads // kernel.threads))
    return kernel


def divide_registers(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Sets the count at launch too. Given no limit, ptxas keeps to 32 where it can, by issuing loads late."""
    target, launched = context.facts.target, WARP * launched_warps(kernel, plan)
    if plan.producer and plan.has_spare_warps:
        _with_producer(kernel, plan.producer, context, plan)
        return kernel
    threads = max(launched, -(-kernel.threads // WARP) * WARP * plan.resident_blocks)
    plan.launch_registers = base = min(max(target.registers // threads // _STEP * _STEP, FEWEST), 255)
    divergence, counts = Divergence(kernel, context), dict[int, _Role]()
    if (
        has_product(kernel.body)
        and target.has_wgmma
        and not plan.frugal
        and _LIGHT < base < _MOST
        and not kernel.threads % WARP_GROUP
    ):
        roles = list(_roles(kernel.body, divergence.top, divergence))
        idle = kernel.threads // WARP_GROUP - sum(role.groups for role in roles)
        _share(roles, (launched // WARP_GROUP - idle) * base - (launched - kernel.threads) // WARP_GROUP * FEWEST)
        counts = {id(role.body): role for role in roles} if max(role.count for role in roles) > base else {}
    plan.divides_registers = bool(counts)

    def block(body: Block) -> Block:
        kept = tuple(visit.map_blocks(stmt, block) for stmt in body if not isinstance(stmt, SetRegisters))
        if not (role := counts.get(id(body))):
            return kept
        loc = body[0].loc
        context.note(
            "launch", kernel.name, f"{role.count} registers for each of {role.groups * WARP_GROUP} threads", loc=loc
        )
        # Without the exit, ptxas would see the roles' paths join again.
        return SetRegisters(role.count, role.count > base, spelling="set_max_nreg", loc=loc), *kept, Exit(loc=loc)

    return replace(kernel, body=block(kernel.body))


def _with_producer(kernel: Kernel, producer: Kernel, context: Context, plan: Plan) -> None:
    groups, consumers = launched_warps(kernel, plan) * WARP // WARP_GROUP, kernel.threads // WARP_GROUP
    base = context.facts.target.registers // (groups * WARP_GROUP * plan.resident_blocks) // _STEP * _STEP
    plan.launch_registers = min(base, 255)
    if base <= _MOST:
        room = groups * base - (groups - consumers - 1) * FEWEST
        least = FEWEST if producer.threads == WARP else _FEWEST_AT_WORK if consumers == 3 else _LIGHT
        count = (room - least) // consumers // _STEP * _STEP
        plan.role_registers = count, room - consumers * count
        context.note("launch", kernel.name, f"{count} registers for each of {kernel.threads} threads", loc=kernel.loc)


def _roles(body: Block, region: Region, divergence: Divergence) -> Iterator[_Role]:
    """Splits a block at the branches that end it, if they part whole groups and no product comes before them."""
    arms: list[tuple[Block, Region]] = []
    taken, start = ~region.active, len(body)
    while start and isinstance(branch := body[start - 1], If):
        pairs = zip(visit.blocks(branch), divergence.inside(branch, region), strict=True)
        found = [(arm, inner) for arm, inner in pairs if arm and inner.active.any()]
        is_static = divergence.static(branch.condition) is not None
        wraps_all = not (arms or branch.orelse or divergence(branch.condition))
        is_split = all(
            x.team == x.span and x.team.is_aligned(WARP_GROUP) and not (x.active & taken).any() for _, x in found
        )
        if not (is_split and (is_static or wraps_all)):
            break
        arms, start = found + arms, start - 1
        for _, inner in found:
            taken = taken | inner.active
    if arms and not has_product(body[:start]):
        yield from (role for arm, inner in arms for role in _roles(arm, inner, divergence))
    else:
        stated = (stmt.count for stmt in visit.walk(body) if isinstance(stmt, SetRegisters))
        yield _Role(body, region.team.count // WARP_GROUP, next(stated, None))


def _share(roles: list[_Role], room: int) -> None:
    """Hands the registers out a step at a time: first what the roles state, and then in the same proportions."""

    def plenty(role: _Role) -> tuple[float, ...]:
        wanted = role.stated or (_MOST if role.is_heavy else _LIGHT)
        return role.count >= (role.stated or 0), role.count >= _LIGHT, role.count / wanted

    room -= sum(role.count * role.groups for role in roles)
    while open_roles := [role for role in roles if role.count < _MOST and role.groups * _STEP <= room]:
        neediest = min(open_roles, key=plenty)
        neediest.count += _STEP
        room -= neediest.groups * _STEP
