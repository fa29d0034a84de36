"""The integer negations that ptxas may lose.

It joins two minima or maxima into one instruction of three operands, and 12.8 and 12.9 drop the negation of one.
"""

from __future__ import annotations

import re
from collections import defaultdict

_NEGATION = re.compile(r"\b(?:neg\.s32\s+(%\w+),|sub\.s32\s+(%\w+), 0,) (%\w+);")
_EXTREME = re.compile(r"\b((?:min|max)\.[su]32)\s+(%\w+), (%?[-\w]+), (%?[-\w]+);")
_MOVE = re.compile(r"\bmov\.[bsu]32\s+(%\w+), (%\w+);")


def _origins(ptx: str) -> dict[str, set[str]]:
    """The registers whose values each may have been given by moves."""
    moves, origins = _MOVE.findall(ptx), defaultdict[str, set[str]](set)
    count = -1
    while count != (count := sum(map(len, origins.values()))):
        for target, source in moves:
            origins[target] |= {source, *origins[source]}
    return origins


def at_risk(ptx: str) -> set[str]:
    """The negated registers that a minimum or a maximum takes, if it feeds another of its kind or is fed by one."""
    extremes, negated = _EXTREME.findall(ptx), {a or b for a, b, _ in _NEGATION.findall(ptx)}
    if not negated or len(extremes) < 2:
        return set()
    origins = _origins(ptx)
    takers = [(kind, result, {a, b, *origins[a], *origins[b]}) for kind, result, a, b in extremes]
    made = {(kind, result) for kind, result, _ in takers}
    taken = {(kind, name) for kind, _, names in takers for name in names}
    chained = (
        names for kind, result, names in takers if (kind, result) in taken or any((kind, x) in made for x in names)
    )
    return negated & set().union(*chained)


def spelt_out(ptx: str) -> str:
    """With each negation at risk as a complement and an addition, which ptxas keeps."""
    risked = at_risk(ptx)

    def change(negation: re.Match[str]) -> str:
        result, source = negation[1] or negation[2], negation[3]
        return f"not.b32 {result}, {source}; add.s32 {result}, {result}, 1;" if result in risked else negation[0]

    return _NEGATION.sub(change, ptx) if risked else ptx
