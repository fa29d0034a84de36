"""A name for a program that is the same in every process and release, and changes with its meaning.

Tuning results and the operators in exported graphs go by it, so the text that is hashed is a stored format.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tl2triton.cache import store
from tl2triton.cache.code import c_without_comments, python_digest
from tl2triton.codegen.embed import Carrier
from tl2triton.codegen.names import Names
from tl2triton.ir.dtypes import DType
from tl2triton.ir.intrinsics import CSource

_IGNORED = ("loc", "notes", "pass_configs", "formatted")
_FIELDS_OF_V1 = {
    "Const": "value dtype",
    "Var": "name dtype",
    "Op": "name args dtype",
    "Apply": "function args dtype",
    "Load": "buffer indices",
    "Buffer": "name dtype shape space strides base arrive_counts",
    "Tile": "axes extents element",
    "Layout": "axes thread",
    "Let": "var value",
    "Store": "target value",
    "Atomic": "op target value result order",
    "For": "var start stop step body kind stages",
    "Parallel": "axes extents body layout per_thread",
    "If": "condition body orelse",
    "While": "condition body",
    "Jump": "kind",
    "Gemm": "a b c clear",
    "Reduce": "op source target axis clear propagate_nan",
    "Scan": "op source target axis reverse",
    "TileCall": "function args target",
    "Collective": "op result value group stride lane",
    "Sync": "scope name count wait",
    "Arrive": "barrier index elected",
    "Wait": "barrier index parity",
    "Print": "message values",
    "Assert": "condition message",
    "Assume": "condition",
    "Swizzle": "panel order",
    "Kernel": "name grid blocks threads thread body condition swizzle safe_values l2_hit_ratios owners orders",
    "Program": "name params kernels outputs workspaces pointers checks",
    "Target": "name backend capability shared_bytes multiprocessors warp_size registers",
    "Facts": "target unaligned ragged wide overlapping large_grid small_grid",
    "Options": "access schedule fast_math num_warps num_stages fuse_steps merge_blocks overlap persistent step_down",
    "ProfileArgs": """
        warmup rep timeout supply_type ref_prog supply_prog rtol atol max_mismatched_ratio skip_check
        manual_check_prog cache_input_tensors backend early_stop early_stop_factor
    """,
}
"""The fields that are written by position. Never add to this table: see `later_fields`."""


def first_fields(item: Any) -> dict[str, Any]:
    """The values of the fields that a class had in the first release."""
    return {name: getattr(item, name) for name in _FIELDS_OF_V1.get(type(item).__name__, "").split()}


def later_fields(item: Any) -> dict[str, Any]:
    """The values of the other fields, where they are not the default. So adding a field renames nothing."""
    known = (*first_fields(item), *_IGNORED)
    values = {field: getattr(item, field.name) for field in dataclasses.fields(item) if field.name not in known}
    return {field.name: v for field, v in values.items() if type(v) is not type(field.default) or v != field.default}


def fingerprint(*items: Any, bare: bool = False) -> str:
    """Takes IR, options and plain values. Closure values and macros are already part of the IR.

    With `bare`, the comments in Triton functions and in C do not count. Without either, it changes nothing.
    """
    numbers: dict[int, int] = {}
    carrier = Carrier(Names())

    def text(item: Any) -> str:
        if bare and isinstance(item, CSource):
            return f"C({c_without_comments(item.text)!r})"
        if dataclasses.is_dataclass(item) and not isinstance(item, DType):
            # Variables and buffers are told apart by identity, not by name.
            if id(item) in numbers:
                return f"#{numbers[id(item)]}"
            numbers[id(item)] = len(numbers)
            fields = (*first_fields(item).values(), *sorted(later_fields(item).items()))
            return f"{type(item).__name__}({','.join(map(text, fields))})"
        if isinstance(item, Mapping):
            return f"{{{','.join(f'{text(key)}:{text(value)}' for key, value in item.items())}}}"
        if isinstance(item, tuple | list):
            return f"[{','.join(map(text, item))}]"
        if isinstance(item, set | frozenset):
            return text(sorted(item, key=lambda member: getattr(member, "name", member)))
        return carrier.refer(item) if callable(item) else repr(item)

    described, listing = text(items), _listing(carrier.definitions)
    described += python_digest(listing) if bare and carrier.definitions else listing
    return store.digest(described)


def _listing(definitions: Sequence[Any]) -> str:
    """The user's Triton functions and their constants. They are laid out here, so the printer is free to change."""
    text, gap = "", 0
    for definition in definitions:
        own = 3 if definition.text.startswith("@") else 2
        text += "\n" * max(gap, own) + definition.text.rstrip()
        gap = own
    return text.lstrip("\n") + "\n"
