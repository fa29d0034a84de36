"""The paths that modules had in release 0.1.0, where users' pickles may name their classes and functions."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_PATHS = {
    "passes.schedule": "backends.tile",
    "passes.schedule.plan_gemm": "backends.tile.plan_gemm",
    "runtime.autotuner": "autotuner",
    **{f"runtime.autotuner.{part}": f"autotuner.{part}" for part in ("decorator", "inputs", "trials", "tuner")},
    "runtime.export": "export.macro",
    "runtime.machine_code": "toolchain.resources",
    "runtime.profiler": "profiler",
    **{f"runtime.profiler.{part}": f"profiler.{part}" for part in ("bench", "compare", "params", "profiler")},
    "runtime.torch_ops": "export.register_op",
    "runtime.translate": "export.translate",
}
MOVED = {f"tl2triton.{old}": f"tl2triton.{new}" for old, new in _NEW_PATHS.items()}


class _Finder:
    """Serves an old path as a module with the names of the new one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(importlib.import_module(MOVED[module.__name__]))
        vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


def install() -> None:
    sys.meta_path.append(_Finder())
