"""Marks that travel with values, through variables and memory, and so tell where a value came from."""

from __future__ import annotations

import abc
import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import ClassVar

import numpy as np

from tl2triton.ir import visit
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tl2triton.ir.program import Program
from tl2triton.ir.stmt import BINDING, Atomic, Gemm, Let, Reduce, Scan, Stmt, Store, Tile, TileCall
from tl2triton.reference.lanes import Lanes
from tl2triton.reference.machine import Follower, Machine
from tl2triton.reference.memory import Elements, unit_bits
from tl2triton.reference.monitor import Monitor
from tl2triton.reference.operations import spread
from tl2triton.reference.scalars import Array


class View:
    """Some lanes, about to run `stmt`. Values are worked out again, unseen by the monitor."""

    def __init__(self, machine: Machine, stmt: Stmt, lanes: Lanes) -> None:
        self.machine, self.stmt, self.lanes = copy.copy(machine), stmt, lanes
        self.machine.monitor, self.machine.follower = Monitor(), None
        self.marks: dict[Expr, Array] = {}
        self._known: dict[Expr, Array] = {}

    def value(self, node: Expr) -> Array:
        return self.lanes.each(self.machine.value(node, self.lanes, self._known))

    def of(self, lanes: Lanes) -> View:
        return View(self.machine, self.stmt, lanes)

    def over(self, tile: Tile) -> View:
        return self.of(spread(self.lanes, tile.axes, tile.extents))


class Marks(Follower):
    """A mark is a row of integers, and a value has one for each lane. Marks mix by the largest of each column."""

    BLANK: ClassVar[Array]

    def __init__(self, program: Program) -> None:
        self._unit_bits = unit_bits(program)
        self._twins: dict[Var, Var] = {}
        """For a variable, the one that holds its marks."""
        self._shadows: dict[Hashable, dict[Buffer, Array]] = defaultdict(dict)

    @abc.abstractmethod
    def worked_out(self, node: Expr, view: View) -> Array:
        """The marks of any node but a selection."""

    @abc.abstractmethod
    def settled(self, marks: Array, values: Array, stmt: Stmt, lanes: Lanes) -> Array:
        """The marks of `values`, which a statement made of several whose marks, mixed, are `marks`."""

    def initial(self, root: Buffer) -> Array:
        return self.BLANK

    def blank(self, count: int) -> Array:
        return np.tile(self.BLANK, (count, 1))

    def of(self, node: Expr, view: View) -> Array:
        if not view.lanes.count:
            return self.blank(0)
        if node not in view.marks:
            if isinstance(node, Op) and node.name == "select":
                chosen, marks = view.value(node.args[0]), self.blank(view.lanes.count)
                for arm, taken in zip(node.args[1:], (chosen, ~chosen), strict=True):
                    marks[taken] = self.of(arm, view if taken.all() else view.of(view.lanes.where(taken)))
                view.marks[node] = marks
            else:
                view.marks[node] = self.worked_out(node, view)
        return view.marks[node]

    def of_operands(self, node: Expr, view: View) -> list[Array]:
        """Leaves out those that the program may not evaluate."""
        is_lazy = isinstance(node, Op) and (
            node.name == "address" or (node.dtype is BOOL and node.name in ("and", "or"))
        )
        return [] if is_lazy else [self.of(operand, view) for operand in node.operands]

    def of_variable(self, var: Var, view: View) -> Array | None:
        return view.lanes[self._twins[var]] if var in self._twins else None

    def bind(self, var: Var, marks: Array, lanes: Lanes) -> None:
        lanes.values[self._twins.setdefault(var, Var(var.name))] = marks

    def in_memory(self, element: Load, view: View) -> tuple[Array, Array]:
        """The marks that an element holds, and which lanes have it inside its buffer."""
        elements, inside = view.machine.locate(element, view.lanes)
        marks, inside = self.blank(view.lanes.count), view.lanes.each(inside)
        marks[inside] = self.held(elements[inside]) if inside.any() else self.BLANK
        return marks, inside

    def held(self, elements: Elements) -> Array:
        if elements.buffer.space is Space.POINTER:
            return self.initial(elements.buffer)
        shadow, units = self._place(elements)
        return shadow[units].max(1)

    def _place(self, elements: Elements) -> tuple[Array, Array]:
        root, shadows = elements.buffer.root, self._shadows[elements.block]
        unit = self._unit_bits[root]
        if root not in shadows:
            shadows[root] = np.tile(self.initial(root), (len(elements.memory) * 8 // unit, 1))
        width = elements.buffer.dtype.bits // unit
        return shadows[root], elements.offsets[:, None] * width + np.arange(width)

    def block_ended(self, block: tuple[int, ...]) -> None:
        self._shadows.pop(block, None)

    @contextmanager
    def following(self, machine: Machine, stmt: Stmt, lanes: Lanes) -> Iterator[None]:
        view = View(machine, stmt, lanes)
        finishes = [*self._bindings(stmt, view), *self._writes(stmt, view)]
        yield
        for finish in finishes:
            finish()

    def _bindings(self, stmt: Stmt, view: View) -> Iterator[Callable[[], None]]:
        lanes = view.lanes
        if isinstance(stmt, Let):
            self.bind(stmt.var, self.of(stmt.value, view), lanes)
        elif isinstance(stmt, BINDING) and (bound := visit.bound_by(stmt)):
            marks = self.of(stmt.target, view) if isinstance(stmt, Atomic) else self._of_all(stmt, view, lanes.count)

            def finish() -> None:
                for var in bound:
                    self.bind(var, self.settled(marks, lanes.each(lanes[var]), stmt, lanes), lanes)

            yield finish

    def _writes(self, stmt: Stmt, view: View) -> Iterator[Callable[[], None]]:
        if isinstance(stmt, Atomic) and stmt.block is not None:
            for home, senders in view.machine.neighbours(stmt, stmt.block, view.lanes):
                yield self._write(stmt.target, stmt.value, view.of(senders), home)
        elif isinstance(stmt, Store) or (isinstance(stmt, Atomic) and stmt.op != "load"):
            yield self._write(stmt.target, stmt.value, view)
        elif isinstance(stmt, Gemm | Reduce | Scan | TileCall):
            target = stmt.c if isinstance(stmt, Gemm) else stmt.target
            if (points := view.over(target)).lanes.count:
                marks = np.broadcast_to(self._of_result(stmt, view), (*target.extents, len(self.BLANK)))
                yield self._write(target.target, marks.reshape(points.lanes.count, -1), points)

    def _write(self, target: Load, source: Expr | Array, view: View, home: Machine | None = None) -> Callable[[], None]:
        elements, inside, lanes = view.machine.reach(target, view.lanes, home)
        if not lanes.count or target.buffer.space is Space.POINTER:
            return lambda: None
        stmt, inside = view.stmt, view.lanes.each(inside)
        marks = self.of(source, view.of(lanes)) if isinstance(source, Expr) else source[inside]
        if isinstance(stmt, Atomic) and stmt.op not in ("store", "exchange"):
            marks = np.maximum(marks, self.held(elements))
        is_mixed = not isinstance(stmt, Store) or stmt in view.machine.launch.survey.accumulations

        def finish() -> None:
            shadow, units = self._place(elements)
            units = np.broadcast_to(units, (lanes.count, units.shape[1]))
            shadow[units] = marks[:, None]
            if is_mixed:
                np.maximum.at(shadow, units, marks[:, None])
                mixed = self.settled(shadow[units[:, 0]], lanes.each(elements.read()), stmt, lanes)
                shadow[units] = mixed[:, None]

        return finish

    def _of_tile(self, tile: Tile, view: View) -> Array:
        return self.of(tile.element, view.over(tile)).reshape(*tile.extents, len(self.BLANK))

    def _mixed(self, marks: Array, axis: int) -> Array:
        return marks.max(axis, initial=int(self.BLANK.min()))

    def _of_result(self, stmt: Gemm | Reduce | Scan | TileCall, view: View) -> Array:
        if isinstance(stmt, Gemm):
            rows, columns = self._mixed(self._of_tile(stmt.a, view), 1), self._mixed(self._of_tile(stmt.b, view), 0)
            marks = np.maximum(rows[:, None], columns)
            return marks if view.value(stmt.clear)[0] else np.maximum(marks, self._of_tile(stmt.c, view))
        if isinstance(stmt, Reduce):
            marks = self._mixed(self._of_tile(stmt.source, view), stmt.axis).reshape(*stmt.target.extents, -1)
            return marks if stmt.clear else np.maximum(marks, self._of_tile(stmt.target, view))
        if isinstance(stmt, Scan):
            flipped = (stmt.axis,) if stmt.reverse else ()
            marks = np.flip(self._of_tile(stmt.source, view), flipped)
            return np.flip(np.maximum.accumulate(marks, stmt.axis), flipped)
        args = (self.of(x.element, view.over(x)) if isinstance(x, Tile) else self.of(x, view) for x in stmt.args)
        return reduce(np.maximum, (self._mixed(marks, 0) for marks in args), self.BLANK)

    def _of_all(self, stmt: Stmt, view: View, count: int) -> Array:
        """For an exchange between threads, in which any operand of any lane may reach any result."""
        operands = (self._mixed(self.of(node, view), 0) for node in visit.expressions(stmt))
        return np.tile(reduce(np.maximum, operands, self.BLANK), (count, 1))
