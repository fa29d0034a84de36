"""Checks that tile IR is well formed. A failure is a fault of the front end or of a pass, never of the user."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from weakref import WeakSet

from tl2triton.ir import ops, visit
from tl2triton.ir.dtypes import BOOL, INT64, UINT32
from tl2triton.ir.expr import Buffer, Const, Expr, Load, Op, Space, Var, post_order
from tl2triton.ir.printer import brief
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.schedule import Expect
from tl2triton.ir.stmt import (
    BINDING,
    Arrive,
    Assert,
    Assume,
    Atomic,
    Block,
    Collective,
    For,
    Gemm,
    If,
    Let,
    Parallel,
    Reduce,
    Scan,
    Stmt,
    Store,
    Tile,
    TileCall,
    Wait,
    While,
)

Absent = Mapping[str, Callable[[Stmt], bool]]
"""Forms that a kernel must not hold: what each is called, and the test that finds it."""

_well_formed: WeakSet[Expr] = WeakSet()
"""An expression never changes, so it is checked once, however many statements and passes share it."""


class InvalidIR(Exception):
    """The compiler broke a rule of its own IR."""


def verify(kernel: Kernel, program: Program, absent: Absent | None = None, builtins: Iterable[Var] = ()) -> None:
    """Raises InvalidIR at the first statement that breaks a rule. `builtins` are bound by the back end."""
    checker = _Checker(absent or {})
    for param in (*program.params, *program.workspaces, *builtins):
        nodes = (*param.shape, *(param.strides or ())) if isinstance(param, Buffer) else (param,)
        checker.visible.update(*(node.variables for node in nodes))
    checker.bound |= checker.visible
    launch = (*kernel.grid, kernel.condition, *kernel.safe_values.values())
    for problem in (*checker.uses(launch), *checker.bind((*kernel.blocks, kernel.thread))):
        raise InvalidIR(f"{problem}, in the launch of {kernel.name}")
    checker.block(kernel.body)


class _Checker:
    def __init__(self, absent: Absent) -> None:
        self.absent = absent
        self.bound: set[Var] = set()
        self.visible: set[Var] = set()

    def block(self, body: Block) -> None:
        for stmt in body:
            for problem in self.problems(stmt):
                raise InvalidIR(f"{problem}, in `{brief(stmt)}`" + (f" from {stmt.loc}" if stmt.loc else ""))
            for inner in visit.blocks(stmt):
                self.block(inner)
            if not isinstance(stmt, BINDING):
                self.visible.difference_update(visit.bound_by(stmt))
        self.visible.difference_update(*map(visit.bound_by, body))

    def problems(self, stmt: Stmt) -> Iterator[str]:
        yield from (f"{form} is left" for form, finds in self.absent.items() if finds(stmt))
        if tiles := visit.tiles(stmt):
            # The operands of one operation may share an axis.
            yield from self.bind(dict.fromkeys(visit.bound_by(stmt)))
            for tile in tiles:
                yield from _tile_problems(tile, visit.bound_by(stmt))
            yield from self.uses(visit.expressions(stmt))
        else:
            yield from self.uses(visit.expressions(stmt))
            yield from self.bind(visit.bound_by(stmt))
        yield from (f"expected {rule}" for rule, holds in _rules(stmt) if not holds)

    def bind(self, variables: Iterable[Var]) -> Iterator[str]:
        for var in variables:
            if var in self.bound:
                yield f"{var.name} is bound twice"
            self.bound.add(var)
            self.visible.add(var)

    def uses(self, nodes: Iterable[Expr]) -> Iterator[str]:
        for node in nodes:
            yield from _expression_problems(node)
            yield from (f"{var.name} is used where it is not bound" for var in node.variables - self.visible)


def _tile_problems(tile: Tile, all_axes: Iterable[Var]) -> Iterator[str]:
    if not len(tile.axes) == len(set(tile.axes)) == len(tile.extents):
        yield "a tile needs one axis for each extent"
    for axis in tile.element.variables.intersection(all_axes).difference(tile.axes):
        yield f"a tile uses {axis.name}, the axis of another"


def _rules(stmt: Stmt) -> Iterator[tuple[str, bool]]:
    """Each rule for a statement's types and extents, and whether it holds."""
    if isinstance(stmt, Let):
        yield f"a value of type {stmt.var.dtype}", stmt.value.dtype is stmt.var.dtype
    elif isinstance(stmt, Store | Atomic):
        yield "an element as the target", isinstance(stmt.target, Load)
        yield f"a value of type {stmt.target.dtype}", stmt.value.dtype is stmt.target.dtype
        if isinstance(stmt, Atomic):
            yield "a known operation", stmt.op in (*ops.COMBINERS, "exchange", "load", "store")
            yield "a result of the target's type", not stmt.result or stmt.result.dtype is stmt.target.dtype
    elif isinstance(stmt, For):
        yield "bounds of the index's type", {stmt.start.dtype, stmt.stop.dtype, stmt.step.dtype} == {stmt.var.dtype}
    elif isinstance(stmt, Parallel):
        yield "one axis for each extent", len(stmt.axes) == len(stmt.extents)
        yield "integer extents", all(extent.dtype.is_integer for extent in stmt.extents)
    elif isinstance(stmt, If | While | Assert | Assume):
        yield "a condition of type bool", stmt.condition.dtype is BOOL
    elif isinstance(stmt, Collective):
        yield "a known operation", stmt.op in (*ops.COLLECTIVES, "shuffle", "match")
        yield "a lane for a shuffle, and only for one", (stmt.op == "shuffle") == (stmt.lane is not None)
        yield "a result of the value's type", stmt.result.dtype is (UINT32 if stmt.op == "match" else stmt.value.dtype)
    elif isinstance(stmt, Arrive | Wait | Expect):
        yield "an mbarrier and an integer index", stmt.barrier.space is Space.BARRIER and stmt.index.dtype.is_integer
    elif isinstance(stmt, Gemm | Reduce | Scan | TileCall):
        yield from _tile_rules(stmt)


def _tile_rules(stmt: Gemm | Reduce | Scan | TileCall) -> Iterator[tuple[str, bool]]:
    target = stmt.c if isinstance(stmt, Gemm) else stmt.target
    yield "elements as the target", isinstance(target.element, Load)
    if isinstance(stmt, Gemm):
        a, b, c = stmt.a.extents, stmt.b.extents, stmt.c.extents
        yield "matrices", len(a) == len(b) == len(c) == 2
        yield "extents (M, K), (K, N) and (M, N)", a[1] == b[0] and c == (a[0], b[1])
        yield "a `clear` of type bool", stmt.clear.dtype is BOOL
    elif isinstance(stmt, Reduce | Scan):
        extents = stmt.source.extents
        kept = extents if isinstance(stmt, Scan) else (*extents[: stmt.axis], *extents[stmt.axis + 1 :])
        yield "a known operation", stmt.op in ops.COMBINERS
        yield "an axis of the source", 0 <= stmt.axis < len(extents)
        yield f"a target of extents {kept}", target.extents == kept
        yield "a source of the target's type", stmt.source.element.dtype is target.element.dtype


def _expression_problems(root: Expr) -> Iterator[str]:
    for node in post_order(root, skip=_well_formed.__contains__):
        fields = (getattr(node, name) for name in type(node).__match_args__)  # type: ignore[attr-defined]
        if not isinstance(node, Var) and type(node)(*fields) is not node:
            yield f"`{brief(node)}` is not interned"
        elif not _is_well_typed(node):
            types = ", ".join(str(operand.dtype) for operand in node.operands)
            yield f"`{brief(node)}` cannot take ({types}) and give {node.dtype}"
        else:
            _well_formed.add(node)


def _is_well_typed(node: Expr) -> bool:
    if isinstance(node, Const):
        return type(node.value) is (float if node.dtype.is_float else bool if node.dtype is BOOL else int)
    if isinstance(node, Load):
        rank = 2 if node.buffer.space is Space.POINTER else len(node.buffer.shape)
        return len(node.indices) == rank and all(index.dtype.is_integer for index in node.indices)
    if not isinstance(node, Op):
        return True
    name, result, types = node.name, node.dtype, [arg.dtype for arg in node.args]
    if name in ("cast", "reinterpret"):
        return len(types) == 1 and (name == "cast" or types[0].bits == result.bits)
    if name in ops.COMPARISONS:
        return len(types) == 2 and types[0] is types[1] and result is BOOL
    if name == "isnan":
        return len(types) == 1 and types[0].is_float and result is BOOL
    if name == "select":
        return types == [BOOL, result, result]
    if name == "address":
        return len(types) == 1 and isinstance(node.args[0], Load) and result is INT64
    if name == "philox":
        return len(types) == 6 and result is UINT32
    if function := ops.function_of(name):
        return types == [result] * function.arity and result.is_float
    return types == [result] * (1 if name in ("neg", "abs", "not", "popcount", "clz") else 2)
