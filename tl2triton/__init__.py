"""Compiles TileLang programs to Triton."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tl2triton import moved
from tl2triton.errors import CompileError, SanitizerError, SanitizerWarning, UnsupportedError
from tl2triton.version import __version__

if TYPE_CHECKING:
    from tl2triton import language
    from tl2triton.autotuner import autotune
    from tl2triton.backends.tile.plan_gemm import plan_gemm
    from tl2triton.compat import install
    from tl2triton.export.macro import export_macro
    from tl2triton.export.register_op import register_op
    from tl2triton.failures import FallbackWarning
    from tl2triton.runtime.jit import compile, jit, kernel, par_compile
    from tl2triton.runtime.kernel import Kernel

__all__ = [
    "CompileError",
    "FallbackWarning",
    "Kernel",
    "SanitizerError",
    "SanitizerWarning",
    "UnsupportedError",
    "__version__",
    "autotune",
    "compile",
    "export_macro",
    "install",
    "jit",
    "kernel",
    "language",
    "par_compile",
    "plan_gemm",
    "register_op",
]

moved.install()

# Importing torch and triton takes seconds, so these load on first use.
_HOMES = {
    **dict.fromkeys(("compile", "jit", "kernel", "par_compile"), "runtime.jit"),
    "FallbackWarning": "failures",
    "Kernel": "runtime.kernel",
    "autotune": "autotuner",
    "export_macro": "export.macro",
    "install": "compat",
    "plan_gemm": "backends.tile.plan_gemm",
    "register_op": "export.register_op",
}


def __getattr__(name: str) -> Any:
    if name == "language":
        return importlib.import_module(f"{__name__}.language")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
