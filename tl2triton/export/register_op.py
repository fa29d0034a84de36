"""A kernel or a jit function as a named PyTorch operator, with a second one for its gradients."""

from __future__ import annotations

import functools
import keyword
from collections.abc import Mapping, Sequence
from typing import Any

from tl2triton.autotuner.decorator import TunedFunction
from tl2triton.export.family import Family
from tl2triton.export.gradients import Gradients
from tl2triton.export.keywords import Keyword
from tl2triton.frontend import PrimFunc
from tl2triton.ir.expr import Buffer, Var
from tl2triton.pytorch.autocast import register_autocast
from tl2triton.pytorch.operators import define_as
from tl2triton.pytorch.shapes import allocator, call_of
from tl2triton.runtime.jit import JitFunction
from tl2triton.runtime.kernel import Kernel


def register_op(name: str, kernel: Any, backward: Any = None) -> Any:
    """Registers the PyTorch operator `name`, written `"library::operator"`, and returns it.

    `kernel` is a kernel, a factory or an eager-style function, which may be autotuned. A function's build-time
    parameters become keywords of the operator, but for those that `functools.partial` fixes. One that is a size of an
    input is read from that tensor. Under autocast, floating inputs take the types that the program declares.

    `backward` is another such, whose parameters are matched by name. It takes any of the forward kernel's inputs,
    outputs and keywords, and `dY`, `d_Y` or `grad_Y` for the gradient of an output `Y`. It allocates `dX` for each
    input `X` that has a gradient; its other outputs are dropped. An output whose gradient it does not take is not
    differentiable. See [Operators and autograd](interop.md#operators-and-autograd).
    """
    library, _, operator = name.partition("::") if isinstance(name, str) else ("", "", "")
    if not (library.isidentifier() and operator.isidentifier() and name.isascii()) or keyword.iskeyword(operator):
        raise ValueError(f"name: expected the form 'library::operator', got {name!r}")
    ahead = _callee("kernel", kernel, {})
    back = None if backward is None else _callee("backward", backward, ahead.fixed)
    gradients = back and Gradients(ahead, back)
    made = _defined(name, ahead)
    register_autocast(name, made, ahead.call, ahead.inputs)
    if back and gradients:
        # A cached graph names this operator, and a process that loads it has only registered the forward one.
        derivative = _defined(f"tl2triton::backward_{len(library)}_{library}_{operator}", back)
        made.register_autograd(functools.partial(gradients.backward, derivative), setup_context=gradients.save)
    return made


class _Single:
    """One kernel, with the members that a `Family` without keywords needs."""

    keywords: Mapping[str, Keyword] = {}
    defaults: Mapping[str, Any] = {}
    fixed: Mapping[str, Any] = {}
    types: Sequence[str] = ()

    def __init__(self, kernel: Kernel) -> None:
        self.call = call_of(kernel.program, kernel.out_idx)
        self.run, self.allocate = kernel.run, allocator(self.call)

    def values(self, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def inputs(self, *args: Any) -> list[Buffer | Var]:
        return self.call.inputs


def _callee(what: str, value: Any, shared: Mapping[str, Any]) -> Family | _Single:
    """`shared` fixes the parameters that have its names, unless `value` does."""
    function, fixed = value, {}
    if isinstance(value, functools.partial) and isinstance(value.func, JitFunction | TunedFunction):
        if value.args:
            raise TypeError(f"{what}: give functools.partial its values by name")
        function, fixed = value.func, value.keywords
    if isinstance(function, JitFunction | TunedFunction):
        own = getattr(function, "jit_impl", function).signature.parameters
        return Family(function, {name: shared[name] for name in own if name in shared} | fixed, what)
    if isinstance(value, PrimFunc | Kernel):
        return _Single(value if isinstance(value, Kernel) else Kernel(value))
    raise TypeError(f"{what}: expected a tl2triton kernel or jit function, got {type(value).__name__}")


def _defined(name: str, callee: Family | _Single) -> Any:
    return define_as(name, callee.call, callee.run, callee.allocate, callee.types, callee.keywords)
