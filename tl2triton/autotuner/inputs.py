"""Giving the tuner real inputs, for kernels that random ones do not suit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_inputs: ContextVar[list[Any] | None] = ContextVar("autotune_inputs", default=None)


@contextlib.contextmanager
def set_autotune_inputs(*args: Any) -> Iterator[None]:
    """Trials inside the `with` run on copies of these arguments, given one by one or as a list."""
    token = _inputs.set(list(args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args))
    try:
        yield
    finally:
        _inputs.reset(token)


def get_autotune_inputs() -> list[Any] | None:
    return _inputs.get()
