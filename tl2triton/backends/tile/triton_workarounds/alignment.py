"""Keeps Triton from taking every element of a vector to be as aligned as the first of a run.

Triton's `AxisInfo` knows of a run such as 0, 1, 2, ... what divides its first element. Some operations break the run
and keep that divisor, which then stands for every element: `64 - i`, `i + i`, `i % 64 % 24`, `i << n`, and a choice
between two runs (#9297, #9613, #10067, #11544). The claim does harm once the vector gains an axis. Along that one,
accesses are vectorised though misaligned, and a comparison is made once for several elements.
"""

from __future__ import annotations

from dataclasses import replace
from math import gcd
from typing import NamedTuple

from tl2triton.lir.definitions import Definitions
from tl2triton.lir.nodes import Assign, Block, Call, Expand, Literal, Loop, Lowered, Return, Stmt, Symbol, Value, parts
from tl2triton.lir.ops import call
from tl2triton.lir.rewrite import map_values
from tl2triton.lir.visit import op_of, operands, post_order, values_in, walk

_ALL = 1 << 30
_MAY_ADD_AXES = ("reshape", "user_function")
_SUMS = ("+", "-", "neg", "cdiv")


class _Claims(NamedTuple):
    """What Triton will claim of an integer scalar or vector. The numbers are the least, whatever the arguments."""

    contiguity: int = 1
    constancy: int = 1
    divisibility: int = 1
    runs: bool = False
    """Whether it may claim a contiguity above 1."""
    even: bool = False
    """Whether it may claim a divisibility above 1."""
    odd: bool = False
    """Whether it may do so once it has folded another odd constant in."""
    causes: frozenset[int] = frozenset()
    """The ids of the operations from which a false divisibility may come."""

    def joined(self, other: _Claims) -> _Claims:
        return _Claims(*map(gcd, self[:3], other[:3]), *(a | b for a, b in zip(self[3:], other[3:], strict=True)))  # type: ignore[arg-type, operator]


def hide_false_alignment(lowered: Lowered) -> Lowered:
    causes = _Analysis(lowered.body).harmful

    def change(old: Value, new: Value) -> Value:
        return call("unaligned", new.type, new) if id(old) in causes else new

    return replace(lowered, body=map_values(lowered.body, change)) if causes else lowered


class _Analysis:
    def __init__(self, body: Block) -> None:
        self.harmful: set[int] = set()
        self._definitions = Definitions(body)
        self._known: dict[Assign | Symbol, _Claims] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            for stmt in walk(body):
                self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        claims: dict[int, _Claims] = {}
        for value in post_order(operands(stmt)):
            if value.type.dtype.is_integer and len(value.type.shape) <= 1:
                found = self._variable(stmt, value) if isinstance(value, Symbol) else _claims(value, claims)
                claims[id(value)] = found if value.type.shape else found._replace(constancy=_ALL)
        spread = (v for v in values_in(operands(stmt)) if isinstance(v, Expand) or op_of(v) in _MAY_ADD_AXES)
        for value in values_in(operands(stmt)) if isinstance(stmt, Return) else (p for v in spread for p in parts(v)):
            if id(value) in claims and claims[id(value)].even:
                self.harmful |= claims[id(value)].causes
        if isinstance(stmt, Assign) and id(stmt.value) in claims:
            self._known[stmt] = claims[id(stmt.value)]
            self._learn(stmt.target, self._known[stmt])
        elif isinstance(stmt, Loop):
            divisor = gcd(claims[id(stmt.start)].divisibility, claims[id(stmt.step)].divisibility)
            self._known[stmt.index] = _Claims(divisibility=divisor, even=True, odd=True)

    def _learn(self, symbol: Symbol, claims: _Claims) -> None:
        old = self._known.get(symbol)
        self._known[symbol] = old.joined(claims) if old else claims
        self._changed |= bool(old and old != self._known[symbol] and self._definitions.readers[symbol])

    def _variable(self, stmt: Stmt, symbol: Symbol) -> _Claims:
        parameter = _Claims(runs=bool(symbol.type.shape), even=True)
        return self._known.setdefault(self._definitions.only(stmt, symbol) or symbol, parameter)


def _constant(number: int) -> _Claims:
    return _Claims(1, _ALL, gcd(number, _ALL), even=number % 2 == 0, odd=number % 2 == 1)


def _claims(value: Value, known: dict[int, _Claims]) -> _Claims:
    if isinstance(value, Literal):
        return _constant(int(value.value))  # type: ignore[arg-type]
    if not isinstance(value, Call):
        return _Claims()
    args = [known.get(id(arg), _Claims()) for arg in value.args]
    result, is_cause = _transfer(value, args)
    if not (result.even or result.odd):
        return result._replace(causes=frozenset())
    inherited = (arg.causes for arg in args if arg.even or value.op in _SUMS)
    return result._replace(causes=frozenset([id(value)] if is_cause else []).union(*inherited))


def _transfer(value: Call, args: list[_Claims]) -> tuple[_Claims, bool]:
    """The claims for an operation's result, and whether it may keep the divisibility of a run that it breaks."""
    size = (value.type.shape or (1,))[0]
    match value.op, args:
        case "arange", _:
            return _Claims(size, 1, _ALL, runs=True, even=True), False
        case "zeros", _:
            return _constant(0), False
        case ("cast" | "to" | "broadcast_to", [x, *_]) | ("full", [_, x, _]):
            return x, False
        case "reshape" | "user_function", _ if op_of(value.args[0]) != "gather":
            return _Claims(runs=True, even=True), False
        case "+" | "-", [a, b]:
            return _sum(a, b, value.op == "-")
        case "neg", [x]:
            return _sum(_constant(0), x, subtracts=True)
        case "*", [a, b] if Literal(-1) in value.args:
            return _sum(_constant(0), a if value.args[1] == Literal(-1) else b, subtracts=True)
        case "*", [a, b]:
            divisor = gcd((1 if a.runs else a.divisibility) * (1 if b.runs else b.divisibility), _ALL)
            even = any(x.even and x.contiguity == 1 for x in args)
            return _Claims(1, gcd(a.constancy, b.constancy), divisor, even=even), False
        case "//" | "%", [a, b]:
            regular = a.contiguity >= size and b.constancy >= size
            group = gcd(size, a.divisibility, b.divisibility) if regular else 1
            constancy = gcd(a.constancy, b.constancy)
            if value.op == "//":
                return _Claims(1, max(constancy, group), even=a.even and a.contiguity == 1), False
            return _Claims(group, constancy, group, a.runs, a.even and b.even), a.runs and not regular
        case "<<", [a, b]:
            by_constant = isinstance(value.args[1], Literal)
            return _Claims(1, gcd(a.constancy, b.constancy), even=by_constant or a.even), a.runs and not by_constant
        case ("where", [_, a, b]) | ("minimum" | "maximum", [a, b]):
            runs = a.runs and b.runs
            by_element = value.op == "where" and bool(value.args[0].type.shape)
            return _Claims(runs=runs, even=a.even and b.even), runs and by_element
        case ">>" | "opaque" | "cdiv" | "floordiv" | "floormod" | "ceildiv", [x, *_]:
            return _Claims(even=(x.even or x.odd) and x.contiguity == 1), False
    return _Claims(), False


def _sum(a: _Claims, b: _Claims, subtracts: bool) -> tuple[_Claims, bool]:
    result = _Claims(
        max(gcd(a.contiguity, b.constancy), 1 if subtracts else gcd(a.constancy, b.contiguity)),
        gcd(a.constancy, b.constancy),
        gcd(a.divisibility, b.divisibility),
        a.runs or (b.runs and not subtracts),
        even=(a.even and b.even) or (a.odd and b.odd),
        odd=(a.even and b.odd) or (a.odd and b.even),
    )
    return result, (a.runs and b.constancy == 1) or (b.runs and (subtracts or a.constancy == 1))
