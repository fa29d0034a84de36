"""Kernels and whole programs of the tile IR."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tl2triton.errors import Location
from tl2triton.ir import build
from tl2triton.ir.expr import Buffer, Expr, Var, intern_fields
from tl2triton.ir.intrinsics import CSource
from tl2triton.ir.stmt import Assert, Block, Layout, scheduling


@dataclass(frozen=True)
class Note:
    """A decision of the compiler, as `explain()` reports it."""

    kind: Literal["backend", "buffer", "access", "loop", "annotation", "launch"]
    subject: str
    decision: str
    reason: str = ""
    loc: Location | None = None


@dataclass(frozen=True)
class Swizzle:
    """The block order that `T.use_swizzle` asks for."""

    panel: int
    order: Literal["row", "column"] = "row"


@dataclass(frozen=True, eq=False)
class BufferLayout:
    """An annotated layout in full: the element at `axes` is stored at `index`, in shared memory or in registers.

    A fragment's element is held by `thread`, for each value of `replica` below `replicas`. `swizzle` is the width in
    bytes of the panels, where the layout is one of the hardware's swizzles.
    """

    buffer: Buffer
    axes: tuple[Var, ...]
    index: tuple[Expr, ...]
    thread: Expr | None = None
    replica: Var | None = None
    replicas: int = 1
    swizzle: int | None = None
    loc: Location | None = None


@dataclass(frozen=True, eq=False)
class Kernel:
    """One `T.Kernel`. Its on-chip buffers are those that its body touches.

    `grid` and `condition` (the kernel is launched only where it holds) use only sizes and scalar parameters.
    `thread` is the flat thread index, x fastest.
    """

    name: str
    grid: tuple[Expr, Expr, Expr]
    blocks: tuple[Var, Var, Var]
    threads: int
    thread: Var
    body: Block
    condition: Expr = build.TRUE
    swizzle: Swizzle | None = None
    safe_values: Mapping[Buffer, Expr] = field(default_factory=dict)
    """What a global's failed loads give, where it is not 0."""
    l2_hit_ratios: Mapping[Buffer, float] = field(default_factory=dict)
    owners: Mapping[Buffer, Layout] = field(default_factory=dict)
    """The explicit thread layouts of fragments."""
    orders: Mapping[Buffer, tuple[int, ...]] = field(default_factory=dict)
    """For on-chip buffers whose annotated layout is a permutation: their dimensions, fastest first."""
    loc: Location | None = None
    layouts: tuple[BufferLayout, ...] = scheduling(())
    cluster: tuple[int, ...] = (1, 1, 1)
    """The extents of a cluster, where the body joins its blocks."""

    @property
    def is_clustered(self) -> bool:
        return self.cluster != (1, 1, 1)

    def safe_value(self, buffer: Buffer) -> Expr | None:
        """A view has that of its tensor, unless it has its own."""
        return self.safe_values.get(buffer, self.safe_values.get(buffer.root))


@dataclass(frozen=True, eq=False)
class Program:
    """A TileLang function: parameters with distinct names, and kernels launched in order.

    Any other variable in a parameter's shape or strides is a size, bound at each call. A `T.ptr` parameter that no
    `T.make_tensor` gave a shape is an int64 `Var` listed in `pointers`.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    kernels: tuple[Kernel, ...]
    outputs: tuple[int, ...] = ()
    """Positions in `params` of the `T.empty` tensors, in the order that the function returns them."""
    workspaces: tuple[Buffer, ...] = ()
    """`T.alloc_global` buffers, allocated for each call."""
    pointers: frozenset[Buffer | Var] = frozenset()
    """Parameters declared `T.ptr`; each also accepts an integer address."""
    checks: tuple[Assert, ...] = ()
    """Conditions on sizes and scalar parameters, tested before a launch."""
    pass_configs: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    loc: Location | None = None
    c_sources: tuple[CSource, ...] = ()
    c_flags: tuple[str, ...] = ()
    """For the C compiler. Both are empty unless a kernel calls into C."""
    host_mapped: tuple[str, ...] = ()
    """The names of the tensor parameters that may lie in pinned host memory while the kernels run on a GPU."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        intern_fields(self)

    @property
    def sizes(self) -> tuple[Var, ...]:
        """Every variable that is by itself an extent or a stride of a tensor, and so is never negative."""
        tensors = [param for param in self.params if isinstance(param, Buffer)]
        extents = (extent for tensor in tensors for extent in (*tensor.shape, *(tensor.strides or ())))
        return tuple(dict.fromkeys(extent for extent in extents if isinstance(extent, Var)))
