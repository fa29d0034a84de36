"""The errors that users see, and the source locations they point to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A line of the user's program. `caller` is the line that called the enclosing macro."""

    file: str
    line: int
    text: str = ""
    caller: Location | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class CompileError(Exception):
    """The program is not valid TileLang."""

    def __init__(self, message: str, loc: Location | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.loc = loc
        self.hint = hint

    def __str__(self) -> str:
        lines = [f"{self.loc}: {self.message}" if self.loc else self.message]
        if self.loc and self.loc.text:
            lines.append(f"    {self.loc.text}")
        caller = self.loc.caller if self.loc else None
        while caller and len(lines) < 8:
            lines.append(f"  called from {caller}: {caller.text}")
            caller = caller.caller
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)


class UnsupportedError(CompileError):
    """The program uses something that tl2triton cannot express in Triton."""


class SanitizerError(Exception):
    """A checked evaluation found a race, an unwritten value, a bad index or a wrong result."""


class SanitizerWarning(RuntimeWarning):
    """A checked evaluation found a loaded index outside its tensor, or the source of a NaN in a result."""


@contextmanager
def located(loc: Location | None) -> Iterator[None]:
    """Gives `loc` to any CompileError raised inside that has no location yet."""
    try:
        yield
    except CompileError as error:
        error.loc = error.loc or loc
        raise
    except RecursionError:
        hint = "use a run-time loop in place of a long unrolled chain"
        raise UnsupportedError("statements or expressions are nested too deeply", loc, hint) from None
