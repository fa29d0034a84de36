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
from tl2triton.codegen.standalone.formulas import formula

_UNNAMED = ("num_warps", "axis", "tl.program_id", "tl.num_programs")
"""Roles whose numbers follow the source's only by chance."""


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
    base, namer = drafts[0], _Namer(rows, probes, names)
    doubles = {name for name, kernel in base.kernels.items() if "float64" in ast.dump(kernel)}
    for (owner, stmt, slot), *others in list(zip(*map(_slots, drafts), strict=True)):
        own = [slot, *(other for _, _, other in others)]
        role, values = _role(slot), [one.value for one in own]
        is_axis = owner and slot.value in (0, 1) and not isinstance(slot.parent, ast.BinOp)
        node = None
        if role == "num_stages":
            node = namer.stages(values)
        elif role not in _UNNAMED and (not is_axis or len(set(values)) > 1):
            is_loop = isinstance(stmt, ast.For)
            manner = (
                "tl.cdiv" if is_loop else "triton.cdiv",
                is_loop or hasattr(stmt, "is_grid"),
                owner not in ("", *doubles),
            )
            node = namer.number(id(slot.node), values, manner)
        if node is None and len(set(map(repr, values))) > 1:
            node = conditions.choice(rows, [one.node for one in own], keywords)
        if node is not None:
            slot.put(trees.copied(node))
    return base


def _role(slot: trees.Slot) -> str:
    """The keyword that a literal is given by, or else the function that it is given to."""
    if isinstance(slot.parent, ast.Call):
        return ast.unparse(slot.parent.func)
    return (getattr(slot.parent, "arg", None) or "").removeprefix(OPTION)


class _Namer:
    def __init__(self, rows: Sequence[Row], probes: Sequence[Probe], names: Sequence[str]) -> None:
        self._rows, self._probes, self._names = rows, probes, names
        self._varying = [name for name in names if len(conditions.projected(rows, [name])) > 1]
        self._known: dict[Any, ast.expr | None] = {}

    def stages(self, values: Sequence[Any]) -> ast.expr | None:
        """The planner changes these for reasons of its own, so probes say little."""
        named = (name for name in self._names if "stage" in name.lower())
        same = (name for name in named if [repr(row[name]) for row in self._rows] == list(map(repr, values)))
        return next(map(trees.constant, same), None)

    def number(self, node: int, values: Sequence[Any], manner: tuple[str, bool, bool]) -> ast.expr | None:
        """A probe that made other code may have paired the wrong statements, so a second try leaves those out."""
        told = [probe for probe in self._probes if node in probe.seen]
        for probes in (told, [probe for probe in told if probe.is_whole]):
            movers = {probe.name for probe in probes if probe.seen[node] != values[0]}
            movers.update(self._varying if len(set(values)) > 1 else ())
            points = [*zip(self._rows, values, strict=True), *((probe.values, probe.seen[node]) for probe in probes)]
            key = tuple((id(row), repr(value)) for row, value in points), manner
            if key not in self._known:
                self._known[key] = formula(points, [name for name in self._names if name in movers], *manner)
            if self._known[key]:
                return self._known[key]
        return None
