"""A short, seeded run of each fuzzer. `python -m tests.fuzz` runs long ones."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.fuzz import damage, judge, products, programs
from tests.fuzz.shrink import shrink
from tests.processes import python
from tl2triton.passes.analysis.effects import Conflicts

quick = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)


def sources(generator):
    return st.randoms(use_true_random=True).map(generator)


@settings(quick, max_examples=25)
@given(sources(programs.program))
def test_a_random_program_gives_the_evaluators_result(source):
    assert judge.judge_valid(source) == "right"


@settings(quick, max_examples=10)
@given(sources(products.program))
def test_a_random_product_gives_the_evaluators_result(source):
    assert judge.judge_valid(source) == "right"


@settings(quick, max_examples=40)
@given(sources(lambda random: damage.damaged(programs.program(random), random)))
def test_a_damaged_program_is_right_or_refused_at_a_line(source):
    assert judge.judge_damaged(source) in judge.VERDICTS


RACY = """\
import tl2triton.language as T
OPTIONS = {"num_warps": 2}

@T.prim_func
def fuzzed(X: T.Tensor((4,), "int32"), Y: T.Tensor((4,), "int32")):
    with T.Kernel(2) as bx:
        X[bx] = 1
        Y[0] = bx
"""


def test_a_campaign_saves_what_fails(tmp_path):
    (tmp_path / "racy.py").write_text(RACY)
    done = python("-m", "tests.fuzz", tmp_path / "racy.py", "--save", tmp_path / "saved")
    assert done.returncode == 1
    assert "race between blocks" in (tmp_path / "saved" / "racy.txt").read_text()


def test_a_missing_barrier_is_seen(monkeypatch):
    rereading = RACY.replace("T.Kernel(2)", "T.Kernel(1)").replace("X[bx] = 1", "T.fill(X, 1)")
    monkeypatch.setattr(Conflicts, "__call__", lambda *_: False)
    monkeypatch.setattr(judge, "DEVICE", "cpu")
    with pytest.raises(AssertionError, match="no barrier between a store and a load"):
        judge.judge_valid(rereading.replace("Y[0] = bx", "Y[0] = X[3]"))


def test_shrinking_keeps_only_what_a_failure_needs():
    short = shrink(RACY, lambda source: "Y[0] = bx" in source)
    assert "X" not in short and "num_warps" not in short
    with pytest.raises(judge.Undefined, match="race"):
        judge.judge_valid(short)
