"""Runs NVRTC, which comes with CUDA builds of PyTorch."""

from __future__ import annotations

import functools
from pathlib import Path

import triton

from tl2triton.errors import UnsupportedError

_INCLUDES = (Path(__file__).with_name("include"), Path(triton.__file__).parent / "backends/nvidia/include")
_TILELANG = """
    atomic barrier cluster common copy copy_sm90 cuda_bf16_fallbacks cuda_bf16_wrapper cuda_fp8 debug gemm intrin ldsm
    math reduce threadblock_swizzle
"""
_HOST = "assert.h cassert cmath cstddef cstdint cstdio cstdlib cuda.h cuda_runtime.h math.h stddef.h stdint.h stdio.h"
_EMPTY_HEADERS = [*(f"tl_templates/cuda/{name}.h" for name in _TILELANG.split()), *_HOST.split()]
"""What device code takes from these is built into NVRTC, or is in `prelude.cuh`."""


class Rejected(Exception):
    """Its message is NVRTC's log."""

    def __init__(self, log: str, ptx: str) -> None:
        super().__init__(log)
        self.ptx = ptx


@functools.lru_cache(64)
def compile_to_ptx(source: str, capability: int, flags: tuple[str, ...]) -> str:
    """The target is a real one, so the assembler checks the source's inline PTX too."""
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import find_nvidia_header_directory

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        hint = "install a CUDA build of PyTorch, or `pip install 'tl2triton[nvrtc]'`"
        raise UnsupportedError(f"a call into C needs NVRTC, which cannot be loaded: {error}", hint=hint) from None
    folders = (*_INCLUDES, *filter(None, [find_nvidia_header_directory("cccl")]))
    options = [f"-arch=sm_{capability}{'a' * (capability >= 90)}", "-std=c++20", "-default-device", "-w", *flags]
    options += [f"-I{folder}" for folder in folders]
    names = [name.encode() for name in _EMPTY_HEADERS]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"calls.cu", len(names), [b""] * len(names), names)

    def text(kind: str) -> str:
        held = bytes(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1] or 0)
        if held:
            getattr(nvrtc, f"nvrtcGet{kind}")(program, held)
        return held.rstrip(b"\0").decode(errors="replace")

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            raise Rejected(text("ProgramLog") or status.name, text("PTX"))
        return text("PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
