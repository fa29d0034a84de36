"""The members of TileLang's kernel objects, for programs written against it."""

from __future__ import annotations

import abc
import inspect
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tl2triton.runtime import compile_flags, standalone
from tl2triton.runtime.artifact import CompiledArtifact
from tl2triton.runtime.pass_configs import COMPILE_FLAGS

if TYPE_CHECKING:
    from tl2triton.ir.program import Program
    from tl2triton.runtime.variant import Build

TUNED = "__tune_params"
"""The keyword under which TileLang's tuners give a jit function more keywords."""


def _write(path: str | os.PathLike[str], text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def default_target() -> Any:
    """`TILELANG_DEFAULT_TARGET`: a name, or a dict in JSON."""
    given = os.environ.get("TILELANG_DEFAULT_TARGET", "").strip() or "auto"
    try:
        return json.loads(given) if given.startswith("{") else given
    except ValueError as error:
        raise ValueError(f"TILELANG_DEFAULT_TARGET is no JSON object: {error}") from None


def write_debug_files(kernel: Any, folder: str | os.PathLike[str], name: str) -> None:
    """What `debug_root_path` asks for: the program, and the module made of it."""
    _write(Path(folder, f"tilelang_jit_program_{name}.py"), str(kernel.prim_func))
    _write(Path(folder, f"tilelang_jit_kernel_{name}.py"), kernel.get_kernel_source())


@dataclass(frozen=True)
class ResourceUsage:
    """What each thread of one `T.Kernel` takes. Spills are counted in 32-bit words."""

    n_regs: int
    n_spills: int
    scratch_bytes: int
    n_max_threads: int
    extra: dict[str, str] = field(default_factory=dict)


class TileLangMembers(abc.ABC):
    """One module holds the kernels and their launcher, so it is both the kernel source and the host source."""

    program: Program
    out_idx: list[int]
    pass_configs: dict[Any, Any]
    execution_backend = "triton"
    target_host = None
    verbose = False
    latency: float | None = None
    config: dict[str, Any] | None = None
    ref_latency: float | None = None

    @abc.abstractmethod
    def get_kernel_source(self, kernel_only: bool = True) -> str: ...

    @abc.abstractmethod
    def build(self, target: Any = None) -> Build: ...

    # Running

    @property
    def adapter(self) -> Any:
        return self

    torch_function = func = adapter

    @property
    def result_idx(self) -> list[int]:
        return self.out_idx

    @staticmethod
    def get_current_device_functor() -> Callable[[], torch.device]:
        has_gpu = torch.cuda.is_available()
        return lambda: torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")

    @staticmethod
    def get_current_stream_functor(device: torch.device | None = None) -> Callable[[], int]:
        """The function gives the raw handle of the current stream, or 0 on the CPU."""
        on_gpu = torch.cuda.is_available() and (device is None or device.type == "cuda")
        return lambda: torch.cuda.current_stream(device).cuda_stream if on_gpu else 0

    @property
    def params(self) -> list[Any]:
        from tl2triton.profiler.params import kernel_params

        return kernel_params(self.program)

    def get_profiler(self, tensor_supply_type: Any = None) -> Any:
        """TileLang's profiler, which checks and times the kernel on generated inputs."""
        from tl2triton.profiler import Profiler

        return Profiler(self, tensor_supply_type)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return self.get_profiler().run_once(func)

    def update_tuner_result(self, latency: float, config: dict[str, Any], ref_latency: float | None) -> Any:
        self.latency, self.config, self.ref_latency = latency, config, ref_latency
        return self

    def get_tuner_result(self) -> dict[str, Any]:
        if self.latency is None:
            raise ValueError(f"{self.program.name} did not come from the autotuner")
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    # Source

    @property
    def artifact(self) -> CompiledArtifact:
        return CompiledArtifact(self)

    @property
    def compile_flags(self) -> list[str] | None:
        return compile_flags.split(self.pass_configs.get(COMPILE_FLAGS)) or None

    def get_host_source(self) -> str:
        return self.get_kernel_source()

    @property
    def kernel_source(self) -> str:
        return self.get_kernel_source()

    host_source = kernel_source

    def show_source(self, which: str = "kernel") -> None:
        print(self.get_kernel_source())

    def export_sources(self, kernel_path: str | None = None, host_path: str | None = None) -> None:
        if not (kernel_path or host_path):
            raise ValueError("export_sources needs kernel_path or host_path")
        for path in filter(None, (kernel_path, host_path)):
            _write(path, standalone.source_of(self))

    def print_source_code(self, which: str = "kernel", file: str | None = None) -> None:
        self.export_sources(file) if file else self.show_source(which)

    def export_library(self, kernel_file: str) -> None:
        """Refused: there is no shared library."""
        raise NotImplementedError("there is no shared library; export_sources() writes a module that runs on its own")

    # Machine code

    def _get_ptx(self, verbose: bool | None = None) -> str:
        return self.build().assembly

    def show_ptx(self) -> None:
        print(self._get_ptx())

    def export_ptx(self, path: str) -> None:
        _write(path, self._get_ptx())

    def _get_sass(self, verbose: bool | None = None) -> str:
        return self.build().sass

    def show_sass(self) -> None:
        print(self._get_sass())

    def export_sass(self, path: str) -> None:
        _write(path, self._get_sass())

    @property
    def n_regs(self) -> int:
        return self.build().registers

    @property
    def n_spills(self) -> int:
        return self.build().spills // 4

    @property
    def n_max_threads(self) -> int:
        """A binary is built for one size of block."""
        return max((usage.n_max_threads for usage in self.resource_usage.values()), default=0)

    @property
    def resource_usage(self) -> dict[str, ResourceUsage]:
        """By the name of each kernel's function."""
        usage = {}
        for binary in self.build().kernels:
            code, threads = binary.code, binary.code.warps * binary.request.target.warp_size
            usage[binary.name] = ResourceUsage(code.registers, code.spilled_bytes // 4, code.spilled_bytes, threads)
        return usage


class _Setting:
    """Reads the decorator's argument of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, function: Any, owner: type | None = None) -> Any:
        return self if function is None else function.settings.get(self._name)


class TileLangJitMembers(abc.ABC):
    """Those of TileLang's decorated functions."""

    func: Callable[..., Any]
    settings: Mapping[str, Any]
    execution_backend = _Setting()
    target = _Setting()
    target_host = _Setting()
    verbose = _Setting()
    debug_root_path = _Setting()
    compile_flags = _Setting()

    @property
    @abc.abstractmethod
    def mode(self) -> str:
        """A factory's is "lazy", and an eager-style function's "eager". It is "auto" until a call shows which."""

    @abc.abstractmethod
    def compile(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def initialize_jit_mode(self, /, *args: Any, **kwargs: Any) -> str:
        """The mode, found by building the program for these arguments if it is not yet known."""
        if self.mode == "auto":
            self.compile(*args, **kwargs)
        return self.mode

    def parse_cache_key(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        tuned = kwargs.pop(TUNED, {})
        return args, *(tuple(sorted(named.items())) for named in (kwargs, tuned))

    def is_lazy_mode(self) -> bool:
        return self.mode == "lazy"

    @property
    def func_source(self) -> str:
        return inspect.getsource(self.func)
