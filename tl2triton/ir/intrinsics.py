"""The operations of an `Intrinsic`: the tensor cores' own instructions, and calls into CUDA C.

A layout takes a lane, as a number, an array or a run-time value, and the position of an element in that lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tl2triton.errors import Location
from tl2triton.ir.dtypes import UINT8, DType

WARP = 32
COLUMNS = 8
"""Those of the result of any `Mma`."""
ROW_BITS = 128
"""The size of a row of a matrix that `LoadMatrices` hands out."""

Operand = TypeVar("Operand")


def carrier(dtype: DType) -> DType:
    """The type of the values in which an intrinsic takes and gives elements. Narrow ones go as their bytes."""
    return UINT8 if dtype.bits < 8 or (dtype.bits == 8 and not dtype.is_integer) else dtype


class Operation:
    is_collective = True
    """Whether threads are known to exchange values in it, or to wait for each other."""
    varies = True
    """Whether it may give threads different outputs of the same operands, or show how many run it."""


@dataclass(frozen=True)
class Mma(Operation):
    """`mma.sync`: a warp adds A[rows, depth] @ B[depth, 8] to C. Each lane gives its part of A, of B and of C.

    With a `selector`, A keeps half of its elements, and a last operand is the lane's word of their places.
    """

    rows: int
    depth: int
    left: DType
    right: DType
    total: DType
    saturates: bool = False
    selector: int | None = None

    @property
    def counts(self) -> tuple[int, int, int]:
        """The elements that a lane has of A, B and C."""
        kept = self.depth if self.selector is None else self.depth // 2
        return self.rows * kept // WARP, self.depth * COLUMNS // WARP, self.rows * COLUMNS // WARP

    @property
    def run(self) -> int:
        """The elements of A or B in one register."""
        return max(32 // self.left.bits, 1)

    @property
    def has_bad_selector(self) -> bool:
        """Whether its selector names lanes outside a quad."""
        return self.selector is not None and (self.selector < 0 or self.place_of_kept(1, self.depth // 2 - 1)[0] >= 4)

    def split(self, operands: Sequence[Operand]) -> list[Sequence[Operand]]:
        """Those that carry A, B and C, and then the word of places, if there is one."""
        parts = []
        for dtype, count in zip((self.left, self.right, self.total), self.counts, strict=True):
            taken = count * dtype.bits // carrier(dtype).bits
            parts.append(operands[:taken])
            operands = operands[taken:]
        return [*parts, operands]

    def of_left(self, lane: Any, position: Any) -> tuple[Any, Any]:
        register, halves = position // self.run, self.rows // 8
        return lane // 4 + register % halves * 8, (register // halves * 4 + lane % 4) * self.run + position % self.run

    def of_right(self, lane: Any, position: Any) -> tuple[Any, Any]:
        return (position // self.run * 4 + lane % 4) * self.run + position % self.run, lane // 4

    def of_total(self, lane: Any, position: Any) -> tuple[Any, Any]:
        return lane // 4 + position // 2 * 8, lane % 4 * 2 + position % 2

    def place_of_kept(self, half: Any, column: Any) -> tuple[Any, Any]:
        """For a column of the kept A in the upper or lower 8 rows: the lane of a quad, and the bit, of its place.

        Its two bits count quarters of a group, which has two kept elements, or one of 32 bits.
        """
        assert self.selector is not None
        bit = column * (4 if self.left.bits == 32 else 2)
        first = self.selector * (self.depth * self.left.bits // 256 if self.left.bits > 8 else self.depth // 16)
        if self.left.bits == 8:
            return first + bit // 32 * 2 + half, bit % 32
        return first + bit // 16, bit % 16 + half * 16


@dataclass(frozen=True)
class LoadMatrices(Operation):
    """`ldmatrix`: lane 8 m + r gives row r of matrix m. Each lane gets one word of each matrix, in the rows' type."""

    count: int
    transposed: bool = False

    def source(self, lane: Any, matrix: Any, half: Any) -> tuple[Any, Any]:
        """The lane, and the 16 bits of its row, from which one half of a word comes."""
        row, column = lane // 4, lane % 4 * 2 + half
        return (8 * matrix + column, row) if self.transposed else (8 * matrix + row, column)


@dataclass(frozen=True)
class CSource:
    """CUDA C that stands before every call of a program."""

    text: str
    loc: Location | None = None


@dataclass(frozen=True)
class CValue:
    """An argument that is the next `lanes` operands. An `lvalue` is given back too, as the call left it."""

    dtype: DType
    lanes: int = 1
    lvalue: bool = False


@dataclass(frozen=True)
class CPointer:
    """An argument whose address is the next operand. For a local array, that counts bytes from `CArray.origin`."""

    dtype: DType | None
    lanes: int = 1
    space: str = "global"
    array: int = 0


@dataclass(frozen=True)
class CArray:
    """Elements of a local array, which a call takes as operands and gives back."""

    dtype: DType
    count: int
    origin: int = 0


@dataclass(frozen=True)
class CFunction(Operation):
    """A call. Its operands are the arrays' and then the arguments'; it gives arrays, lvalues and then the result.

    With `is_kernel`, it enters a `__global__` function, which converts the arguments to whatever types it declares.
    """

    name: str
    arguments: tuple[CValue | CPointer | str, ...]
    arrays: tuple[CArray, ...] = ()
    result: CValue | None = None
    block: tuple[int, ...] = (1, 1, 1)
    """The block's extents in threads, as the function may ask for them."""
    is_kernel: bool = False
    is_collective = False
