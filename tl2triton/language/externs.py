"""Calls out of the language: to a user's Triton function, and to CUDA C."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, lazy, values
from tl2triton.frontend.arrays import Array, Region
from tl2triton.frontend.builder import current
from tl2triton.frontend.values import Value
from tl2triton.ir import ops
from tl2triton.ir.dtypes import promote
from tl2triton.ir.expr import Apply, Space
from tl2triton.ir.stmt import Tile, TileCall
from tl2triton.language import (
    atomics,
    barriers,
    c_sources,
    cuda_c,
    maths,
    memory,
    prefetches,
    scalars,
    threads,
    vectors,
)
from tl2triton.language.annotating import annotated
from tl2triton.language.products import tile_of

__all__ = ["call_extern", "call_intrin", "call_pure_extern", "call_triton"]


def _whole_tile(operand: Any) -> Tile:
    region = arrays.region(operand, "a tile of T.call_triton").settled()
    if region.space is Space.LOCAL:
        raise CompileError(f"{region.array.name} is a thread's own array, not a tile", hint="pass its elements")
    return tile_of(region, [axis for axis, sliced in enumerate(region.sliced) if sliced], "T.call_triton")


def call_triton(fn: Any, *args: Any, out: Any = None, dtype: Any = None) -> Any:
    """Applies a `@triton.jit` function, or one of Triton's own, to elements or to whole tiles.

    On elements it gives a value of `dtype`, by default the operands' common type. If an operand is a buffer or a slice,
    the result goes to `out`, by default a new fragment with the shape of the first tile; that is also returned.
    """
    if not callable(fn) or not (hasattr(fn, "fn") or str(getattr(fn, "__module__", "")).startswith("triton.")):
        raise CompileError(f"T.call_triton needs a @triton.jit function, got {values.describe(fn)}")
    operands = tuple(_whole_tile(arg) if isinstance(arg, Array | Region) else values.expr(arg) for arg in args)
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    if not tiles and out is None:
        if not args and dtype is None:
            raise CompileError("T.call_triton has no operand to take the type of its result from", hint="give dtype=")
        typed = [values.expr(arg) for arg in args if not isinstance(arg, int | float)] or map(values.expr, args)
        element = values.dtype(dtype).element if dtype else reduce(promote, (node.dtype for node in typed))
        return Value(Apply(fn, tuple(map(values.expr, args)), element))
    if out is None:
        out = memory.alloc_fragment(tiles[0].extents, dtype or tiles[0].element.dtype.name)
    current().emit(TileCall(fn, operands, _whole_tile(out)))
    return out


def _taking(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A C function, which converts its arguments to its parameters' type."""
    return lambda *args: function(*(values.cast(arg, kind) for arg in args))


def _directed(kind: str, mode: str, value: Any) -> Any:
    """fp32 to a 16-bit float, rounded towards zero ("rz"), upwards ("ru") or downwards ("rd")."""
    x = lazy.kept(values.cast(value, "float32"))
    nearest = lazy.kept(x.astype(kind))
    bits, grew, shrank = scalars.reinterpret(nearest, "uint16"), abs(nearest) > abs(x), abs(nearest) < abs(x)
    outwards = {"rz": False, "ru": x > 0, "rd": x < 0}[mode]
    step = scalars.Select(outwards, shrank.astype("int32"), -grew.astype("int32"))
    return scalars.reinterpret((bits + step).astype("uint16"), kind)


def _reversed_bits(word: Any) -> Any:
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0xFFFF)):
        word = lazy.kept(word >> shift & mask | (word & mask) << shift)
    return word


def _permuted_bytes(low: Any, high: Any, selector: Any) -> Any:
    both = high.astype("uint64") << 32 | low
    chosen = ((both >> (selector >> 4 * n & 7) * 8 & 255) << 8 * n for n in range(4))
    return reduce(operator.or_, chosen).astype("uint32")


def _high_product(wide: str, a: Any, b: Any) -> Any:
    return (a.astype(wide) * b.astype(wide) >> 32).astype(a.dtype)


def _atomic(op: str, place: Any, value: Any) -> Any:
    return atomics.on_elements(op, [arrays.pointer(place, "an atomic's address").element(0)], value, return_prev=True)


def _over_warp(op: str, mask: Any, value: Any) -> Any:
    if values.constant_of(values.expr(values.cast(mask, "uint32"))) != threads.ALL_LANES:
        raise UnsupportedError("a warp reduction over some lanes only", hint="give the other lanes a neutral value")
    return threads.collective(op, value)


def _maths() -> dict[str, Callable[..., Any]]:
    table: dict[str, Callable[..., Any]] = {name: partial(maths.apply, name) for name in ops.FUNCTIONS}
    table.update(round=table.pop("round_away"), nearbyint=table["rint"], fdivide=table.pop("divide"))
    table.update(fabs=scalars.abs, fmax=scalars.max, fmin=scalars.min, nextafter=maths.nextafter)
    single = {f"{name}f": _taking("float32", function) for name, function in table.items()}
    fast = {f"__{name}f": _taking("float32", partial(maths.apply, f"fast_{name}")) for name in ops.FUNCTIONS}
    return {**table, **{f"h{name}": function for name, function in table.items()}, **single, **fast}


_FLOATS = {"half": "float16", "bfloat16": "bfloat16"}
_BITS = {"int": "int32", "uint": "uint32", "float": "float32", "longlong": "int64", "double": "float64"}
_BITS |= {"short": "int16", "ushort": "uint16", **_FLOATS}
_WHOLE: dict[str, Callable[..., Any]] = {"rn": maths.round, "rz": maths.trunc, "ru": maths.ceil, "rd": maths.floor}
_SHUFFLES = {"": threads.shfl_sync, "_xor": threads.shfl_xor, "_up": threads.shfl_up, "_down": threads.shfl_down}
_VOTES = ("ballot_sync", "any_sync", "all_sync", "match_any_sync")

KNOWN: dict[str, Callable[..., Any]] = {
    **_maths(),
    **{f"__f{name}_rn": _taking("float32", getattr(maths, f"ieee_{name}")) for name in ("add", "sub", "mul")},
    **{
        f"__{name}_rn": _taking("float32", getattr(maths, f"ieee_{name}")) for name in ("fmaf", "fdiv", "frcp", "fsqrt")
    },
    "__frsqrt_rn": _taking("float32", maths.ieee_frsqrt),
    "__fdividef": _taking("float32", partial(maths.apply, "fast_divide")),
    "__saturatef": _taking("float32", lambda x: scalars.clamp(x, 0, 1)),
    **{name: getattr(scalars, name) for name in ("abs", "min", "max")},
    **{name: getattr(maths, name) for name in ("isnan", "isinf", "isfinite", "ldexp")},
    "ldexpf": maths.ldexp,
    **{
        f"__{old}_as_{new}": _taking(_BITS[old], partial(scalars.reinterpret, dtype=_BITS[new]))
        for old in _BITS
        for new in _BITS
    },
    **{f"__{name}2float": partial(values.cast, to="float32") for name in _FLOATS},
    **{
        f"__float2{name}{rn}": _taking("float32", partial(values.cast, to=_FLOATS[name]))
        for name in _FLOATS
        for rn in ("", "_rn")
    },
    **{
        f"__float2{name}_{mode}": partial(_directed, _FLOATS[name], mode)
        for name in _FLOATS
        for mode in ("rz", "ru", "rd")
    },
    **{f"__float2{name}_{mode}": _taking("float32", _WHOLE[mode]) for name in ("int", "uint") for mode in _WHOLE},
    **{f"__{name}2float_rn": _taking(_BITS[name], partial(values.cast, to="float32")) for name in ("int", "uint")},
    **{
        f"__{name}{suffix}": _taking(kind, function)
        for name, function in (("popc", scalars.popcount), ("clz", scalars.clz), ("ffs", scalars.__ffs))
        for suffix, kind in (("", "uint32"), ("ll", "uint64"))
    },
    "__fns": scalars.__fns,
    "__brev": _taking("uint32", _reversed_bits),
    "__byte_perm": _taking("uint32", _permuted_bytes),
    "__umulhi": _taking("uint32", partial(_high_product, "uint64")),
    "__mulhi": _taking("int32", partial(_high_product, "int64")),
    **{f"__shfl{kind}_sync": threads.mask_first(function) for kind, function in _SHUFFLES.items()},
    **{f"__{name}": partial(lambda vote, mask, value: vote(value, mask), getattr(threads, name)) for name in _VOTES},
    **{f"__reduce_{op}_sync": partial(_over_warp, op) for op in ops.COMBINERS},
    **{
        f"__{name}": getattr(threads, name)
        for name in ("activemask", "syncthreads_count", "syncthreads_and", "syncthreads_or")
    },
    "__syncthreads": barriers.sync_threads,
    "__syncwarp": barriers.sync_warp,
    "__nanosleep": lambda nanoseconds: None,
    "tl::prefetch_tma_descriptor": lambda descriptor: None,
    "__ldg": vectors.__ldg,
    **{f"atomic{op.title()}": partial(_atomic, op) for op in ops.COMBINERS},
    "atomicExch": partial(_atomic, "exchange"),
}
"""The functions of CUDA C that need no C compiler."""


def call_extern(*args: Any, dtype: Any = None, span: Any = None, annotations: Any = None) -> Any:
    """`T.call_extern(dtype, name, *operands)`: a function of CUDA C. The well-known ones run on any device."""
    annotated("T.call_extern", annotations)
    if dtype is None and args:
        dtype, args = args[0], args[1:]
    if not args:
        raise CompileError("T.call_extern needs a dtype and the name of a function")
    name, *operands = args
    function = KNOWN.get(name.removeprefix("tir.").removeprefix("tirx.")) if isinstance(name, str) else None
    if function is None or c_sources.defines(name):
        function = prefetches.written_in_c(name, operands)
    if function is None:
        return cuda_c.call(dtype, name, operands)
    result = function(*operands)
    return None if result is None or dtype in ("handle", "void", "") else values.cast(result, dtype)


def call_intrin(*args: Any, dtype: Any = None, span: Any = None, annotations: Any = None) -> Any:
    """`T.call_extern` by one of TVM's names, such as "tir.exp"."""
    name = args[dtype is None] if len(args) > (dtype is None) else ""
    if isinstance(name, str) and "." in name and name.partition(".")[2] not in KNOWN:
        raise UnsupportedError(f"T.call_intrin of {name} needs TVM", hint="use the T function that stands for it")
    return call_extern(*args, dtype=dtype, annotations=annotations)


call_pure_extern = call_extern
