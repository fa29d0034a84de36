"""A name for a program that is the same in every process, and changes with anything that changes its meaning."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

from tl2triton.codegen.carry import Carrier
from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import to_source
from tl2triton.ir.dtypes import DType

_IGNORED = ("loc", "notes", "pass_configs")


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
            fields = (getattr(item, field.name) for field in dataclasses.fields(item) if field.name not in _IGNORED)
            return f"{type(item).__name__}({','.join(map(text, fields))})"
        if isinstance(item, Mapping):
            return f"{{{','.join(f'{text(key)}:{text(value)}' for key, value in item.items())}}}"
        if isinstance(item, tuple | list):
            return f"[{','.join(map(text, item))}]"
        if isinstance(item, set | frozenset):
            return text(sorted(item, key=lambda member: getattr(member, "name", member)))
        return carrier.refer(item) if callable(item) else repr(item)

    described = text(items) + to_source(carrier.definitions)
    return hashlib.sha256(described.encode(errors="backslashreplace")).hexdigest()
