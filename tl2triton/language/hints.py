"""Names that only advise TileLang's own compiler or the hardware. Each is accepted, and changes no result."""

from __future__ import annotations

from typing import Any

from tl2triton.frontend.builder import active

REASONS = {
    "Triton allocates registers itself": """
        annotate_consumer_reg_alloc annotate_min_blocks_per_sm annotate_producer_reg_dealloc dec_max_nreg
        disable_warp_group_reg_alloc inc_max_nreg no_set_max_nreg set_max_nreg
    """,
    "a copy is complete before the next statement uses it": """
        fence_proxy_async mbarrier_expect_tx ptx_commit_group ptx_cp_async_barrier ptx_fence_barrier_init
        ptx_wait_group tma_store_arrive tma_store_wait
    """,
    "a product is complete before the next statement uses it": """
        deallocate_tmem tcgen05_after_thread_sync tcgen05_before_thread_sync wait_wgmma warpgroup_arrive
        warpgroup_commit_batch warpgroup_fence_operand warpgroup_wait
    """,
    "Triton schedules warps itself": """
        WSInstr WSOpRef WSPipeline WSRole WSSchedule WSScope WSSync WSSyncKind annotate_ws_pipeline_depth
        annotate_ws_schedule ws_op
    """,
    "a kernel starts only when the one before it has ended": "pdl_sync pdl_trigger",
    "Triton has no prefetch": "prefetch_l1 prefetch_l2 prefetchu_l1",
    "each call checks for overlapping arguments": "annotate_restrict_buffers",
    "Triton compiles no C; a call into it is refused": "import_source",
    "it describes the program to TVM": """
        block block_attr end_profile_intrinsic func_name reads sblock sblock_attr start_profile_intrinsic writes
    """,
}
"""Why each name needs to do nothing."""


class Hint:
    """Called, it leaves a note for `explain()`. The result may be opened by `with`."""

    def __init__(self, name: str, reason: str) -> None:
        self.__name__, self._reason = name, reason
        self.__doc__ = f"Accepted as a hint: {reason}."

    def __call__(self, *args: Any, **kwargs: Any) -> Hint:
        if builder := active():
            builder.note(f"T.{self.__name__}", "dropped", self._reason)
        return self

    def __getattr__(self, name: str) -> Hint:
        if name.startswith("_") or not self.__name__.startswith("WS"):
            raise AttributeError(name)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        pass


HINTS = {name: Hint(name, reason) for reason, names in REASONS.items() for name in names.split()}
