"""The annotations of TileLang's operations, given as keywords or in `annotations=`.

One that changes a result is obeyed by its operation, or refused. One that only tunes is reported by `explain()`.
TileLang passes over a key that it does not know, so such a key is reported too, with a warning.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import values
from tl2triton.frontend.builder import active
from tl2triton.ir import build

_IGNORED = {
    "Triton chooses the width of each access": "coalesced_width",
    "T.annotate_l2_hit_ratio sets the policy": "eviction_policy",
    "the plan chooses the form of each access": """
        disable_tma force_cp_async is_async_copy is_tma_copy no_implicit_async_commit_wait
        parallel_async_without_async_commit_wait parallel_prefer_async prefer_async prefer_instruction swizzle use_tma
        tma_descriptor_base_is_device_bound
    """,
    "Triton shares the elements among its threads": "parallel_loop_layout parallel_loop_requires_padding_guard",
    "Triton chooses the instructions of a product": "is_tcgen05 is_wgmma k_pack wg_wait",
    "Triton chooses the instructions of a reduction": "batch enable_fadd2 plan replication",
    "tl2triton unrolls a loop where that makes an index constant": """
        explicit pragma_auto_unroll_max_step pragma_unroll_explicit pragma_unroll_factor unroll_factor
    """,
    "only the num_stages of T.Pipelined sets a pipeline": """
        num_stages software_pipeline_async_producer_groups software_pipeline_async_producers
        software_pipeline_async_stages software_pipeline_order software_pipeline_replayable_scalar_binds
        software_pipeline_stage software_pipeline_tma_copies stmt_group tl.pipeline_mbar_phase_expr tl_pipeline_group
        tl_pipeline_order tl_pipeline_stage tl_pipelined_num_stages
    """,
    "Triton schedules warps itself": "tl.ws_op_id tl.ws_pipeline_depth tl.ws_schedule",
    "Triton places buffers itself": "align axis_separators buffer_type lexical_alloc_scope offset_factor",
    "each call checks for overlapping arguments": "tl.non_restrict_params",
    "it is for another kind of device": "enable_offset multi_buffer_eligible tl.cpu_grid_dim",
    "it means nothing to this operation": """
        barrier emit_arrive l2_hit_ratio_map layout_map leader_scope_threads memory_order nan_propagate padding_map
        parallel_loop_predicate safe_value_map seed
    """,
}
_REFUSED = {
    ("needs the paired multiprocessors of sm_100", "leave it out"): "use_2cta",
    ("joins the blocks of a cluster", "use T.copy_cluster"): "cluster_mask dst_block",
    ("makes a copy gather or scatter rows", "use T.tma_gather4 or T.tma_scatter4"): """
        gather4_col gather4_rows is_gather4 is_scatter4
    """,
    ("sets up a buffer", "use T.alloc_var, T.alloc_reducer or T.alloc_barrier"): """
        barrier_init reducer_info reducer_info_v2 tl.local_var_init
    """,
}
IGNORED = {key: reason for reason, keys in _IGNORED.items() for key in keys.split()}
"""Why each key changes no result, where its operation does not obey it."""
REFUSED = {key: why for why, keys in _REFUSED.items() for key in keys.split()}
"""What each key does, and the way out."""

_OFF_AT = {"batch": 1, "k_pack": 1, "align": 0, "offset_factor": 0, "buffer_type": "", "cluster_mask": 0, "use_2cta": 0}
"""The value that asks for nothing, beside None and False."""


def annotated(what: str, given: Any, obeys: Collection[str] = (), **keywords: Any) -> dict[str, Any]:
    """The annotations that the operation `what` obeys. Those `given` win over `keywords`; the others are dealt with."""
    if not isinstance(given or {}, Mapping):
        raise CompileError(f"the annotations of {what} must be a dict, got {values.describe(given)}")
    merged = {**{key: value for key, value in keywords.items() if _is_on(key, value)}, **(given or {})}
    for key, value in merged.items():
        if key in REFUSED and key not in obeys and _is_on(key, value):
            raise UnsupportedError(f"{what} with {key} {REFUSED[key][0]}", hint=REFUSED[key][1])
        if key not in obeys and key not in REFUSED:
            _ignore(what, key, value)
    return {key: merged[key] for key in obeys if key in merged}


def _is_on(key: str, value: Any) -> bool:
    if isinstance(value, values.Value) and (known := build.as_int(values.expr(value))) is not None:
        value = known
    return value is not None and value is not False and not (isinstance(value, int | str) and value == _OFF_AT.get(key))


def _ignore(what: str, key: str, value: Any) -> None:
    subject = f"{key}={value}" if isinstance(value, int | float | str) else str(key)
    if key not in IGNORED:
        warn(subject, "ignored", f"{what} has no such annotation")
    elif builder := active():
        builder.note(subject, "ignored", IGNORED[key])


def warn(subject: str, decision: str, reason: str) -> None:
    """A note for `explain()` that is also a warning at the user's line, once."""
    if (builder := active()) and not builder.probing:
        count = len(builder.notes)
        builder.note(subject, decision, reason)
        for note in builder.notes[count:]:
            file, line = (note.loc.file, note.loc.line) if note.loc else (builder.name, 0)
            warnings.warn_explicit(f"{subject}: {decision}; {reason}", UserWarning, file, line)


def among(*arguments: Any) -> dict[str, Any]:
    """The annotations among an operation's last arguments, whose order has changed between TileLang's releases."""
    return {key: value for given in arguments if isinstance(given, Mapping) for key, value in given.items()}


def also_named(**names: str) -> Callable[[Callable[..., Any]], Any]:
    """Lets a function take some of its parameters by second names: `also_named(second="first")`."""

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def renamed(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **{names.get(name, name): value for name, value in kwargs.items()})

        return renamed

    return decorate
