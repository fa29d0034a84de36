"""Prefetches into a cache, which change no value."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays
from tl2triton.frontend.arrays import Pointer
from tl2triton.frontend.builder import current
from tl2triton.ir.dtypes import INT64
from tl2triton.ir.expr import Op, Space
from tl2triton.ir.schedule import Prefetch
from tl2triton.language import c_sources

__all__ = ["prefetch_l1", "prefetch_l2", "prefetchu_l1"]

_ONLY_PREFETCHES = r"""
    \b{name} \s*\( [^,()]*\* [^,()]*? (\w+) \s*\) \s*\{{
    \s* (?:asm|__asm__) (?:\s+(?:volatile|__volatile__))? \s*\(
    \s* "\s* prefetch(?:\.global)?\.(L1|L2(?:::evict_(?:last|normal))?) \s* \[%0\]; \s*(?:\\n)?"
    \s*:\s*:\s* "l"\( (?:__cvta_generic_to_global\(\1\)|\1) \) (?:\s*:\s*"memory")? \s*\);
    \s* (?:return \s+ (0|[1-9]\d*); \s*)? \}}
"""


def _prefetch(addr: Any, level: str, spelling: str) -> None:
    pointer = arrays.pointer(addr, f"the operand of T.{spelling}")
    if pointer.array.space in (Space.SHARED, Space.FRAGMENT):
        raise CompileError(f"T.{spelling} takes global or local memory, and {pointer.array.name} is neither")
    if pointer.array.buffer.space is Space.GLOBAL:
        current().emit(Prefetch(Op("address", (pointer.element(0),), INT64), level, spelling=spelling))


def prefetch_l1(addr: Any) -> None:
    """Brings the line that holds an element into the L1 cache."""
    _prefetch(addr, "L1", "prefetch_l1")


def prefetchu_l1(addr: Any) -> None:
    """Brings the line that holds an element into the cache of uniform loads."""
    _prefetch(addr, "uniform", "prefetchu_l1")


def prefetch_l2(addr: Any, eviction_policy: str | None = None) -> None:
    """Brings the line that holds an element into the L2 cache."""
    if eviction_policy not in (None, "evict_normal", "evict_last"):
        raise CompileError(f'eviction_policy must be "evict_normal" or "evict_last", got {eviction_policy!r}')
    _prefetch(addr, f"L2::{eviction_policy}" if eviction_policy else "L2", "prefetch_l2")


def written_in_c(name: Any, operands: Sequence[Any]) -> Callable[..., Any] | None:
    """Stands for an imported function that is one prefetch of its argument, so that it runs on any device."""
    if not isinstance(name, str) or len(operands) != 1 or not isinstance(pointer := operands[0], Pointer):
        return None
    code = c_sources.imported_code()
    found = re.search(_ONLY_PREFETCHES.format(name=re.escape(name)), code, re.VERBOSE)
    if not found or len(re.findall(rf"\b{re.escape(name)}\b", code)) > 1 or re.search(r"#\s*if", code):
        return None

    def function(_: Any) -> int:
        if pointer.array.space is Space.GLOBAL:
            _prefetch(pointer, found[2], "call_extern")
        return int(found[3] or 0)

    return function
