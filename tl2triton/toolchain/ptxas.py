"""Turns PTX into machine code that has none of the faults that `sass` knows.

ptxas 12.8 can lose half of a product's descriptor where the descriptor's top bit is set, as it is for an operand with
rows of under 128 bytes. Triton ships a newer ptxas beside it, for Blackwell, which does not.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton.runtime.errors import PTXASError

from tl2triton.hardware.device import driver_version
from tl2triton.hardware.target import Target
from tl2triton.toolchain import negations, sass

_TOP_BIT_SET = re.compile(r"(?:or\.b64|add\.s64)\s[^;]*, -\d{19};")
_PACKED_ADD = re.compile(r"\badd\.[su]16x2\s+(%\w+), (%\w+), (%\w+);")
_FLOAT_SUMS = re.compile(r"wgmma\.mma_async\S*k\d+\.f32\S* \{([^}]*)\}")
_MAY_BE_DROPPED = re.compile(r"wgmma\.mma_async(?:\S*k\d+\.f16|[^;]*, b\d+,)")
"""A sum in fp16, or a product of the Gluon back end's inline PTX."""
_ENTRY = re.compile(r"^\.reqntid .*$", re.MULTILINE)
_MOVE = re.compile(r"\bmov\.b32\s+(%\w+), (%?[-\w]+);")
_ADD_BY_HALVES = (
    r"{ .reg .b16 half<4>; mov.b32 {half0, half1}, \2; mov.b32 {half2, half3}, \3; "
    r"add.s16 half0, half0, half2; add.s16 half1, half1, half3; mov.b32 \1, {half0, half1}; }"
)


class Miscompiled(RuntimeError):
    """ptxas made wrong code of right PTX."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint or (
            f"point TRITON_PTXAS{'' if _default().path != _newer().path else '_BLACKWELL'}_PATH at a newer ptxas"
        )


def _default(capability: int = 90) -> Any:
    """Triton's own choice. For sm_90 from 3.9 on, that is the newer one."""
    from triton.backends.nvidia.compiler import get_ptxas

    return get_ptxas(capability)


def _newer() -> Any:
    return triton.knobs.nvidia.ptxas_blackwell


def versions(target: Target) -> str:
    """Names the assemblers that `assemble` chooses between. Builds of one version are told apart by their sizes."""
    tools = [_default(), *([_newer()] if _newer_is_usable() else [])] if target.has_wgmma else []
    return " ".join(f"{tool.version}:{os.path.getsize(shutil.which(tool.path) or tool.path)}" for tool in tools)


def oldest_driver(target: Target, ptx: str) -> int:
    """The major version of CUDA whose driver loads whatever `assemble` makes of some PTX; 0 for AMD."""
    if target.backend != "cuda":
        return 0
    tools = [_default(target.capability), *([_newer()] if has_products(ptx) and _newer_is_usable() else [])]
    return max(map(_release, tools))[0]


def has_products(ptx: str) -> bool:
    return "wgmma.mma_async" in ptx


def has_packed_adds(ptx: str) -> bool:
    return bool(_PACKED_ADD.search(ptx))


def mended(ptx: str) -> str:
    """The same program, in words that ptxas is known to understand."""
    return _kept_rolled(_with_typed_sums(without_packed_adds(negations.spelt_out(ptx))))


def _kept_rolled(ptx: str) -> str:
    """ptxas 13.4 drops some of the products in a loop that it unrolls itself, since their copies read alike."""
    if not has_products(ptx) or max(_release(_default()), _release(_newer()))[0] < 13:
        return ptx
    return _ENTRY.sub(r'\g<0>\n.pragma "nounroll";', ptx)


def _with_typed_sums(ptx: str) -> str:
    """ptxas 12.8 and 12.9 fold an integer operation on an fp32 wgmma's result, such as the `xor` of a negation, as if
    the constant that the sum started from were still there. They do not if a float's `mov` put it there."""
    sums = {name for names in _FLOAT_SUMS.findall(ptx) for name in re.findall(r"%\w+", names)}
    constants = {name for name, source in _MOVE.findall(ptx) if not source.startswith("%")} if sums else set()

    def typed(move: re.Match[str]) -> str:
        name, source = move.groups()
        is_start = name in sums and (source in constants or name in constants)
        return f"{move[0]} mov.f32 {name}, {name};" if is_start else move[0]

    return _MOVE.sub(typed, ptx) if sums else ptx


def without_packed_adds(ptx: str) -> str:
    """ptxas 12.8 and 12.9 drop the constant of an `add.s16x2` where only half of the sum is used."""
    return _PACKED_ADD.sub(_ADD_BY_HALVES, ptx)


def verified(cubin: bytes, ptx: str = "") -> bytes:
    """With `ptx`, each of its products must be in the machine code."""
    if found := sass.faults(sass.disassemble(cubin), ptx.count("wgmma.mma_async")):
        raise Miscompiled(f"ptxas miscompiles it: {found[0]}")
    return cubin


def check_unmended(cubin: bytes, ptx: str) -> None:
    """For code that Triton has assembled by itself, from PTX that `mended` would have changed."""
    if has_products(ptx) or has_packed_adds(ptx):
        verified(cubin, ptx)
    if joins_negations(cubin, ptx) and is_old():
        raise Miscompiled("ptxas may lose an integer negation in a chain of minima or maxima")


def joins_negations(cubin: bytes, ptx: str) -> bool:
    """Whether code has the chain of minima or maxima that an old ptxas gets wrong."""
    return bool(negations.at_risk(ptx)) and "VIMNMX3" in sass.disassemble(cubin)


def is_old() -> bool:
    """Whether Triton's own choice for sm_90 is older than 13.4, as it is before Triton 3.9."""
    return _release(_default()) < (13, 4)


def assemble(ptx: str, options: Any, by_default: Callable[[], bytes]) -> bytes:
    """Tries Triton's own choice of ptxas and the newer one, the likelier to be right first. `options` are Triton's."""
    if not has_products(ptx):
        return by_default()
    ways = [by_default, *([lambda: _by_newer(ptx, options)] if _newer_is_usable() else [])]
    if _default().version == "12.8" and _TOP_BIT_SET.search(ptx):
        ways.reverse()
    # A product whose result is overwritten may rightly go, so they are counted only where a fault is known to drop one.
    counted = ptx if _MAY_BE_DROPPED.search(ptx) else ""
    for way in ways[:-1]:
        try:
            return verified(way(), counted)
        except Miscompiled:
            continue
    return verified(ways[-1](), counted)


def _newer_is_usable() -> bool:
    """A driver loads code from its own major version of CUDA, or an earlier one.

    Inductor points Triton at torch's own ptxas, which may be the newest.
    """
    if _release(_newer()) <= _release(_default()):
        return False
    version = driver_version()
    return version is None or _release(_newer())[0] <= version // 1000


def _release(tool: Any) -> tuple[int, ...]:
    return tuple(map(int, tool.version.split(".")))


def _flags(options: Any) -> list[str]:
    """Those that Triton gives ptxas, and that bear on the instructions."""
    flags = [] if options.enable_fp_fusion else ["--fmad=false"]
    if triton.knobs.nvidia.disable_ptxas_opt:
        flags += ["--opt-level", "0"]
    if _release(_newer())[0] >= 13:
        flags.append("--regAllocOptLevel=2")  # Triton 3.9's way round a fault of these releases
    return [*flags, *(options.ptx_options or "").split()]


def _by_newer(ptx: str, options: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        command = [_newer().path, "-lineinfo", *_flags(options), "--gpu-name=sm_90a", source, "-o", result]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise PTXASError(f"`ptxas` failed with error code {done.returncode}: {done.stderr}")
        return result.read_bytes()
