"""Names, printing, and the functions that are carried into a generated module."""

import ast
import importlib.util
import math

import pytest
import torch
import triton
import triton.language as lang
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra.libdevice import tanh

from tests.lir.programs import op, pointers, symbol
from tl2triton.codegen import helpers
from tl2triton.codegen.function import DeviceCode
from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import Comment, to_mapped_source, to_source
from tl2triton.errors import Location, UnsupportedError
from tl2triton.interpreter.triton import interpret
from tl2triton.ir import dtypes
from tl2triton.lir.nodes import Assign, Do, Return, UserFunction, lift
from tl2triton.lir.ops import call
from tl2triton.lir.types import UNKNOWN, Type

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HOSTILE = [
    "",
    "1",
    "for",
    "tl",
    "range",
    "l",
    "a b",
    "x\nimport os",
    "__debug__",
    "矩阵",
    "ﬁ",
    "fi",
    "é",
    "'''",
    "a" * 999,
]


def launch(kernel, *args, programs=1, **options):
    if DEVICE == "cuda":
        kernel[(programs,)](*args, **options)
    else:
        interpret(kernel, (programs,), *args)


def compile_for_hopper(kernel, signature, constants=None):
    return triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32))


def test_names_are_kept_where_they_can_be():
    names = Names()
    assert names.fresh("sum", public=True) == "sum"
    inner = names.scope()
    hints = ["acc", "acc", "max", "O", "α", "grid"]
    assert [inner.fresh(hint, jit=True) for hint in hints] == ["acc", "acc_2", "max_", "O_", "alpha", "grid_"]
    assert names.scope().fresh("α") == "α"


@pytest.mark.parametrize("jit", [False, True])
def test_any_hint_gives_a_distinct_identifier(jit):
    names = Names()
    given = [names.fresh(hint, jit=jit) for hint in HOSTILE * 2]
    parsed = ast.parse(f"def f({', '.join(given)}): pass").body[0]
    assert len({arg.arg for arg in parsed.args.args}) == len(given)
    assert not {"tl", "range", "l", "__debug__"} & set(given)
    assert not jit or all(name.isascii() for name in given)


@pytest.mark.parametrize("text", ["a\nimport os", "a\rb\x0cc\u2028d\0e\ud800", "coding: utf-7 +AAo-x", "\\", "x" * 500])
def test_a_comment_stays_one_line_of_comment(text):
    source = to_source([Comment(text), *ast.parse("x = 1").body])
    assert ast.dump(ast.parse(source.encode())) == ast.dump(ast.parse("x = 1"))
    assert len(source.splitlines()) == 2 and len(source.splitlines()[0]) <= 120


LONG = " + ".join(f"value_{n}[:, None]" for n in range(12))


@pytest.mark.parametrize(
    "code",
    [
        f"x = {LONG}",
        f"x += f({LONG}, mask=({LONG}) < n, other=', )').to(y)",
        f"if ({LONG}) & a:\n    g({LONG})[{LONG}].h({LONG})",
        f"def f({', '.join(f'argument_{n}: tl.int32' for n in range(12))}):\n    return {LONG}, {LONG}",
        '"""A docstring that ends in \\\\ and \\"\\"\\"."""\nraise E(f"{x!r} \\"{y}\\"")',
        "x = (a,), b[c,], (-2) ** 2, (1).real, a & (b | c), a >> (b >> c), (a < b) < c, (a and b) & c",
    ],
)
def test_printing_keeps_the_meaning_and_the_width(code):
    source = to_source([Comment("kept"), *ast.parse(code).body])
    assert ast.dump(ast.parse(source)) == ast.dump(ast.parse(code))
    assert source.startswith("# kept") and max(map(len, source.splitlines())) <= 120


def test_the_line_map_covers_wrapped_lines_and_ends_with_the_function():
    first, second = Location("k.py", 3), Location("k.py", 9)
    function, other = ast.parse(f"def f():\n    a = 1\n    b = {LONG}\n    c = 3\ndef g():\n    d = 4").body
    a, b, c = function.body
    function.body = [a, Comment("", first), b, Comment("", second), c]
    source, origins = to_mapped_source([function, other])
    (a, b, c), (d,) = (node.body for node in ast.parse(source).body)
    assert b.end_lineno > b.lineno and a.lineno not in origins and d.lineno not in origins
    assert [origins[number] for number in (b.lineno, b.end_lineno, c.lineno)] == [first, first, second]


def test_what_astor_cannot_print_is_still_right():
    code = "match x:\n    case 1:\n        pass"
    assert ast.dump(ast.parse(to_source(ast.parse(code).body))) == ast.dump(ast.parse(code))


def test_literals_and_source_comments():
    values = [-2, -0.0, math.inf, -math.inf, math.nan, dtypes.E4M3, dtypes.BOOL, True]
    loc = Location("/some/where/norm.py", 14, "T.clear(x)")
    body = (Assign(symbol("x"), lift(values), loc=loc), Do(op("barrier"), loc=loc))
    assert to_source([DeviceCode(Names()).function("f", {symbol("n"): dtypes.INT64}, body)]).splitlines()[1:] == [
        "def f(n: tl.int64):",
        "    # norm.py:14  T.clear(x)",
        '    x = [-2, -0.0, float("inf"), float("-inf"), float("nan"), tl.float8e4nv, tl.int1, True]',
        "    tl.debug_barrier()",
    ]


def test_operators_are_spelled_as_a_person_would():
    x = symbol("x")
    values = [op("==", op("&", x, 4), 0), op("<", 3, x), op("+", symbol("y", dtypes.FLOAT32), -1.5)]
    function = DeviceCode(Names()).function("f", {x: None}, (Return(lift(values)),))
    assert to_source([function]).endswith("return [(x & 4) == 0, x > 3, y - 1.5]\n")


SCALE = tl.constexpr(3.0)
UNMARKED = [1]


@triton.jit
def floordiv(x):
    return x * SCALE  # the user's comment


@triton.jit
def outer(x):
    return lang.abs(tanh(floordiv(x))) + helpers.floordiv(-7, 2)


@triton.jit
def uses_a_list(x):
    return x + UNMARKED[0]


def test_a_users_function_is_carried_with_all_that_it_uses(tmp_path):
    pointer, value = pointers("X", dtypes.FLOAT32), symbol("SCALE", dtypes.FLOAT32)
    theirs = call("user_function", Type(UNKNOWN), UserFunction(outer), value)
    result = op("+", op("cast", theirs, dtypes.FLOAT32), op("cast", op("floordiv", 9, 2), dtypes.FLOAT32))
    code = DeviceCode(Names())
    body = (Assign(value, op("load", pointer)), Do(op("store", pointer, result)))
    function = code.function("outer", {pointer: None}, body)
    path = tmp_path / "carried.py"
    path.write_text(to_source([*code.imports(), *code.definitions, function]))
    assert "the user's comment" in path.read_text() and "tl2triton" not in path.read_text()
    spec = importlib.util.spec_from_file_location("carried", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    x = torch.tensor([-0.25], device=DEVICE)
    launch(module.outer, x)
    assert x.item() == pytest.approx(math.tanh(0.75), abs=1e-5)
    compile_for_hopper(module.outer, {"X": "*fp32"})


def test_a_global_that_cannot_be_carried_is_refused_at_the_call():
    step = Do(call("user_function", Type(UNKNOWN), UserFunction(uses_a_list), 1), loc=Location("k.py", 3))
    with pytest.raises(UnsupportedError, match="k.py:3.*UNMARKED"):
        DeviceCode(Names()).function("f", {}, (step,))


@triton.jit
def divide(A, B, Out):
    i = tl.arange(0, 64)
    a, b = tl.load(A + i), tl.load(B + i)
    tl.store(Out + i, helpers.floordiv(a, b))
    tl.store(Out + 64 + i, helpers.floormod(a, b))
    tl.store(Out + 128 + i, helpers.ceildiv(a, b))
    tl.store(Out + 192 + i, helpers.floordiv(a, 3) + helpers.floormod(7, b))
    for k in range(2):
        tl.store(Out + 256 + k, helpers.floordiv(k - 8, 2) * 10 + helpers.ceildiv(k - 8, 2) + helpers.floormod(-7, 2))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_division_helpers_round_the_right_way_for_every_sign(dtype):
    a = torch.arange(-32, 32, dtype=dtype)
    b = torch.tensor([-5, -2, 3, 4], dtype=dtype).repeat(16)
    out = torch.zeros(258, dtype=dtype, device=DEVICE)
    launch(divide, a.to(DEVICE), b.to(DEVICE), out)
    assert out.tolist() == [*torch.cat([a // b, a % b, -(-a // b), a // 3 + 7 % b]).tolist(), -43, -42]
    compile_for_hopper(divide, dict.fromkeys(["A", "B", "Out"], f"*i{dtype.itemsize * 8}"))


@triton.jit
def extremes(X, Out):
    x = tl.load(X + tl.arange(0, 4))
    tl.store(Out, tl.reduce(x, 0, helpers.combine_max))
    tl.store(Out + 1, tl.reduce(x, 0, helpers.combine_min))
    tl.store(Out + 2, tl.reduce(x, 0, helpers.combine_max_nan))
    tl.store(Out + 3, tl.reduce(x, 0, helpers.combine_min_nan))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_combiners_skip_or_keep_nan(dtype):
    out = torch.zeros(4, dtype=dtype, device=DEVICE)
    launch(extremes, torch.tensor([math.nan, 2, -1, math.nan], dtype=dtype, device=DEVICE), out)
    assert out[:2].tolist() == [2, -1] and out[2:].isnan().all()
    compile_for_hopper(extremes, dict.fromkeys(["X", "Out"], "*fp16" if dtype is torch.float16 else "*bf16"))


@triton.jit
def atomic_extremes(Top, Values, Index, Old):
    i = tl.arange(0, 16)
    index = tl.load(Index + i)
    helpers.atomic_extreme_16(Top + index, tl.load(Values + i), index < 5, True)
    tl.debug_barrier()
    tl.store(Old, helpers.atomic_extreme_16(Top + 5, -3.0, True, False))
    helpers.atomic_extreme_16(Top + 1000000, 1.0, False, True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_atomic_extremes(dtype):
    values, index = torch.randn(16).to(dtype), torch.tensor([0, 1, 1, 0, 4, 10**6, 3, 3] * 2)
    top, old = torch.full((6,), -0.5, dtype=dtype), torch.zeros(1, dtype=dtype, device=DEVICE)
    expected = top.scatter_reduce(0, index[index < 5], values[index < 5], "amax")
    top = top.to(DEVICE)
    launch(atomic_extremes, top, values.to(DEVICE), index.to(DEVICE), old)
    assert top.tolist() == [*expected[:5].tolist(), -3] and old.item() == -0.5
    half = "*fp16" if dtype is torch.float16 else "*bf16"
    compile_for_hopper(atomic_extremes, {"Top": half, "Values": half, "Index": "*i64", "Old": half})


@triton.jit
def rotate(X, counter):
    me = tl.program_id(0)
    for _ in range(3):
        value = tl.load(X + (me + 1) % tl.num_programs(0))
        helpers.grid_sync(counter)
        tl.store(X + me, value)
        helpers.grid_sync(counter)


def test_the_grid_barrier_compiles():
    assert "acquire" in compile_for_hopper(rotate, {"X": "*i32", "counter": "*i32"}).asm["ptx"]


@pytest.mark.gpu
def test_the_grid_barrier_can_be_used_again():
    x, counter = torch.arange(64, device="cuda"), torch.zeros(1, dtype=torch.int32, device="cuda")
    launch(rotate, x, counter, programs=64, launch_cooperative_grid=True)
    assert x.tolist() == torch.arange(64).roll(-3).tolist()
