"""Lists the numbers that a build gives names to, and builds with others in their place."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Survey:
    changes: Mapping[str, Any]
    texts: dict[str, str] = field(default_factory=dict)
    """The expression that a factory assigned to a name."""
    _values: dict[str, Any] = field(default_factory=dict)
    _traced: set[str] = field(default_factory=set)

    @property
    def values(self) -> dict[str, Any]:
        return {name: value for name, value in self._values.items() if value is not None}

    def note(self, name: str, value: Any, text: str | None = None) -> Any:
        """Of an argument, a global or a factory's variable. The last value is the one that the program sees."""
        value = self.changes.get(name, value) if _is_number(value) else value
        self._values[name], self.texts[name] = value if _is_number(value) else None, text or ""
        return value

    def note_traced(self, name: str, value: Any) -> Any:
        """Of a traced function's variable. One that holds several numbers in turn says nothing of any."""
        if not _is_number(value):
            return value
        before = self._values.get(name)
        value = self.note(name, value)
        if name in self._traced and repr(before) != repr(value):
            self._values[name] = None
        self._traced.add(name)
        return value


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


_CURRENT: ContextVar[Survey | None] = ContextVar("survey", default=None)


@contextlib.contextmanager
def surveyed(changes: Mapping[str, Any]) -> Iterator[Survey]:
    token = _CURRENT.set(survey := Survey(changes))
    try:
        yield survey
    finally:
        _CURRENT.reset(token)


def noted(name: str, value: Any) -> Any:
    """What a traced function's variable is to hold that was given `value`."""
    survey = _CURRENT.get()
    return value if survey is None else survey.note_traced(name, value)
