"""Each example gives PyTorch's results, passes the sanitizer, and compiles to the machine code it should."""

import dataclasses
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tl2triton
from bench import cases
from bench.cases import OURS, Case
from bench.rows import ROWS
from tests.support import DEVICE
from tl2triton import reference
from tl2triton.compat.finder import uninstall

ROOT = Path(__file__).parent.parent
BY_NAME = {row.name: row for row in ROWS}
SCRIPTS = sorted(path.stem for path in (ROOT / "examples").glob("*.py") if path.stem != "quickstart")


def small(name, tiles=0, **changes):
    """A row at its small, ragged size, with some sizes or arguments changed."""
    row = cases.shrunk(BY_NAME[name])
    return Case(OURS, dataclasses.replace(row, shape={**row.shape, **changes}), row.tiles[tiles])


RAGGED = {
    **{name: small(name) for name in BY_NAME if name != "gemm-8192" and not name.endswith("1-stage")},
    "gemm-odd": small("gemm-ragged", M=1, N=131, K=67),
    "gemm-bfloat16": dataclasses.replace(
        case := small("gemm-narrow", dtype="bfloat16"), row=dataclasses.replace(case.row, tolerance=5e-3)
    ),
    "convolution-strided": small("convolution", stride=2, padding=0),
    "attention-1-stage": small("attention-1-stage", seq=129, heads=1, dim=64),
    "causal-backward": small("attention-backward", causal=True),
}
ONE_FOR_EACH_EXAMPLE = {case.row.example: name for name, case in reversed(RAGGED.items())}


@pytest.fixture(autouse=True, scope="module")
def as_tilelang():
    tl2triton.install()
    yield
    uninstall()


def assert_right(case, results, args):
    cases.compare(results, cases.reference(case.row, args), case.row.tolerance)


def test_every_example_has_a_row():
    assert sorted({row.example.partition(":")[0] for row in ROWS}) == SCRIPTS


@pytest.mark.parametrize("name", RAGGED)
def test_the_sanitizer_accepts_and_the_evaluator_matches_pytorch(name):
    case = RAGGED[name]
    kernel, args = cases.build(case), cases.inputs(case.row, "cpu")
    every = kernel.arguments(*args)
    reference.sanitize(kernel.program, every, outputs=kernel.out_idx)
    assert_right(case, [every[position] for position in kernel.out_idx], args)


@pytest.mark.parametrize("name", RAGGED)
def test_ragged_sizes_match_pytorch(name):
    """On a CPU this interprets the code for sm_90; the scripts below run the portable code."""
    case = RAGGED[name]
    kernel, args = cases.build(case), cases.inputs(case.row, DEVICE)
    if DEVICE == "cpu":
        kernel = tl2triton.Kernel(kernel.prim_func, kernel.out_idx, pass_configs=kernel.pass_configs, target="sm_90")
    assert_right(case, kernel(*args), args)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_script_checks_itself(name, capsys):
    runpy.run_path(f"{ROOT}/examples/{name}.py", run_name="__main__")
    assert "PyTorch" in capsys.readouterr().out


def test_the_quickstart_shows_both_kernels(tmp_path):
    command = [sys.executable, ROOT / "examples" / "quickstart.py"]
    path = os.pathsep.join([str(ROOT), *sys.path])
    output = subprocess.check_output(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": path}, text=True)
    assert output.count("@triton.jit") >= 2
    assert "tl.dot(" in output
    assert "match PyTorch" in output.splitlines()[-1]
