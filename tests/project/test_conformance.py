"""The conformance runner, on a small suite with one test of each fate."""

import ast
import builtins

import pytest

from bench.conformance import evidence, results, text
from tests.processes import python
from tests.runtime_programs import scale
from tl2triton.runtime.kernel import Kernel

SUITE = """
import os, signal, time, pytest, torch, tilelang, tilelang.language as T

def filled(value):
    @T.prim_func
    def main(Y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = value()
    y = torch.zeros(4, device="cuda")
    tilelang.compile(main)(y)
    return y.tolist()

@pytest.mark.parametrize("n", range(5))
def test_passed(n):
    assert filled(lambda: n) == [n] * 4 and n in (0, 2, 4)

@pytest.mark.parametrize("n", range(3))
def test_wrong(n):
    assert filled(lambda: 1) == [1 + (n == 1)] * 4

def test_refused():
    filled(lambda: T.clc_try_cancel())

def test_died():
    os.abort()

def test_hung():
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # As LLVM does.
    time.sleep(600)

def test_raised():
    raise KeyError("lost")

def test_skipped():
    pytest.skip("not today")

def test_idle():
    pass
"""
FATES = {
    "passed": "passed",
    "wrong": "wrong",
    "refused": "refused",
    "died": "crashed",
    "raised": "crashed",
    "absent": "crashed",
    "skipped": "skipped",
    "idle": "passed",
}


def score(folder, names, *options):
    (folder / "test_suite.py").write_text(SUITE)
    (folder / "list.txt").write_text("".join(f"test_suite.py::test_{name}\n" for name in names))
    done = python("-m", "bench.conformance", "--suite", ".", "list.txt", "--out", "out", "-j1", *options, cwd=folder)
    assert done.returncode == 1 and "Totals" in done.stdout, done.stderr
    return {test.rpartition("_")[2]: found for (_, test), found in results.load(folder / "out").items()}, done.stdout


def test_each_test_gets_its_verdict_and_a_rerun_keeps_the_passes(tmp_path):
    found, printed = score(tmp_path, FATES)
    assert {name: result.outcome for name, result in found.items()} == FATES
    assert list(found["passed"].cases) == ["test_passed[0]", "test_passed[2]", "test_passed[4]"]
    assert "clc_try_cancel" in found["refused"].reason
    assert [name for name, result in found.items() if result.idle] == ["idle"]
    assert "| all | 8 | 2 | 1 | 1 | 3 | 1 | 1 |" in printed
    kept = tmp_path / "out" / found["wrong"].slug
    assert "assert" in (kept / "traceback.txt").read_text() and "@triton.jit" in (kept / "0.py").read_text()

    again, printed = score(tmp_path, ["passed", "hung"], "--misses", "out", "--timeout", "3")
    assert again["passed"] == found["passed"] and "1 functions" in printed
    assert (again["hung"].outcome, again["hung"].reason) == ("crashed", "timed out after 3 s")
    assert "most recent call first" in again["hung"].traceback


def test_without_generated_text_a_pass_needs_a_comparison_after_a_launch(monkeypatch):
    monkeypatch.setattr(Kernel, "__call__", lambda kernel: [2])
    monkeypatch.setattr(builtins, text.MARK, None, raising=False)
    evidence.watch(upstream=False)

    def lacking(body):
        tree = text.set_aside(ast.parse(f"def test(kernel):\n    {body}\ntest(kernel)"))
        exec(compile(tree, "test", "exec"), {"kernel": Kernel(scale())})
        return evidence.lacking()

    assert lacking("y = kernel(); assert y[0] == 2 and '__global__' in kernel.get_kernel_source()") is None
    assert lacking("y = kernel(); assert '__global__' in kernel.get_kernel_source()") == "compared no result"
    assert lacking("y = [2]; assert y[0] == 2; kernel()") == "compared no result"
    assert lacking("y = [2]; assert y[0] == 2") == "launched no kernel"
    with pytest.raises(AssertionError):
        lacking("y = kernel(); assert y[0] == 3 and '__global__' in kernel.get_kernel_source()")
    assert evidence.lacking() == "compared no result"


READING = """
def made():
    kernel = tilelang.compile(program())
    return kernel, kernel.get_kernel_source()

def stores(func):
    found = []
    post_order_visit(func.body, found.append)
    return found

def test_it():
    @T.prim_func
    def main(src):
        T.fill(src, 0)
    kernel, src = made()
    lines = src.splitlines()  # goes
    for line in lines:  # goes
        assert "goto" not in line  # goes
    with pytest.raises(ValueError):  # goes
        tilelang.lower(main)  # goes
    assert len(stores(main)) == 1  # goes
    def visit(node):
        seen[node] = 1
    post_order_visit(main.body, visit)  # goes
    assert len(seen) == 2  # goes
    kernel(x, y)
    torch.testing.assert_close(x, y)
    width = src.count("float4")
    assert y.sum().item() == width
"""


def test_only_the_statements_that_inspect_generated_text_are_set_aside():
    kept = ast.unparse(text.set_aside(ast.parse(READING))).splitlines()
    wanted = ast.unparse(ast.parse("\n".join(line for line in READING.splitlines() if not line.endswith("# goes"))))
    assert [line for line in kept if text.MARK not in line] == wanted.splitlines()
    marked = [kept[n - 1].strip() for n, line in enumerate(kept) if text.MARK in line]
    assert marked == ["torch.testing.assert_close(x, y)", "assert y.sum().item() == width"]
