"""Each element of a matrix instruction is where the PTX ISA's formulas put it."""

import numpy as np
import pytest

from tests.ptx.snippets import EXECUTORS, rows
from tests.ptx.types import DTYPES, NIBBLES, width_of

# The (row, column) of element i in the lane of group g with number t in it.
_A = {
    "m16n8k16 16": lambda g, t, i: (g + 8 * (i in (2, 3, 6, 7)), 2 * t + (i & 1) + 8 * (i >= 4)),
    "m16n8k8 16": lambda g, t, i: (g + 8 * (i >= 2), 2 * t + (i & 1)),
    "m16n8k8 32": lambda g, t, i: (g + 8 * (i in (1, 3)), t + 4 * (i >= 2)),
    "m16n8k32 8": lambda g, t, i: (g + 8 * (4 <= i < 8 or i >= 12), 4 * t + (i & 3) + 16 * (i >= 8)),
    "m16n8k4 32": lambda g, t, i: (g + 8 * i, t),
    "m8n8k16 8": lambda g, t, i: (g, 4 * t + i),
    "m16n8k16 8": lambda g, t, i: (g + 8 * (i >= 4), 4 * t + (i & 3)),
    "m8n8k32 4": lambda g, t, i: (g, 8 * t + i),
    "m16n8k32 4": lambda g, t, i: (g + 8 * (i >= 8), 8 * t + (i & 7)),
    "m16n8k64 4": lambda g, t, i: (g + 8 * (8 <= i < 16 or i >= 24), 8 * t + (i & 7) + 32 * (i >= 16)),
    "m8n8k4 64": lambda g, t, i: (g, t),
    "m16n8k16 64": lambda g, t, i: (g + 8 * (i % 2), 2 * i + t if i % 2 == 0 else 2 * i - 2 + t),
}
_B = {
    16: lambda g, t, i: (2 * t + (i & 1) + 8 * (i >= 2), g),
    32: lambda g, t, i: (t + 4 * i, g),
    8: lambda g, t, i: (4 * t + (i & 3) + 16 * (i >= 4), g),
    4: lambda g, t, i: (8 * t + (i & 7) + 32 * (i >= 8), g),
    64: lambda g, t, i: (t + 4 * i, g),
}
PRODUCTS = [
    *("m16n8k16 f32.f16.f16", "m16n8k16 f16.f16.f16", "m16n8k8 f32.bf16.bf16", "m16n8k8 f32.tf32.tf32"),
    *("m16n8k32 s32.s8.u8", "m16n8k32 f32.e4m3.e5m2", "m8n8k4 f64.f64.f64", "m16n8k16 f64.f64.f64"),
    *("m16n8k16 f32.bf16.bf16", "m16n8k32 s32.s8.s8", "m16n8k32 f32.e5m2.e4m3"),
    *("m16n8k8 f16.f16.f16", "m16n8k4 f32.tf32.tf32", "m8n8k16 s32.s8.u8", "m16n8k16 s32.s8.s8"),
    *("m8n8k32 s32.s4.u4", "m16n8k32 s32.s4.s4", "m16n8k64 s32.s4.u4"),
]


def _accumulator(g, t, i):
    return g + 8 * (i >= 2), 2 * t + (i & 1)


def _fragments(matrix, place, kind):
    held = [[matrix[place(lane // 4, lane % 4, i)] for i in range(matrix.size // 32)] for lane in range(32)]
    if kind in NIBBLES:
        return ((np.array(held).astype(int) & 15).reshape(32, -1, 2) @ [1, 16]).astype(np.uint8)
    return np.array(held).astype(DTYPES[kind])


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_mma(product, execute):
    shape, total, left, right = product.replace(".", " ").split()
    m, n, k = map(int, shape[1:].replace("n", "k").split("k"))
    random, bits = np.random.default_rng(0), width_of(left)
    a, b, c = random.integers(-4, 5, (m, k)), random.integers(0, 5, (k, n)), random.integers(-99, 99, (m, n))
    # The digits that tf32 lacks are dropped.
    given = a * (1 + 3 * 2.0**-13) if left == "tf32" else a
    held = [(given, _A[f"{shape} {bits}"], left), (b, _B[bits], right), (c, _accumulator, total)]
    parts = [_fragments(*operand).view(np.uint8) for operand in held]
    size, stem, data = *((8, "d") if total == "f64" else (4, "r")), np.hstack(parts)
    names = np.split(
        [f"{stem}{n}" for n in range(data.shape[1] // size)], np.cumsum([p.shape[1] // size for p in parts])
    )
    x, y, z = (f"{{{', '.join(part)}}}" for part in names[:3])
    lines = [f"mad.wide.u32 data, t, {data.shape[1]}, data;"]
    lines += [f"ld.global.b{8 * size} {name}, [data+{n * size}];" for n, name in enumerate(np.concatenate(names))]
    lines += [f"mma.sync.aligned.{shape}.row.col.{total}.{left}.{right}.{total} {z}, {x}, {y}, {z};"]
    lines += [f"st.global.b{8 * size} [out+{n * size}], {name};" for n, name in enumerate(names[2])]
    got = rows("\n".join(lines), DTYPES[total], m * n // 32, data=data, execute=execute)
    np.testing.assert_array_equal(got, _fragments(a @ b + c, _accumulator, total))


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize(
    "form, total", [("k16.row.col.satfinite.s32.u8.s8", -4080), ("k32.row.col.satfinite.s32.u4.s4", -480)]
)
def test_mma_saturates(form, total, execute):
    body = f"""mov.b32 r2, -1; mov.b32 r3, {-(2**31) + 9};
        mma.sync.aligned.m8n8{form}.s32 {{r0, r1}}, {{r2}}, {{r2}}, {{r, r3}}; st.global.v2.b32 [out], {{r0, r1}};"""
    assert rows(body, np.int32, 2, execute=execute).tolist() == [[total, -(2**31)]] * 32


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix_and_stmatrix(count, trans, execute):
    """Lane l names row 31 - l of the tile. What is stored back, at the lane's own row, is what was there."""
    tile = np.arange(256, dtype=np.uint16).reshape(32, 8)
    held = f"{{{', '.join(f'r{n}' for n in range(count))}}}"
    body = f"""mad.wide.u32 data, t, 16, data; ld.global.v4.b32 {{r0, r1, r2, r3}}, [data];
        mov.u32 r8, tile; mad.lo.u32 r9, t, 16, r8; st.shared.v4.b32 [r9], {{r0, r1, r2, r3}}; bar.sync 0;
        mad.lo.s32 r10, t, -16, r8; ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {held}, [r10+496];
        st.global.v4.b32 [out], {{r0, r1, r2, r3}};
        stmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 [r9+512], {held}; bar.sync 0;
        ld.shared.v4.b32 {{r0, r1, r2, r3}}, [r9+512]; st.global.v4.b32 [out+16], {{r0, r1, r2, r3}};"""
    got = rows(body, np.uint16, 16, data=tile, execute=execute)
    matrices = [matrix.T if trans else matrix for matrix in tile[::-1].reshape(4, 8, 8)[:count]]
    np.testing.assert_array_equal(
        got[:, : 2 * count], np.hstack([_fragments(x, _accumulator, "u16") for x in matrices])
    )
    np.testing.assert_array_equal(got[: 8 * count, 8:], tile[::-1][: 8 * count])
