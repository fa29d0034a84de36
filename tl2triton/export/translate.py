"""Kernels as one standalone module, which serves every call that they do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tl2triton.codegen.standalone import module
from tl2triton.codegen.standalone.family import Entry
from tl2triton.export.configurations import Builds, Report
from tl2triton.hardware import device as hardware
from tl2triton.hardware.target import PORTABLE, Target
from tl2triton.ir import visit
from tl2triton.ir.stmt import For
from tl2triton.passes.context import Options
from tl2triton.runtime import settings, standalone
from tl2triton.runtime.kernel import Kernel


def translate(
    kernels: Sequence[Kernel], target: Any = None, names: Sequence[str] | None = None, fit: bool = False
) -> str:
    """A module with a function for each kernel, called like it. With `fit`, plans are compiled to see that they fit."""
    chosen = settings.named_target(target) or hardware.current_target()
    named = zip(kernels, names or [kernel.program.name for kernel in kernels], strict=True)
    return module.generate(
        [standalone.entry_of(kernel, name, chosen, standalone.readable_options(kernel), fit) for kernel, name in named]
    )


def translate_builds(
    builds: Sequence[Builds],
    target: Target,
    report: Report,
    backend: Any = None,
    fit: bool = False,
    doc: str | None = None,
    echo: bool = False,
) -> str:
    """As `translate`, from the functions that build the kernels, so that numbers keep their names."""

    def options_of(kernel: Kernel) -> Options:
        return replace(kernel.options, backend=backend) if backend else standalone.readable_options(kernel)

    entries = [one.entry(target, options_of, fit) for one in builds]
    for entry in entries:
        _report_costs(entry, target, report)
    return module.generate(entries, doc, echo, report)


def _report_costs(entry: Entry, target: Target, report: Report) -> None:
    programs = [configuration.forms.plain.program for configuration in entry.configurations]
    notes = [note for program in programs for note in program.notes]
    if scratch := next((note for note in notes if note.decision == "global scratch"), None):
        other = "--arch sm_90 --backend gluon" if target is PORTABLE else "--backend gluon"
        report(f"{entry.name} keeps {scratch.subject} in global memory, which is slow; {other} avoids that")
    for note in dict.fromkeys(note for note in notes if note.decision == standalone.UNFIT):
        report(f"{entry.name} {note.decision}: {note.reason}; try --arch sm_90 --backend gluon")
    if any(configuration.forms.needs_new_ptxas for configuration in entry.configurations):
        report(f"{entry.name} refuses sm_90 and later with Triton before 3.9, whose ptxas may miscompile it")
    for program in programs[:1]:
        loops = (stmt for kernel in program.source.kernels for stmt in visit.walk(kernel.body) if isinstance(stmt, For))
        asked = {loop.loc: loop.stages for loop in loops}
        for note in (note for note in program.notes if note.kind == "loop" and "not fit" in note.reason):
            stages = int("".join(filter(str.isdigit, note.decision)) or 1)
            if stages < asked.get(note.loc, 0):
                report(f"{note.loc}: the pipeline has {stages} of its {asked[note.loc]} stages, since {note.reason}")
