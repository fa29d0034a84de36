"""`T.Kernel`, and the indices and extents of its blocks and threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tl2triton import limits
from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, outline, values
from tl2triton.frontend.builder import Builder, Launch, current
from tl2triton.frontend.values import Index, Value, plain
from tl2triton.ir import build, program, visit
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Expr
from tl2triton.ir.printer import show
from tl2triton.ir.stmt import Assume, Block, ClusterSync

__all__ = [
    "ClusterKernel",
    "Kernel",
    "KernelLaunchFrame",
    "block_rank_in_cluster",
    "get_block_binding",
    "get_block_bindings",
    "get_block_extent",
    "get_block_extents",
    "get_cluster_dims",
    "get_cluster_extent",
    "get_cluster_extents",
    "get_cluster_id",
    "get_cluster_ids",
    "get_cluster_size",
    "get_thread_binding",
    "get_thread_bindings",
    "get_thread_extent",
    "get_thread_extents",
]


def _triple(given: Any, what: str) -> tuple[int, ...]:
    items = given if isinstance(given, tuple | list) else (given,)
    counts = [values.static(item, what) for item in items]
    if not 1 <= len(counts) <= 3 or min(counts) < 1:
        raise CompileError(f"{what} must be one to three positive integers, got {given}")
    return (*counts, 1, 1)[:3]


def _launch() -> Launch:
    return current().launched("a block or thread index")


def _pick(items: Sequence[Any], dim: Any) -> Any:
    if dim not in (0, 1, 2):
        raise CompileError(f"a kernel has the dimensions 0, 1 and 2, got {dim}")
    return items[dim]


def get_block_bindings() -> list[Value]:
    """The block's indices (bx, by, bz)."""
    return [Value(var) for var in _launch().kernel.blocks]


def get_block_binding(dim: int = 0) -> Value:
    """The block's index along one dimension of the grid."""
    return _pick(get_block_bindings(), dim)


def get_block_extents() -> list[Any]:
    """The grid's three extents."""
    return [plain(extent) for extent in _launch().kernel.grid]


def get_block_extent(dim: int = 0) -> Any:
    """The number of blocks along one dimension."""
    return _pick(get_block_extents(), dim)


def get_thread_bindings() -> list[Value]:
    """The thread's indices (tx, ty, tz)."""
    launch = _launch()
    indices = build.unflatten(launch.kernel.thread, launch.thread_extents[::-1])[::-1]
    return [Value(current().frames[0].scope.simplify(index)) for index in indices]


def get_thread_binding(dim: int = 0) -> Value:
    """The thread's index along one dimension of the block."""
    return _pick(get_thread_bindings(), dim)


def get_thread_extents() -> list[int]:
    """The block's three extents, in threads."""
    return list(_launch().thread_extents)


def get_thread_extent(dim: int = 0) -> int:
    """The number of threads along one dimension."""
    return _pick(get_thread_extents(), dim)


def get_cluster_dims() -> list[int]:
    """The three extents of a cluster, in blocks."""
    return list(_launch().cluster)


def get_cluster_size() -> int:
    """The number of blocks in a cluster."""
    return math.prod(get_cluster_dims())


def get_cluster_ids() -> list[Value]:
    """The indices of the block's cluster."""
    return [block // size for block, size in zip(get_block_bindings(), get_cluster_dims(), strict=True)]


def get_cluster_id(dim: int = 0) -> Value:
    """The index of the block's cluster along one dimension."""
    return _pick(get_cluster_ids(), dim)


def get_cluster_extents() -> list[Any]:
    """The grid's three extents, in clusters."""
    return [-(-blocks // size) for blocks, size in zip(get_block_extents(), get_cluster_dims(), strict=True)]


def get_cluster_extent(dim: int = 0) -> Any:
    """The number of clusters along one dimension."""
    return _pick(get_cluster_extents(), dim)


def block_rank_in_cluster() -> Value:
    """The block's position in its cluster, x fastest."""
    (x, y, z), (bx, by, bz) = get_cluster_dims(), get_block_bindings()
    return bx % x + by % y * x + bz % z * (x * y)


class Kernel:
    """`with T.Kernel(gx, gy, gz, threads=128) as (bx, by, bz)`: its body runs once for each block of the grid."""

    def __init__(
        self,
        *blocks: Any,
        threads: Any = None,
        is_cpu: bool = False,
        prelude: str | None = None,
        cluster_dims: Any = None,
        name: str | None = None,
    ) -> None:
        self._blocks = tuple(blocks[0]) if len(blocks) == 1 and isinstance(blocks[0], tuple | list) else blocks or (1,)
        self._threads = (1 if is_cpu else 128) if threads is None else threads
        self._prelude, self._cluster, self._name = prelude, cluster_dims or 1, name

    def __enter__(self) -> Any:
        builder = current()
        outline.end_at_kernel(builder)
        if builder.launch is not None:
            raise CompileError("T.Kernel cannot be inside another T.Kernel")
        if builder.returned_early:
            raise UnsupportedError("a T.Kernel follows one that has a run-time `return`", hint="use T.thread_return()")
        if len(self._blocks) > 3:
            raise CompileError(f"a grid has at most 3 dimensions, got {len(self._blocks)}")
        builder.launch = launch = self._started(builder)
        self._frame = builder.open("kernel", when=build.all_of(builder.assumptions))
        kernel = launch.kernel
        for var, extent in zip(
            (*kernel.blocks, kernel.thread), (*kernel.grid, build.const(kernel.threads)), strict=True
        ):
            builder.scope.bind_range(var, 0, extent)
        builder.bind((*kernel.blocks, kernel.thread))
        for condition in builder.assumptions:
            builder.emit(Assume(condition))
        if self._prelude:
            builder.import_c(self._prelude)
        indices = [Value(var) for var in kernel.blocks[: len(self._blocks)]]
        return Index(kernel.blocks[0]) if len(indices) == 1 else indices

    def _started(self, builder: Builder) -> Launch:
        blocks, threads = ((1,), 1) if builder.probing else (self._blocks, self._threads)
        extents = _triple(threads, "threads")
        if math.prod(extents) > limits.MAX_THREADS:
            raise CompileError(f"a block has at most {limits.MAX_THREADS} threads, got {math.prod(extents)}")
        grid: Any = tuple(_at_launch(builder, arrays.extent(size, "a grid extent")) for size in (*blocks, 1, 1)[:3])
        ids: Any = tuple(builder.variable(f"b{axis}", INT32) for axis in "xyz")
        condition = _at_launch(builder, build.all_of(frame.condition for frame in builder.frames))
        name, thread = self._name or builder.name, builder.variable("thread", INT32)
        kernel = program.Kernel(name, grid, ids, math.prod(extents), thread, (), condition, loc=builder.here())
        return Launch(kernel, extents, _triple(self._cluster, "cluster_dims"))

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is not None:
            return
        builder = current()
        launch = builder.launched()
        body = builder.take(self._frame)
        if launch.kernel.is_clustered:
            body = _joined(builder, launch.kernel, body)
        elif math.prod(launch.cluster) > 1:
            builder.note("cluster_dims", "blocks run unclustered", "the kernel uses nothing that joins them")
        builder.kernels.append(launch.finished(body))
        builder.launch = None

    @classmethod
    def Current(cls) -> Any:
        """The open kernel, which has the `get_*` functions as methods."""
        return cls() if current().launch else None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("get_") and name in __all__:
            return globals()[name]
        raise AttributeError(f"a kernel has no attribute {name!r}")

    def get_num_threads(self) -> int:
        return _launch().kernel.threads

    blocks = property(lambda self: get_block_bindings())
    threads = property(lambda self: get_thread_bindings())
    num_threads = property(get_num_threads)


ClusterKernel = KernelLaunchFrame = Kernel


def _joined(builder: Builder, kernel: program.Kernel, body: Block) -> Block:
    """A block must have started, and have set up its barriers, before another reaches into it."""
    message = "the grid has part of a cluster"
    for blocks, size in zip(kernel.grid, kernel.cluster, strict=True):
        is_whole = build.binary("eq", build.binary("floormod", blocks, size), 0)
        if is_whole is build.FALSE:
            raise CompileError(f"{message}: {show(blocks)} blocks along an axis of clusters of {size}", kernel.loc)
        if is_whole is not build.TRUE:
            builder.require(is_whole, message)
    reaches = any(getattr(stmt, "block", None) is not None for stmt in visit.walk(body))
    return (ClusterSync(relaxed=True, loc=kernel.loc), *body) if reaches else body


def _at_launch(builder: Builder, node: Expr) -> Expr:
    if node.loads:
        hint = "pass the value as a scalar parameter, or test it inside the kernel"
        raise UnsupportedError(f"the launch depends on `{show(node)}`, which is in device memory", hint=hint)
    builder.check(node)
    return node
