"""The report as one self-contained page. Whatever comes from the user's program passes through `_text`."""

from __future__ import annotations

import base64
import hashlib
import html
import os
from collections.abc import Iterator

from tl2triton.codegen.function import source_tag
from tl2triton.explain.blocks import block_order, drawn_grid, picture
from tl2triton.explain.problems import Problem
from tl2triton.explain.report import PROBLEMS, Report, printable
from tl2triton.ir import build
from tl2triton.ir.printer import show
from tl2triton.ir.program import Kernel, Note

_STYLE = """
:root { color-scheme: light dark; --faint: #8884; --dim: #777; --lit: #f5c54255; }
body { font: 15px/1.45 system-ui, sans-serif; margin: 1.5rem; }
h1 { font-size: 1.4rem; margin: 0; }
h2 { font-size: 1.05rem; margin: 1.2rem 0 0.4rem; }
p, figcaption { color: var(--dim); margin: 0.3rem 0; }
code, .pane { font: 12.5px/1.5 ui-monospace, "DejaVu Sans Mono", monospace; }
.panes { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(28rem, 100%), 1fr)); gap: 0 1rem; }
.panes > section { min-width: 0; }
.pane { position: relative; height: min(65vh, 42rem); overflow: auto; border: 1px solid var(--faint); }
.line { white-space: pre; width: max-content; min-width: 100%; }
.line::before { content: attr(data-number); display: inline-block; width: 4ch; margin-right: 2ch;
  text-align: right; color: var(--dim); }
.file { padding: 0.2rem 1ch; background: var(--faint); }
.comment { color: var(--dim); }
[data-link] { cursor: pointer; }
.line[data-link]::before { color: #2a7ae2; }
.hover { background: var(--faint); }
.chosen { background: var(--lit); }
table { border-collapse: collapse; width: 100%; table-layout: fixed; }
td { border-top: 1px solid var(--faint); padding: 0.25rem 0.6rem; vertical-align: top; overflow-wrap: anywhere; }
td:first-child { width: 12%; }
td:nth-child(2) { width: 22%; }
.costly td:nth-child(2) { color: #d9480f; font-weight: 600; }
ol { margin: 0; }
li { padding: 0.2rem; }
figure { margin: 0; }
svg { max-width: 100%; height: auto; }
"""

_SCRIPT = """
function mark(event, name) {
  const link = event.target.closest("[data-link]")?.dataset.link;
  for (const node of document.querySelectorAll("[data-link]")) node.classList.toggle(name, node.dataset.link === link);
}
function choose(event) {
  mark(event, "chosen");
  for (const pane of document.querySelectorAll(".pane")) {
    const line = pane.querySelector(".chosen");
    if (!line || pane.contains(event.target)) continue;
    pane.scrollTop = line.offsetTop - pane.clientHeight / 3;
    pane.scrollIntoView({block: "nearest"});
  }
}
addEventListener("mouseover", event => mark(event, "hover"));
addEventListener("click", choose);
addEventListener("keydown", event => event.key === "Enter" && choose(event));
"""


def _text(text: str) -> str:
    return html.escape(printable(text))


def _digest(code: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"


def page(report: Report) -> str:
    return "\n".join(_Page(report).parts()) + "\n"


class _Page:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._links = {tag: number for number, tag in enumerate(report.locations)}

    def parts(self) -> Iterator[str]:
        report = self._report
        policy = f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}"
        yield '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">'
        yield f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
        yield f"<title>{_text(report.title)}</title>\n<style>{_STYLE}</style>\n<h1>{_text(report.title)}</h1>"
        yield f"<p>{_text(report.variant)} Click a line or a decision to see what belongs to it.</p>"
        yield from (f"<h2>{PROBLEMS}</h2><ol>", *map(self._problem, report.problems), "</ol>")
        yield from (f"<p>{_text(remark)}</p>" for remark in report.remarks())
        yield '<div class="panes"><section><h2>TileLang</h2><div class="pane">'
        yield from self._source()
        yield '</div></section><section><h2>Triton</h2><div class="pane">'
        yield from (self._line(line.number, line.text, line.tag) for line in report.lines)
        yield "</div></section></div>"
        for heading, notes in report.sections():
            yield from (f"<h2>{heading}</h2><table>", *map(self._row, notes), "</table>")
        for kernel in report.lowered.kernels:
            if kernel.source.swizzle:
                yield self._blocks(kernel.source)
        yield f"<script>{_SCRIPT}</script>\n</html>"

    def _source(self) -> Iterator[str]:
        for file, lines in self._report.sources():
            yield f'<div class="file">{_text(os.path.basename(file))}</div>'
            margin = min(len(loc.text) - len(loc.text.lstrip()) for loc in lines if loc.text.strip() or len(lines) == 1)
            yield from (self._line(loc.line, loc.text[margin:], source_tag(loc)) for loc in lines)

    def _link(self, tag: str | None) -> str:
        return f' data-link="{self._links[tag]}" tabindex="0"' if tag in self._links else ""

    def _line(self, number: int, text: str, tag: str | None) -> str:
        kind = "line comment" if text.lstrip().startswith("#") else "line"
        return f'<div class="{kind}" data-number="{number}"{self._link(tag)}>{_text(text)}</div>'

    def _problem(self, problem: Problem) -> str:
        tag = source_tag(problem.loc) if problem.loc else None
        place = f"{tag}  {problem.loc.text}" if problem.loc else ""
        return (
            f'<li{self._link(tag)}><b>{_text(problem.what)}</b><br><code class="comment">{_text(place)}</code>'
            f"<br>Change: {_text(problem.change)}</li>"
        )

    def _row(self, note: Note) -> str:
        tag = source_tag(note.loc) if note.loc else None
        place = f"{tag}  {note.loc.text}" if note.loc else ""
        kind = ' class="costly"' if "scratch" in note.decision else ""
        return (
            f"<tr{kind}{self._link(tag)}><td><code>{_text(note.subject)}</code></td><td>{_text(note.decision)}</td>"
            f'<td>{_text(note.reason)}</td><td><code class="comment">{_text(place)}</code></td></tr>'
        )

    def _blocks(self, kernel: Kernel) -> str:
        columns, rows = drawn_grid(kernel)
        order = block_order(self._report.lowered.source, kernel, columns, rows)
        caption = f"{kernel.blocks[0].name} runs across and {kernel.blocks[1].name} down. The dot is the first block."
        if [build.as_int(extent) for extent in kernel.grid[:2]] != [columns, rows]:
            caption += f" Drawn for {columns} x {rows} blocks; the grid is {' x '.join(map(show, kernel.grid[:2]))}."
        return (
            f"<h2>Block order of {_text(kernel.name)}</h2>"
            f"<figure>{picture(order, columns, rows)}<figcaption>{_text(caption)}</figcaption></figure>"
        )
