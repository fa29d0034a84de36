"""Branches and loops. Each is run by Python where it is constant, and becomes a statement where it is not."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import values
from tl2triton.frontend.builder import Builder, current
from tl2triton.frontend.replicas import in_order
from tl2triton.frontend.values import Index, Symbolic, Value
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import INT32, INT64, UINT32, UINT64
from tl2triton.ir.expr import Const, Expr, Space, Var
from tl2triton.ir.schedule import unscheduled
from tl2triton.ir.stmt import Block, For, If, Jump, Layout, Let, Parallel, Pipeline, Stmt, Store, While

_SHORT_STEP = 1 << 16
"""No loop lives to take such steps through half the range of int64."""


def decided(test: Any) -> bool | Expr:
    """A condition's truth if it is known at build time, else its expression."""
    if not isinstance(test, Symbolic):
        return bool(test)
    node = values.truth(test)
    return bool(node.value) if isinstance(node, Const) else node


class Branch:
    """An `if` statement. `then` and `otherwise` say whether Python is to run each arm."""

    def __init__(self, test: Any) -> None:
        self._test, self._body = decided(test), ()
        if isinstance(self._test, Expr):
            self._builder = current()
            self._test = self._builder.in_pieces(self._test)
            self._builder.check(self._test)
            self._loc = self._builder.here()

    def then(self) -> bool:
        if isinstance(self._test, Expr):
            self._arm = self._builder.open("branch", when=self._test)
        return self._test is not False

    def otherwise(self) -> bool:
        if isinstance(self._test, Expr):
            self._body = self._builder.take(self._arm)  # type: ignore[assignment]
            self._arm = self._builder.open("branch", when=build.unary("not", self._test))
        return self._test is not True

    def end(self, has_else: bool) -> None:
        if isinstance(self._test, Expr):
            last = self._builder.take(self._arm)
            body, orelse = (self._body, last) if has_else else (last, ())
            if body or orelse:
                self._builder.frames[-1].items.append(If(self._test, body, orelse, loc=self._loc))


@dataclass(frozen=True)
class DeviceLoop:
    """A loop whose body is traced once. `enter` opens its blocks and gives its indices."""

    enter: Callable[[Builder], Sequence[Expr]]
    unrolled: Iterable[Any] | None = None
    """Its iterations, if they are constant; around a T.Kernel it is unrolled."""
    assignable: bool = False
    """Whether `name = loop` opens it for the rest of the block."""
    launches: bool = False
    """Whether it begins a kernel where there is none."""

    def __iter__(self) -> Iterator[Any]:
        """For a plain Python function, whose `break` or `return` would skip the end of the loop."""
        builder = current()
        builder.unfinished_loops.append(builder.here())
        yield from self.iterations()
        builder.unfinished_loops.pop()

    def iterations(self) -> Iterator[Any]:
        builder = current()
        if builder.launch is None and not self.launches:
            if self.unrolled is None and not builder.probing:
                hint = "give it constant bounds, or call the kernel in a Python loop"
                raise UnsupportedError("a loop around T.Kernel must be serial, with constant bounds", hint=hint)
            yield from self.unrolled or ()
            return
        depth = len(builder.frames)
        indices = self.enter(builder)
        yield Index(indices[0]) if len(indices) == 1 else [Value(index) for index in indices]
        builder.close(depth)


def _may_pass_int32(builder: Builder, bound: Expr) -> bool:
    return bound.dtype.bits == 64 or (bound.dtype is UINT32 and builder.scope.bounds(bound)[1] > INT32.highest)


def _may_pass_int64(builder: Builder, bound: Expr) -> bool:
    return bound.dtype is UINT64 and builder.scope.bounds(bound)[1] > INT64.highest


def open_for(
    builder: Builder,
    start: Expr,
    stop: Expr,
    step: Expr,
    kind: Any = "serial",
    stages: int = 0,
    pipeline: Pipeline | None = None,
) -> Var:
    written = stop
    is_count = build.as_int(start) in (0, 1) and not isinstance(stop, Const) and build.as_int(step) == 1
    if is_count and stop.dtype is UINT32 and _may_pass_int32(builder, stop):
        # Single steps would take 2**31 iterations to leave int32, so the index stays that narrow.
        stop = build.cast(build.binary("min", stop, INT32.highest), INT32)
    if _may_pass_int64(builder, stop):
        stop = build.binary("min", stop, build.const(INT64.highest, UINT64))
    element = INT64 if any(_may_pass_int32(builder, bound) for bound in (start, stop, step)) else INT32
    var = builder.variable("i", element)
    former = None if stop is written else build.cast(written, element)
    start, stop, step = (build.cast(bound, element) for bound in (start, stop, step))
    head = For(var, start, stop, step, (), kind, stages, pipeline, former=former)
    builder.open_statement("loop", head, _rereading_its_bound)
    return var


def _needs_uint64(builder: Builder, start: Expr, stop: Expr, step: Expr) -> bool:
    """Whether a loop's index may get past int64, and is never negative."""
    if not any(_may_pass_int64(builder, bound) for bound in (start, stop)):
        return False
    (least_start, most_start), (least_stop, _), (_, most_step) = map(builder.scope.bounds, (start, stop, step))
    return min(least_start, least_stop) >= 0 and (most_start > INT64.highest // 2 or most_step > _SHORT_STEP)


def _open_range(builder: Builder, start: Expr, stop: Expr, step: Expr, *schedule: Any) -> Expr:
    """A loop's index. One that needs uint64 is computed from a count of the iterations."""
    if not _needs_uint64(builder, start, stop, step):
        return open_for(builder, start, stop, step, *schedule)
    start, step, stop = build.cast(builder.settled(start), UINT64), builder.settled(step), build.cast(stop, UINT64)
    rises, stride = build.binary("gt", step, 0), build.cast(step, UINT64)
    low, high = build.select(rises, start, stop), build.select(rises, stop, start)
    later = build.binary("floordiv", build.sub(build.sub(high, low), 1), build.cast(build.unary("abs", step), UINT64))
    count = build.select(build.binary("lt", low, high), build.add(later, 1), 0)
    turn = open_for(builder, build.const(0), count, build.const(1), *schedule)
    return build.add(start, build.mul(build.cast(turn, UINT64), stride))


def _rereading_its_bound(loop: For) -> Iterable[Stmt]:
    """A loop that changes the variable which bounds it, as a `While`."""
    bounds = {load.buffer.root for load in loop.stop.loads if load.buffer.space is Space.LOCAL}
    if not bounds or bounds.isdisjoint(visit.written(loop.body)):
        return (loop,)
    counter = build.load(current().local(f"next_{loop.var.name}", loop.var.dtype), ())
    below, above = (build.binary(name, counter, loop.stop) for name in ("lt", "gt"))
    test = build.select(build.binary("gt", loop.step, 0), below, above)
    advance = Let(loop.var, counter, loc=loop.loc), Store(counter, build.add(loop.var, loop.step), loc=loop.loc)
    return Store(counter, loop.start, loc=loop.loc), While(test, (*advance, *loop.body), loc=loop.loc)


def open_nest(builder: Builder, extents: Sequence[Expr], kind: Any) -> list[Var]:
    return [open_for(builder, build.const(0), extent, build.const(1), kind) for extent in extents]


def open_parallel(builder: Builder, extents: Sequence[Expr], layout: Layout | None = None) -> list[Var]:
    axes = [builder.variable("ijklmnop"[n % 8], INT32) for n in range(len(extents))]
    sizes = tuple(build.cast(extent, INT32) for extent in extents)
    head = Parallel(tuple(axes), sizes, (), layout)
    builder.open_statement("parallel", head, None if builder.in_parallel else _flattened)
    return axes


def _flattened(outer: Parallel) -> Iterable[Stmt]:
    """Joins a perfect nest of parallel loops into one. Any other inner loop is run by its outer iteration."""
    while len(body := unscheduled(outer.body)) == 1 and isinstance(inner := body[0], Parallel) and outer.layout is None:
        if any(extent.loads or not extent.variables.isdisjoint(outer.axes) for extent in inner.extents):
            break
        body = visit.transform(outer.body, partial(_dissolved, inner.axes))
        outer = replace(outer, axes=outer.axes + inner.axes, extents=outer.extents + inner.extents, body=body)
    if any(isinstance(extent, Const) and extent.value <= 0 for extent in outer.extents):
        return ()
    return (replace(outer, body=visit.transform(outer.body, _sequential)),)


def _dissolved(axes: tuple[Var, ...], stmt: Stmt) -> Stmt | Block:
    return stmt.body if isinstance(stmt, Parallel) and stmt.axes == axes else stmt


def _sequential(stmt: Stmt) -> Stmt:
    return in_order(stmt, "vectorized") if isinstance(stmt, Parallel) else stmt


def counted(
    start: Any,
    stop: Any = None,
    step: Any = None,
    kind: Any = "serial",
    stages: int = 0,
    pipeline: Pipeline | None = None,
) -> DeviceLoop:
    """A loop with the arguments of `range`."""
    given = (0, start, step) if stop is None else (start, stop, step)
    first, end, stride = (values.integer(1 if bound is None else bound, "a loop bound") for bound in given)
    if build.as_int(stride) == 0:
        raise CompileError("a loop's step must not be zero")
    known: list[Any] = [build.as_int(bound) for bound in (first, end, stride)]
    unrolled = None if None in known else range(*known)
    return DeviceLoop(lambda builder: [_open_range(builder, first, end, stride, kind, stages, pipeline)], unrolled)


def jump(kind: Literal["break", "continue"]) -> None:
    """Leaves the innermost device loop, or its iteration."""
    builder = current()
    inner = next((frame.kind for frame in reversed(builder.frames) if frame.kind in ("loop", "parallel")), None)
    if inner is None:
        raise CompileError(f"`{kind}` is outside any run-time loop")
    if inner == "parallel" and kind == "break":
        raise CompileError("T.Parallel has no order, so it cannot be left with `break`", hint="use T.serial or `if`")
    builder.emit(Jump(kind))


class Looping:
    """A `for` statement while it runs."""

    def __init__(self, iterable: Any, has_else: bool = False) -> None:
        if isinstance(iterable, range):
            iterable = counted(iterable.start, iterable.stop, iterable.step)
        self._builder = current()
        self._iterable = iterable.iterations() if isinstance(iterable, DeviceLoop) else iterable
        self._outside = self._inside = len(self._builder.frames)
        self._on_device = isinstance(iterable, DeviceLoop) and (self._builder.launch is not None or iterable.launches)
        if has_else and self._on_device:
            raise UnsupportedError("a run-time loop cannot have `else`", hint="keep a flag in a T.alloc_var")

    def __iter__(self) -> Iterator[Any]:
        for item in self._iterable:
            self._builder.count()
            self._inside = len(self._builder.frames)
            yield item

    def jump(self, kind: Literal["break", "continue"]) -> bool:
        """Handles `break` or `continue`, and says whether Python is to take it too."""
        direct = len(self._builder.frames) == self._inside
        if self._on_device:
            jump(kind)
        elif not direct:
            hint = "loop with range or T.serial"
            raise UnsupportedError(f"`{kind}` depends on a run-time value, but its loop is unrolled", hint=hint)
        return direct

    def end(self) -> None:
        self._builder.close(self._outside)


class Repeating(Looping):
    """A `while` statement while it runs. Python repeats it for as long as its condition is a build-time value."""

    def __init__(self, test: Callable[[], Any], endless: bool, has_else: bool) -> None:
        super().__init__(self._iterations())
        self._test, self._endless, self._has_else = test, endless, has_else

    def _iterations(self) -> Iterator[None]:
        builder = self._builder
        while True:
            frame = builder.open("loop")
            test = build.TRUE if self._endless and builder.launch else decided(self._test())
            if isinstance(test, Expr):
                break
            builder.close(self._outside)
            if not test:
                return
            yield None
        builder.launched("a `while` on a run-time condition")
        if self._has_else:
            raise UnsupportedError("a run-time loop cannot have `else`", hint="keep a flag in a T.alloc_var")
        test = builder.in_pieces(test)
        builder.check(test)
        self._on_device, loc, has_effects = True, builder.here(), bool(frame.items)
        if has_effects:
            frame.items.append(If(build.unary("not", test), (Jump("break", loc=loc),), loc=loc))

        def finish(body: Block) -> Iterable[Stmt]:
            if not test.loads and not has_effects and not _can_leave(body):
                hint = "a plain name is rebound, not updated; make the counter a T.alloc_var"
                raise CompileError("nothing in this loop can change its condition or leave it", loc, hint)
            return (While(build.TRUE if has_effects else test, body, loc=loc),)

        frame.finish = finish
        yield None


def _can_leave(body: Block) -> bool:
    return any(isinstance(stmt, Jump) and stmt.kind != "continue" for stmt in visit.walk(body))
