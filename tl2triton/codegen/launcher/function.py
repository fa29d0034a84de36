"""The Python function that checks a call and launches a program's kernels."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tl2triton.codegen.launcher.call import Call
from tl2triton.codegen.launcher.values import torch_type, torch_type_names, tuple_of
from tl2triton.errors import located
from tl2triton.ir import build
from tl2triton.ir.expr import Buffer, Const, Var
from tl2triton.lir.nodes import (
    Argument,
    DescriptorArg,
    LoweredKernel,
    LoweredProgram,
    PointerArg,
    ScalarArg,
    ScratchArg,
)
from tl2triton.lir.ops import Trait
from tl2triton.lir.visit import traits_in
from tl2triton.passes.context import Facts, Options

_NVIDIA_ONLY = ("maxnreg", "enable_reflect_ftz")


@dataclass(frozen=True, eq=False)
class Specialization:
    """A lowered program, with what it was lowered for."""

    program: LoweredProgram
    facts: Facts = Facts()
    options: Options = Options()
    needs_new_ptxas: bool = False
    """Of portable code: on sm_90 and later, ptxas before 13.4 may make wrong code of it."""


def launch_options(kernel: LoweredKernel, options: Options) -> dict[str, Any]:
    """Triton's options for one kernel."""
    traits = traits_in(kernel.body)
    chosen: dict[str, Any] = {"num_warps": kernel.num_warps, "num_stages": kernel.num_stages}
    chosen["enable_fp_fusion"] = options.fp_fusion
    if kernel.max_registers:
        chosen["maxnreg"] = kernel.max_registers
    if kernel.cluster > 1:
        chosen["num_ctas"] = kernel.cluster
    if kernel.cooperative:
        chosen["launch_cooperative_grid"] = True
    if Trait.ASSERTS in traits:
        chosen.update(debug=True, sanitize_overflow=False)
    if not options.fast_math and Trait.MATHS in traits:
        chosen["enable_reflect_ftz"] = False
    return chosen


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines] or ["    pass"]


class Launches:
    """Writes the launches of one variant, in Triton's usual form."""

    def __init__(self, call: Call, specialization: Specialization, functions: Mapping[LoweredKernel, str]) -> None:
        self.call, self.specialization, self.functions = call, specialization, functions

    def lines(self) -> Iterator[str]:
        yield from self.call.allocate(self.call.program.workspaces)
        for kernel in self.specialization.program.kernels:
            with located(kernel.source.loc):
                yield from self._kernel(kernel)

    def _kernel(self, kernel: LoweredKernel) -> Iterator[str]:
        call, condition = self.call, kernel.source.condition
        if condition is build.FALSE or any(isinstance(extent, Const) and extent.value <= 0 for extent in kernel.grid):
            return
        extents = list(kernel.grid)
        while len(extents) > 1 and build.as_int(extents[-1]) == 1:
            extents.pop()
        grid, lines, tests = [], [], []
        for axis, extent in zip("xyz", extents, strict=False):
            grid.append(call.value(extent))
            capped = kernel.programs_per_sm is not None and axis == "x"
            if capped or not isinstance(extent, Const | Var):
                name = call.names.fresh("programs" if capped else f"grid_{axis}")
                lines.append(f"{name} = {f'min({grid[-1]}, {self.resident(kernel)})' if capped else grid[-1]}")
                grid[-1] = name
            if not isinstance(extent, Const):
                tests.append(f"{grid[-1]} > 0")
        launch, args = [], []
        for arg in kernel.args:
            if isinstance(arg, ScratchArg):
                name, count = call.names.fresh(arg.symbol.hint), " * ".join([*grid, str(arg.count)])
                made = f"{'zeros' if arg.zeroed else 'empty'}({count}, dtype={torch_type(arg.dtype)}"
                launch.append(f"{name} = torch.{made}, device={call.device})")
                args.append(self.scratch(name))
            else:
                args.append(self.argument(kernel, arg))
        launch.append(self.launch(kernel, grid, args))
        lines += [f"if {' and '.join(tests)}:", *indented(launch)] if tests else launch
        yield from lines if condition is build.TRUE else [f"if {call.value(condition)}:", *indented(lines)]

    def argument(self, kernel: LoweredKernel, arg: Argument) -> str:
        if isinstance(arg, ScalarArg):
            return self.call.value(arg.value)
        assert isinstance(arg, PointerArg | DescriptorArg)
        pointer = self.pointer(arg.buffer.root, arg)
        if isinstance(arg, PointerArg):
            return pointer
        shape, strides = (", ".join(map(self.call.value, part)) for part in (arg.shape, arg.strides))
        return self.descriptor(kernel, arg, pointer, shape, strides)

    def resident(self, kernel: LoweredKernel) -> str:
        """The most programs to launch. Only one on each multiprocessor is sure to be resident."""
        count = self.multiprocessors()
        return count if kernel.cooperative or kernel.programs_per_sm == 1 else f"{kernel.programs_per_sm} * {count}"

    def multiprocessors(self) -> str:
        return f"{self.call.helper('multiprocessors')}({self.call.device})"

    def scratch(self, name: str) -> str:
        return name

    def pointer(self, tensor: Buffer, arg: PointerArg | DescriptorArg) -> str:
        call, dtype = self.call, torch_type(arg.dtype)
        text = name = call.name[tensor]
        if arg.dtype.bits != max(tensor.dtype.bits, 8):
            text = f"triton.reinterpret({name}, {dtype})"
        elif torch_type_names(tensor.dtype) != torch_type_names(arg.dtype)[:1]:
            text = f"{name}.view({dtype})"
        if tensor in call.program.pointers:
            text = f"({call.helper('Address')}({name}, {dtype}) if isinstance({name}, int) else {text})"
        return text

    def descriptor(self, kernel: LoweredKernel, arg: DescriptorArg, pointer: str, shape: str, strides: str) -> str:
        args = f"{pointer}, [{shape}], [{strides}], {list(arg.block)}"
        if arg.swizzle is None:
            return f"{self.call.helper('TensorDescriptor')}({args})"
        return f"{self.call.helper('GluonDescriptor')}({args}, gl.{arg.layout_text})"

    def launch(self, kernel: LoweredKernel, grid: list[str], args: list[str]) -> str:
        options = launch_options(kernel, self.specialization.options)
        backend = self.specialization.facts.target.backend
        nvidia = {name: options.pop(name) for name in _NVIDIA_ONLY if name in options and backend != "cuda"}
        keywords = [f"{name}={value}" for name, value in options.items()]
        if nvidia and backend == "portable":
            keywords.append(f"**({{}} if torch.version.hip else {nvidia})")
        return f"{self.functions[kernel]}[{tuple_of(grid)}]({', '.join([*args, *keywords])})"


def launcher(name: str, call: Call, form: Specialization, functions: Mapping[LoweredKernel, str]) -> str:
    """The text of one variant's launcher, which refuses a call that breaks the variant's facts."""
    body = [*call.check_arguments(), *call.check_sizes(ranges=form.facts.wide), *call.allocate(call.outputs)]
    for guard in call.guards():
        if not guard.admitted_by(form.facts):
            body += call.refusal(guard.test, f"this module assumes that {guard.assumption}")
    launches = Launches(call, form, functions).lines()
    body += [f"with torch.cuda.device({call.device} if {call.device}.type == 'cuda' else -1):", *indented(launches)]
    body += [f"return {call.result}"] * bool(call.outputs)
    return "\n".join([f"def {name}({', '.join(call.name[param] for param in call.inputs)}):", *indented(body)])
