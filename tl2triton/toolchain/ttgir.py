"""Reads the layouts that Triton chose, for reductions that releases before 3.8 get wrong.

They take the bits of a lane's or a warp's number that belong to the reduced axis to lie side by side.
"""

from __future__ import annotations

import json
import re

FIRST_RIGHT_RELEASE = (3, 8)

_LINEAR = re.compile(r"^(#\w+) = #ttg\.linear<.*?lane = (\[.*?\]), warp = (\[.*?\]), block", re.MULTILINE)
_REDUCE = re.compile(r'"tt\.reduce"\(.*?axis = (\d+).*?\}\) : \(tensor<[^,]*, ([^#]*(?:#ttg[^#]*)*)(#\w+)', re.DOTALL)


def has_scattered_reduction(ttgir: str) -> bool:
    layouts = {name: (json.loads(lanes), json.loads(warps)) for name, lanes, warps in _LINEAR.findall(ttgir)}
    for axis, slices, name in _REDUCE.findall(ttgir) if layouts else ():
        if name not in layouts:
            continue
        kept = list(range(len(layouts[name][0][0])))
        for dropped in reversed(re.findall(r"dim = (\d+)", slices)):
            del kept[int(dropped)]
        lanes, warps = ([{dim for dim in kept if basis[dim]} for basis in bases] for bases in layouts[name])
        if _is_scattered(kept[int(axis)], lanes, warps):
            return True
    return False


def _is_scattered(axis: int, lanes: list[set[int]], warps: list[set[int]]) -> bool:
    """Each bit of a lane's or a warp's number is given as the axes along which it moves."""

    def own(bits: list[set[int]]) -> list[int]:
        return [position for position, axes in enumerate(bits) if axis in axes]

    def has_gap(bits: list[set[int]]) -> bool:
        found = own(bits)
        return bool(found) and any(axes != {axis} for axes in bits[found[0] : found[-1] + 1])

    def is_straddled(bits: list[set[int]]) -> bool:
        found = own(bits)
        return bool(found) and any(a & b for a in bits[: found[0]] for b in bits[found[-1] + 1 :])

    # Where warps exchange results, Triton also works out each thread's place on the axis from its number.
    moving = [axes for axes in warps if axes]
    return has_gap(lanes) or (bool(own(warps)) and (has_gap(moving) or is_straddled(lanes) or is_straddled(warps)))
