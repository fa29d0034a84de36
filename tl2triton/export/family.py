"""All the kernels of a factory or an eager-style function, behind one signature."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tl2triton.autotuner.decorator import TunedFunction
from tl2triton.autotuner.inputs import get_autotune_inputs, set_autotune_inputs
from tl2triton.codegen.launcher.call import Call
from tl2triton.codegen.module import HELPERS
from tl2triton.export.signature import REMEMBERED, Places, Signature, Values
from tl2triton.frontend.eager import Place
from tl2triton.ir import sizes
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.printer import show
from tl2triton.pytorch.shapes import allocator, call_of
from tl2triton.runtime.jit import JitFunction


class Family(Signature):
    """Finds the kernel for an operator's arguments, or only its shapes while a graph is traced."""

    def __init__(self, function: JitFunction | TunedFunction, fixed: Mapping[str, Any], what: str) -> None:
        super().__init__(function, fixed, what)
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._inputs: dict[Any, list[Buffer | Var]] = {}
        self._defaults = tuple(map(self._default, self.call.inputs))
        self._unread: dict[Any, Values] = {}

    def values(self, args: Sequence[Any], named: Mapping[str, Any]) -> Values:
        """The function's build-time arguments for a call of the operator. Only sizes stay symbolic."""
        given = {name: value for name, value in named.items() if value is not None}
        values = {**self.fixed, **given, **self._converted(given)}
        for name, places in self.readable(given).items():
            place = next((place for place in places if args[place.position] is not None), None)
            if place and name not in values:
                values[name] = _read(place, args[place.position])
        for name in self._required:
            if name not in values and name in self.keywords:
                raise TypeError(f"no tensor of this call gives {self._name} its size {name}: give {name}=...")
        return values

    def readable(self, named: Mapping[str, Any]) -> Places:
        """The sizes that the tensors settle, in a call with these keywords."""
        return self._places(tuple(self._converted(named).items()))

    def _converted(self, named: Mapping[str, Any]) -> Values:
        others = ((name, value) for name, value in named.items() if value is not None and name not in self.sizes)
        return {name: self.keywords[name].kind.convert(value) for name, value in others}

    def _completed(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """PyTorch drops the last arguments where they equal their defaults."""
        return (*args, *self._defaults[len(args) :])

    def run(self, /, *args: Any, **named: Any) -> Any:
        args = self._completed(args)
        first, rest = self._arranged(self._given(args, named) | dict(zip(self._run_time, args, strict=False)))
        function = self._function
        if isinstance(function, TunedFunction) and not function.supply_prog and not get_autotune_inputs():
            with set_autotune_inputs(args):
                kernel, _ = function.resolve(*first, **rest)
        else:
            kernel, _ = function.resolve(*first, **rest)
        if kernel not in self._checked:
            self._check(call_of(kernel.program, kernel.out_idx), self.values(args, named))
            self._checked.add(kernel)
        return kernel.run(*args)

    def _given(self, args: Sequence[Any], named: Values) -> Values:
        """The values but for `T.const` sizes, which the function reads itself. They are kept, to save host time."""
        key = repr(named), *[getattr(arg, "shape", None) for arg in args]
        if (given := self._unread.get(key)) is None:
            if len(self._unread) >= REMEMBERED:
                self._unread.clear()
            own = (*self._kinds, *self.fixed, *(name for name, value in named.items() if value is not None))
            given = self._unread[key] = {name: v for name, v in self.values(args, named).items() if name in own}
        return given

    def _check(self, call: Call, values: Values) -> None:
        """Refuses a kernel that does other than PyTorch has been told."""
        advice = "register an operator for those values, with functools.partial"
        usual = self.call
        if _params_of(call) != _params_of(usual):
            differs = "has other parameters or results than its operator"
            raise TypeError(f"with {values}, {self._name} {differs}; {advice}")
        for param, declared in zip(call.inputs, usual.inputs, strict=True):
            if param in call.written and declared not in usual.written:
                raise TypeError(f"with {values}, {self._name} writes {param.name}, as its operator may not; {advice}")
        if isinstance(self._function, TunedFunction):
            for made, told in zip(call.outputs, self._described(values)[0].outputs, strict=True):
                if _type_of(made) != _type_of(told):
                    raise TypeError(f"the output {made.name} of {self._name} depends on what is tuned; {advice}")

    def _described(self, values: Values) -> tuple[Call, list[Any]]:
        """A call with the right parameters, whose last inputs are the symbols that are given with it."""
        usual = self.call.program
        with contextlib.suppress(Exception):
            drawn = self._outline(values)
            if [(type(p), p.name) for p in drawn.params] == [(type(p), p.name) for p in usual.params]:
                pointers = frozenset(
                    p for p, old in zip(drawn.params, usual.params, strict=True) if old in usual.pointers
                )
                params = (*drawn.params, *drawn.symbols)
                program = replace(usual, params=params, pointers=pointers, kernels=(), workspaces=(), checks=())
                return call_of(program, self._out), list(drawn.symbols.values())
        # The function needs numbers, or declares more after its first kernel. The graph then holds for these sizes.
        numbers = {name: int(value) if isinstance(value, torch.SymInt) else value for name, value in values.items()}
        made = self._first(numbers, lambda values: self._jit.trace(**values))
        return call_of(made.program, self._out_idx(made)), []

    def allocate(self, /, *args: Any, **named: Any) -> Any:
        args = self._completed(args)
        call, symbols = self._described(self.values(args, named))
        return allocator(call)(*args, *symbols)

    def inputs(self, /, *args: Any, **named: Any) -> list[Buffer | Var]:
        """The parameters that a call's arguments go to."""
        values = self.values(self._completed(args), named)
        if any(isinstance(value, torch.SymInt) for value in values.values()):
            return self._described(values)[0].inputs
        key = tuple((name, value) for name, value in values.items() if name not in self.fixed)
        if key not in self._inputs:
            self._inputs[key] = self._described(values)[0].inputs
        return self._inputs[key]


def _read(place: Place, tensor: Any) -> Any:
    if place.kind == "dtype":
        return place.read(tensor)
    HELPERS["checked"](place.tensor.name, tensor, len(place.tensor.shape))
    return sizes.measure(sizes.Place(place.tensor, place.kind, place.axis), tensor)


def _params_of(call: Call) -> list[list[str]]:
    return [[param.name for param in params] for params in (call.program.params, call.outputs)]


def _type_of(tensor: Buffer) -> tuple[Any, ...]:
    return tensor.dtype, show(tensor.shape), show(tensor.strides or ())
