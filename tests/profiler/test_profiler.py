"""Checking and timing a kernel on generated inputs."""

import os
import time

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE
from tl2triton.profiler import KernelParam, TensorSupplyType, do_bench, get_tensor_supply, timers, torch_assert_close


def doubling(size=16):
    @T.prim_func
    def double(X: T.Tensor((size,), "float32"), Y: T.Tensor((size,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(16):
                Y[i] = X[i] * 2

    return tl2triton.compile(double, out_idx=[1])


def test_profiler_tells_a_right_reference_from_a_wrong_one():
    profiler = doubling().get_profiler(TensorSupplyType.Randn)
    profiler.assert_allclose(lambda x: x * 2)
    profiler.assert_consistent(2)
    with pytest.raises(AssertionError, match="mismatched"):
        profiler.assert_allclose(lambda x: x * 3)
    with pytest.raises(AssertionError, match="returns 1 tensors, and the reference 2"):
        profiler.assert_allclose(lambda x: (x, x))
    assert profiler.do_bench(n_warmup=1, n_repeat=2) > 0


def test_dynamic_sizes_must_be_given():
    profiler = doubling(T.dynamic("n")).get_profiler()
    with pytest.raises(ValueError, match="X.*dynamic"):
        profiler.run_once()
    assert profiler.do_bench(n_warmup=1, n_repeat=1, dynamic_symbolic_constraints={"n": 16}) > 0


@pytest.mark.parametrize("kind", TensorSupplyType)
@pytest.mark.parametrize("name", ["float16", "int8", "uint8", "bool", "float8_e4m3fn"])
def test_supplied_tensors_suit_their_parameter(kind, name):
    tensor = get_tensor_supply(kind)(KernelParam(T.dtype(name), [3, 5]))
    assert (tensor.shape, tensor.dtype, tensor.device.type) == ((3, 5), getattr(torch, name), str(DEVICE))
    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        assert tensor.float().eq(kind is TensorSupplyType.One).all()


def test_a_share_of_the_elements_may_differ():
    a, b = torch.zeros(10, 10), torch.zeros(10, 10)
    b[3, 4] = 1
    assert torch_assert_close(a, b, max_mismatched_ratio=0.01)
    with pytest.raises(AssertionError, match=r"1 of 100 .* \(3, 4\)"):
        torch_assert_close(a, b)
    with pytest.raises(AssertionError, match="dtype"):
        torch_assert_close(a, a.half())


def test_do_bench_gives_milliseconds():
    low, high = do_bench(lambda: time.sleep(0.003), warmup=1, rep=15, quantiles=[0.1, 0.9], device="cpu")
    assert 3 <= low <= high < 3000
    with pytest.raises(ValueError, match="backend"):
        do_bench(print, backend="sundial")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["event", "cupti", "cudagraph", "wall"])
def test_every_backend_sees_more_work_as_slower(backend):
    small, large = torch.ones(1 << 10, device="cuda"), torch.ones(1 << 28, device="cuda")
    quick, slow = (do_bench(tensor.neg_, _n_warmup=2, _n_repeat=5, backend=backend) for tensor in (small, large))
    assert 0 < quick < slow


def test_each_timer_is_a_function_of_its_own(capfd):
    calls = []
    low, high = timers.bench_with_wall(lambda: time.sleep(0.002), 3, [0, 1], synchronize=lambda: calls.append(0))
    assert 2 <= low <= high and len(calls) == 6
    ones = torch.ones(1 << 18, device=DEVICE)
    assert timers.bench_with_cuda_events(ones.sum, ones, 2, None, "min", None) > 0
    with timers.suppress_stdout_stderr():
        os.write(2, b"hidden")
        print("hidden")
    os.write(2, b"shown")
    assert tuple(capfd.readouterr()) == ("", "shown")
    with pytest.raises(ValueError, match="quantiles"):
        do_bench(calls.clear, quantiles=[1.5])
    assert calls
