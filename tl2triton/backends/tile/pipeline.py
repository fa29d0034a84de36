"""The tile back end: its passes on tile IR in order, and then the steps to lowered IR."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tl2triton.backends.emit.grid import map_blocks
from tl2triton.backends.tile.device_function import emit_function
from tl2triton.backends.tile.plan import make_plan
from tl2triton.backends.tile.ptxas_workarounds import Hazards
from tl2triton.backends.tile.settled_sums import settle_sums
from tl2triton.backends.tile.storage import choose_storage
from tl2triton.backends.tile.triton_workarounds import triton_workarounds
from tl2triton.backends.tile.triton_workarounds.accumulators import widen_accumulators
from tl2triton.backends.tile.vectorize import vectorize
from tl2triton.errors import UnsupportedError, located
from tl2triton.hardware.target import PORTABLE, TARGETS
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.program import Kernel, Note, Program
from tl2triton.ir.schedule import without_schedule
from tl2triton.lir.cleanup.pipeline import CLEANUP
from tl2triton.lir.nodes import LoweredFunction, LoweredKernel, LoweredProgram
from tl2triton.lir.printer import show
from tl2triton.lir.verify import verify
from tl2triton.passes.barriers import insert_barriers
from tl2triton.passes.buffers.forward import forward_copies
from tl2triton.passes.buffers.multibuffer import collapse_rings
from tl2triton.passes.buffers.split import split_buffers
from tl2triton.passes.canonicalize.fma import fuse_multiply_adds
from tl2triton.passes.canonicalize.intrinsics import expand_intrinsics
from tl2triton.passes.canonicalize.loops import align_writes, bound_parallel_loops, even_out_loops
from tl2triton.passes.canonicalize.prints import lay_out_prints
from tl2triton.passes.canonicalize.reductions import find_reductions
from tl2triton.passes.canonicalize.retile import retile_fills
from tl2triton.passes.canonicalize.simplify import simplify
from tl2triton.passes.canonicalize.subnormals import flush_subnormals
from tl2triton.passes.canonicalize.threads import assign_iterations, expand_locals, separate_temporaries
from tl2triton.passes.canonicalize.trim import trim_loops
from tl2triton.passes.canonicalize.unroll import unroll_loops
from tl2triton.passes.canonicalize.widen import widen_loops
from tl2triton.passes.context import Context, Facts, Options, Pass
from tl2triton.passes.legalize import LEGALIZE
from tl2triton.passes.optimize.coarsen import fuse_steps, merge_blocks
from tl2triton.passes.optimize.empty_loops import skip_empty_loops
from tl2triton.passes.optimize.live_steps import list_live_steps
from tl2triton.passes.optimize.masks import confine_masks, fold_accumulators
from tl2triton.passes.optimize.overlap import overlap_products
from tl2triton.passes.optimize.row_layout import narrow_rows
from tl2triton.passes.optimize.staged_rows import unroll_staged_rows
from tl2triton.passes.optimize.strength import cheapen_conversions, share_reciprocals
from tl2triton.passes.run import Runner
from tl2triton.passes.serialize.guards import lift_guards
from tl2triton.passes.serialize.sequence import sequence_roles
from tl2triton.passes.serialize.transactions import arrive_after_copies
from tl2triton.passes.strip_schedule import strip_schedule

# fmt: off
CANONICALIZE: tuple[Pass, ...] = (
    # Leave the schedule to Triton, and make one program in lockstep of the warp roles.
    lay_out_prints, expand_intrinsics, arrive_after_copies, strip_schedule, sequence_roles,
    *LEGALIZE,
    # Decide which loops are axes of tiles and which are serial, and which thread runs an iteration.
    bound_parallel_loops, assign_iterations, retile_fills, simplify,
    lift_guards, even_out_loops, simplify,
    find_reductions, widen_loops, unroll_loops, separate_temporaries, simplify,
    trim_loops, simplify,
)
OPTIMIZE: tuple[Pass, ...] = (
    # Give buffers shapes that are cheap to hold as tiles, or no storage at all.
    widen_accumulators, split_buffers, simplify,
    collapse_rings, forward_copies, unroll_staged_rows, simplify,
    # Go faster.
    fold_accumulators, merge_blocks, fuse_steps, list_live_steps, confine_masks,
    cheapen_conversions, share_reciprocals, overlap_products, narrow_rows, skip_empty_loops,
)
FINALIZE: tuple[Pass, ...] = (
    # Leave every buffer one tile for the block, written in the order of its own axes.
    align_writes, simplify, fuse_multiply_adds, flush_subnormals, expand_locals,
)
# fmt: on
PASSES = (*CANONICALIZE, *OPTIMIZE, *FINALIZE)


def lower(program: Program, facts: Facts | None = None, options: Options | None = None) -> LoweredProgram:
    context = Context(without_schedule(program), facts or Facts(), options or Options(), list(program.notes))
    kernels = tuple(lower_kernel(kernel, context) for kernel in program.kernels)
    return LoweredProgram(context.program, kernels, tuple(context.notes))


def lower_kernel(kernel: Kernel, context: Context) -> LoweredKernel:
    with located(kernel.loc):
        runner = Runner(kernel, context)
        kernel = runner.run(kernel, PASSES)
        scratch = choose_storage(kernel, context)
        kernel, ordered = insert_barriers(kernel, context, scratch)
        runner.record("insert_barriers", kernel)
        return _plan_and_emit(kernel, runner, scratch, ordered)


def _plan_and_emit(
    kernel: Kernel, runner: Runner, scratch: list[Buffer], ordered: set[Buffer], tma_in_loops: bool = True
) -> LoweredKernel:
    """Plans and lowers a kernel; again without TMA in its loops, if ptxas would miscompile it with."""
    context = runner.context
    notes = list(context.notes)
    plan = make_plan(kernel, context, scratch, ordered, tma_in_loops)
    blocks = map_blocks(kernel, context, plan)
    emitted = vectorize(replace(kernel, swizzle=plan.swizzle), context, plan, blocks)
    lowered = runner.run_lowered(emitted, (*CLEANUP, *triton_workarounds(context)), show, verify)
    facts = context.facts
    target = TARGETS["sm_90"] if facts.standalone and facts.target is PORTABLE else facts.target
    if facts.standalone and target.has_wgmma:
        lowered = replace(lowered, body=settle_sums(lowered.body))
    hazards = Hazards(lowered.body, target)
    if not (hazards.with_tma and tma_in_loops):
        return runner.run_lowered(replace(lowered, body=hazards.guarded()), (), show, verify, after="ptxas_workarounds")
    reason = "ptxas would miscompile a product whose left operand stays in registers"
    context.notes[:] = [*notes, Note("access", kernel.name, "no tensor descriptors in loops", reason, kernel.loc)]
    return _plan_and_emit(kernel, runner, scratch, ordered, tma_in_loops=False)


def lower_device_function(
    kernel: Kernel, program: Program, inputs: Sequence[Buffer | Var], outputs: Sequence[Buffer]
) -> LoweredFunction:
    """A one-block kernel over tiles as a function that takes `inputs` and returns `outputs`."""
    context = Context(program)
    with located(kernel.loc):
        runner = Runner(kernel, context)
        # OPTIMIZE replaces buffers, and a device function's tiles belong to its caller.
        kernel = runner.run(kernel, (*CANONICALIZE, *FINALIZE))
        if scratch := choose_storage(kernel, context):
            raise UnsupportedError(f"{scratch[0].name} needs global scratch, which a device function does not have")
        emitted = emit_function(insert_barriers(kernel, context, ())[0], context, inputs, outputs)
        return runner.run_lowered(emitted, (*CLEANUP, *triton_workarounds(context)), show, verify)
