"""What each numbered value is for, which suggests the name that a person would give it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from tl2triton.lir.cleanup.value_numbering import Node, fold_nodes
from tl2triton.lir.nodes import Expand, Symbol
from tl2triton.lir.ops import Form, Trait
from tl2triton.lir.types import is_pointer
from tl2triton.lir.visit import form_of, has_trait, op_of

_NAMES = {
    "pointer": ("{}_ptrs", "ptrs"),
    "offsets": ("offs_{}", "offs"),
    "mask": ("mask_{}", "mask"),
    "loaded": ("{}_value", "value"),
    "scalar": ("{}_index", "index"),
    "data": ("value", "value"),
}
"""For each kind of value, its name with and without a subject."""


class _Role(NamedTuple):
    kind: str = ""
    """Empty for a constant."""
    subject: str = ""
    """The tensor, block id, loop index or axis that the value is about."""
    is_tile: bool = False


class Roles:
    """Is shown assignments in program order. A wrong guess costs only a poor name."""

    def __init__(self, params: Collection[Symbol]) -> None:
        self._variables = {symbol: _Role("pointer", symbol.hint) for symbol in params if is_pointer(symbol.type.dtype)}
        self._roles: dict[Node, _Role] = {}

    def assign(self, symbol: Symbol, node: Node) -> None:
        role = self._of(node)
        kind = role.kind if role.is_tile or role.kind in ("pointer", "mask") else "scalar"
        subject = role.subject if kind in ("pointer", "mask") else symbol.hint
        self._variables[symbol] = _Role(kind, subject, role.is_tile)

    def hint(self, node: Node) -> str:
        kind, subject, is_tile = self._of(node)
        about, plain = _NAMES[kind or "data"]
        name = about.format(subject) if subject else plain
        return name.removesuffix("s") if kind == "pointer" and not is_tile else name

    def _of(self, node: Node) -> _Role:
        return fold_nodes(node, self._roles, self._find)

    def _find(self, node: Node, inner: list[_Role]) -> _Role:
        value, name, form = node.value, op_of(node.value), form_of(node.value)
        if isinstance(value, Symbol):
            return self._variables.get(value) or _Role("scalar", value.hint)
        parts = [role for role in inner if role.kind]
        kinds, is_tile = {role.kind for role in parts}, any(role.is_tile for role in parts)
        if name == "arange" or has_trait(value, Trait.FILLS):
            return _Role("offsets" if name == "arange" else "data", "", True)
        if not parts:
            return _Role("" if form in (None, Form.OPERATOR, Form.ATTRIBUTE) else "scalar")
        if has_trait(value, Trait.LOADS):
            return _Role("loaded", parts[0].subject.removesuffix("_desc"), is_tile or parts[0].kind != "pointer")
        if isinstance(value, Expand) or form is Form.ATTRIBUTE or has_trait(value, Trait.RECASTS):
            return parts[0]
        if has_trait(value, Trait.COMPARES) or (form is Form.OPERATOR and "mask" in kinds):
            return _Role("mask", _shared_subject(role for role in parts if role.kind in ("offsets", "mask")), is_tile)
        if "pointer" in kinds:
            return next(role for role in parts if role.kind == "pointer")._replace(is_tile=is_tile)
        if not is_tile:
            return _Role("data") if "loaded" in kinds else _Role("scalar", _shared_subject(parts))
        if not kinds <= {"offsets", "scalar"}:
            return _Role("data", "", True)
        # `by * 128 + i` is named for `by`, since one range often serves several axes.
        start = _shared_subject(role for role in parts if role.kind == "scalar") if name == "+" else ""
        return _Role("offsets", start or _shared_subject(role for role in parts if role.is_tile), True)


def _shared_subject(roles: Iterable[_Role]) -> str:
    subjects = {role.subject for role in roles}
    return subjects.pop() if len(subjects) == 1 else ""
