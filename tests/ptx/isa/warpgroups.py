"""A warpgroup's instructions: `wgmma` and `setmaxnreg`.

Warp w of the four has rows 16 w to 16 w + 15 of A and of the result, laid out as for `mma`. The result reaches its
registers at once, though they and shared memory count as being in use until the wait.
"""

import re

import numpy as np

from tests.ptx import descriptors
from tests.ptx.faults import Divergence, Unsupported
from tests.ptx.isa.accesses import rows_of
from tests.ptx.isa.matrices import fragment, left_matrices, numbers, of_whole_warps, totals
from tests.ptx.isa.sparsity import expander
from tests.ptx.isa.table import decodes
from tests.ptx.proxy import CHUNK
from tests.ptx.threads import WARP
from tests.ptx.types import DTYPES, FP8, integer, size_of
from tests.ptx.warpgroups import GROUP

_ROWS, _DEPTH = 16, 32
"""A warp's rows, and the bytes along K. A sparse product's B has twice as many."""
_RESULTS = {
    ("f16",): ("f16", "f32"),
    ("bf16",): ("f32",),
    ("tf32",): ("f32",),
    FP8: ("f16", "f32"),
    ("s8", "u8"): ("s32",),
}


def _of_warpgroups(opcode, step):
    def counted(machine, lanes):
        machine.warpgroups.take_part(lanes.threads[::WARP], machine.position)
        step(machine, lanes)

    return of_whole_warps(opcode, counted)


@decodes("setmaxnreg")
def set_registers(opcode, scope, operand):
    grows, count, _ = opcode.need("inc", "dec") == "inc", integer(operand), opcode.type("u32")
    if count not in range(24, 257, 8):
        raise Unsupported("the count of registers must be a multiple of 8 from 24 to 256")
    return _of_warpgroups(
        opcode, lambda machine, lanes: machine.warpgroups.set_registers(lanes.threads[::WARP], count, grows)
    )


@decodes("wgmma")
def wgmma(opcode, scope, *operands):
    form = opcode.need("fence", "commit_group", "wait_group", "mma_async")
    if form == "mma_async" and len(operands) >= (end := 5 if opcode.has("sp") else 3) + 1:
        return _of_warpgroups(opcode, _product(opcode, scope, *operands[:3], operands[3:end], *operands[end:]))
    if form == "mma_async" or len(operands) != (form == "wait_group"):
        raise Unsupported(f"{opcode.text} cannot have {len(operands)} operands")
    pending = integer(operands[0]) if operands else 0

    def fence(machine, lanes):
        machine.warpgroups.fence(lanes.threads[::WARP])

    def commit(machine, lanes):
        machine.shared.proxy.products.commit(lanes)
        machine.running.commit(lanes)

    def wait(machine, lanes):
        machine.shared.proxy.wait_for_products(lanes, pending)
        machine.running.wait(lanes, pending)

    return _of_warpgroups(opcode, {"fence": fence, "commit_group": commit, "wait_group": wait}[form])


def _shape(opcode, depth):
    """N, and the types of the result, of A and of B."""
    result, left, right = (opcode.take(*DTYPES) for _ in range(3))
    results = next((rule for kinds, rule in _RESULTS.items() if {left, right} <= {*kinds}), ())
    if result in results and (shape := re.search(rf"\.(m64n(\d+)k{depth // size_of(left)})\.", opcode.text)):
        n = int(shape[2])
        if (left != "tf32" or depth == _DEPTH) and 0 < n <= 256 and n % (16 if result == "s32" and n > 32 else 8) == 0:
            opcode.need(shape[1])
            return n, result, left, right
    raise Unsupported(f"unknown instruction {opcode.text}")


def _immediates(opcode, given, left, in_registers):
    """The sign of the product, and whether A and B are MN-major."""
    scales, turns = 0 if left in ("s8", "u8") else 2, 2 - in_registers if size_of(left) == 2 else 0
    values = [integer(text) for text in given]
    if len(values) != scales + turns or {*values[:scales]} - {1, -1} or {*values[scales:]} - {0, 1}:
        raise Unsupported(f"{opcode.text} needs {scales} scales of 1 or -1, then {turns} transpositions of 0 or 1")
    return np.prod(values[:scales]), *[0, 0, *values[scales:]][-2:]


def _uniform(machine, lanes, values, what):
    """A value for each warp, which its warpgroup must agree on."""
    values, groups = lanes.pick(values), lanes.threads - machine.threads.in_block[lanes.threads] % (GROUP * WARP)
    if ((values[1:] != values[:-1]) & (groups[1:] == groups[:-1])).any():
        raise Divergence(f"the threads of a warpgroup differ on {what}")
    return values[::WARP]


def _from_shared(machine, lanes, descriptor, kind, first, count, mn_major, depth=_DEPTH):
    """For each warp, `count` rows from its `first`, each of `depth` bytes along K."""
    leaders, first = lanes.threads[::WARP], np.reshape(first, (-1, 1, 1))
    given, run = _uniform(machine, lanes, descriptor(machine.registers), "a descriptor"), CHUNK // size_of(kind)
    if mn_major:
        lines, chunks = np.arange(depth // size_of(kind))[:, None], first // run + np.arange(count // run)
    else:
        lines, chunks = first + np.arange(count)[:, None], np.arange(depth // CHUNK)
    places = descriptors.addresses(given, lines, chunks, not mn_major)
    readers = leaders.repeat(places[0].size)
    addresses = (places + machine.threads.shared_base[leaders, None, None]).ravel()
    rows = machine.shared.load_later(machine, readers, addresses, machine.shared.proxy.products)
    matrices = numbers(rows, kind).reshape(*places.shape[:2], -1)
    return matrices.transpose(0, 2, 1) if mn_major else matrices


def _product(opcode, scope, d, a, b, metadata, scale, *immediates):
    depth = 2 * _DEPTH if metadata else _DEPTH
    (n, result, left, right), in_registers = _shape(opcode, depth), a[0] == "{"
    sign, turns_a, turns_b = _immediates(opcode, immediates, left, in_registers)
    saturates = result == "s32" and opcode.has("satfinite")
    parts = fragment(d, n * size_of(result) // 8)
    reads, writes = [scope.reader(part, "b32") for part in parts], [scope.writer(part, "b32") for part in parts]
    accumulators, scope.uses.touched = scope.uses.written, []
    of_a = [scope.reader(part, "b32") for part in fragment(a, 4)] if in_registers else scope.reader(a, "b64")
    operands = list(scope.uses.touched) if in_registers else []
    of_b, adds = scope.reader(b, "b64"), scope.reader(scale, "pred")
    expand = metadata and expander(scope, left, depth // size_of(left), *metadata, ordered=False)

    def step(machine, lanes):
        registers, leaders = machine.registers, lanes.threads[::WARP]
        machine.warpgroups.check_fence(leaders)
        if in_registers:
            x = left_matrices(numbers(rows_of(lanes, registers, of_a, "b32"), left), _ROWS, 4 // size_of(left))
        else:
            first = machine.threads.in_block[leaders] // WARP % GROUP * _ROWS
            x = _from_shared(machine, lanes, of_a, left, first, _ROWS, turns_a)
        x = expand(machine, lanes, x) if expand else x
        y = _from_shared(machine, lanes, of_b, right, 0, n, turns_b, depth).transpose(0, 2, 1)
        kept = _uniform(machine, lanes, adds(registers), "scale-d").repeat(WARP)[:, None]
        z = np.where(kept, numbers(rows_of(lanes, registers, reads, "b32"), result), 0)
        # The axes: warp, the step along m, lane // 4, the step along n, lane % 4, and a pair of neighbours.
        total = (sign * x @ y).reshape(-1, 2, 8, n // 8, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(z.shape) + z
        for write, column in zip(writes, lanes.spread(totals(total, result, saturates).view(np.uint32)).T, strict=True):
            write(registers, lanes, column)
        machine.running.start(lanes, machine.line, accumulators, operands)

    return step
