"""The forms that CUDA C compiles to, as they stand once a function's body is pasted into a kernel."""

import pytest

from tests.ptx import OutOfBounds, card
from tests.ptx.snippets import EXECUTORS, each, kernel

TABLES = """.const .align 1 .b8 pad[3]; .const .align 4 .b8 table[16] = {7, 0, 0, 0, 8, 0, 0, 0, 9};
    .global .align 4 .s32 numbers[3] = {1, -2, 3}; and.b32 r1, t, 3;"""
SPACES = f"""{TABLES} .local .align 4 .b8 own[4]; .shared .align 4 .b32 words[64];
    st.local.b32 [own], t; mov.u64 d, words; mad.wide.u32 d, t, 4, d; st.shared.b32 [d], 5;
    cvta.shared.u64 d, d; setp.eq.u32 p, r1, 1; @p cvta.local.u64 d, own;
    setp.eq.u32 p, r1, 2; @p cvta.const.u64 d, table; setp.eq.u32 p, r1, 3; @p cvta.global.u64 d, numbers;"""

# The code, and the value of `r` in thread t of 64.
CASES = {
    "a local array": (
        """.local .align 8 .b8 __local_depot0[8]; .reg .b64 %SP, %SPL; mov.u64 %SPL, __local_depot0;
        cvta.local.u64 %SP, %SPL; st.local.v2.u32 [%SPL], {t, 9}; and.b32 r1, t, 1; mad.wide.u32 d, r1, 4, %SP;
        ld.u32 r, [d];""",
        lambda t: 9 if t % 2 else t,
    ),
    "a constant table": (
        f"{TABLES} mov.u32 r2, table; mad.lo.u32 r2, r1, 4, r2; ld.const.u32 r, [r2];",
        lambda t: (7, 8, 9, 0)[t % 4],
    ),
    "addresses in an initialiser": (
        f"""{TABLES} .global .align 8 .u64 pointers[2] = {{generic(numbers)+4, generic(table)+8}};
        ld.global.u64 d, [pointers]; ld.s32 r2, [d]; ld.global.u64 d, [pointers+8]; ld.s32 r, [d];
        mul.lo.s32 r, r, r2;""",
        lambda t: -18,
    ),
    "a generic load": (f"{SPACES} ld.u32 r, [d];", lambda t: (5, t, 7, 1)[t % 4]),
    "a generic atomic": (
        f"{SPACES} setp.eq.u32 p, r1, 0; @p red.add.u32 [d], t; @p ld.u32 r, [d];",
        lambda t: 0 if t % 4 else t + 5,
    ),
    "the way back from a generic address": (
        f"{SPACES} isspacep.const p, d; @p cvta.to.const.u64 d, d; @p ld.const.u32 r, [d+4];",
        lambda t: 8 * (t % 4 == 2),
    ),
    "static shared memory comes first": (
        """.shared .align 4 .b32 word; st.shared.b32 [word], 3; st.shared.b32 [mine], t; bar.sync 0;
        ld.shared.b32 r, [word]; mov.u32 r1, word; setp.gt.u32 p, r1, mine; @p mov.u32 r, 0;""",
        lambda t: 3,
    ),
    "labels": (
        """{ $L__BB0_1: .pragma "nounroll"; add.u32 r, r, 0b10U; setp.lt.u32 p, r, 5U; @p bra $L__BB0_1; }
        { bra.uni $L__BB0_1; _again: add.u32 r, r, 1; bra %end; $L__BB0_1: bra _again; %end: }""",
        lambda t: 7,
    ),
    "prefetches of nothing": (
        """add.u64 d, data, 0x40000000; prefetch.global.L1 [d]; prefetch.global.L2::evict_last [d+1]; prefetch.L2 [d];
        prefetch.local.L1 [d]; prefetchu.L1 [d]; setp.eq.u32 p, t, 0; @p cp.async.bulk.prefetch.L2.global [out], 16;
        mov.u32 r, 1;""",
        lambda t: 1,
    ),
    "a lookup with a predicate": (
        "setp.lt.u32 q, t, 9; lop3.and.b32 r|p, t, 6, 0, 0xC0, q; @p add.u32 r, r, 100;",
        lambda t: (t & 6) + 100 * (t & 6 > 0 and t < 9),
    ),
    "the nth set bit": (
        "and.b32 r1, t, 7; sub.s32 r1, r1, 3; fns.b32 r, 0xAA, 3, r1;",
        lambda t: (-1, 1, 3, 3, 3, 5, 7, -1)[t % 8],
    ),
    "differences of bytes": (
        "mov.b32 r1, 0x01FF0020; vabsdiff4.u32.u32.u32 r, r1, t, r; vabsdiff4.u32.s32.u32.add r, r1, t, r;",
        lambda t: 0x01FF0002 + 2 * abs(32 - t),
    ),
}


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("name", CASES)
def test_each_thread_gets_its_value(name, execute):
    body, value = CASES[name]
    assert each(f"{{ {body} }}", 64, blocks=2, execute=execute) == [value(t) for t in range(64)] * 2


def test_a_constant_cannot_be_written():
    with pytest.raises(OutOfBounds, match="const memory cannot be written"):
        each(f"{SPACES} st.u32 [d], t;")


def test_the_assembler_accepts_every_case():
    assert card.assemble(kernel("\n".join(f"{{ {body} }}" for body, _ in CASES.values())).text)
