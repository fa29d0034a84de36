"""Translated modules as Triton and `torch.compile` take them."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.utils._triton
import triton

from tests import ptx
from tests.support import DEVICE
from tests.translate.sources import COUNT, MATMUL, SCALE, SOFTMAX, ramp
from tests.translate.test_families import operands
from tl2triton.toolchain.ptxas import Miscompiled

RUN = triton.JITFunction.run

SCALARS = """
@tilelang.jit(out_idx=[-1])
def affine():
    n, stride = T.dynamic("n"), T.dynamic("stride")

    @T.prim_func
    def main(X: T.StridedTensor((n,), (stride,), "float32"), a: T.float32, b: T.int32, Y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 32)) as block:
            for i in T.Parallel(32):
                Y[block * 32 + i] = T.tanh(X[block * 32 + i]) * a + b

    return main
"""
TUNED = "--dynamic M -D N=64 -D K=64 --config block_M=32 --config block_M=64"
LARGE = "-D M=256 -D N=256 -D K=512 -D block_M=128 -D block_N=128 -D block_K=64"


def added(count, x):
    total = x * 2
    count(x, total)
    return total


CASES = {
    "macros": (SOFTMAX, "-D height=8 -D width=12", lambda m, x: m.twice_kernel(x.abs().view(8, 12) + 1)),
    "keywords": (SCALE, "--dynamic n --config negate=true --config negate=false", lambda m, x: m.scale(x, negate=True)),
    "scalars": (SCALARS, "", lambda m, x: m.affine(x[::2], 1.5, 3)),
    "written": (COUNT, "--dynamic n --config block=16 --config block=64", lambda m, x: added(m.count, x)),
    "tuned": (MATMUL, TUNED, lambda m, x: m.matmul(x.repeat(64).view(-1, 64).half(), x[:64].diag().half())),
    "pinned": (MATMUL, TUNED, lambda m, x: m.matmul(x[:64].diag().half(), x[:64].diag().half(), block_M=64)),
    "stages": (MATMUL, LARGE, lambda m, x: m.matmul(x[:2].half().repeat(256, 256), x[2:4].half().repeat(512, 128))),
    "tma": (
        MATMUL,
        f"{LARGE} --arch sm_90",
        lambda m, x: m.matmul(x[:2].half().repeat(256, 256), x[2:4].half().repeat(512, 128)),
    ),
}


@pytest.fixture
def imported(translated, tmp_path):
    def load(source, flags):
        (path := tmp_path / "made.py").write_text(translated(source, flags).text)
        spec = importlib.util.spec_from_file_location(tmp_path.name, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return load


@pytest.mark.parametrize("case", CASES if DEVICE == "cuda" else ["scalars", "written", "tma"])
def test_a_launcher_makes_one_graph(imported, monkeypatch, case):
    source, flags, call = CASES[case]
    module, x, graphs = imported(source, flags), ramp(96) % 5, []
    monkeypatch.setattr(triton.JITFunction, "run", RUN)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    torch.compiler.reset()
    if DEVICE == "cuda":
        expected = call(module, x)
        for dynamic in (False, True):
            torch.testing.assert_close(torch.compile(call, fullgraph=True, dynamic=dynamic)(module, x), expected)
        return
    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda: True)
    torch.compile(call, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or (lambda *_: [x]))(module, x)
    assert len(graphs) == 1 and "triton_kernel_wrapper" in graphs[0].code


@pytest.mark.parametrize("case", ["macros", "keywords"])
def test_the_compiled_code_gives_what_was_interpreted(translated, monkeypatch, case):
    source, flags, call = CASES[case]
    module, x = translated(source, flags), ramp(96)
    expected = call(module, x)

    def executed(function, *args, grid, warmup, **named):
        ptx.launch(function, grid, *args, **named)

    monkeypatch.setattr(triton.JITFunction, "run", executed)
    torch.testing.assert_close(call(module, x.cpu()), expected.cpu())


@pytest.mark.gpu
def test_one_kernel_takes_tma_or_pointers(translated, launches):
    made = translated(MATMUL, "--dynamic M --dynamic K -D N=256 -D block_M=128 -D block_N=128 --arch sm_90")
    for m, k in ((256, 512), (77, 41), (0, 64)):
        a, b, c = operands(m, 256, k)
        assert torch.equal(made.matmul(a, b), c)
    assert [launch["aligned"] for launch in launches] == [True, False, False] and made.text.count("def matmul_") == 1


@pytest.mark.gpu
def test_the_one_body_serves_offsets_past_int32_and_a_long_second_axis(translated):
    source = """
    @tilelang.jit(out_idx=[-1])
    def bump(rows):
        @T.prim_func
        def main(X: T.Tensor((rows, 2048), "int8"), Y: T.Tensor((rows, 2048), "int8")):
            with T.Kernel(2, rows) as (half, row):
                for i in T.Parallel(1024):
                    Y[row, half * 1024 + i] = X[row, half * 1024 + i] + 1
        return main
    """
    x = torch.randint(0, 100, ((1 << 20) + 3, 2048), dtype=torch.int8, device="cuda")
    assert torch.equal(translated(source, "--dynamic rows").bump(x), x + 1)


ENDINGS = {
    "float8_e4m3fn": "acc[i, j]",
    "float32": "T.if_then_else(j < 32, acc[i, j], -acc[i, j])",
    "int32": "T.reinterpret('int32', acc[i, j]) >> 23",
}


@pytest.mark.parametrize("dtype", ENDINGS)
def test_a_product_whose_bits_are_read_survives_tritons_own_assembler(translated, dtype):
    ending = f"for i, j in T.Parallel(64, 64):\n                C[i, j] = {ENDINGS[dtype]}"
    source = MATMUL.replace("T.copy(acc, C[by * block_M, bx * block_N])", ending).replace(
        'N), "float32")):', f'N), "{dtype}")):'
    )
    made = translated(source, "-D M=64 -D N=64 -D K=256 --config block_M=64,block_N=64,block_K=64")
    assert "acc + 0.0" in made.text
    a, b, c = operands(64, 64, 256)
    if DEVICE == "cuda":
        expected = {"float32": torch.cat([c[:, :32], -c[:, 32:]], 1), "int32": (c + 0).view(torch.int32) >> 23}
        assert torch.equal(made.matmul(a, b).float(), expected.get(dtype, c.to(getattr(torch, dtype))).float())


def test_the_trial_compile_is_of_the_code_that_aligned_tensors_get(translated, monkeypatch):
    requests = []

    def refuse(request, plainly):
        requests.append(request)
        raise Miscompiled("ptxas miscompiles it", "none")

    monkeypatch.setattr("tl2triton.cli.commands.can_compile", lambda: True)
    monkeypatch.setattr("tl2triton.toolchain.compiler.compile_binary", refuse)
    made = translated(MATMUL, "--dynamic M -D N=32 -D K=64 --config block_K=16")
    assert "will not work on sm_90" in made.told and "ptxas miscompiles it" in made.told
    assert {(request.target.name, request.aligned[:3]) for request in requests} == {("sm_90", (0, 1, 2))}


NEGATIONS = """
@tilelang.jit(out_idx=[-1])
def largest(n, block=128, sign=-1):
    @T.prim_func
    def main(X: T.Tensor((3, n), "int32"), Y: T.Tensor((n,), "int32")):
        with T.Kernel(T.ceildiv(n, block), threads=128) as b:
            for i in T.Parallel(block):
                at = b * block + i
                Y[at] = T.max(T.max(sign * X[0, at], sign * X[1, at]), sign * X[2, at])
    return main
"""


@pytest.mark.parametrize("flags", ["-D n=256", "--dynamic n --config block=128 --config block=256"])
def test_a_portable_launcher_refuses_the_ptxas_that_would_lose_its_negations(translated, monkeypatch, flags):
    monkeypatch.setattr("tl2triton.cli.commands.can_compile", lambda: True)
    made, x = translated(NEGATIONS, flags), ramp(768).int().view(3, 256)
    assert "refuses sm_90 and later" in made.told and "block: tl.constexpr" in made.text
    if made._has_old_ptxas(x.device):
        with pytest.raises(ValueError, match="may miscompile"):
            made.largest(x)
    else:
        assert torch.equal(made.largest(x), (-x).amax(0))
    monkeypatch.setitem(made.largest.__globals__, "_has_old_ptxas", lambda device: True)
    with pytest.raises(ValueError, match="may miscompile"):
        made.largest(x)


def test_only_an_old_ptxas_on_a_new_gpu_is_refused(imported, monkeypatch):
    monkeypatch.setattr("tl2triton.cli.commands.can_compile", lambda: True)
    assert not hasattr(imported(NEGATIONS, "-D n=256 -D sign=1"), "_has_old_ptxas")
    module, gpu = imported(NEGATIONS, "-D n=256"), torch.device("cuda", 0)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for capability, version, is_old in [(8, "12.8", False), (9, "13.4", False), (10, "12.9", True), (9, "12.8", True)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, major=capability: (major, 0))
        tool = SimpleNamespace(version=version)
        monkeypatch.setattr("triton.backends.nvidia.compiler.get_ptxas", lambda _, tool=tool: tool)
        assert module._has_old_ptxas(gpu) is is_old
    monkeypatch.undo()
    monkeypatch.setitem(sys.modules, module.__name__, module)
    traced = torch.compile(lambda x: x + module._has_old_ptxas(x.device), fullgraph=True, backend="eager")
    assert traced(torch.zeros(1)) == 0
