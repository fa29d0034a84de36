"""Keeps the verdicts of slow proofs of warp roles, some of which take a minute, for later processes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from tl2triton.cache import compiles, store
from tl2triton.cache.fingerprint import fingerprint
from tl2triton.ir import visit
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Stmt
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.proof import TooLong, prove_order
from tl2triton.passes.serialize.sequence import PROVER

_SLOW_SECONDS = 0.25
_TOO_LONG = "too long"


@contextlib.contextmanager
def remembered() -> Iterator[None]:
    """Round the lowering of a program."""
    token = PROVER.set(_prove)
    try:
        yield
    finally:
        PROVER.reset(token)


def _prove(kernel: Kernel, context: Context) -> list[Stmt] | None:
    """A wait that may hang is known by its line, and is kept as the number of a statement on that line."""
    stmts, facts = list(visit.walk(kernel.body)), context.facts
    key = store.key(fingerprint(kernel, context.program, facts.ragged, facts.overlapping, bare=True))
    if entry := store.load("proofs", key):
        verdict = entry["verdict"]
        if verdict == _TOO_LONG:
            raise TooLong
        return verdict and [stmts[number] for number in verdict]
    start = time.monotonic()

    def keep(verdict: object) -> None:
        if time.monotonic() - start >= _SLOW_SECONDS:
            store.save("proofs", key, {"verdict": verdict, "releases": compiles.releases()})

    try:
        hanging = prove_order(kernel, context)
    except TooLong:
        keep(_TOO_LONG)
        raise
    numbers = {stmt.loc: number for number, stmt in enumerate(stmts)}
    if all(wait.loc in numbers for wait in hanging or ()):
        keep(hanging and [numbers[wait.loc] for wait in hanging])
    return hanging
