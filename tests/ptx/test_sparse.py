"""2:4 sparse products: each kept element meets the row of B that its metadata names."""

import numpy as np
import pytest

from tests.ptx import Unsupported, card
from tests.ptx.snippets import EXECUTORS, kernel, rows
from tests.ptx.test_matrices import _A, _accumulator, _fragments
from tests.ptx.test_wgmma import ARRIVE, COMMIT, READY, WAIT, D, describe
from tests.ptx.types import DTYPES, width_of

_PAIRS = np.array([(i, j) for i in range(4) for j in range(i + 1, 4)])
A, B = "{r4, r5, r6, r7}", "{r12, r13, r14, r15}"


def _sparse(kept, kind):
    """A whole matrix with these elements in random places, and the field for each group of its elements."""
    places, fields = _PAIRS, _PAIRS @ [1, 4]
    if kind == "tf32":
        places, fields = np.array([[0], [1]]), np.array([0b0100, 0b1110])
    elif width_of(kind) == 4:
        places = (2 * _PAIRS[..., None] + [0, 1]).reshape(-1, 4)
    groups = kept.reshape(len(kept), -1, places.shape[1])
    choices = np.random.default_rng(1).integers(0, len(places), groups.shape[:2])
    whole = np.zeros((*choices.shape, 2 * places.shape[1]))
    np.put_along_axis(whole, places[choices], groups, 2)
    return whole.reshape(len(kept), -1), fields[choices]


def _metadata(fields, kind, selector):
    """A register for each thread."""
    words = np.zeros((2 * len(fields), 1), np.uint32)
    for (row, group), field in np.ndenumerate(fields):
        first, is_lower = row // 16 * 32 + row % 8 * 4 + selector * fields.shape[1] // 4 % 4, row % 16 // 8
        if width_of(kind) >= 16:
            thread, bit = first + group // 4, 16 * is_lower + group % 4 * 4
        else:
            thread, bit = first + is_lower + group // 8 * 2, group % 8 * 4
        words[thread] |= np.uint32(field << bit)
    return words


def _by_warp(matrix, place, kind):
    return np.vstack([_fragments(part, place, kind) for part in matrix.reshape(-1, 16, matrix.shape[1])])


def _held(kept, kind):
    return _by_warp(kept, _A[f"m16n8k{kept.shape[1]} {width_of(kind)}"], kind)


def _side_by_side(*parts):
    return np.hstack([part.view(np.uint8) for part in parts])


def _mma(total, kind, selector, registers=4, fields=None, **settings):
    """A and B each have that many `registers`."""
    run, random = 32 // width_of(kind), np.random.default_rng(0)
    kept, b = random.integers(1, 5, (16, 2 * registers * run)), random.integers(0, 5, (4 * registers * run, 8))
    a, right = _sparse(kept, kind)
    of_b = _fragments(b, lambda g, t, i: (run * t + i % run + i // run * 4 * run, g), kind)
    metadata = _metadata(right if fields is None else np.full_like(right, fields), kind, selector)
    form, size = f"m16n8k{len(b)}.row.col.{total}.{kind}.{kind}.{total}", 4 * registers
    x, y = (A, B) if registers == 4 else ("{r4, r5}", "{r12, r13}")
    body = f"""mad.wide.u32 data, t, {3 * size}, data; ld.global.v{registers}.b32 {x}, [data];
        ld.global.v{registers}.b32 {y}, [data+{size}]; ld.global.b32 r11, [data+{2 * size}];
        mma.sp::ordered_metadata.sync.aligned.{form} {D}, {x}, {y}, {{r, r, r, r}}, r11, {selector};
        st.global.v4.b32 [out], {D};"""
    data = _side_by_side(_held(kept, kind), of_b, metadata.repeat(registers, 1))
    got = rows(body, DTYPES[total], 4, data=data, **settings)
    np.testing.assert_array_equal(got, _fragments(a @ b, _accumulator, total))
    return body


FORMS = [
    *(("f32", "f16", 0), ("f32", "bf16", 1), ("f32", "f16", 3, 2), ("f32", "bf16", 2, 2)),
    *(("f32", "tf32", 1), ("f32", "tf32", 3, 2), ("s32", "s8", 0), ("s32", "u8", 0), ("s32", "s8", 1, 2)),
    *(("s32", "s4", 0), ("s32", "u4", 1, 2)),
]


@pytest.mark.parametrize("execute", EXECUTORS)
def test_mma(execute):
    assert card.assemble(kernel("\n".join(_mma(*form, execute=execute) for form in FORMS)).text)


@pytest.mark.parametrize(
    "kind, selector, fields, message",
    [
        ("f16", 0, 0b0000, "0b0000 is undefined"),
        ("f16", 0, 0b0001, "0b0001 is undefined"),
        ("tf32", 0, 0b1000, "0b1000 is undefined"),
        ("s8", 1, None, "selector"),
    ],
)
def test_what_the_isa_leaves_undefined(kind, selector, fields, message):
    with pytest.raises(Unsupported, match=message):
        _mma("s32" if kind == "s8" else "f32", kind, selector, fields=fields)


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("in_registers", [False, True], ids=["shared", "registers"])
@pytest.mark.parametrize(
    "total, kind, selector, turned",
    [("f32", "f16", 0, 0), ("f32", "bf16", 1, 1), ("s32", "s8", 0, 0), ("f32", "e4m3", 0, 0)],
)
def test_wgmma(total, kind, selector, turned, in_registers, execute):
    """With no swizzle, as in the dense test: core matrices of 8 lines of 16 bytes, of which those of A overlap."""
    run = 16 // DTYPES[kind].itemsize
    memory = np.random.default_rng(0).integers(-4, 5, 64 * run).astype(DTYPES[kind])

    def core(start):
        lines = memory[start // memory.itemsize :][: 8 * run].reshape(8, run).astype(np.float64)
        return lines.T if turned else lines

    kept = np.block([[core(64 * i + 128 * j) for j in range(2)] for i in range(8)])
    (a, fields), b = _sparse(kept, kind), np.hstack([core(512 + 128 * j) for j in range(4)]).T
    own = _side_by_side(_held(kept, kind), _metadata(fields, kind, selector).repeat(4, 1))
    immediates = ", 1, 1" * (total == "f32") + f", {turned}" * (2 - in_registers) * (run == 8)
    body = f"""{READY} {describe("d2", 0, 128, 64)} {describe("d3", 512, 128, 0)} mad.wide.u32 d, t, 32, data;
        ld.global.v4.b32 {A}, [d+1024]; ld.global.b32 r11, [d+1040]; {ARRIVE}
        wgmma.mma_async.sp.sync.aligned.m64n8k{4 * run}.{total}.{kind}.{kind}
            {D}, {A if in_registers else "d2"}, d3, r11, {selector}, 0{immediates};
        {COMMIT} {WAIT} st.global.v4.b32 [out], {D};"""
    got = rows(body, DTYPES[total], 4, 128, data=np.append(memory.view(np.uint8), own), execute=execute)
    np.testing.assert_array_equal(got, _by_warp(a @ b, _accumulator, total))
    assert card.assemble(kernel(body).text)


def test_b_is_too_deep_for_the_narrowest_swizzle():
    product = f"wgmma.mma_async.sp.sync.aligned.m64n8k32.f32.f16.f16 {D}, {A}, d3, r11, 0, 0, 1, 1, 0;"
    with pytest.raises(Unsupported, match="longer than the descriptor's swizzle"):
        rows(f"mov.b64 d3, {3 << 62}; mov.b32 r11, 0x44444444; {ARRIVE} {product}", np.int32, 1, 128)
