"""The pytest plugin that chooses a function's parameter sets and gives each a verdict."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytest
import torch
import triton

import tl2triton

_WORST_FIRST = ("wrong", "crashed", "refused", "skipped", "passed")
_COMPILERS = tuple(f"{package.__path__[0]}/" for package in (tl2triton, triton))
_MACHINERY = re.compile(r"/(_pytest|pluggy|bench/conformance)/|importlib")


class Verdict(NamedTuple):
    outcome: str
    reason: str = ""
    traceback: str = ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _is_failed_check(error: BaseException) -> bool:
    """A failed assertion is a wrong answer, unless it is one of a compiler's own."""
    frames = traceback.extract_tb(error.__traceback__)
    internal = bool(frames) and frames[-1].filename.startswith(_COMPILERS) and "/profiler/" not in frames[-1].filename
    return isinstance(error, AssertionError | pytest.fail.Exception) and not internal


def _trace(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _MACHINERY.search(frame.filename)]
    return (
        "".join(traceback.format_list([*frames[:-30][:10], *frames[-30:]])) + f"{type(error).__name__}: {error}"[:6000]
    )


def classify(error: BaseException) -> Verdict:
    chain = list(_causes(error))
    if isinstance(error, pytest.Collector.CollectError):
        error = chain[-1]
    message = str(getattr(error, "message", None) or error)
    reason = f"{type(error).__name__}: {' '.join(message.split())[:300]}"
    if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
        return Verdict("skipped", reason)
    trace = "\n\nwhich led to\n".join(map(_trace, reversed(chain)))
    if refusal := next((cause for cause in chain if isinstance(cause, tl2triton.UnsupportedError)), None):
        return Verdict("refused", refusal.message, trace)
    return Verdict("wrong" if any(map(_is_failed_check, chain)) else "crashed", reason, trace)


def gpu_fault() -> Exception | None:
    """Waits for the GPU. After an illegal access or a trap, every later CUDA call of the process fails too."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except Exception as error:
        return error
    return None


class Judge:
    """Keeps the first, middle and last parameter sets, or only the last, and records how each ends."""

    def __init__(self, last_only: bool = False) -> None:
        self.last_only = last_only
        self.cases: dict[str, Verdict] = {}

    def worst(self) -> Verdict | None:
        return min(self.cases.values(), key=lambda case: _WORST_FIRST.index(case.outcome), default=None)

    def pytest_collection_finish(self, session: Any) -> None:
        items = session.items
        items[:] = [items[n] for n in sorted({0, len(items) // 2, len(items) - 1})] if items else []
        if self.last_only:
            del items[:-1]

    def pytest_exception_interact(self, node: Any, call: Any, report: Any) -> None:
        if report.when == "collect":
            self.cases["import"] = classify(call.excinfo.value)

    def pytest_collectreport(self, report: Any) -> None:
        if report.skipped:
            self.cases["import"] = Verdict("skipped", str(report.longrepr[-1]))

    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        fault = gpu_fault() if call.when == "call" else None
        error = call.excinfo.value if call.excinfo else fault
        if self.cases.get(item.name, Verdict("passed")).outcome == "passed" and (error or call.when == "call"):
            self.cases[item.name] = classify(error) if error else Verdict("passed")
        if fault:
            item.session.shouldstop = "the GPU faulted"

    def pytest_runtest_teardown(self) -> None:
        sys.last_type = sys.last_value = sys.last_traceback = sys.last_exc = None  # They hold the test's tensors.
