"""The three forms of global access, the order of blocks, and the plan for each architecture."""

import pytest
import torch

import tl2triton.language as T
from tests.rewrites import whole_numbers
from tests.support import DEVICE, check
from tl2triton import UnsupportedError
from tl2triton.hardware import triton_version
from tl2triton.runtime.kernel import Kernel

SPELLING = {"descriptor": "_desc.load(", "block_ptr": "tl.make_block_ptr(", "pointers": "tl.load("}


def matmul(M, N, K):
    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, 64), T.ceildiv(M, 64), threads=128) as (bx, by):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, 64), num_stages=2):
                T.copy(A[by * 64, k * 64], a)
                T.copy(B[k * 64, bx * 64], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[by * 64, bx * 64])

    return main


@pytest.mark.filterwarnings("ignore:.*block_ptr")
@pytest.mark.parametrize("access", SPELLING)
def test_each_form_can_be_forced_on_a_ragged_product(access):
    a, b, c = (whole_numbers(*shape, dtype=torch.half) for shape in ((70, 136), (136, 72), (70, 72)))
    if access == "block_ptr" and not triton_version.has_block_pointers():
        with pytest.raises(UnsupportedError, match="needs Triton 3.8 or older"):
            check(matmul(70, 72, 136), a, b, c, access=access)
        return
    source = check(matmul(70, 72, 136), a, b, c, access=access).get_kernel_source(target="sm_90")
    assert torch.equal(c, (a.float() @ b.float()).half())
    assert SPELLING[access] in source
    assert not any(SPELLING[other] in source for other in ("descriptor", "block_ptr") if other != access)


@pytest.mark.parametrize(
    "target,K,present,absent",
    [
        ("sm_90", 256, {"tma", "wgmma"}, {"cp.async"}),
        ("sm_90", 260, {"cp.async", "wgmma"}, set()),
        ("sm_80", 256, {"cp.async", "mma"}, {"tma"}),
    ],
)
def test_the_plan_takes_the_best_copy_that_alignment_and_the_device_allow(target, K, present, absent):
    kinds = Kernel(matmul(128, 128, K)).build(target).instructions
    assert present <= kinds and not absent & kinds


def test_rows_of_odd_length_take_the_basic_form():
    a, b, c = (whole_numbers(*shape, dtype=torch.half) for shape in ((65, 131), (131, 67), (65, 67)))
    assert not check(matmul(65, 67, 131), a, b, c).build("sm_90").instructions & {"tma", "cp.async"}
    assert torch.equal(c, (a.float() @ b.float()).half())


def test_portable_code_has_only_plain_pointers():
    source = Kernel(matmul(128, 128, 256)).get_kernel_source(target="portable")
    assert "make_block_ptr" not in source and "TensorDescriptor" not in source


def panels(length, span, width):
    """(along, across) in launch order: each panel is swept along its length, odd ones backwards."""
    for number, first in enumerate(range(0, span, width)):
        for along in range(length)[:: -1 if number % 2 else 1]:
            yield from ((along, across) for across in range(first, min(first + width, span)))


@pytest.mark.parametrize("order", ["row", "column"])
@pytest.mark.parametrize("width", [2, 3, 10])
def test_swizzled_blocks_run_in_panels(order, width):
    @T.prim_func
    def main(Turn: T.Tensor((1,), "int32"), Order: T.Tensor((35, 2), "int32")):
        with T.Kernel(5, 7, threads=1) as (bx, by):
            T.use_swizzle(width, order=order)
            turn = T.atomic_add(Turn[0], 1, return_prev=True)
            Order[turn, 0] = bx
            Order[turn, 1] = by

    expected = list(panels(5, 7, width)) if order == "row" else [(x, y) for y, x in panels(7, 5, width)]
    for device in {"cpu", DEVICE}:
        seen = torch.zeros(35, 2, dtype=torch.int32, device=device)
        Kernel(main)(torch.zeros(1, dtype=torch.int32, device=device), seen)
        blocks = list(map(tuple, seen.tolist()))
        # Only the interpreter runs programs in order.
        assert blocks == expected if device == "cpu" else sorted(blocks) == sorted(expected)
