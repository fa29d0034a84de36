"""Writes a command's result, whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tl2triton.cli.errors import UsageError


def write(text: str, output: str | Path | None) -> None:
    """Replaces the file `output` in one step. With none, the text goes to standard output, as UTF-8."""
    data = text.encode()
    with opened(output) as file:
        file.write(data)


@contextlib.contextmanager
def opened(output: str | Path | None, mode: int = 0o666) -> Iterator[BinaryIO]:
    """What is written to this replaces `output` at the end. A new file gets `mode`, less the umask."""
    if output is None or output == "-":
        sys.stdout.flush()
        yield sys.stdout.buffer
        return
    try:
        if str(output).endswith(os.sep) or (os.path.exists(output) and not os.path.isfile(output)):
            with open(output, "wb") as device:
                yield device
        else:
            with _replacing(Path(os.path.realpath(output)), mode) as file:
                yield file
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from error


@contextlib.contextmanager
def _replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(mode)
        with draft.open("wb") as file:
            yield file
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
