"""The sanitizer warns of a loaded index outside its tensor, and of the source of a NaN, and of nothing sound."""

import linecache
import re
import warnings

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE
from tl2triton import SanitizerWarning, reference

n = T.dynamic("n")


def warned(program, *args):
    """The source text of each line that a warning names, and the warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reference.sanitize(tl2triton.compile(program).program, args)
    messages = [str(item.message) for item in caught if item.category is SanitizerWarning]
    places = (re.match(r"(.*?):(\d+): ", message) for message in messages)
    return {linecache.getline(at[1], int(at[2])).strip(): text for at, text in zip(places, messages, strict=True)}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@T.prim_func
def every_access(Ids: T.Tensor((n,), "int32"), X: T.Tensor((10, 4), "float32"), Y: T.Tensor((3, 10), "float32")):
    with T.Kernel(T.ceildiv(n, 4), threads=32) as b:
        ids, got = T.alloc_shared((4,), "int32"), T.alloc_fragment((4,), "float32")
        T.copy(Ids[b * 4], ids)
        for i in T.Parallel(4):
            at = ids[i] - 1
            got[i] = X[at, 0]
            Y[0, at] = 1
            T.atomic_add(Y[1, at], got[i])
        for k in T.serial(4):
            T.copy(X[ids[k] - 1, :], got)


@pytest.mark.parametrize("bad", [0, 11, 731, -5])
def test_each_kind_of_access_is_reported_with_its_value(bad):
    found = warned(every_access, ints(1, 2, 3, 4, bad, 10), torch.ones(10, 4), torch.zeros(3, 10))
    outcomes = {
        "got[i] = X[at, 0]": f"X[{bad - 1}, 0], where the shape is (10, 4)",
        "Y[0, at] = 1": "the write is dropped",
        "T.atomic_add(Y[1, at], got[i])": "the update is dropped",
        "T.copy(X[ids[k] - 1, :], got)": "the read gives 0",
    }
    assert found.keys() == outcomes.keys()
    assert all(outcomes[line] in text and f"the value {bad}\n" in text for line, text in found.items())


def test_the_padding_of_a_tile_of_indices_is_not_reported():
    assert not warned(every_access, ints(1, 2, 3, 4, 9, 10), torch.ones(10, 4), torch.zeros(3, 10))


@T.prim_func
def runs(Starts: T.Tensor((3,), "int32"), Pages: T.Tensor((3,), "int32"), X: T.Tensor((20,), "float32")):
    with T.Kernel(3, 4, threads=32) as (row, part):
        tile, total = T.alloc_fragment((8,), "float32"), T.alloc_var("float32")
        start = Starts[row]
        T.copy(X[start + part * 8 - 2], tile)
        T.copy(X[Pages[row] * 5], tile)
        for k in T.serial(start):
            total += X[k]


@pytest.mark.parametrize(
    ("starts", "pages", "lines"),
    [
        ((0, 17, 20), (0, 1, 3), []),
        ((0, 17, 20), (0, 4, 3), ["T.copy(X[Pages[row] * 5], tile)"]),
        ((0, 17, 20), (0, -1, 3), ["T.copy(X[Pages[row] * 5], tile)"]),
        ((0, 99, 20), (0, 1, 3), ["T.copy(X[start + part * 8 - 2], tile)", "total += X[k]"]),
    ],
)
def test_a_tile_may_hang_over_the_edge_but_must_start_inside(starts, pages, lines):
    assert list(warned(runs, ints(*starts), ints(*pages), torch.ones(20))) == lines


def test_an_index_may_come_from_an_atomic_a_scan_or_a_float():
    @T.prim_func
    def derived(Count: T.Tensor((1,), "int32"), X: T.Tensor((4,), "float32"), Y: T.Tensor((3, 8), "int32")):
        with T.Kernel(1, threads=32):
            ends = T.alloc_fragment((4,), "int32")
            T.copy(X, ends)
            T.cumsum(ends)
            for i in T.Parallel(4):
                slot = T.atomic_add(Count[0], 1, return_prev=True)
                Y[0, slot] = 1
                Y[1, ends[i]] = 1
                Y[2, T.cast(X[i] * 3, "int32")] = 1

    assert not warned(derived, ints(4), torch.ones(4), torch.zeros(3, 8).int())
    assert len(warned(derived, ints(5), torch.full((4,), 3.0), torch.zeros(3, 8).int())) == 3


def test_a_guard_or_a_safe_value_shows_that_it_is_meant():
    @T.prim_func
    def meant(Ids: T.Tensor((2,), "int32"), X: T.Tensor((4,), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=32):
            T.annotate_safe_value({X: -1})
            for i in T.Parallel(2):
                Y[i] = X[Ids[i]] + T.if_then_else(Ids[i] >= 0, Y[Ids[i]], 0)

    assert not warned(meant, ints(-1, 3), torch.ones(4), torch.zeros(4))


@T.prim_func
def attend(S: T.Tensor((n, 16), "float32"), V: T.Tensor((16, 16), "float16"), Out: T.Tensor((n, 16), "float16")):
    with T.Kernel(T.ceildiv(n, 16), threads=32) as b:
        s, acc = T.alloc_fragment((16, 16), "float32"), T.alloc_fragment((16, 16), "float32")
        top, p = T.alloc_fragment((16,), "float32"), T.alloc_shared((16, 16), "float16")
        for i, j in T.Parallel(16, 16):
            s[i, j] = T.log(S[b * 16 + i, j]) * 2
        T.reduce_max(s, top, dim=1)
        for i, j in T.Parallel(16, 16):
            shifted = s[i, j] - top[i]
            p[i, j] = T.if_then_else(j < 15, T.exp(shifted), 0)
        v = T.alloc_shared((16, 16), "float16")
        T.copy(V, v)
        T.gemm(p, v, acc, clear_accum=True)
        T.copy(acc, Out[b * 16, 0])


def attended(scores=(), values=()):
    s, v = torch.ones(20, 16), torch.ones(16, 16).half()
    for tensor, changes in ((s, scores), (v, values)):
        for place, value in changes:
            tensor[place] = value
    return warned(attend, s, v, torch.full((20, 16), torch.nan).half())


def test_nans_in_padding_or_behind_a_mask_are_not_reported():
    assert not attended()
    assert not attended([((3, 15), -1)])


def test_the_nan_that_is_named_is_the_first_to_reach_the_result():
    ((line, text),) = attended([((3, 15), -1), (18, 0)]).items()
    assert line == "shifted = s[i, j] - top[i]"
    assert "from -inf and -inf" in text and "block (1, 0, 0)" in text and "16 elements" in text and "Out[18, 0]" in text
    assert list(attended([((3, 2), -1), (18, 0)])) == ["s[i, j] = T.log(S[b * 16 + i, j]) * 2"]
    assert list(attended(values=[((15, 0), torch.inf)])) == ["T.gemm(p, v, acc, clear_accum=True)"]


def test_a_nan_that_was_given_is_not_blamed_on_a_line():
    assert not attended([((3, 2), torch.nan)])
    assert list(attended([((3, 2), torch.nan), (18, 0)])) == ["shifted = s[i, j] - top[i]"]


def test_a_nan_is_followed_through_threads_kernels_and_an_update_in_place():
    @T.prim_func
    def stages(X: T.Tensor((32,), "float32"), Y: T.Tensor((1,), "float32")):
        between = T.alloc_global((32,), "float32")
        with T.Kernel(1, threads=32):
            tx, own = T.get_thread_binding(), T.alloc_var("float32")
            X[tx] = X[tx] - 1
            own = T.sqrt(X[tx])
            between[tx] = T.shfl_xor(own, 1)
        with T.Kernel(32, threads=1) as b:
            T.atomic_add(Y[0], between[b])

    x, y = torch.arange(32.0), torch.zeros(1)
    assert list(warned(stages, x, y)) == ["own = T.sqrt(X[tx])"]
    assert torch.equal(x, torch.arange(32.0) - 1) and y.isnan()


def test_a_checked_call_prints_once_and_also_when_it_fails(capfd):
    @tl2triton.kernel(out_idx=[1])
    def root(X: T.Tensor((1,), "float32"), Y: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=1):
            T.print(X[0], "x")
            T.device_assert(X[0] < 5)
            Y[0] = T.sqrt(X[0])

    with pytest.warns(SanitizerWarning, match="first NaN of Y"):
        assert root.sanitize(torch.tensor([-1.0])).isnan()
    with pytest.raises(tl2triton.SanitizerError):
        root.sanitize(torch.tensor([7.0], device=DEVICE))
    assert capfd.readouterr().out == "block (0, 0, 0): x = -1\nblock (0, 0, 0): x = 7\n"
