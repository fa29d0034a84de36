"""The conformance runner's stages that need no GPU.

In all but "reference", a kernel call only allocates its outputs, large tensors are never computed, and result checks
are turned off, so that a test goes on to build its later kernels.
"""

from __future__ import annotations

import ast
import mmap
import os
import sys
from typing import Any

import numpy as np
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.conformance import loading
from tl2triton import reference
from tl2triton.autotuner import decorator, trials, tuner
from tl2triton.compat import cpu
from tl2triton.profiler import bench, compare, profiler
from tl2triton.runtime.kernel import OBSERVERS, Kernel

LARGE = 1 << 17
"""The most elements that an operation is really computed for."""


def untouched(like: torch.Tensor) -> torch.Tensor:
    """A tensor of zeros on fresh pages, which cost nothing until they are used."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = torch.frombuffer(mmap.mmap(-1, like.untyped_storage().nbytes() + 64, flags), dtype=torch.uint8)
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(memory.untyped_storage(), 0, like.shape, like.stride())


def _is_large(values: Any) -> bool:
    return any(isinstance(value, torch.Tensor) and value.numel() > LARGE for value in tree_leaves(values))


def _shape_only(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class SkipLarge(TorchDispatchMode):
    """Gives an operation on large tensors a result of the right shape, without computing it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        blank = "empty" in op.__name__  # Stands for an output, whose values a test may use as indices.
        makes = blank or "device" in kwargs
        if not makes and all(type(arg) is torch.Tensor and arg.numel() <= LARGE for arg in args):
            return op(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or not (makes or _is_large((args, kwargs))):
            return op(*args, **kwargs)
        if op._schema.is_mutable and len(op._schema.returns) == 1:
            return kwargs.get("out", args[0])
        try:
            shapes, options = tree_map_only(torch.Tensor, _shape_only, (args, kwargs))
            result = op(*shapes, **{**options, **({"device": torch.device("meta")} if makes else {})})
        except Exception:  # The shape depends on the values, or the arguments are wrong.
            return op(*args, **kwargs)
        return (
            tree_map_only(torch.Tensor, untouched, result)
            if blank or _is_large((args, result))
            else op(*args, **kwargs)
        )


class _WithoutChecks(ast.NodeTransformer):
    """Evaluates what an `assert` tests, since that may call a kernel, and ignores the answer."""

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.copy_location(ast.Expr(node.test), node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        failure = node.exc and ast.unparse(node.exc).startswith("AssertionError")
        return ast.copy_location(ast.Pass(), node) if failure else node


def _turn_checks_off() -> None:
    def agree(*args: Any, **kwargs: Any) -> bool:
        return True

    loading.rewrite(_WithoutChecks().visit)
    torch.testing.assert_close = torch.allclose = torch.equal = agree
    np.testing.assert_allclose = np.testing.assert_array_equal = agree
    for function in (compare.torch_assert_close, profiler.Profiler.assert_consistent):
        function.__code__ = agree.__code__  # Other modules already hold these functions.
    bench.do_bench.__code__ = (lambda fn, *args, **kwargs: (fn(), 1.0)[1]).__code__
    triton.runtime.JITFunction.run = triton.runtime.Autotuner.run = agree
    torch.compile = lambda function=None, **options: function or (lambda function: function)


def disguise_devices() -> None:
    """Tells the suite's own code that each tensor is on a GPU, since some of it insists."""
    real, gpu = torch.Tensor.device.__get__, torch.device("cuda", 0)

    def device(tensor: torch.Tensor) -> torch.device:
        caller = sys._getframe(1).f_code.co_filename
        return gpu if caller.startswith(os.getcwd() + os.sep) and "site-packages" not in caller else real(tensor)

    torch.Tensor.device = property(device)


def _sampling(tune: Any) -> Any:
    """A search over only the first, middle and last configurations."""

    def sample(make: Any, configs: Any, *args: Any) -> Any:
        return tune(make, [configs[n] for n in sorted({0, len(configs) // 2, len(configs) - 1})], *args)

    return sample


def activate(stage: str) -> None:
    def translate(kernel: Kernel) -> None:
        if stage == "lower":
            kernel.get_kernel_source(target=cpu.TARGET)
        elif stage == "compile":
            kernel.build(cpu.TARGET)

    def call(kernel: Kernel, *args: Any, **named: Any) -> Any:
        arguments = kernel.arguments(*kernel.positional(args, named))
        outputs = [arguments[position] for position in kernel.out_idx]
        if stage == "reference":
            from tl2triton.runtime.sanitize import call_triton

            reference.evaluate(kernel.program, arguments, triton_caller=call_triton)
        else:
            for output in outputs:
                if output.numel() <= LARGE:
                    output.untyped_storage().fill_(0)
        return outputs[0] if len(outputs) == 1 else outputs or None

    Kernel.__call__ = Kernel.launch = call
    OBSERVERS.append(translate)
    trials.precompile = translate
    tuner.tune = decorator.tune = _sampling(tuner.tune)
    if stage in ("build", "reference"):
        Kernel.get_kernel_source = lambda kernel, *args, **kwargs: f"# {kernel.program.name} was not lowered"
    if stage != "reference":
        _turn_checks_off()
        SkipLarge().__enter__()
