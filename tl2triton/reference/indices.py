"""Warns of a loaded index outside its tensor, but not of a tile that starts inside and hangs over the edge.

The mark of an integer holds its `base`: what it would be without the places of its block, thread and iteration, and
without anything unloaded that was added to it. Where an index has such a part, only its base must be inside.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import reduce

import numpy as np

from tl2triton.ir import visit
from tl2triton.ir.dtypes import INT64
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tl2triton.ir.printer import show
from tl2triton.ir.program import Program
from tl2triton.ir.stmt import BINDING, Atomic, For, Stmt
from tl2triton.reference import scalars
from tl2triton.reference.lanes import Lanes
from tl2triton.reference.machine import Machine
from tl2triton.reference.marks import Marks, View
from tl2triton.reference.monitor import warn
from tl2triton.reference.scalars import Array

LOADED, PLACED, PADDING, OWN_BASE, BASE, SOURCE = range(6)
"""The columns: whether a value depends on one in a tensor, on a place, or on a read outside a tensor; whether it is its
own base, and if not, its base; and the value that was loaded."""

_ARITHMETIC = ("add", "sub", "mul", "floordiv", "truncdiv", "ceildiv", "min", "max", "shl", "shr", "neg", "cast")
_Holder = Var | Buffer


def _holders(nodes: Iterable[Expr]) -> set[_Holder]:
    found: set[_Holder] = set()
    for node in nodes:
        found.update(node.variables, (load.buffer.root for load in node.loads))
    return found


def _defined(stmt: Stmt) -> set[_Holder]:
    bound = visit.bound_by(stmt) if isinstance(stmt, (*BINDING, For)) else ()
    return {*bound, *(target.buffer.root for target in visit.targets_of(stmt) if target.buffer.on_chip)}


def _reached(start: Iterable[_Holder], edges: Mapping[_Holder, set[_Holder]]) -> set[_Holder]:
    found, pending = set(), list(start)
    while pending:
        if (holder := pending.pop()) not in found:
            found.add(holder)
            pending += edges.get(holder, ())
    return found


def _sources_of_loaded_indices(program: Program) -> set[_Holder]:
    """The variables and buffers from which an index into a tensor is made, if a tensor is among them."""
    body = [stmt for kernel in program.kernels for stmt in kernel.body]
    sources: dict[_Holder, set[_Holder]] = defaultdict(set)
    users: dict[_Holder, set[_Holder]] = defaultdict(set)
    indices: set[Expr] = set()
    for stmt in visit.walk(body):
        nodes = visit.expressions(stmt)
        indices.update(x for node in nodes for load in node.loads if not load.buffer.on_chip for x in load.indices)
        used, defined = _holders(nodes), _defined(stmt)
        for holder in defined:
            sources[holder] |= used
        for holder in used:
            users[holder] |= defined
    loaded = _reached((buffer.root for buffer in visit.buffers(body) if not buffer.on_chip), users)
    return _reached(_holders(index for index in indices if not loaded.isdisjoint(_holders([index]))), sources)


class LoadedIndices(Marks):
    BLANK = np.zeros(6, np.int64)

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.followed = _sources_of_loaded_indices(program)
        self._reported: set[Hashable] = set()
        self._running: dict[Hashable, Stmt] = {}

    def begin(self, machine: Machine, stmt: Stmt, lanes: Lanes) -> None:
        self._running[lanes.task.actor] = stmt
        if isinstance(stmt, For) and stmt.var in self.followed:
            view = View(machine, stmt, lanes)
            marks, stop = self.of(stmt.start, view).copy(), self.of(stmt.stop, view)
            is_length = (stop[:, LOADED] > 0) & (np.maximum(marks, stop)[:, [PLACED, PADDING]] == 0).all(1)
            marks[:, PLACED] = 1
            marks[is_length] = stop[is_length]
            marks[is_length, OWN_BASE] = 1
            self.bind(stmt.var, marks, lanes)

    def following(self, machine: Machine, stmt: Stmt, lanes: Lanes) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext() if self.followed.isdisjoint(_defined(stmt)) else super().following(machine, stmt, lanes)

    def worked_out(self, node: Expr, view: View) -> Array:
        marks, own = self.blank(view.lanes.count), scalars.convert(view.value(node), INT64)
        if isinstance(node, Var):
            if (held := self.of_variable(node, view)) is not None:
                marks[:] = held
            else:
                marks[:, OWN_BASE if node in view.machine.call.values else PLACED] = 1
        elif isinstance(node, Load) and node.buffer.on_chip:
            marks = self.in_memory(node, view)[0]
        elif isinstance(node, Load):
            inside = view.machine.locate(node, view.lanes)[1]
            through_padding = [marks[:, PADDING] for marks in self.of_operands(node, view)]
            marks[:, PADDING] = reduce(np.maximum, through_padding, ~inside)
            marks[:, LOADED], marks[:, OWN_BASE], marks[:, SOURCE] = 1, 1, own
        else:
            marks = self._of_operation(node, self.of_operands(node, view), marks)
        marks[:, BASE] = np.where(marks[:, OWN_BASE], own, marks[:, BASE])
        marks[:, OWN_BASE] = 0
        return marks

    def _of_operation(self, node: Expr, operands: list[Array], marks: Array) -> Array:
        for operand in operands:
            marks[:, :OWN_BASE] |= operand[:, :OWN_BASE]
            is_larger = np.abs(operand[:, SOURCE]) > np.abs(marks[:, SOURCE])
            marks[is_larger, SOURCE] = operand[is_larger, SOURCE]
        if not (isinstance(node, Op) and all(x.dtype.is_integer for x in (node, *node.args)) and operands):
            marks[:, BASE], marks[:, OWN_BASE] = 0, 1 - marks[:, PLACED]
        elif node.name in ("add", "sub", "or"):
            left, right = operands
            is_aside = [(x[:, LOADED] < marks[:, LOADED]) for x in operands]
            is_aside[0] &= node.name != "sub"
            bases = (np.where(aside, 0, x[:, BASE]) for aside, x in zip(is_aside, (left, right), strict=True))
            marks[:, BASE] = scalars.apply(node.name, INT64, *bases)
            if node.name == "sub":  # A place, counted from a loaded one, is still only a place.
                marks[left[:, PLACED] > left[:, LOADED], LOADED] = 0
        elif node.name in _ARITHMETIC:
            marks[:, BASE] = scalars.apply(node.name, INT64, *(operand[:, BASE] for operand in operands))
        else:
            marks[:, OWN_BASE] = 1 - marks[:, PLACED]
        return marks

    def settled(self, marks: Array, values: Array, stmt: Stmt, lanes: Lanes) -> Array:
        marks = marks.copy()
        marks[:, OWN_BASE], marks[:, SOURCE] = 1 - marks[:, PLACED], scalars.convert(values, INT64)
        return marks

    def out_of_range(self, machine: Machine, element: Load, lanes: Lanes) -> None:
        tensor, stmt = element.buffer, self._running[lanes.task.actor]
        is_meant = machine.launch.kernel.safe_value(tensor) is not None and element is not visit.target_of(stmt)
        key = stmt.loc, tensor.root
        if tensor.space is not Space.GLOBAL or is_meant or key in self._reported:
            return
        view, shape = View(machine, stmt, lanes), machine.call.geometry(tensor)[0]
        is_ragged, faults = np.zeros(lanes.count, bool), []
        for index, extent in zip(element.indices, shape, strict=True):
            value = view.value(index)
            is_outside = (value < 0) | (value >= extent)
            if is_outside.any() and _holders([index]) <= self.followed:
                marks = self.of(index, view)
                faults.append((index, marks, is_outside & _is_at_fault(marks, value, extent)))
                is_outside &= ~faults[-1][2]
            is_ragged |= is_outside
        for index, marks, at_fault in faults:
            if (at_fault & ~is_ragged).any():
                self._reported.add(key)
                lane = int((at_fault & ~is_ragged).argmax())
                place = view.machine.locate(element, lanes)[0].describe(lane)
                return warn(
                    stmt.loc,
                    f"a loaded index is outside its tensor: {place}, where the shape is {tuple(shape)}",
                    f"the index is {show(index)}, and comes from the value {marks[lane, SOURCE]}",
                    f"in block {lanes.task.block}; {_outcome(element, stmt)}",
                )


def _is_at_fault(marks: Array, index: Array, extent: int) -> Array:
    base = marks[:, BASE]
    is_empty_run = (base == extent) & (marks[:, SOURCE] == extent)
    starts_outside = np.where(index < 0, base < 0, (base >= extent) & ~is_empty_run)
    return (marks[:, LOADED] > 0) & (marks[:, PADDING] == 0) & ((marks[:, PLACED] == 0) | starts_outside)


def _outcome(element: Load, stmt: Stmt) -> str:
    if element is not visit.target_of(stmt) or (isinstance(stmt, Atomic) and stmt.op == "load"):
        return "the read gives 0"
    return f"the {'update' if isinstance(stmt, Atomic) else 'write'} is dropped"
