"""Integer arithmetic."""

import numpy as np

from tests.ptx.faults import Unsupported
from tests.ptx.isa.table import Formula, computes
from tests.ptx.types import DTYPES, INTEGERS, SHORT_PAIRS, SIGNED, bits_of, packed, pairwise, size_of, unpacked


def _doubled(kind):
    if size_of(kind) == 8:
        raise Unsupported("no product is wider than 64 bits")
    return f"{kind[0]}{16 * size_of(kind)}"


def _high(a, b):
    """The upper half of a product."""
    if a.itemsize < 8:
        return (a.astype(f"{a.dtype.kind}8") * b >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = a.view(np.uint64), b.view(np.uint64), 0xFFFFFFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + ((x & low) * (y >> 32) + (middle & low) >> 32)
    return (high - (a < 0) * y - (b < 0) * x).view(a.dtype)


def _product(opcode, kind):
    """The function, and the type of its result."""
    part = opcode.need("lo", "hi", "wide")
    if part == "wide":
        wide = DTYPES[_doubled(kind)]
        return (lambda a, b: a.astype(wide) * b.astype(wide)), _doubled(kind)
    return (np.multiply if part == "lo" else _high), kind


def _add_with_carry(a, b, carry=False):
    x, y = (value.view(bits_of(value.dtype)) for value in (a, b))
    total = x + y + carry
    return total, (total < x) | (carry & (total == x))


def _subtract_with_borrow(a, b, borrow=False):
    x, y = (value.view(bits_of(value.dtype)) for value in (a, b))
    return x - y - borrow, (x < y) | (borrow & (x == y))


def _carrying(opcode, compute, kinds):
    carry_in, carry_out = opcode.name.endswith("c"), opcode.has("cc")
    function = compute if carry_out else lambda *operands: compute(*operands)[0]
    return Formula(function, kinds[-1:], kinds, carry_in=carry_in, carry_out=carry_out)


@computes("add", "sub", "addc", "subc")
def add(opcode):
    kind = opcode.type(*INTEGERS, *SHORT_PAIRS) if opcode.name == "add" else opcode.type(*INTEGERS)
    adds = opcode.name.startswith("add")
    if opcode.name.endswith("c") or "cc" in opcode.modifiers:
        return _carrying(opcode, _add_with_carry if adds else _subtract_with_borrow, (kind, kind))
    compute = np.add if adds else np.subtract
    if kind == "s32" and opcode.has("sat"):
        return Formula(lambda a, b: compute(a.astype(np.int64), b).clip(-(2**31), 2**31 - 1), (kind,), (kind, kind))
    return Formula(pairwise(compute, kind), (kind,), (kind, kind))


@computes("mul")
def multiply(opcode):
    kind = opcode.type(*INTEGERS)
    product, result = _product(opcode, kind)
    return Formula(product, (result,), (kind, kind))


@computes("mad", "madc")
def multiply_add(opcode):
    kind = opcode.type(*INTEGERS)
    product, result = _product(opcode, kind)
    if opcode.name == "madc" or "cc" in opcode.modifiers:
        return _carrying(opcode, lambda a, b, *rest: _add_with_carry(product(a, b), *rest), (kind, kind, result))
    return Formula(lambda a, b, c: product(a, b) + c, (result,), (kind, kind, result))


@computes("mul24", "mad24")
def multiply_24_bits(opcode):
    kind, shift = opcode.type("u32", "s32"), {"lo": 0, "hi": 16}[opcode.need("lo", "hi")]

    def compute(a, b, c=0):
        return ((a << 8 >> 8).astype(np.int64) * (b << 8 >> 8) >> shift) + c

    return Formula(compute, (kind,), (kind,) * (2 if opcode.name == "mul24" else 3))


@computes("div", "rem")
def divide(opcode):
    """Both truncate. The ISA leaves a division by zero unspecified; here it gives all ones."""
    kind, wants_remainder = opcode.type(*INTEGERS), opcode.name == "rem"

    def compute(a, b):
        remainder = np.fmod(a, b)
        return np.where(b == 0, ~b, remainder if wants_remainder else (a - remainder) // b)

    return Formula(compute, (kind,), (kind, kind))


@computes("abs", "neg")
def sign(opcode):
    kind = opcode.type(*SIGNED)
    return Formula(np.abs if opcode.name == "abs" else np.negative, (kind,), (kind,))


@computes("min", "max")
def extreme(opcode):
    kind, choose = opcode.type(*INTEGERS, *SHORT_PAIRS), np.minimum if opcode.name == "min" else np.maximum
    if kind in ("s32", "s16x2") and opcode.has("relu"):
        return Formula(pairwise(lambda a, b: np.maximum(choose(a, b), 0), kind), (kind,), (kind, kind))
    return Formula(pairwise(choose, kind), (kind,), (kind, kind))


@computes("sad")
def sum_of_absolute_difference(opcode):
    kind = opcode.type(*INTEGERS)
    return Formula(lambda a, b, c: c + np.where(a < b, b - a, a - b), (kind,), (kind,) * 3)


@computes("vabsdiff4")
def absolute_differences_of_bytes(opcode):
    (_, left, right), adds = (opcode.type("u32", "s32") for _ in range(3)), opcode.has("add")

    def compute(a, b, c):
        differences = abs(unpacked(a, f"{left[0]}8").astype(np.int64) - unpacked(b, f"{right[0]}8"))
        return differences.sum(1) + c if adds else packed(differences.astype(np.uint8))

    return Formula(compute, ("b32",), ("b32",) * 3)


@computes("dp4a", "dp2a")
def dot_product(opcode):
    left, right = opcode.type("u32", "s32"), opcode.type("u32", "s32")
    width = 8 if opcode.name == "dp4a" else 16
    part = slice(4) if width == 8 else {"lo": slice(2), "hi": slice(2, 4)}[opcode.need("lo", "hi")]

    def compute(a, b, c):
        return (unpacked(a, f"{left[0]}{width}").astype(np.int64) * unpacked(b, f"{right[0]}8")[:, part]).sum(1) + c

    return Formula(compute, ("b32",), ("b32",) * 3)
