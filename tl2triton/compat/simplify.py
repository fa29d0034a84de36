"""`tilelang.transform.simplify`. Every program is simplified when compiled; what callers see is a shorter signature."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tl2triton.frontend import PrimFunc
from tl2triton.ir import visit
from tl2triton.ir.expr import Buffer, Var


def _sizes(param: Buffer | Var) -> set[Var]:
    nodes = (*param.shape, *(param.strides or ())) if isinstance(param, Buffer) else (param,)
    return {size for node in nodes for size in node.variables}


def apply_simplify(stmt: PrimFunc, inline_let: bool = False) -> PrimFunc:
    """The function without the tensors that it never touches, but for those that alone give a size its value."""
    program = stmt.program
    used: set[Any] = {buffer.root for kernel in program.kernels for buffer in visit.buffers(kernel.body)}
    used |= {*program.pointers, *(program.params[position] for position in program.outputs)}
    used |= {param for param in program.params if isinstance(param, Var)}
    known = {size for param in program.params if param in used for size in _sizes(param)}
    params = tuple(param for param in program.params if param in used or _sizes(param) - known)
    outputs = tuple(params.index(program.params[position]) for position in program.outputs)
    return replace(stmt, program=replace(program, params=params, outputs=outputs))


def simplify_prim_func(func: Callable[..., PrimFunc]) -> Callable[..., PrimFunc]:
    """Decorates a function that returns a prim_func."""

    @functools.wraps(func)
    def simplified(*args: Any, **kwargs: Any) -> PrimFunc:
        return apply_simplify(func(*args, **kwargs))

    return simplified
