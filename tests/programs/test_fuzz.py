"""A short, seeded run of each fuzzer. `python -m tests.fuzz` runs long ones."""

from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.fuzz import damage, judge, programs
from tests.fuzz.campaign import GENERATORS, source_of
from tests.fuzz.shrink import shrink
from tests.processes import python
from tl2triton.passes.analysis.effects import Conflicts

quick = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)


def sources(generator):
    return st.randoms(use_true_random=True).map(generator)


def sample(**counts):
    return [(family, seed) for family, count in counts.items() for seed in range(count)]


@pytest.mark.parametrize("backend, verdict", [("triton", "right"), ("gluon", "right, in Gluon")])
@pytest.mark.parametrize("family, seed", sample(general=10, products=4, indices=8, reductions=7, roles=2))
def test_compiled_code_gives_the_evaluators_result(family, seed, backend, verdict, monkeypatch):
    """`python -m tests.fuzz 1 --only FAMILY --seed SEED --backend B --shrink 1` repeats and shortens a failure."""
    monkeypatch.setenv("TL2TRITON_BACKEND", backend)
    assert judge.judge_valid(GENERATORS[family](Random(seed))) == verdict


@pytest.mark.parametrize("family, seed", sample(general=10, products=6, indices=4, reductions=4, roles=1, pipelines=4))
def test_interpreted_code_gives_the_evaluators_result(family, seed):
    assert judge.judge_valid(GENERATORS[family](Random(seed)), runner="interpreter") == "right"


@pytest.mark.parametrize("family, seed", [*(("pipelines", seed) for seed in (5, 8, 9, 10)), *sample(streams=10)])
def test_gluon_gives_the_evaluators_result(family, seed, monkeypatch):
    monkeypatch.setenv("TL2TRITON_BACKEND", "gluon")
    assert judge.judge_valid(GENERATORS[family](Random(seed))) == "right, in Gluon"


@settings(quick, max_examples=40)
@given(sources(lambda random: damage.damaged(programs.program(random), random)))
def test_a_damaged_program_is_right_or_refused_at_a_line(source):
    assert judge.judge_damaged(source, runner="interpreter") in judge.VERDICTS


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


def test_a_campaign_takes_its_families_in_turn():
    options = SimpleNamespace(only=["roles", "pipelines"], damage=False)
    assert [source_of(seed, options) for seed in (0, 1)] == [
        GENERATORS[family](Random(seed)) for seed, family in enumerate(options.only)
    ]


@pytest.mark.parametrize("runner, sign", [("interpreter", "no barrier between a store and a load"), ("ptx", "wrong")])
def test_a_missing_barrier_is_seen(runner, sign, monkeypatch):
    rereading = RACY.replace("T.Kernel(2)", "T.Kernel(1)").replace("X[bx] = 1", "T.fill(X, 1)").replace("(4,)", "(64,)")
    monkeypatch.setattr(Conflicts, "__call__", lambda *_: False)
    with pytest.raises(AssertionError, match=sign):
        judge.judge_valid(rereading.replace("Y[0] = bx", "Y[0] = X[63]"), runner=runner)


def test_shrinking_keeps_only_what_a_failure_needs():
    short = shrink(RACY, lambda source: "Y[0] = bx" in source)
    assert "X" not in short and "num_warps" not in short
    with pytest.raises(judge.Undefined, match="race"):
        judge.judge_valid(short)
