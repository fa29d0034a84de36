"""All the kernels of a factory or an eager-style function, behind one signature."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tl2triton.autotuner.decorator import TunedFunction
from tl2triton.autotuner.inputs import get_autotune_inputs, set_autotune_inputs
from tl2triton.codegen.launcher.call import Call
from tl2triton.codegen.module import HELPERS
from tl2triton.export.keywords import INTEGER, REQUIRED, Keyword, kind_of
from tl2triton.frontend.eager import Place
from tl2triton.frontend.outline import Outline, outline
from tl2triton.ir import build, sizes
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.printer import show
from tl2triton.pytorch.shapes import allocator, call_of, schema_type
from tl2triton.runtime.jit import JitFunction
from tl2triton.runtime.settings import output_positions

Values = dict[str, Any]
Places = dict[str, list[Place]]

_SAMPLE_SIZES = (128, 64, 256, 32, 16, 1024, 4096, 8, 1)
"""Tried in turn for every integer that has no value yet. Equal ones divide each other."""
_REMEMBERED = 256


class Family:
    """The function is traced with sample values, to learn its tensors and which of its parameters are their sizes."""

    def __init__(self, function: JitFunction | TunedFunction, fixed: Mapping[str, Any], what: str) -> None:
        self._function, self.fixed, self._what = function, dict(fixed), what
        self._jit: JitFunction = function.jit_impl if isinstance(function, TunedFunction) else function
        self._run_time, self._name = self._jit.run_time_names(), self._jit.func.__name__
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._places = functools.lru_cache(_REMEMBERED)(self._places_for)
        self._inputs: dict[Any, list[Buffer | Var]] = {}

        listed = isinstance(function, TunedFunction) and not callable(function.configs)
        settled = {*self._run_time, *fixed, *(self._configs({})[0] if listed else ())}
        params = self._jit.signature.parameters.values()
        free = [p for p in params if p.name not in settled and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._kinds = {p.name: kind_of(self._jit.annotation(p.name), p.default) for p in free}
        self.defaults = {p.name: p.default for p in free if p.default is not REQUIRED}
        self._required = [p.name for p in free if p.default is REQUIRED]
        values, made = self._sample()
        self.call = call_of(made.program, self._out_idx(made))
        self._out = [made.program.params.index(param) for param in self.call.outputs]
        self.sizes = self._find_sizes(values, [name for name in {**self.defaults, **values} if name not in fixed])
        self.keywords = {keyword.name: keyword for keyword in self._keywords(values)}

    # The signature

    def _keywords(self, values: Values) -> Iterator[Keyword]:
        tuned = self._configs(values)[0]
        for name in dict.fromkeys([*self._kinds, *values]):
            if name in self.fixed or name in tuned or any(place.kind == "dtype" for place in self.sizes.get(name, ())):
                continue
            kind = INTEGER if name in self.sizes or name not in self._kinds else self._kinds[name]
            required = name not in self.sizes and name not in self.defaults
            if kind is None and required:
                raise self._refusal(f"the parameter {name} of {self._name} has no annotation that an operator can take")
            if kind is not None:
                yield Keyword(name, kind, required)

    def _refusal(self, cause: str) -> TypeError:
        given = ", ".join(f"{name}=..." for name in self._required)
        ways = "annotate each parameter as int, float, bool, str or T.dtype, give defaults that build"
        rest = f"fix values with functools.partial, or pass {self._name}.compile({given})"
        return TypeError(f"{self._what}: {cause}; {ways}, {rest}")

    @property
    def types(self) -> list[str]:
        """The schema of each input, with `{}` for its name. What one kernel needs, another may do without."""
        made, trailing = [], True
        for param in reversed(self.call.inputs):
            kind, default = schema_type(self.call, param), self._default(param)
            trailing = trailing and (default is None or type(default) in (bool, int, float) and math.isfinite(default))
            made.append(f"{'Tensor?' if kind == 'Tensor' else kind} {{}}" + f"={default!r}" * trailing)
        return made[::-1]

    def _default(self, param: Buffer | Var) -> Any:
        return self._jit.signature.parameters[param.name].default if param.name in self._run_time else REQUIRED

    def _out_idx(self, made: Any) -> list[int]:
        given = getattr(made, "out_idx", self._jit.out_idx)
        return output_positions(made.program, made.attrs.get("tilelang_out_idx") if given is None else given)

    # Samples

    def _samples(self, given: Values) -> Iterator[Values]:
        for size in _SAMPLE_SIZES:
            kinds = {name: self._kinds[name] or INTEGER for name in self._required}
            values = {name: size if kind is INTEGER else kind.convert(kind.sample) for name, kind in kinds.items()}
            values |= given
            with contextlib.suppress(Exception):
                for name, places in self._constants(values).items():
                    values.setdefault(name, "float16" if places and places[0].kind == "dtype" else size)
            yield values

    def _sample(self) -> tuple[Values, Any]:
        failures = []
        for values in self._samples(self.fixed):
            try:
                return values, self._first(values, lambda values: self._jit.trace(**values))
            except Exception as error:
                failures.append((values, error))
        values, failure = failures[0]
        if values == failures[-1][0] and not self._required:
            raise failure
        tried = ", ".join(f"{name}={value!r}" for name, value in values.items())
        raise self._refusal(f"{self._name} builds with no sample values, such as {tried}") from failure

    def _constants(self, values: Values) -> Places:
        return self._first(values, lambda values: self._jit.constants(**values)) if self._run_time else {}

    def _configs(self, values: Values) -> list[Values]:
        """What the tuner may add. A function of configurations that takes tensors has to wait for a real call."""
        if not isinstance(self._function, TunedFunction) or self._run_time and callable(self._function.configs):
            return [{}]
        args, named = self._arranged(values)
        configs = self._function.candidates(*args, **named)
        return [{}] if any(name in self.fixed for config in configs for name in config) else configs or [{}]

    def _first(self, values: Values, make: Any) -> Any:
        """What `make` gives for the first configuration that builds."""
        *configs, last = self._configs(values)
        for config in configs:
            with contextlib.suppress(Exception):
                return make({**values, **config})
        return make({**values, **last})

    def _outline(self, values: Values) -> Outline:
        return self._first(values, lambda values: outline(lambda: self._jit.trace(**values), torch.SymInt))

    # Sizes

    def _find_sizes(self, values: Values, names: Sequence[str]) -> Places:
        """Where each of `names` can be read. That is an extent which equals it for every value that builds."""
        constants, found = self._constants(values), {}
        for name in names:
            if name in constants:
                found[name] = constants[name]
            elif type(value := values.get(name, self.defaults.get(name))) is int:
                matches = []
                for other in dict.fromkeys((value, 3, 1031, value * 2, max(value // 2, 1))):
                    with contextlib.suppress(Exception):
                        matches.append(self._extents({**values, name: other}, other))
                same = [place for key, place in matches[0].items() if all(key in m for m in matches)] if matches else []
                found[name] = same if len(matches) > 1 else []
        return {name: places for name, places in found.items() if places}

    def _extents(self, values: Values, size: int) -> dict[tuple[int, int], Place]:
        params = {param.name: param for param in self._outline(values).params}
        return {
            (position, axis): Place(position, tensor, axis, "shape")
            for position, param in enumerate(self.call.inputs)
            if isinstance(tensor := params.get(param.name), Buffer)
            for axis, extent in enumerate(tensor.shape)
            if build.as_int(extent) == size
        }

    def _places_for(self, keywords: tuple[tuple[str, Any], ...]) -> Places:
        """Other keywords may lay the tensors out another way."""
        for values in self._samples({**self.fixed, **dict(keywords)}) if keywords else ():
            with contextlib.suppress(Exception):
                self._outline(values)
                return self._find_sizes(values, [*self.sizes, *(name for name in values if name not in self._kinds)])
        return self.sizes

    def values(self, args: Sequence[Any], named: Mapping[str, Any]) -> Values:
        """The function's build-time arguments for a call of the operator. Only sizes stay symbolic."""
        given = {name: value for name, value in named.items() if value is not None}
        others = {name: self.keywords[name].kind.convert(v) for name, v in given.items() if name not in self.sizes}
        values = {**self.fixed, **given, **others}
        for name, places in self._places(tuple(others.items())).items():
            place = next((place for place in places if args[place.position] is not None), None)
            if place and name not in values:
                values[name] = _read(place, args[place.position])
        for name in self._required:
            if name not in values and name in self.keywords:
                raise TypeError(f"no tensor of this call gives {self._name} its size {name}: give {name}=...")
        return values

    # Calls

    def _completed(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """PyTorch drops the last arguments where they equal their defaults."""
        return (*args, *map(self._default, self.call.inputs[len(args) :]))

    def _arranged(self, values: Values) -> tuple[tuple[Any, ...], Values]:
        """As the function's author would call it, which a function of configurations may rely on."""
        params = self._jit.signature.parameters
        own = inspect.BoundArguments(self._jit.signature, {n: values[n] for n in params if n in values})  # type: ignore[arg-type]
        return own.args, {**own.kwargs, **{name: value for name, value in values.items() if name not in params}}

    def run(self, /, *args: Any, **named: Any) -> Any:
        args = self._completed(args)
        values = self.values(args, named)
        # The function reads its own `T.const` sizes.
        unread = {name: v for name, v in values.items() if name in (*self._kinds, *self.fixed, *named)}
        first, rest = self._arranged({**unread, **dict(zip(self._run_time, args, strict=False))})
        with self._tuning_on(args):
            kernel, _ = self._function.resolve(*first, **rest)
        if kernel not in self._checked:
            self._check(call_of(kernel.program, kernel.out_idx), values)
            self._checked.add(kernel)
        return kernel.run(*args)

    def _tuning_on(self, args: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        function = self._function
        own = isinstance(function, TunedFunction) and not function.supply_prog and not get_autotune_inputs()
        return set_autotune_inputs(args) if own else contextlib.nullcontext()

    def _check(self, call: Call, values: Values) -> None:
        """Refuses a kernel that does other than PyTorch has been told."""
        advice = "register an operator for those values, with functools.partial"
        usual = self.call
        if _outline_of(call) != _outline_of(usual):
            raise TypeError(f"with {values}, {self._name} has other parameters than its operator; {advice}")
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


def _outline_of(call: Call) -> list[tuple[str, bool]]:
    return [(param.name, param in call.outputs) for param in call.program.params]


def _type_of(tensor: Buffer) -> tuple[Any, ...]:
    return tensor.dtype, show(tensor.shape), show(tensor.strides or ())
