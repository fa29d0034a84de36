"""`translate`, `check`, `explain` and `run --emit`."""

import codecs
import os
import re
import runpy
import sys

import pytest
import torch

import tl2triton
from tests.processes import ROOT, assert_passes_ruff, python
from tests.support import DEVICE
from tl2triton.cli import main
from tl2triton.compat import uninstall

SHIFT = """\
import tilelang.language as T


def shift(n, step=1, dtype="float32"):
    @T.prim_func
    def main(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, 8)) as b:
            for i in T.Parallel(8):
                Y[b * 8 + i] = X[b * 8 + i] + step  # déplacé

    return main
"""

LIBRARY = f"""\
import tilelang
{SHIFT}

@tilelang.autotune(configs=[dict(block=4), dict(block=8)])
@tilelang.jit
def double(X, block=4):
    n = T.const("n")
    X: T.Tensor((n,), "float32")
    Y = T.empty((n,), "float32")
    with T.Kernel(T.ceildiv(n, block)) as b:
        for i in T.Parallel(block):
            Y[b * block + i] = T.exp(X[b * block + i]) * 2
    return Y


def helper():
    raise AssertionError("not a kernel")


print("loading")
program = shift(T.dynamic("size"), 5)
shift_five = alias = tilelang.compile(program, out_idx=[1])
if __name__ == "__main__":
    helper()
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, on a file `k.py`, and gives its status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", sys.argv[:])

    def run(line, source=SHIFT):
        (tmp_path / "k.py").write_bytes(source if isinstance(source, bytes) else source.encode())
        try:
            return main(line.split()), *capsys.readouterr()
        finally:
            sys.modules.pop("k", None)

    yield run
    uninstall()


def test_help_and_version_load_neither_torch_nor_triton():
    for flag, expected in (("--help", "translate"), ("--version", tl2triton.__version__)):
        done = python("-X", "importtime", "-m", "tl2triton", flag)
        assert done.returncode == 0 and expected in done.stdout
        assert not re.search(r"\| +(torch|triton|numpy)$", done.stderr, re.MULTILINE)


STANDALONE = """
import sys, torch
sys.modules["tl2triton"] = None
import out
x = torch.randn(14)
y = torch.zeros(13)
out.shift(x[1:], y)
torch.testing.assert_close((y, out.shift_five(x), out.double(x[:13])), (x[1:] + 2, x + 5, x[:13].exp() * 2))
for bad, message in ((x.int(), "X: expected dtype"), (x, "X: expected shape (13,), got (14,)"), (3, "X: expected a")):
    try:
        out.double(bad)
    except (TypeError, ValueError) as error:
        assert message in str(error), error
    else:
        raise AssertionError(message)
"""


def test_a_whole_file_becomes_one_clean_module_that_stands_alone(command, tmp_path):
    line = "translate k.py -D n=13 -D step=2 --arch portable"
    assert command(f"{line} -o out.py", LIBRARY) == (0, "", "loading\n")
    text = (tmp_path / "out.py").read_text()
    assert re.findall(r"\n\n\ndef ([a-z]\w*)", text) == ["shift", "double", "shift_five"]
    assert python("-m", "tl2triton", *line.split(), PYTHONHASHSEED="7").stdout == text
    done = python("-c", STANDALONE, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr
    assert_passes_ruff("out.py")


@pytest.mark.parametrize(
    "source",
    [
        codecs.BOM_UTF8 + SHIFT.encode(),
        SHIFT.replace("\n", "\r\n"),
        SHIFT.replace("    ", "\t"),
        f"# coding: latin-1\n{SHIFT.replace(chr(10), '', 1)}".encode("latin-1"),
        f"from __future__ import annotations\n{SHIFT.replace(chr(10), '', 1)}",
    ],
    ids=["bom", "crlf", "tabs", "coding", "postponed"],
)
def test_any_spelling_of_a_file_translates_the_same(command, source):
    expected = command("translate k.py -D n=13")
    assert expected[0] == 0 and "déplacé" in expected[1]
    assert command("translate k.py -D n=13", source) == expected


@pytest.mark.parametrize(
    ("line", "source", "status", "message"),
    [
        ("k.py", SHIFT, 2, "shift needs -D n=..."),
        ("k.py:double", LIBRARY, 2, "double needs -D n=..."),
        ("k.py -D n", SHIFT, 2, "expected -D name=value"),
        ("k.py -D n=8 -D steps=2", SHIFT, 2, "no value named steps"),
        ("k.py -D n=8 --arch z80", SHIFT, 2, "unknown architecture 'z80'"),
        ("k.py:main", SHIFT, 2, "no kernel named main; it has shift"),
        ("k.py:T", SHIFT, 2, "no kernel named T"),
        ("k.py:f", "def f(): return 3", 2, "f returned int"),
        ("k.py", "x = 1", 2, "found no kernel in k.py"),
        ("absent.py", SHIFT, 2, "cannot read absent.py"),
        (".", SHIFT, 2, "cannot read ."),
        ("k.py -D n=8 -D dtype=float13", SHIFT, 1, "k.py:6: "),
        ("k.py -D n=8.5", SHIFT, 1, "k.py:6: "),
        ("k.py -D n=8", SHIFT.replace("+ step", "+ T.call_extern('float32', 'mine')"), 1, "k.py:9: "),
        ("k.py -D n=8", SHIFT.replace("    return", "    assert n > 9, 'small'\n    return"), 1, "k.py:11: Assert"),
        ("k.py -D n=8", SHIFT.encode("latin-1"), 1, "can't decode"),
        ("k.py", "def f(:\n", 1, "k.py:1: SyntaxError"),
        ("k.py", b"\xff\xfe\x00", 1, "k.py"),
        ("k.py", "\nimport no_such_module", 1, "k.py:2: ModuleNotFoundError"),
        ("k.py", "raise SystemExit(0)", 1, "k.py:1: SystemExit"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_gets_a_message_and_leaves_the_output(command, tmp_path, line, source, status, message):
    (tmp_path / "out.py").write_text("kept")
    result, printed, errors = command(f"translate {line} -o out.py", source)
    assert (result, printed) == (status, "") and message in errors and "Traceback" not in errors
    assert (tmp_path / "out.py").read_text() == "kept"


@pytest.mark.parametrize(("output", "message"), [("k.py", "is the source"), ("no/out.py", "cannot"), (".", "cannot")])
def test_an_output_that_cannot_be_written_is_named(command, tmp_path, output, message):
    status, _, errors = command(f"translate k.py -D n=8 -o {output}")
    assert status == 2 and message in errors and output in errors
    assert [path.read_text() for path in tmp_path.iterdir()] == [SHIFT]


def test_a_file_in_a_package_may_import_its_neighbours(command, tmp_path):
    (package := tmp_path / "library_under_test").mkdir()
    (package / "__init__.py").write_text("STEP = 41")
    (package / "ops.py").write_text("from . import STEP\n" + SHIFT.replace("+ step", "+ STEP"))
    status, printed, _ = command("translate library_under_test/ops.py -D n=8")
    assert status == 0 and re.search(r"STEP = .*41", printed)


def test_names_strings_and_paths_do_not_become_code(command, tmp_path):
    text = "\"\"\"'''\\\nraise SystemExit #{0/0}\r\u2028"
    source = f"""\
import tilelang.language as T

@T.prim_func
def 平移(torch: T.Tensor((T.dynamic({"".join(text.split())!r}),), "float32"), tl: T.Tensor((8,), "float32")):
    with T.Kernel(1, name={text!r}) as range:
        T.device_assert(tl[0] > 0, {text!r})
        for α in T.Parallel(8):
            tl[α] = torch[α + range]
"""
    path = tmp_path / 'a"""\nraise SystemExit #.py'
    path.write_text(source)
    assert main(["translate", str(path), "-o", "out.py"]) == 0
    module = runpy.run_path("out.py")
    with pytest.raises(TypeError, match="torch: expected a torch.Tensor"):
        module["平移"](1, 2)
    assert not re.search(r"^\s*raise SystemExit", (tmp_path / "out.py").read_text(), re.MULTILINE)


def test_check_lists_what_each_architecture_gets(command):
    sizes = "-D M=256 -D N=256 -D K=256 -D block_M=64 -D block_N=64"
    status, printed, _ = command(f"check {ROOT}/examples/gemm.py {sizes} --arch sm_80 --arch sm_90 --arch gfx942")
    kinds = [set(line.split(", ")) for line in re.findall(r"instructions +(.*)", printed)]
    assert status == 0 and {"mma", "cp.async"} <= kinds[0] and {"wgmma", "tma"} <= kinds[1] and kinds[2] == {"mfma"}
    assert "wgmma" not in kinds[0] and printed.count("spills         none") == 3
    assert all(16 < int(count) < 256 for count in re.findall(r"registers +(\d+)", printed))
    assert all(int(count) >= 4096 for count in re.findall(r"shared memory +(\d+)", printed))
    assert command("check k.py -D n=8 --arch portable")[0] == 2


def test_explain_writes_text_or_a_page(command, tmp_path):
    status, printed, _ = command("explain k.py -D n=13")
    assert status == 0 and "k.py:9  Y[b * 8 + i]" in printed and "tl.store" in printed
    assert command("explain k.py -D n=13 --html page.html")[:2] == (0, "")
    assert (tmp_path / "page.html").read_text().startswith("<!doctype html>")
    assert command("explain k.py -D n=13 --html page.html", LIBRARY)[0] == 2


def test_run_emits_each_kernel_that_a_script_builds(tmp_path):
    script = f"{SHIFT}\nimport tilelang\nfor step in (1, 2, 2):\n    tilelang.compile(shift(8, step), out_idx=[1])\n"
    (tmp_path / "k.py").write_text(script)
    done = python("-m", "tl2triton", "run", "--emit", "made/here", "k.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    modules = sorted((tmp_path / "made/here").iterdir())
    assert [re.sub(r"_\w{8}\.py", "", path.name) for path in modules] == ["k_main"] * 2
    call = f"import runpy, sys, torch; x = torch.zeros(8, device={DEVICE!r})\n"
    call += "print(sorted(runpy.run_path(path)['main'](x).sum().item() for path in sys.argv[1:]))"
    done = python("-c", call, *modules, TRITON_INTERPRET=str(int(not torch.cuda.is_available())))
    assert done.stdout == "[8.0, 16.0]\n", done.stderr


def test_names_on_the_command_line_are_read_as_python_reads_them(command):
    micro = "\N{MICRO SIGN}"
    source = SHIFT.replace("shift", f"{micro}s").replace("step", micro)
    status, text, errors = command(f"translate k.py:{micro}s -D n=8 -D {micro}=7", source)
    assert status == 0 and re.search("\u03bc = .*7", text), errors


def test_a_file_may_hold_proxies_and_change_the_working_folder(command, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    rest = "class Any:\n    __getattr__ = __call__ = lambda self, name: self\nproxy = Any()\n"
    assert command("translate k.py -D n=8 -o out.py", f"{SHIFT}{rest}import os\nos.chdir('elsewhere')")[0] == 0
    assert "def shift(" in (tmp_path / "out.py").read_text()


def test_the_source_may_be_a_pipe(command):
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(SHIFT.encode())
        status, text, errors = command(f"translate /dev/fd/{reading} -D n=8")
    assert status == 0 and "def shift(" in text, errors


def test_an_output_that_names_a_folder_makes_no_file(command, tmp_path):
    assert command("translate k.py -D n=8 -o new/")[0] == 2 and not (tmp_path / "new").exists()


def test_values_typed_as_in_the_source(command):
    status, out, _ = command("translate k.py -D n=4*4 -D dtype=T.float16")
    assert status == 0 and "torch.float16" in out and "torch.float32" not in out
    status, _, err = command("translate k.py -D n=4k")
    assert status == 1 and "'4k'" in err
