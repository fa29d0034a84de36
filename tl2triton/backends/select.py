"""The fork into back ends: the ways to lower a program, best first.

A build takes the first candidate that compiles and fits its device, and falls back to the next where one does not.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from tl2triton.backends.gluon import pipeline as gluon
from tl2triton.backends.gluon.cliffs import Cliff, find_cliff, find_gain, find_slow_load
from tl2triton.backends.gluon.refusal import Inexpressible, serves
from tl2triton.backends.tile import pipeline, plan
from tl2triton.errors import UnsupportedError, located
from tl2triton.failures import pass_over
from tl2triton.ir.program import Kernel, Note, Program
from tl2triton.ir.schedule import without_schedule
from tl2triton.lir.nodes import LoweredKernel, LoweredProgram
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.canonicalize.intrinsics import needs_threads
from tl2triton.passes.context import BACKENDS, Context, Facts, Options
from tl2triton.passes.serialize.skeleton import has_events

Backend = Callable[[Program, Facts, Options], LoweredProgram]

_TILE_OPTIONS = ("access", "num_warps", "num_stages", "fuse_steps", "merge_blocks", "overlap", "persistent")


@dataclass(frozen=True)
class Candidate:
    """A back end, and the options that fix its plan."""

    backend: Backend
    options: Options

    def lower(self, program: Program, facts: Facts) -> LoweredProgram:
        return self.backend(program, facts, self.options)


def requested(options: Options) -> str:
    """The back end that the options name, or else the environment."""
    name = options.backend if options.backend != "auto" else os.environ.get("TL2TRITON_BACKEND") or "auto"
    if name not in BACKENDS:
        raise ValueError(f"TL2TRITON_BACKEND: expected one of {', '.join(BACKENDS)}, got {name!r}")
    return name


def tile_candidates(options: Options) -> list[Candidate]:
    """From the plan that `options` give down to the tile back end's basic one, which asks the least of a device."""
    steps = range(min(options.step_down, plan.PLAN_STEPS), plan.PLAN_STEPS + 1)
    return [Candidate(pipeline.lower, replace(options, step_down=step)) for step in steps]


def _needs_gluon(program: Program | None, options: Options, facts: Facts) -> bool:
    """Whether only that back end can serve a program, and the caller has not ruled it out."""
    has_need = program is not None and any(map(needs_threads, program.kernels))
    return has_need and options.backend != "triton" and serves(facts.target)


def candidates(options: Options, facts: Facts, program: Program | None = None) -> list[Candidate]:
    if _needs_gluon(program, options, facts):
        return [Candidate(_chosen, options), Candidate(_frugal, options)]
    tiles = tile_candidates(options)
    if options.backend != "gluon" and (requested(options) == "triton" or options.step_down or not serves(facts.target)):
        return tiles
    return [Candidate(_chosen, options), Candidate(_frugal, options), *tiles * (options.backend != "gluon")]


def rival(candidate: Candidate, lowered: LoweredProgram) -> Candidate | None:
    """The other back end, where the planner was free to take it. A build turns to it if its choice spills registers."""
    options, backends = candidate.options, {kernel.backend for kernel in lowered.kernels}
    if candidate.backend is not _chosen or requested(options) != "auto" or _has_tile_options(options):
        return None
    if backends == {"triton"}:
        return Candidate(_spared, options)
    body = tuple(stmt for kernel in lowered.source.kernels for stmt in kernel.body)
    is_plain = has_product(body) and not any(map(has_events, body))
    is_plain = is_plain and not any(map(needs_threads, lowered.source.kernels))
    return tile_candidates(options)[0] if is_plain else None


def _has_tile_options(options: Options) -> bool:
    return options.schedule == "literal" or any(getattr(options, name) is not None for name in _TILE_OPTIONS)


def worth_timing(program: Program, facts: Facts, options: Options) -> list[Options]:
    """The options that `tune=True` measures, the planner's own first. Each has its own list of candidates."""
    if requested(options) == "gluon" or _needs_gluon(program, options, facts):
        return [options]
    both = [replace(options, backend=name) for name in ("triton", "gluon")] if requested(options) == "auto" else []
    return [*plan.candidates(program, facts, options), *both * serves(facts.target)]


def _chosen(
    program: Program, facts: Facts, options: Options, frugal: bool = False, cliff: Cliff | None = None
) -> LoweredProgram:
    """Each kernel by the back end that suits it."""
    context = Context(without_schedule(program), facts, options, list(program.notes))
    kernels = tuple(_lower_kernel(kernel, context, frugal, cliff) for kernel in program.kernels)
    return LoweredProgram(context.program, kernels, tuple(context.notes))


def _frugal(program: Program, facts: Facts, options: Options) -> LoweredProgram:
    return _chosen(program, facts, options, frugal=True)


def _spared(program: Program, facts: Facts, options: Options) -> LoweredProgram:
    return _chosen(program, facts, options, cliff=Cliff("whole tiles would spill registers", program.loc))


def _with_producer(kernel: Kernel, context: Context, gain: Cliff | None, notes: list[Note]) -> LoweredKernel | None:
    """For a kernel that whole tiles would serve well enough. If it serves, its notes follow `notes`."""
    if gain is None:
        return None
    trial = replace(context, notes=list(notes))
    trial.note("backend", kernel.name, "gluon", gain.reason, gain.loc)
    try:
        lowered = gluon.lower_specialized(kernel, trial)
    except Exception as error:
        pass_over(error, f"{kernel.name} falls back to the tile back end")
        context.note("loop", kernel.name, "has no producer warp", getattr(error, "message", str(error)), kernel.loc)
        return None
    context.notes[:] = trial.notes
    return lowered


def _lower_kernel(kernel: Kernel, context: Context, frugal: bool, cliff: Cliff | None) -> LoweredKernel:
    options, notes = context.options, list(context.notes)
    tiles, need = None, needs_threads(kernel)
    if need or requested(options) == "gluon":
        cliff = Cliff("it calls CUDA C, or joins the blocks of a cluster" if need else "as asked", (need or kernel).loc)
    elif _has_tile_options(options):
        context.note("backend", kernel.name, "triton", "the options are those of its plan", kernel.loc)
        return pipeline.lower_kernel(kernel, context)
    else:
        with located(kernel.loc):
            cliff = cliff or find_cliff(kernel, context)
    if cliff is None:
        gain = None if frugal else find_gain(kernel, context)
        if specialized := _with_producer(kernel, context, gain, notes):
            return specialized
        tiles = pipeline.lower_kernel(kernel, context)
        scratch = next((note for note in context.notes[len(notes) :] if note.decision == "global scratch"), None)
        if scratch is None:
            gain = None if frugal or gain else find_slow_load(kernel, context, tiles)
            if specialized := _with_producer(kernel, context, gain, notes):
                return specialized
            context.note("backend", kernel.name, "triton", "whole tiles suit it", kernel.loc)
            return tiles
        cliff = Cliff(f"whole tiles would keep {scratch.subject} in global memory", scratch.loc)
    tile_notes = context.notes[len(notes) :]
    for is_frugal in dict.fromkeys((frugal, True)):
        context.notes[:] = notes
        context.note("backend", kernel.name, "gluon", cliff.reason, cliff.loc)
        try:
            return gluon.lower_kernel(kernel, context, is_frugal)
        except Exception as error:
            refusal = error
            if not isinstance(error, Inexpressible):
                break
    if need or options.backend == "gluon":
        if not isinstance(refusal, Inexpressible):
            raise refusal
        message = f"the Gluon back end cannot serve {kernel.name}: {refusal.message}"
        raise UnsupportedError(message, refusal.loc, None if need else 'use backend="auto"') from None
    pass_over(refusal, f"{kernel.name} falls back to the tile back end")
    context.notes[:] = [*notes, *tile_notes]
    reason = f"the Gluon back end declined, since {getattr(refusal, 'message', refusal)}"
    context.note("backend", kernel.name, "triton", reason, getattr(refusal, "loc", None))
    return tiles or pipeline.lower_kernel(kernel, context)
