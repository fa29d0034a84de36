"""Gathers a program's likely speed problems, and ranks them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from tl2triton.explain import compute, decisions, memory
from tl2triton.explain.problems import Problem, Subject
from tl2triton.lir.nodes import LoweredProgram
from tl2triton.passes.context import Facts
from tl2triton.toolchain.resources import MachineCode

_RULES = (
    *(compute.printing, compute.spills, compute.off_tensor_cores, compute.products_by_hand),
    *(compute.padding, compute.small_grid, memory.scattered, memory.unaligned, memory.wide_offsets),
)
_LEAST_COST = 1.2


def likely_problems(lowered: LoweredProgram, facts: Facts, code: Sequence[MachineCode]) -> list[Problem]:
    """Worst first. `code` has an entry for each kernel, or none."""
    kernels = zip_longest(lowered.source.kernels, lowered.kernels, code)
    subjects = [Subject(lowered.source, *kernel, facts) for kernel in kernels]
    found = list(decisions.of_notes(lowered.notes, subjects)) if subjects else []
    for subject in subjects:
        found += decisions.pipelines(subject, lowered.notes)
        found += (problem for rule in _RULES for problem in rule(subject))
    distinct: dict[object, Problem] = {}
    for problem in sorted(found, key=lambda problem: -problem.cost):
        distinct.setdefault((problem.what, problem.loc and str(problem.loc)), problem)
    return [problem for problem in distinct.values() if problem.cost >= _LEAST_COST]
