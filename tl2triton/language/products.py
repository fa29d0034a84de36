"""Matrix products."""

from __future__ import annotations

import enum
from dataclasses import replace
from functools import reduce
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, values
from tl2triton.frontend.arrays import Region
from tl2triton.frontend.builder import current
from tl2triton.ir import build, dtypes, visit
from tl2triton.ir.expr import Expr, Space, Var
from tl2triton.ir.stmt import Gemm, Tile
from tl2triton.language import barriers, copies
from tl2triton.language.annotating import among, annotated

__all__ = [
    "GemmWarpPolicy",
    "dp4a",
    "gemm",
    "gemm_sp",
    "gemm_sp_v2",
    "gemm_v1",
    "gemm_v2",
    "tcgen05_gemm",
    "tcgen05_mma_arrive",
    "wgmma_gemm",
    "wgmma_gemm_sp",
]

_WIDENED = {dtypes.INT4: dtypes.INT8, dtypes.UINT4: dtypes.INT8, dtypes.E2M1: dtypes.E4M3}
"""Types that are multiplied as a wider one, which holds each of their values."""
_POLICIES: dict[int, Any] = {0: "square", 1: "full_row", 2: "full_col"}


class GemmWarpPolicy(enum.IntEnum):
    """How TileLang divides a product among warps."""

    Square = 0
    FullRow = 1
    FullCol = 2

    def is_square(self) -> bool:
        return self is GemmWarpPolicy.Square

    def is_full_row(self) -> bool:
        return self is GemmWarpPolicy.FullRow

    def is_full_col(self) -> bool:
        return self is GemmWarpPolicy.FullCol

    def compute_warp_partition(self, M: int, N: int, num_warps: int) -> tuple[int, int]:
        """Warps down and across an M by N tile. A warp takes at least 16 rows and 8 columns where it can."""

        def cost(split: tuple[int, int]) -> tuple[bool, float]:
            down, across = split
            skew = abs(M * across / (2 * N * down) - M / N)
            return down * 16 > M or across * 8 > N, (skew, across, down)[self]

        return min(((n, num_warps // n) for n in range(1, num_warps + 1) if num_warps % n == 0), key=cost)

    @classmethod
    def from_warp_partition(cls, m_warp: int, n_warp: int) -> GemmWarpPolicy:
        return cls.FullRow if m_warp > 1 == n_warp else cls.FullCol if n_warp > 1 == m_warp else cls.Square


def tile_of(region: Region, axes: list[int], what: str) -> Tile:
    """A region as the operand of a tile operation, which runs along `axes`."""
    builder, dims = current(), region.dims
    if builder.in_parallel:
        raise CompileError(f"{what} works on whole tiles, so it cannot be inside T.Parallel")
    if region.dtype.lanes > 1:
        raise CompileError(f"{what} needs a scalar dtype, but {region.array.name} is {region.dtype}")
    if region.array.buffer.on_chip:
        for start, size, whole in zip(region.origin, dims, region.array.extents, strict=True):
            if size and builder.scope.proves(build.binary("gt", build.add(start, size), whole)):
                raise CompileError(f"{region!r} reaches past the end of {region.array.whole()!r}")
    indices = tuple(Var("ijklmnop"[n % 8]) for n in range(len(axes)))
    return Tile(indices, tuple(dims[axis] for axis in axes), region.at(indices, axes))


def _matrix(operand: Any, name: str, transposed: Any = False) -> Tile:
    what = f"operand {name} of T.gemm"
    region = arrays.region(operand, what).settled()
    alone = region.space is Space.LOCAL and current().launched().kernel.threads == 1
    if region.space not in (Space.SHARED, Space.FRAGMENT) and not alone:
        hint = "copy it to a T.alloc_shared or T.alloc_fragment buffer"
        raise CompileError(f"{what} must be shared or a fragment, but {region.array.name} is not", hint=hint)
    axes = copies.matrix_axes(region, what)
    return tile_of(region, axes[::-1] if transposed else axes, "T.gemm")


def _multiply(a: Tile, b: Tile, C: Any, policy: Any, clear_accum: Any, **schedule: Any) -> None:
    c, left, right = _matrix(C, "C"), a.element.dtype, b.element.dtype
    if isinstance(policy, bool) or policy not in tuple(GemmWarpPolicy):
        raise CompileError(f"the policy of T.gemm must be a T.GemmWarpPolicy, got {values.describe(policy)}")
    if a.extents[1] != b.extents[0]:
        hint = f"the operands are {a.extents} and {b.extents} after transposing; check transpose_A and transpose_B"
        raise CompileError(f"T.gemm needs equal inner sizes, got {a.extents[1]} and {b.extents[0]}", hint=hint)
    if c.extents != (shape := (a.extents[0], b.extents[1])):
        raise CompileError(f"T.gemm gives a product of shape {shape}, but C is {c.extents}")
    if left is not right and not all(kind.is_float and kind.bits <= 8 for kind in (left, right)):
        raise CompileError(f"T.gemm needs A and B of one dtype, got {left} and {right}", hint="convert with T.copy")
    total = c.element.dtype
    if dtypes.BOOL in (left, total) or left.is_float != total.is_float or total.bits < 16:
        wanted = "float32" if left.is_float else "int32"
        raise CompileError(f"T.gemm cannot accumulate {left} in {total}", hint=f"allocate C as {wanted}")
    a, b = (replace(t, element=build.cast(t.element, _WIDENED.get(t.element.dtype, t.element.dtype))) for t in (a, b))
    clear = values.truth(clear_accum)
    if 0 not in (*a.extents, *b.extents):
        current().emit(Gemm(a, b, c, clear, _POLICIES[policy], **schedule))
    elif clear is not build.FALSE:
        with current().nested():
            current().guard(clear)
            copies.clear(C)


def _pending(what: str, default: int, wg_wait: Any, annotations: Any, **keywords: Any) -> int | None:
    """Deals with a product's annotations, and gives the number of products that it may leave unfinished."""
    count = annotated(what, annotations, ["wg_wait"], **keywords).get("wg_wait", wg_wait)
    count = count if isinstance(count, int) else default
    return None if count < 0 else count


def _product(name: str, instruction: str | None, default_wait: int, doc: str) -> Any:
    def function(
        A: Any,
        B: Any,
        C: Any,
        transpose_A: bool = False,
        transpose_B: bool = False,
        policy: Any = GemmWarpPolicy.Square,
        clear_accum: Any = False,
        k_pack: Any = 1,
        wg_wait: Any = default_wait,
        mbar: Any = None,
        annotations: Any = None,
        *,
        use_2cta: bool = False,
    ) -> None:
        # The last positional arguments have changed between TileLang's releases, so each is known by its type.
        given, packing = annotations or among(k_pack, wg_wait), k_pack if isinstance(k_pack, int) else None
        pending = _pending(f"T.{name}", default_wait, wg_wait, given, k_pack=packing, use_2cta=use_2cta)
        a, b = _matrix(A, "A", transpose_A), _matrix(B, "B", transpose_B)
        _multiply(a, b, C, policy, clear_accum, instruction=instruction, pending=pending)
        for barrier in (k_pack, wg_wait, mbar):
            if isinstance(barrier, arrays.Array | arrays.Barrier):
                barriers.arrive(barrier, elected=True, after="tcgen05")

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


gemm = gemm_v1 = gemm_v2 = _product(
    "gemm", None, 0, "C += A @ B, or C = A @ B where `clear_accum` holds. A barrier `mbar` gets one arrival afterwards."
)
wgmma_gemm = _product("wgmma_gemm", "wgmma", -1, "T.gemm, for a program that waits for it with T.wait_wgmma.")
tcgen05_gemm = _product("tcgen05_gemm", "tcgen05", -1, "T.gemm, for a program that waits for it at `mbar`.")


def tcgen05_mma_arrive(mbar: Any, arrive_2cta: bool = False) -> None:
    """One arrival at a barrier, once the products before it are complete."""
    if arrive_2cta:
        raise UnsupportedError("T.tcgen05_mma_arrive with arrive_2cta joins two blocks, which Triton runs apart")
    barriers.arrive(mbar, elected=True, after="tcgen05")


def _element(tile: Tile, *indices: Expr) -> Expr:
    return visit.substitute(tile.element, dict(zip(tile.axes, indices, strict=True)))


def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: Any = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    wg_wait: Any = 0,
    annotations: Any = None,
) -> None:
    """T.gemm with a 2:4 sparse A, expanded to dense. Four bits of `E` give the places of a group's two values."""
    pending = _pending("T.gemm_sp", 0, wg_wait, annotations or among(wg_wait))
    kept, places = _matrix(A_sparse, "A_sparse", transpose_A), _matrix(E, "E", transpose_E)
    words, (rows, columns) = places.element.dtype, kept.extents
    # A 32-bit value fills two places, so it is kept 1 in 2.
    per_group, groups = (1 if kept.element.dtype.bits == 32 else 2), words.bits // 4
    if not words.is_integer or (places.extents[0], places.extents[1] * groups * per_group) != kept.extents:
        shape = (rows, columns // (groups * per_group))
        raise CompileError(f"E of T.gemm_sp must be integers of shape {shape}, got {words} of shape {places.extents}")
    i, k = Var("i"), Var("k")
    group, place = divmod(values.Value(k), 2 * per_group)
    word = values.Value(_element(places, i, values.expr(group // groups))).astype(f"int{max(words.bits, 32)}")
    dense: Expr = build.const(0, kept.element.dtype)
    for n in range(per_group):
        here = word >> (group % groups * 4 + 2 * n) & 3 == place * (2 // per_group)
        dense = build.select(values.expr(here), _element(kept, i, values.expr(group * per_group + n)), dense)
    _multiply(
        Tile((i, k), (rows, columns * 2), dense),
        _matrix(B, "B", transpose_B),
        C,
        policy,
        clear_accum,
        pending=pending,
    )


gemm_sp_v2 = wgmma_gemm_sp = gemm_sp


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Adds to the int32 element `C` the products of the four int8 elements at `A` and at `B`."""
    a, b, c = (arrays.pointer(operand, "an operand of T.dp4a") for operand in (A, B, C))
    if (found := [str(operand.array.dtype) for operand in (a, b, c)]) != ["int8", "int8", "int32"]:
        raise CompileError(f"T.dp4a takes int8, int8 and int32, got {', '.join(found)}")
    products = (build.mul(*(build.cast(side.element(n), dtypes.INT32) for side in (a, b))) for n in range(4))
    values.store([c.element(0)], reduce(build.add, products, c.element(0)))  # type: ignore[arg-type]
