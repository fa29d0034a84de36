"""Cleanup keeps what lowered code computes, and removes what a person would not write."""

import random
import time
from types import SimpleNamespace

import pytest

from tests.lir.programs import SOURCE, function, op, pointers, symbol
from tl2triton.codegen.function import DeviceCode
from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import to_source
from tl2triton.ir.dtypes import INT32, INT64
from tl2triton.ir.expr import Var
from tl2triton.lir.cleanup.pipeline import CLEANUP
from tl2triton.lir.nodes import Assign, Do, If, Loop, LoweredKernel, PointerArg, ScalarArg, While, lift
from tl2triton.lir.verify import verify

P = pointers("P")
N, X, Y, K = map(symbol, "nxyK")
SOME = op("<", N, 3)


def source(body):
    node = DeviceCode(Names()).function("f", {P: None, N: None}, body)
    node.decorator_list = []
    return to_source([node])


def clean_up(lowered):
    verify(lowered)
    for step in CLEANUP:
        lowered = step(lowered)
    verify(lowered)
    return lowered


def cleaned(body):
    return clean_up(function([P, N], *body)).body[:-1]


def lines(*body):
    return [line[4:] for line in source(cleaned(body)).splitlines()[1:]]


def store(value, at=0):
    return Do(op("store", op("+", P, at), value))


def loop(*body, index=K):
    return Loop(index, lift(0), N, lift(1), body)


def test_dead_values_loops_and_arguments_go():
    body = (Assign(X, lift(0)), loop(Assign(X, op("+", X, 1))), If(SOME, (Assign(Y, X),)), store(1))
    args = (PointerArg(P, None, INT32), ScalarArg(N, Var("n")))
    kernel = clean_up(LoweredKernel(SOURCE, args, body, (), 4, 1))
    assert [arg.symbol for arg in kernel.args] == [P]
    assert [type(stmt) for stmt in kernel.body] == [Do]


def test_a_value_from_a_loop_or_one_branch_stays_defined():
    start = Assign(X, lift(0))
    assert lines(start, loop(Assign(X, K)), store(X))[0] == "x = 0"
    assert lines(start, If(SOME, (Assign(X, N),)), store(X))[0] == "x = 0"
    assert lines(start, If(SOME, (Assign(X, N),), (Assign(X, lift(2)),)), store(X))[0] == "if n < 3:"
    assert lines(start, loop(Assign(X, K), store(X)))[0] == "for K in range(n):"


def test_an_unread_atomic_and_a_waiting_loop_stay():
    atomic = Assign(X, op("atomic_add", P, 1))
    assert lines(atomic) == ["tl.atomic_add(P, 1)"]
    assert lines(While(op("==", op("load", P), 0), ())) == ["while tl.load(P) == 0:", "    pass"]


def test_equal_ranges_merge_and_a_repeated_index_is_named_once():
    first, second = symbol("i", INT32, 8), symbol("j", INT32, 8)
    ranges = [Assign(axis, op("arange", 0, 8)) for axis in (first, second)]
    rows = [op("+", op("*", N, 8), axis) for axis in (first, second)]
    assert lines(*ranges, loop(store(K, rows[0])), store(1, rows[1])) == [
        "offs_n = n * 8 + tl.arange(0, 8)",
        "for K in range(n):",
        "    tl.store(P + offs_n, K)",
        "tl.store(P + offs_n, 1)",
    ]


def test_offsets_and_masks_are_named_for_their_block_and_short_values_stay_inline():
    block, axis = symbol("by"), symbol("i", INT32, 8)
    rows = op("+", op("*", block, 8), axis)
    stores = [Do(op("store", op("+", P, axis), op("*", rows, n), op("<", rows, N))) for n in (2, 3)]
    assert lines(Assign(block, op("program_id", 0)), Assign(axis, op("arange", 0, 8)), *stores)[1:5] == [
        "offs_by = by * 8 + tl.arange(0, 8)",
        "mask = offs_by < n",
        "cols = tl.arange(0, 8)",
        "tl.store(P + cols, offs_by * 2, mask)",
    ]


def test_loads_merge_only_where_nothing_is_written_between():
    load = op("load", P)
    assert "".join(lines(store(op("*", load, load)))).count("tl.load") == 1
    assert "".join(lines(store(load, 1), store(load, 2))).count("tl.load") == 2
    assert "".join(lines(Assign(X, load), loop(store(op("+", X, load))))).count("tl.load") == 2


def test_a_division_stays_behind_its_guard():
    quotient = op("+", op("//", 100, N), 1)
    assert lines(If(SOME, (store(quotient),)), If(SOME, (store(quotient, 1),)))[0] == "if n < 3:"


def random_program(rng):
    variables = [symbol(name) for name in "abc"]
    seen = []

    def value(scope, depth=3):
        usable = [old for old, needs in seen if needs <= set(scope)]
        if usable and rng.random() < 0.35:
            return rng.choice(usable)
        if depth == 0 or rng.random() < 0.2:
            return rng.choice([*scope, lift(rng.randrange(5))])
        kind = rng.random()
        if kind < 0.25:
            at = op("+", P, value(scope, depth - 1))
            made = op("load", at) if kind < 0.22 else op("atomic_add", at, 1)
        else:
            made = op(rng.choice("+-^&"), value(scope, depth - 1), value(scope, depth - 1))
        seen.append((made, set(scope)))
        return made

    def block(scope, depth):
        stmts, scope = [], list(scope)
        for _ in range(rng.randrange(7)):
            kind = rng.randrange(7 if depth else 4)
            if kind < 2:
                stmts.append(Assign(rng.choice(variables), value(scope)))
            elif kind == 2:
                stmts.append(Assign(symbol("t"), value(scope)))
                scope.append(stmts[-1].target)
            elif kind == 3:
                stmts.append(store(value(scope), value(scope)))
            elif kind == 4:
                index, stop = symbol("k"), op("&", value(scope), 3)
                stmts.append(Loop(index, lift(0), stop, lift(1), block([*scope, index], depth - 1)))
            elif kind == 5:
                condition = op("<", value(scope), value(scope))
                stmts.append(If(condition, block(scope, depth - 1), block(scope, depth - 1)))
            else:
                turn = symbol("turn")
                condition = op("<", turn, op("&", value(scope), 3))
                body = (*block(scope, depth - 1), Assign(turn, op("+", turn, 1)))
                stmts += [Assign(turn, lift(0)), While(condition, body)]
        return tuple(stmts)

    starts = [Assign(variable, lift(position)) for position, variable in enumerate(variables)]
    return (*starts, *block([*variables, N], 2), *block([*variables, N], 2), store(rng.choice(variables)))


def trace(body):
    """Every write that the code makes, with integers for tiles."""
    memory, writes = [3, 1, 4, 1], []

    def write(at, value):
        writes.append((at, value))
        memory[at % 4] = value
        return value

    tl = SimpleNamespace(load=lambda at: memory[at % 4], store=write, atomic_add=lambda at, _: write(at, len(writes)))
    scope = {"tl": tl}
    exec(source(body), scope)
    scope["f"](0, 6)
    return writes


def test_random_programs_write_the_same_values():
    for seed in range(100):
        body = random_program(random.Random(seed))
        assert trace(cleaned(body)) == trace(body), seed


CHAINS = {
    "deep": lambda x, n: op("^", op("+", x, n), N),
    "shared": lambda x, n: op("&", op("+", op("+", x, x), n), 1023),
    "shared loads": lambda x, n: op("^", op("load", op("+", P, op("+", x, x))), n),
    "right-nested": lambda x, n: op("-", n, x),
}


def chain(link, length):
    value = N
    for n in range(length):
        value = link(value, n)
    return value


def computed(link, length):
    """What a chain comes to, with one statement for each link."""
    return trace((Assign(X, N), *(Assign(X, link(X, n)) for n in range(length)), store(X)))[0][1]


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_any_depth_gives_code_in_proportion(name):
    body = cleaned((store(chain(CHAINS[name], 1200)),))
    assert len(source(body)) < 1200 * 200
    assert trace(body) == [(0, computed(CHAINS[name], 1200))]


@pytest.mark.parametrize("name", ["deep", "shared loads"])
def test_a_long_condition_is_computed_again_on_each_turn(name):
    def counting(condition, *again):
        return Assign(Y, lift(0)), *again, While(condition, (store(Y, Y), Assign(Y, op("+", Y, 1)), *again)), store(Y)

    def below(value):
        return op("<", Y, op("|", op("&", value, 7), 2))

    by_statements = Assign(X, N), *(Assign(X, CHAINS[name](X, n)) for n in range(600))
    expected = trace(counting(below(X), *by_statements))
    assert len(expected) > 2 and trace(cleaned(counting(below(chain(CHAINS[name], 600))))) == expected


def test_a_long_chain_of_conversions_is_cut():
    text = source(cleaned((store(chain(lambda x, n: op("to", x, (INT64, INT32)[n % 2]), 2000)),)))
    assert text.count(".to(") == 2000


def test_a_long_body_takes_linear_time():
    body = [Assign(X, N)] + [Assign(X, op("+", X, n)) for n in range(3000)]
    start = time.process_time()
    assert len(lines(*body, store(X))) < 3100
    assert time.process_time() - start < 10
