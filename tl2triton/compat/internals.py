"""Names of TVM's and TileLang's own compiler: they import, so that a file loads, and refuse to be used."""

from __future__ import annotations

import linecache
import sys
from typing import Any, NoReturn

from tl2triton.errors import Location, UnsupportedError
from tl2triton.interning import interned

_LOOK = "see what a kernel became with kernel.get_kernel_source() or kernel.explain()"
_COMPILER = "belongs to TileLang's TVM and CUDA C compiler, which tl2triton replaces", _LOOK
_REASONS = {
    ("works on TVM's IR, which tl2triton does not build", "TL2TRITON_DUMP=DIR writes the IR after each pass"): """
        analysis cpu.transform cuda.pipeline cuda.transform engine.phase engine.semantic_check errors instrumentation ir
        testing.ir tools.lower_trace tools.pass_timing tools.pass_visualizer transform utils.pass_diff
        utils.pass_diff_hook utils.language utils.side_effect
    """,
    ("analyses or schedules TVM's tensor expressions", "take hints from a template, such as MatmulTemplate"): "carver",
    ("edits the C text that TileLang generates, and tl2triton generates Triton", _LOOK): """
        engine.callback register_c_postproc register_cuda_postproc register_hip_postproc engine.register_c_postproc
        engine.register_cuda_postproc engine.register_hip_postproc tools.cuda
    """,
    ("builds, keeps or loads shared libraries, and tl2triton has none", "kernel.export_sources() writes a module"): """
        autotuner.grouped_compile cache contrib.cc contrib.msvc get_runtime_library_dirs jit.abi jit.adapter libinfo
        prepend_dll_search_path runtime_library_dirs
    """,
    ("is for a device that Triton does not compile for", "use an NVIDIA or AMD GPU"): """
        ascend carver.arch.METAL carver.arch.driver carver.arch.metal contrib.bisheng contrib.pto_toolchain
        contrib.ptodsl metal profiler.msprof webgpu
    """,
    ("needs the tensor cores of a GPU newer than Hopper", "write the product with T.gemm"): """
        cuda.intrinsics.layout.mma_sm100_layout cuda.intrinsics.macro.mma_sm120_macro_generator
        cuda.intrinsics.macro.tcgen05_macro_generator
    """,
}
_BY_PATH = {f"tilelang.{path}": why for why, paths in _REASONS.items() for path in paths.split()}


def _why(path: str) -> tuple[str, str]:
    """The reason and the way out, from the innermost module that has one."""
    return _BY_PATH.get(path) or _why(path.rpartition(".")[0]) if path else _COMPILER


class _Internal(type):
    """A class, so that it may stand in an annotation or a list of bases."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return placeholder(f"{cls.__qualname__}.{name}")

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        frame = sys._getframe(1)
        file, line = frame.f_code.co_filename, frame.f_lineno
        name = next(base for base in reversed(cls.__mro__) if isinstance(base, _Internal)).__qualname__
        reason, hint = _why(name)
        raise UnsupportedError(f"{name} {reason}", Location(file, line, linecache.getline(file, line).strip()), hint)

    __call__ = __getitem__ = __iter__ = __bool__ = __instancecheck__ = _refuse


@interned
def placeholder(path: str) -> type:
    return _Internal(path.rpartition(".")[2], (), {"__qualname__": path})
