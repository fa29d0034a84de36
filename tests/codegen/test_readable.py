"""The Triton that the examples become reads as if written by hand."""

import ast
import runpy

import pytest

import tl2triton
from tests.processes import ROOT, assert_passes_ruff
from tl2triton.compat import uninstall
from tl2triton.export.translate import translate

EXAMPLES = {
    "gemm": ("gemm", 1024, 1024, 1024),
    "attention": ("attention", 2, 1024, 4, 64, True),
    "attention_backward": ("attention", 2, 1024, 4, 64, True),
    "rmsnorm": ("rmsnorm", None, 1000),
    "topk_gating": ("topk_gating", 256, 64, 4),
}
each_target = pytest.mark.parametrize("target", ["portable", "sm_90"])


@pytest.fixture(scope="module")
def kernels():
    tl2triton.install()
    yield {
        name: runpy.run_path(ROOT / f"examples/{file}.py")[name](*sizes) for name, (file, *sizes) in EXAMPLES.items()
    }
    uninstall()


@each_target
def test_a_gemm_is_short_and_has_no_masks_on_whole_tiles(kernels, target):
    source = kernels["gemm"].get_kernel_source(target=target)
    function = next(node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    text = ast.get_source_segment(source, function)
    assert len(text.splitlines()) <= 32 and "mask" not in text and "broadcast" not in text and text.count(".to(") == 1
    assert "T.gemm(a, b, acc)\n" in text and "acc = tl.dot(a, b, acc)" in text


@each_target
def test_no_variable_or_parameter_is_unread(kernels, target):
    functions = ast.parse(
        translate([kernel.with_options(backend="triton") for kernel in kernels.values()], target)
    ).body
    for function in (node for node in functions if isinstance(node, ast.FunctionDef) and node.decorator_list):
        names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
        bound = {node.id for node in names} | {arg.arg for arg in function.args.args}
        unread = bound - {node.id for node in names if isinstance(node.ctx, ast.Load)}
        assert all(name.startswith("_") for name in unread), function.name


@each_target
def test_the_module_passes_ruff(kernels, target, tmp_path):
    (tmp_path / "made.py").write_text(translate(list(kernels.values()), target, list(kernels)))
    assert_passes_ruff(tmp_path / "made.py")
