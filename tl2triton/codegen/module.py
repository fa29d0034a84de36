"""One variant's module: imports, helpers, kernels and their launcher. It needs only torch and triton."""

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
    """One program of a module."""

    name: str
    usual: Specialization
    out_idx: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class Module:
    source: str
    functions: Mapping[LoweredKernel, str]
    """The name of each kernel's `@triton.jit` function."""
    launchers: tuple[str, ...]
    """The name of each entry's launcher."""
    origins: Mapping[int, Location]
    """By line number, the source line that each line of a kernel came from."""


class Preamble:
    """What a module's launchers use beside their kernels. A helper is a function, a class or a statement's text."""

    def __init__(self, names: Names, helpers: Mapping[str, Any]) -> None:
        self._helpers, self._used = helpers, set[str]()
        self._names = {name: names.fresh(name) for name in _HOMES} | {x: names.fresh(f"_{x}") for x in helpers}

    def name(self, helper: str) -> str:
        return self._names[helper]

    def helper(self, name: str) -> str:
        """Its name in the module, which will hold it."""
        self._used.add(name)
        return self._names[name]

    def imports(self, device: DeviceCode) -> list[ast.stmt]:
        imports = [*syntax.parse("import torch").body, *device.imports()]
        for name in (name for name in _HOMES if name in self._used):
            alias = self._names[name]
            imported = ast.alias(_DESCRIPTOR, None if alias == _DESCRIPTOR else alias)
            imports.append(ast.ImportFrom(_HOMES[name], [imported], 0))
        return sorted(imports, key=lambda node: getattr(node, "module", ""))

    def copies(self) -> list[ast.stmt]:
        return [_copy(x, helper, self._names[x]) for x, helper in self._helpers.items() if x in self._used]


def generate(entries: Sequence[Entry]) -> Module:
    names = Names()
    launchers = tuple(names.fresh(entry.name, public=True) for entry in entries)
    preamble, device = Preamble(names, HELPERS), DeviceCode(names)
    functions: dict[LoweredKernel, str] = {}
    body: list[ast.stmt] = []
    for entry, name in zip(entries, launchers, strict=True):
        for kernel in entry.usual.program.kernels:
            body.append(definition := device.kernel(kernel, names.fresh(f"{name}_kernel", jit=True)))
            functions[kernel] = definition.name
        program = entry.usual.program.source
        with located(program.loc):
            call = Call(program, entry.out_idx, names.scope(), preamble.helper)
            body += syntax.parse(launcher(name, call, entry.usual, functions)).body
    header = ast.Expr(ast.Constant("Translated from TileLang by tl2triton."))
    parts = [header, *preamble.imports(device), *device.definitions, *body, *preamble.copies()]
    source, origins = to_mapped_source(parts)
    return Module(source, functions, launchers, origins)


@functools.cache
def _copy(own_name: str, helper: Any, name: str) -> Any:
    text = helper if isinstance(helper, str) else inspect.getsource(helper)
    return verbatim(text.replace(f" {own_name}", f" {name}", 1).lstrip())
