"""Kernels as one standalone module, which serves every call that they do."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tl2triton.codegen import module
from tl2triton.codegen.launcher.function import Specialization
from tl2triton.errors import UnsupportedError, located
from tl2triton.failures import pass_over
from tl2triton.hardware import device as hardware
from tl2triton.hardware.target import PORTABLE, Target
from tl2triton.passes.context import Facts
from tl2triton.runtime import settings
from tl2triton.runtime.dispatch import Dispatcher
from tl2triton.runtime.kernel import Kernel
from tl2triton.runtime.variant import build


def translate(
    kernels: Sequence[Kernel], target: Any = None, names: Sequence[str] | None = None, fit: bool = False
) -> str:
    """A module with a function for each kernel, called like it. With `fit`, plans are compiled to see that they fit."""
    chosen = settings.named_target(target) or hardware.current_target()
    named = zip(kernels, names or [kernel.program.name for kernel in kernels], strict=True)
    return module.generate(
        [_entry(kernel, name, chosen, fit and chosen is not PORTABLE) for kernel, name in named]
    ).source


def _entry(kernel: Kernel, name: str, target: Target, fit: bool) -> module.Entry:
    """The usual variant, and beside it one that assumes nothing, unless the usual code already serves every call."""

    def specialization(facts: Facts) -> Specialization:
        variants = kernel.variants(facts, kernel.options)
        return (build(variants, plainly=True).variant if fit else next(variants)).specialization

    def serves(facts: Facts) -> bool:
        """Whether the usual code is what these facts would give too."""
        widened = module.Entry(kernel.program.name, replace(usual, facts=facts), kernel.out_idx)
        with suppress(UnsupportedError):
            return module.generate([widened]).source == kernel.variant_for(facts, usual.options).module.source
        return False

    with located(kernel.program.loc):
        dispatcher = Dispatcher(kernel.program, kernel.out_idx)
    usual, anything = specialization(Facts(target)), dispatcher.general_facts(target)
    if serves(anything):
        return module.Entry(name, replace(usual, facts=anything), kernel.out_idx)
    for guard in dispatcher.guards:
        if guard.fact == "ragged" and serves(guard.admit(usual.facts)):
            usual = replace(usual, facts=guard.admit(usual.facts))
    try:
        return module.Entry(name, usual, kernel.out_idx, specialization(anything))
    except UnsupportedError as error:
        pass_over(error, f"{name} will refuse unusual calls")
        return module.Entry(name, usual, kernel.out_idx)
