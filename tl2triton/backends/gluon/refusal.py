"""How the back end declines a kernel."""

from __future__ import annotations

from tl2triton.errors import Location, UnsupportedError


class Inexpressible(UnsupportedError):
    """The Gluon back end has no form for a kernel. The tile back end may have one."""

    def __init__(self, message: str, loc: Location | None = None) -> None:
        super().__init__(message, loc)
