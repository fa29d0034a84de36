"""Decides whether a kernel's warp roles run side by side, as written, or one after another."""

from __future__ import annotations

from tl2triton.backends.gluon.divergence import Divergence
from tl2triton.backends.gluon.mbarriers import has_mbarriers, settle_races
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import visit
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import Copy, unscheduled_kernel
from tl2triton.ir.stmt import If, Intrinsic, Sync, Wait
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.sequence import fixed_order
from tl2triton.passes.serialize.skeleton import has_events, has_waits, is_event, refuse_parallel_barriers
from tl2triton.passes.serialize.switch import polling_loops


def plain_barriers(kernel: Kernel, context: Context) -> Kernel:
    """A named barrier that only ever joins all the threads which reach it is those threads' plain one."""
    if not any(isinstance(stmt, Sync) and stmt.name is not None for stmt in visit.walk(kernel.body)):
        return kernel
    divergence = Divergence(kernel, context)
    named = [pair for pair in divergence.regions(kernel.body) if isinstance(pair[0], Sync) and pair[0].name is not None]
    for stmt, region in named:
        assert isinstance(stmt, Sync) and stmt.name
        is_team = region.is_converged and region.team == region.span and region.team.is_aligned()
        if (
            not (is_team and stmt.wait and (stmt.count or kernel.threads) == region.team.count)
            or divergence(stmt.name) & region.team.cuts
        ):
            return kernel
    return divergence.rewritten({stmt: (Sync(loc=stmt.loc),) for stmt, _ in named})


def side_by_side(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """For roles that meet at mbarriers. Only a protocol that is proved to end goes to the hardware.

    A kernel that runs in lockstep as it is written may owe its order to the barriers that TileLang inserts.
    """
    plain = unscheduled_kernel(kernel)
    refuse_parallel_barriers(plain.body)
    polls = polling_loops(plain, context)
    order = None if polls else fixed_order(plain, context)
    if not order:
        plan.is_unproved = not polls
        raise Inexpressible("its waits are not proved to end", kernel.loc)
    if order.is_as_written and not _only_awaits_copies(kernel, context):
        raise Inexpressible("no wait blocks in the order that is written", kernel.loc)
    kernel = settle_races(kernel, context, order.races)
    plan.may_hang = {wait.loc for wait in order.hanging}
    plan.races = order.races
    for wait in order.hanging:
        reason = "for some sizes or data it never ends, and the kernel then traps after 20 s"
        context.note("annotation", "wait", "has a time limit", reason, wait.loc)
    context.note("loop", "roles", "run side by side", "their barriers are proved to end", kernel.loc)
    return kernel


def must_run_as_written(kernel: Kernel, context: Context) -> bool:
    """Whether a kernel waits, and has what roles cannot take turns at: other blocks, or a warp's own instructions."""
    stmts = list(visit.walk(kernel.body))
    if kernel.is_clustered:
        return True
    if not any(isinstance(stmt, Intrinsic) for stmt in stmts):
        return False
    return any(map(is_event, stmts)) or bool(polling_loops(unscheduled_kernel(kernel), context))


def as_written(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    refuse_parallel_barriers(kernel.body)
    target = context.facts.target
    if target.capability < 90 and (has_mbarriers(kernel) or kernel.is_clustered):
        raise Inexpressible(f"its clusters or mbarriers need sm_90, and the target is {target.name}", kernel.loc)
    plan.may_hang = {stmt.loc for stmt in visit.walk(kernel.body) if isinstance(stmt, Wait)}
    if plan.may_hang:
        reason = "they are not proved to end, so each traps after 20 s"
        context.note("annotation", "waits", "run as written", reason, kernel.loc)
    return kernel


def _only_awaits_copies(kernel: Kernel, context: Context) -> bool:
    """Whether all the threads do all the work, and run copies ahead by hand."""
    divergence = Divergence(kernel, context)
    regions = list(divergence.regions(kernel.body))
    copies = [region for stmt, region in regions if isinstance(stmt, Copy) and stmt.barrier]
    if not copies or any(loop.stages for region in copies for loop in region.loops):
        return False
    forks = (stmt for stmt, _ in regions if isinstance(stmt, If) and divergence(stmt.condition) and has_events(stmt))
    return not any(has_waits(fork) or visit.written((fork,)) for fork in forks)


def must_take_turns(kernel: Kernel, context: Context, frugal: bool) -> bool:
    """Where `side_by_side` has not served. Roles that meet only at named barriers do so in a frugal plan."""
    if has_mbarriers(kernel) or polling_loops(unscheduled_kernel(kernel), context):
        return True
    return frugal and any(map(is_event, visit.walk(kernel.body)))
