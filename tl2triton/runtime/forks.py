"""Makes `os.fork` wait while another thread compiles or interprets.

A child has only the thread that forked. It would find the others' locks held for ever, and Triton still patched.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from tl2triton.interpreter.triton import LANGUAGE_LOCK

_changed = threading.Condition()
_busy: list[int] = []
"""A thread's identifier, once for each `postponed` that it is in."""
_forking: set[int] = set()


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """No other thread forks inside this. Any number of threads may be in it."""
    with _changed:
        _busy.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _busy.remove(threading.get_ident())
            _changed.notify_all()


def _before() -> None:
    _changed.acquire()
    _forking.add(threading.get_ident())
    _changed.wait_for(lambda: _forking.issuperset(_busy))
    LANGUAGE_LOCK.acquire()


def _after() -> None:
    _forking.remove(threading.get_ident())
    LANGUAGE_LOCK.release()
    _changed.release()


def _in_child() -> None:
    _busy[:] = [thread for thread in _busy if thread == threading.get_ident()]
    _forking.intersection_update([threading.get_ident()])
    _after()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
