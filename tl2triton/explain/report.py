"""What a report says: likely speed problems, each decision, and the source line of each generated line."""

from __future__ import annotations

import ast
import contextlib
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tl2triton import syntax
from tl2triton.codegen.function import source_tag
from tl2triton.codegen.module import Module
from tl2triton.errors import Location
from tl2triton.explain.advice import likely_problems
from tl2triton.explain.problems import Problem
from tl2triton.hardware.target import PORTABLE
from tl2triton.ir.program import Note, Program
from tl2triton.lir.nodes import LoweredProgram, Stmt
from tl2triton.lir.visit import walk
from tl2triton.passes.context import Facts
from tl2triton.toolchain.resources import MachineCode

PROBLEMS = "Likely speed problems"

_HEADINGS = {
    "backend": "Back end",
    "launch": "Launch",
    "buffer": "Buffers",
    "loop": "Loops",
    "access": "Global accesses",
    "annotation": "Annotations",
}


@dataclass(frozen=True)
class Line:
    """A line of the generated module. `tag` names the source line that it came from."""

    number: int
    text: str
    tag: str | None


@dataclass(frozen=True)
class Report:
    lowered: LoweredProgram
    module: Module
    facts: Facts
    code: tuple[MachineCode, ...] = ()
    """For each kernel, if the variant has been compiled."""

    @property
    def title(self) -> str:
        return f"{self.lowered.source.name} for {self.facts.target.name}"

    @property
    def variant(self) -> str:
        """The calls that this code serves."""
        facts = self.facts
        unusual = [f"{name} is empty or not aligned to 16 bytes" for name in sorted(facts.unaligned)]
        unusual += [f"{name} is no multiple of 16" for name in sorted(facts.ragged)]
        unusual += ["offsets may pass 2**31"] * facts.wide + ["arguments overlap"] * facts.overlapping
        unusual += ["the grid is large"] * facts.large_grid
        return f"The variant for calls where {'; '.join(unusual)}." if unusual else "The variant for aligned calls."

    @cached_property
    def problems(self) -> list[Problem]:
        return likely_problems(self.lowered, self.facts, self.code)

    def remarks(self) -> Iterator[str]:
        """What follows the problems."""
        if not self.problems:
            yield "None found."
        if self.facts.target is PORTABLE:
            yield "This is the portable code. A GPU may get other code: name one as the target, such as sm_90."
        elif not self.code:
            yield "The code is not compiled yet, so spills and fallbacks are unknown: call build() first."

    def sections(self) -> Iterator[tuple[str, list[Note]]]:
        for kind, heading in _HEADINGS.items():
            notes = [note for note in self.lowered.notes if note.kind == kind]
            if notes:
                yield heading, sorted(notes, key=lambda note: note.loc.line if note.loc else 0)

    @cached_property
    def locations(self) -> dict[str, Location]:
        """Every source line that a statement or a decision names, by its tag."""
        stmts = (stmt for kernel in self.lowered.kernels for stmt in walk(kernel.body))
        found: dict[str, Location] = {}
        placed: tuple[Program | Stmt | Note | Problem, ...] = (
            self.lowered.source,
            *stmts,
            *self.lowered.notes,
            *self.problems,
        )
        for loc in (item.loc for item in placed):
            while loc and found.setdefault(source_tag(loc), loc) is loc:
                loc = loc.caller
        return found

    @cached_property
    def lines(self) -> list[Line]:
        tags = {number: source_tag(loc) for number, loc in self.module.origins.items()}
        texts = self.module.source.rstrip("\n").split("\n")
        return [Line(number, text, tags.get(number)) for number, text in enumerate(texts, 1)]

    def sources(self) -> Iterator[tuple[str, list[Location]]]:
        """For each of the user's files, the lines of the functions that the program is made of."""
        files: dict[str, list[Location]] = {}
        for loc in self.locations.values():
            files.setdefault(loc.file, []).append(loc)
        for file, named in files.items():
            text = [line.rstrip() for line in linecache.getlines(file)]
            if any(loc.line > len(text) or text[loc.line - 1].strip() != loc.text for loc in named):
                yield file, sorted(named, key=lambda loc: loc.line)
            else:
                numbers = _function_lines(text, {loc.line for loc in named})
                yield file, [Location(file, number, text[number - 1]) for number in sorted(numbers)]


def _function_lines(text: list[str], named: set[int]) -> set[int]:
    """The lines of the innermost function around each named line."""
    spans: list[range] = []
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(syntax.parse("\n".join(text))):
            if isinstance(node, ast.FunctionDef):
                first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
                spans.append(range(first, (node.end_lineno or first) + 1))
    return named.union(*(min((span for span in spans if line in span), key=len, default=()) for line in named))


def printable(text: str) -> str:
    """Text with no character that a terminal would act on."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text.expandtabs(4))
