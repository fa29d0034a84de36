"""TMA on hand-written PTX: where the bytes go, and each way to break a protocol."""

import numpy as np
import pytest
import torch

from tests import ptx
from tests.ptx import Deadlock, Misaligned, OutOfBounds, Race, Unsupported, card
from tests.ptx.grid import extent
from tests.ptx.snippets import EXECUTORS
from tests.ptx.tensormaps import TensorMap
from tests.ptx.test_mbarriers import arrive, init, wait
from tests.ptx.test_wgmma import ARRIVE, COMMIT, FENCE, SYNC, WAIT, describe, product

_KERNEL = """\
.version 8.6
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 tile[];
.visible .entry snippet(.param .u64 out_param, .param .align 64 .b8 map_param[128]) {{
.reg .pred p, q, leads; .reg .b32 r, r<16>, t, mine; .reg .b64 d, d<4>, out, map;
mov.u32 t, %tid.x; mov.u32 r8, tile; mad.lo.u32 mine, t, 4, r8; mov.u32 r, 0;
ld.param.u64 out, [out_param]; mad.wide.u32 out, t, 4, out; mov.b64 d, map_param; cvta.param.u64 map, d;
prefetch.tensormap [map]; elect.sync _|leads, -1; setp.eq.u32 p, t, 0;
{body}
st.global.b32 [out], r;
}}
"""
FULL, EMPTY = "[tile+2048]", "[tile+2056]"
READ, WRITE = "ld.shared.b32 r, [mine];", "st.shared.b32 [mine], t;"
COMMIT_STORES, WAIT_STORES = "cp.async.bulk.commit_group;", "cp.async.bulk.wait_group.read 0;"


def expect(size=1024):
    return f"@p mbarrier.arrive.expect_tx.shared::cta.b64 _, {FULL}, {size};"


def load(corner="0, 0", target="[tile]", space="cluster"):
    form = f"{corner.count(',') + 1}d.shared::{space}.global.tile.mbarrier::complete_tx::bytes"
    return f"@p cp.async.bulk.tensor.{form} {target}, [map, {{{corner}}}], {FULL};"


def store(corner="0, 0", adds=False):
    form = f"{'.reduce' * adds}.async.bulk.tensor.2d.global.shared::cta{'.add' * adds}.tile.bulk_group"
    return f"@p cp{form} [map, {{{corner}}}], [tile];"


INIT = f"{init(1, FULL)} fence.mbarrier_init.release.cluster; {FENCE}"
LOADED = f"{INIT} {expect()} {load()} {wait(0, FULL)}"
WRITTEN = f"{WRITE} {FENCE} {SYNC}"


def run(body, tensor, box=(8, 32), kind="s32", swizzle=0, threads=256, execute=ptx.execute, ahead=None):
    """The value of `r` in each thread."""
    out, program = torch.zeros(threads, dtype=torch.int32), ptx.Program(_KERNEL.format(body=body))
    described = TensorMap(tensor.data_ptr(), tensor.shape, tensor.stride(), box, kind, tensor.element_size(), swizzle)
    execute(program, 1, threads, [out, described], shared_bytes=2064, ranges=[extent(tensor)], ahead=ahead)
    return out


def numbered(*shape):
    return torch.arange(1, 1 + np.prod(shape), dtype=torch.int32).reshape(shape)


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize(
    "shape, box, corner",
    [
        ((301,), (256,), (100,)),
        ((5, 22), (8, 32), (-2, -4)),
        ((3, 9, 7), (2, 16, 8), (2, 1, 0)),
        ((3, 3, 3, 3, 13), (2, 2, 4, 2, 8), (1, -1, 0, 2, 8)),
    ],
)
def test_a_load_gives_zeros_out_of_bounds(shape, box, corner, execute):
    tensor = numbered(*shape[:-1], 304)[..., : shape[-1]]
    want = torch.zeros(box, dtype=torch.int32)
    for index in np.ndindex(box):
        if all(0 <= i + c < n for i, c, n in zip(index, corner, shape, strict=True)):
            want[index] = tensor[tuple(np.add(index, corner))]
    body = f"{INIT} {expect()} {load(', '.join(map(str, corner[::-1])), space='cta')} {wait(0, FULL)} {READ}"
    assert torch.equal(run(body, tensor, box, execute=execute), want.ravel())


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_a_swizzle_permutes_the_chunks_of_a_row(swizzle, execute):
    """The last row of the box has its chunks backwards."""
    tensor = numbered(1024 // swizzle, swizzle // 4)
    got = run(f"{LOADED} {READ}", tensor, tensor.shape, swizzle=swizzle, execute=execute).reshape(-1, 4)
    assert torch.equal(got[:8], tensor.reshape(-1, 4)[:8])
    assert torch.equal(got[-swizzle // 16 :], tensor.reshape(-1, 4)[-swizzle // 16 :].flip(0))


@pytest.mark.parametrize("execute", EXECUTORS)
def test_a_store_leaves_what_is_out_of_bounds(execute):
    whole = numbered(8, 40)
    want = whole.clone()
    want[2:7, 12:36] = torch.arange(256).reshape(8, 32)[:5, :24]
    run(f"{WRITTEN} {store('12, 2')} {COMMIT_STORES} {WAIT_STORES}", whole[:7, :36], execute=execute)
    assert torch.equal(whole, want)


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize(
    "kind, dtype", [("s32", torch.int32), ("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)]
)
def test_a_reduction_adds(kind, dtype, execute):
    tensor = (numbered(16, 128 // dtype.itemsize) % 50).to(dtype)
    want = torch.cat([tensor[:8], tensor[8:] + 2 * tensor[:8]])
    body = f"{LOADED} {store('0, 8', adds=True) * 2} {COMMIT_STORES} cp.async.bulk.wait_group 0;"
    run(body, tensor, (8, tensor.shape[1]), kind, execute=execute)
    assert torch.equal(tensor, want)


ROOM, DATA = wait("r7", EMPTY), wait("r7", FULL)
LANE_ARRIVES = f"@leads {arrive(EMPTY)}"
SUM = "ld.shared.b32 r4, [mine]; add.u32 r, r, r4;"
MULTIPLY = f"{describe('d2', 0, 128, 64)} {describe('d3', 512, 256, 0)} {ARRIVE} {product()} {COMMIT}"


def pipeline(consume, arrivals=4, room=ROOM, data=DATA):
    """Warp 4 loads three boxes through one buffer and exits, as the rest of its group does at once."""
    return f"""{init(arrivals, EMPTY)} {INIT} mov.u32 r6, 0; setp.lt.u32 q, t, 128; @q bra C;
        setmaxnreg.dec.sync.aligned.u32 40; setp.eq.u32 p, t, 128; @!p exit;
        P: not.b32 r7, r6; and.b32 r7, r7, 1; shl.b32 r5, r6, 3; {room} {expect()} {load("0, r5")}
        add.u32 r6, r6, 1; setp.lt.u32 q, r6, 3; @q bra P; exit;
        C: and.b32 r7, r6, 1; {data} {consume} add.u32 r6, r6, 1; setp.lt.u32 q, r6, 3; @q bra C;"""


SUMS = {
    "a lane of each warp arrives": pipeline(f"{SUM} bar.warp.sync -1; {LANE_ARRIVES}"),
    "every thread arrives": pipeline(f"{SUM} {arrive(EMPTY)}", 128),
    "one thread waits and arrives for its group": pipeline(
        f"barrier.sync 1, 128; {SUM} barrier.sync 1, 128; @p {arrive(EMPTY)}",
        1,
        data=f"@!p bra S; {DATA} S:",
    ),
    "a product": pipeline(f"{SUM} bar.warp.sync -1; {MULTIPLY} {WAIT} {LANE_ARRIVES}"),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_producer_feeds_its_consumers(name):
    tensor = numbered(24, 32)
    for ahead in (None, "first", "last"):
        assert torch.equal(run(SUMS[name], tensor, ahead=ahead)[:128], tensor.reshape(3, 256).sum(0)[:128].int())


ORDERED = {
    "bytes come before they are expected": f"{INIT} {load()} {expect()} {wait(0, FULL)} {READ}",
    "bytes are expected apart": f"{INIT} @p mbarrier.expect_tx.relaxed.cta.shared::cta.b64 {FULL}, 1024;"
    f"@p {arrive(FULL)} {load()} {wait(0, FULL)} {READ}",
    "a barrier passes the news on": f"{INIT} {expect()} {load()} @!p bra S; {wait(0, FULL)} S: {SYNC} {READ}",
    "an mbarrier is used anew": f"{LOADED} {SYNC} @p mbarrier.inval.shared.b64 {FULL}; {LOADED} {READ}",
    "an older store is complete": f"{LOADED} {READ} {store()} {COMMIT_STORES * 2} cp.async.bulk.wait_group.read 1;"
    f"{SYNC} {WRITE}",
}


@pytest.mark.parametrize("name", ORDERED)
def test_what_is_ordered_is_no_fault(name):
    for ahead in (None, "first", "last"):
        assert torch.equal(run(ORDERED[name], numbered(8, 32), ahead=ahead), numbered(256))


STORED = f"{WRITTEN} {store()} {COMMIT_STORES}"
AGAIN = f"{expect()} {load()} {wait(1, FULL)}"
FAULTS = [
    (Deadlock, "lacks 0 arrivals and 16 bytes", f"{INIT} {expect(1040)} {load()} {wait(0, FULL)}"),
    (Deadlock, "16 bytes too many", f"{INIT} {expect(1008)} {load()} {wait(0, FULL)}"),
    (Deadlock, "lacks 1 arrivals", f"{init(2, FULL)} {expect()} {load()} {wait(0, FULL)}"),
    (Race, "more bytes than it expects", f"{INIT} {expect()} {load()} {load(target='[tile+1024]')} {wait(0, FULL)}"),
    (Race, "not seen that load's phase", f"{INIT} {expect()} {load()} {SYNC} {READ}"),
    (Race, "not seen that load's phase", f"{INIT} {expect()} {load()} {SYNC} {WRITE}"),
    (Race, "not seen that load's phase", f"{INIT} {expect()} {load()} {SYNC} {MULTIPLY}"),
    (Race, "not seen that load's phase", f"{INIT} {expect(2048)} {load()} {load()}"),
    (Race, "not seen that load's phase", f"{INIT} {expect()} {load()} {SYNC} @!p bra S; {wait(0, FULL)} S: {READ}"),
    (Race, "TMA load", f"{LOADED} {SYNC} {expect()} {load()} {SYNC} {READ}"),
    (Race, "TMA load", f"{INIT} {READ} {expect()} {load()} {wait(0, FULL)}"),
    (Race, "TMA load", f"{INIT} {WRITE} {expect()} {load()} {wait(0, FULL)}"),
    (Race, "wgmma that is not waited for", f"{LOADED} {MULTIPLY} {SYNC} {AGAIN}"),
    (Race, "several threads", f"{INIT} setp.lt.u32 p, t, 2; {load()}"),
    (Race, "nobody has waited.*the block ends", f"{INIT} {expect()} {load()}"),
    (Race, "is invalidated", f"{INIT} {expect()} {load()} @p mbarrier.inval.shared.b64 {FULL};"),
    (Race, "no barrier", f"{WRITE} {FENCE} {store()} {COMMIT_STORES} {WAIT_STORES}"),
    (Race, "TMA store .* no fence.proxy.async", f"{WRITE} {SYNC} {store()}"),
    (Race, "TMA store that is not waited for", f"{STORED} {SYNC} {WRITE}"),
    (Race, "TMA store that is not waited for", f"{STORED} @!p {WAIT_STORES} {SYNC} {WRITE}"),
    (Race, "TMA store that is not waited for", f"{WRITTEN} {store()} {WAIT_STORES} {SYNC} {WRITE}"),
    (Race, "is read at|no barrier", f"{STORED} {SYNC} {WAIT_STORES} {WRITE}"),
    (Race, "has not waited for its TMA store", STORED),
    (Race, None, pipeline(f"{SUM} {LANE_ARRIVES}")),
    (Race, None, pipeline(f"{LANE_ARRIVES} {SUM}")),
    (Race, None, pipeline(f"{MULTIPLY} {LANE_ARRIVES} {WAIT}")),
    (Race, None, pipeline(f"{MULTIPLY} {WAIT} @p {arrive(EMPTY)}", 1)),
    (Race, None, pipeline(f"{SUM} {arrive(EMPTY)}", 128, room="")),
    (Misaligned, "multiple of 128", f"{INIT} {load(target='[tile+64]')}"),
    (Misaligned, "multiple of 16 bytes", f"{INIT} {load('2, 0')}"),
    (OutOfBounds, "shared", f"{INIT} {load(target='[tile+1152]')}"),
    (OutOfBounds, "coordinate of -1", store("0, -1")),
    (Unsupported, "has 2 axes", f"{INIT} {load('0')}"),
    (Unsupported, "not that of a tensor map", f"{INIT} ld.param.u64 map, [out_param]; {load()}"),
]


@pytest.mark.parametrize("kind, message, body", FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_found_whichever_warp_runs_first(kind, message, body):
    for ahead in (None, "first", "last"):
        with pytest.raises(kind, match=message):
            run(body, numbered(24, 32), ahead=ahead)


def test_a_wait_that_skips_a_phase_may_pass_early():
    first = f"@!p bra S; {expect()} {load()} {wait(0, FULL)} {AGAIN} exit;"
    with pytest.raises(Race, match="parity may match too early"):
        run(f"{INIT} {first} S: {wait(1, FULL)}", numbered(8, 32))


@pytest.mark.parametrize(
    "change, rule",
    [
        ({"address": 8}, "an address"),
        ({"strides": (34, 1)}, "strides that"),
        ({"box": (512, 32)}, "from 1 to 256"),
        ({"box": (8, 2)}, "rows are a multiple"),
        ({"swizzle": 64}, "no wider than the swizzle"),
    ],
)
def test_a_map_that_the_driver_refuses(change, rule):
    fields = {"address": 0, "shape": (8, 32), "strides": (32, 1), "box": (8, 32), "kind": "s32", "element_size": 4}
    with pytest.raises(ValueError, match=rule):
        TensorMap(**fields | change)


def test_the_assembler_accepts_the_cases():
    bodies = [*ORDERED.values(), store(adds=True), SUMS["a product"]]
    assert card.assemble(_KERNEL.format(body="\n".join(f"{{ {body} }}" for body in bodies)))
