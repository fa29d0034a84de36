"""The passes that make naive lowered code read as if a person wrote it, without changing what it computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tl2triton.lir.cleanup.bounds import drop_true_masks
from tl2triton.lir.cleanup.conditions import assign_long_conditions
from tl2triton.lir.cleanup.copies import fold_copies, widen_once
from tl2triton.lir.cleanup.cse import name_repeated_values
from tl2triton.lir.cleanup.dce import remove_dead_code, remove_unused_arguments
from tl2triton.lir.cleanup.folding import fold_values
from tl2triton.lir.cleanup.infinities import drop_infinite_bounds
from tl2triton.lir.cleanup.name_hints import name_temporaries
from tl2triton.lir.cleanup.ranges import place_ranges
from tl2triton.lir.cleanup.selections import merge_arms
from tl2triton.lir.cleanup.value_numbering import reuse_variables

CLEANUP: tuple[Callable[[Any], Any], ...] = (
    assign_long_conditions,
    merge_arms,
    fold_values,
    # Dead stores go first, since only a variable that is assigned once may stand in for its value.
    remove_dead_code,
    drop_true_masks,
    drop_infinite_bounds,
    name_repeated_values,
    reuse_variables,
    remove_dead_code,
    fold_copies,
    widen_once,
    place_ranges,
    name_temporaries,
    remove_unused_arguments,
)
"""Each takes a `LoweredKernel` or a `LoweredFunction`, and gives the same kind."""
