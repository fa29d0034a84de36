"""A warp's matrix instructions.

In a tile of 8 rows, lane l holds a run of row l // 4: the (l % 4)th of four. `mma` sums in float64 and rounds once,
where a GPU's order and rounding are unspecified.
"""

import functools
import re

import numpy as np

from tests.ptx.faults import Deadlock, Unsupported
from tests.ptx.isa.accesses import SHARED, located, rows_of
from tests.ptx.isa.rounding import canonical
from tests.ptx.isa.sparsity import expander
from tests.ptx.isa.table import Collective, decodes
from tests.ptx.parser import elements
from tests.ptx.threads import WARP, ballot
from tests.ptx.types import DTYPES, FP8, NIBBLES, bits_of, size_of, width_of

_EVERY_LANE = np.array([2**WARP - 1], np.uint32)
_PRODUCTS = {
    # The operands' types: the shapes, and the accumulator's types.
    ("f16",): (("m16n8k8", "m16n8k16"), ("f16", "f32")),
    ("bf16",): (("m16n8k8", "m16n8k16"), ("f32",)),
    ("tf32",): (("m16n8k4", "m16n8k8"), ("f32",)),
    ("f64",): (("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"), ("f64",)),
    ("s8", "u8"): (("m8n8k16", "m16n8k16", "m16n8k32"), ("s32",)),
    NIBBLES: (("m8n8k32", "m16n8k32", "m16n8k64"), ("s32",)),
    FP8: (("m16n8k16", "m16n8k32"), ("f16", "f32")),
}
_SPARSE_PRODUCTS = {
    ("f16",): (("m16n8k16", "m16n8k32"), ("f16", "f32")),
    ("bf16",): (("m16n8k16", "m16n8k32"), ("f32",)),
    ("tf32",): (("m16n8k8", "m16n8k16"), ("f32",)),
    ("s8", "u8"): (("m16n8k32", "m16n8k64"), ("s32",)),
    NIBBLES: (("m16n8k64", "m16n8k128"), ("s32",)),
    FP8: (("m16n8k64",), ("f32",)),
}


def of_whole_warps(opcode, step):
    opcode.need("sync"), opcode.need("aligned")

    def checked(machine, lanes):
        if lanes.count != machine.threads.count and lanes.count != WARP * np.count_nonzero(ballot(lanes.mask)):
            raise Deadlock("the instruction needs every thread of a warp, and some have exited")
        step(machine, lanes)

    return Collective(checked, lambda registers: _EVERY_LANE)


def fragment(operand, count):
    if len(parts := elements(operand)) != count:
        raise Unsupported(f"expected {count} registers, got {operand}")
    return parts


def _tiles(opcode, scope, operand, address):
    """The registers, whether to transpose, and a function that gives the threads that name rows, and their rows."""
    opcode.need("m8n8"), opcode.type("b16")
    count, (space, addresses) = int(opcode.need("x1", "x2", "x4")[1]), located(opcode, scope, address, SHARED)

    def rows(machine, lanes):
        threads = lanes.threads.reshape(-1, WARP)[:, : 8 * count].ravel()
        return machine.spaces[space], threads, machine.threads.each(addresses(machine.registers))[threads]

    return fragment(operand, count), opcode.has("trans"), rows


@decodes("ldmatrix")
def load_matrices(opcode, scope, target, source):
    parts, transposes, rows = _tiles(opcode, scope, target, source)
    writes = [scope.writer(part, "b32") for part in parts]

    def step(machine, lanes):
        memory, threads, addresses = rows(machine, lanes)
        tiles = memory.load(machine, threads, addresses, 16).view(np.uint16).reshape(-1, len(parts), 8, 8)
        tiles = np.ascontiguousarray(tiles.transpose((1, 0, 3, 2) if transposes else (1, 0, 2, 3)))
        for write, tile in zip(writes, tiles, strict=True):
            write(machine.registers, lanes, lanes.spread(tile.view(np.uint32).ravel()))

    return of_whole_warps(opcode, step)


@decodes("stmatrix")
def store_matrices(opcode, scope, target, source):
    parts, transposes, rows = _tiles(opcode, scope, source, target)
    reads = [scope.reader(part, "b32") for part in parts]

    def step(machine, lanes):
        memory, threads, addresses = rows(machine, lanes)
        held = rows_of(lanes, machine.registers, reads, "b32").view(np.uint16).reshape(-1, 8, 4, len(parts), 2)
        tiles = np.ascontiguousarray(held.transpose((0, 3, 2, 4, 1) if transposes else (0, 3, 1, 2, 4)))
        memory.store(machine, threads, addresses, tiles.reshape(-1, 8).view(np.uint8))

    return of_whole_warps(opcode, step)


@decodes("movmatrix")
def transpose(opcode, scope, target, source):
    opcode.need("m8n8"), opcode.need("trans"), opcode.type("b16")
    write, read = scope.writer(target, "b32"), scope.reader(source, "b32")

    def step(machine, lanes):
        tiles = rows_of(lanes, machine.registers, [read], "b32").view(np.uint16).reshape(-1, 8, 8)
        write(machine.registers, lanes, lanes.spread(tiles.transpose(0, 2, 1).ravel().view(np.uint32)))

    return of_whole_warps(opcode, step)


@functools.cache
def _values(kind):
    """Every value of a narrow type, by its bits."""
    with np.errstate(all="ignore"):
        return np.arange(256 ** size_of(kind)).astype(bits_of(DTYPES[kind])).view(DTYPES[kind]).astype(np.float64)


def numbers(rows, kind):
    if kind in NIBBLES:
        nibbles = np.stack([rows << 4, rows], -1).view(DTYPES[f"{kind[0]}8"]) >> 4
        return nibbles.reshape(len(rows), -1).astype(np.float64)
    if size_of(kind) <= 2:
        return _values(kind).take(rows.view(bits_of(DTYPES[kind])))
    if kind == "tf32":
        rows = rows.view(np.uint32) & 0xFFFFE000
    return rows.view(DTYPES[kind]).astype(np.float64)


def left_matrices(held, m, run):
    """Each warp's A, from the row of numbers that each thread holds, `run` to a register."""
    k = held.shape[1] * WARP // m
    # The axes: warp, lane // 4, lane % 4, then the registers' steps along k and along m, and a register's run.
    return held.reshape(-1, 8, 4, k // (4 * run), m // 8, run).transpose(0, 4, 1, 3, 2, 5).reshape(-1, m, k)


def totals(sums, kind, saturates):
    if kind == "s32":
        return (sums.clip(-(2**31), 2**31 - 1) if saturates else sums).astype(np.int64).astype(np.int32)
    return canonical(sums.astype(DTYPES[kind]))


@decodes("mma")
def multiply(opcode, scope, d, a, b, c, *metadata):
    sparsity = opcode.take("sp", "sp::ordered_metadata")
    if len(metadata) != (2 if sparsity else 0):
        raise Unsupported(f"{opcode.text} cannot have {4 + len(metadata)} operands")
    rules = _SPARSE_PRODUCTS if sparsity else _PRODUCTS
    result, left, right, addend = (opcode.take(*DTYPES, *NIBBLES) for _ in range(4))
    shapes, results = next((rule for kinds, rule in rules.items() if {left, right} <= {*kinds}), ((), ()))
    if result != addend or result not in results or ".row.col." not in opcode.text:
        raise Unsupported(f"unknown instruction {opcode.text}")
    m, n, k = map(int, re.findall(r"\d+", opcode.need(*shapes)))
    opcode.need("row"), opcode.need("col")
    saturates = result == "s32" and opcode.has("satfinite")
    word = "b32"
    if result == "f64":
        word, _ = "b64", opcode.take("rn")
    run = width_of(word) // width_of(left)
    expand = sparsity and expander(scope, left, k, *metadata, ordered=sparsity != "sp")

    def registers_of(operand, kind, count):
        return fragment(operand, count * width_of(kind) // (WARP * width_of(word)))

    fragments = (a, left, m * k // (2 if sparsity else 1)), (b, right, k * n), (c, addend, m * n)
    reads = [([scope.reader(part, word) for part in registers_of(*each)], each[1]) for each in fragments]
    writes = [scope.writer(part, word) for part in registers_of(d, result, m * n)]

    def step(machine, lanes):
        x, y, z = (numbers(rows_of(lanes, machine.registers, parts, word), kind) for parts, kind in reads)
        x = left_matrices(x, m, run)
        x = expand(machine, lanes, x) if expand else x
        y = y.reshape(-1, 8, 4, k // (4 * run), run).transpose(0, 3, 2, 4, 1).reshape(-1, k, n)
        total = (x @ y).reshape(-1, m // 8, 8, 4, 2).transpose(0, 2, 3, 1, 4).reshape(z.shape) + z
        total = totals(total, result, saturates)
        for write, column in zip(writes, lanes.spread(total.view(DTYPES[word])).T, strict=True):
            write(machine.registers, lanes, column)

    return of_whole_warps(opcode, step)
