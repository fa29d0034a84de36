"""Questions and small rewrites that several tile-IR passes share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, scoped
from tl2triton.ir.dtypes import DType
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Gemm, Let, Parallel, Stmt, Store, Tile
from tl2triton.passes.analysis.uniformity import Uniformity
from tl2triton.passes.context import Context


def whole_scope(kernel: Kernel, context: Context) -> Scope:
    """A scope that knows every variable of a kernel, and assumes none of its branches."""
    scope = context.scope(kernel)
    for _ in scoped(kernel.body, scope):
        pass
    return scope


def inlined(node: Expr, scope: Scope) -> Expr:
    """An expression with each variable that has a pure definition replaced by it."""
    while defined := {var: scope.definitions[var] for var in node.variables if var in scope.definitions}:
        node = visit.substitute(node, defined)
    return node


def shortened(index: Expr, scope: Scope) -> Expr:
    """An index in its linear form, which exposes quotients and remainders as fields of the loop axes."""
    return scope.linear(index).expr()


def own_loads(stmt: Stmt) -> list[Load]:
    """The elements that a statement itself reads or writes."""
    return list(dict.fromkeys(load for node in visit.expressions(stmt) for load in node.loads))


def thread_bound(kernel: Kernel, varies: Uniformity) -> list[Stmt]:
    """The tile operations that read per-thread values. Their shape and their buffers decide whose values they get."""
    return [
        stmt
        for stmt in visit.walk(kernel.body)
        if visit.is_tile_operation(stmt)
        and any(kernel.thread in varies(node) for inner in visit.walk((stmt,)) for node in visit.expressions(inner))
    ]


def covered_by(target: Load, axes: Mapping[Var, int]) -> set[int]:
    """The dimensions of a buffer that `target` runs over from end to end, each with an axis of its own."""
    sizes = enumerate(zip(target.indices, target.buffer.dims, strict=True))
    return {
        dim
        for dim, (index, size) in sizes
        if size == 1 or (isinstance(index, Var) and axes.get(index) == size and target.indices.count(index) == 1)
    }


def allocate(name: str, dtype: DType, dims: Sequence[int], space: Space, like: Stmt | Buffer) -> Buffer:
    return Buffer(name, dtype, tuple(map(build.as_expr, dims)), space, loc=like.loc)


def copy_tile(source: Tile, target: Tile, like: Stmt) -> Parallel:
    """A loop that converts `source` into `target`."""
    axes = tuple(Var(axis.name) for axis in target.axes)
    value, element = (visit.substitute(t.element, dict(zip(t.axes, axes, strict=True))) for t in (source, target))
    assert isinstance(element, Load)
    store = Store(element, build.cast(value, element.dtype), loc=like.loc)
    extents = tuple(map(build.as_expr, target.extents))
    return Parallel(axes or (Var("i"),), extents or (build.as_expr(1),), (store,), loc=like.loc)


def whole_tile(buffer: Buffer) -> Tile:
    rank = len(buffer.shape)
    return Tile.of(buffer, [0] * rank, buffer.dims, range(rank))


def through_temporary(stmt: Stmt, dtype: DType) -> list[Stmt]:
    """A tile operation that writes a new fragment of `dtype`, between copies from and to its old target."""
    field = "c" if isinstance(stmt, Gemm) else "target"
    old: Tile = getattr(stmt, field)
    temporary = allocate(f"{old.target.buffer.name}_tile", dtype, old.extents, Space.FRAGMENT, stmt)
    changes = {field: whole_tile(temporary)}
    if source := getattr(stmt, "source", None):
        changes["source"] = replace(source, element=build.cast(source.element, dtype))
    fetch = [copy_tile(old, changes[field], stmt)] if old.target in visit.loads_of(stmt) else []
    return [*fetch, replace(stmt, **changes), copy_tile(changes[field], old, stmt)]  # type: ignore[arg-type]


def replace_bits(word: Load, shift: Expr, bits: int, value: Expr, like: Stmt) -> list[Stmt]:
    """Writes a field of an integer with atomics, so that others may write its other fields at the same time."""
    shift = build.cast(shift, word.dtype)
    mask = build.binary("shl", build.const((1 << bits) - 1, word.dtype), shift)
    field = Var("field", word.dtype)
    return [
        Let(field, build.binary("shl", build.cast(value, word.dtype), shift), loc=like.loc),
        Atomic("and", word, build.unary("not", mask), loc=like.loc),
        Atomic("or", word, field, loc=like.loc),
    ]


def with_annotations(kernel: Kernel, renamed: Mapping[Buffer, Buffer]) -> Kernel:
    """Gives buffers the layouts and cache hints of those they replace element for element."""
    tables = {name: getattr(kernel, name) for name in ("owners", "orders", "l2_hit_ratios")}
    moved = {name: {renamed.get(key, key): value for key, value in table.items()} for name, table in tables.items()}
    return replace(kernel, **moved)  # type: ignore[arg-type]
