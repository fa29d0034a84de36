"""A cache in one file: a ZIP archive of its entries, whose comment gives the format and a checksum of the file."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import IO

from tl2triton.cache import store

VERSION = 1
MAX_ENTRY_BYTES = 256 << 20
MAX_ENTRIES = 1_000_000
MAX_GROWTH, _ALWAYS_ALLOWED = 100, 64 << 20
"""A pack unpacks to no more than this many times its size, or this many bytes."""

_DIGITS = 64
_SEAL = re.compile(rb"tl2triton pack (\d{1,9}) sha256 ([0-9a-f]{64})\Z")


class BadPack(Exception):
    """A file is no pack, or a damaged one."""


def write(file: IO[bytes]) -> Counter[str]:
    """Packs the entries that are whole into an empty file that can also be read. Gives the number of each kind."""
    counts = Counter[str]()
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = f"tl2triton pack {VERSION} sha256 {'0' * _DIGITS}".encode()
        for path in store.files():
            name = store.name_of(path)
            if reason := store.objection(path.parent.name):
                raise PermissionError(reason)
            with contextlib.suppress(FileNotFoundError):
                if store.is_entry(name) and store.is_guarded(path) and store.is_whole(name, data := store.peek(path)):
                    member = zipfile.ZipInfo(f"{store.FORMAT}/{name}")
                    member.external_attr = (stat.S_IFREG | 0o644) << 16
                    archive.writestr(member, data, zipfile.ZIP_DEFLATED)
                    counts[path.parent.name] += 1
    file.write(_checksum(file))
    return counts


def unpack(file: IO[bytes]) -> Counter[str]:
    """Adds a pack's entries to the store, in place of any of the same name. Gives the number of each kind.

    All is checked before anything is written, and all is written before any entry is put in place.
    """
    _check_seal(file)
    with _as_bad_pack(), zipfile.ZipFile(file) as archive, contextlib.ExitStack() as drafts:
        members = _members(archive, file.seek(0, os.SEEK_END))
        for name, member in members.items():
            _content(archive, name, member)
        counts = Counter(name.partition("/")[0] for name in members)
        top = store.directory() / store.FORMAT
        for link in filter(os.path.islink, (top, *(top / kind for kind in counts))):
            raise PermissionError(f"{link} is a link, which may lead out of the cache")
        folders, ready = {kind: store.writable_folder(kind) for kind in counts}, {}
        for name, member in members.items():
            folder = folders[name.partition("/")[0]]
            ready[top / name] = drafts.enter_context(store.draft(folder, _content(archive, name, member)))
        for path, draft in ready.items():
            draft.replace(path)
    return counts


def _checksum(file: IO[bytes]) -> bytes:
    """Of all but the last digits, before which it leaves the file."""
    left, digest = file.seek(0, os.SEEK_END) - _DIGITS, hashlib.sha256()
    file.seek(0)
    while chunk := file.read(min(left, 1 << 20)):
        digest.update(chunk)
        left -= len(chunk)
    return digest.hexdigest().encode()


def _check_seal(file: IO[bytes]) -> None:
    file.seek(max(file.seek(0, os.SEEK_END) - 2 * _DIGITS, 0))
    seal = _SEAL.search(file.read(2 * _DIGITS))
    if seal is None:
        raise BadPack("it is not a pack made by `tl2triton cache export`, or its end is missing or damaged")
    if int(seal[1]) != VERSION:
        raise BadPack(f"it has format {int(seal[1])}, and this release of tl2triton reads format {VERSION}")
    if seal[2] != _checksum(file):
        raise BadPack("it is damaged: its checksum does not match")


@contextlib.contextmanager
def _as_bad_pack() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise BadPack(f"it is damaged: {error}") from error


def _members(archive: zipfile.ZipFile, size: int) -> dict[str, zipfile.ZipInfo]:
    """By the entry's name. `zipfile` inflates no more of a member than the size that is listed for it."""
    listed, members = archive.infolist(), dict[str, zipfile.ZipInfo]()
    if len(listed) > MAX_ENTRIES:
        raise BadPack(f"it has {len(listed)} entries, and the limit is {MAX_ENTRIES}")
    for member in listed:
        folder, _, name = member.filename.partition("/")
        is_file = stat.S_IFMT(member.external_attr >> 16) in (0, stat.S_IFREG)
        if folder != store.FORMAT or not store.is_entry(name) or not is_file or name in members:
            raise BadPack(f"it holds {member.filename[:200]!r}, which is no entry of a cache")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadPack(f"{name} is compressed by an unknown method")
        if member.file_size > MAX_ENTRY_BYTES:
            raise BadPack(f"{name} has {member.file_size} bytes, and the limit is {MAX_ENTRY_BYTES}")
        members[name] = member
    total = sum(member.file_size for member in listed)
    if total > max(MAX_GROWTH * size, _ALWAYS_ALLOWED):
        raise BadPack(f"it would unpack to {total} bytes, and the limit is {MAX_GROWTH} times its size")
    return members


def _content(archive: zipfile.ZipFile, name: str, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as stream:
        data = stream.read(member.file_size)
    if not store.is_whole(name, data):
        raise BadPack(f"its entry {name} is damaged")
    return data
