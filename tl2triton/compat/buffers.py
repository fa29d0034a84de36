"""`tilelang.utils.language`: what a macro may ask of a buffer, a slice of one, or an element."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import tl2triton.language as T
from tl2triton.frontend import arrays, parameters, values
from tl2triton.frontend.arrays import Array, Pointer, Region
from tl2triton.ir import build

__all__ = """
    array_reduce bits_product get_buffer_elems get_buffer_region_from_load is_fragment is_full_region is_global is_local
    is_local_var is_reducer is_shared is_shared_dynamic is_tensor_memory legalize_pairwise_extents prim_expr_equal
    retrieve_buffer_and_offset retrieve_dtype retrieve_offset retrieve_ptr retrieve_shape retrieve_stride
    retrive_ptr_from_buffer_region to_buffer_region to_tile_region
""".split()  # noqa: SIM905


def _region(value: Any) -> Region:
    return arrays.region(value, "the argument")


def _in_scope(*scopes: str) -> Callable[..., bool]:
    def test(buffer: Any, allow_dynamic: bool = True) -> bool:
        return _region(buffer).array.scope() in scopes

    return test


is_global = _in_scope("global")
is_shared = _in_scope("shared", "shared.dyn")
is_shared_dynamic = _in_scope("shared.dyn")
is_fragment = _in_scope("local.fragment")
is_local = _in_scope("local")
is_tensor_memory = _in_scope("shared.tmem")


def is_local_var(buffer: Any) -> bool:
    return isinstance(buffer, values.Ref)


def is_reducer(buffer: Any) -> bool:
    return _region(buffer).array.combiner is not None


def array_reduce(array: Iterable[Any]) -> Any:
    return math.prod(array)


def get_buffer_elems(buffer: Any) -> Any:
    return math.prod(buffer.shape)


def bits_product(shape: Iterable[Any], dtype: Any) -> Any:
    return math.prod(shape) * values.dtype(dtype).bits * values.dtype(dtype).lanes


def prim_expr_equal(lhs: Any, rhs: Any) -> bool:
    left, right = values.expr(lhs), values.expr(rhs)
    return left is right or (build.as_int(left) is not None and build.as_int(left) == build.as_int(right))


def to_buffer_region(obj: Any, access_type: str = "rw", extents: Sequence[Any] | None = None) -> Region:
    """With `extents`, the box of that shape at the same origin. A slice is never made larger."""
    box = _region(obj)
    if extents is None:
        return box
    rank = box.array.rank
    if len(extents) > rank:
        raise ValueError(f"{box.array.name} has {rank} dimension(s), but there are {len(extents)} extents")
    extents = [1] * (rank - len(extents)) + list(extents)
    if isinstance(obj, Region):
        extents = [T.min(own, wanted) for own, wanted in zip(box.shape, extents, strict=False)]
    sizes = (*parameters.sizes(extents), *box.extents[rank:])
    return replace(box, extents=sizes, sliced=(True,) * len(sizes), is_whole=False, reserved=None, read=())


to_tile_region = to_buffer_region


def get_buffer_region_from_load(buffer_load: Any, extents: Sequence[Any] | None = None) -> Region | None:
    """None for one element, unless `extents` are given."""
    box = to_buffer_region(buffer_load, extents=extents)
    return box if any(box.sliced) else None


def is_full_region(buffer_region: Any) -> bool:
    box = _region(buffer_region)
    return all(map(prim_expr_equal, (*box.origin, *box.extents), (*[0] * len(box.origin), *box.array.extents)))


def retrieve_shape(obj: Any) -> list[Any]:
    box = _region(obj)
    return box.shape[: box.array.rank]


def retrieve_stride(obj: Any) -> list[Any]:
    return _region(obj).array.strides


def retrieve_offset(obj: Any) -> list[Any]:
    box = _region(obj)
    return [values.plain(start) for start in box.origin[: box.array.rank]]


def retrieve_dtype(obj: Any) -> Any:
    """A slice has the type of the vector of its elements."""
    return obj.dtype.with_lanes(math.prod(obj.dims)) if isinstance(obj, Region) else obj.dtype


def retrieve_buffer_and_offset(obj: Any) -> tuple[Array, Any]:
    steps = zip(retrieve_offset(obj), retrieve_stride(obj), strict=True)
    return _region(obj).array, sum(start * stride for start, stride in steps)


def retrieve_ptr(obj: Any, access_type: str = "r", ignore_last_ndim: int = 0) -> Pointer:
    """The address of the first element, were the last `ignore_last_ndim` indices 0."""
    box = _region(obj)
    kept = box.origin[: max(0, box.array.rank - ignore_last_ndim)]
    return Pointer(box.array, (*kept, *[arrays.ZERO] * (len(box.origin) - len(kept))))


retrive_ptr_from_buffer_region = retrieve_ptr


def legalize_pairwise_extents(src_extents: Sequence[Any], dst_extents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Two shapes made to agree from the last axis back, unless they have as many long axes."""
    source, target = list(src_extents), list(dst_extents)
    if len({sum(not prim_expr_equal(extent, 1) for extent in shape) for shape in (source, target)}) > 1:
        for axis in range(-min(len(source), len(target)), 0):
            a, b = source[axis], target[axis]
            either = b if prim_expr_equal(a, 1) else a if prim_expr_equal(b, 1) or prim_expr_equal(a, b) else None
            source[axis] = target[axis] = T.max(a, b) if either is None else either
    return source, target
