"""The part of a kernel that decides when its barriers are reached."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tl2triton.errors import UnsupportedError
from tl2triton.ir import visit
from tl2triton.ir.expr import Buffer, Expr, Space, Var
from tl2triton.ir.stmt import Arrive, Block, ClusterSync, For, If, Jump, Let, Parallel, Stmt, Store, Sync, Wait, While

NAMED_BARRIERS = 16


@dataclass(frozen=True, eq=False)
class Await(Stmt):
    """The second half of a named barrier: blocks until the threads' last arrival there is complete."""

    name: Expr


@dataclass(frozen=True, eq=False)
class Work(Stmt):
    """Stands for a statement that has no bearing on the barriers."""

    stmt: Stmt


def is_event(stmt: Stmt) -> bool:
    return isinstance(stmt, Arrive | Wait | Await | ClusterSync) or (isinstance(stmt, Sync) and stmt.name is not None)


def has_events(stmt: Stmt) -> bool:
    return any(map(is_event, visit.walk((stmt,))))


def is_wait(stmt: Stmt) -> bool:
    return isinstance(stmt, Wait | Await) or (isinstance(stmt, Sync) and stmt.name is not None and stmt.wait)


def has_waits(stmt: Stmt) -> bool:
    return any(map(is_wait, visit.walk((stmt,))))


def refuse_parallel_barriers(body: Block) -> None:
    for stmt in visit.walk(body):
        if isinstance(stmt, Parallel) and has_events(stmt):
            raise UnsupportedError("a barrier cannot be used inside T.Parallel", stmt.loc, "move it out of the loop")


def skeleton(body: Block, syncs: bool = True, work: bool = False) -> Block:
    """The barriers, with the control flow around them and the bindings and locals that it depends on.

    Without `syncs`, barriers that have no name go too. With `work`, each statement that goes leaves a `Work`.
    """
    variables: set[Var] = set()
    cells: set[Buffer] = set()

    def kept(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            inner = visit.map_blocks(stmt, kept)
            if isinstance(stmt, If):
                needed = any(not isinstance(x, Work) for arm in visit.blocks(inner) for x in arm)
            elif isinstance(stmt, For | While):
                needed = any(map(matters, visit.walk((inner,))))
            else:
                needed = decides(stmt) or (syncs and isinstance(stmt, Sync))
            if needed:
                if not isinstance(stmt, If) or any(map(decides, visit.walk((inner,)))):
                    note(stmt)
                yield inner
            if work and (not needed or (isinstance(stmt, Let | Store) and stmt.value.loads)):
                yield Work(stmt, loc=stmt.loc)

    def note(stmt: Stmt) -> None:
        for node in visit.expressions(stmt):
            variables.update(node.variables)
            cells.update(load.buffer for load in node.loads if load.buffer.space is Space.LOCAL)

    def matters(stmt: Stmt) -> bool:
        if isinstance(stmt, Let | Store):
            return stmt.var in variables if isinstance(stmt, Let) else stmt.target.buffer in cells
        return is_event(stmt) or (isinstance(stmt, Jump) and stmt.kind == "return")

    def decides(stmt: Stmt) -> bool:
        return isinstance(stmt, Jump) or matters(stmt)

    while True:
        known = len(variables) + len(cells)
        result = tuple(kept(body))
        if len(variables) + len(cells) == known:
            return result


def split_named_barriers(body: Block) -> Block:
    """Writes each named barrier that waits as an arrival and an `Await`, so that other roles can run between."""

    def split(stmt: Stmt) -> Stmt | Block:
        if isinstance(stmt, Sync) and stmt.name is not None and stmt.wait:
            return replace(stmt, wait=False), Await(stmt.name, loc=stmt.loc)
        return stmt

    return visit.transform(body, split)
