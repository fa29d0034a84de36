"""What threads know of their warp, and how they exchange values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, lazy, values
from tl2triton.frontend.builder import current
from tl2triton.frontend.values import Value
from tl2triton.ir import build, ops
from tl2triton.ir.dtypes import INT32, UINT32
from tl2triton.ir.expr import Expr, Op, Var
from tl2triton.ir.intrinsics import WARP
from tl2triton.ir.stmt import Collective, Jump, Sync
from tl2triton.language import launch, reductions, scalars
from tl2triton.language.barriers import partial_mask

__all__ = [
    "activemask",
    "all_sync",
    "any_sync",
    "ballot",
    "ballot_sync",
    "comm_reducer",
    "get_lane_idx",
    "get_warp_group_idx",
    "get_warp_idx",
    "get_warp_idx_sync",
    "match_all_sync",
    "match_any_sync",
    "shfl_down",
    "shfl_sync",
    "shfl_up",
    "shfl_xor",
    "shuffle_elect",
    "syncthreads_and",
    "syncthreads_count",
    "syncthreads_or",
    "thread_return",
    "tvm_thread_allreduce",
    "tvm_warp_activemask",
    "tvm_warp_shuffle",
    "tvm_warp_shuffle_down",
    "tvm_warp_shuffle_up",
    "warp_reduce_bitand",
    "warp_reduce_bitor",
    "warp_reduce_max",
    "warp_reduce_min",
    "warp_reduce_sum",
]

ALL_LANES = 0xFFFFFFFF


def _thread() -> Value:
    return Value(current().launched("a thread's index").kernel.thread)


def get_lane_idx(warp_size: Any = None) -> Value:
    """The thread's position in its warp."""
    return _thread() % (WARP if warp_size is None else warp_size)


def get_warp_idx(warp_size: Any = None) -> Value:
    """The index of the thread's warp."""
    return _thread() // (WARP if warp_size is None else warp_size)


get_warp_idx_sync = get_warp_idx


def get_warp_group_idx(warp_size: Any = None, warps_per_group: Any = None) -> Value:
    """The index of the thread's group of four warps."""
    return get_warp_idx(warp_size) // (4 if warps_per_group is None else warps_per_group)


def shuffle_elect(thread_extent: Any) -> Value:
    """True in the first of every `thread_extent` threads; with 0, in the block's first."""
    count = values.static(thread_extent, "thread_extent")
    return (_thread() % count if count else _thread()) == 0


def thread_return() -> None:
    """Ends the thread."""
    if current().in_parallel:
        raise UnsupportedError("T.thread_return is inside T.Parallel", hint="put the rest of the loop under an `if`")
    current().emit(Jump("return"))


def collective(
    op: str, value: Any, group: int = WARP, stride: int = 1, lane: Expr | None = None, mask: Any = None
) -> Any:
    """Combines or exchanges each lane of a value among a group of threads."""
    results = []
    for part in values.parts_of(value):
        with lazy.effect("shared" if op == "shuffle" else "total", UINT32 if op == "match" else part.dtype) as result:
            current().emit(Collective(op, result, part, group, stride, lane, partial_mask(mask)))
        results.append(result)
    return values.wrap(results)


def _shuffle(value: Any, width: Any, mask: Any, source: Callable[[Value, int], Any]) -> Any:
    size = values.static(width, "the width of a shuffle")
    if size not in (1, 2, 4, 8, 16, 32):
        raise CompileError(f"the width of a shuffle must be a power of two up to 32, got {size}")
    lane = build.cast(values.integer(source(get_lane_idx(), size), "a lane"), INT32)
    return collective("shuffle", value, lane=current().scope.simplify(lane), mask=mask)


def shfl_sync(value: Any, srcLane: Any, width: Any = WARP, mask: Any = ALL_LANES) -> Any:
    """The value of lane `srcLane` in the thread's run of `width` lanes."""
    if isinstance(value, int) and value == ALL_LANES:
        # Earlier releases of TileLang put the mask first.
        value, srcLane, width, mask = srcLane, width, WARP if mask is ALL_LANES else mask, value
    return _shuffle(value, width, mask, lambda own, size: own // size * size + srcLane % size)


def shfl_xor(value: Any, delta: Any, width: Any = WARP, mask: Any = ALL_LANES) -> Any:
    """The value of the lane whose index is the thread's own, exclusive-or `delta`."""

    def source(own: Value, size: int) -> Any:
        other = own ^ delta % WARP
        stays = isinstance(delta, int) and 0 <= delta < size
        return other if stays or size == WARP else scalars.Select(other // size <= own // size, other, own)

    return _shuffle(value, width, mask, source)


def shfl_down(value: Any, delta: Any, width: Any = WARP, mask: Any = ALL_LANES) -> Any:
    """The value `delta` lanes further on, or the thread's own past the end of its run."""
    return _shuffle(value, width, mask, lambda own, size: scalars.Select(own % size + delta < size, own + delta, own))


def shfl_up(value: Any, delta: Any, width: Any = WARP, mask: Any = ALL_LANES) -> Any:
    """The value `delta` lanes back, or the thread's own before the start of its run."""
    return _shuffle(value, width, mask, lambda own, size: scalars.Select(own % size >= delta, own - delta, own))


def mask_first(shuffle: Callable[..., Any]) -> Any:
    def function(mask: Any, value: Any, lane: Any, width: Any = WARP, warp_size: Any = WARP) -> Any:
        return shuffle(value, lane, width, mask)

    function.__doc__ = f"`T.{shuffle.__name__}` with the mask first."
    return function


tvm_warp_shuffle, tvm_warp_shuffle_down, tvm_warp_shuffle_up = map(mask_first, (shfl_sync, shfl_down, shfl_up))


def _warp_reduction(kind: str, doc: str) -> Any:
    def function(value: Any) -> Any:
        return collective(reductions.combiner(kind, values.parts_of(value)[0].dtype), value)

    function.__name__ = function.__qualname__ = f"warp_reduce_{kind}"
    function.__doc__ = f"{doc} of the warp's values, in every lane."
    return function


warp_reduce_sum = _warp_reduction("sum", "The sum")
warp_reduce_max = _warp_reduction("max", "The largest")
warp_reduce_min = _warp_reduction("min", "The smallest")
warp_reduce_bitand = _warp_reduction("bitand", "The bitwise and")
warp_reduce_bitor = _warp_reduction("bitor", "The bitwise or")


def _masked(lanes: Any, mask: Any) -> Any:
    chosen = values.cast(mask, "uint32")
    return lanes if build.as_int(values.expr(chosen)) == ALL_LANES else lanes & chosen


def _votes(predicate: Any, mask: Any = ALL_LANES) -> Any:
    bit = values.cast(values.truth(predicate), "uint32") << values.cast(get_lane_idx(), "uint32")
    return _masked(collective("or", bit, mask=mask), mask)


def ballot_sync(predicate: Any, mask: Any = ALL_LANES) -> Any:
    """A uint64 with a bit for each lane in which `predicate` holds."""
    return values.cast(_votes(predicate, mask), "uint64")


ballot = ballot_sync


def activemask() -> Any:
    """A uint64 with a bit for each lane that runs this."""
    return ballot_sync(True)


tvm_warp_activemask = activemask


def any_sync(predicate: Any, mask: Any = ALL_LANES) -> Any:
    """1 if `predicate` holds in any lane, else 0."""
    return values.cast(_votes(predicate, mask) != 0, "int32")


def all_sync(predicate: Any, mask: Any = ALL_LANES) -> Any:
    """1 if `predicate` holds in every lane, else 0."""
    return values.cast(_votes(scalars.Not(predicate), mask) == 0, "int32")


def _bits(value: Any) -> Expr:
    node = values.expr(value)
    return build.reinterpret(node, values.dtype(f"uint{node.dtype.bits}").element) if node.dtype.is_float else node


def match_any_sync(value: Any, mask: Any = ALL_LANES) -> Any:
    """A uint32 with a bit for each lane whose value has the same bits."""
    return _masked(collective("match", _bits(value), mask=mask), mask)


def match_all_sync(value: Any, mask: Any = ALL_LANES) -> Any:
    """The mask if all its lanes have the same value, else 0."""
    present = _votes(True, mask)
    return scalars.Select(match_any_sync(value, mask) == present, present, values.cast(0, "uint32"))


def _over_block(op: str, predicate: Any) -> Any:
    builder, vote = current(), build.cast(values.truth(predicate), INT32)
    with lazy.effect("votes", INT32) as result:
        builder.emit(Collective(op, result, vote, builder.launched().kernel.threads))
        builder.emit(Sync())
    return Value(result)


def syncthreads_count(predicate: Any) -> Any:
    """Waits for the block, and gives the number of threads in which `predicate` holds."""
    return _over_block("add", predicate)


def syncthreads_and(predicate: Any) -> Any:
    """Waits for the block, and gives 1 if `predicate` holds in every thread."""
    return _over_block("min", predicate)


def syncthreads_or(predicate: Any) -> Any:
    """Waits for the block, and gives 1 if `predicate` holds in any thread."""
    return _over_block("max", predicate)


@dataclass
class comm_reducer:
    """How `T.tvm_thread_allreduce` combines values, given to it through `T.attr(reducer, "reduce_scope", ...)`."""

    combiner: Callable[..., Any]
    identity: Sequence[Any]

    def operations(self) -> list[str]:
        """For each value, which of the IR's combiners the function is."""
        sides = [[Var(side, values.expr(unit).dtype) for unit in self.identity] for side in "xy"]
        results = self.combiner(*(Value(var) for side in sides for var in side))
        nodes = [values.expr(result) for result in (results if isinstance(results, tuple | list) else [results])]
        for node, *pair in zip(nodes, *sides, strict=True):
            if not isinstance(node, Op) or node.name not in ops.COLLECTIVES or set(node.args) != set(pair):
                raise UnsupportedError(f"a T.comm_reducer must be one of {', '.join(ops.COLLECTIVES)} of its operands")
        return [node.name for node in nodes]  # type: ignore[attr-defined]


def _group_of(indices: Sequence[Any]) -> tuple[int, int]:
    """The size and stride of the group of threads that differ only in the given thread indices."""
    builder, extents = current(), launch.get_thread_extents()
    own = [values.expr(index) for index in launch.get_thread_bindings()]
    nodes = [builder.expanded(values.expr(index)) for index in indices]
    dims = sorted({own.index(node) for node in nodes if node in own and node.variables})
    if any(node not in own for node in nodes) or (dims == [0, 2] and extents[1] > 1):
        raise UnsupportedError(
            "T.tvm_thread_allreduce needs adjacent results of T.get_thread_binding as its last operands"
        )
    return math.prod(extents[dim] for dim in dims), math.prod(extents[: min(dims, default=0)])


def tvm_thread_allreduce(size: Any, *operands: Any, dtype: Any = None) -> None:
    """(n, n values, condition, n outputs, thread indices): combines each value over those thread dimensions."""
    count, reducer = values.static(size, "the number of values"), current().attributes.get("reduce_scope")
    if not isinstance(reducer, comm_reducer) or len(reducer.identity) != count:
        raise CompileError(
            'T.tvm_thread_allreduce must be inside `with T.attr(T.comm_reducer(...), "reduce_scope", ...)`'
        )
    inputs, condition, outputs = operands[:count], operands[count], operands[count + 1 : 2 * count + 1]
    group, stride = _group_of(operands[2 * count + 1 :])
    for op, unit, value, output in zip(reducer.operations(), reducer.identity, inputs, outputs, strict=True):
        total = collective(op, scalars.Select(condition, value, unit), group, stride)
        values.store([arrays.pointer(output, "an output of T.tvm_thread_allreduce").element(0)], total)
