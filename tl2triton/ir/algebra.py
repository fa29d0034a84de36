"""What can be shown about integer expressions: linear forms, ranges, divisibility and inequalities.

As in CUDA, int32 and int64 arithmetic is taken not to overflow. Other integer types wrap, and so do left shifts and
products with a very large constant.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

from tl2triton.ir import build, ops, visit
from tl2triton.ir.alignment import alignable
from tl2triton.ir.dtypes import BOOL, INT32, INT64, UINT64
from tl2triton.ir.expr import BULKY_DEPTH, BULKY_SIZE, Const, Expr, Op, Var, post_order
from tl2triton.ir.linear import Linear
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.stmt import Assume, Block, For, If, Let, Parallel, Stmt

Range = tuple[int, int]
"""The lowest and the highest value, both included."""

_PROOF_DEPTH = 3
_KEPT_FACTS = 32


def is_power_of_two(n: int) -> bool:
    return n > 0 and n & (n - 1) == 0


def padded(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def _scrambles(factor: int) -> bool:
    """Whether a factor is like a hash's or a shift's, rather than a stride."""
    return abs(factor) >= (1 << 16 if factor % 2 else 1 << 24)


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Op) and condition.name == "and" and not condition.is_bulky:
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [] if condition is build.TRUE else [condition]


class Scope:
    """What is known at one place in a kernel.

    A variable is bound in one place, so what `bind` records is shared by all scopes of the kernel. `assuming` gives
    a new scope that knows more.
    """

    def __init__(self) -> None:
        self.definitions: dict[Var, Expr] = {}
        self._weights: dict[Expr, tuple[int, int]] = {}
        """The depth and size of each definition, were those of its variables put in."""
        self._ranges: dict[Expr, Range] = {}
        self._limits: dict[Expr, list[Linear]] = {}
        self._divisors: dict[Expr, int] = {}
        self._assumed_ranges: dict[Expr, Range] = {}
        self._assumed_divisors: dict[Expr, int] = {}
        self._facts: tuple[Linear, ...] = ()
        self._forms: dict[Expr, Linear] = {}
        self._bounds: dict[Expr, Range] = {}

    @staticmethod
    def of(program: Program, kernel: Kernel, ragged: Collection[str] | None = None) -> Scope:
        """The scope at the top of a kernel. Given `ragged`, the other alignable integers are multiples of 16."""
        scope = Scope()
        for size in program.sizes:
            scope._ranges[size] = (0, int(size.dtype.highest))
        if ragged is not None:
            scope._divisors.update({var: 16 for var in alignable(program) if var.name not in ragged})
        for var, extent in zip(kernel.blocks, kernel.grid, strict=True):
            scope.bind_range(var, 0, extent)
        scope.bind_range(kernel.thread, 0, kernel.threads)
        return scope.assuming(build.all_of((kernel.condition, *(check.condition for check in program.checks))))

    # Recording

    def bind_range(self, var: Var, start: build.Operand, stop: build.Operand) -> None:
        """Records start <= var < stop."""
        if (least := build.as_int(start)) is not None and (limit := build.as_int(stop)) is not None:
            self._limits.pop(var, None)
            return self._rebind(var, (least, max(least, limit - 1)))
        first, end = build.as_expr(start), build.as_expr(stop)
        low = self.bounds(first)[0]
        self._rebind(var, (low, max(low, self.bounds(end)[1] - 1)))
        own = Linear({var: 1})
        limits = ((first, own - self.linear(first)), (end, self.linear(end) - own - 1))
        self._limits[var] = [limit for bound, limit in limits if not bound.loads and not isinstance(bound, Const)]

    def _rebind(self, var: Var, bounds: Range) -> None:
        if self._ranges.get(var) != bounds and (var in self._ranges or var in self._bounds):
            self._forms.clear()
            self._bounds.clear()
        self._ranges[var] = bounds

    def bind_facts(self, var: Var, value: Expr) -> None:
        """Records the range and the divisor of a variable's value, but not how it is made."""
        self._rebind(var, self.bounds(value))
        self._divisors[var] = self.divisor(value)

    def bind(self, stmt: Stmt) -> None:
        """Records what a statement says about the variables that it binds."""
        if isinstance(stmt, Let) and not stmt.var.dtype.is_float:
            self.bind_facts(stmt.var, stmt.value)
            if not stmt.value.loads:
                self._define(stmt.var, stmt.value)
        elif isinstance(stmt, For):
            low, high = self.bounds(stmt.step)
            if low > 0:
                self.bind_range(stmt.var, stmt.start, stmt.stop)
            elif high < 0:
                self.bind_range(stmt.var, build.add(stmt.stop, 1), build.add(stmt.start, 1))
            self._divisors[stmt.var] = math.gcd(self.divisor(stmt.start), self.divisor(stmt.step))
        elif isinstance(stmt, Parallel):
            for axis, extent in zip(stmt.axes, stmt.extents, strict=True):
                self.bind_range(axis, 0, extent)
        else:
            for tile in visit.tiles(stmt):
                for axis, size in zip(tile.axes, tile.extents, strict=True):
                    self.bind_range(axis, 0, size)

    def _define(self, var: Var, value: Expr) -> None:
        """A long chain of definitions is cut behind its newest link, so that following one is a bounded job."""
        depth, size = self._weight(value)
        if depth > BULKY_DEPTH or size > BULKY_SIZE:
            for earlier in value.variables & self._weights.keys():
                depth, size = self._weights[earlier]
                if depth > BULKY_DEPTH // 4 or size > BULKY_DEPTH:
                    del self.definitions[earlier], self._weights[earlier]
        self.definitions[var], self._weights[var] = value, self._weight(value)

    def _weight(self, value: Expr) -> tuple[int, int]:
        if self._weights.keys().isdisjoint(value.variables):
            return value.depth + 1, value.size
        found: dict[Expr, tuple[int, int]] = {}
        for node in post_order(value):
            depths, sizes = zip((0, 0), *map(found.__getitem__, node.operands), strict=True)
            found[node] = self._weights.get(node) or (max(depths) + 1, sum(sizes) + 1)
        return found[value][0] + 1, found[value][1]

    def assuming(self, condition: Expr) -> Scope:
        """This scope, knowing also that `condition` holds. Parts of it that read memory say nothing lasting."""
        parts = [part for part in conjuncts(self.definitions.get(condition, condition)) if not part.loads]  # type: ignore[call-overload]
        tests = [p for p in parts if isinstance(p, Op) and p.name in ops.COMPARISONS and p.args[0].dtype.is_integer]
        if not tests:
            return self
        inner = copy.copy(self)
        inner._assumed_ranges, inner._assumed_divisors = dict(self._assumed_ranges), dict(self._assumed_divisors)
        inner._forms, inner._bounds = {}, {}
        for test in tests:
            left, right = test.args
            if test.name == "eq" and build.as_int(right) == 0 and isinstance(left, Op) and left.name == "floormod":
                known = self.divisor(left.args[0])
                inner._assumed_divisors[left.args[0]] = math.lcm(known, build.as_int(left.args[1]) or 1)
            for fact in self.inequalities(test):
                inner._learn(fact)
        inner._forms, inner._bounds = {}, {}
        return inner

    def _learn(self, fact: Linear) -> None:
        if len(fact.terms) == 1:
            ((atom, c),) = fact.terms.items()
            low, high = self._assumed_ranges.get(atom) or self._atom_bounds(atom)
            low, high = (max(low, -(fact.offset // c)), high) if c > 0 else (low, min(high, fact.offset // -c))
            if low <= high:
                self._assumed_ranges[atom] = (low, high)
        self._facts = (*self._facts[-_KEPT_FACTS:], fact)

    def inequalities(self, test: Op) -> list[Linear]:
        """Forms that are all >= 0 exactly when an integer comparison holds; none for `ne`."""
        gap = self.linear(test.args[1]) - self.linear(test.args[0])
        forms = {"le": [gap], "lt": [gap - 1], "ge": [gap * -1], "gt": [gap * -1 - 1], "eq": [gap, gap * -1]}
        return forms.get(test.name, [])

    # Linear forms

    def linear(self, node: Expr) -> Linear:
        if node not in self._forms:
            if node.is_bulky:
                for part in post_order(*node.operands, skip=lambda x: x in self._forms or not x.dtype.is_integer):
                    self.linear(part)
            form = self._linear(node)
            exact = form is not None and (node.dtype in (INT32, INT64) or self._fits(form, node))
            if form is None or not exact:
                low, high = self._atom_bounds(node)
                form = Linear({}, low) if low == high else Linear({node: 1})
            self._forms[node] = form
        return self._forms[node]

    def _fits(self, form: Linear, node: Expr) -> bool:
        low, high = self.range_of(form)
        return node.dtype.lowest <= low and high <= node.dtype.highest

    def _linear(self, node: Expr) -> Linear | None:
        if isinstance(node, Const):
            return Linear({}, int(node.value))
        if not isinstance(node, Op) or not node.dtype.is_integer or not node.args[0].dtype.is_integer:
            return None
        a = self.linear(node.args[0])
        if node.args[0].dtype is UINT64 and self.range_of(a)[1] > INT64.highest:
            return None
        if node.name == "cast":
            widens = node.dtype.lowest <= node.args[0].dtype.lowest and node.dtype.highest >= node.args[0].dtype.highest
            return a if widens or self._fits(a, node) else None
        if node.name == "neg":
            return a * -1
        if len(node.args) != 2:
            return None
        b = self.linear(node.args[1])
        if node.name in ("add", "sub"):
            return self._recombined(a + b if node.name == "add" else a - b)
        if node.name in ("mul", "and") and a.constant is not None:
            a, b = b, a
        return None if b.constant is None else self._by_constant(node, a, b.constant)

    def _by_constant(self, node: Op, a: Linear, n: int) -> Linear | None:
        name, divided = node.name, partial(self._divided, wide=node.dtype.highest > INT32.highest)
        if name == "mul":
            return a * n if not _scrambles(n) or self._fits(a * n, node) else None
        if name == "shl" and 0 <= n < node.dtype.bits:
            return a * (1 << n) if self._fits(a * (1 << n), node) else None
        if name == "shr" and 0 <= n < node.dtype.bits:
            return divided(a, 1 << n)[0]
        if name == "and" and is_power_of_two(n + 1):
            return divided(a, n + 1)[1]
        if n > 0 and (name in ("floordiv", "floormod") or (name.startswith("trunc") and self.range_of(a)[0] >= 0)):
            return divided(a, n)[name.endswith("mod")]
        return divided(a + (n - 1), n)[0] if name == "ceildiv" and n > 0 else None

    def _divided(self, form: Linear, n: int, wide: bool) -> tuple[Linear, Linear]:
        """Floor quotient and remainder by a positive constant. A `wide` form may pass int32, whatever its atoms."""

        def written(part: Linear) -> Expr:
            low, high = self.range_of(part)
            return part.expr(INT64 if wide and not INT32.lowest <= low <= high <= INT32.highest else None)

        quotient, rest = form.divmod(n)
        low, high = self.range_of(rest)
        if low // n == high // n:
            return quotient + low // n, rest - low // n * n
        for step in sorted({math.gcd(c, n) for c in rest.terms.values()} - {1}, reverse=True):
            upper, lower = rest.divmod(step)
            low, high = self.range_of(lower)
            if low >= 0 and high < step:
                q, r = self._divided(upper, n // step, wide)
                return quotient + q, r * step + lower
        if self.divisor_of(Linear(rest.terms)) % n == 0:
            exact = build.binary("floordiv", written(Linear(rest.terms)), n)
            return quotient + Linear({exact: 1}), Linear({}, rest.offset)
        if self.range_of(rest)[0] < 0 <= self.range_of(form)[0]:
            quotient, rest = Linear(), form
        whole = written(rest)
        q_atom, r_atom = build.binary("floordiv", whole, n), build.binary("floormod", whole, n)
        inner = build.as_int(whole.args[1]) if isinstance(whole, Op) and len(whole.args) == 2 else None
        if isinstance(whole, Op) and inner and inner > 0:
            if whole.name == "floordiv" and inner * n <= whole.dtype.highest:
                q_atom = build.binary("floordiv", whole.args[0], inner * n)
            elif whole.name == "floormod" and inner % n == 0:
                upper = self._divided(self.linear(whole.args[0]), n, wide)[0]
                q_atom = build.binary("floormod", written(upper), inner // n)
                r_atom = build.binary("floormod", whole.args[0], n)
        return quotient + Linear({q_atom: 1}), Linear({r_atom: 1})

    def _recombined(self, form: Linear) -> Linear:
        """Turns n * (x // n) + x % n back into x."""
        for atom, c in form.terms.items():
            if isinstance(atom, Op) and atom.name == "floormod" and (n := build.as_int(atom.args[1])) and n > 0:
                whole = self.linear(atom.args[0])
                quotient = self._divided(whole, n, atom.dtype.highest > INT32.highest)[0]
                if quotient.terms and all(form.terms.get(q) == k * c * n for q, k in quotient.terms.items()):
                    return self._recombined(form - Linear({atom: c}) - quotient * (c * n) + whole * c)
        return form

    def expanded(self, form: Linear) -> Linear:
        """`form` with each variable that has a pure definition replaced by it."""
        total = Linear({}, form.offset)
        for atom, c in form.terms.items():
            definition = self.definitions.get(atom) if isinstance(atom, Var) and atom.dtype.is_integer else None
            total += (self.expanded(self.linear(definition)) if definition else Linear({atom: 1})) * c
        return total

    # Ranges and divisibility

    def bounds(self, node: Expr) -> Range:
        """The range of an integer or bool expression."""
        low, high = self.range_of(self.linear(node))
        return max(low, int(node.dtype.lowest)), min(high, int(node.dtype.highest))

    def range_of(self, form: Linear) -> Range:
        low = high = form.offset
        for atom, c in form.terms.items():
            a, b = self._atom_bounds(atom)
            low, high = low + c * (a if c > 0 else b), high + c * (b if c > 0 else a)
        return low, high

    def _atom_bounds(self, atom: Expr) -> Range:
        if atom not in self._bounds:
            lowest, highest = int(atom.dtype.lowest), int(atom.dtype.highest)
            found = self._assumed_ranges.get(atom) or self._ranges.get(atom)
            found = found or (self._op_bounds(atom) if isinstance(atom, Op) and atom.dtype is not BOOL else None)
            if found is None or (atom.dtype not in (INT32, INT64) and not lowest <= found[0] <= found[1] <= highest):
                found = lowest, highest
            found = max(found[0], lowest), min(found[1], highest)
            self._bounds[atom] = found if found[0] <= found[1] else (lowest, highest)
        return self._bounds[atom]

    def _op_bounds(self, node: Op) -> Range | None:
        if node.name == "select":
            (a, b), (c, d) = self.bounds(node.args[1]), self.bounds(node.args[2])
            return min(a, c), max(b, d)
        if node.name in ("popcount", "clz"):
            return 0, node.dtype.bits
        if node.name == "cast" and node.args[0].dtype is BOOL:
            return 0, 1
        if len(node.args) != 2 or not node.args[0].dtype.is_integer:
            return None
        (a, b), (c, d) = self.bounds(node.args[0]), self.bounds(node.args[1])
        if node.name == "mul" and not any(low == high and _scrambles(low) for low, high in ((a, b), (c, d))):
            return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
        if node.name in ("min", "max"):
            pick = min if node.name == "min" else max
            return pick(a, c), pick(b, d)
        if node.name == "and" and max(a, c) >= 0:
            return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
        if c < 0:
            return None
        if node.name in ("or", "xor") and a >= 0:
            return 0, padded(max(b, d) + 1) - 1
        if node.name == "shr":
            return min(a, 0), max(b, 0)
        c, d = max(c, 1), max(d, 1)
        if node.name == "floordiv" or (node.name == "truncdiv" and a >= 0):
            return min(a // c, a // d), max(b // c, b // d)
        if node.name == "ceildiv":
            return min(-(-a // c), -(-a // d)), max(-(-b // c), -(-b // d))
        if node.name == "floormod" or (node.name == "truncmod" and a >= 0):
            return 0, min(d - 1, b) if a >= 0 else d - 1
        return None

    def divisor(self, node: Expr) -> int:
        """The largest number known to divide an integer expression; 0 if it is zero."""
        if not node.dtype.is_integer:
            return 1
        return math.lcm(self.divisor_of(self.linear(node)), self._assumed_divisors.get(node, 1))

    def divisor_of(self, form: Linear) -> int:
        return math.gcd(form.offset, *(c * self._atom_divisor(atom) for atom, c in form.terms.items()))

    def _atom_divisor(self, atom: Expr) -> int:
        known = self._assumed_divisors.get(atom) or self._divisors.get(atom)
        if known or not isinstance(atom, Op) or atom.dtype not in (INT32, INT64) or atom.is_bulky:
            return known or 1
        if atom.name == "mul":
            product = self.divisor(atom.args[0]) * self.divisor(atom.args[1])
            wraps = any(_scrambles(self.linear(arg).constant or 0) for arg in atom.args)
            return math.gcd(product, 1 << atom.dtype.bits) if wraps else product
        if atom.name == "shl" and (n := build.as_int(atom.args[1])) and 0 < n < atom.dtype.bits:
            return 1 << n
        if atom.name in ("min", "max", "select", "floormod"):
            return math.gcd(*(self.divisor(arg) for arg in atom.args[-2:]))
        if atom.name == "floordiv" and (n := build.as_int(atom.args[1])):
            quotient, remainder = divmod(self.divisor(atom.args[0]), n)
            return 1 if remainder else abs(quotient)
        return 1

    # Proofs

    def proves(self, condition: Expr) -> bool:
        """Whether a bool expression is known to hold."""
        if isinstance(condition, Var) and condition in self.definitions:
            return self.proves(self.definitions[condition])
        if not isinstance(condition, Op) or condition.is_bulky:
            return condition is build.TRUE
        if condition.name in ("and", "or"):
            return (all if condition.name == "and" else any)(self.proves(arg) for arg in condition.args)
        if condition.name == "not" and isinstance(inner := condition.args[0], Op) and inner.name in ("and", "or"):
            negated = (self.proves(build.unary("not", arg)) for arg in inner.args)
            return any(negated) if inner.name == "and" else all(negated)
        if condition.name not in ops.COMPARISONS or not condition.args[0].dtype.is_integer:
            return False
        if condition.name == "ne":
            return any(self.proves(Op(name, condition.args, BOOL)) for name in ("lt", "gt"))
        return all(self.is_nonnegative(form) for form in self.inequalities(condition))

    def is_nonnegative(self, form: Linear, depth: int = _PROOF_DEPTH) -> bool:
        low, high = self.range_of(form)
        if low >= 0 or high < 0 or depth == 0:
            return low >= 0
        step = self.divisor_of(Linear(form.terms))
        if step > 1:
            form = Linear(form.terms, form.offset // step * step + step - 1)
        for atom, c in form.terms.items():
            for fact in self._facts_about(atom):
                f = fact.terms.get(atom, 0)
                if f * c > 0 and self.is_nonnegative(form * abs(f) - fact * abs(c) + (abs(f) - 1), depth - 1):
                    return True
            if isinstance(atom, Op) and atom.name == ("min" if c > 0 else "max"):
                cases = (form - Linear({atom: c}) + self.linear(arg) * c for arg in atom.args)
                if all(self.is_nonnegative(case, depth - 1) for case in cases):
                    return True
        expanded = self.expanded(form)
        return expanded != form and self.is_nonnegative(expanded, depth - 1)

    def _facts_about(self, atom: Expr) -> Iterator[Linear]:
        """Forms that mention `atom` and are never negative."""
        yield from (fact for fact in self._facts if atom in fact.terms)
        yield from self._limits.get(atom, ())
        if not isinstance(atom, Op) or len(atom.args) != 2 or not atom.dtype.is_integer:
            return
        own, (a, b) = Linear({atom: 1}), map(self.linear, atom.args)
        if atom.name in ("min", "max"):
            yield from ((side - own) * (1 if atom.name == "min" else -1) for side in (a, b))
        elif atom.name == "floordiv" and b.constant and b.constant > 0:
            yield from (a - own * b.constant, own * b.constant + (b.constant - 1) - a)
        elif atom.name == "floormod" and self.range_of(b)[0] >= 0:
            yield b - own - 1

    def simplify(self, node: Expr) -> Expr:
        """An equal expression, with decided conditions folded and integer arithmetic shortened."""
        return visit.bottom_up(self._simplified)(node)

    def _simplified(self, node: Expr) -> Expr:
        if node.dtype is BOOL and isinstance(node, Op) and node.name in ops.COMPARISONS:
            return build.TRUE if self.proves(node) else build.FALSE if self.proves(build.unary("not", node)) else node
        if not node.dtype.is_integer or isinstance(node, Const):
            return node
        form = self.linear(node)
        if not node.operands and node in form.terms:
            return node
        if isinstance(node, Op) and node.name in ("min", "max") and node in form.terms:
            a, b = node.args
            for kept, other in ((a, b), (b, a)):
                if self.proves(build.binary("le" if node.name == "min" else "ge", kept, other)):
                    return kept
        shorter = form.expr(node.dtype) if node.dtype in (INT32, INT64) or not form.terms else node
        return shorter if shorter.size < node.size or not form.terms else node


def scoped(body: Block, scope: Scope) -> Iterator[tuple[Stmt, Scope]]:
    """Every statement, parents first, with the scope that holds at it and knows the variables it binds."""
    for stmt in body:
        scope.bind(stmt)
        yield stmt, scope
        for block, inner in zip(visit.blocks(stmt), inner_scopes(stmt, scope), strict=False):
            yield from scoped(block, inner)
        if isinstance(stmt, Assume):
            scope = scope.assuming(stmt.condition)


def inner_scopes(stmt: Stmt, scope: Scope) -> tuple[Scope, Scope]:
    """The scopes of a statement's body and of its else block."""
    if not isinstance(stmt, If):
        return scope, scope
    return scope.assuming(stmt.condition), scope.assuming(build.unary("not", stmt.condition)) if stmt.orelse else scope


def transform_scoped(body: Block, scope: Scope, change: Callable[[Stmt, Scope], Stmt | Iterable[Stmt]]) -> Block:
    """`visit.transform`, giving `change` the scope at each statement."""
    out: list[Stmt] = []
    for stmt in body:
        scope.bind(stmt)
        inner = zip(("body", "orelse"), visit.blocks(stmt), inner_scopes(stmt, scope), strict=False)
        blocks = {name: transform_scoped(block, within, change) for name, block, within in inner}
        same = list(blocks.values()) == visit.blocks(stmt)
        changed = change(stmt if same else replace(stmt, **blocks), scope)  # type: ignore[arg-type]
        out.extend((changed,) if isinstance(changed, Stmt) else changed)
        if isinstance(stmt, Assume):
            scope = scope.assuming(stmt.condition)
    return tuple(out)
