"""Types and expressions of the tile IR as the Python that a launcher computes them with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, dtypes, ops
from tl2triton.ir.dtypes import BOOL, INT32, INT64, DType
from tl2triton.ir.expr import Const, Expr, Op, Var
from tl2triton.ir.printer import show

_TORCH_TYPES = {
    BOOL: ("bool", "int8", "uint8"),
    dtypes.E4M3: ("float8_e4m3fn", "float8_e4m3fnuz"),
    dtypes.E4M3FNUZ: ("float8_e4m3fnuz", "float8_e4m3fn"),
    dtypes.E5M2: ("float8_e5m2", "float8_e5m2fnuz"),
    dtypes.E5M2FNUZ: ("float8_e5m2fnuz", "float8_e5m2"),
    dtypes.E8M0: ("float8_e8m0fnu", "uint8"),
    dtypes.E2M1: ("float4_e2m1fn_x2", "int8", "uint8"),
    dtypes.INT4: ("int8", "uint8"),
    dtypes.UINT4: ("uint8", "int8"),
}

_INTEGER = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "floordiv": "{0} // {1}", "floormod": "{0} % {1}"},
    **{"lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}"},
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "min": "min({0}, {1})", "max": "max({0}, {1})"},
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "shl": "{0} << {1}", "shr": "{0} >> {1}"},
    **{"neg": "-{0}", "abs": "abs({0})", "not": "~{0}", "ceildiv": "-(-{0} // {1})"},
    "truncdiv": "{0} // {1} if {0} * {1} >= 0 else -(-{0} // {1})",
    "truncmod": "{0} % abs({1}) if {0} >= 0 else -(-{0} % abs({1}))",
    "popcount": "({0} % 2 ** {bits}).bit_count()",
    "clz": "{bits} - ({0} % 2 ** {bits}).bit_length()",
}
_LOGICAL = {"and": "{0} and {1}", "or": "{0} or {1}", "not": "not {0}"}
_FLOAT = {
    **{name: name for name in (*ops.FUNCTIONS, *ops.COMPARISONS, "add", "sub", "mul", "div", "neg", "abs", "isnan")},
    **{"min": "fmin", "max": "fmax", "rint": "round", "cast": "clone"},
    **dict.fromkeys(("exp10", "cbrt", "round_away", "fma"), ""),
}
"""The torch function for each operation on floats; empty where there is none."""


def torch_type_names(dtype: DType) -> tuple[str, ...]:
    """The torch types that a tensor of `dtype` may have. An allocated one has the first."""
    return _TORCH_TYPES.get(dtype, (dtype.name,))


def torch_type(dtype: DType) -> str:
    return f"torch.{torch_type_names(dtype)[0]}"


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def python_expression(node: Expr, names: Mapping[Var, str], helper: Callable[[str], str]) -> str:
    """An expression of sizes and scalar parameters, in brackets unless it is an atom."""
    if isinstance(node, Const):
        return f"({node.value!r})" if math.isfinite(node.value) else f"float('{node.value}')"
    if isinstance(node, Var) and node in names:
        return names[node]
    if isinstance(node, Op):
        args = [python_expression(arg, names, helper) for arg in node.args]
        text = _operation(node, args, helper)
        if text:
            return f"({text})"
    raise UnsupportedError(
        f"`{show(node)}` cannot be computed before the launch",
        hint="compute it in Python, and pass it as a scalar parameter",
    )


def _operation(node: Op, args: list[str], helper: Callable[[str], str]) -> str | None:
    source, result = node.args[0].dtype, node.dtype
    if node.name == "select":
        return "{1} if {0} else {2}".format(*args)
    if source.is_float or result.is_float:
        function = _FLOAT.get(node.name.removeprefix("fast_"))
        if not function:
            return None
        computed = [f"{helper('compute')}({function!r}, {torch_type(t)}, " for t in (source, result) if t.is_float]
        if node.name != "cast":
            return f"{computed[0]}{', '.join(args)})"
        text = f"{''.join(reversed(computed))}{args[0]}{')' * len(computed)}"
        return text if result.is_float else f"{text} != 0" if result is BOOL else _wrapped(f"int({text})", result)
    if node.name == "cast":
        if BOOL in (source, result):
            return f"{args[0]} != 0" if result is BOOL else f"int({args[0]})"
        fits = result.lowest <= source.lowest and source.highest <= result.highest
        return args[0] if fits else _wrapped(args[0], result)
    if source is BOOL and node.name in _LOGICAL:
        return _LOGICAL[node.name].format(*args)
    if node.name == "ceildiv" and (divisor := build.as_int(node.args[1]) or 0) > 0:
        return f"({args[0]} + {divisor - 1}) // {divisor}"
    if node.name not in _INTEGER:
        return None
    text = _INTEGER[node.name].format(*args, bits=source.bits)
    return text if result in (BOOL, INT32, INT64) else _wrapped(f"({text})", result)


def _wrapped(text: str, dtype: DType) -> str:
    half = -dtype.lowest
    return f"({text} + {half}) % {1 << dtype.bits} - {half}" if half else f"{text} % {1 << dtype.bits}"
