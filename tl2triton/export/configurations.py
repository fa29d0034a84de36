"""A recipe's configurations: which of their values are tuned, and how each is lowered."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from tl2triton.codegen.launcher.function import Specialization
from tl2triton.codegen.standalone.conditions import Row, grouped, projected
from tl2triton.codegen.standalone.draft import Forms
from tl2triton.codegen.standalone.family import Configuration, Entry, other_values
from tl2triton.errors import CompileError
from tl2triton.export.recipe import PASS_CONFIGS, Recipe
from tl2triton.hardware.target import Target
from tl2triton.ir import visit
from tl2triton.ir.expr import Buffer
from tl2triton.ir.printer import show
from tl2triton.ir.stmt import For
from tl2triton.passes.context import Options
from tl2triton.runtime import standalone
from tl2triton.runtime.kernel import Kernel

Report = Callable[[str], Any]


def _plain(value: Any) -> Any:
    """A value as a keyword of the launcher has it."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if value is None or (type(value) in (bool, int, float) and value == value):
        return value
    text = value if isinstance(value, str) else getattr(value, "name", None) or getattr(value, "__name__", value)
    if isinstance(value, float) or " at 0x" in str(text):
        raise CompileError(f"a launcher's keyword cannot be {value!r}", hint="give it with -D, not in a configuration")
    return str(text).removeprefix("torch.")


def _parameters(kernel: Kernel) -> Any:
    return [(param.name, type(param)) for param in kernel.program.params], list(kernel.out_idx)


def _signature(kernel: Kernel) -> Any:
    def of_tensor(tensor: Buffer) -> Any:
        return [*map(show, (*tensor.shape, *(tensor.strides or ())))]

    params = kernel.program.params
    return [(x.name, x.dtype, isinstance(x, Buffer) and of_tensor(x)) for x in params], kernel.out_idx


def _schedule(kernel: Kernel) -> Any:
    loops = (stmt for part in kernel.program.kernels for stmt in visit.walk(part.body) if isinstance(stmt, For))
    return [(part.threads, part.swizzle) for part in kernel.program.kernels], [loop.stages for loop in loops]


def _tiles(kernel: Kernel) -> dict[Any, Any]:
    """The extents of each grid and each on-chip buffer."""
    found: dict[Any, Any] = {}
    for position, part in enumerate(kernel.program.kernels):
        buffers = (buffer for buffer in visit.buffers(part.body) if buffer.on_chip)
        found[position] = [*map(show, part.grid)]
        found |= {(position, buffer.name): [*map(show, buffer.shape)] for buffer in buffers}
    return found


def _divides_otherwise(first: Kernel, second: Kernel, is_size: bool) -> bool:
    """Whether two programs look like the same work in other tiles, or on another schedule."""
    ours, theirs = _tiles(first), _tiles(second)
    return ours.keys() == theirs.keys() and (_schedule(first) != _schedule(second) or (is_size and ours != theirs))


def _notes(form: Specialization, words: str) -> bool:
    return any(words in note.decision for note in form.program.notes)


def _as_written(form: Specialization) -> Options:
    """The options under which another program gets the same kind of plan, in the tiles that it names."""
    is_persistent = any("overlap the last stores" in note.reason for note in form.program.notes)
    overlap = _notes(form, "one step late")
    return replace(form.options, fuse_steps=1, merge_blocks=1, overlap=overlap, persistent=is_persistent)


class Builds:
    """A recipe's kernels, one for each configuration. All recipes must be built before any `entry` is made."""

    def __init__(self, recipe: Recipe, report: Report) -> None:
        self.recipe, self._report = recipe, report
        self.keywords = list(dict.fromkeys(x for config in recipe.configs for x in config if x != PASS_CONFIGS))
        base = {**recipe.defaults, **recipe.values}
        configs: dict[Any, Mapping[str, Any]] = {}
        for config in recipe.configs:
            whole = {**{name: base[name] for name in self.keywords if name in base}, **config}
            configs.setdefault(tuple(_plain(whole.get(name)) for name in self.keywords), whole)
        # The source's defaults are the launcher's, if they are among the configurations.
        chosen = [name for name in self.keywords if name in base and name not in recipe.tunable]
        ordered = sorted(configs.values(), key=lambda config: sum(config.get(name) != base[name] for name in chosen))
        self.kernels = self._each(ordered, recipe.build)
        if recipe.tunable and base.keys() >= {*recipe.tunable}:
            self._prefer_defaults({**self.kernels[0][0], **{name: base[name] for name in recipe.tunable}})

    def _prefer_defaults(self, config: Mapping[str, Any]) -> None:
        """Where the source's list changes the tensors, a plain call takes what a plain call of the function would."""
        with contextlib.suppress(Exception):
            kernel = self.recipe.build(config)
            if any(_signature(other) != _signature(kernel) for _, other in self.kernels):
                self.kernels = [(config, kernel), *(x for x in self.kernels if self._row(x[0]) != self._row(config))]

    def _each(self, configs: Sequence[Any], make: Callable[[Any], Any], threads: bool = False) -> list[tuple[Any, Any]]:
        """As the source's autotuner does, passes over those of its configurations that do not build."""

        def made(config: Any) -> Any:
            try:
                return make(config)
            except Exception as error:
                if not self.recipe.tunable:
                    raise
                return error

        with ThreadPoolExecutor() as pool:
            results = list(
                zip(configs, (pool.map if threads and len(configs) > 1 else map)(made, configs), strict=True)
            )
        failed = [(item, error) for item, error in results if isinstance(error, Exception)]
        if len(failed) == len(results):
            raise failed[0][1]
        for item, error in failed:
            config, reason = item[0] if isinstance(item, tuple) else item, getattr(error, "message", error)
            self._report(f"{self.recipe.name} skips {config}: {type(error).__name__}: {reason}")
        return [pair for pair in results if not isinstance(pair[1], Exception)]

    def _row(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _plain(config.get(name)) for name in self.keywords}

    def _is_tiling(self, name: str, rows: Sequence[Row]) -> bool:
        """Whether a keyword only says how the work is divided, and so may be chosen for speed.

        It is changed in each mix of the keywords that are no integers, since a flag may decide whether it is used.
        """
        values, trusted = [config.get(name) for config, _ in self.kernels], name in self.recipe.tunable
        if not trusted and any(type(value) is not int for value in values):
            return False
        flags = (x for x in self.keywords if x not in self.recipe.tunable and len(projected(rows, [x])) > 1)
        switches = [x for x in flags if any(type(row[x]) is not int or row[x] in (0, 1) for row in rows)]
        for (config, kernel), *_ in grouped(self.kernels, lambda pair: projected([self._row(pair[0])], switches)[0]):
            own = config.get(name)
            others = [same[0] for same in grouped(values, repr) if repr(same[0]) != repr(own)]
            choices = others[:3] + other_values(own)
            trials = (self.recipe.surveyed({**config, name: value}, {}) for value in choices)
            unlike = (pair[1] for pair in self.kernels if repr(pair[0].get(name)) != repr(own))
            other = next((trial[0] for trial in trials if trial), None) or next(unlike, None)
            if other is None or _signature(other) != _signature(kernel):
                return False
            is_same = other.fingerprint == kernel.fingerprint
            if not (trusted or is_same or _divides_otherwise(kernel, other, is_size=0 not in values)):
                return False
        return True

    def entry(self, target: Target, options_of: Callable[[Kernel], Options], fit: bool) -> Entry:
        (first, model), name = self.kernels[0], self.recipe.name
        for config, kernel in self.kernels:
            if _parameters(kernel) != _parameters(model):
                message = (
                    f"{name} has other parameters or outputs with {self._row(config)} than with {self._row(first)}"
                )
                raise CompileError(message, kernel.program.loc, "translate each on its own, with -D")
        rows = [self._row(config) for config, _ in self.kernels]
        tiling = [keyword for keyword in self.keywords if self._is_tiling(keyword, rows)]
        tuned = tiling if len(projected(rows, tiling)) > 1 else []

        def lower(pair: tuple[Any, Kernel]) -> Forms:
            options = options_of(pair[1])
            options = replace(options, schedule="literal") if tiling else options
            options = replace(options, access="pointers") if tuned else options
            # An overlap repeats parts of a loop, which configurations would then not share.
            options = replace(options, overlap=options.overlap or False) if len(rows) > 1 else options
            return standalone.forms_of(pair[1], target, options, fit)

        texts, lowered = dict[str, str](), self._each(self.kernels, lower, threads=True)
        made = [self._configuration(config, kernel, forms, texts) for (config, kernel), forms in lowered]
        doc = inspect.getdoc(self.recipe.function) if self.recipe.function else None
        return Entry(name, made, self.keywords, tuned, texts, doc, {*tuned} <= {*self.recipe.tunable})

    def _configuration(
        self, config: Mapping[str, Any], kernel: Kernel, forms: Forms, texts: dict[str, str]
    ) -> Configuration:
        row, seen = self._row(config), self.recipe.surveyed(config, {})
        if seen is None or seen[0].fingerprint != kernel.fingerprint:
            return Configuration(row, lambda: forms)
        texts.update(seen[1].texts)
        is_coarsened = _notes(forms.plain, "into one") and not _notes(forms.plain, "become one")
        known = {} if is_coarsened else {kernel.fingerprint: forms}

        def vary(changes: Row) -> Configuration | None:
            if (trial := self.recipe.surveyed(config, changes)) is None:
                return None
            other, found = trial

            def lower() -> Forms:
                try:
                    return known.get(other.fingerprint) or standalone.forms_like(forms, other, _as_written)
                except Exception as error:
                    raise CompileError("nothing can be learnt from these values") from error

            return Configuration({**found.values, **row, **{x: changes[x] for x in row if x in changes}}, lower)

        return Configuration({**seen[1].values, **row}, lambda: forms, vary, is_coarsened)
