"""Finds the line that made a NaN which reaches a result. One that is made and then discarded is no fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from tl2triton.errors import Location
from tl2triton.ir import visit
from tl2triton.ir.expr import Buffer, Const, Expr, Load, Op, Space, Var
from tl2triton.ir.printer import show
from tl2triton.ir.program import Program
from tl2triton.ir.stmt import Gemm, Stmt, TileCall
from tl2triton.reference import evaluator, scalars
from tl2triton.reference.lanes import Lanes
from tl2triton.reference.machine import Call
from tl2triton.reference.marks import Marks, View
from tl2triton.reference.memory import Elements
from tl2triton.reference.monitor import Monitor, warn
from tl2triton.reference.scalars import Array

_NONE, _GIVEN = np.iinfo(np.int32).min, 0
"""A NaN came with the arguments, or else is marked -n, if it was the n-th to be made. So the first one wins."""


class _Silent(Monitor):
    checks_barriers = True

    def write(self, text: str) -> None:
        """The first run has shown it."""


class Origins(Marks):
    BLANK = np.array([_NONE], np.int32)

    def __init__(self, program: Program, outputs: Sequence[Buffer]) -> None:
        super().__init__(program)
        self._unset = {*outputs, *program.workspaces}
        self.made: list[tuple[Location | None, str, tuple[int, ...]]] = []

    def initial(self, root: Buffer) -> Array:
        return self.BLANK if root.on_chip or root in self._unset else np.array([_GIVEN], np.int32)

    def worked_out(self, node: Expr, view: View) -> Array:
        marks = self.blank(view.lanes.count)
        if node.dtype.is_float and not _is_nan(view.value(node)).any():
            return marks
        if isinstance(node, Var):
            held = self.of_variable(node, view)
            marks[:] = _GIVEN if held is None else held
        elif isinstance(node, Load):
            marks = self.in_memory(node, view)[0]
        elif isinstance(node, Op) and node.name == "reinterpret":
            marks = self.of(node.args[0], view)
        elif node.dtype.is_float:
            floats = (self.of(operand, view) for operand in node.operands if operand.dtype.is_float)
            marks = reduce(np.maximum, floats, marks)
        if not node.dtype.is_float:
            return marks  # Integers may be the bits of floats on their way.
        return self._blamed(marks, view.value(node), view.stmt, view.lanes, lambda lane: _how(node, view, lane))

    def settled(self, marks: Array, values: Array, stmt: Stmt, lanes: Lanes) -> Array:
        how = "a sum meets infinities of both signs"
        how += ", or a product meets an infinity and 0" if isinstance(stmt, Gemm) else ""
        how = "the Triton function gives it" if isinstance(stmt, TileCall) else how
        is_integer = values.dtype.kind in "biu"
        return marks if is_integer else self._blamed(marks, values, stmt, lanes, lambda _: how)

    def _blamed(self, marks: Array, values: Array, stmt: Stmt, lanes: Lanes, how: Callable[[int], str]) -> Array:
        is_nan = _is_nan(values)
        marks = np.where(is_nan[:, None], marks, self.BLANK)
        if (new := is_nan & (marks[:, 0] == _NONE)).any():
            self.made.append((stmt.loc, how(int(new.argmax())), lanes.task.block))
            marks[new] = -len(self.made)
        return marks


def _is_nan(values: Array) -> Array:
    return np.isnan(scalars.widened(values))


def _how(node: Expr, view: View, lane: int) -> str:
    if isinstance(node, Load):
        element = view.machine.locate(node, view.lanes)[0].describe(lane)
        return f"{element} was never written, or was written as another type"
    if isinstance(node, Const):
        return "it is a constant"
    operands = " and ".join(f"{scalars.widened(view.value(x))[lane]:.9g}" for x in node.operands)
    return f"{show(node)} is NaN, from {operands}"


def _nans(call: Call, tensor: Buffer) -> Elements:
    shape, strides = call.geometry(tensor)
    offsets = np.zeros((), np.int64)
    for extent, stride in zip(shape, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(extent) * stride)
    every = Elements(tensor, (), call.memory[tensor], np.ravel(offsets))
    found = np.flatnonzero(_is_nan(every.read()))
    return Elements(tensor, np.unravel_index(found, shape) if shape else (), every.memory, every.offsets[found])


class Replay:
    """Marks would slow every run. So this keeps the memory that a call changes, to run it again if it gives a NaN."""

    def __init__(self, program: Program, outputs: Sequence[Buffer], call: Call) -> None:
        self._program, self._outputs, self._call = program, outputs, call
        body = [stmt for kernel in program.kernels for stmt in kernel.body]
        written = visit.written(body)
        can_replay = all(buffer.space is not Space.POINTER for buffer in visit.buffers(body))
        self._before = {root: data.copy() for root, data in call.memory.items() if can_replay and root in written}

    def _spoilt(self) -> Iterator[Elements]:
        results = (x for x in self._program.params if isinstance(x, Buffer) and x in self._before and x.dtype.is_float)
        return (nans for tensor in results if len((nans := _nans(self._call, tensor)).offsets))

    def report_nans(self) -> None:
        call = self._call
        if not any(self._spoilt()):
            return
        for root, data in self._before.items():
            call.memory[root][:] = data
        origins = Origins(self._program, self._outputs)
        evaluator.execute(self._program, Call(call.values, _Silent(), call.triton_caller, call.memory, origins))
        for nans in self._spoilt():
            marks = origins.held(nans)[:, 0]
            made = (marks > _NONE) & (marks < _GIVEN)
            if made.any():
                first = int(np.where(made, marks, _NONE).argmax())
                loc, how, block = origins.made[-marks[first] - 1]
                reach = f"NaN reaches {made.sum()} elements of {nans.buffer.name}; this one, {nans.describe(first)}"
                warn(loc, f"this makes the first NaN of {nans.buffer.name}: {how}", f"in block {block}", reach)
