"""A kernel as a named PyTorch operator, with a second kernel for its gradients."""

from __future__ import annotations

import keyword
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tl2triton.frontend import PrimFunc
from tl2triton.ir.expr import Buffer, Var
from tl2triton.pytorch.operators import define, operator_of
from tl2triton.pytorch.shapes import call_of
from tl2triton.runtime.kernel import Kernel

_GRADIENT_PREFIXES = ("d", "d_", "grad_")


def register_op(name: str, kernel: Any, backward: Any = None) -> Any:
    """Registers a kernel as the operator `name`, written `"library::operator"`, and returns the operator.

    `backward` is a kernel whose parameters are matched by name. It takes any of the forward kernel's inputs and
    outputs, and `dY`, `d_Y` or `grad_Y` for the gradient of an output `Y`. It allocates `dX` for each input `X` that
    has a gradient; its other outputs are dropped. An output whose gradient it does not take is not differentiable.
    """
    library, _, operator = name.partition("::") if isinstance(name, str) else ("", "", "")
    if not (library.isidentifier() and operator.isidentifier() and name.isascii()) or keyword.iskeyword(operator):
        raise ValueError(f"name: expected the form 'library::operator', got {name!r}")
    kernel = _as_kernel("kernel", kernel)
    gradients = backward is not None and _Gradients(kernel, _as_kernel("backward", backward))
    made = define(name, kernel)
    if gradients:
        made.register_autograd(gradients.backward, setup_context=gradients.save)
    return made


def _as_kernel(what: str, value: Any) -> Kernel:
    if isinstance(value, PrimFunc):
        return Kernel(value)
    if isinstance(value, Kernel):
        return value
    if not hasattr(value, "missing"):
        raise TypeError(f"{what}: expected a tl2triton kernel, got {type(value).__name__}")
    if missing := value.missing():
        given = ", ".join(f"{name}=..." for name in missing)
        raise TypeError(f"{what}: an operator is one program; pass {value.__name__}.compile({given})")
    return value.compile()


def _results_of(result: Any) -> list[torch.Tensor]:
    return [] if result is None else [result] if isinstance(result, torch.Tensor) else list(result)


class _Gradients:
    """Joins a forward and a backward kernel by the names of their parameters."""

    def __init__(self, forward: Kernel, backward: Kernel) -> None:
        ahead, back = (call_of(kernel.program, kernel.out_idx) for kernel in (forward, backward))
        for what, call in (("kernel", ahead), ("backward", back)):
            if changed := [param.name for param in call.written if param in call.inputs]:
                raise ValueError(
                    f"{what}: a differentiable operator cannot write to its input {changed[0]}; list it in out_idx"
                )
        self._kernel = backward
        self._inputs, self._outputs = _names(ahead.inputs), _names(ahead.outputs)
        self._takes, self._gives = _names(back.inputs), _names(back.outputs)
        self._kept = [name for name in self._takes if name in (*self._inputs, *self._outputs)]
        self._incoming = dict(_gradients_among([n for n in self._takes if n not in self._kept], self._outputs))
        self._outgoing = {of: name for name, of in _gradients_among(self._gives, self._inputs)}
        for name in self._takes:
            if name not in self._kept and name not in self._incoming:
                known = ", ".join([*self._inputs, *self._outputs, *(f"d{output}" for output in self._outputs)])
                raise ValueError(f"backward: its input {name} matches nothing in the forward kernel; expected {known}")
        if not self._incoming or not self._outgoing:
            raise ValueError("backward: it must take dY for an output Y, and allocate dX for an input X, by out_idx")

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        for name, needed in zip(self._inputs, ctx.needs_input_grad, strict=False):
            if needed and name not in self._outgoing:
                raise RuntimeError(f"{name} requires a gradient, but the backward kernel has no output d{name}")
        values = dict(zip((*self._inputs, *self._outputs), (*inputs, *_results_of(output)), strict=True))
        ctx.mark_non_differentiable(*(values[name] for name in self._outputs if name not in self._incoming.values()))
        ctx.scalars = {name: values[name] for name in self._kept if not isinstance(values[name], torch.Tensor)}
        ctx.save_for_backward(*(values[name] for name in self._kept if name not in ctx.scalars))

    def backward(self, ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = zip((name for name in self._kept if name not in ctx.scalars), ctx.saved_tensors, strict=True)
        given = {name: gradients[self._outputs.index(of)].contiguous() for name, of in self._incoming.items()}
        values = {**ctx.scalars, **dict(saved), **given}
        results = _results_of(operator_of(self._kernel)(*(values[name] for name in self._takes)))
        found = dict(zip(self._gives, results, strict=True))
        return tuple(found[self._outgoing[name]] if name in self._outgoing else None for name in self._inputs)


def _names(params: Sequence[Buffer | Var]) -> list[str]:
    return [param.name for param in params]


def _gradients_among(names: Sequence[str], values: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each name that means the gradient of one of `values`, with that value's name."""
    return ((name, of) for name in names for of in values if name in (prefix + of for prefix in _GRADIENT_PREFIXES))
