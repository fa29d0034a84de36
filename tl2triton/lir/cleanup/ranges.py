"""Puts each `tl.arange` where a person would: in the offsets made of it, at its one use, or before its first."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tl2triton.lir.cleanup.name_hints import GENERIC_AXES
from tl2triton.lir.nodes import Assign, Call, Lowered, Stmt, Symbol, Value, parts
from tl2triton.lir.rewrite import map_statements, map_values
from tl2triton.lir.visit import all_values, assigned, op_of, reads_in


def place_ranges(lowered: Lowered) -> Lowered:
    writes = Counter(assigned(lowered.body))
    ranges: dict[Value, Assign] = {
        stmt.target: stmt
        for stmt in lowered.body
        if isinstance(stmt, Assign) and op_of(stmt.value) == "arange" and writes[stmt.target] == 1
    }

    def written_out(_: Stmt, stmt: Stmt) -> list[Stmt]:
        match stmt:
            case Assign(_, Call("+", _, (start, Symbol() as steps)) as total) if steps in ranges:
                if not start.type.shape:
                    return [replace(stmt, value=replace(total, args=(start, ranges[steps].value)))]
        return [stmt]

    stmts = map_statements(lowered.body, written_out)
    uses = Counter[Value](part for value in all_values(stmts) for part in parts(value) if isinstance(part, Symbol))
    lone = {x for x, stmt in ranges.items() if uses[x] == 1 and stmt.target.hint in GENERIC_AXES}
    if lone:
        stmts = map_values(stmts, lambda _, x: ranges[x].value if isinstance(x, Symbol) and x in lone else x)
    body: list[Stmt] = []
    waiting = dict(ranges)
    for stmt in stmts:
        if not (isinstance(stmt, Assign) and stmt.target in ranges):
            reads = reads_in((stmt,)) if waiting else ()
            body += [replace(waiting.pop(symbol), loc=stmt.loc) for symbol in list(waiting) if symbol in reads]
            body.append(stmt)
    return replace(lowered, body=tuple(body))
