"""Runs Python in a child process that imports this checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*args, cwd=None, **variables):
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=280)


def assert_passes_ruff(path):
    """Skips the rest of the test where ruff is not installed."""
    pytest.importorskip("ruff")
    done = python("-m", "ruff", "check", "--no-cache", "--config", ROOT / "pyproject.toml", path)
    assert done.returncode == 0, done.stdout + done.stderr
