"""Raw `mma` and `ldmatrix`, and their emitter: in the evaluator, as shuffles, and as the instructions themselves."""

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests import support
from tests.backends import gluon
from tests.rewrites import whole_numbers
from tl2triton import reference
from tl2triton.errors import CompileError, SanitizerError


def emitted_gemm(dtype, total, a_transposed=False, b_transposed=True, warps=(2, 1), tile=(16, 16), stages=0):
    depth = 512 // T.dtype(dtype).bits
    M, N, K = warps[0] * tile[0], warps[1] * tile[1], 2 * depth
    emitter = T.TensorCoreIntrinEmitter(dtype, dtype, total, a_transposed, b_transposed, *warps, *tile, chunk=depth)

    def shape(long, deep, flipped):
        return (deep, long) if flipped else (long, deep)

    @T.prim_func
    def main(
        A: T.Tensor(shape(M, K, a_transposed), dtype),
        B: T.Tensor(shape(N, K, not b_transposed), dtype),
        C: T.Tensor((M, N), total),
    ):
        with T.Kernel(1, threads=emitter.threads):
            a_tile = T.alloc_shared(shape(M, depth, a_transposed), dtype)
            b_tile = T.alloc_shared(shape(N, depth, not b_transposed), dtype)
            a = T.alloc_local(emitter.warp_rows * emitter.local_size_a, dtype)
            b = T.alloc_local(emitter.warp_cols * emitter.local_size_b, dtype)
            c = T.alloc_local(emitter.warp_rows * emitter.warp_cols * emitter.local_size_out, total)
            T.annotate_layout({a_tile: T.make_mma_swizzle_layout(a_tile)})
            T.clear(c)
            for step in T.Pipelined(2, num_stages=stages):
                T.copy(A[shape(0, step * depth, a_transposed)], a_tile)
                T.copy(B[shape(0, step * depth, not b_transposed)], b_tile)
                for k in T.serial(2):
                    emitter.ldmatrix_a(a, a_tile, k)
                    emitter.ldmatrix_b(b, b_tile, k)
                    emitter.mma(a, b, c)
            emitter.stmatrix(c, C)

    x, y = (whole_numbers(n, K, dtype=getattr(torch, dtype)) for n in (M, N))
    operands = (x.T.contiguous() if a_transposed else x), (y if b_transposed else y.T.contiguous())
    return main, operands, (x.double() @ y.double().T).to(getattr(torch, total))


FORMS = {
    "fp16": ("float16", "float32", {"warps": (2, 2), "tile": (32, 16), "stages": 2}),
    "fp16 sums": ("float16", "float16", {"tile": (16, 8)}),
    "both transposed": ("bfloat16", "float32", {"a_transposed": True, "b_transposed": False, "warps": (1, 2)}),
    "int8": ("int8", "int32", {}),
    "int8 by elements": ("int8", "int32", {"a_transposed": True, "b_transposed": False}),
    "fp8": ("float8_e4m3fn", "float32", {}),
    "tf32": ("float32", "float32", {}),
    "fp64": ("float64", "float64", {"tile": (8, 8)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_emitter_multiplies_with_the_instructions_that_it_names(form):
    dtype, total, options = FORMS[form]
    program, operands, product = emitted_gemm(dtype, total, **options)
    kernel = gluon.check(program, *operands, out_idx=[2])
    support.assert_same(kernel.result, product)
    assert gluon.calls(kernel, r"mma_m\w+") and not gluon.calls(kernel, r"shuffle\w+")
    assert bool(gluon.calls(kernel, r"ldmatrix_x\w+")) == (form not in ("int8 by elements", "fp64"))
    reference.sanitize(kernel.program, [*operands, torch.empty_like(product)], outputs=[2])


@pytest.mark.parametrize("form", ["both transposed", "int8"])
def test_whole_tiles_make_the_same_product_of_shuffles(form):
    dtype, total, options = FORMS[form]
    program, operands, product = emitted_gemm(dtype, total, **options)
    kernel = tl2triton.compile(program, out_idx=[2], backend="triton")
    support.assert_same(kernel(*(x.to(support.DEVICE) for x in operands)), product)


def one_instruction(shape, kind, total, words, selector=None, saturate=False, lanes=32):
    @T.prim_func
    def main(X: T.Tensor((3, 32, 4), "uint32"), C: T.Tensor((32, 4), total)):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            a, b, places = (T.alloc_local(n, "uint32") for n in (*words, 1))
            c = T.alloc_local(4, total)
            for n, held in enumerate((a, b, places)):
                T.copy(X[n, lane, 0 : held.shape[0]], held)
            T.copy(C[lane, :], c)
            head = total, shape, "row", "col", kind, kind, total, a.data, 0, b.data, 0, c.data, 0
            if lane < lanes:
                if selector is None:
                    T.ptx_mma(*head, saturate)
                else:
                    T.ptx_mma_sp(*head, places.data, 0, selector, saturate)
            T.copy(c, C[lane, :])

    return main


@pytest.mark.parametrize(
    ("shape", "kind", "words", "selector"),
    [
        ("m16n8k64", "int4", (4, 2), None),
        ("m16n8k8", "fp16", (2, 1), None),
        ("m16n8k16", "fp16", (2, 2), 3),
        ("m16n8k32", "fp16", (4, 4), 1),
        ("m16n8k16", "tf32", (4, 4), 1),
        ("m16n8k32", "int8", (2, 2), 1),
        ("m16n8k64", "int8", (4, 4), 0),
    ],
)
def test_each_lane_holds_what_ptx_says(shape, kind, words, selector):
    dtype, total = {"fp16": (torch.half, "float32"), "tf32": (torch.float, "float32")}.get(kind, (torch.int8, "int32"))
    x = whole_numbers(3, 32, 16 // dtype.itemsize, dtype=dtype).view(torch.int32)
    nibbles = torch.tensor([0b0100, 0b1110] if kind == "tf32" else [0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110])
    x[2, :, 0] = (nibbles[torch.randint(len(nibbles), (32, 8))] << 4 * torch.arange(8)).sum(1)
    program, x = one_instruction(shape, kind, total, words, selector), x.view(torch.uint32)
    by_instruction, by_shuffles = (torch.ones(32, 4, dtype=getattr(torch, total)) for _ in range(2))
    gluon.check(program, x, by_instruction)
    support.check(program, x, by_shuffles, backend="triton", compiles=False)
    assert by_instruction.ne(1).any()


def test_a_saturating_sum_stops_at_the_largest_integer():
    x, c = torch.ones(3, 32, 16, dtype=torch.int8).view(torch.uint32), torch.full((32, 4), 2**31 - 5, dtype=torch.int32)
    gluon.check(one_instruction("m16n8k32", "int8", "int32", (4, 2), saturate=True), x, c)
    assert c.eq(2**31 - 1).all()


def test_the_sanitizer_names_an_instruction_that_half_a_warp_misses():
    program = one_instruction("m16n8k8", "fp16", "float32", (2, 1), lanes=16).program
    with pytest.raises(SanitizerError, match=r"(?s)T\.ptx_mma.*only some of a warp's lanes"):
        reference.sanitize(program, [torch.zeros(3, 32, 4, dtype=torch.uint32), torch.zeros(32, 4)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("m16n8k64", "fp16", "float32", (4, 2)), "PTX has no mma m16n8k64 of float16"),
        (("m16n8k16", "fp16", "float32", (2, 2)), "operand A of an mma takes 4 elements, which reach past the end of"),
        (("m16n8k32", "fp16", "float32", (4, 4), 2), "has no selector 2"),
    ],
)
def test_an_instruction_that_ptx_lacks_is_refused(arguments, message):
    with pytest.raises(CompileError, match=message):
        one_instruction(*arguments)


def test_rows_that_a_layout_scatters_are_still_handed_out():
    @T.prim_func
    def main(X: T.Tensor((8, 8), "float16"), Y: T.Tensor((32, 2), "float16")):
        with T.Kernel(1, threads=32):
            tile, own = T.alloc_shared((8, 8), "float16"), T.alloc_local(2, "float16")
            T.annotate_layout({tile: T.Layout((8, 8), lambda i, j: (j, i))})
            T.copy(X, tile)
            T.ptx_ldmatrix(True, 1, T.address_of(tile[T.get_thread_binding() % 8, 0]), own.data)
            T.copy(own, Y[T.get_thread_binding(), :])

    x = torch.arange(64.0).half().view(8, 8)
    support.assert_same(gluon.check(main, x, out_idx=[1]).result.view(8, 8), x.T)
