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
    _seen: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def values(self) -> dict[str, Any]:
        """A name that held several values says nothing of a number."""
        single = {name: next(iter(seen.values())) for name, seen in self._seen.items() if len(seen) == 1}
        return {name: value for name, value in single.items() if value is not None}

    def note(self, name: str, value: Any, text: str | None = None) -> Any:
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        value = self.changes.get(name, value) if is_number else value
        if text is not None:
            # A factory's last value is the one that its program sees.
            self._seen.pop(name, None)
            self.texts[name] = text
        self._seen.setdefault(name, {})[repr(value) if is_number else ""] = value if is_number else None
        return value


_CURRENT: ContextVar[Survey | None] = ContextVar("survey", default=None)


@contextlib.contextmanager
def surveyed(changes: Mapping[str, Any]) -> Iterator[Survey]:
    token = _CURRENT.set(survey := Survey(changes))
    try:
        yield survey
    finally:
        _CURRENT.reset(token)


def noted(name: str, value: Any, text: str | None = None) -> Any:
    """What a name is to hold that was given `value`."""
    survey = _CURRENT.get()
    return value if survey is None else survey.note(name, value, text)
