"""A thread's program while it is written: its values and registers, the guard in force, and the nodes so far."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tl2triton.backends.gluon import ptx, ssa, words
from tl2triton.backends.gluon.assembly import operands
from tl2triton.backends.gluon.divergence import WARP, Divergence
from tl2triton.backends.gluon.layouts import digits_of
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.sites import values_at
from tl2triton.backends.gluon.ssa import Guard, Join
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build, ops, visit
from tl2triton.ir.algebra import Scope, conjuncts
from tl2triton.ir.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32
from tl2triton.ir.expr import Apply, Buffer, Const, Expr, Op, Space, Var
from tl2triton.ir.intrinsics import Mma
from tl2triton.ir.linear import Linear
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Gemm, Intrinsic
from tl2triton.lir.nodes import Assembly
from tl2triton.passes.context import Context

ALL_LANES = build.const(-1, UINT32)
_MAX_NODES = 60_000
_MAX_DEPTH = 16
_INLINE_SIZE = 24

Register = tuple[Buffer, int]


@dataclass
class Arm:
    """What was written inside a branch or a loop."""

    body: list[ssa.Node]
    changed: dict[Register, Expr]


def _is_same_in_warps(values: np.ndarray) -> bool:
    return not len(values) % WARP and bool((values == values[::WARP].repeat(WARP)).all())


class Builder:
    def __init__(self, kernel: Kernel, context: Context, plan: Plan, scope: Scope) -> None:
        self.kernel, self.context, self.plan = kernel, context, plan
        self.divergence, self.scope, self.loc = Divergence(kernel, context), scope, kernel.loc
        self.top = self.scope
        """The scope that assumes no branch."""
        self.prologue: list[ssa.Node] = []
        self.nodes: list[ssa.Node] = []
        self.values: dict[Var, Expr] = {}
        """For each variable of the tile IR."""
        self.registers: ChainMap[Register, Expr] = ChainMap()
        self.guard: Guard = ()
        """Code under a guard runs in every thread, and has its effects only where the guard holds."""
        self.holding: frozenset[Expr] = frozenset()
        """The conditions of the branches and guards round this place."""
        self.active = self.reaching = self.divergence.threads.all
        """The threads that the branches and guards may let through, and those that the branches alone may."""
        self.lanes: Expr = ALL_LANES
        """Those of this thread's warp that are here."""
        self.definitions: dict[Var, Expr] = {}
        self.known: ChainMap[object, Expr] = ChainMap()
        """The variables that hold expressions, and elements of tensors that never change."""
        self.recent: dict[Buffer, dict[object, Expr]] = {}
        """Those that hold other elements, until something may have changed them."""
        self._statics: dict[Var, np.ndarray] = {kernel.thread: self.divergence.threads.index}
        self._formulas: dict[object, Expr] = {}
        products = (stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, Gemm))
        self.left_operands = {load.buffer.root for stmt in products for load in stmt.a.element.loads}
        raw = (stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, Intrinsic) and isinstance(stmt.op, Mma))
        self.left_operands |= visit.read(raw)
        self._budget, self._depth = _MAX_NODES, 0

    # Values

    def add(self, node: ssa.Node) -> None:
        self.spend()
        self.nodes.append(node)

    def spend(self) -> None:
        self._budget -= 1
        if self._budget < 0:
            raise Inexpressible(f"a thread's code would have over {_MAX_NODES} statements", self.loc)

    def named(self, value: Expr, hint: str) -> Expr:
        """Small integer arithmetic stays as it is, where the algebra can see it."""
        if not value.operands or (not value.dtype.is_float and value.size <= _INLINE_SIZE):
            return value
        return self.defined(value, hint)

    def defined(self, value: Expr, hint: str) -> Expr:
        """A variable or a constant."""
        if not value.operands:
            return value
        if value not in self.known:
            var = self.known[value] = Var(hint, value.dtype)
            self.definitions[var] = value
            self.add(ssa.Define(var, value, loc=self.loc))
            if value.dtype in (INT32, INT64):
                self.scope.bind_facts(var, value)
        return self.known[value]

    def run(self, assembly: Assembly, *args: build.Operand, hint: str = "value", acts: bool = True) -> tuple[Var, ...]:
        results = tuple(Var(hint, dtype) for dtype in assembly.results)
        self.add(ssa.Instruction(assembly, operands(assembly, args), results, acts, loc=self.loc))
        return results

    def static(self, node: Expr) -> np.ndarray | None:
        """An integer for each thread, if nothing but the thread index decides it."""
        if node.dtype.is_float or not node.variables <= self._statics.keys():
            return None
        values = values_at(node, self._statics)  # type: ignore[arg-type]
        return None if values is None else np.broadcast_to(values, self.active.shape)

    def formula(self, values: np.ndarray, valid: np.ndarray) -> Expr:
        """An expression that has the given value in each valid thread."""
        threads = np.flatnonzero(valid)
        first, wanted = int(threads[0]), values[threads[0] : threads[-1] + 1]
        start = int(wanted[0])
        key = first, (wanted - start).tobytes()
        if key not in self._formulas:
            digits = digits_of(wanted)
            if digits is None:
                return self._looked_up(values - values[valid].min(), valid, int(values[valid].min()))
            self._formulas[key] = Linear({self._digit(first, s, n): factor for s, n, factor in digits}).expr(INT32)
        return build.add(self._formulas[key], start)

    def _digit(self, first: int, stride: int, extent: int) -> Expr:
        thread, shift = self.kernel.thread, -first % (stride * extent)
        if (stride, shift) == (1, 0) and extent >= self.kernel.threads:
            return thread
        if (key := (shift, stride, extent)) not in self._formulas:
            value = build.binary("floormod", build.binary("floordiv", build.add(thread, shift), stride), extent)
            self._formulas[key] = self._for_all(
                self.context.scope(self.kernel).simplify(value), "lane" if stride < WARP else "warp"
            )
        return self._formulas[key]

    def _for_all(self, value: Expr, hint: str) -> Var:
        """Names a function of the thread index at the top of the kernel."""
        var, values = Var(hint, value.dtype), self.static(value)
        assert values is not None
        self._statics[var] = values
        self.scope.bind_range(var, int(values.min()), int(values.max()) + 1)
        if self.plan.has_wgmma and _is_same_in_warps(values):
            self.prologue.append(ssa.Instruction(ptx.UNIFORM, (value,), (var,), acts=False, loc=self.kernel.loc))
        else:
            self.prologue.append(ssa.Define(var, value, loc=self.kernel.loc))
        return var

    def _looked_up(self, values: np.ndarray, valid: np.ndarray, least: int) -> Expr:
        key = np.where(valid, values, 0).tobytes()
        if key not in self._formulas:
            total: Expr = build.const(0)
            for bit in range(int(values[valid].max()).bit_length()):
                total = build.add(
                    total, build.mul(build.cast(self._bit(valid & (values >> bit & 1 == 1)), INT32), 1 << bit)
                )
            self._formulas[key] = self._for_all(total, "place")
        return build.add(self._formulas[key], least)

    def _bit(self, chosen: np.ndarray) -> Expr:
        thread, words = (
            self.kernel.thread,
            np.packbits(np.resize(chosen, -(-len(chosen) // WARP) * WARP), bitorder="little").view(np.uint32),
        )
        word: Expr = build.const(int(words[-1]), UINT32)
        for warp in reversed(np.flatnonzero(words[1:] != words[:-1])):
            word = build.select(
                build.binary("lt", thread, int(warp + 1) * WARP), build.const(int(words[warp]), UINT32), word
            )
        lane = build.cast(build.binary("and", thread, WARP - 1), UINT32)
        return build.binary(
            "ne", build.binary("and", build.binary("shr", word, lane), build.const(1, UINT32)), build.const(0, UINT32)
        )

    def among(self, chosen: np.ndarray) -> Expr:
        """A condition that picks some of the active threads."""
        threads, thread = np.flatnonzero(chosen & self.active), self.kernel.thread
        if len(threads) in (0, self.active.sum()):
            return build.const(bool(len(threads)))
        index, first, last = self.divergence.threads.index, int(threads[0]), int(threads[-1])
        tests = [build.binary("ge", thread, first)] * bool(self.active[:first].any())
        tests += [build.binary("le", thread, last)] * bool(self.active[last + 1 :].any())
        between = self.active & (first <= index) & (index <= last)
        if between.sum() > len(threads):
            same = ~int(np.bitwise_or.reduce(threads ^ first)) & (1 << last.bit_length()) - 1
            if (between & (index & same == first & same)).sum() > len(threads):
                return self._bit(chosen)
            tests.append(build.binary("eq", build.binary("and", thread, same), first & same))
        return build.all_of(tests)

    def compared(self, test: Op) -> Expr:
        """A comparison of integers, decided if it can be, and in one form for the neighbours that share its result."""
        if (values := self.static(test)) is not None and len(set(values[self.active].tolist())) == 1:
            return build.const(bool(values[self.active][0]))
        if test.args[0].dtype not in (INT32, INT64):
            return test
        scope = self.scope
        if test.name in ("eq", "ne"):
            low, high = scope.range_of(scope.linear(test.args[0]) - scope.linear(test.args[1]))
            return test if low <= 0 <= high and low < high else build.const((low == 0) == (test.name == "eq"))
        (gap,), sides = scope.inequalities(test), list(test.args)
        step = abs(scope.divisor_of(Linear(gap.terms))) or 1
        key = test.name, test.variables, frozenset(gap.terms.items()), gap.offset // step, scope
        if key not in self._formulas:
            if step > 1:
                moved = int(
                    not sides[0].variables
                    or (
                        sides[0].variables.isdisjoint(self._statics)
                        and not sides[1].variables.isdisjoint(self._statics)
                    )
                )
                sign = 1 if (test.name in ("lt", "le")) != moved else -1
                sides[moved] = (scope.linear(sides[moved]) + sign * (gap.offset % step)).expr(sides[moved].dtype)
            moving = Linear(gap.terms)
            fits = all(INT32.lowest <= n <= INT32.highest for n in (*scope.range_of(moving), -gap.offset))
            if self.plan.has_wgmma and fits and all(atom.dtype is INT32 for atom in gap.terms):
                # All the slots of a mask then compare one register with constants.
                test, sides = Op("ge", test.args, BOOL), [moving.expr(INT32), build.const(-gap.offset)]
            holds, fails = scope.is_nonnegative(gap), scope.range_of(gap)[1] < 0
            self._formulas[key] = build.const(holds) if holds or fails else build.binary(test.name, *sides)
        return self._formulas[key]

    def operation(self, node: Op, args: Sequence[Expr]) -> Expr:
        """An operation of the tile IR on a thread's values."""
        result = build.rebuild(node, args)
        if not isinstance(result, Op) or result.name != node.name:
            return result
        if result.name in ops.COMPARISONS and result.args[0].dtype.is_integer:
            return self.compared(result)
        if result.dtype in (INT32, INT64) and result.name in (
            "floordiv",
            "floormod",
            "truncdiv",
            "truncmod",
            "shr",
            "and",
        ):
            form = self.scope.linear(result)
            if result not in form.terms:
                return form.expr(result.dtype)
        if self.guard and result.dtype.is_integer and not isinstance(result.args[-1], Const):
            return self._defined(result)
        if result.dtype.is_float and result.name in ("div", "sqrt") and not self.context.options.fast_math:
            return self._sparing_idle_lanes(result)
        return self._cheaper(result) if result.dtype is FLOAT32 else result

    def _cheaper(self, node: Op) -> Expr:
        """An approximate function without the steps that it takes for the ends of the range."""
        if node.name == "fast_divide":
            return Apply(ptx.DIVIDE_FAST, operands(ptx.DIVIDE_FAST, node.args), FLOAT32)
        fast = ("fast_exp", "exp") if self.context.options.fast_math else ("fast_exp",)
        for number, power in (node.args, node.args[::-1]) if node.name == "add" else ():
            # No subnormal shows in the sum.
            if isinstance(number, Const) and abs(number.value) >= 1 and isinstance(power, Op) and power.name in fast:
                return build.add(number, Op("exp2", (build.mul(power.args[0], math.log2(math.e)),), FLOAT32))
        return node

    def _sparing_idle_lanes(self, node: Op) -> Expr:
        """The zeros of a lane that has no element would send its whole warp down the slow path."""
        is_busy = build.all_of(test for test in self.guard if self.static(test) is not None)
        one = build.const(1, node.dtype)
        return Op(node.name, tuple(build.select(is_busy, x, one) if x.variables else x for x in node.args), node.dtype)

    def _defined(self, node: Op) -> Expr:
        """LLVM takes any division or shift that it sees run as proof that its operand is in range."""
        (x, by), dtype = (node.args[0], node.args[-1]), node.dtype
        if node.name in ("shl", "shr") and not 0 <= self.scope.bounds(by)[0] <= self.scope.bounds(by)[1] < dtype.bits:
            return Op(node.name, (x, build.select(build.all_of(self.guard), by, build.const(0, dtype))), dtype)
        if node.name.endswith(("div", "mod")) and self.scope.bounds(by)[0] <= 0:
            zero, one = build.const(0, dtype), build.const(1, dtype)
            safe = (
                build.binary("max", by, one)
                if self.scope.bounds(by)[0] == 0
                else build.select(build.binary("eq", by, zero), one, by)
            )
            return Op(node.name, (x, safe), dtype)
        return node

    # Registers

    def _held(self, key: Register) -> Expr:
        return self.registers.get(key) or build.const(0, key[0].dtype)

    def register(self, key: Register) -> Expr:
        value = self._held(key)
        while self.holding and isinstance(chosen := self.definitions.get(value, value), Op) and chosen.name == "select":  # type: ignore[call-overload]
            if not self.holding.issuperset(conjuncts(chosen.args[0])):
                break
            value = chosen.args[1]
        return value

    def _merge(self, arms: Iterable[Arm], join: Callable[[Register, Expr, Expr], Expr]) -> None:
        then, orelse = arms
        for key in {**then.changed, **orelse.changed}:
            before = self._held(key)
            first, second = then.changed.get(key, before), orelse.changed.get(key, before)
            self.registers[key] = first if first is second and key not in orelse.changed else join(key, first, second)

    # Control

    @contextmanager
    def guarded(self, condition: Expr) -> Iterator[None]:
        saved = self.guard, self.holding, self.active
        parts = [part for part in conjuncts(condition) if part not in self.holding]
        self.guard = tuple(dict.fromkeys((*self.guard, *parts)))
        self._hold(parts)
        yield
        self.guard, self.holding, self.active = saved

    def _hold(self, parts: list[Expr]) -> None:
        self.holding = self.holding.union(parts)
        for values in map(self.static, parts):
            self.active = self.active if values is None else self.active & (values != 0)

    @contextmanager
    def _arm(self) -> Iterator[Arm]:
        self.registers = self.registers.new_child()
        yield Arm(self.nodes, self.registers.maps[0])  # type: ignore[arg-type]
        self.registers = self.registers.parents

    def predicate(self, condition: Expr, then: Callable[[], None], orelse: Callable[[], None] | None = None) -> None:
        """Runs both arms in all threads, each under its guard."""
        if condition is build.TRUE:
            return then()
        arms = []
        for test, write in ((condition, then), (build.unary("not", condition), orelse)):
            with self.guarded(test), self._arm() as arm:
                if write and test is not build.FALSE and self.active.any():
                    write()
            arms.append(arm)
        self._merge(arms, lambda key, a, b: self.named(build.select(condition, a, b), key[0].name))

    @contextmanager
    def _nested(self) -> Iterator[Arm]:
        saved = self.nodes, self.scope, self.guard, self.holding, self.active, self.reaching, self.lanes, self.known
        self.nodes, self.known, self._depth = [], self.known.new_child(), self._depth + 1
        self.recent = {}
        if self._depth > _MAX_DEPTH:
            raise Inexpressible(f"loops and branches are nested more than {_MAX_DEPTH} deep", self.loc)
        with self._arm() as arm:
            yield arm
        self.nodes, self.scope, self.guard, self.holding, self.active, self.reaching, self.lanes, self.known = saved
        self.recent, self._depth = {}, self._depth - 1

    def ballot(self, test: Expr) -> Expr:
        return self.run(ptx.BALLOT, test, self.lanes, hint="lanes", acts=False)[0]

    def branch(
        self,
        condition: Expr,
        then: Callable[[], None],
        orelse: Callable[[], None] | None = None,
        splits_warps: bool = False,
        opaque: bool = True,
    ) -> None:
        """A real branch, outside any guard. With `splits_warps`, its arms know which lanes took them."""
        loc, arms = self.loc, []
        for test, write in ((condition, then), (build.unary("not", condition), orelse)):
            lanes = self.ballot(test) if splits_warps and write else self.lanes
            with self._nested() as arm:
                self._hold(conjuncts(test))
                self.scope, self.lanes, self.reaching = self.scope.assuming(test), lanes, self.active
                if write and self.active.any():
                    write()
            arms.append(arm)
        joins: list[Join] = []

        def join(key: Register, first: Expr, second: Expr) -> Expr:
            joins.append(Join(Var(key[0].name, first.dtype), first, second))
            return joins[-1].var

        for keys in self._words(list({**arms[0].changed, **arms[1].changed})):
            if len(keys) > 1:
                first, second = (words.packed([x.changed.get(key) or self._held(key) for key in keys]) for x in arms)
                self._unpack(keys, join(keys[0], first, second))
                for arm in arms:
                    arm.changed = {key: value for key, value in arm.changed.items() if key not in keys}
        self._merge(arms, join)
        if opaque:
            condition = self._by_warps(condition)
            (condition,) = self.run(ptx.OPAQUE, condition, hint="taken", acts=False)
        self.add(ssa.Branch(condition, tuple(arms[0].body), tuple(arms[1].body), tuple(joins), loc=loc))

    def _by_warps(self, condition: Expr) -> Expr:
        """A test of the thread index that parts no warp, as one of the warp's. ptxas then knows that none is parted."""
        values, threads = self.static(condition), self.divergence.threads
        if not self.plan.has_wgmma or values is None or not _is_same_in_warps(values):
            return condition
        chosen = build.const(sum(1 << warp for warp, holds in enumerate(values[::WARP]) if holds), UINT32)
        bit = build.binary("shr", chosen, build.cast(self.formula(threads.index // WARP, threads.all), UINT32))
        return build.binary("ne", build.binary("and", bit, build.const(1, UINT32)), build.const(0, UINT32))

    def in_first_warp(self, write: Callable[[], None]) -> None:
        """A branch that only the first of the active warps takes."""
        warps = self.divergence.threads.index // WARP
        if self.guard:
            raise Inexpressible("a TMA copy is under a condition that only some of a warp's lanes may meet", self.loc)
        if (first := int(warps[self.active][0])) == warps[self.active][-1]:
            return write()
        self.branch(build.binary("lt", self.kernel.thread, (first + 1) * WARP), write)

    def repeat(self, count: Expr, hint: str, carried: Iterable[Register], write: Callable[[Var], None]) -> None:
        """A loop that runs `count` times, or not at all if that is negative."""
        index = Var(hint, count.dtype)
        self.scope.bind_range(index, 0, count)
        self._loop(index, count, carried, lambda: write(index))

    def repeat_while(
        self,
        test: Callable[[], Expr],
        carried: Iterable[Register],
        write: Callable[[], None],
        splits_warps: bool = False,
    ) -> None:
        """A loop that only threads under the guard enter."""
        going, here = (Buffer("going", BOOL, (), Space.LOCAL), 0), (Buffer("lanes", UINT32, (), Space.LOCAL), 0)

        def ask() -> None:
            holds = build.all_of((*self.guard, test()))
            (self.registers[going],) = self.run(ptx.OPAQUE, holds, hint="going", acts=False)
            self.registers[here] = self.ballot(self.registers[going]) if splits_warps else self.lanes

        def step() -> None:
            self.guard, self.lanes = (), self.registers[here] if splits_warps else self.lanes
            write()
            ask()

        ask()
        self._loop(None, going, (*carried, going, *[here] * splits_warps), step)

    def _loop(
        self, index: Var | None, count: Expr | Register, carried: Iterable[Register], write: Callable[[], None]
    ) -> None:
        loc, before = self.loc, {key: self._held(key) for key in carried}
        current = {x: Var(x[0][0].name, UINT32 if len(x) > 1 else x[0][0].dtype) for x in self._words(list(before))}
        for keys, var in current.items():
            self._unpack(keys, var)
        with self._nested() as arm:
            write()

        def word(values: list[Expr]) -> Expr:
            return words.packed(values) if len(values) > 1 else values[0]

        joins = tuple(
            Join(var, word([before[x] for x in keys]), word([arm.changed.get(x) or self._held(x) for x in keys]))
            for keys, var in current.items()
        )
        self.registers.update({key: before[key] for key in before if key not in arm.changed})
        self.add(
            ssa.Repeat(index, count if isinstance(count, Expr) else current[count,], tuple(arm.body), joins, loc=loc)
        )

    def _words(self, keys: list[Register]) -> Iterator[tuple[Register, ...]]:
        """The registers that cross a join together. wgmma takes narrow elements packed, and so they stay."""
        groups: dict[object, list[Register]] = {}
        for buffer, slot in keys:
            each = 32 // buffer.dtype.bits if buffer in self.left_operands and buffer.dtype.bits in (8, 16) else 1
            groups.setdefault((buffer, slot // each, each), []).append((buffer, slot))
        for (*_, each), group in groups.items():  # type: ignore[misc]
            yield from [tuple(sorted(group, key=lambda key: key[1]))] if len(group) == each else ((x,) for x in group)

    def _unpack(self, keys: tuple[Register, ...], word: Expr) -> None:
        for position, key in enumerate(keys):
            self.registers[key] = words.field(word, position, key[0].dtype) if len(keys) > 1 else word
