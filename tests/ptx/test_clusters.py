"""The blocks of a cluster share a barrier, reach each other's memory, and get each other's TMA loads."""

import pytest
import torch
import triton
import triton.language as tl

from tests import ptx
from tests.ptx import Deadlock, OutOfBounds, Race, card, compiler
from tests.ptx.grid import extent
from tests.ptx.snippets import EXECUTORS, each, kernel
from tests.ptx.tensormaps import TensorMap
from tests.ptx.test_mbarriers import EMPTY, FULL, init, wait

ARRIVE, WAIT = "barrier.cluster.arrive.release.aligned;", "barrier.cluster.wait.acquire.aligned;"
SYNC, RELAXED = f"{ARRIVE} {WAIT}", "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
PEER = """mov.u32 r10, %cluster_ctarank; xor.b32 r11, r10, 1; mapa.shared::cluster.u32 r12, mine, r11;
    mov.u32 r13, tile; mapa.shared::cluster.u32 r13, r13, r11; mad.lo.u32 r14, block, 100, t; setp.eq.u32 q, r10, 0;"""
"""`r12` and `r13` are the other block's `mine` and `tile`, `r14` names the thread, and `q` holds in the first block."""
PUT, GET = "st.shared.b32 [mine], r14;", "ld.shared.b32 r, [mine];"
SEND, FETCH = "st.shared::cluster.b32 [r12], r14;", "ld.shared::cluster.b32 r, [r12];"
SIGNAL = "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [r13+1008];"
SIGNALLED = wait().replace(".parity", ".parity.acquire.cluster")


def opened(count):
    return f"{init(count)} fence.mbarrier_init.release.cluster; {RELAXED}"


def of_peer(block, t):
    return 100 * (block ^ 1) + t


# The code, and the value of `r` in thread t of 64 of each of four blocks.
CASES = {
    "the special registers": (
        """mov.u32 r, %clusterid.x; mov.u32 r1, %nclusterid.x; mad.lo.u32 r, r, 10, r1; mov.u32 r1, %cluster_ctaid.x;
        mad.lo.u32 r, r, 10, r1; mov.u32 r1, %cluster_nctarank; mad.lo.u32 r, r, 10, r1;
        getctarank.shared::cluster.u32 r1, mine; mad.lo.u32 r, r, 10, r1;""",
        lambda block, t: int(f"{block // 2}2{block % 2}2{block % 2}"),
    ),
    "a load": (f"{PUT} {SYNC} {FETCH} {RELAXED}", of_peer),
    "a store": (f"{SYNC} {SEND} {SYNC} {GET}", of_peer),
    "a vector": (
        f"""{SYNC} mad.lo.u32 r1, t, 8, r13; st.shared::cluster.v2.b32 [r1], {{t, r14}}; {SYNC}
        ld.shared::cluster.v2.b32 {{r2, r3}}, [r1]; sub.u32 r, r3, r2; {SYNC}""",
        lambda block, t: 100 * block,
    ),
    "an atomic": (f"{PUT} {SYNC} red.shared::cluster.add.u32 [r12], t; {SYNC} {GET}", lambda b, t: 100 * b + 2 * t),
    "a generic address": (
        f"""{PUT} {SYNC} cvt.u64.u32 d, mine; cvta.shared.u64 d, d; mapa.u64 d, d, r11; isspacep.shared p, d;
        @!p ld.b32 r, [d]; {SYNC}""",
        of_peer,
    ),
    "a fence before a relaxed arrival": (f"{PUT} fence.acq_rel.cluster; {RELAXED} {FETCH} {SYNC}", of_peer),
    "threads that have exited": (
        f"setp.ge.u32 p, t, 32; @p exit; {PUT} {SYNC} {FETCH} {SYNC}",
        lambda block, t: of_peer(block, t) * (t < 32),
    ),
    "a block that has exited": (f"@q exit; {SYNC} mov.u32 r, 1;", lambda block, t: block % 2),
    "a remote arrival": (f"{opened(64)} {SEND} {SIGNAL} {SIGNALLED} {GET}", of_peer),
    "one thread signals and one waits": (
        f"{opened(1)} {SEND} bar.sync 0; @!p bra A; {SIGNAL} {SIGNALLED} A: bar.sync 0; {GET}",
        of_peer,
    ),
}
FAULTS = [
    (Race, r"block \(1, 0, 0\) wrote at line \d+, with no barrier", f"{SYNC} {PUT} bar.sync 0; {FETCH} {SYNC}"),
    (Race, "no barrier", f"{PUT} {RELAXED} {FETCH} {SYNC}"),
    (Race, "no barrier", f"{ARRIVE} {PUT} {WAIT} {FETCH} {SYNC}"),
    (Race, "no barrier", f"{PUT} {SYNC} {FETCH} bar.sync 0; {PUT} {SYNC}"),
    (Race, "no barrier", f"{opened(64)} {SIGNAL} {SEND} {SIGNALLED} {GET} {SYNC}"),
    (Race, "no barrier", f"{init(64)} {RELAXED} {SIGNAL} {SIGNALLED}"),
    (Race, "exited", f"{PUT} {SYNC} {FETCH}"),
    (Race, "exited", f"{opened(64)} {SIGNAL}"),
    (Race, "which has exited", f"@q exit; {SYNC} {SEND}"),
    (Deadlock, "no initialised mbarrier", f"{SYNC} {SIGNAL} {SYNC}"),
    (Deadlock, "cluster's barrier, which lacks 64 threads", f"@q {ARRIVE} {WAIT}"),
    (Deadlock, "which lacks 1 arrivals", f"{opened(65)} {SIGNAL} {SIGNALLED}"),
    (Deadlock, "has not waited", f"{ARRIVE} {ARRIVE}"),
    (OutOfBounds, "of shared memory", f"{SYNC} ld.shared.b32 r, [r12]; {SYNC}"),
    (OutOfBounds, "of cluster memory", f"mapa.shared::cluster.u32 r12, mine, 2; {SYNC} {FETCH} {SYNC}"),
]


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("name", CASES)
def test_each_thread_gets_its_value(name, execute):
    body, value = CASES[name]
    for ahead in (None, "first", "last"):
        got = each(f"{PEER} {body}", 64, blocks=4, cluster=2, execute=execute, ahead=ahead)
        assert got == [value(block, t) for block in range(4) for t in range(64)]


@pytest.mark.parametrize("kind, message, body", FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_found_whichever_warp_runs_first(kind, message, body):
    for ahead in (None, "first", "last"):
        with pytest.raises(kind, match=message):
            each(f"{PEER} {body}", 64, blocks=2, cluster=2, ahead=ahead)


def test_the_assembler_accepts_every_case():
    assert card.assemble(kernel(PEER + "\n".join(f"{{ {body} }}" for body, _ in CASES.values()), cluster=2).text)


def test_a_batch_holds_whole_clusters():
    got = each(f"{SYNC} mov.u32 r, %cluster_ctarank;", 1024, blocks=9, cluster=3)
    assert got[::1024] == [0, 1, 2] * 3


def test_a_grid_of_broken_clusters():
    with pytest.raises(ValueError, match="in clusters of 2"):
        each("", blocks=3, cluster=2)


_MULTICAST = f""".version 8.6
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 tile[];
.visible .entry snippet(.param .u64 out_param, .param .align 64 .b8 map_param[128]) .reqnctapercluster 2 {{
.reg .pred p, q; .reg .b16 h; .reg .b32 r, r<16>, t, block, mine; .reg .b64 out, map;
mov.u32 t, %tid.x; mov.u32 block, %ctaid.x; mov.u32 r8, tile; mad.lo.u32 mine, t, 4, r8; mov.u32 r, 0; mov.u32 r2, 0;
{PEER} ld.param.u64 out, [out_param]; mad.lo.u32 r1, block, 64, t; mad.wide.u32 out, r1, 4, out;
mov.b64 map, map_param; cvta.param.u64 map, map; mov.b16 h, MASK; mad.lo.u32 r9, r10, 128, r8;
{init(128, EMPTY)} {opened(1)}
L: and.b32 r3, r2, 1; xor.b32 r4, r3, 1; mad.lo.u32 r5, r2, 2, r10; @!p bra C; {wait("r4", EMPTY)}
cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
    [r9], [map, {{0, r5}}], {FULL}, h;
mbarrier.arrive.expect_tx.shared::cta.b64 _, {FULL}, 256;
C: {wait("r3")} ld.shared.b32 r6, [mine]; add.u32 r, r, r6;
mbarrier.arrive.shared::cta.b64 _, {EMPTY}; mbarrier.arrive.shared::cluster.b64 _, [FREED+1016];
add.u32 r2, r2, 1; setp.lt.u32 q, r2, 3; @q bra L;
st.global.b32 [out], r; {SYNC}
}}"""
"""Each block loads one of two rows for both, three times through one buffer, and only then expects the bytes."""
ROWS = torch.arange(192, dtype=torch.int32).reshape(6, 32)


def multicast(mask=3, freed="r13", execute=ptx.execute, ahead=None):
    program = ptx.Program(_MULTICAST.replace("MASK", str(mask)).replace("FREED", freed))
    out = torch.zeros(4, 64, dtype=torch.int32)
    described = TensorMap(ROWS.data_ptr(), ROWS.shape, ROWS.stride(), (1, 32), "s32", 4, 0)
    execute(program, 4, 64, [out, described], shared_bytes=1024, ranges=[extent(ROWS)], ahead=ahead)
    return out, program


@pytest.mark.parametrize("execute", EXECUTORS)
def test_multicast(execute):
    for ahead in (None, "first", "last"):
        out, program = multicast(execute=execute, ahead=ahead)
        assert (out == ROWS.reshape(3, 64).sum(0)).all()
    assert card.assemble(program.text)


@pytest.mark.parametrize(
    "kind, message, change",
    [
        (Race, "starts a TMA load", {"freed": "r8"}),
        (Deadlock, "lacks 0 arrivals and 256 bytes", {"mask": 2}),
        (OutOfBounds, "the mask 0b111", {"mask": 7}),
    ],
)
def test_a_broken_multicast(kind, message, change):
    with pytest.raises(kind, match=message):
        multicast(**change)


@triton.jit
def product(a, b, c):
    rows, k = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None], tl.arange(0, 32)
    tl.store(c + rows * 32 + k, tl.dot(tl.load(a + rows * 32 + k), tl.load(b + k[:, None] * 32 + k)))


@pytest.mark.parametrize("execute", EXECUTORS)
def test_triton_shares_a_product_between_two_blocks(execute, monkeypatch):
    monkeypatch.setattr(compiler, "execute", execute)
    a, b, c = torch.randint(-3, 4, (256, 32)).half(), torch.randint(-3, 4, (32, 32)).half(), torch.zeros(256, 32)
    text = ptx.launch(product, 2, a, b, c, num_ctas=2).asm["ptx"]
    assert ".reqnctapercluster 2" in text and "wgmma" in text
    assert torch.equal(c, a.float() @ b.float())
