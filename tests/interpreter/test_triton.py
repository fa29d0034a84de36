"""Hand-written Triton kernels give on the CPU what they give on a GPU."""

import threading

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.runtime_programs import scale
from tl2triton import UnsupportedError
from tl2triton.codegen.helpers import afresh
from tl2triton.interpreter import triton as interpreter
from tl2triton.interpreter.triton import interpret
from tl2triton.runtime.kernel import Kernel

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@triton.jit
def each(x, out, function: tl.constexpr, size: tl.constexpr):
    i = tl.arange(0, size)
    tl.store(out + i, function(tl.load(x + i)))


def apply(function, x, dtype=None):
    out = torch.empty(x.shape, dtype=dtype or x.dtype)
    interpret(each, (1,), x, out, function, x.numel())
    return out


def same(a, b):
    torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def identity(x):
    return x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_conversions_round_to_nearest_even(dtype):
    x = torch.randn(4096) * torch.logspace(-4, 1.5, 4096)
    same(apply(identity, x, dtype), x.to(dtype))
    same(apply(identity, x.to(dtype), torch.float32), x.to(dtype))


def test_fp8_saturates():
    x = torch.tensor([1e6, -float("inf"), float("nan"), 1.97])
    same(apply(identity, x, torch.float8_e4m3fn), torch.tensor([448, -448, float("nan"), 2]))


def test_bf16_arithmetic_and_constants():
    @triton.jit
    def formula(x):
        return tl.where(x > 0.5, -x * 3.0 + x, tl.full(x.shape, 1.5, tl.bfloat16))

    x = torch.randn(64).bfloat16()
    same(apply(formula, x), torch.where(x > 0.5, -x * 3.0 + x, 1.5))


@pytest.mark.parametrize(
    ("dtype", "out"), [(torch.bfloat16, torch.float32), (torch.float8_e4m3fn, torch.float32), (torch.int8, torch.int32)]
)
def test_dot(dtype, out):
    @triton.jit
    def square(x):
        matrix = tl.reshape(x, (32, 32))
        return tl.reshape(tl.dot(matrix, matrix), (1024,))

    x = torch.randint(-8, 8, (32, 32)).to(dtype)
    same(apply(square, x, out), x.double() @ x.double())


def test_libdevice():
    @triton.jit
    def maths(x):
        return tanh(x) + libdevice.pow(tl.abs(x), 1.5) + libdevice.fast_sinf(x)

    @triton.jit
    def bits(x):
        return libdevice.popc(x) * 100 + libdevice.clz(x)

    @triton.jit
    def bessel(x):
        return libdevice.j0(x)

    x = torch.randn(32)
    torch.testing.assert_close(apply(maths, x), x.tanh() + x.abs() ** 1.5 + x.sin())
    assert apply(bits, torch.tensor([0, 1, -1, 255], dtype=torch.int32)).tolist() == [32, 131, 3200, 824]
    with pytest.raises(UnsupportedError, match="j0"):
        apply(bessel, x)


def test_maximum_skips_nan():
    @triton.jit
    def largest(x):
        return tl.maximum(x, 0.0) + x.max(0) + tl.min(x, 0)

    same(apply(largest, torch.tensor([float("nan"), 4, -1, 2])), torch.tensor([3, 7, 3, 5]))


def test_reductions_and_scans():
    @triton.jit
    def folds(x):
        m = tl.reshape(x, (4, 8))
        total = tl.sum(m, 1, keep_dims=True) + tl.argmax(m, 0)[None, :] + tl.sum(m) + tl.cumsum(m, 1, reverse=True)
        return tl.reshape(total + tl.cumsum(m, 0) + tl.sort(m, 1), (32,))

    m = torch.randperm(32, dtype=torch.int32).view(4, 8)
    expected = m.sum(1, True) + m.argmax(0) + m.sum() + m.flip(1).cumsum(1).flip(1) + m.cumsum(0) + m.sort(1)[0]
    same(apply(folds, m), expected)


def test_loop_index_truncates_and_scalars_are_typed():
    @triton.jit
    def loop(out, n, flag, x: tl.float64):
        for i in range(n):
            tl.store(out + i, ((i - 3) // 2).to(tl.float64) + tl.where(flag and i > 1, x, 0.0))

    out = torch.zeros(3, dtype=torch.float64)
    interpret(loop, (1,), out, 3, True, 0.1)
    assert out.tolist() == [-1, -1, 0.1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int32])
def test_atomics_that_collide(dtype):
    @triton.jit
    def count(total, before):
        i = tl.arange(0, 8)
        tl.store(before + i, tl.atomic_add(total + i % 2, 1, mask=i < 7), mask=i < 7)

    total, before = torch.zeros(2, dtype=dtype), torch.zeros(8, dtype=dtype)
    interpret(count, (1,), total, before)
    assert (total.tolist(), before.tolist()) == ([4, 3], [0, 0, 1, 1, 2, 2, 3, 0])


def test_descriptors():
    @triton.jit
    def add(source, target):
        target.atomic_add([0, 0], source.load([1, 0]))

    x, y = torch.randn(3, 8), torch.ones(3, 8)
    interpret(add, (1,), TensorDescriptor.from_tensor(x, [4, 8]), TensorDescriptor.from_tensor(y, [4, 8]))
    same(y, 1 + torch.cat([x[1:], torch.zeros(1, 8)]))


@triton.jit
def rotate(counter, slots, out, limit):
    me, count = tl.program_id(0), tl.num_programs(0)
    tl.device_assert(me < limit, "too many")
    tl.store(slots + me, me * 10)
    tl.atomic_add(counter, 1)
    while tl.atomic_add(counter, 0) < count:
        pass
    tl.store(out + tl.program_id(0), tl.load(slots + (me + 1) % count))


def test_cooperative_programs_wait_for_each_other():
    counter, slots, out = (torch.zeros(4, dtype=torch.int32) for _ in range(3))
    interpret(rotate, (4,), counter, slots, out, 4, cooperative=True)
    assert out.tolist() == [10, 20, 30, 0]


def test_a_failed_assertion_ends_every_program_and_restores_triton():
    load = tl.load
    with pytest.raises(AssertionError, match="too many"):
        interpret(rotate, (4,), *(torch.zeros(4, dtype=torch.int32) for _ in range(3)), 2, cooperative=True)
    assert tl.load is load


def test_threads():
    inputs, results = [torch.randn(256) for _ in range(4)], {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: [apply(identity, inputs[n]) for _ in range(10)]}))
        for n in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n, x in enumerate(inputs):
        same(torch.stack(results[n]), x.expand(10, -1))


def test_afresh_gives_its_argument():
    @triton.jit
    def renew(X):
        offsets = tl.arange(0, 4)
        tl.store(X + offsets, afresh(tl.load(X + offsets)) + 1)

    x = torch.arange(4.0)
    interpret(renew, (1,), x)
    assert x.tolist() == [1, 2, 3, 4]


GAIN = tl.constexpr(3.0)


def test_a_constexpr_on_the_left_of_a_tensor_gives_a_tensor():
    @triton.jit
    def amplify(X):
        lanes = tl.arange(0, 4)
        tl.store(X + lanes, (GAIN * tl.load(X + lanes)).to(tl.float32))

    x = torch.arange(4.0)
    interpret(amplify, (1,), x)
    assert x.tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize("interrupted", [1, 2], ids=["patching", "restoring"])
def test_an_interrupt_leaves_triton_as_it_was(monkeypatch, interrupted):
    calls, set_all, before = [], interpreter._set_all, dict(vars(tl))

    def half_way(attributes):
        calls.append(attributes)
        if len(calls) == interrupted:
            set_all(attributes[: len(attributes) // 2])
            raise KeyboardInterrupt
        set_all(attributes)

    monkeypatch.setattr(interpreter, "_set_all", half_way)
    with pytest.raises(KeyboardInterrupt):
        Kernel(scale(), 1)(torch.ones(4))
    assert all(vars(tl)[name] is value for name, value in before.items())
    assert Kernel(scale(interrupted + 0.375), 1).build("sm_90").registers > 0
