"""Groups of threads that run at their own pace, as coroutines.

A block is one task. Where its threads part into roles that wait for each other, each role becomes a child task
and the parent goes on, until it needs the role's threads again.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import Any

from tl2triton.errors import SanitizerError
from tl2triton.ir.stmt import Stmt, While
from tl2triton.reference.lanes import Task
from tl2triton.reference.monitor import Monitor, cite

Steps = Generator[Stmt | None, None, Any]
"""A coroutine. It yields the statement that blocks it, a `While` that may be spinning, or None if it awaits a role."""


class Scheduler:
    """Runs the tasks of one block."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.running: dict[Task, Steps] = {}
        self.progress = 0
        """Counts the statements run; it stands still only in a deadlock."""

    def start(self, task: Task, steps: Steps, after: Iterable[Task] = ()) -> None:
        def life() -> Steps:
            yield from self._follow(task, after)
            self.monitor.acquire(task.actor, (task, "start"))
            task.result = yield from steps
            yield from self._follow(task, task.children)
            self.monitor.release(task.actor, task)

        self.running[task] = life()
        self._resume(task)

    def fork(self, parent: Task, threads: frozenset[int], work: Callable[[Task], Steps]) -> Task:
        """Starts a role, which runs once the earlier roles of its threads have ended."""
        role = Task(parent.block, threads)
        earlier = [child for child in parent.children if child.threads & threads]
        parent.children = [*(child for child in parent.children if not child.threads <= threads), role]
        self.monitor.release(parent.actor, (role, "start"))
        self.start(role, work(role), earlier)
        return role

    def join(self, parent: Task, threads: frozenset[int]) -> Steps:
        """Waits until no role of `parent` holds any of `threads`."""
        yield from self._follow(parent, [child for child in parent.children if child.done or child.threads & threads])
        parent.children = [child for child in parent.children if child.threads.isdisjoint(threads)]

    def advance(self) -> bool:
        """Runs until every task has ended or is blocked, or one spins. Returns whether anything happened."""
        first, last = self.progress, -1
        while self.progress != last:
            last = self.progress
            for task in list(self.running):
                self._resume(task)
            if any(isinstance(task.blocked_at, While) for task in self.running):
                break
        return self.progress != first

    def deadlock(self) -> SanitizerError:
        lines = ["deadlock: every thread waits, and none is left to release it"]
        for task in self.running:
            if task.blocked_at:
                who = f"threads {min(task.threads)} to {max(task.threads)} of block {task.block}"
                lines.append(f"  {who} wait at {cite(task.blocked_at.loc)}")
                lines += [f"    {line}" for line in task.awaits().splitlines()]
        return SanitizerError("\n".join(lines))

    def _follow(self, task: Task, others: Iterable[Task]) -> Steps:
        for other in others:
            while not other.done:
                yield None
            self.monitor.acquire(task.actor, other)

    def _resume(self, task: Task) -> None:
        try:
            task.blocked_at = next(self.running[task])
        except StopIteration:
            task.done = True
            self.progress += 1
            del self.running[task]
