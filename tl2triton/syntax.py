"""Parsing Python from several threads.

Some releases of CPython 3.11 keep one depth counter for every `ast.parse`. A parse fails if the garbage collector
runs in the middle of it and lets another thread parse. A lock would not do, since Triton and the user parse too.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_COLLISION = "AST constructor recursion depth mismatch"
_RETRIES = 20


def parse(text: str, mode: str = "exec") -> Any:
    return retried(lambda: ast.parse(text, mode=mode))


def retried(step: Callable[[], _Result]) -> _Result:
    """Runs a step that parses, and runs it again if it collided with another thread's parse."""
    for _ in range(_RETRIES):
        try:
            return step()
        except Exception as error:
            if not _collided(error):
                raise
    return step()


def _collided(error: BaseException | None) -> bool:
    """Triton wraps what it catches, and may hide the cause."""
    while error and not (isinstance(error, SystemError) and _COLLISION in str(error)):
        error = error.__cause__ or error.__context__
    return error is not None
