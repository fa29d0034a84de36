"""No annotation is dropped in silence: each is obeyed, refused, or listed by `explain()` as ignored."""

import inspect
import math
import warnings

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import assert_same
from tests.tracing import counting, execute, fails, ints, program, run, zeros
from tl2triton import UnsupportedError
from tl2triton.ir import visit
from tl2triton.ir.stmt import Arrive, Atomic
from tl2triton.language.annotating import IGNORED, REFUSED

f32 = torch.float32


def statements(body, kind, *tensors):
    return [stmt for stmt in visit.walk(program(body, *tensors).program.kernels[0].body) if isinstance(stmt, kind)]


def test_no_key_is_both_ignored_and_refused():
    assert not IGNORED.keys() & REFUSED.keys()


def calls(X, given):
    """A call of each operation that takes annotations."""
    a, c, row = (
        T.alloc_shared((16, 16), "float16"),
        T.alloc_fragment((16, 16), "float32"),
        T.alloc_fragment(16, "int32"),
    )
    four, total = T.alloc_shared((4, 16), "float32"), T.alloc_reducer(16, "float32")
    image, bar = T.view(X, (1, 4, 4, 16)), T.alloc_barrier(1)
    sparse = T.alloc_shared((16, 8), "float16"), T.alloc_shared((16, 1), "int16"), a, c
    arguments = {
        "copy copy_cluster async_copy tma_copy transpose atomic_add atomic_max atomic_min": (X, X),
        "serial Serial unroll Unroll vectorized Vectorized parallel Parallel Pipelined": (4,),
        "gemm gemm_v1 gemm_v2 wgmma_gemm wgmma_mma tcgen05_gemm": (a, a, c),
        "gemm_sp gemm_sp_v2 wgmma_gemm_sp": sparse,
        "reduce_sum reduce_max reduce_min reduce_absmax reduce_abssum reduce_bitand reduce_bitor reduce_bitxor": (
            c,
            row,
        ),
        "reduce": (c, row, "sum"),
        "clear cumsum cummax": (c,),
        "fill": (c, 1),
        "finalize_reducer": (total,),
        "im2col c2d_im2col": (image, c, 0, 0, 1, 1, 1, 0),
        "Persistent": ([4], 2, 0),
        "thread_binding": (1, "threadIdx.x"),
        "call_extern call_pure_extern call_intrin": ("float32", "expf", 1.0),
        "Call": ("float32", "tirx.exp", [1.0]),
        "tma_scatter4": (four, X, 0, [0, 1, 2, 3]),
    }
    for names, args in arguments.items():
        for name in names.split():
            getattr(T, name)(*args, annotations=given(name))
    T.tma_gather4(X, four, 0, [0, 1, 2, 3], barrier=bar, annotations=given("tma_gather4"))


def test_every_operation_reports_an_annotation_that_is_not_known():
    def takes_annotations(item):
        return inspect.isfunction(item) and "annotations" in inspect.signature(item).parameters

    def body(X):
        calls(X, lambda name: {name: 1})

    with pytest.warns(UserWarning, match="has no such annotation") as heard:
        built = program(body, zeros(16, 16, dtype=f32)).program
    expected = sorted(f"{name}=1" for name in T.__all__ if takes_annotations(getattr(T, name)))
    assert sorted(note.subject for note in built.notes if note.decision == "ignored") == expected
    assert [warning.filename for warning in heard] == [__file__] * len(expected)


@pytest.mark.filterwarnings("error")
def test_what_only_tunes_is_explained_as_ignored():
    def body(X):
        a, c = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
        for _ in T.Pipelined(2, None, 0, [0, 1], [0, 0], {T.WSID: "loop"}):
            T.copy(X, a, coalesced_width=4, eviction_policy="evict_last", annotations={"disable_tma": True})
            T.gemm(a, a, c, False, False, T.GemmWarpPolicy.FullRow, True, None, {"k_pack": 2})
        for _ in T.unroll(2, unroll_factor=2):
            T.wgmma_gemm(a, a, c, False, False, T.GemmWarpPolicy.Square, False, {"wg_wait": 1})
        for i, j in T.Parallel(16, 16, prefer_async=True):
            X[i, j] = c[i, j]

    kernel = tl2triton.compile(program(body, zeros(16, 16, dtype=torch.float16), threads=32), backend="triton")
    assert {note.subject for note in kernel.lowered().notes if note.decision == "ignored"} == {
        *("tl.ws_op_id=loop", "order, stage and group", "coalesced_width=4", "eviction_policy=evict_last"),
        *("a copy without TMA", "policy=full_row", "k_pack=2", "unroll_factor=2", "a product by wgmma", "wg_wait"),
        "prefer_async=True",
    }
    assert any("coalesced_width=4" in line and "ignored" in line for line in kernel.explain().splitlines())


@pytest.mark.parametrize("key", REFUSED)
def test_what_changes_results_and_cannot_be_obeyed_is_refused(key):
    @fails(f"T.copy with {key}", zeros(4), error=UnsupportedError)
    def _(X):
        T.copy(X, X, annotations={key: 1})  # here


def test_a_memory_order_and_a_barrier_may_be_annotations():
    def body(X):
        tile, bar = T.alloc_shared(4, "int32"), T.alloc_barrier([1, 1, 1])
        T.tma_copy(X, tile, annotations={"barrier": bar[0], "emit_arrive": 1})
        T.copy(X, tile, annotations={"barrier": bar[1]})
        T.tma_copy(X, tile, annotations={"barrier": bar[2]})
        T.atomic_add(X, tile, annotations={"memory_order": 3})

    assert [stmt.index.value for stmt in statements(body, Arrive, zeros(4))] == [0, 1]
    assert [stmt.order for stmt in statements(body, Atomic, zeros(4))] == ["release"]


def test_a_blocks_attributes_are_annotations():
    x, y = counting(4), zeros(6)

    @run(x, y)
    def _(X, Y):
        T.sblock_attr({"safe_value_map": {X.data: 9}})
        for i in T.Parallel(6):
            Y[i] = X[i]

    assert y.tolist() == [0, 1, 2, 3, 9, 9]


def reduced(reduce, x, alloc=T.alloc_fragment):
    y = torch.ones(len(x), dtype=x.dtype)

    @run(x, y)
    def _(X, Y):
        tile, result = alloc(X.shape, X.dtype), alloc(Y.shape, Y.dtype)
        T.copy(X, tile)
        reduce(tile, result)
        T.copy(result, Y)

    return y


ROWS = torch.tensor([[1, -3, 2], [math.nan, -5, 4], [math.nan] * 3], dtype=torch.float16)
PROPAGATE = {"nan_propagate": True}


@pytest.mark.parametrize("alloc", [T.alloc_fragment, T.alloc_local])
@pytest.mark.parametrize(
    ("reduce", "expected"),
    [
        (lambda a, b: T.reduce_max(a, b, annotations=PROPAGATE), [2, math.nan, math.nan]),
        (lambda a, b: T.reduce_min(a, b, 1, True, 1, PROPAGATE), [-3, math.nan, math.nan]),
        (lambda a, b: T.reduce(a, b, "absmax", 1, True, 1, PROPAGATE), [3, math.nan, math.nan]),
        (lambda a, b: T.reduce_max(a, b, 1, True, 1, {"enable_fadd2": False}), [2, 4, -math.inf]),
        (lambda a, b: T.reduce_sum(a, b, 1, True, 1, {"enable_fadd2": False}), [0, math.nan, math.nan]),
        (lambda a, b: T.reduce_absmax(a, b), [3, 5, 0]),
        (lambda a, b: T.reduce_sum(a, b, nan_propagate=True), [0, math.nan, math.nan]),
    ],
)
def test_nan_in_reductions(reduce, expected, alloc):
    assert_same(reduced(reduce, ROWS, alloc), torch.tensor(expected, dtype=ROWS.dtype))


def test_a_fragments_largest_magnitude_is_never_negative():
    got = reduced(lambda a, b: (T.fill(b, -1), T.reduce_absmax(a, b, clear=False)), ROWS, T.alloc_fragment)
    assert_same(got, torch.tensor([3, 5, 0], dtype=ROWS.dtype))


@pytest.mark.parametrize(
    ("x", "to"),
    [
        (torch.tensor([0.75, 0.75, 0.25, 0.5, -3.5]), torch.int32),
        (torch.tensor([2049.0, 1, 1, 1, 1]), torch.float16),
        (torch.tensor([100, 100, 1, 1, 1], dtype=torch.int8), torch.int32),
    ],
    ids=str,
)
def test_a_scan_is_made_in_its_sources_type(x, to):
    y = zeros(5, dtype=to)

    @run(x, y)
    def _(X, Y):
        steps, reached = T.alloc_fragment(5, X.dtype), T.alloc_fragment(5, Y.dtype)
        T.copy(X, steps)
        T.cumsum(steps, reached)
        T.copy(reached, Y)

    assert torch.equal(y, x.cumsum(0, dtype=x.dtype).to(to))


def test_a_copy_past_the_end_of_its_slice_warns_at_its_line_and_does_as_tilelang():
    x, y = counting(8) + 1, zeros(12)

    def body(X, Y):
        tile = T.alloc_fragment(8, "int32")
        T.copy(X, tile)
        T.copy(tile, Y[0:4])

    with pytest.warns(UserWarning, match="T.copy writes 8 elements along axis 0 of Y") as heard:
        run(x, y)(body)
    assert [(warning.filename, warning.lineno) for warning in heard] == [(__file__, body.__code__.co_firstlineno + 3)]
    assert y.tolist() == [*x.tolist(), 0, 0, 0, 0]


def test_a_slice_that_ends_its_buffer_or_may_be_long_enough_gives_no_warning():
    def body(X):
        tile = T.alloc_fragment(8, "int32")
        T.copy(X[8:12], tile)
        T.copy(X[0 : X[0]], tile)

    with warnings.catch_warnings(record=True) as heard:
        notes = program(body, zeros(12)).program.notes
    assert not heard
    assert [(note.decision, note.loc.text) for note in notes] == [
        ("the end of the slice is ignored", "T.copy(X[0 : X[0]], tile)")
    ]


def test_an_address_outside_global_memory_is_refused():
    @fails("scope 'shared'", zeros(1, dtype=torch.int64), error=UnsupportedError)
    def _(X):
        T.make_tensor_from_addr(addr=X[0], shape=(4,), storage_scope="shared")  # here


@pytest.mark.parametrize(("unit", "size"), [("int8", 1), ("float32", 4), ("float16x4", 8)])
def test_an_access_pointer_counts_in_its_own_type(unit, size):
    @run(counting(2, 8), out := zeros(4))
    def _(X, Y):
        tile, kind = T.alloc_shared((2, 4), "int32"), T.type_annotation(unit)
        source = T.tvm_access_ptr(kind, X.data, 40 // size, 1, 1)
        T.ptx_cp_async(T.tvm_access_ptr(kind, tile.data, 16 // size, 1, 2), source, 16 // size)
        T.copy(tile[1, :], Y)

    assert out.tolist() == [10, 11, 12, 13]


def test_a_shared_buffer_of_a_run_time_shape_takes_a_layout():
    n = T.dynamic("n")

    @T.prim_func
    def staged(X: T.Tensor((n, 4), "int32"), Y: T.Tensor((n, 4), "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared((n, 4), "int32")
            T.annotate_layout({tile: T.Layout((n, 4), lambda i, j: (j, i))})
            T.copy(X, tile)
            T.copy(tile, Y)

    execute(staged, counting(3, 4), out := zeros(3, 4))
    assert_same(out, counting(3, 4))


def test_a_predicate_keeps_threads_from_their_iterations():
    @run(ints(3, 0), out := zeros(2, 32), threads=32)
    def _(X, Y):
        mirrored, few = T.Fragment((32,), lambda i: (31 - i, 0)), T.get_thread_binding() < X[0]
        for i in T.Parallel(32, loop_layout=mirrored, annotations={"parallel_loop_predicate": few}):
            Y[0, i] = 1
        for n in T.serial(2):
            for i in T.Parallel(32, annotations={"parallel_loop_predicate": X[n] > 0}):
                Y[1, i] += n + 1

    assert out.tolist() == [[0] * 29 + [1] * 3, [1] * 32]


@pytest.mark.parametrize(("op", "expected"), [("sum", [11, 27]), ("max", [5, 7])])
def test_a_seed_counts_once(op, expected):
    @run(counting(2, 4), out := zeros(2), threads=32)
    def _(X, Y):
        total = T.alloc_reducer((2,), "int32", op)
        T.reducer_init(total)
        for i, j in T.Parallel(2, 4):
            T.reducer_update(total[i], X[i, j])
        T.finalize_reducer(total, Y, annotations={"seed": X[1, 1]})

    assert out.tolist() == expected

    @fails("both a seed", zeros(2))
    def _(Y):
        T.reducer_init(total := T.alloc_reducer((2,), "int32", op), 1)
        T.finalize_reducer(total, Y, annotations={"seed": 1})  # here


def test_each_conversion_to_tfloat32_rounds_and_only_a_named_mode_takes_ties_to_even():
    unit = 2.0**-10
    x = torch.tensor([1 + unit / 4, 1 + 3 * unit / 4, -1 - unit / 2, math.inf, math.nan])
    y = zeros(5, 5, dtype=f32)

    @run(x, y)
    def _(X, Y):
        for i in T.Parallel(5):
            plain = T.cast(X[i], T.tfloat32), T.Cast("tfloat32", X[i]), X[i].astype("tfloat32"), T.tfloat32(X[i])
            for n, value in enumerate((*plain, T.cast(X[i], T.tfloat32, round="rn", sat=False))):
                Y[n, i] = value

    away, even = ([1, 1 + unit, tie, math.inf, math.nan] for tie in (-1 - unit, -1))
    assert_same(y, torch.tensor([away] * 4 + [even]), 0, 0)


def test_another_generator_than_philox_is_replaced_with_a_warning():
    with pytest.warns(UserWarning, match="curandStateXORWOW_t: replaced by Philox"):

        @T.prim_func
        def main(Y: T.Tensor((32,), "uint32")):
            with T.Kernel(1, threads=32):
                T.rng_init(1, generator="curandStateXORWOW_t")
                Y[T.get_thread_binding()] = T.rng_rand()

        assert main.program.kernels
