"""TileLang's other ways from a prim_func to something callable: `JITKernel(...)`, and `lower` with `Profiler`."""

from __future__ import annotations

from typing import Any

from tl2triton import profiler
from tl2triton.compat.contexts import PassContext
from tl2triton.compat.modules import function_of
from tl2triton.compat.targets import Target
from tl2triton.runtime import jit
from tl2triton.runtime.artifact import CompiledArtifact
from tl2triton.runtime.kernel import Kernel

is_nvrtc_available = True
"""Programs ask before they pass `execution_backend="nvrtc"`, which is accepted."""


class _KernelClass(type):
    def __call__(cls, *args: Any, from_database: bool = False, **kwargs: Any) -> Kernel:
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

    @classmethod
    def from_database(
        cls,
        func: Any,
        host_kernel_source: Any = None,
        device_kernel_source: Any = None,
        kernel_lib_path: Any = None,
        params: Any = None,
        target: Any = None,
        target_host: Any = None,
        out_idx: Any = None,
        execution_backend: Any = None,
        pass_configs: Any = None,
        compile_flags: Any = None,
    ) -> Kernel:
        """Compiles `func` again, or finds it in the cache. The sources and the library are not read."""
        return jit.compile(func, out_idx, target=target, pass_configs=pass_configs, compile_flags=compile_flags)


def lower(func_or_mod: Any, target: Any = None, *args: Any, **kwargs: Any) -> CompiledArtifact:
    """Translates a prim_func, under the current `Target` and `PassContext`. Options for host code have no effect."""
    target = Target.current() or target if target in (None, "auto") else target
    kernel = jit.compile(function_of(func_or_mod), target=target, pass_configs=PassContext.current().config)
    kernel.lowered()
    return kernel.artifact


class Profiler(profiler.Profiler):
    """Also takes `(mod, params, result_idx, supply_type)`, where `mod` comes from `lower`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        def early(mod: Any, params: Any, result_idx: Any, supply_type: Any = profiler.TensorSupplyType.Normal) -> Any:
            return Kernel(mod.kernel.prim_func, result_idx, pass_configs=mod.kernel.pass_configs), supply_type

        if args and isinstance(args[0], CompiledArtifact):
            super().__init__(*early(*args, **kwargs))
        else:
            super().__init__(*args, **kwargs)

    def get_kernel_source(self) -> str:
        return self.func.get_kernel_source()
