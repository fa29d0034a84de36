"""Building for a GPU that is not there, falling back to a plan that fits, and `tune=True`."""

from dataclasses import replace

import pytest
import torch
from triton.runtime.errors import OutOfResources, PTXASError

import tl2triton
import tl2triton.language as T
from tests.runtime_programs import matmul, matmul_inputs, numbers, product, scale
from tl2triton import FallbackWarning, UnsupportedError
from tl2triton.export.translate import translate
from tl2triton.hardware.target import TARGETS
from tl2triton.runtime import tuning
from tl2triton.runtime.kernel import Kernel
from tl2triton.toolchain import compiler
from tl2triton.toolchain.ptxas import Miscompiled


@pytest.mark.parametrize(
    ("target", "kinds"), [("sm_80", {"mma", "cp.async"}), ("sm_90", {"wgmma", "tma"}), ("gfx942", {"mfma"})]
)
def test_a_build_reports_its_code(target, kinds):
    built = Kernel(matmul(K=512)).build(target)
    assert kinds <= built.instructions
    assert 32 <= built.registers <= 256
    assert built.spills == 0
    assert 4096 <= built.shared <= TARGETS[target].shared_bytes


def test_a_plan_that_needs_too_much_shared_memory_falls_back(monkeypatch):
    compile_binary, needs = compiler.compile_binary, []

    def greedy(request, plainly):
        binary = compile_binary(request, plainly)
        needs.append(binary.metadata.shared)
        binary.metadata.shared += request.target.shared_bytes - needs[0] + 1
        return binary

    monkeypatch.setattr(compiler, "compile_binary", greedy)
    kernel = Kernel(matmul(K=512))
    built = kernel.build("sm_80")
    assert built.variant.options.step_down > 0
    assert built.shared <= TARGETS["sm_80"].shared_bytes
    assert any("bytes of shared memory, and sm_80 has" in note.reason for note in kernel.lowered("sm_80").notes)


def fail_with_descriptors(monkeypatch, error):
    compile_binary = compiler.compile_binary

    def without_descriptors(request, plainly):
        if any(kind.startswith("tensordesc") for kind in request.types):
            raise error
        return compile_binary(request, plainly)

    monkeypatch.setattr(compiler, "compile_binary", without_descriptors)


@pytest.mark.parametrize(
    "error", [RuntimeError("PassManager::run failed"), AttributeError("ours"), PTXASError("`ptxas` raised SIGSEGV")]
)
def test_a_plan_that_crashes_the_compiler_falls_back_with_one_warning(monkeypatch, error):
    fail_with_descriptors(monkeypatch, error)
    kernel, (a, b) = Kernel(matmul(K=512), -1), matmul_inputs(K=512)
    with pytest.raises(FallbackWarning):  # The tests make it an error.
        kernel.build("sm_90")
    with pytest.warns(FallbackWarning, match=rf"programs.py:\d+: .*{type(error).__name__}.*falls back") as seen:
        assert kernel.build("sm_90").instructions & {"tma", "wgmma"} == {"wgmma"}
    assert [warning.category for warning in seen].count(FallbackWarning) == 1
    assert torch.equal(kernel(a, b), product(a, b))


@pytest.mark.parametrize(
    "error",
    [
        OutOfResources(1024, 512, "tensor memory"),
        PTXASError("ptxas fatal   : Insufficient registers (24) to compile instruction at line 9"),
        Miscompiled("ptxas miscompiles it"),
    ],
)
def test_a_lack_of_resources_or_a_known_fault_falls_back_with_only_a_note(monkeypatch, error):
    fail_with_descriptors(monkeypatch, error)
    kernel = Kernel(matmul(K=512), -1)
    assert "tma" not in kernel.build("sm_90").instructions
    assert "fell back to a simpler plan" in kernel.explain(target="sm_90")


def test_whoever_goes_on_after_a_crash_warns(monkeypatch):
    compile_binary = compiler.compile_binary

    def only_the_usual(request, plainly):
        if request.options["num_warps"] == 16 or (request.types[0] == "*fp16" and 0 not in request.aligned):
            raise KeyError("ours")
        return compile_binary(request, plainly)

    monkeypatch.setattr(compiler, "compile_binary", only_the_usual)
    kernel, wide = Kernel(matmul(T.dynamic("M"))), Kernel(scale(), options={"num_warps": 16})
    with pytest.warns(FallbackWarning, match="KeyError.*will refuse unusual calls"):
        assert "this module assumes" in translate([kernel], "sm_90", fit=True)
    with pytest.warns(FallbackWarning, match="par_compile gives None"):
        assert tl2triton.par_compile([scale()], target="sm_90", num_warps=16, ignore_error=True) == [None]
    with pytest.warns(FallbackWarning, match="tuning leaves this plan out"):
        tuning.fastest([kernel, wide], lambda chosen: chosen.build("sm_90"), lambda chosen: 1.0)


def test_where_no_plan_fits_the_refusal_is_located():
    with pytest.raises(UnsupportedError, match=r"programs.py:\d+: the kernel needs \d+ bytes .* sm_80 has 1024\n"):
        Kernel(matmul()).build(replace(TARGETS["sm_80"], shared_bytes=1024))


@pytest.mark.parametrize(("failure", "seen"), [(KeyboardInterrupt,) * 2, (ArithmeticError, UnsupportedError)])
def test_a_failed_compile_leaves_the_process_able_to_go_on(monkeypatch, failure, seen):
    def fail(*args, **keywords):
        raise failure

    kernel, x = Kernel(scale(), -1), numbers(20)
    monkeypatch.setenv("TL2TRITON_DISABLE_CACHE", "1")
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    with monkeypatch.context() as patch, pytest.raises(seen):
        patch.setattr("triton.compiler.code_generator.CodeGenerator.visit_Call", fail)
        kernel.build("sm_90")
    assert ".entry" in kernel.build("sm_90").ptx
    assert torch.equal(kernel(x), 2 * x)


def accumulate():
    n = T.dynamic("n")

    @T.prim_func
    def accumulate(X: T.Tensor((n,), "float32"), Total: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 512), threads=128) as block:
            for i in T.Parallel(512):
                Total[block * 512 + i] += X[block * 512 + i]

    return accumulate


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Stands in for the clock: the third plan that is timed is the fastest. Lists the times given out."""
    given = []

    def milliseconds(function, device):
        function()
        function()
        given.append(1.0 if len(given) == 2 else 2.0)
        return given[-1]

    monkeypatch.setenv("TL2TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "can_measure", lambda device: True)
    monkeypatch.setattr(tuning, "milliseconds", milliseconds)
    return given


def test_tuning_runs_on_copies_and_remembers_the_winner(timings):
    x, total = numbers(512), numbers(512)
    before, first = total.clone(), Kernel(accumulate(), tune=True, target="sm_90")
    first(x, total)
    assert torch.equal(total, before + x)
    assert first.variant().options != first.options
    measured, second = len(timings), Kernel(accumulate(), tune=True, target="sm_90")
    second(x, total)
    assert (len(timings), second.variant().options) == (measured, first.variant().options)
    second(x[:32], total[:32])
    assert len(timings) > measured, "a size of another magnitude is tuned anew"


def test_tuning_leaves_a_tensor_that_is_passed_twice_alone(timings):
    x = numbers(512)
    before = x.clone()
    Kernel(accumulate(), tune=True, target="sm_90")(x, x)
    assert timings
    assert torch.equal(x, 2 * before)


def test_a_kernel_that_writes_through_an_address_is_not_tuned(timings):
    @T.prim_func
    def bump(address: T.ptr, Done: T.Tensor((1,), "int32")):
        X = T.make_tensor(address, (8,), "float32")
        with T.Kernel(1, threads=32):
            Done[0] = 1
            for i in T.Parallel(8):
                X[i] += 1

    x = numbers(8)
    before = x.clone()
    Kernel(bump, tune=True, target="sm_90")(x.data_ptr(), numbers(1, dtype=torch.int32))
    assert (timings, x.tolist()) == ([], (before + 1).tolist())


def test_a_tuned_product_is_right():
    a, b = matmul_inputs(K=256)
    assert torch.equal(Kernel(matmul(K=256), -1, tune=True)(a, b), product(a, b))
