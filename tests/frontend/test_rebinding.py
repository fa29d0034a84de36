"""Python names under run-time control flow give TileLang's result, with a word where that is not Python's."""

import warnings

import pytest

import tl2triton.language as T
from tests.tracing import counting, execute, fails, program, run, zeros


def warned(*tensors):
    """A decorator for a body that must get one warning, at its line that ends in `# here`."""

    def attempt(body):
        with pytest.warns(UserWarning, match="T.alloc_var") as caught:
            program(body, *tensors)
        with open(__file__) as file:
            lines = file.read().splitlines()
        assert [lines[item.lineno - 1].endswith("# here") for item in caught] == [True]

    return attempt


def test_a_constant_cannot_replace_a_run_time_value():
    @fails("`level` has a run-time value", zeros(4))
    def _(X):
        for i in T.serial(4):
            level = X[i]
            if level > 1:
                level = 1.0
            X[i] = level  # here

    @fails("`level` has a run-time value", zeros(4))
    def _(X):
        level = X[0]
        if level > 1:
            level = 1
        else:
            X[1] = level  # here

    @fails("`level` has a run-time value", zeros(4))
    def _(X):
        level = X[0]
        for _k in range(X[1]):
            level = T.int32(0)
        level += 1  # here

    @T.macro
    def capped(level):
        if level > 1:
            level = 1
        return level  # here

    @fails("`level` has a run-time value", zeros(4))
    def _(X):
        X[0] = capped(X[0])


def test_a_name_that_is_stepped_in_a_run_time_loop_gets_a_warning():
    @warned(zeros(8))
    def _(X):
        offset = 0
        for k in range(4):
            X[offset] = k
            offset += 2  # here

    @warned(zeros(8))
    def _(X):
        offset = X[0]
        while X[offset] > 0:
            offset = offset + 1  # here

    @warned(zeros(8))
    def _(X):
        tiles = T.alloc_shared((8,), "int32"), T.alloc_shared((8,), "int32")
        for _k in T.Pipelined(4):
            T.copy(X, tiles[0])
            tiles = tiles[::-1]  # here

    @warned(zeros(8))
    def _(X):
        count = 0

        def following():
            nonlocal count
            count += 1  # here
            return count

        for k in range(4):
            X[k] = following()


def test_a_constant_that_is_chosen_by_a_run_time_branch_gets_a_warning():
    @warned(zeros(2))
    def _(X):
        scale = 1
        if X[0] > 0:
            scale = 2  # here
        X[1] = scale

    @warned(zeros(2))
    def _(X):
        if X[0] > 0:  # noqa: SIM108
            scale = 1
        else:
            scale = 2  # here
        X[1] = scale


def test_ordinary_rebinding_gets_no_word():
    def body(X):
        width, total = 2, 0
        for step in [1, 2]:
            total += step
        for k in range(2):
            at = k
            at += width
            width = 2
            if X[at] > 0:
                scale = 2
                X[0] += scale
            else:
                scale = 3
                X[0] += scale
        if X[0] > 0:
            total = 7
            X[1] = sum(total for total in (1, 2)) + total
        total = 5
        for k in range(2):
            at = 4
            X[at + k] = total

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        built = program(body, out := counting(6))
    execute(built, out)
    assert out.tolist() == [4, 10, 2, 3, 5, 5]


def test_a_variable_is_passed_on_by_value_through_containers_and_plain_functions():
    def same(value):
        return value

    @run(out := zeros(5))
    def _(Y):
        a, b = T.alloc_var("int32", 1), T.alloc_var("int32", 2)
        first, second = same(a), [a, b][1]
        for each in [a, b]:
            each += 10
        Y[0], Y[1] = a, b
        a, b = 5, 6
        Y[2], Y[3] = first, second
        row = [T.alloc_var("int32") for _ in range(2)]
        own = row[1]
        own = 9  # noqa: F841
        Y[4] = row[1]

    assert out.tolist() == [1, 2, 1, 2, 9]


def test_an_augmented_assignment_leaves_the_callers_list():
    @T.macro
    def longer(shape):
        shape += [1]
        return shape

    @run(out := zeros(2))
    def _(Y):
        shape = [4]
        Y[0] = len(longer(shape))
        Y[1] = len(shape)

    assert out.tolist() == [2, 1]


def test_a_macro_keeps_the_closure_that_it_was_defined_with():
    steps = []
    for digit in (1, 2, 3):

        @T.macro
        def append(Y):
            Y[0] = Y[0] * 10 + digit  # noqa: B023

        steps.append(append)

    @run(out := zeros(1))
    def _(Y):
        for step in steps:
            step(Y)

    assert out.item() == 123


def test_membership_of_a_run_time_value_and_matching_of_a_constant():
    @run(out := counting(4))
    def _(Y):
        for i in T.Parallel(4):
            match Y.dtype:
                case T.int32:
                    Y[i] = 1 if Y[i] in {1: "a", 3: "b"} else 0

    assert out.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("least", [2, "2% {of} '\\n\"\n"])
def test_an_assertion_gives_its_formatted_message(least):
    @T.prim_func
    def fill(Y: T.Tensor((1,), "int32"), count: T.int32):
        assert count >= 2, f"pad the batch to {least} rows"
        assert count < 9, f"{count:d} is too many"
        with T.Kernel(1):
            Y[0] = count

    for count, message in ((0, f"pad the batch to {least} rows"), (9, "count < 9")):
        with pytest.raises(ValueError) as caught:
            execute(fill, zeros(1), count)
        assert message in str(caught.value)
