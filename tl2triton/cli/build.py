"""`tl2triton build`: compiles into the cache all that a process on a GPU will ask for."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace

from tl2triton.autotuner.trials import available_cpus
from tl2triton.cache import compiles, store
from tl2triton.cli.errors import UsageError
from tl2triton.cli.load import load_configurations
from tl2triton.cli.output import write
from tl2triton.errors import CompileError
from tl2triton.explain.report import printable
from tl2triton.failures import CacheMiss
from tl2triton.hardware.device import target_named
from tl2triton.hardware.target import Target
from tl2triton.passes.context import Facts
from tl2triton.runtime import launchers, shipping
from tl2triton.runtime.kernel import Kernel
from tl2triton.runtime.variant import kind_of_call
from tl2triton.toolchain import compiler
from tl2triton.toolchain.ptxas import Miscompiled


def build(namespace: Namespace) -> int:
    """Goes on after a kernel that does not compile. Under `TL2TRITON_NO_COMPILE` it only checks the cache."""
    targets = _targets(namespace)
    _check_setting()
    found, backend = load_configurations(namespace.source, namespace.values), namespace.backend
    store.write_errors.clear()
    pool, succeeded = ThreadPoolExecutor(available_cpus()), []
    try:
        for name, kernels in found.items():
            chosen = [kernel.with_options(backend=backend) for kernel in kernels] if backend else kernels
            succeeded += [_build_all(printable(name), chosen, target, pool) for target in targets]
    finally:
        pool.shutdown(cancel_futures=True)
    if store.write_errors and not compiles.is_forbidden():
        print(f"tl2triton build: the cache is incomplete: {store.write_errors[0]}", file=sys.stderr)
        return 1
    return 0 if all(succeeded) else 1


def _targets(namespace: Namespace) -> list[Target]:
    try:
        named = [target_named(arch) for arch in namespace.arch]
    except ValueError as error:
        raise UsageError(str(error)) from error
    if any(target.backend == "portable" for target in named):
        raise UsageError("portable is no GPU; name one, such as --arch sm_80")
    counts = namespace.multiprocessors
    return list(dict.fromkeys(replace(x, multiprocessors=n) for x in named for n in counts or [x.multiprocessors]))


def _check_setting() -> None:
    if not compiler.can_compile():
        raise UsageError("Triton cannot compile under TRITON_INTERPRET; unset it")
    if reason := compiler.why_plain():
        raise UsageError(f"nothing would be kept, since {reason}")
    if not compiles.is_forbidden():
        try:
            store.writable_folder("binaries")
        except OSError as error:
            raise UsageError(f"nothing would be kept: {error}") from error


def _build_all(name: str, kernels: Sequence[Kernel], target: Target, pool: Executor) -> bool:
    """Several kernels are configurations for the autotuner, which needs only one to compile."""
    calls = {kernel: kernel.foreseen(target) for kernel in kernels}
    jobs = {kernel: [pool.submit(_build, kernel, facts) for facts in calls[kernel]] for kernel in kernels}
    count, usable, is_complete, notes = 0, 0, True, dict[str, None]()
    for number, kernel in enumerate(kernels, 1):
        label = f"{name}, configuration {number}," if len(kernels) > 1 else name
        told = set[str]()
        for position, (facts, job) in enumerate(zip(calls[kernel], jobs[kernel], strict=True)):
            try:
                notes |= dict.fromkeys(job.result())
                count, usable = count + 1, usable + (position == 0)
            except CompileError as error:
                is_complete = is_complete and not isinstance(error, CacheMiss)
                if error.message not in told:
                    call = f", for a call {kind_of_call(facts).removeprefix('one ')}" if position else ""
                    print(f"{label} does not compile for {target.name}{call}:\n{error}", file=sys.stderr)
                told.add(error.message)
        if not compiles.is_forbidden():
            shipping.record(kernel.program, calls[kernel])
    if usable:
        of = f" of {usable} configurations" if len(kernels) > 1 else ""
        where = f"{target.name} with {target.multiprocessors} multiprocessors"
        lines = [f"{name} on {where}: {count} variant{'s' * (count > 1)}{of}", *(f"  {note}" for note in notes)]
        write("".join(f"{line}\n" for line in lines), None)
    return bool(usable) and is_complete


def _build(kernel: Kernel, facts: Facts) -> list[str]:
    """Gives what the user should know."""
    built, notes = kernel.build_for(facts, kernel.options), []
    for lowered, binary in zip(built.variant.lowered.kernels, built, strict=True):
        if reason := launchers.why_not_direct(lowered, binary):
            notes.append(f"Triton compiles its own launcher, in C, on the GPU's machine, since {reason}")
            try:
                compiler.compile_plainly(binary.request)
            except Miscompiled as error:
                raise launchers.refusal(lowered, error) from error
    return notes + ["its plan is the planner's, since only a GPU can tune"] * kernel.tune
