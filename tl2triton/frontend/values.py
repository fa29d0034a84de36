"""The run-time values that a user's function holds while it is traced."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from tl2triton.errors import CompileError
from tl2triton.frontend import assumptions, outline
from tl2triton.frontend.builder import Frame, active, current, locating, outside_its_block
from tl2triton.frontend.dtypes import ElementType
from tl2triton.frontend.lanes import emit_lanes, is_regular
from tl2triton.frontend.promotion import is_narrow_arithmetic
from tl2triton.ir import build, dtypes
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Const, Expr, Load, Op, Var
from tl2triton.ir.printer import show
from tl2triton.ir.stmt import Store


class dtype(ElementType):
    """An element type. `T.float32(x)` converts `x`, and `T.float32()` declares a scalar."""

    def __call__(self, *values: Any, is_size_var: bool = False) -> Any:
        if self == "handle" and all(isinstance(value, str | None) for value in values):
            return self
        if not values:
            return Value(Var("value", self.element))
        if isinstance(values[0], str):
            values = (float(values[0]),)
        return cast(values[0] if len(values) == 1 else Vector([expr(value) for value in values]), self)


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def apply(self: Any, other: Any) -> Any:
        # Python would repeat a sequence by an integer, which only a constant can do.
        repeats = name == "mul" and isinstance(other, list | tuple | str) and build.as_int(self.parts[0]) is None
        if not repeats and not isinstance(other, Symbolic | numbers.Real | np.bool_):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        if name in ("floordiv", "floormod"):
            check_divisor(right)
        if name == "div" and all(type(x) is int or _is_dynamic_size(x) for x in (left, right)):
            left = cast(left, "float32")
        return elementwise(partial(build.binary, name), left, right)

    return apply


def _is_dynamic_size(value: Any) -> bool:
    return isinstance(value, Value) and assumptions.is_size(value._node) and value._node.dtype.is_integer


class Symbolic:
    """Anything that has a value only when the kernel runs. Operators apply lane by lane."""

    __array_ufunc__ = None

    @property
    def parts(self) -> tuple[Expr, ...]:
        """The expression of each lane."""
        raise NotImplementedError

    @property
    def dtype(self) -> Any:
        parts = self.parts
        return dtype(parts[0].dtype.name).with_lanes(len(parts))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    equal = __eq__

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Any:
        return elementwise(partial(build.unary, "neg"), self)

    def __pos__(self) -> Any:
        return wrap(self.parts)

    def __abs__(self) -> Any:
        return elementwise(partial(build.unary, "abs"), self)

    def __invert__(self) -> Any:
        return elementwise(partial(build.unary, "not"), self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    @locating
    def __pow__(self, other: Any) -> Any:
        raise CompileError("`**` is not defined on run-time values", hint="use T.pow(x, y)")

    __rpow__ = __pow__

    def __bool__(self) -> bool:
        return bool(self._constant())

    def __iter__(self) -> Iterator[Any]:
        raise CompileError(f"expected a sequence, got {describe(self)}", hint="loop over a buffer's indices")

    def astype(self, to: Any) -> Any:
        return cast(self, to)

    @locating
    def _constant(self) -> bool | int | float:
        node = expr(self)
        if not isinstance(node, Const):
            hint = "Python needs a build-time value here; use T.min, T.max or T.if_then_else, or make a helper @T.macro"
            raise CompileError(f"`{show(node)}` is known only at run time", hint=hint)
        return node.value


class Value(Symbolic):
    """A scalar. One that is bound to a `name` may be read only while `frame` is open."""

    def __init__(self, node: Expr, name: str = "", frame: Frame | None = None) -> None:
        self._node, self._name, self.frame = node, name, frame
        self.origin: Any = None
        """The one-element region that this was read from, which a copy takes as its starting point."""

    @property
    def parts(self) -> tuple[Expr, ...]:
        if self.frame is not None and self.frame.closed:
            raise outside_its_block(self._name)
        return (self._node,)

    @property
    def value(self) -> bool | int | float:
        return self._constant()

    @property
    def name(self) -> str:
        return self._name or show(self._node)

    def same_as(self, other: Any) -> bool:
        return isinstance(other, Value) and other._node is self._node

    def __hash__(self) -> int:
        assumptions.refuse_as_number(self._node, sys._getframe(1))
        return hash(self._node.value if isinstance(self._node, Const) else self._node)

    def __repr__(self) -> str:
        return show(self._node)

    def __bool__(self) -> bool:
        node, builder = expr(self), active()
        if (assumed := assumptions.answer(node, sys._getframe(1))) is not None:
            return assumed
        # Shapes with symbolic sizes are compared, and used as keys, by their structure.
        if isinstance(node, Op) and node.name in ("eq", "ne") and (builder is None or builder.is_known_at_launch(node)):
            return (node.args[0] is node.args[1]) == (node.name == "eq")
        return super().__bool__()

    def __index__(self) -> int:
        assumptions.refuse_as_number(self._node, sys._getframe(1))
        return static(self, "a Python integer")

    def __int__(self) -> int:
        assumptions.refuse_as_number(self._node, sys._getframe(1))
        return int(self._constant())

    def __float__(self) -> float:
        assumptions.refuse_as_number(self._node, sys._getframe(1))
        return float(self._constant())


class Index(Value):
    """The only index of a kernel or loop, which may also be unpacked as a sequence of one."""

    def __iter__(self) -> Iterator[Value]:
        yield Value(self._node)


class Vector(Symbolic):
    """A value of a vector type, held as one scalar for each lane."""

    def __init__(self, lanes: Sequence[Expr]) -> None:
        self._lanes = tuple(lanes)

    @property
    def parts(self) -> tuple[Expr, ...]:
        return self._lanes

    def __iter__(self) -> Iterator[Value]:
        return map(Value, self._lanes)

    def __getitem__(self, lane: Any) -> Value:
        return Value(self._lanes[lane])

    def __repr__(self) -> str:
        return show(self._lanes)


class Ref(Symbolic):
    """A mutable scalar: a `T.alloc_var`, or what a macro's parameter annotated `T.Ref` stands for."""

    def __init__(self, targets: Sequence[Load], frame: Frame, variable: Ref | None = None) -> None:
        self.targets, self.frame = tuple(targets), frame
        self.variable = self if variable is None else variable
        self.mention = Ref(targets, frame, self) if variable is None else self
        """What its name gives in an expression. A name that is bound to that gets the value, not the variable."""

    @property
    def parts(self) -> tuple[Expr, ...]:
        return self.targets

    def store(self, value: Any) -> None:
        store(self.targets, value)

    def __getitem__(self, key: Any) -> Any:
        if key not in (0, (0,), ()):
            raise CompileError(f"a variable has one element, but its index is {key}")
        return wrap(self.targets)

    def __setitem__(self, key: Any, value: Any) -> None:
        store(self[key].parts, value)

    def __repr__(self) -> str:
        return show(self.targets[0])


def describe(value: Any) -> str:
    return f"`{value!r}`" if len(repr(value)) < 40 else f"a {type(value).__name__}"


def parts_of(value: Any) -> tuple[Expr, ...]:
    if isinstance(value, Symbolic):
        return value.parts
    if isinstance(value, Expr):
        return (value,)
    if isinstance(value, bool | np.bool_):
        return (build.const(bool(value)),)
    if isinstance(value, numbers.Real):
        return (build.const(int(value) if isinstance(value, numbers.Integral) else float(value)),)
    if var := outline.variable_for(value):
        return (var,)
    hint = "index a buffer to read it" if hasattr(value, "shape") else None
    raise CompileError(f"expected a number or a run-time value, got {describe(value)}", hint=hint)


def expr(value: Any) -> Expr:
    """The expression of a scalar."""
    parts = parts_of(value)
    if len(parts) != 1:
        raise CompileError(f"expected a scalar, got {len(parts)} lanes")
    return parts[0]


def integer(value: Any, what: str) -> Expr:
    node = expr(value)
    if node.dtype.is_float:
        raise CompileError(f"{what} must be an integer, got {node.dtype}", hint="use `//`, or convert with T.cast")
    return build.cast(node, dtypes.INT32) if node.dtype.bits < 32 else node


@locating
def check_divisor(value: Any) -> None:
    if any(build.as_int(part) == 0 for part in parts_of(value)):
        raise CompileError("integer division by zero")


def truth(value: Any) -> Expr:
    return build.cast(expr(value), dtypes.BOOL)


def constant_of(node: Expr) -> int | None:
    """The value of an integer expression whose variables cancel, else None."""
    if isinstance(node, Const):
        return int(node.value)
    builder = active()
    scope = builder.scope if builder else Scope()
    return scope.expanded(scope.linear(node)).constant


@locating
def static(value: Any, what: str) -> int:
    """An integer that must be known at build time."""
    node = integer(value, what)
    known = constant_of(node)
    if known is None:
        hint = "`range` and T loops run on the device; loop over a list or tuple to unroll at build time"
        raise CompileError(f"{what} must be known at build time, but `{show(node)}` is not", hint=hint)
    return known


def wrap(parts: Sequence[Expr]) -> Any:
    return Value(parts[0]) if len(parts) == 1 else Vector(parts)


def plain(node: Expr) -> Any:
    """An int32 constant as a Python int, and anything else as a value."""
    if (symbol := outline.symbol_of(node)) is not None:
        return symbol
    return node.value if isinstance(node, Const) and node.dtype is dtypes.INT32 else Value(node)


def broadcast(parts: tuple[Expr, ...], lanes: int) -> tuple[Expr, ...]:
    if len(parts) not in (1, lanes):
        raise CompileError(f"expected {lanes} lane(s), got {len(parts)}", hint="T.copy moves regions")
    return parts * (lanes // len(parts))


@locating
def elementwise(function: Callable[..., Expr], *operands: Any) -> Any:
    """Applies a function of expressions to each lane; scalars are broadcast."""
    columns = [parts_of(operand) for operand in operands]
    lanes = max(map(len, columns))
    if lanes == 1:
        # A Python float reaches the IR's constructors unrounded, so that it keeps its digits beside a float64.
        return Value(function(*(x if type(x) is float else c[0] for x, c in zip(operands, columns, strict=True))))
    return Vector([function(*row) for row in zip(*(broadcast(c, lanes) for c in columns), strict=True)])


def converted(value: Any, element: dtypes.DType) -> tuple[Expr, ...]:
    if type(value) in (int, float):
        return (build.const(value, element),)
    return tuple(build.cast(part, element) for part in parts_of(value))


@locating
def cast(value: Any, to: Any) -> Any:
    to = dtype(to)
    if isinstance(value, Value) and is_narrow_arithmetic(node := expr(value)) and node.dtype is to.element:
        value = build.cast(node, dtypes.INT32)
    parts = converted(value, to.element)
    parts = tuple(map(_as_tfloat32, parts)) if to.scalar_name == "tfloat32" else parts
    return wrap(broadcast(parts, to.lanes) if to.lanes > 1 else parts)


def _as_tfloat32(node: Expr) -> Expr:
    """The nearest fp32 with 10 bits of fraction. A tie goes away from zero, as in CUTLASS."""
    bits = build.add(build.reinterpret(node, dtypes.UINT32), build.const(0x1000, dtypes.UINT32))
    rounded = build.reinterpret(build.binary("and", bits, build.const(0xFFFFE000, dtypes.UINT32)), dtypes.FLOAT32)
    return build.select(build.unary("isnan", node), node, rounded)


def repacked(parts: Sequence[Expr], element: dtypes.DType) -> tuple[Expr, ...]:
    """The same bits as lanes of another type, lowest bits first."""
    old, new = parts[0].dtype.bits, element.bits
    if old == new:
        return tuple(build.reinterpret(part, element) for part in parts)
    if old * len(parts) % new:
        raise CompileError(f"cannot reinterpret {old * len(parts)} bits as {element}: their widths differ")
    word = dtypes.integer(max(old, new, 8), signed=False)
    bits = [build.cast(build.reinterpret(part, dtypes.integer(old, signed=False)), word) for part in parts]
    if old > new:
        pieces = [build.binary("shr", part, shift) for part in bits for shift in range(0, old, new)]
    else:
        shifted = [build.binary("shl", part, n * old % new) for n, part in enumerate(bits)]
        groups = (shifted[n : n + new // old] for n in range(0, len(bits), new // old))
        pieces = [reduce(partial(build.binary, "or"), group) for group in groups]
    return tuple(build.reinterpret(build.cast(piece, dtypes.integer(new, signed=False)), element) for piece in pieces)


def kept_lanes(parts: Sequence[Expr], name: str = "lanes") -> tuple[Expr, ...]:
    """The values that a vector's lanes have now."""
    builder = current()
    if is_regular(parts):
        held = builder.local(name, parts[0].dtype, (build.const(len(parts)),))
        places = tuple(build.load(held, [lane]) for lane in range(len(parts)))
        emit_lanes(Store, places, parts)
        return places
    kept = tuple(part if isinstance(part, Const | Var) else builder.snapshot(part) for part in parts)
    for lane, part in enumerate(kept):
        builder.christen(part, f"{name}_{lane}")
    return kept


def store(targets: Sequence[Load], value: Any) -> None:
    """Converts a value and writes its lanes, all of which are read first."""
    parts = broadcast(converted(value, targets[0].dtype), len(targets))
    if len(parts) == 1:
        return current().emit(Store(targets[0], parts[0]))
    if any(load.buffer.root is targets[0].buffer.root for part in parts for load in part.loads):
        parts = kept_lanes(parts)
    return emit_lanes(Store, targets, parts)
