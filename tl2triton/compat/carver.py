"""`tilelang.carver`: tile shapes that are worth tuning for a product on a device."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

import tl2triton.language as T
from tl2triton.compat.arch import TileDevice, auto_infer_current_arch
from tl2triton.compat.utils import cdiv, next_power_of_2
from tl2triton.errors import UnsupportedError

__all__ = ["ConvTemplate", "GEMVTemplate", "Hint", "MatmulTemplate", "NoRasterization", "Rasterization2DRow"]

_ACCUMULATORS_PER_THREAD = 128


class NoRasterization:
    """Blocks run in the grid's own order. A hint holds the class itself, as programs compare with `is`."""


@dataclass(frozen=True)
class Rasterization2DRow:
    """Blocks run in panels, as `T.use_swizzle(panel_width)` orders them."""

    panel_width: int = 8


@dataclass
class Hint:
    """The tile of a block and of a warp, as [rows, columns], and the step along the inner dimension."""

    block: list[int]
    warp: list[int]
    rstep: list[int]
    pipeline_stage: int
    rasterization_plan: Any = NoRasterization


@dataclass
class MatmulTemplate:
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
    arch: TileDevice = field(default_factory=auto_infer_current_arch, init=False, repr=False)

    def with_arch(self, arch: TileDevice) -> MatmulTemplate:
        self.arch = arch
        return self

    def recommend_hints(self, topk: int = 10) -> list[Hint]:
        return self.get_hardware_aware_configs(self.arch, topk)

    def get_hardware_aware_configs(self, arch: TileDevice, topk: int = 10) -> list[Hint]:
        """The tiles that fit the device, ordered by the bytes that its busiest multiprocessor would load."""
        width = T.dtype(self.in_dtype).bits // 8 or 1

        def extents(size: int, smallest: int, largest: int) -> list[int]:
            limit = max(smallest, min(largest, next_power_of_2(size)))
            return [extent for extent in (16, 32, 64, 128, 256) if smallest <= extent <= limit]

        ranked = []
        steps = extents(self.K, max(16, 32 // width), 128 // width)
        for rows, columns, step in itertools.product(extents(self.M, 16, 256), extents(self.N, 16, 256), steps):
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

    def equivalent_function(self) -> Any:
        """The product as a prim_func of (A, B, C), or (A, B, Bias, C), with the first hint's tiles."""
        (hint,) = self.recommend_hints(1)
        (rows, columns), (step,) = hint.block, hint.rstep

        def ordered(first: Any, second: Any, swap: bool) -> tuple[Any, Any]:
            return (second, first) if swap else (first, second)

        @T.macro
        def multiply(A: Any, B: Any, Bias: Any, C: Any) -> None:
            with T.Kernel(cdiv(self.N, columns), cdiv(self.M, rows), threads=128) as (bx, by):
                a = T.alloc_shared(ordered(rows, step, self.trans_A), self.in_dtype)
                b = T.alloc_shared(ordered(step, columns, self.trans_B), self.in_dtype)
                total = T.alloc_fragment((rows, columns), self.accum_dtype)
                T.clear(total)
                for k in T.Pipelined(cdiv(self.K, step), num_stages=hint.pipeline_stage):
                    T.copy(A[ordered(by * rows, k * step, self.trans_A)], a)
                    T.copy(B[ordered(k * step, bx * columns, self.trans_B)], b)
                    T.gemm(a, b, total, transpose_A=self.trans_A, transpose_B=self.trans_B)
                if Bias is not None:
                    for i, j in T.Parallel(rows, columns):
                        total[i, j] += Bias[bx * columns + j]
                T.copy(total, C[by * rows, bx * columns])

        left = T.Tensor(ordered(self.M, self.K, self.trans_A), self.in_dtype)
        right = T.Tensor(ordered(self.K, self.N, self.trans_B), self.in_dtype)
        bias, result = T.Tensor((self.N,), self.accum_dtype), T.Tensor((self.M, self.N), self.out_dtype)

        def matmul(A: Any, B: Any, C: Any) -> None:
            multiply(A, B, None, C)

        def matmul_with_bias(A: Any, B: Any, Bias: Any, C: Any) -> None:
            multiply(A, B, Bias, C)

        function = matmul_with_bias if self.with_bias else matmul
        function.__annotations__ = {"A": left, "B": right, **({"Bias": bias} if self.with_bias else {}), "C": result}
        return T.prim_func(function)


def GEMVTemplate(N: int, K: int, trans_B: bool = True, *types: Any, **options: Any) -> MatmulTemplate:
    return MatmulTemplate(1, N, K, False, trans_B, *types, **options)


class ConvTemplate(MatmulTemplate):
    """A convolution of N images of H by W by C with F filters of side K, as the product that im2col makes of it."""

    def __init__(
        self, N: int, C: int, H: int, W: int, F: int, K: int, S: int, D: int, P: int, *types: Any, **options: Any
    ) -> None:
        rows, columns = ((side + 2 * P - D * (K - 1) - 1) // S + 1 for side in (H, W))
        super().__init__(N * rows * columns, F, K * K * C, False, False, *types, **options)

    def equivalent_function(self) -> Any:
        raise UnsupportedError("ConvTemplate only recommends tiles", hint="write the kernel with T.im2col and T.gemm")
