"""What is kept on disk: generated modules, binaries and tuning results.

The store only saves time. An entry that is missing, damaged or cannot be written is computed again, never an error.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import json
import os
import re
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tl2triton.failures import logger
from tl2triton.hardware import triton_version
from tl2triton.version import __version__

FORMAT = "v1"
"""The folder that entries of this layout live in. Change it with the layout."""

KINDS = {
    "binaries": "machine code, and plans that did not compile",
    "cuda_c": "compiled CUDA C",
    "proofs": "proofs of warp roles",
    "origins": "what each compile was for",
    "builds": "the calls that `build` provided for",
    "modules": "generated modules",
    "plans": "plans found by tune=True",
    "autotune": "results of the autotuner",
}
"""The folders of entries, and what each holds."""

MEASURED = ("plans", "autotune")
"""The kinds that only a GPU can make again."""

PARTIAL = ".partial"
_ENTRY = re.compile(
    rf"modules/[0-9a-f]{{32}}\.py|(?!modules)({'|'.join(KINDS)})/([0-9a-f]{{16}}-)?[0-9a-f]{{64}}\.json"
)
_DRAFT = re.compile(rf"({'|'.join(KINDS)})/(tmp\w{{8}}|[0-9a-f]{{32}})\{PARTIAL}")
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH

_FIRST_RELEASE = "0.1.0"
"""The release that began this layout, and put its own number into every key."""

_enabled = True
write_errors: collections.deque[str] = collections.deque(maxlen=1)
"""The last failure to keep an entry, for a caller whose job that is."""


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


def key(*parts: str) -> str:
    """A name for whatever depends on `parts`, on our version and on Triton's."""
    return digest(json.dumps([__version__, triton_version.full_version(), *parts]))


def lasting_key(*parts: str) -> str:
    """A name for a measurement, which outlives our releases. It is taken again for another Triton's machine code."""
    return digest(json.dumps([_FIRST_RELEASE, triton_version.full_version(), *parts]))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


# Entries


def load(kind: str, name: str) -> Any:
    """The value saved under a `key`, or None."""
    return decoded(name, _read(kind, f"{name}.json") or b"")


def load_renamed(kind: str, name: str, former: str) -> Any:
    """Also looks under the name that an earlier release gave the entry, and keeps what is there under the new one."""
    value = load(kind, name)
    if value is None and former != name and (value := load(kind, former)) is not None:
        save(kind, name, value)
    return value


def decoded(name: str, data: bytes) -> Any:
    """The value in an entry's file; None if it is damaged."""
    checksum, _, text = data.decode(errors="replace").partition("\n")
    try:
        return json.loads(text) if checksum == digest(name + text) else None
    except (ValueError, RecursionError):
        return None


def save(kind: str, name: str, value: Any) -> bool:
    """Keeps a value that JSON can hold under a `key`, and says whether it could."""
    text = json.dumps(value)
    return _write(kind, f"{name}.json", f"{digest(name + text)}\n{text}".encode())


def holds(kind: str, name: str) -> bool:
    return os.path.exists(directory() / FORMAT / kind / f"{name}.json")


def family(kind: str, prefix: str) -> list[Any]:
    """The values of the entries whose names start with `prefix`."""
    paths = sorted((directory() / FORMAT / kind).glob(f"{prefix}*.json")) if _is_readable(kind) else []
    return [value for path in paths if (value := load(kind, path.stem)) is not None]


def source_file(source: str) -> Path | None:
    """A file that holds exactly `source`, for tracebacks, profilers and debuggers; None if there can be none."""
    name, data = module_name(source), source.encode(errors="backslashreplace")
    held = _read("modules", name) == data or _write("modules", name, data)
    return directory() / FORMAT / "modules" / name if held else None


def module_text(name: str) -> str:
    """Empty if the store has no such module."""
    return (is_entry(f"modules/{name}") and _read("modules", name) or b"").decode(errors="replace")


def module_name(source: str) -> str:
    return f"{digest(source)[:32]}.py"


# Files


def is_entry(name: str) -> bool:
    """Whether a path under the format's folder is one that an entry may have."""
    return bool(_ENTRY.fullmatch(name))


def is_whole(name: str, data: bytes) -> bool:
    path = Path(name)
    if path.suffix == ".py":
        return hashlib.sha256(data).hexdigest()[:32] == path.stem
    return decoded(path.stem, data) is not None


def name_of(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def files() -> list[Path]:
    """Our entries and drafts. A link is not followed, and a file that somebody else put there is not among them."""
    return sorted(path for folder in _folders() for path in folder.iterdir() if _is_ours(path))


def _folders() -> list[Path]:
    top = directory() / FORMAT
    return [path for path in top.iterdir() if path.is_dir() and not path.is_symlink()] if top.is_dir() else []


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    name = name_of(path)
    return is_entry(name) or bool(_DRAFT.fullmatch(name)) or (path.suffix == ".json" and is_whole(name, peek(path)))


def peek(path: Path) -> bytes:
    """Reads a file without marking it as used, which only its owner can do."""
    flags = os.O_NOATIME if path.stat().st_uid == os.geteuid() else 0
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | flags), "rb") as file:
        return file.read()


def remove(paths: list[Path]) -> None:
    """Deletes files, and the folders that this leaves empty."""
    for path in paths:
        path.unlink(missing_ok=True)
    for folder in (*{path.parent for path in paths}, directory() / FORMAT):
        with contextlib.suppress(OSError):
            folder.rmdir()


def clear() -> None:
    """Removes every entry that it can, and nothing else that the cache folder holds."""
    with contextlib.suppress(OSError):
        remove(files())


# Who may read and write


def objection(kind: str) -> str | None:
    """Why the entries of a kind may not be used. They hold code, which only the cache's owner may write."""
    if not is_enabled():
        return "the cache is disabled"
    root = directory()
    try:
        owners = (0, os.geteuid(), root.stat().st_uid)
        for folder in (root / FORMAT, root / FORMAT / kind):
            status = folder.stat()
            if status.st_mode & _OTHERS_WRITE:
                return f"users other than its owner can write to {folder}"
            if status.st_uid not in owners:
                return f"{folder} belongs neither to this user nor to the owner of {root}"
            if not os.access(folder, os.R_OK | os.X_OK):
                return f"this user cannot read {folder}"
    except FileNotFoundError:
        pass
    except OSError as error:
        return f"cannot read {error.filename}: {error.strerror}"
    return None


def is_guarded(path: Path) -> bool:
    """Whether only its owner can write a file."""
    return not path.stat().st_mode & _OTHERS_WRITE


def is_read_only() -> bool:
    """Whether there is a cache that this process may not add to."""
    top = directory() / FORMAT
    return is_enabled() and os.path.isdir(top) and not _can_write(top)


def _can_write(folder: Path) -> bool:
    """The mode counts for root too."""
    status = folder.stat()
    return status.st_uid == os.geteuid() and bool(status.st_mode & stat.S_IWUSR) and os.access(folder, os.W_OK)


def writable_folder(kind: str) -> Path:
    """The folder for a kind of entry, made if need be. Raises OSError if entries cannot be kept there."""
    top = directory() / FORMAT
    for folder in (top, top / kind):
        if reason := objection(kind):
            raise PermissionError(reason)
        for missing in (*reversed(folder.parents), folder):
            if not missing.is_dir():
                missing.mkdir(mode=0o755, exist_ok=True)
        if not _can_write(folder):
            raise PermissionError(f"{folder} is read-only, or belongs to another user")
    return top / kind


@contextlib.contextmanager
def draft(folder: Path, data: bytes) -> Iterator[Path]:
    """A file to rename into an entry, so that a reader sees all of it or none. It is removed if it is left."""
    path = folder / f"{uuid.uuid4().hex}{PARTIAL}"
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            file.write(data)
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def _is_readable(kind: str) -> bool:
    if is_enabled() and (reason := objection(kind)):
        _warn_once(reason)
        return False
    return is_enabled()


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("the cache is not used: %s", reason)


def _read(kind: str, name: str) -> bytes | None:
    path = directory() / FORMAT / kind / name
    try:
        if not _is_readable(kind):
            return None
        if not is_guarded(path):
            _warn_once(f"users other than their owner can write to files in {path.parent}")
            return None
        return path.read_bytes()
    except PermissionError:
        _warn_once(f"this user cannot read files in {path.parent}")
    except OSError:
        pass
    return None


def _write(kind: str, name: str, data: bytes) -> bool:
    try:
        folder = writable_folder(kind)
        with draft(folder, data) as path:
            os.replace(path, folder / name)
    except OSError as error:
        write_errors.append(str(error))
        logger.debug("cannot keep %s/%s: %s", kind, name, error)
        return False
    return True
