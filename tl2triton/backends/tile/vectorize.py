"""Lowers a prepared kernel: its prologue, its body and its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from tl2triton.backends.emit import pointers, scalars
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.control_flow import Statements
from tl2triton.backends.emit.grid import BlockMap
from tl2triton.backends.emit.tensor import Tensor
from tl2triton.backends.tile import registers
from tl2triton.backends.tile.plan import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import INT32, INT64
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.program import Kernel
from tl2triton.lir.nodes import (
    Argument,
    DescriptorArg,
    Literal,
    Loop,
    LoweredKernel,
    PointerArg,
    ScalarArg,
    ScratchArg,
    Steps,
    Symbol,
    call,
)
from tl2triton.passes.context import Context


def vectorize(kernel: Kernel, context: Context, plan: Plan, blocks: BlockMap) -> LoweredKernel:
    site = Statements(kernel, context, plan)
    ids = [Tensor(call("tl.program_id", axis), INT32) for axis in range(3)]
    _find_scratch(site, ids[0])
    for var, extent in zip(blocks.programs, blocks.grid, strict=True):
        site.scope.bind_range(var, 0, extent)
    if blocks.programs_per_sm is None:
        for var, program_id in zip(blocks.programs, ids, strict=False):
            site.bind(var, program_id)
        _run_block(site, blocks)
    else:
        index = Symbol(blocks.programs[0].name)
        with site.nested() as steps:
            site.values[blocks.programs[0]] = Tensor(index, INT32)
            _run_block(site, blocks)
            if plan.scratch:
                site.do(call("tl.debug_barrier"))
        count, options = site.evaluate(blocks.grid[0]).value, (("flatten", Literal(True)),) if plan.persistent else ()
        site.steps.append(
            Loop(index, ids[0].value, count, call("tl.num_programs", 0), tuple(steps), options, loc=kernel.loc)
        )
    return LoweredKernel(
        kernel,
        tuple(sorted(site.arguments.values(), key=lambda argument: _position(argument, context))),
        (*site.preamble, *site.steps),
        blocks.grid,
        plan.num_warps,
        plan.num_stages,
        blocks.programs_per_sm,
        plan.cooperative,
        plan.max_registers,
    )


def vectorize_function(
    kernel: Kernel, context: Context, plan: Plan, inputs: Sequence[Buffer | Var], outputs: Sequence[Buffer]
) -> tuple[list[Symbol], Steps, list[Symbol]]:
    """A kernel's body as a device function's: its parameters, its steps and its results."""
    site = Statements(kernel, context, plan)
    symbols = {item: Symbol(item.name) for item in inputs}
    for item, symbol in symbols.items():
        if isinstance(item, Buffer):
            site.tiles[item] = symbol
        else:
            site.values[item] = Tensor(symbol, item.dtype)
    _declare_tiles(site, [*visit.buffers(kernel.body), *outputs])
    site.block(kernel.body)
    return list(symbols.values()), (*site.preamble, *site.steps), [site.tiles[buffer] for buffer in outputs]


def _find_scratch(site: Statements, program: Tensor) -> None:
    for buffer in site.plan.scratch:
        count = pointers.scratch_count(buffer)
        argument = ScratchArg(Symbol(f"{buffer.name}_scratch"), pointers.stored_type(buffer), count)
        site.arguments[buffer] = argument
        offset = scalars.combine("mul", tn.converted(program, INT64), tn.constant(count, INT32))
        site.scratch_bases[buffer] = Symbol(buffer.name)
        site.assign(site.scratch_bases[buffer], tn.infix("+", Tensor(argument.symbol, INT64), offset))


def _declare_tiles(site: Statements, buffers: Sequence[Buffer]) -> None:
    """Triton needs a variable defined before a loop or a branch that changes it; unused zeros are tidied away."""
    for buffer in buffers:
        if buffer.on_chip and buffer not in site.plan.scratch and buffer not in site.tiles:
            site.tiles[buffer] = Symbol(buffer.name)
            site.loc = buffer.loc or site.kernel.loc
            site.assign(site.tiles[buffer], registers.zeros(buffer))


def _run_block(site: Statements, blocks: BlockMap) -> None:
    for var, value in blocks.bindings.items():
        if var not in site.kernel.blocks:
            site.scope.bind_range(var, 0, build.const(INT32.highest))
        site.bind(var, site.evaluate(value))
    _declare_tiles(site, visit.buffers(site.kernel.body))
    site.block(site.kernel.body)


def _position(argument: Argument, context: Context) -> int:
    """Arguments follow the order of the user's parameters; sizes and scratch come last."""
    params = context.program.params
    source = argument.buffer if isinstance(argument, PointerArg | DescriptorArg) else None
    source_or_value = argument.value if isinstance(argument, ScalarArg) else source
    return next(
        (n for n, param in enumerate(params) if param is source_or_value),
        len(params) + isinstance(argument, ScratchArg),
    )
