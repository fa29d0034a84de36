"""The import hook that serves the modules listed in `tree`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from tl2triton.compat import tree
from tl2triton.compat.internals import placeholder

_MISSING = object()


def _sources(module: str) -> Iterator[tuple[str, dict[str, str] | None]]:
    """Where a module's names come from: a real module, and its names by alias (None for all of them)."""
    for source in tree.MODULES.get(module, ()):
        path, _, names = source.partition(":")
        aliases = {name.partition("=")[0]: name.rpartition("=")[2] for name in names.split()}
        yield f"tl2triton.{path}", aliases or None


def _public(module: ModuleType) -> list[str]:
    return list(getattr(module, "__all__", None) or (name for name in vars(module) if not name.startswith("_")))


def _export(module: str, name: str) -> Any:
    for path, aliases in _sources(module):
        if aliases is None:
            value = getattr(importlib.import_module(path), name, _MISSING)
            if value is not _MISSING and not isinstance(value, ModuleType):
                return value
        elif name in aliases:
            return getattr(importlib.import_module(path), aliases[name])
    return _MISSING


def _is_under(module: str, roots: Iterable[str]) -> bool:
    return any(module == root or module.startswith(f"{root}.") for root in roots)


def _is_internal(module: str) -> bool:
    return _is_under(module, tree.INTERNALS)


class _Module(ModuleType):
    """A module whose names are looked up on first use, so that importing it loads nothing else."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return self._exports()
        value = _MISSING
        if name in ("__version__", "__freeze__") or not (name.startswith("__") and name.endswith("__")):
            value = self._find(name)
        if value is _MISSING:
            raise AttributeError(f"module {self.__name__!r} (provided by tl2triton) has no attribute {name!r}")
        vars(self)[name] = value
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing `language.copy` binds the submodule on its parent, which must not replace the function `T.copy`.
        submodule = isinstance(value, _Module) and value.__name__ == f"{self.__name__}.{name}"
        if not submodule or _export(self.__name__, name) is _MISSING:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._exports()})

    def _find(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if (value := _export(self.__name__, name)) is not _MISSING:
            return value
        if path in tree.PACKAGES or path in tree.ALIASES:
            return importlib.import_module(tree.ALIASES.get(path, path))
        if _is_under(self.__name__, tree.SEE_THE_LANGUAGE) and (value := _export(tree.T, name)) is not _MISSING:
            return value
        return placeholder(path) if _is_internal(path) else _MISSING

    def _exports(self) -> list[str]:
        names = (aliases or _public(importlib.import_module(path)) for path, aliases in _sources(self.__name__))
        return [name for group in names for name in group if _export(self.__name__, name) is not _MISSING]


class _Finder:
    """Finds and loads the modules of `tilelang` and `tvm`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if script := tree.SCRIPTS.get(name):
            return importlib.util.spec_from_file_location(name, Path(tree.__file__).with_name(script))
        if name in tree.PACKAGES or _is_internal(name):
            return ModuleSpec(name, self, origin=tree.__file__, is_package=True)  # type: ignore[arg-type]
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Answers `importlib.metadata.version("tilelang")`, but adds nothing to a list of what is installed."""
        if getattr(context, "name", None) != "tilelang":
            return
        from importlib.metadata import Distribution

        class Release(Distribution):
            def read_text(self, filename: str) -> str | None:
                return f"Name: tilelang\nVersion: {tree.VERSION}\n" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return Path(tree.__file__).parent / path

        yield Release()

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = tree.__file__


_FINDER = _Finder()


def install() -> None:
    """Makes `import tilelang`, and the few `tvm` names that kernels use, resolve to tl2triton in this process."""
    loaded = sys.modules.get("tilelang")
    if loaded is not None and not isinstance(loaded, _Module):
        raise RuntimeError("another tilelang is already imported; call tl2triton.install() before `import tilelang`")
    if os.environ.get("TILELANG_DISABLE_CACHE", "").lower() in ("1", "true", "yes", "on"):
        os.environ["TL2TRITON_DISABLE_CACHE"] = "1"
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def uninstall() -> None:
    """Undoes `install()` for later imports."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    for name, module in list(sys.modules.items()):
        if isinstance(module, _Module):
            del sys.modules[name]
