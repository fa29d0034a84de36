"""Raw `wgmma`: its descriptors, its registers and its emitters."""

import pytest
import torch

import tl2triton.language as T
from tests import support
from tests.backends import gluon
from tests.rewrites import whole_numbers
from tl2triton import reference
from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.ir import visit
from tl2triton.ir.stmt import Gemm


def evaluated(program, *args, shape):
    out = torch.zeros(shape)
    reference.sanitize(program.program, [*args, out], outputs=[len(args)])
    return out


def flipped(shape, flag):
    return shape[::-1] if flag else shape


def emitted(form, a_transposed=False, b_transposed=True, warps=(4, 1), tile=(16, 32), K=64):
    M, N = warps[0] * tile[0], warps[1] * tile[1]
    emitter = T.WGMMATensorCoreIntrinEmitter(
        "float16", "float16", "float32", a_transposed, b_transposed, *warps, *tile, K
    )
    of_a, of_b = flipped((M, K), a_transposed), flipped((K, N), b_transposed)

    @T.prim_func
    def main(A: T.Tensor(of_a, "float16"), B: T.Tensor(of_b, "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(1, threads=emitter.threads):
            a = (T.alloc_fragment if "held" in form else T.alloc_shared)(of_a, "float16")
            b, c = T.alloc_shared((2, *of_b), "float16"), T.alloc_fragment((M, N), "float32")
            a_layout = emitter.make_mma_load_layout(a) if "held" in form else T.make_swizzled_layout(a)
            emitter._assign_a_shared_layout(a_layout)._assign_b_shared_layout(T.make_swizzled_layout(b))
            T.annotate_layout({a: a_layout, b: T.make_swizzled_layout(b), c: emitter.make_mma_store_layout(c)})
            T.copy(A, a)
            T.copy(B, b[1, :, :])
            if "whole" in form:
                emitter.wgmma(a, b[1, :, :], c, clear_accum=True)
            else:
                left, right = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
                of_right = emitter.compute_wgmma_b_desc_params(b[1, :, :])
                emitter.init_wgmma_b_desc(right, b[1, :, :], of_right)
                if "held" not in form:
                    of_left = emitter.compute_wgmma_a_desc_params(a)
                    emitter.init_wgmma_a_desc(left, a, of_left)
                emitter.wgmma_arrive()
                for i in T.unroll(emitter.wgmma_num_inst_m):
                    for k in T.unroll(emitter.wgmma_num_k_atoms):
                        if "held" in form:
                            emitter.wgmma_rs_atom(a, right, c, i, 0, k, of_right, True)
                        else:
                            emitter.wgmma_ss_atom(left, right, c, i, 0, k, of_left, of_right, True)
                emitter.wgmma_commit()
                emitter.wgmma_wait(0)
            T.copy(c, C)

    x, y = whole_numbers(*of_a, dtype=torch.half), whole_numbers(*of_b, dtype=torch.half)
    return main, (x, y), (x.T if a_transposed else x).float() @ (y.T if b_transposed else y).float()


@pytest.mark.parametrize(
    ("form", "options"),
    [("atoms", {}), ("held atoms", {"b_transposed": False, "warps": (8, 1), "K": 32}), ("whole", {"warps": (4, 2)})],
)
def test_the_emitter_makes_wgmma(form, options):
    program, operands, product = emitted(form, **options)
    kernel = gluon.check(program, *operands, out_idx=[2])
    support.assert_same(kernel.result, product)
    assert gluon.calls(kernel, r"wgmma_f16\w+") and not gluon.calls(kernel, r"(mma|ld_shared)_\w+")


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("atoms", {"a_transposed": True, "b_transposed": False, "warps": (4, 2), "tile": (32, 64), "K": 32}),
        ("atoms", {"warps": (8, 1), "tile": (32, 8), "K": 128}),
        ("held whole", {"tile": (32, 16)}),
        ("held whole", {"a_transposed": True}),
    ],
)
def test_the_emitter_finds_each_tile(form, options):
    program, operands, product = emitted(form, **options)
    support.assert_same(evaluated(program, *operands, shape=product.shape), product)


@pytest.mark.parametrize("options", [{"tile": (32, 32)}, {"warps": (8, 1), "a_transposed": True}])
def test_adjacent_instructions_are_one_product(options):
    program, operands, product = emitted("atoms", **options)
    (whole,) = (stmt for stmt in visit.walk(program.program.kernels[0].body) if isinstance(stmt, Gemm))
    assert (whole.c.extents, whole.a.extents[1]) == (product.shape, 64)
    support.assert_same(evaluated(program, *operands, shape=product.shape), product)


def test_warp_groups_that_take_turns_each_make_their_own_rows():
    emitter = T.WGMMATensorCoreIntrinEmitter("float16", "float16", "float32", False, True, 8, 1, 16, 8)

    @T.prim_func
    def main(A: T.Tensor((128, 16), "float16"), B: T.Tensor((16, 16), "float16"), C: T.Tensor((128, 8), "float32")):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((16, 16), "float16")
            c, layouts = T.alloc_fragment((128, 8), "float32"), [T.make_swizzled_layout(x) for x in (a, b)]
            emitter._assign_a_shared_layout(layouts[0])._assign_b_shared_layout(layouts[1])
            T.annotate_layout({a: layouts[0], b: layouts[1], c: emitter.make_mma_store_layout(c)})
            T.copy(A, a)
            T.copy(B, b)
            for turn in T.serial(2):
                if T.get_thread_binding() // 128 == turn:
                    emitter.wgmma(a, b[turn * 8 : turn * 8 + 8, :], c, clear_accum=True)
            T.copy(c, C)

    x, y = whole_numbers(128, 16, dtype=torch.half), whole_numbers(16, 16, dtype=torch.half)
    product = x.float().view(2, 64, 16) @ y.float().view(2, 8, 16).mT
    support.assert_same(evaluated(main, x, y, shape=(128, 8)), product.view(128, 8))


def by_hand(layout, fields, step, moves=False, sign=1, threads=128, prefix="m64n8k16"):
    """The sums are in a local array. `step` is the words between steps along K."""

    @T.prim_func
    def main(A: T.Tensor((64, 32), "float16"), B: T.Tensor((8, 32), "float16"), C: T.Tensor((64, 8), "float32")):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((8, 32), "float16")
            c, thread = T.alloc_local(4, "float32"), T.get_thread_binding()
            if layout:
                T.annotate_layout({a: layout(a), b: layout(b)})
            T.copy(A, a)
            T.copy(B, b)
            T.clear(c)
            left, right = T.alloc_descriptor(), T.alloc_descriptor()
            T.initialize_wgmma_descriptor(left, a.access_ptr("r"), *fields)
            T.initialize_wgmma_descriptor(right, T.address_of(b[0, 0]), *fields)
            for k in T.serial(2):
                operands = left.data, 0 if moves else k * step, right.data, k * step, c.data, 0
                T.ptx_wgmma_ss("float32", prefix, True, True, "fp16", "fp16", "fp32", *operands, 1, sign, 1)
                if moves:
                    T.increase_descriptor_offset(left, 16 * step)
            for n in T.unroll(4):
                C[thread // 32 * 16 + thread % 32 // 4 + n // 2 * 8, thread % 4 * 2 + n % 2] = c[n]

    return main


def core_matrices(buffer):
    return T.Layout(buffer.shape, lambda i, j: (i // 8, j // 8, i % 8, j % 8))


def test_a_descriptor_that_moves_in_a_loop_sums_into_a_local_array():
    x, y = whole_numbers(64, 32, dtype=torch.half), whole_numbers(8, 32, dtype=torch.half)
    program = by_hand(T.make_swizzled_layout, (2, 1, 32), 2, moves=True, sign=0)
    support.assert_same(gluon.check(program, x, y, out_idx=[2]).result, -x.float() @ y.float().T)


def test_a_descriptor_without_a_swizzle_steps_between_core_matrices():
    x, y = whole_numbers(64, 32, dtype=torch.half), whole_numbers(8, 32, dtype=torch.half)
    kernel = support.check(by_hand(core_matrices, (0, 8, 32), 16), x, y, out_idx=[2], backend="triton", compiles=False)
    support.assert_same(kernel.result, x.float() @ y.float().T)


def test_a_swizzled_descriptor_permutes_the_words_of_plain_rows():
    x, y = whole_numbers(64, 32, dtype=torch.half), whole_numbers(8, 32, dtype=torch.half)
    found = evaluated(by_hand(T.make_linear_layout, (2, 1, 32), 2), x, y, shape=(64, 8))
    columns = torch.arange(32) ^ torch.arange(64)[:, None] // 2 % 4 * 8
    support.assert_same(found, x.gather(1, columns).float() @ y.gather(1, columns[:8]).float().T)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((None, (2, 1, 32), 2), {}, UnsupportedError, "depends on a layout that is not stated"),
        ((T.make_swizzled_layout, (1, 1, 64), 2), {}, UnsupportedError, "swizzled by 128 bytes, but the layout of a"),
        ((T.make_swizzled_layout, (2, 1, 32), 2), {"threads": 64}, CompileError, "needs whole warp groups"),
        ((T.make_swizzled_layout, (2, 1, 32), 2), {"prefix": "m64n8k8"}, CompileError, "PTX has no wgmma m64n8k8"),
    ],
)
def test_what_has_no_exact_meaning_is_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        by_hand(*arguments, **options)
