"""What each pass removes for good. The verifier looks for these forms after that pass, and after every later one."""

from __future__ import annotations

from tl2triton.ir import visit
from tl2triton.ir.expr import Const
from tl2triton.ir.schedule import schedules
from tl2triton.ir.stmt import Arrive, Jump, Parallel, Stmt, Sync, Wait
from tl2triton.ir.verify import Absent
from tl2triton.passes.canonicalize.jumps import remove_jumps
from tl2triton.passes.canonicalize.loops import bound_parallel_loops
from tl2triton.passes.canonicalize.views import resolve_views
from tl2triton.passes.context import Pass
from tl2triton.passes.serialize.sequence import sequence_roles
from tl2triton.passes.strip_schedule import strip_schedule
from tl2triton.passes.subbyte.unpack import unpack_subbyte


def _joins_roles(stmt: Stmt) -> bool:
    return isinstance(stmt, Arrive | Wait) or (isinstance(stmt, Sync) and stmt.name is not None)


def _uses_a_view(stmt: Stmt) -> bool:
    return any(load.buffer.on_chip and load.buffer.base for node in visit.expressions(stmt) for load in node.loads)


def _holds_four_bits(stmt: Stmt) -> bool:
    held = (value for node in visit.expressions(stmt) for value in (node, *node.loads))
    return any(value.dtype.bits < 8 for value in held)


def _has_varying_extent(stmt: Stmt) -> bool:
    return isinstance(stmt, Parallel) and not all(isinstance(extent, Const) for extent in stmt.extents)


REMOVED_BY: dict[Pass, Absent] = {
    strip_schedule: {"a part of the schedule": schedules},
    sequence_roles: {"an mbarrier or a named barrier": _joins_roles},
    resolve_views: {"a view of an on-chip buffer": _uses_a_view},
    unpack_subbyte: {"a 4-bit value": _holds_four_bits},
    remove_jumps: {"a jump": lambda stmt: isinstance(stmt, Jump)},
    bound_parallel_loops: {"a parallel loop of run-time extent": _has_varying_extent},
}
