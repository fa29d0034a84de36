"""Keeps two of Triton's rewrites away from reductions that they would get wrong."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from tl2triton.ir.dtypes import FLOAT32
from tl2triton.lir.definitions import Definitions
from tl2triton.lir.nodes import (
    Assign,
    Block,
    Call,
    Combiner,
    Do,
    Expand,
    Literal,
    Loop,
    Lowered,
    LoweredKernel,
    Stmt,
    Symbol,
    Value,
    parts,
)
from tl2triton.lir.ops import Trait, call
from tl2triton.lir.rewrite import map_statements, map_values
from tl2triton.lir.visit import (
    assigned,
    has_trait,
    op_of,
    operands,
    reads_in,
    symbols_in,
    values_in,
    walk,
    with_parts,
)

_WARP = 32
_UPDATES = {"reduce_add": "+", "reduce_max": "maximum", "reduce_min": "minimum"}
_HAVE_IDENTITIES = ("+", "-", "*", "/", "maximum", "minimum")


def keep_sums_of_products(lowered: Lowered) -> Lowered:
    """Triton takes a sum of `a[:, :, None] * b[None, :, :]` for a matmul in tf32, along any axis (#9609, #10574)."""
    body = lowered.body
    sums = [
        (node, stmt)
        for node, stmt in _reductions(body)
        if node.op == "reduce_add" and node.type.dtype is FLOAT32 and len(node.type.shape) >= 2
    ]
    definitions = Definitions(body if sums else ())

    def lacks(factor: Value, stmt: Stmt, axis: int) -> bool:
        origins = _origins(factor, stmt, definitions)
        return any(isinstance(origin, Expand) and origin.kept[axis : axis + 1] == (False,) for origin, _ in origins)

    def is_outer_product(value: Value, stmt: Stmt) -> bool:
        factors = parts(value) if op_of(value) == "*" else ()
        return all(any(lacks(factor, stmt, axis) for factor in factors) for axis in (0, 2))

    wrong = (
        node for node, stmt in sums if any(is_outer_product(*x) for x in _origins(node.args[0], stmt, definitions))
    )
    return replace(lowered, body=_with_opaque_operands(body, set(map(id, wrong))))


def keep_reductions_in_loops(lowered: Lowered) -> Lowered:
    """Triton moves the reduction of a loaded tile's rows out of its loop, if one operation makes a carried value of it.

    That is right, and is left to happen, for a plain total that nothing else in the loop reads and that is read once
    after it. Triton checks none of this (#11305, #11631, #11682, #11836). It can also mix up the rows, where there
    are more of them than threads (#11186).
    """
    body, threads = lowered.body, _WARP * (lowered.num_warps if isinstance(lowered, LoweredKernel) else 1)
    loops = {stmt: loop for loop in walk(body) if isinstance(loop, Loop) for stmt in walk(loop.body)}
    of_rows = [
        (node, stmt)
        for node, stmt in _reductions(body)
        if stmt in loops and node.type.shape and node.args[1] == Literal(len(node.type.shape))
    ]
    definitions = Definitions(body if of_rows else ())
    carried = _carried(definitions)
    wrong: set[int] = set()
    totals: dict[Stmt, list[Symbol]] = {}
    for node, stmt in of_rows:
        origins = _origins(node.args[0], stmt, definitions, loops) if stmt in carried else ()
        if not any(has_trait(x, Trait.LOADS) and x.type.dtype is node.type.dtype for x, _ in origins):
            continue
        total = _total(node, stmt, loops[stmt], definitions)
        if total is None or math.prod(node.type.shape) > threads:
            wrong.add(id(node))
        elif not _is_only_stored(total, definitions):
            totals.setdefault(loops[stmt], []).append(total)

    def read_once(old: Stmt, new: Stmt) -> list[Stmt]:
        return [new, *(Assign(x, call("opaque", x.type, x), loc=new.loc) for x in totals.get(old, ()))]

    return replace(lowered, body=_with_opaque_operands(map_statements(body, read_once) if totals else body, wrong))


def _reductions(body: Block) -> Iterator[tuple[Call, Stmt]]:
    """The reductions of floats that combine by one operation."""
    for stmt in walk(body):
        for node in values_in(operands(stmt)):
            by_one = op_of(node) in _UPDATES or (op_of(node) == "reduce" and Combiner("combine_mul") in parts(node))
            if isinstance(node, Call) and by_one and node.type.dtype.is_float:
                yield node, stmt


def _with_opaque_operands(body: Block, reductions: Collection[int]) -> Block:
    def change(old: Value, new: Value) -> Value:
        if id(old) not in reductions:
            return new
        tile, *rest = parts(new)
        return with_parts(new, [call("opaque", tile.type, tile), *rest])

    return map_values(body, change) if reductions else body


def _origins(
    value: Value, stmt: Stmt, definitions: Definitions, loops: Mapping[Stmt, Loop] | None = None
) -> Iterator[tuple[Value, Stmt]]:
    """What a value may turn out to be, once Triton has folded variables, rearrangements and identities away.

    Given the loop round each statement, a variable that this statement's loop carries is not taken for its first value.
    """
    pending, seen, loop = [(value, stmt)], set[Assign | Symbol](), loops and loops[stmt]
    while pending:
        value, stmt = pending.pop()
        yield value, stmt
        if isinstance(value, Symbol):
            only = definitions.only(stmt, value)
            if (only or value) not in seen:
                seen.add(only or value)
                sources = [only] if only else definitions.assignments[value]
                inside = [source for source in sources if loops and loops.get(source) is loop]
                pending += ((source.value, source) for source in inside or sources)
        elif isinstance(value, Call) and (has_trait(value, Trait.RECASTS) or value.op == "permute"):
            pending.append((value.args[0], stmt))
        elif isinstance(value, Call) and value.op == "where" and not value.args[0].type.shape:
            pending += ((arm, stmt) for arm in value.args[1:])
        elif isinstance(value, Call) and value.op in _HAVE_IDENTITIES:
            pairs = value.args, value.args[::-1]
            pending += ((kept, stmt) for kept, other in pairs if _may_be_identity(other, stmt, definitions))


def _may_be_identity(value: Value, stmt: Stmt, definitions: Definitions) -> bool:
    if isinstance(value, Symbol) and (source := definitions.only(stmt, value)):
        value = source.value
    if isinstance(value, Literal):
        return value.value in (0, 1, math.inf, -math.inf)
    return has_trait(value, Trait.FILLS)


def _carried(definitions: Definitions) -> set[Stmt]:
    """The assignments whose values go into one that leaves a loop's iteration or a branch."""
    merged = (symbol for symbol in definitions.assignments if definitions.readers.get(symbol))
    pending = [stmt for symbol in merged for stmt in definitions.assignments[symbol]]
    found: set[Stmt] = set()
    while pending:
        stmt = pending.pop()
        if stmt not in found:
            found.add(stmt)
            pending += filter(None, (definitions.only(stmt, symbol) for symbol in symbols_in([stmt.value])))
    return found


def _total(reduction: Call, stmt: Stmt, loop: Loop, definitions: Definitions) -> Symbol | None:
    """The variable that gathers a reduction by the same operation, if the loop does nothing else with either."""
    result: Value = reduction
    if isinstance(stmt, Assign) and stmt.value is reduction and stmt in loop.body:
        if len(definitions.readers[stmt]) != 1 or definitions.readers[stmt.target]:
            return None
        result, stmt = stmt.target, definitions.readers[stmt][0]
    if not (isinstance(stmt, Assign) and stmt in loop.body and op_of(stmt.value) == _UPDATES.get(reduction.op)):
        return None
    total = stmt.target
    alone = reads_in(loop.body)[total] == assigned(loop.body).count(total) == 1
    return total if alone and parts(stmt.value) in ((total, result), (result, total)) else None


def _is_only_stored(total: Symbol, definitions: Definitions) -> bool:
    """Whether a total is read just once besides its update, by a statement that gives it no other name."""
    _, *later = definitions.readers[total]
    uses = [part for stmt in later for node in values_in(operands(stmt)) for part in parts(node) if part is total]
    return len(uses) == 1 and all(isinstance(stmt, Do) for stmt in later)
