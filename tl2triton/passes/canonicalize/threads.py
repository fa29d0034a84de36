"""Makes the thread an explicit index, and decides which thread runs an iteration where that shows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import conjuncts
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, Collective, If, Let, Parallel, Stmt, Store
from tl2triton.passes.analysis.liveness import Locals, exposed, locals_in, renamed, transform_live
from tl2triton.passes.analysis.trips import counted, on_chip_accesses
from tl2triton.passes.analysis.uniformity import Uniformity, axes_inside
from tl2triton.passes.context import Context


@lru_cache(maxsize=256)
def threads_where(condition: Expr, thread: Var, count: int) -> tuple[int, ...]:
    """The threads that meet a condition on nothing but the thread index."""
    return tuple(t for t in range(count) if visit.substitute(condition, {thread: build.const(t)}) is not build.FALSE)


def is_static(condition: Expr, thread: Var) -> bool:
    return condition.variables == {thread} and not condition.loads


def _map_tile_operations(kernel: Kernel, change: Callable[[Stmt, Callable[[], Sequence[int]]], Block]) -> Kernel:
    """Rewrites each tile operation; `change` can ask which threads the guards around it let through."""

    def block(body: Block, guard: Expr) -> Block:
        out: list[Stmt] = []
        for stmt in body:
            if visit.is_tile_operation(stmt):
                out += change(stmt, lambda: threads_where(guard, kernel.thread, kernel.threads) or (0,))
            elif isinstance(stmt, If):
                then, orelse = (
                    build.all_of((guard, *(part for part in conjuncts(test) if is_static(part, kernel.thread))))
                    for test in (stmt.condition, build.unary("not", stmt.condition))
                )
                out.append(replace(stmt, body=block(stmt.body, then), orelse=block(stmt.orelse, orelse)))
            else:
                out.append(visit.map_blocks(stmt, lambda inner: block(inner, guard)))
        return tuple(out)

    return replace(kernel, body=block(kernel.body, build.TRUE))


def stated_owner(loop: Parallel, kernel: Kernel) -> Expr | None:
    """The thread that an explicit layout gives an iteration."""
    if loop.layout:
        return visit.substitute(loop.layout.thread, dict(zip(loop.layout.axes, loop.axes, strict=False)))
    for load in on_chip_accesses(loop.body):
        if (layout := kernel.owners.get(load.buffer)) and load.variables and load.variables <= set(loop.axes):
            return visit.substitute(layout.thread, dict(zip(layout.axes, load.indices, strict=False)))
    return None


def _touches_fragment(loop: Parallel) -> bool:
    axes = set(loop.axes)
    return any(load.buffer.space is Space.FRAGMENT and load.variables & axes for load in on_chip_accesses(loop.body))


def _ownership_error(loop: Stmt, what: str) -> UnsupportedError:
    message = f"this tile operation {what}, so its result depends on which thread owns each element"
    return UnsupportedError(message, loop.loc, "give a fragment or the loop an explicit T.Fragment layout")


def _evenly_spread(active: Sequence[int]) -> Sequence[int]:
    """The active threads if they are consecutive, else the first of them."""
    return active if active[-1] - active[0] + 1 == len(active) else active[:1]


def assign_iterations(kernel: Kernel, context: Context) -> Kernel:
    """Gives a parallel loop's temporaries to that loop. A loop that needs real threads becomes per-thread code."""
    if not locals_in(visit.written(kernel.body)) and not any(
        isinstance(s, Collective) for s in visit.walk(kernel.body)
    ):
        return _map_tile_operations(kernel, lambda stmt, active: with_owner(stmt, kernel, active))
    kernel, carrying = privatise_locals(kernel)

    def assign(stmt: Stmt, active: Callable[[], Sequence[int]]) -> Block:
        if isinstance(stmt, Parallel) and stmt.axes and stmt.axes[0] in carrying:
            return (distributed(stmt, kernel, _evenly_spread(active()), carrying[stmt.axes[0]]),)
        return with_owner(stmt, kernel, active)

    return _map_tile_operations(kernel, assign)


def privatise_locals(kernel: Kernel) -> tuple[Kernel, dict[Var, str]]:
    """Gives parallel loops temporaries of their own. Also says, by first axis, why some loops need real threads."""
    users = Counter(buffer for stmt in visit.walk(kernel.body) for buffer in _own_buffers(stmt))
    carrying: dict[Var, str] = {}

    def privatise(loop: Stmt, live: Locals) -> Stmt:
        if not isinstance(loop, Parallel) or loop.per_thread:
            return loop
        written = locals_in(visit.written(loop.body))
        inside = Counter(buffer for stmt in visit.walk(loop.body) for buffer in _own_buffers(stmt))
        shared = {buffer for buffer in written if inside[buffer] < users[buffer]}
        carried = sorted(buffer.name for buffer in shared & (live | exposed(loop.body)))
        if carried or any(map(visit.is_collective, visit.walk(loop.body))):
            carrying[loop.axes[0]] = f"keeps a value in {carried[0]}" if carried else "exchanges values between threads"
            return loop
        return replace(loop, body=renamed(loop.body, shared))

    return replace(kernel, body=transform_live(kernel.body, frozenset(), privatise)), carrying


def separate_temporaries(kernel: Kernel, context: Context) -> Kernel:
    """Gives each copy of an unrolled parallel loop temporaries of its own, since they take that copy's axes."""

    def change(loop: Stmt, live: Locals) -> Stmt:
        if not isinstance(loop, Parallel):
            return loop
        own = locals_in(visit.written(loop.body))
        own = own - live - exposed(loop.body) if loop.per_thread else own
        return replace(loop, body=renamed(loop.body, own)) if own else loop

    if not locals_in(visit.written(kernel.body)):
        return kernel
    return replace(kernel, body=transform_live(kernel.body, frozenset(), change))


def _own_buffers(stmt: Stmt) -> list[Buffer]:
    return [load.buffer for node in visit.expressions(stmt) for load in node.loads]


def _round_robin(stmt: Stmt, active: Sequence[int]) -> Expr:
    axes = axes_inside(stmt, {}) if isinstance(stmt, Parallel) else {}
    flat = build.flatten(list(axes), build.row_major(list(axes.values())))
    return build.cast(build.add(build.binary("floormod", flat, len(active)), active[0]), build.INT32)


def with_owner(stmt: Stmt, kernel: Kernel, active: Callable[[], Sequence[int]]) -> Block:
    """Replaces the thread index in a tile operation by the owner of each iteration."""
    if kernel.thread not in visit.variables((stmt,)):
        return (stmt,)
    threads = _evenly_spread(active())
    owner = stated_owner(stmt, kernel) if isinstance(stmt, Parallel) else None
    if owner is None:
        one_each = isinstance(stmt, Parallel) and math.prod(axes_inside(stmt, {}).values()) <= len(threads)
        if len(active()) > 1 and not (isinstance(stmt, Parallel) and one_each and not _touches_fragment(stmt)):
            raise _ownership_error(stmt, "reads the thread index")
        owner = _round_robin(stmt, threads)
    return visit.rewrite_block((stmt,), lambda node: owner if node is kernel.thread else node)


def distributed(loop: Parallel, kernel: Kernel, active: Sequence[int], why: str) -> Stmt:
    """A parallel loop as the code of the `active` threads."""
    if (owner := stated_owner(loop, kernel)) is not None:
        result: Stmt = If(build.binary("eq", kernel.thread, owner), loop.body, loc=loop.loc)
        for axis, extent in reversed(list(zip(loop.axes, loop.extents, strict=True))):
            result = counted(axis, extent, (result,), loop)
        return result
    if _touches_fragment(loop) and len(active) > 1:
        raise _ownership_error(loop, why)
    total, turn = math.prod(axes_inside(loop, {}).values()), Var("turn")
    rank = build.sub(kernel.thread, active[0])
    flat = build.add(build.mul(turn, len(active)), rank)
    indices = build.unflatten(flat, loop.extents)
    lets = (Let(axis, build.cast(index, axis.dtype)) for axis, index in zip(loop.axes, indices, strict=True))
    mine = build.all_of((build.binary("lt", rank, len(active)), build.binary("lt", flat, total)))
    return counted(turn, -(-total // len(active)), (If(mine, (*lets, *loop.body), loc=loop.loc),), loop)


def expand_locals(kernel: Kernel, context: Context) -> Kernel:
    """Gives each local a leading dimension for each axis it varies over, so that every buffer is one tile a block."""
    varies = Uniformity(kernel)
    kernel = _expanded(kernel, {buffer: axes for buffer, axes in varies.of_local.items() if kernel.thread in axes})
    kernel = _map_tile_operations(kernel, lambda stmt, active: _read_from_owners(stmt, kernel, varies, active))
    return _expanded(kernel, Uniformity(kernel).of_local)


def _expanded(kernel: Kernel, of_local: Mapping[Buffer, frozenset[Var]]) -> Kernel:
    extents = {kernel.thread: kernel.threads}
    for stmt in visit.walk(kernel.body):
        extents.update(axes_inside(stmt, {}))
    wider: dict[Buffer, tuple[Buffer, list[Var]]] = {}
    for buffer, varying in of_local.items():
        if axes := [axis for axis in extents if axis in varying]:
            shape = (*(build.const(extents[axis]) for axis in axes), *buffer.shape)
            wider[buffer] = replace(buffer, shape=shape, space=Space.FRAGMENT), axes

    def change(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in wider:
            return node
        buffer, axes = wider[node.buffer]
        return Load(buffer, (*axes, *node.indices))

    return replace(kernel, body=visit.rewrite_block(kernel.body, change)) if wider else kernel


def _read_from_owners(stmt: Stmt, kernel: Kernel, varies: Uniformity, active: Callable[[], Sequence[int]]) -> Block:
    """Makes a tile operation read per-thread values from the thread that runs each iteration."""
    free = visit.variables((stmt,)).difference(*(visit.bound_by(inner) for inner in visit.walk((stmt,))))
    held = sorted((var for var in free if kernel.thread in varies(var)), key=lambda var: var.name)
    if not held:
        return (stmt,)
    stated = stated_owner(stmt, kernel) if isinstance(stmt, Parallel) else None
    owner = _round_robin(stmt, _evenly_spread(active())) if stated is None else stated
    shape = (build.const(kernel.threads),)
    boxes = {var: Buffer(var.name, var.dtype, shape, Space.FRAGMENT) for var in held if var is not kernel.thread}
    values: dict[Expr, Expr] = {kernel.thread: owner, **{var: Load(box, (owner,)) for var, box in boxes.items()}}
    posts = (Store(Load(box, (kernel.thread,)), var, loc=stmt.loc) for var, box in boxes.items())
    return (*posts, *visit.rewrite_block((stmt,), lambda node: values.get(node, node)))
