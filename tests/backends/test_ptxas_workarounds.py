"""The faults of ptxas that the compiler steers round: in the machine code here, and by value on a GPU."""

import pytest
import torch

import tl2triton.language as T
from tests.support import check
from tl2triton import UnsupportedError
from tl2triton.backends.tile import pipeline, ptxas_workarounds
from tl2triton.hardware import triton_version
from tl2triton.hardware.target import TARGETS
from tl2triton.runtime import launchers
from tl2triton.runtime.kernel import Kernel
from tl2triton.toolchain import compiler, ptxas
from tl2triton.toolchain.sass import faults


def chain(inner_loop):
    """Two products in a loop; the first has a left operand that is computed before it."""

    @T.prim_func
    def main(
        Q: T.Tensor((128, 128), "float16"),
        K: T.Tensor((384, 128), "float16"),
        V: T.Tensor((384, 128), "float16"),
        Out: T.Tensor((128, 128), "float32"),
        rounds: T.int32,
    ):
        with T.Kernel(1, threads=256):
            q, p = T.alloc_fragment((128, 128), "float16"), T.alloc_fragment((128, 128), "float16")
            k, v = T.alloc_shared((128, 128), "float16"), T.alloc_shared((128, 128), "float16")
            s, acc = T.alloc_fragment((128, 128), "float32"), T.alloc_fragment((128, 128), "float32")
            for i, j in T.Parallel(128, 128):
                q[i, j] = Q[i, j] * 2
            T.clear(acc)
            for n in T.Pipelined(3, num_stages=2):
                T.copy(K[n * 128, 0], k)
                T.gemm(q, k, s, transpose_B=True, clear_accum=True)
                if inner_loop:
                    for _ in T.serial(rounds):
                        for i, j in T.Parallel(128, 128):
                            s[i, j] = s[i, j] * 0.5
                T.copy(s, p)
                T.copy(V[n * 128, 0], v)
                T.gemm(p, v, acc)
            T.copy(acc, Out)

    return main, [*(small(rows, 128) for rows in (128, 384, 384)), torch.zeros(128, 128), 1]


def scaled(depth=128):
    """One product in a loop, whose left operand is computed in each step."""

    @T.prim_func
    def main(
        A: T.Tensor((128, 512), "float16"), B: T.Tensor((512, 128), "float16"), C: T.Tensor((128, 128), "float32")
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_fragment((128, depth), "float16"), T.alloc_shared((depth, 128), "float16")
            acc = T.alloc_fragment((128, 128), "float32")
            T.clear(acc)
            for k in T.Pipelined(512 // depth, num_stages=3):
                for i, j in T.Parallel(128, depth):
                    a[i, j] = A[i, k * depth + j] * 3
                T.copy(B[k * depth, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C)

    return main, [small(128, 512), small(512, 128), torch.zeros(128, 128)]


def small(*shape):
    return torch.randint(-1, 2, shape).half()


CASES = {"TMA wait": lambda: chain(False), "inner loop": lambda: chain(True), "no wait": scaled}


def machine_faults(program):
    return faults(Kernel(program, options={"overlap": False}).build("sm_90").sass)


@pytest.mark.parametrize("name", CASES)
def test_the_machine_code_keeps_its_operands_and_the_result_is_right(name):
    program, args = CASES[name]()
    assert machine_faults(program) == []
    check(program, *args, compiles=False, overlap=False)


def test_portable_code_waits_too_since_it_may_run_on_sm_90():
    assert "finished(tl.dot(" in Kernel(scaled(32)[0]).get_kernel_source(target="portable")


def test_even_forced_descriptors_give_way():
    source = Kernel(chain(False)[0], options={"access": "descriptor", "overlap": False}).get_kernel_source(
        target="sm_90"
    )
    assert "Q_desc" in source and "K_desc" not in source


@pytest.mark.skipif(triton_version.version() != (3, 6), reason="register allocation differs between releases")
def test_without_the_guards_the_fault_is_found_and_the_plan_steps_down(monkeypatch):
    monkeypatch.setattr(pipeline, "Hazards", lambda body, target: ptxas_workarounds.Hazards(body, TARGETS["sm_80"]))
    chosen = Kernel(chain(False)[0], options={"overlap": False}).build("sm_90")
    assert any("the next iteration needs" in note.reason for note in chosen.variant.lowered.notes)
    assert faults(chosen.sass) == []


def narrow():
    """The second product's right operand has rows of 64 bytes, and is staged at a fixed address."""

    @T.prim_func
    def main(
        Q: T.Tensor((64, 64), "float16"),
        K: T.Tensor((256, 64), "float16"),
        V: T.Tensor((256, 24), "float16"),
        Out: T.Tensor((64, 24), "float32"),
    ):
        with T.Kernel(1):
            q, k, p = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            v = T.alloc_shared((64, 24), "float16")
            s, acc = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 24), "float32")
            T.copy(Q, q)
            T.clear(acc)
            for n in T.serial(4):
                for i, j in T.Parallel(64, 64):
                    k[i, j] = K[n * 64 + i, j] if j < 9 else 0
                T.gemm(q, k, s, transpose_B=True, clear_accum=True)
                T.copy(s, p)
                for i, j in T.Parallel(64, 24):
                    v[i, j] = V[n * 64 + i, j] if j < 9 else 0
                T.gemm(p, v, acc)
            T.copy(acc, Out)

    return main, [small(64, 64), small(256, 64), small(256, 24), torch.zeros(64, 24)]


def test_a_narrow_operand_keeps_its_descriptor():
    program, args = narrow()
    assert machine_faults(program) == []
    check(program, *args, compiles=False, overlap=False)


@pytest.mark.skipif(triton_version.version() != (3, 6), reason="register allocation differs between releases")
def test_with_only_the_faulty_assembler_the_kernel_is_not_run_as_it_stands(monkeypatch):
    monkeypatch.setenv("TL2TRITON_DISABLE_CACHE", "1")
    monkeypatch.setattr(ptxas, "_newer_is_usable", lambda: False)
    with pytest.raises(UnsupportedError, match="descriptor that was never set"):
        machine_faults(narrow()[0])


@pytest.mark.skipif(triton_version.version() != (3, 6), reason="register allocation differs between releases")
def test_a_launch_hook_does_not_bring_the_faulty_code_back(monkeypatch):
    built = Kernel(narrow()[0], options={"overlap": False}).build("sm_90")
    monkeypatch.setattr(compiler, "is_observed", lambda: True)
    with pytest.raises(UnsupportedError, match=r"test_ptxas_workarounds.py:\d+: .* descriptor that was never set"):
        launchers.on_gpu(built.variant.lowered.kernels[0], built[0], torch.device("cuda", 0))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "rows,depth,columns", [(64, 64, 16), (64, 64, 32), (64, 64, 64), (128, 64, 64), (64, 128, 128)]
)
def test_a_transposed_result_as_an_operand(rows, depth, columns):
    @T.prim_func
    def main(
        A: T.Tensor((rows, depth), "float16"),
        B: T.Tensor((rows, depth), "float16"),
        X: T.Tensor((rows, columns), "float16"),
        Left: T.Tensor((rows, columns), "float32"),
        Right: T.Tensor((rows, columns), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((rows, depth), "float16"), T.alloc_shared((rows, depth), "float16")
            x, p = T.alloc_shared((rows, columns), "float16"), T.alloc_shared((rows, rows), "float16")
            s, out = T.alloc_fragment((rows, rows), "float32"), T.alloc_fragment((rows, columns), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.copy(X, x)
            T.gemm(a, b, s, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(rows, rows):
                p[i, j] = T.if_then_else(i >= j, s[i, j], 0)
            T.gemm(p, x, out, clear_accum=True)
            T.copy(out, Left)
            T.gemm(p, x, out, transpose_A=True, clear_accum=True)
            T.copy(out, Right)

    check(main, small(rows, depth), small(rows, depth), small(rows, columns), *torch.zeros(2, rows, columns).unbind())
