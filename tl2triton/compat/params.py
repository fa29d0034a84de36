"""A kernel's parameters as JSON, and back."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from tl2triton.frontend import values
from tl2triton.ir import dtypes
from tl2triton.ir.expr import Const, Expr, Op, Var
from tl2triton.profiler import KernelParam


def dump_kernel_params(params: Iterable[KernelParam]) -> str:
    numbers: dict[Var, int] = {}

    def record(node: Any) -> list[Any]:
        if isinstance(node, Const):
            return ["const", node.dtype.name, node.value]
        if isinstance(node, Var):
            return ["size", node.dtype.name, node.name, numbers.setdefault(node, len(numbers))]
        return [node.name, node.dtype.name, *map(record, node.args)]

    return json.dumps(
        [{"name": p.name, "dtype": str(p.dtype), "shape": [record(values.expr(e)) for e in p.shape]} for p in params]
    )


def load_kernel_params(text: str) -> list[KernelParam]:
    """Parameters that shared a dynamic size still do."""
    sizes: dict[int, Var] = {}

    def node(kind: str, type_name: str, *rest: Any) -> Expr:
        dtype = dtypes.named(type_name)
        if kind == "const":
            return Const(rest[0], dtype)
        if kind == "size":
            return sizes.setdefault(rest[1], Var(rest[0], dtype))
        return Op(kind, tuple(node(*operand) for operand in rest), dtype)

    return [
        KernelParam(values.dtype(p["dtype"]), [values.plain(node(*extent)) for extent in p["shape"]], p["name"])
        for p in json.loads(text)
    ]
