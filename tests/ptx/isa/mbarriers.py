"""`mbarrier`. Only arrivals and expected bytes may go to another block's."""

import numpy as np

from tests.ptx.faults import Unsupported
from tests.ptx.isa.accesses import DISTRIBUTED, SHARED, shared_address
from tests.ptx.isa.table import Control, decodes

_TRUE, _FALSE = np.ones(1, bool), np.zeros(1, bool)


def _initialize(opcode, scope, target, count):
    address, read = shared_address(opcode, scope, target), scope.reader(count, "u32")

    def step(machine, lanes):
        machine.mbarriers.initialize(lanes.threads, address(machine, lanes), lanes.pick(read(machine.registers)))

    return step


def _invalidate(opcode, scope, target):
    address = shared_address(opcode, scope, target)
    return lambda machine, lanes: machine.mbarriers.invalidate(lanes.threads, address(machine, lanes))


def _destination(opcode, scope, operand):
    """The space that an arrival goes to, and the function that gives its addresses."""
    space = "cluster" if {*SHARED}.isdisjoint(opcode.modifiers) else "shared"
    return space, shared_address(opcode, scope, operand, DISTRIBUTED)


def _arrive(opcode, scope, state, target, count="1"):
    """The state is the number of the phase. With `.expect_tx` the count is of bytes, and there is one arrival."""
    opcode.take("release"), opcode.take("cta", "cluster")
    expects = opcode.has("expect_tx")
    if "shared::cluster" in opcode.modifiers and state != "_":
        raise Unsupported("an arrival in shared::cluster gives no state")
    space, address = _destination(opcode, scope, target)
    read, write = scope.reader(count, "u32"), scope.writer(state, "b64")

    def step(machine, lanes):
        addresses, counts = address(machine, lanes), lanes.pick(read(machine.registers))
        if expects:
            machine.mbarriers.expect(lanes.threads, space, addresses, counts)
        phases = machine.mbarriers.arrive(lanes.threads, space, addresses, np.ones_like(counts) if expects else counts)
        write(machine.registers, lanes, lanes.spread(phases))

    return step


def _expect(opcode, scope, target, count):
    opcode.take("relaxed"), opcode.take("cta", "cluster")
    (space, address), read = _destination(opcode, scope, target), scope.reader(count, "u32")

    def step(machine, lanes):
        machine.mbarriers.expect(lanes.threads, space, address(machine, lanes), lanes.pick(read(machine.registers)))

    return step


def _wait(opcode, scope, result, target, phase, time_limit="0"):
    opcode.take("acquire"), opcode.take("cta", "cluster"), scope.reader(time_limit, "u32")
    address, write = shared_address(opcode, scope, target), scope.writer(result, "pred")
    read = scope.reader(phase, "u32" if opcode.has("parity") else "b64")

    def transfer(machine, lanes):
        if passed := machine.mbarriers.wait(lanes, address(machine, lanes), lanes.pick(read(machine.registers))):
            write(machine.registers, passed, _TRUE)
            machine.resume(machine.position + 1, passed)

    def give_up(machine, lanes):
        write(machine.registers, lanes, _FALSE)

    return Control(transfer, give_up)


_FORMS = {
    # The decoder, and how many operands it may have.
    "init": (_initialize, (2,)),
    "inval": (_invalidate, (1,)),
    "arrive": (_arrive, (2, 3)),
    "expect_tx": (_expect, (2,)),
    "test_wait": (_wait, (3,)),
    "try_wait": (_wait, (3, 4)),
}


@decodes("mbarrier")
def mbarrier(opcode, scope, *operands):
    decoder, counts = _FORMS[opcode.need(*_FORMS)]
    opcode.type("b64")
    if len(operands) not in counts:
        raise Unsupported(f"{opcode.text} cannot have {len(operands)} operands")
    return decoder(opcode, scope, *operands)
