// The helpers of TileLang's headers that programs call by name.
#pragma once

TL_DEVICE uint32_t smem_ptr_to_uint(const void *pointer) { return __cvta_generic_to_shared(pointer); }
TL_DEVICE uint32_t cast_smem_ptr_to_int(const void *pointer) { return smem_ptr_to_uint(pointer); }

template <class T, class V> TL_DEVICE T AtomicAddRet(T *target, V value) { return atomicAdd(target, (T)value); }
template <class T, class V> TL_DEVICE T AtomicMaxRet(T *target, V value) { return atomicMax(target, (T)value); }
template <class T, class V> TL_DEVICE T AtomicMinRet(T *target, V value) { return atomicMin(target, (T)value); }
template <class T, class V> TL_DEVICE void AtomicAdd(T *target, V value) { AtomicAddRet(target, value); }
template <class T, class V> TL_DEVICE void AtomicMax(T *target, V value) { AtomicMaxRet(target, value); }
template <class T, class V> TL_DEVICE void AtomicMin(T *target, V value) { AtomicMinRet(target, value); }

template <class I, class O> TL_DEVICE void DP4A(I *a, I *b, O *total) { *total = __dp4a(*(int *)a, *(int *)b, *total); }

namespace cute::arch {
TL_DEVICE long long clock64() { return ::clock64(); }
} // namespace cute::arch

namespace tl {

TL_DEVICE float fast_rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TL_DEVICE unsigned flat_thread() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
TL_DEVICE int get_lane_idx(int warp_size = 32) { return flat_thread() % warp_size; }
TL_DEVICE int get_warp_idx(int warp_size = 32) { return flat_thread() / warp_size; }
TL_DEVICE int get_warp_idx_sync(int warp_size = 32) { return __shfl_sync(~0u, get_warp_idx(warp_size), 0); }
TL_DEVICE int get_warp_group_idx(int warp_size = 32, int warps = 4) { return get_warp_idx(warp_size) / warps; }

TL_DEVICE void __sync_thread_partial(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
TL_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> TL_DEVICE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory"); }
template <int size> TL_DEVICE void cp_async_gs_conditional(const void *target, const void *source, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(smem_ptr_to_uint(target)), "l"(source), "n"(size),
               "r"(wanted ? size : 0) : "memory");
}
template <int size> TL_DEVICE void cp_async_gs(const void *target, const void *source) {
  cp_async_gs_conditional<size>(target, source, true);
}
TL_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <class T> TL_DEVICE T shfl_sync(unsigned mask, T value, int lane) { return __shfl_sync(mask, value, lane); }
template <class T> TL_DEVICE T shfl_xor_sync(unsigned mask, T value, int by) { return __shfl_xor_sync(mask, value, by); }
template <class T> TL_DEVICE T shfl_up_sync(unsigned mask, T value, int by) { return __shfl_up_sync(mask, value, by); }
template <class T> TL_DEVICE T shfl_down_sync(unsigned mask, T value, int by) { return __shfl_down_sync(mask, value, by); }

#define TL2TRITON_WARP_REDUCTION(name, combined)                                                                       \
  template <class T> TL_DEVICE T warp_reduce_##name(T own) {                                                           \
    for (int bit = 16; bit; bit /= 2) {                                                                                \
      T other = __shfl_xor_sync(~0u, own, bit);                                                                        \
      own = combined;                                                                                                  \
    }                                                                                                                  \
    return own;                                                                                                        \
  }
TL2TRITON_WARP_REDUCTION(sum, own + other)
TL2TRITON_WARP_REDUCTION(max, other > own || own != own ? other : own)
TL2TRITON_WARP_REDUCTION(min, other < own || own != own ? other : own)
TL2TRITON_WARP_REDUCTION(bitand, own & other)
TL2TRITON_WARP_REDUCTION(bitor, own | other)
#undef TL2TRITON_WARP_REDUCTION

} // namespace tl
