// What stands before a program's own CUDA C: the names that TileLang's headers would give it, and the helpers of
// the wrappers round its calls.
#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
#ifdef TL2TRITON_STD
// As CUDA's own headers have them under NVRTC.
using int64_t = long long;
using uint64_t = unsigned long long;
#else
using int64_t = long;
using uint64_t = unsigned long;
#endif
using intptr_t = int64_t;
using uintptr_t = uint64_t;
using uint = unsigned;
using ushort = unsigned short;
using uchar = unsigned char;
using int4_t = int4;

namespace std {
using ::int16_t, ::int32_t, ::int64_t, ::int8_t, ::size_t, ::uint16_t, ::uint32_t, ::uint64_t, ::uint8_t, ::uintptr_t;
}

// The headers are Triton's, which may be of CUDA 13 where NVRTC is of 12.
#if __CUDACC_VER_MAJOR__ < 13
#define __NV_SILENCE_DEPRECATION_BEGIN
#define __NV_SILENCE_DEPRECATION_END
struct alignas(16) double4_16a { double x, y, z, w; };
struct alignas(32) double4_32a { double x, y, z, w; };
#endif

#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52

#if defined(TL2TRITON_STD) && __has_include(<cuda/std/type_traits>)
#include <cuda/std/climits>
#include <cuda/std/cstdint>
#include <cuda/std/limits>
#include <cuda/std/type_traits>
#include <cuda/std/utility>
namespace std {
using namespace ::cuda::std;
}
#endif

#define __asm__ asm
#define __volatile__ volatile
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#endif
#define TL_DEVICE __forceinline__ __device__
#define TL_DEVICE_NOINLINE __noinline__ __device__
#define TL_PATCH

#include <math_constants.h>
#if defined(TL2TRITON_FP16) || defined(TL2TRITON_BF16) || defined(TL2TRITON_FP8)
#include <cuda_fp16.h>
using half_t = __half;
TL_DEVICE unsigned __pack_half2(half_t low, half_t high) {
  return __half_as_ushort(low) | unsigned(__half_as_ushort(high)) << 16;
}
#endif
#if defined(TL2TRITON_BF16) || defined(TL2TRITON_FP8)
#include <cuda_bf16.h>
using bfloat16_t = __nv_bfloat16;
TL_DEVICE unsigned __pack_half2(bfloat16_t low, bfloat16_t high) {
  return __bfloat16_as_ushort(low) | unsigned(__bfloat16_as_ushort(high)) << 16;
}
TL_DEVICE unsigned __pack_nv_bfloat162(bfloat16_t low, bfloat16_t high) { return __pack_half2(low, high); }
#endif
#ifdef TL2TRITON_FP8
#include <cuda_fp8.h>
using fp8_e4_t = __nv_fp8_e4m3;
using fp8_e5_t = __nv_fp8_e5m2;
#endif

// A kernel that is written in C is entered as a function, from the kernel that is really launched.
#undef __global__
#undef __launch_bounds__
#undef __cluster_dims__
#undef __grid_constant__
#define __global__ __forceinline__ __device__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__

#include <helpers.cuh>

namespace tl2triton {

template <class T> TL_DEVICE T get(const unsigned char *bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  return value;
}

template <class T> TL_DEVICE void put(unsigned char *bytes, int offset, const T &value) {
  memcpy(bytes + offset, &value, sizeof value);
}

template <class T> constexpr bool is_void = false;
template <> constexpr bool is_void<void> = true;

// What a call gives, as the type that the program states for it. A vector keeps its bits.
template <class R, class F> TL_DEVICE R result(F call) {
  if constexpr (is_void<decltype(call())>) {
    call();
    return R{};
  } else if constexpr (requires { (R)call(); }) {
    return (R)call();
  } else if constexpr (requires { (R)(float)call(); }) {
    return (R)(float)call();
  } else {
    auto value = call();
    static_assert(sizeof value == sizeof(R), "the function's result does not have the size of the call's dtype");
    return get<R>((const unsigned char *)&value);
  }
}

template <class... P> struct Entry {
  TL_DEVICE Entry(void (*kernel)(P...), P... params) { kernel(params...); }
};

// A launch passes bare words, of which the kernel takes as many as it declares.
template <class... P, class... A> TL_DEVICE void enter(void (*kernel)(P...), A... args) {
  static_assert(sizeof...(P) <= sizeof...(A), "the kernel has more parameters than the program has tensors and sizes");
  const long words[] = {(long)args..., 0};
  int next = 0;
  Entry<P...>{kernel, (P)words[next++]...};
}

} // namespace tl2triton

#define TL_CALL_IN(bytes, offset, n)                                                                                   \
  {                                                                                                                    \
    unsigned word;                                                                                                     \
    asm volatile("mov.b32 %0, 0; // TL_CALL_IN " #n " %0" : "=r"(word));                                               \
    tl2triton::put(bytes, offset, word);                                                                               \
  }
#define TL_CALL_OUT(bytes, offset, n)                                                                                  \
  asm volatile("// TL_CALL_OUT " #n " %0" ::"r"(tl2triton::get<unsigned>(bytes + offset)))
