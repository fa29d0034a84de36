"""Steers code that Triton will assemble by itself round a fault of ptxas 12.8 and 12.9.

They take the result of an fp32 `wgmma` for the constant that its sum started from, if an integer instruction reads it.
Our own builds reword the PTX instead. Here zero is added first, which LLVM must keep, and which changes only -0.0.
"""

from __future__ import annotations

from collections.abc import Iterator

from tl2triton.ir.dtypes import FLOAT32
from tl2triton.lir.nodes import Assign, Block, Call, Expand, If, Literal, Stmt, Value, parts
from tl2triton.lir.ops import Trait, call
from tl2triton.lir.rewrite import rewritten
from tl2triton.lir.visit import has_trait, map_blocks, map_operands, op_of, with_parts

_MOVES = ("reshape", "trans", "permute", "broadcast_to", "interleave", "take", "gather", "where", "finished", "opaque")
_ON_BITS = ("to_e4m3", "to_e5m2", "abs", "pick", "atomic_extreme", "atomic_xchg", "print")
_IN_FLOATS = ("fma", "exp2", "fast_exp")


def settle_sums(body: Block) -> Block:
    return tuple(_settled(body, set()))


def _settled(body: Block, sums: set[Value]) -> Iterator[Stmt]:
    """`sums` are the variables that may hold a product's result as it came. It is kept up to date."""

    def inner(block: Block, is_loop: bool) -> Block:
        for _ in range(1 + is_loop):
            own = set(sums)
            result = tuple(_settled(block, own))
            sums.update(own)
        return result

    def change(old: Value, new: Value) -> Value:
        if not _reads_bits(old):
            return new
        pairs = zip(parts(old), parts(new), strict=True)
        return with_parts(new, [call("+", x.type, x, 0.0) if _is_sum(was, sums) else x for was, x in pairs])

    for stmt in body:
        stmt = map_blocks(stmt, lambda block, stmt=stmt: inner(block, not isinstance(stmt, If)))  # type: ignore[misc]
        yield map_operands(stmt, lambda root: rewritten(root, change))
        if isinstance(stmt, Assign):
            (sums.add if _is_sum(stmt.value, sums) else sums.discard)(stmt.target)


def _is_sum(value: Value, sums: set[Value]) -> bool:
    if isinstance(value, Expand) or op_of(value) in _MOVES:
        return any(_is_sum(part, sums) for part in parts(value))
    return value in sums or (op_of(value) == "dot" and value.type.dtype is FLOAT32)


def _reads_bits(value: Value) -> bool:
    """A negation flips a bit, and most of libdevice looks at its argument's exponent."""
    if not isinstance(value, Call) or value.op in _IN_FLOATS:
        return False
    is_negation = (value.op == "*" and Literal(-1.0) in value.args) or (
        value.op == "-" and value.args[0] == Literal(0.0)
    )
    return is_negation or value.op in _ON_BITS or "bitcast" in dict(value.keywords) or has_trait(value, Trait.MATHS)
