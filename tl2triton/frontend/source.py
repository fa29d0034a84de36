"""Finds a function's source, and makes the rewritten function from it."""

from __future__ import annotations
import __future__

import ast
import contextlib
import inspect
import linecache
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from tl2triton import syntax
from tl2triton.errors import CompileError, Location, located
from tl2triton.frontend.transformer import Transformer

_POSTPONED = __future__.annotations.compiler_flag


@lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """The functions of a file, by name and first line."""
    found, pending = {}, [syntax.parse(text.removeprefix("\ufeff"))]
    while pending:
        node: Any = pending.pop()
        if isinstance(node, ast.FunctionDef):
            found[node.name, min([node.lineno, *(mark.lineno for mark in node.decorator_list)])] = node
        pending += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]  # type: ignore[misc]
    return found


def _lines(function: FunctionType) -> list[str]:
    filename = function.__code__.co_filename
    linecache.checkcache(filename)
    with contextlib.suppress(OSError):
        return linecache.getlines(filename, function.__globals__) or inspect.findsource(function.__code__)[0]
    return []


def _own_statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr | ast.FunctionDef | ast.ClassDef):
            yield child
            yield from _own_statements(child)


def _enclosing_locals(code: CodeType) -> dict[str, Any]:
    """The variables of the running functions that `code` is nested in; postponed annotations do not capture them."""
    found: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts) and frame.f_locals is not frame.f_globals:
            found, code = {**frame.f_locals, **found}, frame.f_code
        frame = frame.f_back
    return found


@lru_cache(maxsize=1024)
def _rewritten(definition: ast.FunctionDef, filename: str, free: tuple[str, ...]) -> CodeType:
    node = pickle.loads(pickle.dumps(definition))
    parameters = [arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)]
    node.body = Transformer(frozenset(arg.arg for arg in parameters)).block(node.body)
    # The function's own name must not become a variable of the wrapper, or a recursive macro would not find itself.
    node.decorator_list, node.name = [], "__tl_function"
    wrapper: Any = syntax.parse(f"def wrapper({', '.join(free)}): pass")
    wrapper.body[0].body = [node]
    code = compile(wrapper, filename, "exec", flags=_POSTPONED, dont_inherit=True)
    while code.co_name != node.name:
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    return code.replace(co_name=definition.name)


class Source:
    """A user's function, with the variables that were visible where it was defined."""

    def __init__(self, function: Any) -> None:
        self.function = inspect.unwrap(function) if callable(function) else function
        if not isinstance(self.function, FunctionType):
            raise TypeError(f"expected a Python function, got {type(function).__name__}")
        self.code = self.function.__code__
        self._cells = dict(zip(self.code.co_freevars, self.function.__closure__ or (), strict=True))
        self._enclosing = _enclosing_locals(self.code) if self.code.co_flags & _POSTPONED else {}

    def _closure(self) -> dict[str, Any]:
        found = {}
        for name, cell in self._cells.items():
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
        return found

    @cached_property
    def definition(self) -> ast.FunctionDef:
        code = self.code
        with contextlib.suppress(SyntaxError, KeyError):
            return _definitions("".join(_lines(self.function)))[code.co_name, code.co_firstlineno]
        hint = "define it with `def` in a file, or in a notebook cell with no %% magic; import a changed file again"
        loc = Location(code.co_filename, code.co_firstlineno)
        raise CompileError(f"cannot find the source of {code.co_name}", loc, hint)

    def location(self, node: Any = None) -> Location:
        line = self.code.co_firstlineno
        with contextlib.suppress(CompileError):
            line = (node or self.definition).lineno
        return Location(self.code.co_filename, line, linecache.getline(self.code.co_filename, line).strip())

    def parameter_location(self, name: str) -> Location:
        return self.location(next(n for n in ast.walk(self.definition.args) if getattr(n, "arg", None) == name))

    @cached_property
    def declarations(self) -> dict[str, ast.expr]:
        """The annotations that stand alone in the body, by name."""
        annotated = (node for node in _own_statements(self.definition) if isinstance(node, ast.AnnAssign))
        return {n.target.id: n.annotation for n in annotated if n.value is None and isinstance(n.target, ast.Name)}

    def evaluate(self, annotation: Any) -> Any:
        """The value of an annotation, which may be postponed."""
        if isinstance(annotation, ast.expr):
            annotation = ast.unparse(annotation)
        if type(annotation) is not str:
            return annotation
        return eval(annotation, {**self.function.__globals__, **self._enclosing, **self._closure()})

    def rewritten(self, hooks: Mapping[str, Any]) -> Callable[..., Any]:
        mentioned = {n.id for note in self.declarations.values() for n in ast.walk(note) if isinstance(n, ast.Name)}
        extra = {**{name: self._enclosing[name] for name in sorted(mentioned & self._enclosing.keys())}, **hooks}
        cells = {**{name: CellType(value) for name, value in extra.items()}, **self._cells}
        with located(self.location()):
            code = _rewritten(self.definition, self.code.co_filename, tuple(cells))
        original = self.function
        closure = tuple(cells[name] for name in code.co_freevars)
        function = FunctionType(code, original.__globals__, original.__name__, original.__defaults__, closure)
        function.__kwdefaults__, function.__qualname__ = original.__kwdefaults__, original.__qualname__
        return function
