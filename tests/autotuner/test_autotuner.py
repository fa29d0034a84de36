"""`autotune` and `AutoTuner`."""

import json
from functools import partial

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE
from tl2triton import autotuner
from tl2triton.autotuner import AutoTuner, AutotuneResult, set_autotune_inputs, trials
from tl2triton.backends.tile import pipeline

QUICK = {"warmup": 0, "rep": 1}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TL2TRITON_CACHE_DIR", str(tmp_path))


@pytest.fixture
def timed(monkeypatch):
    """The kernels that were timed. A kernel's time is its number of blocks, so the largest tile wins."""
    seen = []

    def time(bench, profiler, function, inputs, limit=None):
        seen.append(function)
        return float(function.program.kernels[0].grid[0].value) if hasattr(function, "program") else 0.5

    monkeypatch.setattr(trials.Bench, "_time", time)
    return seen


def scale(size=32, block=8, factor=2):
    if block > size:
        raise ValueError("the tile is too large")

    @T.prim_func
    def scaled(X: T.Tensor((size,), "float32"), Y: T.Tensor((size,), "float32")):
        with T.Kernel(size // block) as bx:
            for i in T.Parallel(block):
                Y[bx * block + i] = X[bx * block + i] * factor

    return scaled


def blocks(*sizes):
    return [{"block": size} for size in sizes]


def tuned_scale(configs, **options):
    return tl2triton.autotune(configs=configs, **QUICK, **options)(tl2triton.jit(out_idx=[1])(scale))


def test_real_trials_give_a_working_kernel(capsys):
    kernel = tuned_scale(blocks(16, 32), ref_prog=lambda x: x * 2)(32)
    x = torch.randn(32, device=DEVICE)
    assert torch.equal(kernel(x), x * 2)
    assert kernel.config in blocks(16, 32) and kernel.latency > 0 and kernel.ref_latency > 0
    assert "Timing" in capsys.readouterr().err


def test_failed_and_wrong_configurations_are_skipped_with_their_reason(timed):
    configs = [{"block": 64}, {"block": 32, "factor": 3}, {"block": 16}, {"block": 8}]
    tuner = AutoTuner.from_kernel(scale, configs).set_compile_args(out_idx=[1])
    result = tuner.set_profile_args(ref_prog=lambda x: x * 2).run(**QUICK)
    assert (result.config, result.latency, result.ref_latency) == ({"block": 16}, 2, 0.5)
    (large, why_large), (wrong, why_wrong) = result.failures
    assert [large, wrong] == configs[:2] and "too large" in why_large and "mismatched" in why_wrong


def test_bad_searches_name_the_cause():
    with pytest.raises(RuntimeError, match="none of the 2 configurations.*too large"):
        tuned_scale(blocks(64, 128))(32)
    with pytest.raises(TypeError, match="configs: expected a list"):
        tuned_scale({"block": [8, 16]})(32)
    with pytest.raises(ValueError, match="no parameter tile"):
        tuned_scale([{"tile": 8}])(32)
    with pytest.raises(ValueError, match="no configurations"):
        tuned_scale([])(32)


def test_a_dynamic_shape_needs_inputs(timed):
    @tl2triton.autotune(configs=blocks(8, 16), **QUICK)
    @tl2triton.jit
    def clear(block=8):
        n = T.dynamic("n")

        @T.prim_func
        def main(X: T.Tensor((n,), "float32")):
            with T.Kernel(1):
                for i in T.Parallel(block):
                    X[i] = 0

        return main

    with pytest.raises(ValueError, match="X has a dynamic shape.*set_autotune_inputs"):
        clear()
    with set_autotune_inputs([torch.ones(5, device=DEVICE)]):
        assert clear().config == {"block": 8}


def test_a_given_tunable_skips_the_search(timed):
    tuned = tuned_scale(blocks(16, 32))
    assert tuned(32, block=4).program.kernels[0].grid[0].value == 8
    assert tuned(32, 4) is tuned(32, 4) and not timed


def test_results_are_kept_on_disk_for_the_same_programs(timed):
    assert tuned_scale(blocks(16, 32))(32).config == {"block": 32} and len(timed) == 2
    assert tuned_scale(blocks(16, 32))(32).config == {"block": 32} and len(timed) == 2
    tuned_scale(blocks(16, 32))(32, factor=5)
    assert len(timed) == 4


def test_an_unspecialised_argument_keeps_the_configuration_but_not_the_kernel(timed):
    tuned = tuned_scale(lambda size, factor: blocks(size // 2, size), do_not_specialize=["factor"])
    x = torch.randn(32, device=DEVICE)
    assert torch.equal(tuned(32, factor=2)(x), x * 2) and torch.equal(tuned(32, factor=3)(x), x * 3)
    assert len(timed) == 2


@pytest.mark.parametrize("configs", [lambda args, kwargs: blocks(args[0]), lambda *args, **kwargs: blocks(args[0])])
def test_a_function_of_the_call_may_give_the_configurations(timed, configs):
    assert tuned_scale(configs)(32, factor=2).config == {"block": 32}


def test_a_configuration_may_set_pass_configs(timed):
    fast = {"tl.enable_fast_math": True}
    kernel = tuned_scale([{"block": 8}, {"block": 32, "pass_configs": fast}])(32)
    assert dict(kernel.pass_configs) == fast


def test_trials_never_change_the_callers_tensors():
    @tl2triton.autotune(configs=blocks(16, 32), **QUICK)
    @tl2triton.jit
    def increment(X, block=8):
        N = T.const("N")
        X: T.Tensor((N,), "float32")
        with T.Kernel(N // block) as bx:
            for i in T.Parallel(block):
                X[bx * block + i] += 1

    x, given = torch.zeros(32, device=DEVICE), torch.zeros(64, device=DEVICE)
    increment(x)
    assert x.eq(1).all()
    with set_autotune_inputs(given):
        kernel = increment.compile(N=64)
    assert given.eq(0).all() and kernel.config in blocks(16, 32)


def test_torch_compile_uses_the_configuration_found_before(timed):
    tuned = tuned_scale(blocks(16, 32))
    compiled = torch.compile(lambda x: tuned(32)(x) + 1, backend="aot_eager", fullgraph=True)
    x = torch.randn(32, device=DEVICE)
    with pytest.raises(RuntimeError, match="once before torch.compile"):
        compiled(x)
    tuned(32)
    assert torch.equal(compiled(x), x * 2 + 1)


def test_the_old_decorator_pair_returns_the_result(timed):
    checked = autotuner.jit(out_idx=[1], ref_prog=lambda x: x * 2, profiler="auto")(scale)
    latency, config, ref_latency = autotuner.autotune(configs=blocks(8, 16), keys=["block"], **QUICK)(checked)()
    assert (latency, config, ref_latency) == (2, {"block": 16}, 0.5)


class Multiplier:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, x):
        return x * self.factor


@pytest.mark.parametrize(
    "reference",
    [
        lambda factor: lambda x: x * factor,
        lambda factor: lambda x, by=factor: x * by,
        lambda factor: partial(torch.mul, other=factor),
        lambda factor: Multiplier(factor).apply,
        lambda factor: eval("lambda x: x * FACTOR", {"FACTOR": factor}),
    ],
    ids=["closure", "default", "partial", "method", "global"],
)
def test_a_result_is_recalled_only_for_a_reference_with_the_same_values(timed, reference):
    def winner(factor):
        return tuned_scale([{"factor": 2}, {"factor": 3}], ref_prog=reference(factor))(8).config["factor"]

    assert [winner(2), winner(3)] == [2, 3]
    timed.clear()
    assert winner(3) == 3 and not timed


def test_configurations_from_a_generator_serve_every_size(timed):
    function = tuned_scale(iter(blocks(8, 16)))
    assert function(16).config == function(32).config == {"block": 16}


def test_a_crash_of_the_compiler_is_no_ordinary_failure(timed, monkeypatch):
    monkeypatch.setenv("TL2TRITON_BACKEND", "triton")
    lower = pipeline.lower
    monkeypatch.setattr(
        pipeline, "lower", lambda p, *rest: lower(p, *rest) if p.kernels[0].grid[0].value > 1 else p.ours
    )
    tuner = AutoTuner(scale, blocks(32, 16)).set_compile_args(out_idx=[1])
    with pytest.raises(tl2triton.FallbackWarning):
        tuner.run(**QUICK)
    with pytest.warns(tl2triton.FallbackWarning, match="AttributeError.*the autotuner skips {'block': 32}"):
        assert tuner.run(**QUICK).config == {"block": 16}


def test_each_trial_is_reported_and_a_remembered_result_once(timed):
    configs, records = [{"block": 64}, {"block": 32, "factor": 3}, {"block": 16}], []
    tuner = AutoTuner.from_kernel(scale, configs).set_compile_args([1], "auto", "cython")
    tuner.set_profile_args(ref_prog=lambda x: x * 2).run(**QUICK, on_trial=records.append)
    assert [(record["index"], record["config"]) for record in records] == list(enumerate(configs))
    assert [(record["status"], record["validation"], record["latency_ms"]) for record in records] == [
        ("compile_error", "not_run", None),
        ("benchmark_error", "unknown", None),
        ("ok", "passed", 2),
    ]
    assert "too large" in records[0]["error"] and records[2]["error"] is None
    tuner.run(**QUICK, on_trial=records.append)
    assert [record["status"] for record in records[3:]] == ["cache_hit"]


def test_a_sink_that_fails_does_not_stop_the_tuning(timed, caplog):
    function = tuned_scale(blocks(8, 16))
    assert function.get_tunner().run(on_trial=lambda record: 1 / 0).config == {"block": 16}
    assert (caplog.text.count("on_trial failed"), function.warmup) == (1, 0)


def test_a_changed_setting_is_tuned_again(timed):
    class Settings:
        size = 16

    tuned = tl2triton.autotune(configs=blocks(16, 32), **QUICK)(lambda given, block=8: scale(given.size, block))
    settings = Settings()
    assert tuned(settings).config == {"block": 16}
    settings.size = 64
    assert tuned(settings).config == tuned(settings).config == {"block": 32} and len(timed) == 3


def test_a_result_is_saved_to_a_folder_and_loaded(timed, tmp_path):
    tuner = AutoTuner(scale, lambda largest: blocks(8, largest)).set_compile_args(out_idx=[1])
    tuner.set_kernel_parameters(((), [("largest", 16)]), {})
    result, folder = tuner.run(), tmp_path / "results" / "best"
    assert (tuner.write_cache_dir / f"{tuner.generate_cache_key({}, {})}.json").exists()
    assert AutotuneResult.load_from_disk(folder, tuner.compile_args) is None
    result.save_to_disk(folder)
    loaded, x = AutotuneResult.load_from_disk(folder, tuner.compile_args), torch.randn(32, device=DEVICE)
    assert loaded.config == json.loads((folder / "best_config.json").read_text()) == {"block": 16}
    assert torch.equal(loaded.kernel(x), x * 2) and loaded.kernel.latency == result.latency
    assert list(folder.parent.iterdir()) == [folder] and tuner.compile_args.out_idx == [1]
    with pytest.raises(ValueError, match="no result"):
        AutotuneResult.load_from_disk(folder.parent)


def test_a_tuner_may_be_given_its_own_way_to_compile(timed):
    tuner = AutoTuner(scale, [{"tiles": 4}, {"tiles": 2}])
    tuner.jit_compile = lambda tiles: tl2triton.compile(scale(block=32 // tiles), [1])
    assert tuner.run().config == {"tiles": 2}
