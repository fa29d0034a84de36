"""The Gluon back end: its passes on tile IR in order, and then the steps to lowered IR."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from tl2triton.backends.emit import pointers
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.grid import PANEL_WIDTH, map_blocks
from tl2triton.backends.gluon import ptx, ssa
from tl2triton.backends.gluon.barriers import insert_barriers
from tl2triton.backends.gluon.divergence import WARP
from tl2triton.backends.gluon.emit import Emitter, mark_ends
from tl2triton.backends.gluon.fragments import assign_layouts
from tl2triton.backends.gluon.mbarriers import has_mbarriers, mbarriers_of, track_copies
from tl2triton.backends.gluon.memory import SHARED
from tl2triton.backends.gluon.moves import move_instead_of_selecting
from tl2triton.backends.gluon.normalize import check_expressible, cut_strips, keep_copies, name_scalars, shape_loops
from tl2triton.backends.gluon.ownership import settle_owners, update_once
from tl2triton.backends.gluon.prefetch import fetch_in_roles, prefetch_loads
from tl2triton.backends.gluon.products import plan_products
from tl2triton.backends.gluon.reductions import split_reductions
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.registers import FEWEST, divide_registers, fit_grid, launched_warps
from tl2triton.backends.gluon.roles import must_take_turns, plain_barriers, side_by_side
from tl2triton.backends.gluon.scalarize import ARRIVALS, Scalarizer
from tl2triton.backends.gluon.scans import expand_scans
from tl2triton.backends.gluon.shared import place_shared
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.backends.gluon.threads import add_threads
from tl2triton.backends.gluon.unrolling import place_locals
from tl2triton.backends.gluon.vectorize import Vectorizer
from tl2triton.backends.gluon.words import Packer
from tl2triton.errors import located
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Buffer, Load, Var
from tl2triton.ir.program import Kernel, Swizzle
from tl2triton.ir.stmt import Store
from tl2triton.lir import nodes as lir
from tl2triton.lir import types
from tl2triton.lir.nodes import Argument, LoweredKernel, PointerArg, ScratchArg, Symbol
from tl2triton.lir.ops import call
from tl2triton.lir.printer import show
from tl2triton.lir.verify import verify
from tl2triton.passes.analysis.trips import counted
from tl2triton.passes.canonicalize.fma import fuse_multiply_adds
from tl2triton.passes.canonicalize.loops import bound_parallel_loops
from tl2triton.passes.canonicalize.reductions import find_reductions
from tl2triton.passes.canonicalize.simplify import simplify
from tl2triton.passes.canonicalize.subnormals import flush_subnormals
from tl2triton.passes.canonicalize.views import resolve_views
from tl2triton.passes.context import Context, Pass
from tl2triton.passes.legalize import LEGALIZE
from tl2triton.passes.optimize.strength import share_reciprocals
from tl2triton.passes.run import Runner
from tl2triton.passes.serialize.guards import lift_guards
from tl2triton.passes.serialize.sequence import sequence_roles
from tl2triton.passes.serialize.transactions import arrive_after_copies
from tl2triton.passes.strip_schedule import strip_schedule

PlanningPass = Callable[[Kernel, Context, Plan], Kernel]

SERIALIZE: tuple[Pass, ...] = (arrive_after_copies, strip_schedule, sequence_roles)
"""For roles that run one after another."""
CONCURRENT: tuple[Pass | PlanningPass, ...] = (arrive_after_copies, side_by_side, track_copies)

# fmt: off
PASSES: tuple[Pass | PlanningPass, ...] = (
    keep_copies, *LEGALIZE,
    # Leave parallel loops of constant extents, products, and per-thread code.
    bound_parallel_loops, name_scalars, simplify, add_threads, settle_owners, find_reductions, shape_loops,
    update_once, simplify, share_reciprocals, fuse_multiply_adds, flush_subnormals, prefetch_loads, fetch_in_roles,
    cut_strips, simplify, expand_scans, split_reductions,
)
PLACE: tuple[PlanningPass, ...] = (
    # Decide which thread has what, and where. From here on the IR holds the statements of `stmts.py`.
    plan_products, assign_layouts, place_locals, place_shared, insert_barriers, fit_grid, divide_registers,
)
# fmt: on
_PLANNING = (
    side_by_side,
    keep_copies,
    settle_owners,
    prefetch_loads,
    cut_strips,
    expand_scans,
    split_reductions,
    *PLACE,
)
_ARENA_ROW = 128


@dataclass
class _Grid:
    swizzle: Swizzle | None
    scratch: Collection[Buffer] = ()
    persistent: bool = False
    cooperative: bool = False
    programs_per_sm: int = 1


def lower_kernel(kernel: Kernel, context: Context, frugal: bool = False) -> LoweredKernel:
    """Raises `Inexpressible` where the back end has no form for the kernel. A `frugal` plan asks less of the device."""
    if has_mbarriers(kernel) and context.facts.target.has_wgmma and not frugal:
        notes = list(context.notes)
        try:
            return _lower(kernel, context, Plan(), concurrent=True)
        except Inexpressible as refusal:
            context.notes[:] = notes
            context.note("loop", "roles", "do not run side by side", refusal.message, refusal.loc)
    return _lower(kernel, context, Plan(frugal))


def _lower(kernel: Kernel, context: Context, plan: Plan, concurrent: bool = False) -> LoweredKernel:
    def bound(step: Callable[..., Kernel]) -> Pass:
        def planning(kernel: Kernel, context: Context) -> Kernel:
            return step(kernel, context, plan)

        planning.__name__ = step.__name__
        return planning if step in _PLANNING else step

    with located(kernel.loc):
        runner = Runner(kernel, context)
        kernel = runner.run(kernel, (check_expressible, plain_barriers))
        if concurrent:
            kernel = runner.run(kernel, map(bound, CONCURRENT))
        elif must_take_turns(kernel, context, plan.frugal):
            kernel = runner.run(kernel, (*SERIALIZE, *LEGALIZE, lift_guards))
            runner.allow(strip_schedule)
        kernel = runner.run(kernel, map(bound, PASSES))
        runner.allow(resolve_views)
        kernel = runner.run(kernel, map(bound, PLACE))
        lowered = runner.run_lowered(_emit(kernel, context, plan), (), show, verify)
    for race in plan.races:
        race.warn(context)
    return lowered


def _emit(kernel: Kernel, context: Context, plan: Plan) -> LoweredKernel:
    builder, blocks = Scalarizer(kernel, context, plan), map_blocks(kernel, context, _Grid(kernel.swizzle))
    loc, warps = kernel.loc, launched_warps(kernel)
    # The mask tells LLVM the range.
    head: list[ssa.Node] = [
        ssa.Instruction(ptx.THREAD, (), (thread := Var("thread"),), acts=False, loc=loc),
        ssa.Define(kernel.thread, build.binary("and", thread, warps * WARP - 1), loc=loc),
    ]
    if warps * WARP > kernel.threads:
        # Triton launches a power of two of warps.
        leave = ptx.leave_with(FEWEST) if plan.divides_registers else ptx.EXIT
        head.append(ssa.Instruction(leave, (build.binary("ge", kernel.thread, kernel.threads),), loc=loc))
    head.append(ssa.Instruction(ptx.SHARED_BASE, (), (SHARED,), acts=False, loc=loc))
    for var, extent in zip(blocks.programs, blocks.grid, strict=True):
        builder.scope.bind_range(var, 0, extent)
    for var, value in blocks.bindings.items():
        if var not in kernel.blocks:
            builder.scope.bind_range(var, int(var is PANEL_WIDTH), build.const(INT32.highest))
        if (value := visit.substitute(value, builder.values)).variables:
            head.append(ssa.Define(var, value, loc=loc))
        else:
            builder.values[var] = value
    for buffer in sorted(plan.private, key=lambda buffer: plan.storage[buffer].offset):
        index = Var("i")
        element = Load(buffer, (*build.unflatten(index, buffer.dims[:-1]), kernel.thread))
        zero = Store(element, build.const(0, buffer.dtype), loc=buffer.loc)
        builder.divergence.scope.bind(loop := counted(index, buffer.count // kernel.threads, (zero,), zero))
        builder.block((loop,))
    builder.initialize(mbarriers_of(kernel))
    builder.block(kernel.body)
    vectorizer = Vectorizer(builder)
    body = vectorizer.block((*head, *builder.prologue, *builder.nodes))
    body = ssa.without_dead_code(Packer(body, vectorizer.zero_unless).run(body))
    body = mark_ends(move_instead_of_selecting(body))

    pointer_args: dict[Buffer, Argument] = {buffer: _pointer(buffer) for buffer in builder.starts}
    if plan.cooperative:
        pointer_args[ARRIVALS] = ScratchArg(pointer_args[ARRIVALS].symbol, INT32, 1, zeroed=True)
    emitter = Emitter(body, builder.top, context)
    emitter.loc = loc
    given = {var: tn.make("program_id", INT32, (), axis) for axis, var in enumerate(blocks.programs)}
    given |= {builder.starts[x]: pointers.as_integer(tn.scalar(arg.symbol)) for x, arg in pointer_args.items()}
    for var, tensor in given.items():
        if emitter.uses[var]:
            emitter.values[var] = emitter.assign(Symbol(var.name, tensor.type), tensor)
    stmts = emitter.block(body)
    if rows := -(-plan.shared_bytes // _ARENA_ROW):
        stmts.insert(0, lir.Do(call("reserve_shared", types.VOID, rows, _ARENA_ROW), loc=loc))
    args: dict[object, Argument] = {**pointer_args, **emitter.scalars}  # type: ignore[dict-item]
    order: dict[object, int] = {param: n for n, param in enumerate(context.program.params)}
    context.note(
        "launch", kernel.name, f"{kernel.threads} threads, {plan.shared_bytes} bytes of shared memory", loc=loc
    )
    return LoweredKernel(
        kernel,
        tuple(args[param] for param in sorted(args, key=lambda param: order.get(param, len(order)))),
        tuple(stmts),
        blocks.grid,
        warps,
        1,
        cooperative=plan.cooperative,
        max_registers=plan.launch_registers,
        backend="gluon",
        shared_bytes=rows * _ARENA_ROW,
    )


def _pointer(buffer: Buffer) -> PointerArg:
    dtype = pointers.stored_type(buffer)
    return PointerArg(Symbol(buffer.name, types.Type(types.pointer(dtype))), buffer, dtype)
