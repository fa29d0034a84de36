"""What the author wrote round a line of the program: the function that holds it, and its comments."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import re
import tokenize
from dataclasses import dataclass

from tl2triton import syntax
from tl2triton.errors import Location

_FOR_TOOLS = re.compile(r"#\s*(noqa|type:|fmt:|ruff:|isort:|pylint:|pyright:|mypy:|yapf:|pragma\b|flake8).*", re.I)
_DECLARATION = re.compile(r"\.(alloc_\w+|annotate_\w+|use_swizzle|empty|Tensor|const|dynamic)\b")


@dataclass(frozen=True)
class _File:
    functions: list[ast.FunctionDef]
    comments: dict[int, list[str]]
    """By the first line of the statement that they stand above, or beside."""


def _file_of(loc: Location) -> _File | None:
    """None if the file is not what it was when the program was built."""
    lines = linecache.getlines(loc.file)
    return _read(tuple(lines)) if "".join(lines[loc.line - 1 : loc.line]).strip() == loc.text.strip() else None


@functools.lru_cache(maxsize=8)
def _read(lines: tuple[str, ...]) -> _File | None:
    comments: dict[int, list[str]] = {}
    pending: list[str] = []
    start = None
    try:
        tree = syntax.parse("".join(lines).removeprefix("\ufeff"))
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type == tokenize.COMMENT:
                text = _FOR_TOOLS.sub("", token.string).lstrip("#").strip()
                pending += [text] * (any(map(str.isalnum, text)) and not _is_code(text))
            elif token.type == tokenize.NEWLINE and start:
                if not _DECLARATION.search("".join(lines[start - 1 : token.end[0]])):
                    comments[start] = pending
                pending, start = [], None
            elif token.type not in (tokenize.NL, tokenize.INDENT, tokenize.DEDENT):
                start = start or token.start[0]
    except (SyntaxError, ValueError, tokenize.TokenError):
        return None
    return _File([node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)], comments)


def _is_code(comment: str) -> bool:
    """Whether a comment is TileLang that was switched off."""
    return bool(re.match(r"(for .* in |with |if .*|[\w.\[\], ]+ [-+*/]?= .*)?T\.\w+\(", comment))


def function_at(loc: Location) -> ast.FunctionDef | None:
    """The innermost one."""
    file = _file_of(loc)
    holding = [x for x in file.functions if x.lineno <= loc.line <= (x.end_lineno or 0)] if file else []
    return max(holding, key=lambda function: function.lineno, default=None)


def definition_of(loc: Location) -> Location:
    """The first line of the function that holds a line."""
    line = getattr(function_at(loc), "lineno", loc.line)
    return Location(loc.file, line, linecache.getline(loc.file, line).strip(), loc.caller)


def comments_of(loc: Location, after: int) -> list[str]:
    """Those of the statements that start after one line, and up to that of `loc`, in its function."""
    file, function = _file_of(loc), function_at(loc)
    if not file or not function:
        return []
    inner = [x for x in file.functions if function.lineno < x.lineno <= loc.line]
    lines = range(max(after, function.lineno, *(x.end_lineno or 0 for x in inner)) + 1, loc.line + 1)
    return [text for number in lines for text in file.comments.get(number, ())]


def docstring_at(loc: Location | None) -> str | None:
    with contextlib.suppress(TypeError):
        return ast.get_docstring(loc and function_at(loc))  # type: ignore[arg-type]
    return None
