"""The last pass: makes naive lowered code read as if a person wrote it, without changing what it computes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from tl2triton.lir.cleanup.cse import name_repeats
from tl2triton.lir.cleanup.dce import drop_dead
from tl2triton.lir.cleanup.value_numbering import number, restore
from tl2triton.lir.nodes import Assign, Do, LoweredKernel, PointerArg, ScratchArg, Step, Steps, Symbol, Value
from tl2triton.lir.visit import map_blocks, operands, symbols_in, walk


def tidy(kernel: LoweredKernel) -> LoweredKernel:
    pointers = {arg.symbol for arg in kernel.args if isinstance(arg, PointerArg | ScratchArg)}
    body = tidy_steps(kernel.body, [arg.symbol for arg in kernel.args], pointers)
    read = _reads(body)
    return replace(kernel, args=tuple(arg for arg in kernel.args if read[arg.symbol]), body=body)


def tidy_steps(body: Steps, params: Collection[Symbol], pointers: Collection[Symbol] = ()) -> Steps:
    # Dead stores go first, since only a variable that is assigned once may stand in for its value.
    body = name_repeats(number(drop_dead(body), params), pointers)
    body = drop_dead(restore(number(body, params)))
    return _fold_copies(body, _reads(body))


def tidy_function(body: Steps, params: Collection[Symbol], result: Value) -> tuple[Steps, Value]:
    """A device function's steps, and what it returns."""
    *steps, last = tidy_steps((*body, Do(result)), params)
    return tuple(steps), operands(last)[0]


def _reads(body: Steps) -> Counter[Symbol]:
    return Counter(symbol for step in walk(body) for symbol in symbols_in(operands(step)))


def _fold_copies(body: Steps, reads: Counter[Symbol]) -> Steps:
    """`t = value; x = t` becomes `x = value` where nothing else reads `t`."""
    out: list[Step] = []
    for step in body:
        last = out[-1] if out else None
        copied = step.value if isinstance(step, Assign) else None
        if isinstance(step, Assign) and isinstance(last, Assign) and copied is last.target and reads[last.target] == 1:
            out[-1] = replace(last, target=step.target)
        else:
            out.append(map_blocks(step, lambda block: _fold_copies(block, reads)))
    return tuple(out)
