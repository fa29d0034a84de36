"""The speed problems that the compiler's own decisions show."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tl2triton.backends.gluon.refusal import serves
from tl2triton.explain.problems import Problem, Subject
from tl2triton.hardware.target import PORTABLE
from tl2triton.ir import visit
from tl2triton.ir.expr import Space
from tl2triton.ir.program import Note
from tl2triton.ir.stmt import For, Store
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.serialize.skeleton import has_events

_FIT = "use smaller tiles"
_ONE_BY_ONE = "index it by the loop's own variables, as its other uses do"
_COSTLY = {
    "switched at run time": (
        6,
        "the warp roles take turns, switched at run time",
        "give the roles loops of the same length, and let them meet only at barriers",
    ),
    "shuffles": (
        6,
        "a tensor core's instruction is imitated with shuffles",
        "align its rows of shared memory to 16 bytes, and use a GPU that has it",
    ),
    "written with atomics": (
        3,
        "{} is written with atomics",
        "write both halves of each byte in one T.Parallel or copy",
    ),
    "do not run side by side": (
        1.6,
        "the warp roles run in turn",
        "remove that cause, or write one T.Pipelined loop and leave the roles to the compiler",
    ),
    "fell back to a simpler plan": (1.5, "the first plan was given up for a simpler one", _FIT),
    "shared memory, not registers": (1.2, "the fragment {} is kept in shared memory", _ONE_BY_ONE),
    "a column of shared memory for each thread": (
        1.3,
        "the local array {} is kept in shared memory",
        "index it by constants, or by the variables of T.unroll loops",
    ),
    "kept in device memory": (4, "{} is kept in global memory", "give it a constant shape"),
}
"""By a note's decision: the cost, the problem, and the change."""

_UNPIPELINED = {
    "it may write memory that it later reads": "move the stores out of the loop, or to a tensor that it never reads",
    "its loads stand in a branch, where Triton does not run them ahead": "move the copies out of the branch",
    "more stages do not fit in shared memory": _FIT,
    "a faster plan did not fit": _FIT,
    "as written": "ask for two stages or more, in T.Pipelined(num_stages=...) and in the options",
}
"""By the tile back end's reason: the change."""


def of_notes(notes: Sequence[Note], subjects: Sequence[Subject]) -> Iterator[Problem]:
    target = subjects[0].target
    declined = [note for note in notes if note.kind == "backend" and "Gluon back end declined" in note.reason]
    gluon = "remove what made the Gluon back end decline" if declined else 'use backend="auto"'
    if not serves(target):
        gluon = "run on NVIDIA's sm_80 or later, where Gluon keeps it on the chip"
    for note in notes:
        if note.decision == "global scratch":
            what = f"{note.subject} is kept in global scratch: {note.reason}"
            yield Problem(8, what, f"index it by the variables of its T.Parallel loop, or {gluon}", note.loc)
        elif note in declined:
            yield Problem(2, f"whole tiles are the second choice here: {note.reason}", "remove that cause", note.loc)
        elif note.decision in _COSTLY:
            cost, what, change = _COSTLY[note.decision]
            yield Problem(cost, f"{what.format(note.subject)}: {note.reason}", change, note.loc)
        elif (note.subject, note.decision) == ("barriers", "dropped") and _are_forced_in_turn(note, notes):
            change = 'use backend="auto"' if serves(target) and target.has_wgmma else "write one T.Pipelined loop"
            yield Problem(1.3, "the warp roles run in turn, and not side by side", change, note.loc)


def _are_forced_in_turn(dropped: Note, notes: Sequence[Note]) -> bool:
    """Not where the planner was free, and chose whole tiles."""
    return "take turns" in dropped.reason and not any(note.kind == "backend" for note in notes)


def pipelines(subject: Subject, notes: Sequence[Note]) -> Iterator[Problem]:
    has_producer = any(note.decision.startswith("a producer warp") for note in notes)
    for loop in (stmt for stmt in subject.stmts if isinstance(stmt, For) and _gains_by_stages(stmt)):
        own = [note for note in notes if note.kind == "loop" and note.loc == loop.loc]
        what = f"the loop over {loop.var.name} is not pipelined, so each step waits for its loads"
        # The portable plan's limit on shared memory is no GPU's.
        for note in (note for note in own if subject.target is not PORTABLE or "fit" not in note.reason):
            stages = re.search(r"(\d+) stages$", note.decision)
            if note.decision == "basic, not pipelined" and note.reason in _UNPIPELINED:
                reason = f": {note.reason}" * (note.reason != "as written")
                yield Problem(2, what + reason, _UNPIPELINED[note.reason], loop.loc)
            elif stages and int(stages[1]) < loop.stages and "fit" in note.reason:
                fewer = f"the loop over {loop.var.name} has {stages[1]} of its {loop.stages} stages: {note.reason}"
                yield Problem(1.3 if stages[1] == "2" else 1.1, fewer, _FIT, loop.loc)
        is_by_hand = any(map(has_events, subject.written.body))
        is_fetched = has_producer or is_by_hand or any(note.decision.endswith(" stages") for note in own)
        if subject.lowered.backend == "gluon" and not is_fetched and has_product(loop.body):
            change = "use T.Pipelined(num_stages=2) or more"
            if loop.stages > 1:
                change = "copy whole tiles at the top of the loop, from tensors that it does not write, or " + _FIT
            yield Problem(1.6, what, change, loop.loc)


def _gains_by_stages(loop: For) -> bool:
    """Whether it is the innermost loop round a copy to shared memory, and has a product or asks for stages."""
    inner = set(visit.walk(stmt for stmt in visit.walk(loop.body) if isinstance(stmt, For) and has_product(stmt.body)))
    stores = (stmt for stmt in visit.walk(loop.body) if isinstance(stmt, Store) and stmt not in inner)
    loads = any(
        stmt.target.buffer.on_chip and any(load.buffer.space is Space.GLOBAL for load in stmt.value.loads)
        for stmt in stores
    )
    is_long = (constant_trips(loop) or 3) > 2
    return loads and is_long and not inner and (loop.stages > 1 or has_product(loop.body))
