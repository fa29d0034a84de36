"""The runner's `time` stage: repeats each kernel call of a test, times it, and samples what it wrote."""

from __future__ import annotations

import fcntl
import importlib
import os
import sys
import time
from collections.abc import Callable
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from bench.conformance import samples, stopwatch
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.runtime.kernel import Kernel

MOST_CALLS, MOST_BYTES = 12, 6 << 30
"""A test's later calls, and those with larger arguments, run untimed."""


def _tensors(values: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_cuda]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Repeatable:
    """A call, made once already, that can be made again on the same arguments."""

    def __init__(self, call: Callable[[], Any], given: list[torch.Tensor]) -> None:
        self.call, self.given = call, given
        self.before = [samples.rows_of(x) for x in given]
        saved = {_address(x): (_memory(x), _memory(x).clone()) for x in given}
        self.result = call()
        torch.cuda.synchronize()
        self.changed = [pair for pair in saved.values() if not torch.equal(*pair)]

    def reset(self) -> None:
        """Restores the arguments. The outputs are zeroed and freed, so that the next run gets them back blank."""
        for memory, before in self.changed:
            memory.copy_(before)
        for output in _tensors(self.result):
            if _address(output) not in map(_address, self.given):
                _memory(output).zero_()
        self.result = None

    def repeat(self) -> None:
        self.result = self.call()

    def timing(self) -> stopwatch.Timing:
        return stopwatch.measure(stopwatch.Card(self.given[0].device), self.repeat, self.reset)

    def _rows_after_a_run(self) -> list[samples.Rows]:
        for _ in range(2):  # The first may be given memory that sampling has used.
            self.reset()
            self.repeat()
        return [samples.rows_of(x) for x in (*self.given, *_tensors(self.result))]

    def samples(self) -> list[samples.Sample]:
        """Of each argument, then of each output."""
        after, again = self._rows_after_a_run(), self._rows_after_a_run()
        before = self.before + [None] * (len(after) - len(self.before))
        return list(map(samples.sample, before, after, again))


def _calling_line() -> str:
    """The innermost line of the suite, whose root is the working folder."""
    frame, root = sys._getframe(), os.getcwd() + os.sep
    while frame and not frame.f_code.co_filename.startswith(root):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(root)}:{frame.f_lineno}" if frame else "?"


def _described(kernel: Kernel) -> dict[str, Any]:
    """Where the kernel is defined, from the root of its suite or library, and how it is compiled."""
    place = str(kernel.program.loc)
    roots = (folder + os.sep for folder in (os.getcwd(), *reversed(sys.path)) if folder)
    root = next((root for root in roots if place.startswith(root)), "")
    return {
        "defined": place.removeprefix(root),
        "scratch": "global scratch" in kernel.explain(),
        "gluon": any(lowered.backend == "gluon" for lowered in kernel.lowered().kernels),
        "product": any(has_product(part.body) for part in kernel.program.kernels),
    }


def _clocked(kernel: Any, plain: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """Adds the time of a step that compiles to the kernel's `compile_seconds`. Steps may nest."""
    start, before = time.monotonic(), vars(kernel).get("compile_seconds", 0)
    result = plain(kernel, *args, **named)
    vars(kernel)["compile_seconds"] = before + time.monotonic() - start
    return result


def watch(lock: Path, upstream: bool) -> list[dict[str, Any]]:
    """Has the kernel calls of this process timed, one process at a time. Returns the list that gets their records."""
    import tilelang.profiler  # Upstream starts CUDA on import, which a fork would not survive.

    calls: list[dict[str, Any]] = []
    seen: dict[tuple[int, str], Any] = {}

    def timed(kernel: Any, plain: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        call, given = partial(plain, kernel, *args, **named), _tensors((args, named))
        key = " ".join([_calling_line(), *(f"{x.dtype}{[*x.shape]}" for x in given[:6])])
        too_large = sum(x.untyped_storage().nbytes() for x in given) > MOST_BYTES
        if (id(kernel), key) in seen or len(seen) >= MOST_CALLS or not given or too_large:
            return call()
        if torch.cuda.is_current_stream_capturing():
            return call()
        seen[id(kernel), key] = kernel  # Kept, so that no other kernel gets its id.
        repeatable = Repeatable(call, given)
        with open(lock, "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            us, disturbed = repeatable.timing()
            record = {"key": key, "us": us, "disturbed": disturbed, "samples": repeatable.samples()}
        record["compile_seconds"] = vars(kernel).get("compile_seconds")
        calls.append(record if upstream else record | _described(kernel))
        return repeatable.result

    # A suite's own timing would only disturb ours. Other modules already hold the function.
    tilelang.profiler.do_bench.__code__ = (lambda fn, *args, **named: (fn(), 1.0)[1]).__code__
    kinds = [tilelang.JITKernel if upstream else Kernel]
    for name in ("__init__",) if upstream else ("__init__", "_variant", "_build", "_prepare"):
        setattr(kinds[0], name, partialmethod(_clocked, getattr(kinds[0], name)))
    if upstream:  # Its profiler calls the adapter.
        kinds.append(importlib.import_module("tilelang.jit.adapter.base").BaseKernelAdapter)
    for kind in kinds:
        kind.__call__ = partialmethod(timed, kind.__call__)
    return calls
