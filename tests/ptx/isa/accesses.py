"""Loads, stores and asynchronous copies."""

import numpy as np

from tests.ptx.faults import OutOfBounds, Unsupported
from tests.ptx.isa.table import decodes
from tests.ptx.memory import WINDOWS
from tests.ptx.parser import elements
from tests.ptx.scope import Register
from tests.ptx.threads import RANK_SHIFT
from tests.ptx.types import BITS, BYTES, DTYPES, INTEGERS, integer, size_of

SCOPES = ("cta", "cluster", "gpu", "sys")
SHARED = ("shared", "shared::cta")
DISTRIBUTED = (*SHARED, "shared::cluster")
_SPACES = {
    "shared::cluster": "cluster",
    **{"global": "global", "const": "const", "local": "local", **dict.fromkeys(SHARED, "shared")},
    **dict.fromkeys(("param", "param::entry", "param::func"), "param"),
}
_WITHIN = (("param", "local"), ("cluster", "shared"))
"""The space that an instruction names, and another whose variables it reaches."""
_TYPES = (*BYTES, *BITS, *INTEGERS, "f32", "f64")
_EVICTIONS = tuple(f"L1::evict_{how}" for how in ("normal", "unchanged", "first", "last"))
_PREFETCHES = ("L2::64B", "L2::128B", "L2::256B")


def located(opcode, scope, operand, spaces=_SPACES):
    """The name of the space that an access goes to, and a function of the registers that gives its addresses."""
    space, address = _SPACES.get(opcode.take(*spaces), "generic"), scope.address(operand)
    symbol = scope.symbol(operand[1:-1])
    if symbol and space not in (symbol.space, "generic") and (space, symbol.space) not in _WITHIN:
        raise Unsupported(f"{operand} is not in {space} memory")
    return symbol.space if symbol else space, address


def shared_address(opcode, scope, operand, spaces=SHARED):
    """A function of the machine and the lanes. It gives their addresses in shared memory, even from generic ones."""
    space, address = located(opcode, scope, operand, spaces)
    if space not in ("shared", "cluster", "generic"):
        raise Unsupported(f"{operand} is not in shared memory")
    start = WINDOWS["shared"] if space == "generic" else 0
    return lambda machine, lanes: lanes.pick(address(machine.registers)) - start


def vector(opcode, operand):
    parts, count = elements(operand), int((opcode.take("v2", "v4", "v8") or "v1")[1:])
    if len(parts) != count:
        raise Unsupported(f"expected {count} elements, got {operand}")
    return parts


def take_policy(opcode, scope, operands):
    """Drops the last operand if it is a cache policy."""
    if not opcode.has("L2::cache_hint"):
        return operands
    scope.reader(operands[-1] if operands else "_", "b64")
    return operands[:-1]


def _is_atomic(opcode, scope, operands, order):
    """Takes the modifiers that only tune, and those that make an access safe without a barrier."""
    opcode.take(*_EVICTIONS, "L1::no_allocate")
    if take_policy(opcode, scope, operands):
        raise Unsupported("too many operands")
    strength = opcode.take("weak", "volatile", "relaxed", order)
    if strength in ("relaxed", order):
        opcode.need(*SCOPES)
    return strength not in (None, "weak")


def rows_of(lanes, registers, reads, kind):
    """The bytes of a vector of registers, as a row for each active thread."""
    rows = np.empty((lanes.count, len(reads)), DTYPES[kind])
    for column, read in enumerate(reads):
        values = read(registers)
        rows[:, column] = values if len(values) == 1 else lanes.pick(values)
    return rows.view(np.uint8)


@decodes("ld", "ldu")
def load(opcode, scope, target, source, *policy):
    kind, (space, address) = opcode.type(*_TYPES), located(opcode, scope, source)
    atomic = _is_atomic(opcode, scope, policy, "acquire")
    opcode.take("ca", "cg", "cs", "lu", "cv"), opcode.take("nc"), opcode.take(*_PREFETCHES)
    writes = [scope.writer(part, kind, wider=True) for part in vector(opcode, target)]
    size = size_of(kind) * len(writes)

    def step(machine, lanes):
        memory, addresses = machine.spaces[space], address(machine.registers)
        if len(addresses) == 1 and space in ("param", "global"):
            rows = memory.load(machine, lanes.threads[:1], addresses, size)
        else:
            rows = lanes.spread(memory.load(machine, lanes.threads, lanes.pick(addresses), size, atomic))
        for write, column in zip(writes, rows.view(DTYPES[kind]).T, strict=True):
            write(machine.registers, lanes, column)

    return step


@decodes("st")
def store(opcode, scope, target, source, *policy):
    kind, (space, address) = opcode.type(*_TYPES), located(opcode, scope, target, _SPACES.keys() - {"const"})
    if space == "param":
        raise Unsupported("a kernel's parameters cannot be written")
    atomic = _is_atomic(opcode, scope, policy, "release")
    opcode.take("wb", "cg", "cs", "wt")
    reads = [scope.reader(part, kind, wider=True) for part in vector(opcode, source)]

    def step(machine, lanes):
        rows = rows_of(lanes, machine.registers, reads, kind)
        machine.spaces[space].store(machine, lanes.threads, lanes.pick(address(machine.registers)), rows, atomic)

    return step


@decodes("cp")
def copy(opcode, scope, *operands):
    opcode.need("async")
    form = opcode.need("commit_group", "wait_group", "wait_all", "ca", "cg", "mbarrier")
    if form == "mbarrier" and len(operands) == 1:
        return _arrive_after_copies(opcode, scope, *operands)
    if form in ("ca", "cg"):
        return _start_copy(opcode, scope, form, take_policy(opcode, scope, operands))
    if form == "mbarrier" or len(operands) != (form == "wait_group"):
        raise Unsupported(f"{opcode.text} cannot have {len(operands)} operands")
    pending = integer(operands[0]) if operands else 0

    def step(machine, lanes):
        if form != "wait_group":
            machine.shared.shadow.commit(lanes)
        if form != "commit_group":
            machine.shared.shadow.wait(lanes, pending)

    return step


def _arrive_after_copies(opcode, scope, target):
    """Without `.noinc` the mbarrier first expects one more arrival, so that its count is left as it was."""
    opcode.need("arrive"), opcode.type("b64")
    count, address = int(opcode.has("noinc")), shared_address(opcode, scope, target)
    return lambda machine, lanes: machine.mbarriers.arrive_after_copies(lanes.threads, address(machine, lanes), count)


def _start_copy(opcode, scope, level, operands):
    opcode.need(*SHARED), opcode.need("global"), opcode.take(*_PREFETCHES)
    if len(operands) not in (3, 4) or (size := integer(operands[2])) not in ((4, 8, 16) if level == "ca" else (16,)):
        raise Unsupported(f"{opcode.text} cannot have these operands")
    target, source, last = scope.address(operands[0]), scope.address(operands[1]), operands[-1]
    found = None if last[0].isdigit() else scope.find(last.lstrip("!"))
    ignores = isinstance(found, Register) and found.kind == "pred"
    length = scope.reader(last, "pred" if ignores else "u32")

    def step(machine, lanes):
        registers, threads = machine.registers, lanes.threads
        lengths = lanes.pick(~length(registers) * size if ignores else length(registers)).astype(np.int64)
        if lengths.max() > size:
            raise OutOfBounds(f"a copy of {size} bytes cannot read {lengths.max()}")
        rows = machine.spaces["global"].load_start(machine, threads, lanes.pick(source(registers)), size, lengths)
        machine.shared.store_later(machine, threads, lanes.pick(target(registers)), rows)

    return step


@decodes("createpolicy")
def create_policy(opcode, scope, target, fraction="1.0"):
    opcode.need("fractional"), opcode.need(*(name.replace("L1", "L2") for name in _EVICTIONS))
    opcode.take("L2::evict_first", "L2::evict_unchanged")
    write, _ = scope.writer(target, opcode.type("b64")), scope.reader(fraction, "f32")
    return lambda machine, lanes: write(machine.registers, lanes, np.zeros(1, np.uint64))


@decodes("prefetch", "prefetchu")
def prefetch(opcode, scope, source):
    located(opcode, scope, source, ("const", "param") if "tensormap" in opcode.modifiers else ("global", "local"))
    opcode.need("L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap")
    return lambda machine, lanes: None


@decodes("isspacep")
def is_in_space(opcode, scope, target, source):
    space = _SPACES[opcode.need(*_SPACES)]
    write, read = scope.writer(target, "pred"), scope.reader(source, "s64")

    def step(machine, lanes):
        within = read(machine.registers) - WINDOWS["shared" if space == "cluster" else space]
        inside = within >> RANK_SHIFT == machine.threads.rank if space == "shared" else within >> 56 == 0
        write(machine.registers, lanes, inside)

    return step
