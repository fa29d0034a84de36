"""The last pass: makes naive lowered code read as if a person wrote it, without changing what it computes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from tl2triton.lir.cleanup.cse import name_repeats
from tl2triton.lir.cleanup.dce import drop_dead
from tl2triton.lir.cleanup.value_numbering import number, restore
from tl2triton.lir.nodes import Assign, Block, Do, LoweredKernel, PointerArg, ScratchArg, Stmt, Symbol, Value
from tl2triton.lir.visit import map_blocks, operands, symbols_in, walk


def tidy(kernel: LoweredKernel) -> LoweredKernel:
    pointers = {arg.symbol for arg in kernel.args if isinstance(arg, PointerArg | ScratchArg)}
    body = tidy_steps(kernel.body, [arg.symbol for arg in kernel.args], pointers)
    read = _reads(body)
    return replace(kernel, args=tuple(arg for arg in kernel.args if read[arg.symbol]), body=body)


def tidy_steps(body: Block, params: Collection[Symbol], pointers: Collection[Symbol] = ()) -> Block:
    # Dead stores go first, since only a variable that is assigned once may stand in for its value.
    body = name_repeats(number(drop_dead(body), params), pointers)
    body = drop_dead(restore(number(body, params)))
    return _fold_copies(body, _reads(body))


def tidy_function(body: Block, params: Collection[Symbol], result: Value) -> tuple[Block, Value]:
    """A device function's statements, and what it returns."""
    *stmts, last = tidy_steps((*body, Do(result)), params)
    return tuple(stmts), operands(last)[0]


def _reads(body: Block) -> Counter[Symbol]:
    return Counter(symbol for stmt in walk(body) for symbol in symbols_in(operands(stmt)))


def _fold_copies(body: Block, reads: Counter[Symbol]) -> Block:
    """`t = value; x = t` becomes `x = value` where nothing else reads `t`."""
    out: list[Stmt] = []
    for stmt in body:
        last = out[-1] if out else None
        copied = stmt.value if isinstance(stmt, Assign) else None
        if isinstance(stmt, Assign) and isinstance(last, Assign) and copied is last.target and reads[last.target] == 1:
            out[-1] = replace(last, target=stmt.target)
        else:
            out.append(map_blocks(stmt, lambda block: _fold_copies(block, reads)))
    return tuple(out)
