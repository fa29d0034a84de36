"""Operators made of factories and eager-style functions, and autocast."""

import io
from functools import partial

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.pytorch.programs import ADD_INTO, FIRST_OF_EACH, WEIGH, first_of_each, weigh, weigh_backward
from tests.pytorch.test_operators import accumulate, compiled
from tests.runtime_programs import numbers, scale
from tests.support import DEVICE


def copier(shape_of, out_shape_of=None):
    """A factory whose input has the extent `shape_of(n, pad)`, and whose output holds `n`."""

    @tl2triton.jit(out_idx=[1])
    def copy(n: int, pad: int = 0):
        size = (out_shape_of or (lambda n: 1))(n)

        @T.prim_func
        def main(X: T.Tensor((shape_of(n, pad),), "float32"), Y: T.Tensor((size,), "float32")):
            with T.Kernel(1):
                for i in T.Parallel(size):
                    Y[i] = X[0] + n

        return main

    return copy


def test_sizes_come_from_the_tensors_and_the_rest_are_keywords():
    schema = str(torch.ops.programs.weigh.default._schema)
    assert "*, SymInt? rows=None, SymInt? width=None, float? factor=None, bool? negate=None, str? dtype" in schema
    x, w = numbers(3, 8), numbers(8)
    assert torch.equal(WEIGH(x, w), x * w)
    assert torch.equal(WEIGH(x.half(), w.half(), factor=2, negate=True, dtype=T.float16), (x * w * -2).half())
    assert torch.equal(FIRST_OF_EACH(w), w[::4]) and torch.equal(FIRST_OF_EACH(w, 1.0, step=3), w[::3] + 1)
    with pytest.raises(ValueError, match=r"X: expected shape \(2, 8\)"):
        WEIGH(x, w, rows=2)
    with pytest.raises(AssertionError, match="multiple of 4"):
        WEIGH(numbers(3, 6), numbers(6))
    with pytest.raises(ValueError, match="X: expected rank 2"):
        WEIGH(w, w)


@pytest.mark.parametrize("shape_of", [lambda n, _: -(-n // 8) * 8, lambda n, _: max(n, 8), lambda n, _: min(n, 512)])
def test_a_size_that_a_tensor_does_not_settle_is_not_guessed(shape_of):
    operator = tl2triton.register_op("tests::unsettled", copier(shape_of))
    with pytest.raises(RuntimeError, match="missing value for argument 'n'"):
        operator(torch.zeros(8, device=DEVICE))


def test_a_size_that_is_rounded_further_than_it_must_be_is_not_guessed():
    operator = tl2triton.register_op("tests::rounded", copier(lambda n, _: {0: 1 << (n - 1).bit_length()}[n % 64]))
    assert "SymInt n," in str(operator._opoverload._schema)


def test_a_kept_call_is_told_apart_by_its_shapes_and_keywords():
    for rows, factor in ((2, 0.0), (2, -0.0), (3, 0.0), (2, 0.0)):
        x = torch.ones(rows, 4, device=DEVICE)
        assert torch.equal(WEIGH(x, x[0], factor=factor).signbit(), (x * factor).signbit())


def test_a_tensor_and_a_size_of_one_name_survive_saving():
    @tl2triton.jit(out_idx=[1])
    def count(B):
        @T.prim_func
        def main(B: T.Tensor((B,), "float32"), Y: T.Tensor((1,), "float32")):
            with T.Kernel(1, threads=1):
                Y[0] = B[0] + B.shape[0]

        return main

    operator, file, x = tl2triton.register_op("tests::count", count), io.BytesIO(), torch.ones(3, device=DEVICE)
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: operator(x, B=3)})()
    torch.export.save(torch.export.export(model, (x,)), file)
    assert torch.export.load(io.BytesIO(file.getvalue())).module()(x).item() == 4


def test_results_in_another_order_and_a_misplaced_out_idx_are_refused():
    def pair(X, swap: bool = False):
        X: T.Tensor((1,), "float32")
        A, B = T.empty((1,), "float32"), T.empty((2,), "float32")
        with T.Kernel(1, threads=1):
            A[0], B[0], B[1] = X[0], X[0], X[0]
        return (B, A) if swap else (A, B)

    with pytest.raises(TypeError, match="other parameters or results"):
        tl2triton.register_op("tests::pair", tl2triton.jit(pair))(numbers(1), swap=True)
    with pytest.raises(ValueError, match="takes no out_idx"):
        tl2triton.register_op("tests::bad", tl2triton.jit(pair, out_idx=[0]))


def test_a_run_time_scalar_reaches_the_backward_functions_build_time_parameter():
    @tl2triton.jit
    def forward(X, factor: T.float32, negate: bool = False):
        X: T.Tensor((1,), "float32")
        Y = T.empty((1,), "float32")
        with T.Kernel(1, threads=1):
            Y[0] = X[0] * factor
        return Y

    @tl2triton.jit
    def backward(dY, factor: float = 1.0, negate: bool = True):
        dY: T.Tensor((1,), "float32")
        dX = T.empty((1,), "float32")
        with T.Kernel(1, threads=1):
            dX[0] = dY[0] * factor
        return dX

    with pytest.warns(UserWarning, match="default for negate is True, and the forward function's is False"):
        operator = tl2triton.register_op("tests::scalar", forward, backward)
    x = numbers(1).requires_grad_()
    assert torch.autograd.grad(operator(x, 3.0).sum(), x)[0].item() == 3


def test_a_keyword_may_unsettle_a_size():
    operator = tl2triton.register_op("tests::padded", copier(lambda n, pad: -(-n // pad) * pad if pad else n))
    x = torch.zeros(8, device=DEVICE)
    assert (operator(x).item(), operator(x, n=5, pad=4).item()) == (8, 5)
    with pytest.raises(TypeError, match="give n="):
        operator(x, pad=4)


def test_the_backward_function_is_given_a_size_that_a_keyword_unsettles():
    @tl2triton.jit(out_idx=[1])
    def backward(n: int = 8, pad: int = 0):
        shape = (-(-n // pad) * pad if pad else n,)

        @T.prim_func
        def main(X: T.Tensor(shape, "float32"), dX: T.Tensor(shape, "float32"), dY: T.Tensor((1,), "float32")):
            with T.Kernel(1):
                for i in T.Parallel(shape[0]):
                    dX[i] = dY[0] * n

        return main

    forward = copier(lambda n, pad: -(-n // pad) * pad if pad else n)
    operator, x = tl2triton.register_op("tests::padded_back", forward, backward), numbers(8).requires_grad_()
    assert torch.autograd.grad(operator(x, n=5, pad=4).sum(), x)[0][0].item() == 5


def test_one_graph_serves_every_size_forward_and_backward():
    function = compiled(lambda x, w: FIRST_OF_EACH(x.detach()[0], step=3).sum() + WEIGH(x, w, factor=2.0), dynamic=True)
    for rows, width in ((3, 8), (5, 20)):
        x, w = numbers(rows, width).requires_grad_(), numbers(width).requires_grad_()
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            y = function(x, w)
        assert torch.equal(y, x[0, ::3].sum() + x * w * 2)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), (x, w)), (2 * w.expand_as(x), 2 * x.sum(0)))


def test_a_shape_that_python_decides_is_guarded():
    """The second needs a number, so its graph holds for one size."""
    for size_of in (lambda n: 2 if n % 2 == 0 else 3, lambda n: {4: 2, 5: 3}.get(n, 1)):
        operator = tl2triton.register_op("tests::decided", copier(lambda n, _: n, size_of))
        function = compiled(lambda x, operator=operator: x.new_ones(operator(x).shape[0]), dynamic=True)
        assert [len(function(numbers(n))) for n in (4, 5)] == [2, 3]


def test_the_backward_function_gets_the_forward_calls_values():
    fixed = tl2triton.register_op("tests::fixed", partial(weigh, factor=3.0), backward=weigh_backward)
    x, w = numbers(3, 8).requires_grad_(), numbers(8)
    for y, factor in ((WEIGH(x, w), 1), (WEIGH(x, w, factor=2, negate=True), -2), (fixed(x, w), 3)):
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], factor * w.expand_as(x))
    with pytest.raises(ValueError, match="its parameter factor is no keyword of the forward function"):
        tl2triton.register_op("tests::bad", weigh(3, 8), backward=weigh_backward)


def test_a_tuned_function_is_traced_untuned_and_tuned_at_its_first_call():
    @tl2triton.autotune(configs=[{"block": 0}, {"block": 4}, {"block": 8}], warmup=1, rep=1)
    @tl2triton.jit(out_idx=[1])
    def doubler(block):
        assert block
        n = T.dynamic("n")

        @T.prim_func
        def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
            with T.Kernel(T.ceildiv(n, block)) as b:
                for i in T.Parallel(block):
                    Y[b * block + i] = X[b * block + i] * 2

        return main

    operator, x = tl2triton.register_op("tests::doubler", doubler), numbers(9)
    assert torch.equal(compiled(lambda x: operator(x) + 1)(x), 2 * x + 1)
    assert doubler().config["block"] in (4, 8)


def test_an_output_that_depends_on_tuning_is_refused():
    def check(got, _):
        assert len(got[0]) == 2

    tuner = tl2triton.autotune(configs=[{"step": 2}, {"step": 4}], ref_prog=lambda x, _: x, manual_check_prog=check)
    with pytest.raises(TypeError, match="the output Y of first_of_each depends on what is tuned"):
        tl2triton.register_op("tests::tuned_shape", tuner(first_of_each))(numbers(8))


def test_a_kernel_that_writes_more_than_its_operator_says_is_refused():
    @tl2triton.jit
    def first(X, clear: bool = False):
        X: T.Tensor((4,), "float32")
        Y = T.empty((1,), "float32")
        with T.Kernel(1, threads=1):
            Y[0] = X[0]
            if clear:
                X[0] = 0
        return Y

    x = torch.ones(4, device=DEVICE)
    with pytest.raises(TypeError, match="writes X.*functools.partial"):
        tl2triton.register_op("tests::first", first)(x, clear=True)
    assert tl2triton.register_op("tests::first", partial(first, clear=True))(x).item() == 1 and x[0] == 0


def test_a_keyword_takes_the_type_of_its_annotation():
    @tl2triton.jit(out_idx=[1])
    def typed(kind: torch.dtype, factor: int | None = None, unseen=len):
        return scale(factor or unseen("ab"), kind)

    operator, x = tl2triton.register_op("tests::typed", typed), numbers(4)
    assert "*, ScalarType kind, SymInt? factor=None)" in str(torch.ops.tests.typed.default._schema)
    assert torch.equal(operator(x, kind=x.dtype), 2 * x) and torch.equal(operator(x, kind=x.dtype, factor=3), 3 * x)


def test_a_function_that_no_sample_builds_says_what_to_do():
    @tl2triton.jit
    def named(kind: str):
        return scale({"double": 2}[kind])

    with pytest.raises(TypeError, match="no sample values, such as kind='float16' .KeyError.*functools.partial"):
        tl2triton.register_op("tests::bad", named)


@pytest.mark.parametrize(
    "wrap", [lambda function: function, partial(compiled, dynamic=True)], ids=["eager", "compiled"]
)
def test_autocast_converts_inputs_and_their_gradients(wrap):
    x, w = numbers(3, 8, dtype=torch.bfloat16).requires_grad_(), numbers(8).requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        wide, narrow = wrap(lambda x, w: (WEIGH(x, w), WEIGH(x, w, dtype="float16")))(x, w)
    torch.testing.assert_close((wide, narrow), (x * w, (x * w).half()))
    torch.testing.assert_close(torch.autograd.grad(wide.sum(), (x, w)), (w.bfloat16().expand_as(x), x.float().sum(0)))


def test_autocast_leaves_alone_what_is_written_what_takes_any_type_and_float64():
    operator, total = tl2triton.register_op("tests::accumulate", accumulate), torch.zeros(3, 8, device=DEVICE)
    x, narrow = numbers(3, 8, dtype=torch.bfloat16), torch.zeros(8, dtype=torch.half, device=DEVICE)
    with pytest.raises(TypeError, match="X: expected dtype torch.float32"):
        operator(total, x, 0)
    with torch.autocast(DEVICE, torch.bfloat16):
        operator(total, x, 1), ADD_INTO(narrow, x[0])
        with pytest.raises(TypeError, match="Total: expected dtype torch.float32.*nothing written"):
            operator(x, total, 0)
        with pytest.raises(TypeError, match="X: expected dtype torch.float32"):
            operator(total, x.double(), 0)
    assert torch.equal(total, x.float() + 1) and torch.equal(narrow, x[0].half())
