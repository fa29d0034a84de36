"""How the back end declines a kernel."""

from __future__ import annotations

from tl2triton.errors import UnsupportedError
from tl2triton.hardware.target import Target


class Inexpressible(UnsupportedError):
    """The Gluon back end has no form for a kernel. The tile back end may have one."""


class Crowded(Inexpressible):
    """A kernel's fragments need the registers that a producer would take."""


def serves(target: Target) -> bool:
    return target.backend == "cuda" and target.capability >= 80
