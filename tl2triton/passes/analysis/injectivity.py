"""Whether two iterations of a parallel loop can name one element."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from tl2triton.ir.algebra import Scope, conjuncts
from tl2triton.ir.expr import Expr, Load, Var
from tl2triton.ir.linear import Linear
from tl2triton.passes.analysis.access_maps import Varies
from tl2triton.passes.analysis.rewriting import inlined
from tl2triton.passes.analysis.threads import Unknown, Value, evaluate

_MOST_POINTS = 1 << 20
_MOST_STAGES = 32

Collisions = Literal["never", "perhaps", "surely"]


def collisions(
    element: Load, axes: Mapping[Var, int], conditions: Sequence[Expr], scope: Scope, varies: Varies
) -> Collisions:
    """Over the iterations that meet the conditions. What varies by data, or is mixed with a size, decides nothing."""
    forms = [scope.linear(inlined(index, scope)) for index in element.indices]
    moving = [form.partition(lambda atom: not varies(atom).isdisjoint(axes))[0] for form in forms]
    if axes.keys() <= {atom for form in moving if len(form.terms) == 1 for atom in form.terms}:
        return "never"
    if math.prod(axes.values()) > _MOST_POINTS:
        return "perhaps"
    verdict = _tried(moving, axes, conditions, scope, varies, {})
    others = {var for form in moving for atom in form.terms for var in atom.variables} - axes.keys()
    if verdict == "perhaps" and len(others) == 1 and not varies(stage := others.pop()):
        # The stage of a butterfly, for one, has few values.
        low, high = scope.bounds(stage)
        if high - low < _MOST_STAGES and all(
            _tried(moving, axes, conditions, scope, varies, {stage: n}) == "never" for n in range(low, high + 1)
        ):
            return "never"
    return verdict


def _tried(
    moving: list[Linear],
    axes: Mapping[Var, int],
    conditions: Sequence[Expr],
    scope: Scope,
    varies: Varies,
    given: dict[Var, Value],
) -> Collisions:
    points = given | dict(zip(axes, np.indices(tuple(axes.values())).reshape(len(axes), -1), strict=True))

    def leaf(node: Expr) -> Value:
        if not isinstance(node, Var) or node not in points:
            raise Unknown
        return points[node]

    running, columns, complete = np.ones(math.prod(axes.values()), bool), [], True
    for test in (part for condition in conditions for part in conjuncts(inlined(condition, scope))):
        try:
            running &= evaluate(test, leaf) != 0
        except Unknown:
            complete &= varies(test).isdisjoint(axes)
    for form in (form for form in moving if form.terms):
        try:
            columns.append(sum(weight * evaluate(atom, leaf) for atom, weight in form.terms.items()))
        except Unknown:
            complete = False
    table = np.stack([running, *columns])[:, running]
    ordered = table[:, np.lexsort(table)]
    if (ordered[:, 1:] != ordered[:, :-1]).any(axis=0).all():
        return "never"
    return "surely" if complete else "perhaps"
