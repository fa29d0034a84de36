"""A jit function's build-time parameters, as keywords of an operator."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tl2triton.codegen.launcher.values import torch_type_names
from tl2triton.frontend.values import dtype

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Kind:
    """A type in a schema, how the function gets a value of it, and a value to try the function with."""

    schema: str
    convert: Callable[[Any], Any]
    sample: Any

    def passed(self, value: Any) -> Any:
        """A function's value, as an operator takes it."""
        if self.schema == "ScalarType" and isinstance(value, str):
            return getattr(torch, torch_type_names(dtype(value).element)[0])
        return str(dtype(value)) if self.schema == "str" and isinstance(value, torch.dtype) else value


INTEGER = Kind("SymInt", int, None)
_KINDS = {
    int: INTEGER,
    bool: Kind("bool", bool, False),
    float: Kind("float", float, 1.0),
    str: Kind("str", str, "float16"),
    dtype: Kind("str", dtype, "float16"),
    torch.dtype: Kind("ScalarType", lambda value: value, torch.float16),
}


@dataclass(frozen=True)
class Keyword:
    """Left out or None, one that is not `required` has the function's own default, or is read from a tensor."""

    name: str
    kind: Kind
    required: bool

    def __str__(self) -> str:
        return f"{self.kind.schema} {self.name}" if self.required else f"{self.kind.schema}? {self.name}=None"


def kind_of(annotation: Any, default: Any) -> Kind | None:
    """By the annotation, else by the default. None for what no schema can hold."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        options = [option for option in typing.get_args(annotation) if option is not type(None)]
        annotation = options[0] if len(options) == 1 else float if set(options) == {int, float} else None
    if typing.get_origin(annotation) is typing.Literal:
        annotation = type(typing.get_args(annotation)[0])
    return (_KINDS.get(annotation) if isinstance(annotation, type) else None) or _KINDS.get(type(default))
