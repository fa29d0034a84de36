"""What the installed Triton offers. Nothing here imports it, so asking is quick."""

from __future__ import annotations

import functools
import importlib.metadata
import re

_DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm")


@functools.cache
def full_version() -> str:
    for name in _DISTRIBUTIONS:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    raise ModuleNotFoundError("tl2triton needs Triton: pip install triton", name="triton")


def version() -> tuple[int, int]:
    """(major, minor)."""
    major, minor = re.findall(r"\d+", full_version())[:2]
    return int(major), int(minor)


def has_block_pointers() -> bool:
    return version() < (3, 9)


def block_pointers_deprecated() -> bool:
    return version() >= (3, 7)


def spreads_outer_axes_first() -> bool:
    """Whether the threads left over from a load's contiguous axis go along its first axis, not its nearest one."""
    return version() < (3, 7)


def is_known() -> bool:
    """Whether the stages of this release's compiler, and how its kernels take arguments, have been checked."""
    return (3, 6) <= version() <= (3, 9)
