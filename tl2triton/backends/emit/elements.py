"""Evaluates expressions over the running axes, and sends each access to its buffer's storage."""

from __future__ import annotations

from collections.abc import Iterator

from tl2triton.backends.emit import pointers, scalars
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Builder, Mask
from tl2triton.backends.emit.tensor import Tensor
from tl2triton.backends.tile import block_access, registers
from tl2triton.ir import build
from tl2triton.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, INT64
from tl2triton.ir.expr import Apply, Const, Expr, Load, Op, Var
from tl2triton.ir.stmt import Atomic
from tl2triton.lir.nodes import ScalarArg, Symbol, UserFunction, call
from tl2triton.passes.optimize.overlap import LAUNCHED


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
            if node.buffer in self.tiles:
                return registers.read(self, node)
            return block_access.load(self, node) or pointers.load(self, node)
        if isinstance(node, Apply):
            args = [tn.typed(self.evaluate(arg)) for arg in node.args]
            axes, function = tn.axes_of(*args), UserFunction(node.function)
            result = call(function, *(tn.broadcast(arg, axes).value for arg in args))
            return Tensor(call("tl.cast", result, node.dtype), node.dtype, axes)
        assert isinstance(node, Op)
        if node.name == "select":
            return self._select(*node.args)
        if node.name == "address":
            assert isinstance(node.args[0], Load)
            pointer = pointers.address(self, node.args[0])
            return Tensor(call("tl.cast", pointer.value, INT64), INT64, pointer.axes)
        return scalars.operation(node, [self.evaluate(arg) for arg in node.args], self.scope, self.context)

    def _variable(self, var: Var) -> Tensor:
        if var is LAUNCHED:
            return Tensor(call("helpers.launched"), BOOL)
        if var not in self.values:
            self.arguments[var] = argument = ScalarArg(Symbol(var.name), var)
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
            with self.restoring():
                if any(load.buffer not in self.tiles and load not in seen for load in arm.loads):
                    self.restrict([Mask(holds, mask)])
                arms.append(self.evaluate(arm))
        return tn.where([chosen], arms[0], arms[1])

    def store(self, target: Load, value: Tensor) -> None:
        if target.buffer in self.tiles:
            registers.write(self, target, value)
        elif not block_access.store(self, target, value):
            pointers.store(self, target, value)

    def atomic(self, stmt: Atomic) -> None:
        if stmt.target.buffer in self.tiles:
            registers.write(self, stmt.target, self.evaluate(stmt.value), stmt.op)
        elif stmt.result:
            self.values[stmt.result] = self.named(stmt.result.name, pointers.atomic(self, stmt))
        else:
            plain_sum = (
                stmt.op == "add" and stmt.order == "relaxed" and stmt.target.dtype in (FLOAT32, FLOAT16, BFLOAT16)
            )
            by_tma = plain_sum and stmt.target in self.plan.through_tma
            if not (by_tma and block_access.store(self, stmt.target, self.evaluate(stmt.value), add=True)):
                pointers.atomic(self, stmt)
