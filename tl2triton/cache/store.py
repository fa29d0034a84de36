"""What is kept on disk: generated modules, binaries and tuning results.

The store only saves time. An entry that is missing, damaged or cannot be written is computed again, never an error.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path
from typing import Any

from tl2triton.hardware import triton_version
from tl2triton.version import __version__

FORMAT = "v1"
"""The folder that entries of this layout live in. Change it with the layout."""

_FIRST_RELEASE = "0.1.0"
"""The release that began this layout, and put its own number into every key."""

_enabled = True


def enable() -> None:
    global _enabled
    _enabled = True


def disable() -> None:
    """Stops this process from reading and writing entries, as `TL2TRITON_DISABLE_CACHE=1` does."""
    global _enabled
    _enabled = False


def is_enabled() -> bool:
    return _enabled and os.environ.get("TL2TRITON_DISABLE_CACHE", "0") in ("", "0")


def directory() -> Path:
    """`TL2TRITON_CACHE_DIR`, else `tl2triton` in the user's cache folder."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("TL2TRITON_CACHE_DIR") or os.path.join(caches, "tl2triton")))


def clear() -> None:
    """Removes every entry, and nothing else that the cache folder holds."""
    shutil.rmtree(directory() / FORMAT, ignore_errors=True)


def key(*parts: str) -> str:
    """A name for whatever depends on `parts`, on our version and on Triton's."""
    return _digest(json.dumps([__version__, triton_version.full_version(), *parts]))


def lasting_key(*parts: str) -> str:
    """A name for a measurement, which outlives our releases. It is taken again for another Triton's machine code."""
    return _digest(json.dumps([_FIRST_RELEASE, triton_version.full_version(), *parts]))


def load(kind: str, name: str) -> Any:
    """The value saved under a `key`, or None."""
    checksum, _, text = (_read(_folder(kind), f"{name}.json") or "").partition("\n")
    return json.loads(text) if checksum == _digest(name + text) else None


def save(kind: str, name: str, value: Any) -> None:
    """Keeps a value that JSON can hold under a `key`."""
    text = json.dumps(value)
    _write(_folder(kind), f"{name}.json", f"{_digest(name + text)}\n{text}")


def source_file(source: str) -> Path | None:
    """A file that holds exactly `source`, for tracebacks, profilers and debuggers; None if there can be none."""
    folder, name = _folder("modules"), f"{_digest(source)[:32]}.py"
    held = _read(folder, name) == source or _write(folder, name, source)
    return folder / name if folder and held else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _folder(kind: str) -> Path | None:
    """The folder for one kind of entry, provided that it is ours and that nobody else can write to it."""
    if not is_enabled():
        return None
    root = directory()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (root / FORMAT, root / FORMAT / kind):
            folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.stat()
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
    except OSError:
        return None
    return folder


def _read(folder: Path | None, name: str) -> str | None:
    try:
        return (folder / name).read_bytes().decode() if folder else None
    except (OSError, UnicodeError):
        return None


def _write(folder: Path | None, name: str, text: str) -> bool:
    """Writes beside the entry and renames, so that a reader sees all of it or none."""
    if folder is None:
        return False
    partial = None
    try:
        descriptor, partial = tempfile.mkstemp(dir=folder, suffix=".partial")
        with os.fdopen(descriptor, "wb") as file:
            file.write(text.encode())
        os.replace(partial, folder / name)
        return True
    except (OSError, UnicodeError):
        return False
    finally:
        if partial:
            with contextlib.suppress(OSError):
                os.unlink(partial)
