"""Atomic operations on elements, runs of elements and tiles."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays, lazy, values
from tl2triton.frontend.arrays import Array, Pointer, Region
from tl2triton.frontend.builder import current
from tl2triton.frontend.lanes import emit_lanes
from tl2triton.ir import build
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Expr, Load
from tl2triton.ir.stmt import Atomic
from tl2triton.language import copies
from tl2triton.language.annotating import annotated

__all__ = [
    "atomic_add",
    "atomic_addx2",
    "atomic_addx4",
    "atomic_load",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_store",
]

_ORDERS: dict[Any, Any] = {
    None: "relaxed",
    **{order: order for order in ("relaxed", "acquire", "release", "acq_rel")},
    "consume": "acquire",
    "seq_cst": "acq_rel",
}
_NUMBERED_ORDERS = dict(enumerate(("relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst")))


def _statement(op: str, target: Load, value: Expr, order: Any, result: Any = None) -> Atomic:
    if order not in _ORDERS:
        raise CompileError(f"{order!r} is not a memory order", hint=f"use one of {', '.join(filter(None, _ORDERS))}")
    kind = target.dtype
    if (kind.is_float and op in ("and", "or", "xor")) or (kind is BOOL and op in ("add", "max", "min")):
        raise CompileError(f"there is no atomic {op} of {kind}")
    return Atomic(op, target, build.cast(value, kind), result, _ORDERS[order])


def on_elements(op: str, targets: Sequence[Load], value: Any, order: Any = None, return_prev: bool = False) -> Any:
    """One atomic for each lane of `value`."""
    builder, previous = current(), []
    parts = values.broadcast(values.converted(value, targets[0].dtype), len(targets))
    if not return_prev:
        return emit_lanes(partial(_statement, op, order=order), targets, parts)
    for target, part in zip(targets, parts, strict=True):
        with lazy.effect("previous", target.dtype) as result:
            builder.emit(_statement(op, target, part, order, result))
        previous.append(result)
    return values.wrap(previous)


def _run(place: Any, count: int, what: str) -> list[Load]:
    start = arrays.pointer(place, f"an operand of {what}")
    return [start.element(n) for n in range(count)]


def _may_differ_by_thread(index: Expr) -> bool:
    builder = current()
    uniform = set(builder.launched().kernel.blocks).union(*(f.bound[:1] for f in builder.frames if f.kind == "loop"))
    return any(var not in uniform and not builder.is_known_at_launch(var) for var in builder.expanded(index).variables)


def _update(op: str, dst: Any, value: Any, order: Any, return_prev: bool, annotations: Any = None) -> Any:
    what = f"T.atomic_{op}"
    numbered = annotated(what, annotations, ["memory_order"]).get("memory_order")
    if order is None and numbered is not None:
        order = _NUMBERED_ORDERS.get(values.static(numbered, "the annotation memory_order"), numbered)
    if not isinstance(dst, Array | Region) and not isinstance(value, Array | Region):
        lanes = max(len(values.parts_of(value)), 1 if isinstance(dst, Pointer) else len(values.parts_of(dst)))
        return on_elements(op, _run(dst, lanes, what), value, order, return_prev)
    if return_prev:
        raise CompileError(f"{what} returns the previous value of one element only, not of a tile")
    how, target = partial(_statement, op, order=order), arrays.region(dst, f"the destination of {what}").settled()
    if isinstance(value, Region) and not value.long_axes and target.long_axes:
        value = value.at((), ())
    if isinstance(value, Array | Region):
        # A tile is added once for the block even from a local, unless each thread names a place of its own.
        return copies.transfer(value, target, what, how, once=not any(map(_may_differ_by_thread, target.origin)))
    with copies.each_element([target.extents[axis] for axis in target.long_axes], target) as at:
        return copies.write(target, at, target.long_axes, values.expr(value), how)


def atomic_add(
    dst: Any,
    value: Any,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Any = None,
) -> Any:
    """Adds to an element, or a tile to a tile as T.copy pairs them. `return_prev` gives an element's old value."""
    with copies.carried_by("tma" if use_tma and isinstance(value, Array | Region) else None, awaited=True):
        return _update("add", dst, value, memory_order, return_prev, annotations)


def atomic_max(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Any:
    """Raises an element or a tile to `value`; see `T.atomic_add`."""
    return _update("max", dst, value, memory_order, return_prev, annotations)


def atomic_min(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Any:
    """Lowers an element or a tile to `value`; see `T.atomic_add`."""
    return _update("min", dst, value, memory_order, return_prev, annotations)


def atomic_or(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Sets bits of an element or a tile; see `T.atomic_add`."""
    return _update("or", dst, value, memory_order, return_prev)


def _add_run(dst: Any, value: Any, count: int, return_prev: bool) -> Any:
    what = f"T.atomic_addx{count}"
    lanes = value if isinstance(value, values.Vector) else values.Vector(_run(value, count, what))
    return on_elements("add", _run(dst, count, what), lanes, return_prev=return_prev)


def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Adds the two adjacent elements at `value` to the two at `dst`."""
    return _add_run(dst, value, 2, return_prev)


def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Adds the four adjacent elements at `value` to the four at `dst`."""
    return _add_run(dst, value, 4, return_prev)


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Any:
    """Reads an element that other blocks may be writing."""
    return on_elements("load", _run(src, 1, "T.atomic_load"), 0, memory_order, return_prev=True)


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    """Writes an element that other blocks may be reading."""
    on_elements("store", _run(dst, 1, "T.atomic_store"), src, memory_order)
