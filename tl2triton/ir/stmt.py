"""Statements of the tile IR.

Outside `Parallel`, a statement runs in every thread of the block. Threads run in lockstep, one statement at a time,
so a program that is free of races means the same with or without its `Sync`s.

`Parallel` (unless `per_thread`), `Gemm`, `Reduce`, `Scan` and `TileCall` are tile operations: each runs once for the
block, provided that any thread reaches it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tl2triton.errors import Location
from tl2triton.ir import build
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Var

SCHEDULING = "scheduling"


def scheduling(default: Any) -> Any:
    """Declares a field that is part of the schedule; see `ir.schedule`."""
    return field(default=default, metadata={SCHEDULING: True})


@dataclass(frozen=True, eq=False)
class Stmt:
    loc: Location | None = field(default=None, kw_only=True, repr=False)


Block = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Tile:
    """An operand of a tile operation: `element` for each value of `axes`. As a target, `element` is a `Load`."""

    axes: tuple[Var, ...]
    extents: tuple[int, ...]
    element: Expr

    @staticmethod
    def of(buffer: Buffer, origin: Sequence[build.Operand], extents: Sequence[int], dims: Sequence[int]) -> Tile:
        """The box of `buffer` at `origin` whose n-th axis runs `extents[n]` along dimension `dims[n]`."""
        axes = tuple(Var("ijklmnop"[n % 8]) for n in range(len(dims)))
        indices = list(origin)
        for axis, dim in zip(axes, dims, strict=True):
            indices[dim] = build.add(indices[dim], axis)
        return Tile(axes, tuple(extents), build.load(buffer, indices))

    @property
    def target(self) -> Load:
        assert isinstance(self.element, Load)
        return self.element


@dataclass(frozen=True, eq=False)
class Layout:
    """Which thread owns the element at `axes` of a fragment, or runs that iteration of a parallel loop."""

    axes: tuple[Var, ...]
    thread: Expr


@dataclass(frozen=True)
class Pipeline:
    """A software pipeline laid out by hand: the place and the stage of each statement, or of each `group` of them.

    The numbers count the statements of the loop as the user wrote them, not those of its `body`.
    """

    order: tuple[int, ...] = ()
    stage: tuple[int, ...] = ()
    group: tuple[tuple[int, ...], ...] = ()
    sync: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    """Binds `var` for the rest of the enclosing block."""

    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """Writes `value`, which has the buffer's type."""

    target: Load
    value: Expr
    former: Expr | None = None
    """The `value` that release 0.1.0 gave it, if another. Only stored keys read it."""


@dataclass(frozen=True, eq=False)
class Atomic(Stmt):
    """Combines `value` into `target` with one of `ops.COMBINERS`, or does "exchange", "load" or "store".

    `result` is bound to the previous value, 0 where a global index is out of range. An update of a reducer, and an
    accumulation that several iterations of a `Parallel` make into one element, are atomics on that on-chip buffer.
    """

    op: str
    target: Load
    value: Expr
    result: Var | None = None
    order: Literal["relaxed", "acquire", "release", "acq_rel"] = "relaxed"
    block: Expr | None = None
    """For a store to shared memory, the rank in the cluster of the block that has the target."""

    @property
    def is_ordered(self) -> bool:
        """Whether its place among other accesses can show, through its result or its memory order."""
        return self.result is not None or self.order != "relaxed"


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """A serial loop with the meaning of `range`. Its bounds are evaluated once; `kind` and `stages` are hints."""

    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: Block
    kind: Literal["serial", "unroll", "vectorized", "pipelined"] = "serial"
    stages: int = 0
    pipeline: Pipeline | None = scheduling(None)
    former: Expr | None = None
    """The `stop` that release 0.1.0 gave it, if another. Only stored keys read it."""


@dataclass(frozen=True, eq=False)
class Parallel(Stmt):
    """Unordered iterations; copies and fills are written this way too.

    A local that the body writes belongs to the thread running the iteration. With `per_thread`, which only passes
    set, each thread (or iteration of an outer `Parallel`) runs all the iterations for itself.
    """

    axes: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    layout: Layout | None = None
    per_thread: bool = False


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    body: Block
    orelse: Block = ()


@dataclass(frozen=True, eq=False)
class While(Stmt):
    condition: Expr
    body: Block


@dataclass(frozen=True, eq=False)
class Jump(Stmt):
    """Leaves the innermost loop or its iteration, or ends the thread. In a `Parallel`, only "continue" is valid."""

    kind: Literal["break", "continue", "return"]


@dataclass(frozen=True, eq=False)
class Gemm(Stmt):
    """c[M, N] += a[M, K] @ b[K, N], or `=` where `clear` holds. A transpose is an operand's index order."""

    a: Tile
    b: Tile
    c: Tile
    clear: Expr = build.FALSE
    policy: Literal["square", "full_row", "full_col"] = scheduling("square")
    """How the warps divide c."""
    instruction: Literal["wgmma", "tcgen05"] | None = scheduling(None)
    pending: int | None = scheduling(0)
    """How many groups of products may be unfinished afterwards; with None, the program waits by itself."""


@dataclass(frozen=True, eq=False)
class Reduce(Stmt):
    """Combines `source`, which has the target's type, along `axis`. The target has the other axes.

    Unless `clear`, the old target is combined in once. max and min skip NaN unless `propagate_nan`.
    """

    op: str
    source: Tile
    target: Tile
    axis: int
    clear: bool = True
    propagate_nan: bool = False

    @property
    def start(self) -> Expr:
        """What a row starts from, and gives if all of it is skipped. The largest magnitude starts from 0."""
        source = self.source.element
        of_magnitudes = self.op == "max" and isinstance(source, Op) and source.name == "abs" and source.dtype.is_float
        return build.const(0, source.dtype) if of_magnitudes else build.identity(self.op, source.dtype)


@dataclass(frozen=True, eq=False)
class Scan(Stmt):
    """An inclusive "add" or "max" scan. `source` has the target's type and extents."""

    op: str
    source: Tile
    target: Tile
    axis: int
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class TileCall(Stmt):
    """Applies a user's `@triton.jit` function to whole tiles and scalars, and converts the result into `target`."""

    function: Any
    args: tuple[Tile | Expr, ...]
    target: Tile


@dataclass(frozen=True, eq=False)
class Collective(Stmt):
    """Binds `result` from the `value`s of a group of threads.

    A group is `group` threads, `stride` apart: t and u are in one when t % stride == u % stride and
    t // (stride * group) == u // (stride * group). A warp is (32, 1). `op` is

    - one of `ops.COLLECTIVES`: the combination over the group's threads that reach the statement;
    - "shuffle": the value of the warp's lane `lane`, which is in 0..31;
    - "match": a uint32 with a bit for each lane of the warp that reaches the statement with an equal value.
    """

    op: str
    result: Var
    value: Expr
    group: int = 32
    stride: int = 1
    lane: Expr | None = None
    mask: Expr | None = scheduling(None)
    """The lanes that the program says take part, where it is not all of them."""


@dataclass(frozen=True, eq=False)
class Intrinsic(Stmt):
    """Binds `outputs` in each thread, by an operation of `ir.intrinsics` on `args`.

    An operation that is given addresses may touch any element of their buffers. `reads` and `writes` have one such
    element for each, whose indices no analysis can tell, and which is never evaluated.
    """

    op: Any
    outputs: tuple[Var, ...]
    args: tuple[Expr, ...]
    reads: tuple[Expr, ...] = ()
    writes: tuple[Expr, ...] = ()


BINDING = (Let, Atomic, Collective, Intrinsic)
"""The statements that bind variables for the rest of their block."""


@dataclass(frozen=True, eq=False)
class Sync(Stmt):
    """A barrier. With `name`, it is that named barrier for `count` threads; without `wait`, threads only arrive."""

    scope: Literal["warp", "block", "grid"] = "block"
    name: Expr | None = None
    count: int | None = None
    wait: bool = True
    mask: Expr | None = scheduling(None)
    """The lanes that meet at a warp's barrier, where it is not all of them."""


@dataclass(frozen=True, eq=False)
class ClusterSync(Stmt):
    """The barrier of all the threads of a cluster, or one half of it. A `relaxed` arrival orders no memory."""

    arrives: bool = True
    waits: bool = True
    relaxed: bool = False


@dataclass(frozen=True, eq=False)
class Arrive(Stmt):
    """Each thread that reaches this arrives at an mbarrier, or one thread in all if `elected`."""

    barrier: Buffer
    index: Expr
    elected: bool = False
    bytes: Expr | None = scheduling(None)
    """The bytes of TMA copies that the phase also awaits, for each arrival."""
    after: Literal["copy", "tcgen05"] | None = scheduling(None)
    """The arrival is made once the thread's earlier asynchronous operations of this kind are complete."""
    block: Expr | None = None
    """The rank in the cluster of the block that has the barrier, if that may be another."""


@dataclass(frozen=True, eq=False)
class Wait(Stmt):
    """Blocks while the mbarrier's count of completed phases has the parity `parity`."""

    barrier: Buffer
    index: Expr
    parity: Expr


@dataclass(frozen=True, eq=False)
class Print(Stmt):
    """Shows a message, a value, or the lanes of a vector; see `ir.printing`."""

    message: str
    values: tuple[Expr, ...] = ()
    formatted: tuple[str | Expr, ...] = ()
    """The label of a buffer's element, which is then the last value. It is no part of the fingerprint."""


@dataclass(frozen=True, eq=False)
class Assert(Stmt):
    condition: Expr
    message: str = ""
    formatted: str = ""
    """What the user's message came to, where it is an expression. It is no part of the fingerprint."""

    @property
    def text(self) -> str:
        return self.formatted or self.message


@dataclass(frozen=True, eq=False)
class Assume(Stmt):
    """The user's promise that `condition` holds for the rest of the enclosing block."""

    condition: Expr


@dataclass(frozen=True, eq=False)
class Fence(Stmt):
    """Orders the program's memory accesses on the device. Only the hazard pass writes it."""
