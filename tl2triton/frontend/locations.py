"""Finds the line of the user's program that is running, or that failed."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import CodeType, FrameType, TracebackType

from tl2triton.errors import CompileError, Location
from tl2triton.frontend import files

_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_HINTS = {
    NameError: "a name must be bound on the path that the build takes; T.alloc_var holds a value across branches",
    RecursionError: "a macro is inlined, so its recursion must end on a build-time condition",
}


class MissingValueError(TypeError, ValueError):
    """A build needs a value for `name`, and none was given."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


@functools.lru_cache(maxsize=1024)
def is_users(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not is_standard and not file.startswith((_OWN, "<string>", "<frozen "))


def _chain(lines: Iterable[tuple[CodeType, int]]) -> Location | None:
    """The innermost user's line of a call chain that is given outermost first."""
    loc = None
    for code, line in lines:
        if is_users(code.co_filename):
            inline = loc and code.co_name.startswith("<") and loc.file == code.co_filename
            text = files.line_of(code, line)
            loc = Location(code.co_filename, line, text, loc.caller if loc and inline else loc)
    return loc


def running(root: FrameType | None) -> Location | None:
    """The user's line that is running inside the call `root`."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not root:
        lines.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return _chain(reversed(lines))


def innermost() -> Location | None:
    """The user's line that is running, without its callers."""
    loc = running(None)
    return loc and replace(loc, caller=None)


def _entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def _is_deliberate(entry: TracebackType) -> bool:
    code = entry.tb_frame.f_code
    return is_users(code.co_filename) and dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"


@contextlib.contextmanager
def blamed(default: Location | None) -> Iterator[None]:
    """Makes a failure inside into a located CompileError. What the user's own `raise` or `assert` raised is kept."""
    try:
        yield
    except Exception as error:
        entries = list(_entries(error.__traceback__))
        loc = _chain((entry.tb_frame.f_code, entry.tb_lineno) for entry in entries[2:]) or default
        if isinstance(error, CompileError):
            error.loc = error.loc or loc
            raise
        if _is_deliberate(entries[-1]) or isinstance(error, MissingValueError):
            raise
        hint = next((text for kind, text in _HINTS.items() if isinstance(error, kind)), None)
        raise CompileError(f"{type(error).__name__}: {error}", loc, hint or "see docs/language.md") from error
