"""Integer operations that must be defined even where their result goes unused.

A mask or a select computes both ways. LLVM takes any division that it sees executed as proof that the divisor is not
zero, and drops the test that guards it. A shift by too much gives a value that spoils every mask that it is put into.
"""

from __future__ import annotations

from tl2triton.backends.emit import scalars
from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Builder
from tl2triton.backends.emit.tensor import Tensor
from tl2triton.ir import build
from tl2triton.ir.algebra import Range
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Expr, Op
from tl2triton.lir.nodes import Literal

_SPARE_DIVISOR = 64
"""It fits every type, and leaves Triton knowing that an aligned divisor is aligned."""
_SMALL = 1 << 16


def _range(builder: Builder, node: Expr) -> Range:
    """The range of an operand in every element, running or not."""
    scope = builder.unmasked_scope
    return scope.range_of(scope.expanded(scope.linear(node)))


def nonzero_divisor(builder: Builder, node: Expr, divisor: Tensor) -> Tensor:
    if build.as_int(node) or isinstance(divisor.value, Literal):
        return divisor
    if not tn.padding_masks(divisor.axes):
        low, high = _range(builder, node)
        if not (builder.is_speculating and low <= 0 <= high):
            return divisor
    zero, spare = (tn.constant(n, divisor.dtype) for n in (0, _SPARE_DIVISOR))
    return tn.where([tn.infix("==", divisor, zero, BOOL)], spare, divisor)


def defined_shift(builder: Builder, node: Op, x: Tensor, amount: Tensor) -> Tensor:
    """Only an amount that comes from indices is guarded, since LLVM must work it out to see that it is too large."""
    (low, high), bits = _range(builder, node.args[1]), node.dtype.bits
    shifted = scalars.combine(node.name, x, amount)
    if not builder.is_speculating or 0 <= low <= high < bits or high - low >= _SMALL or node.args[1].loads:
        return shifted
    zero, last = (tn.constant(n, amount.dtype) for n in (0, bits - 1))
    inside = [tn.infix(">=", amount, zero, BOOL), tn.infix("<=", amount, last, BOOL)]
    keeps_sign = node.name == "shr" and node.dtype.kind == "int"
    return tn.where(inside[low >= 0 :], shifted, scalars.combine("shr", x, last) if keeps_sign else zero)
