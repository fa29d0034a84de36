"""Chooses the lowerings of a kernel that its translated module holds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from tl2triton.backends import select
from tl2triton.codegen.launcher.function import Specialization
from tl2triton.codegen.standalone import module
from tl2triton.codegen.standalone.draft import Forms
from tl2triton.codegen.standalone.family import Configuration, Entry
from tl2triton.errors import UnsupportedError, located
from tl2triton.failures import pass_over
from tl2triton.hardware.target import PORTABLE, TARGETS, Target
from tl2triton.ir.program import Note
from tl2triton.lir.nodes import DescriptorArg, LoweredProgram
from tl2triton.passes.canonicalize.intrinsics import needs_threads
from tl2triton.passes.context import Facts, Options
from tl2triton.runtime.dispatch import Dispatcher
from tl2triton.runtime.variant import Build, Variant, build
from tl2triton.toolchain import ptxas
from tl2triton.toolchain.compiler import can_compile

UNFIT = "will not work on sm_90"
Kernel = Any
"""`runtime.kernel.Kernel`, which imports this module."""


def readable_options(kernel: Kernel) -> Options:
    """The kernel's own, with the tile back end unless another is asked for or needed."""
    is_open = select.requested(kernel.options) == "auto" and not any(map(needs_threads, kernel.program.kernels))
    return replace(kernel.options, backend="triton") if is_open else kernel.options


def _is_particular(program: LoweredProgram) -> bool:
    """Whether code gains by the usual facts. Triton finds out alignment itself for plain loads and stores."""
    has_descriptor = any(isinstance(arg, DescriptorArg) for kernel in program.kernels for arg in kernel.args)
    return has_descriptor or any(kernel.backend == "gluon" for kernel in program.kernels)


def _fitting(variants: Iterable[Variant], target: Target) -> Build:
    """The first that compiles and fits as Triton will compile it for the usual call, whose tensors are aligned."""
    originals = {}

    def trial_of(variant: Variant) -> Variant:
        trial = copy.copy(variant)
        vars(trial).pop("requests", None)
        trial.facts = replace(variant.facts, target=target, unaligned=frozenset(), ragged=frozenset())
        originals[trial] = variant
        return trial

    built = build(map(trial_of, variants), plainly=True)
    return Build(originals.get(built.variant, built.variant), built.kernels)


def _checked(variants: Callable[[], Iterator[Variant]]) -> Specialization:
    """Portable code is tried on the GPU that it is planned for. What fails there may still suit another."""
    first = next(variants())
    if first.facts.target is not PORTABLE:
        own = build(variants(), plainly=True).variant
        simpler = (variant for variant in variants() if variant.options.step_down > own.options.step_down)
        return (
            _fitting(chain([own], simpler), own.facts.target).variant if own.facts.unaligned else own
        ).specialization
    try:
        built = _fitting(variants(), TARGETS["sm_90"])
    except UnsupportedError as error:
        pass_over(error, "the portable module has the simplest plan")
        *_, last = variants()
        note = Note("launch", first.lowered.source.name, UNFIT, error.message, error.loc)
        program = replace(last.lowered, notes=(*last.lowered.notes, note))
        is_miscompiled = isinstance(error.__cause__, ptxas.Miscompiled) and ptxas.is_old()
        return replace(last.specialization, program=program, needs_new_ptxas=is_miscompiled)
    is_at_risk = any(ptxas.joins_negations(binary.asm["cubin"], binary.asm["ptx"]) for binary in built)
    return replace(built.variant.specialization, needs_new_ptxas=is_at_risk)


def forms_of(kernel: Kernel, target: Target, options: Options, fit: bool) -> Forms:
    """One lowering for every call, and others only where that one would be wrong or much slower.

    With `fit`, they are compiled, to see that they fit the target and meet no fault of its assembler.
    """

    def lowered(facts: Facts, compiled: bool = fit) -> Specialization:
        variants = partial(kernel.variants, facts, options)
        return _checked(variants) if compiled else next(variants()).specialization

    with located(kernel.program.loc):
        anything = replace(Dispatcher(kernel.program, kernel.out_idx).general_facts(target), standalone=True)
    usual, apart = Facts(target, standalone=True), replace(anything, overlapping=False)
    may_be_particular = target is not PORTABLE or options.access == "descriptor"
    is_particular = may_be_particular and _is_particular(lowered(usual, False).program)
    # TMA's form is the more like the plain one, the fewer facts they differ in.
    near = replace(apart, unaligned=frozenset(), ragged=frozenset())
    if is_particular and options.backend == "triton" and _is_particular(lowered(near, False).program):
        usual = near
    special = lowered(usual) if is_particular and usual != apart else None
    try:
        if special and any(x.backend == "gluon" for x in special.program.kernels):
            return Forms(lowered(anything), None, special, kernel.out_idx)
        plain = lowered(apart)
    except UnsupportedError as error:
        special = special or lowered(usual)
        pass_over(error, f"{kernel.program.name} will refuse unusual calls")
        return Forms(special, out_idx=kernel.out_idx)
    try:
        aliased = lowered(anything) if anything.overlapping else None
    except UnsupportedError as error:
        pass_over(error, f"{kernel.program.name} will refuse tensors that share memory")
        aliased = None
    return Forms(plain, aliased, special if special and _is_particular(special.program) else None, kernel.out_idx)


def forms_like(model: Forms, kernel: Kernel, change: Callable[[Specialization], Options]) -> Forms:
    """Another kernel's lowerings, for the same facts as those of `model`."""

    def like(form: Specialization | None) -> Any:
        if form is None:
            return None
        made = kernel.variant_for(form.facts, change(form)).specialization
        return replace(made, needs_new_ptxas=form.needs_new_ptxas)

    return Forms(like(model.plain), like(model.aliased), like(model.usual), kernel.out_idx)


def entry_of(kernel: Kernel, name: str, target: Target, options: Options, fit: bool) -> Entry:
    """A kernel that is already built has only its numbers."""
    return Entry(name, [Configuration({}, lambda: forms_of(kernel, target, options, fit))])


def source_of(kernel: Kernel) -> str:
    """A module that serves every call that the kernel does."""
    target = kernel.target
    if target is PORTABLE and any(map(needs_threads, kernel.program.kernels)):
        target = TARGETS["sm_90"]
    return module.generate([entry_of(kernel, kernel.program.name, target, readable_options(kernel), can_compile())])
