"""What a kernel prints."""

import pytest
import torch

import tl2triton
import tl2triton.language as T


def test_a_percent_sign_is_shown_as_written(capfd):
    @T.prim_func
    def main(X: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=1):
            T.print(X[0], msg="kept 50% of rows")
            T.print(msg="100%d")
            T.device_assert(X[0] < 0, "70% full")

    kernel = tl2triton.compile(main)
    with pytest.raises(AssertionError, match="70% full"):
        kernel(torch.ones(1))
    printed = capfd.readouterr().out
    assert "kept 50% of rows" in printed and "100%d" in printed
    assert "100%%d" in kernel.get_kernel_source()
