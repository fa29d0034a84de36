"""TileLang's other ways from a prim_func to something callable: `JITKernel(...)`, and `lower` with `Profiler`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tl2triton import profiler
from tl2triton.runtime import jit
from tl2triton.runtime.kernel import Kernel


class _KernelClass(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Kernel:
        return jit.compile(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Kernel)

    def __getitem__(cls, parameters: Any) -> type:
        return cls


class JITKernel(metaclass=_KernelClass):
    """Takes the arguments of `compile`. Every kernel is an instance."""

    @classmethod
    def from_tilelang_function(cls, tilelang_func: Any, **kwargs: Any) -> Kernel:
        return jit.compile(tilelang_func, **kwargs)


@dataclass(frozen=True)
class CompiledArtifact:
    """What `lower` gives. Early programs unpack it as `mod, params`."""

    kernel: Kernel

    def __iter__(self) -> Iterator[Any]:
        return iter((self, self.params))

    @property
    def params(self) -> list[profiler.KernelParam]:
        return self.kernel.params

    @property
    def imported_modules(self) -> list[CompiledArtifact]:
        return [self]

    def get_source(self) -> str:
        return self.kernel.get_kernel_source()

    kernel_source = property(get_source)


def lower(func_or_mod: Any, target: Any = None, *args: Any, **kwargs: Any) -> CompiledArtifact:
    """Translates a prim_func. The options for host code and for TVM's passes have no effect."""
    kernel = jit.compile(func_or_mod, target=target)
    kernel.lowered()
    return CompiledArtifact(kernel)


class Profiler(profiler.Profiler):
    """Also takes `(mod, params, result_idx, supply_type)`, where `mod` comes from `lower`."""

    def __init__(self, mod: Any, *args: Any, **kwargs: Any) -> None:
        def early(params: Any, result_idx: Any, supply_type: Any = profiler.TensorSupplyType.Normal) -> Any:
            return jit.compile(mod.kernel.prim_func, result_idx), supply_type

        if isinstance(mod, CompiledArtifact):
            super().__init__(*early(*args, **kwargs))
        else:
            super().__init__(mod, *args, **kwargs)

    def get_kernel_source(self) -> str:
        return self.func.get_kernel_source()
