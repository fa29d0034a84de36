"""TileLang's emitter of `mma.sync` code: each warp's loads of its operands, its products, and its store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays, flow, values
from tl2triton.frontend.arrays import Array, Pointer
from tl2triton.frontend.builder import current
from tl2triton.ir import build
from tl2triton.ir.dtypes import FLOAT32
from tl2triton.ir.expr import Space
from tl2triton.ir.intrinsics import COLUMNS, WARP, Mma
from tl2triton.language import launch, tensor_cores
from tl2triton.language.layout import Fragment

__all__ = ["TensorCoreIntrinEmitter", "get_ldmatrix_offset"]

_NAMES = {dtype: name for name, dtype in tensor_cores.TYPES.items()}


def get_ldmatrix_offset(
    matrix: str, row_idx: Any, col_idx: Any, stride: Any, dtype: Any = "float16", transposed: bool = False
) -> tuple[Any, Any]:
    """The row and the column, in a tile of 16 rows of 32 bytes, of the 16 bytes that lane `row_idx` names."""
    bits = values.dtype(dtype).bits
    if matrix not in ("A", "B") or bits > 32 or (bits != 16 and bool(transposed) != (matrix == "B")):
        raise ValueError(f"ldmatrix cannot load a {'transposed ' * bool(transposed)}{matrix} of {dtype}")
    run, lane = 128 // bits, row_idx
    within = col_idx % run if bits >= 16 else col_idx * 8 // bits
    if transposed:
        return lane // 16 * 8 + lane % 8, lane // 8 % 2 * run + within
    return lane % 16, lane // 16 * run + within


@contextmanager
def unrolled(*counts: int) -> Iterator[list[Any]]:
    with current().nested():
        yield [values.Value(var) for var in flow.open_nest(current(), list(map(build.const, counts)), "unroll")]


class TensorCoreIntrinEmitter:
    """Warps, as `block_row_warps` by `block_col_warps`. Each has `warp_row_tiles` by `warp_col_tiles` of C."""

    M_DIM = n_dim = 16
    WARP_SIZE = WARP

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
        self.k_dim = self.micro_size_k = 256 // left.bits
        self.M_DIM = self.micro_size_x = 8 if left.bits == 64 else 16
        self.n_dim = self.micro_size_y = 8 if left.bits == 64 or warp_col_tiles % 16 else 16
        sizes = {"chunk": self.k_dim, "warp_row_tiles": self.M_DIM, "warp_col_tiles": self.n_dim}
        for name, step in sizes.items():
            if getattr(self, name) < step or getattr(self, name) % step:
                raise ValueError(f"{name} must be a positive multiple of {step} for {left}, got {getattr(self, name)}")
        self.warp_rows = self.mma_num_inst_m = warp_row_tiles // self.M_DIM
        self.warp_cols = self.mma_num_inst_n = warp_col_tiles // self.n_dim
        self.local_size_a, self.local_size_b = self.M_DIM * self.k_dim // WARP, self.n_dim * self.k_dim // WARP
        self.local_size_out = self.M_DIM * self.n_dim // WARP
        self.mma_prefix = f"m{self.M_DIM}n8k{self.k_dim}"
        self._op = Mma(self.M_DIM, self.k_dim, left, right, total)

    def get_thread_binding(self) -> Any:
        return launch.get_thread_binding() if self.thread_var is None else self.thread_var

    def extract_thread_binding(self, thread_id: Any, is_m_first: bool | None = None) -> tuple[Any, Any, Any]:
        """A thread's lane, and its warp's column and row."""
        warp, rows, columns = thread_id // WARP, self.block_row_warps, self.block_col_warps
        if self.is_m_first if is_m_first is None else is_m_first:
            return thread_id % WARP, warp % columns, warp // columns % rows
        return thread_id % WARP, warp // rows % columns, warp % rows

    # A lane's part of one tile of each matrix: its place along M or N, and then along K or N.

    def _of_a(self, lane: Any, position: Any) -> tuple[Any, Any]:
        return self._op.of_left(lane, position)

    def _of_b(self, lane: Any, position: Any) -> tuple[Any, Any]:
        count = self._op.counts[1]
        k, column = self._op.of_right(lane, position % count)
        return position // count * COLUMNS + column, k

    def _of_c(self, lane: Any, position: Any) -> tuple[Any, Any]:
        count = self._op.counts[2]
        row, column = self._op.of_total(lane, position % count)
        return row, position // count * COLUMNS + column

    def _load(self, matrix: str, local: Any, shared: Any, k: Any) -> None:
        """`ldmatrix` transposes only elements of 16 bits; others are then read one by one."""
        is_a, region = matrix == "A", arrays.region(shared, f"operand {matrix} of the emitter").settled()
        if len(region.extents) < 2:
            raise CompileError(f"operand {matrix} of the emitter must be a matrix, got {region!r}")
        lane, column, row = self.extract_thread_binding(self.get_thread_binding())
        first = row * self.warp_row_tiles if is_a else column * self.warp_col_tiles
        tiles, step = (self.warp_rows, self.M_DIM) if is_a else (self.warp_cols, self.n_dim)
        count, dtype = (self.local_size_a, self.a_dtype) if is_a else (self.local_size_b, self.b_dtype)
        place, bits = self._of_a if is_a else self._of_b, values.dtype(dtype).bits
        is_k_first = self.a_transposed if is_a else not self.b_transposed

        def element(along: Any, deep: Any) -> Any:
            at = (k + deep, along) if is_k_first else (along, k + deep)
            indices = region.indices(
                [values.integer(index, "an index") for index in at], range(len(region.extents))[-2:]
            )
            return region.array[tuple(values.Value(current().scope.simplify(index)) for index in indices)]

        with unrolled(tiles) as (tile,):
            start, own = first + tile * step, arrays.pointer(local, f"the registers of operand {matrix}")
            if region.space is not Space.SHARED or bits == 64 or (is_k_first and bits != 16):
                for position in range(count):
                    along, deep = place(lane, position)
                    held = tensor_cores.registers(own, tile * count + position, own.array.dtype.bits, "a register")
                    values.store(held, element(start + along, deep))
                return
            # Word m of a lane is in matrix m, whose corner is where the first lane's word m lies.
            words = count * bits // 32
            along, deep = place(0, lane // 8 % words * self._op.run)
            along, deep = (along, deep + lane % 8) if is_k_first else (along + lane % 8, deep)
            target = Pointer(own.array, own.indices, values.expr(values.Value(own.offset) + tile * count))
            tensor_cores.ptx_ldmatrix(is_k_first, words, element(start + along, deep), target)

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
        a = (inst_m_idx + _step(A_local_buf, k_inner) * self.warp_rows) * self.local_size_a
        b = (inst_n_idx + _step(B_local_buf, k_inner) * self.warp_cols) * self.local_size_b
        c = (inst_m_idx * self.warp_cols + inst_n_idx) * self.local_size_out
        kinds, (_, each_b, each_c) = (self.a_dtype_abbrv, self.b_dtype_abbrv, self.accum_dtype_abbrv), self._op.counts
        for part in range(self.n_dim // COLUMNS):
            operands = A_local_buf, a, B_local_buf, b + part * each_b, C_local_buf, c + part * each_c
            tensor_cores.ptx_mma(self.accum_dtype, self.mma_prefix, "row", "col", *kinds, *operands)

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

    def make_mma_store_layout(self, local_buf: Any) -> Fragment:
        """The layout of a fragment that holds C."""

        def forward(i: Any, j: Any) -> tuple[Any, Any]:
            (row, i), (column, j) = divmod(i, self.warp_row_tiles), divmod(j, self.warp_col_tiles)
            tile, y, x = i // self.M_DIM * self.warp_cols + j // self.n_dim, i % self.M_DIM, j % self.n_dim
            position = x // COLUMNS * self._op.counts[2] + y // 8 * 2 + x % 2
            return self._warp(row, column) * WARP + y % 8 * 4 + x % COLUMNS // 2, tile * self.local_size_out + position

        return Fragment(local_buf.shape, forward)

    def make_mma_load_layout(self, local_buf: Any, matrix: str = "A") -> Fragment:
        """The layout of a fragment that holds a chunk of A or of B. The warps that share a part each have a copy."""
        if matrix not in ("A", "B"):
            raise ValueError(f'matrix must be "A" or "B", got {matrix!r}')
        is_a, run = matrix == "A", self._op.run
        size, step = (self.warp_row_tiles, self.M_DIM) if is_a else (self.warp_col_tiles, self.n_dim)
        copies, is_k_first = (
            (self.block_col_warps, self.a_transposed) if is_a else (self.block_row_warps, not self.b_transposed)
        )

        def forward(i: Any, j: Any, copy: Any = 0) -> tuple[Any, Any]:
            along, k = (j, i) if is_k_first else (i, j)
            tile, half, deep = (
                k // self.k_dim * (size // step) + along % size // step,
                along % step // 8,
                k % self.k_dim,
            )
            quarters = deep // (4 * run)
            word = quarters * (step // 8) + half if is_a else half * (self.k_dim // (4 * run)) + quarters
            warp = self._warp(along // size, copy) if is_a else self._warp(copy, along // size)
            return warp * WARP + along % 8 * 4 + deep // run % 4, tile * (
                step * self.k_dim // WARP
            ) + word * run + k % run

        return Fragment(local_buf.shape, forward, replicate=copies)


def _step(operand: Any, k_inner: Any) -> Any:
    return k_inner if isinstance(operand, Array) and operand.space is Space.FRAGMENT else 0
