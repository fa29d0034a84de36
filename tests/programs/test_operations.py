"""Every row of the table of maths functions, as generated code, against its NumPy reference."""

import numpy as np
import pytest
import torch

import tl2triton.language as T
from tests.support import check
from tl2triton.ir import ops
from tl2triton.language.maths import apply


@pytest.mark.parametrize(
    "dtype,prefix,tolerance",
    [("float32", "", 1e-5), ("float32", "fast_", 1e-4), ("float16", "", 2e-3), ("float64", "", 1e-6)],
)
def test_each_function_matches_its_reference(dtype, prefix, tolerance):
    def store_all(X, Y, i):
        for position, (name, row) in enumerate(ops.FUNCTIONS.items()):
            Y[position, i] = apply(prefix + name, *(X[operand, i] for operand in range(row.arity)))

    @T.prim_func
    def main(X: T.Tensor((3, 8), dtype), Y: T.Tensor((len(ops.FUNCTIONS), 8), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(8):
                store_all(X, Y, i)

    x = torch.tensor([0.125, 0.3, 0.5, 0.75, 1.25, 2.5, -0.5, -1.75], dtype=getattr(torch, dtype))
    x, y = torch.stack([x, x.roll(1), x.roll(2)]), x.new_zeros(len(ops.FUNCTIONS), 8)
    check(main, x, y, rtol=tolerance, atol=tolerance)
    with np.errstate(all="ignore"):
        for got, (name, row) in zip(y, ops.FUNCTIONS.items(), strict=True):
            expected = row.reference(*x.double().numpy()[: row.arity])
            np.testing.assert_allclose(got.double(), expected, rtol=tolerance, atol=tolerance, err_msg=name)
