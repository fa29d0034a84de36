"""Tile IR keeps the schedule as written. Without it, a program is the one that was written with none."""

import pickle

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import check
from tests.tracing import counting, program, zeros
from tl2triton.cache.fingerprint import fingerprint
from tl2triton.ir import build, schedule, visit
from tl2triton.ir.printer import show
from tl2triton.ir.schedule import without_schedule
from tl2triton.ir.stmt import Arrive, Collective, For, Gemm, Pipeline, Sync

f16 = "float16"


@T.prim_func
def by_hand(A: T.Tensor((16, 32), f16), B: T.Tensor((32, 16), f16), C: T.Tensor((16, 16), "float32")):
    with T.Kernel(1, threads=256):
        a, b, c = T.alloc_shared((16, 16), f16), T.alloc_shared((16, 16), f16), T.alloc_fragment((16, 16), "float32")
        full, free = T.alloc_barrier([256]), T.alloc_barrier([128])
        T.annotate_layout({a: T.make_swizzled_layout(a)})
        with T.ws(1):
            T.dec_max_nreg(24)
            for k in T.serial(2):
                T.barrier_wait(free, k + 1)
                T.tma_copy(A[0, k * 16], a, barrier=full)
                T.async_copy(B[k * 16, 0], b)
                T.cp_async_barrier_noinc(full)
                T.mbarrier_arrive_expect_tx(full, 4)
        T.fence_proxy_async()
        with T.ws(0):
            T.set_max_nreg(240, 1)
            T.clear(c)
            for k in T.Pipelined(2, order=[0, 1], stage=[0, 0], group=[[0, 1], [2, 3]]):
                T.barrier_wait(full, k)
                T.wgmma_gemm(a, b, c, policy=T.GemmWarpPolicy.FullCol)
                T.wait_wgmma(0)
                T.barrier_arrive(free)
            T.copy(c, C, disable_tma=True)


def found(function, kind):
    return [stmt for stmt in visit.walk(function.program.kernels[0].body) if isinstance(stmt, kind)]


@pytest.mark.parametrize("function", [by_hand, pickle.loads(pickle.dumps(by_hand))], ids=["built", "unpickled"])
def test_the_schedule_is_kept(function):
    assert [show(stmt) for stmt in found(function, schedule.Directive)] == [
        "setregisters(spelling='dec_max_nreg', count=24)",
        "proxyfence(spelling='fence_proxy_async', writes='shared')",
        "setregisters(spelling='set_max_nreg', count=240, increase=True)",
        "asyncwait(spelling='wait_wgmma', queue='wgmma', pending=0)",
    ]
    assert [show(stmt).splitlines()[0] for stmt in found(function, schedule.Copy)] == [
        "copy(unit='tma', barrier=full, index=0):",
        "copy(unit='cp_async'):",
        "copy(unit='threads', awaited=True):",
    ]
    assert [schedule.scheduling_of(stmt) for stmt in found(function, Arrive | Gemm | For)] == [
        {},
        {"after": "copy"},
        {"bytes": build.const(4)},
        {"pipeline": Pipeline((0, 1), (0, 0), ((0, 1), (2, 3)))},
        {"policy": "full_col", "instruction": "wgmma", "pending": None},
        {},
    ]
    assert [(layout.buffer.name, layout.swizzle) for layout in function.program.kernels[0].layouts] == [("a", 32)]


def test_a_scheduled_program_is_evaluated_sanitized_compiled_and_explained():
    a, b, c = torch.randint(4, (16, 32)).half(), torch.randint(4, (32, 16)).half(), torch.zeros(16, 16)
    kernel = check(by_hand, a, b, c, compiles=False)
    assert torch.equal(c, a.float() @ b.float())
    kernel.sanitize(a, b, c)
    notes = {(note.subject, note.reason, note.loc.text) for note in kernel.lowered().notes if note.loc}
    assert notes >= {
        ("T.dec_max_nreg", "Triton allocates registers itself", "T.dec_max_nreg(24)"),
        ("T.fence_proxy_async", "a copy is complete before the next statement uses it", "T.fence_proxy_async()"),
        ("T.wait_wgmma", "a product is complete before the next statement uses it", "T.wait_wgmma(0)"),
        ("a", "Triton swizzles banks itself", "T.annotate_layout({a: T.make_swizzled_layout(a)})"),
    }


def test_masks_and_a_fragments_registers_and_replicas_are_kept():
    def body(X):
        x = T.alloc_fragment(32, "int32")
        T.annotate_layout({x: T.Fragment(32, lambda i, copy: (i // 2 + copy * 16, i % 2), replicate=2)})
        X[T.get_thread_binding()] = T.shfl_xor(X[0], 1, mask=0xFFFF) + T.shfl_down(X[0], 1)
        T.sync_warp(3)

    function = program(body, zeros(32), threads=32)
    assert [stmt.mask and stmt.mask.value for stmt in found(function, Collective | Sync)] == [0xFFFF, None, 3]
    (layout,) = function.program.kernels[0].layouts
    assert (show(layout.thread), show(layout.index), layout.replicas) == ("(i0 // 2) + (copy * 16)", "(i0 % 2)", 2)
    assert layout.replica in layout.thread.variables


def test_without_its_schedule_a_program_is_the_one_written_with_none():
    def written(hint, copy):
        def body(X, Y):
            tile = T.alloc_shared((2, 2, 4), "int32")
            for i in T.Parallel(2):
                hint()
                for j in T.Parallel(2):
                    copy(X[i, j, :], tile[i, j, :])
                    hint()
            for _ in T.serial(3):
                if X[0, 0, 0] > 0:
                    hint()
            if T.get_thread_binding() == 0:
                hint()
            else:
                copy(X[0, 0, 0], tile[0, 0, 0])
            with T.If(X[0, 0, 1] > 0), T.Then():
                hint()
            copy(tile, Y)

        return program(body, zeros(2, 2, 4), zeros(2, 2, 4), threads=32)

    scheduled, plain = written(T.ptx_commit_group, T.async_copy), written(lambda: None, T.copy)
    assert len(found(scheduled, schedule.Commit)) == 5
    assert without_schedule(plain.program) is plain.program
    assert fingerprint(without_schedule(scheduled.program)) == fingerprint(plain.program)
    assert tl2triton.compile(scheduled).fingerprint == tl2triton.compile(plain).fingerprint
    x, y = counting(2, 2, 4), zeros(2, 2, 4)
    check(scheduled, x, y, compiles=False)
    assert torch.equal(x, y)
