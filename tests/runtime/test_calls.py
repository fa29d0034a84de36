"""Calling a kernel: its arguments, its errors, and the variants that serve unusual calls."""

import ast
import copy
import gc
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tl2triton.language as T
from tests.runtime_programs import echo, matmul, matmul_inputs, numbers, product, rotate, scale, shuffle_rows
from tests.support import DEVICE, check
from tl2triton import CompileError
from tl2triton.export.translate import translate
from tl2triton.lir.nodes import ScratchArg
from tl2triton.runtime import dispatch
from tl2triton.runtime import kernel as kernels
from tl2triton.runtime.kernel import Kernel


def axpy():
    m = T.dynamic("m")

    @T.prim_func
    def axpy(X: T.Tensor((m, 8), "float32"), a: T.int32, b: T.float32, Y: T.Tensor((m, 8), "float32")):
        with T.Kernel(m, threads=32) as row:
            for j in T.Parallel(8):
                Y[row, j] = X[row, j] * a + b

    return axpy


def test_outputs_are_returned_bare_or_listed_in_the_order_asked():
    x, y = numbers(3, 8), numbers(3, 8)
    assert Kernel(axpy())(x, 2, 1, y) is None
    assert torch.equal(y, 2 * x + 1)
    assert torch.equal(Kernel(axpy(), -1)(x, b=0.5, a=np.int64(3)), 3 * x + 0.5)
    rotated, ids = Kernel(rotate(), [1, 0])()
    assert (rotated.tolist(), ids.tolist()) == ([1, 2, 3, 0], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("position", "make", "error", "message"),
    [
        (0, lambda: np.zeros((3, 8), "float32"), TypeError, "X: expected a torch.Tensor, got ndarray"),
        (3, lambda: None, TypeError, "Y: expected a torch.Tensor, got NoneType"),
        (0, lambda: numbers(3, 8).half(), TypeError, "X: expected dtype torch.float32, got torch.float16"),
        (0, lambda: numbers(24), ValueError, "X: expected rank 2, got rank 1"),
        (3, lambda: numbers(3, 8, 1), ValueError, r"Y: expected shape \(3, 8\), got \(3, 8, 1\) \(rank 3, not 2\)"),
        (3, lambda: numbers(4, 8), ValueError, r"Y: expected shape \(3, 8\), got \(4, 8\)"),
        (0, lambda: numbers(8, 3).T, ValueError, r"X: expected a contiguous tensor, got strides \(1, 3\)"),
        (3, lambda: numbers(3, 8).to("meta"), ValueError, f"Y: expected device {DEVICE}.*, got meta"),
        (3, lambda: numbers(3, 8).to_sparse(), ValueError, "Y: expected a dense tensor, got torch.sparse_coo"),
        (1, lambda: 2.0, TypeError, "a: expected an integer, got float"),
        (1, lambda: 2**31, ValueError, "a: expected an integer from -2147483648 to 2147483647, got 2147483648"),
        (2, lambda: "1", TypeError, "b: expected a number, got str"),
        (2, lambda: numbers(1), TypeError, "b: expected a number, got Tensor"),
    ],
)
def test_a_bad_argument_is_named_with_what_was_expected_and_what_came(position, make, error, message):
    kernel, args = Kernel(axpy()), [numbers(3, 8), 2, 1.0, numbers(3, 8)]
    kernel(*args)
    args[position] = make()
    with pytest.raises(error, match=message):
        kernel(*args)


def test_a_call_of_the_wrong_form_is_refused():
    kernel, x = Kernel(axpy(), -1), numbers(3, 8)
    with pytest.raises(TypeError, match=r"axpy takes 3 arguments \(X, a, b\), got 4; it allocates Y"):
        kernel(x, 1, 1, x)
    with pytest.raises(TypeError, match="unknown or repeated argument 'X'"):
        kernel(x, 1, 1, X=x)
    with pytest.raises(TypeError, match="needs the argument a"):
        kernel(x, b=1)
    with pytest.raises(ValueError, match="X: expected device cuda or cpu, got meta"):
        kernel(x.to("meta"), 1, 1)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"out_idx": 4}, ValueError, "out_idx: expected positions from -4 to 3, got 4"),
        ({"out_idx": [1]}, ValueError, "the scalar a"),
        ({"out_idx": [3, -1]}, ValueError, "Y is named twice"),
        ({"out_idx": "Y"}, TypeError, "out_idx: expected an integer"),
        ({"options": {"access": "tma"}}, ValueError, "access: expected one of .*, got 'tma'"),
        ({"options": {"num_warps": 3}}, ValueError, "num_warps: expected a power of two"),
        ({"options": {"warps": 4}}, TypeError, "unknown option 'warps'"),
        ({"target": "sm_7"}, ValueError, "unknown architecture 'sm_7'"),
    ],
)
def test_a_bad_setting_is_refused(settings, error, message):
    with pytest.raises(error, match=message):
        Kernel(axpy(), **settings)


def test_settings_in_tilelangs_spelling():
    assert Kernel(axpy(), target="cuda -arch=sm_80").target.name == "sm_80"
    assert Kernel(axpy(), target="sm_80").target.kind.name == "cuda"
    assert Kernel(axpy(), target={"kind": "cuda", "arch": "sm_90a"}).target.name == "sm_90"
    assert Kernel(axpy(), target="auto", pass_configs={"tl.enable_fast_math": True}).options.fast_math


def test_a_size_that_no_input_gives_is_a_located_error():
    with pytest.raises(CompileError, match=r"test_calls.py:\d+: no argument gives the size m"):
        Kernel(axpy(), [0, 3])(1, 1)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *(("bool", True), ("int8", -128), ("uint8", 255), ("int32", 1), ("uint32", 2**32 - 1), ("int64", -(2**40))),
        *(("float16", 0.1), ("bfloat16", 0.1), ("float32", 0.1), ("float32", 1e39), ("float64", 0.1)),
    ],
)
def test_a_scalar_arrives_as_its_declared_type(dtype, value):
    wanted = torch.tensor([value], dtype=torch.float64).to(getattr(torch, dtype))
    assert Kernel(echo(dtype), -1)(value).tolist() == wanted.tolist()


def test_sizes_come_from_linear_shapes_and_from_strides():
    n, pitch = T.dynamic("n"), T.dynamic("pitch")

    @T.prim_func
    def pairs(X: T.StridedTensor((2 * n + 1, 4), (pitch, 1), "float32"), Y: T.Tensor((n, 4), "float32")):
        with T.Kernel(n, threads=32) as row:
            for j in T.Parallel(4):
                Y[row, j] = X[2 * row + 1, j]

    kernel, wide = Kernel(pairs, -1), numbers(7, 9)
    assert torch.equal(kernel(wide[:, 1:5]), wide[1::2, 1:5])
    with pytest.raises(ValueError, match=r"X: expected shape \(5, 4\), got \(6, 4\)"):
        kernel(wide[:6, :4])
    with pytest.raises(ValueError, match=r"X: expected strides \(9, 1\), got \(9, 2\)"):
        kernel(wide[:, :8:2])


def test_a_scalar_may_be_a_size_but_not_a_negative_one_nor_a_zero_divisor():
    size = T.dynamic("n")

    @T.prim_func
    def steps(n: size, step: T.int32, Y: T.Tensor((size,), "int32")):
        with T.Kernel(T.ceildiv(n, step), threads=32) as block:
            Y[block * step] = block

    kernel = Kernel(steps, -1)
    assert kernel(5, 2)[::2].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="n: expected a size, got -1"):
        kernel(-1, 2)
    with pytest.raises(ValueError, match="steps: a size or a grid extent divides by zero.* step = 0"):
        kernel(5, 0)


@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn"])
def test_four_bit_elements_come_and_go_in_pairs(dtype):
    m, n = T.dynamic("m"), T.dynamic("n")

    @T.prim_func
    def flip(X: T.Tensor((m, n), dtype), Y: T.Tensor((m, n), dtype)):
        with T.Kernel(m, threads=32) as row:
            for j in T.Parallel(8):
                Y[row, j] = X[m - 1 - row, j]

    x = torch.randint(0, 256, (3, 4), dtype=torch.uint8, device=DEVICE)
    assert torch.equal(Kernel(flip, -1)(x).view(torch.uint8), x.flip(0))


def test_only_an_untouched_tensor_may_be_none():
    def add_bias(biased):
        @T.prim_func
        def add_bias(Bias: T.Tensor((8,), "float32"), X: T.Tensor((8,), "float32")):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(8):
                    X[i] += Bias[i] if biased else 1

        return Kernel(add_bias)

    x = torch.zeros(8, device=DEVICE)
    add_bias(False)(None, x)
    assert x.tolist() == [1] * 8
    with pytest.raises(TypeError, match="Bias: expected a torch.Tensor, got NoneType"):
        add_bias(True)(None, x)


def test_a_pointer_parameter_takes_a_tensor_or_an_address():
    @T.prim_func
    def first(source: T.ptr, Y: T.Tensor((8,), "float32")):
        X = T.make_tensor(source, (8,), "float32")
        with T.Kernel(1, threads=32):
            T.copy(X, Y)

    kernel, x, y = Kernel(first), numbers(9), numbers(8)
    kernel(x[:8], y)
    assert torch.equal(y, x[:8])
    kernel(x[1:].data_ptr(), y)
    assert torch.equal(y, x[1:])


def test_users_names_do_not_disturb_the_host_code():
    @T.prim_func
    def call(args: T.Tensor((4,), "float32"), type: T.int32, key: T.int32, device: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                device[i] = args[i] * type + key

    x = numbers(4)
    assert torch.equal(Kernel(call, -1)(x, 2, 3), 2 * x + 3)


def test_a_parameter_of_a_module_is_a_tensor_and_a_copied_module_shares_the_kernel():
    kernel, x = Kernel(scale(), -1), torch.nn.Parameter(numbers(16))
    assert torch.equal(copy.deepcopy([kernel])[0](x), 2 * x)


# Variants


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_unaligned_ragged_and_empty_operands(target):
    kernel = Kernel(matmul(T.dynamic("M")), -1, target=target)
    a, b = matmul_inputs()
    shifted = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a)
    for left, unaligned in (a, ""), (shifted, "A"), (a[:37], ""), (a[:0], "AC"):
        assert torch.equal(kernel(left, b), product(left, b))
        assert (kernel.variant().facts.unaligned, kernel.variant().facts.ragged) == (set(unaligned), set())


def test_only_a_ragged_row_length_has_a_variant_of_its_own():
    kernel = Kernel(scale(), -1)
    for count, ragged in (32, 0), (37, 1):
        x = numbers(count)
        assert torch.equal(kernel(x), 2 * x)
        assert len(kernel.variant().facts.ragged) == ragged


def test_a_product_on_a_small_grid_has_a_variant_of_its_own(monkeypatch):
    monkeypatch.setitem(dispatch._HELPERS, "few_blocks", lambda device: 2)
    kernel, (a, b) = Kernel(matmul(T.dynamic("M")), -1, target="sm_90"), matmul_inputs(128)
    for rows, small in (64, True), (128, False):
        assert torch.equal(kernel(a[:rows], b), product(a[:rows], b))
        assert kernel.variant().facts.small_grid is small


def test_an_empty_inner_size_gives_zeros():
    result = Kernel(matmul(K=T.dynamic("K")), -1, target="sm_90")(*matmul_inputs(K=0))
    assert torch.equal(result, torch.zeros(64, 64, device=DEVICE))


def test_arguments_that_share_memory_see_each_others_writes():
    @T.prim_func
    def chain(X: T.Tensor((8, 32), "float32"), Y: T.Tensor((8, 32), "float32")):
        with T.Kernel(1, threads=32):
            held = T.alloc_shared((32,), "float32")
            for k in T.Pipelined(8, num_stages=3):
                T.copy(X[k, :], held)
                for j in T.Parallel(32):
                    Y[k, j] = held[31 - j] + 1

    memory = numbers(16, 32)
    assert not check(chain, memory[:8], memory[8:]).variant().facts.overlapping
    assert check(chain, memory[:8], memory[1:9]).variant().facts.overlapping
    assert torch.equal(memory[8], memory[0] + 8)
    assert check(chain, memory[:8], memory[:8]).variant().facts.overlapping


def test_a_tensor_past_2_to_the_31_elements_gets_wide_offsets():
    pitch = T.dynamic("pitch")

    @T.prim_func
    def column(X: T.StridedTensor((3, 16), (pitch, 1), "int8"), Y: T.Tensor((3, 16), "int8")):
        with T.Kernel(3, threads=32) as row:
            for j in T.Parallel(16):
                Y[row, j] = X[row, j]

    kernel, x = Kernel(column, -1), torch.empty_strided((3, 16), (2**30 + 16, 1), dtype=torch.int8, device=DEVICE)
    x.copy_(numbers(3, 16))
    assert torch.equal(kernel(x), x)
    assert kernel.variant().facts.wide


def test_a_second_grid_axis_past_65535_is_folded_into_the_first():
    n = T.dynamic("n")

    @T.prim_func
    def count(Y: T.Tensor((n, 2), "int32")):
        with T.Kernel(2, n, threads=32) as (bx, by):
            Y[by, bx] = 2 * by + bx

    kernel, y = Kernel(count), torch.zeros(70_000, 2, dtype=torch.int32, device=DEVICE)
    kernel.precompile(y)
    assert len(kernel.lowered().kernels[0].grid) == 1
    if DEVICE == "cuda":
        kernel(y)
        assert y.flatten().tolist() == list(range(140_000))


def test_scratch_is_bounded_by_resident_programs(monkeypatch):
    monkeypatch.setenv("TL2TRITON_BACKEND", "triton")
    kernel, x, where = Kernel(shuffle_rows(), -1), numbers(80 if DEVICE == "cpu" else 5000, 32), torch.randperm(32)
    sizes, empty = [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, **more: sizes.append(size) or empty(size, **more))
    assert torch.equal(kernel(x, where.int().to(DEVICE))[:, where], x)
    (scratch,) = (arg for arg in kernel.lowered().kernels[0].args if isinstance(arg, ScratchArg))
    assert scratch.count <= sizes[-1] < scratch.count * len(x) / 2


def test_many_sizes_and_calls_grow_neither_variants_nor_memory():
    kernel, x = Kernel(scale(), -1), numbers(1000)
    for n in range(1, 1001):
        assert torch.equal(kernel(x[:n]), 2 * x[:n])
    assert len(kernel._variants) == 2
    repeated = x if DEVICE == "cuda" else x[:0]  # An empty call takes the whole host path, and interprets nothing.
    kernel(repeated)
    tracemalloc.start()
    for _ in range(10_000):
        kernel(repeated)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 20_000


def test_past_the_limit_a_new_kind_of_call_gets_the_general_variant(monkeypatch):
    monkeypatch.setattr(kernels, "MAX_VARIANTS", 2)
    kernel, x, y = Kernel(scale()), numbers(40), numbers(40)
    for n in (17, 16):
        for source, result in (1, 0), (0, 1), (1, 1), (0, 0):
            kernel(x[source:][:n], y[result:][:n])
            assert torch.equal(y[result:][:n], 2 * x[source:][:n])
    assert len(kernel._variants) == 4
    assert not kernel.variant().facts.unaligned


def test_a_kernel_keeps_no_argument_alive():
    kernel, (a, b) = Kernel(matmul(), -1, target="sm_90"), matmul_inputs()
    seen = [weakref.ref(a), weakref.ref(kernel(a, b))]
    del a
    gc.collect()
    assert [reference() for reference in seen] == [None, None]


def test_first_calls_from_several_threads():
    kernel, inputs = Kernel(scale(), -1), [numbers(n) for n in range(10, 42)]
    with ThreadPoolExecutor(8) as pool:
        compiled = pool.submit(Kernel(scale(7)).build, "sm_80")
        for x, y in zip(inputs, pool.map(kernel, inputs), strict=True):
            assert torch.equal(y, 2 * x)
    assert ".entry scale_kernel" in compiled.result().ptx


@pytest.mark.parametrize("plain", ["0", "1"])
def test_a_parse_that_collides_with_another_threads_is_repeated(monkeypatch, plain):
    def collide_once(text, *args, **keywords):
        if text not in seen:
            seen.add(text)
            raise SystemError("AST constructor recursion depth mismatch (before=54, after=44)")
        return parse(text, *args, **keywords)

    parse, seen, (a, b) = ast.parse, set(), matmul_inputs()
    monkeypatch.setenv("TL2TRITON_PLAIN_TRITON", plain)
    monkeypatch.setenv("TL2TRITON_DISABLE_CACHE", "1")
    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", collide_once)
        kernel = Kernel(matmul(), -1)
        result, built = kernel(a, b), kernel.build("sm_90")
    assert torch.equal(result, product(a, b))
    assert built.variant.options.step_down == 0


def test_tilelangs_members(tmp_path):
    kernel = Kernel(matmul(), [-1])
    kernel.get_profiler().assert_allclose(product)
    assert [param.shape for param in kernel.params] == [[64, 128], [128, 64], [64, 64]]
    assert (kernel.out_idx, kernel.written, kernel.triton_kernel.__name__) == ([2], [2], "matmul_kernel")
    kernel.export_sources(tmp_path / "new" / "matmul.py")
    assert (tmp_path / "new" / "matmul.py").read_text() == translate([kernel], fit=True)
    assert kernel.update_tuner_result(1.5, {"tile": 64}, None).get_tuner_result()["config"] == {"tile": 64}


def test_a_call_takes_tilelangs_stream_and_validation_keywords():
    @T.prim_func
    def double(X: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                X[i] *= 2

    x, stream = torch.ones(8, device=DEVICE), torch.cuda.Stream() if DEVICE == "cuda" else None
    if stream:
        stream.wait_stream(torch.cuda.current_stream())
    Kernel(double)(x, stream=stream and stream.cuda_stream, skip_tensor_validation=True)
    if stream:
        stream.synchronize()
    assert x.tolist() == [2] * 8


@pytest.mark.parametrize("way", ["__call__", "sanitize"])
def test_a_stream_is_checked_and_the_null_one_works_on_any_device(way):
    call, x = getattr(Kernel(scale(), 1), way), numbers(5)
    assert torch.equal(call(x, stream=0, skip_tensor_validation=True), x * 2)
    with pytest.raises(TypeError, match=r"stream: expected .* got str"):
        call(x, stream="main")


def test_a_pickled_kernel_keeps_its_program_and_settings():
    kernel, x = Kernel(scale(3), 1, options={"num_warps": 2}, target="portable"), numbers(5)
    kernel(x)
    loaded = pickle.loads(pickle.dumps(kernel))
    assert torch.equal(loaded(x), x * 3)
    assert loaded.fingerprint == kernel.fingerprint and loaded.target is kernel.target


def test_a_negated_view_is_refused_even_after_a_plain_one():
    @T.prim_func
    def pack(X: T.StridedTensor((4,), (2,), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            T.copy(X, Y)

    kernel, z = Kernel(pack, 1), torch.complex(numbers(4), numbers(4))
    assert torch.equal(kernel(z.imag), z.imag)
    with pytest.raises(ValueError, match=r"X: .*negated view"):
        kernel(z.conj().imag)


@pytest.mark.parametrize("option", [{"persistent": "no"}, {"fast_math": "false"}, {"merge_blocks": 0}])
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}: expected"):
        Kernel(scale(), options=option)
