"""How a user's mistake becomes a message with no traceback."""

from __future__ import annotations

import contextlib
import linecache
import os
import traceback
from collections.abc import Iterator

from tl2triton.errors import CompileError, Location


class UsageError(Exception):
    """The command line is wrong, or names something that is not there."""


@contextlib.contextmanager
def users_code(path: str, hint: str | None = None) -> Iterator[None]:
    """Makes whatever the code in `path` raises into a CompileError at its line."""
    try:
        yield
    except UsageError:
        raise
    except CompileError as error:
        error.loc = error.loc or _last_line(error, path)
        raise
    except SyntaxError as error:
        loc = Location(error.filename or path, error.lineno or 1, (error.text or "").strip())
        raise CompileError(f"{type(error).__name__}: {error.msg}", loc) from error
    except (Exception, SystemExit) as error:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        line = _last_line(error, path)
        raise CompileError(
            message if line else f"{path}: {message}", line, None if isinstance(error, ImportError) else hint
        ) from error


def _last_line(error: BaseException, path: str) -> Location | None:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if os.path.abspath(file) == os.path.abspath(path):
            return Location(file, line, linecache.getline(file, line).strip())
    return None
