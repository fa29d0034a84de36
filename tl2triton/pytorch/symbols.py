"""A graph's symbolic numbers, where a function that is called in the graph needs them at build time."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
KINDS = tuple(_PLAIN)


def fixed(
    name: str, signature: inspect.Signature, run_time: Collection[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments, with numbers for all but those of `run_time`. The graph then holds for those numbers."""

    def number(param: str | None, value: Any) -> Any:
        if param in run_time or type(value) not in _PLAIN:
            return value
        warn_of(name, [value])
        return _PLAIN[type(value)](value)

    params = iter(signature.parameters)
    return [number(next(params, None), arg) for arg in args], {key: number(key, v) for key, v in kwargs.items()}


def warn_of(name: str, values: Iterable[Any]) -> None:
    """torch.compile traces again for another value. An exported graph cannot."""
    if torch.compiler.is_exporting() and any(isinstance(value, KINDS) for value in values):
        advice = "to keep the size dynamic, declare it with T.dynamic, or call an operator from register_op"
        warnings.warn(f"{name} is built for one value of a dynamic size, and so is the graph; {advice}", stacklevel=2)
