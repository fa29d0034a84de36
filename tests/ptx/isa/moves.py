"""Moves between registers, comparisons and selections."""

import numpy as np

from tests.ptx.faults import Unsupported
from tests.ptx.isa.bits import LOGIC
from tests.ptx.isa.rounding import flushed
from tests.ptx.isa.table import Formula, computes, decodes
from tests.ptx.memory import WINDOWS
from tests.ptx.parser import elements
from tests.ptx.types import BITS, DTYPES, FLOATS, HALVES, INTEGERS, UNSIGNED, packed, size_of, unpacked

_SCALARS = (*BITS, *INTEGERS, "f32", "f64")
_ORDERS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_OF_BITS = {"eq": np.equal, "ne": np.not_equal}
_OF_UNSIGNED = {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_ORDERED = {**_ORDERS, "eq": np.equal, "ne": lambda a, b: (a < b) | (a > b), "num": lambda a, b: (a == a) & (b == b)}
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
_OF_FLOATS = {**_ORDERED, **{name: lambda a, b, of=of: ~_ORDERED[of](a, b) for name, of in _OPPOSITES.items()}}


@decodes("mov")
def move(opcode, scope, target, source):
    """Either side may be a vector of parts, lowest first."""
    kind = opcode.type("pred", *_SCALARS)
    targets, sources = elements(target), elements(source)
    count = len(targets) * len(sources)
    part = kind if count == 1 else f"b{8 * size_of(kind) // count}"
    if count > 1 and (kind not in BITS or part not in DTYPES or min(len(targets), len(sources)) > 1):
        raise Unsupported(f"{opcode.text} cannot have {count} parts")
    reads = [scope.reader(text, part if len(sources) > 1 else kind) for text in sources]
    writes = [scope.writer(text, part if len(targets) > 1 else kind) for text in targets]
    if count == 1 and scope.uses.written:
        scope.uses.copy = scope.uses.written[0], scope.uses.touched[0] if len(scope.uses.touched) == 2 else None

    def copy(machine, lanes):
        writes[0](machine.registers, lanes, reads[0](machine.registers))

    def pack(machine, lanes):
        parts = [read(machine.registers) for read in reads]
        rows = np.empty((max(map(len, parts)), count), DTYPES[part])
        for column, values in enumerate(parts):
            rows[:, column] = values
        writes[0](machine.registers, lanes, packed(rows))

    def unpack(machine, lanes):
        for write, column in zip(writes, unpacked(reads[0](machine.registers), part).T, strict=True):
            write(machine.registers, lanes, column)

    return copy if count == 1 else pack if len(sources) > 1 else unpack


@computes("cvta")
def convert_address(opcode):
    direction, space = (
        np.subtract if opcode.has("to") else np.add,
        opcode.need(*WINDOWS, "shared::cta", "shared::cluster", "param::entry"),
    )
    start = np.array([WINDOWS[space.partition("::")[0]]], np.uint64)
    return Formula(lambda address: direction(address, start), (opcode.type("u64"),), ("u64",))


@computes("selp", floats=[False, True])
def select(opcode):
    kind = opcode.type(*_SCALARS)
    return Formula(lambda a, b, chosen: np.where(chosen, a, b), (kind,), (kind, kind, "pred"))


def _comparison(opcode, kind):
    """A function that gives a column of outcomes for each element of the type, and the types of its operands."""
    tests = _OF_FLOATS if kind in FLOATS else _OF_BITS if kind in BITS else _OF_BITS | _ORDERS
    tests = tests | _OF_UNSIGNED if kind in UNSIGNED else tests
    test, element = tests[opcode.need(*tests)], kind.removesuffix("x2")
    flushes = kind in FLOATS and opcode.has("ftz")

    def compare(a, b):
        a, b = (a, b) if kind == element else (unpacked(a, element).T, unpacked(b, element).T)
        return test(flushed(a), flushed(b)) if flushes else test(a, b)

    return compare


@computes("setp", floats=[False, True])
def set_predicate(opcode):
    """The second result is the opposite outcome, or for a pair the upper element's."""
    kind, logic = opcode.type(*_SCALARS, *HALVES), opcode.take(*LOGIC)
    compare = _comparison(opcode, kind)

    def compute(a, b, c=None):
        outcome = compare(a, b)
        both = outcome if kind.endswith("x2") else (outcome, ~outcome)
        return [LOGIC[logic](each, c) for each in both] if logic else both

    return Formula(compute, ("pred", "pred"), (kind, kind, *["pred"] * bool(logic)))


@computes("set", floats=[False, True])
def set_value(opcode):
    """True is all ones in an integer, and 1.0 in a float."""
    result, kind = opcode.type("u16", "s16", "u32", "s32", "f32", *HALVES), opcode.type(*_SCALARS, *HALVES)
    logic, compare = opcode.take(*LOGIC), _comparison(opcode, kind)
    element = result.removesuffix("x2") if result in FLOATS else "s16" if kind.endswith("x2") else result
    true = np.array([1 if result in FLOATS else -1]).astype(DTYPES[element])

    def compute(a, b, c=None):
        values = np.where(LOGIC[logic](compare(a, b), c) if logic else compare(a, b), true, np.zeros_like(true))
        return packed(values.T) if kind.endswith("x2") else values

    return Formula(compute, (result,), (kind, kind, *["pred"] * bool(logic)))
