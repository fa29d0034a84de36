"""The passes for speed: each acts where it may, holds back where it may not, and keeps the result."""

import pytest
import torch

import tl2triton.language as T
from tests.rewrites import whole_numbers
from tests.support import check
from tl2triton.runtime.kernel import Kernel


def decisions(kernel):
    return "; ".join(note.decision for note in kernel.lowered("sm_90").notes)


def device_code(kernel):
    return kernel.get_kernel_source(target="sm_90")


def product(M, N, K, steps=None, bias=False, counted=False):
    @T.prim_func
    def main(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((K, N), "float16"),
        C: T.Tensor((M, N), "float32"),
        Count: T.Tensor((1,), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, 32), T.ceildiv(M, 32), threads=128) as (bx, by):
            a, b = T.alloc_shared((32, 16), "float16"), T.alloc_shared((16, 32), "float16")
            acc = T.alloc_fragment((32, 32), "float32")
            T.clear(acc)
            for k in T.Pipelined(steps or T.ceildiv(K, 16), num_stages=2):
                T.copy(A[by * 32, k * 16], a)
                T.copy(B[k * 16, bx * 32], b)
                T.gemm(a, b, acc)
                if bias:
                    for i, j in T.Parallel(32, 32):
                        acc[i, j] += 1
            T.copy(acc, C[by * 32, bx * 32])
            if counted:
                for i in T.Parallel(1):
                    T.atomic_add(Count[i], 1)

    half = (whole_numbers(*shape, dtype=torch.half) for shape in ((M, K), (K, N)))
    return main, *half, torch.zeros(M, N), torch.zeros(1)


@pytest.mark.parametrize(
    "changes,fused",
    [({"K": 64}, True), ({"K": 40}, True), ({"K": 64, "steps": 3}, False), ({"K": 64, "bias": True}, False)],
    ids=["even", "zeros past the end", "data past the end", "more than a sum"],
)
def test_steps_are_fused_only_where_that_adds_nothing(changes, fused):
    kernel = check(*product(32, 32, **changes), compiles=False, fuse_steps=2)
    assert ("2 steps fused" in decisions(kernel)) == fused


@pytest.mark.parametrize("M,N,counted,merged", [(64, 64, False, 4), (70, 90, False, 4), (64, 64, True, 0)])
def test_blocks_are_merged_unless_their_number_shows(M, N, counted, merged):
    kernel = check(*product(M, N, 32, counted=counted), compiles=False, merge_blocks=4)
    assert ("merged" in decisions(kernel)) == (f"{merged} neighbouring" in decisions(kernel)) == bool(merged)


@pytest.mark.parametrize("size,merged", [(4096, True), (1024, False)])
def test_the_planner_merges_blocks_only_while_they_fill_the_device(example, size, merged):
    chosen = decisions(example("gemm").gemm(size, size, size))
    assert ("merged" in chosen) == ("loops over blocks" in chosen) == merged and "2 steps fused" in chosen


def test_a_literal_schedule_is_obeyed(example):
    written = example("gemm").gemm(4096, 4096, 4096, stages=2)
    chosen = decisions(Kernel(written.prim_func, options={"schedule": "literal"}))
    assert "4 warps" in chosen and "2 stages" in chosen and "merged" not in chosen and "fused" not in chosen


def test_a_persistent_program_runs_every_block():
    kernel = check(*product(96, 96, 48), persistent=True)
    assert "flatten=True" in device_code(kernel)


@pytest.mark.parametrize("seq", [40, 200])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_its_last_product_one_step_late(example, seq, causal):
    attention = example("attention")
    written = attention.attention(1, seq, 1, 16, causal, block_M=64, block_N=64, threads=128)
    kernel = Kernel(written.prim_func, written.out_idx, pass_configs=written.pass_configs, options={"overlap": True})
    kernel = check(kernel, *attention.inputs(1, seq, 1, 16, "cpu"), rtol=2e-3, atol=2e-3, compiles=False)
    if seq > 64:
        assert "one step late" in decisions(kernel) and "only in some steps" in decisions(kernel)
        assert "1.0 / total" in device_code(kernel)


def test_a_mask_in_the_accumulator_keeps_the_nan_of_a_product():
    @T.prim_func
    def main(A: T.Tensor((16, 16), "float16"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            a, s = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            T.copy(A, a)
            for i, j in T.Parallel(16, 16):
                s[i, j] = T.if_then_else(j <= i, 0, -T.infinity("float32"))
            T.gemm(a, a, s, transpose_B=True)
            T.copy(s, C)

    a, c = whole_numbers(16, 16, dtype=torch.half), torch.zeros(16, 16)
    a[3, 0] = torch.nan
    assert "tl.dot(a, tl.trans(a))" in device_code(check(main, a, c, compiles=False))
    assert c[0, 3].isnan() and c[0, 4] == -torch.inf


def test_packed_weights_are_interleaved_and_converted_by_addition(example):
    build = example("gemm_w4a16").gemm_w4a16(128, 128, 512).build("sm_90")
    assert "tl.interleave" in build.source and "I2F" not in build.sass


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_every_int8_converts_exactly_beside_a_product(dtype):
    @T.prim_func
    def main(W: T.Tensor((16, 32), "int8"), Eye: T.Tensor((16, 16), dtype), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            w, eye = T.alloc_fragment((16, 16), dtype), T.alloc_shared((16, 16), dtype)
            acc = T.alloc_fragment((16, 16), "float32")
            T.clear(acc)
            for k in T.Pipelined(2):
                T.copy(W[0, k * 16], w)
                T.copy(Eye, eye)
                T.gemm(w, eye, acc)
            T.copy(acc, C)

    every = torch.arange(-128, 128).to(torch.int8).view(16, 16)
    weights, c = torch.cat([every, torch.zeros_like(every)], 1), torch.zeros(16, 16)
    kernel = check(main, weights, torch.eye(16, dtype=getattr(torch, dtype)), c, compiles=False)
    assert "bitcast=True" in device_code(kernel) and torch.equal(c, every.float())


def test_short_rows_stay_in_few_threads(example):
    kernel = check(example("topk_gating").topk_gating(70, 128, 3), torch.randn(70, 128), compiles=False)
    assert "runs of 16" in decisions(kernel) and kernel.build("sm_90").sass.count("SHFL") < 32


@pytest.mark.parametrize("statements,unrolled", [(1, True), (12, False)])
def test_unrolling_stops_at_a_budget(statements, unrolled):
    @T.macro
    def mix(X, held, total, e, salt):
        total[0] = total[0] * 3 + (held[e] ^ X[(total[0] + salt) % 64])

    def mixes(*args):
        for salt in range(statements):
            mix(*args, salt)

    @T.prim_func
    def main(X: T.Tensor((64,), "uint32"), Y: T.Tensor((2,), "uint32")):
        with T.Kernel(1, threads=2):
            t = T.get_thread_binding()
            held, total = T.alloc_local((32,), "uint32"), T.alloc_local((1,), "uint32")
            for e in T.vectorized(32):
                held[e] = X[t * 32 + e]
            for e in T.unroll(32):
                mixes(X, held, total, e)
            Y[t] = total[0]

    x = torch.randint(0, 1000, (64,)).to(torch.uint32)
    kernel = check(main, x, torch.zeros(2, dtype=torch.uint32), compiles=False)
    assert ("not unrolled" in decisions(kernel)) != unrolled
    assert ("take(" in device_code(kernel)) == unrolled


def test_the_added_product_is_the_fused_one():
    @T.prim_func
    def main(X: T.Tensor((4, 32), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1):
            y = T.alloc_fragment((32,), "float32")
            for i in T.Parallel(32):
                y[i] = X[0, i] * X[1, i]
                y[i] += X[2, i] * X[3, i]
            T.copy(y, Y)

    assert ", y)" in device_code(check(main, torch.randn(4, 32), torch.zeros(32))).partition("tl.fma(")[2]
