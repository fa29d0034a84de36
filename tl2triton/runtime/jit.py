"""The entry points that make kernels from functions: `kernel`, `jit`, `compile` and `par_compile`."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import MethodType
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling

from tl2triton.frontend import PrimFunc
from tl2triton.frontend.calls import Front, key_of
from tl2triton.frontend.eager import Template
from tl2triton.hardware.target import PORTABLE
from tl2triton.language.directives import configs_of_flags
from tl2triton.pytorch import handles
from tl2triton.runtime.kernel import Kernel
from tl2triton.toolchain.failures import pass_over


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

    `options` are the fields of `passes.context.Options`. TileLang's choices of back end and host have no effect.
    """
    configs = {**configs_of_flags(compile_flags), **(pass_configs or {})}
    return Kernel(func, out_idx, pass_configs=configs, options=options, tune=tune, target=target)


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


class _Family(NamedTuple):
    """The kernels of an eager-style function for one set of build-time arguments, by what `read` gives."""

    read: Callable[[Sequence[Any]], tuple[Any, ...]]
    kernels: dict[tuple[Any, ...], Kernel]


class JitFunction:
    """A function under `jit` or `kernel`. A call of a factory gives a kernel; an eager-style call runs one."""

    def __init__(self, function: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        self._front = Front(function)
        functools.update_wrapper(self, function)
        self.func, self.signature, self.settings = function, self._front.signature, settings
        self.out_idx, self.pass_configs = settings.get("out_idx"), settings.get("pass_configs")
        self.handle = handles.handle_for(self)
        self._lock = threading.RLock()
        self._split: Callable[..., Any] | None = None
        self._known: dict[Hashable, Any] = {}
        """For the key of a call's build-time arguments: a factory's kernel, or a `_Family`."""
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
            if type(known) is _Family:
                self._recent = kernel = known.kernels[known.read(arguments)]
                return kernel, arguments
            self._recent = known
            return known, None
        except (LookupError, TypeError, AttributeError):
            pass
        return self._resolve_anew(args, kwargs)

    def _resolve_anew(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Kernel, tuple[Any, ...] | None]:
        if self._split and self._front.is_eager:
            # Reports a missing tensor as Python would, not as the size that it leaves unknown.
            self._split(*args, **kwargs)
        kernel = self.compile(*args, **kwargs)
        self._split = self._split or self._front.splitter()
        arguments, key = self._split(*args, **kwargs)
        if not self._front.is_eager:
            self._known[key] = kernel
            return kernel, None
        if key not in self._known:
            given, named = self._front.given(args, kwargs)
            self._known[key] = _Family(self._template(given).reader(named), {})
        # A size that the usual tensor does not show, because it came as None, is looked up in full each time.
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            self._known[key].kernels[self._known[key].read(arguments)] = kernel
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

    def _template(self, given: Mapping[str, Any]) -> Template:
        key = self._key({name: value for name, value in given.items() if name not in self._front.run_time})
        if key not in self._templates or self._front.absent(given):
            self._templates[key] = self._front.template(given)
        return self._templates[key]

    def compile(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """The kernel for these arguments, not run. A `T.const` size given by name may stand in for a tensor."""
        front = self._front
        given, named = front.given(args, kwargs)
        key: Hashable
        with self._lock:
            if not front.takes_tensors():
                key = self._key({**given, **named}), tuple(given), tuple(named)
                if key not in self._kernel_cache and (made := front.made(args, kwargs)) is not None:
                    self._kernel_cache[key] = made if isinstance(made, Kernel) else compile(made, **self.settings)
            if front.is_eager:
                template = self._template(given)
                sizes = template.sizes([given.get(name) for name in front.run_time], named)
                key = template, sizes, key_of({n: value for n, value in named.items() if n not in template.places})
                if key not in self._kernel_cache:
                    self._kernel_cache[key] = self._eager_kernel(template.build(sizes, named))
            self._recent = self._kernel_cache[key]
            return self._recent

    def _eager_kernel(self, built: PrimFunc) -> Kernel:
        if self.out_idx is not None:
            raise ValueError(f"{built.__name__} is eager-style, so it takes no out_idx: return tensors from T.empty")
        return compile(built, **self.settings)

    def missing(self, /, **values: Any) -> list[str]:
        """The names that `compile` still needs a value for."""
        front = self._front
        given, named = front.given((), values)
        if not front.takes_tensors() and not front.absent(given):
            front.made((), values)
        if front.absent(given) or not front.is_eager:
            return front.absent(given)
        return [name for name in self._template(given).places if name not in named]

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

    def _shown(self, /, *args: Any, **kwargs: Any) -> Kernel:
        return self._recent if self._recent and not args and not kwargs else self.compile(*args, **kwargs)

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        """The Triton module for these arguments or, with none, of the kernel last used."""
        return self._shown(*args, **kwargs).get_kernel_source()

    def explain(self, /, *args: Any, html: bool = False, **kwargs: Any) -> str:
        """The compiler's decisions for these arguments or, with none, for the kernel last used."""
        return self._shown(*args, **kwargs).explain(html=html)

    @property
    def triton_kernel(self) -> Any:
        return self._shown().triton_kernel

    @property
    def triton_kernels(self) -> list[Any]:
        return self._shown().triton_kernels


def jit(func: Any = None, **settings: Any) -> Any:
    """Decorates a factory or an eager-style function. The settings are those of `compile`."""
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
