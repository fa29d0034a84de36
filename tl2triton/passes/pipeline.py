"""The passes, in order."""

from __future__ import annotations

from collections.abc import Sequence

from tl2triton.errors import UnsupportedError, located
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.lowered import LoweredKernel, LoweredProgram, Steps, Symbol
from tl2triton.ir.program import Kernel, Program
from tl2triton.passes.blocks import map_blocks
from tl2triton.passes.context import Context, Facts, Options
from tl2triton.passes.fences import place_fences
from tl2triton.passes.jumps import remove_jumps
from tl2triton.passes.loops import align_writes, bound_parallel_loops, even_out_loops, unroll_loops
from tl2triton.passes.narrow import unpack_narrow
from tl2triton.passes.plan import Plan, make_plan
from tl2triton.passes.simplify import simplify
from tl2triton.passes.storage import choose_storage
from tl2triton.passes.threads import assign_iterations, expand_locals
from tl2triton.passes.tidy import tidy
from tl2triton.passes.vectorize.kernel import vectorize, vectorize_function
from tl2triton.passes.views import resolve_views
from tl2triton.passes.widen import find_reductions, widen_loops

PASSES = (
    # Remove what Triton has no form for.
    resolve_views,
    unpack_narrow,
    remove_jumps,
    simplify,
    # Settle the loops: which are axes, which are serial, and who runs what.
    bound_parallel_loops,
    assign_iterations,
    even_out_loops,
    simplify,
    find_reductions,
    widen_loops,
    unroll_loops,
    simplify,
    # Give buffers shapes that are cheap to hold as tiles.
    align_writes,
    simplify,
    expand_locals,
)


def lower(program: Program, facts: Facts | None = None, options: Options | None = None) -> LoweredProgram:
    context = Context(program, facts or Facts(), options or Options(), list(program.notes))
    kernels = tuple(_lower_kernel(kernel, context) for kernel in program.kernels)
    return LoweredProgram(program, kernels, tuple(context.notes))


def prepare(kernel: Kernel, context: Context) -> Kernel:
    """The kernel after every pass from tile IR to tile IR; one that has just run on it is not run again."""
    for step in PASSES:
        kernel = step(kernel, context)
    return kernel


def _lower_kernel(kernel: Kernel, context: Context) -> LoweredKernel:
    with located(kernel.loc):
        kernel = prepare(kernel, context)
        scratch = choose_storage(kernel, context)
        kernel, ordered = place_fences(kernel, context, scratch)
        plan = make_plan(kernel, context, scratch, ordered)
        return tidy(vectorize(kernel, context, plan, map_blocks(kernel, context, plan)))


def lower_function(
    kernel: Kernel, program: Program, inputs: Sequence[Buffer | Var], outputs: Sequence[Buffer]
) -> tuple[list[Symbol], Steps, list[Symbol]]:
    """A one-block kernel over tiles as a device function: its parameters, its untidied steps and its results."""
    context = Context(program)
    with located(kernel.loc):
        for step in PASSES:
            kernel = step(kernel, context)
        if scratch := choose_storage(kernel, context):
            raise UnsupportedError(f"{scratch[0].name} needs global scratch, which a device function does not have")
        return vectorize_function(place_fences(kernel, context, ())[0], context, Plan(), inputs, outputs)
