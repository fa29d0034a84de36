"""The few facts about a kernel's text that evaluation depends on."""

from __future__ import annotations

from functools import cache

from tl2triton.ir import ops, visit
from tl2triton.ir.expr import Expr, Load, Op, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import (
    Arrive,
    Assume,
    Block,
    ClusterSync,
    For,
    If,
    Jump,
    Layout,
    Let,
    Parallel,
    Stmt,
    Store,
    Sync,
    Wait,
    While,
)


class Survey:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.written = visit.written(kernel.body)
        self.accumulations: set[Store] = set()
        """Stores such as `x[i] = x[i] + f(i, j)`, to which every iteration of a `Parallel` contributes."""
        self.owned: set[Store] = set()
        """The accumulations in which iterations that meet are taken to be one thread's, so that they do not race."""
        self._find_accumulations(kernel.body, frozenset(), {})
        self.takes_turns = cache(_takes_turns)
        self.synchronises = cache(_synchronises)
        self.escapes = cache(_escapes)
        self.owner = cache(self._owner)

    def needs_threads(self, stmt: Stmt) -> bool:
        """False for a statement that can be worked out for threads which are still busy in an earlier role."""
        loads = (load for node in visit.expressions(stmt) for load in node.loads)
        return not isinstance(stmt, Let | If | For | Assume) or any(load.buffer.root in self.written for load in loads)

    def _owner(self, loop: Parallel) -> Layout | None:
        """Which thread runs each iteration, where the program says so."""
        if loop.layout:
            return loop.layout
        known = {*loop.axes}
        for stmt in visit.walk(loop.body):
            for load in (load for node in visit.expressions(stmt) for load in node.loads):
                layout = self.kernel.owners.get(load.buffer)
                if layout and load.variables and load.variables <= known and len(load.loads) == 1:
                    at = dict(zip(layout.axes, load.indices, strict=True))
                    return Layout(loop.axes, visit.substitute(layout.thread, at))
        return None

    def _find_accumulations(self, body: Block, axes: frozenset[Var], sources: dict[Var, frozenset[Var]]) -> None:
        for stmt in body:
            if isinstance(stmt, Let):
                sources[stmt.var] = _behind(stmt.value, sources)
            elif isinstance(stmt, Store) and axes and any(_folds(stmt.value, stmt.target, op) for op in ops.COMBINERS):
                space, drops_an_axis = stmt.target.buffer.space, not axes <= _behind(stmt.target, sources)
                if space is not Space.LOCAL:
                    self.accumulations.add(stmt)
                if space is Space.FRAGMENT or (space is Space.SHARED and drops_an_axis):
                    self.owned.add(stmt)
            for block in visit.blocks(stmt):
                self._find_accumulations(block, axes.union(stmt.axes if isinstance(stmt, Parallel) else ()), sources)


def _behind(node: Expr, sources: dict[Var, frozenset[Var]]) -> frozenset[Var]:
    return node.variables.union(*(sources.get(var, ()) for var in node.variables))


def _folds(node: Expr, target: Load, combiner: str) -> bool:
    """Whether `node` combines `target`, once, with values that do not depend on it."""
    if not isinstance(node, Op):
        return node is target
    inner = [arg for arg in node.args if target in arg.loads]
    if node.name == "select":
        return inner == list(node.args[1:]) and all(_folds(arm, target, combiner) for arm in inner)
    if len(inner) != 1:
        return False
    subtracts = (node.name, combiner) == ("sub", "add") and inner[0] is node.args[0]
    return (node.name in (combiner, "cast") or subtracts) and _folds(inner[0], target, combiner)


def _takes_turns(loop: Parallel) -> bool:
    """Whether iterations use their thread's own state, so that each thread must run them one at a time."""
    writes_locals = any(buffer.space is Space.LOCAL for buffer in visit.written(loop.body))
    return writes_locals or any(map(visit.is_collective, visit.walk(loop.body)))


def _synchronises(branch: If) -> bool:
    inside, waits = visit.walk((branch,)), Wait | Arrive | ClusterSync
    return any(isinstance(stmt, waits) or (isinstance(stmt, Sync) and stmt.name is not None) for stmt in inside)


def _escapes(stmt: Stmt) -> bool:
    """Whether a jump inside the statement may lead out of it."""
    if isinstance(stmt, For | While | Parallel):
        return any(isinstance(inner, Jump) and inner.kind == "return" for inner in visit.walk(stmt.body))
    return isinstance(stmt, Jump) or any(_escapes(inner) for block in visit.blocks(stmt) for inner in block)
