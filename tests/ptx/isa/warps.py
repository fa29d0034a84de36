"""Exchanges between the threads of a warp: shuffles, votes and reductions."""

import numpy as np

from tests.ptx.faults import Unsupported
from tests.ptx.isa.bits import LOGIC
from tests.ptx.isa.table import Collective, decodes
from tests.ptx.threads import WARP, ballot
from tests.ptx.types import undefined

_LANES = np.arange(WARP, dtype=np.uint32)
_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum, **LOGIC}


def _writers(scope, text, kind):
    """For `d|p`, or `d` alone."""
    value, _, flag = text.partition("|")
    return scope.writer(value, kind), scope.writer(flag or "_", "pred")


def _partners(machine, lanes, members):
    """For each thread, a bit for each that takes part with it."""
    return ballot(lanes.mask)[machine.threads.warp] & members(machine.registers)


@decodes("shfl")
def shuffle(opcode, scope, target, source, distance, limits, membermask):
    opcode.need("sync"), opcode.type("b32")
    mode, (write, write_flag) = opcode.need("up", "down", "bfly", "idx"), _writers(scope, target, "b32")
    value, offset, bounds, members = (scope.reader(text, "b32") for text in (source, distance, limits, membermask))

    def step(machine, lanes):
        registers, threads = machine.registers, machine.threads
        lane, b, c = threads.lane, offset(registers) & 31, bounds(registers)
        segment = c >> 8 & 31
        first = lane & segment
        last = first | (c & 31 & ~segment)
        if mode == "idx":
            other = first | (b & ~segment)
        else:
            other = lane - b if mode == "up" else lane + b if mode == "down" else lane ^ b
        in_range = other >= last if mode == "up" else other <= last
        other = np.where(in_range, other, lane)
        result = threads.each(value(registers))[threads.number - lane + other]
        present = _partners(machine, lanes, members) >> other & 1
        write(registers, lanes, np.where(present, result, undefined("b32")))
        write_flag(registers, lanes, in_range)

    return Collective(step, members)


@decodes("vote")
def vote(opcode, scope, target, source, membermask):
    mode, _ = opcode.need("all", "any", "uni", "ballot"), opcode.need("sync")
    write = scope.writer(target, opcode.type("b32" if mode == "ballot" else "pred"))
    flag, members = scope.reader(source, "pred"), scope.reader(membermask, "b32")

    def step(machine, lanes):
        voters = _partners(machine, lanes, members)
        ayes = ballot(machine.threads.each(flag(machine.registers)))[machine.threads.warp] & voters
        results = {"ballot": ayes, "all": ayes == voters, "any": ayes != 0, "uni": (ayes == voters) | (ayes == 0)}
        write(machine.registers, lanes, results[mode])

    return Collective(step, members)


@decodes("match")
def match(opcode, scope, target, source, membermask):
    mode, _ = opcode.need("any", "all"), opcode.need("sync")
    value, members = scope.reader(source, opcode.type("b32", "b64")), scope.reader(membermask, "b32")
    write, write_flag = _writers(scope, target, "b32")

    def step(machine, lanes):
        values = machine.threads.each(value(machine.registers)).reshape(-1, WARP)
        partners = _partners(machine, lanes, members)
        alike = ballot((values[:, :, None] == values[:, None]).ravel()) & partners
        write(machine.registers, lanes, alike if mode == "any" else alike * (alike == partners))
        write_flag(machine.registers, lanes, alike == partners)

    return Collective(step, members)


@decodes("redux")
def reduce(opcode, scope, target, source, membermask):
    name, _ = opcode.need(*_REDUCTIONS), opcode.need("sync")
    kind = opcode.type("b32") if name in LOGIC else opcode.type("u32", "s32")
    write, value, members = scope.writer(target, kind), scope.reader(source, kind), scope.reader(membermask, "b32")

    def step(machine, lanes):
        values = machine.threads.each(value(machine.registers)).reshape(-1, 1, WARP)
        limits, named = np.iinfo(values.dtype), members(machine.registers)
        if np.ptp(given := lanes.pick(named)) == 0:
            named = given[:1]
        counted = (named.reshape(-1, min(len(named), WARP), 1) >> _LANES & 1 > 0) & lanes.mask.reshape(-1, 1, WARP)
        neutral = values.dtype.type({"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0))
        results = _REDUCTIONS[name].reduce(np.where(counted, values, neutral), 2)
        write(machine.registers, lanes, np.broadcast_to(results, (len(results), WARP)).ravel())

    return Collective(step, members)


@decodes("elect")
def elect(opcode, scope, target, membermask):
    """The lowest lane leads."""
    if "|" not in target:
        raise Unsupported("expected a lane and a predicate")
    opcode.need("sync")
    (write, write_flag), members = _writers(scope, target, "b32"), scope.reader(membermask, "b32")

    def step(machine, lanes):
        leader = (_partners(machine, lanes, members)[:, None] >> _LANES & 1).argmax(1)
        write(machine.registers, lanes, leader)
        write_flag(machine.registers, lanes, leader == machine.threads.lane)

    return Collective(step, members)


@decodes("activemask")
def active_mask(opcode, scope, target):
    write = scope.writer(target, opcode.type("b32"))
    return lambda machine, lanes: write(machine.registers, lanes, ballot(lanes.mask)[machine.threads.warp])
