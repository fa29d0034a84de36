"""A thread's program as lowered IR. Every value is a scalar, which Triton computes in each thread for itself."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterator

from tl2triton.backends.emit import scalars
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.tensor import Tensor
from tl2triton.backends.gluon import ssa
from tl2triton.errors import Location
from tl2triton.ir import build
from tl2triton.ir.algebra import Scope, is_power_of_two
from tl2triton.ir.dtypes import BOOL, INT32
from tl2triton.ir.expr import Apply, Const, Expr, Op, Var, post_order
from tl2triton.lir import nodes as lir
from tl2triton.lir.nodes import Assembly, Item, Literal, ScalarArg, Symbol, Value
from tl2triton.lir.ops import call
from tl2triton.lir.types import VOID, Type
from tl2triton.passes.context import Context

_MAX_DEPTH = 6


class Emitter:
    def __init__(self, body: ssa.Block, scope: Scope, context: Context) -> None:
        self.scope, self.context = scope, context
        self.values: ChainMap[Expr, Tensor] = ChainMap()
        self.scalars: dict[Var, ScalarArg] = {}
        """The sizes and scalar parameters that the code uses."""
        roots = [x for node in ssa.walk(body) for x in ssa.operands(node)]
        roots += [
            x for node in ssa.walk(body) for join in getattr(node, "joins", ()) for x in (join.first, join.second)
        ]
        self.uses = Counter([*roots, *(operand for node in post_order(*roots) for operand in node.operands)])
        self.stmts: list[lir.Stmt] = []
        self.loc: Location | None = None

    def value(self, node: Expr, hint: str | None = None, depth: int = 0) -> Tensor:
        """An operation gets a name if it is given one, is used again, or is deep inside another."""
        if isinstance(node, Const):
            return tn.constant(node.value, node.dtype)
        if known := self.values.get(node):
            return known
        if isinstance(node, Var):
            return tn.scalar(self.scalars.setdefault(node, ScalarArg(Symbol(node.name, Type(node.dtype)), node)).symbol)
        is_named = hint or self.uses[node] > 1 or depth == _MAX_DEPTH
        args = [self.value(operand, depth=1 if is_named else depth + 1) for operand in node.operands]
        if (
            isinstance(node, Op)
            and node.name in ("floordiv", "floormod")
            and is_power_of_two(build.as_int(node.args[1]) or 0)
        ):
            by = build.as_int(node.args[1]) or 1
            name, operand = ("and", by - 1) if node.name == "floormod" else ("shr", by.bit_length() - 1)
            result = scalars.combine(name, args[0], tn.constant(operand, node.dtype))
        elif isinstance(node, Apply):
            result = tn.scalar(_invoke(node.function, args))
        elif isinstance(node, Op) and node.name == "select":
            result = tn.where(args[:1], *args[1:])
        else:
            assert isinstance(node, Op)
            result = scalars.operation(node, args, self.scope, self.context)
        if is_named and not isinstance(result.value, Symbol):
            result = self.values[node] = self.assign(Symbol(hint or _hint(node), result.type), result)
        return result

    def assign(self, symbol: Symbol, tensor: Tensor) -> Tensor:
        self.stmts.append(lir.Assign(symbol, tensor.value, loc=self.loc))
        return Tensor(symbol, tensor.dtype)

    def block(self, body: ssa.Block) -> list[lir.Stmt]:
        for node in body:
            self.loc = node.loc
            if isinstance(node, ssa.Define):
                self.values[node.var] = self.value(node.value, node.var.name)
            elif isinstance(node, ssa.Instruction):
                self._instruction(node)
            elif isinstance(node, ssa.Call):
                args = (tn.typed(self.value(arg)).value if isinstance(arg, Expr) else arg for arg in node.args)
                self.stmts.append(lir.Do(call(node.op, VOID, *args), loc=self.loc))
            elif isinstance(node, ssa.Branch):
                self._branch(node)
            else:
                assert isinstance(node, ssa.Repeat)
                self._repeat(node)
        return self.stmts

    def _instruction(self, node: ssa.Instruction) -> None:
        value = _invoke(node.assembly, [self.value(arg) for arg in node.args])
        if not any(self.uses[var] for var in node.results):
            self.stmts.append(lir.Do(value, loc=self.loc))
            return
        symbol = self.assign(Symbol(node.results[0].name, value.type), tn.scalar(value)).value
        for position, var in enumerate(node.results):
            self.values[var] = Tensor(Item(symbol, position) if len(node.results) > 1 else symbol, var.dtype)

    def _nested(self, body: ssa.Block, moves: list[tuple[Symbol, Expr]]) -> tuple[lir.Stmt, ...]:
        """A block, and then assignments that all take place at once."""
        outer, self.stmts, self.values, loc = self.stmts, [], self.values.new_child(), self.loc
        self.block(body)
        for symbol, tensor in list(self._settled(moves)):
            self.assign(symbol, tensor)
        stmts, self.stmts, self.values, self.loc = self.stmts, outer, self.values.parents, loc
        return tuple(stmts)

    def _settled(self, moves: list[tuple[Symbol, Expr]]) -> Iterator[tuple[Symbol, Tensor]]:
        targets = {symbol for symbol, _ in moves}
        for symbol, node in moves:
            tensor = self.value(node, symbol.hint if node.variables and node.operands else None)
            if tensor.value is not symbol:
                is_changed = isinstance(tensor.value, Symbol) and tensor.value in targets
                yield symbol, self.assign(Symbol(symbol.hint, symbol.type), tensor) if is_changed else _held(tensor)

    def _branch(self, node: ssa.Branch) -> None:
        condition, symbols = tn.typed(self.value(node.condition)), [_symbol(join.var) for join in node.joins]
        then = self._nested(node.body, [(symbol, join.first) for symbol, join in zip(symbols, node.joins, strict=True)])
        orelse = self._nested(
            node.orelse, [(symbol, join.second) for symbol, join in zip(symbols, node.joins, strict=True)]
        )
        self.stmts.append(lir.If(condition.value, then, orelse, loc=node.loc))
        self.values.update({join.var: tn.scalar(symbol) for symbol, join in zip(symbols, node.joins, strict=True)})

    def _repeat(self, node: ssa.Repeat) -> None:
        moves = []
        for join in node.joins:
            self.values[join.var] = first = self.value(join.first, join.var.name if join.first.operands else None)
            if join.second is not join.var:
                moves.append((symbol := _symbol(join.var), join.second))
                self.values[join.var] = self.assign(symbol, _held(first))
        count = self.value(node.count)
        if node.index is None:
            self.stmts.append(lir.While(count.value, self._nested(node.body, moves), loc=node.loc))
            return
        self.values[node.index] = tn.scalar(index := _symbol(node.index))
        self.stmts.append(
            lir.Loop(index, Literal(0), count.value, Literal(1), self._nested(node.body, moves), loc=node.loc)
        )


def _symbol(var: Var) -> Symbol:
    return Symbol(var.name, Type(var.dtype))


def _held(tensor: Tensor) -> Tensor:
    """What a variable can be given, and keep its type."""
    return tensor if tensor.value.type == tensor.type else tn.typed(tensor)


def _hint(node: Expr) -> str:
    return (
        "test" if node.dtype is BOOL else "index" if node.dtype is INT32 else "value" if node.dtype.is_float else "bits"
    )


def _invoke(assembly: Assembly, args: list[Tensor]) -> Value:
    # A bare number would be a constexpr, for each value of which Triton compiles the function again.
    return call(
        "ptx" if assembly.is_pure else "acting_ptx", assembly.result, assembly, *(tn.typed(arg).value for arg in args)
    )
