"""Valid programs whose warps take roles give the right value, in a fixed order and when they switch at run time."""

import math
from itertools import accumulate

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE, placed
from tl2triton.runtime import proofs

GROUP = 128


@pytest.fixture(autouse=True, params=["as chosen", "switched"])
def form(request, monkeypatch):
    if request.param == "switched":
        monkeypatch.setattr(proofs, "_prove", lambda kernel, context: None)
    return request.param


def whole(*shape, limit=9):
    return torch.randint(-limit, limit + 1, shape).float()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def is_switched(program):
    return "switched at run time" in str(tl2triton.compile(program).explain())


def result(program, inputs, shape):
    """What a program leaves in its last parameter, which starts as zeros."""
    args = placed((*inputs, torch.zeros(shape)), DEVICE)
    tl2triton.compile(program)(*args)
    return args[-1].cpu()


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@T.macro
def weighted_relay(X, Y, row, steps, cell, filled, drained):
    """Y[row] = the sum of (k + 1) * X[k], with one group fetching and the other adding."""
    t = T.get_thread_binding()
    total = T.alloc_local((1,), "float32")
    if t < GROUP:
        for k in T.serial(steps):
            T.barrier_wait(drained, (k & 1) ^ 1)
            cell[t] = X[k, t]
            T.barrier_arrive(filled)
    else:
        total[0] = 0
        for k in T.serial(steps):
            T.barrier_wait(filled, k & 1)
            total[0] += cell[t - GROUP] * (k + 1)
            T.barrier_arrive(drained)
        Y[row, t - GROUP] = total[0]


def weighted(x):
    return (x * torch.arange(1, len(x) + 1)[:, None]).sum(0)


# Hand-overs that only some calls, or some blocks, reach.


@pytest.mark.parametrize("wanted", [40, -1])
def test_roles_behind_a_loaded_code(wanted, form):
    """Only blocks whose code has one value do any work; which value that is makes no difference."""

    @T.prim_func
    def chosen(Code: T.Tensor((3,), "int32"), X: T.Tensor((4, GROUP), "float32"), Y: T.Tensor((3, GROUP), "float32")):
        with T.Kernel(3, threads=2 * GROUP) as b:
            cell = T.alloc_shared((GROUP,), "float32")
            filled, drained = T.alloc_barrier(GROUP), T.alloc_barrier(GROUP)
            if Code[b] == wanted:
                weighted_relay(X, Y, b, 4, cell, filled, drained)

    assert is_switched(chosen) == (form == "switched")
    code, x = ints([wanted, 0, wanted]), whole(4, GROUP)
    assert_same(result(chosen, (code, x), (3, GROUP)), weighted(x) * (code == wanted)[:, None])


def test_roles_behind_a_scalar_parameter():
    @T.prim_func
    def large_only(X: T.Tensor((5, GROUP), "float32"), budget: T.int32, Y: T.Tensor((1, GROUP), "float32")):
        with T.Kernel(1, threads=2 * GROUP):
            cell = T.alloc_shared((GROUP,), "float32")
            filled, drained = T.alloc_barrier(GROUP), T.alloc_barrier(GROUP)
            if budget >= 64:
                weighted_relay(X, Y, 0, 5, cell, filled, drained)

    x = whole(5, GROUP)
    assert_same(result(large_only, (x, 100), (1, GROUP))[0], weighted(x))


def test_roles_in_the_last_block_only():
    """Nothing here depends on the call: block 23 always hands over, and the others never do."""

    @T.prim_func
    def closing(X: T.Tensor((3, GROUP), "float32"), Y: T.Tensor((24, GROUP), "float32")):
        with T.Kernel(24, threads=2 * GROUP) as b:
            cell = T.alloc_shared((GROUP,), "float32")
            filled, drained = T.alloc_barrier(GROUP), T.alloc_barrier(GROUP)
            if b == 23:
                weighted_relay(X, Y, b, 3, cell, filled, drained)

    x, want = whole(3, GROUP), torch.zeros(24, GROUP)
    want[23] = weighted(x)
    assert_same(result(closing, (x,), (24, GROUP)), want)


@pytest.mark.parametrize("blocks", [2, 12])
def test_resident_blocks_with_a_job_count_on_the_device(blocks):
    """One block for each multiprocessor takes pairs of jobs in rounds. The ring's phase carries over between jobs."""
    jobs, depth, slots, size = 6, 3, 2, 16
    rounds = math.ceil(jobs / (2 * blocks))

    @T.prim_func
    def chains(
        Count: T.Tensor((1,), "int32"),
        P: T.Tensor((jobs, depth, size, size), "float16"),
        Y: T.Tensor((jobs, size, size), "float32"),
    ):
        with T.Kernel(blocks, threads=2 * GROUP) as me:
            ring = T.alloc_shared((slots, size, size), "float16")
            gram = T.alloc_fragment((size, size), "float32")
            filled, drained = T.alloc_barrier([GROUP] * slots), T.alloc_barrier([GROUP] * slots)
            sent, used = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)
            if T.get_thread_binding() < GROUP:
                for turn in T.serial(2 * rounds):
                    job = (turn // 2 * blocks + me) * 2 + turn % 2
                    if job < Count[0]:
                        for k in T.serial(depth):
                            T.barrier_wait(drained[sent % slots], (sent // slots & 1) ^ 1)
                            T.tma_copy(P[job, k, :, :], ring[sent % slots, :, :], barrier=filled[sent % slots])
                            T.barrier_arrive(filled[sent % slots])
                            sent += 1
            else:
                for turn in T.serial(2 * rounds):
                    job = (turn // 2 * blocks + me) * 2 + turn % 2
                    if job < Count[0]:
                        T.clear(gram)
                        for _ in T.serial(depth):
                            T.barrier_wait(filled[used % slots], used // slots & 1)
                            T.gemm(ring[used % slots, :, :], ring[used % slots, :, :], gram, transpose_B=True)
                            T.barrier_arrive(drained[used % slots])
                            used += 1
                        for i, j in T.Parallel(size, size):
                            Y[job, i, j] = gram[i, j]

    p = whole(jobs, depth, size, size, limit=3)
    want = (p @ p.mT).sum(1)
    want[5:] = 0
    assert_same(result(chains, (ints([5]), p.half()), want.shape), want)


def test_a_rare_step_hands_over_twice(form):
    """Most steps send one row. A step that is marked sends a second one through the same cell."""
    steps, mark = 4, 255

    @T.prim_func
    def escaped(
        Tag: T.Tensor((steps,), "int32"),
        X: T.Tensor((steps, 2, GROUP), "float32"),
        Y: T.Tensor((steps, GROUP), "float32"),
    ):
        with T.Kernel(1, threads=2 * GROUP):
            cell = T.alloc_shared((GROUP,), "float32")
            filled, drained = T.alloc_barrier(GROUP), T.alloc_barrier(GROUP)
            phase, value = T.alloc_var("int32", init=0), T.alloc_local((1,), "float32")
            t = T.get_thread_binding()
            if t < GROUP:
                for k in T.serial(steps):
                    T.barrier_wait(drained, phase ^ 1)
                    cell[t] = X[k, 0, t]
                    T.barrier_arrive(filled)
                    phase = phase ^ 1
                    if Tag[k] == mark:
                        T.barrier_wait(drained, phase ^ 1)
                        cell[t] = X[k, 1, t]
                        T.barrier_arrive(filled)
                        phase = phase ^ 1
            else:
                for k in T.serial(steps):
                    T.barrier_wait(filled, phase)
                    value[0] = cell[t - GROUP]
                    T.barrier_arrive(drained)
                    phase = phase ^ 1
                    if Tag[k] == mark:
                        T.barrier_wait(filled, phase)
                        value[0] -= cell[t - GROUP]
                        T.barrier_arrive(drained)
                        phase = phase ^ 1
                    Y[k, t - GROUP] = value[0]

    assert is_switched(escaped) == (form == "switched")
    tag, x = ints([0, mark, 3, mark]), whole(steps, 2, GROUP)
    assert_same(result(escaped, (tag, x), (steps, GROUP)), x[:, 0] - x[:, 1] * (tag == mark)[:, None])


# Roles whose loops differ in shape.


def test_one_flat_loop_feeds_two_nested_ones():
    """The fetching group counts rows; the adding group counts bundles, and rows within each."""
    bundles, rows, slots = 3, 4, 2

    @T.prim_func
    def bundle(X: T.Tensor((bundles * rows, GROUP), "float32"), Y: T.Tensor((bundles, GROUP), "float32")):
        with T.Kernel(1, threads=2 * GROUP):
            ring = T.alloc_shared((slots, GROUP), "float32")
            filled, drained = T.alloc_barrier([GROUP] * slots), T.alloc_barrier([GROUP] * slots)
            total = T.alloc_local((1,), "float32")
            t = T.get_thread_binding()
            if t < GROUP:
                for n in T.serial(bundles * rows):
                    T.barrier_wait(drained[n % slots], (n // slots & 1) ^ 1)
                    ring[n % slots, t] = X[n, t]
                    T.barrier_arrive(filled[n % slots])
            else:
                for g in T.serial(bundles):
                    total[0] = 0
                    for r in T.serial(rows):
                        m = g * rows + r
                        T.barrier_wait(filled[m % slots], m // slots & 1)
                        total[0] += ring[m % slots, t - GROUP]
                        T.barrier_arrive(drained[m % slots])
                    Y[g, t - GROUP] = total[0]

    x = whole(bundles * rows, GROUP)
    assert_same(result(bundle, (x,), (bundles, GROUP)), x.view(bundles, rows, GROUP).sum(1))


def test_two_consumers_take_alternate_rows():
    """Ping-pong: one group fills both cells in turn, and each of two others goes round half as often."""
    rows = 8

    @T.prim_func
    def deal(X: T.Tensor((rows, GROUP), "float32"), Y: T.Tensor((2, GROUP), "float32")):
        with T.Kernel(1, threads=3 * GROUP):
            cells = T.alloc_shared((2, GROUP), "float32")
            filled, drained = T.alloc_barrier([GROUP] * 2), T.alloc_barrier([GROUP] * 2)
            total = T.alloc_local((1,), "float32")
            t = T.get_thread_binding()
            total[0] = 0
            if t < GROUP:
                for n in T.serial(rows):
                    T.barrier_wait(drained[n % 2], (n // 2 & 1) ^ 1)
                    cells[n % 2, t] = X[n, t]
                    T.barrier_arrive(filled[n % 2])
            elif t < 2 * GROUP:
                for k in T.serial(rows // 2):
                    T.barrier_wait(filled[0], k & 1)
                    total[0] += cells[0, t - GROUP] * (k + 1)
                    T.barrier_arrive(drained[0])
                Y[0, t - GROUP] = total[0]
            else:
                for k in T.serial(rows // 2):
                    T.barrier_wait(filled[1], k & 1)
                    total[0] += cells[1, t - 2 * GROUP] * (k + 1)
                    T.barrier_arrive(drained[1])
                Y[1, t - 2 * GROUP] = total[0]

    x = whole(rows, GROUP)
    assert_same(result(deal, (x,), (2, GROUP)), torch.stack([weighted(x[0::2]), weighted(x[1::2])]))


def test_a_consumer_that_takes_two_rows_a_step():
    pairs, slots = 5, 4

    @T.prim_func
    def products(X: T.Tensor((2 * pairs, GROUP), "float32"), Y: T.Tensor((pairs, GROUP), "float32")):
        with T.Kernel(1, threads=2 * GROUP):
            ring = T.alloc_shared((slots, GROUP), "float32")
            filled, drained = T.alloc_barrier([GROUP] * slots), T.alloc_barrier([GROUP] * slots)
            t = T.get_thread_binding()
            if t < GROUP:
                for n in T.serial(2 * pairs):
                    T.barrier_wait(drained[n % slots], (n // slots & 1) ^ 1)
                    ring[n % slots, t] = X[n, t]
                    T.barrier_arrive(filled[n % slots])
            else:
                for k in T.serial(pairs):
                    first = 2 * k % slots
                    T.barrier_wait(filled[first], 2 * k // slots & 1)
                    T.barrier_wait(filled[first + 1], 2 * k // slots & 1)
                    Y[k, t - GROUP] = ring[first, t - GROUP] * ring[first + 1, t - GROUP]
                    T.barrier_arrive(drained[first])
                    T.barrier_arrive(drained[first + 1])

    x = whole(2 * pairs, GROUP)
    assert_same(result(products, (x,), (pairs, GROUP)), x[0::2] * x[1::2])


WIDTH, BLOCK = 128, 8


@T.macro
def totals_by_block(X, Totals, first, length):
    """One role adds up blocks of rows. The other stores each total: whole blocks in a loop, then the short one."""
    total, staged = T.alloc_fragment((WIDTH,), "float32"), T.alloc_shared((WIDTH,), "float32")
    filled, stored = T.alloc_barrier(128), T.alloc_barrier(128)
    blocks, whole_blocks = T.ceildiv(length, BLOCK), length // BLOCK
    if T.get_thread_binding() < 128:
        T.clear(total)
        for block in T.serial(blocks):
            for row in T.serial(T.min(BLOCK, length - block * BLOCK)):
                for i in T.Parallel(WIDTH):
                    total[i] += X[first + block * BLOCK + row, i]
            T.copy(total, staged)
            T.barrier_arrive(filled)
            T.barrier_wait(stored, block % 2)
    else:
        for block in T.serial(whole_blocks):
            T.barrier_wait(filled, block % 2)
            for i in T.Parallel(WIDTH):
                Totals[block, i] = staged[i]
            T.barrier_arrive(stored)
        if whole_blocks < blocks:
            T.barrier_wait(filled, whole_blocks % 2)
            for i in T.Parallel(WIDTH):
                Totals[whole_blocks, i] = staged[i]
            T.barrier_arrive(stored)


def running_totals(x):
    return torch.stack(list(accumulate(block.sum(0) for block in x.split(BLOCK))))


def test_role_that_takes_the_last_short_block_outside_its_loop():
    """One role loops ceil(n / 8) times, the other n // 8 times and then perhaps once."""
    rows, blocks = T.dynamic("rows"), T.dynamic("blocks")

    @T.prim_func
    def scan(X: T.Tensor((rows, WIDTH), "float32"), Totals: T.Tensor((blocks, WIDTH), "float32")):
        with T.Kernel(1, threads=256):
            totals_by_block(X, Totals, 0, rows)

    for length in (26, 24, 5):
        x = whole(length, WIDTH)
        assert_same(result(scan, (x,), (math.ceil(length / BLOCK), WIDTH)), running_totals(x))


def test_such_a_role_when_the_length_is_read_from_a_tensor(form):
    @T.prim_func
    def scan(X: T.Tensor((32, WIDTH), "float32"), Bounds: T.Tensor((2,), "int32"), Y: T.Tensor((3, WIDTH), "float32")):
        with T.Kernel(1, threads=256):
            totals_by_block(X, Y, Bounds[0], Bounds[1] - Bounds[0])

    assert is_switched(scan) == (form == "switched")
    for first, end in ((3, 21), (8, 32)):
        x = whole(32, WIDTH)
        assert_same(result(scan, (x, ints([first, end])), (3, WIDTH)), running_totals(x[first:end]))


# Roles that no fixed order serves.


def test_a_for_loop_answers_a_while_loop():
    @T.prim_func
    def main(n: T.int32, Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=64):
            t, box = T.get_thread_binding(), T.alloc_shared((32,), "float32")
            asked, answered, turn = T.alloc_barrier(32), T.alloc_barrier(32), T.alloc_var("int32")
            if t < 32:
                for k in T.serial(n):
                    T.barrier_wait(asked, k)
                    box[t] = box[t] * 2 + t
                    T.barrier_arrive(answered)
            else:
                while turn < n:
                    box[t - 32] = Y[t - 32] + 1
                    T.barrier_arrive(asked)
                    T.barrier_wait(answered, turn)
                    Y[t - 32] = box[t - 32]
                    turn += 1

    assert_same(result(main, (3,), (32,)), 14 + 7 * torch.arange(32.0))


def test_jobs_come_from_a_queue_through_a_mailbox():
    @T.prim_func
    def main(Next: T.Tensor((1,), "int32"), X: T.Tensor((5, 16, 16), "float16"), Y: T.Tensor((5, 16, 16), "float32")):
        with T.Kernel(2, threads=2 * GROUP):
            t, job, phase = T.get_thread_binding(), T.alloc_var("int32"), T.alloc_var("int32")
            mailbox, tile = T.alloc_shared((1,), "int32"), T.alloc_shared((16, 16), "float16")
            square = T.alloc_fragment((16, 16), "float32")
            posted, done = T.alloc_barrier(1), T.alloc_barrier(GROUP)
            if t == GROUP:
                while job < 5:
                    T.barrier_wait(done, phase ^ 1)
                    job = T.atomic_add(Next[0], 1, return_prev=True)
                    mailbox[0] = job
                    T.barrier_arrive(posted)
                    phase ^= 1
            elif t < GROUP:
                for k in T.serial(100):
                    T.barrier_wait(posted, k & 1)
                    taken = mailbox[0]
                    if taken >= 5:
                        break
                    T.copy(X[taken, :, :], tile)
                    T.gemm(tile, tile, square, clear_accum=True)
                    T.copy(square, Y[taken, :, :])
                    T.barrier_arrive(done)

    x = whole(5, 16, 16, limit=3)
    assert_same(result(main, (ints([0]), x.half()), x.shape), x @ x)


def test_a_tensor_says_which_warp_takes_which_role():
    @T.prim_func
    def main(Role: T.Tensor((2,), "int32"), X: T.Tensor((4, 32), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=64):
            t, cell = T.get_thread_binding(), T.alloc_shared((32,), "float32")
            filled, drained = T.alloc_barrier(32), T.alloc_barrier(32)
            for k in T.serial(4):
                if Role[t // 32] == 7:
                    T.barrier_wait(filled, k & 1)
                    Y[t % 32] += cell[31 - t % 32] * (k + 1)
                    T.barrier_arrive(drained)
                else:
                    T.barrier_wait(drained, (k & 1) ^ 1)
                    cell[t % 32] = X[k, t % 32]
                    T.barrier_arrive(filled)

    x = whole(4, 32)
    for roles in ([7, 0], [0, 7]):
        assert_same(result(main, (ints(roles), x), (32,)), weighted(x).flip(0))


def test_each_warp_hands_on_to_the_one_before_it():
    @T.prim_func
    def main(X: T.Tensor((GROUP,), "float32"), Y: T.Tensor((GROUP,), "float32")):
        with T.Kernel(1, threads=GROUP):
            t, sums = T.get_thread_binding(), T.alloc_shared((GROUP + 32,), "float32")
            ready = T.alloc_barrier([32] * 4)
            T.clear(sums)
            T.sync_threads()
            if t < 96:
                T.barrier_wait(ready[t // 32 + 1], 0)
            sums[t] = sums[t + 32] + X[t]
            T.barrier_arrive(ready[t // 32])
            T.sync_threads()
            T.copy(sums[:GROUP], Y)

    x = whole(GROUP)
    assert_same(result(main, (x,), x.shape), x.view(4, 32).flip(0).cumsum(0).flip(0).flatten())


def test_a_role_runs_a_trip_behind_in_a_common_loop():
    @T.prim_func
    def main(X: T.Tensor((6, GROUP), "float32"), Y: T.Tensor((5, GROUP), "float32")):
        with T.Kernel(1, threads=2 * GROUP):
            rows, filled = T.alloc_shared((6, GROUP), "float32"), T.alloc_barrier([GROUP] * 6)
            for k in T.serial(6):
                with T.ws(0):
                    if k < 5:
                        T.barrier_wait(filled[k + 1], 0)
                        for i in T.Parallel(GROUP):
                            Y[k, i] = rows[k + 1, i] - rows[k, i]
                with T.ws(1):
                    T.copy(X[k, :], rows[k, :])
                    T.barrier_arrive(filled[k])

    x = whole(6, GROUP)
    assert_same(result(main, (x,), (5, GROUP)), x.diff(dim=0))


def test_a_role_polls_a_flag():
    @T.prim_func
    def main(X: T.Tensor((32,), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=64):
            t, seen = T.get_thread_binding(), T.alloc_var("int32")
            cell, count = T.alloc_shared((32,), "float32"), T.alloc_shared((1,), "int32")
            T.clear(count)
            T.sync_threads()
            if t < 32:
                while seen < 32:
                    seen = T.atomic_load(count[0], memory_order="acquire")
                Y[t] = cell[31 - t]
            else:
                cell[t - 32] = X[t - 32]
                T.atomic_add(count[0], 1, memory_order="release")

    x = whole(32)
    assert_same(result(main, (x,), x.shape), x.flip(0))


def test_named_barriers_with_a_number_that_changes():
    @T.prim_func
    def main(X: T.Tensor((5, 32), "float32"), n: T.int32, Y: T.Tensor((5, 32), "float32")):
        with T.Kernel(1, threads=64):
            t, box = T.get_thread_binding(), T.alloc_shared((2, 32), "float32")
            if t < 32:
                for k in T.serial(n):
                    T.sync_threads(1 + k % 2, 64)
                    Y[k, t] = box[k % 2, 31 - t]
                    if k + 2 < n:
                        T.named_barrier_arrive(3 + k % 2, 64)
            else:
                for k in T.serial(n):
                    if k >= 2:
                        T.sync_threads(3 + k % 2, 64)
                    box[k % 2, t - 32] = X[k, t - 32]
                    T.named_barrier_arrive(1 + k % 2, 64)

    x = whole(5, 32)
    assert_same(result(main, (x, 5), x.shape), x.flip(1))
