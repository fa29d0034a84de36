"""Reducers: fragments that many iterations of a `T.Parallel` may update in one element."""

from __future__ import annotations

from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays, values
from tl2triton.frontend.arrays import Array, Region
from tl2triton.frontend.builder import current
from tl2triton.ir import build
from tl2triton.ir.stmt import Atomic
from tl2triton.language import copies, memory
from tl2triton.language.annotating import annotated
from tl2triton.language.reductions import combiner

__all__ = ["alloc_reducer", "finalize_reducer", "reducer_init", "reducer_update"]


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Array:
    """A fragment that many iterations of T.Parallel may update in one element."""
    annotated("T.alloc_reducer", None, replication=replication)
    made = memory.alloc_fragment(shape, dtype)
    made.combiner = combiner(op, made.buffer.dtype)
    return made


def _reducer(value: Any, what: str) -> tuple[Region, str]:
    region = arrays.region(value, f"the operand of {what}")
    if region.array.combiner is None:
        raise CompileError(f"{what} needs a T.alloc_reducer, but {region.array.name} is not one")
    return region, region.array.combiner


def reducer_init(reducer: Any, init: Any = None) -> None:
    """Starts a reducer at `init`, or at the value that changes nothing."""
    region, op = _reducer(reducer, "T.reducer_init")
    builder, buffer = current(), region.array.buffer
    builder.launched().reducing.pop(buffer, None)
    copies.fill(region, build.identity(op, buffer.dtype) if init is None else init)
    builder.launched().reducing[buffer] = builder.here()
    region.array.has_start = init is not None


def reducer_update(target: Any, value: Any) -> None:
    """Combines `value` into one element of a reducer, once for each iteration of the T.Parallel around it."""
    region, op = _reducer(target, "T.reducer_update")
    if region.long_axes or not current().in_parallel:
        raise CompileError("T.reducer_update takes one element, and must be inside T.Parallel")
    builder, element, term = current(), region.at((), ()), values.expr(value)
    reducing = builder.launched().reducing
    if element.buffer not in reducing:
        raise CompileError(f"the reducer {region.array.name} is updated before T.reducer_init")
    builder.check(term)
    start = reducing.pop(element.buffer)
    builder.emit(Atomic(op, element, build.cast(term, element.dtype)))
    reducing[element.buffer] = start


def finalize_reducer(reducer: Any, dst: Any = None, batch: int = 1, annotations: Any = None) -> None:
    """Ends a reducer's updates, and copies the result to any `dst`. A `seed` is one more update of each element."""
    seed = annotated("T.finalize_reducer", annotations, ["seed"], batch=batch).get("seed")
    region, op = _reducer(reducer, "T.finalize_reducer")
    current().launched().reducing.pop(region.array.buffer, None)
    if seed is not None:
        if region.array.has_start:
            raise CompileError(f"{region.array.name} has both a seed and a value from T.reducer_init", hint="give one")
        term, axes = current().settled(build.cast(values.expr(seed), region.array.buffer.dtype)), region.long_axes
        with copies.each_element([region.extents[axis] for axis in axes], region) as at:
            copies.write(region, at, axes, build.binary(op, region.at(at, axes), term))
    if dst is not None:
        copies.copy(region, dst)
