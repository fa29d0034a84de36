"""Runs a user's file, finds its kernels, and builds them with the values given by `-D`."""

from __future__ import annotations

import ast
import contextlib
import inspect
import io
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import decode_source
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from tl2triton import syntax
from tl2triton.autotuner.decorator import TunedFunction
from tl2triton.cli.errors import UsageError, users_code
from tl2triton.cli.values import as_python_reads, parse_definitions, value_of
from tl2triton.compat import install
from tl2triton.frontend import PrimFunc
from tl2triton.frontend.functions import prim_func
from tl2triton.frontend.source import signature_of
from tl2triton.runtime import jit
from tl2triton.runtime.kernel import Kernel

_RUNS_ON_IMPORT = (
    'the file is run to find its kernels; keep other work under `if __name__ == "__main__":`, '
    "or use `tl2triton run --cpu --emit DIR`"
)


def split_source(source: str) -> tuple[Path, str | None]:
    file, colon, name = source.rpartition(":")
    if not colon or not name.isidentifier() or Path(source).exists():
        return Path(source), None
    return Path(file), as_python_reads(name)


def load_kernels(source: str, definitions: Sequence[str]) -> dict[str, Kernel]:
    """The kernels that `FILE[:NAME]` means, by name. What the file prints goes to standard error."""
    (path, name), texts = split_source(source), parse_definitions(definitions)
    with contextlib.redirect_stdout(sys.stderr), _same_folder_after():
        module = _run_file(path)
        found = {key: _buildable(value) for key, value in _chosen(module, path, name).items()}
        with users_code(str(path)):
            taken = {key: _takes(item, texts, module) for key, item in found.items()}
            _check_values(found, taken, texts)
            return {key: _build(key, item, taken[key]) for key, item in found.items()}


def load_configurations(source: str, definitions: Sequence[str]) -> dict[str, list[Kernel]]:
    """As `load_kernels`, but a function under `autotune` has a kernel for each configuration that it would try."""
    (path, name), texts = split_source(source), parse_definitions(definitions)
    with contextlib.redirect_stdout(sys.stderr), _same_folder_after():
        module = _run_file(path)
        chosen = _chosen(module, path, name)
        found = {key: _buildable(value) for key, value in chosen.items()}
        with users_code(str(path)):
            tuned = {key: value for key, value in chosen.items() if isinstance(value, TunedFunction)}
            choices = {key: value.choices(**_takes(found[key], texts, module)) for key, value in tuned.items()}
            first = {key: choices[key][0][1] if choices.get(key) else {} for key in found}
            taken = {key: _takes(item, texts, module, first[key]) for key, item in found.items()}
            _check_values(found, {key: first[key] | taken[key] for key in found}, texts)
            return {key: _build_each(key, choices.get(key) or [(found[key], {})], taken[key]) for key in found}


def _build_each(name: str, choices: Sequence[tuple[Any, dict[str, Any]]], values: dict[str, Any]) -> list[Kernel]:
    """Like the tuner, it skips a configuration that the function refuses."""
    kernels = []
    for number, (item, config) in enumerate(choices, 1):
        try:
            kernels.append(_build(name, item, config | values))
        except Exception as error:
            if number == len(choices) and not kernels:
                raise
            print(f"{name} skips {config}: {type(error).__name__}: {error}")
    return kernels


@contextlib.contextmanager
def _same_folder_after() -> Iterator[None]:
    """The command line's paths keep their meaning, though the user's code may change the working folder."""
    folder = os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)


def _run_file(path: Path) -> ModuleType:
    """Runs the file as an import would, with its folder, or its package's, on the path."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    root, packages = path.resolve().parent, list[str]()
    sys.path.insert(0, str(root))
    while (root / "__init__.py").exists() and root != root.parent:
        root, packages = root.parent, [root.name, *packages]
    sys.path.insert(1, str(root))
    name = ".".join([*packages, path.stem])
    module = ModuleType(f"_{name}_" if name in sys.modules else name)
    module.__file__, module.__package__ = str(path), ".".join(packages)
    sys.modules[module.__name__], sys.argv = module, [str(path)]
    install()
    with users_code(str(path)):
        code = compile(data, str(path), "exec", dont_inherit=True)
        # Kernels are built from their text, and a pipe cannot be read twice.
        linecache.cache[str(path)] = len(data), None, io.StringIO(decode_source(data)).readlines(), str(path)
    with users_code(str(path), _RUNS_ON_IMPORT):
        exec(code, vars(module))
    return module


def _chosen(module: ModuleType, path: Path, name: str | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    compiled = [value.prim_func for value in vars(module).values() if isinstance(value, Kernel)]
    for key, value in vars(module).items():
        if _is_kernel(value, str(path)) and not any(value is other for other in (*compiled, *found.values())):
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


def _takes(item: Any, texts: Mapping[str, str], module: ModuleType, config: Any = ()) -> dict[str, Any]:
    """Those of the values that are meant for an item, which also gets those of `config`."""
    if isinstance(item, Kernel | PrimFunc):
        return {}
    parameters, strings = signature_of(inspect.unwrap(item)).parameters, _strings(str(module.__file__))

    def read(name: str) -> Any:
        parameter = parameters.get(name) or inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        return value_of(texts[name], parameter, vars(module), strings)

    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    own = {name: read(name) for name in texts if takes_any or name in parameters}
    sizes = item.missing(**dict(config) | own) if isinstance(item, jit.JitFunction) and not takes_any else ()
    return own | {name: read(name) for name in texts if name in sizes}


def _strings(file: str) -> set[str]:
    nodes = ast.walk(syntax.parse("".join(linecache.getlines(file))))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _missing(item: Any, values: Mapping[str, Any]) -> list[str]:
    if isinstance(item, jit.JitFunction):
        return item.missing(**values)
    parameters = () if isinstance(item, Kernel | PrimFunc) else signature_of(item).parameters.values()
    named = (
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    )
    return [
        parameter.name for parameter in named if parameter.default is parameter.empty and parameter.name not in values
    ]


def _check_values(found: Mapping[str, Any], taken: Mapping[str, Mapping[str, Any]], given: Iterable[str]) -> None:
    problems = [
        f"{name} needs {' '.join(f'-D {value}=...' for value in missing)}"
        for name, item in found.items()
        if (missing := _missing(item, taken[name]))
    ]
    unused = [name for name in given if not any(name in own for own in taken.values())]
    if unused and not problems:
        problems.append(f"{' or '.join(found)} takes no value named {', '.join(unused)}")
    if problems:
        raise UsageError("\n  ".join(problems + ["FILE:NAME picks one kernel"] * (len(found) > 1 and not unused)))


def _build(name: str, item: Any, values: Mapping[str, Any]) -> Kernel:
    if not isinstance(item, Kernel | PrimFunc):
        item = (item.compile if isinstance(item, jit.JitFunction) else item)(**values)
    if isinstance(item, jit.JitFunction | PrimFunc):
        item = item.compile() if isinstance(item, jit.JitFunction) else jit.compile(item)
    if not isinstance(item, Kernel):
        raise UsageError(f"{name} returned {type(item).__name__}, not a kernel or a T.prim_func")
    return item
