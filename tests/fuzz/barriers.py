"""Watches interpreted code for a missing barrier, which changes no result in the interpreter."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from tl2triton.interpreter.triton import _Builder


class Watch:
    """The accesses of one program since its last barrier."""

    def __init__(self):
        self.accesses = []

    def clear(self, *_):
        self.accesses = []

    def note(self, kind, pointers, mask):
        every = np.unique(pointers.data)
        touched = np.unique(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)])
        for earlier, its_every, its_touched in self.accesses:
            # Each thread stores to the elements that it loaded.
            in_place = (earlier, kind) == ("load", "store") and np.array_equal(every, its_every)
            if not (earlier == kind != "store" or in_place):
                assert not np.isin(touched, its_touched).any(), f"no barrier between a {earlier} and a {kind}"
        self.accesses.append((kind, every, touched))


@contextmanager
def watched():
    watch = Watch()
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
