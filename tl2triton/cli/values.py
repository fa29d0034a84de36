"""Reads the values that `-D` and `--config` give, as people type them."""

from __future__ import annotations

import ast
import contextlib
import inspect
import math
import re
import shlex
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from tl2triton import syntax
from tl2triton.cli.errors import UsageError

_CONSTANTS = {"true": True, "false": False}
_SWITCHES = {"yes": True, "on": True, "y": True, "no": False, "off": False, "n": False}
_NOTHING = ("none", "null")
_ALWAYS_KNOWN = {"torch": torch, "math": math, "float": float}
_SETTING = re.compile(r"\s*[^\W\d]\w*\s*=")
_EXPECTED = {bool: "True or False", int: "an integer", float: "a number"}


def parse_definitions(definitions: Sequence[str]) -> dict[str, str]:
    """The text of each value, by name."""
    texts = {}
    for definition in definitions:
        name, equals, text = (part.strip() for part in definition.partition("="))
        if not equals or not name.isidentifier():
            raise UsageError(f"expected -D name=value, got -D {shlex.quote(definition)}")
        texts[as_python_reads(name)] = text
    return texts


def parse_config(config: str) -> dict[str, str]:
    """The same for `a=1,b=2`. A comma that no `name=` follows, or that is in brackets or quotes, is part of a value."""
    parts = [""]
    for piece in config.strip().rstrip(",").split(","):
        if parts[-1] and _SETTING.match(piece) and _is_closed(parts[-1]):
            parts.append("")
        parts[-1] += "," * bool(parts[-1]) + piece
    if not all(map(_SETTING.match, parts)):
        raise UsageError(f"expected --config name=value,name=value, got --config {shlex.quote(config)}")
    texts = parse_definitions(parts)
    if len(texts) < len(parts):
        raise UsageError(f"--config {shlex.quote(config)} gives a name twice; use one --config for each value")
    return texts


def _is_closed(text: str) -> bool:
    bare = re.sub(r""""[^"]*"|'[^']*'""", "", text)
    return sum(map(bare.count, "([{")) == sum(map(bare.count, ")]}")) and not {*bare} & {*"\"'"}


def as_python_reads(name: str) -> str:
    """The micro sign in a source file, for one, names the Greek letter."""
    return unicodedata.normalize("NFKC", name)


def value_of(
    text: str, parameter: inspect.Parameter, names: Mapping[str, Any], strings: Collection[str], flag: str = "-D"
) -> Any:
    """A literal, an expression of the file's `names`, or else a word. `strings` are those that the file spells out."""
    kind, given = _kind(parameter), f"{flag} {parameter.name}={shlex.quote(text)}"
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    scope = {**_ALWAYS_KNOWN, **names}
    if _is_expression(text, scope, kind):
        try:
            return eval(text, scope)
        except Exception as error:
            raise UsageError(f"{given}: {getattr(error, 'message', error)}") from None
    word = text.lower()
    if kind is not str and (word in _CONSTANTS or (kind is bool and word in _SWITCHES)):
        return {**_CONSTANTS, **_SWITCHES}[word]
    if kind is str or text in strings:
        return text
    if word in _NOTHING and parameter.default is None:
        return None
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    if kind in _EXPECTED:
        raise UsageError(f"{given}: expected {_EXPECTED[kind]}")
    if word in _NOTHING or (word in _SWITCHES and len(word) > 1):
        raise UsageError(f"{given} is ambiguous: write True, False or None, or \"'{text}'\" for a string")
    return text


def _kind(parameter: inspect.Parameter) -> Any:
    """The plain type that a parameter's annotation or default shows, if any."""
    kinds = (bool, int, float, str)
    annotated = (kind for kind in kinds if parameter.annotation is kind or _is_named(parameter.annotation, kind))
    return next(annotated, type(parameter.default) if type(parameter.default) in kinds else None)


def _is_named(annotation: Any, kind: type) -> bool:
    return type(annotation) is str and annotation == kind.__name__


def _is_expression(text: str, scope: Mapping[str, Any], kind: Any) -> bool:
    """Whether a text is like `T.float16` or `4 * 1024`. A bare word is a string, and so may `3-4` be."""
    try:
        tree = syntax.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    nodes = list(ast.walk(tree))
    is_dotted = any(isinstance(node, ast.Attribute) for node in nodes)
    is_known = all(node.id in scope for node in nodes if isinstance(node, ast.Name))
    return is_known and (is_dotted or kind in (int, float) or (kind is not str and not isinstance(tree, ast.Name)))
