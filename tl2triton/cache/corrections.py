"""Undoes corrections of the front end, so that a program is found under the keys that release 0.1.0 gave it."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.ir import visit
from tl2triton.ir.program import Program
from tl2triton.ir.stmt import For, Stmt, Store


def uncorrected(program: Program) -> Program:
    """Only for keys: it may compute something else."""
    kernels = tuple(replace(kernel, body=visit.transform(kernel.body, _as_released)) for kernel in program.kernels)
    return replace(program, kernels=kernels)


def _as_released(stmt: Stmt) -> Stmt:
    if isinstance(stmt, For) and stmt.former is not None:
        return replace(stmt, stop=stmt.former, former=None)
    if isinstance(stmt, Store) and stmt.former is not None:
        return replace(stmt, value=stmt.former, former=None)
    return stmt
