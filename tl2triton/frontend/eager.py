"""Eager-style functions, whose `T.const` sizes come from the tensors of each call."""

from __future__ import annotations

import ast
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tl2triton import syntax
from tl2triton.frontend import functions, parameters
from tl2triton.frontend.functions import PrimFunc
from tl2triton.frontend.locations import MissingValueError
from tl2triton.frontend.parameters import TensorType
from tl2triton.frontend.source import Source
from tl2triton.frontend.values import dtype
from tl2triton.ir.expr import Buffer


def run_time_parameters(source: Source) -> dict[str, Any]:
    """The annotation of each parameter that is given at run time; one declared in the body starts as a pointer."""
    found = {}
    for name, param in source.signature.parameters.items():
        if name in source.declarations and _may_be_run_time(source, source.declarations[name], unknown=True):
            found[name] = TensorType
        elif param.annotation is not param.empty and _may_be_run_time(source, param.annotation, unknown=False):
            found[name] = param.annotation
    return found


def _may_be_run_time(source: Source, annotation: Any, unknown: bool) -> bool:
    """Looks only at the head of an annotation, as its arguments may use the function's own variables."""
    try:
        head = syntax.parse(annotation, mode="eval").body if type(annotation) is str else annotation
        while isinstance(head, ast.Call | ast.Subscript):
            head = head.func if isinstance(head, ast.Call) else head.value
        return parameters.is_run_time(source.evaluate(head))
    except (NameError, AttributeError, SyntaxError):
        return unknown


@dataclass(frozen=True)
class Place:
    """Where a constant can be read: an extent, a stride or the dtype of the run-time argument at `position`."""

    position: int
    tensor: Buffer
    axis: int
    kind: Literal["shape", "stride", "dtype"]

    @property
    def code(self) -> str:
        """Python that reads it from the arguments `given`."""
        path = {"shape": f"shape[{self.axis}]", "stride": f"stride({self.axis})", "dtype": "dtype"}[self.kind]
        return f"given[{self.position}].{path}"

    def read(self, argument: Any) -> Any:
        name, rank = self.tensor.name, len(self.tensor.shape)
        shape = getattr(argument, "shape", None)
        if shape is None:
            if argument is None or isinstance(argument, int | str):
                return None
            raise TypeError(f"{name} must be a tensor, got {type(argument).__name__}")
        if len(shape) != rank:
            raise ValueError(f"{name} must have {rank} dimension(s), got shape {tuple(shape)}")
        if self.kind == "dtype":
            return dtype(argument.dtype)
        is_stride = self.kind == "stride"
        if isinstance(argument, TensorType):
            return (argument.strides if is_stride else shape)[self.axis]
        size = argument.stride(self.axis) if is_stride else shape[self.axis]
        packed = self.tensor.dtype.bits == 4 and is_stride != (self.axis == rank - 1)
        return int(size) * 2 if packed else int(size)


class Template:
    """An eager-style function with its build-time arguments fixed."""

    def __init__(self, source: Source, run_time: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
        self._source, self._run_time, self._fixed = source, run_time, fixed
        self._signature, self._body = source.signature, functions.rewritten(source)
        builder, _ = functions.trace(source, run_time, self._call, {}, probing=True)
        self.places: dict[str, list[Place]] = {name: [] for name in builder.unknown_consts}
        names: dict[Any, str] = {var: name for name, var in builder.unknown_consts.items()}
        tensors = [(n, param) for n, param in enumerate(builder.params.values()) if isinstance(param, Buffer)]
        for kind in ("shape", "stride"):
            for position, tensor in tensors:
                for axis, node in enumerate(tensor.shape if kind == "shape" else tensor.strides or ()):
                    if node in names:
                        self.places[names[node]].append(Place(position, tensor, axis, kind))
        for position, tensor in tensors:
            if self.places.get(f"{tensor.name}_dtype") == []:
                self.places[f"{tensor.name}_dtype"].append(Place(position, tensor, 0, "dtype"))

    def _call(self, arguments: dict[str, Any]) -> Any:
        given = {**self._fixed, **arguments}
        bound = inspect.BoundArguments(self._signature, given)  # type: ignore[arg-type]
        return self._body(*bound.args, **bound.kwargs)

    def sizes(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> tuple[int, ...]:
        """The value of each `T.const`: the one given by name, else the first that a tensor shows."""
        found = []
        for name, places in self.places.items():
            size = named.get(name)
            for place in places if size is None else ():
                size = place.read(arguments[place.position])
                if size is not None:
                    break
            if size is None:
                tensor = f", or pass the tensor {places[0].tensor.name}" if places else ""
                raise MissingValueError(name, f"{self._body.__name__} needs the size {name}: give {name}=...{tensor}")
            found.append(size)
        return tuple(found)

    def build(self, sizes: Sequence[int], named: Mapping[str, Any]) -> PrimFunc:
        consts = {**named, **dict(zip(self.places, sizes, strict=True))}
        builder, result = functions.trace(self._source, self._run_time, self._call, consts)
        unused = named.keys() - builder.unknown_consts.keys()
        if unused and not any(param.kind is param.VAR_KEYWORD for param in self._signature.parameters.values()):
            warnings.warn(f"{builder.name} has no parameter or T.const named {', '.join(sorted(unused))}", stacklevel=4)
        return functions.collect(self._source, builder, result)

    def reader(self, named: Mapping[str, Any]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """A quick function of a call's tensors whose result fixes every size. It may raise where `sizes` would not."""
        firsts = (places[0] for name, places in self.places.items() if places and name not in named)
        return eval(f"lambda given: ({''.join(f'{place.code}, ' for place in firsts)})")
