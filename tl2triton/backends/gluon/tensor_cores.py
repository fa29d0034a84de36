"""The `mma` and `ldmatrix` instructions that a program names itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from tl2triton.backends.gluon import ptx, words
from tl2triton.backends.gluon.assembly import acting, braced, numbered, outputs, placeholders
from tl2triton.backends.gluon.memory import Memory, memory_type
from tl2triton.backends.gluon.products import PTX_TYPES
from tl2triton.backends.gluon.shared import CHUNK
from tl2triton.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT4, INT32, UINT4, UINT32, DType
from tl2triton.ir.expr import Expr, Load, Space
from tl2triton.ir.intrinsics import Mma
from tl2triton.ir.stmt import Intrinsic
from tl2triton.lir.nodes import Assembly

_OPERANDS = {**PTX_TYPES, INT4: "s4", UINT4: "u4", FLOAT64: "f64"}
_TOTALS = {FLOAT16: "f16", FLOAT32: "f32", FLOAT64: "f64", INT32: "s32"}


def instruction(builder: Memory, stmt: Intrinsic) -> list[Expr] | None:
    """Gives the outputs, unless the device or the layout of shared memory has no such instruction."""
    found = _multiply(builder, stmt) if isinstance(stmt.op, Mma) else _load_matrices(builder, stmt)
    dtype = stmt.outputs[0].dtype
    return found and [words.field(word, n, dtype) for word in found for n in range(max(32 // dtype.bits, 1))]


def _registers(values: Sequence[Expr]) -> list[Expr]:
    each = 32 // values[0].dtype.bits
    return [words.packed(values[n : n + each]) for n in range(0, len(values), each)] if each else list(values)


@cache
def _mma(op: Mma) -> Assembly:
    word: DType = FLOAT64 if op.left is FLOAT64 else UINT32
    total = UINT32 if op.total is FLOAT16 else op.total
    a, b = (numbered(name, count // op.run, word) for name, count in zip("ab", op.counts, strict=False))
    c = numbered("c", op.counts[2] * op.total.bits // total.bits, total)
    places = numbered("e", op.selector is not None, UINT32)
    shape, kinds = f"m{op.rows}n8k{op.depth}", f"{_OPERANDS[op.left]}.{_OPERANDS[op.right]}"
    opcode = f"mma{'.sp' * len(places)}.sync.aligned.{shape}.row.col{'.satfinite' * op.saturates}"
    operands = ", ".join(map(braced, (outputs(len(c)), placeholders(a), placeholders(b), placeholders(c))))
    lines = [
        f"{opcode}.{_TOTALS[op.total]}.{kinds}.{_TOTALS[op.total]}",
        f"{operands}{f', {{e0}}, {op.selector}' * len(places)};",
    ]
    return acting(f"mma_{shape}_{_OPERANDS[op.left]}", lines, [total] * len(c), **a, **b, **c, **places)


def _multiply(builder: Memory, stmt: Intrinsic) -> list[Expr] | None:
    op, values = stmt.op, [builder.evaluate(arg) for arg in stmt.args]
    is_new = (op.left.is_float and op.left.bits == 8) or (op.left is FLOAT64 and op.rows == 16)
    if is_new and builder.context.facts.target.capability < 90:
        return None
    left, right, totals, places = op.split(values)
    totals = _registers(totals) if op.total is FLOAT16 else totals
    results = builder.run(_mma(op), *_registers(left), *_registers(right), *totals, *places, hint="total", acts=False)
    return [result if op.total is FLOAT16 else words.to_bits(result) for result in results]


def _sources(node: Expr) -> Iterator[Load]:
    if isinstance(node, Load):
        yield node
    else:
        yield from (load for operand in node.operands if operand.loads for load in _sources(operand))


def _load_matrices(builder: Memory, stmt: Intrinsic) -> list[Expr] | None:
    loads = list(dict.fromkeys(load for arg in stmt.args for load in _sources(arg)))
    if not loads or any(load.buffer is not loads[0].buffer for load in loads):
        return None
    buffer, size = loads[0].buffer, memory_type(loads[0].buffer).bits // 8
    if buffer.space is not Space.SHARED or len(loads) * size != CHUNK:
        return None
    first, *others = (builder.place(load)[0] for load in loads)
    is_row = all(x.base is first.base and x.offset == first.offset + n * size for n, x in enumerate(others, 1))
    if not is_row or first.alignment < CHUNK or first.offset % CHUNK:
        return None
    return list(builder.run(ptx.load_matrices(stmt.op.count, stmt.op.transposed), builder.address(first), hint="row"))
