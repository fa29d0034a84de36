"""Checks the settings that a kernel is made with, and puts them in the compiler's terms."""

from __future__ import annotations

import contextlib
import operator
import re
import shlex
import warnings
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from tl2triton.errors import Location, UnsupportedError
from tl2triton.hardware.device import target_named
from tl2triton.hardware.target import Target
from tl2triton.ir import visit
from tl2triton.ir.algebra import is_power_of_two
from tl2triton.ir.expr import Buffer
from tl2triton.ir.printer import show
from tl2triton.ir.program import Note, Program
from tl2triton.passes.context import BACKENDS, OWN_BARRIERS, Options
from tl2triton.runtime import compile_flags, pass_configs

Ignored = dict[str, str | None]
"""Why each of some settings changes no result; None for one that is not known."""

_UNKNOWN = "tl2triton does not know it"
_ON_THE_DEVICE = "Triton makes the code, for the device that holds the tensors"
_KINDS: dict[str, Any] = {
    **{"auto": ("cuda", "hip"), "cuda": ("cuda",), "cutedsl": ("cuda",), "hip": ("hip",), "rocm": ("hip",)},
    **dict.fromkeys(("llvm", "c", "cpu")),
}
"""TVM's kinds of target, and whose architectures each may name."""
_TARGET_ATTRIBUTES = (
    *("code", "device", "host", "keys", "libs", "model", "tag", "mabi", "march", "mattr", "mtriple", "num-cores"),
    *("opt-level", "l2_cache_size_bytes", "max_num_threads", "max_shared_memory_per_block", "max_threads_per_block"),
    *("registers_per_block", "thread_warp_size"),
)
_CHOICES = {
    "access": (None, "descriptor", "block_ptr", "pointers"),
    "schedule": ("auto", "literal"),
    "backend": BACKENDS,
}
_SWITCHES = ("fast_math", "overlap", "persistent", "fp_fusion", "flush_subnormals")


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
        if param.name in program.host_mapped:
            raise ValueError(f"out_idx: {param.name} is host-mapped, so it must be preallocated by the caller")
        if operator.index(index) % count in positions:
            raise ValueError(f"out_idx: {param.name} is named twice")
        positions.append(operator.index(index) % count)
    if program.outputs and positions not in ([], list(program.outputs)):
        raise ValueError(f"out_idx: {program.name} returns tensors from T.empty, which are already its outputs")
    return positions or list(program.outputs)


def _read_target(target: Any) -> tuple[Target | None, Ignored]:
    if target is None or isinstance(target, Target):
        return target, {}
    if isinstance(target, Mapping):
        attributes = {str(name): str(value) for name, value in target.items()}
        kind = attributes.pop("kind", str(target))
    else:
        kind, _, rest = str(target).strip().partition(" ")
        attributes = dict(re.findall(r"(?<!\S)-*([^\s=]+)=?(\S*)", rest))
    if kind not in _KINDS:
        return target_named(kind), {f"target {name}={value}": None for name, value in attributes.items()}
    chosen = None
    ignored: Ignored = {} if _KINDS[kind] and kind != "cutedsl" else {f"target {kind}": _ON_THE_DEVICE}
    for name, value in attributes.items():
        if name in ("arch", "mcpu") and _KINDS[kind]:
            with contextlib.suppress(ValueError):
                chosen = target_named(value)
                if chosen.backend in _KINDS[kind]:
                    continue
            chosen = None
        is_known = name in _TARGET_ATTRIBUTES or (name == "mcpu" and not _KINDS[kind])
        ignored[f"target {name}={value}"] = _ON_THE_DEVICE if is_known else None
    return chosen, ignored


def named_target(target: Any) -> Target | None:
    """The architecture in a name, in TVM's spelling of a target or in a dict; None where it is left to the device."""
    return _read_target(target)[0]


def _read_configs(configs: Mapping[str, Any]) -> Ignored:
    ignored = Ignored()
    for key, value in configs.items():
        if reason := pass_configs.REFUSED.get(key.replace("tir.", "tirx.", 1)):
            if value:
                raise UnsupportedError(f"the pass config {key} is refused: {reason}")
        elif key not in pass_configs.OBEYED:
            ignored[f"{key}={value}" if isinstance(value, int | str) else key] = pass_configs.reason_to_ignore(key)
    return ignored


def with_flags(configs: Mapping[Any, Any] | None, flags: Any) -> dict[Any, Any]:
    """`configs` with more compile flags after its own."""
    configs = dict(configs or {})
    if words := compile_flags.split(flags):
        own = compile_flags.split(configs.get(pass_configs.COMPILE_FLAGS))
        configs[pass_configs.COMPILE_FLAGS] = shlex.join([*own, *words])
    return configs


class Settings(NamedTuple):
    program: Program
    """With a note for each setting that is ignored."""
    out_idx: list[int]
    pass_configs: dict[Any, Any]
    options: Options
    target: Target | None


def resolve(
    prim_func: Any,
    out_idx: Any,
    configs: Mapping[Any, Any] | None,
    options: Options | Mapping[str, Any] | None,
    target: Any,
) -> Settings:
    """A kernel's settings, from its arguments and its function's attributes. One that is not known gets a warning."""
    program, attrs = getattr(prim_func, "program", prim_func), getattr(prim_func, "attrs", {})
    if not isinstance(program, Program):
        raise TypeError(f"expected a function made by T.prim_func, got {type(prim_func).__name__}")
    configs = {**attrs.get("tilelang_pass_configs", {}), **program.pass_configs, **(configs or {})}
    by_name = {str(getattr(key, "value", key)): value for key, value in configs.items()}
    flags = (attrs.get("tilelang_compile_flags"), by_name.get(pass_configs.COMPILE_FLAGS))
    options = _checked(options)
    options = replace(options, fast_math=True) if by_name.get(pass_configs.FAST_MATH) else options
    words = [word for given in flags for word in compile_flags.split(given)]
    options, ignored_flags = compile_flags.apply(words, options)
    if any(visit.c_calls(kernel.body) for kernel in program.kernels):
        program = replace(program, c_flags=(*program.c_flags, *compile_flags.for_c(words)))
        ignored_flags = {flag: why for flag, why in ignored_flags.items() if not any(compile_flags.for_c([flag]))}
    for stmt, load in pass_configs.accesses_across_rows(program) if by_name.get(pass_configs.UNCHECKED) else ():
        message = f"{show(load)} may pass the end of a row; it then reads 0 or writes nothing, where TileLang goes on"
        _warn(program, stmt.loc, f"{pass_configs.UNCHECKED} is ignored, and {message} into the next row")
    chosen, ignored_of_target = _read_target(target)
    noted = _with_notes(program, _read_configs(by_name) | ignored_flags | ignored_of_target)
    if bool(by_name.get(OWN_BARRIERS)) != bool(noted.pass_configs.get(OWN_BARRIERS)):
        noted = replace(noted, pass_configs={**noted.pass_configs, OWN_BARRIERS: by_name.get(OWN_BARRIERS)})
    out_idx = output_positions(program, attrs.get("tilelang_out_idx") if out_idx is None else out_idx)
    return Settings(noted, out_idx, configs, options, chosen)


def _warn(program: Program, loc: Location | None, message: str) -> None:
    file, line = (loc.file, loc.line) if loc else (program.name, 0)
    warnings.warn_explicit(f"{program.name}: {message}", UserWarning, file, line)


def _with_notes(program: Program, ignored: Ignored) -> Program:
    notes = [Note("annotation", name, "ignored", reason or _UNKNOWN) for name, reason in ignored.items()]
    notes = [note for note in notes if note not in program.notes]
    for note in notes:
        if note.reason == _UNKNOWN:
            _warn(program, program.loc, f"{note.subject} is ignored; {_UNKNOWN}")
    return replace(program, notes=(*program.notes, *notes)) if notes else program


def _checked(options: Options | Mapping[str, Any] | None) -> Options:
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
    return options
