"""Stochastic rounding as PTX's `cvt.rs` has it: random bits are added to those that are dropped, and a carry rounds up.

One word serves two lanes of a 16-bit type, a half for each, or four lanes of a narrower one, 16 bits for each pair.
PTX does not say how a pair shares them. Here the odd lane takes the two bytes in the other order.
"""

from __future__ import annotations

import math
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import values
from tl2triton.frontend.builder import Builder, active
from tl2triton.frontend.values import Value
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import BFLOAT16, E2M1, E4M3, E5M2, FLOAT16, FLOAT32, UINT32, DType
from tl2triton.ir.expr import Expr, Load, Op, Var, post_order
from tl2triton.ir.stmt import For, Let, Parallel

_FORMATS = {BFLOAT16: (7, -126), FLOAT16: (10, -14), E4M3: (3, -6), E5M2: (2, -14), E2M1: (1, 0)}
"""The bits of each type's fraction, and its least exponent."""
_ZERO = build.const(0)


def rounded(value: Any, to: values.dtype, rbits: Any) -> Any:
    """An fp32 scalar or vector as one of its two neighbours in `to`, saturated."""
    parts, element = values.parts_of(value), to.element
    if parts[0].dtype is not FLOAT32 or element not in _FORMATS:
        hint = "it takes float32 to bfloat16, float16, float8_e4m3fn, float8_e5m2 or float4_e2m1fn"
        raise CompileError(f"there is no stochastic rounding from {parts[0].dtype} to {to}", hint=hint)
    word, served = values.integer(rbits, "rbits"), 2 if element.bits == 16 else 4
    parts = values.broadcast(parts, to.lanes) if to.lanes > 1 else parts
    lanes = [build.const(n % served) for n in range(len(parts))] if len(parts) > 1 else [_lane(word, served)]
    noise = (_random_bits(Value(build.cast(word, UINT32)), Value(build.cast(lane, UINT32)), element) for lane in lanes)
    return values.wrap([_carried(x, bits, element) for x, bits in zip(parts, noise, strict=True)])


def _random_bits(word: Value, lane: Value, element: DType) -> Value:
    """A lane's share of the word, lined up with the bits of an fp32 that `element` drops."""
    dropped = 23 - _FORMATS[element][0]
    if element.bits == 16:
        return word >> lane * 16 & (1 << dropped) - 1
    if element is E2M1:
        spread = word >> (lane >> 1) * 8 & 0x00FF00FF
        pair = (spread | spread >> 8) & 0xFFFF
    else:
        pair = word >> (lane >> 1) * 16 & 0xFFFF
    return (pair * 0x10001 >> (lane & 1) * 8 & 0xFFFF) << dropped - 16


def _carried(x: Expr, noise: Value, element: DType) -> Expr:
    def bits(value: build.Operand) -> Value:
        return Value(build.reinterpret(value, UINT32))

    def number(word: Value) -> Expr:
        return build.reinterpret(values.expr(word), FLOAT32)

    fraction, least = _FORMATS[element]
    size, kept = bits(x) & 0x7FFFFFFF, build.const(-1 << 23 - fraction, UINT32)
    if element.bits == 16:  # The conversion itself saturates the others.
        size = values.elementwise(lambda a, b: build.binary("min", a, b), size, bits(float(element.highest)))
    if element is BFLOAT16:
        size = (size + noise) & Value(kept)
    else:
        # The subnormals have the steps of the first normal numbers, so they are rounded among those.
        lift = build.select(build.binary("lt", number(size), 2.0**least), 2.0**least, 0.0)
        size = bits(build.sub(number((bits(build.add(number(size), lift)) + noise) & Value(kept)), lift))
    signed = number(size | bits(x) & Value(build.const(1 << 31, UINT32)))
    return build.cast(build.select(build.unary("isnan", x), x, signed), element)


def _lane(word: Expr, served: int) -> Expr:
    """A scalar's lane. TileLang makes vectors of the innermost loop's iterations, as far as they share the word."""
    builder = active()
    loops = [n for n, frame in enumerate(builder.frames) if frame.kind in ("loop", "parallel")] if builder else []
    if builder is None or not loops:
        return _ZERO
    head = builder.frames[loops[-1]].head
    if isinstance(head, Parallel):
        index, start, stop = head.axes[-1], _ZERO, head.extents[-1]
    elif isinstance(head, For) and head.kind == "vectorized":
        index, start, stop = head.var, head.start, head.stop  # type: ignore[assignment]
    else:
        return _ZERO
    width = math.gcd(served, builder.scope.divisor(build.sub(stop, start)))
    while width > 1 and not _is_shared(builder, loops[-1], word, index, start, width):
        width //= 2
    return build.binary("floormod", build.sub(index, start), width)


def _is_shared(builder: Builder, depth: int, word: Expr, index: Var, start: Expr, width: int) -> bool:
    """Whether `word` is the same in each run of `width` iterations of the loop that is open at `depth`."""
    items = (item for frame in builder.frames[depth:] for item in frame.items)
    body = [stmt for item in items for stmt in (item if isinstance(item, list) else (item,))]
    written, differing = visit.written(body), {index}
    first = build.add(start, build.mul(group := Var("group", index.dtype), width))
    builder.scope.bind_range(group, 0, (1 << 30) // width)

    def is_quotient(node: Expr) -> bool:
        """Whether it divides the index by enough."""
        if not isinstance(node, Op) or node.name not in ("floordiv", "truncdiv", "shr") or node.loads or node.is_bulky:
            return False
        whole = builder.expanded(node)
        lanes = {builder.scope.simplify(visit.substitute(whole, {index: build.add(first, n)})) for n in range(width)}
        return len(lanes) == 1 and differing.isdisjoint(lanes.pop().variables)

    def differs(root: Expr) -> bool:
        nodes = post_order(root, skip=is_quotient)
        return any(node in differing or (isinstance(node, Load) and node.buffer.root in written) for node in nodes)

    for stmt in visit.walk(body):
        if not isinstance(stmt, Let) or differs(stmt.value):
            differing.update(visit.bound_by(stmt))
    return not differs(word)
