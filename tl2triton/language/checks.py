"""Assertions, promises and printing."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays, flow, hooks, values
from tl2triton.frontend.arrays import Array, Region
from tl2triton.frontend.builder import current
from tl2triton.ir import build, stmt
from tl2triton.ir.expr import Space
from tl2triton.ir.printer import show
from tl2triton.ir.printing import element_label

__all__ = ["Assert", "assume", "device_assert", "print"]


def assume(cond: Any) -> None:
    """Promises that a condition holds from here on. One on sizes and scalar parameters is checked at the launch."""
    builder, condition = current(), values.truth(cond)
    if condition is build.TRUE:
        return
    if builder.launch is None:
        builder.assumptions.append(builder.on_this_path(builder.settled(condition)))
    else:
        builder.emit(stmt.Assume(condition))
    condition = builder.expanded(condition)
    is_on_host = builder.is_known_at_launch(condition) and condition.variables.isdisjoint(builder.addresses)
    if is_on_host and (builder.launch is None or builder.is_always_reached()):
        builder.require(condition, "T.assume")


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel with a message if a condition is false."""
    test = values.truth(condition)
    if test is not build.TRUE:
        current().emit(stmt.Assert(test, str(msg) or show(test)))


def Assert(condition: Any, message: Any = "") -> Any:
    """`assert`, as a call or a `with` block."""
    if not hooks.holds(condition, str(message)):
        raise CompileError(f"the assertion is false: {message}")
    return nullcontext()


def print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a message, a value, or each element of a buffer, with its block and, where threads differ, its thread."""
    builder = current()
    if warp_group_id or warp_id:
        builder.note("warp_group_id and warp_id", "ignored", "a tile is printed once, whichever warp holds it")
    if obj is None or isinstance(obj, str):
        builder.emit(stmt.Print(f"{obj or ''}{msg}"))
    elif not isinstance(obj, Array | Region):
        builder.emit(stmt.Print(str(msg or obj), values.parts_of(obj)))
    else:
        region = arrays.region(obj, "the operand of T.print")
        with builder.nested():
            if region.space is Space.LOCAL:
                at = flow.open_nest(builder, region.extents, "serial")
            else:
                at = flow.open_parallel(builder, region.extents)
            name, axes = region.array.name, range(len(at))
            label = element_label(f"{msg}: {name}" if msg else name, region.indices(at, axes))
            builder.emit(stmt.Print(str(msg or name), (*at, region.at(at, axes)), label))
