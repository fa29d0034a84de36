"""Whether a value may be worked out where the program's own condition would have kept it from that."""

from __future__ import annotations

from tl2triton.ir import build
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Expr, Load, Op, Space, post_order


def is_inside(element: Load) -> Expr:
    return build.all_of(build.bounds_tests(element))


def is_harmless(value: Expr, scope: Scope) -> bool:
    """A tensor's indices are checked, but no others are. Nor is a divisor, or the amount of a shift."""

    def is_defined(node: Expr) -> bool:
        if isinstance(node, Load):
            return node.buffer.space is Space.GLOBAL or (node.buffer.on_chip and scope.proves(is_inside(node)))
        if not isinstance(node, Op) or not node.dtype.is_integer:
            return True
        if node.name in ("shl", "shr"):
            return 0 <= scope.bounds(node.args[1])[0] <= scope.bounds(node.args[1])[1] < node.dtype.bits
        return not node.name.endswith(("div", "mod")) or scope.bounds(node.args[1])[0] > 0

    return all(map(is_defined, post_order(value)))
