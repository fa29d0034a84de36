"""`atom` and `red`. Threads that update one address take their turns in the order of their numbers."""

import numpy as np

from tests.ptx.faults import Unsupported
from tests.ptx.isa.accesses import DISTRIBUTED, SCOPES, located, rows_of, take_policy, vector
from tests.ptx.isa.bits import LOGIC
from tests.ptx.isa.floats import extreme
from tests.ptx.isa.rounding import canonical, flushed
from tests.ptx.isa.table import decodes
from tests.ptx.types import DTYPES, FLOATS, HALVES, size_of

_WORDS = ("u32", "s32", "u64", "s64")
_OPERATIONS = {
    **{name: (function, ("b32", "b64")) for name, function in LOGIC.items()},
    "exch": (lambda old, new: new, ("b32", "b64")),
    "cas": (lambda old, expected, new: np.where(old == expected, new, old), ("b16", "b32", "b64")),
    "inc": (lambda old, limit: np.where(old >= limit, 0, old + 1), ("u32",)),
    "dec": (lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1), ("u32",)),
    "add": (np.add, ("u32", "s32", "u64", "f32", "f64", *HALVES)),
    "min": (np.minimum, (*_WORDS, *HALVES)),
    "max": (np.maximum, (*_WORDS, *HALVES)),
}


def _of_floats(name, kind, space):
    if name != "add":
        return lambda old, new: canonical(extreme(name, old, new))
    if kind == "f32" and space not in ("shared", "cluster"):
        return lambda old, new: canonical(flushed(flushed(old) + flushed(new)))
    return lambda old, new: canonical(old + new)


@decodes("atom", "red")
def atomic(opcode, scope, *operands):
    name = opcode.need(*_OPERATIONS)
    function, kinds = _OPERATIONS[name]
    kind, returns = opcode.type(*kinds), opcode.name == "atom"
    opcode.take("relaxed", "acquire", "release", "acq_rel"), opcode.take(*SCOPES)
    opcode.take("noftz", required=kind in HALVES)
    operands = take_policy(opcode, scope, operands)
    if len(operands) != returns + 2 + (name == "cas"):
        raise Unsupported(f"{opcode.text} cannot have {len(operands)} operands")
    space, address = located(opcode, scope, operands[returns], ("global", *DISTRIBUTED))
    count = len(vector(opcode, operands[-1]))
    parts = [operand.strip("{}").split(",") for operand in operands]
    reads = [[scope.reader(part, kind) for part in value] for value in parts[returns + 1 :]]
    writes = [scope.writer(part, kind) for part in parts[0]] if returns else []
    element = DTYPES[kind.removesuffix("x2")]
    function = _of_floats(name, kind, space) if kind in FLOATS else function

    def step(machine, lanes):
        registers = machine.registers
        values = [rows_of(lanes, registers, value, kind).view(element) for value in reads]

        def change(old, chosen):
            return function(old.view(element), *(value[chosen] for value in values)).view(np.uint8)

        addresses = lanes.pick(address(registers))
        old = machine.spaces[space].update(machine, lanes.threads, addresses, count * size_of(kind), change)
        for write, column in zip(writes, lanes.spread(old).view(DTYPES[kind]).T, strict=False):
            write(registers, lanes, column)

    return step
