"""Conversions, atomics and functions for which Triton's own forms give other results than CUDA's."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import tl2triton.language as T
from tests.backends.triton_faults.support import blank, check_compiled, run, source
from tl2triton.ir import ops
from tl2triton.language.maths import apply

SPECIAL = [0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 1e-40, -1e-45, 0.5, -2, 3, -3, 3e38, -16777215, 1.0000001]


def each(function, x, result="float32", **options):
    """Applies a function to the rows of x."""
    count, n = x.shape

    @T.prim_func
    def main(X: T.Tensor((count, n), x.dtype), Y: T.Tensor((n,), result)):
        with T.Kernel(n // 256, threads=256) as b:
            i = b * 256 + T.get_thread_binding()
            Y[i] = function(*[X[k, i] for k in range(count)])

    return run(main, x, blank(n, dtype=getattr(torch, result)), **options)[1]


@pytest.mark.parametrize(
    "result,target", [("float8_e5m2", "sm_80"), ("float8_e5m2", "sm_89"), ("float8_e4m3fn", "sm_89")]
)
def test_fp8_is_rounded_once_to_the_nearest_even_and_saturates(result, target):
    ties = torch.arange(0, 65536, 64).to(torch.uint16).view(torch.float16).float()
    x = torch.cat([ties, ties * 1.0000002, ties * 0.9999999, ties * 1e9])
    largest = torch.finfo(getattr(torch, result)).max
    want = x.numpy().clip(-largest, largest).astype(getattr(ml_dtypes, result)).astype(np.float32)
    got = each(lambda a: a, x[None], result, target=target).float().numpy()
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[want == 0].all()


def test_sm_90_converts_to_fp8_by_its_instruction():
    @T.prim_func
    def main(X: T.Tensor((8,), "float32"), Y: T.Tensor((8,), "float8_e5m2")):
        with T.Kernel(1):
            T.copy(X, Y)

    assert "to_e5m2" not in source(main)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("atomic", [T.atomic_max, T.atomic_min])
def test_an_atomic_extreme_skips_nan(atomic, dtype):
    @T.prim_func
    def main(
        X: T.Tensor((64,), dtype), Top: T.Tensor((64,), dtype), Old: T.Tensor((64,), dtype), All: T.Tensor((2,), dtype)
    ):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            Old[t] = atomic(Top[t], X[t], return_prev=True)
            atomic(All[t % 2], X[t // 2])
            if t == 0:
                atomic(All[0], X[0])

    values = torch.tensor([math.nan, -math.nan, 2, -3, 5, -7, math.inf, -math.inf], dtype=getattr(torch, dtype))
    check_compiled(
        main, values.repeat_interleave(8), values.repeat(8), blank(64, dtype=values.dtype), values[:2].clone()
    )


def units_in_the_last_place(name, x):
    """The largest error of a function."""
    got = each(lambda *args: apply(name, *args), torch.from_numpy(x)).numpy()
    with np.errstate(all="ignore"):
        exact = ops.FUNCTIONS[name].reference(*x.astype(np.float64))
        rounded = exact.astype(np.float32)
        assert (np.signbit(got) == np.signbit(rounded))[rounded == 0].all()
        same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
        return np.where(same, 0, np.abs(got - exact) / np.spacing(np.abs(rounded))).max()


def test_pow_is_as_precise_as_cudas_over_its_whole_range():
    random = np.random.default_rng(0)
    x = np.concatenate(
        [random.uniform(0.6, 1.6, 2048), random.uniform(0.999, 1.001, 1024), 2 ** random.uniform(-149, 128, 1024)]
    )
    y = random.uniform(-152, 127, len(x)) / np.log2(x)
    specials = np.repeat(SPECIAL, 16), np.tile(SPECIAL, 16)
    assert units_in_the_last_place("pow", np.concatenate([(x, y), specials], axis=1, dtype=np.float32)) <= 4


CUDA_ERRORS = {
    **dict.fromkeys(("sqrt", "divide", "fmod", "floor"), 0.5),
    **dict.fromkeys(("log", "log2"), 1.5),
    **dict.fromkeys(("exp", "exp2", "rsqrt", "sin", "cos", "tanh", "erf"), 2.5),
}
"""The bounds in CUDA's programming guide count from the rounded result, which is half a unit from the exact one."""


@pytest.mark.parametrize("name", CUDA_ERRORS)
def test_a_function_is_as_precise_as_cudas_and_keeps_subnormals(name):
    random = np.random.default_rng(0)
    anything = random.integers(0, 2**32, 256, dtype=np.uint32).view(np.float32)
    x = np.concatenate([anything, random.uniform(-140, 100, 240).astype(np.float32), np.float32(SPECIAL)])
    assert (
        units_in_the_last_place(name, np.stack([x, random.permutation(x)][: ops.FUNCTIONS[name].arity]))
        <= CUDA_ERRORS[name]
    )


def test_round_with_no_mode_takes_ties_to_even():
    x = torch.arange(-128, 128) / 4
    assert torch.equal(each(lambda a: T.round(a, None), x[None]), x.round())


def test_operands_may_be_given_by_name():
    x = torch.arange(768.0).view(3, 256) % 7
    got = each(lambda a, b, c: T.fma2(z=c, x=a, y=T.max2(x=b, y=3)), x)
    assert torch.equal(got, x[0] * x[1].clamp(min=3) + x[2])
