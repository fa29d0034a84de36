"""Finds the changeable values that a function may read while it builds a program, so that a change is noticed.

They are its global and closure variables, and whatever those and its arguments hold: items, and the attributes that
its code names. The user's functions, methods and modules among them are followed in the same way. Libraries are not.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import dis
import enum
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Literal

import numpy as np
import torch

from tl2triton.errors import CompileError
from tl2triton.frontend.source import Source

_LIBRARIES = frozenset(("tl2triton", "tilelang", "tvm", "torch", "triton", "numpy", *sys.stdlib_module_names))
_INSTALLED = frozenset(("site-packages", "dist-packages"))
_READS_EVERY_ATTRIBUTE = frozenset(("getattr", "hasattr", "vars", "__dict__", "asdict", "astuple"))
_READS_A_TENSOR = frozenset(("item", "tolist", "numpy"))
_ABSENT = object()


@dataclass(frozen=True, eq=False)
class _Place:
    """Where a value is kept: a variable in a dict or a cell, an attribute, or the contents of a container."""

    kind: Literal["global", "cell", "attribute", "contents"]
    holder: Any
    name: str = ""

    @property
    def key(self) -> tuple[int, str, str]:
        return id(self.holder), self.kind, self.name

    def read(self) -> Any:
        if self.kind == "contents":
            return _contents(self.holder)
        if self.kind == "global":
            return self.holder.get(self.name, _ABSENT)
        with contextlib.suppress(AttributeError, ValueError):
            return getattr(self.holder, self.name)
        return _ABSENT


def _contents(container: Any) -> tuple[Any, ...]:
    if isinstance(container, np.ndarray):
        return container.shape, container.dtype, container.tobytes()
    if isinstance(container, torch.Tensor):
        return (container._version,)
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


class _Same:
    """Equal to another that holds the same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _key(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value), *map(_key, value)
    if isinstance(value, float):
        return type(value), value.hex()
    return (type(value), value) if isinstance(value, int | str | bytes) else _Same(value)


def _holds(container: Any, contents: tuple[Any, ...]) -> bool:
    now = _contents(container)
    return (len(now) == len(contents) and all(map(operator.is_, now, contents))) or _key(now) == _key(contents)


class Watch:
    """The values that were found, as they were then."""

    def __init__(self, places: Iterable[_Place]) -> None:
        self._seen = [(place, place.read()) for place in places]
        self.state: Hashable = frozenset((place.key, _Same(place.holder), _key(value)) for place, value in self._seen)
        """Equal for two watches that saw the same."""

    def __bool__(self) -> bool:
        return bool(self._seen)

    @functools.cached_property
    def unchanged(self) -> Callable[[], bool]:
        """It runs on every call, so it is generated. It may say no where a value gave way to an equal one."""
        scope: dict[str, Any] = {"holds": _holds, "absent": _ABSENT}
        tests = []
        for n, (place, value) in enumerate(self._seen):
            scope.update({f"holder{n}": place.holder, f"name{n}": place.name, f"value{n}": value})
            test = {
                "global": "holder{n}.get(name{n}, value{n}) is value{n}",
                "cell": "holder{n}.cell_contents is value{n}",
                "attribute": "getattr(holder{n}, name{n}, absent) is value{n}",
                "contents": "holds(holder{n}, value{n})",
            }[place.kind]
            tests.append(test.format(n=n))
        body = f"try:\n        return {' and '.join(tests) or True}\n    except ValueError:\n        return False"
        exec(f"def unchanged():\n    {body}", scope)
        return scope["unchanged"]

    def outputs(self) -> Iterator[_Place]:
        """The places that a build has changed and that are no settings: its logs, caches and counters."""
        for place, before in self._seen:
            after = place.read()
            counted = type(before) is type(after) is int and after == before + 1
            if _key(after) != _key(before) and (place.kind != "attribute" or counted):
                yield place


class Watcher:
    """Makes the watches of one function. Its source adds the names in annotations, which have no bytecode."""

    def __init__(self, function: Callable[..., Any], source: Source) -> None:
        self._function, self._source, nodes = function, source, []
        with contextlib.suppress(CompileError):  # A factory needs no source.
            nodes = [node for stmt in source.definition.body for node in _in_annotations(stmt)]
        self._variables = {node.id for node in nodes if isinstance(node, ast.Name)}
        self._attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        self._outputs: dict[tuple[int, str, str], _Place] = {}

    def watch(self, arguments: Iterable[Any]) -> Watch:
        function = self._source.function
        search = _Search(self._attributes, _installed_package(function))
        own = {*function.__code__.co_varnames, *function.__code__.co_cellvars, *function.__code__.co_freevars}
        search.variables(function, sorted(self._variables - own))
        search.follow(function)
        # The source keeps the values that a closure had when the function was decorated.
        kept = [self._function]
        for name in (*function.__code__.co_freevars, *(self._variables - own)):
            with contextlib.suppress(NameError):
                kept.append(self._source.evaluate(name))
        search.run(kept, arguments)
        return Watch(place for key, place in search.places.items() if key not in self._outputs)

    def has_learnt(self, watch: Watch) -> bool:
        """Called after a build. From then on, what the function itself writes is not watched."""
        outputs = {place.key: place for place in watch.outputs()}
        self._outputs.update(outputs)
        return bool(outputs) or not watch.unchanged()


def _in_annotations(stmt: ast.stmt) -> Iterator[ast.AST]:
    notes = (getattr(node, "annotation", None) for node in ast.walk(stmt))
    return (node for note in notes if note for node in ast.walk(note))


@functools.lru_cache(maxsize=256)
def _mentions(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The global variables that a function and those inside it read, and every name that they mention."""
    variables = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    inner = [_mentions(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    variables.update(*(found for found, _ in inner))
    return frozenset(variables), frozenset(code.co_names).union(*(names for _, names in inner))


def _wrapped(value: Any) -> Any:
    """The function inside a macro, a jit function, or whatever else a decorator made."""
    return inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None


def _is_users(value: Any) -> bool:
    """Of a function, a class or a module."""
    home = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(home).partition(".")[0] not in _LIBRARIES


def _installed_package(function: FunctionType) -> str | None:
    is_installed = not _INSTALLED.isdisjoint(PurePath(function.__code__.co_filename).parts)
    return str(function.__module__).partition(".")[0] if is_installed else None


class _Search:
    def __init__(self, names: Iterable[str], package: str | None) -> None:
        """The functions of other installed packages are not followed. Through pytest's, an `assert` reaches all."""
        self._packages = None, package
        self.places: dict[tuple[int, str, str], _Place] = {}
        self._names = set(names)
        self._pending: list[Any] = []
        self._visited: dict[int, Any] = {}
        self._objects: list[Any] = []

    def run(self, captured: Iterable[Any], arguments: Iterable[Any]) -> None:
        """An object's methods name more attributes, of any object, so the search goes on until it finds no more."""
        self._pending += [*captured, *_leaves(arguments)]
        while self._pending:
            while self._pending:
                value = self._pending.pop()
                if id(value) not in self._visited:
                    self._visited[id(value)] = value
                    self._visit(value)
            for holder in self._objects:
                self._attributes(holder)
            self._pending = [value for value in self._pending if id(value) not in self._visited]

    def follow(self, function: FunctionType) -> None:
        variables, names = _mentions(function.__code__)
        self._names |= names
        self.variables(function, sorted(variables))
        for cell in function.__closure__ or ():
            self._add(_Place("cell", cell, "cell_contents"))

    def variables(self, function: FunctionType, names: Iterable[str]) -> None:
        for name in names:
            self._add(_Place("global", function.__globals__, name))

    def _add(self, place: _Place) -> None:
        """A variable that names code is taken to stay, since each place costs every call some time."""
        value = place.read()
        self._pending.append(value)
        is_variable = place.kind != "attribute" or isinstance(place.holder, ModuleType)
        is_code = (
            isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type) or _wrapped(value) is not None
        )
        if not (is_variable and (is_code or value is _ABSENT)):
            self.places.setdefault(place.key, place)

    def _visit(self, value: Any) -> None:
        if isinstance(value, list | dict | set | bytearray | np.ndarray):
            self.places.setdefault((place := _Place("contents", value)).key, place)
        if isinstance(value, tuple | frozenset | list | dict | set):
            self._pending += _contents(value)
        if isinstance(value, FunctionType):
            if _is_users(value) and _installed_package(value) in self._packages:
                self.follow(value)
                self._pending += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        elif isinstance(value, MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self._pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            self._pending += [getattr(value, name, None) for name in ("fget", "func", "__func__")]
        elif isinstance(value, SimpleNamespace | argparse.Namespace | torch.Tensor) or (
            _is_users(value if isinstance(value, type | ModuleType) else type(value))
            and not isinstance(value, enum.Enum | enum.EnumMeta)
        ):
            self._objects.append(value)
        self._pending.append(_wrapped(value))

    def _attributes(self, holder: Any) -> None:
        if isinstance(holder, torch.Tensor):
            if self._names & _READS_A_TENSOR and not holder.is_inference():
                self.places.setdefault((place := _Place("contents", holder)).key, place)
            return
        classes = [kind for kind in (holder if isinstance(holder, type) else type(holder)).__mro__ if _is_users(kind)]
        own = getattr(holder, "__dict__", {})
        known = {*own, *(name for kind in classes for name in vars(kind))}
        wanted = known & self._names
        if not isinstance(holder, ModuleType):
            wanted |= known & {"__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__bool__", "__index__"}
            if self._names & _READS_EVERY_ATTRIBUTE:
                wanted |= {name for name in known if name[0] != "_" and not _is_method(holder, name)}
                self._pending += [own] * (type(own) is dict and not isinstance(holder, torch.nn.Module))
        frozen = getattr(inspect.getattr_static(type(holder), "__dataclass_params__", None), "frozen", False)
        for name in sorted(wanted - {"__dict__"}):
            value = inspect.getattr_static(holder, name)
            if not isinstance(holder, ModuleType) and (_is_method(holder, name) or (frozen and name in own)):
                self._pending.append(value)
            else:
                self._add(_Place("attribute", holder, name))
        if isinstance(holder, torch.nn.Module):
            parts = {**holder._modules, **holder._buffers, **holder._parameters}
            self._pending += [part for name, part in parts.items() if name in self._names]


def _is_method(holder: Any, name: str) -> bool:
    """Whether an attribute is a method or a property, which is followed and never called."""
    value = inspect.getattr_static(holder, name)
    is_own = not isinstance(holder, type) and name in getattr(holder, "__dict__", {})
    return not is_own and hasattr(type(value), "__get__") and not isinstance(value, MemberDescriptorType)


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    """What arguments hold. Their own lists, dicts and sets are in a call's key item by item, and need no watch."""
    for value in values:
        yield from _leaves(_contents(value)) if type(value) in (tuple, list, dict, set) else (value,)
