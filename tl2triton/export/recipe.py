"""Builds a user's function in several configurations, with some of its sizes left to run time."""

from __future__ import annotations

import contextlib
import inspect
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import PrimFunc, assumptions, survey
from tl2triton.frontend.source import Source, signature_of
from tl2triton.frontend.values import Value
from tl2triton.ir.expr import Var
from tl2triton.runtime import jit
from tl2triton.runtime.kernel import Kernel

PASS_CONFIGS = "pass_configs"


class NoKernelError(TypeError):
    """A function gave something that is no kernel."""


def kernel_of(name: str, item: Any, values: Mapping[str, Any]) -> Kernel:
    """`item` is a kernel, a prim_func, or a function that gives one."""
    if not isinstance(item, Kernel | PrimFunc):
        item = (item.compile if isinstance(item, jit.JitFunction) else item)(**values)
    if isinstance(item, jit.JitFunction | PrimFunc):
        item = item.compile() if isinstance(item, jit.JitFunction) else jit.compile(item)
    if not isinstance(item, Kernel):
        raise NoKernelError(f"{name} returned {type(item).__name__}, not a kernel or a T.prim_func")
    return item


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, CodeType) else ()


@dataclass(frozen=True, eq=False)
class Recipe:
    """What to translate under one name."""

    name: str
    item: Any
    values: Mapping[str, Any] = field(default_factory=dict)
    """Build-time arguments. That of a dynamic size is an example."""
    configs: Sequence[Mapping[str, Any]] = ({},)
    dynamic: Sequence[str] = ()
    tunable: Sequence[str] = ()
    """The names in the source's own autotune list, which its author holds to leave the results alone."""

    @property
    def function(self) -> Any:
        """The plain function under the item's decorators, if it has one."""
        found = None if isinstance(self.item, Kernel | PrimFunc) else inspect.unwrap(self.item)
        return found if isinstance(found, FunctionType) else None

    @property
    def defaults(self) -> dict[str, Any]:
        params = signature_of(self.function).parameters.values() if self.function else ()
        return {param.name: param.default for param in params if param.default is not param.empty}

    def build(self, config: Mapping[str, Any]) -> Kernel:
        return self._built(self.item, {**self.values, **config})

    def _built(self, item: Any, given: Mapping[str, Any]) -> Kernel:
        values = dict(given)
        if isinstance(item, jit.JitFunction) and PASS_CONFIGS not in item.signature.parameters:
            item = item.with_pass_configs(configs) if (configs := values.pop(PASS_CONFIGS, None)) else item
        if not self.dynamic:
            return kernel_of(self.name, item, values)

        def make(sizes: Sequence[Var]) -> Kernel:
            return kernel_of(self.name, item, {**values, **{size.name: Value(size) for size in sizes}})

        try:
            kernel, checks = assumptions.assuming(lambda: {Var(name): values.get(name) for name in self.dynamic}, make)
        except CompileError as error:
            if "run time" in error.message or "run-time" in error.message or "constant" in error.message:
                error.hint = "a size that shapes a tile, or that Python needs, cannot be --dynamic; use --config"
            raise
        program = kernel.prim_func.program
        checks += assumptions.ranges(program, self.dynamic)
        known = {*program.params, *(x for param in program.params for x in _variables(param))}
        for name in set(self.dynamic) - {var.name for var in known if isinstance(var, Var)}:
            raise CompileError(f"--dynamic {name}: no tensor of {self.name} has it in its shape", program.loc)
        checked = replace(kernel.prim_func, program=replace(program, checks=(*checks, *program.checks)))
        return Kernel(checked, kernel.out_idx, pass_configs=kernel.pass_configs, options=kernel.options)

    def surveyed(self, config: Mapping[str, Any], changes: Mapping[str, Any]) -> tuple[Kernel, survey.Survey] | None:
        """A build with other values for some numbers, only to see what each is for. None if it fails.

        A cache of the user's may keep what this builds, so no build that is to run may follow it.
        """
        function = self.function
        if function is None:
            return None
        given = {**self.defaults, **self.values, **config}
        shared = [
            x
            for x in dict.fromkeys(_global_names(function.__code__))
            if type(function.__globals__.get(x)) in (int, float)
        ]
        before = {name: function.__globals__[name] for name in shared}
        quiet = contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO())
        with survey.surveyed(changes) as found, warnings.catch_warnings(), quiet[0], quiet[1]:
            warnings.simplefilter("ignore")
            order = [*signature_of(function).parameters, *given]
            values = {x: given[x] if x in self.dynamic else found.note(x, given[x]) for x in order if x in given}
            try:
                function.__globals__.update({name: found.note(name, value) for name, value in before.items()})
                is_eager = isinstance(self.item, jit.JitFunction) and self.item.mode == "eager"
                passed = {
                    x: value for x, value in values.items() if not is_eager or x in (*self.values, *config, *changes)
                }
                return self._built(self._surveying(function, found), passed), found
            except (Exception, SystemExit):
                return None
            finally:
                function.__globals__.update(before)

    def _surveying(self, function: FunctionType, found: survey.Survey) -> Any:
        """The item with no cache, and a factory's assignments noted, as a traced function's always are."""
        is_jit = isinstance(self.item, jit.JitFunction)
        inner: Callable[..., Any] = self.item.func if is_jit else self.item
        if inner is function and not (is_jit and self.item.mode == "eager"):
            inner = Source(function).noting(found.note)
        return jit.JitFunction(inner, self.item.settings) if is_jit else inner


def _variables(param: Any) -> set[Var]:
    extents = (*getattr(param, "shape", ()), *(getattr(param, "strides", None) or ()))
    return {var for extent in extents for var in extent.variables}
