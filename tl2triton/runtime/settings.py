"""Checks the settings that a kernel is made with, and puts them in the compiler's terms."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from tl2triton.hardware.device import target_named
from tl2triton.hardware.target import TARGETS, Target
from tl2triton.ir.algebra import is_power_of_two
from tl2triton.ir.expr import Buffer
from tl2triton.ir.program import Program
from tl2triton.passes.context import Options

_KINDS = ("auto", "cuda", "hip", "rocm", "cutedsl", "llvm", "c", "cpu")
_CHOICES = {"access": (None, "descriptor", "block_ptr", "pointers"), "schedule": ("auto", "literal")}
_SWITCHES = ("fast_math", "overlap", "persistent", "fp_fusion")


def output_positions(program: Program, out_idx: Any) -> list[int]:
    """The parameters that a call allocates and returns, counted from the first."""
    given = [] if out_idx is None else list(out_idx) if isinstance(out_idx, list | tuple | range) else [out_idx]
    count, positions = len(program.params), list[int]()
    for index in given:
        if not hasattr(index, "__index__"):
            raise TypeError(f"out_idx: expected an integer or a list of them, got {out_idx!r}")
        if not -count <= index < count:
            raise ValueError(f"out_idx: expected positions from {-count} to {count - 1}, got {index}")
        param = program.params[index]
        if not isinstance(param, Buffer):
            raise ValueError(f"out_idx: expected the position of a tensor, got that of the scalar {param.name}")
        if operator.index(index) % count in positions:
            raise ValueError(f"out_idx: {param.name} is named twice")
        positions.append(operator.index(index) % count)
    if program.outputs and positions not in ([], list(program.outputs)):
        raise ValueError(f"out_idx: {program.name} returns tensors from T.empty, which are already its outputs")
    return positions or list(program.outputs)


def named_target(target: Any) -> Target | None:
    """The architecture in a name, in TVM's spelling of a target or in a dict; None where it is left to the device."""
    if target is None or isinstance(target, Target):
        return target
    text = f"{target.get('kind')} {target}" if isinstance(target, Mapping) else str(target)
    if text.partition(" ")[0] not in _KINDS:
        return target_named(text)
    found = re.search(r"sm_\d+|gfx\w+", text)
    return TARGETS.get(found[0]) if found else None


def compiler_options(options: Options | Mapping[str, Any] | None, pass_configs: Mapping[Any, Any]) -> Options:
    if not isinstance(options, Options):
        known = [field.name for field in fields(Options)]
        for name in options or ():
            if name not in known:
                raise TypeError(f"unknown option {name!r}; expected one of {', '.join(known)}")
        options = Options(**options or {})
    for name, choices in {**_CHOICES, **dict.fromkeys(_SWITCHES, (None, True, False))}.items():
        if getattr(options, name) not in choices:
            raise ValueError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {getattr(options, name)!r}")
    for name in ("num_warps", "num_stages", "fuse_steps", "merge_blocks"):
        value = getattr(options, name)
        if value is not None and not (isinstance(value, int) and value > 0):
            raise ValueError(f"{name}: expected a positive integer, got {value!r}")
    if options.num_warps and not (is_power_of_two(options.num_warps) and options.num_warps <= 32):
        raise ValueError(f"num_warps: expected a power of two up to 32, got {options.num_warps}")
    configs = {getattr(key, "value", key): value for key, value in pass_configs.items()}
    return replace(options, fast_math=True) if configs.get("tl.enable_fast_math") else options
