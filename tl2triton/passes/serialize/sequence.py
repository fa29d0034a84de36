"""Turns a hand-scheduled kernel into one that runs in lockstep.

Where roles talk only through buffers that barriers guard, every order in which no wait blocks gives the same result.
A fixed order is used where that is proved of it for every call. Otherwise the roles switch at their waits as they run.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace

from tl2triton.errors import UnsupportedError
from tl2triton.ir import visit
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, If, Stmt
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.proof import TooLong, prove_order
from tl2triton.passes.serialize.races import Race, find_races
from tl2triton.passes.serialize.search import Samples, orders
from tl2triton.passes.serialize.simulate import Need
from tl2triton.passes.serialize.skeleton import is_event, refuse_parallel_barriers, split_named_barriers
from tl2triton.passes.serialize.switch import polling_loops, switch_roles

PROVER = ContextVar("prover", default=prove_order)
"""The runtime sets one that remembers its verdicts. Of the waits that it gives, only their lines may be used."""


@dataclass(frozen=True)
class Order:
    """A kernel that is proved never to block in lockstep, but at the `hanging` waits, which nothing would end."""

    kernel: Kernel
    is_as_written: bool
    fused: Sequence[Stmt]
    races: list[Race]
    hanging: list[Stmt]


def sequence_roles(kernel: Kernel, context: Context) -> Kernel:
    """Afterwards there is no `Arrive`, `Wait` or named `Sync`."""
    events = [stmt for stmt in visit.walk(kernel.body) if is_event(stmt)]
    refuse_parallel_barriers(kernel.body)
    if polls := polling_loops(kernel, context):
        reason = "this loop waits for another role's write"
        context.note("loop", "roles", "switched at run time", reason, polls[0].loc)
        return switch_roles(kernel, context)
    if not events:
        return kernel
    if order := fixed_order(kernel, context):
        _report(order, context, events[0])
        return replace(order.kernel, body=visit.transform(order.kernel.body, _without_barriers))
    return switch_unproved(kernel, context)


def switch_unproved(kernel: Kernel, context: Context) -> Kernel:
    """For roles that `fixed_order` has failed on."""
    first = next(stmt for stmt in visit.walk(kernel.body) if is_event(stmt))
    reason = "no fixed order of the roles is proved to suit every call"
    context.note("loop", "roles", "switched at run time", reason, first.loc)
    return switch_roles(kernel, context)


def fixed_order(kernel: Kernel, context: Context) -> Order | None:
    """Refuses a kernel that always hangs, or whose roles race with no clear winner."""
    kernel = replace(kernel, body=split_named_barriers(kernel.body))
    samples, hanging_waits = Samples(kernel, context), list[Stmt]()
    is_hopeless = False

    def never_blocks(order: Kernel) -> bool:
        """A program that hangs on the samples too is left to report that when it runs."""
        nonlocal is_hopeless
        try:
            hanging = None if is_hopeless else PROVER.get()(order, context)
        except TooLong:
            hanging, is_hopeless = None, True
        if hanging is None or (hanging and not samples.cover_all):
            return False
        hanging_waits.extend(hanging)
        return True

    as_written = never_blocks(kernel)
    if samples.hung and not as_written:
        hint = "check each barrier's arrive count and each wait's parity"
        raise UnsupportedError("this wait never ends", samples.hung.loc, hint)
    races = find_races(kernel, context, samples.live, as_written)
    if close := [race for race in races if not race.is_decided]:
        raise close[0].refusal()
    if as_written and all(race.is_in_order for race in races):
        return Order(kernel, True, (), races, hanging_waits)

    def races_in(order: Kernel) -> list[Race]:
        return find_races(order, context, samples.live, False) if races else []

    def needs(order: Kernel) -> Iterator[Need]:
        return (race.need for race in races_in(order))

    candidates = orders(kernel, context, [run.sample for run in samples.live], needs)
    found = None if is_hopeless else next((order for order in candidates if never_blocks(order[0])), None)
    if not found:
        if races:
            raise races[0].refusal()
        return None
    if lost := [race for race in races_in(found[0]) if not race.is_in_order]:
        raise lost[0].refusal()
    return Order(found[0], False, found[1], races, hanging_waits)


def _report(order: Order, context: Context, first: Stmt) -> None:
    for wait in order.hanging:
        reason = "for some sizes or data this wait never ends, and the result of such a call is undefined"
        context.note("annotation", "wait", "taken to end", reason, wait.loc)
    for loop in order.fused:
        context.note("loop", "roles", "fused into one loop", "they wait for each other", loop.loc)
    turns = "the roles take turns, in the order of their waits"
    reason = "each wait follows the arrivals it needs" if order.is_as_written else turns
    context.note("annotation", "barriers", "dropped", reason, first.loc)
    for race in order.races:
        race.warn(context)


def _without_barriers(stmt: Stmt) -> Stmt | Block:
    return () if is_event(stmt) or (isinstance(stmt, If | For) and not any(visit.blocks(stmt))) else stmt
