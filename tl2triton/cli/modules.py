"""Runs the module that a command names, by its file or its dotted name."""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.util
import io
import linecache
import os
import sys
from pathlib import Path
from types import ModuleType

from tl2triton import syntax
from tl2triton.cli.errors import UsageError, users_code
from tl2triton.cli.values import as_python_reads
from tl2triton.compat import install

_RUNS_ON_IMPORT = (
    'the file is run to find its kernels; keep other work under `if __name__ == "__main__":`, '
    "or use `tl2triton run --cpu --emit DIR`"
)


def split_source(source: str) -> tuple[Path, str | None]:
    file, colon, name = source.rpartition(":")
    if not colon or not name.isidentifier() or Path(source).exists():
        return Path(source), None
    return Path(file), as_python_reads(name)


def module_at(path: Path) -> ModuleType:
    """A path that is no file may be a dotted name, which is found as `python -m` finds it."""
    install()
    parts, before = str(path).split("."), set(sys.modules)
    if not (os.path.lexists(path) and not path.is_dir()) and parts[-1] != "py" and all(map(str.isidentifier, parts)):
        path, parts = _find(as_python_reads(str(path))), as_python_reads(str(path)).split(".")
        return _run(path, _read(path), [*parts, "__init__"] if path.name == "__init__.py" else parts, before)
    data = _read(path)
    with users_code(str(path)):
        nodes = ast.walk(syntax.retried(lambda: ast.parse(data, str(path))))
    depth = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    root, packages = path.resolve().parent, list[str]()
    while ((root / "__init__.py").exists() or len(packages) < depth) and root != root.parent:
        root, packages = root.parent, [root.name, *packages]
    sys.path.insert(0, str(root))
    if packages:
        # The file may not need its package. If it does, its own import shows what went wrong.
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(".".join(packages))
        sys.path.insert(0, str(path.resolve().parent))
    return _run(path, data, [*packages, path.stem], before)


def _find(name: str) -> Path:
    sys.path.insert(0, os.getcwd())
    with users_code(name, _RUNS_ON_IMPORT):
        try:
            spec = importlib.util.find_spec(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            spec = None
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise UsageError(f"cannot read {name}: it is neither a file nor a module with Python source")
    return Path(str(spec.origin))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def _run(path: Path, data: bytes, parts: list[str], before: set[str]) -> ModuleType:
    """As an import would, unless the module's package has just imported it. `before` were imported earlier."""
    name = ".".join(parts).removesuffix(".__init__")
    file = getattr(sys.modules.get(name), "__file__", None)
    if name not in before and file and os.path.samefile(file, path):
        return sys.modules[name]
    module = ModuleType(f"_{name}_" if name in sys.modules else name)
    module.__file__, module.__package__ = str(path), ".".join(parts[:-1])
    if parts[-1] == "__init__":
        module.__path__ = [str(path.parent)]
    sys.modules[module.__name__], sys.argv = module, [str(path)]
    with users_code(str(path)):
        code = compile(data, str(path), "exec", dont_inherit=True)
        # Kernels are built from their text, and a pipe cannot be read twice.
        lines = io.StringIO(importlib.util.decode_source(data)).readlines()
        linecache.cache[str(path)] = len(data), None, lines, str(path)
    with users_code(str(path), _RUNS_ON_IMPORT):
        exec(code, vars(module))
    return module
