"""Chooses the tile, stages, threads and plan of a matmul from its shape, without running anything."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tl2triton.hardware.device import current_target, target_named
from tl2triton.hardware.target import RESERVED_SHARED_BYTES, Target
from tl2triton.passes.context import Options

Pipeline = Literal["tma", "cp.async", "basic"]

ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "int8": 1, "float8_e4m3fn": 1, "float8_e5m2": 1}
TILE_ROWS = (16, 64, 128, 256)
TILE_COLUMNS = (32, 64, 128, 256)
MOST_STAGES = 6
MOST_ACCUMULATORS = 128
"""For each thread. More would spill."""
OTHER_REGISTERS = 48
LINE_BYTES = 128
"""A narrower row of a tile costs as much to fetch."""


@dataclass(frozen=True)
class Speeds:
    """The constants of the cost model, in bytes, operations and microseconds."""

    matmul: float
    """16-bit operations of one multiprocessor."""
    memory: float
    """Bytes from device memory, in a short kernel that starts with a cold L2."""
    l2: float
    """Bytes from L2 into all multiprocessors together."""
    feed: float
    """Bytes from L2 into one multiprocessor."""
    latency: float = 1.0
    step: float = 0.05
    """What a block spends on each step beside its matmul; other resident blocks can fill this time."""
    launch: float = 4.4
    without_wgmma: float = 0.3
    """The share of `matmul` that is left to a tile too short for wgmma."""
    chain: float = 0.02
    """What such a tile waits for each 32 bytes along K, since each instruction needs the one before."""


SPEEDS = {
    80: Speeds(matmul=2.6e6, memory=1.0e6, l2=5.0e6, feed=8.0e4),
    90: Speeds(matmul=6.3e6, memory=1.8e6, l2=1.1e7, feed=1.5e5),
}
"""By capability; a device takes the nearest row. The row for 90 is fitted to an H100, the other scaled from it."""


@dataclass(frozen=True)
class GemmPlan:
    """One way to compute an (M, K) by (K, N) matmul of row-major matrices."""

    block_M: int
    block_N: int
    block_K: int
    stages: int
    threads: int
    pipeline: Pipeline
    microseconds: float
    """The model's estimate."""
    reason: str

    @property
    def tiles(self) -> dict[str, int]:
        """The tile, stages and threads, as keywords for a kernel's factory."""
        return {name: getattr(self, name) for name in ("block_M", "block_N", "block_K", "stages", "threads")}

    @property
    def options(self) -> Options:
        """What makes the compiler follow this plan to the letter."""
        return Options(schedule="literal", access="descriptor" if self.pipeline == "tma" else "pointers")


def plan_gemm(M: int, N: int, K: int, dtype: Any = "float16", arch: str | Target | None = None) -> GemmPlan:
    """The legal plan that the cost model finds fastest on `arch`, which defaults to the current GPU.

    Its `tiles` are the tile, stages and threads, as keywords for a factory. See
    [Choosing tiles for a GEMM](performance.md#choosing-tiles-for-a-gemm).
    """
    return gemm_plans(M, N, K, dtype, arch)[0]


def gemm_plans(M: int, N: int, K: int, dtype: Any = "float16", arch: str | Target | None = None) -> list[GemmPlan]:
    """Every legal plan, the fastest first."""
    target = current_target() if arch is None else target_named(arch)
    speeds = SPEEDS[min(SPEEDS, key=lambda capability: abs(capability - target.capability))]
    matmul = _Matmul(_size("M", M), _size("N", N), _size("K", K), _element_bytes(dtype), target, speeds)
    return sorted(itertools.starmap(matmul.plan, matmul.tiles()), key=lambda plan: plan.microseconds)


def _size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}: expected an int, got {value!r}")
    if value < 1:
        raise ValueError(f"{name}: expected a positive size, got {value}")
    return operator.index(value)


def _element_bytes(dtype: Any) -> int:
    name = str(dtype).removeprefix("torch.")
    if name not in ELEMENT_BYTES:
        raise ValueError(f"dtype: expected one of {', '.join(ELEMENT_BYTES)}, got {name!r}")
    return ELEMENT_BYTES[name]


def _ceildiv(a: int, b: int) -> int:
    return -(-a // b)


def _slowest(*times: float) -> float:
    """The time of work that overlaps, but not perfectly: a little more than the longest."""
    return sum(time**6 for time in times) ** (1 / 6)


@dataclass(frozen=True)
class _Matmul:
    M: int
    N: int
    K: int
    element_bytes: int
    target: Target
    speeds: Speeds

    def pipeline(self) -> tuple[Pipeline, str]:
        """The best legal pipeline, and why."""
        alignment = math.gcd(self.K * self.element_bytes, self.N * self.element_bytes, 16)
        if not self.target.has_async_copy:
            return "basic", f"{self.target.name} code has no asynchronous copy"
        if alignment < 4:
            return "basic", "rows are not aligned to 4 bytes, as an asynchronous copy needs"
        if not self.target.has_tma:
            return "cp.async", f"{self.target.name} has no TMA"
        if alignment < 16:
            return "cp.async", "rows are not aligned to 16 bytes, as TMA needs"
        return "tma", "rows are aligned to 16 bytes"

    def tiles(self) -> Iterator[tuple[int, int, int, int, int]]:
        """The (block_M, block_N, block_K, stages, threads) that fit the device and are not mostly padding."""
        basic = self.pipeline()[0] == "basic"
        depths = [size // self.element_bytes for size in ((64, 128) if basic else (128, 256))]
        for rows, columns, depth in itertools.product(TILE_ROWS, TILE_COLUMNS, depths):
            threads = max(128, rows * columns // MOST_ACCUMULATORS)
            padded = rows > max(64, 2 * self.M - 1) or columns > max(TILE_COLUMNS[0], 2 * self.N - 1)
            if threads > 256 or padded or depth > max(depths[0], self.K):
                continue
            # One kilobyte is kept for the pipeline's barriers.
            room = self.target.shared_bytes - RESERVED_SHARED_BYTES
            most = min(MOST_STAGES, room // self.step_bytes(rows, columns, depth))
            for stages in (1,) if basic else sorted({3, max(3, most)}):
                if stages <= most:
                    yield rows, columns, depth, stages, threads

    def step_bytes(self, rows: int, columns: int, depth: int) -> int:
        return (rows + columns) * depth * self.element_bytes

    def plan(self, rows: int, columns: int, depth: int, stages: int, threads: int) -> GemmPlan:
        target, speeds = self.target, self.speeds
        blocks, steps = _ceildiv(self.M, rows) * _ceildiv(self.N, columns), _ceildiv(self.K, depth)
        step_bytes = self.step_bytes(rows, columns, depth)
        registers = rows * columns + threads * OTHER_REGISTERS
        resident = max(1, min(target.shared_bytes // (stages * step_bytes + 1024), target.registers // registers))

        matmul, idle = rows * columns * depth * self.element_bytes / speeds.matmul, speeds.step
        if target.has_wgmma and rows < 64:
            matmul /= speeds.without_wgmma
            idle += depth * self.element_bytes / 32 * speeds.chain
        elif target.has_wgmma and columns < 64:  # reading the left operand then takes longer than the matmul
            matmul *= 64 / columns
        alone = matmul + idle
        fetched = max(columns, LINE_BYTES // self.element_bytes)
        loaded = self.step_bytes(min(rows, self.M), fetched, depth)
        feed = self.step_bytes(rows, fetched, depth) / speeds.feed
        wait = speeds.latency / min(stages - 1, steps) if stages > 1 else speeds.latency + alone
        ends = speeds.latency + rows * columns * self.element_bytes / speeds.feed

        def limits(together: int) -> dict[str, float]:
            """What a step of `together` blocks on one multiprocessor takes at least."""
            return {"the tensor cores": max(together * matmul, alone), "its loads": together * feed, "latency": wait}

        def wave(together: int) -> float:
            return steps * _slowest(*limits(together).values()) + ends if together else 0.0

        busiest = _ceildiv(blocks, target.multiprocessors)
        step = limits(min(resident, busiest))
        times = {
            max(step, key=step.__getitem__): busiest // resident * wave(resident) + wave(busiest % resident),
            "L2": blocks * steps * loaded / speeds.l2,
            "device memory": (self.M * self.K + self.K * self.N + self.M * self.N) * self.element_bytes / speeds.memory,
        }
        limit = max(times, key=times.__getitem__)
        pipeline, why = self.pipeline()
        reason = (
            f"{pipeline}, since {why}; {blocks} blocks of {rows}x{columns} take {_ceildiv(busiest, resident)} "
            f"wave(s) on {target.multiprocessors} multiprocessors, limited by {limit}"
        )
        time = speeds.launch + _slowest(*times.values())
        return GemmPlan(rows, columns, depth, stages, threads, pipeline, time, reason)
