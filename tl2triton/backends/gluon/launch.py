"""Puts a kernel's function together: its arguments, its start, and the programs of its threads and of its producer."""

from __future__ import annotations

import math

from tl2triton.backends.emit import pointers
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.grid import PANEL_WIDTH, BlockMap, map_blocks
from tl2triton.backends.gluon import clusters, hopper, ptx, rings, ssa, tma
from tl2triton.backends.gluon.divergence import WARP
from tl2triton.backends.gluon.emit import Emitter
from tl2triton.backends.gluon.llvm_workarounds import keep_loops_whole, mark_ends, pin_updates
from tl2triton.backends.gluon.mbarriers import mbarriers_of
from tl2triton.backends.gluon.memory import SHARED
from tl2triton.backends.gluon.moves import move_instead_of_selecting
from tl2triton.backends.gluon.products import WARP_GROUP
from tl2triton.backends.gluon.registers import FEWEST, launched_warps
from tl2triton.backends.gluon.scalarize import ARRIVALS, Scalarizer
from tl2triton.backends.gluon.schedule import Grid
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.backends.gluon.vectorize import Vectorizer
from tl2triton.backends.gluon.words import Packer
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import BOOL, INT32
from tl2triton.ir.expr import Buffer, Load, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Store
from tl2triton.lir import nodes as lir
from tl2triton.lir import types
from tl2triton.lir.nodes import Argument, LoweredKernel, PointerArg, ScratchArg, Symbol
from tl2triton.lir.ops import call
from tl2triton.passes.analysis.trips import counted
from tl2triton.passes.context import Context

_ARENA_ROW = 128


def assemble(kernel: Kernel, context: Context, plan: Plan) -> LoweredKernel:
    builder, loc = Scalarizer(kernel, context, plan, context.scope(kernel)), kernel.loc
    launched, cluster = clusters.of_clusters(kernel), math.prod(kernel.cluster)
    blocks, warps = map_blocks(launched, context, Grid(kernel.swizzle)), launched_warps(kernel, plan)
    head = _head(builder, blocks, warps)
    if cluster > 1:
        head.append(ssa.Instruction(clusters.RANK, (), (rank := Var("rank"),), acts=False, loc=loc))
        for var, value in clusters.block_indices(kernel, launched, rank).items():
            head.append(ssa.Define(var, visit.substitute(value, builder.values), loc=loc))
    if plan.declarations:
        head.insert(0, ssa.Instruction(plan.declarations, loc=loc))
    if plan.producer:
        head += _with_producer(builder, plan.producer, warps)
    _start_threads(builder)
    builder.block(kernel.body)
    tma.drain(builder)
    body = keep_loops_whole(ssa.without_dead_code((*head, *_finished(builder))))
    body = mark_ends(move_instead_of_selecting(body if plan.has_wgmma else pin_updates(body)))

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
        name, copies = ("reserve_shared", ()) if cluster == 1 else ("reserve_in_cluster", (cluster.bit_length() - 1,))
        stmts.insert(0, lir.Do(call(name, types.VOID, rows, _ARENA_ROW, *copies), loc=loc))
    args: dict[object, Argument] = {**pointer_args, **emitter.scalars}  # type: ignore[dict-item]
    order: dict[object, int] = {param: n for n, param in enumerate(context.program.params)}
    descriptors = (tma.argument(described) for described, _ in tma.tensor_maps(plan))
    threads = f"{kernel.threads} threads" + (
        f" and a producer of {plan.producer.threads}" if plan.producer and plan.has_spare_warps else ""
    )
    context.note("launch", kernel.name, f"{threads}, {plan.shared_bytes} bytes of shared memory", loc=loc)
    return LoweredKernel(
        kernel,
        (*descriptors, *(args[param] for param in sorted(args, key=lambda param: order.get(param, len(order))))),
        tuple(stmts),
        blocks.grid,
        warps,
        1,
        cooperative=plan.cooperative,
        max_registers=plan.launch_registers,
        backend="gluon",
        shared_bytes=rows * _ARENA_ROW,
        cluster=cluster,
    )


def _head(builder: Scalarizer, blocks: BlockMap, warps: int) -> list[ssa.Node]:
    """The indices of the thread and the block."""
    kernel, plan, loc = builder.kernel, builder.plan, builder.kernel.loc
    # The mask tells LLVM the range.
    head: list[ssa.Node] = [
        ssa.Instruction(ptx.THREAD, (), (thread := Var("thread"),), acts=False, loc=loc),
        ssa.Define(kernel.thread, build.binary("and", thread, warps * WARP - 1), loc=loc),
    ]
    if warps * WARP > kernel.threads and not plan.has_spare_warps:
        # Triton launches a power of two of warps.
        leave = ptx.leave_with(FEWEST) if plan.divides_registers else ptx.EXIT
        is_spare = build.binary("ge", kernel.thread, kernel.threads)
        if kernel.threads % WARP == 0:  # ptxas then knows that no warp is parted.
            warp = Var("warp")
            head.append(ssa.Instruction(ptx.UNIFORM, (build.binary("shr", kernel.thread, 5),), (warp,), False, loc=loc))
            is_spare = build.binary("ge", warp, kernel.threads // WARP)
        head.append(ssa.Instruction(leave, (is_spare,), loc=loc))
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
    return head


def _start_threads(builder: Scalarizer) -> None:
    kernel, plan = builder.kernel, builder.plan
    for buffer in sorted(plan.private, key=lambda buffer: plan.storage[buffer].offset):
        index = Var("i")
        element = Load(buffer, (*build.unflatten(index, buffer.dims[:-1]), kernel.thread))
        zero = Store(element, build.const(0, buffer.dtype), loc=buffer.loc)
        builder.divergence.scope.bind(loop := counted(index, buffer.count // kernel.threads, (zero,), zero))
        builder.block((loop,))
    builder.initialize(mbarriers_of(kernel))
    rings.start(builder)


def _finished(builder: Scalarizer) -> ssa.Block:
    vectorizer = Vectorizer(builder)
    body = vectorizer.block(tuple(builder.nodes))
    body = (*builder.prologue, *body)
    return Packer(body, vectorizer.zero_unless, in_pairs=bool(builder.plan.products)).run(body)


def _with_producer(builder: Scalarizer, producer: Kernel, warps: int) -> list[ssa.Node]:
    """Sets up the rings. The warps after the kernel's own then run the producer, or nothing, and exit."""
    kernel, plan, loc = builder.kernel, builder.plan, builder.kernel.loc
    helper = Scalarizer(producer, builder.context, plan, builder.top)
    helper.starts, helper.values = builder.starts, dict(builder.values)
    builder.top.bind_range(producer.thread, 0, producer.threads)
    rings.start(helper)
    helper.block(producer.body)
    if producer.threads > WARP and plan.has_spare_warps:
        helper.run(ptx.AWAIT_ALL_COPIES)
    warp, first = Var("warp"), kernel.threads // WARP * plan.has_spare_warps

    def only(test: build.Operand, body: ssa.Block) -> ssa.Block:
        opaque = ssa.Instruction(
            ptx.OPAQUE, (build.as_expr(test),), (taken := Var("taken", BOOL),), acts=False, loc=loc
        )
        return opaque, ssa.Branch(taken, body, (), (), loc=loc)

    def written() -> ssa.Block:
        nodes, builder.nodes = tuple(builder.nodes), []
        return nodes

    for described, _ in tma.tensor_maps(plan):
        builder.run(hopper.PREFETCH_MAP, tma.address_of(builder, described))
    prefetches = written()
    rings.initialize(builder)
    builder.run(hopper.SHOW_BARRIERS)
    nodes = [
        ssa.Instruction(ptx.UNIFORM, (build.binary("shr", kernel.thread, 5),), (warp,), acts=False, loc=loc),
        *only(build.binary("eq", warp, first), prefetches),
        *only(build.binary("eq", kernel.thread, 0), written()),
        ssa.Call("barrier", loc=loc),
    ]
    index = ssa.Define(producer.thread, build.binary("and", kernel.thread, producer.threads - 1), loc=loc)
    if plan.loads_first:
        return [*nodes, *only(build.binary("lt", warp, producer.threads // WARP), (index, *_finished(helper)))]
    if warps > first + WARP_GROUP // WARP:
        leave = ptx.leave_with(FEWEST) if plan.role_registers else ptx.EXIT
        builder.run(leave, build.binary("ge", warp, first + WARP_GROUP // WARP))
    nodes += written()
    if plan.role_registers:
        builder.run(ptx.set_registers(plan.role_registers[1], False))
    builder.run(ptx.EXIT, build.binary("ge", warp, first + producer.threads // WARP))
    builder.add(index)
    nodes += only(
        build.binary("ge", warp, first), (*written(), *_finished(helper), ssa.Instruction(ptx.LEAVE, loc=loc))
    )
    if plan.role_registers:
        builder.run(ptx.set_registers(plan.role_registers[0], True))
    return nodes


def _pointer(buffer: Buffer) -> PointerArg:
    dtype = pointers.stored_type(buffer)
    return PointerArg(Symbol(buffer.name, types.Type(types.pointer(dtype))), buffer, dtype)
