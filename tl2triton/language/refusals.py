"""Names of TileLang that need TVM, or a GPU newer than Hopper. Each raises UnsupportedError where it is called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tl2triton.errors import UnsupportedError
from tl2triton.frontend.builder import locating

REASONS = {
    ("needs the tensor cores of a GPU newer than Hopper", "write the product with T.gemm"): """
        TCGEN05DescriptorParams TCGEN05TensorCoreIntrinEmitter TensorCoreIntrinEmitterSM120 alloc_tcgen05_instr_desc
        alloc_tcgen05_instruction_desc alloc_tcgen05_smem_desc compute_umma_descriptor initialize_tcgen05_descriptor
        ptx_mma_block_scale ptx_tcgen05_mma_blockscaled_ss ptx_tcgen05_mma_ss ptx_tcgen05_mma_ts tcgen05_mma
        tcgen05_mma_blockscaled
    """,
    (
        "takes scales or metadata as only a GPU newer than Hopper does",
        "scale the result of T.gemm, or use T.gemm_sp",
    ): """
        gemm_blockscaled make_blockscaled_gemm_layout mma_gemm_blockscaled tcgen05_cp_warpx4 tcgen05_gemm_blockscaled
        tcgen05_gemm_sp tcgen05_sf_warp_transpose
    """,
    ("needs the clusters of a GPU newer than Hopper", "use T.Persistent and T.copy"): """
        clc_get_first_ctaid_x clc_get_first_ctaid_y clc_get_first_ctaid_z clc_is_canceled clc_try_cancel
        clc_try_cancel_multicast tma_load_2sm
    """,
    ("is one of TVM's intrinsics for WMMA and MFMA", "use T.gemm or T.ptx_mma"): """
        tvm_bmma_sync tvm_fill_fragment tvm_load_matrix_sync tvm_mfma tvm_mma_sync tvm_store_matrix_sync
    """,
    ("calls into TVM's run time or its LLVM back end", "use T.call_extern or T.call_triton"): """
        call_cpacked call_cpacked_lowered call_kernel call_llvm_intrin call_llvm_pure_intrin call_packed
        call_packed_lowered llvm_lookup_intrinsic_id tvm_call_cpacked tvm_call_cpacked_lowered tvm_call_packed
        tvm_call_packed_lowered
    """,
    ("belongs to TVM's IR and run time", "write the kernel with T.Kernel, loops and plain Python"): """
        CallEffectKind CommReducer IterVar JITFunc ProducerLoad Range Reduce TVMBackendAllocWorkspace
        TVMBackendFreeWorkspace WarpSpecializeFrame anylist_getitem anylist_resetitem anylist_setitem_call_cpacked
        anylist_setitem_call_packed arg axis block_name_suffix_context func_ret get_active_lane_mask
        ignore_loop_partition index_map init iter_var lookup_param ret target tvm_stack_alloca tvm_stack_make_array
        tvm_stack_make_shape tvm_struct_get tvm_struct_set tvm_throw_last_error tvm_tuple undef void vscale
    """,
}
"""Why each name is refused, and the way out."""


def _refusal(name: str, reason: str, hint: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"T.{name} {reason}", hint=hint)

    refuse.__name__ = refuse.__qualname__ = name
    refuse.__doc__ = f"Refused: it {reason}. Instead, {hint}."
    return locating(refuse)


REFUSALS = {name: _refusal(name, *why) for why, names in REASONS.items() for name in names.split()}
