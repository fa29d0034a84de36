"""The keys of TileLang's `pass_configs`, and what each means here."""

from __future__ import annotations

from collections.abc import Iterator

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, scoped
from tl2triton.ir.expr import Load, Space
from tl2triton.ir.program import Program
from tl2triton.ir.stmt import Stmt
from tl2triton.passes.context import OWN_BARRIERS

FAST_MATH = "tl.enable_fast_math"
COMPILE_FLAGS = "tl.device_compile_flags"
UNCHECKED = "tl.disable_safe_memory_legalize"
OBEYED = (FAST_MATH, COMPILE_FLAGS, OWN_BARRIERS)

REFUSED = {"tirx.add_lower_pass": "its passes work on TVM's IR, which tl2triton does not build"}
"""Why each key is refused, where it is switched on."""

_IGNORED = {
    "accesses stay checked on each axis": UNCHECKED,
    "each call chooses the width of its offsets": "tl.config_index_bitwidth",
    "each call checks for overlapping arguments": "tirx.noalias",
    "maths is precise unless tl.enable_fast_math is set": "tl.disable_fast_math",
    "the plan chooses the form of each access": """
        tirx.disable_vectorize tirx.use_async_copy tl.disable_dynamic_tail_split tl.disable_tma_lower
        tl.disable_vectorize_256 tl.dynamic_alignment tl.enable_async_copy tl.enable_lower_ldgstg
        tl.enable_lower_ldgstg_predicated
    """,
    "Triton schedules warps itself": """
        tl.disable_shuffle_elect tl.disable_warp_specialized tl.enable_auto_schedule tl.enable_auto_warp_specialization
    """,
    "Triton chooses the instructions": """
        tl.cuda_compiler tl.disable_wgmma tl.enable_fp32x2_reduction tl.ptxas_register_usage_level
        tl.reducer_force_baseline
    """,
    "Triton places buffers itself": """
        tirx.disable_storage_rewrite tirx.merge_static_smem tl.disable_shared_memory_reuse
        tl.enable_aggressive_shared_memory_merge tl.layout_cost_model tl.storage_rewrite_detect_inplace
    """,
    "it tunes a pass of TileLang's own compiler": """
        arith.z3_rlimit tir.enable_equiv_terms_in_cse_tir tirx.Simplify tirx.disable_cse_tir tl.Simplify tl.UnrollLoop
        tl.cpu_parallel tl.cpu_parallel_min_trip tl.disable_loop_unswitching tl.force_let_inline
        tl.if_stmt_binding_inline_replayable_binds tl.loop_unswitching_allow_non_trivial_else
    """,
    "it is a check of TileLang's own compiler; sanitize() checks a call": """
        tl.disable_buffer_init_check tl.disable_data_race_check tl.disable_out_of_bound_warning
        tl.disable_prelower_semantic_check
    """,
    "it asks TileLang's own compiler for a report; TL2TRITON_DUMP writes the IR": """
        cuda.kernels_output_dir tirx.enable_debug tl.ast_print_enable tl.debug_merge_shared_memory_allocations
        tl.dump_ir_path tl.emit_line_directives tl.enable_dump_ir tl.enable_ptxas_verbose_output
        tl.enable_reducer_plan_verbose tl.enable_vectorize_planner_verbose tl.layout_visualization_enable
        tl.layout_visualization_formats tl.pass_profile tl.pass_profile_threshold_ms
    """,
}
IGNORED = {key: reason for reason, keys in _IGNORED.items() for key in keys.split()}
"""Why each key changes no result of a valid program."""


def reason_to_ignore(key: str) -> str | None:
    """None for a key that is not known. TVM's own keys begin "tir." in earlier releases."""
    return IGNORED.get(key) or IGNORED.get(key.replace("tir.", "tirx.", 1))


def accesses_across_rows(program: Program) -> Iterator[tuple[Stmt, Load]]:
    """The accesses that `UNCHECKED` gives another meaning: each stays in its tensor, but may leave an axis of it."""
    for kernel in program.kernels:
        for stmt, scope in scoped(kernel.body, Scope.of(program, kernel)):
            loads = dict.fromkeys(load for node in visit.expressions(stmt) for load in node.loads)
            yield from ((stmt, load) for load in loads if _crosses_rows(load, scope))


def _crosses_rows(load: Load, scope: Scope) -> bool:
    def inside(index: build.Operand, extent: build.Operand) -> bool:
        return scope.proves(build.all_of((build.binary("ge", index, 0), build.binary("lt", index, extent))))

    tensor = load.buffer
    if tensor.space is not Space.GLOBAL or all(map(inside, load.indices, tensor.shape)):
        return False
    strides = build.strides_of(tensor)
    return inside(build.flatten(load.indices, strides), build.mul(tensor.shape[0], strides[0]))
