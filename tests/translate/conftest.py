import shlex
import sys
import textwrap
from types import SimpleNamespace

import pytest
import triton

from tests.support import DEVICE
from tl2triton.cli import main
from tl2triton.compat import uninstall
from tl2triton.interpreter.triton import interpret
from tl2triton.runtime.variant import load_module

IMPORTS = "import tilelang\nimport tilelang.language as T\n"


@pytest.fixture
def launches(monkeypatch):
    """Lists each launch's arguments, by name. With no GPU the kernels are interpreted."""
    seen, run = [], triton.JITFunction.run

    def record(function, *args, grid, warmup, **named):
        given = dict(zip(function.arg_names, args, strict=False)) | named
        seen.append(given)
        if DEVICE == "cuda":
            return run(function, *args, grid=grid, warmup=warmup, **named)
        return interpret(function, grid(given) if callable(grid) else grid, *(given[x] for x in function.arg_names))

    monkeypatch.setattr(triton.JITFunction, "run", record)
    return seen


@pytest.fixture
def translated(tmp_path, monkeypatch, capsys, launches):
    """Translates a source, in this process and with no trial compile. Gives the module, or a failure's message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr("tl2triton.cli.commands.can_compile", lambda: False)

    def translate(source, *flags, target="k.py", status=0):
        (tmp_path / "k.py").write_text(IMPORTS + textwrap.dedent(source))
        result = main(
            ["translate", target, "--arch", "portable", *(part for flag in flags for part in shlex.split(flag))]
        )
        text, told = capsys.readouterr()
        assert result == status, told
        return SimpleNamespace(**load_module(text), text=text, told=told) if status == 0 else told

    yield translate
    for name in [name for name in sys.modules if name.strip("_").partition(".")[0] in ("k", "lib")]:
        del sys.modules[name]
    uninstall()
