"""Each example gives PyTorch's results, passes the sanitizer, and compiles to the machine code it should."""

import dataclasses
import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest

import tl2triton
from bench import cases
from bench.cases import OURS, Case
from bench.parts import BASIC, BASIC_ROW
from bench.rows import ROWS
from tests.processes import ROOT, python
from tests.support import DEVICE
from tl2triton import reference
from tl2triton.compat.finder import uninstall
from tl2triton.hardware.target import TARGETS
from tl2triton.lir.nodes import ScratchArg

BY_NAME = {row.name: row for row in ROWS}
SCRIPTS = sorted(path.stem for path in (ROOT / "examples").glob("*.py") if path.stem != "quickstart")


def small(name, tolerance=0, **changes):
    """A row at its small, ragged size, with some sizes or arguments changed."""
    row = cases.shrunk(BY_NAME[name])
    row = dataclasses.replace(row, shape={**row.shape, **changes}, tolerance=tolerance or row.tolerance)
    return Case(OURS, row, row.tiles[0])


RAGGED = {
    **{name: small(name) for name in BY_NAME if name != "gemm-8192" and not name.endswith("1-stage")},
    "gemm-odd": small("gemm-ragged", M=1, N=131, K=67),
    "gemm-bfloat16": small("gemm-narrow", tolerance=5e-3, dtype="bfloat16"),
    "convolution-strided": small("convolution", stride=2, padding=0),
    "attention-1-stage": small("attention-1-stage", seq=129, heads=1, dim=64),
    "causal-backward": small("attention-backward", causal=True),
}
BY_EXAMPLE = {case.row.example: case for case in reversed(RAGGED.values())}
WITHOUT_PRODUCTS = {"gemv", "rmsnorm", "softmax", "quantize_fp8", "topk_gating"}


@pytest.fixture(autouse=True, scope="module")
def as_tilelang():
    tl2triton.install()
    yield
    uninstall()


def assert_right(case, results, args):
    on_cpu = [result.cpu() for result in cases.tensors(results)]
    cases.compare(on_cpu, cases.reference(case.row, args), case.row.tolerance)


def test_every_example_has_a_row():
    assert sorted({row.example.partition(":")[0] for row in ROWS}) == SCRIPTS


@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.filterwarnings("error::tl2triton.SanitizerWarning")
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
    kernel, args = cases.build(case), cases.inputs(case.row, "cpu")
    if DEVICE == "cpu":
        kernel = tl2triton.Kernel(kernel.prim_func, kernel.out_idx, pass_configs=kernel.pass_configs, target="sm_90")
    assert_right(case, kernel(*(arg.to(DEVICE) for arg in args)), args)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_script_checks_itself(name, capsys):
    runpy.run_path(f"{ROOT}/examples/{name}.py", run_name="__main__")
    assert "PyTorch" in capsys.readouterr().out


def test_the_quickstart_shows_both_kernels(tmp_path):
    done = python(ROOT / "examples" / "quickstart.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("@triton.jit") >= 2
    assert "tl.dot(" in done.stdout
    assert "match PyTorch" in done.stdout.splitlines()[-1]


@pytest.mark.parametrize(("arch", "product"), [("sm_80", "mma"), ("gfx942", "mfma")])
@pytest.mark.parametrize("example", BY_EXAMPLE)
def test_it_compiles_for_other_devices(example, arch, product):
    built = cases.build(BY_EXAMPLE[example]).build(arch)
    assert (product in built.instructions) == (example not in WITHOUT_PRODUCTS)
    assert built.shared <= TARGETS[arch].shared_bytes


def is_pipelined(built):
    """Whether a producer, or else Triton, keeps several copies of a tile in shared memory."""
    has_ring = any("into a ring" in note.reason for note in built.variant.lowered.notes)
    return has_ring or any(re.search(r"local_alloc.*memdesc<[2-9]x\d+x\d+x", binary.asm["ttgir"]) for binary in built)


@pytest.mark.parametrize("row", ROWS, ids=BY_NAME)
def test_the_benchmark_keeps_its_machine_code(row):
    built = cases.build(Case(OURS, row, row.tiles[0])).build("sm_90")
    assert not built.spills
    assert not any(isinstance(arg, ScratchArg) for kernel in built.variant.lowered.kernels for arg in kernel.args)
    if row.example in WITHOUT_PRODUCTS:
        assert re.search(r"ld\.global\S*\.v4\.b32", built.ptx)
    else:
        assert {"wgmma", "tma"} <= built.instructions
        assert is_pipelined(built)


def test_the_basic_gemm_has_no_pipeline():
    row = BY_NAME[BASIC_ROW]
    built = cases.build(Case(OURS, row, row.tiles[0], BASIC)).build("sm_90")
    assert not is_pipelined(built)
    assert not {"tma", "cp.async"} & built.instructions
    assert built[0].metadata.num_warps == row.tiles[0]["threads"] // 32


@pytest.mark.parametrize(("N", "K"), [(136, 256), (136, 260), (135, 256)])
def test_the_gemm_follows_plan_gemm(N, K):
    plan = tl2triton.plan_gemm(70, N, K, "float16", "sm_90")
    row = small("gemm-narrow", M=70, N=N, K=K).row
    case = Case(OURS, row, plan.tiles, {"schedule": plan.options.schedule, "access": plan.options.access})
    kernel, args = cases.build(case), cases.inputs(row, "cpu")
    assert_right(case, kernel(*(arg.to(DEVICE) for arg in args)), args)
    built = kernel.build("sm_90")
    assert built.instructions & {"tma", "cp.async"} == {plan.pipeline} - {"basic"}


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean_at_ragged_sizes():
    """Without torch's caching allocator each tensor is its own allocation, so a read past its end shows."""
    memcheck = ["compute-sanitizer", "--tool=memcheck", "--padding=256", "--error-exitcode=9", "--report-api-errors=no"]
    tests = f"{__file__}::{test_ragged_sizes_match_pytorch.__name__}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(
        [*memcheck, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests],
        cwd=ROOT,
        env={**environment, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    assert f"{len(RAGGED)} passed" in done.stdout
    assert "ERROR SUMMARY: 0 errors" in done.stdout
