"""The table of operations agrees with Triton and with the device helpers."""

import inspect

import pytest
import triton.language as tl
from triton.language.extra import libdevice

from tests.lir.programs import function, op, pointers, symbol
from tl2triton.codegen import dialect, helpers
from tl2triton.codegen.embed import is_jit
from tl2triton.hardware import triton_version
from tl2triton.ir.verify import InvalidIR
from tl2triton.lir import ops
from tl2triton.lir.cleanup.dce import remove_dead_code
from tl2triton.lir.nodes import Assign, Call, Do
from tl2triton.lir.ops import OPS, Effect, Form, Op, call
from tl2triton.lir.type_rules import same
from tl2triton.lir.types import VOID

MODULES = {"tl": tl, "libdevice": libdevice, "helpers": helpers}
HELPERS = {name: value for name, value in vars(helpers).items() if is_jit(value)}


def test_every_spelling_names_something():
    def exists(row):
        if row.form is Form.FUNCTION:
            module, name = row.spelling.split(".")
            return name in dialect.RESERVATIONS if module == "dialect" else hasattr(MODULES[module], name)
        return row.form is not Form.METHOD or any(
            hasattr(kind, row.spelling) for kind in (tl.tensor, tl.tensor_descriptor)
        )

    removed = set() if triton_version.has_block_pointers() else {"block_pointer"}
    assert {name for name, row in OPS.items() if not exists(row)} <= removed


def test_every_public_helper_has_a_row():
    spelled = {row.spelling for row in OPS.values()}
    assert {name for name in HELPERS if not name.startswith("_") and f"helpers.{name}" not in spelled} == set()


def test_a_helper_that_touches_memory_says_so():
    marks = {Effect.ACTS: ("tl.store", "tl.atomic_", "tl.debug_barrier", "is_pure=False"), Effect.READS: ("tl.load",)}
    checked = []
    for name, row in OPS.items():
        helper = HELPERS.get(row.spelling.removeprefix("helpers.")) if row.spelling.startswith("helpers.") else None
        for effect, texts in marks.items() if helper else ():
            if any(text in inspect.getsource(helper.fn) for text in texts):
                assert row.effect in (effect, Effect.ACTS), name
                checked.append(name)
    assert {"grid_sync", "afresh"} <= set(checked)


def test_an_operation_without_a_row_can_be_neither_made_nor_cleaned_up():
    with pytest.raises(InvalidIR, match="`mbarrier_wait` has no row"):
        call("mbarrier_wait", VOID)
    with pytest.raises(InvalidIR, match="`mbarrier_wait` has no row"):
        remove_dead_code(function([], Do(Call("mbarrier_wait", VOID))))


@pytest.mark.parametrize(
    ("spelling", "effect", "kept"), [("tl.wait", Effect.ACTS, True), ("tl.store_nothing", Effect.NONE, False)]
)
def test_the_row_and_not_the_spelling_decides_what_is_dead(monkeypatch, spelling, effect, kept):
    monkeypatch.setitem(ops.OPS, "new", Op(spelling, same, effect))
    pointer = pointers("p")
    body = remove_dead_code(function([pointer], Assign(symbol("x"), op("new", op("load", pointer))))).body
    assert [stmt.value.op for stmt in body[:-1]] == ["new"] * kept
