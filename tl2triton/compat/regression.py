"""`tilelang.testing.perf_regression`: runs a file's latency cases, and prints their times."""

from __future__ import annotations

import fnmatch
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

__all__ = ["process_func", "regression"]

_JSON_MARK = "__TILELANG_PERF_RESULTS_JSON__="
_results: ContextVar[list[dict[str, Any]] | None] = ContextVar("latencies", default=None)


def process_func(func: Callable[..., float], name: str | None = None, /, **kwargs: Any) -> None:
    """Prints the latency that `func(**kwargs)` returns."""
    name, latency = (name or func.__module__).removeprefix("regression_"), float(func(**kwargs))
    print(f"{name}: {latency}")
    if (results := _results.get()) is not None:
        results.append({"name": name, "latency": latency})


def _is_wanted(name: str) -> bool:
    """`TL_PERF_REGRESSION_ONLY` has parts of names or patterns, between commas or in JSON."""
    given = os.environ.get("TL_PERF_REGRESSION_ONLY", "").strip().lower()
    parts = json.loads(given) if given.startswith('["') or given == "[]" else given.strip('"').split(",")
    patterns = [f"*{part.strip()}*" for part in parts if part.strip()]
    return not patterns or any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in patterns)


def regression(prefixes: Sequence[str] = ("regression_",), verbose: bool = True) -> None:
    """Calls each function of the calling file whose name starts with one of `prefixes`."""
    found = []
    for name, function in sorted(sys._getframe(1).f_globals.items()):
        if name.startswith(tuple(prefixes)) and callable(function) and _is_wanted(name):
            if verbose:
                print(f"running {name}", flush=True)
            results: list[dict[str, Any]] = []
            token = _results.set(results)
            try:
                function()
            finally:
                _results.reset(token)
            found += [{**result, "case": name.removeprefix("regression_")} for result in results]
    if os.environ.get("TL_PERF_REGRESSION_FORMAT", "").strip().lower() == "json":
        print(_JSON_MARK + json.dumps(found))
