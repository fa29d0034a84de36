"""Names that stand for kernels in `torch.compile` graphs, which hold strings but not arbitrary objects."""

from __future__ import annotations

import contextvars
import itertools
import weakref
from typing import Any

_OWNERS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_SERIALS = itertools.count()

TRACED = contextvars.ContextVar("traced", default=False)
"""Whether an owner is being asked for its kernel by a graph. In torch 2.11, `is_compiling()` is false meanwhile."""


def handle_for(owner: Any) -> str:
    """A new name for a kernel or a decorated function, valid while it lives."""
    handle = f"kernel-{next(_SERIALS)}"
    _OWNERS[handle] = owner
    return handle


def owner_of(handle: str) -> Any:
    return _OWNERS[handle]
