"""Logic, shifts, and operations on fields of bits."""

import numpy as np

from tests.ptx.isa.table import Formula, computes
from tests.ptx.types import BITS, INTEGERS, bits_of, packed, size_of, unpacked

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_WORDS = ("u32", "s32", "u64", "s64")


def _each_bit(values):
    """A row of bits for each number, lowest first."""
    return np.unpackbits(unpacked(values, "u8"), axis=1, bitorder="little")


def _bit_length(values):
    return (_each_bit(values) * np.arange(1, 8 * values.itemsize + 1)).max(1)


def _shifted(shift, values, distance):
    """NumPy, like PTX, shifts everything out when the distance is the width or more."""
    return shift(values, np.minimum(distance, 8 * values.itemsize).astype(values.dtype))


def _low_ones(dtype, count):
    return ~_shifted(np.left_shift, ~np.zeros(1, dtype), count)


@computes(*LOGIC)
def logic(opcode):
    kind = opcode.type("pred", *BITS)
    return Formula(LOGIC[opcode.name], (kind,), (kind, kind))


@computes("not")
def invert(opcode):
    kind = opcode.type("pred", *BITS)
    return Formula(np.invert, (kind,), (kind,))


@computes("cnot")
def is_zero(opcode):
    kind = opcode.type(*BITS)
    return Formula(lambda a: a == 0, (kind,), (kind,))


@computes("lop3")
def lookup(opcode):
    def compute(a, b, c, table):
        terms = (
            (a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) * (table >> n & 1) for n in range(8)
        )
        return sum(terms)

    def with_predicate(a, b, c, table, other):
        return (result := compute(a, b, c, table)), LOGIC[logic](result != 0, other)

    if logic := opcode.take("and", "or"):
        return Formula(with_predicate, (opcode.type("b32"), "pred"), (*["b32"] * 4, "pred"))
    return Formula(compute, (opcode.type("b32"),), ("b32",) * 4)


@computes("shl", "shr")
def shift(opcode):
    kind = opcode.type(*BITS) if opcode.name == "shl" else opcode.type(*BITS, *INTEGERS)
    direction = np.left_shift if opcode.name == "shl" else np.right_shift
    return Formula(lambda a, distance: _shifted(direction, a, distance), (kind,), (kind, "u32"))


@computes("shf")
def funnel_shift(opcode):
    left, clamps = opcode.need("l", "r") == "l", opcode.need("clamp", "wrap") == "clamp"

    def compute(low, high, distance):
        both, distance = high.astype(np.uint64) << 32 | low, np.minimum(distance, 32) if clamps else distance & 31
        return both << distance >> 32 if left else both >> distance

    return Formula(compute, (opcode.type("b32"),), ("b32", "b32", "u32"))


@computes("popc", "clz")
def count(opcode):
    kind = opcode.type("b32", "b64")
    if opcode.name == "popc":
        return Formula(lambda a: _each_bit(a).sum(1), ("u32",), (kind,))
    return Formula(lambda a: 8 * a.itemsize - _bit_length(a), ("u32",), (kind,))


@computes("bfind")
def find_highest(opcode):
    kind, as_shift = opcode.type(*_WORDS), opcode.has("shiftamt")

    def compute(a):
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length == 0, -1, 8 * a.itemsize - length if as_shift else length - 1)

    return Formula(compute, ("u32",), (kind,))


@computes("fns")
def find_nth_set(opcode):
    def compute(mask, base, offset):
        distance = np.arange(32) - base[:, None].astype(np.int64)
        offset = offset[:, None].astype(np.int64)
        met = (_each_bit(mask) > 0) & np.where(offset == 0, distance == 0, distance * offset >= 0)
        found = met & (np.where(offset < 0, met[:, ::-1].cumsum(1)[:, ::-1], met.cumsum(1)) == abs(offset).clip(1))
        return np.where(found.any(1), found.argmax(1), -1)

    return Formula(compute, (opcode.type("b32"),), ("b32", "u32", "s32"))


@computes("brev")
def reverse(opcode):
    kind = opcode.type("b32", "b64")
    return Formula(lambda a: packed(np.packbits(_each_bit(a)[:, ::-1], axis=1, bitorder="little")), (kind,), (kind,))


@computes("bfe")
def extract_field(opcode):
    kind = opcode.type(*_WORDS)

    def compute(a, start, length):
        moved, length = _shifted(np.right_shift, a, start & 255), length & 255
        spare = 8 * size_of(kind) - np.minimum(length, 8 * size_of(kind))
        return _shifted(np.right_shift, _shifted(np.left_shift, moved, spare), spare)

    return Formula(compute, (kind,), (kind, "u32", "u32"))


@computes("bfi")
def insert_field(opcode):
    kind = opcode.type("b32", "b64")

    def compute(field, into, start, length):
        mask = _shifted(np.left_shift, _low_ones(bits_of(into.dtype), length & 255), start & 255)
        return into & ~mask | _shifted(np.left_shift, field, start & 255) & mask

    return Formula(compute, (kind,), (kind, kind, "u32", "u32"))


@computes("bmsk")
def field_mask(opcode):
    kept = {"clamp": 2**32 - 1, "wrap": 31}[opcode.need("clamp", "wrap")]

    def compute(start, length):
        return _shifted(np.left_shift, _low_ones(np.uint32, length & kept), start & kept)

    return Formula(compute, (opcode.type("b32"),), ("u32", "u32"))


@computes("szext")
def extend(opcode):
    kind, clamps = opcode.type("u32", "s32"), opcode.need("clamp", "wrap") == "clamp"

    def compute(a, length):
        spare = 32 - (np.minimum(length, 32) if clamps else length & 31)
        return _shifted(np.right_shift, _shifted(np.left_shift, a, spare), spare)

    return Formula(compute, (kind,), (kind, "u32"))


@computes("prmt")
def permute(opcode):
    def compute(a, b, selectors):
        nibbles = selectors[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
        chosen = ((b.astype(np.uint64) << 32 | a)[:, None] >> (nibbles & 7) * 8).astype(np.int8)
        return packed(np.where(nibbles & 8, chosen >> 7, chosen))

    return Formula(compute, (opcode.type("b32"),), ("b32",) * 3)
