"""The operations of the lowered IR: each one's spelling, result type, effect and traits.

A new device helper is a function in `codegen/helpers.py` and a row here. Inline assembly goes in such a helper, whose
row then states its effect.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from tl2triton.ir.dtypes import BOOL, E4M3, E5M2, INT32
from tl2triton.ir.ops import FUNCTIONS
from tl2triton.ir.verify import InvalidIR
from tl2triton.lir import type_rules as rules
from tl2triton.lir.nodes import Call, lift
from tl2triton.lir.type_rules import ANY, BITS, INTEGERS, NUMBERS, Rule, elementwise
from tl2triton.lir.types import STATIC, VOID, Type


class Effect(enum.Enum):
    NONE = enum.auto()
    READS = enum.auto()
    """The result depends on memory."""
    ACTS = enum.auto()
    """The operation must happen, once and in its place."""


class Form(enum.Enum):
    """How an operation is written. In the last three, the first argument is the `x` or the `f`."""

    FUNCTION = "spelling(...)"
    OPERATOR = "x spelling y"
    METHOD = "x.spelling(...)"
    ATTRIBUTE = "x.spelling"
    INDIRECT = "f(...)"


class Trait(enum.Flag):
    """What passes need to know of an operation, beside its effect."""

    NONE = 0
    COMPARES = enum.auto()
    DIVIDES = enum.auto()
    """It may fail where its last operand is zero."""
    MAKES_TENSOR = enum.auto()
    """The result is a run-time value even if every argument is a constant."""
    FILLS = enum.auto()
    """The result has one value in every element."""
    RECASTS = enum.auto()
    """The result is its first operand, in another type or shape."""
    LOADS = enum.auto()
    TMA = enum.auto()
    AWAITS = enum.auto()
    """It is known to wait for a matmul whose result it takes."""
    LOOPS = enum.auto()
    """Its machine code may hold a loop."""
    MATHS = enum.auto()
    """It may call libdevice."""
    ASSERTS = enum.auto()
    """It does nothing unless Triton compiles with `debug`."""


@dataclass(frozen=True)
class Op:
    spelling: str
    """For a function, a dotted name under `tl` or `libdevice`, or `helpers.<name>` for one of `codegen/helpers.py`."""
    result: Rule | None
    """None where only the call itself can say."""
    effect: Effect
    traits: Trait = Trait.NONE
    form: Form = Form.FUNCTION
    named: tuple[str | None, ...] = ()
    """By position, the keywords that people give its arguments."""


NONE, READS, ACTS = Effect


def _operator(spelling: str, result: Rule, traits: Trait = Trait.NONE) -> Op:
    return Op(spelling, result, NONE, traits, Form.OPERATOR)


def _maths() -> dict[str, Op]:
    """`<name>` and `fast_<name>`, for each form of a function that the tile IR has."""
    traits = dict.fromkeys(("sin", "cos", "tan", "fmod"), Trait.LOOPS)
    traits |= dict.fromkeys(("exp", "fast_exp", "exp2"), Trait.AWAITS)
    return {
        name: Op(spelling, rules.maths(function.arity), NONE, Trait.MATHS | traits.get(name, Trait.NONE))
        for precise, function in FUNCTIONS.items()
        for name, spelling in ((precise, function.precise), (f"fast_{precise}", function.fast))
        if spelling
    }


_INTEGER_ARITHMETIC = elementwise(2, INTEGERS, weak=True)
_ALONG = (None, "axis", "combine_fn")
_COMBINERS = ("mul", "or", "and", "xor", "max", "min", "max_nan", "min_nan")
_ATOMICS = ("add", "max", "min", "and", "or", "xor", "xchg")

OPS: dict[str, Op] = {
    # Arithmetic.
    "+": _operator("+", rules.add),
    "-": _operator("-", rules.arithmetic),
    "*": _operator("*", rules.arithmetic),
    "/": _operator("/", elementwise(2, ("float",), weak=True), Trait.DIVIDES),
    **{sign: _operator(sign, _INTEGER_ARITHMETIC, Trait.DIVIDES) for sign in ("//", "%")},
    **{sign: _operator(sign, _INTEGER_ARITHMETIC) for sign in ("<<", ">>")},
    **{sign: _operator(sign, elementwise(2, BITS, weak=True)) for sign in "&|^"},
    **{sign: _operator(sign, rules.compare, Trait.COMPARES) for sign in ("<", "<=", ">", ">=", "==", "!=")},
    "neg": _operator("-", elementwise(1, INTEGERS)),
    "~": _operator("~", elementwise(1, BITS)),
    "not": _operator("not", rules.condition),
    "cdiv": Op("tl.cdiv", _INTEGER_ARITHMETIC, NONE, Trait.DIVIDES),
    "floordiv": Op("helpers.floordiv", _INTEGER_ARITHMETIC, NONE, Trait.DIVIDES),
    "floormod": Op("helpers.floormod", _INTEGER_ARITHMETIC, NONE, Trait.DIVIDES),
    "ceildiv": Op("helpers.ceildiv", _INTEGER_ARITHMETIC, NONE, Trait.DIVIDES),
    "minimum": Op("tl.minimum", rules.extreme, NONE),
    "maximum": Op("tl.maximum", rules.extreme, NONE),
    "abs": Op("tl.abs", elementwise(1, NUMBERS), NONE),
    "where": Op("tl.where", rules.where, NONE, Trait.AWAITS),
    "popcount": Op("libdevice.popc", rules.bit_count, NONE),
    "count_bits": Op("helpers.count_bits", rules.bit_count, NONE),
    "clz": Op("libdevice.clz", rules.bit_count, NONE),
    "philox": Op("tl.philox", rules.philox, NONE),
    **_maths(),
    "power": Op("helpers.power", rules.maths(2), NONE),
    # Types. A scalar is converted with `cast`, since the interpreter may hold it as a Python number.
    "cast": Op("tl.cast", rules.cast, NONE, Trait.RECASTS | Trait.MAKES_TENSOR),
    "to": Op("to", rules.cast, NONE, Trait.RECASTS | Trait.AWAITS, Form.METHOD),
    "pointer_type": Op("tl.pointer_type", rules.fixed(STATIC), NONE),
    "dtype_of": Op("dtype", rules.static, NONE, form=Form.ATTRIBUTE),
    "shape_of": Op("shape", rules.static, NONE, form=Form.ATTRIBUTE),
    # Making and rearranging tiles.
    "arange": Op("tl.arange", rules.arange, NONE, Trait.MAKES_TENSOR),
    "zeros": Op("tl.zeros", rules.zeros, NONE, Trait.MAKES_TENSOR | Trait.FILLS, named=(None, "dtype")),
    "full": Op("tl.full", rules.full, NONE, Trait.MAKES_TENSOR | Trait.FILLS, named=(None, None, "dtype")),
    "broadcast_to": Op("tl.broadcast_to", rules.broadcast_to, NONE, Trait.RECASTS),
    "reshape": Op("tl.reshape", rules.reshape, NONE, Trait.RECASTS),
    "trans": Op("tl.trans", rules.transpose, NONE, Trait.RECASTS),
    "permute": Op("tl.permute", rules.permute, NONE),
    "interleave": Op("tl.interleave", rules.interleave, NONE),
    "gather": Op("tl.gather", rules.gather, NONE, named=(None, None, "axis")),
    "take": Op("helpers.take", rules.take, NONE),
    "pick": Op("helpers.pick", rules.pick, NONE, named=(None, None, "axis")),
    # Reductions, scans and matmuls.
    **{f"reduce_{name}": Op(f"tl.{name}", rules.reduce, NONE, Trait.AWAITS, named=_ALONG) for name in ("max", "min")},
    "reduce_add": Op("tl.sum", rules.reduce, NONE, Trait.AWAITS, named=_ALONG),
    "reduce": Op("tl.reduce", rules.reduce, NONE, named=_ALONG),
    "scan_add": Op("tl.cumsum", rules.scan, NONE, named=_ALONG),
    "scan": Op("tl.associative_scan", rules.scan, NONE, named=_ALONG),
    **{f"combine_{name}": Op(f"helpers.combine_{name}", elementwise(2, ANY), NONE) for name in _COMBINERS},
    "dot": Op("tl.dot", rules.dot, NONE),
    # Memory.
    "load": Op("tl.load", rules.load, READS, Trait.LOADS),
    "store": Op("tl.store", rules.store, ACTS),
    "block_pointer": Op("tl.make_block_ptr", rules.block_pointer, NONE),
    "descriptor_load": Op("load", rules.descriptor_load, READS, Trait.LOADS | Trait.TMA, Form.METHOD),
    "descriptor_store": Op("store", rules.descriptor_store, ACTS, Trait.TMA, Form.METHOD),
    "descriptor_add": Op("atomic_add", rules.descriptor_store, ACTS, Trait.TMA, Form.METHOD),
    **{f"atomic_{name}": Op(f"tl.atomic_{name}", rules.atomic, ACTS) for name in _ATOMICS},
    "atomic_extreme": Op("helpers.atomic_extreme", rules.atomic, ACTS),
    "atomic_extreme_16": Op("helpers.atomic_extreme_16", rules.atomic, ACTS, Trait.LOOPS),
    "barrier": Op("tl.debug_barrier", rules.fixed(VOID), ACTS),
    "grid_sync": Op("helpers.grid_sync", rules.grid_sync, ACTS, Trait.LOOPS),
    # The launch.
    "program_id": Op("tl.program_id", rules.fixed(Type(INT32)), NONE, Trait.MAKES_TENSOR),
    "num_programs": Op("tl.num_programs", rules.fixed(Type(INT32)), NONE, Trait.MAKES_TENSOR),
    "launched": Op("helpers.launched", rules.fixed(Type(BOOL)), NONE),
    # Ways round faults of Triton.
    "opaque": Op("helpers.opaque", elementwise(1, NUMBERS), NONE),
    "unaligned": Op("helpers.unaligned", elementwise(1, INTEGERS), NONE),
    "reduce_pairs": Op(
        "helpers.reduce_pairs", rules.reduce_pairs, NONE, Trait.AWAITS, named=(None, None, "axis", "count")
    ),
    "as_mask": Op("helpers.as_mask", rules.condition, NONE),
    "to_e4m3": Op("helpers.to_e4m3", lambda x: Type(E4M3, x.type.shape), NONE),
    "to_e5m2": Op("helpers.to_e5m2", lambda x: Type(E5M2, x.type.shape), NONE),
    # Ways round faults of ptxas, which work only where they stand.
    "afresh": Op("helpers.afresh", rules.same, ACTS),
    "finished": Op("helpers.finished", rules.same, ACTS),
    # A thread's own instructions, in Gluon.
    "ptx": Op("", rules.assembly, NONE, form=Form.INDIRECT),
    "acting_ptx": Op("", rules.assembly, ACTS, form=Form.INDIRECT),
    "reserve_shared": Op("dialect.reserve_shared", rules.fixed(VOID), ACTS),
    "reserve_in_cluster": Op("dialect.reserve_in_cluster", rules.fixed(VOID), ACTS),
    # The user's own code and checks. A function is given no pointers, but may read through an address.
    "user_function": Op("", None, READS, Trait.MATHS | Trait.LOOPS, Form.INDIRECT),
    "print": Op("helpers.print_lines", rules.printing, ACTS, Trait.LOOPS),
    "assert": Op("tl.device_assert", rules.assertion, ACTS, Trait.ASSERTS),
    "static_assert": Op("tl.static_assert", rules.assertion, ACTS),
}


def row(name: str) -> Op:
    if name not in OPS:
        raise InvalidIR(f"the operation `{name}` has no row in lir/ops.py")
    return OPS[name]


def call(name: str, result: Type, /, *args: Any, **keywords: Any) -> Call:
    """An operation on values and Python constants; keywords that are None are left out."""
    row(name)
    named = tuple((keyword, lift(value)) for keyword, value in keywords.items() if value is not None)
    return Call(name, result, tuple(map(lift, args)), named)
