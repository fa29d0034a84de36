"""Reduces a bit at a time where Triton 3.6 and 3.7 may combine the wrong threads.

They take the bits of a lane's or a warp's number that belong to one axis to lie side by side. That can be false once a
reshape has merged axes of a tile that is not laid out by rows. An axis of two elements has only one such bit.

This costs time, and most such tiles get a harmless layout. So it is for portable code, which cannot be checked, and
for the plans that a build falls back to when `toolchain/ttgir.py` finds the fault.
"""

from __future__ import annotations

import enum
import itertools
import math
import operator
from dataclasses import replace
from functools import reduce

from tl2triton.ir import dtypes
from tl2triton.ir.dtypes import INT32, DType
from tl2triton.lir.nodes import Assign, Block, Call, Expand, Items, Literal, Lowered, Symbol, Value, parts
from tl2triton.lir.ops import call, row
from tl2triton.lir.rewrite import map_values
from tl2triton.lir.types import Type
from tl2triton.lir.visit import all_values, op_of, operands, post_order, walk

_REDUCTIONS = ("reduce_add", "reduce_max", "reduce_min", "reduce", "pick")
_KEEP_RUNS = ("+", "-", "%", "where", "minimum", "maximum", "to", "broadcast_to", "unaligned")


class _May(enum.Flag):
    """What may be so of a tile."""

    NOTHING = 0
    RUN = enum.auto()
    """It counts up by one along its last axis."""
    RUN_DOWN = enum.auto()
    """It does so along another."""
    TURNED = enum.auto()
    """Its threads do not follow its rows."""
    SCATTERED = enum.auto()
    """The threads of one axis lie among those of another."""


_RUNS, _LAYOUT = _May.RUN | _May.RUN_DOWN, _May.TURNED | _May.SCATTERED


def reduce_scattered_axes_by_bits(lowered: Lowered) -> Lowered:
    if not any(map(_merges_axes, all_values(lowered.body))):
        return lowered
    wrong = _scattered_reductions(lowered.body)

    def change(old: Value, new: Value) -> Value:
        if id(old) not in wrong or not isinstance(new, Call):
            return new
        return _picked_by_bits(new) if new.op == "pick" else _reduced_by_bits(new)

    return replace(lowered, body=map_values(lowered.body, change)) if wrong else lowered


def _merges_axes(value: Value) -> bool:
    def cuts(tile: Value) -> set[int]:
        return {1, *itertools.accumulate(tile.type.shape, operator.mul)}

    return op_of(value) == "reshape" and not cuts(parts(value)[0]) <= cuts(value)


def _scattered_reductions(body: Block) -> set[int]:
    variables: dict[Value, _May] = {}
    found: set[int] = set()
    before = None
    while variables != before:
        before = dict(variables)
        for stmt in walk(body):
            known: dict[int, _May] = {}
            for value in post_order(operands(stmt)):
                inner = [known[id(part)] for part in parts(value)]
                known[id(value)] = (
                    variables.get(value, _May.NOTHING) if isinstance(value, Symbol) else _of(value, inner)
                )
                if op_of(value) in _REDUCTIONS and any(_May.SCATTERED in flags for flags in inner):
                    found.add(id(value))
            if isinstance(stmt, Assign):
                variables[stmt.target] = variables.get(stmt.target, _May.NOTHING) | known[id(stmt.value)]
    return found


def _of(value: Value, inner: list[_May]) -> _May:
    """Triton gives a load the layout that suits its addresses, and hands layouts on through most operations."""
    given, op = reduce(operator.or_, inner, _May.NOTHING), op_of(value)
    if isinstance(value, Items) or op == "block_pointer":
        order = parts(parts(value)[-1]) if op else ()
        return _May.RUN_DOWN if order and order[0] != Literal(len(order) - 1) else _May.NOTHING
    if not value.type.shape:
        return _May.NOTHING
    if isinstance(value, Expand):
        return given | _May.RUN_DOWN if _May.RUN in given and not value.kept[-1] else given
    if op == "arange":
        return _May.RUN
    if op == "load":
        return _May.TURNED if _May.RUN_DOWN in inner[0] else _May.NOTHING
    if op == "dot":
        return _May.TURNED
    if op == "gather":
        return inner[1] & _LAYOUT
    if op in ("trans", "permute"):
        return given | _May.TURNED | (_May.RUN_DOWN if given & _RUNS else _May.NOTHING)
    if op == "reshape":
        return given | _May.SCATTERED if _May.TURNED in given and _merges_axes(value) else given
    if op in _REDUCTIONS and len(value.type.shape) > 1 and Literal(len(value.type.shape)) not in parts(value):
        # The threads of the axis that goes leave a gap.
        return given & _LAYOUT | _May.TURNED
    return given if op in _KEEP_RUNS else given & _LAYOUT


def _bits(sizes: tuple[int, ...]) -> int:
    return math.prod(sizes).bit_length() - 1


def _reshaped(tile: Value, shape: tuple[int, ...]) -> Value:
    result, tile = Type(tile.type.dtype, shape), parts(tile)[0] if op_of(tile) == "reshape" else tile
    if tile.type.shape == shape:
        return tile
    return call("reshape", result, tile, shape) if tile.type.shape else call("full", result, shape, tile, result.dtype)


def _reduced_by_bits(reduction: Call) -> Value:
    tile, axis, *combiner = reduction.args
    assert isinstance(axis, Literal) and isinstance(axis.value, int)
    shape = tile.type.shape
    if shape[axis.value] == 1:
        return reduction
    tile, first, count = _reshaped(tile, (2,) * _bits(shape)), _bits(shape[: axis.value]), _bits((shape[axis.value],))
    if not combiner and count > 1:
        how, rest = row(reduction.op).spelling.removeprefix("tl."), Type(tile.type.dtype, tile.type.shape[count:])
        return _reshaped(call("reduce_pairs", rest, tile, how, first, count), reduction.type.shape)
    for _ in range(count):
        tile = call(reduction.op, Type(tile.type.dtype, tile.type.shape[1:]), tile, first, *combiner)
    return _reshaped(tile, reduction.type.shape)


def _picked_by_bits(pick: Call) -> Value:
    """What the helper `pick` does, written out."""

    def to(value: Value, dtype: DType, bitcast: bool | None = None) -> Value:
        same = value.type.dtype is dtype
        return value if same else call("cast", Type(dtype, value.type.shape), value, dtype, bitcast=bitcast)

    tile, chosen, axis = pick.args
    dtype = tile.type.dtype
    word = dtypes.integer(dtype.bits)
    bits = to(to(tile, word, bitcast=True), word if word.bits > 32 else INT32)
    kept = call("where", bits.type, chosen, bits, 0)
    total = _reduced_by_bits(call("reduce_add", Type(bits.type.dtype, pick.type.shape), kept, axis))
    return to(to(total, word), dtype, bitcast=True)
