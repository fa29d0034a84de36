"""What TVM's script writes as calls and `with` blocks: operators, bindings, branches and loops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, flow, hooks, values
from tl2triton.frontend.builder import active, current
from tl2triton.frontend.functions import Macro
from tl2triton.ir import build, stmt, visit
from tl2triton.ir.expr import Var
from tl2triton.ir.schedule import unscheduled
from tl2triton.language import c_sources, externs, scalars
from tl2triton.language.annotating import annotated
from tl2triton.language.scopes import env_thread, launch_thread, where

__all__ = [
    *("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max", "EQ", "NE", "LT", "LE", "GT", "GE"),
    *("BufferLoad", "Else", "If", "Then", "While", "attr", "bind", "break_loop", "buffer_store"),
    *("continue_loop", "evaluate", "inline", "let", "meta_class", "meta_var"),
    *("Any", "Call", "Let", "Ptr", "StringImm", "buffer_var", "get_let_value", "has_let_value", "var"),
    "env_thread",
    "launch_thread",
    "where",
]

Add, Sub, Mul, FloorDiv, FloorMod = operator.add, operator.sub, operator.mul, scalars.floordiv, scalars.floormod
EQ, NE, LT, LE, GT, GE = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
Min, Max, Mod = scalars.min, scalars.max, scalars.truncmod


def Div(a: Any, b: Any) -> Any:
    """Division as in C."""
    return a / b if any(values.parts_of(x)[0].dtype.is_float for x in (a, b)) else scalars.truncdiv(a, b)


def Call(dtype: Any, op: str, args: Any, annotations: Any = None, span: Any = None) -> Any:
    """`T.call_intrin`, with the operands in a list."""
    is_extern = isinstance(op, str) and op.rpartition(".")[2] in ("call_extern", "call_pure_extern")
    annotated("T.Call", annotations)
    return externs.call_extern(dtype, *(args if is_extern else (op, *args)))


def StringImm(value: str, span: Any = None) -> str:
    """The string itself."""
    return str(value)


def Ptr(dtype: Any, storage_scope: str = "global") -> Any:
    """The old spelling of `T.handle(dtype)`: the type of a pointer parameter."""
    return values.dtype("handle")


buffer_var = Ptr


def var(dtype: Any, name: str = "") -> Any:
    """The old spelling of `T.Var(name, dtype)`."""
    return scalars.Var(name or "value", dtype)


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
    name = _unbound(v, "T.let")
    current().emit(stmt.Let(name, build.cast(values.expr(value), name.dtype)))
    return nullcontext(v)


def Let(expr: Any, where: Mapping[Any, Any]) -> Any:
    """`expr`, with a value for each scalar in `where` that was declared as, say, `T.int32()`."""
    given = {}
    for key, value in where.items():
        name = _unbound(key, "T.Let")
        given[name] = values.expr(values.cast(value, name.dtype.name))
    return values.wrap([visit.substitute(part, given) for part in values.parts_of(expr)])


def _unbound(scalar: Any, what: str) -> Var:
    builder, name = current(), values.expr(scalar)
    if not isinstance(name, Var) or not builder.is_known_at_launch(name) or name in builder.params.values():
        raise CompileError(f"{what} needs a scalar that has no value yet, got {values.describe(scalar)}")
    return name


def get_let_value(var: Any) -> Any:
    """The expression or the slice that a name was bound to, else None."""
    if isinstance(var, arrays.Region) and var.reserved is not None:
        return replace(var, reserved=None, read=())
    builder = active()
    if builder is None or not isinstance(var, values.Value):
        return None
    for item in (item for frame in builder.frames for item in frame.items):
        if isinstance(item, stmt.Let) and item.var is values.expr(var):
            found = values.Value(item.value)
            found.origin = var.origin
            return found
    return None


def has_let_value(var: Any) -> bool:
    """Whether a name was bound to an expression or a slice."""
    return get_let_value(var) is not None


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
            c_sources.import_source(value)
        elif attr_key not in ("reduce_scope", "if"):
            current().note(f"T.attr {attr_key or node}", "ignored", "it advises TileLang's own compiler")
        self._entry = {attr_key: node}

    def __enter__(self) -> None:
        self._outer, self._depth = current().attributes, None if current().launch else len(current().frames)
        current().attributes = {**self._outer, **self._entry}

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is None and self._depth:
            current().close(self._depth)  # Ends a kernel that T.launch_thread began.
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
