"""`tilelang.primitives.gemm`, the product of TileLang 0.1.0 to 0.1.7. Triton divides it among warps by itself."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any

import tl2triton.language as T
from tl2triton.errors import CompileError


class MixedTypesError(CompileError, AssertionError):
    """TileLang raises an AssertionError here. As a CompileError too, it is located when a kernel is being built."""


@dataclass
class GemmBaseParams:
    """C += op(A) @ op(B), over the first `chunk` steps of the inner dimension (all of them by default)."""

    A: Any
    B: Any
    C: Any
    transpose_A: bool = False
    transpose_B: bool = False
    block_row_warps: int | None = None
    block_col_warps: int | None = None
    warp_row_tiles: int | None = None
    warp_col_tiles: int | None = None
    chunk: int | None = None
    policy: Any = T.GemmWarpPolicy.Square
    k_pack: int = 1

    def get_warp_size(self) -> int:
        return 32

    def params_as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def infer_block_partition(self, threads: int) -> None:
        """Fills in those of the partition's fields, and `chunk`, that were not given."""
        rows, columns = map(int, self.C.shape[-2:])
        if not (self.block_row_warps and self.block_col_warps):
            warps = threads // self.get_warp_size()
            splits = [(down, warps // down) for down in range(1, warps + 1) if warps % down == 0]
            costs = {
                T.GemmWarpPolicy.FullRow: lambda split: split[1],
                T.GemmWarpPolicy.FullCol: lambda split: split[0],
                T.GemmWarpPolicy.Square: lambda split: rows / split[0] + columns / split[1],
            }
            self.block_row_warps, self.block_col_warps = min(splits, key=costs[self.policy])
        self.warp_row_tiles = self.warp_row_tiles or rows // self.block_row_warps
        self.warp_col_tiles = self.warp_col_tiles or columns // self.block_col_warps
        self.chunk = self.chunk or int(self.A.shape[-2 if self.transpose_A else -1])


@dataclass
class GemmPrimitiveMMA(GemmBaseParams):
    @property
    def in_dtype(self) -> Any:
        if self.A.dtype != self.B.dtype:
            raise MixedTypesError(f"A and B must have the same dtype, not {self.A.dtype} and {self.B.dtype}")
        return self.A.dtype

    @property
    def accum_dtype(self) -> Any:
        return self.C.dtype

    def gemm_ssr(self, A: Any, B: Any, C: Any, mma_emitter: Any = None) -> None:
        """The letters say where A, B and C live (s shared, r fragment), which makes no difference to the product."""
        A, B = self._shortened(A, -2 if self.transpose_A else -1), self._shortened(B, -1 if self.transpose_B else -2)
        T.gemm(A, B, C, transpose_A=self.transpose_A, transpose_B=self.transpose_B, policy=self.policy)

    gemm_rsr = gemm_srr = gemm_rrr = gemm_ssr

    def invoke(self) -> None:
        _ = self.in_dtype
        self.gemm_ssr(self.A, self.B, self.C)

    def _shortened(self, operand: Any, inner: int) -> Any:
        if self.chunk is None or self.chunk >= int(operand.shape[inner]):
            return operand
        region = [slice(0, extent) for extent in operand.shape]
        region[inner] = slice(0, self.chunk)
        return operand[tuple(region)]


def gemm(*args: Any, **kwargs: Any) -> None:
    """Takes the fields of `GemmBaseParams`."""
    GemmPrimitiveMMA(*args, **kwargs).invoke()


# The function hides the package of the same name, so it also answers for that package's modules.
_MODULE = SimpleNamespace(
    GemmBaseParams=GemmBaseParams, GemmPrimitiveMMA=GemmPrimitiveMMA, GemmWarpPolicy=T.GemmWarpPolicy
)
vars(gemm).update(vars(_MODULE), base=_MODULE, gemm_mma=_MODULE, __signature__=inspect.signature(GemmBaseParams))
