"""`tilelang.carver`: tiles for work that memory bounds, elementwise or reducing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tl2triton.language as T
from tl2triton.compat.arch import TileDevice
from tl2triton.compat.hints import BaseTemplate, Hint, program
from tl2triton.compat.utils import cdiv, next_power_of_2

__all__ = ["ElementwiseTemplate", "GeneralReductionTemplate"]

_THREADS = 128
_TILES = [1 << power for power in range(7, 14)]


def _filled(shape: Sequence[int], count: int) -> list[int]:
    """A tile of at most `count` elements, which takes the last axes first."""
    if not shape:
        return []
    last = min(next_power_of_2(shape[-1]), count)
    return [*_filled(shape[:-1], count // last), last]


def _of_kind(kind: str, structure: str, items: Sequence[Any]) -> list[Any]:
    return [item for letter, item in zip(structure, items, strict=True) if letter == kind]


def _merged(structure: str, kept: Sequence[Any], reduced: Sequence[Any]) -> list[Any]:
    sources = {"S": iter(kept), "R": iter(reduced)}
    return [next(sources[letter]) for letter in structure]


def _digits(index: Any, shape: Sequence[int]) -> list[Any]:
    """Row-major. An index past the end is out of range on the first axis."""
    return [*_digits(index // shape[-1], shape[:-1]), index % shape[-1]] if len(shape) > 1 else [index] * len(shape)


def _hints(structure: str, shape: Sequence[int], dtype: Any, arch: TileDevice, topk: int) -> list[Hint]:
    """Ordered by the bytes that the busiest multiprocessor would move, with a fixed cost for each step."""
    if len(structure) != len(shape) or set(structure) - set("SR") or not all(size > 0 for size in shape):
        raise ValueError(f"expected an S or an R for each positive extent of {shape}, got {structure!r}")
    kept, reduced = (_of_kind(kind, structure, shape) for kind in "SR")
    ranked = {}
    for count, share in itertools.product(_TILES, [1 << power for power in range(14)]):
        steps = _filled(reduced, min(share, count))
        block = _filled(kept, count // math.prod(steps))
        tile = _merged(structure, block, steps)
        threads = _filled(tile, _THREADS)
        waves = cdiv(math.prod(map(cdiv, kept, block)), arch.compute_max_core)
        moved = math.prod(tile[:-1]) * max(tile[-1] * T.dtype(dtype).bits // 8, arch.transaction_size[0])
        cost = waves * math.prod(map(cdiv, reduced, steps)) * (moved + 16 * _THREADS)
        along = {kind: _of_kind(kind, structure, threads) for kind in "SR"}
        ranked[cost, tuple(tile)] = Hint(block, rstep=steps, thread=along["S"], reduce_thread=along["R"])
    return [ranked[key] for key in sorted(ranked)[:topk]]


@dataclass
class ElementwiseTemplate(BaseTemplate):
    """B = A + 1."""

    shape: Sequence[int] = (1,)
    dtype: Any = "float16"

    def get_hardware_aware_configs(self, arch: TileDevice | None = None, topk: int = 10) -> list[Hint]:
        return _hints("S" * len(self.shape), self.shape, self.dtype, arch or self.arch, topk)

    def initialize_function(self) -> None:
        count, tensor = math.prod(self.recommend_hints(1)[0].block), T.Tensor(tuple(self.shape), self.dtype)

        def elementwise(A: Any, B: Any) -> None:
            with T.Kernel(cdiv(math.prod(self.shape), count), threads=_THREADS) as bx:
                for i in T.Parallel(count):
                    at = _digits(bx * count + i, self.shape)
                    B[at] = A[at] + 1

        self.set_function(program(elementwise, A=tensor, B=tensor))


@dataclass
class GeneralReductionTemplate(BaseTemplate):
    """The sum over the axes that have an R in `structure`; those with an S stay."""

    structure: str = "S"
    shape: Sequence[int] = (1,)
    dtype: Any = "float16"

    def get_hardware_aware_configs(self, arch: TileDevice | None = None, topk: int = 10) -> list[Hint]:
        return _hints(self.structure.upper(), self.shape, self.dtype, arch or self.arch, topk)

    def initialize_function(self) -> None:
        (hint,), structure = self.recommend_hints(1), self.structure.upper()
        kept, reduced = (tuple(_of_kind(kind, structure, self.shape)) for kind in "SR")
        rows, step = math.prod(hint.block), math.prod(hint.rstep)

        def reduction(A: Any, C: Any) -> None:
            with T.Kernel(cdiv(math.prod(kept), rows), threads=_THREADS) as bx:
                parts, total = T.alloc_fragment((rows, step), self.dtype), T.alloc_fragment((rows,), self.dtype)
                T.clear(parts)
                for k in T.serial(cdiv(math.prod(reduced), step)):
                    for i, j in T.Parallel(rows, step):
                        at = _merged(structure, _digits(bx * rows + i, kept), _digits(k * step + j, reduced))
                        parts[i, j] += A[at]
                T.reduce_sum(parts, total, dim=1)
                for i in T.Parallel(rows):
                    C[_digits(bx * rows + i, kept)] = total[i]

        self.set_function(program(reduction, A=T.Tensor(tuple(self.shape), self.dtype), C=T.Tensor(kept, self.dtype)))
