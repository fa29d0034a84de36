"""The schedule of a program: what its author said about how to run it, which changes no value.

It is the statements here, and the fields of others that are declared with `stmt.scheduling`. They speak of NVIDIA's
hardware. A back end may follow them, or drop them all and finish each operation before the next begins.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, TypeVar

from tl2triton.ir import visit
from tl2triton.ir.expr import Buffer, Expr
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.stmt import SCHEDULING, Block, For, If, Parallel, Stmt

Node = TypeVar("Node", bound=Stmt | Kernel)

Queue = Literal["copy", "tma_store", "wgmma"]
"""A kind of asynchronous operation. Each thread keeps those of one kind in order, in the groups that it commits."""


@dataclass(frozen=True, eq=False)
class Directive(Stmt):
    """A statement that only schedules. `spelling` is the `T.*` name that the program used."""

    spelling: str = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class SetRegisters(Directive):
    """Changes the registers of each thread to `count`; with None, forbids a compiler to.

    With `role`, it speaks of the warps that a compiler gives that role. Otherwise, of those that reach it.
    """

    count: int | None
    increase: bool = False
    role: Literal["producer", "consumer"] | None = None


@dataclass(frozen=True, eq=False)
class SetOccupancy(Directive):
    """Asks for so few registers that `blocks` blocks fit on a multiprocessor."""

    blocks: int


@dataclass(frozen=True, eq=False)
class Commit(Directive):
    """Makes a group of the operations that the thread has started since its last commit."""

    queue: Queue


@dataclass(frozen=True, eq=False)
class AsyncWait(Directive):
    """Waits until at most `pending` groups are unfinished or, with `reads_only`, have yet to read their source."""

    queue: Queue
    pending: Expr
    reads_only: bool = False


@dataclass(frozen=True, eq=False)
class ProxyFence(Directive):
    """Makes earlier writes visible to the asynchronous units: those to shared memory, mbarriers or registers."""

    writes: Literal["shared", "barriers", "registers"]


@dataclass(frozen=True, eq=False)
class Expect(Directive):
    """An mbarrier's phase also awaits `bytes` of TMA copies or, with None, the thread's earlier asynchronous copies."""

    barrier: Buffer
    index: Expr
    bytes: Expr | None = None


@dataclass(frozen=True, eq=False)
class Prefetch(Directive):
    """Brings the line of global memory at an address into a cache. `level` is as in PTX's `prefetch`."""

    address: Expr
    level: str


@dataclass(frozen=True, eq=False)
class Copy(Stmt):
    """Says what carries out the copy in `body`, which is a loop like any other and binds nothing for later use.

    "threads" forbids TMA. With `awaited`, the copy is complete at the next statement. Otherwise the program waits for
    it by itself: on its queue or, for a TMA load, at the mbarrier that counts its bytes.
    """

    unit: Literal["threads", "cp_async", "tma"]
    body: Block
    awaited: bool = False
    barrier: Buffer | None = None
    index: Expr | None = None
    commits: bool = True
    """Whether a cp.async copy is a group by itself."""


@cache
def _scheduling_fields(kind: Any) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(kind) if SCHEDULING in field.metadata}


def scheduling_of(node: Stmt | Kernel) -> dict[str, Any]:
    """The scheduling fields that are not at their defaults."""
    defaults = _scheduling_fields(type(node))  # type: ignore[arg-type]
    return {name: getattr(node, name) for name, default in defaults.items() if getattr(node, name) != default}


def schedules(stmt: Stmt) -> bool:
    return isinstance(stmt, Directive | Copy) or bool(scheduling_of(stmt))


def _with_defaults(node: Node) -> Node:
    return replace(node, **_scheduling_fields(type(node))) if scheduling_of(node) else node  # type: ignore[arg-type]


def effective(body: Block) -> Iterator[Stmt]:
    """A block's own statements, without its directives, and with each `Copy` replaced by its body."""
    for stmt in body:
        if isinstance(stmt, Copy):
            yield from effective(stmt.body)
        elif not isinstance(stmt, Directive):
            yield stmt


def unscheduled(body: Block) -> Block:
    """A block with no schedule. A loop or a branch that held nothing else goes too."""
    kept = []
    for stmt in effective(body):
        plain = visit.map_blocks(_with_defaults(stmt), unscheduled)
        if plain is stmt or not isinstance(plain, If | For | Parallel) or any(visit.blocks(plain)):
            kept.append(plain)
    return tuple(kept)


def unscheduled_kernel(kernel: Kernel) -> Kernel:
    if not any(map(schedules, visit.walk(kernel.body))):
        return _with_defaults(kernel)
    return replace(_with_defaults(kernel), body=unscheduled(kernel.body))


def without_schedule(program: Program) -> Program:
    """What a program computes. Stored keys are taken of this, so it is a stored format."""
    kernels = tuple(map(unscheduled_kernel, program.kernels))
    return program if kernels == program.kernels else replace(program, kernels=kernels)
