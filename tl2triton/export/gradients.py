"""Joins a forward and a backward kernel by the names of their parameters."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tl2triton.export.keywords import INTEGER
from tl2triton.ir.expr import Buffer, Var

_PREFIXES = ("d", "d_", "grad_")


class Gradients:
    """`forward` and `backward` each have the members of a `Family`."""

    def __init__(self, forward: Any, backward: Any) -> None:
        ahead, back = forward.call, backward.call
        for what, call in (("kernel", ahead), ("backward", back)):
            if changed := [param.name for param in call.written if param in call.inputs]:
                raise ValueError(
                    f"{what}: a differentiable operator cannot write to its input {changed[0]}; list it in out_idx"
                )
        self._forward, self._backward = forward, backward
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
        self._scalars = _names([x for x in ahead.inputs if isinstance(x, Var) and x not in ahead.program.pointers])
        for name, keyword in backward.keywords.items():
            if keyword.required and name not in (*forward.keywords, *self._scalars):
                advice = "give it a default, or fix it with functools.partial"
                raise ValueError(f"backward: its parameter {name} is no keyword of the forward function; {advice}")
        _warn_of_defaults(forward, backward)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None) -> None:
        for name, needed in zip(self._inputs, ctx.needs_input_grad, strict=False):
            if needed and name not in self._outgoing:
                raise RuntimeError(f"{name} requires a gradient, but the backward kernel has no output d{name}")
        values = dict(zip((*self._inputs, *self._outputs), (*inputs, *_results_of(output)), strict=True))
        ctx.mark_non_differentiable(*(values[name] for name in self._outputs if name not in self._incoming.values()))
        ctx.scalars = {name: values[name] for name in self._kept if not isinstance(values[name], torch.Tensor)}
        scalars = {name: values[name] for name in self._scalars}
        ctx.keywords = self._keywords(scalars | self._forward.values(inputs, keyword_only_inputs or {}))
        ctx.save_for_backward(*(values[name] for name in self._kept if name not in ctx.scalars))

    def _keywords(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The values of the forward call, but for sizes that the backward function reads and defaults that it has."""
        back = self._backward
        defaults = {name: value for name, value in self._forward.defaults.items() if name not in back.defaults}
        values = {**defaults, **given}
        shared = {name: keyword.kind.passed(values[name]) for name, keyword in back.keywords.items() if name in values}
        read = back.readable(shared) if shared else ()
        return {name: value for name, value in shared.items() if name not in read}

    def backward(self, operator: Any, ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = zip((name for name in self._kept if name not in ctx.scalars), ctx.saved_tensors, strict=True)
        given = {name: gradients[self._outputs.index(of)].contiguous() for name, of in self._incoming.items()}
        values = {**ctx.scalars, **dict(saved), **given}
        results = _results_of(operator(*(values[name] for name in self._takes), **ctx.keywords))
        found = dict(zip(self._gives, results, strict=True))
        wanted = zip(self._inputs, ctx.needs_input_grad, strict=False)
        return tuple(found[self._outgoing[name]] if needed else None for name, needed in wanted)


def _warn_of_defaults(forward: Any, backward: Any) -> None:
    """Integers are mostly the sizes of tiles, which the two may well choose apart."""
    for name, keyword in backward.keywords.items():
        ahead, back = forward.defaults.get(name), backward.defaults.get(name)
        is_shared = name in forward.keywords and name in forward.defaults and name in backward.defaults
        if is_shared and keyword.kind is not INTEGER and keyword.kind.passed(ahead) != keyword.kind.passed(back):
            told = f"backward: its default for {name} is {back!r}, and the forward function's is {ahead!r}"
            warnings.warn(f"{told}; a call that leaves {name} out may get wrong gradients", stacklevel=4)


def _results_of(result: Any) -> list[torch.Tensor]:
    return [] if result is None else [result] if isinstance(result, torch.Tensor) else list(result)


def _names(params: Sequence[Buffer | Var]) -> list[str]:
    return [param.name for param in params]


def _gradients_among(names: Sequence[str], values: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each name that means the gradient of one of `values`, with that value's name."""
    return ((name, of) for name in names for of in values if name in (prefix + of for prefix in _PREFIXES))
