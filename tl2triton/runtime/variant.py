"""A program lowered for one set of facts by one back end and plan: its module, and its machine code."""

from __future__ import annotations

import hashlib
import linecache
import os
import re
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

from tl2triton.backends.select import Candidate, rival
from tl2triton.cache import store
from tl2triton.codegen import module
from tl2triton.codegen.launcher.function import Specialization, launch_options
from tl2triton.errors import CompileError, UnsupportedError, located
from tl2triton.failures import CompilerCrash, DoesNotFit, logger, pass_over
from tl2triton.hardware import triton_version
from tl2triton.interning import InternTable
from tl2triton.ir.dtypes import BOOL, DType
from tl2triton.ir.expr import Buffer
from tl2triton.ir.printer import show
from tl2triton.ir.program import Note, Program
from tl2triton.lir.nodes import Argument, DescriptorArg, LoweredKernel, PointerArg, ScalarArg
from tl2triton.passes.context import Context, Facts, Options
from tl2triton.runtime import forks, proofs
from tl2triton.toolchain import compiler, ttgir
from tl2triton.toolchain.ptxas import Miscompiled

_TENSOR_MEMORY_COLUMNS = 512
_MANY_SPILLS = 192
"""Bytes for each thread."""
_FLOAT_TYPES = {
    **{"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"},
    **{"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5", "float8_e4m3fnuz": "fp8e4b8", "float8_e5m2fnuz": "fp8e5b16"},
}


def _type_name(dtype: DType) -> str:
    return "u1" if dtype is BOOL else _FLOAT_TYPES.get(dtype.name, f"{dtype.kind[0]}{dtype.bits}")


def argument_type(arg: Argument) -> str:
    """An argument's type as Triton's signatures spell it."""
    if isinstance(arg, ScalarArg):
        return _type_name(arg.value.dtype)
    if isinstance(arg, DescriptorArg):
        layout = "" if arg.swizzle is None else f",{arg.layout_text}"
        return f"tensordesc<{_type_name(arg.dtype)}{list(arg.block)}{layout}>"
    return f"*{_type_name(arg.dtype)}"


class _Source:
    """Keeps a module's text in `linecache` for as long as a module that was made of it lives."""

    live: ClassVar[InternTable[str, _Source]] = InternTable()

    def __init__(self, path: str) -> None:
        weakref.finalize(self, lambda: path in _Source.live or linecache.cache.pop(path, None))


def load_module(source: str) -> dict[str, Any]:
    """Runs a generated module. Triton reads a function's text back, so `linecache` has it even with no file."""
    path = str(store.source_file(source) or f"<tl2triton-{hashlib.sha256(source.encode()).hexdigest()[:16]}>")
    names: dict[str, Any] = {"__name__": "generated", "__source__": _Source.live.setdefault(path, _Source(path))}
    linecache.cache[path] = (len(source), None, [f"{line}\n" for line in source.split("\n")], path)
    exec(compile(source, path, "exec", dont_inherit=True), names)
    return names


class Variant:
    """Each step towards machine code is taken when it is first needed."""

    def __init__(self, program: Program, out_idx: Sequence[int], facts: Facts, candidate: Candidate) -> None:
        self.out_idx, self.facts, self.options = out_idx, facts, candidate.options
        with proofs.remembered():
            self.lowered = candidate.lower(program, facts)
        other = rival(candidate, self.lowered)
        self.rival = other and partial(Variant, program, out_idx, facts, other)

    @property
    def specialization(self) -> Specialization:
        return Specialization(self.lowered, self.facts, self.options)

    @cached_property
    def module(self) -> module.Module:
        with forks.postponed():
            return module.generate([module.Entry(self.lowered.source.name, self.specialization, self.out_idx)])

    @cached_property
    def functions(self) -> dict[LoweredKernel, Any]:
        names = load_module(self.module.source)
        compiler.unregister(names)
        return {kernel: names[self.module.functions[kernel]] for kernel in self.lowered.kernels}

    @cached_property
    def requests(self) -> dict[LoweredKernel, compiler.Request]:
        return {kernel: self._request(kernel) for kernel in self.lowered.kernels}

    def _request(self, kernel: LoweredKernel) -> compiler.Request:
        scope = Context(self.lowered.source, self.facts).scope(kernel.source)

        def is_aligned(arg: Argument) -> bool:
            if isinstance(arg, ScalarArg):
                if arg.value.dtype.is_float and arg.value.dtype.bits < 16:
                    message = f"a {arg.value.dtype} scalar cannot be passed to a kernel"
                    raise UnsupportedError(message, kernel.source.loc, "pass a wider one, and convert it with T.cast")
                return arg.value.dtype.is_integer and scope.divisor(arg.value) % 16 == 0
            if isinstance(arg, PointerArg):
                return arg.buffer.root.name not in self.facts.unaligned
            return not isinstance(arg, DescriptorArg)

        aligned = tuple(position for position, arg in enumerate(kernel.args) if is_aligned(arg))
        types, options = tuple(map(argument_type, kernel.args)), launch_options(kernel, self.options)
        function, about = self.functions[kernel], partial(_about, self.lowered.source, self.facts, self.options)
        return compiler.Request(function, self.module.source, types, aligned, options, self.facts.target, about)


def kind_of_call(facts: Facts) -> str:
    unusual = [f"{name} unaligned or empty" for name in sorted(facts.unaligned)]
    unusual += [f"{name} no multiple of 16" for name in sorted(facts.ragged)]
    unusual += ["offsets past 2**31"] * facts.wide + ["overlapping arguments"] * facts.overlapping
    unusual += ["a large grid"] * facts.large_grid + ["a small grid"] * facts.small_grid
    return f"one with {' and '.join(unusual)}" if unusual else "the usual one"


def _about(program: Program, facts: Facts, options: Options) -> dict[str, str]:
    """What a user may recognise, of all that led to some code."""
    defaults, target = asdict(Options()), facts.target
    return {
        "the file": os.path.basename(program.loc.file) if program.loc else "unknown",
        **{
            f"the parameter {x.name}": f"{x.dtype}[{', '.join(map(show, x.shape))}]"
            if isinstance(x, Buffer)
            else str(x.dtype)
            for x in program.params
        },
        "the call": kind_of_call(facts),
        "the device": f"one with {target.multiprocessors} multiprocessors and {target.shared_bytes} shared bytes",
        **{f"the option {name}": repr(value) for name, value in asdict(options).items() if value != defaults[name]},
    }


@dataclass(frozen=True, eq=False)
class Build:
    """A variant that fits its target, with a binary for each kernel. Its figures are the largest of any kernel."""

    variant: Variant
    kernels: tuple[compiler.Binary, ...]

    def __iter__(self) -> Any:
        return iter(self.kernels)

    def __len__(self) -> int:
        return len(self.kernels)

    def __getitem__(self, position: int) -> compiler.Binary:
        return self.kernels[position]

    @property
    def source(self) -> str:
        return self.variant.module.source

    @property
    def assembly(self) -> str:
        """PTX, or AMD's assembly."""
        return "\n".join(binary.assembly for binary in self.kernels)

    ptx = assembly

    @property
    def sass(self) -> str:
        return "\n".join(binary.sass for binary in self.kernels)

    @property
    def instructions(self) -> set[str]:
        """The notable kinds that are present, such as `wgmma` and `tma`."""
        return {kind for binary in self.kernels for kind in binary.code.instructions}

    @property
    def registers(self) -> int:
        return max((binary.code.registers for binary in self.kernels), default=0)

    @property
    def spills(self) -> int:
        """In bytes."""
        return max((binary.code.spilled_bytes for binary in self.kernels), default=0)

    @property
    def shared(self) -> int:
        """In bytes."""
        return max((binary.metadata.shared for binary in self.kernels), default=0)


def build(variants: Iterable[Variant], plainly: bool = False) -> Build:
    """Compiles the first variant that fits.

    With `plainly`, the plan must also be right without our choice of assembler, as a standalone module has to be.
    """
    if not compiler.can_compile():
        raise RuntimeError("Triton cannot compile under TRITON_INTERPRET; unset it, since CPU tensors do not need it")
    rejected: dict[str, UnsupportedError] = {}
    for variant in variants:
        if variant.module.source in rejected:
            continue
        try:
            built = _compiled(variant, plainly)
        except (DoesNotFit, CompilerCrash) as error:
            rejected[variant.module.source] = error
            continue
        name = variant.lowered.source.name
        for rejection in {error.message: error for error in rejected.values()}.values():
            pass_over(rejection, f"{name} falls back to a simpler plan")
        notes = [Note("launch", name, "fell back to a simpler plan", e.message, e.loc) for e in rejected.values()]
        variant.lowered = replace(variant.lowered, notes=tuple(dict.fromkeys((*variant.lowered.notes, *notes))))
        built = _with_fewer_spills(built, plainly)
        for note in (note for note in built.variant.lowered.notes if note.decision == "global scratch"):
            logger.info("fallback: %s: %s; %s keeps %s in global scratch", note.loc, note.reason, name, note.subject)
        return built
    *earlier, last = rejected.values()
    for rejection in earlier:
        if rejection.message != last.message:
            pass_over(rejection, "no simpler plan serves either")
    raise last


def _compiled(variant: Variant, plainly: bool) -> Build:
    return Build(variant, tuple(_fitted(kernel, request, plainly) for kernel, request in variant.requests.items()))


def _with_fewer_spills(built: Build, plainly: bool) -> Build:
    """Analysis cannot tell what will spill. Where much does, the other back end has a try."""
    if not built.variant.rival or any("cubin" not in x.asm for x in built) or built.spills < _MANY_SPILLS:
        return built
    try:
        other = built.variant.rival()
        if other.module.source == built.source or any(x.decision == "global scratch" for x in other.lowered.notes):
            return built
        second = _compiled(other, plainly)
    except UnsupportedError as error:
        pass_over(error, f"{built.variant.lowered.source.name} keeps its first back end")
        return built
    reason = f"the other one spills {built.spills} bytes, and this one {second.spills}"
    note = Note("backend", other.lowered.source.name, other.lowered.kernels[0].backend, reason, None)
    other.lowered = replace(other.lowered, notes=(note, *(x for x in other.lowered.notes if x.kind != "backend")))
    if 4 * second.spills > built.spills:
        return built
    logger.info("fallback: %s takes the %s back end, since %s", note.subject, note.decision, reason)
    return second


def _fitted(kernel: LoweredKernel, request: compiler.Request, plainly: bool) -> compiler.Binary:
    target = request.target
    with located(kernel.source.loc):
        try:
            binary = compiler.compile_binary(request, plainly)
        except (CompileError, OSError, MemoryError):
            raise
        except Exception as error:
            message = f"Triton cannot compile the kernel for {target.name}: "
            if isinstance(error, Miscompiled):
                raise DoesNotFit(f"{message}{error}", hint=error.hint) from error
            if lack := compiler.lacking_resource(error):
                raise DoesNotFit(message + lack, hint="use smaller tiles") from error
            raise CompilerCrash(
                message + compiler.cause(error), hint="get_kernel_source() shows the Triton code"
            ) from error
        may_misreduce = plainly or triton_version.version() < ttgir.FIRST_RIGHT_RELEASE
        if may_misreduce and ttgir.has_scattered_reduction(binary.asm["ttgir"]):
            message = "Triton before 3.8 miscompiles a reduction of a reshaped tile"
            raise DoesNotFit(message, hint="use a newer Triton")
        if kernel.shared_bytes not in (None, binary.metadata.shared):
            raise CompilerCrash(
                f"Triton placed {binary.metadata.shared} bytes of shared memory for {kernel.shared_bytes}"
            )
        if "ptx" in binary.asm and kernel.backend == "gluon" and not _names_descriptors(binary):
            raise CompilerCrash("Triton numbers the kernel's parameters otherwise than its inline PTX does")
        if (
            "cubin" in binary.asm
            and kernel.backend == "gluon"
            and "setmaxnreg" in binary.assembly
            and binary.code.registers != kernel.max_registers
        ):
            raise DoesNotFit("ptxas gave the block fewer registers than its warp groups would wait for")
        needs = (
            (binary.metadata.shared, target.shared_bytes, "bytes of shared memory"),
            (binary.metadata.tmem_size or 0, _TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
        )
        for needed, limit, unit in needs:
            if needed > limit:
                message = f"the kernel needs {needed} {unit}, and {target.name} has {limit}"
                raise DoesNotFit(message, hint="use smaller tiles")
    return binary


def _names_descriptors(binary: compiler.Binary) -> bool:
    """Whether the parameters that inline PTX takes for descriptors are the ones that are declared so."""
    used = set(re.findall(r"mov\.b64 own, (\w+);", binary.assembly))
    return used <= set(re.findall(r"\.b8 (\w+)\[128\]", binary.assembly))
