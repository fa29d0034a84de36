"""The tools that `python -m` runs."""

import runpy
import sys

import pytest

from tl2triton.compat import autodd

PROGRAM = """
import tilelang.language as T

@T.prim_func
def clear(X: T.Tensor((64,), "float32")):
    with T.Kernel(1):
        T.clear(X)
"""
FAILING = """
kept = 12345  # autodd: freeze
def divide(a, b):
    spare = [a, b]
    if a > 1:
        return a // (b - b)
for n in range(64):
    divide(n + 8, 40)
"""


def run(monkeypatch, module, *args):
    monkeypatch.setattr(sys, "argv", [module, *map(str, args)])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module(module, run_name="__main__")
    return stop.value.code


def test_compile_only_writes_a_module_or_nothing(tilelang, tmp_path, monkeypatch, capsys):
    source, output = tmp_path / "program.py", tmp_path / "out.py"
    source.write_text(PROGRAM)
    command = "tilelang.tools.compile_only", source, "--output_file"
    assert run(monkeypatch, *command, output) == 0 and "@triton.jit" in output.read_text()
    assert run(monkeypatch, *command, output, "--target", "auto") == 1 and not output.exists()
    assert "must be explicit" in capsys.readouterr().err
    assert run(monkeypatch, *command, source) == 1 and source.read_text() == PROGRAM
    assert tilelang.tools.compile_only.resolve_target("cuda") == {"kind": "cuda", "arch": "sm_80"}


def test_a_failing_program_shrinks_around_what_is_frozen():
    def fails(text):
        try:
            exec(text, {})
        except Exception as error:
            return isinstance(error, ZeroDivisionError)
        return False

    *_, smallest = autodd.reduce(FAILING, fails, jobs=2)
    assert fails(smallest) and smallest.startswith("kept = 12345\n")
    assert not any(word in smallest for word in ("spare", "if ", "64", "40"))


def test_autodd_keeps_the_message(tilelang, tmp_path, monkeypatch):
    source, output = tmp_path / "program.py", tmp_path / "out.py"
    source.write_text("import os\nraise KeyError\n")
    assert run(monkeypatch, "tilelang.autodd", source, "--err-msg", "KeyError", "-o", output) == 0
    assert output.read_text() == "raise KeyError\n"
    assert run(monkeypatch, "tilelang.autodd", source, "--err-msg", "other", "-o", output) == 1
    with tilelang.autodd.__freeze__:
        assert tilelang.autodd.__freeze__(3) == 3
