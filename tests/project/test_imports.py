"""Imports follow the way through the compiler and never loop back."""

import ast
import functools
import graphlib
import importlib.util
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

BASE = {"errors", "failures", "interning", "limits", "syntax", "version"}
MAY_IMPORT = {
    "errors": set(),
    "moved": set(),
    "interning": set(),
    **dict.fromkeys(("failures", "limits", "syntax", "version"), {"errors"}),
    "hardware": set(),
    "ir": set(),
    "frontend": {"ir"},
    "language": {"ir", "frontend"},
    "reference": {"ir"},
    "lir": {"ir"},
    "passes": {"hardware", "ir"},
    "codegen": {"hardware", "ir", "lir", "passes"},
    "cache": {"hardware", "ir", "codegen"},
    "cuda_c": {"ir", "cache"},
    "backends": {"hardware", "ir", "lir", "passes", "cuda_c"},
    "interpreter": {"hardware", "ir"},
    "toolchain": {"hardware", "cache", "interpreter"},
    "explain": {"hardware", "ir", "lir", "passes", "backends", "codegen", "toolchain"},
    "profiler": {"ir", "frontend"},
    "pytorch": {"ir", "codegen"},
    "runtime": {
        *("hardware", "ir", "frontend", "language", "reference", "lir", "passes", "backends", "codegen"),
        *("cache", "interpreter", "toolchain", "explain", "profiler", "pytorch"),
    },
    "autotuner": {"hardware", "frontend", "cache", "toolchain", "profiler", "pytorch", "runtime"},
    "export": {
        *("hardware", "ir", "frontend", "language", "lir", "passes", "backends", "codegen"),
        *("toolchain", "pytorch", "runtime", "autotuner"),
    },
    "compat": {"hardware", "ir", "frontend", "language", "cuda_c", "cache", "toolchain", "profiler", "runtime"},
    "cli": {
        *("hardware", "frontend", "lir", "passes", "codegen", "cache", "toolchain", "explain", "runtime"),
        *("autotuner", "export", "compat"),
    },
    "__main__": {"cli"},
}
"""In order. Beside these, a package may import the modules of `BASE`."""
DEPENDENCIES = {"tl2triton", "triton", "torch", "astor", "numpy", "ml_dtypes", "tqdm"}
LATER_STDLIB = {"annotationlib"}
OPTIONAL = {"compat": {"pytest", "matplotlib"}, "cuda_c": {"cuda"}}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in sorted((ROOT / "tl2triton").rglob("*.py"))}


@functools.cache
def imports(module):
    """All of them, those in functions and under `TYPE_CHECKING` too."""
    return set(_imports(module))


def _imports(module):
    path = MODULES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{source}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else source


def layer(module):
    return module.partition(".")[2].partition(".")[0]


def imported_by(name):
    return {(module, other) for module in MODULES if layer(module) == name for other in imports(module)}


def test_every_package_has_a_place():
    assert {layer(module) for module in MODULES} - {""} == set(MAY_IMPORT)


@pytest.mark.parametrize("name", sorted(MAY_IMPORT))
def test_a_package_imports_only_those_before_it(name):
    assert MAY_IMPORT[name] <= set(list(MAY_IMPORT)[: list(MAY_IMPORT).index(name)])
    allowed = {name, *MAY_IMPORT[name], *(() if name in BASE else BASE)}
    assert not {pair for pair in imported_by(name) if pair[1] in MODULES and layer(pair[1]) not in allowed}


def test_what_back_ends_share_imports_none_of_them():
    shared = "tl2triton.backends.emit"
    used = {other for module in MODULES if module.startswith(shared) for other in imports(module)}
    assert not {other for other in used if layer(other) == "backends" and not other.startswith(shared)}


def test_the_runtime_reaches_back_ends_through_the_fork():
    assert {other for _, other in imported_by("runtime") if layer(other) == "backends"} == {"tl2triton.backends.select"}


def test_no_modules_import_each_other():
    graph = {module: imports(module) & set(MODULES) - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("name", sorted(MAY_IMPORT))
def test_only_declared_libraries_are_imported(name):
    allowed = {*DEPENDENCIES, *OPTIONAL.get(name, ()), *sys.stdlib_module_names, *LATER_STDLIB}
    assert not {pair for pair in imported_by(name) if pair[1].partition(".")[0] not in allowed}


@pytest.mark.parametrize("name", ["ir", "frontend", "language", "reference", "lir", "passes", "backends"])
def test_the_front_of_the_compiler_knows_nothing_of_triton(name):
    assert not {pair for pair in imported_by(name) if pair[1].partition(".")[0] == "triton"}
