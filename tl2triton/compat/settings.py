"""TileLang's cache controls and `env`, acting on tl2triton's store."""

from __future__ import annotations

import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tl2triton.cache import store
from tl2triton.compat import toolkits
from tl2triton.runtime.tilelang_api import default_target

enable_cache, disable_cache, is_cache_enabled, clear_cache = store.enable, store.disable, store.is_enabled, store.clear
logger = logging.getLogger("tl2triton")

_DEFAULTS: dict[str, Any] = {
    "TILELANG_AUTO_TUNING_CPU_UTILITIES": "0.9",
    **dict.fromkeys(("TILELANG_AUTO_TUNING_CPU_COUNTS", "TILELANG_AUTO_TUNING_MAX_CPU_COUNT"), "-1"),
    **dict.fromkeys(("TILELANG_DEFAULT_TARGET", "TILELANG_EXECUTION_BACKEND"), "auto"),
    **dict.fromkeys(("TILELANG_CLEANUP_TEMP_FILES", "TILELANG_ENABLE_IR_SPAN"), "1"),
    **dict.fromkeys(
        """
        SKIP_LOADING_TILELANG_SO TILELANG_ASCEND_PROFILE TILELANG_AUTO_TUNING_DISABLE_CACHE TILELANG_DISABLE_CACHE
        TILELANG_HIP_SAVE_TEMP_FILES TILELANG_JIT_DIAGNOSTICS TILELANG_KERNEL_CACHE_USE_LIB_STAMP TILELANG_PASS_DIFF
        TILELANG_PASS_PROFILE TILELANG_PASS_PROFILE_THRESHOLD_MS TILELANG_PRINT_ON_COMPILATION TILELANG_VERBOSE
        TL_LOWER_TRACE
        """.split(),  # noqa: SIM905
        "0",
    ),
    **dict.fromkeys(
        """
        CUTLASS_INCLUDE_DIR TILELANG_EMIT_LINE_DIRECTIVES TILELANG_LAYOUT_COST_MODEL TILELANG_TEMPLATE_PATH
        TVM_IMPORT_PYTHON_PATH TVM_LIBRARY_PATH TVM_PYTHON_PATH
        """.split()  # noqa: SIM905
    ),
    "TILELANG_COMPILE_TIMEOUT_SECONDS": "",
    "TILELANG_PACKAGE_PATH": Path(__file__).parent,
    "TILELANG_PASS_DIFF_OUTPUT": "tmp/pass_diff_output",
    "TL_LOWER_TRACE_DIR": "./tmp/lower_trace_dir",
}
_VARIABLES = {
    "CUTLASS_INCLUDE_DIR": "TL_CUTLASS_PATH",
    "TILELANG_CACHE_DIR": "TL2TRITON_CACHE_DIR",
    "TILELANG_DEFAULT_EXECUTION_BACKEND": "TILELANG_EXECUTION_BACKEND",
    "TILELANG_DEFAULT_VERBOSE": "TILELANG_VERBOSE",
    "TILELANG_DISABLE_CACHE": "TL2TRITON_DISABLE_CACHE",
    "TILELANG_TEMPLATE_PATH": "TL_TEMPLATE_PATH",
}
"""The settings whose environment variable has another name."""


def get_cache_dir() -> str:
    return str(store.directory())


def set_cache_dir(folder: str | os.PathLike[str]) -> None:
    os.environ["TL2TRITON_CACHE_DIR"] = os.fspath(folder)


def set_log_level(level: str | int) -> None:
    logger.setLevel(level.upper() if isinstance(level, str) else level)


class CacheState:
    enable, disable, is_enabled = map(staticmethod, (enable_cache, disable_cache, is_cache_enabled))


_FOUND = {"TILELANG_CACHE_DIR": get_cache_dir, "CUDA_HOME": toolkits.cuda_home, "ROCM_HOME": toolkits.rocm_home}


def _is_on(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "true", "yes", "on")


def _switch(name: str) -> Callable[[Any], bool]:
    return lambda self: _is_on(getattr(self, name))


def _amount(name: str, when_zero: float | None) -> Callable[[Any], float | None]:
    def read(self: Any) -> float | None:
        text = getattr(self, name).strip()
        if not 0 <= (number := float(text or 0)) < math.inf:
            raise ValueError(f"{name} must be a finite non-negative number, not {text!r}")
        return number or when_zero

    return read


class Environment:
    """Settings as attributes, which read and write environment variables."""

    enable_cache, disable_cache, is_cache_enabled = map(staticmethod, (enable_cache, disable_cache, is_cache_enabled))
    get_cache_write_dir, get_default_target = map(staticmethod, (get_cache_dir, default_target))
    get_default_verbose = _switch("TILELANG_VERBOSE")
    is_autotune_cache_disabled = _switch("TILELANG_AUTO_TUNING_DISABLE_CACHE")
    is_cache_globally_disabled = _switch("TILELANG_DISABLE_CACHE")
    is_jit_diagnostics_enabled = _switch("TILELANG_JIT_DIAGNOSTICS")
    is_pass_profile_enabled = _switch("TILELANG_PASS_PROFILE")
    is_print_on_compilation_enabled = _switch("TILELANG_PRINT_ON_COMPILATION")
    is_span_enable = _switch("TILELANG_ENABLE_IR_SPAN")
    should_cleanup_temp_files = _switch("TILELANG_CLEANUP_TEMP_FILES")
    should_use_kernel_cache_lib_stamp = _switch("TILELANG_KERNEL_CACHE_USE_LIB_STAMP")
    get_compile_timeout_seconds = _amount("TILELANG_COMPILE_TIMEOUT_SECONDS", None)
    get_pass_profile_threshold_ms = _amount("TILELANG_PASS_PROFILE_THRESHOLD_MS", 0.0)

    def __getattr__(self, name: str) -> Any:
        variable = _VARIABLES.get(name, name)
        if name in _FOUND:
            return _FOUND[name]()
        if not ({name, variable} & _DEFAULTS.keys() or (name.startswith("TILELANG_") and name in os.environ)):
            raise AttributeError(f"tl2triton has no setting {name}")
        return os.environ.get(variable, _DEFAULTS.get(name, _DEFAULTS.get(variable)))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "TILELANG_DISABLE_CACHE":
            value = int(_is_on(value))
        if value is None:
            delattr(self, name)
        else:
            os.environ[_VARIABLES.get(name, name)] = json.dumps(value) if isinstance(value, Mapping) else str(value)

    def __delattr__(self, name: str) -> None:
        os.environ.pop(_VARIABLES.get(name, name), None)

    def get_cache_read_dirs(self) -> list[str]:
        return [get_cache_dir()]

    def get_default_execution_backend(self) -> str:
        return self.TILELANG_EXECUTION_BACKEND


env = Environment()


def __getattr__(name: str) -> Any:
    """`from tilelang.env import TILELANG_CACHE_DIR`."""
    return getattr(env, name)
