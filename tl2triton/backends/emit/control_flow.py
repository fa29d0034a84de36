"""Control flow: what is uniform stays a branch or a loop, and what varies becomes a mask."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import singledispatchmethod

from tl2triton.backends.emit import printf, scalars
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Mask
from tl2triton.backends.emit.elements import Elements
from tl2triton.backends.emit.tensor import Tensor
from tl2triton.errors import located
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import BOOL, INT32
from tl2triton.ir.expr import Var
from tl2triton.ir.printing import Line
from tl2triton.ir.stmt import (
    Assert,
    Assume,
    Atomic,
    Block,
    Collective,
    Fence,
    For,
    If,
    Let,
    Parallel,
    Stmt,
    Store,
    Sync,
    While,
)
from tl2triton.lir import nodes as lir
from tl2triton.lir.nodes import Literal, ScratchArg, Symbol
from tl2triton.lir.types import Type, pointer
from tl2triton.passes.analysis.trips import trip_count
from tl2triton.passes.analysis.uniformity import axes_inside

_SHORT_LOOP = 1024


class Statements(Elements):
    @abc.abstractmethod
    def atomic(self, stmt: Atomic) -> None:
        """Performs an atomic, and binds its result if it has one."""

    @abc.abstractmethod
    def collective(self, stmt: Collective) -> Tensor:
        """The result of a shuffle, a vote or a reduction across threads."""

    @abc.abstractmethod
    def other_statement(self, stmt: Stmt) -> None:
        """Writes a statement that has no form common to the back ends, such as a matmul, or refuses it."""

    def parallel_body(self, loop: Parallel) -> None:
        """Writes the body of a loop whose axes are entered."""
        self.block(loop.body)

    @abc.abstractmethod
    def loop_options(self, loop: For) -> Mapping[str, int | bool]:
        """The keywords of a serial loop's `range`."""

    def block(self, body: Block) -> None:
        for stmt in body:
            self.loc = stmt.loc or self.loc
            self.scope.bind(stmt)
            with located(self.loc):
                if visit.is_tile_operation(stmt):
                    with self.once():
                        self.statement(stmt)
                else:
                    self.statement(stmt)

    @contextmanager
    def once(self) -> Iterator[None]:
        """Runs something once for the block, if any element is running."""
        masks = self.running(())
        with self.branching(self.any_of(masks)) if masks else self.restoring():
            self.masks, self.axes, self.unmasked_scope = (), {}, self.scope
            yield

    @contextmanager
    def branching(self, condition: Tensor) -> Iterator[None]:
        loc, before = self.loc, self.zero_padded
        with self.nested() as body:
            yield
        self.zero_padded = self.zero_padded & before
        self.stmts.append(lir.If(condition.value, tuple(body), loc=loc))

    def bind(self, var: Var, value: Tensor) -> None:
        self.values[var] = self.named(var.name, value)

    @singledispatchmethod
    def statement(self, stmt: Stmt) -> None:
        self.other_statement(stmt)

    @statement.register
    def _let(self, stmt: Let) -> None:
        self.bind(stmt.var, self.evaluate(stmt.value))

    @statement.register
    def _store(self, stmt: Store) -> None:
        self.store(stmt.target, self.evaluate(stmt.value))

    @statement.register
    def _atomic(self, stmt: Atomic) -> None:
        self.atomic(stmt)

    @statement.register
    def _collective(self, stmt: Collective) -> None:
        self.bind(stmt.result, self.collective(stmt))

    @statement.register
    def _assume(self, stmt: Assume) -> None:
        self.assume(stmt.condition)

    @statement.register
    def _fence(self, stmt: Fence) -> None:
        self.perform("barrier")

    @statement.register
    def _grid_sync(self, stmt: Sync) -> None:
        counter = ScratchArg(Symbol("arrivals", Type(pointer(INT32))), INT32, 1, zeroed=True)
        self.perform("grid_sync", self.arguments.setdefault(Sync, counter).symbol)

    @statement.register
    def _assert(self, stmt: Assert) -> None:
        holds = self.evaluate(stmt.condition)
        masks = self.running(holds.axes)
        masks += tn.padding_masks(tn.axes_of(holds, *masks))
        holds = tn.infix("|", holds, tn.negated(tn.conjunction(masks))) if masks else tn.typed(holds)
        self.perform("assert", holds.value, _printable(stmt.text or "assertion failed"))

    @statement.register
    def _print(self, stmt: Line) -> None:
        printf.print_tiles(self, stmt)

    @statement.register
    def _parallel(self, stmt: Parallel) -> None:
        with self.restoring():
            self.enter_axes({**self.axes, **self.new_axes(axes_inside(stmt, {}))})
            self.parallel_body(stmt)

    @statement.register
    def _if(self, stmt: If) -> None:
        opposite = build.unary("not", stmt.condition)
        if self.varies(stmt.condition):
            masks = self.masks_for(stmt.condition)
            rest = Mask(opposite, tn.negated(tn.conjunction([mask.tensor for mask in masks])))
            for arm, guards in ((stmt.body, masks), (stmt.orelse, [rest])):
                with self.restoring():
                    self.restrict(guards)
                    self.block(arm)
            return
        condition, loc, before = self.evaluate(stmt.condition), self.loc, self.zero_padded
        arms: list[tuple[lir.Stmt, ...]] = []
        padded_after = []
        for arm, holds in ((stmt.body, stmt.condition), (stmt.orelse, opposite)):
            with self.nested() as stmts:
                self.zero_padded, self.unmasked_scope = before, self.unmasked_scope.assuming(holds)
                self.scope = self.scope.assuming(holds)
                self.block(arm)
            arms.append(tuple(stmts))
            padded_after.append(self.zero_padded)
        self.zero_padded = padded_after[0] & padded_after[1]
        self.stmts.append(lir.If(condition.value, *arms, loc=loc))

    @contextmanager
    def repeating(self, body: Block) -> Iterator[list[lir.Stmt]]:
        before = self.zero_padded = self.zero_padded - visit.written(body) if self.zero_padded else set()
        with self.nested(is_loop=True) as stmts:
            yield stmts
        self.zero_padded = before

    @statement.register
    def _for(self, stmt: For) -> None:
        """A bound that the kernel computes may be anything where no element is running, so the loop is then skipped."""
        bounds, program = (stmt.start, stmt.stop), self.context.program
        given = all(not x.loads and x.variables <= {*program.params, *program.sizes} for x in bounds)
        short = max(map(abs, self.unmasked_scope.bounds(build.sub(*bounds)))) <= _SHORT_LOOP
        masks = [] if given or short or any(map(self.varies, bounds)) else self.running(())
        with self.branching(self.any_of(masks)) if masks else self.restoring():
            self._loop(stmt)

    def _loop(self, stmt: For) -> None:
        var, loc = stmt.var, self.loc
        bounds = [build.cast(bound, var.dtype) for bound in (stmt.start, stmt.stop, stmt.step)]
        forward = build.as_int(stmt.step) is not None or self.unmasked_scope.bounds(stmt.step)[0] > 0
        plain = forward and not any(map(self.varies, bounds))
        index = Symbol(var.name if plain else f"{var.name}_trip", Type(var.dtype))
        if plain:
            start, stop, step = map(self.evaluate, bounds)
        else:
            first, stride = (
                self.named(f"{var.name}_{n}", self.evaluate(bounds[at])) for n, at in (("first", 0), ("step", 2))
            )
            count = self.named(f"{var.name}_trips", self.evaluate(trip_count(stmt)))
            masks = self.running(count.axes)
            longest = tn.where(masks + tn.padding_masks(tn.axes_of(count, *masks)), count, tn.constant(0, var.dtype))
            start, stop, step = (
                tn.constant(0, INT32),
                scalars.reduction("max", longest, longest.axes),
                tn.constant(1, INT32),
            )
        with self.repeating(stmt.body) as stmts:
            self.values[var] = trip = Tensor(index, var.dtype)
            self.loop = var
            if not plain:
                self.bind(var, scalars.combine("add", first, scalars.combine("mul", trip, stride)))
                if count.axes:
                    self.restrict([Mask(build.TRUE, self.named("", tn.infix("<", trip, count, BOOL)))])
            self.block(stmt.body)
        options = tuple((name, Literal(value)) for name, value in self.loop_options(stmt).items())
        self.stmts.append(lir.Loop(index, start.value, stop.value, tn.bare(step), tuple(stmts), options, loc=loc))

    @statement.register
    def _while(self, stmt: While) -> None:
        loc = self.loc

        def test(*masks: Tensor) -> Tensor:
            return tn.conjunction([*masks, self.evaluate(stmt.condition)])

        varying = self.varies(stmt.condition)
        masks = self.running([self.axes[var] for var in varying])
        if not varying and not masks:
            condition = test()
            with self.repeating(stmt.body) as stmts:
                self.block(stmt.body)
        else:
            first = test(*masks)
            active = Symbol("active", first.type)
            live = self.assign(active, first)
            condition = self.any_of([live])
            with self.repeating(stmt.body) as stmts:
                self.restrict([Mask(build.TRUE, live)])
                self.block(stmt.body)
                self.loc = loc
                self.assign(active, test(live))
        self.stmts.append(lir.While(condition.value, tuple(stmts), loc=loc))


def _printable(text: str) -> str:
    """Triton takes only printable ASCII."""
    return text.encode("unicode_escape").decode()
