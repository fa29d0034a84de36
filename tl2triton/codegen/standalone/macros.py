"""Makes functions again of the statements that a macro, or any function of the author's, was inlined as."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tl2triton.codegen.names import Names
from tl2triton.codegen.standalone import sources, trees
from tl2triton.codegen.standalone.conditions import grouped
from tl2triton.errors import Location


@dataclass(eq=False)
class _Run:
    """Consecutive statements of one call of a macro."""

    block: list[ast.stmt]
    body: list[ast.stmt]
    loc: Location
    """A line of the macro. Its `caller` is the call."""
    inputs: list[str]
    outputs: list[str]

    @property
    def key(self) -> Any:
        rename = trees.numbering(dict.fromkeys([*self.inputs, *trees.assigned(self.body)]))
        return trees.block_shape(self.body, rename, None), tuple(map(rename, self.outputs))


def _chain(loc: Location | None) -> list[Location]:
    """From the outermost call to the line itself."""
    return [*_chain(loc.caller), loc] if loc else []


def _call_of(stmt: ast.stmt, depth: int) -> Location | None:
    """The call at this depth that a statement, and all inside it, came from."""
    chains = [_chain(trees.loc_of(inner)) for inner in trees.statements([stmt]) if trees.loc_of(inner)]
    calls = {chain[depth] if len(chain) > depth + 1 else None for chain in chains}
    has_return = any(isinstance(inner, ast.Return) for inner in trees.statements([stmt]))
    return calls.pop() if len(calls) == 1 and not has_return else None


def _reads(stmt: ast.stmt) -> list[str]:
    targets = () if isinstance(stmt, ast.AugAssign) else [*getattr(stmt, "targets", ()), getattr(stmt, "target", None)]
    written = {id(node) for target in targets if target for node in ast.walk(target)}
    return [node.id for node in trees.head(stmt) if isinstance(node, ast.Name) and id(node) not in written]


def _live_before(body: Sequence[ast.stmt], live: set[str]) -> set[str]:
    """The variables whose values may be read from here on, given those that may be after `body`."""
    for stmt in reversed(body):
        if isinstance(stmt, ast.If):
            live = _live_before(stmt.body, live) | _live_before(stmt.orelse, live)
        elif isinstance(stmt, ast.For | ast.While):
            live = live | (_live_before(stmt.body, set()) - set(trees.targets(stmt)))
        else:
            live = live - set(trees.targets(stmt))
        live = live | set(_reads(stmt))
    return live


def _surely_set(body: Sequence[ast.stmt]) -> set[str]:
    found: set[str] = set()
    for stmt in body:
        if isinstance(stmt, ast.If):
            found |= _surely_set(stmt.body) & _surely_set(stmt.orelse)
        elif not isinstance(stmt, ast.For):
            found.update(trees.targets(stmt))
    return found


def _runs(block: list[ast.stmt], depth: int, defined: set[str], live: set[str], own: set[str]) -> Iterator[_Run]:
    """`defined` are surely set before the block, `live` may be read after it, and `own` are all the variables."""
    after = list(itertools.accumulate(reversed(block), lambda later, x: _live_before([x], later), initial=live))[::-1]
    position = 0
    for call, group in itertools.groupby(list(block), lambda stmt: _call_of(stmt, depth)):
        body = list(group)
        if call:
            position += len(body)
            outputs = [name for name in trees.assigned(body) if name in after[position]]
            needed = _live_before(body, set(outputs)) & own
            read = (name for stmt in trees.statements(body) for name in (*_reads(stmt), *trees.targets(stmt)))
            # Where only some configurations set a variable, the others could not pass it.
            if needed <= defined:
                inside = next(_chain(trees.loc_of(x))[depth + 1] for x in trees.statements(body) if trees.loc_of(x))
                yield _Run(block, body, inside, [name for name in dict.fromkeys(read) if name in needed], outputs)
            defined = defined | _surely_set(body)
            continue
        for stmt in body:
            position += 1
            later = after[position] | (after[position - 1] if isinstance(stmt, ast.For | ast.While) else set())
            for inner in trees.blocks(stmt):
                yield from _runs(inner, depth, defined | set(trees.targets(stmt)), later, own)
            defined = defined | _surely_set([stmt])


def outlined(function: ast.FunctionDef, names: Names, known: dict[Any, ast.FunctionDef]) -> None:
    """Adds the functions to `known`. A call that became other code than its macro's usual stays inline."""
    depth = max(len(_chain(trees.loc_of(function))) - 1, 0)
    params = {arg.arg for arg in function.args.args}
    runs = _runs(function.body, depth, params, set(), params | set(trees.assigned(function.body)))
    for of_macro in grouped(runs, lambda run: (run.loc.file, sources.function_at(run.loc))):
        macro = sources.function_at(of_macro[0].loc)
        alike = max(grouped(of_macro, lambda run: run.key), key=lambda same: sum(_size(run.body) for run in same))
        if macro is None or (_size(alike[0].body) == 1 and len(alike) < len(of_macro)):
            continue
        key = macro, alike[0].key
        if key not in known:
            if any(other is macro for other, _ in known):
                continue
            made = _function(alike[0], names.fresh(_free_name(macro.name, function), jit=True))
            outlined(made, names, known)
            known[key] = made
        elif known[key].name in trees.names_in(function):
            continue
        for run in alike:
            start = run.block.index(run.body[0])
            run.block[start : start + len(run.body)] = [_call(run, known[key])]


def _size(body: Sequence[ast.stmt]) -> int:
    return sum(1 for _ in trees.statements(body))


def _free_name(name: str, caller: ast.FunctionDef) -> str:
    taken = trees.names_in(caller)
    return next(x for x in (name + "_" * count for count in itertools.count()) if x not in taken)


def _function(run: _Run, name: str) -> ast.FunctionDef:
    function = trees.filled(f"@triton.jit\ndef {name}({', '.join(run.inputs)}): pass")
    function.body = [*run.body, *[trees.filled(f"return {', '.join(run.outputs)}")] * bool(run.outputs)]
    return trees.located_at(function, sources.definition_of(run.loc))


def _call(run: _Run, function: ast.FunctionDef) -> ast.stmt:
    call = f"{function.name}({', '.join(run.inputs)})"
    stmt = trees.filled(f"{', '.join(run.outputs)} = {call}") if run.outputs else ast.Expr(trees.filled(call))
    return trees.located_at(stmt, run.loc.caller)
