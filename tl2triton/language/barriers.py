"""Barriers and warp roles."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import values
from tl2triton.frontend.arrays import Array, Barrier, Pointer
from tl2triton.frontend.builder import current
from tl2triton.frontend.values import Value
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import INT32, UINT32, UINT64
from tl2triton.ir.expr import Buffer, Expr, Space
from tl2triton.ir.printer import show
from tl2triton.ir.stmt import Arrive, Block, Stmt, Sync, Wait
from tl2triton.language import tables
from tl2triton.language.annotating import also_named

__all__ = [
    "WarpSpecialize",
    "alloc_barrier",
    "barrier_arrive",
    "barrier_wait",
    "cp_async_barrier_noinc",
    "create_barriers",
    "create_list_of_mbarrier",
    "get_mbarrier",
    "mbarrier_arrive",
    "mbarrier_arrive_expect_tx",
    "mbarrier_wait_parity",
    "named_barrier_arrive",
    "ptx_arrive_barrier",
    "ptx_arrive_barrier_expect_tx",
    "ptx_init_barrier_thread_count",
    "ptx_wait_barrier",
    "sync_global",
    "sync_grid",
    "sync_threads",
    "sync_warp",
    "tvm_storage_sync",
    "ws",
]

WARP_GROUP = 128


def _sync(name: Any, count: Any, wait: bool) -> None:
    number = None if name is None else values.integer(name, "a barrier's number")
    current().emit(Sync("block", number, None if count is None else values.static(count, "a thread count"), wait))


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """Waits for the block's threads, or for `arrive_count` of them at a numbered barrier."""
    _sync(barrier_id, arrive_count, wait=True)


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    """Arrives at a numbered barrier without waiting."""
    _sync(barrier_id, thread_count, wait=False)


def partial_mask(mask: Any) -> Expr | None:
    """The lanes that a mask names, unless it names them all."""
    lanes = None if mask is None else build.cast(values.expr(mask), UINT32)
    return None if lanes is build.const(-1, UINT32) else lanes


def sync_warp(mask: Any = None) -> None:
    """Waits for the warp's threads."""
    current().emit(Sync("warp", mask=partial_mask(mask)))


def sync_grid() -> None:
    """Waits for every block, all of which must fit on the device at once."""
    current().emit(Sync("grid"))


sync_global = sync_grid


def tvm_storage_sync(storage_scope: str, *_: Any) -> None:
    """The barrier for "warp", "shared" or "global" memory."""
    {"warp": sync_warp, "global": sync_grid}.get(storage_scope, sync_threads)()  # type: ignore[operator]


def alloc_barrier(arrive_count: Any) -> Array:
    """One mbarrier for each count given; a phase ends after that many arrivals."""
    given = arrive_count if isinstance(arrive_count, tuple | list) else [arrive_count]
    counts = tuple(values.static(count, "a barrier's count") for count in given)
    if not counts or min(counts) < 1:
        raise CompileError(f"a barrier's counts must be positive, got {arrive_count}")
    builder, shape = current(), (build.const(len(counts)),)
    buffer = Buffer("barrier", UINT64, shape, Space.BARRIER, arrive_counts=counts, loc=builder.here())
    builder.launched("a barrier").buffers.add(buffer)
    builder.unnamed.add(buffer)
    return Array(buffer, values.dtype("uint64"))


def create_list_of_mbarrier(*counts: Any) -> None:
    """The old spelling of `T.alloc_barrier`; these barriers are named by their number."""
    current().launched("a barrier").numbered_barriers = alloc_barrier(counts[0] if len(counts) == 1 else counts)


def create_barriers(barrier_count: Any) -> None:
    """Barriers that are named by their number. `T.ptx_init_barrier_thread_count` gives each its count."""
    launch = current().launched("a barrier")
    launch.numbered_barriers = made = alloc_barrier([1] * values.static(barrier_count, "barrier_count"))
    launch.rewrites.append(_Counts(made.buffer, are_required=True))


@dataclass
class _Counts:
    """Those that a program gives some barriers after allocating them."""

    buffer: Buffer
    are_required: bool = False
    given: dict[int, int] = field(default_factory=dict)

    def __call__(self, body: Block) -> Block:
        for stmt in _users(body, self.buffer) if self.are_required else ():
            if not self.given or build.as_int(stmt.index) not in (None, *self.given):
                raise CompileError("this barrier has no count", stmt.loc, "call T.ptx_init_barrier_thread_count first")
        return body


def _users(body: Iterable[Stmt], buffer: Buffer) -> list[Any]:
    return [stmt for stmt in visit.walk(body) if getattr(stmt, "barrier", None) is buffer]


def ptx_init_barrier_thread_count(barrier_id: Any, thread_count: Any) -> None:
    """Gives a barrier the number of arrivals that end a phase, once and before its first use."""
    builder, (buffer, index), count = current(), barrier_slot(barrier_id), values.static(thread_count, "a count")
    rewrites, slots, named = builder.launched().rewrites, tables.possible(index), builder.expanded(index).variables
    if count < 1 or slots is None or not set(slots) <= set(range(buffer.count)):
        raise CompileError(f"{buffer.name} has {buffer.count} barrier(s); cannot give `{show(index)}` {count} arrivals")
    counts = next((x for x in rewrites if isinstance(x, _Counts) and x.buffer is buffer), None)
    if counts is None:
        rewrites.append(counts := _Counts(buffer))
    earlier = _users((x for frame in builder.frames for x in frame.items if isinstance(x, Stmt)), buffer)
    is_used = any(build.as_int(stmt.index) in (None, *slots) for stmt in earlier)
    repeats = any(x.kind == "loop" and getattr(x.head, "var", None) not in named for x in builder.frames)
    tests = (builder.expanded(frame.condition) for frame in builder.frames if frame.kind == "branch")
    varies = any(test.loads or test.variables - named - {builder.launched().kernel.thread} for test in tests)
    if is_used or repeats or varies or any(counts.given.setdefault(slot, count) != count for slot in slots):
        message = "a barrier's count is fixed here, but this may start it anew, or only in some calls"
        raise UnsupportedError(message, hint="give each barrier one count, outside loops and before its first use")
    object.__setattr__(buffer, "arrive_counts", tuple(counts.given.get(*x) for x in enumerate(buffer.arrive_counts)))


def get_mbarrier(index: Any) -> Barrier:
    """One barrier of `T.create_list_of_mbarrier`."""
    barriers = current().launched("a barrier").numbered_barriers
    if barriers is None:
        raise CompileError(f"expected a barrier from T.alloc_barrier, got {values.describe(index)}")
    return barriers[index]


def barrier_slot(value: Any) -> tuple[Buffer, Expr]:
    if isinstance(value, Pointer) and value.array.space is Space.BARRIER:
        value = Barrier(value.array.buffer, build.add(value.indices[0], value.offset))
    value = value[0] if isinstance(value, Array) and value.buffer.space is Space.BARRIER else value
    value = value if isinstance(value, Barrier) else get_mbarrier(value)
    if (index := build.as_int(value.index)) is not None and not 0 <= index < value.buffer.count:
        raise CompileError(f"{value.buffer.name} has {value.buffer.count} barrier(s), but the index is {index}")
    return value.buffer, build.cast(value.index, INT32)


def arrive(barrier: Any, elected: bool = False, **schedule: Any) -> None:
    current().emit(Arrive(*barrier_slot(barrier), elected, **schedule))


def rank_of(cta_id: Any) -> Expr | None:
    """The block of the cluster that a statement reaches into, unless that is sure to be its own."""
    if cta_id is None:
        return None
    launch, rank = current().launched("a block of a cluster"), build.cast(values.integer(cta_id, "a rank"), INT32)
    size, (low, high) = math.prod(launch.cluster), current().scope.bounds(rank)
    if high < 0 or low >= size:
        raise CompileError(f"the cluster has {size} block(s), so none has the rank {show(rank)}")
    launch.join_blocks()
    return current().settled(rank) if size > 1 else None


@also_named(barrier_id="mbarrier")
def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """Each thread that runs this arrives at the barrier: its own block's, or that of the rank `cta_id`."""
    arrive(mbarrier, block=rank_of(cta_id))


@also_named(barrier_id="mbarrier", byte_count="tx")
def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Arrives at the barrier, whose phase then also awaits `tx` bytes of TMA copies."""
    arrive(mbarrier, bytes=values.expr(tx))


@also_named(barrier="mbarrier")
def cp_async_barrier_noinc(mbarrier: Any, cta_id: Any = None) -> None:
    """Each thread arrives at the barrier once its earlier asynchronous copies are complete."""
    arrive(mbarrier, after="copy", block=rank_of(cta_id))


barrier_arrive = ptx_arrive_barrier = mbarrier_arrive
ptx_arrive_barrier_expect_tx = mbarrier_arrive_expect_tx


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Waits until the barrier's phase of that parity has ended."""
    phase = build.binary("and", build.cast(values.integer(parity, "a parity"), INT32), 1)
    current().emit(Wait(*barrier_slot(mbarrier), phase))


barrier_wait = mbarrier_wait_parity


def ptx_wait_barrier(barrier_id: Any) -> None:
    """Waits until the barrier's first phase has ended."""
    mbarrier_wait_parity(barrier_id, 0)


@contextmanager
def ws(*warp_group_idx: int) -> Iterator[None]:
    """`with T.ws(n)`: the body runs in those groups of 128 threads only; -1 stands for all of them."""
    builder = current()
    thread, groups = builder.launched("T.ws").kernel.thread, [values.static(n, "a warp group") for n in warp_group_idx]
    if not groups:
        raise CompileError("T.ws needs at least one warp group")
    starts = (n for n in sorted(set(groups)) if n - 1 not in groups)
    ends = (n + 1 for n in sorted(set(groups)) if n + 1 not in groups)
    own = Value(thread)
    runs = [(own >= a * WARP_GROUP) & (own < b * WARP_GROUP) for a, b in zip(starts, ends, strict=True)]
    with builder.nested():
        builder.guard(build.TRUE if -1 in groups else builder.scope.simplify(values.expr(reduce(operator.or_, runs))))
        yield


WarpSpecialize = ws
