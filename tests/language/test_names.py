"""The table of names in docs/language.md is complete and true."""

import re
from pathlib import Path

import pytest

import tl2triton.language as T
from tests.tracing import fails, program, zeros
from tl2triton import UnsupportedError
from tl2triton.backends.tile.pipeline import lower
from tl2triton.language.hints import HINTS
from tl2triton.language.refusals import REFUSALS

PAGE = (Path(__file__).parents[2] / "docs" / "language.md").read_text()
ROWS = re.findall(r"^\| (.+) \| (supported|hint|refused) \|", PAGE, re.MULTILINE)
LISTED = [(name, status) for names, status in ROWS for name in re.findall(r"`(\w+)`", names)]


def named(status):
    return [name for name, listed in LISTED if listed == status]


def test_each_name_is_listed_once():
    scalar = [name for name in T.__all__ if not isinstance(kind := getattr(T, name), T.dtype) or kind.lanes == 1]
    assert sorted(name for name, _ in LISTED) == sorted(scalar)


def test_supported_names_are_real_and_documented():
    assert not {*HINTS, *REFUSALS} & set(named("supported"))
    assert [name for name in named("supported") if not getattr(T, name).__doc__] == []


def test_a_hint_leaves_a_note_and_no_code():
    def body():
        for name in named("hint"):
            getattr(T, name)(0)

    lowered = lower(program(body).program)
    assert lowered.source.kernels[0].body == ()
    noted = [note.subject for note in lowered.notes if note.kind == "annotation"]
    assert sorted(noted) == sorted(f"T.{name}" for name in named("hint"))


def test_a_refusal_names_itself_at_its_line():
    for name in named("refused"):

        @fails(name, zeros(1), error=UnsupportedError)
        def _(X):
            getattr(T, name)(X[0])  # noqa: B023  # here


def test_a_refusal_outside_a_kernel_has_its_line_too():
    with pytest.raises(UnsupportedError, match=r"test_names.py:\d+: T.TensorCoreIntrinEmitterSM120"):
        T.TensorCoreIntrinEmitterSM120()
