"""`@autotune`, which goes above `@jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tl2triton.autotuner.inputs import get_autotune_inputs
from tl2triton.autotuner.result import AutotuneResult
from tl2triton.autotuner.trials import ProfileArgs, split_options
from tl2triton.autotuner.tuner import PASS_CONFIGS, AutoTuner, Config, check_configs, keywords, tune
from tl2triton.frontend.source import signature_of
from tl2triton.pytorch import handles
from tl2triton.runtime import jit as plain
from tl2triton.runtime.captures import Watch

Configs = Sequence[Config] | Callable[..., Sequence[Config]]

_OLD_FORM = ["args", "kwargs"]


def _likeness(value: Any) -> Any:
    """Equal for two arguments that the same configuration suits."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, *map(int, (*value.shape, *value.stride()))
    if isinstance(value, list | tuple):
        return tuple(map(_likeness, value))
    if isinstance(value, Mapping):
        return frozenset((name, _likeness(item)) for name, item in value.items())
    if isinstance(value, torch.SymInt):
        return int(value)
    plain_value = value is None or isinstance(value, int | float | str)
    return value if plain_value else (type(value), repr(value))


def _listed(configs: Configs, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Config]:
    """A function is given the call's arguments; in older programs, as the two values `(args, kwargs)`."""
    if not callable(configs):
        return list(configs)
    is_old = [str(param).partition(":")[0] for param in signature_of(configs).parameters.values()] == _OLD_FORM
    return list(configs(args, kwargs) if is_old else configs(*args, **kwargs))


class TunedFunction:
    """A jit function that finds its own tunable arguments, once for each set of the others."""

    def __init__(self, function: Any, configs: Configs, args: ProfileArgs, ignored: Collection[str]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.jit_impl, self.configs, self._args, self._ignored = function, configs, args, ignored
        self.handle = handles.handle_for(self)
        self._signature = signature_of(function)
        self._tuner_cache: dict[Hashable, tuple[Any, AutotuneResult | None]] = {}
        self._watches: dict[Hashable, Watch] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the jit function with the best configuration, which it first finds or recalls."""
        if is_dynamo_compiling():
            from tl2triton.pytorch.operators import traced_call

            return traced_call(self.handle, *args, **kwargs)
        if kwargs.pop("__return_kernel", False):
            return self.compile(*args, **kwargs)
        kernel, arguments = self.resolve(*args, **kwargs)
        return kernel if arguments is None else kernel(*arguments)

    def resolve(self, *args: Any, **kwargs: Any) -> tuple[Any, Sequence[Any] | None]:
        """The best kernel for a call, and its run-time arguments (None where the call gives the kernel)."""
        function, result = self._best(args, kwargs, called=True)
        kernel, arguments = function.resolve(*args, **kwargs, **keywords(result.config if result else {}))
        return self._labelled(kernel, result), arguments

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        """The best kernel, not run. As with `jit`, sizes given by name may stand in for tensors."""
        function, result = self._best(args, kwargs, called=False)
        return self._labelled(function.compile(*args, **kwargs, **keywords(result.config if result else {})), result)

    def candidates(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        """The keywords of each configuration that a call with these arguments chooses from."""
        return [keywords(config) for config in _listed(self.configs, args, kwargs)]

    def get_tunner(self) -> AutoTuner:
        """The same search as an `AutoTuner`. The spelling is TileLang's."""
        tuner = AutoTuner(self.jit_impl.func, self.configs).set_compile_args(**self.jit_impl.settings)
        return tuner.set_profile_args(**vars(self._args))

    @property
    def do_not_specialize(self) -> tuple[str, ...]:
        return tuple(sorted(self._ignored))

    def __getattr__(self, name: str) -> Any:
        """The options of a trial, such as `warmup`."""
        if name not in ProfileArgs.__dataclass_fields__:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._args, name)

    def get_tir(self, *args: Any, **kwargs: Any) -> Any:
        """The prim_func of the best kernel."""
        return self.compile(*args, **kwargs).prim_func

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        """The module of the best kernel."""
        return self.compile(*args, **kwargs).get_kernel_source()

    def choices(self, **kwargs: Any) -> list[tuple[Any, dict[str, Any]]]:
        """For each configuration that a call would try, a jit function and its keywords. It may try none."""
        configs = _listed(self.configs, (), kwargs)
        check_configs(configs, self.jit_impl)
        is_given = any(name in kwargs for config in configs for name in keywords(config))
        return [] if is_given else [(self._configured(config), keywords(config)) for config in configs]

    @staticmethod
    def _labelled(kernel: Any, result: AutotuneResult | None) -> Any:
        if result and kernel is not result.kernel:
            kernel.update_tuner_result(result.latency, result.config, result.ref_latency)
        return kernel

    def _best(self, args: Sequence[Any], kwargs: Mapping[str, Any], called: bool) -> tuple[Any, AutotuneResult | None]:
        """The jit function to call, and the tuner's result: None where the caller gave a tunable argument."""
        given = {**dict(zip(self._signature.parameters, args, strict=False)), **kwargs}
        spare = args[len(self._signature.parameters) :]
        key = _likeness([spare, {name: value for name, value in given.items() if name not in self._ignored}])
        if key not in self._tuner_cache or not (key in self._watches and self._watches[key].unchanged()):
            configs = _listed(self.configs, args, kwargs)
            check_configs(configs, self.jit_impl)
            if any(name in given for config in configs for name in keywords(config)):
                self._tuner_cache[key] = self.jit_impl, None
            elif handles.TRACED.get() or torch.compiler.is_compiling():
                name = self.jit_impl.__name__
                raise RuntimeError(f"call {name} with these sizes once before torch.compile or export, to tune it")
            else:
                result = self._tune(configs, args, kwargs, called)
                self._tuner_cache[key] = self._configured(result.config), result
            self._watches[key] = self.jit_impl.watch({n: v for n, v in given.items() if n not in self._ignored})
        return self._tuner_cache[key]

    def _tune(
        self, configs: Sequence[Config], args: Sequence[Any], kwargs: Mapping[str, Any], called: bool
    ) -> AutotuneResult:
        own: dict[Any, Sequence[Any] | None] = {}

        def make(config: Config) -> Any:
            function = self._configured(config)
            if not called:
                return function.compile(*args, **kwargs, **keywords(config))
            kernel, own["arguments"] = function.resolve(*args, **kwargs, **keywords(config))
            return kernel

        def inputs() -> Sequence[Any] | None:
            return get_autotune_inputs() or (None if self._args.supply_prog else own.get("arguments"))

        return tune(make, configs, self._args, inputs)

    def _configured(self, config: Config) -> Any:
        if not config.get(PASS_CONFIGS):
            return self.jit_impl
        return self.jit_impl.with_pass_configs(config[PASS_CONFIGS])


@dataclass
class _Checked:
    """What `autotuner.jit` makes of a function when it is given the options of a trial."""

    function: Callable[..., Any]
    options: Mapping[str, Any]


def jit(func: Any = None, **options: Any) -> Any:
    """`jit`, also taking `ref_prog` and the other options that TileLang kept here up to 0.1.4.

    With any of those, a call of the tuned function gives an `AutotuneResult`, as it did then.
    """
    if split_options(options)[0]:
        return lambda function: _Checked(function, options if func is None else {"out_idx": func, **options})
    return plain.jit(func, **options)


def autotune(
    func: Any = None,
    *,
    configs: Configs,
    do_not_specialize: Collection[str] | None = None,
    keys: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """Makes a jit function choose the fastest of `configs`, each a dict of its keyword arguments.

    `configs` may be a function of the call's arguments. A call that gives a tunable argument is not tuned. A change in
    an argument that `do_not_specialize` names keeps the configuration found before. `keys` has no effect, and the other
    options are the fields of `ProfileArgs`. See [Autotuning](compatibility.md#autotuning).
    """
    args, configs = ProfileArgs(**options), configs if callable(configs) else list(configs)

    def decorate(function: Any) -> Any:
        if isinstance(function, _Checked):
            return (
                AutoTuner(function.function, configs).set_profile_args(**options).set_compile_args(**function.options)
            )
        jitted = function if isinstance(function, plain.JitFunction) else plain.jit(function)
        return TunedFunction(jitted, configs, args, frozenset(do_not_specialize or ()))

    return decorate if func is None else decorate(func)
