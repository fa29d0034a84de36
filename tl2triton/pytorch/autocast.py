"""An operator's rule for autocast: its floating inputs take the types that its program declares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tl2triton.codegen.launcher.call import Call
from tl2triton.codegen.launcher.values import torch_type_names
from tl2triton.ir.expr import Buffer, Var

_MIXED = (torch.float16, torch.bfloat16, torch.float32)
"""The types that autocast moves between. A narrower one needs a scale, and float64 is asked for on purpose."""

_RULES: dict[str, torch.library.Library] = {}
"""A rule lasts as long as its library."""


def register_autocast(name: str, operator: Any, call: Call, inputs: Callable[..., Sequence[Buffer | Var]]) -> None:
    """`inputs` gives the parameters for a call. The conversions come before autograd, which converts gradients back."""
    written = [param in call.written for param in call.inputs]

    def converted(device: str, /, *args: Any, **named: Any) -> Any:
        with torch.autocast(device, enabled=False):
            return operator(*map(partial(_converted, device), args, inputs(*args, **named), written), **named)

    namespace, _, own = name.partition("::")
    _RULES.pop(name, None)
    _RULES[name] = library = torch.library.Library(namespace, "FRAGMENT")
    for device in ("cpu", "cuda"):
        library.impl(own, partial(converted, device), f"Autocast{device.upper()}")


def _converted(device: str, given: Any, param: Buffer | Var, is_written: bool) -> Any:
    if not (isinstance(given, torch.Tensor) and isinstance(param, Buffer) and given.device.type == device):
        return given
    declared = getattr(torch, torch_type_names(param.dtype)[0])
    if given.dtype is declared or given.dtype not in _MIXED or declared not in (*_MIXED, torch.float64):
        return given
    if is_written:
        raise TypeError(
            f"{param.name}: expected dtype {declared}, got {given.dtype}; autocast converts nothing written"
        )
    return given.to(declared)
