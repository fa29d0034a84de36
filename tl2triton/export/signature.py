"""The one signature that the kernels of a factory or an eager-style function share."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, takewhile
from typing import Any

import torch

from tl2triton.autotuner.decorator import TunedFunction
from tl2triton.export.keywords import INTEGER, REQUIRED, Keyword, kind_of
from tl2triton.frontend.eager import Place
from tl2triton.frontend.outline import Outline, outline
from tl2triton.ir import build
from tl2triton.ir.expr import Buffer, Var
from tl2triton.pytorch.shapes import call_of, schema_type
from tl2triton.runtime.jit import JitFunction
from tl2triton.runtime.settings import output_positions

Values = dict[str, Any]
Places = dict[str, list[Place]]

_SAMPLE_SIZES = (128, 64, 256, 32, 16, 1024, 4096, 8, 1)
"""Tried in turn for every integer that has no value yet. Equal ones divide each other."""
REMEMBERED = 256


class Signature:
    """The function is traced with sample values, to learn its tensors and which of its parameters are their sizes."""

    def __init__(self, function: JitFunction | TunedFunction, fixed: Mapping[str, Any], what: str) -> None:
        self._function, self.fixed, self._what = function, dict(fixed), what
        self._jit: JitFunction = function.jit_impl if isinstance(function, TunedFunction) else function
        self._run_time, self._name = self._jit.run_time_names(), self._jit.func.__name__
        self._places = functools.lru_cache(REMEMBERED)(self._places_for)

        params = self._jit.signature.parameters.values()
        self._positional = [p.name for p in params if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        listed = isinstance(function, TunedFunction) and not callable(function.configs)
        settled = {*self._run_time, *fixed, *(self._configs({})[0] if listed else ())}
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
        cause = f"{type(failure).__name__}: {getattr(failure, 'message', failure)}"
        raise self._refusal(f"{self._name} builds with no sample values, such as {tried} ({cause})") from failure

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
                others = dict.fromkeys((value, 3, 1031, value * 2, max(value // 2, 1)))
                # Where only multiples build, the next one shows an extent that is rounded up further.
                steps = (value * 2 + 2**bit for bit in range(value.bit_length()))
                matches = [*self._matches(values, name, others), *islice(self._matches(values, name, steps), 1)]
                same = [place for key, place in matches[0].items() if all(key in m for m in matches)] if matches else []
                found[name] = same if len(matches) > 1 else []
        return {name: places for name, places in found.items() if places}

    def _matches(self, values: Values, name: str, sizes: Iterable[int]) -> Iterator[dict[tuple[int, int], Place]]:
        """For each of the sizes that builds, the extents that equal it."""
        for size in sizes:
            with contextlib.suppress(Exception):
                yield self._extents({**values, name: size}, size)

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

    def _arranged(self, values: Values) -> tuple[tuple[Any, ...], Values]:
        """As the function's author would call it, which a function of configurations may rely on."""
        rest = dict(values)
        return tuple(map(rest.pop, takewhile(rest.__contains__, self._positional))), rest
