"""The parameters of a program: tensor annotations, scalars and pointers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, values
from tl2triton.frontend.arrays import Array, Pointer
from tl2triton.frontend.builder import Builder, check_size, current, locating
from tl2triton.frontend.locations import MissingValueError
from tl2triton.frontend.values import Value, describe, dtype
from tl2triton.interning import InternTable
from tl2triton.ir import build
from tl2triton.ir.dtypes import INT32, INT64
from tl2triton.ir.expr import Buffer, Expr, Space, Var
from tl2triton.ir.printer import show

_NAMED_SIZES: InternTable[str, Var] = InternTable()
_HINTS = frozenset(("elem_offset", "scope", "align", "offset_factor", "buffer_type", "axis_separators", "name", "span"))
"""TileLang's other keywords of a tensor."""


class ProbeDone(BaseException):
    """Ends the run that looks for the places of `T.const` sizes, once all are found."""


def constant(name: str) -> Any:
    """What an eager-style call gives for `name`; a variable while the places of such names are being looked for."""
    builder = current()
    if builder.consts is None:
        hint = "use T.dynamic, or pass the size to a function that returns the prim_func"
        raise CompileError(f"{name} is taken from each call, which needs @jit or @kernel, not @T.prim_func", hint=hint)
    var = builder.unknown_consts.setdefault(name, Var(name))
    if not builder.probing and name not in builder.consts:
        raise MissingValueError(name, f"no tensor's shape gives the size {name}: give {name}=...")
    return Value(var) if builder.probing else builder.consts[name]


def named_size(name: str) -> Value:
    """The dynamic size that a bare name in a shape stands for."""
    if name[:1].isdigit():
        raise CompileError(f"the size {name!r} is a string that starts with a digit", hint="give an integer, or a name")
    return Value(_NAMED_SIZES.setdefault(name, Var(name, INT32)))


class Dyn:
    """The old spelling of a dynamic size: `T.dyn["n"]`, or `T.dyn` for one with no name."""

    def __class_getitem__(cls, key: Any) -> Value:
        names = [item for item in (key if isinstance(key, tuple) else (key,)) if type(item) is str]
        return named_size(names[-1]) if names else Value(Var("size", INT32))


def sizes(shape: Any, what: str = "a size") -> tuple[Expr, ...]:
    """A shape or strides, given as a sequence or as one number."""
    items = shape if isinstance(shape, tuple | list) else (shape,)
    named = (Dyn[item] if item is Dyn or isinstance(item, str) else item for item in items)  # type: ignore[misc]
    return tuple(arrays.extent(item, what) for item in named)


@dataclass
class Pattern:
    """A tensor type in which `int` stands for a size, and `Any` for the dtype, that is taken from each call."""

    shape: Sequence[Any]
    dtype: Any
    strides: Sequence[Any]

    def filled(self, name: str) -> TensorType:
        shape, strides = (
            [constant(f"{name}_{what}_{axis}") if size is int else size for axis, size in enumerate(given)]
            for what, given in (("shape", self.shape), ("stride", self.strides))
        )
        element = constant(f"{name}_dtype") if self.dtype is Any else self.dtype
        return TensorType(shape, "float32" if isinstance(element, Value) else element, strides=strides)


class TensorType:
    """The type of a tensor parameter. With `data=`, it is instead a view of the buffer that `data` points to."""

    extents: tuple[Expr, ...]
    steps: tuple[Expr, ...] | None
    dtype: Any

    @locating
    def __new__(cls, shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, **hints: Any) -> Any:
        # The allocators, which use this class itself, deal with their own keywords.
        for name in sorted(hints.keys() - _HINTS) if cls is not TensorType else ():
            raise CompileError(f"a tensor takes no argument named {name}", hint="it has a shape, a dtype and strides")
        if hints.get("elem_offset"):
            raise CompileError("a tensor cannot have an elem_offset", hint="add the offset to its indices")
        if isinstance(shape, tuple | list) and (
            dtype is Any or any(size is int for size in (*shape, *(strides or ())))
        ):
            return Pattern(shape, dtype, strides or ())
        made = super().__new__(cls)
        made.extents, made.dtype = sizes(shape), values.dtype(dtype)
        made.steps = sizes(strides, "a stride") if strides is not None and strides not in ((), []) else None
        if made.steps is not None and len(made.steps) != len(made.extents):
            raise CompileError(f"the shape {show(made.extents)} and the strides {show(made.steps)} differ in length")
        return made if data is None else tensor_at(data, made)

    def __class_getitem__(cls, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > 1 and isinstance(keys[-1], int | Value):
            return cls(keys)
        return cls(*keys)

    @classmethod
    def from_ptr(cls, pointer: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> Array:
        return tensor_at(pointer, TensorType(shape, dtype, strides=strides))

    @property
    def shape(self) -> list[Any]:
        return [values.plain(extent) for extent in self.extents]

    @property
    def strides(self) -> list[Any]:
        return [values.plain(step) for step in self.steps or build.row_major(self.extents)]

    def __repr__(self) -> str:
        return f"Tensor({show(self.extents)}, {self.dtype})"

    def array(self, name: str, space: Space = Space.GLOBAL, base: Buffer | None = None) -> Array:
        """A new buffer of this type. A vector's lanes are a last axis on the chip, and lengthen a tensor's."""
        builder, lanes = current(), self.dtype.lanes
        shape = tuple(map(builder.expanded, self.extents))
        strides = self.steps and tuple(map(builder.expanded, self.steps))
        strides = None if strides == build.row_major(shape) else strides
        for node in (*shape, *(strides or ())):
            check_size(node)
            if not builder.is_known_at_launch(node):
                raise CompileError(f"the size `{show(node)}` is not known when the kernel is launched")
            if space is not Space.GLOBAL and build.as_int(node) is None:
                hint = "pass the size when the kernel is built, or loop over tiles of a fixed size"
                raise UnsupportedError(
                    f"a {space.value} buffer cannot have the run-time size `{show(node)}`", hint=hint
                )
        buffer = Buffer(name, self.dtype.element, shape, space, strides, base, loc=builder.here())
        if lanes == 1:
            return Array(buffer, self.dtype)
        extents = (*shape, build.const(lanes))
        strides = strides and (*(build.mul(stride, lanes) for stride in strides), arrays.ONE)
        if space is not Space.GLOBAL or strides or not shape:
            return Array(replace(buffer, shape=extents, strides=strides), self.dtype)
        folded = replace(buffer, shape=(*shape[:-1], build.mul(shape[-1], lanes)))
        return Array(folded, self.dtype, extents, lambda at: (*at[:-2], build.add(build.mul(at[-2], lanes), at[-1])))


def view_of(source: Array, kind: TensorType) -> Array:
    if source.space is not source.buffer.space or source.space is Space.BARRIER:
        raise UnsupportedError(f"{source.name} has no views: it is a barrier, or its shape is known only at run time")
    view = kind.array(f"{source.name}_view", source.buffer.space, source.buffer.root)
    current().unnamed.add(view.buffer)
    return view


def tensor_at(address: Any, kind: TensorType) -> Array:
    """The tensor at a pointer parameter, at the start of a buffer, or at a computed address."""
    builder = current()
    if isinstance(address, Pointer) and all(index is arrays.ZERO for index in (*address.indices, address.offset)):
        return view_of(address.array, kind)
    if isinstance(address, Array):
        return view_of(address, kind)
    node = values.integer(address, "an address")
    name = builder.addresses.get(node)  # type: ignore[call-overload]
    if name and all(builder.is_known_at_launch(builder.expanded(n)) for n in (*kind.extents, *(kind.steps or ()))):
        known = builder.params[name]
        if isinstance(known, Buffer):
            return view_of(Array(known, kind.dtype), kind)
        tensor = kind.array(name)
        builder.params[name] = tensor.buffer
        return tensor
    return _unchecked(builder, builder.settled(build.cast(node, INT64)), kind)


def _unchecked(builder: Builder, address: Expr, kind: TensorType) -> Array:
    lanes = kind.dtype.lanes
    extents = tuple(map(builder.settled, kind.extents))
    steps = [build.mul(builder.settled(step), lanes) for step in kind.steps or build.row_major(extents)]
    if lanes > 1:
        extents, steps = (*extents, build.const(lanes)), [*steps, arrays.ONE]
    wide = [step if step is arrays.ONE else build.cast(step, INT64) for step in steps]
    buffer = Buffer("tensor", kind.dtype.element, (arrays.ONE,) * 2, Space.POINTER, loc=builder.here())
    builder.unnamed.add(buffer)

    def locate(indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        return address, build.flatten(indices, wide)

    return Array(buffer, kind.dtype, extents, locate)


def is_run_time(annotation: Any) -> bool:
    """Whether a parameter with this annotation gets its value at each call."""
    is_tensor_class = isinstance(annotation, type) and issubclass(annotation, TensorType)
    return is_tensor_class or isinstance(annotation, TensorType | Pattern | dtype | Value)


def parameter(name: str, annotation: Any) -> Array | Value:
    """Adds a parameter to the program. A tensor with no shape yet is a pointer."""
    builder = current()
    if isinstance(annotation, Pattern):
        annotation = annotation.filled(name)
    if isinstance(annotation, TensorType):
        tensor = annotation.array(name)
        builder.params[name] = tensor.buffer
        return tensor
    if isinstance(annotation, Value) and isinstance(var := values.expr(annotation), Var):
        var = var if var.name == name else Var(name, var.dtype)
    elif isinstance(annotation, dtype) and annotation != "handle" and annotation.lanes == 1:
        var = Var(name, annotation.element)
    elif is_run_time(annotation) and (isinstance(annotation, type) or annotation == "handle"):
        var = Var(name, INT64)
        builder.addresses[var] = name
    else:
        hint = "annotate it as T.Tensor(shape, dtype), as T.ptr, or with a dtype such as T.int32"
        raise CompileError(f"the parameter {name} is annotated with {describe(annotation)}", hint=hint)
    builder.params[name] = var
    return Value(var)


def declare(name: str, held: Any, annotation: Any) -> Any:
    """`name: annotation` in the body of a function, where `name` is one of its parameters."""
    builder = current()
    if not is_run_time(annotation) or not isinstance(held, Value):
        return held
    own = builder.addresses.get(values.expr(held))  # type: ignore[call-overload]
    if own is None:
        return held
    del builder.addresses[values.expr(held)]  # type: ignore[arg-type]
    declared = parameter(own, annotation)
    builder.undeclared.discard(own)
    if builder.probing and not builder.undeclared and not builder.addresses:
        raise ProbeDone
    return declared
