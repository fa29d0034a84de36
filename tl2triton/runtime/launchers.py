"""The ways to start a kernel: in the interpreter, through Triton's launcher, or straight through the CUDA driver."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from tl2triton.codegen.launcher.helpers import Address
from tl2triton.errors import UnsupportedError
from tl2triton.failures import logger
from tl2triton.hardware import device as hardware
from tl2triton.interpreter.triton import interpret
from tl2triton.lir.nodes import DescriptorArg, LoweredKernel
from tl2triton.runtime import cuda
from tl2triton.runtime.dispatch import Launcher
from tl2triton.runtime.variant import argument_type
from tl2triton.toolchain import compiler
from tl2triton.toolchain.ptxas import Miscompiled


class _WithDescriptorObjects:
    def describer(self, arg: DescriptorArg) -> Callable[..., tuple[Any, ...]]:
        dtype, block = getattr(torch, arg.dtype.name), list(arg.block)
        kind = (
            TensorDescriptor
            if arg.swizzle is None
            else partial(GluonDescriptor, layout=NVMMASharedLayout(**arg.layout))
        )
        return lambda address, shape, strides: (kind(Address(address, dtype), [*shape], [*strides], block),)


class Interpreted(_WithDescriptorObjects):
    def __init__(self, kernel: LoweredKernel, function: Any) -> None:
        self._kernel, self._function = kernel, function
        self._types = [argument_type(arg) for arg in kernel.args]

    def launch(self, x: int, y: int, z: int, /, *args: Any) -> None:
        interpret(self._function, (x, y, z), *args, types=self._types, cooperative=self._kernel.cooperative)


class Plain(_WithDescriptorObjects):
    """Triton's own launch of a compiled kernel. It serves any GPU and any release, and tells Triton's hooks."""

    def __init__(self, binary: compiler.Binary, device: torch.device) -> None:
        self._compiled, self._device = compiler.compile_plainly(binary.request), device
        self._needs_memory = bool(binary.metadata.global_scratch_size)
        self._needs_context = bool(binary.metadata.tensordesc_meta) and binary.request.target.backend == "cuda"

    def launch(self, x: int, y: int, z: int, /, *args: Any) -> None:
        with torch.cuda.device(self._device):
            if self._needs_context:
                cuda.ensure_context(self._device.index)
            start = self._compiled[x, y, z]
            if self._needs_memory:
                # Triton keeps its allocator in a context variable, so in a copy the user's stays as it was.
                context = contextvars.copy_context()
                context.run(triton.set_allocator, self._allocate)
                context.run(start, *args)
            else:
                start(*args)

    def _allocate(self, size: int, alignment: int, stream: int | None) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)


def why_not_direct(kernel: LoweredKernel, binary: compiler.Binary) -> str | None:
    """Why a kernel needs Triton's launcher, and so a C compiler, if it does."""
    if reason := compiler.why_plain():
        return reason
    if binary.request.target.backend != "cuda":
        return "the GPU is AMD's"
    return None if cuda.can_launch(kernel, binary) else "it has a parameter that only Triton can pass"


def on_gpu(kernel: LoweredKernel, binary: compiler.Binary, device: torch.device) -> Launcher:
    reason = why_not_direct(kernel, binary) or ("libcuda cannot be loaded" if hardware.cuda_driver() is None else None)
    if reason is None:
        return cuda.Direct(kernel, binary, device.index)
    logger.info("fallback: %s takes Triton's launcher, which may run a C compiler, since %s", binary.name, reason)
    try:
        return Plain(binary, device)
    except Miscompiled as error:
        raise refusal(kernel, error) from error


def refusal(kernel: LoweredKernel, error: Miscompiled) -> UnsupportedError:
    message = f"the kernel needs Triton's own launcher, as it does under a profiler's hooks, and {error}"
    return UnsupportedError(message, kernel.source.loc, error.hint)
