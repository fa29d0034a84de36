"""What TVM's script writes as calls and `with` blocks: operators, bindings, branches and loops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import flow, hooks, values
from tl2triton.frontend.builder import current
from tl2triton.frontend.functions import Macro
from tl2triton.ir import build, stmt
from tl2triton.ir.expr import Var
from tl2triton.ir.schedule import unscheduled
from tl2triton.language import cuda_c, scalars

__all__ = [
    *("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max", "EQ", "NE", "LT", "LE", "GT", "GE"),
    *("BufferLoad", "Else", "If", "Then", "While", "attr", "bind", "break_loop", "buffer_store"),
    *("continue_loop", "evaluate", "inline", "let", "meta_class", "meta_var"),
]

Add, Sub, Mul, FloorDiv, FloorMod = operator.add, operator.sub, operator.mul, scalars.floordiv, scalars.floormod
EQ, NE, LT, LE, GT, GE = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
Min, Max, Mod = scalars.min, scalars.max, scalars.truncmod


def Div(a: Any, b: Any) -> Any:
    """Division as in C."""
    return a / b if any(values.parts_of(x)[0].dtype.is_float for x in (a, b)) else scalars.truncdiv(a, b)


def BufferLoad(buffer: Any, indices: Any) -> Any:
    """buffer[indices]."""
    return buffer[tuple(indices)]


def buffer_store(buffer: Any, value: Any, indices: Any) -> None:
    """buffer[indices] = value."""
    buffer[tuple(indices) if isinstance(indices, list) else indices] = value


def evaluate(value: Any) -> None:
    """Discards a value; a call has had its effect by then."""


def meta_var(value: Any) -> Any:
    """The value itself."""
    return value


def bind(value: Any, type_annotation: Any = None) -> Any:
    """The value as it is now, as if assigned to a name."""
    return hooks.bind("_", hooks.read(value))


def let(v: Any, value: Any) -> Any:
    """Gives a value to a scalar that was declared as, say, `T.int32()`, for the rest of the block."""
    builder, var = current(), values.expr(v)
    if not isinstance(var, Var) or not builder.is_known_at_launch(var) or var in builder.params.values():
        raise CompileError(f"T.let needs a scalar that has no value yet, got {values.describe(v)}")
    builder.emit(stmt.Let(var, build.cast(values.expr(value), var.dtype)))
    return nullcontext(v)


@contextmanager
def If(condition: Any) -> Iterator[None]:
    """`with T.If(condition)`: holds a `with T.Then()` block, and may hold a `with T.Else()` block."""
    builder, test, arms = current(), values.truth(condition), dict[str, stmt.Block]()
    builder.launched("T.If")
    with attr((test, arms), "if"):
        yield
    branch = stmt.If(test, arms.get("Then", ()), arms.get("Else", ()))
    builder.emit(branch)
    if not unscheduled((branch,)):
        # The stored keys of such a program count an empty branch here.
        builder.emit(stmt.If(test, ()))


@contextmanager
def _arm(name: str) -> Iterator[None]:
    builder = current()
    test, arms = builder.attributes.get("if", (None, None))
    if arms is None or name in arms:
        raise CompileError(f"T.{name} must be inside `with T.If(...)`, once")
    frame = builder.open("branch", when=test if name == "Then" else build.unary("not", test))
    yield
    arms[name] = builder.take(frame)


def Then() -> Any:
    """The block of a `T.If` that runs where its condition holds."""
    return _arm("Then")


def Else() -> Any:
    """The block of a `T.If` that runs where its condition is false."""
    return _arm("Else")


@contextmanager
def While(condition: Any) -> Iterator[None]:
    """`with T.While(condition)`: a run-time `while`."""
    builder = current()
    if builder.effects:
        raise UnsupportedError("the condition of T.While has an effect", hint="write a `while` statement")
    with builder.nested():
        builder.open_statement("loop", stmt.While(values.truth(condition), ()))
        yield


def break_loop() -> None:
    """`break`."""
    flow.jump("break")


def continue_loop() -> None:
    """`continue`."""
    flow.jump("continue")


class attr:
    """`with T.attr(node, key, value)`: marks a block. Only "reduce_scope" changes a result."""

    def __init__(self, node: Any, attr_key: str = "", value: Any = None) -> None:
        if attr_key in ("thread_extent", "virtual_thread"):
            raise UnsupportedError(f"T.attr cannot launch threads with {attr_key!r}", hint="use T.Kernel")
        if attr_key == "pragma_import_c":
            cuda_c.import_source(value)
        elif attr_key not in ("reduce_scope", "if"):
            current().note(f"T.attr {attr_key or node}", "ignored", "it advises TileLang's own compiler")
        self._entry = {attr_key: node}

    def __enter__(self) -> None:
        self._outer = current().attributes
        current().attributes = {**self._outer, **self._entry}

    def __exit__(self, *_: Any) -> None:
        current().attributes = self._outer


def inline(func: Callable[..., Any]) -> Macro:
    """`T.macro`, for a function or a method."""
    return Macro(func)


def meta_class(cls: type) -> type:
    """Makes a class's methods macros, so that they may branch and loop on run-time values."""
    for name, member in list(vars(cls).items()):
        if type(member) is type(inline) and not name.startswith("__"):
            setattr(cls, name, Macro(member, anywhere=True))
    return cls
