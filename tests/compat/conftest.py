import importlib

import pytest

import tl2triton
from tl2triton.compat import uninstall


@pytest.fixture
def tilelang():
    tl2triton.install()
    yield importlib.import_module("tilelang")
    uninstall()
