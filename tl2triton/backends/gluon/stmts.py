"""The statements that this back end adds to tile IR, and its plan for a kernel."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tl2triton.backends.gluon.divergence import Team
from tl2triton.backends.gluon.layouts import Layout
from tl2triton.errors import Location
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.program import BufferLayout
from tl2triton.ir.stmt import Stmt
from tl2triton.passes.serialize.races import Race


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """All of `team` meet or, with None, the lanes of each warp that come here."""

    team: Team | None
    fences: bool = False
    """Whether it also shows earlier writes of shared memory to wgmma."""
    spans_grid: bool = False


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
    may_hang: set[Location | None] = field(default_factory=set)
    """The lines of the waits that some calls never end."""
    races: list[Race] = field(default_factory=list)

    @property
    def shared_bytes(self) -> int:
        return max((place.offset + place.size for place in self.storage.values()), default=0)
