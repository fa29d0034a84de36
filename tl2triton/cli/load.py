"""Finds the kernels of a user's module, and what the command line gives each to be built with."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from tl2triton import syntax
from tl2triton.autotuner.decorator import TunedFunction
from tl2triton.cli.errors import UsageError, users_code
from tl2triton.cli.modules import module_at, split_source
from tl2triton.cli.values import as_python_reads, parse_config, parse_definitions, value_of
from tl2triton.export.configurations import Builds
from tl2triton.export.recipe import PASS_CONFIGS, NoKernelError, Recipe
from tl2triton.frontend import PrimFunc
from tl2triton.frontend.functions import Variable, prim_func
from tl2triton.frontend.source import signature_of
from tl2triton.runtime import jit
from tl2triton.runtime.kernel import Kernel


@contextlib.contextmanager
def loaded(
    source: str,
    definitions: Sequence[str],
    configs: Sequence[str] = (),
    dynamic: Sequence[str] = (),
    tuned: bool = False,
) -> Iterator[tuple[ModuleType, list[Builds]]]:
    """The module of `FILE[:NAME]`, and the kernels meant. Inside, what the user's code prints goes to standard error.

    With `tuned`, a function under `autotune` is built in each configuration that it would try.
    """
    (path, name), texts = split_source(source), parse_definitions(definitions)
    sets, sizes = list(map(parse_config, configs)), list(dict.fromkeys(map(as_python_reads, dynamic)))
    for clash in sorted({key for one in sets for key in one}.intersection(sizes)):
        raise UsageError(f"{clash} is in both --dynamic and --config; choose one")
    with contextlib.redirect_stdout(sys.stderr), _same_folder_after():
        module = module_at(path)
        chosen = _chosen(module, path, name)
        with users_code(str(module.__file__)):
            recipes = [_recipe(key, value, module, texts, sets, sizes, tuned) for key, value in chosen.items()]
            _check_values(recipes, dict.fromkeys([*texts, *(key for one in sets for key in one), *sizes]))
            try:
                builds = [Builds(recipe, print) for recipe in recipes]
            except NoKernelError as error:
                raise UsageError(str(error)) from error
        yield module, builds


def load_configurations(source: str, definitions: Sequence[str], tuned: bool = True) -> dict[str, list[Kernel]]:
    with loaded(source, definitions, tuned=tuned) as (_, builds):
        return {one.recipe.name: [kernel for _, kernel in one.kernels] for one in builds}


def load_kernels(source: str, definitions: Sequence[str]) -> dict[str, Kernel]:
    """The kernels that `FILE[:NAME]` means, by name."""
    return {name: kernels[0] for name, kernels in load_configurations(source, definitions, tuned=False).items()}


@contextlib.contextmanager
def _same_folder_after() -> Iterator[None]:
    """The command line's paths keep their meaning, though the user's code may change the working folder."""
    folder = os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)


def _chosen(module: ModuleType, path: Path, name: str | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    compiled = [value.prim_func for value in vars(module).values() if isinstance(value, Kernel)]
    for key, value in vars(module).items():
        if _is_kernel(value, str(module.__file__)) and not any(
            value is other for other in (*compiled, *found.values())
        ):
            found[key] = value
    if name is None and found:
        return found
    if name is None:
        raise UsageError(f"found no kernel in {path}; name a function that returns one, as {path}:NAME")
    value = vars(module).get(name)
    if not isinstance(_unwrapped(value), FunctionType | Kernel | PrimFunc):
        raise UsageError(f"{path} has no kernel named {name}" + (f"; it has {', '.join(found)}" if found else ""))
    return {name: value}


def _is_kernel(value: Any, file: str) -> bool:
    """Whether a value is a kernel, or something written in `file` that makes one."""
    if isinstance(value, Kernel):
        return True
    if isinstance(value, PrimFunc):
        return value.program.loc is not None and value.program.loc.file == file
    function = _unwrapped(value)
    if not isinstance(function, FunctionType) or function.__code__.co_filename != file:
        return False
    return isinstance(_buildable(value), jit.JitFunction) or _returns_program(function)


def _unwrapped(value: Any) -> Any:
    """The function under a value's decorators. A proxy may answer for `__wrapped__` in any way, so it is not asked."""
    inner = inspect.getattr_static(value, "__wrapped__", None)
    return value if inner is None else _unwrapped(inner)


def _returns_program(function: FunctionType) -> bool:
    """Whether a plain function returns one that it defines under `T.prim_func`."""
    try:
        nodes = list(ast.walk(syntax.parse(inspect.getsource(function))))
    except (OSError, SyntaxError):
        return False

    def resolved(node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(resolved(node.value), node.attr, None)
        return resolved(node.func) if isinstance(node, ast.Call) else function.__globals__.get(getattr(node, "id", ""))

    definitions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    programs = {node.name for node in definitions if any(resolved(item) is prim_func for item in node.decorator_list)}
    results = (node.value for node in nodes if isinstance(node, ast.Return) and node.value)
    return any(isinstance(node, ast.Name) and node.id in programs for result in results for node in ast.walk(result))


def _buildable(value: Any) -> Any:
    """The decorated function under wrappers such as `autotune`, which would need a GPU."""
    inner = inspect.unwrap(value, stop=lambda wrapper: isinstance(wrapper, jit.JitFunction))
    return inner if isinstance(inner, jit.JitFunction) else value


def _recipe(
    name: str,
    value: Any,
    module: ModuleType,
    texts: Mapping[str, str],
    sets: Sequence[Mapping[str, str]],
    sizes: Sequence[str],
    tuned: bool,
) -> Recipe:
    item = _buildable(value)
    if isinstance(item, Kernel | PrimFunc):
        return Recipe(name, item)
    parameters, strings = signature_of(inspect.unwrap(item)).parameters, _strings(str(module.__file__))
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def read(given: Mapping[str, str], consts: Sequence[str] = (), flag: str = "-D") -> dict[str, Any]:
        taken = (key for key in given if takes_any or key in parameters or key in consts)
        kinds = {key: parameters.get(key) or inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in taken}
        return {key: value_of(given[key], kind, vars(module), strings, flag) for key, kind in kinds.items()}

    configs = [read(one, flag="--config") for one in sets]
    known = {size: Variable(size) for size in sizes if size in parameters} | read(texts)
    own = [_own_configs(name, value, known | config) if tuned else [] for config in configs or [{}]]
    first = {**next(iter(configs), {}), **next(iter(own[0]), {})}
    consts = [] if takes_any else _unknown(item, known | first)
    pairs = zip([read(one, consts, "--config") for one in sets] or [{}], own, strict=True)
    configs = [config | more for config, listed in pairs for more in listed or [{}]]
    tunable = dict.fromkeys(key for listed in own for more in listed for key in more if key != PASS_CONFIGS)
    dynamic = [size for size in sizes if takes_any or size in parameters or size in consts]
    return Recipe(name, item, read(texts, consts), configs, dynamic, list(tunable))


def _own_configs(name: str, function: Any, values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those that a call with these values would try. A function that lists them may need a GPU."""
    try:
        choices = function.choices(**values) if isinstance(function, TunedFunction) else []
    except Exception as error:
        print(f"{name} gets its defaults, since listing its configurations raised {type(error).__name__}: {error}")
        return []
    return [
        config if configured is function.jit_impl else {**config, PASS_CONFIGS: configured.pass_configs}
        for configured, config in choices
    ]


def _strings(file: str) -> set[str]:
    nodes = ast.walk(syntax.parse("".join(linecache.getlines(file))))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _unknown(item: Any, values: Mapping[str, Any]) -> list[str]:
    """The arguments and `T.const` sizes that have no value. A factory's own errors are left for its build."""
    if isinstance(item, jit.JitFunction):
        with contextlib.suppress(Exception):
            return item.missing(**{name: value for name, value in values.items() if name != PASS_CONFIGS})
        return []
    parameters = () if isinstance(item, Kernel | PrimFunc) else signature_of(item).parameters.values()
    named = (x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD) and x.default is x.empty)
    return [parameter.name for parameter in named if parameter.name not in values]


def _missing(recipe: Recipe) -> list[str]:
    known = {**recipe.values, **{size: Variable(size) for size in recipe.dynamic}}
    distinct = {frozenset(config): config for config in reversed(recipe.configs)}.values()
    return list(dict.fromkeys(name for config in distinct for name in _unknown(recipe.item, {**known, **config})))


def _check_values(recipes: Sequence[Recipe], given: Iterable[str]) -> None:
    problems = [
        f"{recipe.name} needs {' '.join(f'-D {value}=...' for value in missing)}"
        for recipe in recipes
        if (missing := _missing(recipe))
    ]
    taken = {name for recipe in recipes for part in (recipe.values, recipe.dynamic, *recipe.configs) for name in part}
    unused = [name for name in given if name not in taken]
    if unused and not problems:
        problems.append(f"{' or '.join(recipe.name for recipe in recipes)} takes no value named {', '.join(unused)}")
    if problems:
        raise UsageError("\n  ".join(problems + ["FILE:NAME picks one kernel"] * (len(recipes) > 1 and not unused)))
