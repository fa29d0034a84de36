"""Corrects the conversions that Triton rounds wrongly before sm_90."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.ir.dtypes import E4M3, E5M2, FLOAT32
from tl2triton.lir.nodes import Call, Literal, Lowered, Value
from tl2triton.lir.ops import call
from tl2triton.lir.rewrite import map_values
from tl2triton.lir.visit import all_values

_HELPERS = {E4M3: "to_e4m3", E5M2: "to_e5m2"}


def round_to_fp8(lowered: Lowered) -> Lowered:
    """Triton first truncates to float16. Before sm_89 it also takes ties away from zero, and does not saturate."""

    def change(_: Value, value: Value) -> Value:
        if not (isinstance(value, Call) and value.op in ("cast", "to") and value.type.dtype in _HELPERS):
            return value
        source = value.args[0]
        rounds = source.type.dtype is FLOAT32 and not isinstance(source, Literal)
        return call(_HELPERS[value.type.dtype], value.type, source) if rounds else value

    needed = any(value.type.dtype in _HELPERS for value in all_values(lowered.body))
    return replace(lowered, body=map_values(lowered.body, change)) if needed else lowered
