"""Hand-scheduled programs run in an order that respects their waits, and their guards come off the tile operations."""

import pytest
import torch

import tl2triton.language as T
from tests.rewrites import rewritten, whole_numbers
from tests.support import DEVICE, placed
from tl2triton.backends.tile import pipeline
from tl2triton.errors import UnsupportedError
from tl2triton.ir import visit
from tl2triton.ir.stmt import Arrive, For, If, Store, Wait
from tl2triton.passes.buffers.multibuffer import collapse_rings
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.guards import lift_guards
from tl2triton.passes.serialize.sequence import sequence_roles
from tl2triton.runtime.kernel import Kernel

f16, f32 = "float16", "float32"


def specialised_gemm(stages, producer_first=True, counters=False, arrivals=128):
    K = T.dynamic("K")

    @T.macro
    def each_step(work):
        if counters:
            stage, phase = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)
        for k in T.serial(T.ceildiv(K, 16)):
            if counters:
                work(k, stage, phase)
                stage = (stage + 1) % stages
                if stage == 0:
                    phase ^= 1
            else:
                work(k, k % stages, k // stages % 2)

    @T.prim_func
    def main(A: T.Tensor((16, K), f16), B: T.Tensor((K, 16), f16), C: T.Tensor((16, 16), f32)):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((stages, 16, 16), f16), T.alloc_shared((stages, 16, 16), f16)
            c = T.alloc_fragment((16, 16), f32)
            full, free = T.alloc_barrier([arrivals] * stages), T.alloc_barrier([128] * stages)

            def produce(k, stage, phase):
                T.barrier_wait(free[stage], phase ^ 1)
                T.tma_copy(A[0, k * 16], a[stage, :, :], barrier=full[stage])
                T.tma_copy(B[k * 16, 0], b[stage, :, :], barrier=full[stage])
                T.barrier_arrive(full[stage])

            def consume(k, stage, phase):
                T.barrier_wait(full[stage], phase)
                T.gemm(a[stage, :, :], b[stage, :, :], c)
                T.barrier_arrive(free[stage])

            for role in [1, 0] if producer_first else [0, 1]:
                with T.ws(role):
                    if role:
                        each_step(produce)
                    else:
                        T.clear(c)
                        each_step(consume)
                        T.copy(c, C)

    return main


def product(step, program, depth):
    a, b, c = whole_numbers(16, depth), whole_numbers(depth, 16), torch.ones(16, 16)
    result = rewritten(step, program, a.half(), b.half(), c)
    assert torch.equal(c, a @ b)
    return result


@pytest.mark.parametrize("stages, producer_first, depth", [(2, True, 112), (3, False, 112), (3, True, 16)])
def test_a_producer_and_a_consumer_become_one_pipelined_loop(stages, producer_first, depth):
    result = product(collapse_rings, specialised_gemm(stages, producer_first), depth)
    assert [(loop.kind, loop.stages) for loop in result.all(For)] == [("pipelined", stages)]
    assert not result.all(If | Arrive | Wait)
    assert result.tiles["a"] == result.tiles["b"] == (16, 16)


def test_roles_that_count_their_stages_in_variables():
    assert not product(lift_guards, specialised_gemm(3, False, counters=True), 112).all(Arrive | Wait)


def test_a_wait_that_ends_on_no_call_is_refused():
    @T.prim_func
    def main(Y: T.Tensor((1,), f32)):
        with T.Kernel(1, threads=64):
            full = T.alloc_barrier(64)
            if T.get_thread_binding() < 32:
                T.barrier_wait(full, 0)
                Y[0] = 1
            else:
                T.barrier_arrive(full)

    with pytest.raises(UnsupportedError, match=r"test_roles.py:\d+: this wait never ends"):
        pipeline.lower(main.program)


@pytest.mark.skipif(DEVICE != "cpu", reason="a failed assertion ends the CUDA context")
def test_a_wait_that_hangs_on_this_call_is_named():
    kernel = Kernel(specialised_gemm(2, arrivals=256))
    with pytest.raises(AssertionError, match=r"test_roles.py:\d+: this wait never ends"):
        kernel(torch.ones(16, 48).half(), torch.ones(48, 16).half(), torch.zeros(16, 16))


def test_roles_that_pass_values_both_ways_take_turns():
    @T.prim_func
    def main(X: T.Tensor((6, 32), f32), Y: T.Tensor((6, 32), f32), n: T.int32):
        with T.Kernel(1, threads=64):
            t, box = T.get_thread_binding(), T.alloc_shared((32,), f32)
            asked, answered = T.alloc_barrier(32), T.alloc_barrier(32)
            if t < 32:
                for k in T.serial(n):
                    T.barrier_wait(asked, k % 2)
                    box[t] = box[t] * 2 + k
                    T.barrier_arrive(answered)
            else:
                for k in T.serial(n):
                    box[63 - t] = X[k, t - 32]
                    T.barrier_arrive(asked)
                    T.barrier_wait(answered, k % 2)
                    Y[k, t - 32] = box[t - 32]

    x, y = whole_numbers(6, 32), torch.zeros(6, 32)
    rewritten(sequence_roles, main, x, y, 6)
    assert torch.equal(y, x.flip(1) * 2 + torch.arange(6)[:, None])


@pytest.mark.parametrize("waits_first", [True, False])
def test_a_wait_covers_the_copy_that_follows_an_arrival(waits_first):
    @T.prim_func
    def main(X: T.Tensor((5, 32), f32), Y: T.Tensor((5, 32), f32)):
        with T.Kernel(1, threads=64):
            t, tile = T.get_thread_binding(), T.alloc_shared((32,), f32)
            full, free = T.alloc_barrier(1), T.alloc_barrier(32)
            if t < 32:
                for k in T.serial(5):
                    T.barrier_wait(full, k % 2)
                    T.copy(tile, Y[k, :])
                    T.barrier_arrive(free)
            else:
                for k in T.serial(5):
                    if waits_first:
                        T.barrier_wait(free, k % 2 ^ 1)
                    elif k > 0:
                        T.barrier_wait(full, (k - 1) % 2)
                    if t == 32:
                        T.mbarrier_arrive_expect_tx(full, 128)
                    if not waits_first:
                        T.barrier_wait(free, k % 2 ^ 1)
                    T.tma_copy(X[k, :], tile, barrier=full)

    x, y = torch.randn(5, 32), torch.zeros(5, 32)
    Kernel(main)(*(args := placed((x, y), DEVICE)))
    assert torch.equal(*args)


@pytest.mark.parametrize("producer, consumer", [("first", ""), ("last", ""), ("", "first")])
def test_a_role_may_take_a_step_outside_its_loop(producer, consumer):
    @T.macro
    def steps(outside, n, work):
        if outside == "first" and n > 0:
            work(0)
        for k in T.serial(int(outside == "first"), n - int(outside == "last")):
            work(k)
        if outside == "last" and n > 0:
            work(n - 1)

    @T.prim_func
    def main(X: T.Tensor((7, 32), f32), Y: T.Tensor((7, 32), f32), n: T.int32):
        with T.Kernel(1, threads=64):
            ring, full, free = T.alloc_shared((2, 32), f32), T.alloc_barrier([32, 32]), T.alloc_barrier([32, 32])

            def step(source, target, awaited, parity, signalled):
                T.barrier_wait(awaited, parity)
                T.copy(source, target)
                T.barrier_arrive(signalled)

            if T.get_thread_binding() < 32:
                steps(consumer, n, lambda k: step(ring[k % 2, :], Y[k, :], full[k % 2], k // 2, free[k % 2]))
            else:
                steps(producer, n, lambda k: step(X[k, :], ring[k % 2, :], free[k % 2], k // 2 + 1, full[k % 2]))

    for n in (1, 7):
        x, y = torch.randn(7, 32), torch.zeros(7, 32)
        rewritten(sequence_roles, main, x, y, n)
        assert torch.equal(y[:n], x[:n])


def test_roles_after_a_long_loop_are_still_put_in_order():
    @T.prim_func
    def main(X: T.Tensor((32,), f32), Y: T.Tensor((32,), f32), n: T.int32):
        with T.Kernel(1, threads=64):
            tile, tick, full = T.alloc_shared((32,), f32), T.alloc_barrier(64), T.alloc_barrier(32)
            for k in T.serial(2200 + n):
                T.barrier_arrive(tick)
                T.barrier_wait(tick, k)
            if T.get_thread_binding() < 32:
                T.barrier_wait(full, 0)
                T.copy(tile, Y)
            else:
                T.copy(X, tile)
                T.barrier_arrive(full)

    kernel = sequence_roles(main.program.kernels[0], Context(main.program))
    assert [stmt.target.buffer.name for stmt in visit.walk(kernel.body) if isinstance(stmt, Store)] == ["tile", "Y"]


def test_named_barriers_order_the_roles():
    @T.prim_func
    def main(X: T.Tensor((5, 32), f32), Y: T.Tensor((5, 32), f32)):
        with T.Kernel(1, threads=64):
            t, box = T.get_thread_binding(), T.alloc_shared((32,), f32)
            if t < 32:
                for k in T.serial(5):
                    T.sync_threads(1, 64)
                    Y[k, t] = box[31 - t]
                    T.named_barrier_arrive(2, 64)
            else:
                for k in T.serial(5):
                    box[t - 32] = X[k, t - 32]
                    T.named_barrier_arrive(1, 64)
                    T.sync_threads(2, 64)

    x, y = torch.randn(5, 32), torch.zeros(5, 32)
    rewritten(sequence_roles, main, x, y)
    assert torch.equal(y, x.flip(1))


def test_a_guard_stays_on_per_thread_code_and_on_counters_that_others_read():
    @T.prim_func
    def main(X: T.Tensor((4, 32), "int32"), Y: T.Tensor((4, 32), "int32"), Z: T.Tensor((65,), "int32")):
        with T.Kernel(1, threads=64):
            t, seen, own = T.get_thread_binding(), T.alloc_var("int32"), T.alloc_var("int32")
            if t >= 40:
                while own < 3:
                    T.copy(X[own, :], Y[own + 1, :])
                    own += 1
                    seen += 2
                    T.atomic_add(Z[64], 1)
            elif t > 50:
                T.clear(Y)
            Z[t] = seen

    x, y, z = whole_numbers(4, 32).int(), torch.ones(4, 32).int(), torch.zeros(65).int()
    result = rewritten(lift_guards, main, x, y, z)
    assert torch.equal(y[1:], x[:3])
    assert z.tolist() == [0] * 40 + [6] * 24 + [72]
    assert [len(branch.body) for branch in result.all(If)] == [2]
