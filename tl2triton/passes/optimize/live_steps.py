"""Makes a loop whose whole body stands under a condition run only the steps that meet it.

Triton runs no loads ahead out of a branch. So the condition is tested first, for many steps at once, and kept as one
bit for each. The loop then runs once for each bit that is set, and has no branch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, conjuncts
from tl2triton.ir.dtypes import INT32, INT64, UINT32
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Assume, Block, For, If, Let, Parallel, Reduce, Stmt, Store, While
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.moves import Staleness, reads_any
from tl2triton.passes.analysis.rewriting import whole_scope, whole_tile
from tl2triton.passes.analysis.trips import counted, trip_count
from tl2triton.passes.analysis.uniformity import Uniformity
from tl2triton.passes.canonicalize.simplify import simplify
from tl2triton.passes.context import Context

_WORD = 32
"""Each warp gathers this many bits by itself, with no barrier."""
_MAX_WORDS = 4
"""Each word costs every step a few instructions. A longer loop runs in rounds, and its pipeline drains between them."""
_MIN_TRIPS = 8
_MAX_STEP_DOWN = 2
"""The plans after this one pipeline nothing."""


@dataclass(frozen=True)
class _Guarded:
    """A loop's body: `work`, behind `head`. That has bindings, and branches that stand for their conditions."""

    head: tuple[Let | If, ...]
    work: Block

    def around(self, body: Block) -> Block:
        for stmt in reversed(self.head):
            body = (replace(stmt, body=body),) if isinstance(stmt, If) else (stmt, *body)
        return body

    def taken(self) -> Block:
        """The body of a step that meets the conditions."""
        head = (stmt if isinstance(stmt, Let) else _known(stmt.condition, stmt) for stmt in self.head)
        return (*head, *self.work)


def list_live_steps(kernel: Kernel, context: Context) -> Kernel:
    options = context.options
    if options.schedule == "literal" or options.num_stages == 1 or options.step_down > _MAX_STEP_DOWN:
        return kernel
    loops = [stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, For) and _may_gain(stmt)]
    if not loops:
        return kernel
    varies, stale, scope = Uniformity(kernel), Staleness(kernel, context.facts), whole_scope(kernel, context)

    def block(body: Block) -> Block:
        return tuple(new for stmt in body for new in change(stmt))

    def change(stmt: Stmt) -> Block:
        if not isinstance(stmt, For | While | If) or any(map(varies, visit.expressions(stmt))):
            return (stmt,)
        if isinstance(stmt, For) and stmt in loops and (guarded := _guarded(stmt, varies, stale)):
            most = _most_trips(stmt, scope)
            if most >= _MIN_TRIPS and _loads_tiles(guarded.work):
                reason = "the loop does not change that condition, and its loads can then run ahead"
                context.note("loop", stmt.var.name, "runs only the steps that meet its condition", reason, stmt.loc)
                return _over_live_steps(stmt, guarded, most)
        return (visit.map_blocks(stmt, block),)

    body = block(kernel.body)
    return kernel if body == kernel.body else simplify(replace(kernel, body=body), context)


def _may_gain(loop: For) -> bool:
    plain = loop.var.dtype in (INT32, INT64) and (build.as_int(loop.step) or 0) > 0
    branches = bool(loop.body) and isinstance(loop.body[-1], If)
    return plain and branches and ((loop.kind == "pipelined" and loop.stages > 1) or has_product(loop.body))


def _most_trips(loop: For, scope: Scope) -> int:
    span = scope.range_of(scope.linear(loop.stop) - scope.linear(loop.start))[1]
    return -(-span // (build.as_int(loop.step) or 1))


def _guarded(loop: For, varies: Uniformity, stale: Staleness) -> _Guarded | None:
    """Splits off the conditions that are the same for every thread, and that may be tested before the loop."""
    spoilt = stale.after(loop)

    def is_settled(stmt: Stmt) -> bool:
        return not any(varies(node) or reads_any(node, spoilt) for node in visit.expressions(stmt))

    head: list[Let | If] = []
    work = loop.body
    while work and isinstance(branch := work[-1], If) and not branch.orelse and is_settled(branch):
        lets = [stmt for stmt in work[:-1] if isinstance(stmt, Let) and is_settled(stmt)]
        if len(lets) < len(work) - 1:
            break
        head += (*lets, branch)
        work = branch.body
    return _Guarded(tuple(head), work) if head else None


def _loads_tiles(body: Block) -> bool:
    """Whether a body has loads that a pipeline would run ahead, and no inner loop with loads of its own."""

    def loads(stmt: Stmt) -> bool:
        return any(not buffer.on_chip for buffer in visit.read((stmt,)))

    nested = any(isinstance(stmt, For | While) and loads(stmt) for stmt in visit.walk(body))
    return not nested and any(visit.is_tile_operation(stmt) and loads(stmt) for stmt in body)


def _known(condition: Expr, like: Stmt) -> Assume:
    """What range analysis can use of a condition that holds."""
    return Assume(build.all_of(part for part in conjuncts(condition) if not part.loads), loc=like.loc)


def _over_live_steps(loop: For, guarded: _Guarded, most: int) -> Block:
    name, dtype, loc = loop.var.name, loop.var.dtype, loop.loc
    start, stop, trips, turn = (Var(f"{name}_{part}", dtype) for part in ("start", "stop", "trips", "round"))
    words = [Load(Buffer("live", UINT32, (), Space.LOCAL), ()) for _ in range(-(-most // _WORD))[:_MAX_WORDS]]
    span = _WORD * len(words)
    first = build.mul(turn, span) if most > span else build.const(0, dtype)

    def step(place: Expr) -> Let:
        return Let(loop.var, build.add(start, build.mul(build.add(first, place), loop.step)), loc=loc)

    tests: list[Stmt] = []
    for n, word in enumerate(words):
        lane = Var("lane")
        place = build.add(lane, n * _WORD)
        bits = Buffer("bits", UINT32, (build.const(_WORD),), Space.FRAGMENT)
        gathered = Buffer("word", UINT32, (), Space.FRAGMENT)
        bit = Load(bits, (lane,))
        mark = Store(bit, build.binary("shl", build.const(1, UINT32), build.cast(lane, UINT32)), loc=loc)
        exists = build.binary("lt", place, build.sub(trips, first))
        test = (
            Store(bit, build.const(0, UINT32), loc=loc),
            If(exists, (step(place), *guarded.around((mark,))), loc=loc),
        )
        tests += visit.clone((Parallel((lane,), (build.const(_WORD),), test, loc=loc),))
        tests.append(Reduce("or", whole_tile(bits), whole_tile(gathered), 0, loc=loc))
        tests.append(Store(word, Load(gathered, ()), loc=loc))

    count, place = Var(f"{name}_count"), Var(f"{name}_place")
    inside = build.all_of((build.binary("ge", loop.var, start), build.binary("lt", loop.var, stop)))
    body = (*_take_lowest(words, place, loop), step(place), _known(inside, loop), *guarded.taken())
    live = replace(counted(Var(f"{name}_live"), count, body, loop), kind=loop.kind, stages=loop.stages)
    # Where the way round an empty loop joins before the wait for its products, ptxas may run them one at a time.
    unless_empty = If(build.binary("gt", count, 0), (live,), loc=loc)
    steps: Block = (*tests, Let(count, _bits_set(words), loc=loc), unless_empty)
    if most > span:
        steps = (counted(turn, build.binary("ceildiv", trips, span), steps, loop),)
    bounds = ((start, loop.start), (stop, loop.stop), (trips, trip_count(replace(loop, start=start, stop=stop))))
    return (*(Let(var, build.cast(bound, dtype), loc=loc) for var, bound in bounds), *steps)


def _take_lowest(words: list[Load], place: Var, like: Stmt) -> Block:
    """Clears the lowest bit that is set in a number of several words, and binds its place.

    Taking one from the number clears that bit, and sets just the bits below it.
    """
    lets: list[Stmt] = []
    clears: list[Stmt] = []
    below: list[Expr] = []
    borrows: Expr = build.TRUE
    for word in words:
        less = Var("less", UINT32)
        lets.append(Let(less, build.sub(word, build.cast(borrows, UINT32)), loc=like.loc))
        clears.append(Store(word, build.binary("and", word, less), loc=like.loc))
        below.append(build.binary("and", less, build.unary("not", word)))
        borrows = build.binary("and", borrows, build.binary("eq", word, build.const(0, UINT32)))
    within = build.binary("and", build.binary("ge", place, 0), build.binary("lt", place, _WORD * len(words)))
    return (*lets, Let(place, _bits_set(below), loc=like.loc), _known(within, like), *clears)


def _bits_set(words: Sequence[Expr]) -> Expr:
    return reduce(build.add, (build.unary("popcount", build.cast(word, INT32)) for word in words))
