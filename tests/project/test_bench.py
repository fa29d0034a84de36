"""The benchmark's own machinery, on the CPU. Nothing here depends on how long something takes."""

import json
import os
import time
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("tabulate")
pytest.importorskip("matplotlib")

from bench import cases, report
from bench.__main__ import main
from bench.cases import OURS, PYTORCH, UPSTREAM
from bench.pytorch import PEERS
from bench.rows import ROWS
from bench.workers import Worker
from tests.processes import ROOT, python

FAULTY_UPSTREAM = """
import sys, tl2triton
del sys.modules["tilelang"]
tl2triton.install()
import tilelang.language as T
T.rsqrt = T.sqrt
"""


def dry_run(folder, *args):
    saved = folder / "results.json"
    done = python("-m", "bench", "--dry", "--rounds=2", "--jobs=1", "--timeout=200", "--json", saved, *args, cwd=ROOT)
    assert saved.exists(), done.stderr
    return done, json.loads(saved.read_text())


@pytest.mark.slow
def test_a_wrong_row_is_reported_and_the_others_are_timed(tmp_path):
    (tmp_path / "tilelang").mkdir()
    (tmp_path / "tilelang" / "__init__.py").write_text(FAULTY_UPSTREAM)
    chart = tmp_path / "chart.svg"
    done, results = dry_run(
        tmp_path, "-k", "rmsnorm|softmax", "--first-tiles", "--upstream", tmp_path, "--chart", chart
    )

    ((where, message),) = [failure for failure in report.failures(results) if failure[0].startswith("rows")]
    assert (done.returncode, where) == (1, "rows/rmsnorm/sides/upstream/0")
    assert "is wrong" in message and message in done.stdout
    assert report.same_source(results["rows"]["rmsnorm"], UPSTREAM) is None
    for side in (OURS, UPSTREAM, PYTORCH):
        assert len(results["rows"]["softmax"]["sides"][side][0]["rounds"]) == 2
    assert "(only 1 of 2 rows)" in done.stdout
    assert results["first_call"]["softmax"][UPSTREAM]["seconds"] > 0
    assert results["host"]["small TMA GEMM"][OURS]["seconds"] > 0
    assert results["translation"]["ten_times_longer"] > 0
    assert all("seconds" in entry["record"] for entry in results["plans"]["128x128x128"])
    assert "softmax" in chart.read_text()


@pytest.mark.parametrize(
    "variants",
    [pytest.param((), marks=pytest.mark.slow), ('{"soft": [{"num_warps": 1}], "gemm": [{"num_stages": 2}]}',)],
)
def test_a_sweep_reports_each_variant(tmp_path, variants):
    done, results = dry_run(tmp_path, "-k", "softmax", "--sweep", *variants)
    entries = results["sweep"]["softmax"]
    assert done.returncode == 0, done.stdout
    assert [entry["options"] for entry in entries[:2]] == [{}, {"num_warps": 1}]
    assert (len(entries) == 2) == bool(variants)
    assert entries[1]["record"]["resources"]["registers"] > entries[0]["record"]["resources"]["registers"]
    assert "num_warps=1" in done.stdout


@pytest.mark.parametrize(
    ("task", "argument", "message"),
    [(time.sleep, 100, "no answer in 0.5 s"), (os._exit, 1, "the worker process died"), (int, "x", "ValueError")],
)
def test_a_worker_survives_its_task(tmp_path, task, argument, message):
    with Worker(OURS, SimpleNamespace(log=str(tmp_path / "log"), upstream=None, timeout=200)) as worker:
        assert worker.call(dict, {"step": 1}) == {"step": 1}
        worker.timeout = 0.5 if task is time.sleep else 200
        assert message in worker.call(task, argument)["error"]
        worker.timeout = 200
        assert worker.call(dict, {"step": 2}) == {"step": 2}


def saved_row(workload, **sides):
    records = {side: [{"seconds": each, "rounds": [each]} for each in times] for side, times in sides.items()}
    return {"workload": workload, "work": 1e12, "unit": "TFLOP/s", "sides": records}


def saved_results(**rows):
    machine = {"device": "A card", "versions": {}, "cublas_tflops": 700, "copy_tbps": 3}
    return json.dumps({"machine": machine, "rows": rows})


def test_each_workload_weighs_the_same_in_the_means(capsys):
    results = saved_results(
        a=saved_row("GEMM", tl2triton=[1, 1], upstream=[2, 1]),
        b=saved_row("GEMM", tl2triton=[1, 1], upstream=[8, 1]),
        c=saved_row(report.MLA, tl2triton=[4, 4], upstream=[4, 1]),
    )
    assert main(["--show", results]) == 0
    assert "same source 2.00x; best against best 0.50x, without MLA decode 1.00x" in capsys.readouterr().out


def test_borrowed_times_are_labelled(capsys):
    now, earlier = saved_row("GEMM", tl2triton=[1]), saved_row("GEMM", tl2triton=[9, 9], upstream=[3, 2])
    assert main(["--show", saved_results(a=now), "--beside", saved_results(a=earlier)]) == 0
    output = capsys.readouterr().out
    assert "same source 3.00x" in output
    assert "from an earlier run" in output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-k", "nothing"], "matches none of gemm-narrow"),
        (["-k", "("], "no regular expression"),
        (["--upstream", "missing"], "holds no tilelang package"),
        (["--sweep", '[{"warps": 4}]'], "keys among access"),
        (["--show", "missing.json"], "cannot read missing.json"),
        (["--show", "[]"], "holds no results"),
        (["--rounds", "0"], "positive whole number"),
    ],
)
def test_bad_arguments_are_named(args, message, capsys):
    with pytest.raises(SystemExit):
        main(args)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("damage", [float("nan"), 1.5])
def test_one_wild_element_fails_the_comparison(damage):
    right = torch.ones(1 << 20)
    assert cases.compare([right + 1e-3, torch.zeros(1)], right, 2e-3) == pytest.approx(1e-3, rel=1e-2)
    with pytest.raises(AssertionError, match="result 0 is wrong"):
        cases.compare(right.index_fill(0, torch.tensor(5), damage), right, 2e-3)


def test_every_peer_belongs_to_a_row():
    assert set(PEERS) <= {row.example for row in ROWS}
