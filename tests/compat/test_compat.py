"""The `tilelang` import tree and the small host helpers behind it."""

import importlib.metadata
import inspect
import os
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE
from tl2triton.cache import store
from tl2triton.compat import cuda_driver, tree, uninstall
from tl2triton.hardware import device

SUBMODULES = """
    allocate builtin copy customize experimental fill frame gemm kernel logical memscope parallel persistent pipeline
    print proxy reduce tir warpgroup
"""


def test_tilelang_is_served_only_after_install(tmp_path, monkeypatch):
    (tmp_path / "tilelang.py").write_text("origin = 'upstream'\n")
    monkeypatch.syspath_prepend(tmp_path)
    uninstall()
    try:
        assert importlib.import_module("tilelang").origin == "upstream"
        with pytest.raises(RuntimeError, match="already imported"):
            tl2triton.install()
        del sys.modules["tilelang"]
        tl2triton.install()
        assert importlib.import_module("tilelang").jit is tl2triton.jit
    finally:
        uninstall()
        sys.modules.pop("tilelang", None)


def test_every_listed_name_exists(tilelang):
    for path, sources in tree.MODULES.items():
        module = importlib.import_module(path)
        names = [name.partition("=")[0] for source in sources for name in source.partition(":")[2].split()]
        assert module.__all__ and set(names) <= set(module.__all__), path


def test_importing_a_submodule_keeps_the_function_of_that_name(tilelang):
    for name in SUBMODULES.split():
        assert isinstance(importlib.import_module(f"tilelang.language.{name}"), ModuleType)
    importlib.import_module("tilelang.jit.kernel")
    language = tilelang.language
    assert (language.copy, language.fill, language.gemm, language.print) == (T.copy, T.fill, T.gemm, T.print)
    assert tilelang.jit is tl2triton.jit


def test_old_names_and_moved_modules(tilelang):
    from tilelang._typing import BufferLikeTypeTuple
    from tilelang.backend.target import determine_target
    from tilelang.language.gemm_op import GemmWarpPolicy, gemm_v1, gemm_v2
    from tilelang.tileop.base import GemmWarpPolicy as policy
    from tilelang.utils.target import determine_target as moved
    from tvm import DataType

    arguments = ["A", "B", "C", "transpose_A", "transpose_B", "policy", "clear_accum", "k_pack", "wg_wait", "mbar"]
    assert all(list(inspect.signature(gemm).parameters)[:10] == arguments for gemm in (gemm_v1, gemm_v2))
    assert GemmWarpPolicy is policy is T.GemmWarpPolicy
    assert moved is determine_target
    assert not isinstance(1, BufferLikeTypeTuple)
    assert tilelang.__version__ == importlib.metadata.version("tilelang") == "0.1.16"
    assert DataType("float16").bits == 16
    assert (tilelang.cdiv(7, 2), tilelang.math.next_power_of_2(65)) == (4, 128)
    assert tilelang.PassConfigKey.TL_ENABLE_FAST_MATH == "tl.enable_fast_math"
    assert tilelang.primitives.gemm.gemm_mma.GemmPrimitiveMMA.__base__ is tilelang.primitives.gemm.base.GemmBaseParams


def test_compiler_internals_import_and_are_refused_where_used(tilelang):
    from tilelang.backend.module import BackendModule

    with pytest.raises(tl2triton.UnsupportedError, match=r"test_compat.py:\d+: .*BackendModule"):
        BackendModule(name="cuda")
    with pytest.raises(AttributeError, match="no_such_name"):
        _ = tilelang.no_such_name
    with pytest.raises(ImportError):
        importlib.import_module("tilelang.no_such_module")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("transform.LayoutInference", "TVM's IR"),
        ("utils.pass_diff.pass_diff", "TVM's IR"),
        ("engine.callback.register_cuda_postproc_callback", "C text"),
        ("libinfo.find_lib_path", "shared libraries"),
        ("carver.roller.TensorCorePolicy", "tensor expressions"),
        ("cuda.intrinsics.layout.mma_sm100_layout.make_tmem_frg", "newer than Hopper"),
        ("ascend.language.Kernel", "does not compile for"),
    ],
)
def test_a_refusal_names_its_cause(tilelang, path, cause):
    module, _, name = f"tilelang.{path}".rpartition(".")
    with pytest.raises(tl2triton.UnsupportedError, match=f"{path} .*{cause}"):
        getattr(importlib.import_module(module), name)()


def test_the_modules_of_intrinsics_have_every_name_of_the_language(tilelang, monkeypatch):
    monkeypatch.setattr(T, "newly_added", object(), raising=False)
    for path in (
        "intrinsics",
        "intrinsics.mma_layout",
        "cuda.intrinsics.macro.any_generator",
        "cuda.language.prefetch",
    ):
        assert importlib.import_module(f"tilelang.{path}").newly_added is T.newly_added
    generators = tilelang.cuda.intrinsics.macro
    assert generators.mma_macro_generator.TensorCoreIntrinEmitter is T.TensorCoreIntrinEmitter
    assert generators.wgmma_macro_generator.TensorCoreIntrinEmitter is T.WGMMATensorCoreIntrinEmitter


def test_cache_controls_act_on_the_store(tilelang, tmp_path, monkeypatch):
    monkeypatch.setenv("TL2TRITON_CACHE_DIR", os.environ["TL2TRITON_CACHE_DIR"])
    tilelang.env.TILELANG_CACHE_DIR = tmp_path
    assert store.directory() == tmp_path
    store.save("kind", "name", 1)
    tilelang.disable_cache()
    assert store.load("kind", "name") is None and not tilelang.env.is_cache_enabled()
    tilelang.enable_cache()
    assert store.load("kind", "name") == 1
    tilelang.cache.clear_cache()
    assert store.load("kind", "name") is None


def primitive_product(method, chunk=None):
    from tilelang.primitives.gemm.gemm_mma import GemmPrimitiveMMA

    homes = [T.alloc_fragment if letter == "r" else T.alloc_shared for letter in method.removeprefix("gemm_")]

    @T.prim_func
    def product(A: T.Tensor((16, 32), "float16"), B: T.Tensor((16, 32), "float16"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=32):
            a, b = homes[0]((16, 32), "float16"), homes[1]((16, 32), "float16")
            c = T.alloc_fragment((16, 16), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.fill(c, 1)
            primitive = GemmPrimitiveMMA(a, b, c, transpose_B=True, chunk=chunk)
            if method == "invoke":
                primitive.invoke()
            else:
                getattr(primitive, method)(a, b, c, None)
            T.copy(c, C)

    return tl2triton.compile(product, out_idx=-1)


@pytest.mark.parametrize(
    ("method", "chunk"), [("invoke", None), ("invoke", 16), *((f"gemm_{m}r", None) for m in ("ss", "rs", "sr", "rr"))]
)
def test_primitive_products_accumulate(tilelang, method, chunk):
    a, b = torch.randint(-3, 4, (2, 16, 32), device=DEVICE).half()
    expected = 1 + a[:, :chunk].float() @ b[:, :chunk].float().T
    assert torch.equal(primitive_product(method, chunk)(a, b), expected)


def test_primitive_types(tilelang):
    from tilelang.primitives.gemm.gemm_mma import GemmPrimitiveMMA

    half, single = SimpleNamespace(dtype="float16"), SimpleNamespace(dtype="float32")
    primitive = GemmPrimitiveMMA(half, half, single)
    assert (primitive.in_dtype, primitive.accum_dtype) == ("float16", "float32")
    with pytest.raises(AssertionError, match="same dtype"):
        _ = GemmPrimitiveMMA(half, single, single).in_dtype


def test_mixed_types_in_a_kernel_are_a_located_assertion_error(tilelang):
    with pytest.raises(AssertionError, match=r"test_compat.py:\d+: .*same dtype"):

        @T.prim_func
        def mixed(C: T.Tensor((16, 16), "float32")):
            with T.Kernel(1):
                tilelang.primitives.gemm(T.alloc_shared((16, 16), "float16"), T.alloc_shared((16, 16), "int8"), C)


def test_driver_queries_share_the_planners_source(monkeypatch):
    properties = SimpleNamespace(name="GPU", multi_processor_count=7, shared_memory_per_block=48 << 10)
    monkeypatch.setattr(device, "properties", lambda number=0: properties)
    monkeypatch.setattr(device, "attribute", lambda number, gpu=0: {81: 3 << 20, 108: 5, 12: 65536}[number])
    assert (cuda_driver.get_device_name(), cuda_driver.get_num_sms()) == ("GPU", 7)
    assert cuda_driver.get_shared_memory_per_block(format="kb") == 48
    assert [cuda_driver.get_max_dynamic_shared_size_bytes(0, unit) for unit in ("kb", "mb")] == [3072, 3]
    assert (cuda_driver.get_persisting_l2_cache_max_size(), cuda_driver.get_registers_per_block()) == (5, 65536)
    with pytest.raises(ValueError, match="format"):
        cuda_driver.get_shared_memory_per_block(format="gb")


def test_driver_queries_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device, "cuda_driver", lambda: None)
    assert cuda_driver.get_device_name() is cuda_driver.get_registers_per_block() is None
    with pytest.raises(RuntimeError, match="no GPU"):
        cuda_driver.get_num_sms()


@pytest.mark.gpu
def test_driver_queries_read_the_device():
    found = torch.cuda.get_device_properties(0)
    assert (cuda_driver.get_device_name(), cuda_driver.get_num_sms()) == (found.name, found.multi_processor_count)
    assert cuda_driver.get_max_dynamic_shared_size_bytes() == found.shared_memory_per_multiprocessor
    assert cuda_driver.get_registers_per_block() == 65536
    assert cuda_driver.get_device_attribute(cuda_driver.cudaDeviceAttrNames.cudaDevAttrMaxThreadsPerBlock) == 1024


def test_targets_answer_by_architecture(tilelang):
    from tilelang.contrib import nvcc
    from tilelang.utils.target import Target, target_is_cdna, target_is_hopper

    assert target_is_hopper("cuda -arch=sm_90a") and not target_is_hopper({"kind": "cuda", "arch": "sm_80"})
    assert target_is_cdna(Target("hip -mcpu=gfx942"))
    assert nvcc.get_target_compute_version("cuda -arch=sm_86") == "8.6"


def test_recommended_tiles_fit_and_multiply(tilelang):
    from tilelang.carver.arch import CUDA
    from tilelang.carver.template import MatmulTemplate

    arch = CUDA("cuda -arch=sm_80")
    hints = MatmulTemplate(4096, 4096, 4096).with_arch(arch).recommend_hints(topk=5)
    assert len(hints) == 5
    assert all(sum(hint.block) * hint.rstep[0] * 2 * hint.pipeline_stage <= arch.smem_cap for hint in hints)
    template = MatmulTemplate(20, 24, 40, accum_dtype="float32", out_dtype="float32", with_bias=True).with_arch(arch)
    a, b, bias = (torch.randint(-3, 4, shape, device=DEVICE).float() for shape in ((20, 40), (24, 40), (24,)))
    kernel = tl2triton.compile(template.equivalent_function(), out_idx=-1)
    assert torch.equal(kernel(a.half(), b.half(), bias), a @ b.T + bias)


def test_analyzer_counts_products_and_traffic(tilelang):
    from tilelang.carver.arch import CUDA
    from tilelang.tools import Analyzer

    @T.prim_func
    def product(A: T.Tensor((64, 96), "float16"), B: T.Tensor((96, 32), "float16"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(2) as bx:
            a, b = T.alloc_shared((32, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c = T.alloc_fragment((32, 32), "float32")
            T.clear(c)
            for k in T.Pipelined(3):
                T.copy(A[bx * 32, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, c)
            T.copy(c, C[bx * 32, 0])

    result = Analyzer.analysis(product, CUDA("cuda -arch=sm_80"))
    assert result.total_flops == 2 * 64 * 32 * 96
    assert result.total_global_bytes == 64 * 96 * 2 + 2 * 96 * 32 * 2 + 64 * 32 * 4
    assert result.estimated_time > 0


@pytest.mark.parametrize(
    ("unpacker", "meaning"),
    [
        ("_tir_packed_to_unsigned_convert", lambda field: field),
        ("_tir_packed_to_signed_convert", lambda field: field - 8),
        ("_tir_packed_int_to_int_convert", lambda field: torch.where(field < 8, field, field - 16)),
    ],
)
def test_unpackers_undo_general_compress(tilelang, unpacker, meaning):
    unpack = getattr(tilelang.quantize, unpacker)("int", 8)

    @T.prim_func
    def widen(Packed: T.Tensor((8,), "int8"), Out: T.Tensor((16,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(16):
                Out[i] = unpack(4, Packed[i // 2], i % 2, "float32")

    fields = torch.randperm(16, device=DEVICE)
    found = tl2triton.compile(widen, out_idx=-1)(tilelang.quantize.general_compress(fields))
    assert torch.equal(found, meaning(fields).float())


def test_simplifying_drops_the_tensors_that_are_never_touched(tilelang):
    @tilelang.transform.simplify_prim_func
    def shifted(with_bias):
        @T.prim_func
        def main(X: T.Tensor((4,), "int32"), Bias: T.Tensor((4,), "int32"), Y: T.Tensor((4,), "int32")):
            with T.Kernel(1):
                for i in T.Parallel(4):
                    Y[i] = X[i] + (Bias[i] if with_bias else 1)

        return main

    x = torch.arange(4, dtype=torch.int32, device=DEVICE)
    assert torch.equal(tilelang.compile(shifted(False), -1)(x), x + 1)
    assert torch.equal(tilelang.compile(shifted(True), -1)(x, x), x + x)


def test_early_ways_to_a_kernel(tilelang):
    from tvm import tir

    @T.prim_func
    def window(X: T.Buffer((4,), "float"), Y: T.Buffer((4,), "float")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = tir.if_then_else(tir.all(i > 0, tir.any(i == 1, tir.indexdiv(i, 3) == 1)), X[i], 0)

    def reference(x):
        return x * torch.tensor([0, 1, 0, 1], device=DEVICE)

    kernel = tilelang.JITKernel(window, [1], "cython", "cuda")
    assert isinstance(kernel, tilelang.JITKernel) and not isinstance(window, tilelang.JITKernel)
    assert tilelang.JITKernel.from_tilelang_function(window, out_idx=[1]).fingerprint == kernel.fingerprint
    kernel.get_profiler().assert_allclose(reference)
    mod, params = tilelang.lower(window)
    tilelang.Profiler(mod, params, [1], tilelang.TensorSupplyType.One).assert_allclose(reference)
    assert "@triton.jit" in mod.kernel_source


def test_requirements_skip_on_the_wrong_device(tilelang):
    (rocm,) = tilelang.testing.requires_rocm.marks()
    (missing,) = tilelang.testing.requires_package("no_such_package").marks()
    (present,) = tilelang.testing.requires_package("torch").marks()
    assert (rocm.args, missing.args, present.args) == ((not torch.version.hip,), (True,), (False,))
