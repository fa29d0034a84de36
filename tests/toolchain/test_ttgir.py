"""Which layouts of a reduction's operand count as scattered."""

import pytest

from tl2triton.toolchain.ttgir import has_scattered_reduction

ROW, COLUMN, NEITHER = [1, 0], [0, 1], [0, 0]


def module(lanes, warps, axis, layout="#linear"):
    return f"""#linear = #ttg.linear<{{register = [], lane = {lanes}, warp = {warps}, block = []}}>
    %1 = "tt.reduce"(%0) <{{axis = {axis} : i32}}> ({{
      tt.reduce.return %a : f32
    }}) : (tensor<4x8xf32, {layout}>) -> f32"""


@pytest.mark.parametrize(
    "lanes,warps,axis,scattered",
    [
        ([COLUMN, COLUMN, ROW, ROW, NEITHER], [ROW, COLUMN], 1, False),
        ([COLUMN, COLUMN, ROW, ROW, COLUMN], [], 1, True),
        ([COLUMN, NEITHER, COLUMN, ROW, ROW], [], 1, True),
        ([COLUMN, COLUMN, ROW, ROW, COLUMN], [], 0, False),
        ([COLUMN, COLUMN, ROW, ROW, COLUMN], [ROW], 0, True),
        ([COLUMN] * 5, [COLUMN, ROW, COLUMN], 1, True),
        ([COLUMN] * 5, [COLUMN, NEITHER, COLUMN], 1, False),
    ],
)
def test_the_bits_of_the_axis_must_lie_side_by_side(lanes, warps, axis, scattered):
    assert has_scattered_reduction(module(lanes, warps, axis)) == scattered


def test_a_slice_renumbers_the_axes_and_other_layouts_are_safe():
    lanes = [COLUMN, COLUMN, ROW, ROW, COLUMN]
    assert has_scattered_reduction(module(lanes, [], 0, "#ttg.slice<{dim = 0, parent = #linear}>"))
    assert not has_scattered_reduction(module(lanes, [], 0, "#ttg.slice<{dim = 1, parent = #linear}>"))
    assert not has_scattered_reduction(module(lanes, [], 1, "#blocked"))
