"""Fragments as raw registers, the emitters of sparse and rearranged operands, and the maps of lanes."""

import pytest
import torch

import tl2triton.language as T
from tests import support
from tests.backends import gluon
from tests.intrinsics.test_wgmma import evaluated
from tests.rewrites import whole_numbers
from tl2triton.errors import UnsupportedError
from tl2triton.language import lane_layouts
from tl2triton.language.emitter_kinds import INT4TensorCoreIntrinEmitter, TransformKind


def in_fragments(annotates=True, threads=128):
    emitter = T.TensorCoreIntrinEmitter("float16", "float16", "float32", False, True, 2, 2, 16, 16, chunk=32)

    @T.prim_func
    def main(A: T.Tensor((32, 32), "float16"), B: T.Tensor((32, 32), "float16"), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_fragment((32, 32), "float16"), T.alloc_fragment((32, 32), "float16")
            tile, c = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.annotate_layout({a: emitter.make_mma_load_layout(a), b: emitter.make_mma_load_layout(b, "B")})
            if annotates:
                T.annotate_layout({c: emitter.make_mma_store_layout(c)})
            T.copy(A, a)
            T.copy(B, tile)
            for i, j in T.Parallel(32, 32):
                c[i, j] = i - j
            for k in T.unroll(2):
                emitter.ldmatrix_b(b, tile, k)
                for j in T.unroll(2):
                    operands = a.data, 8 * k, b.data, 4 * j, c.data, 4 * j
                    T.ptx_mma("float32", "m16n8k16", "row", "col", "fp16", "fp16", "fp32", *operands)
            T.copy(c, C)

    return main


def test_a_fragment_with_a_layout_is_also_each_threads_registers():
    x, y = (whole_numbers(32, 32, dtype=torch.half) for _ in range(2))
    kernel = gluon.check(in_fragments(), x, y, out_idx=[2])
    support.assert_same(kernel.result, x.float() @ y.float().T + torch.arange(32)[:, None] - torch.arange(32))
    assert gluon.calls(kernel, r"mma_m\w+")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"annotates": False}, "no layout says what they hold"), ({"threads": 256}, "whose layout is for 128")],
)
def test_registers_that_no_layout_gives_are_refused(options, message):
    with pytest.raises(UnsupportedError, match=message):
        in_fragments(**options)


def test_replicas_cannot_be_given_different_values():
    emitter = T.TensorCoreIntrinEmitter("float16", "float16", "float32", False, True, 1, 2, 16, 16)
    with pytest.raises(UnsupportedError, match="replicas of a different values"):

        @T.prim_func
        def main():
            with T.Kernel(1, threads=64):
                a, tile = T.alloc_fragment((16, 16), "float16"), T.alloc_shared((64, 8), "float16")
                T.annotate_layout({a: emitter.make_mma_load_layout(a)})
                T.ptx_ldmatrix(False, 4, T.address_of(tile[T.get_thread_binding(), 0]), a.data)


def sparse(M, K, dtype, words):
    """The kept elements, their places, and the dense matrix."""
    each = 1 if dtype is torch.float else 2
    choices = torch.tensor([[0, 1], [2, 3]] if each == 1 else [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]])
    places = choices[torch.randint(len(choices), (M, K // (2 * each)))]
    kept = whole_numbers(M, K // 2, dtype=dtype)
    at = places if each == 2 else places[..., :1] // 2
    dense = torch.zeros(*at.shape[:2], 2 * each).scatter(2, at, kept.float().view(at.shape)).view(M, K)
    return kept, (places.view(M, -1, 4) << 2 * torch.arange(4)).sum(2).to(torch.uint8).view(words), dense


@pytest.mark.parametrize(
    ("by", "dtype", "words"),
    [
        ("warps", "float16", "int16"),
        ("warps", "int8", "uint8"),
        ("warps", "float32", "uint8"),
        ("groups", "float16", "uint8"),
        ("groups in registers", "int8", "int32"),
    ],
)
def test_the_sparse_emitters_multiply_the_dense_matrix(by, dtype, words):
    total, K = "int32" if dtype == "int8" else "float32", 1024 // T.dtype(dtype).bits
    kind = T.SparseTensorCoreIntrinEmitter if by == "warps" else T.WGSparseTensorCoreIntrinEmitter
    emitter = kind(dtype, words, dtype, total, False, True, False, 4, 1, 16, 16, K)
    kept, places, dense = sparse(64, K, getattr(torch, dtype), getattr(torch, words))
    y = whole_numbers(16, K, dtype=kept.dtype)

    @T.prim_func
    def main(
        A: T.Tensor(kept.shape, dtype),
        E: T.Tensor(places.shape, words),
        B: T.Tensor(y.shape, dtype),
        C: T.Tensor((64, 16), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, e, b = (T.alloc_shared(x.shape, x.dtype) for x in (A, E, B))
            c = T.alloc_fragment((64, 16), total) if by == "groups" else T.alloc_local(8, total)
            T.annotate_layout({a: T.make_swizzled_layout(a), b: T.make_swizzled_layout(b)})
            for tensor, tile in ((A, a), (E, e), (B, b)):
                T.copy(tensor, tile)
            T.clear(c)
            if by == "warps":
                own_a, own_b = T.alloc_local(emitter.local_size_a, dtype), T.alloc_local(emitter.local_size_b, dtype)
                own_e = T.alloc_local(emitter.local_size_e, words)
                for k in T.serial(2):
                    emitter.ldmatrix_a(own_a, a, k)
                    emitter.ldmatrix_e(own_e, e, k)
                    emitter.ldmatrix_b(own_b, b, k)
                    emitter.mma_sp(own_a, own_e, own_b, c)
            else:
                if by == "groups":
                    T.annotate_layout({c: emitter.make_mma_store_layout(c)})
                emitter._assign_a_shared_layout(T.make_swizzled_layout(a))
                emitter._assign_b_shared_layout(T.make_swizzled_layout(b))
                emitter.wgmma_ss(a, e, b, c)
            emitter.stmatrix(c, C)

    found = (
        gluon.check(main, kept, places, y, out_idx=[3]).result
        if by == "groups in registers"
        else evaluated(main, kept, places, y, shape=(64, 16))
    )
    support.assert_same(found, dense @ y.float().T)


@pytest.mark.parametrize("form", ["rs", "sp_rs", "sp_ss"])
def test_raw_wgmma_takes_registers_as_a_warps_mma_does(form):
    emitter = T.SparseTensorCoreIntrinEmitter(
        "float16", "int16", "float16", "float32", False, True, False, 4, 1, 16, 8, 32
    )
    kept, places, dense = sparse(64, 32, torch.half, torch.int16)
    y = whole_numbers(8, 32, dtype=torch.half)

    @T.prim_func
    def main(
        A: T.Tensor((64, 16), "float16"),
        E: T.Tensor((64, 2), "int16"),
        B: T.Tensor((8, 32), "float16"),
        C: T.Tensor((64, 8), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((8, 32), "float16")
            own, e, c = T.alloc_local(8, "float16"), T.alloc_local(2, "int16"), T.alloc_local(4, "float32")
            left, right = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
            T.annotate_layout({a: T.make_swizzled_layout(a), b: T.make_swizzled_layout(b)})
            T.copy(A, a)
            T.copy(B, b)
            emitter.ldmatrix_a(own, a, 0)
            emitter.ldmatrix_e(e, E, 0)
            T.initialize_wgmma_descriptor(left, a.data, 3, 1, 16)
            T.initialize_wgmma_descriptor(right, b.data, 2, 1, 32)
            kinds, rest = ("fp16", "fp16", "fp32"), (right.data, 0, c.data, 0, 0, 1, 1)
            if form == "rs":
                T.ptx_wgmma_rs("float32", "m64n8k16", True, *kinds, own.data, 0, *rest)
            elif form == "sp_rs":
                T.ptx_wgmma_sp_rs("float32", "m64n8k32", True, *kinds, own.data, 0, e.data, 0, 0, *rest)
            else:
                T.ptx_wgmma_sp_ss("float32", "m64n8k32", True, True, *kinds, left.data, 0, e.data, 0, 1, *rest)
            emitter.stmatrix(c, C)

    product = kept.float() @ y[:, :16].float().T if form == "rs" else dense @ y.float().T
    support.assert_same(evaluated(main, kept, places, y, shape=(64, 8)), product)


def one_step(emitter, a, b, sizes):
    @T.prim_func
    def main(A: T.Tensor(a, emitter.a_dtype), B: T.Tensor(b, emitter.b_dtype), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=emitter.threads):
            tiles = [T.alloc_shared(x.shape, x.dtype) for x in (A, B)]
            own = [T.alloc_local(size, A.dtype) for size in sizes]
            c = T.alloc_local(16, emitter.accum_dtype)
            T.copy(A, tiles[0])
            T.copy(B, tiles[1])
            T.clear(c)
            emitter.ldmatrix_a(own[0], tiles[0], 0)
            emitter.ldmatrix_b(own[1], tiles[1], 0)
            emitter.mma(*own, c)
            emitter.stmatrix(c, C)

    return main


def rearranged(x, kind, matrix):
    if kind is TransformKind.NonTransform:
        return x
    lane, position = torch.arange(256) // 8, torch.arange(256) % 8
    row, column = {
        TransformKind.InterWarpTransform: (lane // 2, lane % 2 * 8 + position),
        TransformKind.IntraWarpTransform: T.get_ldmatrix_offset(
            matrix.upper(), lane, position, 16, "float16", matrix == "b"
        ),
        TransformKind.LDMatrixTransform: getattr(lane_layouts, f"mma_load_{matrix}_32x8_to_shared_16x16_layout")(
            lane, position
        ),
    }[kind]
    return x.view(2, 16, 16)[:, row, column].reshape(2, 1, 16, 16)


@pytest.mark.parametrize("kind", TransformKind)
def test_operands_that_were_rearranged_give_the_same_product(kind):
    emitter = T.TensorCoreIntrinEmitterWithLadderTransform(
        "float16", "float16", "float32", False, True, 2, 1, 16, 32, transform_kind_a=kind, transform_kind_b=int(kind)
    )
    x, y = (whole_numbers(32, 16, dtype=torch.half) for _ in range(2))
    a, b = rearranged(x, kind, "a"), rearranged(y, kind, "b")
    found = evaluated(one_step(emitter, a.shape, b.shape, (8, 16)), a, b, shape=(32, 32))
    support.assert_same(found, x.float() @ y.float().T)


def test_the_packed_emitter_multiplies_halves_of_bytes():
    emitter = INT4TensorCoreIntrinEmitter("int8", "int8", "int32", False, True, 2, 1, 16, 32, 32)
    x, y = (whole_numbers(32, 64, dtype=torch.int8) for _ in range(2))
    a, b = (z[:, ::2] & 15 | z[:, 1::2] << 4 for z in (x, y))
    found = evaluated(one_step(emitter, a.shape, b.shape, (16, 32)), a, b, shape=(32, 32))
    support.assert_same(found, x.float() @ y.float().T)


def test_the_maps_of_lanes_and_of_elements_are_inverses():
    assert lane_layouts.shared_16x16_to_mma_32x8_layout_sr_a(9, 11) == (5, 7)
    lane, position = torch.arange(512) // 16, torch.arange(512) % 16
    row, column = lane_layouts.mma_load_b_32x16_to_shared_16x32_layout(lane, position)
    found = lane_layouts.shared_16x32_to_mma_32x16_layout_rs_b(column, row)
    assert torch.equal(torch.stack(found), torch.stack((lane, position)))


@pytest.mark.parametrize(("layouts", "total"), [(("row", "col"), "float32"), (("col", "row"), "float16")])
def test_voltas_instruction_makes_four_products(layouts, total):
    @T.prim_func
    def main(X: T.Tensor((2, 32, 4), "float16"), C: T.Tensor((32, 8), "float32")):
        with T.Kernel(1, threads=32):
            a, b, c = T.alloc_local(4, "float16"), T.alloc_local(4, "float16"), T.alloc_local(8, total)
            T.copy(X[0, T.get_thread_binding(), :], a)
            T.copy(X[1, T.get_thread_binding(), :], b)
            T.fill(c, 1)
            T.ptx_mma_sm70("m16n16k4", *layouts, "fp16", "fp16", total, a.data, 0, b.data, 0, c.data, 0)
            T.copy(c, C[T.get_thread_binding(), :])

    x = whole_numbers(2, 32, 4, dtype=torch.half)
    # Operand, half of the warp, product, lane of the quad, position.
    parts = x.float().view(2, 2, 4, 4, 4)
    a, b = parts.permute((0, 2, 1, 3, 4) if layouts[0] == "row" else (0, 2, 1, 4, 3)).reshape(2, 4, 8, 4)
    lane, n = torch.arange(32)[:, None], torch.arange(8)
    row, column = (lane % 4, n) if total == "float16" else ((lane & 1) + (n & 2), (n & 4) + (lane & 2) + (n & 1))
    expected = (a @ b.mT + 1)[lane % 16 // 4, lane // 16 * 4 + row, column]
    support.assert_same(evaluated(main, x, shape=(32, 8)), expected)
