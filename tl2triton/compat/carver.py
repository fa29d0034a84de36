"""`tilelang.carver`: tile shapes that are worth tuning for a product on a device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tl2triton.language as T
from tl2triton.compat.arch import TileDevice
from tl2triton.compat.hints import BaseTemplate, Hint, NoRasterization, Rasterization2DRow, program
from tl2triton.compat.utils import cdiv, next_power_of_2

__all__ = ["ConvTemplate", "FlashAttentionTemplate", "GEMVTemplate", "MatmulTemplate"]

_ACCUMULATORS_PER_THREAD = 128


def _extents(size: int, smallest: int, largest: int) -> list[int]:
    limit = max(smallest, min(largest, next_power_of_2(size)))
    return [extent for extent in (16, 32, 64, 128, 256) if smallest <= extent <= limit]


def _ordered(first: Any, second: Any, swap: bool) -> tuple[Any, Any]:
    return (second, first) if swap else (first, second)


@dataclass
class MatmulTemplate(BaseTemplate):
    """C[M, N] = op(A) @ op(B), plus a bias for each column if asked."""

    M: int = 1
    N: int = 1
    K: int = 1
    trans_A: bool = False
    trans_B: bool = True
    in_dtype: Any = "float16"
    out_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    with_bias: bool = False

    def get_hardware_aware_configs(self, arch: TileDevice | None = None, topk: int = 10) -> list[Hint]:
        """The tiles that fit the device, ordered by the bytes that its busiest multiprocessor would load."""
        arch, width = arch or self.arch, T.dtype(self.in_dtype).bits // 8 or 1
        ranked = []
        steps = _extents(self.K, max(16, 32 // width), 128 // width)
        for rows, columns, step in itertools.product(_extents(self.M, 16, 256), _extents(self.N, 16, 256), steps):
            warps = max(4, rows * columns // (_ACCUMULATORS_PER_THREAD * arch.warp_size))
            stages = min(3, cdiv(self.K, step), arch.smem_cap // ((rows + columns) * step * width))
            if stages and warps <= 8:
                down = min(warps, rows // 16)
                warp = [rows // down, max(16, columns * down // warps)]
                waves = cdiv(cdiv(self.M, rows) * cdiv(self.N, columns), arch.compute_max_core)
                order = Rasterization2DRow() if waves > 2 else NoRasterization
                cost = waves * (rows + columns) * cdiv(self.K, step) * step
                ranked.append(((cost, -stages, -step), Hint([rows, columns], warp, [step], stages, order)))
        return [hint for _, hint in sorted(ranked, key=lambda entry: entry[0])[:topk]]

    def initialize_function(self) -> None:
        self.set_function(self.batched(()))

    def _shapes(self) -> tuple[Sequence[int], ...]:
        return _ordered(self.M, self.K, self.trans_A), _ordered(self.K, self.N, self.trans_B), (self.M, self.N)

    def _load_left(self, A: Any, a: Any, batch: tuple[Any, ...], by: Any, k: Any) -> None:
        rows, step = _ordered(a.shape[0], a.shape[1], self.trans_A)
        T.copy(A[(*batch, *_ordered(by * rows, k * step, self.trans_A))], a)

    def _as_matrix(self, tensor: Any) -> Any:
        return tensor

    def batched(self, leading: tuple[int, ...]) -> Any:
        """A prim_func of (A, B, C), or (A, B, Bias, C), with at most one `leading` axis on the matrices."""
        (hint,) = self.recommend_hints(1)
        (rows, columns), (step,) = hint.block, hint.rstep

        @T.macro
        def multiply(A: Any, B: Any, Bias: Any, C: Any) -> None:
            with T.Kernel(cdiv(self.N, columns), cdiv(self.M, rows), math.prod(leading), threads=128) as (bx, by, bz):
                batch = (bz,) * len(leading)
                a = T.alloc_shared(_ordered(rows, step, self.trans_A), self.in_dtype)
                b = T.alloc_shared(_ordered(step, columns, self.trans_B), self.in_dtype)
                total = T.alloc_fragment((rows, columns), self.accum_dtype)
                T.clear(total)
                for k in T.Pipelined(cdiv(self.K, step), num_stages=hint.pipeline_stage):
                    self._load_left(A, a, batch, by, k)
                    T.copy(self._as_matrix(B)[(*batch, *_ordered(k * step, bx * columns, self.trans_B))], b)
                    T.gemm(a, b, total, transpose_A=self.trans_A, transpose_B=self.trans_B)
                if Bias is not None:
                    for i, j in T.Parallel(rows, columns):
                        total[i, j] += Bias[bx * columns + j]
                T.copy(total, self._as_matrix(C)[(*batch, by * rows, bx * columns)])

        def matmul(A: Any, B: Any, C: Any) -> None:
            multiply(A, B, None, C)

        def matmul_with_bias(A: Any, B: Any, Bias: Any, C: Any) -> None:
            multiply(A, B, Bias, C)

        types = (self.in_dtype, self.in_dtype, self.out_dtype)
        A, B, C = (T.Tensor((*leading, *shape), dtype) for shape, dtype in zip(self._shapes(), types, strict=True))
        if self.with_bias:
            return program(matmul_with_bias, A=A, B=B, Bias=T.Tensor((self.N,), self.accum_dtype), C=C)
        return program(matmul, A=A, B=B, C=C)


def GEMVTemplate(N: int, K: int, trans_B: bool = True, *types: Any, **options: Any) -> MatmulTemplate:
    return MatmulTemplate(1, N, K, False, trans_B, *types, **options)


class ConvTemplate(MatmulTemplate):
    """A convolution of N images of H by W by C with F filters of side K, as the product that im2col makes of it."""

    def __init__(
        self, N: int, C: int, H: int, W: int, F: int, K: int, S: int, D: int, P: int, *types: Any, **options: Any
    ) -> None:
        rows, columns = ((side + 2 * P - D * (K - 1) - 1) // S + 1 for side in (H, W))
        super().__init__(N * rows * columns, F, K * K * C, False, False, *types, **options)
        self.C, self.H, self.W, self.F, self.S, self.D, self.P = C, H, W, F, S, D, P
        self._given = {"N": N, "C": C, "H": H, "W": W, "F": F, "K": K, "S": S, "D": D, "P": P}
        self._tensors = (N, H, W, C), (K, K, C, F), (N, rows, columns, F)

    def params_as_dict(self) -> dict[str, Any]:
        types = ("in_dtype", "out_dtype", "accum_dtype", "with_bias")
        return self._given | {name: getattr(self, name) for name in types}

    def _shapes(self) -> tuple[Sequence[int], ...]:
        return self._tensors

    def _load_left(self, A: Any, a: Any, batch: tuple[Any, ...], by: Any, k: Any) -> None:
        T.im2col(A, a, by, k, self._given["K"], self.S, self.D, self.P)

    def _as_matrix(self, tensor: Any) -> Any:
        return T.reshape(tensor, (math.prod(tensor.shape[:-1]), self.N))


@dataclass
class FlashAttentionTemplate(BaseTemplate):
    """Attention as its two products. A hint's block is [queries, keys], and its step the whole head."""

    batch_size: int = 1
    num_heads: int = 1
    head_dim: int = 1
    seq_length: int = 1
    seq_kv_length: int = 1
    is_causal: bool = False
    in_dtype: Any = "float16"
    out_dtype: Any = "float16"
    accum_dtype: Any = "float16"

    def get_hardware_aware_configs(self, arch: TileDevice | None = None, topk: int = 10) -> list[Hint]:
        arch, head = arch or self.arch, max(16, next_power_of_2(self.head_dim))
        capacity = arch.smem_cap * 8 // (head * T.dtype(self.in_dtype).bits)
        ranked = []
        for rows, keys in itertools.product(_extents(self.seq_length, 16, 256), _extents(self.seq_kv_length, 16, 256)):
            warps = next_power_of_2(cdiv(rows * (keys + head), _ACCUMULATORS_PER_THREAD * arch.warp_size))
            warps, stages = max(warps, min(4, rows // 16)), min(2, (capacity - rows) // (2 * keys))
            if stages > 0 and warps <= 8:
                down = min(warps, rows // 16)
                waves = cdiv(self.batch_size * self.num_heads * cdiv(self.seq_length, rows), arch.compute_max_core)
                cost = waves * (rows + 2 * cdiv(self.seq_kv_length, keys) * keys)
                hint = Hint([rows, keys], [rows // down, max(16, keys * down // warps)], [head], stages)
                ranked.append(((cost, -stages, -keys), hint))
        return [hint for _, hint in sorted(ranked, key=lambda entry: entry[0])[:topk]]

    def initialize_function(self) -> None:
        """Both products, over all heads, and with the second operand of each transposed."""
        types, heads = (self.in_dtype, self.out_dtype, self.accum_dtype), self.batch_size * self.num_heads
        sides = itertools.permutations((self.seq_kv_length, self.head_dim))
        products = [MatmulTemplate(self.seq_length, N, K, False, True, *types) for N, K in sides]
        for product in products:
            product.with_arch(self.arch)
        self.set_function([product.batched((heads,)) for product in products])
