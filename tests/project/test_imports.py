"""Imports follow the way through the compiler and never loop back."""

import ast
import graphlib
import importlib.util
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

BASE = {"errors", "limits", "syntax", "version"}
COMPILER = {"ir", "hardware", "frontend", "language", "reference", "lir", "passes", "backends", "codegen"}
SERVICES = {"cache", "interpreter", "toolchain", "explain", "profiler", "pytorch"}
MAY_IMPORT = {
    **dict.fromkeys(BASE, {"errors"}),
    "moved": set(),
    "ir": BASE,
    "hardware": BASE,
    "frontend": BASE | {"ir"},
    "language": BASE | {"ir", "frontend"},
    "reference": BASE | {"ir"},
    "lir": BASE | {"ir"},
    "passes": BASE | {"ir", "hardware"},
    "backends": BASE | {"ir", "hardware", "lir", "passes"},
    "codegen": BASE | {"ir", "hardware", "lir", "passes"},
    "cache": BASE | {"ir", "hardware", "codegen"},
    "interpreter": BASE | {"ir", "hardware"},
    "toolchain": BASE | {"hardware", "cache", "interpreter"},
    "explain": BASE | COMPILER,
    "profiler": BASE | {"ir", "hardware", "frontend"},
    "pytorch": BASE | COMPILER | {"runtime"},
    "runtime": BASE | COMPILER | SERVICES,
    "autotuner": BASE | COMPILER | SERVICES | {"runtime"},
    "export": BASE | COMPILER | SERVICES | {"runtime"},
    "compat": BASE | COMPILER | SERVICES | {"runtime", "autotuner"},
    "cli": BASE | COMPILER | SERVICES | {"runtime", "autotuner", "export", "compat"},
    "__main__": {"cli"},
}
DEPENDENCIES = {"tl2triton", "triton", "torch", "astor", "numpy", "ml_dtypes", "tqdm"}
OPTIONAL = {"compat": {"pytest"}}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in sorted((ROOT / "tl2triton").rglob("*.py"))}


def run_on_import(node):
    """The nodes outside functions and `if TYPE_CHECKING`."""
    yield node
    for child in ast.iter_child_nodes(node):
        for_types = isinstance(child, ast.If) and ast.unparse(child.test).endswith("TYPE_CHECKING")
        if not for_types and not isinstance(child, ast.FunctionDef):
            yield from run_on_import(child)


def imports(module, walk=ast.walk):
    path = MODULES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in walk(ast.parse(path.read_bytes())):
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
    allowed = {name, *MAY_IMPORT[name]}
    assert not {pair for pair in imported_by(name) if pair[1] in MODULES and layer(pair[1]) not in allowed}


def test_no_modules_import_each_other():
    graph = {module: set(imports(module, run_on_import)) & set(MODULES) - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("name", sorted(MAY_IMPORT))
def test_only_declared_libraries_are_imported(name):
    allowed = {*DEPENDENCIES, *OPTIONAL.get(name, ()), *sys.stdlib_module_names}
    assert not {pair for pair in imported_by(name) if pair[1].partition(".")[0] not in allowed}


@pytest.mark.parametrize("name", ["ir", "frontend", "language", "reference", "lir", "passes", "backends"])
def test_the_front_of_the_compiler_knows_nothing_of_triton(name):
    assert not {pair for pair in imported_by(name) if pair[1].partition(".")[0] == "triton"}
