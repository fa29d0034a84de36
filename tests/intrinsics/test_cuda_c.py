"""Calls into CUDA C, and kernels that are written in it."""

import ast
import re
from random import Random

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests import support
from tests.backends import gluon
from tests.fuzz.calls import judge_with_calls
from tests.fuzz.campaign import GENERATORS
from tests.rewrites import whole_numbers
from tl2triton.compat import nvrtc
from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.export.translate import translate

pytest.importorskip("cuda.bindings")


def run(program, *args, **settings):
    """Changes the arguments in place, and gives the kernel."""
    with gluon.on_device():
        kernel, given = tl2triton.compile(program, **settings), [arg.to(support.DEVICE, copy=True) for arg in args]
        kernel(*given)
    for arg, changed in zip(args, given, strict=True):
        arg.copy_(changed)
    return kernel


def applied(source, name, dtype="int32", result=None):
    @T.prim_func
    def main(X: T.Tensor((200,), dtype), Y: T.Tensor((200,), result or dtype)):
        with T.Kernel(2, threads=64) as block:
            T.import_source(source)
            for i in T.Parallel(100):
                Y[block * 100 + i] = T.call_extern(result or dtype, name, X[block * 100 + i])

    return main


def collatz(n):
    return 0 if n <= 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)


FUNCTIONS = {
    "a loop and inline PTX": (
        """TL_DEVICE int f(int n) {
          int count = 0, twice;
          for (; n > 1; ++count) n = n & 1 ? 3 * n + 1 : n / 2;
          asm("{ .reg .b32 t; add.s32 t, %1, %1; mov.b32 %0, t; } // a \\" and a \\\\" : "=r"(twice) : "r"(count));
          return twice;
        }""",
        "f",
        lambda n: 2 * collatz(n),
    ),
    "a template": (
        "namespace a { template <int k, class T> __device__ T f(T x) { return x * k; } }",
        "a::f<3>",
        lambda n: 3 * n,
    ),
    "a table and a call that stays one": (
        """__device__ const int table[4] = {7, 1, 8, 2};
        __noinline__ __device__ int inner(int n) { return n > 9 ? table[n & 3] : -n; }
        __noinline__ __device__ int outer(int n) { return inner(n) + inner(n + 1); }""",
        "outer",
        lambda n: sum((7, 1, 8, 2)[k & 3] if k > 9 else -k for k in (n, n + 1)),
    ),
    "its own version of a known name": ("__device__ int ldexp(int n) { return n + 5; } \\", "ldexp", lambda n: n + 5),
    "a file from another editor": (
        "\ufeff#define K 4\r\n__device__ int f(int n) { return n * K; } // é",
        "f",
        lambda n: 4 * n,
    ),
}


@pytest.mark.parametrize("case", FUNCTIONS)
def test_a_function_of_values(case):
    source, name, expected = FUNCTIONS[case]
    x, y = torch.arange(200, dtype=torch.int32), torch.zeros(200, dtype=torch.int32)
    run(applied(source.removesuffix(" \\") + " // \\" * source.endswith("\\"), name), x, y)
    assert y.tolist() == list(map(expected, range(200)))


@pytest.mark.parametrize(
    ("dtype", "result"), [("bfloat16", "float16"), ("int8", "int64"), ("float64", "bool"), ("float8_e4m3fn", "float32")]
)
def test_a_result_is_converted_to_the_stated_type(dtype, result):
    x, y = whole_numbers(200, dtype=getattr(torch, dtype)), torch.zeros(200, dtype=getattr(torch, result))
    run(applied("template <class T> __device__ T same(T x) { return x; }", "same", dtype, result), x, y)
    support.assert_same(y, x.double().to(y.dtype))


def test_local_arrays_and_variables_are_passed_by_their_addresses():
    source = """
    template <class T> __device__ void widen(const uint8_t *bytes, T *out, int count) {
      uint word = *(const uint *)bytes;
      for (int i = 0; i < count; ++i) out[i] = T(float(word >> 8 * i & 255));
    }
    __device__ void swap_ends(half_t *a, half_t *b, int &calls) { half_t t = a[-1]; a[-1] = *b; *b = t; ++calls; }
    """

    @T.prim_func
    def main(X: T.Tensor((32, 8), "uint8"), Y: T.Tensor((32, 9), "float16")):
        with T.Kernel(1, threads=32, prelude=source):
            t, calls = T.get_thread_binding(), T.alloc_var("int32", init=10)
            packed, wide = T.alloc_local(8, "uint8"), T.alloc_local((2, 4), "float16")
            T.copy(X[t, :], packed)
            for i in T.unroll(2):
                T.call_extern("handle", "widen", T.address_of(packed[4 * i]), T.access_ptr(wide[i, 0], "w"), 4)
            if t % 2 == 0:
                T.call_extern("void", "swap_ends", T.address_of(wide[0, 1]), T.address_of(wide[1, t % 4]), calls)
            for i in T.serial(8):
                Y[t, i] = wide[i // 4, i % 4]
            Y[t, 8] = calls

    x, y = torch.randint(256, (32, 8), dtype=torch.uint8), torch.zeros(32, 9, dtype=torch.half)
    run(main, x, y)
    expected = torch.cat([x, torch.full((32, 1), 10)], 1)
    for t in range(0, 32, 2):
        expected[t, [0, 4 + t % 4, 8]] = torch.stack([expected[t, 4 + t % 4], expected[t, 0], torch.tensor(11)])
    support.assert_same(y, expected.half())


def test_threads_meet_round_a_call_that_is_given_shared_memory():
    source = """
    __device__ void mirror(const float *from, float *to, int n) { to[n - 1 - threadIdx.x] = from[threadIdx.x] + 1; }
    __device__ void publish(float *to, float4 value) { *(float4 *)to = value; }
    """

    @T.prim_func
    def main(X: T.Tensor((128,), "float32"), Y: T.Tensor((2, 128), "float32")):
        with T.Kernel(1, threads=128):
            t, first, second = T.get_thread_binding(), T.alloc_shared(128, "float32"), T.alloc_shared((2, 64), "int32")
            T.copy(X, first)
            values = T.view(second, (128,), "float32")
            T.call_extern("handle", "mirror", first.data, T.address_of(values[0]), 128)
            T.copy(values, Y[0, :])
            if t < 32:
                T.call_extern("handle", "publish", T.address_of(Y[1, 4 * t]), first[4 * t : 4 * t + 4])
            T.import_source(source)

    x, y = whole_numbers(128), torch.zeros(2, 128)
    kernel = run(main, x, y)
    support.assert_same(y, torch.stack([x.flip(0) + 1, x]))
    assert kernel.written == [1]


def test_calls_share_the_sources_variables_and_may_use_the_warp():
    source = """
    __shared__ int sums[2];
    TL_DEVICE void gather(int x) { int sum = tl::warp_reduce_sum(x); if (threadIdx.x == 0) sums[threadIdx.y] = sum; }
    TL_DEVICE int total() { __syncthreads(); return sums[0] + sums[1] + 1000 * (blockIdx.y + gridDim.y); }
    """

    @T.prim_func
    def main(X: T.Tensor((2, 64), "int32"), Y: T.Tensor((2, 64), "int32")):
        with T.Kernel(1, 2, threads=(32, 2), prelude=source) as (_, row):
            t = T.get_thread_binding(0) + 32 * T.get_thread_binding(1)
            T.call_extern("void", "gather", X[row, t])
            Y[row, t] = T.call_extern("int32", "total")

    x, y = whole_numbers(2, 64, dtype=torch.int32), torch.zeros(2, 64, dtype=torch.int32)
    run(main, x, y)
    support.assert_same(y, (x.sum(1, keepdim=True) + torch.tensor([[2000], [3000]])).int().expand(2, 64))


def test_only_the_chosen_arm_of_a_conditional_makes_its_call():
    @T.prim_func
    def main(Count: T.Tensor((1,), "int32"), Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            Y[t] = T.if_then_else(t < 5, T.call_extern("int32", "AtomicAddRet", Count.data, 2) % 2 + 1, 0)

    count, y = torch.zeros(1, dtype=torch.int32), torch.zeros(32, dtype=torch.int32)
    run(main, count, y)
    assert (count.item(), y.sum().item()) == (10, 5)


def test_a_call_beside_a_product_leaves_it_its_producer():
    @T.prim_func
    def main(A: T.Tensor((64, 128), "float16"), B: T.Tensor((64, 128), "int8"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128, prelude="TL_DEVICE half_t twice(int8_t x) { return __int2half_rn(2 * x); }"):
            a, b, wide = (T.alloc_shared((64, 64), dtype) for dtype in ("float16", "int8", "float16"))
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(B[0, k * 64], b)
                for i, j in T.Parallel(64, 64):
                    wide[i, j] = T.call_pure_extern("float16", "twice", b[i, j])
                T.gemm(a, wide, c, transpose_B=True)
            T.copy(c, C)

    a, b, c = whole_numbers(64, 128).half(), whole_numbers(64, 128, dtype=torch.int8), torch.zeros(64, 64)
    kernel = run(main, a, b, c)
    support.assert_same(c, a.float() @ (2 * b.float()).T)
    assert {"tma", "wgmma"} <= kernel.build("sm_90").instructions


def test_a_header_and_a_macro_come_from_the_flags(tmp_path):
    (tmp_path / "scale.h").write_text("#include <cstdint>\n__device__ int32_t scale(int32_t x) { return x * T; }")
    x, y = torch.arange(200, dtype=torch.int32), torch.zeros(200, dtype=torch.int32)
    run(applied('#include "scale.h"', "scale"), x, y, compile_flags=["-I", str(tmp_path), "-DT=7"])
    support.assert_same(y, 7 * x)


def test_the_standard_headers_and_cudas_own_are_there():
    source = """
    #include <cfloat>
    #include <cooperative_groups.h>
    #include <type_traits>
    template <class T> __device__ T most(T x) {
      static_assert(std::is_same_v<T, int64_t> && FLT_MAX == std::numeric_limits<float>::max());
      return x + INT_MAX + cooperative_groups::this_thread_block().size();
    }
    """
    x, y = torch.arange(200), torch.zeros(200, dtype=torch.int64)
    run(applied(source, "most", "int64"), x, y)
    support.assert_same(y, x + 2**31 - 1 + 64)


def test_a_header_that_a_flag_includes_is_read_anew(tmp_path):
    x, y = torch.arange(200, dtype=torch.int32), torch.zeros(200, dtype=torch.int32)
    for factor in (3, 5):
        (path := tmp_path / "a b.h").write_text(f"TL_DEVICE int scale(int x) {{ return x * {factor}; }}")
        run(applied("", "scale"), x, y, compile_flags=["-include", f"'{path}'"])
        support.assert_same(y, factor * x)


def test_a_fragment_with_a_layout_is_passed_as_its_registers():
    @T.prim_func
    def main(X: T.Tensor((4, 64), "int32")):
        with T.Kernel(1, threads=64, prelude="TL_DEVICE void add(int *to, int *x) { to[0] += x[0]; to[1] += x[1]; }"):
            part = T.alloc_fragment((4, 64), "int32")
            T.annotate_layout({part: T.Fragment((4, 64), lambda i, j: (j, i))})
            T.copy(X, part)
            T.call_extern("handle", "add", T.access_ptr(part, "rw", offset=2), part.data)
            T.copy(part, X)

    x = whole_numbers(4, 64, dtype=torch.int32)
    run(main, y := x.clone())
    support.assert_same(y, torch.cat([x[:2], x[2:] + x[:2]]))


@pytest.mark.parametrize("number", ["1 + group", "1 + threadIdx.x / 128", "group ? 1 : 2"])
def test_the_compilers_barriers_keep_clear_of_those_in_c(number):
    source = f'TL_DEVICE void meet(int group) {{ asm volatile("bar.sync %0, 128;" :: "r"({number})); }}'

    @T.prim_func
    def main(X: T.Tensor((2, 128), "float32")):
        with T.Kernel(1, threads=256, prelude=source):
            thread, row = T.get_thread_binding(), T.alloc_shared((128,), "float32")
            T.call_extern("handle", "meet", thread // 128)
            if thread < 128:
                row[thread] = X[0, thread]
                X[1, thread] = row[127 - thread]

    code = run(main, x := whole_numbers(2, 128)).build("sm_90").source
    support.assert_same(x[1], x[0].flip(0))
    assert re.findall(r"barrier\w*\(\D*(\d)\D.*128", code) == ["3"]


KERNEL = """
extern "C" __global__ void __launch_bounds__(96) shift(const float *__restrict__ from, float *to, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  to[i] = from[(i + 1) % n];
}
"""


def source_kernel(source, name="shift"):
    n = T.dynamic("n")

    @T.prim_func
    def main(Y: T.Tensor((n,), "float32"), X: T.Tensor((n,), "float32")):
        T.CUDASourceCodeKernel(T.ceildiv(n, 96), threads=96, source_code_or_path=source, entry_name=name)

    return main


def test_a_kernel_in_c_takes_the_tensors_by_name_and_then_their_sizes(tmp_path):
    (path := tmp_path / "shift.cu").write_text(KERNEL, "utf-8-sig", newline="\r\n")
    x, y = torch.arange(200.0), torch.zeros(200)
    run(source_kernel(path), y, x)
    support.assert_same(y, x.roll(-1))
    with pytest.raises(CompileError, match="no kernel 'move'.*: shift"):
        source_kernel(KERNEL, "move")
    with pytest.raises(CompileError, match="cannot read the CUDA source 'absent.cu'"):
        source_kernel("absent.cu")


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("\n__device__ int f(int x) { return x + y; }", "f", r'(?s)source 1\(2\).*"y" is undefined.*T\.import_source'),
        ("", "absent", r'(?s)"absent" is undefined.*T\.call_extern'),
        ("__device__ int f(int *x) { return *x; }", "f", r"(?s)incompatible with parameter.*T\.call_extern"),
        ('__device__ int f(int x) { asm("nop %0;" : "+r"(x)); return x; }', "f", r"(?s)nop.*T\.call_extern"),
        ("__device__ int f(int n) { return n < 2 ? 1 : f(n - 1) * f(n - 2) + 1; }", "f", "calls itself"),
        ("extern __shared__ int all[]; __device__ int f(int n) { return all[n]; }", "f", "extern __shared__"),
        ("", "f(); g", "expected the name of a C function"),
    ],
)
def test_a_fault_in_the_c_is_reported_at_the_programs_line(source, name, message):
    with pytest.raises(CompileError, match=message) as caught:
        tl2triton.compile(applied(source, name)).build("sm_90")
    assert caught.value.loc.file == __file__


@pytest.mark.parametrize("target", ["portable", "gfx942", "sm_75"])
def test_other_devices_refuse_the_call_at_its_line(target):
    kernel = tl2triton.compile(applied(*FUNCTIONS["a template"][:2]))
    with pytest.raises(UnsupportedError, match=r"(?s)a::f<3> is CUDA C.*T\.call_extern"):
        kernel.get_kernel_source(target=target)


def test_a_translated_module_holds_the_ptx_and_imports_no_compiler():
    module = translate([tl2triton.compile(applied(*FUNCTIONS["a loop and inline PTX"][:2]))], "sm_80", fit=True)
    nodes = [node for node in ast.walk(ast.parse(module)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {getattr(node, "module", node.names[0].name).split(".")[0] for node in nodes} == {"torch", "triton"}
    assert "add.s32 t," in module


def test_a_function_that_only_prefetches_runs_on_any_device():
    source = """__device__ int warm(const void *p) { // Nothing else.
      asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(p)) : "memory"); return 0; }"""

    @T.prim_func
    def main(X: T.Tensor((6, 32), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32, prelude=source):
            t, total = T.get_thread_binding(), T.alloc_var("float32", init=0)
            T.prefetch_l1(X[0, t])
            for row in T.serial(6):
                if t == 0:
                    T.call_extern("int32", "warm", T.address_of(X[row + 1, 0]))
                total += X[row, t]
            Y[t] = total

    support.check(main, whole_numbers(6, 32), out_idx=[1], backend="triton")
    kernel = gluon.check(main, whole_numbers(6, 32), out_idx=[1])
    assert gluon.calls(kernel, "prefetch_global_L1") and gluon.calls(kernel, "prefetch_global_L2_if")


def test_tilelangs_own_helper_compiles_a_whole_source():
    ptx = nvrtc.compile_cuda(KERNEL.replace("96", "THREADS"), arch="sm_80", options="-O3 -DTHREADS=64").decode()
    assert ".entry shift" in ptx and ".maxntid 64" in ptx
    with pytest.raises(RuntimeError, match="THREADS"):
        nvrtc.compile_cuda(KERNEL.replace("96", "THREADS"), arch=80)


def test_threads_that_go_their_own_ways_fill_a_queue_in_shared_memory():
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=64, prelude="TL_DEVICE void push(int *q, int *n, int x) { q[atomicAdd(n, 1)] = x; }"):
            t, queue, count = T.get_thread_binding(), T.alloc_shared(512, "int32"), T.alloc_shared(1, "int32")
            total = T.alloc_var("int32", init=0)
            count[0] = 0
            for _ in T.serial(X[t]):
                T.call_extern("handle", "push", queue.data, count.data, t)
            for i in T.serial(count[0]):
                total += queue[i]
            Y[0] = total

    x, y = torch.randint(8, (64,), dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    run(main, x, y)
    assert y.item() == (x * torch.arange(64)).sum()


@pytest.mark.parametrize(("family", "seed"), [("general", 1), ("streams", 103), ("products", 3), ("roles", 4)])
def test_calls_leave_a_random_programs_result_as_it_was(family, seed):
    assert judge_with_calls(GENERATORS[family](Random(seed)), Random(seed)) == "right"
