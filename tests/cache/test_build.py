"""`tl2triton build`, and the processes that start from what it made."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.processes import python
from tests.runtime_programs import matmul, numbers
from tl2triton.cache import store
from tl2triton.cli import main
from tl2triton.cli.load import load_configurations, load_kernels
from tl2triton.failures import CacheMiss, DoesNotFit
from tl2triton.hardware.target import TARGETS
from tl2triton.language import dynamic
from tl2triton.passes.context import Facts
from tl2triton.runtime import shipping, tuning
from tl2triton.runtime.kernel import Kernel

pytestmark = pytest.mark.usefixtures("own_cache")

COPY = """
import tilelang
import tilelang.language as T

@tilelang.autotune(configs=[{"block": 32}, {"block": 7}, {"block": 64}])
@tilelang.jit(tune=True)
def copy(X, Y, block):
    assert block % 2 == 0
    n = T.const("n")
    X: T.Tensor((n,), "float32")
    Y: T.Tensor((n,), "float32")
    with T.Kernel(n // block, threads=32) as b:
        T.copy(X[b * block : (b + 1) * block], Y[b * block : (b + 1) * block])
"""
BUILD = ["build", "ops.py", "-D", "n=64", "-D", "block=64", "--arch", "sm_80"]


@pytest.fixture(autouse=True)
def source(own_cache):
    Path("ops.py").write_text(COPY)


def test_what_was_built_serves_every_call_on_every_gpu_of_its_architecture(monkeypatch, capsys, caplog, own_cache):
    assert main([*BUILD, "--multiprocessors", "100"]) == 0
    assert "copy on sm_80 with 100 multiprocessors: 4 variants" in capsys.readouterr().out
    kernel, gpu = load_kernels("ops.py", ["n=64", "block=64"])["copy"], replace(TARGETS["sm_80"], multiprocessors=56)
    odd = Facts(gpu, unaligned=frozenset("X"))
    assert shipping.stand_ins(kernel.program, odd) == [], "a process that can keep the call's own code compiles it"
    (own_cache / store.FORMAT).chmod(0o555)
    monkeypatch.setattr("triton.compiler.code_generator.ast_to_ttir", None)
    assert kernel.build(gpu).variant.facts == Facts(gpu) and not caplog.text
    assert kernel._build(odd, kernel.options).variant.facts == Facts(replace(gpu, multiprocessors=100), frozenset("XY"))
    assert "X unaligned" in caplog.text

    monkeypatch.setattr(tuning, "can_measure", lambda device: True)
    tuned, x, y = Kernel(kernel.prim_func, tune=True, target="sm_80"), numbers(64, device="cpu"), torch.zeros(64)
    tuned(x, y)
    assert torch.equal(x, y) and "takes the planner's plan" in caplog.text

    assert main(BUILD) == 2 and "read-only" in capsys.readouterr().err
    monkeypatch.setenv("TL2TRITON_NO_COMPILE", "1")
    assert main(BUILD) == 0
    assert main([*BUILD, "--arch", "sm_86"]) == 1 and "is sm_86, not sm_80" in capsys.readouterr().err
    with pytest.raises(CacheMiss):
        kernel.build("sm_86")


def test_a_stand_in_assumes_nothing_that_the_call_breaks(monkeypatch):
    kernel, gpu = Kernel(matmul(dynamic("M"), dynamic("N"), dynamic("K"))), TARGETS["sm_90"]
    shipping.record(kernel.program, kernel.foreseen(gpu))
    monkeypatch.setenv("TL2TRITON_NO_COMPILE", "1")
    guards = kernel._dispatcher.guards
    assert len({guard.fact for guard in guards}) == 6
    for pair in itertools.islice(itertools.combinations(guards, 2), 0, None, 3):
        wanted = kernel._dispatcher.facts(gpu, [guard in pair for guard in guards])
        found = shipping.stand_ins(kernel.program, wanted)
        assert found and all(x.admitted_by(facts) for facts in found for x in pair if x.fact != "small_grid")
    likely = Facts(gpu, ragged=frozenset("K"), small_grid=True)
    assert shipping.stand_ins(kernel.program, likely)[0] == likely
    assert shipping.stand_ins(kernel.program, Facts(replace(gpu, shared_bytes=1024))) == []


def test_a_stand_in_that_did_not_compile_is_passed_over(monkeypatch):
    kernel, gpu = load_kernels("ops.py", ["n=64", "block=64"])["copy"], TARGETS["sm_80"]
    wanted, calls = Facts(gpu, unaligned=frozenset("X")), kernel.foreseen(gpu)
    shipping.record(kernel.program, calls)

    def build_for(facts, options):
        if facts == calls[-1]:
            return "the general one"
        raise CacheMiss("absent") if facts == wanted else DoesNotFit("too large")

    monkeypatch.setenv("TL2TRITON_NO_COMPILE", "1")
    monkeypatch.setattr(kernel, "build_for", build_for)
    assert len(shipping.stand_ins(kernel.program, wanted)) > 1
    assert kernel._build(wanted, kernel.options) == "the general one"


def test_an_empty_cache_does_not_replace_a_pack(capsys):
    Path("kernels.pack").write_bytes(b"earlier")
    assert main(["cache", "export", "kernels.pack"]) == 2 and "has no entries" in capsys.readouterr().err
    assert Path("kernels.pack").read_bytes() == b"earlier"


def test_each_configuration_that_the_autotuner_would_try_is_built(capsys):
    kernels = load_configurations("ops.py", ["n=64"])["copy"]
    assert [kernel.program.kernels[0].grid[0].value for kernel in kernels] == [2, 1]
    assert "skips {'block': 7}" in capsys.readouterr().err


def test_a_build_that_keeps_nothing_fails(monkeypatch, capsys):
    assert main([*BUILD[:-1], "portable"]) == main([*BUILD[:-1], "sm_1"]) == 2
    for name in ("TL2TRITON_DISABLE_CACHE", "TL2TRITON_PLAIN_TRITON"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            assert main(BUILD) == 2 and "nothing would be kept" in capsys.readouterr().err
    monkeypatch.setattr(Kernel, "foreseen", lambda kernel, target: [Facts(target)])
    store.writable_folder("origins").chmod(0o555)
    assert main(BUILD) == 1 and "the cache is incomplete" in capsys.readouterr().err


SHIPPED = """
import tl2triton
import tl2triton.language as T

n, M = T.dynamic("n"), T.dynamic("M")

@tl2triton.kernel(out_idx=[-1], backend="triton")
def scale(X: T.Tensor((n,), "float32"), by: T.bfloat16, Y: T.Tensor((n,), "float32")):
    with T.Kernel(T.ceildiv(n, 256)) as b:
        for i in T.Parallel(256):
            Y[b * 256 + i] = X[b * 256 + i] * by

@T.prim_func
def product(A: T.Tensor((M, 256), "float16"), B: T.Tensor((256, 128), "float16"), C: T.Tensor((M, 128), "float32")):
    with T.Kernel(T.ceildiv(M, 64), threads=128) as m:
        a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 128), "float16")
        acc = T.alloc_fragment((64, 128), "float32")
        T.clear(acc)
        for k in T.Pipelined(4, num_stages=3):
            T.copy(A[m * 64, k * 64], a)
            T.copy(B[k * 64, 0], b)
            T.gemm(a, b, acc)
        T.copy(acc, C[m * 64, 0])

tiled, threaded = (tl2triton.compile(product, [-1], backend=name) for name in ("triton", "gluon"))

@tl2triton.kernel(out_idx=[-1])
def triple(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
    with T.Kernel(1, threads=64):
        T.import_source("__device__ int triple(int x) { return 3 * x; }")
        for i in T.Parallel(64):
            Y[i] = T.call_extern("int32", "triple", X[i])
"""
WATCHED = """
import json, os, re, sys, torch, triton
started = []
def watch(event, details):
    if event in ("subprocess.Popen", "os.posix_spawn", "os.exec", "os.system"):
        started.extend(re.findall(r"ptxas|cuobjdump|nvcc|gcc|clang|\\bcc\\b", str(details[:2])))
sys.addaudithook(watch)
import shipped
{work}
from tl2triton.cuda_c import nvrtc
print(json.dumps([started, nvrtc._compile_once.cache_info().misses, os.listdir(os.environ["TRITON_CACHE_DIR"])]))
"""
ON_A_GPU = """
def numbers(*shape):
    return torch.randint(-3, 4, shape, device="cuda")
x = numbers(4097).float()
for part in (x[:4096], x, x[1:], x[:0]):
    assert torch.equal(shipped.scale(part, -1.5), part * -1.5)
b = numbers(256, 128).half()
for kernel, backend in ((shipped.tiled, "triton"), (shipped.threaded, "gluon")):
    for a in (numbers(64 * 600 * 256 + 1).half()[1:].view(-1, 256), numbers(64 * 600, 256), numbers(100, 256)):
        assert torch.equal(kernel(a.half(), b), a.float() @ b.float())
    assert kernel.lowered().kernels[0].backend == backend
assert "tma" in shipped.tiled.build().instructions or torch.cuda.get_device_capability() < (9, 0)
x = numbers(64).int()
assert torch.equal(shipped.triple(x), 3 * x)
"""
WITH_NO_GPU = """
for kernel in (shipped.scale, shipped.tiled, shipped.threaded, shipped.triple):
    assert kernel.build("sm_90").registers
"""


def ship(arch, work):
    """Gives what the last process compiled with, and what Triton's own cache then holds."""

    def succeeded(*args, **variables):
        done = python(*args, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout

    pytest.importorskip("cuda.bindings")
    Path("ops.py").write_text(SHIPPED)
    succeeded("-m", "tl2triton", "build", "ops.py", "--arch", arch, CUDA_VISIBLE_DEVICES="")
    succeeded("-m", "tl2triton", "cache", "export", "pack")
    for name in ("app", "empty"):
        Path(name).mkdir()
    there = {"TL2TRITON_CACHE_DIR": str(Path("image").resolve()), "TRITON_CACHE_DIR": str(Path("empty").resolve())}
    succeeded("-m", "tl2triton", "cache", "import", "pack", **there)
    for path in (Path("image"), *Path("image").rglob("*")):
        path.chmod(path.stat().st_mode & 0o555)
    Path("app/shipped.py").write_text(f"# Shipped under another name.\n{SHIPPED}")
    script = WATCHED.format(work=work)
    return json.loads(succeeded("-c", script, cwd="app", TL2TRITON_NO_COMPILE="1", **there))


@pytest.mark.gpu
def test_a_process_on_a_gpu_runs_a_shipped_cache_and_compiles_nothing():
    assert ship("sm_{}{}".format(*torch.cuda.get_device_capability()), ON_A_GPU) == [[], 0, []]


@pytest.mark.slow
def test_a_process_loads_a_shipped_cache_and_compiles_nothing():
    assert ship("sm_90", WITH_NO_GPU) == [[], 0, []]
