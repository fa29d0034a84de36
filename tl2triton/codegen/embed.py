"""Carries Triton functions, and all that they use, into a generated module."""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import re
import sys
import textwrap
from types import ModuleType
from typing import Any

import triton.language as tl

from tl2triton import syntax
from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import verbatim
from tl2triton.errors import UnsupportedError

_IMPORTS = {
    "triton": "import triton",
    "tl": "import triton.language as tl",
    "gluon": "from triton.experimental import gluon",
    "gl": "from triton.experimental.gluon import language as gl",
    "libdevice": "from triton.language.extra import libdevice",
}
_ALIASES = {
    "triton": "triton",
    "triton.language": "tl",
    **{f"triton.language.extra{vendor}.libdevice": "libdevice" for vendor in ("", ".cuda", ".hip")},
}


class Carrier:
    """The imports and definitions that a module's kernels need."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.definitions: list[ast.stmt] = []
        self._imports: set[str] = set()
        self._known: dict[tuple[int, str], tuple[Any, str]] = {}

    def imports(self) -> list[ast.stmt]:
        ordered = sorted(self._imports, key=lambda line: (line.startswith("from"), line))
        return syntax.parse("\n".join(ordered)).body

    def module(self, alias: str) -> str:
        """Notes that one of the modules in `_IMPORTS` is used."""
        self._imports.add(_IMPORTS[alias])
        return alias

    def refer(self, value: Any, hint: str = "value") -> str:
        """The expression that stands for a function, module or constant in the generated module."""
        key = (id(value), hint if isinstance(value, tl.constexpr) else "")
        if key not in self._known:
            text = self._library(value)
            if text is None and is_jit(value):
                self._known[key] = (value, self.names.fresh(value.fn.__name__, jit=True))
                self._define_function(value, self._known[key][1])
            else:
                self._known[key] = (value, text or self._define_constant(value, hint))
        return self._known[key][1]

    def _library(self, value: Any) -> str | None:
        """A way to reach something that Triton or Python itself provides."""
        if isinstance(value, ModuleType):
            return self._import(value.__name__)
        if isinstance(value, tl.dtype):
            name = next((name for name, known in vars(tl).items() if known is value), None)
            return name and f"{self.module('tl')}.{name}"
        function = value.fn if is_jit(value) else value
        name, home = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
        if home.split(".")[0] != "triton":
            return None
        for module in (home, "triton.language") if home in _ALIASES else ("triton.language", home):
            if getattr(sys.modules[module], name, None) is value:
                return f"{self._import(module)}.{name}"
        return None

    def _import(self, module: str) -> str | None:
        if module in _ALIASES:
            return self.module(_ALIASES[module])
        if module.split(".")[0] not in ("triton", *sys.stdlib_module_names):
            return None
        key = (0, module)
        if key not in self._known:
            alias = self.names.fresh(module.rpartition(".")[2], jit=True)
            self._imports.add(f"import {module}" if alias == module else f"import {module} as {alias}")
            self._known[key] = (None, alias)
        return self._known[key][1]

    def _define_constant(self, value: Any, hint: str) -> str:
        if not isinstance(value, tl.constexpr):
            raise UnsupportedError(
                f"a Triton function uses `{hint}`, a {type(value).__name__}, which cannot be written into the module",
                hint="use @triton.jit functions, and globals made with tl.constexpr(...)",
            )
        text = self._constant(value, hint)
        name = self.names.fresh(hint, jit=True)
        self.definitions.append(verbatim(f"{name} = {self.module('tl')}.constexpr({text})"))
        return name

    def _constant(self, value: Any, hint: str) -> str:
        if isinstance(value, tl.constexpr):
            return self._constant(value.value, hint)
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if type(value) in (tuple, list):
            return f"({''.join(f'{self._constant(item, hint)}, ' for item in value)})"
        return self.refer(value, hint)

    def _define_function(self, function: Any, name: str) -> None:
        """Copies the function's text, comments included, with the names that it has in the new module."""
        source = textwrap.dedent(getattr(function, "src", None) or inspect.getsource(function.fn))
        source = source[re.search(r"^def\s", source, re.MULTILINE).start() :]  # type: ignore[union-attr]
        tree = syntax.parse(source)
        lines = source.encode().split(b"\n")
        uses = _global_uses(tree, function.fn)
        own = _local_names(tree)
        edits = [(node, self.refer(value, hint)) for node, hint, value in uses]
        for node, text in sorted(edits, key=lambda edit: (-edit[0].lineno, -edit[0].col_offset)):
            if text.partition(".")[0] in own:
                raise UnsupportedError(
                    f"a variable of the Triton function `{function.fn.__name__}` hides `{text}`", hint="rename it"
                )
            line = lines[node.lineno - 1]
            lines[node.lineno - 1] = line[: node.col_offset] + text.encode() + line[node.end_col_offset :]
        options = "(noinline=True)" if getattr(function, "noinline", False) else ""
        body = b"\n".join(lines).decode()
        text = f"@{self.module('triton')}.jit{options}\ndef {name}{body[body.index('(') :]}"
        self.definitions.append(verbatim(text))


def is_jit(value: Any) -> bool:
    """Whether `value` came from `@triton.jit`, with or without TRITON_INTERPRET."""
    return any(kind.__name__ in ("JITFunction", "InterpretedFunction") for kind in type(value).__mro__)


def _local_names(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _global_uses(tree: ast.AST, function: Any) -> list[tuple[ast.expr, str, Any]]:
    """Each mention of something outside the function. `mine.f` counts as `f` where `mine` is the user's module."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = {**function.__globals__, **{name: cell.cell_contents for name, cell in cells}}
    own = _local_names(tree)
    uses: list[tuple[ast.expr, str, Any]] = []

    def visit(node: ast.AST) -> bool:
        """Returns whether the node is the last entry of `uses`."""
        if isinstance(node, ast.Name) and node.id not in own:
            if node.id in scope:
                uses.append((node, node.id, scope[node.id]))
            elif not hasattr(builtins, node.id):
                raise UnsupportedError(f"the Triton function `{function.__name__}` uses `{node.id}`, which is not set")
            return node.id in scope
        if isinstance(node, ast.Attribute):
            owner = uses[-1][2] if visit(node.value) else None
            if isinstance(owner, ModuleType) and owner.__name__.split(".")[0] != "triton":
                member = getattr(owner, node.attr, None)
                if is_jit(member) or isinstance(member, tl.constexpr | ModuleType):
                    uses[-1] = (node, node.attr, member)
                    return True
            return False
        for child in ast.iter_child_nodes(node):
            visit(child)
        return False

    visit(tree)
    return uses
