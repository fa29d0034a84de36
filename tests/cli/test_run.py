"""`tl2triton run`, from outside."""

import pytest

from tests.processes import python

KERNEL = """
import sys, torch, tilelang, tilelang.language as T

@tilelang.jit(out_idx=[1])
def add_one(count):
    @T.prim_func
    def main(X: T.Tensor((8,), "float32"), Y: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(count):
                Y[i] = X[i] + 1
    return main
"""

WRITTEN_FOR_CUDA = """
from tilelang.carver.arch import driver
assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) and driver.get_num_sms() == 132
host = torch.zeros(8)
inputs = [host.cuda(), host.to("cuda:0"), host.to(device="cuda"), torch.zeros(8, device=torch.device("cuda"))]
inputs.append(torch.rand(8, device="cuda", generator=torch.Generator("cuda")) * 0)
torch.set_default_device("cuda")
inputs.append(torch.zeros(8))
torch.save(host, "saved.pt")
with torch.cuda.device(host.device):
    inputs += [torch.load("saved.pt", map_location="cuda"), torch.hann_window(8, device="cuda") * 0]
add_one(8)(host, stream=torch.cuda.Stream())
for x in inputs:
    assert x.is_cuda and x.device.type == "cpu" and add_one(8)(x).tolist() == [1] * 8
inputs[0] += 5
assert host.tolist() == [0] * 8
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]), torch.random.fork_rng([0]):
    torch.cuda.synchronize()
print(__name__, sys.argv[1:])
sys.exit(3)
"""

PARENT = """
import subprocess, sys
child = "import tilelang; print('child', tilelang.__file__)"
sys.exit(subprocess.run([sys.executable, "-c", child]).returncode)
"""


@pytest.fixture
def run(tmp_path):
    def command(*args, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        return python("-m", "tl2triton", "run", *args, cwd=tmp_path)

    return command


def test_a_script_written_for_cuda_runs_on_the_cpu_and_emits_its_kernel(run, tmp_path):
    done = run("--cpu", "--emit", "out", "script.py", "--cpu", "x", script=KERNEL + WRITTEN_FOR_CUDA)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (3, ["__main__ ['--cpu', 'x']"]), done.stderr
    assert ["@triton.jit" in file.read_text() for file in (tmp_path / "out").glob("*.py")] == [True]


def test_sanitize_finds_an_unwritten_output(run):
    done = run("--cpu", "--sanitize", "script.py", script=KERNEL + "add_one(7)(torch.zeros(8).cuda())")
    assert done.returncode == 1 and "Y[7]" in done.stderr, done.stderr


def test_a_script_that_finds_no_gpu_is_told_of_the_cpu_option(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = run("script.py", script="import torch; torch.zeros(1).cuda()")
    assert done.returncode == 1 and done.stderr.endswith("`tl2triton run --cpu`\n"), done.stderr


def test_a_module_runs_and_its_children_get_tilelang_too(run):
    done = run("-m", "parent", parent=PARENT)
    assert done.returncode == 0 and done.stdout.startswith("child ") and "tl2triton" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), "give a SCRIPT"),
        (("absent.py",), "cannot open absent.py"),
        ((".",), "no __main__.py"),
        (("-m", "absent"), "no module named absent"),
    ],
)
def test_mistakes_get_one_line(run, args, message):
    done = run(*args)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
