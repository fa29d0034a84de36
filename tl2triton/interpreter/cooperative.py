"""Runs the programs of a cooperative launch on the CPU, taking turns, so that one can wait for the others."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence


class _Abandoned(BaseException):
    """Ends a program because another one failed."""


class Turns:
    """Each program has a thread, and exactly one of them runs at a time."""

    def __init__(self) -> None:
        self._queue: deque[threading.Semaphore] = deque()
        self._failure: BaseException | None = None

    def run(self, programs: Sequence[Callable[[], None]]) -> None:
        self._queue.extend(threading.Semaphore(position == 0) for position in range(len(programs)))
        threads = [
            threading.Thread(target=self._program, args=pair, daemon=True)
            for pair in zip(programs, self._queue, strict=True)
        ]
        for thread in reversed(threads):
            thread.start()
        try:
            for thread in threads:
                thread.join()
        except BaseException as interrupt:
            self._failure = interrupt
            for thread in threads:
                thread.join()
        if self._failure:
            raise self._failure

    def hand_over(self) -> None:
        """Called by the running program: returns after every other unfinished one has had a turn."""
        mine = self._queue[0]
        self._queue.rotate(-1)
        self._queue[0].release()
        self._wait(mine)

    def _wait(self, turn: threading.Semaphore) -> None:
        turn.acquire()
        if self._failure:
            raise _Abandoned

    def _program(self, program: Callable[[], None], turn: threading.Semaphore) -> None:
        try:
            self._wait(turn)
            program()
        except BaseException as error:
            self._failure = self._failure or error
        finally:
            self._queue.popleft()
            if self._queue:
                self._queue[0].release()
