"""Timing a function, in milliseconds."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tl2triton.profiler.params import default_device

Function = Callable[[], Any]

_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
}
_ESTIMATE_RUNS = 5
_MOST_TRACED_RUNS = 50
"""A trace is slow to collect and to read, and the times in it vary little."""


def by_clock(function: Function, runs: int, wait: Function) -> list[float]:
    times = []
    for _ in range(runs):
        wait()
        start = time.perf_counter()
        function()
        wait()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def _by_events(function: Function, runs: int, flush: Function) -> list[float]:
    pairs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(runs)]
    for start, end in pairs:
        flush()
        start.record()
        function()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairs]


def _by_graph(function: Function, runs: int, flush: Function) -> list[float]:
    """Replays all the runs as one CUDA graph, which leaves the host's time out."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(runs):
            function()
    return [total / runs for total in _by_events(graph.replay, 10, flush)]


def _by_cupti(function: Function, runs: int, flush: Function) -> list[float]:
    """Adds up the time that kernels spent on the device. Falls back to events where the driver gives no trace."""
    runs = min(runs, _MOST_TRACED_RUNS)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(runs):
            flush()
            function()
        torch.cuda.synchronize()
    kernels = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    total = sum(event.time_range.elapsed_us() for event in kernels if "FillFunctor<c10::complex" not in event.name)
    return [total / runs / 1e3] if total else _by_events(function, runs, flush)


_TIMERS = {"event": _by_events, "cupti": _by_cupti, "cudagraph": _by_graph, "wall": by_clock}


def summary(times: list[float], quantiles: Sequence[float] | None, return_mode: str) -> Any:
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    points = np.quantile(times, list(quantiles)).tolist()
    return points[0] if len(points) == 1 else points


def do_bench(
    fn: Function,
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    backend: str = "event",
    return_mode: str = "mean",
    device: Any = None,
    cache_size: int = 256,
    early_stop_baseline: float | None = None,
    fast_flush: bool = True,
    grad_to_none: Sequence[torch.Tensor] | None = None,
) -> Any:
    """The time of one call of `fn` in milliseconds, or a list with one time for each of several `quantiles`.

    `warmup` and `rep` are milliseconds to spend, unless `_n_warmup` and `_n_repeat` give counts. On a GPU, `cache_size`
    MiB are written before each call to empty the L2 cache. On the CPU every backend reads the wall clock.
    A function slower than `early_stop_baseline` gets only a rough time. `fast_flush` has no effect.
    """
    for name, value, choices in (("backend", backend, _TIMERS), ("return_mode", return_mode, _SUMMARIES)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    if not all(0 <= amount < math.inf for amount in (warmup, rep, _n_warmup, _n_repeat)):
        raise ValueError("warmup, rep and their counts must not be negative or infinite")
    if quantiles is not None and not all(0 <= point <= 1 for point in quantiles):
        raise ValueError(f"quantiles must be from 0 to 1, not {quantiles}")

    def call() -> None:
        for tensor in grad_to_none or ():
            tensor.grad = None
        fn()

    def measure(timer: Callable[..., list[float]], between: Function, wait: Function, tries: int) -> list[float]:
        def rehearse() -> None:
            for _ in range(tries):
                between()
                call()

        call()
        estimate = max(by_clock(rehearse, 1, wait)[0] / tries, 1e-4)
        if early_stop_baseline is not None and estimate > early_stop_baseline:
            rough = (timer if timer is by_clock else _by_events)(call, tries, between)
            if min(rough) > early_stop_baseline:
                return rough
        for _ in range(_n_warmup or int(warmup / estimate)):
            call()
        return timer(call, _n_repeat or max(1, int(rep / estimate)), between)

    where = default_device() if device is None else torch.device(device)
    if where.type != "cuda" or not torch.cuda.is_available():
        times = measure(by_clock, lambda: None, lambda: None, 1)
    else:
        with torch.cuda.device(where):
            wait = between = torch.cuda.synchronize
            if backend != "wall":
                # Complex, so that its kernel's name tells it from the caller's in a trace.
                cache = torch.empty(cache_size << 17, dtype=torch.complex64, device=where)
                between = lambda: cache.fill_(1)  # noqa: E731
                between()
            times = measure(_TIMERS[backend], between, wait, _ESTIMATE_RUNS)
    return summary(times, quantiles, return_mode)
