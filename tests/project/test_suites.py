"""Timing outside suites beside upstream, on the CPU. Nothing here depends on how long something takes."""

import math
import re

import pytest
import torch

from bench import suites
from bench.conformance import samples, stopwatch
from bench.conformance.results import Result
from bench.suites import chart, report
from bench.suites.__main__ import main
from tests.processes import ROOT, python

FAULTY_UPSTREAM = """
import sys, types, tl2triton
del sys.modules["tilelang"]
tl2triton.install()
import tilelang, tilelang.language as T
T.floor = T.ceil
tilelang.JITKernel = tl2triton.Kernel
sys.modules["tilelang.jit.adapter.base"] = types.SimpleNamespace(BaseKernelAdapter=type("Adapter", (), {}))
"""

SUITE = """
import random, pytest, torch, tilelang, tilelang.language as T

def adder(amount):
    @T.prim_func
    def add(X: T.Tensor((8,), "float32"), Spare: T.Tensor((8,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                X[i] += amount
            Spare[0] = 1
    return tilelang.compile(add)

@T.prim_func
def rounded(X: T.Tensor((8,), "float32"), Y: T.Tensor((8,), "float32")):
    with T.Kernel(1):
        for i in T.Parallel(8):
            Y[i] = T.floor(X[i])

@pytest.mark.parametrize("last", [False, True])
def test_kernels(last):
    assert last
    for amount in (1, 50):
        x, spare = torch.zeros(8, device="cuda"), torch.full((8,), random.randrange(2, 10**9)).int()
        adder(amount)(x, spare)
        assert x.tolist() == [amount] * 8
    assert tilelang.compile(rounded, out_idx=[1])(torch.rand(8, device="cuda") + 1).min() >= 1
"""


@pytest.mark.slow
def test_both_sides_run_and_only_the_wrong_kernel_differs(tmp_path, capsys):
    (tmp_path / "site" / "tilelang").mkdir(parents=True)
    (tmp_path / "site" / "tilelang" / "__init__.py").write_text(FAULTY_UPSTREAM)
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "small.txt").write_text("test_suite.py::test_kernels\n")
    done = python("-m", "bench.suites", "--dry", "--upstream", "site", "--suite", ".", "small.txt", cwd=tmp_path)

    assert done.returncode == 1 and "on the CPU" in done.stdout, done.stderr
    assert "Tests on tl2triton: 1 passed\n- Tests on upstream: 1 passed" in done.stdout
    notes = dict(re.findall(r"\| `test_suite.py:(\d+)` \| (.*) \|", done.stdout))
    assert notes == {"6": "", "14": "differs by 0.5"}
    saved = tmp_path / "build" / "suites"
    assert main(["--show", str(saved)]) == 1
    assert capsys.readouterr().out == done.stdout == (saved / "report.md").read_text()

    (tmp_path / "site" / "tilelang" / "__init__.py").unlink()
    alone = ("--dry", "--against", saved, "--suite", ".", "small.txt", "--out", "again", "--chart", "chart.png")
    again = python("-m", "bench.suites", *alone, cwd=tmp_path)
    assert "those of an earlier run" in again.stdout, again.stderr
    assert dict(re.findall(r"\| `test_suite.py:(\d+)` \| (.*) \|", again.stdout)) == notes
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def sampled(after, again=None, before=None):
    again = after if again is None else again
    return samples.sample(before if before is None else samples.rows_of(before), *map(samples.rows_of, (after, again)))


def verdict(ours, theirs):
    return str(samples.judge([ours], [theirs]))


def shuffled(values):
    return values.gather(1, torch.rand(values.shape).argsort())


def test_only_what_neither_side_wrote_is_left_out():
    mine, other, right = torch.randn(3, 4, 32)

    def written(garbage, columns):
        return sampled(torch.cat([right[:, :columns], garbage[:, columns:]], 1), before=garbage)

    assert verdict(written(mine, 16), written(other, 16)) == ""
    assert verdict(written(mine, 8), written(other, 16)).startswith("differs")
    assert verdict(written(mine, 24), written(other, 16)).startswith("differs")
    assert verdict(written(mine, 0), written(other, 0)) == "not compared"


def test_an_order_is_free_only_where_upstream_varies_in_it():
    right = torch.randint(1000, (4, 64))
    varying = sampled(shuffled(right), shuffled(right))
    assert verdict(sampled(right), varying) == "free order"
    assert verdict(sampled(right + 100), varying).startswith("differs")
    assert verdict(sampled(right.flip(0)), varying).startswith("differs")
    assert re.fullmatch("differs by .*, in order only", verdict(varying, sampled(right)))


def test_upstreams_variation_excuses_no_larger_difference():
    right = torch.randn(64, 1)
    varying = sampled(right, right * 1.1)
    assert verdict(sampled(right * 0.9), varying) == "upstream varies"
    assert verdict(sampled(right * 0.5), varying) == "differs by 0.5"
    assert verdict(varying, sampled(right * 0.9)) == "differs by 0.11"


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (1.25, torch.float8_e5m2, "rounding"),
        (1.5, torch.float8_e5m2, "differs by 0.5"),
        (1.25, torch.bfloat16, "differs by 0.25"),
        (1.01, torch.float32, ""),
        (math.nan, torch.float32, "differs by inf"),
        (math.inf, torch.float8_e5m2, "differs by inf"),
        (0, torch.bool, "differs by 1"),
    ],
)
def test_a_value_against_upstreams_one(value, dtype, expected):
    ours, theirs = (sampled(torch.tensor(x).to(dtype)) for x in (value, 1))
    assert (verdict(ours, theirs), verdict(ours, ours)) == (expected, "")


def test_a_difference_in_the_inputs_is_named_and_excuses_nothing():
    ours, theirs = ([sampled(x, before=x), sampled(x)] for x in (torch.ones(4), torch.full((4,), 2.0)))
    assert str(samples.judge(ours, theirs)) == "differs by 0.5, as do its inputs"


def test_any_tensor_can_be_sampled():
    packed = torch.ones(2, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    for tensor in (packed, torch.ones(2, 3, 5, dtype=torch.uint32).mT, torch.ones(3, requires_grad=True).expand(2, 3)):
        assert sampled(tensor)["values"] == [1] * samples.PLACES
    assert verdict(sampled(torch.ones(0, 4)), sampled(torch.ones(0, 4))) == ""


def run(*calls, outcome="passed"):
    """A side's run of one test, from each call's kernel, microseconds and result."""
    records = [
        {"key": kernel, "defined": kernel, "scratch": False, "us": us, "samples": [sampled(torch.tensor(value))]}
        for kernel, us, value in calls
    ]
    return {("suite", "test"): Result("suite", "test", outcome, "why", calls=records)}


def test_calls_from_one_line_are_paired_in_order_whichever_is_faster():
    (suite,) = report.suites(run(("a", 10, 1), ("a", 80, 2)), run(("a", 40, 1), ("a", 20, 2)))
    assert suite.rows == [report.Row(pytest.approx(1), 80, 20, "a", "")]
    (suite,) = report.suites(run(("a", 10, 1), ("a", 80, 2)), run(("a", 40, 2)))
    assert suite.rows == [report.Row(pytest.approx(4), 10, 40, "a", "not compared")]


def test_each_kernel_weighs_the_same_and_a_short_one_counts_only_if_wrong():
    ours = run(("a", 10, 1), ("a", 10, 1), ("b", 20, 1), ("short", 1, 2), ("alone", 50, 1), outcome="refused")
    text = report.text("A card.", report.suites(ours, run(("a", 80, 1), ("a", 80, 1), ("b", 10, 1), ("short", 7, 1))))
    assert "| suite | 2 | 2.00× | 1 | 1 | 0.50×, `b` |" in text
    assert "- `test`: refused; why\n- `short`: differs by 1\n" in text


def test_compiling_counts_by_each_sides_longest_time_and_products_count_apart():
    ours, theirs = (run(("a", 10, 1), ("a", 10, 1), ("b", us, 1)) for us in (10, 40))
    for side, seconds in ((ours, (0.1, 2, 1)), (theirs, (8, 0.1, None))):
        for call, taken in zip(side["suite", "test"].calls, seconds, strict=True):
            call |= {"compile_seconds": taken, "product": call["key"] == "a"}
    text = report.text("A card.", report.suites(ours, theirs))
    assert "| suite | 2 | 2.00× | 0 | 0 | 1.00×, `a` | 0.25× |\n" in text
    assert "| Those with no product | 1 | 4.00× | 0 | 0 | 4.00×, `b` | - |" in text


class BusyCard:
    """A call takes 10 us, or 500 if the host is late for it; and twice as long while another process has work."""

    def __init__(self, lead_needed=0, shared_rounds=0):
        self.lead_needed, self.shared_rounds = lead_needed, shared_rounds

    def time(self, call, lead):
        is_late = lead < self.lead_needed
        return stopwatch.Timing((500 if is_late else 10) * (2 if self.shared_rounds else 1), is_late)

    def is_shared(self):
        return self.shared_rounds > 0

    def rest(self):
        self.shared_rounds -= 1


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (BusyCard(), (10, False)),
        (BusyCard(lead_needed=2e6), (10, False)),
        (BusyCard(lead_needed=math.inf), (500, True)),
        (BusyCard(shared_rounds=2), (10, False)),
        (BusyCard(shared_rounds=math.inf), (20, True)),
    ],
)
def test_a_slow_host_or_another_process_is_waited_out(card, expected):
    assert stopwatch.measure(card, None, lambda: None) == expected


def test_a_time_that_stayed_disturbed_is_marked():
    theirs = run(("a", 20, 1))
    theirs["suite", "test"].calls[0]["disturbed"] = True
    assert report.suites(run(("a", 10, 1)), theirs)[0].rows[0].notes == "disturbed"


def test_the_summary_counts_slow_kernels():
    ours, theirs = (run(*zip("abcd", times, [1] * 4, strict=True)) for times in ([100] * 4, [69, 70, 89, 90]))
    assert "| suite | 4 | 0.79× | 3 | 1 | 0.69×, `a` |" in report.text("A card.", report.suites(ours, theirs))


def test_the_chart_sorts_the_kernels_of_all_suites_and_names_the_slow_ones():
    ratios = {"one": (0.5, 3), "two": (0.8,), "empty": ()}
    found = [
        report.Suite(name, {}, [report.Row(x, 1, x, f"a/{name}.py:1", "") for x in xs]) for name, xs in ratios.items()
    ]
    (axes,) = chart.figure_of(found, "0.1", "an H100").axes
    bars = [[(round(bar.get_center()[0]), bar.get_height() + 1) for bar in suite] for suite in axes.containers]
    assert bars == [[(0, 0.5), (2, 3)], [(1, 0.8)]] and axes.get_yscale() == "log"
    assert [text.get_text() for text in axes.texts] == ["0.50×  one.py:1", "0.80×  two.py:1"]
    assert axes.get_title().endswith("TileLang 0.1 on an H100")


@pytest.mark.parametrize("out, message", [(".", "would overwrite"), ("again", "was timed on an H100")])
def test_upstreams_records_are_kept_and_serve_only_their_own_card(out, message, tmp_path, capsys):
    (tmp_path / "machine.txt").write_text("tl2triton 1 beside TileLang 2, on an H100 with torch 3 and Triton 4.")
    with pytest.raises(SystemExit):
        main(["--dry", "--against", str(tmp_path), "--out", str(tmp_path / out)])
    assert message in capsys.readouterr().err


def test_the_list_of_drivers_names_tests_that_exist():
    root, listing = suites.open_suites(ROOT)[-1]
    tests = {path.name: re.findall(r"^def (test_\w+)", path.read_text(), re.M) for path in root.glob("*.py")}
    found = [f"{file}::{name}" for file, names in tests.items() for name in names]
    assert set(found) ^ set(listing.read_text().split()) == {"test_fla.py::test_dplr_whole"}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--upstream", "missing"], "holds no tilelang package"),
        (["--show", "missing"], "holds no results"),
        (["--against", "missing"], "holds no results"),
        (["--show", "missing", "--chart", "chart.txt"], "takes a .png or .svg"),
        (["--show", "missing", "--rounds"], "takes no --rounds"),
    ],
)
def test_bad_arguments_are_named(args, message, capsys):
    with pytest.raises(SystemExit):
        main(args)
    assert message in capsys.readouterr().err
