"""What a kernel's tiles take in registers and shared memory, and how they travel to and from its products."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import padded
from tl2triton.ir.expr import Buffer, Const, Load
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Atomic, Block, For, Gemm, Parallel, Stmt, Store, Tile
from tl2triton.passes.analysis.access_maps import tile_shape
from tl2triton.passes.analysis.rewriting import own_loads
from tl2triton.passes.analysis.uniformity import Uniformity, sites
from tl2triton.passes.context import Context

WORDS_IN_FOUR_WARPS = 128 * 192
"""Of a thread's 255 registers, accumulators may fill 192 before the rest spills."""
_BLOCKS_PER_SM_WHEN_LARGE = 8


def tile_bytes(buffer: Buffer) -> int:
    return math.prod(tile_shape(buffer)) * buffer.dtype.bits // 8 if buffer.on_chip else 0


def has_product(body: Block) -> bool:
    return any(isinstance(stmt, Gemm) for stmt in visit.walk(body))


def blocks_per_sm(kernel: Kernel, context: Context) -> float:
    """How many blocks the grid has for each multiprocessor; a guess where the grid is dynamic."""
    sizes = [build.as_int(extent) for extent in kernel.grid]
    known = math.prod(size for size in sizes if size is not None) / context.planned_for.multiprocessors
    return known if None not in sizes or context.facts.small_grid else max(known, _BLOCKS_PER_SM_WHEN_LARGE)


def most_blocks_per_sm(kernel: Kernel, context: Context) -> int | None:
    """What the busiest multiprocessor gets of the grid; None where the grid is dynamic."""
    is_constant = all(build.as_int(extent) is not None for extent in kernel.grid)
    return math.ceil(blocks_per_sm(kernel, context)) if is_constant else None


class Footprint:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.stmts = list(visit.walk(kernel.body))
        self.gemms = [stmt for stmt in self.stmts if isinstance(stmt, Gemm)]
        self.product_loops = [stmt for stmt in self.stmts if isinstance(stmt, For) and has_product(stmt.body)]
        self.operands = {load.buffer for g in self.gemms for tile in (g.a, g.b) for load in tile.element.loads}
        varies = Uniformity(kernel)
        self.lanes: dict[tuple[Stmt, Load], int] = {}
        """How many elements each access touches."""
        for stmt, _, axes in sites(kernel.body, context.scope(kernel), {kernel.thread: kernel.threads}):
            for load in own_loads(stmt):
                self.lanes[stmt, load] = math.prod(padded(axes.get(axis, 1)) for axis in varies(load))

    def accumulators(self) -> set[Buffer]:
        """The results of products, and the tiles that a loop with a product updates."""
        stores = (stmt for stmt in visit.walk(self.product_loops) if isinstance(stmt, Store))
        updated = {stmt.target.buffer for stmt in stores if stmt.target in stmt.value.loads}
        held = (buffer for buffer in updated if buffer.on_chip and len(tile_shape(buffer)) > 1)
        return {*held, *(gemm.c.target.buffer for gemm in self.gemms)}

    def register_words(self) -> int:
        """What the products keep in registers: their results, and a left operand that is worked out from loads."""
        words = sum(map(tile_bytes, self.accumulators())) // 4
        if len(self.gemms) == 1 and self._is_computed(left := self.gemms[0].a):
            words += math.prod(left.extents) * left.element.dtype.bits // 16
        return words

    def waits(self) -> bool:
        """Whether each step waits for its product, which Triton otherwise leaves running into the next."""
        if len(self.gemms) != 1:
            return True
        gemm = self.gemms[0]
        return gemm.clear is not build.FALSE or not gemm.c.element.dtype.is_float or self._is_computed(gemm.a)

    def _is_computed(self, operand: Tile) -> bool:
        """Whether an operand is more than a copy, or a copy of a copy, of global memory."""
        values = [operand.element]
        for stmt in reversed(self.stmts):
            if isinstance(stmt, Store) and any(isinstance(x, Load) and x.buffer is stmt.target.buffer for x in values):
                values.append(stmt.value)
        return not all(isinstance(value, Load | Const) for value in values)

    def staged_bytes(self, body: Block) -> int:
        """The bytes that one iteration loads from global memory."""
        reads = ((s, load) for s in visit.walk(body) for load in visit.loads_of(s) if load is not visit.target_of(s))
        return sum(self.lanes[stmt, load] * load.dtype.bits // 8 for stmt, load in reads if not load.buffer.on_chip)

    def resident_bytes(self, loop: For) -> int:
        """The shared memory that a loop needs beside its stages: other operands, and the tiles that it stores."""
        inside = list(visit.walk(loop.body))
        stores = [stmt for stmt in inside if isinstance(stmt, Store | Atomic)]
        filled = {stmt.target.buffer for stmt in stores if any(not load.buffer.on_chip for load in stmt.value.loads)}
        lefts = {load.buffer for gemm in self.gemms for load in gemm.a.element.loads} & visit.written(loop.body)
        used = self.operands & visit.read(loop.body)
        sent = (stmt for stmt in stores if not stmt.target.buffer.on_chip) if used else ()
        outgoing = sum(self.lanes[stmt, stmt.target] * stmt.target.dtype.bits // 8 for stmt in sent)
        return sum(map(tile_bytes, used - filled - lefts)) + outgoing

    def product_traffic(self) -> Iterator[Load]:
        """The global accesses whose values go, through any on-chip copies, into operands or come from results."""
        yield from (tile.element for g in self.gemms for tile in (g.a, g.b) if isinstance(tile.element, Load))
        results, feeding = {gemm.c.target.buffer for gemm in self.gemms}, set(self.operands)
        for stmt in self.stmts:
            if isinstance(stmt, Store | Atomic) and any(load.buffer in results for load in stmt.value.loads):
                yield stmt.target
                results |= {stmt.target.buffer} if stmt.target.buffer.on_chip else set()
        for stmt in reversed(self.stmts):
            if isinstance(stmt, Parallel) and visit.written(stmt.body) & feeding:
                loads = [load for inner in visit.walk(stmt.body) for load in visit.loads_of(inner)]
                if not any(load.buffer in results for load in loads):
                    yield from loads
                    feeding.update(load.buffer for load in loads if load.buffer.on_chip)

    def final_stores(self) -> dict[Load, int]:
        """The global writes outside the products' loops, with their sizes in bytes."""
        inside = set(visit.walk(self.product_loops))
        targets = ((stmt, visit.target_of(stmt)) for stmt in self.stmts if stmt not in inside)
        return {x: self.lanes[stmt, x] * x.dtype.bits // 8 for stmt, x in targets if x and not x.buffer.on_chip}


def warps_for_tile(elements: int, threads: int, lanes: int = 32) -> int:
    """As written, but with between 1 and 32 elements of the tile for each thread."""
    return min(max(min(padded(threads), elements) // lanes, elements // (lanes * 32), 1), 512 // lanes)
