"""`tl2triton cache`. It loads neither torch nor Triton."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

from tl2triton.cache import pack, store, upkeep
from tl2triton.cli.errors import UsageError
from tl2triton.cli.output import opened


def cache(namespace: Namespace) -> int:
    actions = {"info": _info, "prune": _prune, "clear": _clear, "export": _export, "import": _import}
    try:
        actions[namespace.action](namespace)
    except BrokenPipeError:
        raise
    except pack.BadPack as error:
        print(f"tl2triton cache: cannot import {namespace.file}: {error}; nothing was changed", file=sys.stderr)
        return 1
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else error
        print(f"tl2triton cache {namespace.action}: {reason}", file=sys.stderr)
        return 1
    return 0


def _info(namespace: Namespace) -> None:
    files = upkeep.survey()
    print(f"{store.directory()}, format {store.FORMAT}{', read-only' * store.is_read_only()}")
    for kind, holds in store.KINDS.items():
        own = [file for file in files if file.kind == kind]
        print(f"  {kind:10}{len(own):7}{_size(own):>11}  {holds}")
    print(f"  {'total':10}{len(files):7}{_size(files):>11}")
    for reason in dict.fromkeys(filter(None, map(store.objection, store.KINDS))):
        print(f"not used: {reason}")


def _prune(namespace: Namespace) -> None:
    _report_removed(upkeep.prune(namespace.days, namespace.max_size))


def _clear(namespace: Namespace) -> None:
    files = upkeep.survey()
    store.remove([file.path for file in files])
    _report_removed(files)


def _export(namespace: Namespace) -> None:
    with tempfile.TemporaryFile() as whole:
        counts = pack.write(whole)
        if not counts and os.path.isfile(namespace.output) and os.path.getsize(namespace.output):
            raise UsageError(f"{store.directory()} has no entries; {namespace.output} is left as it was")
        whole.seek(0)
        with opened(namespace.output, 0o644) as output:
            shutil.copyfileobj(whole, output)
    print(f"exported {_counted(counts)}", file=sys.stderr if namespace.output == "-" else sys.stdout)


def _import(namespace: Namespace) -> None:
    try:
        file = open(namespace.file, "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {namespace.file}: {error.strerror}") from error
    with file:
        if not file.seekable():
            raise UsageError(f"{namespace.file} is a pipe; a pack is read twice, so save it in a file")
        print(f"imported {_counted(pack.unpack(file))} into {store.directory()}")


def _report_removed(files: Sequence[upkeep.File]) -> None:
    print(f"removed {_counted(Counter(file.kind for file in files))}, {_size(files)}")


def _counted(counts: Counter[str]) -> str:
    kinds = ", ".join(f"{kind} {count}" for kind, count in sorted(counts.items()))
    return f"{counts.total()} {'entry' if counts.total() == 1 else 'entries'}{f' ({kinds})' if kinds else ''}"


def _size(files: Sequence[upkeep.File]) -> str:
    size = sum(file.size for file in files)
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.1f} {'KMG'[power - 1]}iB" if power else f"{size} B"
