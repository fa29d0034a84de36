"""Removes the entries that are of no more use, or that do not fit a limit."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tl2triton.cache import compiles, store

_DAY = 24 * 60 * 60
_DRAFT_SECONDS = 60 * 60
"""A younger draft may still have its writer."""
_INDEXES = ("origins", "builds")
"""Small, and read only now and then. Without them a frozen process cannot find code that is there."""


@dataclass(frozen=True)
class File:
    path: Path
    size: int
    used: float
    """When it was last read or written, as far as the file system keeps that."""

    @property
    def kind(self) -> str:
        return self.path.parent.name


def survey() -> list[File]:
    found = []
    for path in store.files():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            found.append(File(path, status.st_size, max(status.st_atime, status.st_mtime)))
    return found


def prune(days: float | None = None, size: int | None = None) -> list[File]:
    """Removes what is damaged or is another release's; then what has not been used for `days`, or passes `size` bytes.

    Tuning results that are whole always stay. Gives the files that went.
    """
    now, kept, gone = time.time(), list[File](), list[File]()
    named: dict[File, Path] = {}
    for file in survey():
        with contextlib.suppress(FileNotFoundError):
            if file.path.suffix == store.PARTIAL:
                gone += [file] * (now - file.used > _DRAFT_SECONDS)
                continue
            data = store.peek(file.path)
            value = store.decoded(file.path.stem, data)
            is_whole = value is not None or store.is_whole(store.name_of(file.path), data)
            (kept if is_whole and _is_current(file.kind, value) else gone).append(file)
            if file.kind == "origins" and _is_current(file.kind, value):
                named[file] = file.path.parents[1] / value["kind"] / f"{value['entry']}.json"
    total = sum(file.size for file in kept)
    origins = {path: origin for origin, path in named.items()}
    for file in sorted(kept, key=lambda file: (file.kind in _INDEXES, file.used)):
        is_old = days is not None and now - file.used > days * _DAY and file.kind not in _INDEXES
        if file.kind not in (*store.MEASURED, "origins") and (is_old or (size is not None and total > size)):
            gone.append(file)
            total -= file.size + (origins[file.path].size if file.path in origins else 0)
    left = {file.path for file in kept} - {file.path for file in gone}
    gone += [origin for origin, path in named.items() if path not in left]
    store.remove([file.path for file in gone])
    return gone


def _is_current(kind: str, value: Any) -> bool:
    if kind in (*store.MEASURED, "modules") or kind not in store.KINDS:
        return True
    return isinstance(value, dict) and value.get("releases") == compiles.releases()
