"""`tilelang.jit.diagnostics`: logs of how long a step takes."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

from tl2triton.compat.settings import env

logger = logging.getLogger("tilelang.jit.diagnostics")


def diagnostics_enabled(*, verbose: bool = False) -> bool:
    return bool(verbose) or env.is_jit_diagnostics_enabled()


@contextlib.contextmanager
def jit_phase(name: str, *, enabled: bool | None = None, verbose: bool = False, **context: Any) -> Iterator[None]:
    def log(level: int, event: str) -> None:
        if diagnostics_enabled(verbose=verbose) if enabled is None else enabled:
            details = "".join(f" {key}={value!r}" for key, value in context.items())
            logger.log(level, "phase %s: %s elapsed=%.3fs%s", event, name, time.monotonic() - start, details)

    start = time.monotonic()
    log(logging.INFO, "start")
    try:
        yield
    except Exception:
        log(logging.ERROR, "failed")
        raise
    log(logging.INFO, "done")
