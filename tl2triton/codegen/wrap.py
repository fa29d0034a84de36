"""Breaks a long line of Python where a person would: inside its widest brackets, at the loosest separator."""

from __future__ import annotations

import re

WIDTH = 120
INDENT = "    "

_OPAQUE = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[()\[\]{}]""")
_STATEMENT = re.compile(r"(?:(?:return|if|elif|while) |for .*? in |.*? (?:[-+*/%&|^]|//|<<|>>)?= )")
_SEPARATORS = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?<=,) ",
        r" (?=(?:if|else) )",
        r" (?=or )",
        r" (?=and )",
        r" (?=(?:[<>]|[<>=!]=) )",
        r" (?=\| )",
        r" (?=\^ )",
        r" (?=& )",
        r" (?=(?:<<|>>) )",
        r" (?=[-+] )",
        r" (?=(?:[*/%]|//) )",
    )
)
"""The spaces that a line may break at, loosest first."""


def wrap(line: str) -> list[str]:
    """One logical line, with no comment in it, as lines that fit if they can."""
    if len(line) <= WIDTH:
        return [line]
    text = line.lstrip()
    indent = line[: len(line) - len(text)]
    start = _STATEMENT.match(_outline(text))
    if start:
        head, value = text[: start.end()], text[start.end() :].removesuffix(":")
        if len(_pieces(value)) > 1:
            return [f"{indent}{head}(", *_fill(value, indent + INDENT), f"{indent}){text[len(head + value) :]}"]
    return _open_brackets(text, indent)


def _outline(text: str) -> str:
    """The text with the insides of its outermost brackets replaced by NULs, and its strings by quotes."""
    out, depth, done = [], 0, 0
    for match in _OPAQUE.finditer(text):
        token = match.group()
        if token in "([{":
            depth += 1
            if depth == 1:
                out.append(text[done : match.end()])
                done = match.end()
        elif token in ")]}":
            depth -= 1
            if depth == 0:
                out.append("\0" * (match.start() - done))
                done = match.start()
        elif depth == 0:
            out.append(text[done : match.start()] + '"' * len(token))
            done = match.end()
    return "".join(out) + text[done:]


def _pieces(text: str) -> list[str]:
    outline = _outline(text)
    for separator in _SEPARATORS:
        cuts = [match.start() for match in separator.finditer(outline)]
        if cuts:
            return [text[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, len(text)], strict=True)]
    return [text]


def _fill(text: str, indent: str) -> list[str]:
    """Text that is inside brackets, as many pieces to a line as fit."""
    if len(indent + text) <= WIDTH:
        return [indent + text]
    pieces = _pieces(text)
    if len(pieces) == 1:
        return _open_brackets(text, indent)
    lines: list[str] = []
    has_room = False
    for piece in pieces:
        if has_room and len(lines[-1]) + 1 + len(piece) <= WIDTH:
            lines[-1] += f" {piece}"
        else:
            more = _fill(piece, indent)
            lines += more
            has_room = len(more) == 1
    return lines


def _open_brackets(text: str, indent: str) -> list[str]:
    groups = [match.span() for match in re.finditer("\0+", _outline(text))]
    if not groups or len(indent) > WIDTH // 2:
        return [indent + text]
    start, end = max(groups, key=lambda span: span[1] - span[0])
    inner = _fill(text[start:end], indent + INDENT)
    return [*_open_part(text[:start], indent), *inner, *_open_part(text[end:], indent)]


def _open_part(text: str, indent: str) -> list[str]:
    """What stands before or after an opened bracket; its own brackets are opened if it is still too long."""
    if len(indent + text) <= WIDTH:
        return [indent + text]
    closing = text[0] if text[0] in ")]}" else ""
    first, *rest = _open_brackets(text[len(closing) :], indent)
    return [indent + closing + first[len(indent) :], *rest]
