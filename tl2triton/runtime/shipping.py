"""The variants that are compiled ahead for a GPU that is not there, and which of them may stand in for another."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from tl2triton.cache import compiles, store
from tl2triton.cache.fingerprint import fingerprint
from tl2triton.hardware.target import Target
from tl2triton.ir.program import Program
from tl2triton.passes.context import Facts
from tl2triton.runtime.dispatch import Dispatcher

_MOST_COMBINED = 3
"""Up to this many sizes, each set of them that are no multiples of 16 has a variant."""
_SETS = ("unaligned", "ragged")


def foreseen(dispatcher: Dispatcher, target: Target) -> list[Facts]:
    """The usual call first, then likely ones, and one that assumes nothing: so each call has a variant that serves."""
    usual, general = Facts(target), dispatcher.general_facts(target)
    sizes = sorted(general.ragged)
    counts = range(len(sizes) + 1) if len(sizes) <= _MOST_COMBINED else (0, 1, len(sizes))
    likely = [replace(usual, ragged=frozenset(some)) for n in counts for some in itertools.combinations(sizes, n)]
    if any(guard.fact == "small_grid" for guard in dispatcher.guards):
        likely += [replace(facts, small_grid=True) for facts in likely]
    rare = [
        replace(usual, overlapping=general.overlapping),
        replace(usual, wide=general.wide, large_grid=general.large_grid),
        replace(usual, unaligned=general.unaligned, ragged=general.ragged),
        general,
    ]
    return list(dict.fromkeys((*likely, *rare)))


def record(program: Program, facts: Sequence[Facts]) -> None:
    """Notes that the cache holds these variants, all for one target."""
    calls = [{**asdict(each), **{name: sorted(getattr(each, name)) for name in _SETS}} for each in facts]
    name = f"{_family(program, facts[0].target)}-{store.key(repr(calls))}"
    store.save("builds", name, {"calls": calls, "releases": compiles.releases()})


def stand_ins(program: Program, wanted: Facts) -> list[Facts]:
    """For a process that makes do with the cache: the recorded variants that serve a call, the closest first."""
    entries = store.family("builds", _family(program, wanted.target)) if compiles.is_frozen() else []
    recorded = dict.fromkeys(_facts(call) for entry in entries for call in entry["calls"])

    def distance(facts: Facts) -> tuple[int, ...]:
        spare = sum(len(getattr(facts, name)) for name in _SETS) + facts.wide + facts.overlapping + facts.large_grid
        more = facts.target.multiprocessors - wanted.target.multiprocessors
        return spare, more > 0, abs(more), not facts.small_grid

    return sorted((facts for facts in recorded if _serves(facts, wanted)), key=distance)


def _serves(built: Facts, wanted: Facts) -> bool:
    """The number of multiprocessors only steers the plan, as a small grid does."""
    needed = (field.name for field in fields(Facts) if field.name not in ("target", "small_grid"))
    admits = all(getattr(built, name) >= getattr(wanted, name) for name in needed)
    return admits and built.target.shared_bytes <= wanted.target.shared_bytes and built.small_grid <= wanted.small_grid


def _facts(call: dict[str, Any]) -> Facts:
    return Facts(**{**call, "target": Target(**call["target"]), **{name: frozenset(call[name]) for name in _SETS}})


def _family(program: Program, target: Target) -> str:
    return store.key(fingerprint(program, bare=True), target.name)[:16]
