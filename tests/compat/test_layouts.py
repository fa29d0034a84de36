"""CuTe's algebra, and the layouts of swizzles and of sparsity metadata."""

import pytest

import tl2triton.language as T
from tl2triton import CompileError, UnsupportedError
from tl2triton.compat import cute, sparse, tables, tir
from tl2triton.language.swizzles import SwizzleMode
from tl2triton.language.tables import row_major

parse = cute.Layout.parse


def offsets(layout):
    return [layout(n) for n in range(cute.size(layout))]


@pytest.mark.parametrize("text", ["8:1", "(4,2):(2,1)", "(2,(2,4)):(16,(1,4))", "(3,1,2):(4,7,1)"])
def test_the_algebra_keeps_its_laws(text):
    layout = parse(text)
    assert str(layout) == text and offsets(cute.coalesce(layout)) == offsets(layout)
    assert cute.cosize(layout) == max(offsets(layout)) + 1
    assert list(map(cute.left_inverse(layout), offsets(layout))) == list(range(cute.size(layout)))
    run = offsets(cute.right_inverse(layout))
    assert run[1:] and list(map(layout, run)) == list(range(len(run)))
    assert sorted(offsets(cute.make_layout([layout, cute.complement(layout, 96)]))) == list(range(96))
    assert offsets(cute.Layout.from_tilelang(layout.to_tilelang())) == offsets(layout)


def test_tiles_and_products():
    matrix, block = parse("(8,4):(4,1)"), parse("(2,2):(2,1)")
    assert offsets(cute.composition(matrix, parse("(2,4):(1,4)"))) == [matrix(n) for n in (0, 1, 4, 5, 8, 9, 12, 13)]
    assert cute.logical_divide(matrix, parse("4:1")) == parse("(4,(2,4)):(4,(16,1))")
    assert cute.blocked_product(block, cute.make_layout((3, 2))) == parse("((2,3),(2,2)):((2,4),(1,12))")
    assert cute.tiled_product(block, cute.make_layout((3, 2))) == parse("((2,2),3,2):((2,1),4,12)")
    assert cute.restrict(matrix, [tir.Range(2, 6), tir.Range.from_min_extent(3, 1)]) == (11, parse("(4):(4)"))
    with pytest.raises(CompileError, match="does not divide"):
        cute.composition(matrix, parse("4:3"))


def test_strides_may_be_axes_or_sizes():
    n = T.dynamic("n")
    assert cute.make_identity_layout((4, (2, 3)))(13) == (1, (1, 1)) and cute.compatible((n + n, 4), ((n, 2), 4))
    assert cute.make_layout((n, 4))((0, 1)).same_as(n)
    split = T.Layout((8, 16), lambda i, j: [j // 4 * 8 + j % 4, i])
    assert cute.Layout.from_tilelang_hierarchical(split) == parse("(8,(4,4)):(1@1,(1@0,8@0))")
    assert cute.Layout.from_tilelang_hierarchical(T.Layout((4, 4), lambda i, j: [i + j, j])) is None


def test_a_swizzle_is_recognised():
    buffer = tir.decl_buffer((16, 32), "float16", scope="shared")
    layout = T.make_swizzled_layout(buffer)
    assert cute.Layout.from_tilelang(layout) is None
    found = cute.ComposedLayout.from_tilelang(layout, buffer)
    assert (found.swizzle, found.layout) == (cute.Swizzle.parse("Sw<2,4,3>"), parse("(16,64):(64,1)"))
    mode = found.swizzle.to_swizzle_mode()
    assert (mode, mode.swizzle_byte_size(), mode.wgmma_layout_type()) == (SwizzleMode.SWIZZLE_64B, 64, 2)


@pytest.mark.parametrize(
    ("word", "arch", "more", "corner"),
    [("uint8", "9.0", {"block_k": 64}, [[0, 1], [8, 9]]), ("int16", "8.0", {}, [[0, 2], [8, 10]])],
)
def test_metadata_layouts_permute_the_words(word, arch, more, corner):
    layout = sparse.make_cutlass_metadata_layout(tir.decl_buffer((128, 16), word), "float16", arch, **more)
    table = row_major(tables.places(layout))
    assert sorted(table.flat) == list(range(table.size)) and table[:2, :2].tolist() == corner


def test_an_index_map_applies_its_function():
    split = tir.IndexMap.from_func(lambda i, j: (i * 4 + j // 2, j % 2), index_dtype="int32")
    assert (split.map_indices([1, 3]), split.map_shape([8, 8])) == ([5, 1], [32, 2])


def test_a_layout_has_an_inverse_and_an_equal():
    tiled = T.Layout((8, 12), lambda i, j: [j // 4, i % 2 * 4 + j % 4, i // 2])
    assert tiled.inverse().input_size == [3, 8, 4]
    assert all(tiled.inverse()(*tiled(i, j)) == [i, j] for i in range(8) for j in range(12))
    twice = T.make_gemm_fragment_8x8().replicate(2)
    assert twice.inverse()(1, 32 + 4 * 5 + 2) == [5, 5, 1]
    assert twice.is_equal(T.make_gemm_fragment_8x8().replicate(2))
    assert not twice.is_equal(T.make_gemm_fragment_8x8().replicate(4))
    with pytest.raises(UnsupportedError, match="without gaps"):
        T.Layout((8,), lambda i: [2 * i]).inverse()
