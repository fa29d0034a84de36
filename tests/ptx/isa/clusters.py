"""The barrier of a cluster, and the addresses of its blocks' shared memory."""

from tests.ptx.isa.table import Control, Formula, computes, decodes
from tests.ptx.threads import RANK_SHIFT

_RANK = 0xFF << RANK_SHIFT


@decodes("barrier.cluster")
def barrier(opcode, scope):
    opcode.take("aligned")
    if opcode.need("arrive", "wait") == "wait":
        opcode.take("acquire")
        return Control(lambda machine, lanes: machine.cluster_barrier.wait(lanes))
    relaxed = opcode.take("release", "relaxed") == "relaxed"
    return lambda machine, lanes: machine.cluster_barrier.arrive(lanes.threads, relaxed)


@computes("mapa")
def map_address(opcode):
    kind, _ = opcode.type("u32", "u64"), opcode.take("shared::cluster")
    return Formula(lambda address, rank: address ^ address & _RANK | rank << RANK_SHIFT, (kind,), (kind, "u32"))


@computes("getctarank")
def rank_of_address(opcode):
    kind, _ = opcode.type("u32", "u64"), opcode.take("shared::cluster")
    return Formula(lambda address: (address & _RANK) >> RANK_SHIFT, ("u32",), (kind,))
