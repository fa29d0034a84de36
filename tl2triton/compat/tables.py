"""A `T.Layout` written out as arrays, with an entry for each element."""

from __future__ import annotations

from typing import Any

import numpy as np

from tl2triton.errors import UnsupportedError
from tl2triton.frontend import values
from tl2triton.ir.expr import Const, Expr, Op, post_order
from tl2triton.ir.printer import show

_OPERATIONS: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"floordiv": np.floor_divide, "floormod": np.mod, "truncmod": np.fmod, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "select": np.where},
    **{"shl": np.left_shift, "shr": np.right_shift, "eq": np.equal, "ne": np.not_equal},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    "ceildiv": lambda a, b: -(-a // b),
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "cast": lambda a: np.asarray(a, np.int64),
}


def places(layout: Any, copy: int = 0) -> list[np.ndarray]:
    """Each index in storage, over the layout's shape. A fragment's first array has the threads of one `copy`."""
    shape = [values.static(extent, "the extent of a layout that is written out") for extent in layout.extents]
    known: dict[Expr, Any] = dict(zip(layout.axes, np.indices(shape, sparse=True), strict=True))
    if hasattr(layout, "copy_axis"):
        known[layout.copy_axis] = copy
    for node in post_order(*layout.places, skip=known.__contains__):
        if isinstance(node, Op) and node.name in _OPERATIONS and not node.dtype.is_float:
            known[node] = _OPERATIONS[node.name](*(known[operand] for operand in node.args))
        elif isinstance(node, Const):
            known[node] = node.value
        else:
            raise UnsupportedError(f"a layout that uses {show(node)} cannot be written out")
    return [np.broadcast_to(known[place], shape) for place in layout.places]
