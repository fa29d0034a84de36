"""A kernel's parameters as host code sees them, and random values for them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from tl2triton.frontend.values import Value, dtype, expr
from tl2triton.ir import build, sizes
from tl2triton.ir.expr import Buffer
from tl2triton.ir.program import Program


@dataclass
class KernelParam:
    """A tensor's type and shape, or a scalar's type. An extent is an int, or an expression of dynamic sizes."""

    dtype: Any
    shape: list[Any]
    name: str = ""

    @classmethod
    def from_buffer(cls, buffer: Any) -> KernelParam:
        return cls(buffer.dtype, list(buffer.shape), buffer.name)

    @classmethod
    def from_var(cls, var: Any) -> KernelParam:
        return cls(var.dtype, [], str(expr(var).name))  # type: ignore[attr-defined]

    def is_scalar(self) -> bool:
        return not self.shape

    def is_unsigned(self) -> bool:
        return str(self.dtype).startswith("uint")

    def is_float8(self) -> bool:
        return str(self.dtype).startswith("float8")

    def is_float4(self) -> bool:
        return str(self.dtype).startswith("float4")

    def is_boolean(self) -> bool:
        return str(self.dtype) == "bool"

    def torch_dtype(self) -> torch.dtype:
        return self.tilelang_dtype().as_torch()

    def tilelang_dtype(self) -> Any:
        return dtype(self.dtype)

    def sized(self, values: Mapping[str, int]) -> KernelParam:
        """The parameter with a number, looked up by name, for each dynamic size."""

        def number(extent: Any) -> int:
            node = expr(extent)
            if any(size.name not in values for size in node.variables):
                raise ValueError(
                    f"cannot make a tensor for {self.name}, whose extent {extent} is dynamic; "
                    "give the inputs, or the sizes as dynamic_symbolic_constraints"
                )
            return sizes.evaluate(node, {size: values[size.name] for size in node.variables})

        return replace(self, shape=[number(extent) for extent in self.shape])


def kernel_params(program: Program) -> list[KernelParam]:
    return [
        KernelParam(
            dtype(param.dtype.name),
            [Value(e) if e.variables else build.as_int(e) for e in param.shape] if isinstance(param, Buffer) else [],
            param.name,
        )
        for param in program.params
    ]


class TensorSupplyType(enum.Enum):
    Integer = 1
    Uniform = 2
    Normal = 3
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7


# Tolerances in existing programs rest on these exact distributions, Normal's mean of -1 included.
_FILLS: dict[TensorSupplyType, Callable[[torch.Tensor], torch.Tensor]] = {
    TensorSupplyType.Uniform: lambda tensor: tensor.uniform_(-1, 1),
    TensorSupplyType.Normal: lambda tensor: tensor.normal_(-1, 1),
    TensorSupplyType.Randn: lambda tensor: tensor.normal_(),
    TensorSupplyType.Zero: lambda tensor: tensor.zero_(),
    TensorSupplyType.One: lambda tensor: tensor.fill_(1),
}
_INTEGER_RANGES = {"uint": (0, 3), "bool": (0, 2), "float8": (-128, 128)}
_WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def get_tensor_supply(
    kind: TensorSupplyType = TensorSupplyType.Integer, *, supply_type: TensorSupplyType | None = None
) -> Callable[[KernelParam], torch.Tensor]:
    """A function that makes a tensor for a parameter, on the GPU if there is one. `supply_type` is TileLang's name."""
    kind = supply_type or kind

    def supply(param: KernelParam) -> torch.Tensor:
        if param.is_scalar():
            raise ValueError(f"cannot choose a value for the scalar {param.name}; give the inputs")
        shape, stored, device = param.sized({}).shape, param.torch_dtype(), default_device()
        if param.tilelang_dtype().bits == 4:
            shape[-1] = (shape[-1] + 1) // 2
            high = 1 if kind is TensorSupplyType.Zero else 256
            return torch.randint(0, high, shape, dtype=torch.uint8, device=device).view(stored)
        if kind is TensorSupplyType.Auto and stored in _WIDE_FLOATS:
            return torch.empty(shape, dtype=stored, device=device).uniform_(-1, 1)
        if stored is torch.int8 and kind in (TensorSupplyType.Uniform, TensorSupplyType.Normal):
            return torch.ones(shape, dtype=stored, device=device)
        if kind in _FILLS:
            return _FILLS[kind](torch.empty(shape, dtype=torch.float32, device=device)).to(stored)
        span = next((span for prefix, span in _INTEGER_RANGES.items() if str(param.dtype).startswith(prefix)), (-2, 3))
        return torch.randint(*span, shape, dtype=torch.int8, device=device).to(stored)

    return supply
