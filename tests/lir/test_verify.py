"""Each rule of the lowered IR's verifier refuses a program that breaks it."""

from dataclasses import replace

import pytest

from tests.lir.programs import SOURCE, function, op, pointers, symbol
from tl2triton.errors import Location
from tl2triton.ir.dtypes import BOOL, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, UINT32, UINT64
from tl2triton.ir.verify import InvalidIR
from tl2triton.lir import types
from tl2triton.lir.nodes import (
    Assign,
    Call,
    Combiner,
    Do,
    Expand,
    If,
    Item,
    Loop,
    LoweredKernel,
    PointerArg,
    Return,
    UserFunction,
    While,
    lift,
)
from tl2triton.lir.ops import call
from tl2triton.lir.printer import show
from tl2triton.lir.types import VOID, Type
from tl2triton.lir.verify import verify

N, X, K = map(symbol, "nxk")
WIDE, TEST, SEED = symbol("wide", INT64), symbol("test", BOOL), symbol("seed", UINT64)
ROW, BYTES, WORDS = symbol("row", INT32, 16), symbol("bytes", INT8, 16), symbol("words", UINT32, 16)
MASK, SHORT_MASK = symbol("mask", BOOL, 16), symbol("short", BOOL, 8)
A, B, C = symbol("a", FLOAT16, 16, 32), symbol("b", FLOAT16, 32, 64), symbol("c", FLOAT32, 16, 64)
A8, B8 = symbol("a8", E4M3, 16, 32), symbol("b8", E5M2, 32, 64)
P, PTRS = pointers("p"), pointers("ptrs", INT32, 16)
DESCRIPTOR = symbol("desc", types.descriptor(FLOAT16, (16, 32)))
PARAMS = N, WIDE, TEST, SEED, ROW, BYTES, WORDS, MASK, SHORT_MASK, A, B, C, A8, B8, P, PTRS, DESCRIPTOR
PHILOX = op("philox", SEED, WORDS, WORDS, WORDS, WORDS)


def check(*body):
    verify(function(PARAMS, *body))


def loop(*body, stop=N):
    return Loop(K, lift(0), stop, lift(1), body)


@pytest.mark.parametrize(
    ("result", "name", "args"),
    [
        ("int8[16]", "+", (BYTES, 127)),
        ("float16[16, 32]", "*", (A, 0.5)),
        ("pointer<int32>[16]", "+", (P, ROW)),
        ("bool[16, 16]", "<", (Expand(ROW, (True, False)), Expand(ROW, (False, True)))),
        ("bool[16]", "!=", (BYTES, 300)),
        ("int64[16]", "*", (ROW, WIDE)),
        ("int64", "minimum", (WIDE, 1)),
        ("int64[16]", "where", (MASK, WIDE, 0)),
        ("pointer<int8>[16]", "to", (PTRS, op("pointer_type", INT8))),
        ("float16[32, 16]", "trans", (A,)),
        ("float16[16, 64]", "interleave", (A, A)),
        ("float32[64]", "reduce", (C, 0, Combiner("combine_mul"))),
        ("float16[16]", "take", (A, 31)),
        ("float32[16, 64]", "dot", (A, B, C)),
        ("float32[16, 64]", "dot", (A8, B8)),
        ("int32[16]", "load", (PTRS, MASK, 0)),
        ("int32[8]", "load", (op("block_pointer", P, (N,), (1,), (0,), (8,), (0,)),)),
        ("float16[16, 32]", "descriptor_load", (DESCRIPTOR, [N, 0])),
        ("uint32[16]", "~", (Item(PHILOX, 3),)),
    ],
)
def test_an_operation_has_the_type_that_triton_gives_it(result, name, args):
    assert str(op(name, *args).type) == result
    check(Do(op(name, *args)))


@pytest.mark.parametrize(
    ("message", "name", "args"),
    [
        ("int32 and uint64 differ", "+", (N, SEED)),
        ("differ in dtype", "+", (BYTES, 128)),
        ("differ in dtype", "*", (ROW, 0.5)),
        ("differ in dtype", "&", (WORDS, -1)),
        ("differ in dtype", "minimum", (BYTES, 1)),
        ("differ in dtype", "<", (N, SEED)),
        ("differ in dtype", "where", (MASK, ROW, BYTES)),
        ("do not broadcast", "&", (MASK, SHORT_MASK)),
        ("do not broadcast", "+", (ROW, Expand(ROW, (True, False)))),
        ("not of kind", "//", (C, C)),
        ("not of kind", "/", (N, N)),
        ("not of kind", "*", (P, 2)),
        ("not of kind", "+", (P, C)),
        ("not of kind", "where", (ROW, N, N)),
        ("takes 1 operands", "exp", (C, C)),
        ("float32 or float64", "exp", (A,)),
        ("int32 or int64", "clz", (BYTES,)),
        ("counters are uint32", "philox", (SEED, ROW, WORDS, WORDS, WORDS)),
        ("missing 1 required", "cast", (N,)),
        ("cannot become", "cast", (P, INT32)),
        ("differ in width", "to", (A, FLOAT32, True)),
        ("a constant must", "program_id", (N,)),
        ("no power of two", "arange", (0, 24)),
        ("no power of two", "zeros", ((16, 3), INT32)),
        ("cannot fill", "full", ((16,), WIDE, INT32)),
        ("does not broadcast", "broadcast_to", (ROW, (32,))),
        ("cannot be reshaped", "reshape", (A, (16, 16))),
        ("no order of the axes", "permute", (A, (0, 0))),
        ("no order of the axes", "trans", (ROW,)),
        ("not tiles of one type", "interleave", (A, B)),
        ("differ outside axis", "gather", (A, op("zeros", (32, 32), INT32), 1)),
        ("no element 32", "take", (A, 32)),
        ("does not broadcast", "pick", (ROW, SHORT_MASK, 0)),
        ("no axis 2", "reduce_add", (C, 2)),
        ("narrower than 32 bits", "reduce_max", (A, 0)),
        ("takes a combiner", "scan", (C, 0, N)),
        ("has an effect", "reduce", (C, 0, Combiner("atomic_add"))),
        ("one inner size", "dot", (B, A)),
        ("differ in dtype", "dot", (A8, B)),
        ("the accumulator is", "dot", (A, B, A)),
        ("not summed in", "dot", (A, B, C, "ieee", FLOAT64)),
        ("not of kind pointer", "load", (WIDE,)),
        ("does not broadcast", "load", (P, MASK)),
        ("not of kind bool", "load", (PTRS, ROW)),
        ("does not suit", "store", (PTRS, BYTES)),
        ("does not broadcast", "atomic_add", (P, ROW)),
        ("2 scalar integers", "descriptor_load", (DESCRIPTOR, [N])),
        ("an origin is int32", "descriptor_load", (DESCRIPTOR, [N, WIDE])),
        ("does not suit", "descriptor_store", (DESCRIPTOR, [N, N], B)),
        ("the counter is", "grid_sync", (PTRS,)),
        ("not of kind bool", "assert", (N, "text")),
        ("a message is a string", "print", (1, "", True, "", 0, ())),
        ("not of kind", "+", (call("user_function", Type(types.UNKNOWN), UserFunction(abs), N), N)),
        ("axes to keep", "~", (Expand(ROW, (False, False)),)),
        ("has no item 4", "~", (Item(PHILOX, 4),)),
    ],
)
def test_operands_must_suit_their_operation(message, name, args):
    with pytest.raises(InvalidIR, match=message):
        check(Do(call(name, VOID, *args)))


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("has no row", [Do(Call("warpgroup_mma", VOID))]),
        ("gives bool, but is typed int32", [Assign(X, call("<", X.type, N, 1))]),
        ("`x` is int32, but is given int64", [Assign(X, WIDE)]),
        (r"`x` is int32, but is given int32\[16\]", [Assign(X, ROW)]),
        ("`wide` is int64, but is given int32", [Assign(WIDE, lift(0))]),
        ("cannot be void", [Assign(symbol("v", VOID.dtype), op("barrier"))]),
        ("`x` is not set", [Assign(X, op("+", X, 1))]),
        ("`x` is not set", [If(TEST, (Assign(X, N),)), Do(X)]),
        ("`x` is not set", [If(TEST, (Assign(X, N),), (Do(X),))]),
        ("`x` is not set", [loop(Assign(X, N)), Do(X)]),
        ("`x` is not set", [loop(Do(X), Assign(X, N))]),
        ("`x` is not set", [While(op("<", X, 1), (Assign(X, N),))]),
        ("`k` is not set", [loop(), Do(K)]),
        ("`k` is also set elsewhere", [loop(Assign(K, N))]),
        ("`k` is also set elsewhere", [loop(loop())]),
        ("its bounds make it int64", [loop(stop=WIDE)]),
        ("no scalar integer", [loop(stop=ROW)]),
        ("not a scalar bool", [If(MASK, ())]),
        ("not a scalar bool", [While(N, ())]),
        ("misplaced", [If(TEST, (Return(N),))]),
    ],
)
def test_statements_must_be_well_formed(message, body):
    with pytest.raises(InvalidIR, match=message):
        check(*body)


def test_a_variable_is_set_after_both_arms_set_it_and_in_a_loop_once_it_is_assigned():
    both = If(TEST, (Assign(X, N),), (If(TEST, (Assign(X, N),), (Assign(X, lift(1)),)),))
    check(both, Do(X))
    check(loop(Assign(X, K), Do(X)), loop(Assign(X, K)))
    with pytest.raises(InvalidIR, match="`x` is not set"):
        check(loop(both), Do(X))


def test_arguments_have_their_symbols_types_and_only_functions_return():
    kernel = LoweredKernel(SOURCE, (PointerArg(P, None, INT32),), (), (), 4, 1)
    verify(kernel)
    with pytest.raises(InvalidIR, match="`p` is pointer<int32>, but passed pointer<int8>"):
        verify(replace(kernel, args=(PointerArg(P, None, INT8),)))
    for wrong in (replace(kernel, body=(Return(P),)), replace(function([]), body=())):
        with pytest.raises(InvalidIR, match="missing or misplaced"):
            verify(wrong)


def test_an_error_shows_the_statement_and_its_source_line():
    with pytest.raises(InvalidIR) as error:
        check(loop(Assign(X, call("+", X.type, K, SEED), loc=Location("k.py", 7))))
    assert str(error.value).splitlines() == [
        "`+`: int32 and uint64 differ in dtype, in this statement (k.py:7):",
        "x: int32 = (k + seed)",
    ]


def test_a_dump_shows_types_tells_symbols_apart_and_writes_a_shared_value_once():
    other, at = symbol("n"), op("+", P, ROW)
    copy = Do(op("store", at, op("load", at, mask=op("<", ROW, other))))
    body = Assign(other, N), replace(loop(If(op("<", K, 2), (copy,), (Do(op("barrier")),))), options=(("a", lift(2)),))
    assert show(function([P, N, ROW], *body)).splitlines() == [
        "function f(p: pointer<int32>, n: int32, row: int32[16]):",
        "  n.2: int32 = n",
        "  for k: int32 in range(0, n, 1, a=2):",
        "    if (k < 2):",
        "      %1: pointer<int32>[16] = (p + row)",
        "      store(%1, load(%1, mask=(row < n.2)))",
        "    else:",
        "      barrier()",
        "  return 0",
    ]


def test_a_dump_of_a_deep_shared_value_is_in_proportion():
    value = N
    for n in range(3000):
        value = op("+", value, value if n % 100 == 0 else n)
    assert len(show(function([N], Do(value)))) < 3000 * 30
