"""Plans matrix products: the instruction, how the warps divide the result, and the layout of each operand."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tl2triton.backends.gluon.boxes import panel_bytes
from tl2triton.backends.gluon.divergence import WARP, Divergence, Team
from tl2triton.backends.gluon.layouts import Layout
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.sparsity import sparsity_of
from tl2triton.backends.gluon.stmts import Plan, Product
from tl2triton.ir import build, dtypes, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, INT8, UINT8
from tl2triton.ir.expr import Expr, Load, Space
from tl2triton.ir.linear import Linear
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, Gemm, Stmt, Tile
from tl2triton.passes.analysis.rewriting import allocate, copy_tile, whole_tile
from tl2triton.passes.context import Context

PTX_TYPES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32", E4M3: "e4m3", E5M2: "e5m2", INT8: "s8", UINT8: "u8"}
WARP_GROUP = 4 * WARP
STEP_BYTES = 32
"""Of one instruction along the summed axis."""
_MAX_ACCUMULATORS = 256
_DEEP = 256


def depth_of(tile: Tile) -> int:
    """The elements along the summed axis in one instruction."""
    return STEP_BYTES * 8 // tile.element.dtype.bits


def contiguous_axis(tile: Tile, scope: Scope) -> int | None:
    """Which axis of an operand runs along the rows of a shared buffer, if a wgmma descriptor can describe it."""
    element = tile.element
    if not isinstance(element, Load) or element.buffer.space is not Space.SHARED or not panel_bytes(element.buffer):
        return None
    *outer, row, column = (scope.expanded(scope.linear(index)) for index in element.indices)
    width = panel_bytes(element.buffer) * 8 // element.dtype.bits

    def is_fixed(form: Linear, multiple: int) -> bool:
        moves = any(atom.loads or not atom.variables.isdisjoint(tile.axes) for atom in form.terms)
        return not moves and scope.divisor_of(form) % multiple == 0

    for along, across in ((0, 1), (1, 0)):
        rows, columns = row - Linear({tile.axes[across]: 1}), column - Linear({tile.axes[along]: 1})
        # One instruction's step may start inside a panel.
        extent = tile.extents[along]
        multiple = min(extent, width) if extent in (depth_of(tile), 2 * depth_of(tile)) else width
        if is_fixed(rows, 8) and is_fixed(columns, multiple) and all(is_fixed(form, 1) for form in outer):
            return along
    return None


def plan_products(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    divergence, change = Divergence(kernel, context), dict[Stmt, Block]()
    products = sorted((x for x in visit.walk(kernel.body) if isinstance(x, Gemm)), key=lambda x: x.a.extents[1])
    is_chain, deepest = len(products) > 1, {x.c.target.buffer: x.a.extents[1] for x in products}
    for stmt, region in divergence.regions(kernel.body):
        if isinstance(stmt, Gemm):
            _check(stmt, region.team)
            choose = partial(
                _choose, region.team, divergence.scope, context, plan, deepest[stmt.c.target.buffer], is_chain
            )
            change[stmt] = _staged(stmt, plan, divergence.scope, "b")
            if not (product := _sparse(change[stmt][-1], choose, divergence.scope)):
                change[stmt] = *change[stmt][:-1], *_staged(change[stmt][-1], plan, divergence.scope, "a")
            stmt = change[stmt][-1]
            assert isinstance(stmt, Gemm)
            product = plan.products[stmt.c.axes[0]] = product or choose(stmt)
            left = _layouts(held_part(stmt, product), product, kernel.threads)[0]
            for tile, layout in zip(
                (stmt.a, stmt.b, stmt.c), (left, *_layouts(stmt, product, kernel.threads)[1:]), strict=True
            ):
                plan.layouts[tile.axes[0]] = layout
            if plan.layouts[stmt.c.axes[0]].slots > _MAX_ACCUMULATORS:
                raise Inexpressible("the result of this product does not fit its threads' registers", stmt.loc)
            decision = (
                f"{'sparse ' * bool(product.sparsity)}{product.instruction} on {product.rows} x {product.columns} warps"
            )
            context.note("loop", stmt.c.target.buffer.name, decision, loc=stmt.loc)
    return divergence.rewritten(change)


def _check(stmt: Gemm, team: Team) -> None:
    a, b, c = (tile.element for tile in (stmt.a, stmt.b, stmt.c))
    if a.dtype is not b.dtype or a.dtype not in PTX_TYPES or a.dtype.is_float != c.dtype.is_float or c.dtype.bits > 32:
        raise Inexpressible(f"it has no product of {a.dtype} and {b.dtype} into {c.dtype}", stmt.loc)
    if team.first % WARP or team.count < WARP:
        raise Inexpressible("a product needs whole warps", stmt.loc)
    result = stmt.c.target.buffer
    if result.space is not Space.FRAGMENT and any(load.buffer.root is result.root for load in (*a.loads, *b.loads)):
        raise Inexpressible("this product overwrites its own operand in memory", stmt.loc)


def _choose(
    team: Team, scope: Scope, context: Context, plan: Plan, deepest: int, is_chain: bool, stmt: Gemm
) -> Product:
    wgmma = context.facts.target.has_wgmma and not plan.frugal and by_groups(stmt, team, scope, deepest)
    return wgmma or _by_warps(stmt, team, is_chain)


def _sparse(stmt: Stmt, choose: Callable[[Gemm], Product], scope: Scope) -> Product | None:
    assert isinstance(stmt, Gemm)
    (m, k), dtype = stmt.a.extents, stmt.a.element.dtype
    if dtype.bits > 16 or k % (2 * depth_of(stmt.a)) or not (sparsity := sparsity_of(stmt.a, scope)):
        return None
    product = choose(replace(stmt, a=sparsity.kept))
    if product.instruction == "wgmma":
        is_legal = contiguous_axis(stmt.b, scope) == 1 or panel_bytes(stmt.b.target.buffer) >= 2 * STEP_BYTES
    else:
        is_legal = m % (16 * product.rows) == 0 and dtype not in (E4M3, E5M2)
    return replace(product, sparsity=sparsity) if is_legal else None


def held_part(stmt: Gemm, product: Product) -> Gemm:
    """A product with only those elements of its left operand that the tensor cores are given."""
    return replace(stmt, a=product.sparsity.kept) if product.sparsity else stmt


def _staged(stmt: Stmt, plan: Plan, scope: Scope, name: str) -> Block:
    """Every warp reads much of each operand, so only the left one may stay in a fragment."""
    tile: Tile = getattr(stmt, name)
    element, spaces = tile.element, (Space.SHARED, *[Space.FRAGMENT] * (name == "a"))
    if isinstance(element, Load) and element.buffer.space in spaces and len(element.loads) == 1:
        return (stmt,)
    label = f"{element.loads[-1].buffer.name if element.loads else name}_staged"
    order = (1, 0) if _is_transposed(tile) else (0, 1)
    buffer = allocate(label, element.dtype, [tile.extents[n] for n in order], Space.SHARED, stmt)
    plan.temporaries.add(buffer)
    copy = copy_tile(Tile(tuple(tile.axes[n] for n in order), buffer.dims, element), whole_tile(buffer), stmt)
    stmt = replace(stmt, **{name: Tile.of(buffer, (0, 0), tile.extents, order)})  # type: ignore[arg-type]
    scope.bind(copy)
    scope.bind(stmt)
    return copy, stmt


def _is_transposed(tile: Tile) -> bool:
    last: tuple[Expr, ...] = tile.element.loads[-1].indices[-1:] if tile.element.loads else ()
    return any(tile.axes[0] in index.variables for index in last)


def by_groups(stmt: Gemm, team: Team, scope: Scope, deepest: int) -> Product | None:
    """`deepest` is the longest sum of any product into the same result, so that they all divide it alike."""
    (m, k), n, dtype = stmt.a.extents, stmt.b.extents[1], stmt.a.element.dtype
    if not team.is_aligned(WARP_GROUP) or m % 64 or k % depth_of(stmt.a):
        return None
    groups = team.count // WARP_GROUP
    down = max(size for size in range(1, groups + 1) if groups % size == 0 and m // 64 % size == 0)
    across, along = groups // down, contiguous_axis(stmt.b, scope)
    if deepest >= _DEEP and n % 64 == 0 and n < across * 64 and contiguous_axis(stmt.a, scope) is not None:
        # A narrower instruction takes longer to read its left operand than to multiply.
        across = n // 64
    if along is None or (along == 1 and dtype.bits != 16) or n % (across * (16 if dtype.is_integer else 8)):
        return None
    width, span = n // across, panel_bytes(stmt.b.element.loads[-1].buffer) // 2
    if width > 256 or (along == 1 and across > 1 and width % span and span % width):
        return None
    left = contiguous_axis(stmt.a, scope)
    return Product("wgmma", team, 4 * down, across, describes_left=left == 1 or (left == 0 and dtype.bits == 16))


def described_operands(stmt: Gemm, product: Product) -> list[Load]:
    """The elements that wgmma itself reads from shared memory."""
    if product.instruction != "wgmma":
        return []
    left = held_part(stmt, product).a.target.buffer if product.describes_left else None
    return [stmt.b.target, *(load for load in stmt.a.element.loads if load.buffer is left)]


def _by_warps(stmt: Gemm, team: Team, is_chain: bool) -> Product:
    """Unless the policy is for columns, rows come first: a result can then be the next product's left operand."""
    (m, n), warps = stmt.c.extents, team.count // WARP
    tall, wide = -(-m // 16), -(-n // 8)

    def cost(split: tuple[int, int]) -> tuple[int, ...]:
        rows, columns = split
        return -(-tall // rows) * -(-wide // columns), rows * columns, rows if stmt.policy == "full_col" else -rows

    splits = ((rows, columns) for rows in range(1, warps + 1) for columns in range(1, warps // rows + 1))
    is_held = any(load.buffer.space is Space.FRAGMENT for load in stmt.a.element.loads)
    return Product(
        "mma", team, *min(splits, key=cost), in_pairs=is_chain and is_held and stmt.a.element.dtype is FLOAT32
    )


def tiles_of(stmt: Gemm, product: Product) -> tuple[int, int, int]:
    """How many tiles of 16 rows, of 8 columns and of one instruction's depth each warp has."""
    (m, n), k = stmt.c.extents, stmt.a.extents[1]
    return -(-m // (16 * product.rows)), -(-n // (8 * product.columns)), -(-k // depth_of(stmt.a))


def corners(stmt: Gemm, product: Product, threads: int, by_group: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The first row and column of each thread's warp, or of its warp group."""
    warp = (np.arange(threads) - product.team.first) // WARP & (-4 if by_group else -1)
    return warp % product.rows * 16, warp // product.rows * tiles_of(stmt, product)[1] * 8


def _layouts(stmt: Gemm, product: Product, threads: int) -> list[Layout]:
    """The slots are in the order of the instructions' registers."""
    (tall, wide, deep), depth = tiles_of(stmt, product), depth_of(stmt.a)
    top, left = (corner[:, None] for corner in corners(stmt, product, threads))
    lane = np.arange(threads)[:, None] % WARP
    group, quad, packed = lane // 4, lane % 4, depth // 8
    present = Team(product.team.first, product.rows * product.columns * WARP).mask(threads)

    def slots(*counts: int) -> np.ndarray:
        return np.array(list(itertools.product(*map(range, counts)))).T

    def summed(step: np.ndarray, half: np.ndarray, part: np.ndarray) -> np.ndarray:
        if product.in_pairs:
            return step * depth + quad * 2 + half
        return step * depth + half * (depth // 2) + quad * packed + part

    i, step, half, lower, part = slots(tall, deep, 2, 2, packed)
    a = top + i * 16 * product.rows + lower * 8 + group, summed(step, half, part)
    j, step, half, part = slots(wide, deep, 2, packed) if product.instruction == "mma" else slots(1, 1, 1, 1)
    b = summed(step, half, part), left + j * 8 + group
    i, j, lower, part = slots(tall, wide, 2, 2)
    c = top + i * 16 * product.rows + lower * 8 + group, left + j * 8 + quad * 2 + part
    return [Layout.of(tile.extents, index, present) for tile, index in ((stmt.a, a), (stmt.b, b), (stmt.c, c))]


def accumulator_type(stmt: Gemm) -> dtypes.DType:
    return FLOAT32 if stmt.c.element.dtype.is_float else dtypes.INT32


def zero_of(stmt: Gemm) -> Expr:
    return build.const(0, accumulator_type(stmt))
