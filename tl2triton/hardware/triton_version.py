"""What the installed Triton offers. Asking is quick, since its metadata is read and it is not imported."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import re
import warnings

_DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm")
_OLDEST, _NEWEST = (3, 6), (3, 9)
_INSTALL = "pip install 'triton>=3.6,<3.10' (on ROCm, install a torch that brings such a Triton)"


@functools.cache
def full_version() -> str:
    for name in _DISTRIBUTIONS:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    if importlib.util.find_spec("triton") is None:
        raise ModuleNotFoundError(f"tl2triton needs Triton: {_INSTALL}", name="triton")
    return importlib.import_module("triton").__version__


@functools.cache
def require() -> None:
    """Called before Triton is imported, since pip leaves the one that torch brought as it is."""
    if version() < _OLDEST:
        raise ImportError(f"tl2triton does not work with Triton {full_version()}: {_INSTALL}", name="triton")
    if version() > _NEWEST:
        warnings.warn(f"tl2triton has not been tested with Triton {full_version()}: {_INSTALL}", stacklevel=2)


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
    return _OLDEST <= version() <= _NEWEST
