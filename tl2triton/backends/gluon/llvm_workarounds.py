"""Keeps MLIR and LLVM from rewriting a thread's program in ways that harm it. Nothing here becomes an instruction."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from tl2triton.backends.gluon import ptx, ssa
from tl2triton.ir import build
from tl2triton.ir.dtypes import BOOL, FLOAT32, INT32
from tl2triton.ir.expr import Expr, Op, Var

_FEWEST, _AT_ONCE, _MANY_TESTS = 16, 32, 4
_SHORT_LOOP = 100
"""In statements, and well over what LLVM would copy."""


def mark_ends(body: ssa.Block) -> ssa.Block:
    """MLIR merges blocks that differ only in their constants, and LLVM aborts on an immediate that is then none."""

    def marked(block: ssa.Block, part: str) -> ssa.Block:
        has_immediates = any(isinstance(x, ssa.Instruction) and x.assembly.immediates for x in ssa.walk(block))
        return (*block, ssa.Instruction(ptx.end_of(part), loc=block[-1].loc)) if has_immediates else block

    def change(node: ssa.Node) -> ssa.Node:
        node = ssa.map_blocks(node, mark_ends)
        if isinstance(node, ssa.Branch) and node.body and node.orelse:
            return replace(node, body=marked(node.body, "if"), orelse=marked(node.orelse, "else"))
        return replace(node, body=marked(node.body, "loop")) if isinstance(node, ssa.Repeat) else node

    return tuple(map(change, body))


def keep_loops_whole(body: ssa.Block) -> ssa.Block:
    """LLVM would copy a short loop for each value of an invariant condition, and so part the lanes of its shuffles."""

    def change(node: ssa.Node) -> ssa.Node:
        node = ssa.map_blocks(node, keep_loops_whole)
        if not isinstance(node, ssa.Repeat) or len(inner := list(ssa.walk(node.body))) > _SHORT_LOOP:
            return node
        lines = (line for x in inner if isinstance(x, ssa.Instruction) for line in x.assembly.lines)
        return _Hider(node).inside(node) if any(".sync" in line for line in lines) else node

    return tuple(map(change, body))


class _Hider:
    """Makes each invariant condition of a loop opaque, just before its use."""

    def __init__(self, loop: ssa.Repeat) -> None:
        self.changing: set[Var | None] = set()
        for node in ssa.walk((loop,)):
            self.changing.update(getattr(node, "results", ()), (join.var for join in getattr(node, "joins", ())))
            if isinstance(node, ssa.Repeat):
                self.changing.add(node.index)
            elif isinstance(node, ssa.Define) and not self.changing.isdisjoint(node.value.variables):
                self.changing.add(node.var)

    def inside(self, node: ssa.Branch | ssa.Repeat) -> ssa.Node:
        if isinstance(node, ssa.Repeat):
            body, seconds = self.block(node.body, [join.second for join in node.joins])
            return replace(
                node, body=body, joins=tuple(replace(x, second=y) for x, y in zip(node.joins, seconds, strict=True))
            )
        body, firsts = self.block(node.body, [join.first for join in node.joins])
        orelse, seconds = self.block(node.orelse, [join.second for join in node.joins])
        joins = tuple(map(ssa.Join, (join.var for join in node.joins), firsts, seconds))
        return replace(node, body=body, orelse=orelse, joins=joins)

    def block(self, body: ssa.Block, results: list[Expr]) -> tuple[ssa.Block, list[Expr]]:
        out: list[ssa.Node] = []
        done: dict[Expr, Expr] = {}

        def hidden(value: Expr) -> Expr:
            if value not in done:
                if value.dtype is BOOL and value.variables and self.changing.isdisjoint(value.variables):
                    done[value] = test = Var("test", BOOL)
                    out.append(ssa.Instruction(ptx.OPAQUE, (value,), (test,), acts=False))
                else:
                    operands = tuple(map(hidden, value.operands))
                    done[value] = value if operands == value.operands else build.rebuild(value, operands)
            return done[value]

        for node in body:
            if isinstance(node, ssa.Branch | ssa.Repeat):
                node = self.inside(node)
            elif isinstance(node, ssa.Define):
                node = replace(node, value=hidden(node.value))
            else:  # LLVM does not see the predicate of an instruction.
                (node,) = ssa.map_values((node,), lambda value: value if value.dtype is BOOL else hidden(value))
            out.append(node)
        results = list(map(hidden, results))
        return tuple(out), results


def pin_updates(body: ssa.Block, results: Collection[Expr] = ()) -> ssa.Block:
    """LLVM would sink a block's `results` past its later branches, where the operands of all are live at once."""
    return tuple(_pinned(body, results))


def _counts(body: ssa.Block, results: Collection[Expr]) -> dict[ssa.Node, list[Expr]]:
    """For a branch or a loop, the `results` that have counted many tests by then. Each would hold a predicate."""
    tests, place = dict[Expr, int](), dict[Expr, int]()

    def counted(value: Expr) -> int:
        if isinstance(value, Op) and value.dtype is INT32 and value.name in ("add", "cast"):
            return 1 if value.args[0].dtype is BOOL else min(sum(map(counted, value.args)), _MANY_TESTS)
        return tests.get(value, 0)

    for position, node in enumerate(body):
        if isinstance(node, ssa.Define):
            tests[node.var], place[node.var] = counted(node.value), position
        joined = (join.var for join in getattr(node, "joins", ()))
        place |= dict.fromkeys((*getattr(node, "results", ()), *joined), position)
    found: dict[ssa.Node, list[Expr]] = {}
    for count in (value for value in results if counted(value) == _MANY_TESTS):
        later = body[max(place.get(var, -1) for var in count.variables) + 1 :]
        if fork := next((node for node in later if ssa.blocks(node)), None):
            found.setdefault(fork, []).append(count)
    return found


def _pinned(body: ssa.Block, results: Collection[Expr]) -> Iterator[ssa.Node]:
    updated: list[Var] = []
    counts = _counts(body, results)
    for node in body:
        if ready := counts.get(node):
            yield ssa.Instruction(ptx.computed(len(ready), INT32), tuple(ready), loc=node.loc)
        if isinstance(node, ssa.Define) and node.var in results and node.var.dtype is FLOAT32:
            updated.append(node.var)
        elif isinstance(node, ssa.Branch | ssa.Repeat):
            if len(updated) >= _FEWEST:
                parts = (tuple(updated[n : n + _AT_ONCE]) for n in range(0, len(updated), _AT_ONCE))
                yield from (ssa.Instruction(ptx.computed(len(part)), part, loc=node.loc) for part in parts)
                updated = []
            firsts, seconds = (
                dict.fromkeys(getattr(join, side) for join in node.joins) for side in ("first", "second")
            )
            if isinstance(node, ssa.Branch):
                node = replace(node, body=pin_updates(node.body, firsts), orelse=pin_updates(node.orelse, seconds))
            else:
                node = replace(node, body=pin_updates(node.body, seconds))
        yield node
