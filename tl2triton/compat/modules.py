"""TVM's `IRModule`, as far as it only holds programs by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tl2triton.frontend import PrimFunc


class IRModule(dict[str, PrimFunc]):
    def __init__(self, functions: Mapping[str, PrimFunc] | None = None) -> None:
        super().__init__(functions or {})

    @classmethod
    def from_expr(cls, expr: PrimFunc) -> IRModule:
        return cls({expr.__name__: expr})

    @property
    def functions(self) -> IRModule:
        return self

    def get_global_vars(self) -> list[str]:
        return list(self)

    def script(self, **_: Any) -> str:
        return "\n\n".join(map(str, self.values()))

    __str__ = script

    def show(self, **_: Any) -> None:
        print(self)


def retrieve_func_from_module(ir_module: IRModule) -> PrimFunc:
    if not isinstance(ir_module, IRModule) or len(ir_module) != 1:
        raise ValueError("expected an IRModule of one function")
    return next(iter(ir_module.values()))


def function_of(func_or_mod: Any) -> Any:
    return retrieve_func_from_module(func_or_mod) if isinstance(func_or_mod, IRModule) else func_or_mod


def get_prim_func_name(func: Any, default: str | None = None) -> str | None:
    return func.__name__ if isinstance(func, PrimFunc) else default
