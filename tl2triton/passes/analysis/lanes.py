"""Which accesses to scratch need no barrier, because one hardware thread makes each thread's part of both.

Triton chooses the layout of a tile. But a load, a store or an atomic with one element for each hardware thread has
only one: element n belongs to thread n. What one thread does to an address stays in order.
"""

from __future__ import annotations

from collections.abc import Collection

from tl2triton.hardware.target import PORTABLE
from tl2triton.ir import ops, visit
from tl2triton.ir.algebra import padded
from tl2triton.ir.expr import Buffer, Load, Space
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, Collective, For, If, Let, Parallel, Stmt, Store, Sync, While
from tl2triton.passes.analysis.effects import Access
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.rewriting import own_loads
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_event


def has_a_lane_for_each_thread(kernel: Kernel, context: Context) -> bool:
    """Whether a kernel is sure to be launched with the threads that it names, rounded up to a power of two.

    Portable code is not, since a warp's size is unknown.
    """
    target = context.facts.target
    warps = padded(kernel.threads) // target.warp_size
    as_written = warps > 0 and context.options.num_warps in (None, warps) and target is not PORTABLE
    return as_written and kernel.thread in visit.variables(kernel.body) and not has_product(kernel.body)


class SameLane:
    """Calling it tells whether two accesses are in all the order that the program gives them, with no barrier."""

    def __init__(self, kernel: Kernel, context: Context, scratch: Collection[Buffer]) -> None:
        self._thread, self._scratch = kernel.thread, scratch
        self._phases: dict[Stmt, int] = {}
        """For each statement over the threads alone: how many places before it may order one thread after another."""
        self._meeting: set[Stmt] = set()
        """The loops with such a place in them."""
        self._phase = 0
        loads = {load for stmt in visit.walk(kernel.body if scratch else ()) for load in own_loads(stmt)}
        self._shared = {x.buffer for x in loads if x.buffer.space is not Space.LOCAL and not self._is_own(x)}
        """The buffers through which one thread may tell another something."""
        written = visit.walk(stmt for each in context.program.kernels for stmt in each.body)
        self._has_roles = any(map(is_event, written))
        """Roles have been made one program, which no longer shows where they met."""
        if scratch and has_a_lane_for_each_thread(kernel, context) and not context.options.persistent:
            self._survey(kernel.body)

    def __call__(self, earlier: Access, later: Access) -> bool:
        buffer = earlier.load.buffer
        if buffer is not later.load.buffer or buffer not in self._scratch:
            return False
        if earlier.stmt not in self._phases or later.stmt not in self._phases:
            return False
        if self._is_own(earlier.load) and self._is_own(later.load):
            return True
        together = self._phases[earlier.stmt] == self._phases[later.stmt] and earlier.earlier_in not in self._meeting
        return together and not self._has_roles and _is_relaxed_update(earlier) and _is_relaxed_update(later)

    def _survey(self, body: Block) -> None:
        for stmt in body:
            if isinstance(stmt, If):
                self._phases[stmt] = self._phase
                self._survey((*stmt.body, *stmt.orelse))
                continue
            meets = any(map(self._may_order, visit.walk((stmt,))))
            self._phase += meets
            if isinstance(stmt, Let | Store | Atomic | Collective) and not _uses_helper(stmt):
                self._phases[stmt] = self._phase
            # Without a barrier in it, a pipelined loop would have its loads moved ahead of its stores.
            elif isinstance(stmt, For) and stmt.kind != "pipelined":
                self._meeting.update((stmt,) if meets else ())
                self._survey(stmt.body)
            self._phase += meets

    def _is_own(self, element: Load) -> bool:
        """Whether an element is in the row of the thread that touches it, as those of a local array are."""
        return element.indices[:1] == (self._thread,)

    def _may_order(self, stmt: Stmt) -> bool:
        """Whether a thread may learn here how far another has come. What goes through memory has its own barrier."""
        if isinstance(stmt, Sync | Collective | While | Parallel) or visit.is_tile_operation(stmt):
            return True
        if isinstance(stmt, For):
            return stmt.kind == "pipelined"
        if isinstance(stmt, Atomic):
            return stmt.order != "relaxed" or stmt.op not in ops.COMBINERS or stmt.target.buffer not in self._scratch
        if not isinstance(stmt, Store) or not stmt.target.buffer.on_chip or stmt.target.buffer in self._scratch:
            return False
        return stmt.target.buffer in self._shared


def _uses_helper(stmt: Stmt) -> bool:
    """The atomic maximum or minimum of floats is several accesses."""
    return isinstance(stmt, Atomic) and stmt.op != "add" and stmt.target.dtype.is_float


def _is_relaxed_update(access: Access) -> bool:
    """Whether it is a relaxed atomic that every running thread makes for itself."""
    stmt = access.stmt
    if not isinstance(stmt, Atomic) or access.effect == "read" or stmt.order != "relaxed":
        return False
    return stmt.op in ops.COMBINERS and (stmt.result is not None or stmt.op in ("add", "xor"))
