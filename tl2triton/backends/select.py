"""The fork into back ends: the ways to lower a program, best first.

A build takes the first candidate that compiles and fits its device, and falls back to the next where one does not.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tl2triton.backends.tile import pipeline, plan
from tl2triton.ir.program import Program
from tl2triton.lir.nodes import LoweredProgram
from tl2triton.passes.context import Facts, Options

Backend = Callable[[Program, Facts, Options], LoweredProgram]


@dataclass(frozen=True)
class Candidate:
    """A back end, and the options that fix its plan."""

    backend: Backend
    options: Options

    def lower(self, program: Program, facts: Facts) -> LoweredProgram:
        return self.backend(program, facts, self.options)


def candidates(options: Options) -> list[Candidate]:
    """From the plan that `options` give down to the tile back end's basic one, which asks the least of a device."""
    steps = range(min(options.step_down, plan.PLAN_STEPS), plan.PLAN_STEPS + 1)
    return [Candidate(pipeline.lower, replace(options, step_down=step)) for step in steps]


def worth_timing(program: Program, facts: Facts, options: Options) -> list[Options]:
    """The options that `tune=True` measures, the planner's own first. Each has its own list of candidates."""
    return plan.candidates(program, facts, options)
