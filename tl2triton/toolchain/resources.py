"""What a compiled Triton kernel is made of. It is read from the binary, so no GPU is needed."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from tl2triton.toolchain import sass

_INSTRUCTIONS = {
    "ptx": {
        "tcgen05": r"tcgen05\.mma",
        "wgmma": r"wgmma\.mma_async",
        "mma": r"mma\.(?:sp\.)?sync",
        "tma": r"cp\.(?:reduce\.)?async\.bulk\.tensor",
        "cp.async": r"cp\.async\.c[ag]",
        "ldmatrix": r"ldmatrix\.",
        "shuffle": r"(?:shfl|redux)\.sync",
        "atomic": r"(?:atom|red)\.",
    },
    "amdgcn": {
        "mfma": r"v_mfma",
        "wmma": r"v_wmma",
        "atomic": r"(?:global|buffer|flat)_atomic",
    },
}


@dataclass(frozen=True)
class MachineCode:
    instructions: tuple[str, ...]
    """The notable kinds of instruction that are present."""
    warps: int
    registers: int
    """For each thread."""
    spilled_bytes: int
    """Each thread's stack, which holds what did not fit in registers."""
    shared_bytes: int


def usage_of(cubin: bytes) -> str:
    return sass.dump(cubin, "--dump-resource-usage")


def inspect_code(compiled: Any, usage: str | None = None) -> MachineCode:
    """Takes Triton's `CompiledKernel`."""
    language = "ptx" if "ptx" in compiled.asm else "amdgcn"
    text = compiled.asm[language]
    # Paths and source names appear in directives and comments.
    code = re.sub(r"(?m)^\s*\..*|//.*|^\s*;.*", "", text)
    kinds = tuple(kind for kind, pattern in _INSTRUCTIONS[language].items() if re.search(rf"\s{pattern}", code))
    if language == "ptx":
        usage, fields = usage or usage_of(compiled.asm["cubin"]), (r"\bREG:", r"\bSTACK:")
    else:
        usage, fields = text, (r"\.vgpr_count:\s*", r"\.private_segment_fixed_size:\s*")
    registers, stack = (max(map(int, re.findall(rf"{field}(\d+)", usage))) for field in fields)
    return MachineCode(kinds, compiled.metadata.num_warps, registers, stack, compiled.metadata.shared)
