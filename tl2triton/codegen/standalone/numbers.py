"""Gives a draft's numbers the source's names.

The drafts of several configurations that differ only in literals become one. A literal becomes an expression only if
that has the literal's value in each of them, so the result is exactly what was lowered for each. Which expression is a
matter of evidence: *probes* are drafts of the program with one of its numbers changed.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tl2triton.codegen.standalone import conditions, trees
from tl2triton.codegen.standalone.branches import alike
from tl2triton.codegen.standalone.conditions import Row
from tl2triton.codegen.standalone.draft import OPTION, Draft
from tl2triton.codegen.standalone.formulas import Point, formula


@dataclass(frozen=True, eq=False)
class Probe:
    name: str
    """The number that was changed."""
    values: Row
    seen: Mapping[int, Any]
    """What each literal of the base became, by the identity of its node. Absent where the code was another."""
    is_whole: bool


def _slots(draft: Draft) -> Iterator[tuple[str, ast.stmt, trees.Slot]]:
    for name, body in draft.bodies.items():
        for stmt in trees.statements(body):
            yield from ((name, stmt, slot) for slot in trees.slots(stmt))


def probed(base: Draft, other: Draft, name: str, values: Row) -> Probe:
    seen: dict[int, Any] = {}
    kernels = zip(base.kernels.values(), other.kernels.values(), strict=False)
    for pairs in (*(alike(a.body, b.body) for a, b in kernels), alike(base.launcher, other.launcher, is_host=True)):
        for a, b in pairs:
            seen |= {id(x.node): y.value for x, y in zip(trees.slots(a), trees.slots(b), strict=True)}
    return Probe(name, values, seen, len(seen) == sum(1 for _ in _slots(base)))


def followed(base: Draft, values: Row, probes: Sequence[Probe]) -> dict[int, str]:
    """The literals of the kernels that are simply one of the names, by the identity of their nodes."""
    found = {}
    for owner, _, slot in _slots(base):
        for probe in probes if owner else ():
            if (slot.value, probe.seen.get(id(slot.node))) == (values[probe.name], probe.values[probe.name]):
                found[id(slot.node)] = probe.name
    return found


def name_numbers(
    drafts: Sequence[Draft], rows: Sequence[Row], probes: Sequence[Probe], names: Sequence[str], keywords: Sequence[str]
) -> Draft:
    """Changes the first of `drafts` to stand for all. `keywords` are the `names` that tell the rows apart."""
    base, known = drafts[0], dict[Any, ast.expr | None]()
    doubles = {name for name, kernel in base.kernels.items() if "float64" in ast.dump(kernel)}
    varying = [name for name in names if len(conditions.projected(rows, [name])) > 1]
    for (owner, stmt, slot), *others in list(zip(*map(_slots, drafts), strict=True)):
        own = [slot, *(other for _, _, other in others)]
        points: list[Point] = [(row, x.value) for row, x in zip(rows, own, strict=True)]
        differs = len({repr(value) for _, value in points}) > 1
        told = [probe for probe in probes if id(slot.node) in probe.seen]
        movers = {probe.name for probe in told if probe.seen[id(slot.node)] != slot.value}
        role = (getattr(slot.parent, "arg", None) or "").removeprefix(OPTION)
        node: ast.expr | None = None
        if role in ("num_stages", "num_warps"):
            # The planner moves these for its own reasons, so only a name that is the number itself will do.
            same = (
                name
                for name in sorted(names, key=lambda x: x not in movers)
                if name in (*movers, *keywords, *varying) and role == "num_stages"
            )
            node = next((trees.constant(x) for x in same if all(_is(row[x], value) for row, value in points)), None)
        elif movers or differs:
            points += [(probe.values, probe.seen[id(slot.node)]) for probe in told]
            candidates = tuple(name for name in names if name in movers or (differs and name in varying))
            is_count = isinstance(stmt, ast.For) or (not owner and isinstance(slot.parent, ast.Tuple | ast.BinOp))
            manner = "tl.cdiv" if isinstance(stmt, ast.For) else "triton.cdiv", is_count, owner not in ("", *doubles)
            key = tuple((id(values), repr(value)) for values, value in points), candidates, manner
            if key not in known:
                known[key] = formula(points, candidates, *manner)
            node = known[key]
        if node is None and differs:
            node = conditions.choice(rows, [x.node for x in own], keywords)
        if node is not None:
            slot.put(trees.copied(node))
    return base


def _is(first: Any, second: Any) -> bool:
    return type(first) is type(second) and first == second
