"""TileLang's cache controls and `env`, acting on tl2triton's store."""

from __future__ import annotations

import logging
import os
from typing import Any

from tl2triton.cache import store

enable_cache, disable_cache, is_cache_enabled, clear_cache = store.enable, store.disable, store.is_enabled, store.clear

_DEFAULTS = {
    "TILELANG_AUTO_TUNING_CPU_COUNTS": "-1",
    "TILELANG_AUTO_TUNING_CPU_UTILITIES": "0.9",
    "TILELANG_AUTO_TUNING_DISABLE_CACHE": "0",
    "TILELANG_AUTO_TUNING_MAX_CPU_COUNT": "-1",
    "TILELANG_DEFAULT_TARGET": "auto",
    "TILELANG_EXECUTION_BACKEND": "auto",
    "TILELANG_PRINT_ON_COMPILATION": "0",
    "TILELANG_VERBOSE": "0",
    "CUDA_HOME": "",
    "ROCM_HOME": "",
}
_OURS = {"TILELANG_CACHE_DIR": "TL2TRITON_CACHE_DIR", "TILELANG_DISABLE_CACHE": "TL2TRITON_DISABLE_CACHE"}


def get_cache_dir() -> str:
    return str(store.directory())


def set_cache_dir(folder: str | os.PathLike[str]) -> None:
    os.environ["TL2TRITON_CACHE_DIR"] = os.fspath(folder)


def set_log_level(level: str | int) -> None:
    logging.getLogger("tl2triton").setLevel(level.upper() if isinstance(level, str) else level)


class CacheState:
    enable, disable, is_enabled = map(staticmethod, (enable_cache, disable_cache, is_cache_enabled))


class Environment:
    """Settings as attributes, which read and write the environment variables of the same names."""

    enable_cache, disable_cache, is_cache_enabled = map(staticmethod, (enable_cache, disable_cache, is_cache_enabled))

    def __getattr__(self, name: str) -> str:
        if name == "TILELANG_CACHE_DIR":
            return get_cache_dir()
        if name == "TILELANG_DISABLE_CACHE":
            return os.environ.get(_OURS[name], "0")
        if name not in _DEFAULTS and not (name.startswith("TILELANG_") and name in os.environ):
            raise AttributeError(f"tl2triton has no setting {name}")
        return os.environ.get(name, _DEFAULTS.get(name, ""))

    def __setattr__(self, name: str, value: Any) -> None:
        os.environ[_OURS.get(name, name)] = str(value)

    def get_default_target(self) -> str:
        return self.TILELANG_DEFAULT_TARGET

    def get_default_execution_backend(self) -> str:
        return self.TILELANG_EXECUTION_BACKEND


env = Environment()


def __getattr__(name: str) -> str:
    """`from tilelang.env import TILELANG_CACHE_DIR`."""
    return getattr(env, name)
