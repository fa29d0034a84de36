"""Changes a suite's modules as they are imported. Their files stay as they are."""

from __future__ import annotations

import ast
import importlib.machinery
import os
from collections.abc import Callable
from typing import Any

_get_code = importlib.machinery.SourceFileLoader.get_code
_REWRITES: list[tuple[str, Callable[[ast.Module], ast.Module]]] = []


def _get_rewritten_code(loader: Any, name: str) -> Any:
    rewrites = [change for prefix, change in _REWRITES if os.path.basename(loader.path).startswith(prefix)]
    if not rewrites or not loader.path.startswith(os.getcwd() + os.sep) or name.startswith("tl2triton"):
        return _get_code(loader, name)
    tree = ast.parse(loader.get_data(loader.path))
    for change in rewrites:
        tree = change(tree)
    return compile(tree, loader.path, "exec", dont_inherit=True)


def rewrite(change: Callable[[ast.Module], ast.Module], prefix: str = "") -> None:
    """Applies `change`, after the earlier ones, to the files below the current folder whose names have the prefix."""
    _REWRITES.append((prefix, change))
    importlib.machinery.SourceFileLoader.get_code = _get_rewritten_code
    os.environ["PYTEST_ADDOPTS"] = "--assert=plain"  # Or pytest loads the test modules itself.
