"""Turns PTX with sm_90 products into machine code that has none of the faults that `sass` knows.

ptxas 12.8 can lose half of a product's descriptor where the descriptor's top bit is set, as it is for an operand with
rows of under 128 bytes. Triton ships a newer ptxas beside it, for Blackwell, which does not.
"""

from __future__ import annotations

import ctypes
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import triton

from tl2triton.hardware.device import cuda_driver
from tl2triton.toolchain import sass

_TOP_BIT_SET = re.compile(r"(?:or\.b64|add\.s64)\s[^;]*, -\d{19};")


class Miscompiled(RuntimeError):
    """ptxas made wrong code of right PTX."""

    hint = "point TRITON_PTXAS_PATH at a newer ptxas"


def has_products(ptx: str) -> bool:
    return "wgmma.mma_async" in ptx


def verified(cubin: bytes) -> bytes:
    if found := sass.faults(sass.disassemble(cubin)):
        raise Miscompiled(f"ptxas miscompiles it: {found[0]}")
    return cubin


def assemble(ptx: str, by_default: Callable[[], bytes]) -> bytes:
    """Tries Triton's own choice of ptxas and the newer one, the likelier to be right first."""
    if not has_products(ptx):
        return by_default()
    ways = [by_default, *([lambda: _by_newer(ptx)] if _newer_is_usable() else [])]
    if triton.knobs.nvidia.ptxas.version == "12.8" and _TOP_BIT_SET.search(ptx):
        ways.reverse()
    for way in ways[:-1]:
        try:
            return verified(way())
        except Miscompiled:
            continue
    return verified(ways[-1]())


def _newer_is_usable() -> bool:
    """A driver loads code from its own major version of CUDA, or an earlier one."""
    driver, version = cuda_driver(), ctypes.c_int()
    if driver is None:
        return True
    driver.cuDriverGetVersion(ctypes.byref(version))
    return int(triton.knobs.nvidia.ptxas_blackwell.version.partition(".")[0]) <= version.value // 1000


def _by_newer(ptx: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        command = [triton.knobs.nvidia.ptxas_blackwell.path, "-lineinfo", "--gpu-name=sm_90a", source, "-o", result]
        subprocess.run(command, check=True, capture_output=True)
        return result.read_bytes()
