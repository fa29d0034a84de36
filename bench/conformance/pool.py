"""Shares tests among worker processes, and replaces a worker that faults, hangs or dies."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait

from bench.conformance.results import Result
from bench.conformance.worker import SHOW_STACK, Settings, serve


class Worker:
    """A forked process that runs one test function at a time."""

    def __init__(self, settings: Settings) -> None:
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=serve, args=(theirs, self.log.fileno(), settings)
        )
        self.process.start()
        theirs.close()
        self.task: Result | None = None
        self.started = 0.0

    def give(self, task: Result) -> None:
        self.log.seek(0)
        self.log.truncate()
        self.task, self.started = task, time.monotonic()
        with contextlib.suppress(OSError):  # A worker that has died is noticed when its answer is awaited.
            self.pipe.send(task)

    def collect(self, timeout: float) -> Result | None:
        """The result of its task, if that has ended, died or run out of time."""
        if self.pipe.poll() or not self.process.is_alive():
            with contextlib.suppress(EOFError, OSError):
                if self.pipe.poll():
                    return self.pipe.recv()
            self.process.join(1)
            return self.lost("crashed", f"the process died with status {self.process.exitcode}")
        if time.monotonic() - self.started < timeout:
            return None
        return self.lost("crashed", f"timed out after {timeout:g} s")

    def lost(self, outcome: str, reason: str) -> Result:
        """The result of a task that will not end, with the process's stack in place of a traceback."""
        assert self.task
        seconds = round(time.monotonic() - self.started, 2)
        if self.process.is_alive():
            written, patience = self.log.tell(), time.monotonic() + 2
            os.kill(self.process.pid, SHOW_STACK)
            while self.log.tell() == written and time.monotonic() < patience:
                time.sleep(0.01)
            time.sleep(0.1)
        self.log.seek(0)
        output = self.log.read(20_000).decode(errors="replace")
        return Result(self.task.suite, self.task.test, outcome, reason, output, seconds, fatal=True)

    def stop(self) -> None:
        """Ends the process and the compilers it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.pipe.close()
        self.log.close()


def run_all(
    tasks: Sequence[Result], settings: Settings, count: int, timeout: float, deadline: float
) -> Iterator[Result]:
    """Results as they arrive. Tests that ran out of the memory that workers share run again at the end, one by one."""
    queue, retries, retried = deque(tasks), deque[Result](), set()
    workers: list[Worker] = []

    def busy() -> list[Worker]:
        return [worker for worker in workers if worker.task]

    try:
        while (queue or retries or busy()) and time.monotonic() < deadline:
            if retries and not queue and not any(worker.task.key in retried for worker in busy()):
                queue.append(retries.popleft())
                retried.add(queue[0].key)
            while queue and len(busy()) < count:
                if len(busy()) == len(workers):
                    workers.append(Worker(settings))
                next(worker for worker in workers if not worker.task).give(queue.popleft())
            wait([worker.pipe for worker in busy()], 0.25)
            for worker in busy():
                if not (result := worker.collect(timeout)):
                    continue
                worker.task = None
                if result.fatal:
                    worker.stop()
                    workers.remove(worker)
                if "out of memory" in result.traceback.lower() and result.key not in retried:
                    retries.append(result)
                yield result
        yield from (worker.lost("unfinished", "running at the deadline") for worker in busy())
    finally:
        for worker in workers:
            worker.stop()
