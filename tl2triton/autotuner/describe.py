"""A trial's settings and inputs as text for a cache key: the same in another process, where they are alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch


def describe(value: Any, around: tuple[int, ...] = ()) -> str:
    """A function counts with the values it reads, so that a winner is not recalled for a check it never passed."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {value.shape} {value.stride()} {value.device.type}"
    if isinstance(value, Number | str | bytes | Enum | torch.dtype | None):
        return repr(value)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if id(value) in around or len(around) > 6:
        return name
    return f"{name}({', '.join(describe(part, (*around, id(value))) for part in _parts(value))})"


def _parts(value: Any) -> Iterator[Any]:
    """Lists and dicts have none: in a reference function they hold logs and caches, which change with each call."""
    if isinstance(value, tuple):
        yield from value
    elif isinstance(value, partial):
        yield from (value.func, value.args, _items(value.keywords))
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, *value.co_consts)
    elif isinstance(value, FunctionType):
        yield from (value.__code__, value.__defaults__, _items(value.__kwdefaults__ or {}))
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not bound yet
                yield cell.cell_contents
        for name in _names(value.__code__):
            used = value.__globals__.get(name)
            is_foreign = isinstance(used, FunctionType) and used.__module__ != value.__module__
            yield None if is_foreign else used
    elif not isinstance(value, type | ModuleType):
        yield _items({name: item for name, item in getattr(value, "__dict__", {}).items() if name[0] != "_"})


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _items(named: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(item for pair in sorted(named.items()) for item in pair)
