"""The report as text: the likely speed problems, each decision with its reason, and the source beside the Triton."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from tl2triton import syntax
from tl2triton.codegen.function import source_tag
from tl2triton.explain.report import PROBLEMS, Report, printable


def text(report: Report) -> str:
    return "".join(
        f"{printable(line).rstrip()}\n" for line in (*_opening(report), *_decisions(report), *_listing(report))
    )


def _opening(report: Report) -> Iterator[str]:
    yield from (report.title, report.variant, "", PROBLEMS)
    for number, problem in enumerate(report.problems, 1):
        place, margin = f"{source_tag(problem.loc)}: " if problem.loc else "", " " * len(f"  {number}. ")
        yield f"  {number}. {place}{problem.what}"
        if problem.loc:
            yield f"{margin}    {problem.loc.text}"
        yield f"{margin}change: {problem.change}"
    yield from (f"  {remark}" for remark in report.remarks())


def _decisions(report: Report) -> Iterator[str]:
    for heading, notes in report.sections():
        yield from ("", heading)
        width = max(len(note.subject) for note in notes)
        for note in notes:
            reason = f": {note.reason}" if note.reason else ""
            place = f" ({source_tag(note.loc)})" if note.loc else ""
            yield f"  {note.subject:{width}}  {note.decision}{reason}{place}"
            if note.loc and "scratch" in note.decision:
                yield f"  {'':{width}}    {note.loc.text}"


def _listing(report: Report) -> Iterator[str]:
    """The kernels, where each source line stands above the Triton that it became."""
    yield from ("", "Source and Triton")
    functions = (node for node in syntax.parse(report.module.source).body if isinstance(node, ast.FunctionDef))
    for node in functions:
        lines = report.lines[node.lineno - 1 : node.end_lineno]
        if any(line.tag for line in lines):
            yield from (f"  {line.text}" for line in lines)
            yield ""
