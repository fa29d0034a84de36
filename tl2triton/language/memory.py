"""Tensor types, allocations and views."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

from tl2triton import limits
from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, parameters, values
from tl2triton.frontend.arrays import Array
from tl2triton.frontend.builder import current, locating
from tl2triton.frontend.parameters import TensorType
from tl2triton.frontend.values import Ref, Value
from tl2triton.ir import build
from tl2triton.ir.expr import Buffer as IRBuffer
from tl2triton.ir.expr import Expr, Space, Var
from tl2triton.ir.printer import show
from tl2triton.language.annotating import also_named, annotated

__all__ = [
    "Buffer",
    "FragmentBuffer",
    "LocalBuffer",
    "SharedBuffer",
    "StridedTensor",
    "Tensor",
    "alloc_buffer",
    "alloc_fragment",
    "alloc_global",
    "alloc_local",
    "alloc_shared",
    "alloc_tmem",
    "alloc_var",
    "allocate",
    "buffer",
    "buffer_decl",
    "const",
    "decl_buffer",
    "dyn",
    "dynamic",
    "empty",
    "make_tensor",
    "make_tensor_from_addr",
    "match_buffer",
    "reshape",
    "sblock_alloc_buffer",
    "symbolic",
    "view",
]

_SPACES = {
    "global": Space.GLOBAL,
    "shared": Space.SHARED,
    "shared.dyn": Space.SHARED,
    "shared.tmem": Space.FRAGMENT,
    "local.fragment": Space.FRAGMENT,
    "local": Space.LOCAL,
    "local.var": Space.LOCAL,
}


class Tensor(TensorType):
    """`T.Tensor(shape, dtype)`: the type of a contiguous tensor parameter."""


class StridedTensor(TensorType):
    """`T.StridedTensor(shape, strides, dtype)`: the type of a tensor parameter with the given strides."""

    def __new__(cls, shape: Any, strides: Any, dtype: Any = "float32", scope: Any = None, *, data: Any = None) -> Any:
        return super().__new__(cls, shape, dtype, data, strides)


Buffer = buffer = FragmentBuffer = SharedBuffer = LocalBuffer = Tensor
dyn = parameters.Dyn


@locating
def _each_name(names: str, make: Any) -> Any:
    if not isinstance(names, str):
        raise CompileError(f"expected the names of sizes as a string, got {values.describe(names)}")
    made = tuple(make(name) for name in re.split(r"[,\s]+", names.strip(", ")))
    return made[0] if len(made) == 1 else made


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that is read from the tensors of each call. "m, n" gives two."""
    return _each_name(name, lambda one: Value(Var(one, values.dtype(dtype).element)))


symbolic = dynamic


def const(name: str, dtype: Any = "int32") -> Any:
    """In an eager-style function, a size that is read from the tensors of a call and built into the kernel."""
    return _each_name(name, parameters.constant)


def _allocated(name: str, kind: TensorType, space: Space) -> Array:
    builder = current()
    made = kind.array(name, space)
    builder.unnamed.add(made.buffer)
    if space is not Space.GLOBAL:
        if made.buffer.count > limits.MAX_TILE_ELEMENTS:
            message = f"a buffer of shape {show(kind.extents)} has more than {limits.MAX_TILE_ELEMENTS:,} elements"
            raise CompileError(message, hint="use smaller tiles, or T.alloc_global")
        builder.launched("an on-chip allocation").buffers.add(made.buffer)
    return made


def _shared_in_workspace(kind: TensorType) -> Array:
    """A Triton tile has a fixed shape, so a shared buffer of a run-time shape is the block's slice of a tensor."""
    builder = current()
    kernel = builder.launched("an on-chip allocation").kernel
    slices = alloc_global((*kernel.grid, *kind.extents), kind.dtype)
    made = Array(
        slices.buffer, kind.dtype, slices.extents[3:], lambda at: slices.element((*kernel.blocks, *at)).indices
    )
    made.space = Space.SHARED
    builder.note(f"a shared buffer of shape {show(kind.extents)}", "kept in device memory", "its shape is not constant")
    return made


def _report(what: str, annotations: Any = None, elem_offset: Any = None, **hints: Any) -> None:
    """Deals with the keywords of a buffer that `TensorType` passes over."""
    annotated(what, annotations, **hints)


def alloc_buffer(
    shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, *, scope: str = "global", **hints: Any
) -> Array:
    """A buffer in the memory that `scope` names: "global", "shared", "local.fragment" or "local"."""
    kind = TensorType(shape, dtype, data, strides if scope == "global" or data is not None else None, **hints)
    _report("T.alloc_buffer", **hints)
    if isinstance(kind, Array):
        return kind
    if scope not in _SPACES:
        raise UnsupportedError(f"Triton has no memory of scope {scope!r}", hint=f"use one of {', '.join(_SPACES)}")
    if _SPACES[scope] is Space.SHARED and any(build.as_int(size) is None for size in kind.extents):
        return _shared_in_workspace(kind)
    made = _allocated(_SPACES[scope].value.replace("global", "workspace"), kind, _SPACES[scope])
    if scope == "global":
        current().workspaces.append(made.buffer)
    return made


allocate = buffer_decl = decl_buffer = sblock_alloc_buffer = alloc_buffer


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Array:
    """A tile that the block's threads share. It starts undefined."""
    return alloc_buffer(shape, dtype, scope=scope)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Array:
    """A tile in the block's registers. It starts undefined."""
    return alloc_buffer(shape, dtype, scope=scope)


def alloc_tmem(shape: Any, dtype: Any) -> Array:
    """An accumulator in Blackwell's tensor memory, which is a fragment here."""
    return alloc_fragment(shape, dtype)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Array:
    """An array for each thread."""
    return alloc_buffer(shape, dtype, scope=scope)


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Array:
    """A workspace in device memory that all blocks and kernels of one call share."""
    return alloc_buffer(shape, dtype, scope=scope)


def alloc_var(dtype: Any, *args: Any, scope: str = "local.var", init: Any = None) -> Ref:
    """A mutable scalar for each thread. It starts as 0, or as `init` each time this line runs."""
    initial = [arg for arg in (*args, init) if arg is not None and not isinstance(arg, str)]
    if len(initial) > 1:
        raise CompileError("T.alloc_var has more than one initial value")
    made = _allocated("var", TensorType((), dtype), Space.LOCAL)
    variable = Ref(made.whole().elements(), current().frames[-1])
    for value in initial:
        variable.store(value)
    return variable


def empty(*shape: Any, dtype: Any = "float32") -> Array:
    """An output tensor, allocated for each call. The function must return it."""
    extents = list(shape)
    if len(extents) == 2 and (isinstance(extents[0], tuple | list) or isinstance(extents[1], str)):
        dtype = extents.pop()
    made = _allocated("out", TensorType(extents[0] if len(extents) == 1 else extents, dtype), Space.GLOBAL)
    current().empties.append(made.buffer)
    return made


@also_named(addr="ptr", param="ptr", scope="storage_scope")
def make_tensor(
    ptr: Any, shape: Any, dtype: Any = "float32", strides: Any = None, storage_scope: str = "global", **hints: Any
) -> Array:
    """The tensor at a `T.ptr` parameter or at an integer address."""
    if storage_scope != "global" and not isinstance(ptr, arrays.Pointer):
        raise UnsupportedError(f"Triton has no addresses in memory of scope {storage_scope!r}", hint="use T.view")
    _report("T.make_tensor", **hints)
    return parameters.tensor_at(ptr, TensorType(shape, dtype, strides=strides, **hints))


make_tensor_from_addr = match_buffer = make_tensor


def _bits(extents: Sequence[Expr], element: Any) -> Expr:
    return reduce(build.mul, extents, build.as_expr(element.bits * element.lanes))


def _aliased(source: Array, kind: TensorType) -> Array:
    old, new = _bits(source.extents[: source.rank], source.dtype), _bits(kind.extents, kind.dtype)
    if values.constant_of(build.sub(old, new)):
        message = f"{source.name} has {show(old)} bits, but a view of shape {show(kind.extents)} has {show(new)}"
        raise CompileError(message)
    if source.buffer.space is Space.POINTER:
        return parameters.tensor_at(source.element([arrays.ZERO] * len(source.extents)).indices[0], kind)
    return parameters.view_of(source, kind)


def reshape(src: Any, shape: Any) -> Array:
    """The same storage with another shape. Writes show through both."""
    source = arrays.array(src, "the operand of T.reshape")
    return _aliased(source, TensorType(shape, source.dtype))


def _is_contiguous(buffer: IRBuffer) -> bool:
    steps = zip(buffer.shape, build.strides_of(buffer), build.row_major(buffer.shape), strict=True)
    return all(build.as_int(size) == 1 or values.constant_of(build.sub(a, b)) == 0 for size, a, b in steps)


def view(src: Any, shape: Any = None, dtype: Any = None, strides: Any = None) -> Array:
    """The same bits with another shape, dtype or strides. Writes show through both."""
    source = arrays.array(src, "the operand of T.view")
    if strides is None and not _is_contiguous(source.buffer):
        raise CompileError(f"{source.name} is not contiguous", hint="give T.view the strides of the view")
    kind = TensorType(source.shape if shape is None else shape, dtype or source.dtype, strides=strides)
    made = _aliased(source, kind)
    dims, steps = (made.buffer.dims, made.buffer.strides) if made.buffer.on_chip else ((), None)
    if steps and values.static(build.flatten([size - 1 for size in dims], steps), "a stride") >= math.prod(dims):
        raise CompileError(f"the strides {show(steps)} reach past the end of {source.name}")
    return made
