"""Triton functions inside TileLang, and TileLang inside Triton."""

import runpy

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

import tl2triton
import tl2triton.language as T
from tests.processes import python
from tests.support import DEVICE
from tl2triton.export.translate import translate
from tl2triton.interpreter.triton import interpret


def launch(kernel, *args):
    if DEVICE == "cuda":
        kernel[(1,)](*args)
    else:
        interpret(kernel, (1,), *args)
        triton.compile(ASTSource(kernel, dict.fromkeys(kernel.arg_names, "*fp32")), target=GPUTarget("cuda", 90, 32))


@T.macro
def softmax(x, temperature, columns):
    top, total = T.alloc_fragment((4,), "float32"), T.alloc_fragment((4,), "float32")
    T.reduce_max(x, top, dim=1)
    for i, j in T.Parallel(4, columns):
        x[i, j] = T.exp((x[i, j] - top[i]) / temperature)
    T.reduce_sum(x, total, dim=1)
    for i, j in T.Parallel(4, columns):
        x[i, j] /= total[i]
    return top


@pytest.mark.parametrize("columns", [16, 11])
def test_an_exported_macro_returns_its_result_then_what_it_changed(columns):
    function = tl2triton.export_macro(softmax, T.Tensor((4, columns), "float32"), T.float32, columns=columns)

    @triton.jit
    def by_hand(X, Top):
        at = X + tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)[None, :]
        top, x = function(tl.load(at), 2)
        tl.store(at, x)
        tl.store(Top + tl.arange(0, 4), top)

    x, top = torch.randn(4, 16, device=DEVICE), torch.zeros(4, device=DEVICE)
    x[:, columns:] = 1e9
    expected = (x[:, :columns] / 2).softmax(1), x[:, :columns].amax(1)
    launch(by_hand, x, top)
    torch.testing.assert_close((x[:, :columns], top), expected)


def test_a_partial_write_keeps_the_rest_and_a_scalar_comes_back():
    @T.macro
    def patch(row, one):
        for j in T.Parallel(3):
            row[0, j] = one[0]
        one[0] = 5
        return row[0, 7] + 1

    function = tl2triton.export_macro(patch, T.Tensor((1, 8), "float32"), T.Tensor((1,), "float32"))

    @triton.jit
    def by_hand(X):
        at = X + tl.arange(0, 8)[None, :]
        last, row, one = function(tl.load(at), tl.full((1,), -1, tl.float32))
        tl.store(at, row)
        tl.store(X + 8, last)
        tl.store(X + 9 + tl.arange(0, 1), one)

    x = torch.arange(10.0, device=DEVICE)
    launch(by_hand, x)
    assert x.tolist() == [-1, -1, -1, 3, 4, 5, 6, 7, 8, 5]


@pytest.mark.parametrize(("shape", "dtype", "message"), [(8, "float32", "shape"), (16, "float16", "be float16")])
def test_a_tile_of_another_shape_or_type_is_refused(shape, dtype, message):
    function = tl2triton.export_macro(softmax, T.Tensor((4, shape), dtype), 1.0, shape)

    @triton.jit
    def by_hand(X):
        function(tl.zeros((4, 16), tl.float32))

    with pytest.raises(triton.CompilationError) as caught:
        triton.compile(ASTSource(by_hand, {"X": "*fp32"}), target=GPUTarget("cuda", 90, 32))
    assert message in caught.value.__cause__.error_message


def test_writes_through_views_and_to_temporaries_reach_the_caller():
    @T.macro
    def double(x, last):
        bits = T.view(x, (8,), "int32")
        for i in T.Parallel(8):
            last[i] = bits[i] + (1 << 23)
            bits[i] = last[i]

    function = tl2triton.export_macro(double, T.Tensor((2, 4), "float32"), T.Tensor((8,), "int32"))

    @triton.jit
    def by_hand(X):
        at = X + tl.arange(0, 8)
        x, last = function(tl.reshape(tl.load(at), (2, 4)), tl.zeros((8,), tl.int32))
        tl.store(at, tl.reshape(x, (8,)) + last.to(tl.float32, bitcast=True))

    x = torch.arange(1.0, 9.0, device=DEVICE)
    launch(by_hand, x)
    assert x.tolist() == list(range(4, 36, 4))


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float4_e2m1fn"])
def test_a_tile_that_triton_cannot_pass_is_refused(dtype):
    def same(x):
        return x

    with pytest.raises(tl2triton.UnsupportedError, match=f"x is {dtype}"):
        tl2triton.export_macro(same, T.Tensor((8,), dtype))


def test_a_macro_with_no_result_is_refused():
    @T.macro
    def idle(x):
        pass

    with pytest.raises(tl2triton.CompileError, match="test_macro.py:.*idle returns nothing"):
        tl2triton.export_macro(idle, T.float32)


LIMIT = tl.constexpr(3.0)


@triton.jit
def soft_cap(x):
    return libdevice.tanh(x / LIMIT) * LIMIT


@triton.jit
def sort_rows(x):
    return tl.sort(soft_cap(x), 1)


def test_a_translation_carries_the_triton_functions_that_it_calls(tmp_path):
    @tl2triton.kernel(out_idx=[1])
    def capped(X: T.Tensor((4, 8), "float32"), Y: T.Tensor((4, 8), "float32")):
        with T.Kernel(1):
            x = T.alloc_fragment((4, 8), "float32")
            for i, j in T.Parallel(4, 8):
                x[i, j] = T.call_triton(soft_cap, X[i, j])
            T.copy(T.call_triton(sort_rows, x), Y)

    path = tmp_path / "capped.py"
    path.write_text(translate([capped], "portable"))
    assert path.read_text().count("def soft_cap") == 1 and "import tl2triton" not in path.read_text()
    x, y = torch.randn(4, 8, device=DEVICE) * 4, torch.zeros(4, 8, device=DEVICE)
    launch(runpy.run_path(path)["capped_kernel"], x, y)
    torch.testing.assert_close(y, (3 * (x / 3).tanh().tanh()).sort().values)
    torch.testing.assert_close(capped(x), y)


TUNED = """
import torch, triton, tl2triton, tl2triton.language as T

@tl2triton.kernel
def double(X: T.Tensor((T.dynamic("n"),), "float32")):
    with T.Kernel(T.ceildiv(X.shape[0], 32)) as b:
        for i in T.Parallel(32):
            X[b * 32 + i] *= 2

runs = []
def measure(run, quantiles):
    runs.append(run())
    return [1 / len(runs)] * 3

configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
tuned = triton.autotune(configs, key=["n"], restore_value=["X"], do_bench=measure)(double.triton_kernel)
x = torch.ones(64, device="cuda" if torch.cuda.is_available() else "cpu")
tuned[(2,)](x, 48)
print(len(runs), tuned.best_config.num_warps, x.sum().item())
"""


def test_the_triton_function_runs_under_tritons_autotuner(tmp_path):
    (tmp_path / "tuned.py").write_text(TUNED)
    done = python(tmp_path / "tuned.py", TRITON_INTERPRET=str(int(DEVICE == "cpu")))
    assert done.stdout == "2 2 112.0\n", done.stderr


@pytest.mark.gpu
def test_inline_assembly_runs_on_elements():
    @triton.jit
    def reverse_bits(x):
        return tl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [x], tl.int32, is_pure=True, pack=1)

    @tl2triton.kernel
    def reverse(X: T.Tensor((2,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(2):
                X[i] = T.call_triton(reverse_bits, X[i])

    x = torch.tensor([2, 1 << 28], dtype=torch.int32, device="cuda")
    reverse(x)
    assert x.tolist() == [1 << 30, 8]
