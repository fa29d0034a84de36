"""The launcher of a translated module, which has only torch and triton to rely on."""

import itertools
import runpy

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

import tl2triton.language as T
from tests.runtime_programs import matmul, matmul_inputs, numbers, product, scale, shuffle_rows
from tests.support import DEVICE
from tl2triton.codegen.launcher import helpers
from tl2triton.export.translate import translate
from tl2triton.interpreter.triton import interpret
from tl2triton.runtime.kernel import Kernel
from tl2triton.runtime.variant import load_module


@pytest.fixture
def launched(monkeypatch):
    """Lists the names of the functions launched. With no GPU they are interpreted."""
    names, run = [], triton.JITFunction.run

    def record(function, *args, grid, warmup, **options):
        names.append(function.__name__)
        if DEVICE == "cuda":
            return run(function, *args, grid=grid, warmup=warmup, **options)
        return interpret(function, grid, *args)

    monkeypatch.setattr(triton.JITFunction, "run", record)
    return names


def test_a_call_that_breaks_the_usual_facts_takes_pointers(launched):
    kernel = Kernel(matmul(T.dynamic("M")), -1, options={"access": "descriptor"})
    function, (a, b) = load_module(translate([kernel], "portable"))["matmul"], matmul_inputs()
    shifted = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a)
    for left in (a, shifted, a[:0], a[:37]):
        assert torch.equal(function(left, b), product(left, b))
    assert set(launched) == {"matmul_kernel"}


def test_one_variants_module_refuses_a_call_that_breaks_its_facts():
    function = load_module(Kernel(scale(), -1).get_kernel_source())["scale"]
    with pytest.raises(ValueError, match="this module assumes that n is a multiple of 16"):
        function(numbers(17))


def test_code_that_serves_every_call_is_written_once(launched):
    source = translate([Kernel(scale(), -1), Kernel(scale(3), -1)], "portable", ["double", "triple"])
    names, x = load_module(source), numbers(18)[1:]
    assert source.count("@triton.jit") == 2
    assert (names["double"](x).tolist(), names["triple"](x).tolist()) == ((2 * x).tolist(), (3 * x).tolist())
    with pytest.raises(TypeError, match="X: expected dtype torch.float32, got torch.int32"):
        names["double"](x.int())


def test_scratch_is_allocated(launched):
    function = load_module(translate([Kernel(shuffle_rows(), -1)], "portable"))["shuffle_rows"]
    x, where = numbers(40, 32), torch.randperm(32, device=DEVICE).int()
    assert torch.equal(function(x, where)[:, where], x)


def test_several_kernels_a_workspace_a_condition_and_an_assertion(launched):
    n = T.dynamic("n")

    @T.prim_func
    def twice(X: T.Tensor((n,), "float32"), again: T.int32, Y: T.Tensor((n,), "float32")):
        assert n <= 32, "one block does it all"
        between = T.alloc_global((n,), "float32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                between[i] = X[i] + 1
                Y[i] = 0
        if again > 0:
            with T.Kernel(1, threads=32):
                for i in T.Parallel(32):
                    Y[i] = between[i] * 2

    kernel, x = Kernel(twice, -1), numbers(20)
    for function in (kernel, load_module(translate([kernel], "portable"))["twice"]):
        assert (function(x, 1).tolist(), function(x, 0).tolist()) == ((2 * x + 2).tolist(), [0] * 20)
        with pytest.raises(ValueError, match="one block does it all: expected n <= 32, got n = 33"):
            function(numbers(33), 1)


@pytest.fixture(params=["kernel", "module"])
def callable_of(request, launched):
    """Makes a program into a kernel, or into the launcher of its translated module."""

    def translated(program):
        return load_module(translate([Kernel(program)], "portable", ["main"]))["main"]

    return Kernel if request.param == "kernel" else translated


def test_a_negative_grid_is_refused_before_anything_runs_and_an_empty_one_runs_nothing(callable_of):
    @T.prim_func
    def count(Y: T.Tensor((1,), "int32"), rows: T.int32, columns: T.int32):
        with T.Kernel(1, threads=1):
            Y[0] += 100
        if rows != -5:
            with T.Kernel(rows, columns - 1, threads=1):
                T.atomic_add(Y[0], 1)

    call, y = callable_of(count), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    for rows, columns in ((2, 4), (0, 4), (2, 1), (-5, 0)):
        call(y, rows, columns)
    for rows, columns, named in ((-1, 4, "rows = -1"), (2, 0, "columns - 1 = -1"), (-2, -2, "rows = -2")):
        with pytest.raises(ValueError, match=f"count: expected a grid extent of 0 or more, got {named}"):
            call(y, rows, columns)
    assert y.item() == 406


def test_a_grid_made_of_sizes_needs_no_check():
    assert "grid extent of 0" not in Kernel(matmul(T.dynamic("M"), T.dynamic("N"))).get_kernel_source()


@pytest.mark.parametrize("warm", [False, True])
def test_a_tensor_whose_storage_was_freed_is_refused(callable_of, warm):
    call, y = callable_of(scale()), numbers(16)
    if warm:
        call(numbers(16), y)
    for freed in (numbers(16), torch.nn.Parameter(numbers(16)), numbers(80)[64:]):
        freed.untyped_storage().resize_(0)
        with pytest.raises((TypeError, ValueError), match="X: expected a tensor with memory"):
            call(freed, y)
    call(numbers(0), y[:0])


def test_a_freed_tensor_is_no_address():
    freed = numbers(16)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="p: expected a tensor with memory"):
        helpers.as_address("p", freed, freed.device)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9), st.booleans()), max_size=6))
def test_sorting_finds_the_overlaps_that_pairs_do(spans):
    pairs = itertools.combinations(spans, 2)
    assert helpers.overlap(*spans) == any((w or v) and -n < a - b < m for (a, n, w), (b, m, v) in pairs)


def fan_out(count, folder):
    """Adds k to X into the k-th of many outputs."""
    params = ", ".join(f'{name}: T.Tensor((8,), "float32")' for name in ("X", *(f"Y{k}" for k in range(count))))
    lines = ["@T.prim_func", f"def main({params}):", " with T.Kernel(1, threads=32):", "  for i in T.Parallel(8):"]
    path = folder / f"fan_{count}.py"
    path.write_text("\n".join([*lines, *(f"   Y{k}[i] = X[i] + {k}" for k in range(count))]))
    return Kernel(runpy.run_path(str(path), {"T": T})["main"])


def test_the_module_grows_with_the_tensors_and_overlap_is_still_seen(tmp_path):
    few, many = fan_out(12, tmp_path), fan_out(48, tmp_path)
    assert len(many.get_kernel_source()) <= 4 * len(few.get_kernel_source())
    x, *outputs = numbers(13, 8)
    few(x, *outputs)
    assert all(torch.equal(y, x + k) for k, y in enumerate(outputs)) and not few.variant().facts.overlapping
    few(x, *outputs[:-1], outputs[3])
    assert few.variant().facts.overlapping and torch.equal(outputs[3], x + 11)
