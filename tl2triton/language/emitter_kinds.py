"""The emitters of `mma.sync` code for operands that are sparse, packed, or stored as tiles."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays, values
from tl2triton.ir.intrinsics import WARP
from tl2triton.language import tables, tensor_cores
from tl2triton.language.emitters import TensorCoreIntrinEmitter, element_of, store_register, unrolled
from tl2triton.language.lane_layouts import get_ldmatrix_offset

__all__ = ["SparseTensorCoreIntrinEmitter", "TensorCoreIntrinEmitterWithLadderTransform"]


class TransformKind(enum.IntEnum):
    """How an operand is stored: as a matrix, as tiles, as tiles in the order of `ldmatrix`, or in that of the lanes."""

    NonTransform = 0
    InterWarpTransform = 1
    IntraWarpTransform = 2
    LDMatrixTransform = 3


class TensorCoreIntrinEmitterWithLadderTransform(TensorCoreIntrinEmitter):
    """For operands that were rearranged ahead of time. Their rows run along K."""

    def __init__(self, *args: Any, transform_kind_a: Any = 0, transform_kind_b: Any = 0, **named: Any) -> None:
        super().__init__(*args[:13], **named)
        kinds = (*args[13:], *(transform_kind_a, transform_kind_b)[len(args[13:]) :])
        self.transform_kind_a, self.transform_kind_b = map(TransformKind, kinds)
        if self.k_dim not in (16, 32) or self.n_dim != 16:
            raise ValueError("this emitter takes operands of 8 or 16 bits, and a multiple of 16 columns for each warp")

    def _load(self, matrix: str, local: Any, shared: Any, k: Any) -> None:
        is_a, region = matrix == "A", arrays.region(shared, f"operand {matrix} of the emitter").settled()
        lane, column, row = self.extract_thread_binding(self.get_thread_binding())
        kind, tiles = (self.transform_kind_a, self.warp_rows) if is_a else (self.transform_kind_b, self.warp_cols)
        dtype, transposed = (self.a_dtype, self.a_transposed) if is_a else (self.b_dtype, self.b_transposed)
        count, step = self.local_size_a, k // self.k_dim
        with unrolled(tiles) as (tile,):
            number = (row if is_a else column) * tiles + tile
            if kind is TransformKind.LDMatrixTransform:
                packed = 1 if is_a else self.num_elems_per_byte
                for position in range(count // packed):
                    at = divmod(lane * (count // packed) + position, self.k_dim // packed)
                    store_register(local, tile * (count // packed) + position, element_of(region, number, step, *at))
                return
            if kind is TransformKind.IntraWarpTransform:
                y, x = divmod(lane * count, region.array.shape[-1])
            else:
                y, x = get_ldmatrix_offset(matrix, lane, 0, None, dtype, transposed)
            place = (number * 16 + y, k + x) if kind is TransformKind.NonTransform else (number, step, y, x)
            target = tensor_cores.start_of(local, tile * count, f"the registers of operand {matrix}")
            tensor_cores.ptx_ldmatrix(False, 4, element_of(region, *place), target)


class INT4TensorCoreIntrinEmitter(TensorCoreIntrinEmitter):
    """Of earlier releases: each byte of an int8 operand is two elements of 4 bits."""

    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        if self.a_dtype_abbrv != "int8" or self.b_dtype_abbrv != "int8":
            raise ValueError(f"this emitter takes operands that are packed in int8, got {self.a_dtype}, {self.b_dtype}")
        self.a_dtype_abbrv = self.b_dtype_abbrv = "int4"
        self.mma_prefix = "m16n8k64"


class SparseTensorCoreIntrinEmitter(TensorCoreIntrinEmitter):
    """For a 2:4 sparse A, with its places in E as `T.gemm_sp` takes them. `warp_k` counts dense elements."""

    SPARSE_FACTOR = 2
    SPARSE_SELECTOR = _selector = 0

    def __init__(
        self,
        a_dtype: Any = "float16",
        e_dtype: Any = "uint8",
        b_dtype: Any = "float16",
        accum_dtype: Any = "float16",
        a_transposed: bool = False,
        b_transposed: bool = False,
        e_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        warp_k: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool | None = False,
        thread_var: Any = None,
    ) -> None:
        sizes = block_row_warps, block_col_warps, warp_row_tiles, warp_col_tiles, warp_k, reduce_k, num_elems_per_byte
        super().__init__(a_dtype, b_dtype, accum_dtype, a_transposed, b_transposed, *sizes, is_m_first, thread_var)
        self.e_dtype, self.e_transposed, self.warp_k = e_dtype, e_transposed, warp_k
        bits, word = self._op.left.bits, values.dtype(e_dtype).element
        if bits not in (8, 16, 32) or not word.is_integer or word.bits not in ((8, 16, 32) if bits == 8 else (8, 16)):
            raise ValueError(f"the sparse tensor cores take no {a_dtype} with metadata of {e_dtype}")
        self.e_factor, self.local_size_e = word.bits // (2 if bits == 32 else 1), 32 // word.bits

    def _of_e(self, lane: Any, position: int) -> tuple[Any, Any]:
        """The row and the word of an element of a lane's metadata. Lanes that the selector skips repeat the others."""
        bit, each = position * 32 // self.local_size_e, self.e_factor // 2
        places = {
            self._op.place_of_kept(h, c * each): (h, c) for h in (0, 1) for c in range(self.k_dim // self.e_factor)
        }
        givers = max(giver for giver, _ in places) + 1
        halves, words = (tables.fitted(np.array([places[n, bit][k] for n in range(givers)])) for k in (0, 1))
        assert halves and words
        return lane // 4 + halves(lane % givers) * 8, words(lane % givers)

    def _load_e(self, local: Any, offset: Any, shared: Any, top: Any, k: Any) -> None:
        region, lane = arrays.region(shared, "operand E of the emitter").settled(), self.get_thread_binding() % WARP
        if region.dtype.bits * self.local_size_e != 32:
            raise CompileError(f"the emitter's metadata is {self.e_dtype}, but {region.array.name} is {region.dtype}")
        for position in range(self.local_size_e):
            row, word = self._of_e(lane, position)
            at = top + row, k // self.e_factor + word
            store_register(local, offset + position, element_of(region, *(at[::-1] if self.e_transposed else at)))

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Loads the kept elements of the warp's rows of A, for step `ki` of chunk `rk`."""
        self._load("A", A_local_buf, A_shared_buf, (rk * self.warp_k + ki * self.k_dim) // 2)

    def ldmatrix_e(self, E_local_buf: Any, E_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Loads their places."""
        row = self.extract_thread_binding(self.get_thread_binding())[2]
        with unrolled(self.warp_rows) as (i,):
            top, k = row * self.warp_row_tiles + i * self.M_DIM, rk * self.warp_k + ki * self.k_dim
            self._load_e(E_local_buf, i * self.local_size_e, E_shared_buf, top, k)

    def mma_sp(self, A_local_buf: Any, E_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        """One step of the warp's whole product."""
        kinds = self.a_dtype_abbrv, self.b_dtype_abbrv, self.accum_dtype_abbrv
        with unrolled(self.warp_rows, self.warp_cols) as (i, j):
            for operands in self._operands(A_local_buf, B_local_buf, C_local_buf, i, j, k_inner):
                args = *kinds, *operands, E_local_buf, i * self.local_size_e, self.SPARSE_SELECTOR
                tensor_cores.ptx_mma_sp(self.accum_dtype, self.mma_prefix, "row", "col", *args)
