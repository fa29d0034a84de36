"""The state of one barrier, and how to tell of it in a deadlock."""

from __future__ import annotations

from dataclasses import dataclass, field

from tl2triton.ir.stmt import Stmt
from tl2triton.reference.monitor import cite


@dataclass
class Bytes:
    """What a phase of an mbarrier awaits of TMA copies.

    `T.tma_copy` announces its own bytes and a gather does not, so a program may state all of them or the gathers'.
    """

    stated: int = 0
    copied: int = 0
    gathered: int = 0
    stated_at: Stmt | None = None

    @property
    def are_balanced(self) -> bool:
        return self.stated in (0, self.copied, self.gathered)

    def __str__(self) -> str:
        where = cite(self.stated_at.loc if self.stated_at else None)
        return f"its copies bring {self.copied} bytes, but {self.stated} are expected at {where}"


@dataclass(eq=False)
class Barrier:
    """An mbarrier, or a numbered barrier. A phase ends after `count` arrivals, once its bytes are there."""

    name: str
    count: int
    phases: int = 0
    arrived: int = 0
    last_arrival: Stmt | None = None
    bytes: Bytes = field(default_factory=Bytes)
    unseen: Bytes | None = None
    """The bytes of a phase that has ended, until a thread waits for it or the next one is begun."""

    def arrive(self, arrivals: int, stmt: Stmt) -> None:
        self.arrived, self.last_arrival, self.unseen = self.arrived + arrivals, stmt, None
        self._settle()

    def expect(self, size: int, stmt: Stmt) -> None:
        self.bytes.stated += size
        self.bytes.stated_at, self.unseen = stmt, None

    def receive(self, size: int, is_gather: bool) -> Bytes | None:
        """Gives the bytes of the last phase if the copy comes too late for it."""
        if self.unseen and self.unseen.stated:
            self.unseen.copied += size
            return self.unseen
        self.bytes.copied += size
        self.bytes.gathered += size * is_gather
        self._settle()
        return None

    def state(self) -> str:
        lines = [f"{self.name} has ended {self.phases} phase(s); the next has {self.arrived} of {self.count} arrivals"]
        if not self.bytes.are_balanced:
            lines.append(str(self.bytes))
        last = self.last_arrival
        lines.append(f"the last arrival was at {cite(last.loc)}" if last else "nothing has ever arrived at it")
        return "\n".join(lines)

    def _settle(self) -> None:
        if self.arrived >= self.count and self.bytes.are_balanced:
            ended, self.arrived = divmod(self.arrived, self.count)
            self.phases, self.unseen, self.bytes = self.phases + ended, self.bytes, Bytes()
