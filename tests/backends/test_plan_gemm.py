"""`plan_gemm` gives legal plans that suit the shape, and the compiler follows them."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tl2triton
from tl2triton.backends.tile.plan_gemm import ELEMENT_BYTES, gemm_plans
from tl2triton.hardware.target import TARGETS

SIZES = st.one_of(st.integers(1, 300), st.integers(1, 1 << 20), st.integers(1, 512).map(lambda n: 64 * n))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(SIZES, SIZES, SIZES, st.sampled_from(list(ELEMENT_BYTES)), st.sampled_from(list(TARGETS)))
def test_every_plan_is_legal(M, N, K, dtype, arch):
    target, size = TARGETS[arch], ELEMENT_BYTES[dtype]
    plans = gemm_plans(M, N, K, dtype, arch)
    assert tl2triton.plan_gemm(M, N, K, dtype, arch).microseconds == min(plan.microseconds for plan in plans)
    for plan in plans:
        assert plan.stages * (plan.block_M + plan.block_N) * plan.block_K * size <= target.shared_bytes
        assert plan.block_M * plan.block_N <= 128 * plan.threads
        assert plan.block_K * size >= 32
        assert (plan.stages == 1) == (plan.pipeline == "basic")
        if plan.pipeline == "tma":
            assert target.has_tma and N * size % 16 == K * size % 16 == 0


@pytest.mark.parametrize(
    ("N", "K", "arch", "pipeline", "why"),
    [
        (4096, 4096, "sm_90", "tma", "aligned to 16 bytes"),
        (4096, 4100, "sm_90", "cp.async", "not aligned to 16 bytes"),
        (4096, 4096, "sm_80", "cp.async", "sm_80 has no TMA"),
        (4097, 4096, "sm_90", "basic", "not aligned to 4 bytes"),
        (4096, 4096, "gfx942", "basic", "no asynchronous copy"),
    ],
)
def test_the_pipeline_steps_down_where_it_is_illegal(N, K, arch, pipeline, why):
    plan = tl2triton.plan_gemm(4096, N, K, "float16", arch)
    assert plan.pipeline == pipeline
    assert why in plan.reason


def test_a_large_product_gets_the_largest_tile():
    plan = tl2triton.plan_gemm(8192, 8192, 8192, torch.float16, "sm_90")
    assert (plan.block_M, plan.block_N, plan.block_K, plan.threads) == (128, 256, 64, 256)
    assert "tensor cores" in plan.reason


@pytest.mark.parametrize(
    ("shape", "within_a_tenth"),
    [
        ((256, 256, 8192), {(64, 64), (64, 32)}),
        ((4096, 64, 4096), {(64, 64), (16, 64)}),
        ((16, 4096, 4096), {(16, 64), (16, 32), (64, 64), (16, 128)}),
    ],
)
def test_a_long_thin_product_gets_a_tile_that_an_h100_runs_fastest(shape, within_a_tenth):
    plan = tl2triton.plan_gemm(*shape, "float16", "sm_90")
    assert (plan.block_M, plan.block_N) in within_a_tenth
    assert (plan.block_K, plan.stages) == (128, 6)


def test_a_single_step_gets_no_stages_that_it_cannot_fill():
    plan = tl2triton.plan_gemm(128, 128, 128, "float16", "sm_90")
    assert (plan.block_K, plan.stages) == (128, 3)


@pytest.mark.parametrize(("M", "N"), [(16, 8192), (8192, 32), (512, 512), (1024, 1024)])
def test_a_small_or_skinny_product_still_fills_the_device(M, N):
    plan = tl2triton.plan_gemm(M, N, 4096, "float16", "sm_90")
    assert -(-M // plan.block_M) * -(-N // plan.block_N) >= 64


def test_a_smaller_device_gets_larger_tiles():
    tiny = dataclasses.replace(TARGETS["sm_90"], multiprocessors=4)
    few, many = (tl2triton.plan_gemm(512, 512, 4096, "float16", arch) for arch in (tiny, "sm_90"))
    assert few.block_M * few.block_N > many.block_M * many.block_N


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((0, 8, 8), ValueError, "M: expected a positive size, got 0"),
        ((8, 8.0, 8), TypeError, "N: expected an int, got 8.0"),
        ((8, 8, True), TypeError, "K: expected an int, got True"),
        ((8, 8, 8, "int64"), ValueError, "dtype: expected one of .* got 'int64'"),
        ((8, 8, 8, "float16", "sm_13"), ValueError, "unknown architecture 'sm_13'"),
    ],
)
def test_bad_arguments_are_named(args, error, message):
    with pytest.raises(error, match=message):
        tl2triton.plan_gemm(*args)
