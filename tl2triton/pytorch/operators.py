"""Kernels as PyTorch operators. Schemas, mutation and output shapes come from the IR.

The operators are opaque, because `torch.compile` can drop a Triton launch that takes host-side descriptors.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tl2triton.codegen.launcher.call import Call
from tl2triton.codegen.names import Names
from tl2triton.ir.program import Program
from tl2triton.pytorch import saved
from tl2triton.pytorch.handles import TRACED, owner_of
from tl2triton.pytorch.shapes import allocator, as_returned, call_of, schema_result, schema_type

_OPERATORS: dict[str, Any] = {}
_LOCK = threading.Lock()


class Runnable(Protocol):
    """What an operator needs of a kernel."""

    program: Program
    out_idx: list[int]
    tune: bool
    handle: str

    @property
    def fingerprint(self) -> str: ...

    @property
    def lasting_fingerprint(self) -> str: ...

    def run(self, *args: Any) -> Any: ...


def traced_call(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    """What a call of a kernel, or of a decorated function, is while `torch.compile` or `torch.export` traces it."""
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
    # An export defines it too, since the graphs that release 0.1.0 exported name it.
    operator = operator_of(kernel)
    if torch.compiler.is_exporting():
        result = saved.call(kernel, arguments)
    else:
        # As in eager mode, a plain call records nothing for autograd. Detaching would hide a view's base from Inductor.
        with torch.no_grad():
            result = operator(*arguments)
    return list(result) if isinstance(result, tuple) else result


def _resolved(handle: str, args: Any, kwargs: Any) -> tuple[Runnable, Sequence[Any] | None]:
    before = TRACED.set(True)
    try:
        return owner_of(handle).resolve(*args, **kwargs)
    finally:
        TRACED.reset(before)


def operator_of(kernel: Runnable) -> Any:
    """The operator that stands for a kernel in compiled graphs. Those are cached by name, so it has a digest."""
    digest, stored = (text[:16] + "_tuned" * kernel.tune for text in (kernel.fingerprint, kernel.lasting_fingerprint))
    with _LOCK:
        if digest not in _OPERATORS:
            name = Names().fresh(kernel.program.name, jit=True).strip("_")
            _OPERATORS[digest] = define(f"tl2triton::{name}_{digest}", kernel)
            if stored not in _OPERATORS:
                # For graphs that release 0.1.0 exported. A kernel that has this name by right takes it over.
                define(f"tl2triton::{name}_{stored}", kernel)
        return _OPERATORS[digest]


def define(name: str, kernel: Runnable) -> Any:
    """Registers an operator that calls a kernel."""
    call = call_of(kernel.program, kernel.out_idx)
    return define_as(name, call, kernel.run, allocator(call))


def define_as(
    name: str,
    call: Call,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    types: Sequence[str] = (),
    keywords: Mapping[str, Any] | None = None,
) -> Any:
    """Registers an operator with the inputs and outputs of `call`, and then keywords, declared by their `str`."""
    names, keywords = Names(), keywords or {}
    # A saved graph gives each argument by name, so a tensor must not have a keyword's.
    for keyword in keywords:
        names.fresh(keyword, jit=True)
    params = {names.fresh(param.name, jit=True): param for param in call.inputs}
    types = types or [f"{schema_type(call, param)} {{}}" for param in call.inputs]
    declared = [*map(str.format, types, params), *["*"] * bool(keywords), *map(str, keywords.values())]
    operator = torch.library.custom_op(
        name,
        lambda *args, **named: as_returned(run(*args, **named)),
        mutates_args=[name for name, param in params.items() if param in call.written],
        schema=f"({', '.join(declared)}) -> {schema_result(len(call.outputs))}",
    )
    operator.register_fake(lambda *args, **named: as_returned(allocate(*args, **named)))
    return operator
