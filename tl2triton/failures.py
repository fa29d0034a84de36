"""Tells code that a device cannot hold from a failure of the compiler, which is never passed over in silence."""

from __future__ import annotations

import logging
import warnings

from tl2triton.errors import CompileError, UnsupportedError

logger = logging.getLogger("tl2triton")
"""Told of each compile, fallback and cache miss, with its reason."""


class DoesNotFit(UnsupportedError):
    """A plan needs more than the device has, or meets a known fault of ptxas. A simpler one may do."""


class CompilerCrash(UnsupportedError):
    """Triton, or our own code round it, raised an exception while it compiled a plan."""


class CacheMiss(CompileError):
    """The cache lacks some code, and `TL2TRITON_NO_COMPILE` forbids making it. No fallback passes over this."""


class FallbackWarning(RuntimeWarning):
    """Triton or tl2triton failed on some code, and other code, perhaps slower, is used in its place."""


def pass_over(error: Exception, instead: str) -> None:
    """Called by whoever goes on after an error in lowering or compiling. Warns, unless the error is a refusal."""
    if isinstance(error, FallbackWarning | CacheMiss):
        raise error
    what = error.message if isinstance(error, CompileError) else f"{type(error).__name__}: {error}"
    where = f"{error.loc}: " if isinstance(error, CompileError) and error.loc else ""
    logger.info("fallback: %s%s; %s", where, what, instead)
    if isinstance(error, CompilerCrash) or not isinstance(error, CompileError):
        warnings.warn(f"{where}{what}; {instead}", FallbackWarning, stacklevel=2)
