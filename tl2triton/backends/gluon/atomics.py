"""Atomics on shared and global memory: the hardware's own, or a loop of compare-and-swap."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.backends.gluon import clusters, ptx, ssa
from tl2triton.backends.gluon.memory import SHARED, Memory, memory_type
from tl2triton.backends.gluon.reductions import combined
from tl2triton.backends.gluon.words import from_bits, to_bits
from tl2triton.ir import build
from tl2triton.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, UINT16, UINT32, DType
from tl2triton.ir.expr import Buffer, Expr, Space
from tl2triton.ir.stmt import Atomic


def atomic(builder: Memory, stmt: Atomic) -> Expr:
    """Gives the old value."""
    buffer, value = stmt.target.buffer, builder.evaluate(stmt.value)
    if buffer.space in (Space.LOCAL, Space.FRAGMENT):
        return _in_registers(builder, stmt, value)
    dtype, found = memory_type(buffer), builder.destination(stmt.target)
    if found is None:
        return build.const(0, buffer.dtype)
    (place, guard), value = found, builder.named(build.cast(value, dtype), "value")
    if stmt.block is not None:
        if (key := (SHARED, builder.evaluate(stmt.block))) not in builder.known:
            (builder.known[key],) = builder.run(clusters.IN_BLOCK, *key, hint="theirs", acts=False)
        start = builder.known[key]
        builder.add(ssa.Write(replace(place, start=start), guard, value, iteration=builder.iteration, loc=builder.loc))
        return value
    hopper, space = builder.context.facts.target.capability >= 90, "shared" if buffer.on_chip else "global"
    adds_floats = stmt.op == "add" and (dtype in (FLOAT32, FLOAT16) or (dtype is BFLOAT16 and hopper))
    if adds_floats and not stmt.result and stmt.order == "relaxed":
        builder.add(ssa.Write(place, guard, value, adds=True, iteration=builder.iteration, loc=builder.loc))
        return value
    if stmt.order != "relaxed" or stmt.op == "load":
        builder.recent = {}
    address, test, size = builder.address(place), [build.all_of(guard)] * bool(guard), dtype.bits // 8
    order = {
        "load": {"release": "relaxed", "acq_rel": "acquire"},
        "store": {"acquire": "relaxed", "acq_rel": "release"},
    }
    kind = f"{order.get(stmt.op, {}).get(stmt.order, stmt.order)}.{'cta' if buffer.on_chip else 'gpu'}"
    if stmt.op == "load":
        old = from_bits(builder.run(ptx.load(space, size, size, bool(guard), kind), address, *test)[0], dtype)
    elif stmt.op == "store" and not stmt.result:
        builder.run(ptx.store(space, size, size, bool(guard), kind), address, to_bits(value), *test)
        return value
    elif operation := _native(stmt.op, dtype, adds_floats):
        returns = bool(stmt.result) or operation.startswith("exch") or stmt.order in ("acquire", "acq_rel")
        word = UINT16 if size == 2 else to_bits(value).dtype
        results = builder.run(
            ptx.atomic(space, kind, operation, word, returns, bool(guard)), address, to_bits(value), *test
        )
        old = from_bits(results[0], dtype) if returns else value
    else:
        old = _by_swapping(builder, stmt, space, kind, address, value, guard)
    return build.cast(old, buffer.dtype)


def _in_registers(builder: Memory, stmt: Atomic, value: Expr) -> Expr:
    old, partial = builder.read(stmt.target), builder.plan.partials.get(stmt.target.buffer.root)
    new = value if stmt.op in ("store", "exchange") else old
    if stmt.op not in ("store", "exchange", "load"):
        new = combined(stmt.op, old, value, bool(partial and partial.propagate_nan))
    builder.write(stmt.target, build.select(builder.writer, new, old) if partial else new)
    return old


def _native(op: str, dtype: DType, adds_floats: bool) -> str | None:
    if adds_floats and dtype.bits == 16:
        return f"add.noftz.{'f16' if dtype is FLOAT16 else 'bf16'}"
    if dtype.bits < 32 or (dtype.is_float and op in ("max", "min")):
        return None
    if op in ("add", "max", "min"):
        return f"{op}.{'f' if dtype.is_float else 's' if dtype.kind == 'int' and op != 'add' else 'u'}{dtype.bits}"
    return f"{'exch' if op in ('exchange', 'store') else op}.b{dtype.bits}"


def _by_swapping(
    builder: Memory, stmt: Atomic, space: str, kind: str, address: Expr, value: Expr, guard: ssa.Guard
) -> Expr:
    """Swaps the word that holds the element until no other thread has come between."""
    dtype, word = value.dtype, to_bits(value).dtype
    shift: Expr = build.const(0, word)
    if dtype.bits < 32:
        shift = build.cast(build.mul(build.binary("and", address, 3), 8), UINT32)
        address = build.binary("and", address, -4)
    seen, pending = (Buffer("seen", word, (), Space.LOCAL), 0), (Buffer("pending", BOOL, (), Space.LOCAL), 0)
    size, scope = word.bits // 8, kind.partition(".")[2]

    def element(bits: Expr) -> Expr:
        return from_bits(build.binary("shr", bits, shift), dtype)

    def updated(bits: Expr) -> Expr:
        old = build.cast(element(bits), stmt.target.dtype)
        new = value if stmt.op in ("exchange", "store") else combined(stmt.op, old, build.cast(value, old.dtype))
        change = build.binary("xor", to_bits(build.cast(new, dtype)), to_bits(element(bits)))
        return build.binary("xor", bits, build.binary("shl", change, shift))

    def is_needed(bits: Expr) -> Expr:
        return build.binary("ne", updated(bits), bits) if stmt.order == "relaxed" else build.TRUE

    def step() -> None:
        expected = builder.register(seen)
        (now,) = builder.run(
            ptx.atomic(space, kind, f"cas.b{word.bits}", word, True, False), address, expected, updated(expected)
        )
        builder.registers[seen] = now
        builder.registers[pending] = build.all_of((build.binary("ne", now, expected), is_needed(now)))

    test = build.all_of(guard)
    (builder.registers[seen],) = builder.run(ptx.load(space, size, size, True, f"relaxed.{scope}"), address, test)
    builder.registers[pending] = build.all_of((test, is_needed(builder.registers[seen])))
    builder.repeat_while(lambda: builder.register(pending), (seen, pending), step)
    return element(builder.register(seen))
