"""`tilelang._typing`: the names that programs use in annotations."""

from tl2triton.frontend.arrays import Array, Barrier, Region
from tl2triton.frontend.values import Symbolic, Value, dtype

__all__ = ["BarrierType", "BufferLikeType", "BufferLikeTypeTuple", "DType", "PyPrimExpr", "ShapeType"]

BarrierType = Array | Barrier
BufferLikeType = Array | Value | Region
BufferLikeTypeTuple = (Array, Value, Region)
DType = dtype | str | type
PyPrimExpr = Symbolic | int | float | bool
ShapeType = list[Symbolic | int] | tuple[Symbolic | int, ...]
