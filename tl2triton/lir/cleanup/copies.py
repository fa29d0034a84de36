"""Removes variables that only carry a value to the next statement, and conversions that every reader repeats."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tl2triton.ir.dtypes import INT64
from tl2triton.lir.nodes import Assign, Block, Lowered, Stmt, Symbol, Value, parts
from tl2triton.lir.ops import call
from tl2triton.lir.rewrite import map_statements, map_values
from tl2triton.lir.visit import assigned, is_widening, map_blocks, operands, reads_in, values_in, walk


def fold_copies(lowered: Lowered) -> Lowered:
    """`t = value; x = t` becomes `x = value` where nothing else reads `t`."""
    return replace(lowered, body=_folded(lowered.body, reads_in(lowered.body)))


def _folded(body: Block, reads: Counter[Symbol]) -> Block:
    out: list[Stmt] = []
    for stmt in body:
        last = out[-1] if out else None
        copied = stmt.value if isinstance(stmt, Assign) else None
        if isinstance(stmt, Assign) and isinstance(last, Assign) and copied is last.target and reads[last.target] == 1:
            out[-1] = replace(last, target=stmt.target)
        else:
            out.append(map_blocks(stmt, lambda block: _folded(block, reads)))
    return tuple(out)


def widen_once(lowered: Lowered) -> Lowered:
    """A variable that is only ever read as `x.to(tl.int64)` is converted where it is assigned."""
    stmts = list(walk(lowered.body))
    roots = [root for stmt in stmts for root in operands(stmt)]
    plain = {root for root in roots if isinstance(root, Symbol)}
    widened: Counter[Value] = Counter()
    for value in values_in(roots):
        for part in parts(value):
            if isinstance(part, Symbol):
                widened.update([part]) if _widens(value) else plain.add(part)
    writes = Counter([*lowered.params, *assigned(lowered.body)])
    once = (stmt.target for stmt in stmts if isinstance(stmt, Assign) and writes[stmt.target] == 1)
    wide: dict[Value, Symbol] = {
        x: replace(x, type=replace(x.type, dtype=INT64)) for x in once if widened[x] > 1 and x not in plain
    }

    def read(_: Value, value: Value) -> Value:
        return wide.get(parts(value)[0], value) if _widens(value) else value

    def assignment(_: Stmt, stmt: Stmt) -> list[Stmt]:
        if not (isinstance(stmt, Assign) and stmt.target in wide):
            return [stmt]
        target = wide[stmt.target]
        return [Assign(target, call("cast", target.type, stmt.value, INT64), loc=stmt.loc)]

    return replace(lowered, body=map_statements(map_values(lowered.body, read), assignment)) if wide else lowered


def _widens(value: Value) -> bool:
    return is_widening(value) and isinstance(parts(value)[0], Symbol)
