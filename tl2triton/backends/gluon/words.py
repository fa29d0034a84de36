"""Values narrower than a register: their bits, their packing into words, and their conversion two at a time."""

from __future__ import annotations

from collections.abc import Sequence

from tl2triton.backends.gluon import ptx, ssa
from tl2triton.backends.gluon.assembly import operands
from tl2triton.backends.gluon.prefetch import is_zero
from tl2triton.backends.gluon.products import PTX_TYPES
from tl2triton.ir import build, dtypes, visit
from tl2triton.ir.algebra import Scope, conjuncts, is_power_of_two, padded
from tl2triton.ir.dtypes import (
    BFLOAT16,
    BOOL,
    E4M3,
    E5M2,
    FLOAT16,
    FLOAT32,
    INT8,
    INT32,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    DType,
)
from tl2triton.ir.expr import Apply, Const, Expr, Op, Var
from tl2triton.lir.nodes import Assembly

_NARROW = (FLOAT16, BFLOAT16, E4M3, E5M2)
_EXACT_IN_FP32 = ("add", "sub", "mul", "min", "max", "neg", "abs")
"""Operations on narrow floats that give the same result when done in fp32 and then rounded."""


def to_bits(value: Expr) -> Expr:
    """A value's bits in the low end of a 32- or 64-bit word."""
    bits = value.dtype.bits
    unsigned = value if value.dtype is BOOL else build.reinterpret(value, dtypes.integer(bits, signed=False))
    return build.cast(unsigned, UINT64 if bits == 64 else UINT32)


def from_bits(word: Expr, dtype: DType) -> Expr:
    return build.reinterpret(build.cast(word, dtypes.integer(dtype.bits, signed=False)), dtype)


def _apply(assembly: Assembly, *args: build.Operand) -> Expr:
    return Apply(assembly, operands(assembly, args), assembly.results[0])


def packed(values: Sequence[Expr]) -> Expr:
    """Values side by side in one word, lowest first. `Packer` decides how."""
    return to_bits(values[0]) if len(values) == 1 else Apply(packed, tuple(values), UINT32)


def field(word: Expr, position: int, dtype: DType) -> Expr:
    """One of the values in a word."""
    return from_bits(word, dtype) if dtype.bits >= 32 else Apply(field, (word, build.const(position)), dtype)


class Packer:
    """Keeps narrow values in their words for as long as it can."""

    def __init__(self, body: ssa.Block, zero_unless: dict[Var, ssa.Guard], in_pairs: bool) -> None:
        self.in_pairs = in_pairs
        self.definitions = {node.var: node.value for node in ssa.walk(body) if isinstance(node, ssa.Define)}
        self.zero_unless = zero_unless
        self.rewrite = visit.bottom_up(self._changed)
        self.spell = visit.bottom_up(self._spelt)
        self._meanings: dict[Expr, Expr] = {}

    def run(self, body: ssa.Block) -> ssa.Block:
        for var, value in self.definitions.items():
            self._meanings[var] = self.meaning(self.rewrite(value))
        return ssa.map_values(body, lambda node: self.spell(self.rewrite(node)))

    def meaning(self, node: Expr) -> Expr:
        return self._meanings.get(node, node)

    def _changed(self, node: Expr) -> Expr:
        if isinstance(node, Apply):
            return self._packed(node.args) if node.function is packed else node
        if not isinstance(node, Op):
            return node
        if node.name == "select" and is_zero(node.args[2]) and self._is_zero_unless(node.args[1], node.args[0]):
            return node.args[1]
        if node.name == "add" and node.dtype is INT32:
            return self._dotted(node) or node
        source = node.args[0].dtype
        if node.name == "cast" and source in _NARROW and (node.dtype is FLOAT32 or node.dtype in _NARROW):
            return build.cast(self._widened(node.args[0]), node.dtype)
        if node.name in _EXACT_IN_FP32 and source in (BFLOAT16, E4M3, E5M2):
            return build.cast(Op(node.name, tuple(map(self._widened, node.args)), FLOAT32), node.dtype)
        return node

    def _byte_factors(self, node: Expr) -> list[Expr]:
        """Those of a product of two bytes of words."""
        node = self.meaning(node)
        factors = [self.meaning(x) for x in node.args] if isinstance(node, Op) and node.name == "mul" else []
        found = [x.args[0] for x in factors if isinstance(x, Op) and x.name == "cast" and self._field(x.args[0])]
        return found if len(found) == 2 and all(x.dtype in (INT8, UINT8) for x in found) else []

    def _dotted(self, total: Expr) -> Expr | None:
        """A sum that ends in four such products, as one instruction."""
        pairs: list[list[Expr]] = []
        while len(pairs) < 4:
            node = self.meaning(total)
            if factors := self._byte_factors(node):
                total = build.const(0)
            elif isinstance(node, Op) and node.name == "add":
                last = int(bool(self._byte_factors(node.args[1])))
                factors, total = self._byte_factors(node.args[last]), node.args[1 - last]
            if not factors:
                return None
            pairs.insert(0, factors)
        sides = list(zip(*pairs, strict=True))
        if any(
            len({x.dtype for x in side}) > 1 or len({(self._field(x) or [0])[0] for x in side}) > 2 for side in sides
        ):
            return None
        return _apply(ptx.dot_bytes(*(side[0].dtype for side in sides)), *map(self._packed, sides), total)

    def _is_zero_unless(self, value: Expr, test: Expr) -> bool:
        while value not in self.zero_unless:
            value = self.definitions.get(value, value)  # type: ignore[call-overload]
            if not (isinstance(value, Op) and value.name in ("cast", "reinterpret")):
                return False
            value = value.args[0]
        return set(conjuncts(test)) <= set(self.zero_unless[value])  # type: ignore[index]

    def _field(self, node: Expr) -> tuple[Expr, int] | None:
        node = self.meaning(node)
        while (
            isinstance(node, Op) and node.name in ("reinterpret", "cast") and node.args[0].dtype.bits == node.dtype.bits
        ):
            if node.name == "cast" and not (node.dtype.is_integer and node.args[0].dtype.is_integer):
                return None
            node = self.meaning(node.args[0])
        return (
            (node.args[0], build.as_int(node.args[1]) or 0)
            if isinstance(node, Apply) and node.function is field
            else None
        )

    def _rounded(self, node: Expr) -> Expr | None:
        """The fp32 value that a narrow float is made of."""
        node = self.meaning(node)
        if isinstance(node, Const) and node.dtype in _NARROW and abs(node.value) <= node.dtype.highest:
            return build.cast(node, FLOAT32)
        is_cast = isinstance(node, Op) and node.name == "cast" and node.dtype in _NARROW
        return node.operands[0] if is_cast and node.operands[0].dtype is FLOAT32 else None

    def _widened(self, node: Expr) -> Expr:
        dtype, place = node.dtype, self._field(node)
        if isinstance(node, Const):
            return build.cast(node, FLOAT32)
        if dtype is BFLOAT16 and (wide := self._rounded(node)):
            return build.reinterpret(_apply(ptx.narrow_pair("bf16"), 0.0, wide), FLOAT32)
        if dtype is BFLOAT16 and place:
            word, high = place
            bits = build.binary("and", word, build.const(0xFFFF0000, UINT32)) if high else build.binary("shl", word, 16)
            return build.reinterpret(bits, FLOAT32)
        if dtype.bits == 8 and place:
            pair = _apply(ptx.widen_pair(PTX_TYPES[dtype], place[1] // 2), place[0])
            return build.cast(field(pair, place[1] % 2, FLOAT16), FLOAT32)
        return build.cast(node, FLOAT32)

    def _packed(self, values: tuple[Expr, ...], as_they_are: bool = False) -> Expr:
        size, places = values[0].dtype.bits // 8, [self._field(value) for value in values]
        if all(isinstance(self.meaning(value), Const) and is_zero(self.meaning(value)) for value in values):
            return build.const(0, UINT32)
        words = list(dict.fromkeys(place[0] for place in places if place))
        if None not in places and len(words) <= 2:
            order = [
                4 * words.index(word) + position * size + n
                for word, position in filter(None, places)
                for n in range(size)
            ]
            if order == list(range(len(order))):
                return words[0]
            return _apply(ptx.PERMUTE, words[0], words[-1], sum(byte << 4 * n for n, byte in enumerate(order)))
        meanings = [self.meaning(value) for value in values]
        choices = (
            [x for x in meanings if isinstance(x, Op) and x.name == "select" and x.args[0] is meanings[0].operands[0]]
            if meanings[0].operands
            else []
        )
        if len(choices) == len(values) and max(choice.depth for choice in choices) < 32:
            then, otherwise = (tuple(choice.args[arm] for choice in choices) for arm in (1, 2))
            if not any(isinstance(self.meaning(x), Op) and self.meaning(x).name == "select" for x in otherwise):  # type: ignore[attr-defined]
                return build.select(choices[0].args[0], self._packed(then), self._packed(otherwise))
        if len(values) > 2:
            return _apply(ptx.PERMUTE, self._packed(values[:2]), self._packed(values[2:]), 0x5410)
        if size == 2 and self.in_pairs and not as_they_are and (both := self._lanewise(*meanings)):
            return both
        low, high = map(self._rounded, values)
        if low and high:
            return _apply(ptx.narrow_pair(PTX_TYPES[values[0].dtype]), low, high)
        return _apply(ptx.PERMUTE, to_bits(values[0]), to_bits(values[1]), 0x5410 if size == 2 else 0x40)

    def _lanewise(self, low: Expr, high: Expr) -> Expr | None:
        """One operation on both halves of a word, as unpacking a quantised weight has."""
        low, high = (self._same_low_half(value) for value in (low, high))
        if not (isinstance(low, Op) and isinstance(high, Op) and (low.name, low.dtype) == (high.name, high.dtype)):
            return None
        if low.dtype is FLOAT16 and low.name in ("add", "sub", "mul") and max(low.depth, high.depth) < 32:
            return _apply(
                ptx.pair_operation(low.name, "f16"), *map(self._packed, zip(low.args, high.args, strict=True))
            )
        (low, mask, number), (high, *others) = map(self._masked, (low, high))
        if not mask or others != [mask, number] or mask + number > 0xFFFF:
            return None
        both = self._packed((build.cast(low, UINT16), build.cast(high, UINT16)), as_they_are=True)
        return build.add(
            build.binary("and", both, build.const(mask * 0x10001, UINT32)), build.const(number * 0x10001, UINT32)
        )

    def _same_low_half(self, node: Expr) -> Expr:
        node = self.meaning(node)
        while isinstance(node, Op) and min(node.dtype.bits, node.args[0].dtype.bits) >= 16:
            is_between_integers = node.name == "cast" and node.dtype.is_integer and node.args[0].dtype.is_integer
            if not (is_between_integers or (node.name == "reinterpret" and node.args[0].dtype.is_integer)):
                break
            node = self.meaning(node.args[0])
        return node

    def _masked(self, node: Expr) -> tuple[Expr, int, int]:
        """The low half of a value as `(x & mask) + number`. The mask is 0 if it has no such form."""
        node, total = self._same_low_half(node), 0
        while isinstance(node, Op) and node.dtype.is_integer and (number := build.as_int(node.args[-1])) is not None:
            if node.name == "and" or (node.name == "floormod" and is_power_of_two(number)):
                return node.args[0], (number - (node.name == "floormod")) & 0xFFFF, total & 0xFFFF
            if node.name not in ("add", "sub"):
                break
            total += number if node.name == "add" else -number
            node = self._same_low_half(node.args[0])
        low, high = Scope().bounds(node) if node.dtype.is_integer else (-1, 0)
        return node, padded(high + 1) - 1 if low >= 0 else 0, total & 0xFFFF

    @staticmethod
    def _spelt(node: Expr) -> Expr:
        if isinstance(node, Apply) and node.function is field:
            return from_bits(
                build.binary("shr", node.args[0], (build.as_int(node.args[1]) or 0) * node.dtype.bits), node.dtype
            )
        return node
