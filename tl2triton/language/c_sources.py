"""The CUDA C that a program imports."""

from __future__ import annotations

import re

from tl2triton.errors import CompileError
from tl2triton.frontend import values
from tl2triton.frontend.builder import active

__all__ = ["import_source"]

COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def import_source(source: str | None = None) -> None:
    """Puts CUDA C before the program's calls into C. It is compiled only if there is such a call."""
    if not isinstance(source, str | None):
        raise CompileError(f"CUDA C is imported as a string, got {values.describe(source)}")
    if source and (builder := active()):
        builder.import_c(source)


def imported_code() -> str:
    """What has been imported so far, without its comments."""
    builder = active()
    return COMMENT.sub(" ", "\n".join(builder.c_sources)) if builder else ""


def defines(name: str) -> bool:
    """Whether the program has a device function of its own by this name."""
    return bool(re.search(rf"(__device__|TL_DEVICE)\b[^;{{}}(=]*\b{re.escape(name)}\s*\(", imported_code()))
