"""What a translated module keeps of its source, and how its steps keep its meaning."""

import ast
import itertools

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.processes import assert_passes_ruff
from tests.translate.sources import COUNT, MATMUL, SCALE, SOFTMAX, ramp
from tl2triton.codegen.standalone import branches, conditions, formulas, trees

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def test_macros_names_comments_and_docstrings_carry_over(translated, tmp_path):
    made, x = translated(SOFTMAX, "-D", "height=6", "-D", "width=16"), ramp(6, 16).abs() + 1
    torch.testing.assert_close(made.twice_kernel(x), (x / x.sum(1, keepdim=True) * 1.5 / 16).softmax(1))
    kept = ["def normalize(", "# No row is all zeros.", "# read once\n", "sharpness = 1.5 / width", "ROWS: tl.const"]
    kept += ['"""Makes each row sum to one."""', '"""A block has whole rows."""']
    assert [words for words in kept if words not in made.text] == [] and made.text.count("= normalize(") == 2
    assert [x for x in ("kernel_kernel", "k.py:", "T.fill", "noqa", "Registers", "_2") if x in made.text] == []
    assert made.twice_kernel.__doc__ == "Normalizes, sharpens, and normalizes again."
    (tmp_path / "made.py").write_text(made.text)
    assert_passes_ruff(tmp_path / "made.py")


def test_source_lines_are_echoed_on_request(translated):
    assert "# k.py:10  T.copy(X[b * block], tile)\n" in translated(SCALE, "-D", "n=32", "--echo").text


def test_equal_numbers_get_their_own_names_and_a_larger_tile_is_explained(translated):
    text = translated(MATMUL, "-D M=4096 -D N=4096 -D K=4096 -D block_M=128 -D block_N=128").text
    kernel = ast.unparse(next(node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)).body[1:])
    assert "4096" not in kernel and "128" not in kernel and "tl.zeros((block_M, block_N)" in kernel
    assert "faster than the source's block_N = 128, block_K = 16" in text


def test_hostile_text_stays_text(translated):
    doc = r'''"""Ends \"\"\" \\ here\nimport os\x00"""'''
    source = SCALE.replace("    @T.prim_func", f"    {doc}\n    @T.prim_func").replace("tile)", "tile)  # \x0c'''\\")
    made = translated(source.replace("factor", "tl").replace("block", "num_warps"), "-D", "n=40", "--config", "tl=3")
    assert made.scale.__doc__.startswith('Ends """ \\ here') and not hasattr(made, "os")
    assert torch.equal(made.scale(ramp(40)), ramp(40) * 3)


def test_tensors_that_share_memory_are_served_by_the_same_kernel(translated, launches):
    source = """
    @T.prim_func
    def chain(X: T.Tensor((9, 16), "float32"), Y: T.Tensor((8, 16), "float32")):
        with T.Kernel(1, threads=32):
            row = T.alloc_shared((16,), "float32")
            for k in T.Pipelined(8, num_stages=3):
                T.copy(X[k, :], row)
                for i in T.Parallel(16):
                    Y[k, i] = row[15 - i] + 1
    """
    made, x, y = translated(source), ramp(9, 16), ramp(8, 16)
    made.chain(x, y)
    assert torch.equal(y, x[:8].flip(1) + 1)
    made.chain(x, x[1:])
    assert torch.equal(x[8], x[0] + 8) and [launch["aliased"] for launch in launches] == [False, True]
    assert made.text.count("def chain_") == 1


@pytest.mark.parametrize("target", ["lib/ops/adding.py", "lib.ops.adding", "lib:count"])
def test_a_module_of_a_package_runs_once(translated, tmp_path, target):
    (tmp_path / "lib/ops").mkdir(parents=True)
    (tmp_path / "lib/__init__.py").write_text("WIDTH = 16\nfrom .ops.adding import count")
    head = "import tilelang\nimport tilelang.language as T\nfrom .. import WIDTH\nprint('loaded')"
    (tmp_path / "lib/ops/adding.py").write_text(head + COUNT.replace("32):", "WIDTH):", 1))
    made, total = translated("", "-D", "n=20", target=target), ramp(20)
    made.count(ramp(20), total)
    assert torch.equal(total, 2 * ramp(20)) and made.told.count("loaded") == 1


def test_a_module_that_is_not_there_is_named(translated):
    assert "cannot read lib.absent: it is neither a file nor" in translated("", target="lib.absent:x", status=2)


@pytest.mark.parametrize(
    "text", ["a", "a - 1", "a * b * 2", "a // b", "cdiv(a + 0, b)", "(a + b) * c", "triton.next_power_of_2(a)", "a * a"]
)
def test_a_formula_is_found_from_one_change_of_each_name(text):
    base = {"a": 96 if text == "a // b" else 100, "b": 16, "c": 6}
    scope = {
        "cdiv": lambda a, b: -(-a // b),
        "triton": triton,
    }
    rows = [base, *({**base, name: base[name] * 2} for name in base)]
    found = formulas.formula([(row, eval(text, scope, row)) for row in rows], list(base), "cdiv")
    assert ast.unparse(found).replace("$", "") == text.replace(" + 0", "")


ROWS = [dict(zip("abc", values, strict=True)) for values in itertools.product((1, 2, 3), (True, False), ("x", None))]


@seeded
@given(st.lists(st.sampled_from(range(len(ROWS))), min_size=1, unique=True), st.data())
def test_conditions_hold_in_just_their_rows(chosen, data):
    rows = [ROWS[at] for at in chosen]
    assert [bool(trees.evaluated(conditions.only(rows, "abc") or trees.literal(True), row)) for row in ROWS] == [
        row in rows for row in ROWS
    ]
    values = [data.draw(st.integers(0, 2)) for _ in rows]
    choice = conditions.choice(rows, list(map(trees.literal, values)), "abc")
    assert [trees.evaluated(choice, row) for row in rows] == values


LINES = ["x = x * 2", "x = x * 3", "y = x + 1", "z = y - x", "x += z", "for i in range(2):\n y = y * x + i"]
LINES += ["for i in range(3):\n z = z + i\n y = y * x + i", "if x > 4:\n y = 0\nelse:\n z = 7"]


@seeded
@given(st.lists(st.lists(st.sampled_from(LINES), max_size=5), min_size=2, max_size=3), st.permutations("xyz"))
def test_a_merged_body_computes_what_each_of_its_parts_did(bodies, order):
    def function(lines, names="xyz"):
        text = "\n".join(["x = 1", "y = 2", "z = 3", *lines, "return x, y, z"]).replace("\n", "\n ")
        return ast.parse(f"def f():\n {text}".translate(dict(zip(map(ord, "xyz"), names, strict=True)))).body[0]

    def result(tree, case):
        scope = {"$case": case}
        exec(compile(ast.fix_missing_locations(ast.Module([tree], [])), "merged", "exec"), scope)
        return scope["f"]()

    whole = function(bodies[0])
    for case, lines in enumerate(bodies[1:], 1):
        part = function(lines, order)
        branches.rename_like(part, whole)
        whole.body = branches.Fork(trees.filled(f"x == {case}", x=trees.constant("case"))).merged(part.body, whole.body)
    assert [result(whole, case) for case in range(len(bodies))] == [result(function(lines), 0) for lines in bodies]
