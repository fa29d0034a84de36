"""What programs ask of kernels, jit functions, the environment and targets."""

import json
import logging
import os
from unittest import mock

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE


def adding(amount=1):
    @T.prim_func
    def main(X: T.Tensor((4,), "float32"), Y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = X[i] + amount

    return main


def test_a_jit_function_takes_a_tuners_keywords_and_writes_debug_files(tilelang, tmp_path):
    function = tilelang.jit(adding, out_idx=-1, debug_root_path=tmp_path, compile_flags=["-O3 --use_fast_math"])
    assert (function.mode, function.initialize_jit_mode(2)) == ("auto", "lazy")
    kernel = function(**{"__tune_params": {"amount": 3}})
    assert kernel is function(amount=3) and kernel.compile_flags == ["-O3", "--use_fast_math"]
    assert function.parse_cache_key(1, b=2, **{"__tune_params": {"c": 3}}) == ((1,), (("b", 2),), (("c", 3),))
    assert (tmp_path / "tilelang_jit_kernel_adding.py").read_text() == kernel.artifact.kernel_source
    assert (tmp_path / "tilelang_jit_program_adding.py").read_text() == kernel.prim_func.script()
    with pytest.raises(tl2triton.UnsupportedError, match="TVM's IR"):
        _ = kernel.artifact.device_mod


def test_profilers_and_kernels_are_made_from_parts(tilelang):
    artifact = tilelang.lower(tilelang.tvm.IRModule.from_expr(adding()))
    kernel = tilelang.JITKernel.from_database(adding(), "", "", "", artifact.params, "auto", None, [1], "cython")
    assert kernel.adapter.result_idx == [1] and kernel.adapter.get_current_device_functor()().type == DEVICE
    tilelang.Profiler(artifact.rt_mod, artifact.params, result_idx=[1]).assert_allclose(lambda x: x + 1)
    profiler = tilelang.Profiler(params=artifact.params, result_idx=-1, supply_type=tilelang.TensorSupplyType.One)
    assert profiler.with_default_adapter(kernel).run_once().tolist() == [2] * 4
    with pytest.raises(ValueError, match="result_idx"):
        tilelang.profiler.Profiler(artifact.params, 2)


def test_lower_follows_the_target_and_the_pass_context_around_it(tilelang):
    from tilelang.contrib import nvcc
    from tvm.target import Target

    target = Target({"kind": "cuda", "arch": "sm_86", "code": ["sm_86", "sm_89"]})
    with target, tilelang.transform.PassContext(config={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}):
        assert Target.current() is tilelang.backend.target.determine_target() is target
        assert nvcc.get_target_arch_and_code() == ("86", ["sm_86", "sm_89"])
        kernel = tilelang.lower(adding()).kernel
    assert kernel.options.fast_math and kernel.target.name == "sm_86"
    assert Target.current() is None and tilelang.transform.get_pass_context().config == {}
    assert nvcc.format_target_code_for_gencode(target.attrs["code"]) == "[sm_86,sm_89]"


def test_settings_are_environment_variables(tilelang):
    env = tilelang.env
    with mock.patch.dict(os.environ, TILELANG_VERBOSE="on", TILELANG_COMPILE_TIMEOUT_SECONDS="-1"):
        env.TILELANG_DEFAULT_TARGET = {"kind": "hip", "mcpu": "gfx1100"}
        assert tilelang.compile(adding()).target.name == env.get_default_target()["mcpu"] == "gfx1100"
        assert tilelang.rocm.target.target_get_rdna_generation(env.TILELANG_DEFAULT_TARGET) == 11
        assert env.get_default_verbose() and env.TILELANG_DEFAULT_VERBOSE == "on"
        with mock.patch.object(env, "TILELANG_DISABLE_CACHE", "true"):
            assert env.is_cache_globally_disabled() and not env.is_cache_enabled()
        assert env.is_cache_enabled() and env.get_cache_read_dirs() == [env.TILELANG_CACHE_DIR]
        with pytest.raises(ValueError, match="non-negative"):
            env.get_compile_timeout_seconds()


def test_the_toolkit_is_found(tilelang, tmp_path, monkeypatch):
    for folder in ("bin", "lib64/stubs"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho release 12.8, V12.8.93\n")
    (tmp_path / "bin/nvcc").chmod(0o700)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    nvcc = tilelang.contrib.nvcc
    assert nvcc.find_cuda_path() == tilelang.env.CUDA_HOME == str(tmp_path) and nvcc.get_nvcc_version() == (12, 8, 93)
    assert nvcc.get_cuda_library_dirs() == [f"{tmp_path}/lib64", f"{tmp_path}/lib64/stubs"]


def test_parameters_come_back_from_json_with_their_shared_sizes(tilelang):
    from tilelang.engine.param import KernelParam, dump_kernel_params, load_kernel_params

    n = T.dynamic("n")
    text = dump_kernel_params([KernelParam(T.float16, [n, 8], "A"), KernelParam(T.int8, [n * 2 + 1], "B")])
    a, b = load_kernel_params(text)
    assert (a.dtype, a.shape[1], b.name, b.sized({"n": 3}).shape) == ("float16", 8, "B", [7])
    assert tilelang.utils.language.prim_expr_equal(a.shape[0] * 2 + 1, b.shape[0])


def test_macros_can_ask_about_slices(tilelang):
    utils = tilelang.utils.language

    @T.prim_func
    def main(X: T.Tensor((4, 8), "float32"), Y: T.Tensor((2, 4), "float32")):
        with T.Kernel(1):
            assert utils.retrieve_shape(X[1:3, 4:8]) == [2, 4] and utils.retrieve_stride(X[1, 4]) == [8, 1]
            assert utils.retrieve_buffer_and_offset(X[1:3, 4:8]) == (X, 12)
            assert utils.retrieve_dtype(X[1, 4:8]) == "float32x4"
            assert utils.is_full_region(X[:, 0:8]) and not utils.is_full_region(X[1:, :])
            assert utils.get_buffer_region_from_load(X[1, 4]) is None
            assert utils.is_reducer(T.alloc_reducer((4,), "float32")) and not utils.is_reducer(X)
            T.copy(utils.to_buffer_region(X[1, 4], "r", [2, 4]), Y)
            T.atomic_max(utils.retrieve_ptr(Y[1, 3], "rw", ignore_last_ndim=1), 100.0)

    x = torch.arange(32.0, device=DEVICE).view(4, 8)
    assert tl2triton.compile(main, -1)(x).tolist() == [[12, 13, 14, 15], [100, 21, 22, 23]]
    assert utils.legalize_pairwise_extents([1, 4], [2, 4]) == ([2, 4], [2, 4])
    assert utils.bits_product([2, 3], "float16x2") == 192 and utils.get_prim_func_name(main) == "main"


def test_small_utilities(tilelang, caplog):
    from tilelang.jit.diagnostics import jit_phase

    zeros = torch.tensor([-0.0, -1.0]).to(torch.float8_e4m3fn)
    tilelang.utils.tensor.fp8_remove_negative_zeros_(zeros)
    assert zeros.float().signbit().tolist() == [False, True]
    assert (tilelang.build_date("0.1.7+cu128.d20251230"), tilelang.build_date()) == (20251230, None)
    with caplog.at_level(logging.INFO), pytest.raises(KeyError), jit_phase("a", verbose=True):
        raise KeyError
    assert [record.args[0] for record in caplog.records] == ["start", "failed"]


def test_regression_cases_are_filtered_and_reported(tilelang, monkeypatch, capsys):
    monkeypatch.setenv("TL_PERF_REGRESSION_ONLY", "GEMM, conv*")
    monkeypatch.setenv("TL_PERF_REGRESSION_FORMAT", "json")
    cases = {f"regression_{n}": lambda: tilelang.testing.process_func(lambda: 2, "time") for n in ("gemm", "norm")}
    exec("tilelang.testing.regression()", {"tilelang": tilelang, **cases})
    report = capsys.readouterr().out.splitlines()[-1].partition("=")[2]
    assert json.loads(report) == [{"name": "time", "latency": 2, "case": "gemm"}]
