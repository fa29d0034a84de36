"""Compiling, checking and timing each configuration."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import torch
from tqdm import tqdm

from tl2triton.failures import CacheMiss, FallbackWarning, pass_over
from tl2triton.hardware.device import current_target
from tl2triton.profiler import KernelParam, Profiler, TensorSupplyType
from tl2triton.profiler.profiler import copies
from tl2triton.runtime import settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProfileArgs:
    """How a trial is run. `warmup` and `rep` count runs on a GPU, and milliseconds in the slow interpreter."""

    warmup: int = 25
    rep: int = 100
    timeout: float = 100
    """Seconds. A configuration whose first run takes longer is dropped."""
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[[list[KernelParam]], Sequence[Any]] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[..., Any] | None = None
    cache_input_tensors: bool = False
    backend: str = "event"
    early_stop: bool = False
    early_stop_factor: float = 2.0

    def __post_init__(self) -> None:
        if self.early_stop_factor < 1:
            raise ValueError(f"early_stop_factor must be at least 1, not {self.early_stop_factor}")


def _names_a_back_end(name: str, value: Any) -> bool:
    """A trial's `backend` is its timer, which has other names."""
    return name == "backend" and value in settings.BACKENDS


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that are fields of `ProfileArgs`, and the rest. Old programs give both kinds together."""
    names = {field.name for field in fields(ProfileArgs)}
    trial = {name: value for name, value in options.items() if name in names and not _names_a_back_end(name, value)}
    return trial, {name: value for name, value in options.items() if name not in trial and name != "profiler"}


@dataclass
class Trial:
    """One configuration, and what became of it."""

    config: Mapping[str, Any]
    kernel: Any = None
    latency: float | None = None
    error: Exception | None = None
    compiled: bool = False

    @property
    def reason(self) -> str:
        return f"{type(self.error).__name__}: {self.error}"

    def attempt(self, step: Callable[[Trial], object]) -> None:
        """Takes a step, unless an earlier one failed."""
        if self.error is None:
            try:
                step(self)
            except (FallbackWarning, CacheMiss):
                raise
            except Exception as error:
                self.error = error
                logger.warning("skipping %s: %s", dict(self.config), self.reason)


@contextmanager
def _compiling(trial: Trial) -> Iterator[None]:
    """Round the steps that run none of the user's code, where an exception is the compiler's own failure."""
    try:
        yield
    except Exception as error:
        pass_over(error, f"the autotuner skips {dict(trial.config)}")
        raise


def available_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _compile_threads() -> int:
    def setting(name: str, default: float) -> float:
        value = float(os.environ.get(f"TILELANG_AUTO_TUNING_{name}") or 0)
        return value if value > 0 else default

    wanted = setting("CPU_COUNTS", available_cpus() * setting("CPU_UTILITIES", 1))
    return max(1, int(min(wanted, setting("MAX_CPU_COUNT", wanted))))


def _precompile(trial: Trial) -> None:
    with _compiling(trial):
        if current_target().backend == "portable":
            trial.kernel.get_kernel_source()
        else:
            trial.kernel.build()
    trial.compiled = True


def compile_all(trials: Sequence[Trial]) -> None:
    """Compiles in threads, since Triton's passes and ptxas run outside the interpreter's lock."""
    gpu: Any = (torch.cuda.current_device(),) if torch.cuda.is_available() else ()
    pool = ThreadPoolExecutor(_compile_threads(), initializer=torch.cuda.set_device if gpu else None, initargs=gpu)
    try:
        jobs = [pool.submit(trial.attempt, _precompile) for trial in trials]
        for job in tqdm(as_completed(jobs), "Compiling", len(jobs)):
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)


class Bench:
    """Checks and times kernels, always on copies of the inputs, which a kernel or a reference may write to."""

    def __init__(self, args: ProfileArgs, inputs: Sequence[Any] | None) -> None:
        self.args, self.given = args, inputs
        self.supplied: tuple[list[KernelParam], Sequence[Any]] | None = None
        self.best = float("inf")

    def check_inputs(self, kernel: Any) -> None:
        """Fails before anything is compiled where there would be nothing to run a kernel on."""
        if self.given is None and self.args.supply_prog is None:
            for param in Profiler(kernel)._get_params():
                if param.is_scalar() or not all(isinstance(extent, int) for extent in param.shape):
                    what = "is a scalar" if param.is_scalar() else "has a dynamic shape"
                    raise ValueError(f"{param.name} {what}, so tuning needs set_autotune_inputs(...) or supply_prog")

    def run_all(self, trials: Sequence[Trial], ended: Callable[[int, Trial], None]) -> None:
        with tqdm(trials, "Timing") as progress:
            for index, trial in enumerate(progress):
                trial.attempt(self._run)
                ended(index, trial)
                progress.set_postfix(best_ms=self.best)

    def reference_latency(self, kernel: Any) -> float | None:
        profiler = Profiler(kernel, self.args.supply_type)
        return self._time(profiler, self.args.ref_prog, self._inputs(profiler)) if self.args.ref_prog else None

    def _inputs(self, profiler: Profiler) -> Sequence[Any]:
        if self.given is not None:
            return self.given
        params, supply = profiler._get_params(), self.args.supply_prog
        if not (self.args.cache_input_tensors and self.supplied and self.supplied[0] == params):
            self.supplied = params, supply(params) if supply else profiler._get_inputs()
        return self.supplied[1]

    def _run(self, trial: Trial) -> None:
        args, profiler = self.args, Profiler(trial.kernel, self.args.supply_type)
        inputs = self._inputs(profiler)
        given = copies(inputs)
        trial.kernel.arguments(*given)
        with _compiling(trial):
            trial.kernel.precompile(*given)
        start = time.monotonic()
        trial.kernel(*given)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if 0 < args.timeout < time.monotonic() - start:
            raise TimeoutError(f"one run took more than {args.timeout} s")
        if args.ref_prog and not args.skip_check:
            self._check(profiler, args.ref_prog, inputs)
        limit = self.best * args.early_stop_factor if args.early_stop else None
        trial.latency = latency = self._time(profiler, trial.kernel, inputs, limit)
        self.best = min(self.best, latency)

    def _check(self, profiler: Profiler, ref_prog: Callable[..., Any], inputs: Sequence[Any]) -> None:
        def reference(*values: Any) -> Any:
            return ref_prog(*copies(values))

        args = self.args
        if args.manual_check_prog:
            profiler.manual_assert_close(reference, copies(inputs), args.manual_check_prog)
        else:
            profiler.assert_allclose(reference, copies(inputs), args.atol, args.rtol, args.max_mismatched_ratio)

    def _time(self, profiler: Profiler, function: Any, inputs: Sequence[Any], limit: float | None = None) -> float:
        args = self.args
        on_gpu = any(isinstance(value, torch.Tensor) and value.is_cuda for value in inputs)
        counts = (args.warmup, args.rep) if on_gpu else (0, 0)
        return profiler.do_bench(
            function, args.warmup, args.rep, *counts, copies(inputs), args.backend, early_stop_baseline=limit
        )
