"""Shuffles, votes and reductions among the lanes of a warp."""

from __future__ import annotations

from collections.abc import Sequence

from tl2triton.backends.emit.scalars import working_type
from tl2triton.backends.gluon import ptx
from tl2triton.backends.gluon.builder import ALL_LANES
from tl2triton.backends.gluon.divergence import WARP
from tl2triton.backends.gluon.memory import Memory
from tl2triton.backends.gluon.reductions import combined
from tl2triton.backends.gluon.stmts import Combine
from tl2triton.backends.gluon.words import from_bits, to_bits
from tl2triton.ir import build
from tl2triton.ir.dtypes import BOOL, INT32, UINT32, UINT64
from tl2triton.ir.expr import Buffer, Expr, Op, Space, Var
from tl2triton.ir.stmt import Collective


def shuffled(builder: Memory, value: Expr, mode: str, lane: build.Operand) -> Expr:
    bits = to_bits(value)
    halves = [bits] if bits.dtype is UINT32 else [bits, build.binary("shr", bits, 32)]
    moved = [builder.run(ptx.shuffle(mode), half, lane, builder.lanes, hint="theirs", acts=False)[0] for half in halves]
    if len(moved) == 1:
        return from_bits(moved[0], value.dtype)
    low, high = (build.cast(half, UINT64) for half in moved)
    return from_bits(build.binary("or", low, build.binary("shl", high, 32)), value.dtype)


def collective(builder: Memory, stmt: Collective) -> Expr:
    """Under a guard every lane takes part, and those that it rules out offer nothing."""
    value, here = builder.named(builder.evaluate(stmt.value), stmt.result.name), build.all_of(builder.guard)
    if stmt.lane is not None:
        lane = build.cast(builder.evaluate(stmt.lane), INT32)
        if (lanes := builder.static(lane)) is not None:
            flips = set((lanes ^ builder.divergence.threads.index % WARP).tolist())
            if len(flips) == 1:
                return shuffled(builder, value, "bfly", flips.pop())
        return shuffled(builder, value, "idx", lane)
    if stmt.op == "match":
        (equal,) = builder.run(ptx.match(to_bits(value).dtype), to_bits(value), builder.lanes, acts=False)
        return equal if here is build.TRUE else build.binary("and", equal, builder.ballot(here))
    if stmt.op == "or" and stmt.group == WARP and (test := _voted(builder, stmt.value)):
        return builder.ballot(build.all_of([here, builder.evaluate(test)]))
    dtype = BOOL if value.dtype is BOOL else working_type(value.dtype)
    value = builder.named(
        build.select(here, build.cast(value, dtype), build.identity(stmt.op, dtype)), stmt.result.name
    )
    bits = [stmt.stride << n for n in reversed(range(stmt.group.bit_length() - 1))]
    if builder.lanes is ALL_LANES:
        total = _butterfly(builder, stmt.op, value, bits, stmt.result.name)
    else:
        total = _lane_by_lane(builder, stmt, value)
    return build.cast(total, stmt.result.dtype)


def _voted(builder: Memory, value: Expr) -> Expr | None:
    """The test, if each lane offers it as the bit of its own number."""
    if not (isinstance(value, Op) and value.name == "shl" and value.dtype is UINT32):
        return None
    bit, lanes = value.args[0], builder.static(builder.evaluate(value.args[1]))
    is_own = lanes is not None and (lanes == builder.divergence.threads.index % WARP).all()
    return bit.args[0] if is_own and isinstance(bit, Op) and bit.name == "cast" and bit.args[0].dtype is BOOL else None


def _butterfly(builder: Memory, op: str, value: Expr, bits: Sequence[int], hint: str, nan: bool = False) -> Expr:
    if sum(bits) == WARP - 1 and builder.lanes is ALL_LANES and op != "mul" and value.dtype in (INT32, UINT32):
        return builder.run(ptx.warp_reduce(op, value.dtype), value, hint=hint, acts=False)[0]
    for bit in bits:
        value = builder.named(combined(op, value, shuffled(builder, value, "bfly", bit), nan), hint)
    return value


def _lane_by_lane(builder: Memory, stmt: Collective, value: Expr) -> Expr:
    """A butterfly would lose the terms that pass through a lane which is not here."""
    total = Buffer(stmt.result.name, value.dtype, (), Space.LOCAL), 0
    own = build.binary("and", builder.kernel.thread, WARP - 1)
    first = build.binary("and", own, ~((stmt.group - 1) * stmt.stride))

    def step(member: Var) -> None:
        lane = build.add(first, build.mul(member, stmt.stride))
        bit = build.binary("and", build.binary("shr", builder.lanes, build.cast(lane, UINT32)), build.const(1, UINT32))
        is_here, so_far = build.cast(bit, BOOL), builder.register(total)
        theirs = shuffled(builder, value, "idx", build.select(is_here, lane, own))
        builder.registers[total] = build.select(is_here, combined(stmt.op, so_far, theirs), so_far)

    builder.registers[total] = build.identity(stmt.op, value.dtype)
    builder.repeat(build.const(stmt.group), "member", [total], step)
    return builder.register(total)


def combine(builder: Memory, stmt: Combine) -> None:
    how, buffer = builder.plan.partials[stmt.buffer], stmt.buffer
    for key in builder.registers_of(buffer) if stmt.lanes else ():
        total = _butterfly(builder, how.op, builder.register(key), stmt.lanes or (), buffer.name, how.propagate_nan)
        builder.registers[key] = total
