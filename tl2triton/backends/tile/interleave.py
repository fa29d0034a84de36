"""Unpacking loops, such as `w[i, j] = f(packed[i, j // 2], j % 2)`, as an interleaving of narrower tiles.

Triton then keeps each packed word in the thread that needs its parts; a broadcast goes through shared memory.
"""

from __future__ import annotations

from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Builder
from tl2triton.backends.emit.tensor import Tensor
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Expr, Op, Var
from tl2triton.ir.stmt import Let, Parallel, Store
from tl2triton.lir.ops import call
from tl2triton.lir.types import Type

_WIDTHS = (2, 4, 8)
_MAX_NODES = 400


def unpack(builder: Builder, loop: Parallel) -> bool:
    """Lowers the body of a loop whose axes are entered; gives False if it unpacks nothing."""
    *lets, store = loop.body
    if not isinstance(store, Store) or builder.masks or not all(isinstance(stmt, Let) for stmt in lets):
        return False
    value = store.value
    for let in reversed(lets):
        assert isinstance(let, Let)
        value = visit.substitute(value, {let.var: let.value})
        if value.size > _MAX_NODES:
            return False
    if not store.target.variables.isdisjoint(var for let in lets for var in visit.bound_by(let)):
        return False
    found = next(((var, n) for var in loop.axes for n in _WIDTHS if _unpacks(builder, value, var, n)), None)
    if found is None:
        return False
    var, width = found
    axis, word = builder.axes[var], Var(f"{var.name}_word", var.dtype)
    builder.scope.bind_range(word, 0, axis.extent // width)
    with builder.restoring():
        others = {other: held for other, held in builder.axes.items() if other is not var}
        builder.enter_axes({**others, **builder.new_axes({word: axis.extent // width})})
        places = ({var: build.add(build.mul(word, width), n)} for n in range(width))
        parts = [builder.evaluate(builder.scope.simplify(visit.substitute(value, place))) for place in places]
        outer = [held for held in tn.axes_of(*parts) if held is not builder.axes[word]]
        values = [
            builder.named(f"part{n}", tn.broadcast(x, [*outer, builder.axes[word]])).value for n, x in enumerate(parts)
        ]
    while half := len(values) // 2:
        wider = Type(value.dtype, (*tn.shape_of(outer), axis.size // half))
        values = [call("interleave", wider, a, b) for a, b in zip(values[:half], values[half:], strict=True)]
    whole = Tensor(values[0], value.dtype, (*outer, axis))
    builder.store(store.target, tn.broadcast(whole, tn.axes_of(whole)))
    return True


def _unpacks(builder: Builder, value: Expr, var: Var, width: int) -> bool:
    """Whether every load that uses the axis takes `var // width`, and the value depends on the place in the word."""
    axis = builder.axes.get(var)
    if axis is None or axis.extent != axis.size or axis.size < 2 * width or value.size * width > _MAX_NODES:
        return False
    word = build.binary("floordiv", var, width)
    loads = [load for load in value.loads if var in load.variables]
    if not any(word in builder.scope.linear(index).terms for load in loads for index in load.indices):
        return False

    def without_words(node: Expr) -> Expr:
        divides = isinstance(node, Op) and node.name == "floordiv" and not (build.as_int(node.args[1]) or 1) % width
        whole = divides and builder.scope.linear(node.operands[0]).terms.get(var) == 1
        return Var("word", node.dtype) if whole else node

    erase = visit.bottom_up(without_words)
    return var in erase(value).variables and all(var not in erase(load).variables for load in loads)
