"""The search over configurations, and its memory on disk."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tl2triton.autotuner.describe import describe
from tl2triton.autotuner.inputs import get_autotune_inputs
from tl2triton.autotuner.records import Reporter, Sink
from tl2triton.autotuner.result import AutotuneResult, CompileArgs
from tl2triton.autotuner.trials import Bench, ProfileArgs, Trial, compile_all, split_options
from tl2triton.cache import store
from tl2triton.cache.fingerprint import first_fields, later_fields
from tl2triton.failures import logger
from tl2triton.frontend.source import signature_of
from tl2triton.hardware import device

Config = Mapping[str, Any]

PASS_CONFIGS = "pass_configs"
"""The one key of a configuration that is not an argument of the function."""
_COMPILE_ARGS = ("execution_backend", "target_host", "verbose", PASS_CONFIGS, "compile_flags")


def keywords(config: Config) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name != PASS_CONFIGS}


def check_configs(configs: Sequence[Config], function: Callable[..., Any]) -> None:
    if not configs:
        raise ValueError("there are no configurations to tune")
    for config in configs:
        if not isinstance(config, Mapping):
            raise TypeError(f"configs: expected a list of dicts of arguments, got the item {config!r}")
    parameters = signature_of(function).parameters
    unknown = {name for config in configs for name in keywords(config)} - parameters.keys()
    if unknown and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        raise ValueError(f"Unused keys in config: the function has no parameter {', '.join(sorted(unknown))}")


def _key(trials: Sequence[Trial], args: ProfileArgs, inputs: Sequence[Any] | None, former: bool = False) -> str:
    """Names everything that the winner depends on: the programs themselves, the device, the checks and the inputs."""
    kernels = (trial.kernel for trial in trials)
    programs = [(x.lasting_fingerprint if former else x.tuning_fingerprint) if x else "" for x in kernels]
    gpu = getattr(device.properties(torch.cuda.current_device()), "name", "") if torch.cuda.is_available() else ""
    settings = [*first_fields(args).values(), *sorted(later_fields(args).items())]
    return store.lasting_key(gpu, *programs, *map(describe, [*settings, *(inputs or ())]))


def _made(make: Callable[[Config], Any], configs: Sequence[Config]) -> list[Trial]:
    trials = [Trial(config) for config in configs]
    for trial in trials:
        trial.attempt(lambda trial: setattr(trial, "kernel", make(trial.config)))
    return trials


def _measure(
    trials: Sequence[Trial], args: ProfileArgs, inputs: Sequence[Any] | None, reporter: Reporter
) -> dict[str, Any]:
    bench = Bench(args, inputs)
    for trial in trials:
        if trial.kernel:
            bench.check_inputs(trial.kernel)
    compile_all(trials)
    bench.run_all(trials, reporter.trial)
    latencies = {n: trial.latency for n, trial in enumerate(trials) if trial.latency is not None}
    if not latencies:
        first = trials[0]
        message = f"Auto-tuning failed: none of the {len(trials)} configurations works; {dict(first.config)} gave"
        raise RuntimeError(f"{message} {first.reason}") from first.error
    best = min(latencies, key=latencies.__getitem__)
    return {
        "best": best,
        "latency": latencies[best],
        "ref_latency": bench.reference_latency(trials[best].kernel),
        "failures": [(n, trial.reason) for n, trial in enumerate(trials) if trial.error],
    }


def tune(
    make: Callable[[Config], Any],
    configs: Sequence[Config],
    args: ProfileArgs,
    given_inputs: Callable[[], Sequence[Any] | None],
    on_trial: Sink | None = None,
) -> AutotuneResult:
    """Finds the fastest kernel that `make` gives for one of `configs`, or recalls it.

    `given_inputs` is asked once the kernels are made. Where it gives None, trials run on generated inputs.
    """
    trials = _made(make, configs)
    remember = os.environ.get("TILELANG_AUTO_TUNING_DISABLE_CACHE", "0").lower() in ("", "0", "false")
    inputs = given_inputs()
    key, reporter = _key(trials, args, inputs), Reporter(on_trial, args)
    found = store.load_renamed("autotune", key, _key(trials, args, inputs, former=True)) if remember else None
    if found is None:
        name = next((trial.kernel.__name__ for trial in trials if trial.kernel), "a function")
        logger.info("cache miss for the tuning of %s: none has these programs, inputs, checks and model of GPU", name)
        found = _measure(trials, args, inputs, reporter)
        if remember:
            store.save("autotune", key, found)
    else:
        reporter.cache_hit()
    best = trials[found["best"]]
    failures = [(dict(configs[n]), trials[n].reason if trials[n].error else reason) for n, reason in found["failures"]]
    result = AutotuneResult(found["latency"], dict(best.config), found["ref_latency"], best.kernel, failures)
    best.kernel.update_tuner_result(result.latency, result.config, result.ref_latency)
    return result


class AutoTuner:
    """Tunes a function that takes a configuration as keywords and returns a prim_func."""

    def __init__(self, fn: Callable[..., Any], configs: Sequence[Config] | Callable[..., Sequence[Config]]) -> None:
        self.fn, self.configs = fn, configs
        self.compile_args: Mapping[str, Any] = CompileArgs()
        self.profile_args = ProfileArgs()
        self.inputs: Sequence[Any] | None = None
        self.jit_compile: Callable[..., Any] | None = None
        """If set, it makes the kernel of each configuration, in place of `fn` and `compile_args`."""
        self._call: tuple[Sequence[Any], dict[str, Any]] = (), {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Any) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, out_idx: Any = None, target: Any = None, *more: Any, **options: Any) -> AutoTuner:
        """Takes the arguments of `compile`, and fields of `ProfileArgs`."""
        if len(more) > len(_COMPILE_ARGS):
            raise TypeError(f"set_compile_args takes at most {len(_COMPILE_ARGS) + 2} positional arguments")
        trial, rest = split_options(dict(**dict(zip(_COMPILE_ARGS, more, strict=False)), **options))
        self.compile_args = CompileArgs(out_idx=out_idx, target=target, **rest)
        self.profile_args = replace(self.profile_args, **trial)
        return self

    def set_profile_args(self, *args: Any, **kwargs: Any) -> AutoTuner:
        """Takes the fields of `ProfileArgs`."""
        given = inspect.signature(ProfileArgs).bind(*args, **kwargs).arguments
        self.profile_args, self.inputs = replace(self.profile_args, **given), get_autotune_inputs()
        return self

    def set_kernel_parameters(self, k_parameters: tuple[Sequence[Any], Any], f_parameters: Any = None) -> None:
        """Takes a call as `(args, keyword items)`, which a function in place of `configs` is then given."""
        self._call = k_parameters[0], dict(k_parameters[1])

    @property
    def write_cache_dir(self) -> Path:
        return store.directory() / store.FORMAT / "autotune"

    def generate_cache_key(self, parameters: Any = None, extra_parameters: Any = None) -> str:
        """The name that `run()` keeps its result under. It comes from the programs, so the arguments add nothing."""
        return _key(_made(self._make, self._configs()), self.profile_args, self._inputs())

    def run(
        self,
        warmup: int | None = None,
        rep: int | None = None,
        timeout: float | None = None,
        use_pipeline: bool = False,
        enable_grouped_compile: bool = False,
        group_compile_size: int = 2,
        benchmark_devices: Sequence[int] | None = None,
        benchmark_multi_gpu: bool = False,
        early_stop: bool | None = None,
        early_stop_factor: float | None = None,
        on_trial: Sink | None = None,
    ) -> AutotuneResult:
        """Compiles are always parallel and trials use the current device, so the options for those change nothing.

        `on_trial` is given a record of each configuration, or a single one where the result was remembered.
        """
        changes: dict[str, Any] = {"warmup": warmup, "rep": rep, "timeout": timeout}
        changes.update(early_stop=early_stop, early_stop_factor=early_stop_factor)
        args = replace(self.profile_args, **{name: value for name, value in changes.items() if value is not None})
        return tune(self._make, self._configs(), args, self._inputs, on_trial)

    __call__ = run

    def _configs(self) -> list[Config]:
        args, kwargs = self._call
        configs = list(self.configs(*args, **kwargs) if callable(self.configs) else self.configs)
        check_configs(configs, self.jit_compile or self.fn)
        return configs

    def _inputs(self) -> Sequence[Any] | None:
        return get_autotune_inputs() or self.inputs

    def _make(self, config: Config) -> Any:
        built = (self.jit_compile or self.fn)(**keywords(config))
        if hasattr(built, "get_profiler"):
            return built
        pass_configs = {**(self.compile_args.get(PASS_CONFIGS) or {}), **(config.get(PASS_CONFIGS) or {})}
        return CompileArgs(**{**self.compile_args, PASS_CONFIGS: pass_configs}).compile_program(built)
