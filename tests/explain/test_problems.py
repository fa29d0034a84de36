"""A report opens with the likely speed problems. Each goes away when its advice is taken."""

import re

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.explain.test_explain import Page
from tests.support import DEVICE

N = 4096


def problems(program, target="sm_90", **options):
    """What each one says, its source line, and its change."""
    kernel = program if isinstance(program, tl2triton.Kernel) else tl2triton.compile(program, **options)
    opening = kernel.explain(target=target).split("\n\n")[1]
    assert opening.startswith("Likely speed problems\n")
    found = re.findall(r"  \d+\. test_problems.py:\d+: (.+)\n +(.+)\n +change: (.+)", opening)
    assert ("None found." in opening) == (not found)
    return found


def assert_only(found, what, line, change=""):
    assert len(found) == 1 and what in found[0][0] and found[0][1].startswith(line) and change in found[0][2], found


def matmul(rows=N, depth=N, tile=128, stages=3, step=64):
    @T.prim_func
    def main(A: T.Tensor((rows, depth), "float16"), B: T.Tensor((depth, N), "float16"), C: T.Tensor((rows, N), "half")):
        with T.Kernel(N // 128, T.ceildiv(rows, tile)) as (n, m):
            a, b = T.alloc_shared((tile, step), "float16"), T.alloc_shared((step, 128), "float16")
            acc = T.alloc_fragment((tile, 128), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(depth, step), num_stages=stages):
                T.copy(A[m * tile, k * step], a)
                T.copy(B[k * step, n * 128], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[m * tile, n * 128])

    return main


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "portable"])
def test_a_good_product_has_none(target):
    assert not problems(matmul(), target)


@pytest.mark.parametrize(
    ("program", "options", "expected"),
    [
        ({"stages": 1}, {"schedule": "literal"}, ("not pipelined", "for k in", "num_stages")),
        ({"stages": 1}, {"backend": "gluon", "target": "sm_80"}, ("not pipelined", "for k in", "num_stages")),
        ({"stages": 6, "step": 128}, {"schedule": "literal", "target": "sm_80"}, ("2 of its 6 stages", "for k in")),
        ({"rows": 128}, {"schedule": "literal"}, ("only 32 blocks", "with T.Kernel", "smaller tiles")),
        ({"depth": N - 1}, {"backend": "triton"}, ("aligned to 16 bytes in A,", "T.copy(A[", "multiples of 16")),
        ({"tile": 88}, {"backend": "triton"}, ("is padded to 128 x", "T.", "powers of two")),
        ({"rows": 1 << 20}, {"backend": "triton"}, ("offsets into A, C are computed in 64 bits", "T.copy(A[")),
        ({"stages": 2}, {"target": "sm_70"}, ("does not run on tensor cores", "T.gemm", "newer GPU")),
    ],
)
def test_each_fault_of_a_product_is_named_alone(program, options, expected):
    assert_only(problems(matmul(**program), **options), *expected)


def mover(source):
    @T.prim_func
    def main(X: T.Tensor((N, N), "float32"), Ids: T.Tensor((N,), "int32"), Y: T.Tensor((N, N), "float32")):
        with T.Kernel(N) as row:
            for i in T.Parallel(N // 2):
                Y[row, i] = source(X, Ids, row, i)

    return main


@pytest.mark.parametrize(
    ("source", "what"),
    [
        (lambda X, Ids, row, i: X[i, row], "X is read with a stride, in runs of 4 bytes, 16384 bytes apart"),
        (lambda X, Ids, row, i: X[Ids[i], row], "X is read at loaded places"),
        (lambda X, Ids, row, i: X[row, i], None),
        (lambda X, Ids, row, i: X[Ids[row], i], None),
        (lambda X, Ids, row, i: X[i // 64, i % 64] * X[Ids[row], 0], None),
        (lambda X, Ids, row, i: X[row, 2 * i] + X[row, 2 * i + 1], None),
    ],
)
def test_an_access_is_reported_if_it_wastes_most_of_each_sector(source, what):
    found = problems(mover(source), backend="triton")
    assert [text[: len(what or "")] for text, _, _ in found] == [what] * bool(what)


def test_the_call_last_run_decides_what_is_aligned():
    @tl2triton.kernel
    def double(X: T.Tensor((1024,), "float16")):
        with T.Kernel(1):
            for i in T.Parallel(1024):
                X[i] *= 2

    assert not problems(double, None)
    double(torch.ones(1025, dtype=torch.float16, device=DEVICE)[1:])
    assert_only(problems(double, None), "the address is not known to be aligned", "X[i] *= 2", "a fresh copy")


@T.prim_func
def tickets(Bins: T.Tensor((N, N), "int32")):
    with T.Kernel(N) as row:
        counts = T.alloc_shared((4,), "int32")
        T.clear(counts)
        for i in T.Parallel(512):
            ticket = T.atomic_add(counts[Bins[row, 2 * i]], 1, return_prev=True)
            Bins[row, 2 * i] = ticket


def test_the_worst_comes_first_in_the_text_and_on_the_page():
    (scratch, line, change), *others = problems(tickets, backend="triton")
    assert "counts is kept in global scratch" in scratch and line.startswith("ticket =") and '"auto"' in change
    assert others and all("with a stride" in what for what, _, _ in others)
    assert not any("scratch" in what for what, _, _ in problems(tickets))
    page = Page(tl2triton.compile(tickets, backend="triton").explain(html=True, target="sm_90"))
    assert page.text.index(scratch) < page.text.index(others[0][0]) < page.text.index("TileLang")
    assert all("data-link" in attributes for tag, attributes in page.tags if tag == "li")


def test_a_product_written_as_loops():
    @T.prim_func
    def main(A: T.Tensor((N, 64), "float32"), B: T.Tensor((64, N), "float32"), C: T.Tensor((N, N), "float32")):
        with T.Kernel(N // 64, N // 64) as (m, n):
            a, b = T.alloc_shared((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
            T.copy(A[m * 64, 0], a)
            T.copy(B[0, n * 64], b)
            for i, j in T.Parallel(64, 64):
                total = T.alloc_var("float32", 0)
                for k in T.serial(64):
                    total += a[i, k] * b[k, j]
                C[m * 64 + i, n * 64 + j] = total

    assert_only(problems(main, backend="triton"), "matrix product without the tensor cores", "total +=", "T.gemm")


def test_the_machine_code_shows_spills():
    @tl2triton.kernel(backend="triton", num_warps=1)
    def centre(X: T.Tensor((N, 12288), "float32")):
        with T.Kernel(N) as row:
            held, total = T.alloc_fragment((12288,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X[row, :], held)
            T.reduce_sum(held, total, dim=0)
            for i in T.Parallel(12288):
                X[row, i] = held[i] - total[0]

    assert "not compiled yet" in centre.explain(target="sm_90")
    spilled = centre.build("sm_90").spills
    assert "not compiled yet" not in centre.explain(target="sm_90")
    what, line, change = problems(centre)[0]
    assert f"spills {spilled} bytes" in what and line.startswith("held, total") and "make held smaller" in change


def test_roles_that_are_made_to_take_turns():
    @T.prim_func
    def main(X: T.Tensor((N, 128), "float32")):
        with T.Kernel(N, threads=256) as row:
            tx, held = T.get_thread_binding(), T.alloc_shared((128,), "float32")
            full = T.alloc_barrier(128)
            if tx < 128:
                T.barrier_wait(full, 0)
                X[row, tx] = held[tx] * 2
            else:
                held[tx - 128] = X[row, tx - 128]
                T.barrier_arrive(full)

    assert_only(problems(main, backend="triton"), "roles run in turn", "T.barrier_", '"auto"')
