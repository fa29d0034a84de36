"""The entry points that make kernels from functions: `kernel`, `jit`, `compile` and `par_compile`."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from tl2triton.failures import pass_over
from tl2triton.frontend import PrimFunc
from tl2triton.frontend.calls import Front, key_of
from tl2triton.frontend.eager import Place, Template
from tl2triton.hardware.target import PORTABLE
from tl2triton.pytorch import handles, symbols
from tl2triton.runtime import forks
from tl2triton.runtime.captures import Watch, Watcher
from tl2triton.runtime.kernel import Kernel
from tl2triton.runtime.settings import with_flags
from tl2triton.runtime.tilelang_api import TUNED, TileLangJitMembers, default_target, write_debug_files


def compile(
    func: Any = None,
    out_idx: Any = None,
    execution_backend: Any = None,
    target: Any = None,
    target_host: Any = None,
    verbose: Any = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: Any = None,
    *,
    debug_root_path: Any = None,
    tune: bool = False,
    **options: Any,
) -> Kernel:
    """The kernel of a prim_func. `out_idx` names the parameters that a call allocates and returns.

    The other keywords are [options](api.md#options). `execution_backend`, `target_host` and `verbose` have no effect.
    """
    configs = with_flags(pass_configs, compile_flags)
    target = default_target() if target is None else target
    made = Kernel(func, out_idx, pass_configs=configs, options=options, tune=tune, target=target)
    if debug_root_path:
        write_debug_files(made, debug_root_path, made.__name__)
    return made


def par_compile(
    funcs: Iterable[Any],
    *args: Any,
    num_workers: int | None = None,
    ignore_error: bool = False,
    executor: Any = None,
    **settings: Any,
) -> list[Any]:
    """`compile` for each function, built ahead in threads. With `ignore_error`, one that fails gives None."""
    return _in_threads(
        [functools.partial(compile, func, *args, **settings) for func in funcs], num_workers, ignore_error
    )


def _in_threads(makers: Sequence[Callable[[], Kernel]], workers: int | None, ignore_error: bool) -> list[Any]:
    def built(make: Callable[[], Kernel]) -> Kernel | None:
        made = None
        try:
            made = make()
            made.lowered() if made.target is PORTABLE else made.build()
        except Exception as error:
            if not ignore_error:
                raise
            if made is not None:
                pass_over(error, "par_compile gives None for the kernel")
            logging.getLogger(__name__).warning("a kernel did not compile: %s", error)
            return None
        return made

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(built, makers))


@dataclass(slots=True)
class _Known:
    """The kernels for one set of build-time arguments, valid while what the function read is `unchanged`.

    An eager-style function has one for each result of `read`. A factory has no `read`, and one `kernel`.
    """

    unchanged: Callable[[], bool] | None
    read: Callable[[Sequence[Any]], tuple[Any, ...]] | None
    kernels: dict[tuple[Any, ...], Kernel]
    kernel: Kernel


class JitFunction(TileLangJitMembers):
    """A function under `jit` or `kernel`.

    It builds again when something that it reads has changed: an attribute or item of an argument, or a global or
    captured value, in its own code or in the macros, functions and methods of yours that it calls; those of other
    installed packages are not read. Logs and counters that it writes itself do not count, nor does redefining a
    function. A graph that `torch.compile` has traced keeps the kernel that it traced.
    """

    def __init__(self, function: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        self._front = Front(function)
        functools.update_wrapper(self, function)
        self.func, self.signature, self.settings = function, self._front.signature, settings
        self.out_idx, self.pass_configs = settings.get("out_idx"), settings.get("pass_configs")
        self.handle = handles.handle_for(self)
        self._lock = threading.RLock()
        self._split: Callable[..., Any] | None = None
        self._known: dict[Hashable, _Known] = {}
        self._watches: dict[Hashable, Watch] = {}
        self._templates: dict[Hashable, Template] = {}
        self._kernel_cache: dict[Hashable, Kernel] = {}
        self._recent: Kernel | None = None

    def __repr__(self) -> str:
        return f"<jit function {self.func.__qualname__}>"

    def __deepcopy__(self, memo: Any) -> JitFunction:
        return self

    def __reduce__(self) -> str:
        """Pickled by name, as a function is."""
        return self.func.__qualname__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and next(iter(self.signature.parameters), None) == "self"
        return MethodType(self, instance) if is_method else self

    def with_pass_configs(self, pass_configs: Mapping[Any, Any]) -> JitFunction:
        """The same function with these pass configs over its own."""
        return JitFunction(self.func, {**self.settings, "pass_configs": {**(self.pass_configs or {}), **pass_configs}})

    # Calling

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """A factory gives its kernel for these arguments. An eager-style function runs it, and gives its outputs."""
        if is_dynamo_compiling():
            from tl2triton.pytorch.operators import traced_call

            return traced_call(self.handle, *args, **kwargs)
        kernel, arguments = self.resolve(*args, **kwargs)
        return kernel if arguments is None else kernel(*arguments)

    def resolve(self, /, *args: Any, **kwargs: Any) -> tuple[Kernel, tuple[Any, ...] | None]:
        """The kernel for a call, and its run-time arguments: None for a factory, whose call gives the kernel."""
        try:
            arguments, key = self._split(*args, **kwargs)  # type: ignore[misc]
            known = self._known[key]
            if known.unchanged is None or known.unchanged():
                if known.read is None:
                    self._recent = known.kernel
                    return known.kernel, None
                self._recent = kernel = known.kernels[known.read(arguments)]
                return kernel, arguments
        except (LookupError, TypeError, AttributeError):
            pass
        return self._resolve_anew(args, kwargs)

    def _resolve_anew(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Kernel, tuple[Any, ...] | None]:
        if TUNED in kwargs:
            return self.resolve(*args, **{name: kwargs[name] for name in kwargs if name != TUNED} | kwargs[TUNED])
        if any(isinstance(value, symbols.KINDS) for value in (*args, *kwargs.values())):
            args, kwargs = symbols.fixed(self.func.__name__, self.signature, self.run_time_names(), args, kwargs)
        if self._split and self._front.is_eager:
            # Reports a missing tensor as Python would, not as the size that it leaves unknown.
            self._split(*args, **kwargs)
        with forks.postponed(), self._lock:
            kernel, watch = self._compile(args, kwargs)
            self._split = self._split or self._front.splitter()
            arguments, key = self._split(*args, **kwargs)
            known, unchanged = self._known.get(key), watch.unchanged if watch else None
            if not self._front.is_eager:
                self._known[key] = _Known(unchanged, None, {}, kernel)
                return kernel, None
            if known is None or known.unchanged is not unchanged:
                given, named = self._front.given(args, kwargs)
                known = self._known[key] = _Known(unchanged, self._template(given).reader(named), {}, kernel)
            # A size that the usual tensor does not show, because it came as None, is looked up in full each time.
            with contextlib.suppress(LookupError, TypeError, AttributeError):
                sizes = known.read(arguments)  # type: ignore[misc]
                symbols.warn_of(self.func.__name__, sizes)
                known.kernels[sizes] = kernel
            return kernel, arguments

    def sanitize(self, /, *args: Any, **kwargs: Any) -> Any:
        """Evaluates a call with checks, and returns what the call returns."""
        kernel, arguments = self.resolve(*args, **kwargs)
        if arguments is None:
            raise TypeError(f"{self.func.__name__} is a factory; sanitize the kernel that it returns")
        return kernel.sanitize(*arguments)

    # Building

    def _key(self, arguments: Mapping[str, Any]) -> Hashable:
        keys = {name: key_of(value) for name, value in arguments.items()}
        for name, key in keys.items():
            try:
                hash(key)
            except TypeError:
                kind = type(arguments[name]).__name__
                raise TypeError(f"{name} selects a kernel, so it must be hashable, which this {kind} is not") from None
        return tuple(keys.values())

    @functools.cached_property
    def _watcher(self) -> Watcher:
        return Watcher(self.func, self._front.source)

    def _fixed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The build-time arguments."""
        front = self._front
        return {name: value for name, value in given.items() if not (front.takes_tensors() and name in front.run_time)}

    def watch(self, given: Mapping[str, Any]) -> Watch:
        """A watch on the values that the function may read, given these arguments, and that may change."""
        with forks.postponed(), self._lock:
            return self._watcher.watch(self._fixed(given).values())

    def _watched(self, given: Mapping[str, Any]) -> tuple[Hashable, Watch]:
        """The key of the build-time arguments, and a watch on what else the function may read."""
        key = self._key(self._fixed(given))
        watch = self._watches.get(key)
        if watch is None or not watch.unchanged():
            watch = self._watches[key] = self.watch(given)
        return key, watch

    def _built(self, given: Mapping[str, Any], cache: dict[Hashable, Any], more: Hashable, build: Any) -> Any:
        """What `build` gives, unless that is None: once for each state of what the function reads, and each `more`."""
        key, watch = self._watched(given)
        if (key, watch.state, more) in cache:
            return cache[key, watch.state, more]
        made = build()
        if self._watcher.has_learnt(watch):
            self._watches.clear()
            self._known.clear()
            _, watch = self._watched(given)
        if made is not None:
            cache[key, watch.state, more] = made
        return made

    def _template(self, given: Mapping[str, Any]) -> Template:
        self._front.require(given)
        return self._built(given, self._templates, (), lambda: self._front.template(given))

    def compile(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """The kernel for these arguments, not run. A `T.const` size given by name may stand in for a tensor."""
        with forks.postponed(), self._lock:
            return self._compile(args, kwargs)[0]

    def _compile(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Kernel, Watch]:
        front = self._front
        given, named = front.given(args, kwargs)
        if not front.takes_tensors():
            more = self._key(named), tuple(given), tuple(named)
            kernel = self._built(given, self._kernel_cache, more, lambda: self._made(args, kwargs))
        if front.is_eager:
            template = self._template(given)
            sizes = template.sizes([given.get(name) for name in front.run_time], named)
            others = key_of({name: value for name, value in named.items() if name not in template.places})
            kernel = self._built(
                given, self._kernel_cache, (sizes, others), lambda: self._eager_kernel(template, given, sizes, named)
            )
        self._recent = kernel
        return kernel, self._watched(given)[1]

    def _made(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kernel | None:
        made = self._front.made(args, kwargs)
        return made if made is None or isinstance(made, Kernel) else self._kernel(made)

    def _kernel(self, func: PrimFunc) -> Kernel:
        made = compile(func, **{name: value for name, value in self.settings.items() if name != "debug_root_path"})
        if self.debug_root_path:
            write_debug_files(made, self.debug_root_path, self.func.__name__)
        return made

    def _eager_kernel(
        self, template: Template, given: Mapping[str, Any], sizes: Sequence[int], named: Mapping[str, Any]
    ) -> Kernel:
        # The template holds the arguments of an earlier call. A list among them may have changed since.
        if any(isinstance(value, Mapping | list | set | tuple) for value in self._fixed(given).values()):
            template = self._front.template(given)
        return self._kernel(self._eager_func(template, sizes, named))

    def _eager_func(self, template: Template, sizes: Sequence[int], named: Mapping[str, Any]) -> PrimFunc:
        built = template.build(sizes, named)
        if self.out_idx is not None:
            raise ValueError(f"{built.__name__} is eager-style, so it takes no out_idx: return tensors from T.empty")
        return built

    def missing(self, /, **values: Any) -> list[str]:
        """The names that `compile` still needs a value for."""
        front = self._front
        given, named = front.given((), values)
        if not front.takes_tensors() and not front.absent(given):
            front.made((), values)
        if front.absent(given) or not front.is_eager:
            return front.absent(given)
        return [name for name in self._template(given).places if name not in named]

    def run_time_names(self) -> list[str]:
        """The parameters that an eager-style function takes at run time. A factory has none."""
        names = list(self._front.run_time)
        return [] if self._front.is_eager is False else names

    def annotation(self, name: str) -> Any:
        """The value of a parameter's annotation; None where that names what is not there."""
        with contextlib.suppress(NameError, AttributeError, SyntaxError):
            return self._front.source.evaluate(self.signature.parameters[name].annotation)

    def constants(self, /, **values: Any) -> dict[str, list[Place]]:
        """Where an eager-style function's tensors show each of its `T.const` names, given the build-time arguments."""
        return self._front.template(self._front.given((), values)[0]).places

    def trace(self, /, **values: Any) -> PrimFunc | Kernel:
        """What the function builds, with every `T.const` given by name. Nothing is kept."""
        front = self._front
        if not front.takes_tensors() and (made := front.made((), values)) is not None:
            return made
        given, named = front.given((), values)
        template = front.template(given)
        return self._eager_func(template, template.sizes([None] * len(front.run_time), named), named)

    def get_tir(self, /, *args: Any, **kwargs: Any) -> PrimFunc:
        """The prim_func that `compile` would compile."""
        return self.compile(*args, **kwargs).prim_func

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False, executor: Any = None
    ) -> list[Any]:
        """`compile` for each tuple of arguments or dict of keywords, built ahead in threads."""
        calls = [((), config) if isinstance(config, Mapping) else (config, {}) for config in configs]
        makers = [functools.partial(self.compile, *args, **kwargs) for args, kwargs in calls]
        return _in_threads(makers, num_workers, ignore_error)

    # Looking inside

    @property
    def mode(self) -> str:
        """`"lazy"` for a factory and `"eager"` for an eager-style function; `"auto"` until a call shows which."""
        return {None: "auto", True: "eager", False: "lazy"}[self._front.is_eager]

    def _shown(self, /, *args: Any, **kwargs: Any) -> Kernel:
        return self._recent if self._recent and not args and not kwargs else self.compile(*args, **kwargs)

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        """The Triton module for these arguments or, with none, of the kernel last used."""
        return self._shown(*args, **kwargs).get_kernel_source()

    def explain(self, /, *args: Any, html: bool = False, **kwargs: Any) -> str:
        """The report of the kernel for these arguments or, with none, of the kernel last used."""
        return self._shown(*args, **kwargs).explain(html=html)

    @property
    def triton_kernel(self) -> Any:
        """That of the kernel last used."""
        return self._shown().triton_kernel

    @property
    def triton_kernels(self) -> list[Any]:
        """Those of the kernel last used."""
        return self._shown().triton_kernels


def jit(func: Any = None, **settings: Any) -> Any:
    """Makes a [jit function](api.md#jit-functions) of a factory or an eager-style function.

    It is a decorator, with or without the settings of `compile`.
    """
    if func is None or isinstance(func, int | list):
        return functools.partial(jit, **(settings if func is None else {"out_idx": func, **settings}))
    return compile(func, **settings) if isinstance(func, PrimFunc) else JitFunction(func, settings)


def kernel(func: Any = None, **settings: Any) -> Any:
    """`jit` that also takes a function written as for `T.prim_func`, and then gives its kernel at once."""
    if func is None:
        return functools.partial(kernel, **settings)
    if not isinstance(func, PrimFunc):
        func = Front(func).whole_program() or func
    return jit(func, **settings)
