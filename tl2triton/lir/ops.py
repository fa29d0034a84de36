"""The operations of the lowered IR."""

from __future__ import annotations

import enum


class Trait(enum.Flag):
    """What passes need to know of an operation, beside its effect."""

    ASSERTS = enum.auto()
    """It does nothing unless Triton compiles with `debug`."""
    MATHS = enum.auto()
    """It may call libdevice."""
