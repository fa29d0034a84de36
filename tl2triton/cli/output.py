"""Writes a command's result, whole or not at all."""

from __future__ import annotations

import os
import shutil
import sys
import uuid
from pathlib import Path

from tl2triton.cli.errors import UsageError


def write(text: str, output: str | Path | None) -> None:
    """Replaces the file `output` in one step. With none, the text goes to standard output, as UTF-8."""
    data = text.encode()
    if output is None or output == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        return
    try:
        if str(output).endswith(os.sep) or (os.path.exists(output) and not os.path.isfile(output)):
            with open(output, "wb") as device:
                device.write(data)
        else:
            _replace(Path(os.path.realpath(output)), data)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from error


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
