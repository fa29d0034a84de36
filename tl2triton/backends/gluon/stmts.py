"""The statements that this back end adds to tile IR, and its plan for a kernel."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tl2triton.backends.gluon.boxes import Box
from tl2triton.backends.gluon.divergence import Team
from tl2triton.backends.gluon.layouts import Layout
from tl2triton.backends.gluon.sites import extents_of
from tl2triton.backends.gluon.sparsity import Sparsity
from tl2triton.errors import Location
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.program import BufferLayout, Kernel
from tl2triton.ir.stmt import Block, Parallel, Stmt
from tl2triton.lir.nodes import Assembly
from tl2triton.passes.serialize.races import Race


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """All of `team` meet or, with None, the lanes of each warp that come here."""

    team: Team | None
    fences: bool = False
    """Whether it also shows earlier writes of shared memory to wgmma."""
    spans_grid: bool = False
    drains: bool = False
    """Whether TMA stores must first have read their sources."""


@dataclass(frozen=True, eq=False)
class Combine(Stmt):
    """Gives each holder of an element of a `Partial` fragment the total over its holders in the same warp.

    Until `lanes` is set, it stands for the total over all of them.
    """

    buffer: Buffer
    lanes: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Exit(Stmt):
    """Ends the threads that reach it."""


@dataclass(eq=False)
class Channel:
    """Shared buffers that the producer fills together, in a ring of slots. The IR names only the slot that is held.

    Each slot has two mbarriers in `barriers`: one that says that it is full, and one that it is empty.
    """

    buffers: tuple[Buffer, ...] = field(repr=False)
    barriers: Buffer = field(repr=False)
    slot: Buffer
    phase: Buffer = field(repr=False)
    """Two of each thread's registers."""
    by_threads: bool
    """Whether some fill is by cp.async, in which all the producer's threads take part."""
    is_refilled: bool
    steps: int
    """The most slots that it has a use for."""
    fills: int
    """The most times that a block fills it."""


@dataclass(frozen=True, eq=False)
class Fill(Stmt):
    """The producer waits until a channel's next slot is empty, and starts the copies in `body`."""

    channel: Channel
    body: Block


@dataclass(frozen=True, eq=False)
class Acquire(Stmt):
    """The consumers move on to a channel's next slot, and wait until it is full."""

    channel: Channel


@dataclass(frozen=True, eq=False)
class Release(Stmt):
    """Each warp hands back the slot that it acquired last or, with `lag`, that many before."""

    channel: Channel
    lag: int = 0


@dataclass(frozen=True, eq=False)
class Finish(Stmt):
    """Waits for all but the last `pending` products. Those of `products` are then over, and `results` can be read."""

    pending: int
    products: frozenset[Var] = frozenset()
    results: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class Partial:
    """A fragment in which the holders of an element each gather a part of its reduction."""

    op: str
    propagate_nan: bool = False


@dataclass(frozen=True, eq=False)
class Registers:
    """The register that one access to a fragment means in each slot, given the indices of some unrolled loops."""

    counters: tuple[Var, ...]
    of_step: dict[tuple[int, ...], np.ndarray]


@dataclass(frozen=True)
class Product:
    """How the warps of a team divide a matrix product, and with which instruction."""

    instruction: Literal["mma", "wgmma"]
    team: Team
    rows: int
    columns: int
    """The warps along each axis of the result."""
    in_pairs: bool = False
    """Whether a tf32 sum is taken in an order of its own, which gives an operand the layout of a result."""
    describes_left: bool = field(default=False, compare=False)
    """Whether wgmma reads the left operand from shared memory, and not from registers."""
    sparsity: Sparsity | None = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class Storage:
    """A buffer's place in shared memory, in bytes."""

    offset: int
    size: int
    swizzle: int = 0
    """The width of its panels, if it has one of the hardware's swizzles."""
    layout: BufferLayout | None = None
    """The annotated layout of its last dimensions, whose places run over `extents`."""
    extents: tuple[int, ...] = ()
    stride: int = 0
    """From one slot of a ring to the next."""

    def overlaps(self, other: Storage) -> bool:
        return self.offset < other.offset + other.size and other.offset < self.offset + self.size


@dataclass
class Plan:
    """What the passes have decided. Parallel loops and the operands of products go by their first axis."""

    frugal: bool = False
    """Whether to do without wgmma and deep prefetching, since the kernel did not fit with them."""
    owned: set[Var] = field(default_factory=set)
    """The parallel loops whose results show which thread runs an iteration."""
    partials: dict[Buffer, Partial] = field(default_factory=dict)
    products: dict[Var, Product] = field(default_factory=dict)
    layouts: dict[Var | Buffer, Layout] = field(default_factory=dict)
    registers: dict[Buffer, Registers] = field(default_factory=dict)
    """Each access to a fragment gets a view of it, as a key here."""
    temporaries: set[Buffer] = field(default_factory=set)
    """Shared buffers that hold nothing from one iteration of a loop to the next."""
    private: set[Buffer] = field(default_factory=set)
    """Shared buffers that stand for local arrays."""
    storage: dict[Buffer, Storage] = field(default_factory=dict)
    resident_blocks: int = 1
    """How many blocks must fit in a multiprocessor's registers."""
    cooperative: bool = False
    """Whether all the blocks must be resident at once."""
    launch_registers: int = 255
    divides_registers: bool = False
    is_unproved: bool = False
    """Whether the search for an order of the roles has failed."""
    may_hang: set[Location | None] = field(default_factory=set)
    """The lines of the waits that some calls never end."""
    races: list[Race] = field(default_factory=list)
    boxes: dict[Var, Box] = field(default_factory=dict)
    """The parallel loops that TMA carries out."""
    producer: Kernel | None = None
    """What the warps after the kernel's own threads run."""
    loads_first: bool = False
    """Whether each fill has a slot of its own. The first warps then run the producer before their own work."""
    stages: dict[Channel, int] = field(default_factory=dict)
    role_registers: tuple[int, int] | None = None
    """Those of the consumers and of the producer, where they divide them."""
    laid_out: set[Var] = field(default_factory=set)
    """The loops that keep an order which the program states."""
    declarations: Assembly | None = None
    """The variables of the program's CUDA C."""
    is_as_written: bool = False
    """Whether the roles run side by side with no proof, since no analysis follows all that they do."""
    block_loop: Var | None = None
    """The index of the loop in which a resident program runs one block after another."""

    def add_box(self, loop: Parallel, box: Box, present: np.ndarray) -> None:
        """No thread runs the loop itself, and any of those present may start it."""
        self.boxes[loop.axes[0]] = box
        self.layouts[loop.axes[0]] = Layout.of(extents_of(loop), [np.zeros((1, 1), np.int64)] * len(loop.axes), present)

    @property
    def has_wgmma(self) -> bool:
        return any(product.instruction == "wgmma" for product in self.products.values())

    @property
    def has_spare_warps(self) -> bool:
        return bool(self.producer) and not self.loads_first

    @property
    def channels(self) -> dict[Buffer, Channel]:
        return {buffer: channel for channel in self.stages for buffer in channel.buffers}

    @property
    def shared_bytes(self) -> int:
        return max((place.offset + place.size for place in self.storage.values()), default=0)
