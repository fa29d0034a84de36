"""The executor on what Triton and Gluon compile: right kernels come out right, and miscompiled ones wrong."""

from random import Random

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice

import tl2triton
import tl2triton.language as T
from tests import ptx
from tests.fuzz import judge
from tests.fuzz.campaign import GENERATORS
from tests.ptx import card, compiler
from tests.ptx.snippets import EXECUTORS
from tests.rewrites import whole_numbers
from tl2triton.hardware.triton_version import version


@pytest.fixture(params=EXECUTORS)
def launch(request, monkeypatch):
    monkeypatch.setattr(compiler, "execute", request.param)
    return ptx.launch


@triton.jit
def product(a, b, c, STEPS: tl.constexpr):
    i = tl.arange(0, 64)
    total = tl.zeros((64, 64), c.dtype.element_ty)
    for k in range(STEPS):
        x, y = tl.load(a + i[:, None] * 64 * STEPS + k * 64 + i), tl.load(b + (k * 64 + i[:, None]) * 64 + i)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.store(c + i[:, None] * 64 + i, total)


@pytest.mark.parametrize(
    "dtype, total, instruction",
    [
        (torch.float16, torch.float32, "f32.f16.f16"),
        (torch.float16, torch.float16, "f16.f16.f16"),
        (torch.bfloat16, torch.float32, "f32.bf16.bf16"),
        (torch.float32, torch.float32, "f32.tf32.tf32"),
        (torch.float64, torch.float64, "f64.f64.f64"),
        (torch.int8, torch.int32, "s32.s8.s8"),
        (torch.float8_e4m3fn, torch.float32, "f32.e4m3.e4m3"),
    ],
)
def test_a_pipelined_product(dtype, total, instruction, launch):
    a, b, c = torch.randint(-3, 4, (64, 192)), torch.randint(-3, 4, (192, 64)), torch.empty(64, 64, dtype=total)
    text = launch(product, 1, a.to(dtype), b.to(dtype), c, 3).asm["ptx"]
    assert instruction in text and "cp.async" in text
    assert torch.equal(c.long(), a @ b)


@triton.jit
def functions(x, y):
    i = tl.arange(0, 32)
    value = tl.load(x + i)
    tl.store(y + i, libdevice.sin(value))
    tl.store(y + 32 + i, libdevice.log(tl.abs(value)))
    tl.store(y + 64 + i, libdevice.atan(value))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice_is_as_precise_as_on_a_gpu(dtype, launch):
    """The sine of a large number takes a call, a table and local memory."""
    x, y = (torch.randn(32) * torch.logspace(-3, 20, 32)).to(dtype), torch.empty(3, 32, dtype=dtype)
    launch(functions, 1, x, y)
    want = torch.stack([x.double().sin(), x.double().abs().log(), x.double().atan()])
    torch.testing.assert_close(y.double(), want, rtol=3 * torch.finfo(dtype).eps, atol=0)


@gluon.jit
def transpose_and_count(x, y):
    rows: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    i, j = gl.arange(0, 32, gl.SliceLayout(1, rows))[:, None], gl.arange(0, 32, gl.SliceLayout(0, rows))[None, :]
    tile = gl.allocate_shared_memory(gl.int32, [32, 32], gl.SwizzledSharedLayout(1, 1, 8, [1, 0]))
    tile.store(gl.load(x + i * 32 + j))
    turned = tile.permute([1, 0]).load(rows)
    ones = gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [turned], gl.int32, is_pure=True, pack=1)
    gl.store(y + i * 32 + j, ones)


def test_gluon_with_inline_ptx(launch):
    x, y = torch.randint(0, 1000, (32, 32), dtype=torch.int32), torch.empty(32, 32, dtype=torch.int32)
    launch(transpose_and_count, 1, x, y)
    assert y.tolist() == [[value.bit_count() for value in row] for row in x.T.tolist()]


@triton.jit
def talk(x, limit):
    value = tl.load(x + tl.arange(0, 32))
    tl.device_print("value", value)
    tl.device_assert(value < limit, "too large")


def test_printing_and_asserting(capsys):
    with pytest.raises(ptx.Trap, match=r"thread 21 of block \(0, 0, 0\).*too large"):
        ptx.launch(talk, 1, torch.arange(32) / 2, 10.5, num_warps=1, debug=True)
    assert capsys.readouterr().out.splitlines()[3] == "pid (0, 0, 0) idx ( 3) value: 1.500000"


def test_a_program_runs_with_the_plan_and_the_arguments_that_a_gpu_gets():
    n = T.dynamic("n")

    @T.prim_func
    def double(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 512), threads=128) as b:
            for i in T.Parallel(512):
                Y[b * 512 + i] = X[b * 512 + i] * 2

    x = whole_numbers(1025)
    assert torch.equal(ptx.run(double, x, out_idx=[1], arch="sm_80"), x * 2)
    with ptx.executing() as session:
        kernel = tl2triton.compile(double, out_idx=[1])
        assert all(torch.equal(kernel(part), part * 2) for part in (x[:1024], x[1:]))
    assert [("ld.global.v4" in each.asm["ptx"], each.capability) for each in session] == [(True, 90), (False, 90)]


# Triton's faults. Its interpreter gives the right result for each of these.


@triton.jit
def remainders(y):
    i = tl.arange(0, 1024)
    tl.store(y + i, ((i - 512) % 48 + 48) % 48 + (i - 512) // 48)


@triton.jit
def windows(x, y):
    i, j = tl.arange(0, 128), tl.arange(0, 16)[None, :]
    tl.store(y + i[:, None] * 16 + j, tl.load(x + ((i % 64 % 24)[:, None] + j)))


@triton.jit
def running_total(x, before, last):
    i, j = tl.arange(0, 16), tl.arange(0, 256)
    total = tl.zeros((16,), tl.float32)
    for k in range(4):
        tl.store(before + k * 16 + i, total)
        total += tl.sum(tl.load(x + k * 4096 + i[:, None] * 256 + j[None, :]), 1)
    tl.store(last + i, total)


@triton.jit
def product_of_sums(x, y):
    i, j = tl.arange(0, 16), tl.arange(0, 256)
    product = tl.full((16,), 1, tl.float32)
    for k in range(4):
        product *= tl.sum(tl.load(x + k * 4096 + i[:, None] * 256 + j[None, :]), 1)
    tl.store(y + i, product)


@triton.jit
def sum_of_products(a, b, c):
    i = tl.arange(0, 32)
    square = i[:, None] * 32 + i[None, :]
    x, y = tl.load(a + square), tl.load(b + square)
    tl.store(c + square, tl.sum(x[:, :, None] * y[None, :, :], 1))


@triton.jit
def sums_after_a_reshape(x, y):
    by_columns = tl.load(x + tl.arange(0, 16)[:, None] + tl.arange(0, 2)[None, :] * 16)
    tl.store(y + tl.arange(0, 4), tl.sum(tl.reshape(by_columns, (4, 8)), 1))


def is_faulty(**releases):
    """Whether this Triton has the fault. It has been looked for only in the releases named."""
    if (name := "v{}_{}".format(*version())) not in releases:
        pytest.skip("the fault has not been looked for in this release")
    return releases[name]


def test_division_of_a_run_of_negative_numbers(launch):
    y, i = torch.empty(1024, dtype=torch.int32), torch.arange(1024) - 512
    launch(remainders, 1, y)
    assert (y != i % 48 + i.div(48, rounding_mode="trunc")).any() == is_faulty(v3_6=True, v3_9=True)


def test_rows_at_a_double_remainder_are_loaded_as_aligned_vectors():
    x, y = whole_numbers(64), torch.empty(128, 16)
    if is_faulty(v3_6=True, v3_9=False):
        with pytest.raises(ptx.Misaligned, match="ld.global.v4"):
            ptx.launch(windows, 1, x, y)
    else:
        ptx.launch(windows, 1, x, y)
        assert torch.equal(y, x[torch.arange(128)[:, None] % 64 % 24 + torch.arange(16)])


def test_a_running_total_that_is_read_in_its_loop(launch):
    x, before, last = whole_numbers(4, 16, 256), torch.empty(4, 16), torch.empty(16)
    launch(running_total, 1, x, before, last)
    assert torch.equal(last, x.sum((0, 2)))
    assert (before != x.sum(2).cumsum(0) - x.sum(2)).any() == is_faulty(v3_6=True, v3_9=False)


def test_a_product_of_sums_that_is_carried_round_a_loop(launch):
    x, y = whole_numbers(4, 16, 256).sign(), torch.empty(16)
    launch(product_of_sums, 1, x, y)
    assert (y != x.sum(2).prod(0)).any() == is_faulty(v3_6=True, v3_9=True)


def test_a_sum_of_products_is_rounded_to_tf32(launch):
    a, b, c = whole_numbers(32, 32) * 4099, whole_numbers(32, 32), torch.empty(32, 32)
    launch(sum_of_products, 1, a, b, c)
    torch.testing.assert_close(c, a @ b, rtol=0, atol=2e-3 * float((a.abs() @ b.abs()).max()))
    assert (c != a @ b).any() == is_faulty(v3_6=True, v3_9=False)


def test_a_sum_along_an_axis_whose_lanes_are_not_neighbours(launch):
    x, y = whole_numbers(2, 16), torch.empty(4)
    launch(sums_after_a_reshape, 1, x, y, num_warps=1)
    assert (y != x.T.reshape(4, 8).sum(1)).any() == is_faulty(v3_6=True, v3_9=False)


@pytest.mark.gpu
@pytest.mark.parametrize("family", GENERATORS)
@pytest.mark.parametrize("seed", range(8))
def test_a_gpu_and_the_executor_agree_on_the_same_ptx(family, seed, monkeypatch):
    function, options = judge.load(GENERATORS[family](Random(seed)))
    with ptx.executing():
        kernel = tl2triton.compile(function, **options)
        here, there = (judge.arguments(function.program) for _ in range(2))
        kernel(*here)
        monkeypatch.setattr(compiler, "execute", card.execute)
        kernel(*there)
    torch.testing.assert_close(here, there, rtol=0, atol=0, equal_nan=True)
