"""`translate`, `check` and `explain`. Each takes the parsed command line and returns the exit status."""

from __future__ import annotations

import inspect
import os
import sys
from argparse import Namespace

from tl2triton.cli.errors import UsageError
from tl2triton.cli.load import load_kernels, loaded
from tl2triton.cli.modules import split_source
from tl2triton.cli.output import write
from tl2triton.errors import CompileError
from tl2triton.explain.report import printable
from tl2triton.export.translate import translate_builds
from tl2triton.hardware.device import current_target, target_named
from tl2triton.hardware.target import Target
from tl2triton.lir.nodes import LoweredKernel, ScratchArg
from tl2triton.runtime.kernel import Kernel
from tl2triton.toolchain.compiler import can_compile
from tl2triton.toolchain.resources import MachineCode


def _target(arch: str | None) -> Target:
    try:
        return current_target() if arch is None else target_named(arch)
    except ValueError as error:
        raise UsageError(str(error)) from error


def _spare_source(source: str, output: str | None) -> None:
    path, _ = split_source(source)
    if output and os.path.exists(output) and os.path.exists(path) and os.path.samefile(path, output):
        raise UsageError(f"{output} is the source file; choose another output")


def _kernels(namespace: Namespace) -> dict[str, Kernel]:
    kernels = load_kernels(namespace.source, namespace.values)
    backend = getattr(namespace, "backend", None)
    return {name: kernel.with_options(backend=backend) for name, kernel in kernels.items()} if backend else kernels


def translate(namespace: Namespace) -> int:
    target = _target(namespace.arch)
    _spare_source(namespace.source, namespace.output)
    configs, dynamic = getattr(namespace, "configs", ()), getattr(namespace, "dynamic", ())
    with loaded(namespace.source, namespace.values, configs, dynamic, tuned=True) as (module, builds):
        backend, echo = getattr(namespace, "backend", None), getattr(namespace, "echo", False)
        text = translate_builds(builds, target, print, backend, can_compile(), inspect.getdoc(module), echo)
    _spare_source(str(module.__file__), namespace.output)
    write(text, namespace.output)
    return 0


def explain(namespace: Namespace) -> int:
    target = _target(namespace.arch)
    _spare_source(namespace.source, namespace.html)
    kernels = _kernels(namespace)
    if namespace.html and len(kernels) > 1:
        raise UsageError(f"a page shows one kernel; add one of {', '.join(f':{name}' for name in kernels)} to the file")
    if target.backend != "portable" and can_compile():
        # A plan that does not fit falls back, and the report is of the one that would run.
        for kernel in kernels.values():
            kernel.build(target)
    reports = (kernel.explain(html=bool(namespace.html), target=target) for kernel in kernels.values())
    write("\n".join(reports), namespace.html)
    return 0


def check(namespace: Namespace) -> int:
    """Goes on after a kernel that does not compile, so that one run shows every failure."""
    targets = [_target(arch) for arch in dict.fromkeys(namespace.arch or ["sm_90"])]
    if any(target.backend == "portable" for target in targets):
        raise UsageError("portable is no GPU; name one, such as --arch sm_80")
    status = 0
    for name, kernel in _kernels(namespace).items():
        for target in targets:
            try:
                built = kernel.build(target)
            except CompileError as error:
                print(f"{name} does not compile for {target.name}:\n{error}", file=sys.stderr)
                status = 1
                continue
            for number, (compiled, lowered) in enumerate(zip(built, built.variant.lowered.kernels, strict=True), 1):
                part = f", launch {number} of {len(built)}," if len(built) > 1 else ""
                write(f"{printable(name)}{part} on {target.name}\n{_summary(compiled.code, lowered, target)}", None)
    return status


def _summary(code: MachineCode, kernel: LoweredKernel, target: Target) -> str:
    scratch = sum(
        arg.count * arg.dtype.bits // 8 for arg in kernel.args if isinstance(arg, ScratchArg) and not arg.zeroed
    )
    rows = {
        "backend": kernel.backend,
        "instructions": ", ".join(code.instructions) or "plain loads, stores and arithmetic",
        "warps": code.warps,
        "registers": f"{code.registers} for each thread",
        "spills": f"{code.spilled_bytes} bytes for each thread" if code.spilled_bytes else "none",
        "shared memory": f"{code.shared_bytes} of {target.shared_bytes} bytes",
        "scratch": f"{scratch} bytes for each program" if scratch else "none",
    }
    return "".join(f"  {label:15}{value}\n" for label, value in rows.items())
