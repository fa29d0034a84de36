"""Which modules `tilelang` and `tvm` have, and where each one's names come from.

A source is a module of tl2triton, alone for all of its names, or followed by `:` and names (`alias=name` renames).
"""

from __future__ import annotations

_LANGUAGE = ("language",)
_DTYPES = ("language", "compat.dtypes")
_JIT = "runtime.jit:jit compile par_compile lazy_jit=jit"
_KERNEL = "compat.kernels:JITKernel"
_CACHE = "compat.settings:enable_cache disable_cache is_cache_enabled clear_cache get_cache_dir set_cache_dir"
_MATH = "compat.utils:cdiv next_power_of_2"
_PROFILER = ("profiler:Profiler do_bench TensorSupplyType",)
_TENSORS = (
    "profiler:TensorSupplyType get_tensor_supply torch_assert_close",
    "compat.utils:map_torch_type is_float8_dtype fp8_remove_negative_zeros_",
)
_BUFFERS = ("compat.buffers", "compat.modules:get_prim_func_name retrieve_func_from_module")
_AUTOTUNER = (
    "autotuner",
    "autotuner.decorator:AutoTuneImpl=TunedFunction",
    "autotuner.inputs:AutotuneInputsCapture=set_autotune_inputs",
    "autotuner.result:CompileArgs BEST_CONFIG_PATH LATENCY_PATH KERNEL_PY_PATH",
    "autotuner.trials:ProfileArgs",
)
_CONTEXT = "compat.contexts:PassContext get_pass_context"
_TARGET_LIKE = "compat.targets:TargetLike"
_ADAPTER = ("compat.kernels:BaseKernelAdapter=JITKernel",)
_TOOLKIT = "compat.toolkits:find_cuda_path get_nvcc_compiler get_nvcc_version get_cuda_library_dirs"
_PASS_CONFIG = "compat.pass_config:PassConfigKey"
_SIMPLIFY = "compat.simplify:simplify_prim_func apply_simplify"
_POLICY = "language:GemmWarpPolicy"
_LAYOUT = ("language.layout", "compat.sparse", "language.swizzles:SwizzleMode")
_MMA_LAYOUT = ("compat.layouts:make_mma_swizzle_layout", "language:get_swizzle_layout get_mma_micro_size")
_LANE_MAPS = (*_MMA_LAYOUT, "language.lane_layouts")
_EMITTERS = {
    "mma": ("language:TensorCoreIntrinEmitter", "language.emitter_kinds:TransformKind INT4TensorCoreIntrinEmitter"),
    "mma_sp": ("language:SparseTensorCoreIntrinEmitter",),
    "wgmma": (
        "language:TensorCoreIntrinEmitter=WGMMATensorCoreIntrinEmitter",
        "language.wgmma_emitters:select_wgmma_inst_n",
        "language.swizzles:SwizzleMode",
    ),
    "wgmma_sp": ("language:WGSparseTensorCoreIntrinEmitter",),
    "tcgen05": ("language:TensorCoreIntrinEmitter=TCGEN05TensorCoreIntrinEmitter",),
}
_TARGET = ("compat.targets",)
_ARCH = ("compat.arch",)
_DRIVER = ("compat.cuda_driver",)
_TEMPLATES = ("compat.carver", "compat.carver_streams", "compat.hints")
_ANALYZER = ("compat.analyzer:Analyzer AnalysisResult",)
_TIR = ("compat.tir", "language")
_TVM_ERRORS = "errors:TVMError=CompileError InternalError=CompileError DiagnosticError=CompileError"

_LANGUAGE_PARTS = """
    allocate annotations ast atomic builtin common copy copy_op customize eager experimental
    experimental.gemm_sp experimental.gemm_sp_op fill fill_op frame gemm gemm_op kernel logical loop math_intrinsics
    memscope parallel parser persistent pipeline print print_op proxy random reduce reduce_op scan_op symbolics
    tir tir.entry tir.ir tir.op utils v2 warp_specialize warpgroup
""".split()  # noqa: SIM905
_BACKENDS = ("cuda", "rocm", "cpu", "metal", "webgpu")

MODULES: dict[str, tuple[str, ...]] = {
    "tilelang": (
        *(_JIT, _KERNEL, _CACHE, _MATH, _PASS_CONFIG),
        "compat.settings:env logger set_log_level",
        "compat.tree:__version__=VERSION",
        "compat.utils:deprecated build_date",
        "autotuner:autotune",
        "runtime.jit:cached=compile",
        "compat.kernels:lower Profiler",
        "profiler:TensorSupplyType",
        "language:Layout Fragment DataType=dtype",
    ),
    "tilelang._typing": ("compat.aliases",),
    "tilelang.autodd": ("compat.autodd",),
    "tilelang.autotuner": ("autotuner",),
    **{f"tilelang.autotuner.{part}": (*_AUTOTUNER, _KERNEL, _TARGET_LIKE) for part in ("tuner", "capture", "param")},
    "tilelang.backend": ("compat.targets:auto_detect_target determine_target",),
    "tilelang.backend.target": _TARGET,
    "tilelang.cache": (_CACHE, _TARGET_LIKE, "runtime.jit:cached=compile"),
    "tilelang.carver": (*_TEMPLATES, *_ARCH),
    "tilelang.carver.arch": _ARCH,
    **{f"tilelang.carver.arch.{part}": _ARCH for part in ("arch_base", "cuda", "cdna", "rdna", "cpu")},
    "tilelang.carver.arch.driver": _DRIVER,
    "tilelang.carver.arch.driver.cuda_driver": _DRIVER,
    "tilelang.carver.matmul_analysis": ("compat.arch:check_sm_version",),
    **{f"tilelang.carver.roller{part}": (*_TEMPLATES, *_ARCH) for part in ("", ".hint", ".rasterization")},
    "tilelang.carver.template": _TEMPLATES,
    **{
        f"tilelang.carver.template.{part}": _TEMPLATES
        for part in ("base", "conv", "elementwise", "flashattention", "gemv", "general_reduce", "matmul")
    },
    "tilelang.contrib.nvcc": ("compat.nvcc", "compat.nvrtc", _TOOLKIT),
    "tilelang.contrib.nvrtc": ("compat.nvrtc",),
    "tilelang.contrib.rocm": ("compat.rocm", "compat.toolkits:find_rocm_path find_hipcc"),
    "tilelang.cuda.debug": ("language:device_assert",),
    "tilelang.cuda.intrinsics": _MMA_LAYOUT,
    "tilelang.cuda.intrinsics.layout": _MMA_LAYOUT,
    "tilelang.cuda.intrinsics.layout.mma_layout": _LANE_MAPS,
    "tilelang.cuda.intrinsics.layout.utils": _LANE_MAPS,
    **{
        f"{package}.{kind}_macro_generator": sources
        for package in ("tilelang.cuda.intrinsics.macro", "tilelang.intrinsics")
        for kind, sources in _EMITTERS.items()
    },
    "tilelang.cuda.intrinsics.sparse_layout": ("compat.layouts:GROUP_CONFIG get_e_factor get_e_replicate_factor",),
    "tilelang.cuda.language.intrinsics": _MMA_LAYOUT,
    "tilelang.cuda.target": _TARGET,
    "tilelang.dtypes": _DTYPES,
    "tilelang.engine": ("profiler:KernelParam", "compat.kernels:lower"),
    "tilelang.engine.lower": ("compat.kernels:lower",),
    "tilelang.engine.param": (
        "profiler:KernelParam",
        "runtime.artifact:CompiledArtifact",
        "compat.params:dump_kernel_params load_kernel_params",
    ),
    "tilelang.env": ("compat.settings",),
    "tilelang.intrinsics": _MMA_LAYOUT,
    "tilelang.intrinsics.mma_layout": _LANE_MAPS,
    "tilelang.intrinsics.utils": _LANE_MAPS,
    "tilelang.ir": (_POLICY,),
    "tilelang.jit": (_JIT, _KERNEL, _TARGET_LIKE, "runtime.jit:JITImpl=JitFunction", "runtime.kernel:Kernel"),
    "tilelang.jit.adapter": _ADAPTER,
    "tilelang.jit.adapter.base": _ADAPTER,
    "tilelang.jit.adapter.nvrtc": ("compat.kernels:is_nvrtc_available",),
    "tilelang.jit.adapter.utils": (
        "compat.targets:is_cuda_target=target_is_cuda is_hip_target=target_is_hip is_metal_target=target_is_metal",
    ),
    "tilelang.jit.diagnostics": ("compat.diagnostics",),
    "tilelang.jit.exceptions": (
        "frontend.builder:JITNoBuilderError=NoBuildError",
        "errors:EagerJITBuildError=CompileError",
    ),
    "tilelang.jit.kernel": (_KERNEL, _TARGET_LIKE),
    "tilelang.language": _LANGUAGE,
    **{f"tilelang.language.{part}": _LANGUAGE for part in _LANGUAGE_PARTS},
    **{f"tilelang.language.{part}dtypes": _DTYPES for part in ("", "v2.")},
    "tilelang.language.fp8": ("compat.utils:determine_fp8_type determine_torch_fp8_type",),
    **{f"tilelang.{backend}.language": _LANGUAGE for backend in _BACKENDS},
    **{f"tilelang.cuda.language.{part}": _LANGUAGE for part in (*_LANGUAGE_PARTS, "cluster", "math", "pdl")},
    "tilelang.layout": _LAYOUT,
    **{
        f"tilelang.layout.{part}": _LAYOUT
        for part in ("layout", "fragment", "partial_fragment", "swizzle", "swizzle_mode", "gemm_sp")
    },
    "tilelang.layout.cute": ("compat.cute",),
    "tilelang.math": (_MATH,),
    "tilelang.primitives": ("compat.primitives:gemm",),
    "tilelang.primitives.gemm": ("compat.primitives:gemm GemmPrimitiveMMA", _POLICY),
    "tilelang.primitives.gemm.base": ("compat.primitives:GemmBaseParams", _POLICY),
    "tilelang.primitives.gemm.gemm_mma": ("compat.primitives:GemmPrimitiveMMA GemmBaseParams",),
    "tilelang.profiler": _PROFILER,
    **{f"tilelang.profiler.{part}": (*_PROFILER, "profiler.timers") for part in ("bench", "torch_bench", "wall")},
    "tilelang.quantize": ("compat.quantize",),
    **{f"tilelang.quantize.{part}": ("compat.quantize",) for part in ("quantization", "utils")},
    "tilelang.rocm.target": (*_TARGET, "compat.rocm"),
    "tilelang.testing": ("compat.testing",),
    "tilelang.testing.perf_regression": ("compat.regression",),
    "tilelang.tileop": (_POLICY,),
    "tilelang.tileop.base": (_POLICY,),
    "tilelang.tools": (*_ANALYZER, "compat.plots:plot_layout"),
    "tilelang.tools.plot_layout": ("compat.plots",),
    "tilelang.tools.Analyzer": _ANALYZER,
    "tilelang.tools.compile_only": ("compat.compile_only",),
    "tilelang.transform": (_PASS_CONFIG, _SIMPLIFY, _CONTEXT),
    "tilelang.transform.pass_config": (_PASS_CONFIG, "compat.contexts:normalize_pass_configs"),
    "tilelang.transform.simplify": (_SIMPLIFY,),
    "tilelang.utils": (*_TENSORS, *_BUFFERS, "compat.utils:deprecated build_date", "compat.targets:determine_target"),
    "tilelang.utils.deprecated": ("compat.utils:deprecated deprecated_warning",),
    "tilelang.utils.device": (
        "compat.cuda_driver:get_current_device get_max_dynamic_shared_memory device_synchronize",
        "compat.cuda_driver:Event IS_CUDA IS_MPS IS_NPU",
        "autotuner.trials:get_available_cpu_count=available_cpus",
    ),
    "tilelang.utils.language": _BUFFERS,
    "tilelang.utils.target": (*_TARGET, "compat.utils:determine_fp8_type determine_torch_fp8_type"),
    "tilelang.utils.tensor": _TENSORS,
    "tilelang.utils.version": ("compat.utils:build_date",),
    "tvm": ("language:DataType=dtype", "compat.modules:IRModule", _TVM_ERRORS),
    "tvm.error": (_TVM_ERRORS,),
    "tvm.ir": ("compat.tir:PrimExpr Range", "compat.modules:IRModule"),
    "tvm.ir.transform": (_CONTEXT,),
    "tvm.runtime": ("language:DataType=dtype", "compat.tir:const"),
    "tvm.target": ("compat.targets:Target",),
    "tvm.testing": ("compat.testing",),
    "tvm.transform": (_CONTEXT,),
    **{f"tvm.{tir}{part}": _TIR for tir in ("tir", "tirx") for part in ("", ".expr", ".op")},
}

VERSION = "0.1.16"
"""The release whose language and host API are followed, for programs that test `tilelang.__version__`."""

ALIASES = {"tilelang.tvm": "tvm"}
"""Attributes that are other modules."""

T = "tilelang.language"
SEE_THE_LANGUAGE = (T, "tilelang.cuda.intrinsics", "tilelang.cuda.language", "tilelang.intrinsics")
"""Every module under these also has each name of `T`."""

SCRIPTS = {"tilelang.autodd.__main__": "autodd.py", "tilelang.tools.compile_only.__main__": "compile_only.py"}
"""The file of this package that `python -m` runs for a module."""

INTERNALS = (
    "tvm",
    "tvm_ffi",
    *(f"tilelang.{backend}" for backend in _BACKENDS),
    *(
        f"tilelang.{part}"
        for part in """
            _ffi_api analysis ascend backend cache contrib engine errors instrumentation intrinsics ir jit layout
            quantize register_c_postproc register_cuda_postproc register_hip_postproc tileop tools transform
            carver language.eager language.tir testing.ir
            utils.language utils.sparse utils.pass_diff utils.pass_diff_hook utils.side_effect
            autotuner.grouped_compile profiler.msprof
            libinfo get_runtime_library_dirs prepend_dll_search_path runtime_library_dirs
        """.split()  # noqa: SIM905
    ),
)
"""Under these, a name that `MODULES` does not provide still imports, and raises UnsupportedError when it is used."""

PACKAGES = frozenset(name.rsplit(".", up)[0] for name in MODULES for up in range(name.count(".") + 1))
"""Every module above, and every package on the way to one."""
