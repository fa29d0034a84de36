"""Watches interpreted code for a missing barrier, which changes no result in the interpreter."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from tl2triton.interpreter.triton import _Builder


class Watch:
    """The accesses of one program since its last barrier."""

    def __init__(self, lanes):
        self.lanes, self.accesses = lanes, []

    def clear(self, *_):
        self.accesses = []

    def note(self, kind, pointers, mask):
        every = np.unique(pointers.data)
        touched = np.unique(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)])
        owned = pointers.data if pointers.data.shape == (self.lanes,) else None
        for earlier, its_every, its_touched, its_owned in self.accesses:
            # Each thread stores to the elements that it loaded.
            in_place = (earlier, kind) == ("load", "store") and np.array_equal(every, its_every)
            if not (_same_owners(owned, its_owned) or earlier == kind != "store" or in_place):
                assert not np.isin(touched, its_touched).any(), f"no barrier between a {earlier} and a {kind}"
        self.accesses.append((kind, every, touched, owned))


def _same_owners(a, b):
    """Whether two accesses with an element for each hardware thread meet only within a thread."""
    return a is not None and b is not None and not (a[:, None] == b)[~np.eye(len(a), dtype=bool)].any()


@contextmanager
def watched(lanes=None):
    """`lanes` is the number of hardware threads, where the code may rely on it."""
    watch = Watch(lanes)
    hooks = {
        "create_masked_load": lambda pointers, mask, *_: watch.note("load", pointers, mask),
        "create_masked_store": lambda pointers, value, mask, *_: watch.note("store", pointers, mask),
        "create_atomic_rmw": lambda op, pointers, value, mask, *_: watch.note("atomic", pointers, mask),
        "create_barrier": watch.clear,
        "set_grid_idx": watch.clear,
    }

    def hooked(name):
        method = getattr(_Builder, name)
        return lambda builder, *args, **named: (hooks[name](*args), method(builder, *args, **named))[1]

    with mock.patch.multiple(_Builder, **{name: hooked(name) for name in hooks}):
        yield
