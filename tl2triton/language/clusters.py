"""What joins the blocks of a cluster: its barrier, and their mbarriers and shared memory."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays
from tl2triton.frontend.builder import current
from tl2triton.ir.expr import Space
from tl2triton.ir.stmt import Atomic, ClusterSync, Sync
from tl2triton.language import barriers, copies
from tl2triton.language.annotating import annotated
from tl2triton.language.multicast import multicast

__all__ = [
    "alloc_cluster_barrier",
    "cluster_arrive",
    "cluster_arrive_relaxed",
    "cluster_sync",
    "cluster_wait",
    "copy_cluster",
    "ptx_arrive_cluster_barrier",
]

alloc_cluster_barrier = barriers.alloc_barrier


def _meet(**halves: Any) -> None:
    started = current().launched("a cluster's barrier")
    if math.prod(started.cluster) > 1:
        started.join_blocks()
        current().emit(ClusterSync(**halves))
    elif halves.get("waits", True):
        current().emit(Sync())


def cluster_sync() -> None:
    """Waits for every thread of the cluster."""
    _meet()


def cluster_arrive() -> None:
    """The first half of `T.cluster_sync`."""
    _meet(waits=False)


def cluster_arrive_relaxed() -> None:
    """`T.cluster_arrive`, which orders no memory."""
    _meet(waits=False, relaxed=True)


def cluster_wait() -> None:
    """The second half of `T.cluster_sync`."""
    _meet(arrives=False)


def ptx_arrive_cluster_barrier(mbarrier: Any, cta_id: Any) -> None:
    """Each thread that runs this arrives at the barrier of the block with that rank."""
    barriers.mbarrier_arrive(mbarrier, cta_id)


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Any = None,
    cluster_mask: Any = None,
    remote_barrier: Any = None,
    eviction_policy: str | None = None,
    coalesced_width: int | None = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """Copies to the shared memory of the block `dst_block`, and arrives once at its `remote_barrier`; or multicasts."""
    keywords = {"dst_block": dst_block, "cluster_mask": cluster_mask, "barrier": remote_barrier}
    hints = {"eviction_policy": eviction_policy, "coalesced_width": coalesced_width}
    given = annotated("T.copy_cluster", annotations, keywords, **keywords, **hints)
    if given.get("dst_block") is None:
        copies.transfer(multicast(src, given.get("cluster_mask")), dst, "T.copy_cluster", layout=loop_layout, group=1)
        return
    target = arrays.region(dst, "the destination of T.copy_cluster")
    if target.array.buffer.space is not Space.SHARED or given.get("cluster_mask"):
        raise CompileError("T.copy_cluster with dst_block takes shared memory as its destination, and no cluster_mask")
    rank = barriers.rank_of(given["dst_block"])
    copies.transfer(src, dst, "T.copy_cluster", partial(Atomic, "store", block=rank), layout=loop_layout, group=1)
    if "barrier" in given:
        barriers.arrive(given["barrier"], elected=True, block=rank)
