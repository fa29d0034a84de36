"""Lowers a prepared kernel: its prologue, its body and its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from tl2triton.backends.emit import pointers, scalars
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.grid import PANEL_WIDTH, BlockMap
from tl2triton.backends.emit.tensor import Tensor
from tl2triton.backends.tile import registers
from tl2triton.backends.tile.builder import TileBuilder
from tl2triton.backends.tile.plan import Plan
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import INT32, INT64
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.program import Kernel
from tl2triton.lir.cleanup.name_hints import GENERIC_AXES
from tl2triton.lir.nodes import (
    Argument,
    Block,
    DescriptorArg,
    Literal,
    Loop,
    LoweredKernel,
    PointerArg,
    ScalarArg,
    ScratchArg,
    Symbol,
)
from tl2triton.lir.types import Type, pointer
from tl2triton.passes.analysis.access_maps import tile_shape
from tl2triton.passes.context import Context


def vectorize(kernel: Kernel, context: Context, plan: Plan, blocks: BlockMap) -> LoweredKernel:
    builder = TileBuilder(kernel, context, plan)
    ids = [tn.make("program_id", INT32, (), axis) for axis in range(3)]
    _find_scratch(builder, ids[0])
    for var, extent in zip(blocks.programs, blocks.grid, strict=True):
        builder.scope.bind_range(var, 0, extent)
    if blocks.programs_per_sm is None:
        for var, program_id in zip(blocks.programs, ids, strict=False):
            builder.bind(var, program_id)
        _run_block(builder, blocks)
    else:
        index = Symbol(blocks.programs[0].name, Type(INT32))
        with builder.nested() as stmts:
            builder.values[blocks.programs[0]] = Tensor(index, INT32)
            _run_block(builder, blocks)
            if plan.scratch:
                builder.perform("barrier")
        count, step = builder.evaluate(blocks.grid[0]), tn.make("num_programs", INT32, (), 0)
        options = (("flatten", Literal(True)),) if plan.persistent else ()
        builder.stmts.append(Loop(index, ids[0].value, count.value, step.value, tuple(stmts), options, loc=kernel.loc))
    return LoweredKernel(
        kernel,
        tuple(sorted(builder.arguments.values(), key=lambda argument: _position(argument, context))),
        _body(builder),
        blocks.grid,
        plan.num_warps,
        plan.num_stages,
        blocks.programs_per_sm,
        plan.cooperative,
        plan.max_registers,
        stage_bytes=plan.stage_bytes,
    )


def vectorize_function(
    kernel: Kernel, context: Context, plan: Plan, inputs: Sequence[Buffer | Var], outputs: Sequence[Buffer]
) -> tuple[list[Symbol], Block, list[Symbol]]:
    """A kernel's body as a device function's: its parameters, its statements and its results."""
    builder = TileBuilder(kernel, context, plan)
    symbols = {
        item: Symbol(item.name, Type(item.dtype, tile_shape(item) if isinstance(item, Buffer) else ()))
        for item in inputs
    }
    for item, symbol in symbols.items():
        if isinstance(item, Buffer):
            builder.tiles[item] = symbol
        else:
            builder.values[item] = Tensor(symbol, item.dtype)
    _declare_tiles(builder, [*visit.buffers(kernel.body), *outputs])
    builder.block(kernel.body)
    return list(symbols.values()), _body(builder), [builder.tiles[buffer] for buffer in outputs]


def _body(builder: TileBuilder) -> Block:
    """Cleanup keeps the first of several equal ranges, so those with names that say something come first."""
    return (*sorted(builder.preamble, key=lambda stmt: stmt.target.hint in GENERIC_AXES), *builder.stmts)


def _find_scratch(builder: TileBuilder, program: Tensor) -> None:
    for buffer in builder.plan.scratch:
        count, dtype = pointers.scratch_count(buffer), pointers.stored_type(buffer)
        argument = ScratchArg(Symbol(f"{buffer.name}_scratch", Type(pointer(dtype))), dtype, count)
        builder.arguments[buffer] = argument
        offset = scalars.combine("mul", tn.converted(program, INT64), tn.constant(count, INT32))
        builder.scratch_bases[buffer] = Symbol(buffer.name, argument.symbol.type)
        builder.assign(builder.scratch_bases[buffer], tn.infix("+", tn.scalar(argument.symbol), offset))


def _declare_tiles(builder: TileBuilder, buffers: Sequence[Buffer]) -> None:
    """Triton needs a variable defined before a loop or a branch that changes it; cleanup removes unused zeros."""
    for buffer in buffers:
        if buffer.on_chip and buffer not in builder.plan.scratch and buffer not in builder.tiles:
            zeros = registers.zeros(buffer)
            builder.tiles[buffer] = Symbol(buffer.name, zeros.type)
            builder.loc = buffer.loc or builder.kernel.loc
            builder.assign(builder.tiles[buffer], zeros)


def _run_block(builder: TileBuilder, blocks: BlockMap) -> None:
    for var, value in blocks.bindings.items():
        if var not in builder.kernel.blocks:
            builder.scope.bind_range(var, int(var is PANEL_WIDTH), build.const(INT32.highest))
        builder.bind(var, builder.evaluate(value))
    _declare_tiles(builder, visit.buffers(builder.kernel.body))
    builder.block(builder.kernel.body)


def _position(argument: Argument, context: Context) -> int:
    """Arguments follow the order of the user's parameters; sizes and scratch come last."""
    params = context.program.params
    source = argument.buffer if isinstance(argument, PointerArg | DescriptorArg) else None
    source_or_value = argument.value if isinstance(argument, ScalarArg) else source
    return next(
        (n for n, param in enumerate(params) if param is source_or_value),
        len(params) + isinstance(argument, ScratchArg),
    )
