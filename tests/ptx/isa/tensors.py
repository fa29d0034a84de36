"""TMA: the copies of boxes between a tensor and shared memory.

The bytes move at once, though shared memory counts as being written or read until the copy is waited for.
"""

import re

import numpy as np

from tests.ptx import tensormaps
from tests.ptx.faults import Misaligned, OutOfBounds, Unsupported
from tests.ptx.isa.accesses import located, rows_of, take_policy
from tests.ptx.isa.rounding import canonical
from tests.ptx.isa.table import decodes
from tests.ptx.parser import elements
from tests.ptx.proxy import CHUNK
from tests.ptx.tensormaps import TensorMap
from tests.ptx.threads import RANK_SHIFT
from tests.ptx.types import DTYPES, FLOATS, integer

_RANKS = ("1d", "2d", "3d", "4d", "5d")
_SUMMED = ("u32", "s32", "u64", "f16", "bf16", "f32")
_PIECE = 32
"""A tensor map is read in pieces of this size."""


@decodes("cp.async.bulk")
def copy(opcode, scope, *operands):
    form = opcode.need("commit_group", "wait_group", "tensor", "prefetch")
    if form == "prefetch":
        return _prefetch(opcode, scope, take_policy(opcode, scope, operands))
    if form == "tensor" and re.search(r"\.shared::\w+\.global", opcode.text):
        return _load(opcode, scope, take_policy(opcode, scope, operands))
    if form == "tensor":
        return _store(opcode, scope, take_policy(opcode, scope, operands), adds=False)
    if len(operands) != (form == "wait_group"):
        raise Unsupported(f"{opcode.text} cannot have {len(operands)} operands")
    if form == "commit_group":
        return lambda machine, lanes: machine.shared.proxy.stores.commit(lanes)
    pending, _ = integer(operands[0]), opcode.take("read")
    return lambda machine, lanes: machine.shared.proxy.wait_for_stores(lanes, pending)


@decodes("cp.reduce.async.bulk")
def reduce(opcode, scope, *operands):
    opcode.need("tensor"), opcode.need("add")
    return _store(opcode, scope, take_policy(opcode, scope, operands), adds=True)


def _tensor_map(machine, thread, space, address):
    if address % tensormaps.ALIGNMENT:
        raise Misaligned(f"a tensor map is at {address:#x}, which is no multiple of {tensormaps.ALIGNMENT}")
    pieces = address + np.arange(0, tensormaps.SIZE, _PIECE)
    content = machine.spaces[space].load(machine, np.full(len(pieces), thread), pieces, _PIECE)
    return TensorMap.from_bytes(content.tobytes())


def _boxes(opcode, scope, operand):
    """A function of the machine and the lanes. It gives each tensor map, the lanes that use it, and their corners."""
    rank, _ = int(opcode.need(*_RANKS)[0]), opcode.take("tile")
    found = re.fullmatch(r"\[([^,]+),(\{.*\})\]", operand)
    if found is None or len(elements(found[2])) != rank:
        raise Unsupported(f"expected a tensor map and {rank} coordinates, got {operand}")
    space, address = located(opcode, scope, f"[{found[1]}]", ())
    coordinates = [scope.reader(part, "s32") for part in elements(found[2])[::-1]]

    def boxes(machine, lanes):
        addresses = lanes.pick(address(machine.registers))
        for at in np.unique(addresses):
            users = lanes.where(lanes.spread(addresses == at))
            tensor = _tensor_map(machine, users.threads[0], space, at)
            if len(tensor.box) != rank:
                raise Unsupported(f"the tensor map has {len(tensor.box)} axes, and the copy {rank}")
            yield tensor, users, rows_of(users, machine.registers, coordinates, "s32").view(np.int32).astype(np.int64)

    return boxes


def _parts(tensor, threads, corners):
    """What is in bounds, as whole chunks and as single elements: their size, numbers, threads and addresses."""
    (addresses, lengths), size = tensor.in_global(corners), tensor.element_size
    if len(whole := np.flatnonzero(lengths == CHUNK)):
        yield CHUNK, whole, threads[whole], addresses[whole]
    if len(cut := np.flatnonzero(lengths % CHUNK)):
        rows, within = np.nonzero(np.arange(0, CHUNK, size) < lengths[cut, None])
        chunks = cut[rows]
        yield size, chunks * (CHUNK // size) + within, threads[chunks], addresses[chunks] + within * size


def _prefetch(opcode, scope, operands):
    opcode.need("L2"), opcode.need("global")
    if len(operands) != (1 if (is_box := opcode.has("tensor")) else 2):
        raise Unsupported(f"{opcode.text} cannot have these operands")
    if is_box:
        _boxes(opcode, scope, operands[0])
    else:
        scope.address(operands[0]), scope.reader(operands[1], "u32")
    return lambda machine, lanes: None


def _multicast(machine, masks, *addresses):
    """For each block that a mask names: the number of the mask, and the same `addresses` in that block."""
    if (wrong := (masks == 0) | (masks >> machine.threads.cluster > 0)).any():
        raise OutOfBounds(f"the mask {masks[wrong.argmax()]:#b} must name blocks among {machine.threads.cluster}")
    copies, ranks = np.nonzero(masks[:, None] >> np.arange(machine.threads.cluster) & 1)
    return copies, *(ranks << RANK_SHIFT | each[copies] % (1 << RANK_SHIFT) for each in addresses)


def _load(opcode, scope, operands):
    space = "cluster" if opcode.need("shared::cluster", "shared::cta") == "shared::cluster" else "shared"
    opcode.need("global"), opcode.need("mbarrier::complete_tx::bytes")
    multicasts = space == "cluster" and opcode.has("multicast::cluster")
    if len(operands) != 3 + multicasts:
        raise Unsupported(f"{opcode.text} cannot have these operands")
    target, boxes, barrier = scope.address(operands[0]), _boxes(opcode, scope, operands[1]), scope.address(operands[2])
    mask = multicasts and scope.reader(operands[3], "b16")

    def step(machine, lanes):
        registers = machine.registers
        for tensor, users, corners in boxes(machine, lanes):
            if tensor.kind not in DTYPES or tensor.kind == "tf32":
                raise Unsupported(f"a tensor map of {tensor.kind} changes the values that it loads")
            senders, count = users.threads, tensor.box_bytes // CHUNK
            starts, barriers = users.pick(target(registers)), users.pick(barrier(registers))
            if mask:
                copies, starts, barriers = _multicast(machine, users.pick(mask(registers)), starts, barriers)
                senders, corners = senders[copies], corners[copies]
            if ((starts ^ barriers) >> RANK_SHIFT).any():
                raise OutOfBounds("a TMA load and its mbarrier are in different blocks")
            places = tensor.in_shared(starts)
            threads, rows = senders.repeat(count), np.zeros((len(places), CHUNK), np.uint8)
            if tensor.pads_with_nan:
                rows.view(DTYPES[tensor.kind])[:] = np.nan
            for size, numbers, owners, addresses in _parts(tensor, threads, corners):
                rows.view(f"V{size}").ravel()[numbers] = (
                    machine.spaces["global"].load(machine, owners, addresses, size).view(f"V{size}")[:, 0]
                )
            phases = machine.mbarriers.deliver(senders, space, barriers, tensor.box_bytes)
            machine.spaces[space].land(machine, threads, places, rows, *(each.repeat(count) for each in phases))

    return step


def _store(opcode, scope, operands, adds):
    opcode.need("global"), opcode.need("shared::cta"), opcode.need("bulk_group")
    if len(operands) != 2:
        raise Unsupported(f"{opcode.text} cannot have these operands")
    boxes, source = _boxes(opcode, scope, operands[0]), scope.address(operands[1])

    def step(machine, lanes):
        memory = machine.spaces["global"]
        for tensor, users, corners in boxes(machine, lanes):
            if corners.min() < 0:
                raise OutOfBounds(f"a box that is stored cannot start at a coordinate of {corners.min()}")
            if adds and tensor.kind not in _SUMMED:
                raise Unsupported(f"a tensor map of {tensor.kind} cannot be added to")
            threads = users.threads.repeat(tensor.box_bytes // CHUNK)
            places = tensor.in_shared(users.pick(source(machine.registers)))
            rows = machine.shared.load_later(machine, threads, places, machine.shared.proxy.stores)
            for size, numbers, owners, addresses in _parts(tensor, threads, corners):
                values = rows.reshape(-1, size)[numbers]
                if adds:
                    memory.update(machine, owners, addresses, size, _adding(values, tensor.kind))
                else:
                    memory.store(machine, owners, addresses, values)

    return step


def _adding(values, kind):
    def change(old, chosen):
        total = old.view(DTYPES[kind]) + values[chosen].view(DTYPES[kind])
        return (canonical(total) if kind in FLOATS else total).view(np.uint8)

    return change
