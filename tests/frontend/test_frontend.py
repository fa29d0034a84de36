"""What Python's own constructs mean inside a kernel."""

import functools
import linecache
import sys
import threading

import pytest
import torch

import tl2triton.language as T
from tests.tracing import counting, execute, fails, ints, program, run, zeros
from tl2triton import CompileError, UnsupportedError, limits


@pytest.mark.filterwarnings("ignore:.*is rebound in a run-time")
def test_a_constant_is_rebound_and_a_variable_is_stored():
    @run(out := zeros(4))
    def _(Y):
        plain, held = 0, T.alloc_var("int32")
        for _k in range(4):
            plain += 1
            held += 1
        chosen = 1
        if Y[3] > 0:
            chosen = 2
        Y[0], Y[1], Y[2] = plain, held, chosen

    assert out.tolist() == [1, 4, 2, 0]


def test_a_name_keeps_the_value_that_it_was_given():
    @run(data := ints(1, 2, 0, 0))
    def _(X):
        first, variable = X[0], T.alloc_var("int32", 7)
        copied = variable
        X[0], X[1] = X[1], X[0]
        variable = 9
        X[2], X[3] = first, copied * 10 + variable

    assert data.tolist() == [2, 1, 1, 79]


def test_a_variable_is_reset_in_a_loop_only_by_its_initial_value():
    @run(out := zeros(2))
    def _(Y):
        for _k in range(3):
            kept, reset = T.alloc_var("int32"), T.alloc_var("int32", init=10)
            kept += 1
            reset += 1
            Y[0], Y[1] = kept, reset

    assert out.tolist() == [3, 11]


def test_a_loop_target_replaces_a_variable_of_the_same_name():
    @run(out := zeros(3))
    def _(Y):
        i = T.alloc_var("int32", 5)
        for i in range(3):
            Y[i] = i

    assert out.tolist() == [0, 1, 2]


def test_python_iterables_unroll_and_range_does_not():
    def body(Y):
        for position, value in enumerate([3, 5]):
            Y[position] = value + sum(n for n in range(3))
        for k in range(7, 1, -3):
            Y[2] = Y[2] * 10 + k

    run(out := zeros(3))(body)
    assert out.tolist() == [6, 8, 74]
    assert str(program(body, out)).count("for k") == 1


def test_while_break_and_continue():
    @run(out := zeros(2))
    def _(Y):
        n = T.alloc_var("int32")
        while n < 100:
            n += 1
            if n % 2 == 0:
                continue
            if n > 6:
                break
            Y[0] += n
        for k in T.unroll(8):
            if k == 3:
                T.loop_break()
            Y[1] += 1

    assert out.tolist() == [9, 3]


def test_a_variable_as_a_bound_is_read_each_iteration():
    @run(out := zeros(1))
    def _(Y):
        bound = T.alloc_var("int32", 6)
        for _k in T.serial(bound):
            bound -= 1
            Y[0] += 1

    assert out.item() == 3


@pytest.mark.parametrize(
    ("start", "stop", "step"), [(2**31 - 2, 2**31 + 2, 1), (2**31 + 2, 5, 1), (5, 2**32 - 1, 2**30)]
)
def test_a_loop_over_uint32_runs_past_int32(start, stop, step):
    @run(torch.tensor([start, stop], dtype=torch.uint32), out := zeros(3, dtype=torch.int64))
    def _(Bounds, Y):
        for k in T.serial(Bounds[0], Bounds[1], step):
            Y[0] += 1
            Y[1] += k
        for k in T.serial(Bounds[1]):
            if k == 3:
                break
            Y[2] += 1

    assert out.tolist() == [len(range(start, stop, step)), sum(range(start, stop, step)), 3]


@pytest.mark.parametrize(
    ("start", "stop", "step"),
    [
        (3, 9, 2),
        (9, 3, -2),
        (9, 3, 1),
        (2**63 - 2, 2**63 + 2, 1),
        (2**63 + 2, 2**63 - 3, -2),
        (2**63 + 2, 5, 1),
        (5, 2**64 - 1, 2**62),
        (2**64 - 4, 2**64 - 1, 2),
    ],
)
def test_a_loop_over_uint64_runs_past_int64(start, stop, step):
    @run(torch.tensor([start, stop], dtype=torch.uint64), torch.tensor([step]), out := zeros(6, dtype=torch.int64))
    def _(Bounds, Step, Y):
        for k in T.serial(Bounds[0], Bounds[1], step):
            Y[0] += 1
            Y[1] += k % 7
        for k in T.serial(Bounds[0], Bounds[1], Step[0]):
            Y[2] += 1
            Y[3] += k >> 60
        for k in T.serial(Bounds[1]):
            if k == 3:
                break
            Y[4] += 1
        for k in T.serial(0, Bounds[1], 2**62):
            Y[5] += k >> 62

    steps = range(start, stop, step)
    each = [len(steps), sum(k % 7 for k in steps), len(steps), sum(k >> 60 for k in steps)]
    assert out.tolist() == [*each, 3, sum(k >> 62 for k in range(0, stop, 2**62))]


def test_conditions_mix_constants_and_run_time_values():
    @run(counting(6), out := zeros(6))
    def _(X, Y):
        nothing = None
        for i in T.Parallel(6):
            if nothing is not None and nothing.missing:
                Y[i] = -1
            elif 1 < X[i] <= 3 or not X[i]:
                Y[i] = 10 if X[i] in (0, 3) else 20

    assert out.tolist() == [10, 0, 20, 10, 0, 0]


def test_only_the_chosen_arm_has_its_effect():
    @run(counts := zeros(3), out := zeros(4), threads=4)
    def _(N, Y):
        t = T.get_thread_binding()
        Y[t] = T.if_then_else(t == 0, T.atomic_add(N[0], 1, return_prev=True), 5)
        Y[t] += T.atomic_add(N[1], 1, return_prev=True) * 0 if t < 3 else 1
        if t > 1 and T.atomic_add(N[2], 1, return_prev=True) >= 0:
            Y[t] += 10

    assert (counts.tolist(), out.tolist()) == ([1, 3, 2], [0, 5, 15, 16])


def test_macros_take_values_or_references_and_return_tuples():
    @T.macro
    def bump(target: T.Ref, step):
        step += 1
        target += step
        return step, target * 2

    @run(out := ints(1, 0, 0, 0))
    def _(Y):
        step = T.alloc_var("int32", 4)
        Y[1], Y[2] = bump(Y[0], step)
        bump(step, 0)
        Y[3] = step

    assert out.tolist() == [6, 5, 12, 5]


def test_a_negative_index_wraps_only_where_that_is_provable():
    @run(ints(1, 2, 3), out := zeros(4))
    def _(X, Y):
        Y[3] = X[-1]
        for k in range(3):
            Y[k] = X[k - 1] * 10 + X[-1 - k]

    assert out.tolist() == [3, 12, 21, 3]


def test_a_run_time_return_ends_the_block():
    @T.prim_func
    def early(Y: T.Tensor((4,), "int32")):
        with T.Kernel(4, threads=1) as (block,):
            if block % 2:
                return
            Y[block] = 1

    execute(early, out := zeros(4))
    assert out.tolist() == [1, 0, 1, 0]


def test_kernels_in_host_loops_and_branches():
    @T.prim_func
    def steps(Y: T.Tensor((1,), "int32"), n: T.int32):
        assert n >= 0, "n is negative"
        for k in range(2):
            with T.Kernel(1, threads=1):
                Y[0] = Y[0] * 10 + k + 1
        if n > 3:
            with T.Kernel(1, threads=1):
                Y[0] += n * 100

    for n, expected in ((3, 12), (4, 412)):
        execute(steps, out := zeros(1), n)
        assert out.item() == expected
    with pytest.raises(ValueError, match="n is negative"):
        execute(steps, out, -1)


def test_a_thread_binding_may_be_assigned():
    @run(out := zeros(2, 4), threads=(4, 2))
    def _(Y):
        y = T.thread_binding(0, 2, thread="threadIdx.y")
        if y == 1:
            x = T.thread_binding(3, thread="threadIdx.x")
            Y[y, x] = x + 1
        else:
            Y[0, 0] = 9

    assert out.tolist() == [[9, 0, 0, 0], [1, 2, 3, 0]]


def test_the_frames_of_tvm_script():
    @run(out := zeros(3))
    def _(Y):
        with T.While(Y[2] < 2):
            with T.If(Y[2] == 0):
                with T.Then():
                    T.buffer_store(Y, 5, [0])
                with T.Else():
                    six = T.int32()
                    T.let(six, Y[2] * 6)
                    Y[1] = six
            Y[2] += 1

    assert out.tolist() == [5, 6, 2]


def test_methods_of_a_meta_class_may_branch():
    @T.meta_class
    class Counter:
        def __init__(self):
            self.count = T.alloc_var("int32")

        def add_if(self, condition):
            if condition:
                self.count[0] += 1

    @run(counting(5), out := zeros(1))
    def _(X, Y):
        counter = Counter()
        for k in range(5):
            counter.add_if(X[k] > 1)
        Y[0] = counter.count

    assert out.item() == 3


def test_mistakes_are_reported_at_their_line():
    @fails("`inner` is used outside", zeros(2))
    def _(Y):
        for k in range(2):
            inner = Y[k]
        Y[0] = inner  # here

    @fails("has 1 dimension", zeros(2))
    def _(Y):
        Y[0, 0] = 1  # here

    @fails("known only at run time", zeros(2))
    def _(Y):
        Y[0] = max(Y[0], Y[1])  # here

    @fails("a comprehension cannot collect", zeros(2))
    def _(Y):
        [T.atomic_add(Y[i], 1) for i in T.serial(2)]
        Y[0] = sum(1 for _ in T.unroll(4))  # here

    @fails("between integers", zeros(2))
    def _(Y):
        Y[0] = Y[0] / Y[1]  # here

    @fails("division by zero", zeros(2))
    def _(Y):
        Y[0] = Y[0] // 0  # here

    @fails("did you mean T.reduce_sum", zeros(2))
    def _(Y):
        T.reduce_sun(Y, Y)  # here

    @fails("expected a sequence", zeros(2))
    def _(Y):
        for value in Y[0:2]:  # here
            Y[0] = value

    @fails("no order", zeros(2))
    def _(Y):
        for _i in T.Parallel(2):
            break  # here

    @fails("nothing in this loop", zeros(2))
    def _(Y):
        k = Y[0]
        while k < 3:  # here
            k += 1

    @fails("its loop is unrolled", zeros(2), error=UnsupportedError)
    def _(Y):
        for k in [0, 1]:
            if Y[k] > 0:
                break  # here


def test_a_plain_function_may_loop_but_not_leave_early():
    def count(Y, leave):
        for k in T.serial(3):  # here
            Y[k] = k
            if leave:
                break

    @run(out := zeros(3))
    def _(Y):
        count(Y, False)

    @fails("leaves this run-time loop early", out, error=UnsupportedError)
    def _(Y):
        count(Y, True)

    assert out.tolist() == [0, 1, 2]


def test_an_error_in_a_macro_shows_the_call():
    @T.macro
    def inner(Y):
        Y[0.5] = 1

    def outer(Y):
        inner(Y)

    with pytest.raises(CompileError, match=r"Y\[0.5\] = 1\n  called from .*test_frontend.py:\d+: inner\(Y\)"):
        program(outer, zeros(2))


@pytest.mark.parametrize(
    "mistake", [lambda: T.Tensor((3,), "float33"), lambda: T.Tensor((2.5,), "int8"), lambda: T.dynamic("n") / 2]
)
def test_an_error_in_an_annotation_has_its_line(mistake):
    with pytest.raises(CompileError, match=r"test_frontend.py:\d+: .*\n.*float33"):
        mistake()


def test_keywords_are_tilelangs_and_no_others():
    def fill(Y: T.Tensor((1,), "int32", scope="global")):
        with T.Kernel(1):
            Y[0] = T.macro(func=seven)()

    def seven():
        return 7

    execute(T.prim_func(func=fill), out := zeros(1))
    assert out.item() == 7
    with pytest.raises(CompileError, match="no argument named stride"):
        T.Tensor((4,), "int32", stride=(2,))


def test_runaway_programs_are_refused(monkeypatch):
    @T.macro
    def forever(Y):
        forever(Y)  # here

    fails("nested more than", zeros(1))(forever.__wrapped__)
    monkeypatch.setattr(limits, "MAX_STATEMENTS", 100)

    @fails("more than 100 statements", zeros(1))
    def _(Y):
        k = 0
        while k >= 0:  # here
            k += 1

    @fails("more than 1,048,576 elements")
    def _():
        T.alloc_shared((4096, 4096), "float16")  # here


CELL = """\
from __future__ import annotations
def make(größe, kind):
\t@T.prim_func
\tdef füllen(Y: T.Tensor((größe,), kind)):
\t\twith T.Kernel(1):
\t\t\tT.fill(Y, 3)
\treturn füllen
"""


@pytest.mark.parametrize("place", ["file", "cell"])
def test_odd_sources_and_notebook_cells(place, tmp_path, monkeypatch):
    name = str(tmp_path / "kernel.py") if place == "file" else "<ipython-input-1-abc>"
    if place == "file":
        (tmp_path / "kernel.py").write_bytes(CELL.replace("\n", "\r\n").encode("utf-8-sig"))
    else:
        monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(keepends=True), name))
    exec(compile(CELL, name, "exec"), scope := {"T": T})
    execute(scope["make"](3, "int32"), out := zeros(3))
    assert out.tolist() == [3, 3, 3]


def test_a_function_without_source_says_so():
    exec(CELL, scope := {"T": T})
    with pytest.raises(CompileError, match="cannot find the source of füllen"):
        scope["make"](3, "int32")


def test_threads_build_at_once(request):
    def build(n):
        def body(Y):
            for k in list(range(40)):
                Y[0] += n * k

        return str(program(body, torch.zeros(1)))

    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    found = {}
    workers = [threading.Thread(target=lambda n=n: found.update({n: build(n)})) for n in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, workers))
    assert found == {n: build(n) for n in range(4)}
