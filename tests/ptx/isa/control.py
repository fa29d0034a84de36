"""Branches, exits, barriers and fences."""

from tests.ptx.faults import Trap, Unsupported
from tests.ptx.isa.accesses import SCOPES
from tests.ptx.isa.table import Control, Jump, decodes

_VOTES = {
    "popc": lambda votes, voters: votes,
    "and": lambda votes, voters: votes == voters,
    "or": lambda votes, voters: votes > 0,
}


def _nothing(machine, lanes):
    pass


@decodes("bra")
def branch(opcode, scope, label):
    opcode.take("uni")
    return Jump([scope.target(label)])


@decodes("brx")
def branch_by_index(opcode, scope, index, label):
    opcode.need("idx"), opcode.take("uni")
    if (table := scope.target(label).table) is None:
        raise Unsupported(f"{label} is no table of targets")
    return Jump(table, scope.reader(index, "u32"))


@decodes("exit")
def leave(opcode, scope):
    return Control(lambda machine, lanes: machine.exit(lanes))


@decodes("trap")
def trap(opcode, scope):
    def step(machine, lanes):
        raise Trap(f"{machine.threads.name(lanes.threads[0])} traps")

    return step


@decodes("bar", "barrier")
def barrier(opcode, scope, first, *rest):
    if opcode.name == "bar" and opcode.has("warp") and opcode.need("sync") and not rest:
        members = scope.reader(first, "b32")
        return Control(lambda machine, lanes: machine.barriers.arrive_in_warp(lanes, members(machine.registers)))
    opcode.take("cta"), opcode.take("aligned")
    form, operands, vote, finish = opcode.need("sync", "arrive", "red"), [first, *rest], None, None
    if form == "red" and len(operands) > 2:
        name = opcode.need(*_VOTES)
        write = scope.writer(operands.pop(0), opcode.type("u32" if name == "popc" else "pred"))
        vote = scope.reader(operands.pop(), "pred")

        def finish(machine, lanes, votes, voters):
            write(machine.registers, lanes, _VOTES[name](votes, voters))

    if len(operands) not in ((2,) if form == "arrive" else (1, 2)):
        raise Unsupported(f"{opcode.text} cannot have these operands")
    number, count = (*(scope.reader(operand, "u32") for operand in operands), None)[:2]

    def transfer(machine, lanes):
        registers = machine.registers
        machine.barriers.arrive(
            lanes, number(registers), count and count(registers), form != "arrive", vote and vote(registers)
        )

    return Control(transfer, finish)


@decodes("fence", "membar")
def fence(opcode, scope):
    """Every access takes effect at once here, so a fence matters only to the async proxy and to relaxed arrivals."""
    if opcode.has("proxy"):
        proxy = opcode.need("async", "alias")
        if proxy == "async" and opcode.take("global", "shared::cta", "shared::cluster") != "global":
            return lambda machine, lanes: machine.shared.proxy.fence(lanes.threads)
    elif opcode.has("mbarrier_init"):
        opcode.need("release"), opcode.need("cluster")
        return _release_to_cluster
    else:
        order, reach = opcode.take("sc", "acq_rel", "acquire", "release"), opcode.need(*SCOPES, "gl")
        if order != "acquire" and reach != "cta":
            return _release_to_cluster
    return _nothing


def _release_to_cluster(machine, lanes):
    machine.cluster_barrier.fence(lanes.threads)


@decodes("nanosleep")
def sleep(opcode, scope, time):
    scope.reader(time, opcode.type("u32"))
    return _nothing


@decodes("griddepcontrol")
def order_grids(opcode, scope):
    """Kernels run one after another here."""
    opcode.need("launch_dependents", "wait")
    return _nothing
