"""Groups of threads that run at their own pace, as coroutines.

A block is one strand. Where its threads part into roles that wait for each other, each role becomes a child strand
and the parent goes on, until it needs the role's threads again.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import Any

from tl2triton.errors import SanitizerError
from tl2triton.ir.stmt import Stmt, While
from tl2triton.reference.lanes import Strand
from tl2triton.reference.monitor import Monitor, cite

Steps = Generator[Stmt | None, None, Any]
"""A coroutine. It yields the statement that blocks it, a `While` that may be spinning, or None if it awaits a role."""


class Scheduler:
    """Runs the strands of one block."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.running: dict[Strand, Steps] = {}
        self.progress = 0
        """Counts the statements run; it stands still only in a deadlock."""

    def start(self, strand: Strand, steps: Steps, after: Iterable[Strand] = ()) -> None:
        def life() -> Steps:
            yield from self._follow(strand, after)
            self.monitor.acquire(strand.actor, (strand, "start"))
            strand.result = yield from steps
            yield from self._follow(strand, strand.children)
            self.monitor.release(strand.actor, strand)

        self.running[strand] = life()
        self._resume(strand)

    def fork(self, parent: Strand, threads: frozenset[int], work: Callable[[Strand], Steps]) -> Strand:
        """Starts a role, which runs once the earlier roles of its threads have ended."""
        role = Strand(parent.block, threads)
        earlier = [child for child in parent.children if child.threads & threads]
        parent.children = [*(child for child in parent.children if not child.threads <= threads), role]
        self.monitor.release(parent.actor, (role, "start"))
        self.start(role, work(role), earlier)
        return role

    def join(self, parent: Strand, threads: frozenset[int]) -> Steps:
        """Waits until no role of `parent` holds any of `threads`."""
        yield from self._follow(parent, [child for child in parent.children if child.done or child.threads & threads])
        parent.children = [child for child in parent.children if child.threads.isdisjoint(threads)]

    def advance(self) -> bool:
        """Runs until every strand has ended or is blocked, or one spins. Returns whether anything happened."""
        first, last = self.progress, -1
        while self.progress != last:
            last = self.progress
            for strand in list(self.running):
                self._resume(strand)
            if any(isinstance(strand.blocked_at, While) for strand in self.running):
                break
        return self.progress != first

    def deadlock(self) -> SanitizerError:
        lines = ["deadlock: every thread waits, and none is left to release it"]
        for strand in self.running:
            if strand.blocked_at:
                who = f"threads {min(strand.threads)} to {max(strand.threads)} of block {strand.block}"
                lines.append(f"  {who} wait at {cite(strand.blocked_at.loc)}")
        return SanitizerError("\n".join(lines))

    def _follow(self, strand: Strand, others: Iterable[Strand]) -> Steps:
        for other in others:
            while not other.done:
                yield None
            self.monitor.acquire(strand.actor, other)

    def _resume(self, strand: Strand) -> None:
        try:
            strand.blocked_at = next(self.running[strand])
        except StopIteration:
            strand.done = True
            self.progress += 1
            del self.running[strand]
