"""The threads, or parallel iterations, that run a statement together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tl2triton.ir.expr import Var
from tl2triton.ir.stmt import Stmt
from tl2triton.reference.scalars import Array

THREAD = Var("thread")
AGENT = Var("agent")
"""Who makes an access, for the sanitizer: a thread, or an iteration of the outermost `Parallel`."""


@dataclass(eq=False)
class Task:
    block: tuple[int, ...]
    threads: frozenset[int]
    children: list[Task] = field(default_factory=list)
    done: bool = False
    result: Any = None
    blocked_at: Stmt | None = None
    awaits: Callable[[], str] = str
    """Tells what it is blocked for."""
    stored_bits: int = 0

    @property
    def actor(self) -> tuple[tuple[int, ...], frozenset[int]]:
        """Tasks with the same threads run one after the other, so to the sanitizer they are one."""
        return self.block, self.threads

    @property
    def has_running_roles(self) -> bool:
        return not all(child.done for child in self.children)


@dataclass(eq=False)
class Lanes:
    """`count` lanes and the variables bound in them. A value is an array with one entry for each lane, or one for all.

    Lane n continues lane `origin[n]` of `parent` (lane n, with no `origin`) and sees the variables bound there.
    """

    count: int
    task: Task
    values: dict[Var, Array] = field(default_factory=dict)
    parent: Lanes | None = None
    origin: Array | None = None
    in_parallel: bool = False

    def __getitem__(self, var: Var) -> Array:
        if var not in self.values:
            if self.parent is None:
                raise NameError(f"the variable {var.name} is not bound")
            value = self.parent[var]
            self.values[var] = value if self.origin is None or len(value) == 1 else value[self.origin]
        return self.values[var]

    def each(self, value: Array) -> Array:
        """`value` with an entry for each lane."""
        return value if len(value) == self.count else np.broadcast_to(value, self.count)

    @property
    def threads(self) -> Array:
        return self.each(self[THREAD])

    def take(self, origin: Array | None = None) -> Lanes:
        """A new scope for the lanes at `origin`, which may repeat; by default for all."""
        return Lanes(self.count if origin is None else len(origin), self.task, {}, self, origin, self.in_parallel)

    def where(self, chosen: Array) -> Lanes:
        return self.take(None if chosen.all() else np.flatnonzero(self.each(chosen)))


def turns(keys: Array) -> Iterator[Array]:
    """Splits positions into groups in which no key repeats. Positions with one key come in their own order."""
    order = np.argsort(keys, kind="stable")
    ranks = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    for group in np.split(order[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks))[:-1]):
        yield np.sort(group)
