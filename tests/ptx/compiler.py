"""Compiles Triton or Gluon as far as PTX, with no GPU and no assembler, and runs the result."""

import functools
import re

import numpy as np
import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

from tests.ptx.decoder import Program
from tests.ptx.faults import Unsupported
from tests.ptx.grid import execute, extent, padded
from tests.ptx.tensormaps import KINDS, SWIZZLES, TensorMap
from tl2triton.interpreter.triton import LANGUAGE_LOCK

_BEYOND_THE_EXECUTOR = re.compile(r"ttng\.(?:async_tma_gather|async_tma_scatter|tensormap|tc_gen5|tmem)")
_WGMMA, _TMA = "ttng.warp_group_dot", "!tt.tensordesc"
_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


class Compiled:
    """A kernel as PTX. Where `capability` would get what the executor lacks, or Triton's own wgmma with no TMA, it is
    compiled for sm_80, or for fp8 sm_89, unless it runs in clusters.
    """

    def __init__(self, source, options, capability):
        self.source, self.capability = source, capability
        stops = capability >= 90 and options.get("num_ctas", 1) == 1
        self.asm, self.metadata = _stages(source, options, capability, stops)
        if "ptx" not in self.asm:
            self.capability = 89 if re.search("f8E4M3|f8E5M2", self.asm["ttgir"]) else 80
            self.asm, self.metadata = _stages(source, options, self.capability)

    @functools.cached_property
    def program(self):
        return Program(self.asm["ptx"])

    def launch(self, grid, args, **settings):
        """Takes a grid of clusters and an argument for each parameter, as Triton's launcher does.

        The settings are those of `execute`.
        """
        x, y, z = padded(grid)
        grid = x * self.metadata["num_ctas"], y, z
        kinds, layouts = tuple(self.source.signature.values()), iter(self.metadata.get("tensordesc_meta") or ())
        ranges = [*settings.get("ranges", ())]
        params = _params(args, kinds, layouts, ranges)
        settings = {"unfenced_copies": _WGMMA in self.asm["ttgir"], **settings, "ranges": ranges}
        scratch = torch.empty(int(np.prod(grid)) * (self.metadata["global_scratch_size"] or 0), dtype=torch.uint8)
        settings |= {"shared_bytes": self.metadata["shared"], "cooperative": self.metadata["launch_cooperative_grid"]}
        execute(self.program, grid, 32 * self.metadata["num_warps"], [*params, scratch, 0], **settings)


def _stages(source, options, capability, stops=False):
    target = GPUTarget("cuda", capability, 32)
    backend, context, stages = make_backend(target), ir.context(), {}
    options = backend.parse_options({"debug": triton.knobs.runtime.debug, **options})
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    with LANGUAGE_LOCK:
        code = source.make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    asm, metadata = {}, {"hash": "", "target": target, **vars(options)}
    for kind, stage in stages.items():
        code = stage(code, metadata)
        asm[kind] = str(code)
        if kind == "ptx" or (kind == "ttgir" and stops and _is_avoided(asm[kind])):
            break
    return asm, metadata


def _is_avoided(ttgir):
    return _BEYOND_THE_EXECUTOR.search(ttgir) or (_WGMMA in ttgir and _TMA not in ttgir)


def _tensor_map(arg, layout):
    if layout["fp4_padded"] or layout.get("is_im2col"):
        raise Unsupported("a tensor map is padded for fp4, or is for im2col")
    kind = "tf32" if getattr(arg, "round_f32_to_tf32", False) else KINDS[layout["elem_type"]]
    axes = (tuple(map(int, each)) for each in (arg.shape, arg.strides, layout["block_size"]))
    swizzle = SWIZZLES[layout["swizzle"]]
    return TensorMap(arg.base.data_ptr(), *axes, kind, layout["elem_size"], swizzle, arg.padding == "nan")


def _params(arg, kind, layouts, ranges):
    """Each tensor map takes the next of the `layouts`, and adds its tensor to the `ranges`."""
    if kind == "constexpr":
        return []
    if isinstance(kind, tuple):
        return [part for pair in zip(arg, kind, strict=True) for part in _params(*pair, layouts, ranges)]
    if kind.startswith("tensordesc") and (layout := next(layouts, None)):
        ranges += [extent(arg.base)] if isinstance(arg.base, torch.Tensor) else []
        return [_tensor_map(arg, layout), *map(int, (*arg.shape, *arg.strides))]
    if kind.startswith("tensordesc"):
        base, *numbers = make_tensordesc_arg(arg, *[None] * (make_tensordesc_arg.__code__.co_argcount - 1))
        return [base if isinstance(base, torch.Tensor) else base.data_ptr(), *map(int, numbers)]
    if kind in _FLOATS:
        return [torch.tensor([arg], dtype=_FLOATS[kind]).view(torch.uint8).numpy().tobytes()]
    return [arg if isinstance(arg, torch.Tensor) else int(arg)]


def specialized(function, *args, arch="sm_90", **keywords):
    """The source that `function[grid](*args, **keywords)` would compile, its options, and all its arguments."""
    backend = make_backend(GPUTarget("cuda", int(arch.removeprefix("sm_")), 32))
    binder = create_function_from_signature(function.signature, function.params, backend)
    bound, specialization, options = binder(*args, **keywords)
    _, signature, constants, attributes = function._pack_args(backend, keywords, bound, specialization, options)
    source = (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, attributes)
    return source, options, list(bound.values())


def launch(function, grid, *args, arch="sm_90", ahead=None, **keywords):
    """`function[grid](*args, **keywords)` for a Triton or Gluon kernel, on CPU tensors. Returns the `Compiled`."""
    source, options, args = specialized(function, *args, arch=arch, **keywords)
    compiled = Compiled(source, options, int(arch.removeprefix("sm_")))
    compiled.launch(grid, args, ahead=ahead)
    return compiled
