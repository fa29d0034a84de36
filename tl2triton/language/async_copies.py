"""The asynchronous copies of hand-scheduled programs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays, flow, values
from tl2triton.frontend.builder import current
from tl2triton.ir import build
from tl2triton.language import copies
from tl2triton.language.annotating import annotated
from tl2triton.language.barriers import arrive, barrier_slot
from tl2triton.language.multicast import multicast

__all__ = ["ptx_cp_async", "tma_copy", "tma_gather4", "tma_gather4_bytes", "tma_scatter4"]


def _by_tma(barrier: Any = None) -> AbstractContextManager[None]:
    buffer = index = None
    # A store has no barrier, and no value depends on that of a load.
    with suppress(CompileError):
        buffer, index = (None, None) if barrier is None else barrier_slot(barrier)
    return copies.carried_by("tma", barrier=buffer, index=index)


def _copied(given: Mapping[str, Any]) -> None:
    if given.get("emit_arrive"):
        arrive(given.get("barrier"), elected=True)


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    cluster_mask: int | None = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """T.copy, for a program that arrives at `barrier` and waits on it by itself."""
    keywords = {"barrier": barrier, "cluster_mask": cluster_mask, "leader_scope_threads": leader_scope_threads}
    obeys = ("barrier", "cluster_mask", "emit_arrive", "leader_scope_threads")
    given = annotated("T.tma_copy", annotations, obeys, eviction_policy=eviction_policy, **keywords)
    leaders = given.get("leader_scope_threads")
    group = None if leaders is None else values.static(leaders, "leader_scope_threads")
    if group is not None and (group < 1 or group % 32):
        raise CompileError(f"leader_scope_threads must be a positive multiple of 32, got {group}")
    src = multicast(src, given.get("cluster_mask"))
    with _by_tma(given.get("barrier")):
        copies.transfer(src, dst, "T.tma_copy", group=group)
    _copied(given)


def _rows(tensor: Any, tile: Any, col: Any, rows: Sequence[Any], what: str) -> Iterator[tuple[Any, Any]]:
    whole, part = (arrays.array(operand, f"an operand of {what}") for operand in (tensor, tile))
    if whole.rank != 2 or part.rank != 2 or part.shape[0] != 4 or len(rows) != 4:
        raise CompileError(f"{what} takes a matrix, a tile of 4 rows and 4 row indices")
    return ((whole[row, col : col + part.shape[1]], part[n, :]) for n, row in enumerate(rows))


def tma_gather4(
    src: Any, dst: Any, col: Any, rows: Sequence[Any], *, barrier: Any, annotations: Any = None, **hints: Any
) -> None:
    """Copies four rows of a matrix, from column `col` on, to a tile."""
    given = annotated("T.tma_gather4", annotations, ("barrier", "emit_arrive"), barrier=barrier, **hints)
    with _by_tma(barrier):
        for row, slot in _rows(src, dst, col, rows, "T.tma_gather4"):
            copies.transfer(row, slot, "T.tma_gather4")
    _copied(given)


def tma_scatter4(src: Any, dst: Any, col: Any, rows: Sequence[Any], *, annotations: Any = None, **hints: Any) -> None:
    """Copies a tile to four rows of a matrix, from column `col` on."""
    annotated("T.tma_scatter4", annotations, **hints)
    with _by_tma():
        for row, slot in _rows(dst, src, col, rows, "T.tma_scatter4"):
            copies.transfer(slot, row, "T.tma_scatter4")


def tma_gather4_bytes(K_box: Any, dtype: Any) -> Any:
    """The size of four rows of `K_box` elements."""
    return (K_box * values.dtype(dtype).bits + 1) // 2


def ptx_cp_async(dst_access_ptr: Any, src_access_ptr: Any, num_elems: Any, predicate: Any = None) -> None:
    """Each thread copies `num_elems` adjacent elements, or writes zeros where `predicate` is false."""
    target, source = (arrays.pointer(end, "an operand of T.ptx_cp_async") for end in (dst_access_ptr, src_access_ptr))
    element, count = target.array.buffer.dtype, values.integer(num_elems, "num_elems")
    count = build.mul(count, target.array.dtype.lanes)
    if source.array.buffer.dtype.bits != element.bits:
        raise CompileError(f"T.ptx_cp_async cannot copy {source.array.dtype} to {target.array.dtype}")
    wanted = current().settled(values.truth(True if predicate is None else predicate))
    target, source = target.settled(), source.settled()
    with copies.carried_by("cp_async", commits=False):
        (n,) = flow.open_nest(current(), [count], "vectorized")
        value = build.select(wanted, build.reinterpret(source.element(n), element), build.const(0, element))
        values.store([target.element(n)], value)
