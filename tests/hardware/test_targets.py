"""The architectures and the Triton releases that are served."""

import runpy
from types import SimpleNamespace

import pytest
import torch
from triton.backends.amd.compiler import HIPOptions

from tests.processes import ROOT, python
from tests.runtime_programs import matmul
from tl2triton.hardware import device, triton_version
from tl2triton.hardware.target import TARGETS
from tl2triton.runtime.kernel import Kernel


@pytest.mark.parametrize("arch", ["sm_75", "sm_103", "gfx90a", "gfx950", "gfx1100"])
def test_a_product_compiles_for(arch):
    assert arch in Kernel(matmul(K=32, dtype="float32")).build(arch).assembly


@pytest.mark.parametrize(("name", "known"), [("sm_90a", "sm_90"), ("sm_100f", "sm_100"), ("gfx90a:xnack-", "gfx90a")])
def test_a_name_may_carry_features(name, known):
    assert device.target_named(name) is TARGETS[known]


@pytest.mark.parametrize("name", ["sm_91", "sm_90b", "gfx90", "gfx942:fast", "hopper", ""])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(ValueError, match="unknown architecture"):
        device.target_named(name)


def test_amd_targets_have_tritons_lanes():
    amd = [target for target in TARGETS.values() if target.backend == "hip"]
    assert [target.warp_size for target in amd] == [HIPOptions(arch=target.name).warp_size for target in amd]


@pytest.mark.parametrize(("name", "kib", "lanes"), [("gfx90a", 64, 64), ("gfx950", 160, 64), ("gfx1102", 64, 32)])
def test_an_amd_device_has_its_own_limits(monkeypatch, name, kib, lanes):
    found = SimpleNamespace(gcnArchName=f"{name}:sramecc+:xnack-", multi_processor_count=7)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(device, "properties", lambda index: found)
    target = device._gpu_target.__wrapped__(0)
    assert (target.name, target.shared_bytes, target.warp_size, target.multiprocessors) == (name, kib << 10, lanes, 7)


@pytest.mark.parametrize("installed, asked", [((), False), (("torch", "triton"), False), (("torch",), True)])
def test_installing_asks_for_triton_only_beside_a_torch_that_has_none(tmp_path, installed, asked):
    for name in installed:
        (tmp_path / name).mkdir()
    required = runpy.run_path(str(ROOT / "setup.py"))["dependencies"](tmp_path)
    assert any(name.startswith("triton") for name in required) == asked


def test_a_triton_of_any_distribution_is_found(monkeypatch):
    installed = triton_version.full_version()
    monkeypatch.setattr(triton_version, "_DISTRIBUTIONS", ("absent",))
    assert triton_version.full_version.__wrapped__().split(".")[:2] == installed.split(".")[:2]


def test_an_old_triton_is_refused_and_a_newer_one_warns(monkeypatch):
    monkeypatch.setattr(triton_version, "full_version", lambda: "3.5.1")
    with pytest.raises(ImportError, match="does not work with Triton 3.5.1: pip install"):
        triton_version.require.__wrapped__()
    monkeypatch.setattr(triton_version, "full_version", lambda: "3.10.0")
    with pytest.warns(UserWarning, match="not been tested with Triton 3.10.0"):
        triton_version.require.__wrapped__()


WITHOUT_TRITON = """
import sys, tl2triton
from tl2triton.hardware import triton_version

sys.modules["triton"], triton_version._DISTRIBUTIONS = None, ()
for name in ("jit", "Kernel", "autotune", "export_macro", "register_op"):
    try:
        getattr(tl2triton, name)
    except ModuleNotFoundError as error:
        print(error)
"""


def test_every_way_in_says_that_triton_is_missing():
    done = python("-c", WITHOUT_TRITON)
    assert done.stdout.count("tl2triton needs Triton: pip install") == 5, done.stdout + done.stderr
