"""`wgmma` on hand-written PTX: the forms that Triton does not emit, and each misuse."""

import numpy as np
import pytest

from tests.ptx import Deadlock, Divergence, OutOfBounds, Race, Unsupported, card
from tests.ptx.snippets import EXECUTORS, kernel, rows
from tests.ptx.types import DTYPES

PLACE = "mov.u32 r8, tile; mad.lo.u32 r9, t, 8, r8; mad.wide.u32 d, t, 8, data;"
STORE = f"{PLACE} ld.global.b64 d1, [d]; st.shared.b64 [r9], d1;"
COPY = f"{PLACE} cp.async.ca.shared.global [r9], [d], 8; cp.async.commit_group;"
FENCE, SYNC, ARRIVE = "fence.proxy.async;", "bar.sync 0;", "wgmma.fence.sync.aligned;"
READY = f"{STORE} {FENCE} {SYNC}"
COMMIT, WAIT = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
OVERWRITE = "st.shared.b64 [r9], 1;"
D = "{r0, r1, r2, r3}"


def describe(name, start, leading, stride):
    fields = start >> 4 | leading >> 4 << 16 | stride >> 4 << 32
    return f"shr.u32 r10, r8, 4; cvt.u64.u32 {name}, r10; add.u64 {name}, {name}, {fields};"


def product(form="k16.f32.f16.f16", operands="d2, d3, 0, 1, 1, 0, 0"):
    return f"wgmma.mma_async.sync.aligned.m64n8{form} {D}, {operands};"


DESCRIBE = describe("d2", 0, 128, 64) + describe("d3", 512, 256, 0)
"""With no swizzle. The groups of 8 rows of A overlap, so that it fits in the tile."""
START = f"{DESCRIBE} {ARRIVE} {product()} {COMMIT}"
FROM_REGISTERS = f"{DESCRIBE} {ARRIVE} {product(operands='{r4, r5, r6, r7}, d3, 0, 1, 1, 0')} {COMMIT}"
OTHER = product().replace(D, "{r12, r13, r14, r15}")
WAIT_FOR_OLDER = "wgmma.wait_group.sync.aligned 1;"


def _operands(memory, turned):
    """A and B, from core matrices of 8 lines of 16 bytes. `leading` is the step along K, `stride` along M."""
    run = 16 // memory.itemsize

    def core(start):
        lines = memory[start // memory.itemsize :][: 8 * run].reshape(8, run).astype(np.float64)
        return lines.T if turned else lines

    a = np.block([[core(64 * i + 128 * j) for j in range(2)] for i in range(8)])
    return a, np.hstack([core(512), core(768)]).T


def _result(body, memory, dtype=np.float32, **settings):
    held = rows(f"{body} st.global.v4.b32 [out], {D};", dtype, 4, 128, data=memory, **settings)
    t, i = np.arange(128)[:, None], np.arange(4)
    result = np.empty((64, 8))
    result[t // 32 * 16 + t % 32 // 4 + i // 2 * 8, t % 4 * 2 + i % 2] = held
    return result


def _memory(kind="f16"):
    return np.random.default_rng(0).integers(-4, 5, 1024 // DTYPES[kind].itemsize).astype(DTYPES[kind])


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize(
    "form, immediates, sign",
    [
        ("k16.f32.f16.f16", ", 1, 1, 0, 0", 1),
        ("k16.f32.bf16.bf16", ", -1, 1, 1, 1", -1),
        ("k8.f32.tf32.tf32", ", -1, -1", 1),
        ("k32.f32.e5m2.e5m2", ", 1, -1", -1),
        ("k32.s32.u8.u8", "", 1),
    ],
)
def test_a_product_with_no_swizzle_is_set_and_then_added(form, immediates, sign, execute):
    _, total, kind, _ = form.split(".")
    steps = "".join(product(form, f"d2, d3, {adds}{immediates}") for adds in "pq")
    body = f"{READY} {DESCRIBE} setp.ne.u32 p, t, t; setp.eq.u32 q, t, t; {ARRIVE} {steps} {COMMIT} {WAIT}"
    a, b = _operands(_memory(kind), immediates.endswith("1, 1, 1"))
    np.testing.assert_array_equal(_result(body, _memory(kind), DTYPES[total], execute=execute), 2 * sign * a @ b)
    assert card.assemble(kernel(body).text)


@pytest.mark.parametrize(
    "body",
    [
        f"{STORE} {SYNC} {FENCE} {START} {WAIT}",
        f"{COPY} cp.async.wait_group 0; {FENCE} {SYNC} {START} {WAIT}",
        f"{READY} {START} {COMMIT} wgmma.wait_group.sync.aligned 1; {SYNC} {OVERWRITE}",
        f"setmaxnreg.dec.sync.aligned.u32 40; setmaxnreg.inc.sync.aligned.u32 232; {READY} {START} {WAIT}",
        f"{READY} {START} {OTHER} {COMMIT} {WAIT_FOR_OLDER}",
        f"{READY} {START} mov.b32 r4, r0; mov.b32 r0, 0; add.u32 r0, r0, 1; {WAIT} add.u32 r0, r4, 0;",
        f"{READY} {FROM_REGISTERS} add.u32 r11, r4, 1; {WAIT} add.u32 r4, r4, 1; {START} {WAIT}",
    ],
    ids=[
        *("the reader fences", "a copy", "an older group is complete", "registers are handed over"),
        *("another product runs on", "an accumulator is moved", "A is read"),
    ],
)
def test_what_is_ordered_is_no_fault(body):
    for ahead in (None, "first", "last"):
        np.testing.assert_array_equal(_result(body, _memory(), ahead=ahead), np.matmul(*_operands(_memory(), False)))


FAULTS = [
    (Race, "no barrier", f"{STORE} {FENCE} {START}"),
    (Race, "no fence.proxy.async", f"{STORE} {SYNC} {START}"),
    (Race, "no fence.proxy.async", f"{FENCE} {STORE} fence.proxy.async.global; {SYNC} {START}"),
    (Race, "no fence.proxy.async", f"{COPY} {FENCE} cp.async.wait_group 0; {SYNC} {START}"),
    (Race, "cp.async that is not waited for", f"{COPY} {FENCE} {SYNC} {START}"),
    (Race, "wgmma that is not waited for", f"{READY} {START} {SYNC} {OVERWRITE}"),
    (Race, "wgmma that is not waited for", f"{READY} {START} wgmma.wait_group.sync.aligned 1; {SYNC} {OVERWRITE}"),
    (Race, "wgmma that is not waited for", f"{READY} {DESCRIBE} {ARRIVE} {product()} {WAIT} {SYNC} {OVERWRITE}"),
    (Race, "no barrier", f"{READY} {START} {WAIT} {OVERWRITE}"),
    (Race, "uses an accumulator", f"{READY} {START}"),
    (Race, "uses an accumulator", f"{READY} {START} add.u32 r0, t, 1; {WAIT}"),
    (Race, "uses an accumulator", f"{READY} {START} {WAIT_FOR_OLDER}"),
    (Race, "uses an accumulator", f"{READY} {START} {product()} {COMMIT} {WAIT_FOR_OLDER}"),
    (Race, "uses an accumulator", f"{READY} {DESCRIBE} {ARRIVE} {product()} {WAIT}"),
    (Race, "uses an accumulator", f"{READY} {START} mov.b32 r4, r0; add.u32 r5, r4, 1; {WAIT}"),
    (Race, "uses an accumulator", f"{READY} {START} mov.b32 {{h0, h1}}, r0; {WAIT}"),
    (Race, "uses an accumulator", f"{READY} {START} {OTHER.replace('d2, d3, 0, 1, 1, 0', D + ', d3, 0, 1, 1')} {WAIT}"),
    (Race, "overwrites the A operand", f"{READY} {FROM_REGISTERS} add.u32 r4, t, 1; {WAIT}"),
    (Race, "no wgmma.fence", f"{READY} {DESCRIBE} {product()}"),
    (OutOfBounds, "shared", f"{READY} {DESCRIBE} add.u64 d3, d3, 9; {ARRIVE} {product()}"),
    (Divergence, "a descriptor", f"{READY} {DESCRIBE} cvt.u64.u32 d2, t; {ARRIVE} {product()}"),
    (Deadlock, "all four warps", f"setp.lt.u32 p, t, 96; @p {ARRIVE}"),
    (Unsupported, "unknown instruction", product("k8.f32.f16.f16")),
    (Unsupported, "0 transpositions", product("k8.f32.tf32.tf32")),
    (Unsupported, "multiple of 8", "setmaxnreg.inc.sync.aligned.u32 100;"),
    (Unsupported, "cannot grow", "setmaxnreg.dec.sync.aligned.u32 96; setmaxnreg.inc.sync.aligned.u32 40;"),
]


@pytest.mark.parametrize("kind, message, body", FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_reported(kind, message, body):
    with pytest.raises(kind, match=message):
        _result(body, _memory())
