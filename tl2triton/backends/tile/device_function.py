"""Lowers a one-block kernel over tiles as a function that a hand-written Triton kernel calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tl2triton.backends.tile.plan import Plan
from tl2triton.backends.tile.vectorize import vectorize_function
from tl2triton.ir.algebra import padded
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.program import Kernel
from tl2triton.lir.nodes import Assign, Do, Items, LoweredFunction, Return, Stmt, Symbol, Value
from tl2triton.lir.ops import call
from tl2triton.lir.types import STATIC, VOID, Type
from tl2triton.passes.context import Context


def emit_function(
    kernel: Kernel, context: Context, inputs: Sequence[Buffer | Var], outputs: Sequence[Buffer]
) -> LoweredFunction:
    params, body, tiles = vectorize_function(kernel, context, Plan(), inputs, outputs)
    entry = [stmt for item, param in zip(inputs, params, strict=True) for stmt in _entry(item, param)]
    results = tuple(_reshaped(tile, _callers_shape(buffer)) for buffer, tile in zip(outputs, tiles, strict=True))
    result = results[0] if len(results) == 1 else Items(results)
    return LoweredFunction(kernel, tuple(params), (*entry, *body, Return(result)))


def _callers_shape(buffer: Buffer) -> tuple[int, ...]:
    """Unit axes stay, and Triton needs powers of two."""
    return tuple(map(padded, buffer.dims))


def _reshaped(tile: Symbol, shape: tuple[int, ...]) -> Value:
    if tile.type.shape == shape:
        return tile
    return call("reshape" if tile.type.shape else "broadcast_to", Type(tile.type.dtype, shape), tile, shape)


def _entry(item: Buffer | Var, param: Symbol) -> Iterator[Stmt]:
    """Gives a parameter its symbol's type: converts a scalar, and drops a tile's unit axes.

    A tile of another type or shape is refused, since Triton would promote or broadcast it.
    """
    if isinstance(item, Var):
        yield Assign(param, call("cast", param.type, param, item.dtype))
        return
    shape = _callers_shape(item)
    for query, wanted, text in (
        ("dtype_of", item.dtype, f"be {item.dtype}"),
        ("shape_of", shape, f"have shape {shape}"),
    ):
        holds = call("==", Type(BOOL), call(query, STATIC, param), wanted)
        yield Do(call("static_assert", VOID, holds, f"{item.name} must {text}"))
    if shape != param.type.shape:
        yield Assign(param, call("reshape", param.type, param, param.type.shape))
