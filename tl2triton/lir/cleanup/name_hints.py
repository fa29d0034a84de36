"""Names the values that have no name of the author's, for what they hold. A wrong guess costs only a poor name."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tl2triton.ir.dtypes import BOOL, DType
from tl2triton.lir.nodes import Assign, Call, Expand, Literal, Loop, Lowered, Stmt, Symbol, Value, parts
from tl2triton.lir.ops import Effect, Trait
from tl2triton.lir.rewrite import map_statements, rewritten
from tl2triton.lir.types import Compound, is_pointer
from tl2triton.lir.visit import (
    assigned,
    effect_of,
    has_trait,
    map_operands,
    op_of,
    operands,
    post_order,
    unconverted,
    walk,
)

GENERIC_AXES = frozenset("ijklmnop")
"""What copies and fills call their axes. Such a name says nothing."""

_STORAGE = re.compile(r"_(shared|smem|local|frag|fragment|reducer)(?=(_\d+)?$)")
_INDEX_WORDS = {"cdiv": "blocks", "ceildiv": "blocks", "%": "rest", "floormod": "rest", "//": "group", "*": "start"}
_DATA_WORDS = {
    **{"+": "sum", "-": "diff", "*": "scaled", "/": "ratio", "divide": "ratio", "//": "quotient", "%": "rest"},
    **dict.fromkeys(("&", "|", "^", "~", "<<", ">>"), "bits"),
    **{"where": "masked", "minimum": "clamped", "maximum": "clamped", "reduce_add": "total", "fma": "sum"},
    **{"reshape": "parts", "trans": "t", "permute": "t", "broadcast_to": "tile", "pick": "item", "take": "item"},
}


class _Role(NamedTuple):
    kind: str
    """One of "tensor", "id" (a block's, or a loop's index), "scalar", "axis", "offsets", "mask" and "data"."""
    subject: str


def name_temporaries(lowered: Lowered) -> Lowered:
    roles = _Roles(lowered)
    named: dict[Value, Symbol] = {}
    for stmt in walk(lowered.body):
        if isinstance(stmt, Loop):
            roles.of[stmt.index] = _Role("id", stmt.index.hint)
        elif isinstance(stmt, Assign) and stmt.target not in roles.of and (hints := roles.assign(stmt)):
            named[stmt.target] = Symbol(hints[0], stmt.target.type, tuple(hints[1:]))

    def renamed(old: Stmt, stmt: Stmt) -> list[Stmt]:
        if not named.keys().isdisjoint(roles.reads[old]):
            stmt = map_operands(stmt, lambda root: rewritten(root, symbol))
        return [replace(stmt, target=named[stmt.target]) if isinstance(stmt, Assign) and stmt.target in named else stmt]

    def symbol(_: Value, value: Value) -> Value:
        return named.get(value, value) if isinstance(value, Symbol) else value

    return replace(lowered, body=map_statements(lowered.body, renamed))


class _Roles:
    def __init__(self, lowered: Lowered) -> None:
        self.of = {symbol: _Role(_kind_of_parameter(symbol), symbol.hint) for symbol in lowered.params}
        self.reads: dict[Stmt, list[Symbol]] = {}
        self._authors = {symbol.hint for symbol in (*lowered.params, *assigned(lowered.body))}
        self._masks = sum(x.type.dtype is BOOL and not x.hint for x in assigned(lowered.body))
        self._tensors = {x: x.hint.removesuffix("_desc") for x, role in self.of.items() if role.kind == "tensor"}
        """The tensor that each pointer points into."""
        self._with_ranges: set[Stmt] = set()
        self._reader: dict[Symbol, Stmt] = {}
        self._spans: dict[Value, set[str]] = {}
        """Whether a vector runs along the rows of the tiles that it is in, or along their columns."""
        for stmt in walk(lowered.body):
            values = list(post_order(operands(stmt)))
            self.reads[stmt] = [value for value in values if isinstance(value, Symbol)]
            if isinstance(stmt, Assign) and is_pointer(stmt.target.type.dtype):
                bases = (self._tensors[symbol] for symbol in self.reads[stmt] if symbol in self._tensors)
                self._tensors.setdefault(stmt.target, stmt.target.hint or next(bases, ""))
            for value in values:
                if op_of(value) == "arange":
                    self._with_ranges.add(stmt)
                elif isinstance(value, Symbol):
                    self._reader.setdefault(value, stmt)
                elif isinstance(value, Expand) and isinstance(vector := unconverted(value.value), Symbol):
                    self._spans.setdefault(vector, set()).add("cols" if value.kept[-1] else "rows")

    def assign(self, stmt: Assign) -> list[str]:
        """Learns a variable's role from its first value, and gives the names for it, if it needs any."""
        target = stmt.target
        inner = [self.of[symbol] for symbol in self.reads[stmt] if symbol in self.of]
        inner += [_Role("axis", "")] * (stmt in self._with_ranges)
        kind = _kind(stmt.value, inner)
        if kind == "axis" and target.hint:
            spans = self._spans.get(target, {"cols"})
            words = [*spans] if len(spans) == 1 else []
            words += [f"{user}_{word}" for word in words or ["offs"] for user in self._users(target)]
            self.of[target] = _Role(kind, words[0] if len(spans) == 1 and target.hint in GENERIC_AXES else target.hint)
            spares = [word for word in words if word not in self._authors]
            is_generic = len(spans) == 1 and target.hint in GENERIC_AXES
            return [*spares, target.hint] if is_generic else [target.hint, *spares]
        if target.hint and not _is_made_up(stmt):
            self.of[target] = _Role("scalar" if kind == "data" and _is_index(target) else kind, _stem(target.hint))
            return []
        subjects = _subjects(kind, inner)
        names = list(dict.fromkeys(self._names(stmt, kind, subjects)))
        self.of[target] = _Role(kind, subjects[0] if subjects else "")
        return [name for name in names if name not in self._authors] or names

    def _users(self, symbol: Symbol) -> list[str]:
        """The tensors and the variable of the first statement that a value goes into, past other temporaries."""
        users: list[str] = []
        for _ in range(3):
            if (stmt := self._reader.get(symbol)) is None:
                break
            users += filter(None, (self._tensors.get(x) for x in self.reads[stmt]))
            if not isinstance(stmt, Assign) or stmt.target.hint:
                return [*users, _stem(stmt.target.hint)] if isinstance(stmt, Assign) else users
            symbol = stmt.target
        return users

    def _names(self, stmt: Assign, kind: str, subjects: list[str]) -> Iterator[str]:
        value, users, is_tile = stmt.value, self._users(stmt.target), bool(stmt.target.type.shape)
        if kind == "tensor":
            word = "ptrs" if is_tile else "ptr"
            yield from (f"{name}_{word}" for name in subjects[:1] or users[:1])
            yield from (f"{subjects[0]}_{name}_{word}" for name in subjects[1:])
            yield from (f"{name}_{word}" for name in users)
            yield word
        elif kind in ("mask", "offsets", "axis"):
            word = "mask" if kind == "mask" else "offs"
            yield from ["mask"] * (kind == "mask" and self._masks == 1)
            by_axis = [f"{word}_{name.removeprefix('pid_')}" for name in subjects if word not in name]
            by_axis = by_axis or [f"{name}_set" for name in subjects if kind == "mask"]
            by_user = [f"{name}_{word}" for name in users]
            yield from (*by_user, *by_axis) if len(value.type.shape) > 1 else (*by_axis[:1], *by_user, *by_axis)
            yield word
        elif kind == "data":
            yield from self._data_names(stmt, subjects, users)
        else:
            match reader := self._reader.get(stmt.target):
                case Assign(Symbol(part), Call("//", _, (Symbol(whole), by))) if by is stmt.target and part and whole:
                    yield f"{whole}s_per_{part}"
            addresses = reader and any(is_pointer(symbol.type.dtype) for symbol in self.reads[reader])
            word = "offset" if addresses and op_of(value) == "*" else _INDEX_WORDS.get(op_of(value) or "", "index")
            yield from (f"{name}_{word}" for name in (*subjects[:1], *users, *subjects[1:]))
            yield word

    def _data_names(self, stmt: Assign, subjects: list[str], users: list[str]) -> Iterator[str]:
        value, reader = stmt.value, self._reader.get(stmt.target)
        whole, source = "tile" if value.type.shape else "value", unconverted(value)
        if has_trait(source, Trait.LOADS) and subjects:
            yield from (subjects[0].lower(), f"{subjects[0]}_{whole}")
        elif reader and not isinstance(reader, Assign | Loop) and users and _is_stored(stmt.target, reader):
            yield from (users[0].lower(), f"{users[0]}_{whole}")
        match source if isinstance(source, Call) else value:
            case Call("to" | "cast", result, _, bitcast):
                word = "bits" if bitcast and result.dtype.is_integer else _short(result.dtype)
            case Call("take", _, (_, Literal(index))):
                word = str(index)
            case Call(op):
                word = _DATA_WORDS.get(op) or op.rpartition("_")[2]
            case _:
                word = whole
        yield from (f"{name}_{word}" for name in subjects[:1])
        yield from (f"{name}_term" for name in users[-1:])
        yield from (f"{name}_{word}" for name in subjects[1:])
        yield "term"


def _is_made_up(stmt: Assign) -> bool:
    """Earlier steps call their temporaries `value` or `index`. An author who does so has it on the line."""
    return stmt.target.hint in ("value", "index") and stmt.loc is not None and stmt.target.hint not in stmt.loc.text


def _stem(name: str) -> str:
    """A name without the word for where TileLang kept its buffer."""
    return _STORAGE.sub("", name) or name


def _kind_of_parameter(symbol: Symbol) -> str:
    return "tensor" if isinstance(symbol.type.dtype, Compound) else "scalar" if _is_index(symbol) else "data"


def _is_index(value: Value) -> bool:
    return value.type.dtype.is_integer and not value.type.shape


def _kind(value: Value, inner: list[_Role]) -> str:
    dtype, kinds = value.type.dtype, {role.kind for role in inner}
    if op_of(value) in ("arange", "program_id"):
        return "axis" if value.type.shape else "id"
    if dtype is BOOL or is_pointer(dtype):
        return "mask" if dtype is BOOL else "tensor"
    if not dtype.is_integer or kinds & {"data", "tensor"} or effect_of(value) is not Effect.NONE:
        return "data"
    if value.type.shape:
        return "offsets" if kinds & {"axis", "offsets"} else "data"
    return "id" if "id" in kinds else "scalar"


_SUBJECTS = {
    "tensor": ("tensor", "id", "offsets"),
    "mask": ("data", "offsets", "axis", "mask", "tensor", "id", "scalar"),
    "offsets": ("offsets", "id", "scalar", "axis"),
    "data": ("data", "tensor", "offsets", "axis", "id", "scalar"),
}
"""For each kind of value, the kinds of variable that it may be named after, the best first."""


def _subjects(kind: str, inner: list[_Role]) -> list[str]:
    kinds = _SUBJECTS.get(kind, ("id", "scalar"))
    if kind == "data" and inner and inner[0].kind == "tensor":
        kinds = ("tensor", *kinds)
    found = (role.subject for wanted in kinds for role in inner if role.kind == wanted and role.subject)
    return list(dict.fromkeys(name.removesuffix("_desc") for name in found))


def _is_stored(symbol: Symbol, stmt: Stmt) -> bool:
    return any(effect_of(x) is Effect.ACTS and any(part is symbol for part in parts(x)) for x in operands(stmt))


def _short(dtype: DType) -> str:
    return "bf16" if dtype.name == "bfloat16" else f"{dtype.kind[0]}{dtype.bits}"
