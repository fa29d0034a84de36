"""What the passes specialise a program on: facts about a call, and the user's options."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tl2triton.errors import Location
from tl2triton.hardware.target import PORTABLE, TARGETS, Target
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Expr
from tl2triton.ir.program import Kernel, Note, Program

BACKENDS = ("auto", "triton", "gluon")

OWN_BARRIERS = "tl.disable_thread_storage_sync"
"""The pass config by which a program says that it orders its threads' accesses itself."""


@dataclass(frozen=True)
class Facts:
    """What a variant of a program may assume. The defaults describe the usual call."""

    target: Target = PORTABLE
    unaligned: frozenset[str] = frozenset()
    """Tensors that are empty, or whose address is no multiple of 16 bytes."""
    ragged: frozenset[str] = frozenset()
    """Sizes and integer scalar parameters that are no multiple of 16."""
    wide: bool = False
    """Whether an offset into a tensor of dynamic shape may pass 2**31."""
    overlapping: bool = False
    """Whether a tensor that is written may share memory with another argument."""
    large_grid: bool = False
    """Whether a dynamic second or third grid axis may pass 65,535."""
    small_grid: bool = False
    """Whether a kernel with a product has a dynamic grid of fewer than four blocks for each multiprocessor."""
    standalone: bool = False
    """Whether the code is for a translated module, which may meet another Triton and, if portable, any GPU."""


@dataclass(frozen=True)
class Options:
    """The user's choices. A schedule field left as None is the planner's to choose."""

    access: Literal["descriptor", "block_ptr", "pointers"] | None = None
    schedule: Literal["auto", "literal"] = "auto"
    fast_math: bool = False
    num_warps: int | None = None
    num_stages: int | None = None
    fuse_steps: int | None = None
    """How many steps of a product's pipelined loop become one."""
    merge_blocks: int | None = None
    """How many neighbouring blocks become one."""
    overlap: bool | None = None
    """Whether a loop's last product runs beside the next step's arithmetic."""
    persistent: bool | None = None
    step_down: int = 0
    """How many faster plans did not fit the device; see `backends.tile.plan.PLAN_STEPS`."""
    fp_fusion: bool = True
    """Whether a product may be fused into the sum that takes it, and so go unrounded."""
    flush_subnormals: bool = False
    """Whether fp32 arithmetic takes and gives zero in place of a subnormal number."""
    backend: Literal["auto", "triton", "gluon"] = "auto"
    """Which back end makes a GPU's code. With "auto", `TL2TRITON_BACKEND` says, or else the planner."""

    def rounding_as(self, other: Options) -> Options:
        return replace(self, fp_fusion=other.fp_fusion, flush_subnormals=other.flush_subnormals)


@dataclass
class Context:
    """What every pass is given beside the kernel."""

    program: Program
    facts: Facts = field(default_factory=Facts)
    options: Options = field(default_factory=Options)
    notes: list[Note] = field(default_factory=list)
    index_names: dict[Expr, str] = field(default_factory=dict)
    """What the author called the index arithmetic that was put in place of its variable."""

    @property
    def planned_for(self) -> Target:
        """The device to be fast on. A portable module is planned for a large one, and has fewer stages on others."""
        is_open = self.facts.standalone and self.facts.target is PORTABLE and self.options.step_down < 2
        return TARGETS["sm_90"] if is_open else self.facts.target

    @property
    def may_reshape_products(self) -> bool:
        """Whether the passes may change a product's tiles and order without being asked."""
        return self.options.schedule == "auto" and self.planned_for.has_wgmma and not self.options.step_down

    def note(self, kind: Any, subject: str, decision: str, reason: str = "", loc: Location | None = None) -> None:
        note = Note(kind, subject, decision, reason, loc)
        if note not in self.notes:
            self.notes.append(note)

    def scope(self, kernel: Kernel) -> Scope:
        """What is known about integers at the top of a kernel."""
        return Scope.of(self.program, kernel, self.facts.ragged)


Pass = Callable[[Kernel, Context], Kernel]
"""Takes tile IR to tile IR."""
