"""`--translate`: the first kernel that each function builds is translated, measured, and called through its module.

Only tile programs are, which name no thread. In a stage that runs nothing, the module is compiled for sm_90.
"""

from __future__ import annotations

import ast
import inspect
import json
import linecache
import os
import weakref
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tl2triton.export.configurations import Builds
from tl2triton.export.recipe import Recipe
from tl2triton.export.translate import translate_builds
from tl2triton.hardware.target import PORTABLE
from tl2triton.ir import visit
from tl2triton.passes.canonicalize.intrinsics import needs_threads
from tl2triton.runtime.jit import JitFunction
from tl2triton.runtime.kernel import Kernel
from tl2triton.runtime.variant import load_module

_origins: weakref.WeakKeyDictionary[Kernel, Recipe] = weakref.WeakKeyDictionary()
_launchers: dict[Any, tuple[Kernel, Any]] = {}
_RUN = triton.JITFunction.run


def is_tile_program(kernel: Kernel) -> bool:
    parts = kernel.program.kernels
    return not any(needs_threads(part) or part.thread in visit.variables(part.body) for part in parts)


def source_lines(kernel: Kernel) -> int:
    """Those that are not blank, of the top-level functions that the kernel's statements came from."""
    locs = {kernel.program.loc, *(stmt.loc for part in kernel.program.kernels for stmt in visit.walk(part.body))}
    places = set()
    for loc in locs:
        while loc:
            places.add((loc.file, loc.line))
            loc = loc.caller
    total = 0
    for file in {file for file, _ in places}:
        lines = linecache.getlines(file)
        for node in ast.parse("".join(lines)).body:
            span = range(min(x.lineno for x in (node, *getattr(node, "decorator_list", ()))), node.end_lineno + 1)
            total += count("".join(lines[n - 1] for n in span)) if any((file, n) in places for n in span) else 0
    return total


def count(text: str) -> int:
    return sum(bool(line.strip()) for line in text.splitlines())


def measured(kernel: Kernel, text: str) -> dict[str, int]:
    helpers = (x for x in ast.parse(text).body if getattr(x, "name", "").startswith("_") and not x.decorator_list)
    shared = sum(count(ast.get_source_segment(text, helper)) for helper in helpers)
    return {"source": source_lines(kernel), "module": count(text), "helpers": shared}


def _compile(function: JitFunction, plain: Any, /, args: Any, kwargs: Any) -> Any:
    kernel, watch = plain(function, args, kwargs)
    front = function._front
    given, named = front.given(args, kwargs)
    values = function._fixed(given) | named
    if front.is_eager:
        template = function._template(given)
        values |= zip(template.places, template.sizes([given.get(x) for x in front.run_time], named), strict=True)
    kinds = {parameter.kind for parameter in function.signature.parameters.values()}
    if kinds <= {inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY}:
        _origins.setdefault(kernel, Recipe(function.func.__name__, function, values))
    return kernel, watch


def _call(kernel: Kernel, plain: Any, folder: Path, stage: str, /, *args: Any, **named: Any) -> Any:
    place = kernel.program.loc and (kernel.program.loc.file, kernel.program.loc.line)
    if place not in _launchers and is_tile_program(kernel):
        _launchers[place] = kernel, None
        recipe = _origins.get(kernel) or Recipe(kernel.program.name, kernel)
        with mock.patch("tl2triton.runtime.kernel.OBSERVERS", []):
            builds = Builds(recipe, print)
            if builds.kernels[0][1].fingerprint != kernel.fingerprint:
                builds = Builds(Recipe(recipe.name, kernel), print)
            text = translate_builds([builds], PORTABLE, print, fit=stage == "run")
        stem = folder / f"{os.path.relpath(place[0]).replace(os.sep, '-').removesuffix('.py').lstrip('.-')}-{place[1]}"
        Path(f"{stem}.py").write_text(text)
        Path(f"{stem}.json").write_text(json.dumps(measured(kernel, text)))
        _launchers[place] = kernel, load_module(text)[recipe.name]
    owner, launcher = _launchers.get(place, (None, None))
    if owner is kernel and launcher and stage == "run":
        return launcher(*kernel.positional(args, named))
    if owner is kernel and launcher:
        _only_compile(launcher, kernel.positional(args, named))
    return plain(kernel, *args, **named)


def _only_compile(launcher: Any, args: Any) -> None:
    """Runs a launcher as far as Triton's compiler, for sm_90."""
    gpu = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(gpu)
    before = triton.JITFunction.run
    triton.JITFunction.run = lambda function, *given, warmup, **named: _RUN(function, *given, warmup=True, **named)
    try:
        launcher(*args)
    finally:
        triton.JITFunction.run = before


def watch(folder: Path, stage: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    JitFunction._compile = partialmethod(_compile, JitFunction._compile)
    Kernel.__call__ = partialmethod(_call, Kernel.__call__, folder, stage)


def summary(folder: Path) -> str:
    rows = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    lines = [f"| {len(rows)} modules, over their sources' lines | Least | Quartile | Median | Quartile | Most |"]
    lines.append("|---|--:|--:|--:|--:|--:|")
    for label, left_out in (("The whole module", 0), ("Without the launcher's helpers", 1)):
        ratios = torch.tensor([(row["module"] - left_out * row["helpers"]) / row["source"] for row in rows] or [0.0])
        spread = ratios.quantile(torch.linspace(0, 1, 5)).tolist()
        lines.append(f"| {label} | {' | '.join(f'{ratio:.2f}×' for ratio in spread)} |")
    return "\n".join(lines)
