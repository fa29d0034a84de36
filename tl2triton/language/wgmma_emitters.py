"""TileLang's emitters of `wgmma` code."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import arrays, values
from tl2triton.frontend.builder import current
from tl2triton.ir import build
from tl2triton.ir.expr import Space
from tl2triton.language import descriptors, memory, products, storage, tables, wgmma
from tl2triton.language.barriers import WARP_GROUP
from tl2triton.language.descriptors import WORD, WGMMADescriptorParams
from tl2triton.language.emitter_kinds import SparseTensorCoreIntrinEmitter
from tl2triton.language.emitters import TensorCoreIntrinEmitter, unrolled
from tl2triton.language.hints import HINTS
from tl2triton.language.layout import Fragment

__all__ = ["WGMMATensorCoreIntrinEmitter", "WGSparseTensorCoreIntrinEmitter"]


def select_wgmma_inst_n(warp_col_tiles: int) -> int:
    """The columns of one instruction."""
    return max(math.gcd(warp_col_tiles, 256), *(n * (warp_col_tiles % n == 0) for n in range(16, 257, 16)))


def _whole(operand: Any, name: str) -> Any:
    region = arrays.region(operand, f"operand {name} of a wgmma")
    if region.extents != region.array.extents:
        raise CompileError(f"operand {name} of a wgmma must be a whole buffer, got {region!r}")
    return region.array


class WGMMATensorCoreIntrinEmitter(TensorCoreIntrinEmitter):
    """Four rows of warps are a warp group, which has `4 * warp_row_tiles` rows of C in tiles of 64."""

    a_shared_layout = b_shared_layout = None
    wgmma_inst_m = wgmma.ROWS
    e_transposed = False

    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        if self.block_row_warps % 4 or self._op.left.bits not in (8, 16, 32):
            raise ValueError(f"wgmma takes no {self.a_dtype} on {self.block_row_warps} rows of warps")
        if self.is_m_first and self.block_col_warps > 1:
            raise ValueError("the warps of a warp group must be one above another, so is_m_first cannot be set")
        self.wgmma_inst_n = select_wgmma_inst_n(self.warp_col_tiles)
        self.wgmma_prefix = f"m64n{self.wgmma_inst_n}k{self.k_dim}"
        self.wgmma_num_inst_m, self.wgmma_num_inst_n = self.warp_rows, self.warp_col_tiles // self.wgmma_inst_n
        self.wgmma_num_k_atoms = self.chunk // self.k_dim
        self.wgmma_a_regs = self.warp_rows * self.wgmma_num_k_atoms * 4
        sums = self.block_row_warps // 4 * self.warp_rows * self.warp_cols * self.local_size_out
        self.wgmma_accum_regs = sums * self._op.total.bits // 32
        self._kinds = self.a_dtype_abbrv, self.b_dtype_abbrv, self.accum_dtype_abbrv
        self._kept = 2 * self.local_size_a

    def _assign_a_shared_layout(self, layout: Any) -> Any:
        self.a_shared_layout = layout
        return self

    def _assign_b_shared_layout(self, layout: Any) -> Any:
        self.b_shared_layout = layout
        return self

    def _of_row(self, i: Any) -> tuple[Any, Any]:
        group, tile = divmod(i // wgmma.ROWS, self.warp_rows)
        return group * 4 + i % wgmma.ROWS // 16, tile

    def make_mma_load_layout(self, local_buf: Any, matrix: str = "A") -> Fragment:
        """The layout of a fragment that holds A."""
        if matrix != "A":
            raise ValueError(f"only A of a wgmma can be in registers, got {matrix!r}")
        return super().make_mma_load_layout(local_buf)

    def compute_wgmma_a_desc_params(self, A_region: Any) -> WGMMADescriptorParams:
        return descriptors.compute_gmma_descriptor(self.a_shared_layout, A_region, self.a_transposed, self._kept)

    def compute_wgmma_b_desc_params(self, B_region: Any) -> WGMMADescriptorParams:
        return descriptors.compute_gmma_descriptor(self.b_shared_layout, B_region, not self.b_transposed, self.k_dim)

    def init_wgmma_a_desc(self, desc_a: Any, A_region: Any, a_params: WGMMADescriptorParams) -> None:
        fields = a_params.swizzle_mode.wgmma_layout_type(), a_params.leading_byte_offset, a_params.stride_byte_offset
        descriptors.initialize_wgmma_descriptor(desc_a, arrays.region(A_region, "an operand").array, *fields)
        descriptors.increase_descriptor_offset(desc_a, a_params.slice_byte_offset)

    def init_wgmma_b_desc(self, desc_b: Any, B_region: Any, b_params: WGMMADescriptorParams) -> None:
        self.init_wgmma_a_desc(desc_b, B_region, b_params)

    def wgmma_fence_a(self, A_buf: Any) -> None:
        HINTS["warpgroup_fence_operand"](A_buf)

    def wgmma_fence_c(self, C_buf: Any) -> None:
        HINTS["warpgroup_fence_operand"](C_buf)

    def wgmma_arrive(self) -> None:
        HINTS["warpgroup_arrive"]()

    def wgmma_commit(self) -> None:
        HINTS["warpgroup_commit_batch"]()

    def wgmma_wait(self, n: Any = 0) -> None:
        HINTS["warpgroup_wait"](n)

    def _first_row(self, i: Any) -> Any:
        return (self.extract_thread_binding(self.get_thread_binding())[2] // 4 * self.warp_rows + i) * wgmma.ROWS

    def _atom(self, a: Any, b: Any, C: Any, i: Any, j: Any, ki: Any, clear: Any, places: Any = None) -> None:
        """An operand is a descriptor and its parameters, or A's registers and None."""

        def described(operand: Any, along: Any, k: Any) -> tuple[Any, ...]:
            descriptor, params = operand
            return descriptor, params.offset(along, k) * params.elems_in_bytes // WORD, params.is_k_major

        column = self.extract_thread_binding(self.get_thread_binding())[1] * self.warp_col_tiles + j * self.wgmma_inst_n
        held = a[0], (ki * self.warp_rows + i) * self.local_size_a
        left = described(a, self._first_row(i), ki * self._kept) if a[1] else held
        total = C, (i * self.warp_col_tiles + j * self.wgmma_inst_n) // 2
        keeps = build.binary("or", values.truth(ki != 0), build.unary("not", values.truth(clear)))
        right = described(b, column, ki * self.k_dim)
        wgmma.multiply(self.wgmma_prefix, self._kinds, left, right, total, (keeps, 1, 1), places)

    def wgmma_ss_atom(
        self,
        desc_a: Any,
        desc_b: Any,
        C_buf: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        a_params: WGMMADescriptorParams,
        b_params: WGMMADescriptorParams,
        clear_accum: Any = False,
    ) -> None:
        """One instruction. `clear_accum` holds for the first step only."""
        self._atom((desc_a, a_params), (desc_b, b_params), C_buf, inst_m_idx, inst_n_idx, ki, clear_accum)

    def wgmma_rs_atom(
        self,
        A_buf: Any,
        desc_b: Any,
        C_buf: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        b_params: WGMMADescriptorParams,
        clear_accum: Any = False,
    ) -> None:
        """One instruction with A in registers."""
        self._atom((A_buf, None), (desc_b, b_params), C_buf, inst_m_idx, inst_n_idx, ki, clear_accum)

    def _described(self, region: Any, params: WGMMADescriptorParams) -> tuple[Any, WGMMADescriptorParams]:
        descriptor = descriptors.alloc_wgmma_desc()
        self.init_wgmma_a_desc(descriptor, region, params)
        return descriptor, params

    def _places(self, E: Any, i: Any, ki: Any) -> Any:
        return None

    def _is_as_assumed(self, operand: Any, shape: tuple[int, int], layout: Callable[[Any], Any]) -> bool:
        """Whether an operand has this shape and layout, so that the instructions find the elements that it names."""
        region = arrays.region(operand, "an operand of a wgmma")
        if region.dims != (*[1] * (len(region.dims) - 2), *shape) or region.space is Space.LOCAL:
            return False
        if not storage.has_layout(region.array, layout(region.array)):
            return False
        if region.space is Space.SHARED:
            return all(current().scope.divisor(at) % n == 0 for at, n in zip(region.origin[-2:], shape, strict=True))
        rank = self.get_thread_binding() % self.threads - storage.registers_of(region.array).thread()
        return tables.possible(values.expr(rank)) == [0]

    def _is_one_product(self, A: Any, B: Any, C: Any, clear: Any) -> bool:
        M, N = self.block_row_warps * self.warp_row_tiles, self.block_col_warps * self.warp_col_tiles
        K, is_shared = self.wgmma_num_k_atoms * self._kept, arrays.region(A, "operand A").space is Space.SHARED
        operands = (
            (
                A,
                (M, K),
                self.a_transposed,
                (lambda _: self.a_shared_layout) if is_shared else self.make_mma_load_layout,
            ),
            (B, (self.chunk, N), self.b_transposed, lambda _: self.b_shared_layout),
            (C, (M, N), False, self.make_mma_store_layout),
        )
        given = [
            values.truth(clear),
            *(x for operand in operands for x in arrays.region(operand[0], "an operand").origin),
        ]
        kinds = [arrays.region(x, "an operand of a wgmma").array.buffer.dtype for x in (A, B, C)]
        return (
            kinds == [self._op.left, self._op.right, self._op.total]
            and len(tables.active_threads()) == self.threads
            and (self.threads == WARP_GROUP or (tables.come_together() and all(map(tables.is_common, given))))
            and all(
                self._is_as_assumed(x, (n, m) if flips else (m, n), layout) for x, (m, n), flips, layout in operands
            )
        )

    def _product(self, A: Any, B: Any, C: Any, clear_accum: Any, wg_wait: int, E: Any = None) -> None:
        if not self._is_one_product(A, B, C, clear_accum):
            return self._by_atoms(A, B, C, clear_accum, wg_wait, E)
        options = {"transpose_A": self.a_transposed, "transpose_B": self.b_transposed, "clear_accum": clear_accum}
        if E is None:
            return products.wgmma_gemm(A, B, C, wg_wait=wg_wait, **options)
        return products.gemm_sp(A, E, B, C, transpose_E=self.e_transposed, wg_wait=wg_wait, **options)

    def _by_atoms(self, A: Any, B: Any, C: Any, clear_accum: Any, wg_wait: int, E: Any) -> None:
        is_held = arrays.region(A, "operand A of a wgmma").space is not Space.SHARED
        a = (_whole(A, "A"), None) if is_held else self._described(A, self.compute_wgmma_a_desc_params(A))
        b = self._described(B, self.compute_wgmma_b_desc_params(B))
        clear = values.Value(current().settled(values.truth(clear_accum)))
        self.wgmma_arrive()
        with unrolled(self.wgmma_num_inst_n, self.wgmma_num_inst_m, self.wgmma_num_k_atoms) as (j, i, ki):
            self._atom(a, b, _whole(C, "C"), i, j, ki, clear, self._places(E, i, ki))
        self.wgmma_commit()
        if wg_wait >= 0:
            self.wgmma_wait(wg_wait)

    def wgmma(self, A_region: Any, B_region: Any, C_region: Any, clear_accum: Any = False, wg_wait: int = 0) -> None:
        """The whole product of a chunk. With a negative `wg_wait`, the program waits for it by itself."""
        self._product(A_region, B_region, C_region, clear_accum, wg_wait)

    wgmma_rs = wgmma


class WGSparseTensorCoreIntrinEmitter(WGMMATensorCoreIntrinEmitter, SparseTensorCoreIntrinEmitter):
    """For a 2:4 sparse A, with its places in a shared buffer E."""

    def ldmatrix_e(  # type: ignore[override]
        self, E_local_buf: Any, E_shared_buf: Any, inst_i: Any, warp_m: Any, ki: Any, ki_slot: Any
    ) -> None:
        """Loads the places of step `ki` of a tile into the registers for step `ki_slot`."""
        top = (warp_m // 4 * self.warp_rows + inst_i) * wgmma.ROWS + warp_m % 4 * 16
        offset = (ki_slot * self.warp_rows + inst_i) * self.local_size_e
        self._load_e(E_local_buf, offset, E_shared_buf, top, ki * self.k_dim)

    def _places(self, E: Any, i: Any, ki: Any) -> Any:
        held = memory.alloc_local(self.local_size_e, self.e_dtype)
        top = self._first_row(i) + self.extract_thread_binding(self.get_thread_binding())[2] % 4 * 16
        self._load_e(held, 0, E, top, ki * self.k_dim)
        return held, 0, self.SPARSE_SELECTOR

    def wgmma_ss(
        self, A_region: Any, E_region: Any, B_region: Any, C_region: Any, clear_accum: Any = False, wg_wait: int = 0
    ) -> None:
        """The whole product of a chunk."""
        self._product(A_region, B_region, C_region, clear_accum, wg_wait, E_region)

    wgmma_rs = wgmma = wgmma_ss  # type: ignore[assignment]
