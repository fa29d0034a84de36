"""Integer expressions as linear forms over unknowns, along one path through a kernel.

Where a value depends on a test that the path has not decided, evaluation raises `Fork`, and the caller tries each
answer. As in `ir.algebra`, sums of 32 and 64 bits are taken not to overflow.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from tl2triton.ir import build, ops
from tl2triton.ir.algebra import padded
from tl2triton.ir.dtypes import BOOL, DType
from tl2triton.ir.expr import Const, Expr, Op, Var
from tl2triton.ir.linear import Linear
from tl2triton.passes.serialize.constraints import contradict, key_of

_MOST_CASES = 16
_LARGEST_FACTOR = 1 << 16


class Fact(NamedTuple):
    """`form` >= 0, as learnt from evaluating `source`."""

    form: Linear
    source: Expr | None


class Fork(Exception):
    """The path goes on in several ways, each with further facts."""

    def __init__(self, ways: Sequence[Sequence[Fact]]) -> None:
        self.ways = ways


def number(value: int) -> Linear:
    return Linear({}, value)


class Unknowns:
    """The unknowns of a proof, and what holds of each by its definition."""

    def __init__(self) -> None:
        self._named: dict[Hashable, Linear] = {}
        self._definitions: dict[Expr, list[Linear]] = {}
        self._roots: dict[Expr, set[Expr]] = {}
        """For each unknown, itself and those that it is defined by."""
        self._answers: dict[Hashable, bool] = {}

    def named(self, name: Hashable, define: Callable[[Linear], Iterable[Linear]] = lambda own: ()) -> Linear:
        """The unknown of that name. `define` gives forms of it that are always >= 0."""
        if name not in self._named:
            var = Var(f"x{len(self._named)}")
            self._named[name] = Linear({var: 1})
            self._definitions[var] = list(define(self._named[name]))
            self._roots[var] = {var} | self._roots_of(self._definitions[var])
        return self._named[name]

    def of_type(self, name: Hashable, dtype: DType) -> Linear:
        if dtype.is_float or (dtype.lowest < 0 and dtype.bits >= 32):
            return self.named(name)
        return self.named(name, lambda own: (own - int(dtype.lowest), number(int(dtype.highest)) - own))

    def product(self, a: Linear, b: Linear) -> Linear:
        for factor, other in ((a, b), (b, a)):
            if not factor.terms:
                return other * factor.offset
        return self.named(("mul", key_of(a), key_of(b)))

    def allow(self, facts: Sequence[Fact], *forms: Linear) -> bool:
        """Whether the forms may all be >= 0 where the facts hold."""
        if all(not form.terms for form in forms):
            return all(form.offset >= 0 for form in forms)
        rows, roots, others = list(forms), self._roots_of(forms), [fact.form for fact in facts]
        while related := [form for form in others if not roots.isdisjoint(self._roots_of((form,)))]:
            rows, roots = rows + related, roots | self._roots_of(related)
            others = [form for form in others if form not in related]
        rows += (row for root in sorted(roots, key=lambda var: var.name) for row in self._definitions[root])  # type: ignore[attr-defined]
        question = frozenset(map(key_of, rows))
        if question not in self._answers:
            self._answers[question] = not contradict(rows)
        return self._answers[question]

    def _roots_of(self, forms: Iterable[Linear]) -> set[Expr]:
        return {root for form in forms for atom in form.terms for root in self._roots.get(atom, ())}


class Evaluation:
    """Evaluates expressions under a path's facts. `leaf` gives the value of a part that it knows, else None."""

    def __init__(self, unknowns: Unknowns, facts: Sequence[Fact], leaf: Callable[[Evaluation, Expr], Linear | None]):
        self.unknowns, self.facts, self.leaf = unknowns, facts, leaf
        self._values: dict[Expr, Linear] = {}

    def __call__(self, node: Expr) -> Linear:
        if isinstance(node, Const) and not node.dtype.is_float:
            return number(int(node.value))
        if node not in self._values:
            self._values[node] = self.leaf(self, node) or self._exact(node) or self.opaque(node)
        return self._values[node]

    def opaque(self, node: Expr) -> Linear:
        """An unknown that is the same wherever the same is done to the same values."""
        what = next((getattr(node, name) for name in ("name", "buffer", "function") if hasattr(node, name)), node)
        operands = tuple((key_of(self(operand)), operand.dtype) for operand in node.operands)
        return self.unknowns.of_type((what, node.dtype, operands), node.dtype)

    def holds(self, condition: Expr) -> bool:
        return not self._is_zero(self(condition), condition)

    def is_nonnegative(self, form: Linear, source: Expr | None) -> bool:
        return not self._choose([[form], [form * -1 - 1]], source)

    def pinned(self, form: Linear, count: int, source: Expr | None) -> int:
        """The value of a form that lies in range(count)."""
        if not form.terms:
            return form.offset
        return self._choose([[form - value, number(value) - form] for value in range(count)], source)

    def lies_in(self, form: Linear, low: int, high: int | None) -> bool:
        """Whether the facts already show that."""
        outside = [number(low - 1) - form, *(() if high is None else (form - (high + 1),))]
        return not any(self.unknowns.allow(self.facts, side) for side in outside)

    def _choose(self, ways: list[list[Linear]], source: Expr | None) -> int:
        open_ways = [n for n, way in enumerate(ways) if self.unknowns.allow(self.facts, *way)]
        known = {key_of(fact.form) for fact in self.facts} if len(open_ways) > 1 else ()
        open_ways = [n for n in open_ways if all(key_of(form) in known for form in ways[n])][:1] or open_ways
        if len(open_ways) != 1:
            raise Fork([[Fact(form, source) for form in ways[n]] for n in open_ways])
        return open_ways[0]

    def _is_zero(self, form: Linear, source: Expr) -> bool:
        return self.is_nonnegative(form, source) and self.is_nonnegative(form * -1, source)

    def _exact(self, node: Expr) -> Linear | None:
        if not isinstance(node, Op) or any(part.dtype.is_float for part in (node, *node.args)):
            return None
        if node.name == "select":
            return self(node.args[1] if self.holds(node.args[0]) else node.args[2])
        if node.dtype is BOOL:
            truth = self._truth(node)
            return None if truth is None else number(int(truth))
        values = [self(arg) for arg in node.args]
        if not any(value.terms for value in values):
            folded = build.rebuild(
                node, [build.const(x.offset, a.dtype) for x, a in zip(values, node.args, strict=True)]
            )
            return self(folded) if isinstance(folded, Const) else None
        value = self._arithmetic(node, *values) if len(values) <= 2 else None
        return value and self._wrapped(value, node)

    def _wrapped(self, value: Linear, node: Op) -> Linear:
        low, high, span = int(node.dtype.lowest), int(node.dtype.highest), 1 << node.dtype.bits
        scrambles = node.name == "shl" or any(abs(c) >= _LARGEST_FACTOR for c in value.terms.values())
        if node.dtype.bits >= 32 and node.args[0].dtype.highest <= high and not scrambles:
            fits = low < 0 or self.lies_in(value, 0, None)
        else:
            fits = self.lies_in(value, low, high)
        return value if fits else value - self._quotient(value - low, span) * span

    def _truth(self, node: Op) -> bool | None:
        if node.name in ("and", "or"):
            return (all if node.name == "and" else any)(self.holds(arg) for arg in node.args)
        if node.name in ("not", "cast"):
            return self.holds(node.args[0]) == (node.name == "cast")
        if node.name not in (*ops.COMPARISONS, "xor"):
            return None
        gap = self(node.args[0]) - self(node.args[1])
        if node.name in ("eq", "ne", "xor"):
            return self._is_zero(gap, node) == (node.name == "eq")
        return self.is_nonnegative(gap if node.name in ("ge", "lt") else gap - 1, node) == (node.name[0] == "g")

    def _arithmetic(self, node: Op, a: Linear, b: Linear | None = None) -> Linear | None:
        name = node.name
        if b is None:
            return {"cast": a, "neg": a * -1, "not": a * -1 - 1}.get(name)
        if name in ("add", "sub"):
            return a + b if name == "add" else a - b
        if name in ("min", "max"):
            return a if self.is_nonnegative(a - b, node) == (name == "max") else b
        if name in ("mul", "and", "or", "xor") and not a.terms:
            a, b = b, a
        if name == "mul":
            return self.unknowns.product(a, b)
        if name in ("and", "or", "xor"):
            return self._bitwise(node, a, b)
        n = b.constant
        if name in ("shl", "shr"):
            if n is None or not 0 <= n < node.dtype.bits:
                return None
            return self._quotient(a, 1 << n) if name == "shr" else a * (1 << n)
        if n is None or n <= 0 or not name.endswith(("div", "mod")):
            return None
        rounds_up = name == "ceildiv" or (name.startswith("trunc") and not self.is_nonnegative(a, node))
        quotient = self._quotient(a + (n - 1) if rounds_up else a, n)
        return quotient if name.endswith("div") else a - quotient * n

    def _bitwise(self, node: Op, a: Linear, b: Linear) -> Linear | None:
        if b.terms and not self.lies_in(b, 0, _MOST_CASES - 1):
            return None
        mask = self.pinned(b, _MOST_CASES, node)
        span = padded(mask + 1)
        high = self._quotient(a, span) * span
        if node.name == "and" and mask == span - 1:
            return a - high
        if mask < 0 or span > _MOST_CASES:
            return None
        low = self.pinned(a - high, span, node)
        return number(low & mask) if node.name == "and" else high + (low | mask if node.name == "or" else low ^ mask)

    def _quotient(self, form: Linear, n: int) -> Linear:
        whole, rest = form.divmod(n)
        if not rest.terms:
            return whole
        return whole + self.unknowns.named(("div", key_of(rest), n), lambda q: (rest - q * n, q * n + (n - 1) - rest))
