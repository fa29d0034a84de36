"""Which back end a kernel gets, the ways to force one, and what stays plain Triton."""

import pickle
import re
import textwrap
from unittest import mock

import pytest
import torch
import triton

import tl2triton
import tl2triton.language as T
from tests.backends.gluon import on_device
from tests.rewrites import whole_numbers
from tests.runtime_programs import matmul
from tests.support import DEVICE
from tl2triton.backends import select
from tl2triton.backends.gluon.cliffs import Cliff
from tl2triton.cli import main as cli
from tl2triton.hardware.target import TARGETS
from tl2triton.passes.context import Facts
from tl2triton.runtime.variant import load_module

SOURCE = textwrap.dedent("""
    import tilelang.language as T

    @T.prim_func
    def scatter(X: T.Tensor((4, 96), "float32"), To: T.Tensor((96,), "int32"), Y: T.Tensor((4, 96), "float32")):
        with T.Kernel(4, threads=96) as row:
            box = T.alloc_shared((96,), "float32")
            for i in T.Parallel(96):
                box[To[i]] = X[row, i]
            T.copy(box, Y[row, :])
""")


@pytest.fixture(autouse=True)
def nothing_forced(monkeypatch):
    monkeypatch.delenv("TL2TRITON_BACKEND", raising=False)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "scatter.py").write_text(SOURCE)
    return str(tmp_path / "scatter.py")


@T.prim_func
def scatter(X: T.Tensor((4, 96), "float32"), To: T.Tensor((96,), "int32"), Y: T.Tensor((4, 96), "float32")):
    with T.Kernel(4, threads=96) as row:
        box = T.alloc_shared((96,), "float32")
        for i in T.Parallel(96):
            box[To[i]] = X[row, i]
        T.copy(box, Y[row, :])


@triton.jit
def doubled(x):
    return x * 2


@T.prim_func
def calls_triton(X: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32):
        X[0] = T.call_triton(doubled, X[1])


def scatter_call():
    x, to = whole_numbers(4, 96).to(DEVICE), torch.randperm(96, device=DEVICE)
    return (x, to.int()), x[:, to.argsort()]


def backend(program, target="sm_90", **options):
    return tl2triton.compile(program, **options).lowered(target).kernels[0].backend


@pytest.mark.parametrize(
    ("target", "chosen"), [("sm_80", "gluon"), ("sm_90", "gluon"), ("gfx942", "triton"), ("portable", "triton")]
)
def test_a_cliff_goes_to_gluon_where_there_is_one(target, chosen):
    assert backend(scatter, target) == chosen


def test_explain_gives_the_reason():
    assert "box is indexed by loaded values" in tl2triton.compile(scatter).explain(target="sm_90")
    assert "whole tiles suit it" in tl2triton.compile(matmul()).explain(target="sm_90")


def test_the_keyword_outranks_the_variable(monkeypatch):
    assert backend(scatter, backend="triton") == "triton"
    monkeypatch.setenv("TL2TRITON_BACKEND", "triton")
    assert (backend(scatter), backend(scatter, backend="gluon")) == ("triton", "gluon")
    monkeypatch.setenv("TL2TRITON_BACKEND", "gluon")
    assert (backend(matmul()), backend(matmul(), backend="triton")) == ("gluon", "triton")


def test_an_unknown_back_end_is_named(monkeypatch):
    with pytest.raises(ValueError, match=r"backend.*'cuda'"):
        backend(scatter, backend="cuda")
    monkeypatch.setenv("TL2TRITON_BACKEND", "glue")
    with pytest.raises(ValueError, match=r"TL2TRITON_BACKEND.*'glue'"):
        backend(scatter)


def test_the_keyword_refuses_what_the_variable_falls_back_on(monkeypatch):
    with pytest.raises(
        tl2triton.UnsupportedError, match=r"(?s)test_choice.py:\d+.*cannot serve calls_triton.*T.call_triton"
    ):
        backend(calls_triton, backend="gluon")
    with pytest.raises(tl2triton.UnsupportedError, match="sm_80 and later"):
        backend(scatter, "gfx942", backend="gluon")
    monkeypatch.setenv("TL2TRITON_BACKEND", "gluon")
    assert backend(calls_triton) == backend(scatter, "gfx942") == "triton"
    assert "the Gluon back end declined, since T.call_triton" in tl2triton.compile(calls_triton).explain(target="sm_90")


def test_cpu_tensors_are_interpreted_whatever_is_forced():
    arguments, expected = scatter_call()
    kernel = tl2triton.compile(scatter, out_idx=[2], backend="gluon", target="sm_90")
    assert torch.equal(kernel(*(x.cpu() for x in arguments)), expected.cpu())


def test_the_source_is_what_ran_and_the_triton_kernel_stays_plain():
    kernel, (arguments, expected) = tl2triton.compile(scatter, out_idx=[2]), scatter_call()
    with on_device():
        assert torch.equal(kernel(*arguments), expected)
    assert "@gluon.jit" in kernel.get_kernel_source()
    assert not kernel.triton_kernel.is_gluon()
    assert kernel.triton_kernel.arg_names == kernel.with_options(backend="triton").triton_kernel.arg_names


def test_a_pickle_keeps_the_choice():
    kernel = pickle.loads(pickle.dumps(tl2triton.compile(matmul(), backend="gluon")))
    assert kernel.lowered("sm_90").kernels[0].backend == "gluon"


def test_tuning_weighs_both():
    kernel, facts = tl2triton.compile(scatter), Facts(TARGETS["sm_90"])
    choices = select.worth_timing(kernel.program, facts, kernel.options)
    assert {kernel.variant_for(facts, options).lowered.kernels[0].backend for options in choices} == {"triton", "gluon"}


@pytest.mark.parametrize(
    ("flags", "lines"), [((), ("gluon", "none")), (("--backend", "triton"), ("triton", r"\d+ bytes"))]
)
def test_check_prints_the_back_end_and_the_scratch(file, capsys, flags, lines):
    assert cli(["check", file, *flags]) == 0
    assert re.search(r"(?ms)^\s*backend\s+{}.*^\s*scratch\s+{}".format(*lines), capsys.readouterr().out)


def test_translate_writes_gluon_only_when_asked_and_says_when_it_would_help(file, capsys):
    for flags, is_gluon in [("portable", False), ("sm_90", False), ("sm_90 --backend auto", True)]:
        assert cli(["translate", file, "--arch", *flags.split()]) == 0
        source, told = capsys.readouterr()
        assert ("@gluon.jit" in source) == is_gluon != (
            "--backend gluon avoids that" in told
        ) and "import tl2triton" not in source
    assert cli(["translate", file, "--arch", "portable", "--backend", "gluon"]) == 1
    assert "sm_80 and later" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_translated_module_runs(file, capsys):
    assert cli(["translate", file, "--arch", "sm_90", "--backend", "gluon"]) == 0
    arguments, expected = scatter_call()
    load_module(capsys.readouterr().out)["scatter"](*arguments, result := torch.empty_like(expected))
    assert torch.equal(result, expected)


@pytest.mark.gpu
def test_it_runs_in_graphs_and_when_tuned():
    kernel, (arguments, expected) = tl2triton.compile(scatter, out_idx=[2], backend="gluon"), scatter_call()
    compiled = torch.compile(lambda x, to: kernel(x + 1, to) - 1, fullgraph=True)
    assert torch.equal(compiled(*arguments), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernel(*arguments)
    arguments[0].mul_(2)
    graph.replay()
    assert torch.equal(result, 2 * expected)
    assert torch.equal(tl2triton.compile(scatter, out_idx=[2], tune=True)(*arguments), 2 * expected)


def test_a_build_that_spills_turns_to_the_other_back_end():
    @T.prim_func
    def crowded(A: T.Tensor((256, 64), "float16"), C: T.Tensor((256, 256), "float32"), steps: T.int32):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((256, 64), "float16"), T.alloc_fragment((256, 128), "float32")
            b = T.alloc_shared((128, 64), "float16")
            T.copy(A, a)
            T.clear(c)
            for step in T.serial(steps):
                T.copy(A[step, 0], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[0, 0])
            C[255, 128 + T.get_thread_binding()] = 0

    kernel = tl2triton.compile(crowded)
    with mock.patch.object(select, "find_cliff", lambda kernel, context: Cliff("a test says so", None)):
        assert kernel.lowered("sm_90").kernels[0].backend == "gluon"
    assert kernel.build("sm_90").spills == 0 and "the other one spills" in kernel.explain(target="sm_90")
