"""`tilelang.tools.Analyzer`: counts a program's products and global traffic, and gives a roofline time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tl2triton.compat.arch import PEAKS, TileDevice
from tl2triton.compat.modules import function_of
from tl2triton.errors import UnsupportedError, located
from tl2triton.ir import build, printer, sizes, visit
from tl2triton.ir.expr import Expr, Var
from tl2triton.ir.stmt import Block, For, Gemm, Let, Parallel, Stmt, While


@dataclass(frozen=True)
class AnalysisResult:
    """`estimated_time` is in seconds. It and the two peaks are None for a device whose peaks are not known."""

    total_flops: int
    total_global_bytes: int
    estimated_time: float | None
    expected_tflops: float | None
    expected_bandwidth_GBps: float | None


def _count(node: Expr, lets: Mapping[Var, Expr]) -> int:
    node = visit.substitute(node, lets)
    if node.variables or node.loads:
        raise UnsupportedError(f"the analyzer needs constant grids and loop bounds, not {printer.show(node)}")
    return sizes.evaluate(node, {})


def _repeats(stmt: Stmt, lets: Mapping[Var, Expr]) -> int:
    """How many times the blocks inside a statement run. Both arms of a branch count in full."""
    if isinstance(stmt, While):
        raise UnsupportedError("the analyzer cannot count the iterations of a while loop")
    if isinstance(stmt, For):
        return len(range(0, _count(build.sub(stmt.stop, stmt.start), lets), _count(stmt.step, lets)))
    return math.prod(_count(extent, lets) for extent in stmt.extents) if isinstance(stmt, Parallel) else 1


def _executions(body: Block, times: int, lets: dict[Var, Expr]) -> Iterator[tuple[Stmt, int]]:
    for stmt in body:
        yield stmt, times
        if isinstance(stmt, Let):
            lets[stmt.var] = visit.substitute(stmt.value, lets)
        for block in visit.blocks(stmt):
            with located(stmt.loc):
                repeats = _repeats(stmt, lets)
            yield from _executions(block, times * repeats, lets)


def _global_bits(stmt: Stmt) -> int:
    """What one execution moves to and from global memory. Code outside a tile operation counts once for a block."""
    extents = {load: math.prod(tile.extents) for tile in visit.tiles(stmt) for load in tile.element.loads}
    accesses = [*visit.loads_of(stmt), visit.target_of(stmt)]
    return sum(load.dtype.bits * extents.get(load, 1) for load in accesses if load and not load.buffer.on_chip)


class Analyzer:
    """Takes a prim_func or a kernel. Of the device, only `compute_capability` is needed."""

    def __init__(self, fn: Any, device: TileDevice) -> None:
        self.fn, self.device = function_of(fn), device
        self.total_flops = self.total_global_bytes = 0

    @classmethod
    def analysis(cls, fn: Any, device: TileDevice) -> AnalysisResult:
        return cls(fn, device).ir_pass().calculate()

    def ir_pass(self) -> Analyzer:
        """Counts."""
        flops = bits = 0
        for kernel in self.fn.program.kernels:
            with located(kernel.loc):
                blocks = math.prod(_count(extent, {}) for extent in kernel.grid)
            for stmt, times in _executions(kernel.body, blocks, {}):
                bits += times * _global_bits(stmt)
                if isinstance(stmt, Gemm):
                    flops += times * 2 * math.prod(stmt.c.extents) * stmt.a.extents[-1]
        self.total_flops, self.total_global_bytes = flops, bits // 8
        return self

    def calculate(self) -> AnalysisResult:
        device, flops, moved = self.device, self.total_flops, self.total_global_bytes
        if hasattr(device, "peak_tflops"):
            tflops, bandwidth = device.peak_tflops, device.peak_bandwidth
        else:
            tflops, bandwidth = PEAKS.get(f"sm_{device.compute_capability}", (None, None))
        seconds = max(flops / (tflops * 1e12), moved / (bandwidth * 1e9)) if tflops and bandwidth else None
        return AnalysisResult(flops, moved, seconds, tflops, bandwidth)
