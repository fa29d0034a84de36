"""A whole Triton module: imports, helpers, kernels and their launchers. It needs only torch and triton."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tl2triton import syntax
from tl2triton.codegen.function import DeviceCode
from tl2triton.codegen.launcher import helpers as launcher_helpers
from tl2triton.codegen.launcher.call import Call
from tl2triton.codegen.launcher.function import Specialization, launcher
from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import to_mapped_source, verbatim
from tl2triton.errors import Location, located
from tl2triton.lir.nodes import LoweredKernel

HELPERS = {name: value for name, value in vars(launcher_helpers).items() if callable(value)}
_DESCRIPTOR = "TensorDescriptor"
_HOMES = {_DESCRIPTOR: "triton.tools.tensor_descriptor", "GluonDescriptor": "triton.experimental.gluon.nvidia.hopper"}


@dataclass(frozen=True, eq=False)
class Entry:
    """One program of a module. `general` serves the calls for which the facts of `usual` do not hold."""

    name: str
    usual: Specialization
    out_idx: Sequence[int] = ()
    general: Specialization | None = None


@dataclass(frozen=True, eq=False)
class Module:
    source: str
    functions: Mapping[LoweredKernel, str]
    """The name of each kernel's `@triton.jit` function."""
    launchers: tuple[str, ...]
    """The name of each entry's launcher."""
    origins: Mapping[int, Location]
    """By line number, the source line that each line of a kernel came from."""


def generate(entries: Sequence[Entry]) -> Module:
    names = Names()
    launchers = tuple(names.fresh(entry.name, public=True) for entry in entries)
    helper_names = {name: names.fresh(name) for name in _HOMES} | {name: names.fresh(f"_{name}") for name in HELPERS}
    used: set[str] = set()

    def helper(name: str) -> str:
        used.add(name)
        return helper_names[name]

    device = DeviceCode(names)
    functions: dict[LoweredKernel, str] = {}
    body: list[ast.stmt] = []
    for entry, name in zip(entries, launchers, strict=True):
        for specialization, suffix in ((entry.usual, "kernel"), (entry.general, "general_kernel")):
            for kernel in specialization.program.kernels if specialization else ():
                body.append(definition := device.kernel(kernel, names.fresh(f"{name}_{suffix}", jit=True)))
                functions[kernel] = definition.name
        program = entry.usual.program.source
        with located(program.loc):
            call = Call(program, entry.out_idx, names.scope(), helper)
            body += syntax.parse(launcher(name, call, entry.usual, entry.general, functions)).body

    imports = [*syntax.parse("import torch").body, *device.imports()]
    for name in (name for name in _HOMES if name in used):
        alias = helper_names[name]
        imported = ast.alias(_DESCRIPTOR, None if alias == _DESCRIPTOR else alias)
        imports.append(ast.ImportFrom(_HOMES[name], [imported], 0))
    imports.sort(key=lambda node: getattr(node, "module", ""))
    helpers = [_copy(name, helper_names[name]) for name in HELPERS if name in used]
    header = ast.Expr(ast.Constant("Translated from TileLang by tl2triton."))
    source, origins = to_mapped_source([header, *imports, *device.definitions, *body, *helpers])
    return Module(source, functions, launchers, origins)


@functools.cache
def _copy(helper: str, name: str) -> Any:
    return verbatim(inspect.getsource(HELPERS[helper]).replace(f" {helper}", f" {name}", 1))
