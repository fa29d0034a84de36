"""Products that sum in fp16, of which ptxas would drop some."""

import re

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import check
from tl2triton import UnsupportedError
from tl2triton.backends.tile import tile_ops
from tl2triton.backends.tile.triton_workarounds import accumulators
from tl2triton.toolchain import ptxas, sass


def summed_in_halves(steps, stages, shared=False):
    @T.prim_func
    def main(
        A: T.Tensor((64, 32 * steps), "float16"),
        B: T.Tensor((32 * steps, 32), "float16"),
        C: T.Tensor((64, 32), "float16"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c = (T.alloc_shared if shared else T.alloc_fragment)((64, 32), "float16")
            T.fill(c, 1)
            for k in T.Pipelined(steps, num_stages=stages):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, c)
            for i, j in T.Parallel(64, 32):
                c[i, j] += 2
            T.copy(c, C)

    return main


@pytest.mark.parametrize(("steps", "stages", "shared"), [(3, 3, False), (8, 2, False), (3, 0, True)])
def test_every_step_counts(steps, stages, shared):
    a, b = torch.randint(-2, 3, (64, 32 * steps)).half(), torch.randint(-2, 3, (32 * steps, 32)).half()
    kernel = check(summed_in_halves(steps, stages, shared), a, b, out_idx=[2], rtol=0, access="pointers")
    assert re.search(r"wgmma.mma_async\S*\.f32\.f16", kernel.build("sm_90").ptx)
    assert not sass.faults(kernel.build("sm_90").sass, products=2)
    assert "out_dtype" not in kernel.get_kernel_source(target="portable")
    assert "out_dtype=tl.float16" in kernel.get_kernel_source(target="sm_80")


def test_the_check_of_the_machine_code_finds_a_dropped_product(monkeypatch):
    for module in (accumulators, tile_ops):
        monkeypatch.setattr(module, "can_sum_halves", lambda target: True)
    monkeypatch.setattr(ptxas, "_kept_rolled", lambda ptx: ptx)
    kernel = tl2triton.compile(summed_in_halves(8, 2), access="pointers", schedule="literal")
    try:
        reasons = [note.reason for note in kernel.build("sm_90").variant.lowered.notes]
    except UnsupportedError as error:
        reasons = [error.message]
    assert any("holds no product" in reason for reason in reasons)


@pytest.mark.parametrize("backend", ["triton", "gluon"])
def test_a_product_that_is_overwritten_may_be_dropped(backend):
    @T.prim_func
    def main(A: T.Tensor((64, 160), "float16"), B: T.Tensor((160, 16), "float16"), C: T.Tensor((64, 16), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 16), "float16")
            c = T.alloc_fragment((64, 16), "float32")
            for k in T.Pipelined(5, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    built = tl2triton.compile(main, backend=backend, **{"access": "pointers"} if backend == "triton" else {}).build(
        "sm_90"
    )
    assert built.variant.lowered.kernels[0].backend == backend
    assert built.instructions & {"wgmma", "mma"}
