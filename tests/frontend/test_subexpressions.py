"""Expressions that are very deep, or that use each value twice, cost no more than their distinct operations."""

import runpy

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.tracing import counting, execute, fails, program, run, zeros
from tl2triton import UnsupportedError, limits
from tl2triton.ir import visit
from tl2triton.ir.stmt import Let


def mapped(function, x, count=64):
    """`function(X, i)` for each i, from a kernel none of whose expressions is bulky."""

    def body(X, Y):
        for i in T.Parallel(count):
            Y[i] = function(X, i)

    y = zeros(count, dtype=x.dtype)
    built = program(body, x, y, threads=64)
    statements = visit.walk(built.program.kernels[0].body)
    assert not any(node.is_bulky for stmt in statements for node in visit.expressions(stmt))
    execute(built, x, y)
    return y


def repeated(step, value, count):
    for k in range(count):
        value = step(value, k)
    return value


def test_newton_steps():
    x = torch.linspace(1, 900, 64)
    got = mapped(lambda X, i: repeated(lambda y, _: 0.5 * (y + X[i] / y), X[i], 40), x)
    torch.testing.assert_close(got, x.sqrt())


def test_rounds_of_a_hash():
    def mix(h):
        return repeated(lambda h, _: ((h ^ (h >> 7)) * 2477) & 0xFFFF, h, 24)

    assert mapped(lambda X, i: mix(X[i]), counting(64)).tolist() == list(map(mix, range(64)))


def test_a_sum_of_many_taps():
    x = (torch.arange(363) * 37 % 19 - 9).float()
    got = mapped(lambda X, i: sum(X[i + k] * (k % 7) for k in range(300)), x)
    assert got.tolist() == (x.unfold(0, 300, 1) * (torch.arange(300) % 7)).sum(1).tolist()


def test_a_chain_of_choices():
    def look_up(X, i):
        return repeated(lambda value, k: T.if_then_else(X[i] == k, k * k % 251, value), T.int32(-1), 256)

    assert mapped(look_up, counting(64) * 5).tolist() == [k * k % 251 if k < 256 else -1 for k in range(0, 320, 5)]


def test_a_chain_of_lookups():
    got = mapped(lambda X, i: repeated(lambda at, _: X[at], i, 40), (counting(64) + 1) % 64)
    assert got.tolist() == [(i + 40) % 64 for i in range(64)]


def test_choices_that_share_their_arms():
    def power(X, i):
        return repeated(lambda y, k: T.if_then_else((i >> k % 6) & 1, y * X[k] % 1021, y), T.int32(1), 30)

    want = [repeated(lambda y, k, i=i: y * (k + 2) % 1021 if (i >> k % 6) & 1 else y, 1, 30) for i in range(64)]
    assert mapped(power, counting(64) + 2).tolist() == want


def test_narrow_integers_keep_their_high_bits_across_pieces():
    got = mapped(lambda X, i: sum((X[i] for _ in range(127)), X[i]) >> T.uint8(7), counting(64, dtype=torch.uint8))
    assert got.tolist() == list(range(64))


def test_steps_on_a_named_index():
    @T.macro
    def walk(X, at):
        for salt in list(range(128)):
            at = (at * 5 + at // 3 + salt) % 1021
        return X[at]

    want = repeated(lambda at, salt: (at * 5 + at // 3 + salt) % 1021, torch.arange(64), 128)
    assert mapped(walk, counting(1021)).tolist() == want.tolist()


def test_slices_along_a_chain_of_names_have_constant_lengths():
    x, y = counting(300), zeros(300)

    @run(x, y, blocks=2)
    def _(X, Y):
        held, start = T.alloc_shared((2,), "int32"), T.get_block_binding() * 150
        for _ in list(range(75)):
            end = start + 2
            T.copy(X[start:end], held)
            T.copy(held, Y[start:end])
            start = end

    assert torch.equal(x, y)


def test_a_piece_of_an_arm_reads_only_where_the_arm_is_chosen():
    def body(X, Y):
        table = T.alloc_shared((16,), "int32")
        T.copy(X, table)
        for i in T.Parallel(64):
            Y[i] = repeated(lambda y, _: (y + y // 2) % 97, table[i], 30) if i < 16 else -1

    x, y = counting(16), zeros(64)
    tl2triton.compile(program(body, x, y, threads=64)).sanitize(x, y)
    assert y.tolist() == repeated(lambda y, _: (y + y // 2) % 97, x, 30).tolist() + [-1] * 48


def test_bulky_conditions():
    def mix(value):
        return repeated(lambda h, k: (h + h // 3 + k) % 1009, value, 20)

    y = zeros(2)

    @run(y)
    def _(Y):
        while mix(Y[0]) % 7 != 3:
            Y[0] += 1
        if mix(Y[0]) % 7 == 3:
            Y[1] = 1

    assert y.tolist() == [next(n for n in range(1009) if mix(n) % 7 == 3), 1]


def test_long_chains_written_out_in_the_source(tmp_path):
    total, test = " + ".join(f"X[{k}]" for k in range(400)), " or ".join(f"X[{k}] == 299" for k in range(300))
    (path := tmp_path / "long.py").write_text(f"def body(X):\n    if {test}:\n        X[0] = {total}\n")
    run(x := counting(400))(runpy.run_path(str(path))["body"])
    assert x[0] == sum(range(400))


def test_an_ordinary_expression_stays_whole():
    def body(X):
        X[0] = sum(X[k] * X[k] for k in range(49))

    assert not any(isinstance(stmt, Let) for stmt in visit.walk(program(body, zeros(49)).program.kernels[0].body))


def test_unchecked_reads_in_too_many_arms_are_refused():
    @fails("too many conditional arms", zeros(64), error=UnsupportedError)
    def _(X):
        table = T.alloc_shared((16,), "int32")
        X[0] = repeated(lambda y, k: T.if_then_else(X[k], y * table[X[k]], y), T.int32(1), 40)  # here


def test_a_huge_expression_on_the_host_is_refused():
    with pytest.raises(UnsupportedError, match=f"{limits.MAX_EXPRESSION_NODES:,}") as caught:

        @T.prim_func
        def _(X: T.Tensor((1,), "int32"), n: T.int32):
            with T.Kernel(repeated(lambda y, _: y // 2 + y // 3, n, 60)):
                X[0] = 1

    assert "T.Kernel" in caught.value.loc.text
