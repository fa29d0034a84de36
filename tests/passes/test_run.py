"""The runner of passes: verifying after each, and TL2TRITON_DUMP."""

from dataclasses import replace

import pytest

import tl2triton.language as T
from tl2triton.backends.tile import pipeline
from tl2triton.ir.stmt import Jump
from tl2triton.ir.verify import InvalidIR
from tl2triton.lir.cleanup.pipeline import CLEANUP
from tl2triton.passes.context import Context, Facts
from tl2triton.passes.legalize import LEGALIZE
from tl2triton.passes.run import Runner


def twice(name="twice"):
    @T.prim_func
    def main(X: T.Tensor((8,), "int32")):
        for _ in T.serial(2):
            with T.Kernel(1, name=name):
                for i in T.serial(8):
                    if X[i] < 0:
                        break
                    X[i] = i

    return main.program


def add_a_jump(kernel, context):
    return replace(kernel, body=(*kernel.body, Jump("return")))


def run(passes):
    program = twice()
    return Runner(program.kernels[0], Context(program)).run(program.kernels[0], passes)


def test_the_pass_that_brings_back_a_removed_form_is_named_and_dumped(monkeypatch, tmp_path):
    monkeypatch.setenv("TL2TRITON_VERIFY", "1")
    monkeypatch.setenv("TL2TRITON_DUMP", str(tmp_path))
    run((add_a_jump, *LEGALIZE))
    with pytest.raises(InvalidIR, match="after add_a_jump: a jump is left"):
        run((*LEGALIZE, add_a_jump))
    assert "jump(kind='return')" in max((tmp_path / "twice.portable.2").iterdir()).read_text()


def test_nothing_is_verified_unless_asked(monkeypatch):
    monkeypatch.setenv("TL2TRITON_VERIFY", "0")
    assert isinstance(run((*LEGALIZE, add_a_jump)).body[-1], Jump)


def test_each_kernel_and_variant_is_dumped_apart_in_the_order_of_the_passes(monkeypatch, tmp_path):
    monkeypatch.setenv("TL2TRITON_DUMP", str(tmp_path / "new"))
    pipeline.lower(twice())
    pipeline.lower(twice(), Facts(wide=True))
    folders = sorted((tmp_path / "new").iterdir())
    assert [folder.name for folder in folders] == [f"twice.portable.{n}" for n in (1, 2, 3, 4)]
    assert ["wide=True" in (folder / "00-variant.txt").read_text() for folder in folders] == [False, False, True, True]
    files = sorted(folders[0].glob("*.tir"))
    names = [file.stem.partition("-")[2] for file in files]
    assert names == ["input", *(step.__name__ for step in pipeline.PASSES), "insert_barriers"]
    lowered = [file.stem.partition("-")[2] for file in sorted(folders[0].glob("*.lir"))]
    assert lowered[0] == "emit"
    assert set(lowered) >= {*(step.__name__ for step in CLEANUP), "ptxas_workarounds"}
    removed = names.index("remove_jumps")
    assert ["jump(" in file.read_text() for file in files[removed - 1 : removed + 1]] == [True, False]


@pytest.mark.parametrize("name", ["../outside", "a/b\0\n", "é" * 500, "\udc80"], ids=range(4))
def test_a_kernels_name_cannot_choose_the_place_of_its_dump(monkeypatch, tmp_path, name):
    monkeypatch.setenv("TL2TRITON_DUMP", str(tmp_path / "dump"))
    pipeline.lower(twice(name))
    assert len(list(tmp_path.rglob("01-input.tir"))) == len(list(tmp_path.glob("dump/*/01-input.tir"))) == 2


def test_a_dump_to_what_is_no_folder_is_a_clear_error(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TL2TRITON_DUMP", str(tmp_path / "file"))
    with pytest.raises(OSError, match=r"TL2TRITON_DUMP must name a folder that can be written, got '.*file'"):
        pipeline.lower(twice())
