"""Drops the schedule, for a back end that leaves it to Triton, and tells `explain()` what was dropped."""

from __future__ import annotations

from collections.abc import Iterator

from tl2triton.ir import visit
from tl2triton.ir.program import BufferLayout, Kernel
from tl2triton.ir.schedule import (
    AsyncWait,
    Commit,
    Copy,
    Directive,
    Prefetch,
    ProxyFence,
    SetOccupancy,
    SetRegisters,
    scheduling_of,
    unscheduled_kernel,
)
from tl2triton.ir.stmt import Stmt
from tl2triton.passes.context import Context

_REGISTERS = "Triton allocates registers itself"
_COPIES = "a copy is complete before the next statement uses it"
_PRODUCTS = "a product is complete before the next statement uses it"
_UNITS = {"threads": "a copy without TMA", "cp_async": "a copy by cp.async", "tma": "a copy by TMA"}
_FIELDS = {
    "pipeline": ("order, stage and group", "Triton lays out the pipeline"),
    "policy": ("policy={}", "Triton divides a product among warps"),
    "instruction": ("a product by {}", "Triton chooses the instructions of a product"),
    "pending": ("wg_wait", _PRODUCTS),
    "bytes": ("a barrier's count of bytes", _COPIES),
    "after": ("an arrival that follows an asynchronous operation", "that is complete by then"),
    "mask": ("a mask of lanes", "the lanes that reach the statement take part"),
}
"""For each scheduling field of a statement, the subject and the reason of its note."""

Dropped = tuple[str, str, str]
"""The subject, the decision and the reason of a note."""


def strip_schedule(kernel: Kernel, context: Context) -> Kernel:
    """Afterwards there is nothing of `ir.schedule`."""
    for layout in kernel.layouts:
        context.note("annotation", *_of_layout(layout), layout.loc)
    for stmt in visit.walk(kernel.body):
        for dropped in _of_statement(stmt):
            context.note("annotation", *dropped, stmt.loc)
    return unscheduled_kernel(kernel)


def _of_layout(layout: BufferLayout) -> Dropped:
    if layout.thread is not None:
        return layout.buffer.name, "its layout names each element's thread", "Triton places the registers"
    return layout.buffer.name, "its layout leaves the machine code as it is", "Triton swizzles banks itself"


def _of_statement(stmt: Stmt) -> Iterator[Dropped]:
    if isinstance(stmt, Directive):
        yield f"T.{stmt.spelling}", "ignored", _reason(stmt)
    elif isinstance(stmt, Copy):
        yield _UNITS[stmt.unit], "ignored", "the plan chooses the form of each access"
    for name, value in scheduling_of(stmt).items():
        subject, reason = _FIELDS[name]
        yield subject.format(value), "ignored", reason


def _reason(directive: Directive) -> str:
    if isinstance(directive, SetRegisters | SetOccupancy):
        return _REGISTERS
    if isinstance(directive, Prefetch):
        return "Triton has no prefetch"
    if isinstance(directive, ProxyFence):
        return _PRODUCTS if directive.writes == "registers" else _COPIES
    return _PRODUCTS if isinstance(directive, Commit | AsyncWait) and directive.queue == "wgmma" else _COPIES
