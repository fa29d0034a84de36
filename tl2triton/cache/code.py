"""Names for source text that stay the same when only its comments or its layout change."""

from __future__ import annotations

import ast
import re
from typing import Any

from tl2triton import syntax
from tl2triton.cache import store

_C_TOKEN = re.compile(
    r"""(?P<comment> //[^\n]* | /\*.*?\*/ ) | \.?\d(?:[eEpP][+-]|'\w|[\w.])* | \w+
        | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'""",
    re.VERBOSE | re.DOTALL,
)
_C_KEEPS_LAYOUT = re.compile(r'R"|__LINE__|__builtin_LINE|\bassert\b|\\[ \t]+\n|\r')
"""Raw strings, what makes code of a line's number, and ends of lines that compilers read in different ways."""


def python_digest(source: str, function: str | None = None) -> str:
    """Leaves out comments and docstrings and, with `function`, the module's functions that it cannot reach."""
    body = syntax.parse(source).body
    unreached: dict[str, list[ast.stmt]] = {}
    for stmt in body:
        if function and isinstance(stmt, ast.FunctionDef):
            unreached.setdefault(stmt.name, []).append(stmt)
    pending: list[Any] = [[stmt for stmt in body if not (function and isinstance(stmt, ast.FunctionDef))]]
    pending += unreached.pop(function or "", ())
    words = []
    # `ast.dump` differs from one Python to the next, in the fields that are empty.
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            kept = [part for part in item if not (isinstance(part, ast.Expr) and isinstance(part.value, ast.Constant))]
            words.append(f"[{len(kept)}")
            pending += kept
        elif isinstance(item, ast.AST):
            fields = {name: value for name, value in ast.iter_fields(item) if value is not None and value != []}
            words.append(f"{type(item).__name__}({','.join(fields)})")
            pending += unreached.pop(item.id, ()) if isinstance(item, ast.Name) else ()
            pending += fields.values()
        else:
            words.append(ascii(item))
    return store.digest("\n".join(words))


def c_without_comments(source: str) -> str:
    """For keys only. Text whose meaning may depend on its layout is left as it is."""
    if _C_KEEPS_LAYOUT.search(source):
        return source
    bare = _C_TOKEN.sub(lambda found: " " if found["comment"] else found[0], source.replace("\\\n", ""))
    return "\n".join(filter(None, (line.strip(" \t") for line in bare.split("\n"))))
