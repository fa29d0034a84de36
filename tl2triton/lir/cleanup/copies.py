"""Removes variables that only carry a value to the next statement."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tl2triton.lir.nodes import Assign, Block, Lowered, Stmt, Symbol
from tl2triton.lir.visit import map_blocks, reads_in


def fold_copies(lowered: Lowered) -> Lowered:
    """`t = value; x = t` becomes `x = value` where nothing else reads `t`."""
    return replace(lowered, body=_folded(lowered.body, reads_in(lowered.body)))


def _folded(body: Block, reads: Counter[Symbol]) -> Block:
    out: list[Stmt] = []
    for stmt in body:
        last = out[-1] if out else None
        copied = stmt.value if isinstance(stmt, Assign) else None
        if isinstance(stmt, Assign) and isinstance(last, Assign) and copied is last.target and reads[last.target] == 1:
            out[-1] = replace(last, target=stmt.target)
        else:
            out.append(map_blocks(stmt, lambda block: _folded(block, reads)))
    return tuple(out)
