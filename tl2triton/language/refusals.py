"""Names of TileLang that Triton cannot express. Each raises UnsupportedError at the line that calls it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tl2triton.errors import UnsupportedError
from tl2triton.frontend.builder import locating

REASONS = {
    ("is a raw tensor-core instruction, or one of its operands", "write the product with T.gemm"): """
        SparseTensorCoreIntrinEmitter TCGEN05DescriptorParams TCGEN05TensorCoreIntrinEmitter TensorCoreIntrinEmitter
        TensorCoreIntrinEmitterSM120 TensorCoreIntrinEmitterWithLadderTransform WGMMADescriptorParams
        WGMMATensorCoreIntrinEmitter WGSparseTensorCoreIntrinEmitter alloc_descriptor alloc_tcgen05_instr_desc
        alloc_tcgen05_instruction_desc alloc_tcgen05_smem_desc alloc_wgmma_desc compute_gmma_descriptor
        compute_umma_descriptor get_ldmatrix_offset increase_descriptor_offset initialize_tcgen05_descriptor
        initialize_wgmma_descriptor mma_fill mma_store mma_store_index_map ptx_ldmatrix ptx_mma ptx_mma_block_scale
        ptx_mma_sm70 ptx_mma_sp ptx_tcgen05_mma_blockscaled_ss ptx_tcgen05_mma_ss ptx_tcgen05_mma_ts ptx_wgmma_rs
        ptx_wgmma_sp_rs ptx_wgmma_sp_ss ptx_wgmma_ss tcgen05_mma tcgen05_mma_blockscaled tvm_bmma_sync
        tvm_fill_fragment tvm_load_matrix_sync tvm_mfma tvm_mma_sync tvm_store_matrix_sync wgmma_mma
    """,
    ("takes scales or metadata in a layout of the hardware's own", "scale the result of T.gemm, or use T.gemm_sp"): """
        gemm_blockscaled make_blockscaled_gemm_layout mma_gemm_blockscaled tcgen05_cp_warpx4 tcgen05_gemm_blockscaled
        tcgen05_gemm_sp tcgen05_sf_warp_transpose
    """,
    ("joins the blocks of a cluster, which Triton runs apart", "exchange data through a tensor and T.sync_grid"): """
        alloc_cluster_barrier clc_get_first_ctaid_x clc_get_first_ctaid_y clc_get_first_ctaid_z clc_is_canceled
        clc_try_cancel clc_try_cancel_multicast cluster_arrive cluster_arrive_relaxed cluster_sync cluster_wait
        copy_cluster ptx_arrive_cluster_barrier
    """,
    ("takes a raw descriptor or the address of an mbarrier", "use T.copy, T.tma_copy and T.alloc_barrier"): """
        create_barriers create_tma_descriptor ptx_cp_async_bulk ptx_init_barrier_thread_count ptx_wait_barrier tma_load
        tma_load_2sm
    """,
    ("runs code that is not TileLang", "write a @triton.jit function for T.call_triton"): """
        CUDASourceCodeKernel call_cpacked call_cpacked_lowered call_kernel call_llvm_intrin call_llvm_pure_intrin
        call_packed call_packed_lowered llvm_lookup_intrinsic_id tvm_call_cpacked tvm_call_cpacked_lowered
        tvm_call_packed tvm_call_packed_lowered
    """,
    ("needs a kernel that reads the host's memory", "move the tensor to the device"): "annotate_host_mapped_buffers",
    ("belongs to TVM's IR and run time", "write the kernel with T.Kernel, loops and plain Python"): """
        Any Call CallEffectKind CommReducer IterVar JITFunc Let ProducerLoad Ptr Range Reduce StringImm
        TVMBackendAllocWorkspace TVMBackendFreeWorkspace WarpSpecializeFrame anylist_getitem anylist_resetitem
        anylist_setitem_call_cpacked anylist_setitem_call_packed arg axis block_name_suffix_context buffer_var
        env_thread func_ret get_active_lane_mask get_let_value has_let_value ignore_loop_partition index_map init
        is_f8f6f4_family
        iter_var launch_thread lookup_param q_multiply_shift q_multiply_shift_per_axis ret target tvm_stack_alloca
        tvm_stack_make_array tvm_stack_make_shape tvm_struct_get tvm_struct_set tvm_throw_last_error tvm_tuple
        type_annotation undef validate_gemm_ab_dtypes var void vscale where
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
