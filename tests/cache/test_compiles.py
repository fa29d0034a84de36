"""What is compiled again and what is not, and how a miss is told."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import pytest
import triton
from triton.runtime.errors import PTXASError

import tl2triton
import tl2triton.language as T
from tests.passes.test_roles import specialised_gemm
from tests.runtime_programs import scale
from tl2triton.cache import compiles, store
from tl2triton.cache.code import c_without_comments, python_digest
from tl2triton.cli.load import load_kernels
from tl2triton.cuda_c import headers, nvrtc
from tl2triton.failures import CacheMiss
from tl2triton.hardware.target import TARGETS
from tl2triton.passes.serialize import sequence
from tl2triton.runtime import proofs
from tl2triton.runtime.kernel import Kernel
from tl2triton.toolchain import compiler, ptxas

pytestmark = pytest.mark.usefixtures("own_cache")

SOURCE = """\
import triton
import tilelang.language as T
{comment}
@triton.jit
def twice(x):
    {comment}
    return x * 2  {comment}

@T.prim_func
def main(X: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32):
        {comment}
        for i in T.Parallel(32):
            X[i] = T.call_triton(twice, X[i])  {comment}
"""


@pytest.fixture
def forbid(monkeypatch):
    return lambda: monkeypatch.setenv("TL2TRITON_NO_COMPILE", "1")


def job(tool="1", **needs):
    return compiles.Job("binaries", "kernel", needs, lambda: {"the tool": tool})


def result_of(job, value, **fields):
    return compiles.recalled(job, lambda: compiles.Result(value, **fields)).value


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_comments_and_paths_change_neither_code_nor_tuning_but_lines_are_right(arch, forbid):
    Path("first.py").write_text(SOURCE.format(comment=""))
    Path("second.py").write_text("# Doubles.\n\n" + SOURCE.format(comment="# a remark"))
    first, second = (load_kernels(name, [])["main"] for name in ("first.py", "second.py"))
    built = first.build(arch)
    forbid()
    assert second.build(arch).assembly == built.assembly and second.build(arch).registers == built.registers
    assert first.tuning_fingerprint == second.tuning_fingerprint
    assert "second.py:16" in second.explain(target=arch) and "first.py" not in second.get_kernel_source(target=arch)
    with pytest.raises(CacheMiss, match=r"second.py:13: .* num_warps is 8, not \d"):
        second.with_options(num_warps=8).build(arch)


def test_a_result_under_a_former_name_is_kept_under_the_new_one():
    store.save("plans", "former", 1)
    assert store.load_renamed("plans", "new", "former") == store.load("plans", "new") == 1


def test_only_what_a_function_reaches_names_it():
    module = 'A = {}\ndef f():\n    {}\n    return g(A, "{}")\ndef g(x, y): return {}\ndef h(): return {}\n'
    same = [(1, "", "#", 2, 3), (1, '"""Docs."""', "#", 2, 3), (1, "# comment", "#", "(2)", 4)]
    others = [(1.0, "", "#", 2, 3), (1, "", "# x", 2, 3), (1, "", "#", 5, 3), (1, "pass", "#", 2, 3)]
    assert len({python_digest(module.format(*parts), "f") for parts in same}) == 1
    assert len({python_digest(module.format(*parts), "f") for parts in (*same, *others)}) == 1 + len(others)


@pytest.mark.parametrize(
    ("text", "bare"),
    [
        ("// a\nint/* b\n*/x;  // c \\\nmore\n\n", "int x;"),
        ('asm("// \\" /* */"); char c = \'"\'; // "', 'asm("// \\" /* */"); char c = \'"\';'),
        ("n = 1'000; s = \"'// x\";", None),
        ('R"(")// x)"', None),
        ("\n\n__LINE__ // x", None),
    ],
)
def test_only_comments_leave_c(text, bare):
    assert c_without_comments(text) == (bare or text)


def test_headers_count_by_their_text(tmp_path):
    def digest(folder, inner):
        (tmp_path / folder / "sub").mkdir(parents=True)
        (tmp_path / folder / "sub/outer.h").write_text('#include "inner.h"\n#include <sub/outer.h>')
        (tmp_path / folder / "sub/inner.h").write_text(inner)
        return headers.digest("# include <sub/outer.h>", [tmp_path / folder])

    assert digest("a", "int x;") == digest("b", "int x; // y") != digest("c", "int y;")
    assert digest("d", "#include NAME") is None


def test_cuda_c_is_kept_and_then_needs_no_nvrtc(forbid, monkeypatch):
    pytest.importorskip("cuda.bindings")
    source = "#include <prelude.cuh>\n__global__ void f(int* x) { *x = 7; }"
    made = nvrtc.compile_source(source, 80, ())
    forbid()
    monkeypatch.setattr(nvrtc, "_library", None)
    assert nvrtc.compile_source(f"// Stores.\n{source}", 80, ()) == made
    with pytest.raises(CacheMiss, match="CUDA C would be compiled.*the architecture is sm_90, not sm_80"):
        nvrtc.compile_source(source, 90, ())


def test_a_slow_proof_is_kept(monkeypatch):
    def lowered():
        kernel = Kernel(specialised_gemm(2), options={"backend": "triton"})
        return kernel.get_kernel_source(target="sm_80"), kernel.explain(target="sm_80")

    monkeypatch.setattr(proofs, "_SLOW_SECONDS", 0)
    first = lowered()
    monkeypatch.setattr(proofs, "prove_order", lambda *args: pytest.fail("it was proved again"))
    assert lowered() == first
    with pytest.raises(pytest.fail.Exception):
        Kernel(specialised_gemm(2, arrivals=256)).lowered()


def test_roles_that_switch_leave_no_path_in_a_gpus_code(monkeypatch):
    monkeypatch.setattr(sequence, "fixed_order", lambda *args: None)
    source = Kernel(specialised_gemm(2), options={"backend": "triton"}).get_kernel_source(target="sm_80")
    code = "\n".join(line for line in source.splitlines() if not line.lstrip().startswith("#"))
    assert "wait(" in code and "this wait never ends" in code and "test_roles" not in code


def test_a_miss_says_what_differed(forbid, monkeypatch):
    Kernel(scale(2)).build("sm_80")
    forbid()
    for kernel, target, told in [
        (Kernel(scale(3)), "sm_80", r"the code has `.* 3.0.*`, not `.* 2.0.*`"),
        (Kernel(scale(2)), "sm_90", "the architecture is sm_90, not sm_80"),
        (Kernel(scale(2, "float16")), "sm_80", r"the parameter X is float16\[n\], not float32\[n\]"),
    ]:
        with pytest.raises(CacheMiss, match=rf"programs.py:\d+: TL2TRITON_NO_COMPILE is set.*{told}"):
            kernel.build(target)
    for name, told in (("TL2TRITON_PLAIN_TRITON", "PLAIN_TRITON is set"), ("TL2TRITON_DISABLE_CACHE", "is disabled")):
        with monkeypatch.context() as patch, pytest.raises(CacheMiss, match=told):
            patch.setenv(name, "1")
            Kernel(scale(2)).build("sm_80")
    monkeypatch.setattr(compiles, "__version__", "99")
    with pytest.raises(CacheMiss, match="tl2triton is 99, not "):
        Kernel(scale(2)).build("sm_80")


def test_nobody_passes_over_a_miss(forbid, monkeypatch):
    forbid()
    with pytest.raises(CacheMiss, match="has nothing of that name"):
        tl2triton.par_compile([scale()], target="sm_80", ignore_error=True)
    monkeypatch.setattr("tl2triton.autotuner.trials.current_target", lambda: TARGETS["sm_90"])

    @tl2triton.autotune(configs=[{"size": 32}, {"size": 64}])
    @tl2triton.jit
    def clear(size):
        @T.prim_func
        def main(X: T.Tensor((size,), "float32")):
            with T.Kernel(1):
                T.clear(X)

        return main

    with pytest.raises(CacheMiss):
        clear()


def test_a_plan_that_failed_is_not_tried_again_and_the_logger_is_told(monkeypatch, caplog):
    by_stages, tried = compiler._by_stages, []

    def first_fails(request):
        tried.append(request)
        if len(tried) == 1:
            raise PTXASError("ptxas fatal   : Insufficient registers (24)")
        return by_stages(request)

    monkeypatch.setattr(compiler, "_by_stages", first_fails)
    caplog.set_level(logging.INFO, "tl2triton")
    monkeypatch.setenv("TL2TRITON_BACKEND", "gluon")
    first = Kernel(scale()).build("sm_80")
    words = [message.split(":")[0].split(" in ")[0].replace(first[0].name, "it") for message in caplog.messages]
    assert words == ["cache miss for it", "failed to compile it", "cache miss for it", "compiled it", "fallback"]
    assert "Insufficient registers" in caplog.messages[-1]
    assert Kernel(scale()).build("sm_80").variant.lowered.notes[-1].reason == first.variant.lowered.notes[-1].reason
    assert len(tried) == 2


def test_a_crash_is_tried_again_unless_the_cache_is_all_there_is(forbid):
    assert [result_of(job(), value, failed=True, lasts=False) for value in ("first", "second")] == ["first", "second"]
    forbid()
    assert result_of(job(), "third") == "second"


def test_other_tools_compile_again_only_where_that_can_be_kept(own_cache, caplog):
    caplog.set_level(logging.INFO, "tl2triton")
    assert [result_of(job(tool), tool) for tool in "12"] + [result_of(job("1"), "again")] == ["1", "2", "1"]
    assert "the tool is 2, not 1" in caplog.text
    result_of(job("3"), "failure", failed=True)
    (own_cache / store.FORMAT).chmod(0o555)
    assert result_of(replace(job(), tools=None), "4") == "2"
    assert result_of(job(size="new"), "5") == "5" and len(list(own_cache.glob("*/binaries/*"))) == 3


def test_code_that_the_driver_cannot_load_is_not_used(forbid, monkeypatch):
    result_of(job("13"), "new", driver=13)
    forbid()
    monkeypatch.setattr(compiles, "driver_version", lambda: 12080)
    with pytest.raises(CacheMiss, match="needs a driver for CUDA 13"):
        result_of(job("12"), "old")
    assert ptxas.oldest_driver(TARGETS["sm_80"], "") == int(triton.knobs.nvidia.ptxas.version.split(".")[0])


def test_another_users_cache_is_read_and_left_alone(own_cache, monkeypatch):
    result_of(job(), "theirs")
    before, uid = store.files(), os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: uid + 1)
    assert (result_of(job(), "ours"), result_of(job(size="new"), "ours")) == ("theirs", "ours")
    assert store.is_read_only() and store.files() == before


def test_a_file_that_others_can_write_is_not_trusted(own_cache, caplog):
    result_of(job(), "first")
    next(own_cache.glob("*/binaries/*")).chmod(0o666)
    assert result_of(job(), "second") == "second" and "can write" in caplog.text
