"""Divergence, exchanges within a warp, barriers, memory and calls, on hand-written PTX."""

import numpy as np
import pytest

from tests.ptx import card
from tests.ptx.snippets import EXECUTORS, each, kernel

ODD = "and.b32 r1, t, 1; setp.ne.u32 p, r1, 0;"
WORDS = np.arange(100, 228, dtype=np.int32)

# The code, and the value of `r` in thread t of 64.
CASES = {
    "a branch": (f"{ODD} @p bra A; mov.u32 r, 5; bra.uni B; A: add.u32 r, t, 1; B:", lambda t: t + 1 if t % 2 else 5),
    "a loop for each thread": (
        "mov.u32 r1, 0; A: add.u32 r, r, r1; add.u32 r1, r1, 1; setp.le.u32 p, r1, t; @p bra A;",
        lambda t: t * (t + 1) // 2,
    ),
    "a table of targets": (
        "and.b32 r1, t, 1; T: .branchtargets A, B; brx.idx r1, T; A: add.u32 r, r, 1; B: add.u32 r, r, 2;",
        lambda t: 3 - t % 2,
    ),
    "names in an inner block": ("mov.u32 r, 1; { .reg .b32 r; mov.u32 r, 2; }", lambda t: 1),
    "a shuffle up": ("shfl.sync.up.b32 r, t, 3, 0, -1;", lambda t: t - 3 if t % 32 >= 3 else t),
    "a shuffle down in eights": ("shfl.sync.down.b32 r, t, 3, 0x181F, -1;", lambda t: t + 3 if t % 8 < 5 else t),
    "a butterfly": ("shfl.sync.bfly.b32 r, t, 5, 31, -1;", lambda t: t ^ 5),
    "a broadcast in eights": ("shfl.sync.idx.b32 r, t, 10, 0x181F, -1;", lambda t: t // 8 * 8 + 2),
    "a shuffle's predicate": ("shfl.sync.up.b32 r|p, t, 3, 0, -1; selp.b32 r, 1, 0, p;", lambda t: t % 32 >= 3),
    "a shuffle that waits for a detour": (
        f"{ODD} mov.u32 r2, 1; @p bra FAR; A: shfl.sync.bfly.b32 r, r2, 1, 31, -1; bra B;FAR: mov.u32 r2, 2; bra A; B:",
        lambda t: 2 - t % 2,
    ),
    "a ballot": (f"{ODD} vote.sync.ballot.b32 r, !p, -1;", lambda t: 0x55555555),
    "a vote of some": (
        f"{ODD} @!p bra A; vote.sync.all.pred q, p, 0xAAAAAAAA; selp.b32 r, 1, 0, q; A:",
        lambda t: t % 2,
    ),
    "a vote after exits": (f"{ODD} @p exit; vote.sync.ballot.b32 r, !p, -1;", lambda t: 0 if t % 2 else 0x55555555),
    "a match": ("shr.u32 r1, t, 2; match.any.sync.b32 r, r1, -1; shr.u32 r, r, 1;", lambda t: 15 << (t & 28) >> 1),
    "a warp's sum": ("redux.sync.add.u32 r, t, -1;", lambda t: 496 + t // 32 * 1024),
    "a minimum in halves": (
        f"{ODD} selp.b32 r2, 0xAAAAAAAA, 0x55555555, p; neg.s32 r3, t; redux.sync.min.s32 r, r3, r2;",
        lambda t: -(t // 32 * 32 + 30 + t % 2),
    ),
    "an exchange through shared memory": (
        "st.shared.b32 [mine], t; bar.sync 0; xor.b32 r1, mine, 128; ld.shared.b32 r, [r1];",
        lambda t: t ^ 32,
    ),
    "an exchange within a warp": (
        f"st.shared.b32 [mine], t; {ODD} @p bra A; bar.warp.sync -1; bra B; A: bar.warp.sync -1; B: "
        "xor.b32 r1, mine, 4; ld.shared.b32 r, [r1];",
        lambda t: t ^ 1,
    ),
    "a producer that only arrives": (
        "setp.ge.u32 p, t, 32; @p bra A; barrier.sync 3, 64; ld.shared.b32 r, [mine+128]; bra B;"
        "A: st.shared.b32 [mine], t; barrier.arrive 3, 64; B:",
        lambda t: t + 32 if t < 32 else 0,
    ),
    "a barrier after a warp has exited": (
        "st.shared.b32 [mine], t; setp.ge.u32 p, t, 32; @p exit; bar.sync 0; ld.shared.b32 r, [mine+128];",
        lambda t: t + 32 if t < 32 else 0,
    ),
    "a count at a barrier": ("setp.lt.u32 p, t, 40; bar.red.popc.u32 r, 0, p;", lambda t: 40),
    "a wait for a later warp": (
        "setp.ge.u32 p, t, 32; @p bra A; W: ld.acquire.gpu.global.b32 r, [data]; setp.eq.u32 q, r, 100; @q bra W;"
        "bra B; A: st.release.gpu.global.b32 [data], 7; B:",
        lambda t: 7 if t < 32 else 0,
    ),
    "a vector load": ("ld.global.nc.v4.b32 {r1, r2, r, _}, [data+16];", lambda t: 106),
    "a byte's sign": ("ld.global.s8 r, [data+400];", lambda t: 200 - 256),
    "local memory": (
        ".local .align 8 .b8 stack[8]; st.local.v2.b32 [stack], {t, 9}; and.b32 r1, t, 1; mov.u64 d, stack;"
        "mad.wide.u32 d, r1, 4, d; ld.local.b32 r, [d];",
        lambda t: 9 if t % 2 else t,
    ),
    "generic addresses": (
        f"st.shared.b32 [mine], t; cvt.u64.u32 d, mine; cvta.shared.u64 d, d; {ODD} selp.b64 d, d, data, p;"
        "ld.b32 r, [d];",
        lambda t: t if t % 2 else 100,
    ),
    "a copy that is cut short": (
        "and.b32 r1, t, 4; cp.async.ca.shared.global [mine], [data+4], 4, r1; cp.async.wait_all;"
        "ld.shared.b32 r, [mine];",
        lambda t: 101 if t & 4 else 0,
    ),
    "a wait for the older copy": (
        "cp.async.ca.shared.global [mine], [data], 4; cp.async.commit_group;"
        "cp.async.ca.shared.global [mine+256], [data+4], 4; cp.async.commit_group; cp.async.wait_group 1;"
        "bar.sync 0; ld.shared.b32 r, [tile];",
        lambda t: 100,
    ),
    "atomics on one word": ("red.global.add.u32 [data], t; bar.sync 0; ld.global.b32 r, [data];", lambda t: 2116),
    "each ticket is given once": (
        "atom.global.add.u32 r1, [data], 1; bar.sync 0; mad.wide.u32 d, r1, 4, data; st.global.b32 [d+-200], 1;"
        "bar.sync 0; mad.wide.u32 d, t, 4, data; ld.global.b32 r, [d+200];",
        lambda t: 1,
    ),
    "a maximum in shared memory": (
        "st.shared.b32 [tile], 0; bar.sync 0; atom.shared.max.s32 r, [tile], t; bar.sync 0; ld.shared.b32 r, [tile];",
        lambda t: 63,
    ),
    "a compare and swap": (
        "mad.wide.u32 d, t, 4, data; atom.global.cas.b32 r1, [d], 103, 0; ld.global.b32 r, [d]; add.u32 r, r, r1;",
        lambda t: 103 if t == 3 else 2 * (100 + t),
    ),
    "a sum of pairs of halves": (
        "st.global.b32 [data], 0; bar.sync 0; mov.b32 r1, 0x40003C00; red.global.add.noftz.f16x2 [data], r1;"
        "bar.sync 0; ld.global.b32 r, [data];",
        lambda t: 0x58005400,
    ),
    "a call": (
        "{ .param .b32 a; .param .b32 b; st.param.b32 [a], t; call.uni (b), lookup, (a); ld.param.b32 r, [b]; }",
        lambda t: (10, 20, 30)[t] if t < 3 else -1,
    ),
}
OUTSIDE = (
    ".global .align 4 .b32 table[3] = {10, 20, 30}; .func (.param .b32 y) lookup(.param .b32 x) {"
    ".reg .b32 r; .reg .b64 d; .reg .pred p; ld.param.b32 r, [x]; setp.lt.u32 p, r, 3; @p bra A; st.param.b32 [y], -1;"
    "ret; A: mov.u64 d, table; mad.wide.u32 d, r, 4, d; ld.global.b32 r, [d]; st.param.b32 [y], r; ret; }"
)


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("name", CASES)
def test_each_thread_gets_its_value(name, execute):
    body, value = CASES[name]
    assert each(body, 64, data=WORDS, outside=OUTSIDE, execute=execute) == [value(t) for t in range(64)]


@pytest.mark.parametrize("ahead", ["first", "last"])
def test_the_order_of_warps_changes_no_value(ahead):
    for name, (body, value) in CASES.items():
        assert each(body, 64, data=WORDS, outside=OUTSIDE, ahead=ahead) == [value(t) for t in range(64)], name


def test_the_assembler_accepts_every_case():
    assert card.assemble(kernel("\n".join(f"{{ {body} }}" for body, _ in CASES.values()), OUTSIDE).text)


def test_a_warp_that_runs_ahead_shows_a_race_in_global_memory():
    body = "ld.global.b32 r, [data]; setp.eq.u32 p, t, 0; @p st.global.b32 [data], 7;"
    assert each(body, 64, data=WORDS) == [100] * 64
    assert each(body, 64, data=WORDS, ahead="first") == [100] * 32 + [7] * 32


def test_blocks_have_their_own_memory_and_barriers():
    """Block b goes b % 5 times round a loop with barriers. There are too many blocks for one batch."""
    body = """st.shared.b32 [mine], t; rem.u32 r2, block, 5; xor.b32 r1, mine, 128;
        A: bar.sync 0; ld.shared.b32 r, [r1]; setp.eq.u32 p, r2, 0; @p bra B;
        bar.sync 0; add.u32 r, r, block; st.shared.b32 [r1], r; sub.u32 r2, r2, 1; bra A; B:"""
    assert each(body, 64, blocks=150) == [(t ^ 32) + b % 5 * b for b in range(150) for t in range(64)]


def test_a_block_may_end_in_part_of_a_warp():
    assert each("setp.eq.u32 p, t, t; vote.sync.ballot.b32 r, p, -1; bar.sync 0;", 35) == [-1] * 32 + [7] * 3


def test_blocks_of_a_cooperative_grid_wait_for_each_other():
    body = "red.global.add.u32 [data], 1; A: ld.volatile.global.b32 r, [data]; setp.lt.u32 p, r, 9700; @p bra A;"
    assert set(each(body, blocks=300, data=WORDS, cooperative=True, max_steps=1000)) == {9700}
