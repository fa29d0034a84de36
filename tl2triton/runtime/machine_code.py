"""What a compiled Triton kernel is made of. It is read from the binary, so no GPU is needed."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

import triton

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


def inspect_code(compiled: Any) -> MachineCode:
    """Takes Triton's `CompiledKernel`."""
    language = "ptx" if "ptx" in compiled.asm else "amdgcn"
    text = compiled.asm[language]
    # Paths and source names appear in directives and comments.
    code = re.sub(r"(?m)^\s*\..*|//.*|^\s*;.*", "", text)
    kinds = tuple(kind for kind, pattern in _INSTRUCTIONS[language].items() if re.search(rf"\s{pattern}", code))
    if language == "ptx":
        usage, fields = _resource_usage(compiled.asm["cubin"]), (r"\bREG:", r"\bSTACK:")
    else:
        usage, fields = text, (r"\.vgpr_count:\s*", r"\.private_segment_fixed_size:\s*")
    registers, stack = (max(map(int, re.findall(rf"{field}(\d+)", usage))) for field in fields)
    return MachineCode(kinds, compiled.metadata.num_warps, registers, stack, compiled.metadata.shared)


def _resource_usage(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
