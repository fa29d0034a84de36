"""The verifier rejects each kind of broken IR, and the printer shows all that the IR holds."""

from dataclasses import replace

import pytest

from tl2triton.ir import build
from tl2triton.ir.dtypes import BOOL, FLOAT32, INT32, INT64, UINT64
from tl2triton.ir.expr import Buffer, Const, Load, Op, Space, Var
from tl2triton.ir.printer import show
from tl2triton.ir.program import Kernel, Program, Swizzle
from tl2triton.ir.stmt import Arrive, Atomic, For, Gemm, If, Jump, Layout, Let, Parallel, Reduce, Store, Tile
from tl2triton.ir.verify import InvalidIR, verify

ZERO, ONE, EIGHT = map(build.const, (0, 1, 8))
X = Buffer("X", INT32, (EIGHT,), Space.GLOBAL)
TILE = Buffer("tile", FLOAT32, (EIGHT, EIGHT), Space.FRAGMENT)
i, j = Var("i"), Var("j")


def kernel_of(*body):
    return Kernel("main", (ONE, ONE, ONE), (Var("bx"), Var("by"), Var("bz")), 32, Var("thread"), body)


def check(*body, absent=None):
    verify(kernel_of(*body), Program("main", (X,), ()), absent)


def put(value):
    return Store(Load(X, (ZERO,)), value)


def box(*extents):
    return Tile.of(TILE, (0, 0), extents, range(len(extents)))


BROKEN = {
    "i is bound twice": (Let(i, ONE), If(build.TRUE, (Let(i, ONE),))),
    "i is used where it is not bound": (put(i), Let(i, ONE)),
    "j is used where it is not bound": (For(j, ZERO, EIGHT, ONE, (put(j),)), put(j)),
    r"not bound, in `X\[0\] = i`": (If(build.TRUE, (Let(i, ONE),), (put(i),)),),
    "not bound, in `let i = i`": (Let(i, i),),
    "expected a value of type int32": (put(build.const(1.5)),),
    "expected a condition of type bool": (If(ONE, ()),),
    "expected bounds of the index's type": (For(i, ZERO, build.const(8, INT64), ONE, ()),),
    "one axis for each extent": (Parallel((i, j), (EIGHT,), ()),),
    r"`X\[0, 0\]` cannot take": (put(Load(X, (ZERO, ZERO))),),
    r"cannot take \(int32, int64\)": (put(Op("add", (ONE, build.const(1, INT64)), INT32)),),
    r"cannot take \(\) and give int32": (put(Const(1.5, INT32)),),
    "is not interned": (put(type.__call__(Const, 1, INT32)),),
    r"extents \(M, K\)": (Gemm(box(8, 4), box(8, 8), box(8, 8)),),
    r"a target of extents \(8,\)": (Reduce("add", box(8, 4), box(4), 1),),
    "a known operation": (Atomic("sub", Load(X, (ZERO,)), ONE),),
    "an mbarrier": (Arrive(X, ZERO),),
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_ir_is_rejected(message):
    with pytest.raises(InvalidIR, match=message):
        check(*BROKEN[message])


def test_a_form_is_rejected_only_once_it_must_be_absent():
    loop = For(i, ZERO, EIGHT, ONE, (put(i), Jump("break")))
    check(loop)
    with pytest.raises(InvalidIR, match="a jump is left"):
        check(loop, absent={"a jump": lambda stmt: isinstance(stmt, Jump)})


def test_shared_operands_are_verified_and_printed_once():
    node = Load(X, (ZERO,))
    for _ in range(300):
        node = build.mul(node, node)
    check(put(node))
    assert len(show(kernel_of(put(node)))) < 20_000


def test_a_listing_has_every_field_and_tells_namesakes_apart():
    barrier = Buffer("full", UINT64, (ONE,), Space.BARRIER, arrive_counts=(32,))
    inner, flag = Var("i"), Var("flag", BOOL)
    body = (Let(flag, build.TRUE), Parallel((inner,), (EIGHT,), (put(build.add(i, inner)),), Layout((j,), j)))
    kernel = kernel_of(For(i, ZERO, EIGHT, ONE, body, "pipelined", 2), Arrive(barrier, ZERO, True))
    assert show(replace(kernel, swizzle=Swizzle(4), safe_values={X: ONE})).splitlines() == [
        "kernel main for bx < 1, by < 1, bz < 1, thread < 32 [swizzle=swizzle(panel=4), safe_values={X: 1}]:",
        "    global X: int32[8]",
        "    barrier full: uint64[1] [arrive_counts=(32)]",
        "    for i in pipelined(0, 8, 1) [stages=2]:",
        "        let flag: bool = True",
        "        parallel i.1 < 8 [layout=layout(axes=(j), thread=j)]:",
        "            X[0] = i + i.1",
        "    arrive(barrier=full, index=0, elected=True)",
    ]
