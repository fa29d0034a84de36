"""How a piece of inline PTX is written. In a text, `$n` counts the results and then the parameters; `{name}` is one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tl2triton.ir import build
from tl2triton.ir.dtypes import INT32, DType
from tl2triton.ir.expr import Expr, Op
from tl2triton.lir.nodes import Assembly

_ADDRESSES = ("address", "source", "barrier")


def acting(name: str, lines: Sequence[str], results: Sequence[DType] = (), /, **params: DType) -> Assembly:
    offsets = {f"{param}_offset": INT32 for param in params if param in _ADDRESSES}
    params |= offsets
    places = {param: f"${max(len(results), 1) + n}" for n, param in enumerate(params)}
    places |= {param: f"{places[param]}+{places[f'{param}_offset']}" for param in params if param in _ADDRESSES}
    text = tuple(line.format(**places) for line in lines)
    return Assembly(
        name.replace(".", "_").replace("::", "_"), text, tuple(params.items()), tuple(results), immediates=len(offsets)
    )


def pure(name: str, lines: Sequence[str], results: Sequence[DType], /, **params: DType) -> Assembly:
    return replace(acting(name, lines, results, **params), is_pure=True)


def operands(assembly: Assembly, args: Sequence[build.Operand]) -> tuple[Expr, ...]:
    """The constant part of an address becomes an immediate, or LLVM would keep each sum in a register of its own."""
    values, offsets = [], []
    for arg, (name, dtype) in zip(args, assembly.params[: len(assembly.params) - assembly.immediates], strict=True):
        value, offset = build.cast(arg, dtype), 0
        if name in _ADDRESSES:
            last = build.as_int(value.args[1]) if isinstance(value, Op) and value.name == "add" else None
            value, offset = (value.operands[0], last) if last is not None and abs(last) < 1 << 23 else (value, 0)
            offsets.append(build.const(offset))
        values.append(value)
    return (*values, *offsets)


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else braced(names)


def braced(names: Sequence[str]) -> str:
    return "{{" + ", ".join(names) + "}}"


def outputs(count: int, first: int = 0) -> list[str]:
    return [f"${n}" for n in range(first, first + count)]


def numbered(stem: str, count: int, dtype: DType) -> dict[str, DType]:
    return {f"{stem}{n}": dtype for n in range(count)}


def placeholders(params: dict[str, DType]) -> list[str]:
    return [f"{{{name}}}" for name in params]
