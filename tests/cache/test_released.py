"""What users stored with release 0.1.0 still opens. `released/make_samples.py` made the samples with that release."""

import json
import pickle
import pkgutil
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest
import torch
import triton

import tl2triton
from tests.cache.released import programs
from tests.runtime_programs import numbers
from tests.support import DEVICE
from tl2triton import compat, moved
from tl2triton.autotuner import tuner
from tl2triton.cache import store
from tl2triton.cache.fingerprint import fingerprint
from tl2triton.hardware import triton_version
from tl2triton.hardware.target import TARGETS
from tl2triton.interpreter.triton import interpret
from tl2triton.ir import stmt
from tl2triton.passes.context import Options
from tl2triton.profiler import TensorSupplyType, do_bench, torch_assert_close
from tl2triton.pytorch import operators
from tl2triton.pytorch.operators import operator_of
from tl2triton.runtime import tuning
from tl2triton.runtime.variant import load_module

SAMPLES = Path(programs.__file__).with_name("samples")
FACTS = json.loads((SAMPLES / "facts.json").read_text())


def loaded(name):
    return pickle.loads((SAMPLES / f"{name}.pickle").read_bytes())


def halves(*shape):
    return numbers(*shape, dtype=torch.float16)


def test_pickled_kernels_compute_what_they_did():
    x, a, b = numbers(8, 16), halves(64, 128), halves(128, 64)
    assert torch.equal(loaded("plain")(x[0]), 2 * x[0])
    assert torch.equal(loaded("jit")(a, b), a.float() @ b.float())
    a, b = halves(16, 64), halves(64, 16)
    assert torch.equal(loaded("hand_scheduled")(a, b), a.float() @ b.float())
    assert torch.equal(loaded("with_layouts")(x), x + torch.arange(128, device=DEVICE).view(8, 16) // 4)
    x = numbers(3, 8)
    sums, totals = loaded("eager")(x)
    assert torch.equal(sums, (x + 2).cumsum(1)) and torch.equal(totals, (x + 2).sum(1))
    counts, total = numbers(32, dtype=torch.int32), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    loaded("per_thread")(counts, total)
    assert total.item() == counts.clamp(0, 2).sum().item()


def test_pickled_kernels_keep_their_settings_and_names():
    for name, kernel in programs.kernels().items():
        old = loaded(name)
        assert (old.options, old.out_idx, old.pass_configs) == (kernel.options, kernel.out_idx, kernel.pass_configs)
        assert (name, old.target, old.fingerprint) == (name, kernel.target, FACTS["fingerprints"][name])


def test_other_pickles_load():
    old = loaded("host_objects")
    assert old["supply_type"] is TensorSupplyType.Normal and old["factory"] is programs.matmul
    assert old["params"] == programs.matmul(128).params
    assert [param.sized({"n": 5}).shape for param in old["dynamic_params"]] == [[5], [5]]
    assert (old["tuner"].configs, old["tuner"].profile_args.supply_type) == ([{"block": 32}], TensorSupplyType.One)
    assert old["result"].kernel.get_tuner_result()["config"] == old["result"].config == {"block": 32}
    assert type(old["plan"]) is type(tl2triton.plan_gemm(512, 512, 512)) and old["plan"].options.schedule == "literal"
    assert (old["target"], old["options"]) == (TARGETS["gfx942"], Options(num_warps=2, fast_math=True))
    assert old["machine_code"].warps == 2
    assert tl2triton.compile(old["prim_func"], [1]).fingerprint == FACTS["fingerprints"]["with_layouts"]
    assert "the parameter x has no annotation" in str(old["error"])
    exported = [getattr(tl2triton, name) for name in ("autotune", "export_macro", "plan_gemm", "register_op", "jit")]
    assert old["functions"] == [do_bench, torch_assert_close, *exported]


def test_programs_keep_their_fingerprints_and_operator_names():
    kernels = programs.traced_kernels()
    assert {name: kernel.fingerprint for name, kernel in kernels.items()} == FACTS["fingerprints"]
    assert {name: operator_of(kernel)._qualname for name, kernel in kernels.items()} == FACTS["operators"]


def test_a_corrected_program_keeps_its_key_and_its_operator():
    kernel = tl2triton.compile(programs.corrected)
    operator_of(kernel)
    assert FACTS["corrected"] == f"corrected_{kernel.lasting_fingerprint[:16]}"
    counts = [torch.tensor([3], dtype=dtype, device=DEVICE) for dtype in (torch.uint32, torch.uint64)]
    x = torch.tensor([1.0, 2.0, -9.0, 0.0], device=DEVICE)
    getattr(torch.ops.tl2triton, FACTS["corrected"])(*counts, x)
    assert x.tolist() == [4, 5, -9, 9]


def test_an_export_defines_the_operators_that_the_releases_graph_names(monkeypatch):
    defined = []
    monkeypatch.setattr(operators, "operator_of", lambda kernel: defined.append(operator_of(kernel)._opoverload))
    programs.exported_operators()
    assert list(map(str, dict.fromkeys(defined))) == FACTS["exported"]


def test_every_public_name_resolves():
    compat.install()
    try:
        assert all(pkgutil.resolve_name(name) is not None for name in (*FACTS["names"], *moved.MOVED))
    finally:
        compat.uninstall()


def test_the_released_helpers_of_the_host_api_keep_their_modules():
    assert pkgutil.resolve_name("tl2triton.compat.utils:array_reduce")([2, 3]) == 6
    scopes = ("is_fragment", "is_global", "is_local", "is_local_var", "is_shared", "is_shared_dynamic")
    paths = [*(f"utils:{name}" for name in (*scopes, "get_buffer_elems")), "testing:process_func", "testing:regression"]
    assert all(callable(pkgutil.resolve_name(f"tl2triton.compat.{path}")) for path in paths)


def test_a_translated_module_runs(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(triton.JITFunction, "run", lambda f, *args, grid, **_: interpret(f, grid, *args))
    a, b = halves(64, 128), halves(128, 64)
    assert torch.equal(load_module((SAMPLES / "translated.py").read_text())["matmul"](a, b), a.float() @ b.float())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The release's cache folder, as a later release finds it on a machine with no GPU. Nothing may be measured."""
    folder = shutil.copytree(SAMPLES / "cache", tmp_path / "cache")
    for path in folder.rglob("*"):
        path.chmod(0o700)
    monkeypatch.setenv("TL2TRITON_CACHE_DIR", str(folder))
    monkeypatch.setattr(store, "__version__", "99.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(tuning, "can_measure", lambda device: pytest.fail("the plan was not found"))
    monkeypatch.setattr(tuner, "_measure", lambda *args: pytest.fail("the result was not found"))
    return folder


@pytest.fixture
def their_triton(monkeypatch):
    installed = triton_version.version()
    monkeypatch.setattr(triton_version, "version", lambda: installed)
    monkeypatch.setattr(triton_version, "full_version", lambda: "3.6.0")


@pytest.mark.parametrize("target", FACTS["plans"])
def test_a_tuned_plan_is_found(cache, their_triton, target):
    assert programs.tuned_plan(target) == Options(**FACTS["plans"][target]) != Options()


def test_a_flag_that_the_release_ignored_keeps_its_plan_and_its_operator(cache, their_triton):
    flagged = tl2triton.compile(programs.scale(512), -1, tune=True, target="sm_90", compile_flags=["--fmad=false"])
    flagged(torch.ones(600))
    assert flagged.variant().options == Options(**FACTS["plans"]["sm_90"], fp_fusion=False)

    plain, unfused = (tl2triton.compile(programs.scale(8), -1, fp_fusion=fused) for fused in (True, False))
    new_name = operator_of(unfused)._name
    old_name = new_name.replace(unfused.fingerprint[:16], plain.fingerprint[:16])
    assert getattr(torch.ops.tl2triton, old_name)(torch.ones(5)).tolist() == [2] * 5
    assert operator_of(plain)._name == old_name != new_name


def test_the_autotuners_result_is_found(cache, their_triton):
    assert programs.autotuned().get_tuner_result() == FACTS["autotuned"]
    # A reference function is known by its bytecode.
    if list(sys.version_info[:2]) == FACTS["python"]:
        assert programs.autotuned(ref_prog=programs.doubled).get_tuner_result() == FACTS["autotuned_with_reference"]


def test_a_build_beside_the_old_entries_leaves_them_whole(cache):
    before = {path: path.read_bytes() for path in cache.rglob("*.*")}
    assert "st.global" in loaded("plain").build().ptx
    assert {path: path.read_bytes() for path in before} == before


def test_a_plan_is_stored_as_the_release_can_read_it_and_a_later_one_is_passed_over(cache):
    tuning.remember("name", Options(**FACTS["plans"]["sm_90"]))
    assert store.load("plans", "name") == FACTS["plans"]["sm_90"]
    store.save("plans", "name", {**asdict(Options()), "later": 1})
    assert tuning.recall("name") is None


def test_a_new_field_counts_only_where_it_is_set():
    @dataclass(frozen=True)
    class Jump:
        before: int = 0
        kind: str = "break"
        after: int = 0

    assert fingerprint(Jump()) == fingerprint(stmt.Jump("break"))
    changed = [Jump(), Jump(before=1), Jump(after=1), Jump(after=False), Jump(kind="return")]
    assert len(set(map(fingerprint, changed))) == len(changed)
