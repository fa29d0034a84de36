"""The blocks of a cluster: their indices, their barrier, and their reach into each other's shared memory.

Triton launches a cluster as one program, whose blocks lie in a row.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from tl2triton.backends.gluon.assembly import acting, pure
from tl2triton.ir import build
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Expr, Var
from tl2triton.ir.program import Kernel
from tl2triton.lir.nodes import Assembly

RANK = pure("rank_in_cluster", ["mov.u32 $0, %cluster_ctarank;"], [INT32])
IN_BLOCK = pure("in_block", ["mapa.shared::cluster.u32 $0, {own}, {rank};"], [INT32], own=INT32, rank=INT32)
"""The address of the same place in another block."""
ARRIVE = acting(
    "mbarrier_arrive_in_cluster", ["mbarrier.arrive.release.cluster.shared::cluster.b64 _, [{address}];"], address=INT32
)


@cache
def barrier(arrives: bool, waits: bool, relaxed: bool) -> Assembly:
    halves = ["arrive.relaxed" if relaxed else "arrive"] * arrives + ["wait"] * waits
    return acting("_".join(("cluster", *halves)), [f"barrier.cluster.{half};" for half in halves])


def of_clusters(kernel: Kernel) -> Kernel:
    """The launch in which each cluster is a block."""
    if not kernel.is_clustered:
        return kernel
    grid = tuple(
        build.binary("floordiv", blocks, size) for blocks, size in zip(kernel.grid, kernel.cluster, strict=True)
    )
    return replace(kernel, grid=grid, blocks=tuple(Var(f"cluster_{axis}") for axis in "xyz"))  # type: ignore[arg-type]


def block_indices(kernel: Kernel, clusters: Kernel, rank: Var) -> dict[Var, Expr]:
    places = zip(clusters.blocks, kernel.cluster, build.unflatten(rank, kernel.cluster[::-1])[::-1], strict=True)
    return {
        var: build.add(build.mul(at, size), own) for var, (at, size, own) in zip(kernel.blocks, places, strict=True)
    }
