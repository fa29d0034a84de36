"""A name for a program that is the same in every process, and changes with anything that changes its meaning."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from tl2triton.codegen.embed import Carrier
from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import to_source
from tl2triton.ir.dtypes import DType

_IGNORED = ("loc", "notes", "pass_configs")
_LAST_OF_V1 = {"Options": "step_down", "Facts": "small_grid"}
"""A later field counts only where it is not at its default, so that adding one renames nothing."""


def _counted(item: Any) -> Iterator[Any]:
    later = False
    for field in dataclasses.fields(item):
        value = getattr(item, field.name)
        if field.name not in _IGNORED and not (later and value == field.default):
            yield (field.name, value) if later else value
        later |= field.name == _LAST_OF_V1.get(type(item).__name__)


def fingerprint(*items: Any) -> str:
    """Takes IR, options and plain values. Closure values and macros are already part of the IR."""
    numbers: dict[int, int] = {}
    carrier = Carrier(Names())

    def text(item: Any) -> str:
        if dataclasses.is_dataclass(item) and not isinstance(item, DType):
            # Variables and buffers are told apart by identity, not by name.
            if id(item) in numbers:
                return f"#{numbers[id(item)]}"
            numbers[id(item)] = len(numbers)
            return f"{type(item).__name__}({','.join(map(text, _counted(item)))})"
        if isinstance(item, Mapping):
            return f"{{{','.join(f'{text(key)}:{text(value)}' for key, value in item.items())}}}"
        if isinstance(item, tuple | list):
            return f"[{','.join(map(text, item))}]"
        if isinstance(item, set | frozenset):
            return text(sorted(item, key=lambda member: getattr(member, "name", member)))
        return carrier.refer(item) if callable(item) else repr(item)

    described = text(items) + to_source(carrier.definitions)
    return hashlib.sha256(described.encode(errors="backslashreplace")).hexdigest()
