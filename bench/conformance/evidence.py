"""With generated text set aside, a test has shown something only if it compared results after a kernel ran."""

from __future__ import annotations

import builtins
import importlib
from collections.abc import Callable
from functools import partialmethod
from typing import Any

from bench.conformance import text
from tl2triton.runtime.kernel import Kernel

_seen: set[str] = set()


def _launch(kernel: Any, plain: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    result = plain(kernel, *args, **named)
    _seen.add("launch")
    return result


def _compared() -> None:
    if "launch" in _seen:
        _seen.add("comparison")


def watch(upstream: bool) -> None:
    kinds = [Kernel]
    if upstream:  # Its profiler calls the adapter.
        adapter = importlib.import_module("tilelang.jit.adapter.base").BaseKernelAdapter
        kinds = [importlib.import_module("tilelang").JITKernel, adapter]
    for kind in kinds:
        kind.__call__ = partialmethod(_launch, kind.__call__)
    setattr(builtins, text.MARK, _compared)


def lacking() -> str | None:
    """What has not happened since the last time of asking."""
    seen = _seen.copy()
    _seen.clear()
    return "launched no kernel" if not seen else None if "comparison" in seen else "compared no result"
