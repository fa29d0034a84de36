"""Settings for the whole suite: fixed seeds, a private cache, the back end, the `gpu` mark, and the option `--ptx`."""

import importlib
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TL2TRITON_VERIFY", "1")

import pytest
import torch

from tests.ptx.plugin import pytest_addoption, pytest_configure  # noqa: F401
from tl2triton import compat


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ.setdefault("TL2TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def tile_back_end(request, monkeypatch):
    """The tests of the tile back end's passes and plans get it, whatever the planner would choose."""
    folder = request.path.relative_to(request.config.rootpath).parts[1:-1]
    if folder in (("passes",), ("backends",), ("backends", "triton_faults")):
        monkeypatch.setenv("TL2TRITON_BACKEND", "triton")


@pytest.fixture(autouse=True)
def same_assembler():
    """Inductor sets this variable, for the rest of the process."""
    given = "TRITON_PTXAS_PATH" in os.environ
    yield
    if not given:
        os.environ.pop("TRITON_PTXAS_PATH", None)


@pytest.fixture
def example():
    """Imports a module of examples/ by name, with tl2triton standing in for `tilelang`."""
    compat.install()
    yield lambda name: importlib.import_module(f"examples.{name}")
    compat.uninstall()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("slow") and "slow" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="runs with `-m slow`"))
