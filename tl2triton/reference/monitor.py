"""What the evaluator reports as it runs. This base class only prints; the sanitizer listens."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from typing import Literal

from tl2triton.errors import Location, SanitizerWarning
from tl2triton.ir.stmt import Assume, Stmt
from tl2triton.reference.lanes import Lanes
from tl2triton.reference.memory import Elements
from tl2triton.reference.scalars import Array

Kind = Literal["read", "write", "update", "atomic read"]
"""An update is an atomic, or one step of an accumulation."""


class Monitor:
    checks_barriers = False
    """Whether barriers are held to what changes no value: the bytes of copies, and one count for all who meet."""

    def begin(self, stmt: Stmt, lanes: Lanes) -> None:
        """`lanes` start a statement, or test a `While` again."""

    def access(self, kind: Kind, elements: Elements, lanes: Lanes, values: Array | None = None) -> None:
        """`lanes` are about to touch `elements`; a write stores `values`."""

    def out_of_range(self, elements: Elements, inside: Array, lanes: Lanes) -> None:
        """Not all of `elements` are `inside` their buffer."""

    def broken(self, promise: Assume) -> None:
        """The condition of `promise` is false."""

    def write(self, text: str) -> None:
        """`T.print` shows these lines."""
        print(text, end="")

    def release(self, actor: Hashable, signal: Hashable) -> None:
        """What `actor` did so far comes before whatever follows a later `acquire` of `signal`."""

    def acquire(self, actor: Hashable, signal: Hashable) -> None:
        """See `release`."""

    def grid_barrier(self) -> None:
        """Every block has reached a grid barrier, or the end of the kernel."""

    def block_ended(self, block: tuple[int, ...]) -> None:
        """The block's on-chip memory is gone."""


def cite(loc: Location | None) -> str:
    return f"{loc}: {loc.text}" if loc else "an unknown line"


def finding(loc: Location | None, message: str, *details: str) -> str:
    head = [f"{loc}: {message}", f"    {loc.text}"] if loc else [message]
    while loc and (loc := loc.caller):
        head.append(f"  called from {cite(loc)}")
    return "\n".join([*head, *(f"  {detail}" for detail in details)])


def warn(loc: Location | None, message: str, *details: str) -> None:
    """Python shows the warning as that of the kernel's line."""
    file, line = (loc.file, loc.line) if loc else ("<kernel>", 0)
    warnings.warn_explicit(finding(loc, message, *details), SanitizerWarning, file, line)
