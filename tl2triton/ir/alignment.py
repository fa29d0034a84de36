"""Which of a program's integers are worth a variant for being multiples of 16."""

from __future__ import annotations

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from tl2triton.ir import build, ops, visit
from tl2triton.ir.expr import Buffer, Expr, Op, Var
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.stmt import For, Let, Parallel

_known: WeakKeyDictionary[Program, tuple[Var, ...]] = WeakKeyDictionary()


def alignable(program: Program) -> tuple[Var, ...]:
    """The sizes and scalar parameters that decide where a row of a tensor starts, or where a run along it ends."""
    if program not in _known:
        tensors = [buffer for kernel in program.kernels for buffer in visit.buffers(kernel.body) if not buffer.on_chip]
        deciding = {var for tensor in tensors for node in _row_layout(tensor) for var in node.variables}
        deciding.update(*map(_along_rows, program.kernels))
        integers = (var for var in (*program.sizes, *program.params) if isinstance(var, Var) and var.dtype.is_integer)
        _known[program] = tuple(dict.fromkeys(v for v in integers if v in deciding and v not in program.pointers))
    return _known[program]


def _row_layout(tensor: Buffer) -> tuple[Expr, ...]:
    return (*build.strides_of(tensor), *tensor.shape[-1:])


def _along_rows(kernel: Kernel) -> set[Var]:
    """The variables that a last index, a parallel extent or a test of an axis is computed from."""
    sources: dict[Var, frozenset[Var]] = {}
    axes, found = {kernel.thread}, set[Var]()

    def origins(*nodes: Expr) -> frozenset[Var]:
        return frozenset().union(*(sources.get(var, (var,)) for node in nodes for var in node.variables))

    for stmt in visit.walk(kernel.body):
        nodes = visit.expressions(stmt)
        if isinstance(stmt, Let | For) and not any(node.loads for node in nodes):
            sources[stmt.var] = origins(*nodes) | {stmt.var}
        if isinstance(stmt, Parallel):
            found |= origins(*nodes)
        if isinstance(stmt, Parallel) or (isinstance(stmt, For) and stmt.kind == "vectorized") or visit.tiles(stmt):
            axes.update(visit.bound_by(stmt))
        for node in nodes:
            found.update(*(origins(*load.indices[-1:]) for load in node.loads if not load.buffer.on_chip))
            found.update(*(origins(test) for test in _comparisons(node, set()) if origins(test) & axes))
    return found


def _comparisons(node: Expr, seen: set[Expr]) -> Iterator[Expr]:
    if isinstance(node, Op) and node.name in ops.COMPARISONS and not node.loads:
        yield node
    elif node not in seen:
        seen.add(node)
        for operand in node.operands:
            yield from _comparisons(operand, seen)
