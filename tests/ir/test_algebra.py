"""The index algebra against plain evaluation."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tl2triton.language as T
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.alignment import alignable
from tl2triton.ir.expr import Var

RANGES = {Var("i"): range(8), Var("j"): range(-3, 4), Var("k"): range(3)}
VARIABLES = st.sampled_from(list(RANGES))


def binary(names, left, right):
    return st.builds(build.binary, st.sampled_from(names), left, right)


def grown(inner):
    by_constant = binary(("mul", "floordiv", "floormod", "truncdiv", "truncmod", "ceildiv"), inner, st.integers(1, 8))
    bits = binary(("shl", "shr", "and"), inner, st.integers(0, 3))
    return by_constant | bits | binary(("add", "sub", "add", "min", "max", "mul", "xor"), inner, inner)


INDICES = st.recursive(VARIABLES | st.integers(-9, 9).map(build.const), grown, max_leaves=5)
TESTS = binary(("lt", "le", "ge", "eq", "ne"), INDICES, INDICES)
quick = settings(max_examples=120, deadline=None, derandomize=True, database=None)


def scope():
    known = Scope()
    for var, values in RANGES.items():
        known.bind_range(var, values.start, values.stop)
    return known


def values(node):
    for point in itertools.product(*RANGES.values()):
        yield visit.substitute(node, dict(zip(RANGES, map(build.const, point), strict=True))).value


@quick
@given(INDICES)
def test_what_is_known_of_an_index_holds_at_every_point(index):
    known, seen = scope(), list(values(index))
    (low, high), divisor = known.bounds(index), known.divisor(index)
    assert low <= min(seen) and max(seen) <= high
    assert all(value % divisor == 0 if divisor else value == 0 for value in seen)
    assert list(values(known.simplify(index))) == seen
    assert list(values(known.linear(index).expr())) == seen


@quick
@given(TESTS, TESTS)
def test_a_proof_holds_wherever_its_assumption_does(assumed, claim):
    decided = scope().assuming(assumed).simplify(claim)
    points = zip(values(assumed), values(claim), values(decided), strict=True)
    assert all(truth == simplified for holds, truth, simplified in points if holds)


def test_digits_recombine():
    i = next(iter(RANGES))
    digits = build.add(build.mul(build.binary("floordiv", i, 4), 4), build.binary("floormod", i, 4))
    assert scope().simplify(digits) is i


@pytest.mark.parametrize("multiple,proved", [(16, True), (32, True), (8, False)])
def test_tiles_are_in_range_where_they_divide_the_size(multiple, proved):
    size, block, lane = Var("size"), Var("block"), Var("lane")
    known = Scope()
    known.bind_range(size, 0, 1 << 20)
    known = known.assuming(build.binary("eq", build.binary("floormod", size, multiple), 0))
    known.bind_range(block, 0, build.binary("ceildiv", size, 16))
    known.bind_range(lane, 0, 16)
    assert known.proves(build.binary("lt", build.add(build.mul(block, 16), lane), size)) == proved


def test_only_integers_that_place_rows_are_alignable():
    rows, columns = T.dynamic("rows"), T.dynamic("columns")

    @T.prim_func
    def main(X: T.Tensor((rows, columns), "int32"), first: T.int32, shift: T.int32, end: T.int32, amount: T.int32):
        with T.Kernel(rows) as row:
            start = shift * 2
            for j in T.Parallel(64):
                if j < end:
                    X[first + row, start + j] += amount

    assert [var.name for var in alignable(main.program)] == ["columns", "shift", "end"]
