"""Shows that linear inequalities have no solution in the integers, by Fourier-Motzkin elimination with tightening."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable

from tl2triton.ir.expr import Expr
from tl2triton.ir.linear import Linear

_MOST_ROWS = 200


def key_of(form: Linear) -> Hashable:
    return frozenset(form.terms.items()), form.offset


def contradict(rows: Iterable[Linear]) -> bool:
    """Whether the rows cannot all be >= 0. False also where that is too hard to show."""
    while True:
        tightest: dict[Hashable, Linear] = {}
        for row in map(_tightened, rows):
            if not row.terms and row.offset < 0:
                return True
            slope = frozenset(row.terms.items())
            if row.terms and (slope not in tightest or row.offset < tightest[slope].offset):
                tightest[slope] = row
        if not 0 < len(tightest) <= _MOST_ROWS:
            return False
        rows = _eliminated(list(tightest.values()))


def _tightened(row: Linear) -> Linear:
    step = math.gcd(*row.terms.values())
    return row if step <= 1 else Linear({atom: c // step for atom, c in row.terms.items()}, row.offset // step)


def _eliminated(rows: list[Linear]) -> list[Linear]:
    """What the rows imply about all their unknowns but one."""
    sides: dict[Expr, tuple[list[Linear], list[Linear]]] = {}
    for row in rows:
        for atom, c in row.terms.items():
            sides.setdefault(atom, ([], []))[c < 0].append(row)

    def cost(atom: Expr) -> tuple[bool, int]:
        """Over the integers nothing is lost if the unknown's factor is 1 on a whole side."""
        below, above = sides[atom]
        return all(any(abs(row.terms[atom]) > 1 for row in side) for side in (below, above)), len(below) * len(above)

    atom = min(sides, key=cost)
    below, above = sides[atom]
    joined = (low * -high.terms[atom] + high * low.terms[atom] for low in below for high in above)
    return [*(row for row in rows if atom not in row.terms), *joined]
