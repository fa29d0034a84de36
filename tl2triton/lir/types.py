"""The types of the lowered IR."""

from __future__ import annotations

from dataclasses import dataclass

from tl2triton.interning import interned
from tl2triton.ir.dtypes import DType


@dataclass(frozen=True)
class Type:
    """A tile of `dtype`, or with no shape a scalar. Whatever else tells two values' types apart is a field here."""

    dtype: DType
    shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) or ''}"


@dataclass(frozen=True, eq=False, repr=False)
class Opaque(DType):
    """An element type that is no number. Like the others, there is one instance of each."""

    kind: str  # type: ignore[assignment]


@dataclass(frozen=True, eq=False, repr=False)
class Compound(Opaque):
    """A pointer to `element`, a descriptor or block pointer for a `block` of them, or a tuple of `block[0]` tiles."""

    element: DType
    block: tuple[int, ...]


@interned
def _compound(kind: str, element: DType, block: tuple[int, ...]) -> Compound:
    return Compound(f"{kind}<{Type(element, block)}>", kind, 64, element, block)


def pointer(element: DType) -> Compound:
    return _compound("pointer", element, ())


def block_pointer(element: DType, block: tuple[int, ...]) -> Compound:
    return _compound("block_pointer", element, block)


def descriptor(element: DType, block: tuple[int, ...]) -> Compound:
    return _compound("descriptor", element, block)


def tuple_of(element: DType, count: int) -> Compound:
    return _compound("tuple", element, (count,))


def is_pointer(dtype: DType) -> bool:
    return isinstance(dtype, Compound) and dtype.kind == "pointer"


UNKNOWN = Opaque("unknown", "unknown", 0)
"""What a user's function returns. It can only be cast."""

VOID = Type(Opaque("void", "void", 0))
"""The result of an operation that has none."""

STATIC = Type(Opaque("static", "static", 0))
"""What exists only while Triton compiles: a string, a dtype, a function, or a tuple of arguments."""
