"""Tables with one object for each key, whichever threads ask, for objects that are compared by identity.

`functools.cache` and `WeakValueDictionary.setdefault` give each of two threads that miss together its own object.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

Key = TypeVar("Key")
Item = TypeVar("Item")
Maker = TypeVar("Maker", bound=Callable[..., Any])

_lock = threading.RLock()


class InternTable(weakref.WeakValueDictionary[Key, Item]):
    """Keeps an object only while it is used elsewhere. Its `setdefault` is atomic."""

    def setdefault(self, key: Key, default: Item) -> Item:  # type: ignore[override]
        with _lock:
            return super().setdefault(key, default)


def interned(make: Maker) -> Maker:
    """Keeps the first result for each set of positional arguments, for good."""
    made: dict[Hashable, Any] = {}

    @functools.wraps(make)
    def get(*args: Hashable) -> Any:
        return made[args] if args in made else made.setdefault(args, make(*args))

    return cast(Maker, get)


def _replace_lock() -> None:
    """The thread that held it at a fork is not in the child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)
