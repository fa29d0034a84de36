"""Kernels under torch.compile, and as registered operators."""

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE

N = T.dynamic("n")


@tl2triton.kernel(out_idx=[2])
def scale(X: T.Tensor((N, 8), "float32"), factor: T.float32, Y: T.Tensor((N, 8), "float32")):
    with T.Kernel(N) as row:
        for j in T.Parallel(8):
            Y[row, j] = X[row, j] * X[row, j] * factor


@tl2triton.kernel(out_idx=[3])
def scale_backward(
    dY: T.Tensor((N, 8), "float32"), factor: T.float32, X: T.Tensor((N, 8), "float32"), dX: T.Tensor((N, 8), "float32")
):
    with T.Kernel(N) as row:
        for j in T.Parallel(8):
            dX[row, j] = 2 * factor * X[row, j] * dY[row, j]


@tl2triton.kernel
def accumulate(Total: T.Tensor((N, 8), "float32"), X: T.Tensor((N, 8), "float32"), shift: T.int32):
    with T.Kernel(N) as row:
        for j in T.Parallel(8):
            Total[row, j] += X[row, j] + shift


@tl2triton.kernel
def move(Total: T.Tensor((N, 8), "float32"), Unused: T.Tensor((N,), "float32")):
    Old, Pairs = T.empty((N, 8), "float32"), T.empty((2 * N + 1,), "int32")
    with T.Kernel(N) as row:
        for j in T.Parallel(8):
            Old[row, j] = Total[row, j]
            Total[row, j] = 0
        for j in T.Parallel(3):
            Pairs[2 * row + j] = 2 * row + j
    return Old, Pairs


@tl2triton.jit
def add_eagerly(X, step: int = 1):
    n = T.const("n")
    X: T.Tensor((n, 8), "float32")
    Y = T.empty((n, 8), "float32")
    with T.Kernel(n) as row:
        for j in T.Parallel(8):
            Y[row, j] = X[row, j] + step
    return Y


@tl2triton.jit(out_idx=[1])
def adder(rows, step):
    @T.prim_func
    def main(X: T.Tensor((rows, 8), "float32"), Y: T.Tensor((rows, 8), "float32")):
        with T.Kernel(rows) as row:
            for j in T.Parallel(8):
                Y[row, j] = X[row, j] + step

    return main


def rows(count, **options):
    return torch.randn(count, 8, device=DEVICE, **options)


def compiled(function, **options):
    """With no GPU, the graph is traced and made functional as usual, but Inductor's C++ build is left out."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager", **options)


def test_one_graph_serves_every_size_and_keeps_mutation():
    def step(total, x):
        accumulate(total, scale(x + 1, 0.5), x.shape[0])
        old, pairs = move(total, None)
        accumulate(total, X=old, shift=1)
        return old * 2, pairs + pairs.shape[0]

    function = compiled(step, dynamic=True)
    for count in (3, 5, 17):
        total, x = rows(count), rows(count)
        expected = total + (x + 1) ** 2 / 2 + count
        with torch.compiler.set_stance("default" if count == 3 else "fail_on_recompile"):
            doubled, pairs = function(total, x)
        torch.testing.assert_close((doubled, total), (expected * 2, expected + 1))
        assert pairs.tolist() == list(range(2 * count + 1, 4 * count + 2))


def test_a_changed_scalar_or_kernel_is_not_stale():
    function, x = compiled(lambda kernel, x, factor: scale(kernel(x), factor)), rows(4)
    for step, factor in ((1, 2.0), (2, 3.0), (2, 4.0)):
        torch.testing.assert_close(function(adder(4, step), x, factor), (x + step) ** 2 * factor)


def test_factories_and_eager_functions_are_called_in_the_graph():
    function = compiled(lambda x: add_eagerly(adder(x.shape[0], 2)(adder(x.shape[0], step=10)(x)), len(x)))
    for x in (rows(3), rows(5), rows(6)):
        torch.testing.assert_close(function(x), x + 12 + len(x))


def test_a_plain_call_has_no_gradient_compiled_or_not():
    x = rows(3, requires_grad=True)
    compiled(lambda x: (scale(x, 1.0) * x).sum())(x).backward()
    torch.testing.assert_close(x.grad, x.detach() ** 2)


def test_a_bad_argument_is_named_in_a_compiled_call():
    with pytest.raises(TypeError, match="X: expected dtype torch.float32"):
        compiled(lambda x: scale(x, 1.0))(rows(3).double())


def test_inductor_keeps_a_product_and_its_store():
    """On a GPU this kernel takes host-side descriptors, whose launch Inductor can drop if it sees it."""

    @tl2triton.kernel
    def matmul(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float16")):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C)

    a = torch.randint(-2, 3, (64, 64), device=DEVICE).half()
    c = torch.zeros_like(a)
    torch.compile(lambda a, c: matmul(a, c), fullgraph=True)(a, c)
    assert torch.equal(c.float(), a.float() @ a.float())


def test_inductor_writes_through_a_view_of_a_temporary():
    def step(x, weight):
        total = torch.zeros(6, 8, device=DEVICE)
        accumulate(total[3:], x * weight, 1)
        accumulate(total, total, 0)
        return total

    x, weight = rows(3), rows(1, requires_grad=True)
    torch.testing.assert_close(torch.compile(step, fullgraph=True)(x, weight), step(x, weight))


def test_a_registered_operator_is_differentiable_and_passes_opcheck():
    operator, x = tl2triton.register_op("tests::scale", scale, backward=scale_backward), rows(3, requires_grad=True)
    torch.library.opcheck(operator, (x, 1.5))
    for function in (operator, compiled(lambda x, factor: torch.ops.tests.scale(x, factor))):
        torch.testing.assert_close(torch.autograd.grad(function(x, 1.5).sum(), x)[0], 3 * x)


def test_an_operator_that_writes_its_input_passes_opcheck():
    operator = tl2triton.register_op("tests::move", move)
    assert "Tensor(a0!) Total, Tensor? Unused" in str(torch.ops.tests.move.default._schema)
    torch.library.opcheck(operator, (rows(3), None))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("scale", scale), ValueError, "library::operator"),
        (("tests::bad", len), TypeError, "kernel: expected a tl2triton kernel"),
        (("tests::bad", adder), TypeError, r"adder.compile\(rows=..., step=...\)"),
        (("tests::bad", accumulate, scale_backward), ValueError, "cannot write to its input Total"),
        (("tests::bad", adder(3, 1), scale_backward), ValueError, "its input factor matches nothing"),
        (("tests::bad", scale, scale), ValueError, "must take dY"),
    ],
)
def test_a_bad_registration_names_the_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        tl2triton.register_op(*arguments)


def test_compiled_and_registered_calls_are_sanitized_when_all_calls_are(monkeypatch):
    monkeypatch.setattr(tl2triton.Kernel, "always_sanitize", True)

    @tl2triton.kernel(out_idx=1)
    def all_but_one(X: T.Tensor((8,), "float32"), Y: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(7):
                Y[i] = X[i]

    traced = torch.compile(lambda x: all_but_one(x, skip_tensor_validation=True), fullgraph=True, backend="aot_eager")
    for call in (traced, tl2triton.register_op("tests::all_but_one", all_but_one)):
        with pytest.raises(tl2triton.SanitizerError, match=r"Y\[7\]"):
            call(torch.ones(8, device=DEVICE))
