"""Linear forms: integer combinations of opaque expressions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tl2triton.ir import build
from tl2triton.ir.dtypes import INT32, INT64, DType
from tl2triton.ir.expr import Expr


@dataclass(frozen=True)
class Linear:
    """`offset + sum(coefficient * atom)`, over the unbounded integers. No coefficient is zero."""

    terms: Mapping[Expr, int] = field(default_factory=dict)
    offset: int = 0

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.offset + other)
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient
        return Linear({atom: c for atom, c in terms.items() if c}, self.offset + other.offset)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def __mul__(self, factor: int) -> Linear:
        return Linear({atom: c * factor for atom, c in self.terms.items() if factor}, self.offset * factor)

    @property
    def constant(self) -> int | None:
        return None if self.terms else self.offset

    def partition(self, chosen: Callable[[Expr], bool]) -> tuple[Linear, Linear]:
        """The terms whose atom is `chosen`, and the other terms with the offset."""
        inside = {atom: c for atom, c in self.terms.items() if chosen(atom)}
        return Linear(inside), Linear({atom: c for atom, c in self.terms.items() if atom not in inside}, self.offset)

    def divmod(self, divisor: int) -> tuple[Linear, Linear]:
        """(q, r) with self = q * divisor + r, where q has every term that divides evenly."""
        whole, rest = self.partition(lambda atom: self.terms[atom] % divisor == 0)
        quotient = Linear({atom: c // divisor for atom, c in whole.terms.items()}, self.offset // divisor)
        return quotient, Linear(rest.terms, self.offset % divisor)

    def expr(self, dtype: DType | None = None) -> Expr:
        """The form as an expression, by default in int32 unless an atom or a number needs more."""
        if dtype is None:
            large = any(abs(number) > INT32.highest for number in (self.offset, *self.terms.values()))
            dtype = INT64 if large or any(atom.dtype.highest > INT32.highest for atom in self.terms) else INT32
        total: Expr | None = None
        offset = self.offset
        for atom, c in sorted(self.terms.items(), key=lambda term: term[1] < 0):
            term = build.mul(build.cast(atom, dtype), build.const(abs(c), dtype))
            if total is None and c < 0:
                total, offset = build.const(offset, dtype), 0
            total = term if total is None else build.binary("add" if c > 0 else "sub", total, term)
        if total is None:
            return build.const(offset, dtype)
        return build.binary("add" if offset >= 0 else "sub", total, build.const(abs(offset), dtype))
