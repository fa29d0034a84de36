"""A recipe's configurations: which of their values are tuned, and how each is lowered."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from tl2triton.codegen.launcher.function import Specialization
from tl2triton.codegen.standalone.conditions import Row, projected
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
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return str(getattr(value, "name", value) if not isinstance(value, str) else value).removeprefix("torch.")


def _signature(kernel: Kernel) -> Any:
    def of_tensor(tensor: Buffer) -> Any:
        return [*map(show, (*tensor.shape, *(tensor.strides or ())))]

    params = kernel.program.params
    return [(x.name, x.dtype, isinstance(x, Buffer) and of_tensor(x)) for x in params], kernel.out_idx


def _tiling(kernel: Kernel) -> Any:
    """What a program says of its blocks, tiles and pipelines."""
    return [
        (
            (part.threads, part.swizzle, [*map(show, part.grid)]),
            [[*map(show, buffer.shape)] for buffer in visit.buffers(part.body) if buffer.on_chip],
            [stmt.stages for stmt in visit.walk(part.body) if isinstance(stmt, For)],
        )
        for part in kernel.program.kernels
    ]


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
        ordered = sorted(configs.values(), key=lambda x: sum(x.get(n) != base[n] for n in self.keywords if n in base))
        self.kernels = self._each(list(configs.values()) if recipe.is_autotuned else ordered, recipe.build)

    def _each(self, configs: Sequence[Any], make: Callable[[Any], Any], threads: bool = False) -> list[tuple[Any, Any]]:
        """As the source's autotuner does, passes over those of its configurations that do not build."""

        def made(config: Any) -> Any:
            try:
                return make(config)
            except Exception as error:
                if not self.recipe.is_autotuned:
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

    def _is_tiling(self, name: str) -> bool:
        """Whether a keyword only says how the work is divided, and so may be chosen for speed."""
        (config, kernel), trusted = self.kernels[0], self.recipe.is_autotuned
        if not trusted and type(config.get(name)) is not int:
            return False
        others = [pair for pair in self.kernels if _plain(pair[0].get(name)) != _plain(config.get(name))]
        values = [other[name] for other, _ in others[:3] if name in other] + other_values(config.get(name))
        trials = (self.recipe.surveyed({**config, name: value}, {}) for value in values)
        other = next((trial[0] for trial in trials if trial), others[0][1] if others else None)
        if other is None or _signature(other) != _signature(kernel):
            return False
        return trusted or _tiling(other) != _tiling(kernel) or other.fingerprint == kernel.fingerprint

    def entry(self, target: Target, options_of: Callable[[Kernel], Options], fit: bool) -> Entry:
        tiling = [name for name in self.keywords if self._is_tiling(name)]
        rows = [self._row(config) for config, _ in self.kernels]
        tuned = tiling if len(projected(rows, tiling)) > 1 else []

        def lower(pair: tuple[Any, Kernel]) -> Forms:
            options = options_of(pair[1])
            options = replace(options, schedule="literal") if tiling else options
            options = replace(options, access="pointers") if tuned else options
            # An overlap repeats parts of a loop, which configurations would then not share.
            options = replace(options, overlap=options.overlap or False) if len(rows) > 1 else options
            return standalone.forms_of(pair[1], target, options, fit and not (tuned and target.backend == "portable"))

        texts, lowered = dict[str, str](), self._each(self.kernels, lower, threads=True)
        made = [self._configuration(config, kernel, forms, texts) for (config, kernel), forms in lowered]
        doc = inspect.getdoc(self.recipe.function) if self.recipe.function else None
        return Entry(self.recipe.name, made, self.keywords, tuned, texts, doc)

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
