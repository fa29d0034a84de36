"""Runs NVRTC, which comes with CUDA builds of PyTorch."""

from __future__ import annotations

import base64
import functools
from pathlib import Path
from typing import Any

import triton

from tl2triton.cache import compiles, store
from tl2triton.cache.code import c_without_comments
from tl2triton.cuda_c import headers
from tl2triton.errors import UnsupportedError

_INCLUDES = (Path(__file__).with_name("include"), Path(triton.__file__).parent / "backends/nvidia/include")
_SUBJECT = "CUDA C"
_TILELANG = """
    atomic barrier cluster common copy copy_sm90 cuda_bf16_fallbacks cuda_bf16_wrapper cuda_fp4 cuda_fp8 debug gemm
    instruction/mma instruction/wgmma intrin ldsm math reduce scan threadblock_swizzle
"""
_HOST = """
    algorithm assert.h cassert cfloat climits cmath cstddef cstdint cstdio cstdlib cstring cuda.h cuda_runtime.h float.h
    limits limits.h math.h stddef.h stdint.h stdio.h stdlib.h string.h type_traits utility
"""
_EMPTY_HEADERS = [*(f"tl_templates/cuda/{name}.h" for name in _TILELANG.split()), *_HOST.split()]
"""What device code takes from these is built into NVRTC, or is in `prelude.cuh`."""


class Rejected(Exception):
    """Its message is NVRTC's log."""

    def __init__(self, log: str, ptx: str) -> None:
        super().__init__(log)
        self.ptx = ptx


def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        hint = "install a CUDA build of PyTorch, or `pip install 'tl2triton[nvrtc]'`"
        raise UnsupportedError(f"a call into C needs NVRTC, which cannot be loaded: {error}", hint=hint) from None
    return nvrtc


def version() -> tuple[int, int]:
    return _library().nvrtcVersion()[1:]


def compile_source(source: str, capability: int, flags: tuple[str, ...]) -> tuple[str, bytes]:
    """Gives PTX and machine code. So the assembler checks the source's inline PTX too."""
    folders = [*(Path(flag[2:]) for flag in flags if flag.startswith("-I")), _INCLUDES[0]]
    first = [flag.partition("=")[2] for flag in flags if flag.startswith("--pre-include=")]
    if (included := headers.digest(source, folders, first)) is None:
        compiles.announce_miss(_SUBJECT, "a macro names one of its headers, so no result is kept")
        return compiles.timed(_SUBJECT, lambda: _compile(source, capability, flags))

    def compiled() -> compiles.Result:
        ptx, cubin = _compile_once(source, capability, flags, included)
        return compiles.Result([ptx, base64.b64encode(cubin).decode()])

    # Headers count by their text and not by their folders, so the result serves another machine.
    needs = {
        "the architecture": f"sm_{capability}",
        "the flags": repr([flag for flag in flags if not flag.startswith("-I")]),
        "the headers' digest": included[:32],
        compiles.CODE: store.digest(c_without_comments(source)),
    }
    job = compiles.Job("cuda_c", _SUBJECT, needs, lambda: {"NVRTC": ".".join(map(str, version()))})
    ptx, cubin = compiles.recalled(job, compiled).value
    return ptx, base64.b64decode(cubin)


@functools.lru_cache(64)
def _compile_once(source: str, capability: int, flags: tuple[str, ...], included: str) -> tuple[str, bytes]:
    return _compile(source, capability, flags)


def _compile(source: str, capability: int, flags: tuple[str, ...]) -> tuple[str, bytes]:
    nvrtc = _library()
    from cuda.pathfinder import find_nvidia_header_directory

    folders = (*_INCLUDES, *filter(None, [find_nvidia_header_directory("cccl")]))
    options = [f"-arch=sm_{capability}{'a' * (capability >= 90)}", "-std=c++20", "-default-device", "-w", *flags]
    options += [f"-I{folder}" for folder in folders]
    names = [name.encode() for name in _EMPTY_HEADERS]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"calls.cu", len(names), [b""] * len(names), names)

    def result(kind: str) -> bytes:
        held = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1] or 0)
        if held:
            getattr(nvrtc, f"nvrtcGet{kind}")(program, held)
        return bytes(held)

    def text(kind: str) -> str:
        return result(kind).rstrip(b"\0").decode(errors="replace")

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            raise Rejected(text("ProgramLog") or status.name, text("PTX"))
        return text("PTX"), result("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
