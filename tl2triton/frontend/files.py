"""The text that a running function was compiled from, whatever has become of its file since."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import os
import sys
import time
import weakref
from collections.abc import Iterator
from functools import cached_property
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, FunctionType
from typing import Any

from tl2triton import syntax

_LOADED = time.time() - 2
"""Before any user's module was read, allowing for coarse file times."""


class Text:
    """One version of a file. It is `trusted` if any code that runs under the file's name must have come from it."""

    def __init__(self, filename: str, lines: list[str], trusted: bool) -> None:
        self.filename, self.lines, self.trusted = filename, lines, trusted

    @cached_property
    def trusted_copy(self) -> Text:
        """For code that we compile from this text ourselves."""
        text = Text(self.filename, self.lines, trusted=True)
        vars(text)["definitions"] = self.definitions
        return text

    @cached_property
    def _source(self) -> str:
        return "".join(self.lines).removeprefix("\ufeff")

    @cached_property
    def definitions(self) -> dict[tuple[str, int], ast.FunctionDef]:
        """The functions, by name and first line."""
        found, pending = {}, []
        with contextlib.suppress(SyntaxError):
            pending.append(syntax.parse(self._source))
        while pending:
            node: Any = pending.pop()
            if isinstance(node, ast.FunctionDef):
                found[node.name, min([node.lineno, *(mark.lineno for mark in node.decorator_list)])] = node
            pending += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
        return found

    @cached_property
    def _compiled(self) -> list[CodeType]:
        with contextlib.suppress(SyntaxError, ValueError):
            return list(_nested(compile(self._source, self.filename, "exec", dont_inherit=True)))
        return []

    def definition_like(self, code: CodeType) -> ast.FunctionDef | None:
        """The function that compiles to the same instructions as `code`: at the same line, or else the only one."""
        wanted = _instructions(code)
        named = (other for other in self._compiled if other.co_name == code.co_name)
        lines = [other.co_firstlineno for other in named if _instructions(other) == wanted]
        line = code.co_firstlineno if code.co_firstlineno in lines else lines[0] if len(lines) == 1 else 0
        return self.definitions.get((code.co_name, line))


_versions: dict[str, list[Text]] = {}
_origins: dict[int, Text] = {}
"""By the identity of a code object: the text that its file had when it was first met."""


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(item: Any) -> Any:
    if isinstance(item, CodeType):
        return item.co_code, item.co_names, item.co_varnames, item.co_freevars, *map(_instructions, item.co_consts)
    return item if isinstance(item, frozenset) else repr(item)


def _current(function: FunctionType) -> Text:
    filename, lines, trusted = function.__code__.co_filename, [], True
    linecache.checkcache(filename)
    with contextlib.suppress(OSError):
        lines = linecache.getlines(filename, function.__globals__) or inspect.findsource(function.__code__)[0]
        trusted = os.stat(filename).st_ctime < _LOADED
    versions = _versions.setdefault(filename, [])
    if not versions or versions[-1].lines != lines:
        versions.append(Text(filename, lines, trusted))
    return versions[-1]


def attribute(code: CodeType, text: Text) -> None:
    """Records that `code`, with the functions inside it, came from `text`."""
    for inner in _nested(code):
        if id(inner) not in _origins:
            _origins[id(inner)] = text
            weakref.finalize(inner, _origins.pop, id(inner), None)


def keep(function: FunctionType) -> None:
    """Keeps the text of a function's file for it, and for the module or functions of that file that are running."""
    code = function.__code__
    if id(code) in _origins:
        return
    text = _current(function)
    attribute(code, text)
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename == code.co_filename:
            attribute(frame.f_code, text)
        frame = frame.f_back


def definition_of(function: FunctionType) -> tuple[Text, ast.FunctionDef] | None:
    """A kept function's syntax tree and the text that holds it. None if no version of its file that we saw has it."""
    code = function.__code__
    first = _origins[id(code)]
    in_place = first.definitions.get((code.co_name, code.co_firstlineno))
    if first.trusted and in_place:
        return first, in_place
    for text in (first, *reversed(_versions.get(code.co_filename, ()))):
        if found := text.definition_like(code):
            return text, found
    # Other loaders, such as pytest's, rewrite what they compile.
    is_plain = type(function.__globals__.get("__loader__")) is SourceFileLoader
    return (first, in_place) if in_place and not is_plain else None


def line_of(code: CodeType, number: int) -> str:
    text = _origins.get(id(code))
    lines = text.lines[number - 1 : number] if text else [linecache.getline(code.co_filename, number)]
    return "".join(lines).strip()
