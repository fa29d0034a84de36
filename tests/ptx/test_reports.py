"""Each kind of fault is reported, with its line of PTX."""

import numpy as np
import pytest

from tests.ptx import Deadlock, Divergence, Misaligned, OutOfBounds, Race, Runaway, Trap, Unsupported
from tests.ptx.snippets import FIRST_LINE, each

COPY = "cp.async.ca.shared.global [mine], [data], 4;"
NEIGHBOUR, OTHER_WARP = "xor.b32 r1, mine, 4;", "xor.b32 r1, mine, 128;"
FIRST_WARP = "setp.lt.u32 p, t, 32;"
LDMATRIX = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r1}, [tile];"
BYPASS = "setp.gt.u32 q, t, 99; @p bra A; @q bra B; A:"
"""Where `p` holds, threads skip a test that could lead past the next instruction, though it never does."""

# The fault is on the last line of each.
FAULTS = [
    (Unsupported, "unknown instruction", "exit;\ntcgen05.fence::before_thread_sync;"),
    (Unsupported, "unknown instruction", "suld.b.1d.b32.trap r, [d, {r1}];"),
    (Unsupported, r"unknown modifier \.f4e", "prmt.b32.f4e r, t, t, t;"),
    (Unsupported, r"unknown modifier \.mmio", "ld.mmio.relaxed.sys.global.b32 r, [data];"),
    (Unsupported, r"unknown modifier \.rz", "add.rn.rz.f32 r, t, t;"),
    (Unsupported, "needs one of .rn", "cvt.f16.f32 h, t;"),
    (Unsupported, "needs a type", "popc.b16 r, h;"),
    (Unsupported, "2 operands", "add.s32 r, t;"),
    (Unsupported, "unknown name %clock", "mov.u32 r, %clock;"),
    (Unsupported, "cannot be an operand", "add.s32 r, d, 1;"),
    (Unsupported, "unknown instruction", ".surfref s;"),
    (OutOfBounds, "thread 63 .* global", "mad.wide.u32 d, t, 4, data;\nld.global.b32 r, [d+4];"),
    (OutOfBounds, "global", "st.global.b32 [data+-4], t;"),
    (OutOfBounds, "global", "mov.u64 d, 0;\nred.global.add.u32 [d], t;"),
    (OutOfBounds, "shared", "st.shared.b32 [mine+772], t;"),
    (OutOfBounds, "local", ".local .b32 cell;\nld.local.b32 r, [cell+4];"),
    (OutOfBounds, "global", "cp.async.cg.shared.global [tile], [data+256], 16, 1;"),
    (Misaligned, "16 bytes of global", "ld.global.v4.b32 {r, r1, r2, r3}, [data+8];"),
    (Misaligned, "thread 1 .* shared", "ld.shared.b64 d, [mine];"),
    (Misaligned, "shared", "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r}, [mine];"),
    (Race, f"reads .* wrote at line {FIRST_LINE},", f"st.shared.b32 [mine], t;\n{NEIGHBOUR} ld.shared.b32 r, [r1];"),
    (Race, f"writes .* read at line {FIRST_LINE},", f"ld.shared.b32 r, [mine];\n{NEIGHBOUR} st.shared.b32 [r1], t;"),
    (Race, "writes .* wrote", f"st.shared.b32 [mine], t;\n{NEIGHBOUR} st.shared.b32 [r1], t;"),
    (Race, "different values", "st.shared.b32 [tile], t;"),
    (Race, "reads", f"st.shared.b32 [mine], t;\n{NEIGHBOUR} ld.shared.b8 r, [r1+3];"),
    (Race, "reads", f"st.shared.b32 [mine], t; bar.warp.sync -1;\n{OTHER_WARP} ld.shared.b32 r, [r1];"),
    (
        Race,
        "reads",
        f"st.shared.b32 [mine], t; shr.u32 r2, t, 5; bar.sync r2, 32;\n{OTHER_WARP} ld.shared.b32 r, [r1];",
    ),
    (
        Race,
        "writes .* read",
        "ld.shared.b32 r, [tile]; setp.eq.u32 p, t, 0; @p ld.shared.b32 r, [tile];\n@p st.shared.b32 [tile], 1;",
    ),
    (
        Race,
        "reads",
        f"{FIRST_WARP} @p bar.arrive 1, 64; @p st.shared.b32 [mine], t; @!p bar.sync 1, 64;\n"
        "@!p ld.shared.b32 r, [tile];",
    ),
    (Race, "reads", "red.shared.add.u32 [tile], 1;\nld.shared.b32 r, [tile];"),
    (Race, "not waited for", f"{COPY} cp.async.commit_group; bar.sync 0;\nld.shared.b32 r, [mine];"),
    (Race, "not waited for", f"{COPY} cp.async.wait_group 0;\nld.shared.b32 r, [mine];"),
    (Race, "not waited for", f"{COPY} cp.async.commit_group; cp.async.wait_group 1;\nld.shared.b32 r, [mine];"),
    (Race, "no barrier", f"{COPY} bar.sync 0; cp.async.wait_all;\nld.shared.b32 r, [tile];"),
    (Race, "writes .* read", f"ld.shared.b32 r, [tile];\n{COPY}"),
    (Deadlock, "cannot complete: 64 threads", "bar.sync 0, 96;"),
    (Deadlock, "cannot complete: 64 threads", "shr.u32 r1, t, 5;\nbar.sync r1;"),
    (Deadlock, "differ on how many", f"{FIRST_WARP} selp.b32 r1, 64, 96, p;\nbar.sync 1, r1;"),
    (Deadlock, "multiple of 32", "bar.sync 1, 48;"),
    (Deadlock, "cannot complete", "setp.eq.u32 p, t, 0;\n@!p shfl.sync.bfly.b32 r, t, 1, 31, -1; bar.sync 0;"),
    (Deadlock, "own member mask", "shfl.sync.bfly.b32 r, t, 1, 31, 0xFFFF;"),
    (Deadlock, "every thread", f"setp.eq.u32 p, t, 0; @p exit;\n{LDMATRIX}"),
    (Divergence, f"branch at line {FIRST_LINE} splits", f"setp.eq.u32 p, t, 0; {BYPASS}\n{LDMATRIX} B:"),
    (Divergence, "splits a warp", f"setp.eq.u32 p, t, 40; {BYPASS}\nbar.sync 0; B:"),
    (Deadlock, "own member mask", "bar.warp.sync 0xFFFF;"),
    (
        Deadlock,
        "cannot complete",
        "and.b32 r1, t, 31; setp.gt.u32 p, r1, 2; @p exit; setp.eq.u32 p, r1, 0; selp.b32 r2, 3, 6, p;"
        "setp.eq.u32 q, r1, 2; selp.b32 r2, 5, r2, q;\nbar.warp.sync r2;",
    ),
    (
        Race,
        "reads",
        "and.b32 r1, t, 1; shl.b32 r2, 0x55555555, r1; st.shared.b32 [mine], t; bar.warp.sync r2;\n"
        f"{NEIGHBOUR} ld.shared.b32 r, [r1];",
    ),
    (Runaway, "still running", "A: bra A;"),
    (Trap, "thread 5 of block", "setp.eq.u32 p, t, 5;\n@p trap;"),
]


@pytest.mark.parametrize("kind, message, body", FAULTS)
def test_a_fault_names_its_line(kind, message, body):
    with pytest.raises(kind, match=message) as caught:
        each(body, 64, data=np.zeros(64, np.int32), max_steps=500)
    assert f"PTX line {FIRST_LINE + len(body.splitlines()) - 1}:" in str(caught.value)


@pytest.mark.parametrize("ahead", ["first", "last"])
def test_a_fault_is_found_whichever_warp_runs_first(ahead):
    for kind, _, body in FAULTS:
        with pytest.raises(kind):
            each(body, 64, data=np.zeros(64, np.int32), ahead=ahead, max_steps=500)


def test_an_access_that_is_predicated_off_is_no_fault():
    assert each("setp.gt.u32 p, t, 99; mov.u64 d, 1; @p ld.global.b32 r, [d];") == [0] * 32


@pytest.mark.parametrize(
    "body",
    [
        f"{FIRST_WARP} {BYPASS} {LDMATRIX} B:",
        f"setp.eq.u32 p, t, 0; {BYPASS} B: {LDMATRIX}",
        f"setp.eq.u32 p, t, 0; {BYPASS} shfl.sync.bfly.b32 r1, t, 1, 31, -1; B:",
    ],
    ids=["whole warps part", "the ways must meet first", "a shuffle waits"],
)
def test_a_branch_that_cannot_split_an_aligned_instruction_is_no_fault(body):
    assert each(f"{body} mov.u32 r, 7;", 64) == [7] * 64


def test_what_nothing_wrote_is_not_a_number():
    assert each(
        "ld.shared.f32 r1, [mine]; setp.nan.f32 p, r1, r1; setp.nan.and.f32 p, r2, r2, p; selp.b32 r, 1, 0, p;"
    )[0]
