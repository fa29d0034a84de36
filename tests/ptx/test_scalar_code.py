"""The forms that code written for one thread uses: inline blocks, predicated accesses, atomics and partial masks."""

import numpy as np
import pytest

from tests.ptx import card
from tests.ptx.snippets import EXECUTORS, each, kernel, rows
from tests.ptx.types import DTYPES

ODD = "and.b32 r1, t, 1; setp.ne.u32 p, r1, 0;"
PEERS = f"{ODD} shl.b32 r2, 0x55555555, r1;"
"""`r2` names the lanes that are odd, or even, as this one is."""


def _twice(body):
    """Odd and even lanes run their own copies of the code, and the odd ones go round it twice."""
    again = "add.u32 r3, r3, 1; setp.lt.u32 q, r3, 2; @q bra A;"
    return f"{PEERS} mov.u32 r3, 0; @p bra A; {body} bra B; A: {body} {again} B:"


# The code, and the value of `r` in thread t of 64.
CASES = {
    "blocks with their own names": (
        "{ .reg .pred p; .reg .b32 %x<2>; setp.lt.u32 p, t, 9; mov.b32 %x1, 5; @p add.u32 r, r, %x1; }"
        "{.reg.pred p; L: add.u32 r, r, 1; setp.lt.u32 p, r, 3; @p bra L;}{ L: }",
        lambda t: 6 if t < 9 else 3,
    ),
    "a broadcast among peers": (_twice("shfl.sync.idx.b32 r, t, r1, 31, r2;"), lambda t: t & 33),
    "a butterfly among peers": (_twice("shfl.sync.bfly.b32 r, t, 2, 31, r2;"), lambda t: t ^ 2),
    "a shuffle up among peers": (_twice("shfl.sync.up.b32 r, t, 2, 0, r2;"), lambda t: t - 2 * (t % 32 > 1)),
    "a shuffle down among peers": (_twice("shfl.sync.down.b32 r, t, 2, 31, r2;"), lambda t: t + 2 * (t % 32 < 30)),
    "a ballot among peers": (
        _twice("setp.lt.u32 q, t, 4; vote.sync.ballot.b32 r, q, r2;"),
        lambda t: 5 << t % 2 if t < 32 else 0,
    ),
    "a match among peers": (
        _twice("shr.u32 r4, t, 2; match.any.sync.b32 r, r4, r2; shr.u32 r, r, r1;"),
        lambda t: 5 << (t & 28),
    ),
    "a sum among peers": (_twice("redux.sync.add.u32 r, t, r2;"), lambda t: 240 + 16 * (t & 33)),
    "an exchange among peers": (
        _twice(
            "st.shared.b32 [mine], t; bar.warp.sync r2; xor.b32 r4, mine, 8; ld.shared.b32 r, [r4]; bar.warp.sync r2;"
        ),
        lambda t: t ^ 2,
    ),
    "order that passes through a lane": (
        f"{PEERS} st.shared.b32 [mine], t; bar.warp.sync r2; and.b32 r3, t, 30; shl.b32 r3, 3, r3; bar.warp.sync r3;"
        "xor.b32 r4, mine, 12; ld.shared.b32 r, [r4];",
        lambda t: t ^ 3,
    ),
    "lanes that exit before a barrier and a shuffle": (
        f"{ODD} st.shared.b32 [mine], t; @p exit; bar.sync 0; xor.b32 r4, mine, 132; ld.shared.b32 r, [r4];"
        "shfl.sync.bfly.b32 r, r, 2, 31, -1; bar.warp.sync -1;",
        lambda t: 0 if t % 2 else t ^ 35,
    ),
    "an exit and a trap inside a branch": (
        f"{ODD} @p bra A; setp.gt.u32 q, t, 99; @q trap; setp.lt.u32 q, t, 40; @q bra A; exit;"
        "A: bar.sync 0; mov.u32 r, 1;",
        lambda t: t % 2 or t < 40,
    ),
    "a vote at a barrier after exits": (
        "setp.ge.u32 p, t, 20; @p exit; setp.eq.u32 p, t, 7; bar.red.or.pred q, 0, p; selp.b32 r, 1, 0, q;",
        lambda t: t < 20,
    ),
    "fences and a nap": (
        "fence.acq_rel.gpu; fence.proxy.async; fence.proxy.async.global; fence.proxy.async.shared::cta;"
        "fence.proxy.async.shared::cluster; fence.mbarrier_init.release.cluster; nanosleep.u32 20; mov.u32 r, 1;",
        lambda t: 1,
    ),
    "a permutation": ("prmt.b32 r, 0x03020180, 0x07060504, 0x1784;", lambda t: 0x0107FF04),
    "a pair of f16": ("cvt.rn.f16x2.f32 r, 1.0, 2.0;", lambda t: 0x3C004000),
    "a pair of bf16": ("cvt.rn.bf16x2.f32 r, 1.0, 2.0;", lambda t: 0x3F804000),
    "e4m3 and back": ("cvt.rn.satfinite.e4m3x2.f32 h, 999.0, 2.0; cvt.rn.f16x2.e4m3x2 r, h;", lambda t: 0x5F004000),
    "e5m2 and back": ("cvt.rn.satfinite.e5m2x2.f32 h, 99999.0, 2.0; cvt.rn.f16x2.e5m2x2 r, h;", lambda t: 0x7B004000),
    "a copy of as many bytes as a register says": (
        "mov.u32 r2, tile; mad.lo.u32 r2, t, 16, r2; and.b32 r1, t, 3; shl.b32 r1, r1, 2;"
        "cp.async.cg.shared.global.L2::128B [r2], [data], 16, r1; cp.async.wait_all; ld.shared.b32 r, [r2+4];",
        lambda t: 101 if t % 4 > 1 else 0,
    ),
}

# The space and other modifiers of a load and of a store.
ACCESSES = [
    ("global", "global"),
    ("global.nc.L1::evict_last.L2::128B", "global.L1::evict_first"),
    ("global.L1::no_allocate", "global.cs"),
    ("relaxed.gpu.global", "relaxed.gpu.global"),
    ("acquire.gpu.global", "release.gpu.global"),
    ("volatile.global", "volatile.global"),
]
SHAPES = ["b8", "b16", "b32", "b64", "v2.b8", "v4.b8", "v2.b16", "v4.b16", "v2.b32", "v4.b32", "v2.b64"]
ATOMICS = [
    *(f"add.noftz.{kind}" for kind in ("f16", "bf16", "f16x2", "bf16x2", "v2.f16x2", "v4.f16x2", "v2.bf16x2")),
    *("add.noftz.v4.bf16x2", "add.f32", "add.f64", "add.v2.f32", "add.v4.f32", "add.u64", "min.s32", "max.u64"),
    *("exch.b32", "exch.b64", "cas.b16", "cas.b32", "cas.b64"),
]


def _registers(shape, first=0):
    """An operand of that shape, its bytes, and the shape as plain bits."""
    *vector, kind = shape.split(".")
    count, size = int(vector[0][1]) if vector else 1, DTYPES[kind].itemsize
    names = ", ".join(f"{'hhrd'[size.bit_length() - 1]}{first + n}" for n in range(count))
    return f"{{{names}}}" if vector else names, count * size, ".".join([*vector, f"b{8 * size}"])


def _copy(load, store, shape):
    held = _registers(shape)[0]
    return f"""and.b32 r8, t, 1; setp.ne.u32 p, r8, 0; mad.wide.u32 d8, t, 16, data; mov.u32 r8, tile;
        mad.lo.u32 r8, t, 16, r8; @p ld.{load}.{shape} {held}, [d8]; @p st.shared.{shape} [r8], {held};
        @p ld.shared.{shape} {held}, [r8]; @p st.{store}.{shape} [out], {held};"""


def _atomic(form):
    """Odd threads update their row of `out` with `atom`, and with `red` too if there is one. The old value follows."""
    name, shape = form.replace(".noftz", "").split(".", 1)
    value, _, bits = _registers(shape)
    old = _registers(shape, 2 if bits == "b16" else 4)[0]
    operands = f"{old}, {value}" if name == "cas" else value
    return f"""and.b32 r8, t, 1; setp.ne.u32 p, r8, 0; ld.global.{bits} {old}, [data]; st.global.{bits} [out], {old};
        ld.global.{bits} {value}, [data+16]; @p atom.relaxed.gpu.global.{form} {old}, [out], {operands};
        {f"@p red.global.{form} [out], {value};" * (name not in ("cas", "exch"))} st.global.{bits} [out+16], {old};"""


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("name", CASES)
def test_each_thread_gets_its_value(name, execute):
    body, value = CASES[name]
    for ahead in (None, "first", "last"):
        got = each(body, 64, data=np.arange(100, 104, dtype=np.int32), execute=execute, ahead=ahead)
        assert got == [value(t) for t in range(64)]


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("shape", SHAPES)
def test_predicated_loads_and_stores(shape, execute):
    data = np.random.default_rng(0).integers(1, 256, (32, 16), np.uint8)
    want = data * (np.arange(32)[:, None] % 2) * (np.arange(16) < _registers(shape)[1])
    for load, store in ACCESSES:
        np.testing.assert_array_equal(rows(_copy(load, store, shape), np.uint8, 16, data=data, execute=execute), want)


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("form", ATOMICS)
def test_predicated_atomics(form, execute):
    name, shape = form.replace(".noftz", "").split(".", 1)
    dtype = DTYPES[shape.split(".")[-1].removesuffix("x2")]
    width, count = 16 // dtype.itemsize, _registers(shape)[1] // dtype.itemsize
    old, given = np.arange(width) + 5, np.arange(width) + (9 if name == "max" else 2)
    got = rows(_atomic(form), dtype, 2 * width, data=np.array([old, given]).astype(dtype), execute=execute)
    new = old + 2 * given if name == "add" else given
    want = np.array([[old, old], [new, old]] * 16) * (np.arange(width) < count)
    np.testing.assert_array_equal(got.astype(np.float64), want.reshape(32, -1))


def test_the_assembler_accepts_every_case():
    bodies = [body for body, _ in CASES.values()] + [_atomic(form) for form in ATOMICS]
    bodies += [_copy(*access, shape) for access in ACCESSES for shape in SHAPES]
    assert card.assemble(kernel("\n".join(f"{{ {body} }}" for body in bodies)).text)
