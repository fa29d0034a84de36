"""What a rewritten function calls in place of Python's bindings, conditions and jumps."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import flow, lazy, rebinding, survey, values
from tl2triton.frontend.arrays import Array, Barrier, Pointer, Region, region
from tl2triton.frontend.builder import Builder, active, current
from tl2triton.frontend.flow import Branch, Looping, Repeating, decided
from tl2triton.frontend.parameters import declare
from tl2triton.frontend.values import Ref, Symbolic, Value, Vector
from tl2triton.ir import build
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Const, Expr, Load, Var
from tl2triton.ir.stmt import Assert, Jump

__all__ = ["Branch", "Looping", "Repeating", "declare"]

Thunk = Callable[[], Any]


def assign(name: str, value: Any, variable: Thunk) -> Any:
    """`name = value`: stores into the variable that the name holds, or gives what the name is to hold now."""
    try:
        held = variable() if name != "_" else None
    except NameError:
        held = None
    value = bind(name, survey.noted(name, value), held)
    if variable.__closure__ and name != "_" and value is not held:
        rebinding.bound(current(), variable.__closure__[0], value)
    return value


def target(name: str, variable: Thunk) -> Any:
    """What a name is to hold that a `for` or `with` has bound."""
    value = bind(name, variable())
    if variable.__closure__:
        rebinding.bound(current(), variable.__closure__[0], value, is_target=True)
    return value


def mention(value: Any, name: str = "", variable: Thunk | None = None) -> Any:
    """A name in an expression. `variable` is given for one that is bound in several places."""
    if variable and variable.__closure__ and (builder := active()):
        rebinding.read(builder, variable.__closure__[0], name)
    return value.mention if isinstance(value, Ref) else value


def collected(iterable: Any) -> Any:
    """What a comprehension runs through. A loop on the device is traced once, so it would give one item."""
    if isinstance(iterable, flow.DeviceLoop) and current().launch is not None:
        raise CompileError("a comprehension cannot collect the steps of a loop on the device", hint="use range")
    return iterable


def updated(value: Any) -> Any:
    """The left side of `name += value`, which TileLang never changes in place."""
    return copy.copy(value) if isinstance(value, list | set | dict | np.ndarray) else value


def bind(name: str, value: Any, held: Any = None) -> Any:
    """What a name that holds `held` is to hold once it is given `value`."""
    builder = current()
    builder.effects.clear()
    if isinstance(value, Ref) and value is value.mention:
        value = read(value)
    if isinstance(value, flow.DeviceLoop) and value.assignable:
        value = values.wrap(value.enter(builder))
    if isinstance(held, Ref) and not held.frame.closed and _is_storable(value):
        held.store(value)
        return held
    if isinstance(value, Value):
        return _bound_scalar(builder, name, value)
    if isinstance(value, Array | Ref):
        builder.christen(value.buffer if isinstance(value, Array) else value.targets[0].buffer, name)
    elif builder.launch is not None:
        return _settled(builder, name, value)
    return value


def _is_storable(value: Any) -> bool:
    return isinstance(value, int | float | Symbolic) and not isinstance(value, Ref)


def _bound_scalar(builder: Builder, name: str, value: Value) -> Any:
    node = values.expr(value)
    if isinstance(node, Const) and node.dtype is INT32:
        return node.value
    origin = value.origin
    if builder.launch is None:
        node = builder.settled(node)
    elif not isinstance(node, Const | Var):
        if origin is not None:
            origin = origin.settled()
            node = origin.array.read(origin.origin)
        node = builder.snapshot(node)
    builder.christen(node, name)
    bound = Value(node, name, builder.frames[-1] if len(builder.frames) > 1 else None)
    bound.origin = origin
    return bound


def _settled(builder: Builder, name: str, value: Any) -> Any:
    if isinstance(value, Vector):
        return Vector(values.kept_lanes(value.parts, name))
    if isinstance(value, Region) and value.reserved is None:
        value = replace(value.settled(), reserved=[])
        builder.frames[-1].items.append(value.reserved)
    elif isinstance(value, Barrier):
        return replace(value, index=builder.settled(value.index))
    elif isinstance(value, Pointer):
        return value.settled()
    return value


def read(value: Any) -> Any:
    """A variable's value, in place of the variable."""
    return values.wrap(value.parts) if isinstance(value, Ref) else value


def hold(value: Any) -> Any:
    """The right side of an assignment to several targets, read before any of them is written."""
    if type(value) in (tuple, list):
        return type(value)(map(hold, value))
    is_mention = isinstance(value, Ref) and value is value.mention
    if is_mention or (isinstance(value, Value | Vector) and any(part.loads for part in value.parts)):
        return bind("_", value)
    return value


def by_reference(name: str, value: Any) -> Any:
    """The argument for a macro's parameter that is annotated `T.Ref`."""
    if isinstance(value, Ref | Array):
        return value.variable if isinstance(value, Ref) else value
    if isinstance(value, Region):
        return value.settled()
    if isinstance(value, Value) and isinstance(values.expr(value), Load):
        return Ref(region(value, name).settled().elements(), current().frames[-1])
    hint = "pass a T.alloc_var, an element or a slice"
    raise CompileError(f"{name} is a T.Ref, but {values.describe(value)} cannot be assigned to", hint=hint)


def iterable(function: Any) -> Any:
    """The function called in a `for` header, where `range` is a device loop."""
    return flow.counted if function is range else function


def either(test: Any, then: Thunk, otherwise: Thunk) -> Any:
    known = decided(test)
    if isinstance(known, Expr):
        return lazy.conditional(known, then, otherwise)
    return then() if known else otherwise()


def logical(name: str, left: Any, *rest: Thunk) -> Any:
    """`and` or `or`."""
    for position, right in enumerate(rest):
        known = decided(left)
        if isinstance(known, Expr):
            return lazy.logical(name, known, partial(_rest, name, right, rest[position + 1 :]))
        if known == (name == "or"):
            break
        left = right()
    return left


def _rest(name: str, first: Thunk, others: tuple[Thunk, ...]) -> Any:
    return decided(logical(name, first(), *others))


def negate(value: Any) -> Any:
    known = decided(value)
    return Value(build.unary("not", known)) if isinstance(known, Expr) else not known


def contains(item: Any, container: Any) -> Any:
    if isinstance(item, Symbolic) and isinstance(container, tuple | list | range | Set | Mapping):
        return reduce(lambda found, other: found | (item == other), container, Value(build.FALSE))
    return item in container


def chain(left: Any, compare: Callable[[Any, Any], Any], right: Thunk, *rest: Any) -> Any:
    """`a < b < c`, given as a, then each comparison and its right side."""
    middle = right()
    result = compare(left, middle)
    return logical("and", result, lambda: chain(middle, *rest)) if rest else result


def holds(test: Any, message: str, formatted: Thunk | None = None) -> bool:
    """`assert`: a run-time condition is checked at the launch or on the device.

    `message` serves where there is no `formatted` one, or that needs a value which is known only at run time.
    """
    known = decided(test)
    if isinstance(known, bool):
        return known
    builder, text = current(), ""
    with contextlib.suppress(CompileError, TypeError):
        text = str(formatted()) if formatted else ""
    if builder.launch is not None:
        builder.emit(Assert(known, message, text))
    else:
        builder.require(known, message, text)
    return True


def leaves(has_value: bool) -> bool:
    """Handles `return`, and says whether Python is to take it too."""
    builder = current()
    if all(frame.kind == "kernel" for frame in builder.frames[builder.calls[-1] :]):
        return True
    if has_value or len(builder.calls) > 1 or builder.launch is None or builder.in_parallel:
        hint = "assign to a T.alloc_var and return it afterwards, or end the thread with T.thread_return()"
        raise UnsupportedError("`return` is inside a run-time loop or branch", hint=hint)
    builder.emit(Jump("return"))
    builder.returned_early = True
    return False


def is_traced() -> bool:
    """Whether the body of a `with` is to run: a kernel's is not while sizes are still being looked for."""
    builder = active()
    return builder is None or not (builder.probing and builder.launch is not None)
