"""Each way of timing as a function of its own, for a given number of runs."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tl2triton.profiler.bench import Function, by_clock, do_bench, summary

__all__ = ["bench_with_cuda_events", "bench_with_cudagraph", "bench_with_cupti", "bench_with_wall"]
__all__ += ["suppress_stdout_stderr"]


def _on_the_device(backend: str) -> Any:
    def bench(
        fn: Function,
        cache: torch.Tensor,
        n_repeat: int,
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        device_idx: int | None = None,
    ) -> Any:
        """As many bytes as `cache` has are written before each call."""
        device = cache.device if device_idx is None else device_idx
        return do_bench(fn, 0, 0, 0, n_repeat, quantiles, backend, return_mode, device, cache.nbytes >> 20)

    return bench


bench_with_cuda_events, bench_with_cudagraph, bench_with_cupti = map(_on_the_device, ("event", "cudagraph", "cupti"))


def bench_with_wall(
    fn: Function,
    n_repeat: int,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
    synchronize: Function | None = None,
) -> Any:
    return summary(by_clock(fn, n_repeat, synchronize or (lambda: None)), quantiles, return_mode)


@contextlib.contextmanager
def suppress_stdout_stderr() -> Iterator[None]:
    """Silences C libraries too."""
    sys.stdout.flush()
    sys.stderr.flush()
    with contextlib.ExitStack() as stack, open(os.devnull, "w") as nowhere:
        for number in (1, 2):
            saved = os.dup(number)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, number)
            os.dup2(nowhere.fileno(), number)
        with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
            yield
