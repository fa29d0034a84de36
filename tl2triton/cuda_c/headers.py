"""The user's headers that some CUDA C may read, so that a kept result is not used once one of them has changed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from tl2triton.cache import store
from tl2triton.cache.code import c_without_comments

_INCLUDE = re.compile(r'(?:#\s*include(?:_next)?\b|__has_include(?:_next)?\s*\()\s*(?:"([^"\n]*)"|<([^>\n]*)>|(\S))')


def digest(source: str, folders: Sequence[Path], first: Sequence[str] = ()) -> str | None:
    """Of every file that an `#include`, or a name in `first`, could mean. None where a macro names a header."""
    found: list[str] = []
    seen: dict[Path, str] = {}
    pending = [(Path(), "".join(f'#include "{name}"\n' for name in first) + c_without_comments(source))]
    while pending:
        beside, text = pending.pop()
        for quoted, bracketed, macro in _INCLUDE.findall(text.replace("\\\n", "")):
            if macro:
                return None
            for path in dict.fromkeys(folder / (quoted or bracketed) for folder in (beside, *folders, Path())):
                try:
                    header = None if path.resolve() in seen else path.read_text("latin-1")
                except (OSError, ValueError):
                    continue
                if header is not None:
                    pending.append((path.parent, bare := c_without_comments(header)))
                    seen[path.resolve()] = store.digest(bare)
                found += (quoted or bracketed, seen[path.resolve()])
    return store.digest("\n".join(found))
