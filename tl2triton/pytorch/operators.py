"""Kernels as PyTorch operators. Schemas, mutation and output shapes come from the IR.

The operators are opaque, because `torch.compile` can drop a Triton launch that takes host-side descriptors.
"""

from __future__ import annotations

import functools
import keyword
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tl2triton.codegen.launcher.call import Call
from tl2triton.codegen.launcher.function import indented
from tl2triton.codegen.module import HELPERS
from tl2triton.codegen.names import Names
from tl2triton.frontend import PrimFunc
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Buffer, Var
from tl2triton.pytorch.handles import TRACED, owner_of
from tl2triton.runtime.kernel import Kernel

_GRADIENT_PREFIXES = ("d", "d_", "grad_")
_OPERATORS: dict[str, Any] = {}
_LOCK = threading.Lock()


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
    made = _define(name, kernel)
    if gradients:
        made.register_autograd(gradients.backward, setup_context=gradients.save)
    return made


def traced_call(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    """What a call of a kernel, or of a decorated function, is while `torch.compile` traces it."""
    if not any(isinstance(arg, torch.Tensor) for arg in (*args, *kwargs.values())):
        made = _made_by(handle, *[_fixed(arg) for arg in args], **{name: _fixed(arg) for name, arg in kwargs.items()})
        if made:
            return functools.partial(traced_call, made)
    return _launch(handle, *args, **kwargs)


def _fixed(value: Any) -> Any:
    """A factory's argument as a constant; the graph is compiled again when it changes."""
    return guard_scalar(value) if type(value) in (int, float) else value


@torch.compiler.assume_constant_result
def _made_by(handle: str, /, *args: Any, **kwargs: Any) -> str:
    """The handle of the kernel that a factory's call returns, which the factory keeps. Empty for any other call."""
    kernel, arguments = _resolved(handle, args, kwargs)
    return kernel.handle if arguments is None else ""


@torch.compiler.allow_in_graph
def _launch(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    kernel, arguments = _resolved(handle, args, kwargs)
    if arguments is None:
        raise TypeError(f"build {kernel.program.name} outside torch.compile: its factory is given a tensor")
    # As in eager mode, a plain call records nothing for autograd. Detaching would hide a view's base from Inductor.
    with torch.no_grad():
        result = operator_of(kernel)(*arguments)
    return list(result) if isinstance(result, tuple) else result


def _resolved(handle: str, args: Any, kwargs: Any) -> tuple[Kernel, Sequence[Any] | None]:
    owner = owner_of(handle)
    if isinstance(owner, Kernel):
        return owner, owner.positional(args, kwargs)
    before = TRACED.set(True)
    try:
        return owner.resolve(*args, **kwargs)
    finally:
        TRACED.reset(before)


def operator_of(kernel: Kernel) -> Any:
    """The operator that stands for a kernel in compiled graphs. Those are cached by name, so it has a digest."""
    digest = kernel.fingerprint[:16] + "_tuned" * kernel.tune
    with _LOCK:
        if digest not in _OPERATORS:
            name = Names().fresh(kernel.program.name, jit=True).strip("_")
            _OPERATORS[digest] = _define(f"tl2triton::{name}_{digest}", kernel)
        return _OPERATORS[digest]


def results_of(result: Any) -> list[torch.Tensor]:
    return [] if result is None else [result] if isinstance(result, torch.Tensor) else list(result)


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


def _call_of(kernel: Kernel) -> Call:
    names = Names()
    helpers = {name: names.fresh(f"_{name}") for name in HELPERS}
    return Call(kernel.program, kernel.out_idx, names, helpers.__getitem__)


def _define(name: str, kernel: Kernel) -> Any:
    call = _call_of(kernel)
    names = Names()
    params = {names.fresh(param.name, jit=True): param for param in call.inputs}
    declared = ", ".join(f"{_schema_type(call, param)} {name}" for name, param in params.items())
    returned = ", ".join(["Tensor"] * len(call.outputs))
    schema = f"({declared}) -> {returned if len(call.outputs) == 1 else f'({returned})'}"

    def run(*args: Any) -> Any:
        return _as_returned(kernel(*args))

    mutated = [name for name, param in params.items() if param in call.written]
    operator = torch.library.custom_op(name, run, mutates_args=mutated, schema=schema)
    allocate = _allocator(call)
    operator.register_fake(lambda *args: _as_returned(allocate(*args)))
    return operator


def _as_returned(result: Any) -> Any:
    return tuple(result) if isinstance(result, list) else result


def _schema_type(call: Call, param: Buffer | Var) -> str:
    if isinstance(param, Var) and param not in call.program.pointers:
        return "float" if param.dtype.is_float else "bool" if param.dtype is BOOL else "SymInt"
    alias = f"(a{call.inputs.index(param)}!)" if param in call.written else ""
    return f"Tensor{alias}{'' if param in call.required else '?'}"


def _allocator(call: Call) -> Callable[..., Any]:
    """The launcher's own lines that size and allocate the outputs; they work on symbolic sizes too."""
    body = [call.find_device(checked=True), *call.solve_sizes(checked=True), *call.allocate(call.outputs)]
    head = f"def allocate({', '.join(call.name[param] for param in call.inputs)}):"
    scope = {"torch": torch, **{call.helper(name): helper for name, helper in HELPERS.items()}}
    exec("\n".join([head, *indented([*body, f"return {call.result}"])]), scope)
    return scope["allocate"]


class _Gradients:
    """Joins a forward and a backward kernel by the names of their parameters."""

    def __init__(self, forward: Kernel, backward: Kernel) -> None:
        ahead, back = _call_of(forward), _call_of(backward)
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
        values = dict(zip((*self._inputs, *self._outputs), (*inputs, *results_of(output)), strict=True))
        ctx.mark_non_differentiable(*(values[name] for name in self._outputs if name not in self._incoming.values()))
        ctx.scalars = {name: values[name] for name in self._kept if not isinstance(values[name], torch.Tensor)}
        ctx.save_for_backward(*(values[name] for name in self._kept if name not in ctx.scalars))

    def backward(self, ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = zip((name for name in self._kept if name not in ctx.scalars), ctx.saved_tensors, strict=True)
        given = {name: gradients[self._outputs.index(of)].contiguous() for name, of in self._incoming.items()}
        values = {**ctx.scalars, **dict(saved), **given}
        results = results_of(operator_of(self._kernel)(*(values[name] for name in self._takes)))
        found = dict(zip(self._gives, results, strict=True))
        return tuple(found[self._outgoing[name]] if name in self._outgoing else None for name in self._inputs)


def _names(params: Sequence[Buffer | Var]) -> list[str]:
    return [param.name for param in params]


def _gradients_among(names: Sequence[str], values: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each name that means the gradient of one of `values`, with that value's name."""
    return ((name, of) for name in names for of in values if name in (prefix + of for prefix in _GRADIENT_PREFIXES))
