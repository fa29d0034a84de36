"""The outcome of a search, which can be kept in a folder, and the settings that its kernels are compiled with."""

from __future__ import annotations

import json
import os
import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tl2triton.runtime import jit

BEST_CONFIG_PATH, LATENCY_PATH, KERNEL_PY_PATH = "best_config.json", "latency.json", "kernel.py"
_RESULT_PATH = "result.v1.pkl"
"""Its name has the version of the format."""


class CompileArgs(dict[str, Any]):
    """The keywords of `compile`, also as attributes."""

    _ORDER = ("out_idx", "execution_backend", "target", "target_host", "verbose", "pass_configs", "compile_flags")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if len(args) > len(self._ORDER):
            raise TypeError(f"CompileArgs takes at most {len(self._ORDER)} positional arguments")
        super().__init__(**dict(zip(self._ORDER, args, strict=False)), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in self._ORDER:
            raise AttributeError(f"CompileArgs has no attribute {name!r}")
        return self.get(name)

    def compile_program(self, program: Any) -> Any:
        return jit.compile(program, **self)


@dataclass
class AutotuneResult:
    """The fastest configuration. Times are in milliseconds; `failures` has each skipped one with its reason."""

    latency: float
    config: dict[str, Any]
    ref_latency: float | None
    kernel: Any
    failures: list[tuple[dict[str, Any], str]] = field(default_factory=list)

    def __iter__(self) -> Iterator[Any]:
        """Up to TileLang 0.1.2 the result was this tuple."""
        return iter((self.latency, self.config, self.ref_latency))

    @property
    def func(self) -> Any:
        return self.kernel.prim_func

    @property
    def libcode(self) -> str:
        return self.kernel.get_kernel_source()

    def save_to_disk(self, path: str | os.PathLike[str], verbose: bool = False) -> None:
        """Makes a new folder, whole or not at all, and leaves one that exists. All but the pickle is for reading."""
        path = Path(path)
        if os.path.lexists(path):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            folder = Path(scratch, "result")
            folder.mkdir()
            (folder / _RESULT_PATH).write_bytes(pickle.dumps(vars(self)))
            (folder / BEST_CONFIG_PATH).write_text(json.dumps(self.config, default=str))
            (folder / LATENCY_PATH).write_text(json.dumps({"latency": self.latency, "ref_latency": self.ref_latency}))
            (folder / KERNEL_PY_PATH).write_text(self.libcode, "utf-8")
            try:
                folder.rename(path)
            except OSError:
                if not path.is_dir():  # Else another process was first.
                    raise

    @classmethod
    def load_from_disk(cls, path: str | os.PathLike[str], compile_args: Any = None) -> AutotuneResult | None:
        """None where there is no such folder. The kernel has the settings that it was tuned with."""
        if not os.path.lexists(path):
            return None
        if not Path(path, _RESULT_PATH).is_file():
            raise ValueError(f"{path} holds no result of tl2triton's; one of TileLang's is TVM's IR and a library")
        return cls(**pickle.loads(Path(path, _RESULT_PATH).read_bytes()))
