"""Evaluates expressions over the running axes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tl2triton.backends.emit import pointers, scalars
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Builder, Mask
from tl2triton.backends.emit.speculation import defined_shift, nonzero_divisor
from tl2triton.backends.emit.tensor import Tensor
from tl2triton.ir import build
from tl2triton.ir.dtypes import BOOL, INT32
from tl2triton.ir.expr import Apply, Const, Expr, Load, Op, Var
from tl2triton.lir.nodes import ScalarArg, Symbol
from tl2triton.lir.types import Type
from tl2triton.passes.optimize.overlap import LAUNCHED

_KEEP_ZERO = ("add", "sub", "mul", "abs")


def _nodes(node: Expr) -> Iterator[Expr]:
    yield node
    for operand in node.operands:
        yield from _nodes(operand) if operand.loads else ()


class Elements(Builder):
    def evaluate(self, node: Expr) -> Tensor:
        if isinstance(node, Const):
            return tn.constant(node.value, node.dtype)
        if isinstance(node, Var):
            return self._variable(node)
        if isinstance(node, Load):
            return self.load(node)
        if isinstance(node, Apply):
            args = [tn.typed(self.evaluate(arg)) for arg in node.args]
            axes = tn.axes_of(*args)
            return scalars.user_call(node.function, node.dtype, axes, [tn.broadcast(arg, axes).value for arg in args])
        assert isinstance(node, Op)
        value = self._operation(node)
        name = self.context.index_names.get(node)
        return self.named(name, value) if name and not isinstance(value.value, Symbol) else value

    def _operation(self, node: Op) -> Tensor:
        if node.name == "select":
            return self._select(*node.args)
        if node.name == "address":
            assert isinstance(node.args[0], Load)
            return pointers.as_integer(pointers.address(self, node.args[0]))
        with self.speculating(node.dtype is BOOL and node.name in ("and", "or")):
            args = [self.evaluate(arg) for arg in node.args]
        if node.name in ("shl", "shr"):
            return defined_shift(self, node, *args)
        if node.name in scalars.DIVISIONS:
            args[1] = nonzero_divisor(self, node.args[1], args[1])
        result = scalars.operation(node, args, self.scope, self.context)
        keeps_zero = node.name in _KEEP_ZERO and all(arg.zero_padded and arg.axes == result.axes for arg in args)
        return replace(result, zero_padded=True) if keeps_zero else result

    def _variable(self, var: Var) -> Tensor:
        if var is LAUNCHED:
            return tn.make("launched", BOOL, ())
        if var not in self.values:
            self.arguments[var] = argument = ScalarArg(Symbol(var.name, Type(var.dtype)), var)
            self.values[var] = Tensor(argument.symbol, var.dtype)
        value = self.values[var]
        return tn.converted(value, var.dtype) if value.dtype is INT32 else value

    def _select(self, condition: Expr, then: Expr, otherwise: Expr) -> Tensor:
        chosen = self.evaluate(condition)
        arms = []
        # What the condition itself has loaded needs no second, masked load.
        seen = (
            () if any(isinstance(part, Op) and part.name == "select" for part in _nodes(condition)) else condition.loads
        )
        for arm, holds, mask in (
            (then, condition, chosen),
            (otherwise, build.unary("not", condition), tn.negated(chosen)),
        ):
            with self.restoring(), self.speculating():
                if any(load.buffer not in self.tiles and load not in seen for load in arm.loads):
                    self.restrict([Mask(holds, mask)])
                arms.append(self.evaluate(arm))
        return tn.where([chosen], arms[0], arms[1])
