"""TileLang's emitter of `mma.sync` code: each warp's loads of its operands, its products, and its store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays, flow, values
from tl2triton.frontend.arrays import Array, Region
from tl2triton.frontend.builder import current
from tl2triton.ir import build
from tl2triton.ir.dtypes import FLOAT32
from tl2triton.ir.expr import Space
from tl2triton.ir.intrinsics import COLUMNS, WARP, Mma
from tl2triton.language import launch, tensor_cores
from tl2triton.language.lane_layouts import IndexMap, get_ldmatrix_offset, of_right, of_total
from tl2triton.language.layout import Fragment

__all__ = ["TensorCoreIntrinEmitter", "get_ldmatrix_offset"]

_NAMES = {dtype: name for name, dtype in tensor_cores.TYPES.items()}


@contextmanager
def unrolled(*counts: int) -> Iterator[list[Any]]:
    with current().nested():
        yield [values.Value(var) for var in flow.open_nest(current(), list(map(build.const, counts)), "unroll")]


def element_of(region: Region, *at: Any) -> Any:
    """The one that lies so far from a region's origin along its last axes."""
    if len(region.extents) < len(at):
        raise CompileError(f"an emitter reads {len(at)} dimensions of this operand, got {region!r}")
    indices = region.indices([values.integer(x, "an index") for x in at], range(len(region.extents))[-len(at) :])
    return region.array[tuple(values.Value(current().scope.simplify(index)) for index in indices)]


def store_register(operand: Any, offset: Any, value: Any) -> None:
    own = arrays.pointer(operand, "an emitter's registers")
    tensor_cores.check_written(own, [values.expr(value)])
    values.store(tensor_cores.registers(own, offset, own.array.dtype.bits, "a register"), value)


class TensorCoreIntrinEmitter:
    """Warps, as `block_row_warps` by `block_col_warps`. Each has `warp_row_tiles` by `warp_col_tiles` of C."""

    M_DIM = n_dim = 16
    WARP_SIZE = WARP
    dtype_abbrv: ClassVar = {str(dtype): name for dtype, name in _NAMES.items()}
    _selector: int | None = None

    def __init__(
        self,
        a_dtype: Any = "float16",
        b_dtype: Any = "float16",
        accum_dtype: Any = "float16",
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        chunk: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool | None = False,
        thread_var: Any = None,
    ) -> None:
        self.a_dtype, self.b_dtype, self.accum_dtype = a_dtype, b_dtype, accum_dtype
        self.a_transposed, self.b_transposed, self.is_m_first = a_transposed, b_transposed, bool(is_m_first)
        self.block_row_warps, self.block_col_warps = block_row_warps, block_col_warps
        self.warp_row_tiles, self.warp_col_tiles, self.chunk = warp_row_tiles, warp_col_tiles, chunk
        self.reduce_k, self.num_elems_per_byte, self.thread_var = reduce_k, num_elems_per_byte, thread_var
        self.threads = WARP * block_row_warps * block_col_warps * reduce_k
        left, right, total = kinds = [values.dtype(x).element for x in (a_dtype, b_dtype, accum_dtype)]
        if unknown := [kind for kind in kinds if kind not in _NAMES]:
            raise ValueError(f"the tensor cores up to Hopper's take no {unknown[0]}")
        self.a_dtype_abbrv, self.b_dtype_abbrv = ("tf32" if x is FLOAT32 else _NAMES[x] for x in (left, right))
        self.accum_dtype_abbrv = _NAMES[total]
        self.k_dim = self.micro_size_k = (256 if self._selector is None else 512) // left.bits
        self.M_DIM = self.micro_size_x = 8 if left.bits == 64 else 16
        self.n_dim = self.micro_size_y = 8 if left.bits == 64 or warp_col_tiles % 16 else 16
        sizes = {"chunk": self.k_dim, "warp_row_tiles": self.M_DIM, "warp_col_tiles": self.n_dim}
        for name, step in sizes.items():
            if getattr(self, name) < step or getattr(self, name) % step:
                raise ValueError(f"{name} must be a positive multiple of {step} for {left}, got {getattr(self, name)}")
        self.warp_rows = self.mma_num_inst_m = warp_row_tiles // self.M_DIM
        self.warp_cols = self.mma_num_inst_n = warp_col_tiles // self.n_dim
        self._op = Mma(self.M_DIM, self.k_dim, left, right, total, selector=self._selector)
        self.local_size_a, self.local_size_b = self._op.counts[0], self.n_dim * self.k_dim // WARP
        self.local_size_out = self.M_DIM * self.n_dim // WARP
        self.mma_prefix = f"m{self.M_DIM}n8k{self.k_dim}"

    def get_thread_binding(self) -> Any:
        return launch.get_thread_binding() if self.thread_var is None else self.thread_var

    def extract_thread_binding(self, thread_id: Any, is_m_first: bool | None = None) -> tuple[Any, Any, Any]:
        """A thread's lane, and its warp's column and row."""
        warp, rows, columns = thread_id // WARP, self.block_row_warps, self.block_col_warps
        if self.is_m_first if is_m_first is None else is_m_first:
            return thread_id % WARP, warp % columns, warp // columns % rows
        return thread_id % WARP, warp // rows % columns, warp % rows

    def get_store_index_map(self, inverse: bool = False) -> IndexMap:
        """From a lane and a position to the row and the column in a tile of C, or back."""
        made = IndexMap(self._of_c)
        return made.inverse((WARP, self.local_size_out)) if inverse else made

    # A lane's part of one tile of each matrix: its place along M or N, and then along K or N.

    def _of_a(self, lane: Any, position: Any) -> tuple[Any, Any]:
        return self._op.of_left(lane, position)

    def _of_b(self, lane: Any, position: Any) -> tuple[Any, Any]:
        return of_right(self._op, lane, position)

    def _of_c(self, lane: Any, position: Any) -> tuple[Any, Any]:
        return of_total(self._op, lane, position)

    def _load(self, matrix: str, local: Any, shared: Any, k: Any) -> None:
        """`ldmatrix` transposes only elements of 16 bits; others are then read one by one."""
        is_a, region = matrix == "A", arrays.region(shared, f"operand {matrix} of the emitter").settled()
        lane, column, row = self.extract_thread_binding(self.get_thread_binding())
        first = row * self.warp_row_tiles if is_a else column * self.warp_col_tiles
        tiles, step = (self.warp_rows, self.M_DIM) if is_a else (self.warp_cols, self.n_dim)
        count, dtype = (self.local_size_a, self.a_dtype) if is_a else (self.local_size_b, self.b_dtype)
        place, bits = self._of_a if is_a else self._of_b, values.dtype(dtype).bits
        is_k_first = self.a_transposed if is_a else not self.b_transposed

        def element(along: Any, deep: Any) -> Any:
            return element_of(region, *((k + deep, along) if is_k_first else (along, k + deep)))

        with unrolled(tiles) as (tile,):
            start, own = first + tile * step, arrays.pointer(local, f"the registers of operand {matrix}")
            if region.space is not Space.SHARED or bits == 64 or (is_k_first and bits != 16):
                for position in range(count):
                    along, deep = place(lane, position)
                    store_register(own, tile * count + position, element(start + along, deep))
                return
            # Word m of a lane is in matrix m, whose corner is where the first lane's word m lies.
            words, run = min(count * bits // 32, 4), self._op.run
            for word in range(0, count // run, words):
                along, deep = place(0, (lane // 8 % words + word) * run)
                along, deep = (along, deep + lane % 8) if is_k_first else (along + lane % 8, deep)
                offset = values.expr(values.Value(own.offset) + tile * count + word * run)
                tensor_cores.ptx_ldmatrix(is_k_first, words, element(start + along, deep), replace(own, offset=offset))

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Loads the warp's rows of A, for step `ki` of chunk `rk`."""
        self._load("A", A_local_buf, A_shared_buf, rk * self.chunk + ki * self.k_dim)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Loads the warp's columns of B, for step `ki` of chunk `rk`."""
        self._load("B", B_local_buf, B_shared_buf, rk * self.chunk + ki * self.k_dim)

    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        """One step of the warp's whole product."""
        with unrolled(self.warp_rows, self.warp_cols) as (i, j):
            self.mma_atom(A_local_buf, B_local_buf, C_local_buf, i, j, k_inner)

    def mma_atom(
        self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, inst_m_idx: Any, inst_n_idx: Any, k_inner: Any = 0
    ) -> None:
        """One step of one tile. A fragment holds all the steps of its operand, and a local array only this one."""
        kinds = self.a_dtype_abbrv, self.b_dtype_abbrv, self.accum_dtype_abbrv
        for operands in self._operands(A_local_buf, B_local_buf, C_local_buf, inst_m_idx, inst_n_idx, k_inner):
            tensor_cores.ptx_mma(self.accum_dtype, self.mma_prefix, "row", "col", *kinds, *operands)

    def _operands(self, A: Any, B: Any, C: Any, i: Any, j: Any, k_inner: Any) -> Iterator[tuple[Any, ...]]:
        """The registers of each instruction of a tile."""
        a = (i + _step(A, k_inner) * self.warp_rows) * self.local_size_a
        b = (j + _step(B, k_inner) * self.warp_cols) * self.local_size_b
        c, (_, each_b, each_c) = (i * self.warp_cols + j) * self.local_size_out, self._op.counts
        return ((A, a, B, b + part * each_b, C, c + part * each_c) for part in range(self.n_dim // COLUMNS))

    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """Writes the warp's result to a matrix, or to a matrix of tiles. With both `pid`s, to that block's place."""
        if len(C_buf.shape) not in (2, 4):
            raise CompileError(f"the emitter stores to a buffer of 2 or 4 dimensions, got {len(C_buf.shape)}")
        lane, column, row = self.extract_thread_binding(self.get_thread_binding())
        if pid_m is not None and pid_n is not None:
            row, column = pid_m * self.block_row_warps + row, pid_n * self.block_col_warps + column
        with unrolled(self.warp_rows, self.warp_cols, self.local_size_out) as (i, j, position):
            down, across, (y, x) = row * self.warp_rows + i, column * self.warp_cols + j, self._of_c(lane, position)
            at = (down, across, y, x) if len(C_buf.shape) == 4 else (down * self.M_DIM + y, across * self.n_dim + x)
            offset, bits = (i * self.warp_cols + j) * self.local_size_out + position, C_local_buf.dtype.bits
            C_buf[at] = values.Value(tensor_cores.registers(C_local_buf, offset, bits, "the emitter's result")[0])

    def _warp(self, row: Any, column: Any) -> Any:
        return row * self.block_col_warps + column if self.is_m_first else column * self.block_row_warps + row

    def _of_row(self, i: Any) -> tuple[Any, Any]:
        """The row of warps that has a row of C, and its tile there."""
        return i // self.warp_row_tiles, i % self.warp_row_tiles // self.M_DIM

    def make_mma_store_layout(self, local_buf: Any) -> Fragment:
        """The layout of a fragment that holds C."""

        inverse = self.get_store_index_map(inverse=True)

        def forward(i: Any, j: Any) -> tuple[Any, Any]:
            (row, down), (column, j) = self._of_row(i), divmod(j, self.warp_col_tiles)
            lane, position = inverse.map_indices((i % self.M_DIM, j % self.n_dim))
            tile = down * self.warp_cols + j // self.n_dim
            return self._warp(row, column) * WARP + lane, tile * self.local_size_out + position

        return Fragment(local_buf.shape, forward)

    def make_mma_load_layout(self, local_buf: Any, matrix: str = "A") -> Fragment:
        """The layout of a fragment that holds a chunk of A or of B. The warps that share a part each have a copy."""
        if matrix not in ("A", "B"):
            raise ValueError(f'matrix must be "A" or "B", got {matrix!r}')
        is_a = matrix == "A"
        step, count = (self.M_DIM, self.local_size_a) if is_a else (self.n_dim, self.local_size_b)
        copies, is_k_first = (
            (self.block_col_warps, self.a_transposed) if is_a else (self.block_row_warps, not self.b_transposed)
        )
        depth, inverse = count * WARP // step, IndexMap(self._of_a if is_a else self._of_b).inverse((WARP, count))

        def forward(i: Any, j: Any, copy: Any = 0) -> tuple[Any, Any]:
            along, k = (j, i) if is_k_first else (i, j)
            lane, position = inverse.map_indices((along % step, k % depth))
            if is_a:
                row, tile = self._of_row(along)
                return self._warp(row, copy) * WARP + lane, (k // depth * self.warp_rows + tile) * count + position
            column, tile = divmod(along // step, self.warp_cols)
            return self._warp(copy, column) * WARP + lane, (k // depth * self.warp_cols + tile) * count + position

        return Fragment(local_buf.shape, forward, replicate=copies)


def _step(operand: Any, k_inner: Any) -> Any:
    return k_inner if isinstance(operand, Array) and operand.space is Space.FRAGMENT else 0
