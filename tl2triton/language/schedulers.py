"""Tile schedulers for persistent kernels."""

from __future__ import annotations

from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend.builder import current
from tl2triton.language import launch, memory, scalars
from tl2triton.language.annotating import also_named

__all__ = ["BaseTileScheduler", "PersistentTileScheduler"]


class BaseTileScheduler:
    """Walks a numbered list of tiles. A subclass sets `_total_tiles`, and turns a number into a row and a column."""

    def __init__(self, stateful: bool = True, name: str | None = None) -> None:
        self._total_tiles: Any = 0
        if stateful:
            made = [memory.alloc_var("int32") for _ in range(4)]
            for variable, role in zip(made, ("row", "column", "tile", "turn"), strict=True):
                current().christen(variable.targets[0].buffer, f"{name}_{role}" if name else role)
            self._m_idx, self._n_idx, self._linear_idx, self._current_iter = made

    m_idx = property(lambda self: self._m_idx[0])
    n_idx = property(lambda self: self._n_idx[0])
    linear_idx = property(lambda self: self._linear_idx[0])
    current_iter = property(lambda self: self._current_iter[0])

    def update_current_idx(self, linear_idx: Any) -> None:
        raise CompileError(f"{type(self).__name__} must define update_current_idx")

    def _go_to(self, tile: Any, turn: Any) -> None:
        self._linear_idx.store(tile)
        self._current_iter.store(turn)
        self.update_current_idx(self.linear_idx)

    @also_named(worker_id="linear_init")
    def init(self, linear_init: Any) -> None:
        self._go_to(linear_init, 0)

    def next_tile(self, step: Any) -> None:
        self._go_to(self.linear_idx + step, self.current_iter + 1)

    def valid(self) -> Any:
        return self.linear_idx < self._total_tiles


class PersistentTileScheduler(BaseTileScheduler):
    """Deals a grid of tiles to `num_workers` blocks, by default the kernel's, in bands `swizzle_size` tiles wide."""

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: Any = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(stateful, name)
        self._workers, self.swizzle_size, self.cluster_size = num_workers, swizzle_size, cluster_size
        self._order = 1 if column_major else -1
        self._along, self._across = (scalars.ceildiv(num_m_tiles, cluster_size), num_n_tiles)[:: self._order]
        self._total_tiles = self._along * self._across

    @property
    def num_workers(self) -> Any:
        return launch.get_block_extent() // self.cluster_size if self._workers is None else self._workers

    def coord(self, tile_id: Any) -> tuple[Any, ...]:
        """The row and column of a tile."""
        band, place = divmod(tile_id, self._along * self.swizzle_size)
        first = band * self.swizzle_size
        step, member = divmod(place, scalars.clamp(self._across - first, 1, self.swizzle_size))
        return (step, first + member)[:: self._order]

    def update_current_idx(self, linear_idx: Any) -> None:
        self._m_idx[0], self._n_idx[0] = self.coord(linear_idx)

    def next_tile(self, step: Any = None) -> None:
        super().next_tile(self.num_workers if step is None else step)
