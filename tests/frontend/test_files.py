"""A running job keeps the code that it imported, and annotations see the variables around them."""

import importlib.util

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE

SCALE = """\
import tl2triton
import tl2triton.language as T


@tl2triton.jit(out_idx=[1])
def scale(n):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                Y[i] = X[i] * 2

    return main
"""
PLAIN = SCALE.replace("@tl2triton.jit(out_idx=[1])\n", "")

EDITS = {
    "constant_changed": lambda path: path.write_text(path.read_text().replace("* 2", "* 300")),
    "line_added": lambda path: path.write_text("# A note.\n" + path.read_text()),
    "half_saved": lambda path: path.write_text(path.read_text()[:-40] + "("),
    "removed": lambda path: path.unlink(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ops.py"


def imported(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def body_of(made):
    return str(getattr(made, "prim_func", made))


@pytest.mark.parametrize("edit", EDITS)
def test_a_jit_function_keeps_its_code(path, edit):
    ops = imported(path, SCALE)
    EDITS[edit](path)
    kernel = ops.scale(4)
    assert kernel(torch.arange(4.0, device=DEVICE)).tolist() == [0, 2, 4, 6]
    assert "300" not in kernel.get_kernel_source()
    assert "* 50.0" in body_of(imported(path, SCALE.replace("* 2", "* 50")).scale(4))
    assert "* 2.0" in body_of(ops.scale(8))


@pytest.mark.parametrize("edit", EDITS)
def test_a_plain_factory_keeps_its_code_once_its_file_has_been_read(path, edit):
    ops = imported(path, PLAIN + PLAIN.replace("def scale", "def other").replace("* 2", "* 2 + 1"))
    ops.other(8)
    EDITS[edit](path)
    assert "* 2.0" in body_of(ops.scale(4))


@pytest.mark.parametrize("edit", EDITS)
def test_a_file_that_changed_before_it_was_read_gives_no_other_kernel(path, edit):
    ops = imported(path, PLAIN)
    EDITS[edit](path)
    if edit == "line_added":
        assert "* 2.0" in body_of(ops.scale(4))
    else:
        with pytest.raises(tl2triton.CompileError, match="import a changed file again"):
            ops.scale(4)


def test_a_function_defined_inside_a_kernel_of_a_new_file(path):
    text = SCALE.replace("        with T", "        def twice(x):\n            return x * 2\n\n        with T")
    assert "* 2.0" in body_of(imported(path, text.replace("X[i] * 2", "twice(X[i])")).scale(4))


def test_a_declaration_reads_the_variables_of_its_factory():
    """From Python 3.14, a name that only such an annotation uses is not in the function's closure."""

    def make(width, dtype):
        @tl2triton.jit
        def first_eight(X):
            X: T.Tensor((width,), dtype)
            Y = T.empty((8,), T.float32)
            with T.Kernel(1):
                for i in T.Parallel(8):
                    Y[i] = X[i]
            return Y

        return first_eight

    x = torch.arange(12.0, device=DEVICE)
    assert torch.equal(make(12, "float32")(x), x[:8])


@pytest.mark.skipif(importlib.util.find_spec("annotationlib") is None, reason="needs Python 3.14")
def test_an_annotation_may_name_what_does_not_exist(path):
    macro = "@T.macro\ndef twice(x: OnlyForCheckers) -> AlsoMissing:\n    return x * 2\n"
    text = SCALE.replace("(n):\n    @", "(n: OnlyForCheckers):\n    @").replace("X[i] * 2", "twice(X[i])")
    assert "* 2.0" in body_of(imported(path, text + macro).scale(4))
