"""The keys of `pass_configs`. All are accepted; the compiler reads those that change results."""

from __future__ import annotations

import enum

_BY_PREFIX = {
    "tl": """
        ast_print_enable config_index_bitwidth cpu_parallel cpu_parallel_min_trip cuda_compiler
        debug_merge_shared_memory_allocations device_compile_flags disable_buffer_init_check disable_data_race_check
        disable_dynamic_tail_split disable_fast_math disable_loop_unswitching disable_out_of_bound_warning
        disable_prelower_semantic_check disable_shared_memory_reuse disable_shuffle_elect disable_thread_storage_sync
        disable_tma_lower disable_vectorize_256 disable_warp_specialized disable_wgmma dynamic_alignment
        emit_line_directives enable_aggressive_shared_memory_merge enable_async_copy enable_auto_schedule
        enable_auto_warp_specialization enable_dump_ir enable_fast_math enable_fp32x2_reduction enable_lower_ldgstg
        enable_lower_ldgstg_predicated enable_ptxas_verbose_output enable_reducer_plan_verbose
        enable_vectorize_planner_verbose force_let_inline if_stmt_binding_inline_replayable_binds layout_cost_model
        layout_visualization_enable layout_visualization_formats loop_unswitching_allow_non_trivial_else pass_profile
        pass_profile_threshold_ms ptxas_register_usage_level reducer_force_baseline storage_rewrite_detect_inplace
        Simplify
    """,
    "tirx": """
        add_lower_pass disable_storage_rewrite disable_vectorize enable_debug merge_static_smem noalias use_async_copy
        Simplify
    """,
    "arith": "z3_rlimit",
    "cuda": "kernels_output_dir",
}
_SIMPLIFIER_OPTIONS = """
    apply_constraints_to_boolean_branches convert_boolean_to_and_of_ors propagate_knowns_to_prove_conditional
    propagate_knowns_to_simplify_expressions transitively_prove_inequalities
"""
_KEYS = {
    **{
        f"{prefix.removesuffix('x')}_{key}".upper(): f"{prefix}.{key}"
        for prefix, keys in _BY_PREFIX.items()
        for key in keys.split()
    },
    **{f"TL_SIMPLIFY_{key.upper()}": key for key in _SIMPLIFIER_OPTIONS.split()},
    "TL_DISABLE_SAFE_MEMORY_ACCESS": "tl.disable_safe_memory_legalize",
    "TL_DUMP_IR_DIR": "tl.dump_ir_path",
    "TL_SIMPLIFY_ENABLE_LET_INLINE": "enable_simplify_let_inline",
    "TIR_DISABLE_CSE": "tirx.disable_cse_tir",
    "TIR_ENABLE_EQUIV_TERMS_IN_CSE": "tir.enable_equiv_terms_in_cse_tir",
}

PassConfigKey = enum.Enum("PassConfigKey", _KEYS, type=str, module=__name__)  # type: ignore[misc]
