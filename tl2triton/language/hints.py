"""Names that only advise a compiler or the hardware. Each is accepted, and changes no result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import values
from tl2triton.frontend.builder import active
from tl2triton.ir.schedule import AsyncWait, Commit, Directive, Expect, ProxyFence, SetOccupancy, SetRegisters
from tl2triton.language import scopes
from tl2triton.language.annotating import among
from tl2triton.language.barriers import barrier_slot
from tl2triton.language.directives import annotate_block

Pending = Callable[..., Directive]
"""A directive that lacks only its spelling."""


def _registers(count: Any, increase: Any, role: Any = None) -> Pending:
    return partial(SetRegisters, values.static(count, "a register count"), bool(increase), role)


def _wait(queue: Any, pending: Any, reads_only: Any = False) -> Pending:
    return partial(AsyncWait, queue, values.integer(pending, "a number of groups"), bool(reads_only))


DIRECTIVES: dict[str, Callable[..., Pending]] = {
    "set_max_nreg": lambda reg_count, is_inc: _registers(reg_count, is_inc),
    "inc_max_nreg": lambda reg_count: _registers(reg_count, True),
    "dec_max_nreg": lambda reg_count: _registers(reg_count, False),
    "annotate_producer_reg_dealloc": lambda reg_count=24: _registers(reg_count, False, "producer"),
    "annotate_consumer_reg_alloc": lambda reg_count=240: _registers(reg_count, True, "consumer"),
    "no_set_max_nreg": lambda: partial(SetRegisters, None),
    "disable_warp_group_reg_alloc": lambda: partial(SetRegisters, None),
    "annotate_min_blocks_per_sm": lambda n: partial(SetOccupancy, values.static(n, "a number of blocks")),
    "ptx_commit_group": lambda: partial(Commit, "copy"),
    "tma_store_arrive": lambda: partial(Commit, "tma_store"),
    "warpgroup_commit_batch": lambda: partial(Commit, "wgmma"),
    "ptx_wait_group": lambda num: _wait("copy", num),
    "tma_store_wait": lambda count=0, read=True: _wait("tma_store", count, read),
    "warpgroup_wait": lambda num_mma: _wait("wgmma", num_mma),
    "wait_wgmma": lambda id: _wait("wgmma", id),
    "fence_proxy_async": lambda: partial(ProxyFence, "shared"),
    "ptx_fence_barrier_init": lambda: partial(ProxyFence, "barriers"),
    "warpgroup_arrive": lambda: partial(ProxyFence, "registers"),
    "mbarrier_expect_tx": lambda mbarrier, tx: partial(Expect, *barrier_slot(mbarrier), values.integer(tx, "tx")),
    "ptx_cp_async_barrier": lambda barrier_id: partial(Expect, *barrier_slot(barrier_id)),
}
"""The hints that tile IR keeps, each with TileLang's parameters."""

REASONS = {
    "it is outside a kernel, or has other arguments than TileLang's": " ".join(DIRECTIVES),
    "a product is complete before the next statement uses it": """
        deallocate_tmem tcgen05_after_thread_sync tcgen05_before_thread_sync warpgroup_fence_operand
    """,
    "Triton schedules warps itself": """
        WSInstr WSOpRef WSPipeline WSRole WSSchedule WSScope WSSync WSSyncKind annotate_ws_pipeline_depth
        annotate_ws_schedule ws_op
    """,
    "a kernel starts only when the one before it has ended": "pdl_sync pdl_trigger",
    "each call checks for overlapping arguments": "annotate_restrict_buffers",
    "it describes the program to TVM": """
        block block_attr end_profile_intrinsic func_name reads sblock sblock_attr start_profile_intrinsic writes
    """,
}
"""Why each name needs to do nothing, where it leaves no directive."""


class Hint:
    """Called, it leaves a directive, or else a note for `explain()`. The result may be opened by `with`."""

    def __init__(self, name: str, reason: str) -> None:
        self.__name__, self._reason = name, reason
        self.__doc__ = "Part of the schedule." if name in DIRECTIVES else f"Accepted as a hint: {reason}."

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        builder = active()
        if builder and self.__name__ in DIRECTIVES:
            # No result depends on a hint, so one that cannot be read is no reason to refuse a program.
            with contextlib.suppress(TypeError, CompileError):
                builder.emit(DIRECTIVES[self.__name__](*args, **kwargs)(spelling=self.__name__))
                return self
        if builder and self.__name__.endswith("block_attr") and (attrs := among(*args, *kwargs.values())):
            annotate_block(f"T.{self.__name__}", attrs)
        elif builder:
            builder.note(f"T.{self.__name__}", "ignored", self._reason)
        return scopes.block() if builder and self.__name__ in ("block", "sblock") else self

    def __getattr__(self, name: str) -> Hint:
        if name.startswith("_") or not self.__name__.startswith("WS"):
            raise AttributeError(name)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        pass


HINTS = {name: Hint(name, reason) for reason, names in REASONS.items() for name in names.split()}
