"""Runs a compiler only if the store lacks its result, and says why it had to.

A result is kept under what it must compute and the tools that made it. An *origin*, kept under the first alone, names
the latest result. A process that may not compile, or cannot keep what it compiles, takes that whatever its own tools.
"""

from __future__ import annotations

import contextlib
import contextvars
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tl2triton.cache import store
from tl2triton.failures import CacheMiss, logger
from tl2triton.hardware import triton_version
from tl2triton.hardware.device import driver_version
from tl2triton.version import __version__

CODE = "the code"
"""The label of a digest, which is not worth showing."""

_CODE_DIFFERS = f"{CODE} differs"
_MOST_COMPARED = 32
_HINT = "run `tl2triton build` with the same values and --arch, or unset TL2TRITON_NO_COMPILE"
_only_looking = contextvars.ContextVar("only_looking", default=False)

Labelled = Mapping[str, str]


@dataclass(frozen=True)
class Result:
    value: Any
    """Anything that JSON can hold."""
    failed: bool = False
    lasts: bool = True
    """False for a crash, which may not happen again. Only a frozen process takes its word."""
    driver: int = 0
    """The oldest major version of CUDA whose driver can load it."""


@dataclass(frozen=True)
class Job:
    """One run of a compiler. Each part is a text under a label, which an account of a miss shows."""

    kind: str
    subject: str
    needs: Labelled
    """All that decides what the result computes."""
    tools: Callable[[], Labelled]
    """What else decides its bytes. Asking may start a process."""
    about: Callable[[], Labelled] = dict
    """What led to `needs`, in the user's terms."""
    module: str = ""
    """The generated module that holds the code, if one does."""


def is_forbidden() -> bool:
    return _only_looking.get() or os.environ.get("TL2TRITON_NO_COMPILE", "0") not in ("", "0")


def is_frozen() -> bool:
    """Whether this process makes do with what the cache holds, wherever that will serve."""
    return is_forbidden() or store.is_read_only()


@contextlib.contextmanager
def only_looking() -> Iterator[None]:
    """Inside this, a miss in this thread raises `CacheMiss`."""
    token = _only_looking.set(True)
    try:
        yield
    finally:
        _only_looking.reset(token)


def releases() -> dict[str, str]:
    return {"tl2triton": __version__, "Triton": triton_version.full_version()}


def recalled(job: Job, compile: Callable[[], Result]) -> Result:
    """The job's result from the store, or else from `compile`."""
    needs, frozen = {**releases(), **job.needs}, is_frozen()
    name = f"{_family(job)}-{store.key(json.dumps(needs))}"
    origin = store.load("origins", name)
    latest = _load(job, origin["entry"]) if origin and frozen else None
    if latest and _is_loadable(latest):
        return latest
    tools = job.tools() if origin or not is_forbidden() else {}
    key = store.key(name, json.dumps(tools))
    if (exact := _load(job, key)) and _is_loadable(exact) and (exact.lasts or frozen):
        result = exact
    else:
        if is_forbidden() or logger.isEnabledFor(logging.INFO):
            announce_miss(job.subject, _why(job, {**needs, **job.about()}, tools, origin))
        result = timed(job.subject, compile)
        store.save(job.kind, key, {**vars(result), "releases": releases()})
    is_better = result is not exact and (not result.failed or not origin or origin["failed"])
    if is_better or not origin or not store.holds(job.kind, origin["entry"]):
        told = {"for": {**needs, **job.about()}, "tools": tools, "failed": result.failed, "releases": releases()}
        store.save("origins", name, {"kind": job.kind, "entry": key, "module": store.module_name(job.module), **told})
    return result


def announce_miss(subject: str, reason: str) -> None:
    """Called before a compile. Raises `CacheMiss` if that is forbidden."""
    logger.info("cache miss for %s: %s", subject, reason)
    if is_forbidden():
        raise CacheMiss(f"TL2TRITON_NO_COMPILE is set, and {subject} would be compiled: {reason}", hint=_HINT)


def timed(subject: str, compile: Callable[[], Any]) -> Any:
    start = time.monotonic()
    result = compile()
    verb = "failed to compile" if isinstance(result, Result) and result.failed else "compiled"
    logger.info("%s %s in %.2f s", verb, subject, time.monotonic() - start)
    return result


def _family(job: Job) -> str:
    """Jobs that are worth comparing have the same."""
    return store.digest(f"{job.kind} {job.subject}")[:16]


def _load(job: Job, key: str) -> Result | None:
    entry = store.load(job.kind, key)
    return entry and Result(entry["value"], entry["failed"], entry["lasts"], entry["driver"])


def _is_loadable(result: Result) -> bool:
    version = driver_version() if result.driver else None
    return version is None or result.driver <= version // 1000


def _why(job: Job, wanted: Labelled, tools: Labelled, origin: Any) -> str:
    if reason := store.objection(job.kind) or store.objection("origins"):
        return reason
    if origin:
        held = _load(job, origin["entry"])
        if held is None:
            return "its entry is damaged, unreadable or gone"
        if not _is_loadable(held):
            return f"its machine code needs a driver for CUDA {held.driver}"
        return "; ".join(_differences(tools, origin["tools"])) or "the last compile crashed"
    others = [(_differences(wanted, x["for"]), x["module"]) for x in store.family("origins", _family(job))]
    if not others:
        return f"the cache in {store.directory()} has nothing of that name"
    nearest = min((told for told, _ in others), key=len)
    if nearest == [_CODE_DIFFERS]:
        nearest = [_changed_line(job.module, [module for told, module in others if told == nearest])]
    return f"beside the nearest entry, {'; '.join(nearest)}"


def _changed_line(source: str, modules: Sequence[str]) -> str:
    """The first line that differs from the likeliest of some stored modules."""
    ours, texts = _code_lines(source), filter(None, map(store.module_text, modules[:_MOST_COMPARED]))
    theirs = min(map(_code_lines, texts), key=lambda lines: len(lines.keys() ^ ours.keys()), default=ours)
    new, old = (next((line for line in a if line not in b), None) for a, b in ((ours, theirs), (theirs, ours)))
    return f"{CODE} has `{new}`, not `{old}`" if new and old else _CODE_DIFFERS


def _code_lines(source: str) -> dict[str, None]:
    return dict.fromkeys(line for line in map(str.strip, source.split("\n")) if not line.startswith("#"))


def _differences(wanted: Labelled, held: Labelled) -> list[str]:
    labels = [label for label in {**wanted, **held} if wanted.get(label) != held.get(label)]
    told = [f"{x} is {wanted.get(x, 'unset')}, not {held.get(x, 'unset')}" for x in labels if x != CODE]
    return told + [_CODE_DIFFERS] * (CODE in labels)
