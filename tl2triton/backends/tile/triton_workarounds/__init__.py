"""Passes on lowered IR that steer round faults of Triton 3.6 to 3.9.

Its interpreter shows none of them, but for those of `interpreter.py`.

Each changes only code that can meet its fault, whatever the release, so a translated module is safe under all.
Numbers such as #7749 are those of issues in Triton's repository.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tl2triton.backends.tile.triton_workarounds.alignment import hide_false_alignment
from tl2triton.backends.tile.triton_workarounds.conversions import round_to_fp8
from tl2triton.backends.tile.triton_workarounds.interpreter import complement_by_xor, spread_conditions
from tl2triton.backends.tile.triton_workarounds.layouts import reduce_scattered_axes_by_bits
from tl2triton.backends.tile.triton_workarounds.loops import (
    carry_conditions_last,
    guard_flattening,
    unpipeline_chained_matmuls,
)
from tl2triton.backends.tile.triton_workarounds.reductions import keep_reductions_in_loops, keep_sums_of_products
from tl2triton.hardware.target import PORTABLE
from tl2triton.passes.context import Context


def triton_workarounds(context: Context) -> tuple[Callable[[Any], Any], ...]:
    """They follow the cleanup, which would undo some."""
    target = context.facts.target
    return (
        hide_false_alignment,
        keep_sums_of_products,
        keep_reductions_in_loops,
        *((reduce_scattered_axes_by_bits,) if target is PORTABLE or context.options.step_down else ()),
        guard_flattening,
        carry_conditions_last,
        spread_conditions,
        complement_by_xor,
        *((round_to_fp8,) if target.capability < 90 else ()),
        *((unpipeline_chained_matmuls,) if 100 <= target.capability < 120 else ()),
    )
