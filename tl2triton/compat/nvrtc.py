"""What `tilelang.contrib.nvrtc` and `tilelang.contrib.nvcc` compile, all by NVRTC."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from tl2triton.compat.nvcc import get_target_compute_version
from tl2triton.cuda_c import nvrtc
from tl2triton.runtime import compile_flags as flags
from tl2triton.toolchain import sass


def get_nvrtc_version() -> tuple[int, int]:
    return nvrtc.version()


def default_compile_options(compile_flags: Any = None) -> list[str]:
    """Those of the flags that bear on the meaning of C."""
    return list(flags.for_c(flags.split(compile_flags)))


def compile_cuda(
    code: str,
    target_format: str = "ptx",
    arch: Any = None,
    options: Any = None,
    path_target: str | None = None,
    verbose: bool = False,
) -> bytearray:
    """PTX or a cubin, for `arch` or else the current GPU."""
    if target_format not in ("ptx", "cubin"):
        raise ValueError(f'target_format: expected "ptx" or "cubin", got {target_format!r}')
    if not (number := re.search(r"\d{2,}", str(arch or get_target_compute_version().replace(".", "")))):
        raise ValueError(f"arch: expected an architecture such as 90 or sm_90a, got {arch!r}")
    try:
        ptx, cubin = nvrtc.compile_source(code, int(number[0]), tuple(default_compile_options(options)))
    except nvrtc.Rejected as error:
        raise RuntimeError(f"NVRTC cannot compile the CUDA C:\n{error}") from None
    data = ptx.encode() if target_format == "ptx" else cubin
    if path_target:
        Path(path_target).write_bytes(data)
    return bytearray(data)


def get_ptx_from_source(code: str, compile_flags: Any = None, verbose: bool = False) -> str:
    return compile_cuda(code, options=compile_flags).decode()


def get_sass_from_source(code: str, compile_flags: Any = None, verbose: bool = False) -> str:
    return sass.disassemble(bytes(compile_cuda(code, "cubin", options=compile_flags)))
