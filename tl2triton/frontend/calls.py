"""How the arguments of a call to a jit function become a program."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import eager, parameters
from tl2triton.frontend.builder import NoBuildError, activated
from tl2triton.frontend.functions import PrimFunc
from tl2triton.frontend.locations import MissingValueError
from tl2triton.frontend.source import Source
from tl2triton.frontend.values import describe, dtype

_SIZES = "__sizes"


def key_of(value: Any) -> Any:
    """Equal for two build-time arguments only if they build the same program, which 1 and 1.0 need not."""
    if isinstance(value, Mapping):
        return dict, *((key_of(name), key_of(item)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return type(value), *map(key_of, value)
    if isinstance(value, set):
        return frozenset(map(key_of, value))
    return type(value), value.hex() if isinstance(value, float) else value


class Front:
    """A user's function: a factory that returns a prim_func, or an eager-style function that holds its kernels."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.source = function, Source(function)
        self.signature = self.source.signature
        self._takes_any_keyword = any(param.kind is param.VAR_KEYWORD for param in self.signature.parameters.values())
        self.is_eager: bool | None = None
        """None until a call shows which style it is."""

    @cached_property
    def run_time(self) -> dict[str, Any]:
        """The annotation of each parameter that an eager-style function takes at run time."""
        try:
            inner = [node for node in ast.walk(self.source.definition) if isinstance(node, ast.FunctionDef)][1:]
        except CompileError:
            # A factory needs no source.
            if not any(parameters.is_run_time(param.annotation) for param in self.signature.parameters.values()):
                return {}
            raise
        if any("prim_func" in ast.unparse(mark) for node in inner for mark in node.decorator_list):
            self.is_eager = False
            return {}
        found = eager.run_time_parameters(self.source)
        if any(not isinstance(annotation, dtype) or annotation == "handle" for annotation in found.values()):
            self.is_eager = True
        return found

    def takes_tensors(self) -> bool:
        """Whether the function is known to be eager-style, if only from its annotations."""
        return bool(self.run_time is not None and self.is_eager)

    def whole_program(self) -> PrimFunc | None:
        """The function's one program, if it has neither build-time parameters nor `T.const` sizes."""
        if not self.takes_tensors() or len(self.run_time) < len(self.signature.parameters):
            return None
        if any(param.default is not param.empty for param in self.signature.parameters.values()):
            return None
        template = self.template({})
        try:
            return None if template.places else template.build((), {})
        except MissingValueError:
            return None

    def made(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What a factory returns for a call, or None if the function turns out to be eager-style."""
        given, named = self.given(args, kwargs)
        self.require(given)
        if self.is_eager is None and self.run_time.keys() - given.keys():
            self.is_eager = True
        if self.is_eager:
            return None
        strangers = [] if self._takes_any_keyword else list(named)
        try:
            with activated(None):
                result = self.function(*args, **{name: kwargs[name] for name in kwargs if name not in strangers})
        except NoBuildError:
            if self.is_eager is False:
                raise
            self.is_eager = True
            return None
        if strangers:
            raise TypeError(f"{self.function.__name__}() got an unexpected keyword argument {strangers[0]!r}")
        if not hasattr(result, "program"):
            hint = "return the inner @T.prim_func, or write `with T.Kernel(...)` in this function"
            raise CompileError(f"{self.function.__name__} returned {describe(result)}", self.source.location(), hint)
        self.is_eager = False
        return result

    def given(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments, defaults included, by parameter; and the other keywords, which may name sizes."""
        params = self.signature.parameters
        own = {name: value for name, value in kwargs.items() if self._takes_any_keyword or name in params}
        try:
            bound = self.signature.bind_partial(*args, **own)
        except TypeError as error:
            raise TypeError(f"{self.function.__name__}: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments), {name: value for name, value in kwargs.items() if name not in params}

    def absent(self, given: Mapping[str, Any]) -> list[str]:
        """The build-time parameters that have no value."""
        spared = () if self.is_eager is False else self.run_time
        return [name for name in self.signature.parameters if name not in given and name not in spared]

    def require(self, given: Mapping[str, Any]) -> None:
        for name in self.absent(given):
            raise MissingValueError(name, f"{self.function.__name__} needs the argument {name}")

    def template(self, given: Mapping[str, Any]) -> eager.Template:
        self.require(given)
        return eager.Template(self.source, self.run_time, {n: v for n, v in given.items() if n not in self.run_time})

    def splitter(self) -> Callable[..., tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """A function with the user's signature that gives a call's run-time arguments, and a key for the others.

        It is generated so that Python's own argument binding does the work, which is several times faster.
        """
        params = [param.replace(annotation=param.empty) for param in self.signature.parameters.values()]
        if not params or params[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            params.append(inspect.Parameter(_SIZES, inspect.Parameter.VAR_KEYWORD))
        run_time = self.run_time if self.is_eager else {}
        key = [f"__key({params[-1].name}) if {params[-1].name} else None"]
        for param in params[:-1]:
            if param.name not in run_time:
                key.append(f"{param.name} if __type({param.name}) in __plain else __key({param.name})")
        head = inspect.Signature([param.replace(default=param.empty) for param in params])
        arguments = "".join(f"{name}, " for name in run_time)
        scope: dict[str, Any] = {"__key": key_of, "__type": type, "__plain": frozenset((int, str, dtype, type(None)))}
        exec(f"def split{head}: return ({arguments}), ({', '.join(key)},)", scope)
        split, original = scope["split"], self.source.function
        split.__defaults__, split.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
        split.__qualname__ = original.__qualname__
        return split
