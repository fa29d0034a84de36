"""The launcher of a translated module, which has only torch and triton to rely on."""

import pytest
import torch
import triton

import tl2triton.language as T
from tests.runtime_programs import matmul, matmul_inputs, numbers, product, scale, shuffle_rows
from tests.support import DEVICE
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


def test_a_call_that_breaks_the_usual_facts_goes_to_the_general_kernel(launched):
    kernel = Kernel(matmul(T.dynamic("M")), -1, options={"access": "descriptor"})
    function, (a, b) = load_module(translate([kernel], "portable"))["matmul"], matmul_inputs()
    shifted = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a)
    for left in (a, shifted, a[:0], a[:37]):
        assert torch.equal(function(left, b), product(left, b))
    assert launched == ["matmul_kernel", "matmul_general_kernel", "matmul_kernel"]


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
