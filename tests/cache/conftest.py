import pytest

from tl2triton import compat


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache, and a working folder beside it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TL2TRITON_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("TL2TRITON_PLAIN_TRITON", "TL2TRITON_NO_COMPILE", "TL2TRITON_DISABLE_CACHE"):
        monkeypatch.delenv(name, raising=False)
    yield tmp_path / "cache"
    compat.uninstall()
