"""Puts the author's comments and docstrings, and if asked each source line, beside the code that they became."""

from __future__ import annotations

import ast
import textwrap
from typing import Any

from tl2triton.codegen.function import source_tag
from tl2triton.codegen.printer import Comment
from tl2triton.codegen.standalone import sources, trees
from tl2triton.codegen.wrap import INDENT, WIDTH


def docstring(text: str | None, depth: int = 1) -> list[ast.stmt]:
    if not text:
        return []
    indent = INDENT * depth
    return [ast.Expr(ast.Constant(textwrap.indent(text, indent).lstrip() + f"\n{indent}" * ("\n" in text)))]


def comment(text: str, depth: int = 1) -> list[Any]:
    return [Comment(line, None) for line in textwrap.wrap(text, max(WIDTH - len(INDENT) * depth - 2, 40))]  # type: ignore[call-arg,arg-type]


def annotate(function: ast.FunctionDef, echo: bool) -> None:
    """A comment whose own statement left no code goes with the next one that did."""
    locs = [loc for stmt in trees.statements(function.body) if (loc := trees.loc_of(stmt))]
    start = trees.loc_of(function)
    lines = {(loc.file, loc.line) for loc in locs}
    done: set[tuple[str, int]] = set()

    def annotated(body: list[ast.stmt], depth: int, tag: str | None) -> None:
        stmts, body[:] = list(body), []
        for stmt in stmts:
            loc = trees.loc_of(stmt)
            if loc and (loc.file, loc.line) not in done:
                done.add((loc.file, loc.line))
                earlier = [line for file, line in lines if file == loc.file and line < loc.line]
                first = [start.line - 1] if start and start.file == loc.file and start.line <= loc.line else []
                for text in sources.comments_of(loc, max(earlier + first, default=0)):
                    body += comment(text, depth)
            if loc and echo and source_tag(loc) != tag and not trees.is_static(stmt):
                tag = source_tag(loc)
                body.append(Comment(f"{tag}  {loc.text.strip()}", loc))  # type: ignore[call-arg,arg-type]
            body.append(stmt)
            for block in trees.blocks(stmt):
                annotated(block, depth + 1, tag)

    annotated(function.body, 1, None)
