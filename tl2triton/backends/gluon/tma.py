"""The instructions of a copy by TMA, and the descriptors that the host makes for them."""

from __future__ import annotations

from collections.abc import Iterator

from tl2triton.backends.gluon import hopper, ptx
from tl2triton.backends.gluon.boxes import TensorMap, coordinate, ends_of
from tl2triton.backends.gluon.memory import Memory
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.ir import build
from tl2triton.ir.dtypes import INT64
from tl2triton.ir.expr import Expr
from tl2triton.ir.stmt import Parallel
from tl2triton.lir import types
from tl2triton.lir.nodes import DescriptorArg, Symbol


def tensor_maps(plan: Plan) -> Iterator[tuple[TensorMap, int]]:
    """With their numbers among the PTX's parameters. They come first, and Triton adds a shape and strides to each."""
    parameter = 0
    for described in dict.fromkeys(box.map for box in plan.boxes.values()):
        yield described, parameter
        parameter += 1 + 2 * len(described.block)


def argument(described: TensorMap) -> DescriptorArg:
    tensor, dtype, block = described.tensor, described.dtype, described.block
    all_strides = tensor.strides or build.row_major([build.cast(extent, INT64) for extent in tensor.shape])
    shape, strides = (tuple(part[n] for n in described.dimensions) for part in (tensor.shape, all_strides))
    symbol = Symbol(f"{tensor.name}_desc", types.Type(types.descriptor(dtype, block)))
    return DescriptorArg(symbol, tensor.root, dtype, shape, strides, block, described.swizzle)


def address_of(builder: Memory, described: TensorMap) -> Expr:
    parameter = dict(tensor_maps(builder.plan))[described]
    return builder.run(hopper.tensor_map(parameter), hint=f"{described.tensor.name}_map", acts=False)[0]


def copy(builder: Memory, loop: Parallel, barrier: Expr | None = None) -> None:
    """By one whole warp. A load's bytes are counted at `barrier`."""
    box, ends = builder.plan.boxes[loop.axes[0]], ends_of(loop)
    assert ends
    _, near, far = ends
    assembly, described = hopper.tma(box.kind, len(box.map.block)), address_of(builder, box.map)
    for corner in box.pieces:
        builder.values.update((axis, build.const(n, axis.dtype)) for axis, n in zip(loop.axes, corner, strict=True))
        place = [coordinate(builder.evaluate(far.indices[n])) for n in reversed(box.map.dimensions)]
        builder.run(assembly, builder.unswizzled(builder.place(near)[0]), described, *place, *filter(None, [barrier]))
    if not barrier:
        builder.run(hopper.COMMIT_STORES)


def drain(builder: Memory) -> None:
    """Before a thread ends, since the block's shared memory may then go to another."""
    if any(box.kind != "load" for box in builder.plan.boxes.values()):
        builder.run(hopper.DRAIN_STORES)


def copy_in_place(builder: Memory, loop: Parallel, barrier: Expr | None) -> None:
    """A copy that stands among the work of the program's own threads."""
    box = builder.plan.boxes[loop.axes[0]]

    def work() -> None:
        if builder.has_roles and box.buffer in (builder.touched_by_threads if barrier else builder.written_by_threads):
            builder.run(ptx.PROXY_FENCE)
        if barrier:
            builder.run(hopper.expect_bytes(False), barrier, box.nbytes)
        copy(builder, loop, barrier)
        if builder.has_roles and not barrier:
            # An arrival may follow, and tell other roles that the buffer is free.
            builder.run(hopper.DRAIN_STORES)

    builder.in_first_warp(work)
