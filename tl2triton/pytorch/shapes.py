"""What PyTorch must know of a program without running it: the kinds of its arguments, and its outputs' shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tl2triton.codegen.launcher.call import Call
from tl2triton.codegen.launcher.function import indented
from tl2triton.codegen.module import HELPERS
from tl2triton.codegen.names import Names
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.program import Program


def call_of(program: Program, out_idx: Sequence[int]) -> Call:
    names = Names()
    helpers = {name: names.fresh(f"_{name}") for name in HELPERS}
    return Call(program, out_idx, names, helpers.__getitem__)


def schema_type(call: Call, param: Buffer | Var) -> str:
    if isinstance(param, Var) and param not in call.program.pointers:
        return "float" if param.dtype.is_float else "bool" if param.dtype is BOOL else "SymInt"
    alias = f"(a{call.inputs.index(param)}!)" if param in call.written else ""
    return f"Tensor{alias}{'' if param in call.required else '?'}"


def schema_result(count: int) -> str:
    return "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"


def as_returned(result: Any) -> Any:
    """A kernel's result, as an operator gives it."""
    return tuple(result) if isinstance(result, list) else result


def allocator(call: Call) -> Callable[..., Any]:
    """The launcher's own lines that size and allocate the outputs; they work on symbolic sizes too."""
    body = [call.find_device(checked=True), *call.solve_sizes(checked=True), *call.allocate(call.outputs)]
    head = f"def allocate({', '.join(call.name[param] for param in call.inputs)}):"
    scope = {"torch": torch, **{call.helper(name): helper for name, helper in HELPERS.items()}}
    exec("\n".join([head, *indented([*body, f"return {call.result}"])]), scope)
    return scope["allocate"]
