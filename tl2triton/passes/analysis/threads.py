"""Integer expressions evaluated for all the threads of a block at once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tl2triton.ir import build, ops
from tl2triton.ir.algebra import Scope, conjuncts
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Const, Expr, Op
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import If
from tl2triton.passes.analysis.rewriting import inlined

Value = Any
"""An int that all threads share, or an array with an int for each thread."""


def _truncated(a: Value, b: Value) -> Value:
    return abs(a) // abs(b) * (1 - 2 * ((a < 0) != (b < 0)))


def _dividing(divide: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """Threads that do not reach a division may hold any divisor."""
    return lambda a, b: divide(a, b + (b == 0))


_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "neg", "abs", *ops.COMPARISONS)},
    "floordiv": _dividing(operator.floordiv),
    "floormod": _dividing(operator.mod),
    "truncdiv": _dividing(_truncated),
    "truncmod": _dividing(lambda a, b: a - b * _truncated(a, b)),
    "ceildiv": _dividing(lambda a, b: -(-a // b)),
    "min": lambda a, b: b + (a < b) * (a - b),
    "max": lambda a, b: b + (a > b) * (a - b),
    "select": lambda c, a, b: b + c * (a - b),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": lambda a, b: a << (b & 63),
    "shr": lambda a, b: a >> (b & 63),
    "cast": lambda a: a,
}


def evaluate(node: Expr, leaf: Callable[[Expr], Value]) -> Value:
    """The value of an expression, asking `leaf` for variables, loads and whatever is not integer arithmetic."""
    if isinstance(node, Const) and not node.dtype.is_float:
        return int(node.value)
    if not isinstance(node, Op) or node.name not in _OPERATIONS or any(x.dtype.is_float for x in (node, *node.args)):
        return leaf(node)
    value = _OPERATIONS[node.name](*(evaluate(arg, leaf) for arg in node.args))
    if node.dtype is BOOL:
        return (value != 0) * 1 if node.name == "cast" else value & 1
    if node.dtype.bits == 64:
        return value if isinstance(value, np.ndarray) else (value + (1 << 63)) % (1 << 64) - (1 << 63)
    lowest = int(node.dtype.lowest)
    return (value - lowest) % (1 << node.dtype.bits) + lowest


class Unknown(Exception):
    """Raised by a `leaf` that has no value to give."""


class Threads:
    """Which threads pass the conditions that depend on the thread index alone."""

    def __init__(self, kernel: Kernel, scope: Scope) -> None:
        self.kernel, self.scope = kernel, scope
        self.index = np.arange(kernel.threads, dtype=np.int64)
        self.all = np.ones(kernel.threads, bool)

    def values(self, node: Expr) -> np.ndarray | None:
        """An integer for each thread, or None where more than the thread index decides."""

        def leaf(part: Expr) -> Value:
            if part is not self.kernel.thread:
                raise Unknown
            return self.index

        try:
            return self.all * evaluate(inlined(node, self.scope), leaf)
        except Unknown:
            return None

    def passing(self, condition: Expr) -> np.ndarray | None:
        """A mask over the threads, or None where more than the thread index decides."""
        values = self.values(condition)
        return None if values is None else values != 0

    def classes(self, masks: Iterable[np.ndarray]) -> list[np.ndarray]:
        """The groups of threads that none of the masks tells apart."""
        table = np.stack([self.all, *masks], axis=1)
        return [(table == row).all(axis=1) for row in np.unique(table, axis=0)]

    def arms(self, branch: If) -> tuple[np.ndarray, np.ndarray]:
        """The threads that may take each arm of a branch."""
        return self.possible(branch.condition), self.possible(build.unary("not", branch.condition))

    def possible(self, condition: Expr) -> np.ndarray:
        """The threads that the parts of a condition about the thread index do not rule out."""
        masks = (self.passing(part) for part in conjuncts(inlined(condition, self.scope)))
        return np.logical_and.reduce([self.all, *(mask for mask in masks if mask is not None)])
