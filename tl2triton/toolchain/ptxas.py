"""Turns PTX with sm_90 products into machine code that has none of the faults that `sass` knows.

ptxas 12.8 can lose half of a product's descriptor where the descriptor's top bit is set, as it is for an operand with
rows of under 128 bytes. Triton ships a newer ptxas beside it, for Blackwell, which does not.
"""

from __future__ import annotations

import ctypes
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

from tl2triton.hardware.device import cuda_driver
from tl2triton.hardware.target import Target
from tl2triton.toolchain import sass

_TOP_BIT_SET = re.compile(r"(?:or\.b64|add\.s64)\s[^;]*, -\d{19};")


class Miscompiled(RuntimeError):
    """ptxas made wrong code of right PTX."""

    @property
    def hint(self) -> str:
        return f"point TRITON_PTXAS{'' if _default().path != _newer().path else '_BLACKWELL'}_PATH at a newer ptxas"


def _default() -> Any:
    """Triton's own choice for sm_90. From 3.9 on, that is the newer one."""
    from triton.backends.nvidia.compiler import get_ptxas

    return get_ptxas(90)


def _newer() -> Any:
    return triton.knobs.nvidia.ptxas_blackwell


def versions(target: Target) -> str:
    """Names the assemblers that `assemble` chooses between. Builds of one version are told apart by their sizes."""
    tools = [_default(), *([_newer()] if _newer_is_usable() else [])] if target.has_wgmma else []
    return " ".join(f"{tool.version}:{os.path.getsize(shutil.which(tool.path) or tool.path)}" for tool in tools)


def has_products(ptx: str) -> bool:
    return "wgmma.mma_async" in ptx


def verified(cubin: bytes) -> bytes:
    if found := sass.faults(sass.disassemble(cubin)):
        raise Miscompiled(f"ptxas miscompiles it: {found[0]}")
    return cubin


def assemble(ptx: str, options: Any, by_default: Callable[[], bytes]) -> bytes:
    """Tries Triton's own choice of ptxas and the newer one, the likelier to be right first. `options` are Triton's."""
    if not has_products(ptx):
        return by_default()
    ways = [by_default, *([lambda: _by_newer(ptx, options)] if _newer_is_usable() else [])]
    if _default().version == "12.8" and _TOP_BIT_SET.search(ptx):
        ways.reverse()
    for way in ways[:-1]:
        try:
            return verified(way())
        except Miscompiled:
            continue
    return verified(ways[-1]())


def _newer_is_usable() -> bool:
    """A driver loads code from its own major version of CUDA, or an earlier one."""
    if _newer().path == _default().path:
        return False
    driver, version = cuda_driver(), ctypes.c_int()
    if driver is None:
        return True
    driver.cuDriverGetVersion(ctypes.byref(version))
    return _major(_newer()) <= version.value // 1000


def _major(tool: Any) -> int:
    return int(tool.version.partition(".")[0])


def _flags(options: Any) -> list[str]:
    """Those that Triton gives ptxas, and that bear on the instructions."""
    flags = [] if options.enable_fp_fusion else ["--fmad=false"]
    if triton.knobs.nvidia.disable_ptxas_opt:
        flags += ["--opt-level", "0"]
    if _major(_newer()) >= 13:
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
