"""Questions and small rewrites that several tile-IR passes share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, scoped
from tl2triton.ir.dtypes import DType
from tl2triton.ir.expr import Buffer, Const, Expr, Load, Space, Var
from tl2triton.ir.linear import Linear
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Collective, For, Gemm, Let, Parallel, Stmt, Store, Tile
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


class Variation:
    """Which values may differ between the threads of a block."""

    def __init__(self, kernel: Kernel) -> None:
        self._variables = {kernel.thread}
        for stmt in visit.walk(kernel.body):
            derived = isinstance(stmt, Let | For) and any(map(self.varies, visit.expressions(stmt)))
            if derived or isinstance(stmt, Atomic | Collective):
                self._variables.update(visit.bound_by(stmt))

    def varies(self, node: Expr) -> bool:
        private = any(load.buffer.space is Space.LOCAL for load in node.loads)
        return private or not node.variables.isdisjoint(self._variables)


@dataclass(frozen=True)
class Span:
    """The indices `origin + axis` for `axis` below `extent`, or with no axis, the one index `origin`."""

    origin: Linear
    axis: Var | None = None
    extent: int = 1

    def fills(self, size: int) -> bool:
        return self.origin.constant == 0 and self.extent == size


def box_of(loop: Parallel, target: Load, scope: Scope) -> list[Span] | None:
    """The box that `target` runs over in a loop, if it is one and each element is met once."""
    if not all(isinstance(extent, Const) for extent in loop.extents):
        return None
    extents = {axis: build.as_int(extent) or 0 for axis, extent in zip(loop.axes, loop.extents, strict=True)}
    unused = {axis for axis, extent in extents.items() if extent != 1}
    inner = {var for stmt in visit.walk((loop,)) for var in visit.bound_by(stmt)}
    box = []
    for index in target.indices:
        moving, origin = scope.linear(inlined(index, scope)).partition(lambda atom: bool(atom.variables & inner))
        axis = next((axis for axis in unused if moving.terms == {axis: 1}), None)
        if index.loads or (moving.terms and axis is None):
            return None
        box.append(Span(origin, axis, extents[axis]) if axis else Span(origin))
        unused -= {axis}
    return None if unused else box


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
