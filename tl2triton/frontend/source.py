"""Finds a function's source, and makes the rewritten function from it."""

from __future__ import annotations
import __future__

import ast
import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, ForwardRef

from tl2triton import syntax
from tl2triton.errors import CompileError, Location, located
from tl2triton.frontend import files
from tl2triton.frontend.transformer import Transformer

_POSTPONED = __future__.annotations.compiler_flag
_NOTE = "__tl_note"
_FORWARDREF = 3
"""`annotationlib.Format.FORWARDREF`, which earlier Pythons cannot import."""


def _own_statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr | ast.FunctionDef | ast.ClassDef):
            yield child
            yield from _own_statements(child)


def _nonlocal_names(definition: ast.FunctionDef) -> set[str]:
    return {name for node in _own_statements(definition) if isinstance(node, ast.Nonlocal) for name in node.names}


def _enclosing_locals(code: CodeType) -> dict[str, Any]:
    """The variables of the running functions that `code` is nested in; deferred annotations capture none."""
    found: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts) and frame.f_locals is not frame.f_globals:
            found, code = {**frame.f_locals, **found}, frame.f_code
        frame = frame.f_back
    return found


def _annotated_names(definition: ast.FunctionDef) -> set[str]:
    """The names that the annotations of a function's parameters, and those in its body, use."""
    owners = (*ast.walk(definition.args), *_own_statements(definition))
    annotations = filter(None, (getattr(owner, "annotation", None) for owner in owners))
    return {node.id for annotation in annotations for node in ast.walk(annotation) if isinstance(node, ast.Name)}


def _copied(tree: ast.AST) -> Any:
    """A deep copy that needs no recursion."""
    copies: dict[Any, Any] = {node: copy.copy(node) for node in ast.walk(tree)}
    for node in copies.values():
        for name, value in ast.iter_fields(node):
            setattr(node, name, [copies.get(x, x) for x in value] if type(value) is list else copies.get(value, value))
    return copies[tree]


@lru_cache(maxsize=1024)
def _rewritten(text: files.Text, definition: ast.FunctionDef, free: tuple[str, ...]) -> CodeType:
    node = _copied(definition)
    node.body = Transformer(node).block(node.body)
    return _compiled(text, node, free, _POSTPONED)


def _noting(text: files.Text, definition: ast.FunctionDef, free: tuple[str, ...], flags: int) -> CodeType:
    """After each of the function's own assignments, `__tl_note` says what its names are to hold."""
    node = _copied(definition)
    for owner in (node, *_own_statements(node)):
        for block in filter(None, (getattr(owner, part, None) for part in ("body", "orelse"))):
            block[:] = [new for stmt in block for new in (stmt, *_notes(stmt))]
    return _compiled(text, node, free, flags)


def _notes(stmt: ast.stmt) -> Iterator[ast.stmt]:
    if isinstance(stmt, ast.Assign | ast.AnnAssign | ast.AugAssign) and stmt.value:
        for target in stmt.targets if isinstance(stmt, ast.Assign) else [stmt.target]:
            text = ast.unparse(stmt.value) if isinstance(target, ast.Name) else ""
            for name in (x.id for x in getattr(target, "elts", [target]) if isinstance(x, ast.Name)):
                note = syntax.parse(f"{name} = {_NOTE}({name!r}, {name}, {text!r})").body[0]
                yield ast.increment_lineno(note, stmt.lineno - 1)


def _compiled(text: files.Text, node: Any, free: tuple[str, ...], flags: int) -> CodeType:
    name = node.name
    # The function's own name must not become a variable of the wrapper, or a recursive macro would not find itself.
    node.decorator_list, node.name, node.type_params = [], "__tl_function", []
    wrapper: Any = syntax.parse(f"def wrapper({', '.join(free)}): pass")
    wrapper.body[0].body = [node]
    # Assertions are part of the program, whatever Python's -O says.
    code = compile(wrapper, text.filename, "exec", flags=flags, dont_inherit=True, optimize=0)
    while code.co_name != node.name:
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    code = code.replace(co_name=name)
    files.attribute(code, text.trusted_copy)
    return code


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """From Python 3.14, an annotation may name what does not exist, and is then a `ForwardRef`."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=_FORWARDREF)
    return inspect.signature(function)


class Source:
    """A user's function, with its text and the variables that were visible where it was defined."""

    def __init__(self, function: Any, in_build: bool = False) -> None:
        """As in TileLang, a closure's values are those that it has now; one defined `in_build` follows Python."""
        self.function = inspect.unwrap(function) if callable(function) else function
        if not isinstance(self.function, FunctionType):
            raise TypeError(f"expected a Python function, got {type(function).__name__}")
        self.code, self.signature = self.function.__code__, signature_of(self.function)
        files.keep(self.function)
        self._cells = dict(zip(self.code.co_freevars, self.function.__closure__ or (), strict=True))
        self._captured = {} if in_build else self._closure()
        self._enclosing = {}
        if self.code.co_flags & inspect.CO_NESTED and (self.code.co_flags & _POSTPONED or sys.version_info >= (3, 14)):
            visible, wanted = _enclosing_locals(self.code), _annotated_names(self._found[1]) if self._found else ()
            self._enclosing = {name: visible[name] for name in sorted(wanted) if name in visible}

    def _closure(self) -> dict[str, Any]:
        return {name: cell.cell_contents for name, cell in self._cells.items() if cell != CellType()}

    @cached_property
    def _found(self) -> tuple[files.Text, ast.FunctionDef] | None:
        return files.definition_of(self.function)

    @property
    def definition(self) -> ast.FunctionDef:
        if self._found is None:
            hint = "define it with `def` in a file, or in a notebook cell with no %% magic; import a changed file again"
            raise CompileError(f"cannot find the source of {self.code.co_name}", self.location(), hint)
        return self._found[1]

    def location(self, node: Any = None) -> Location:
        if self._found is None:
            return Location(self.code.co_filename, self.code.co_firstlineno)
        text, line = self._found[0], (node or self.definition).lineno
        return Location(text.filename, line, text.lines[line - 1].strip())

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
        if isinstance(annotation, ForwardRef):
            annotation = annotation.__forward_arg__
        if type(annotation) is not str:
            return annotation
        return eval(annotation, {**self.function.__globals__, **self._enclosing, **self._closure(), **self._captured})

    def noting(self, note: Callable[[str, Any, str | None], Any]) -> Callable[..., Any]:
        """The plain function, but that `note` is told of each assignment, and gives the value to use."""
        definition, cells = self.definition, {**self._cells, _NOTE: CellType(note)}
        assert self._found is not None
        return self._function(_noting(self._found[0], definition, tuple(cells), self.code.co_flags & _POSTPONED), cells)

    def rewritten(self, hooks: Mapping[str, Any]) -> Callable[..., Any]:
        definition = self.definition
        assert self._found is not None
        shared = _nonlocal_names(definition)
        fixed = {**self._enclosing, **self._captured, **hooks}
        own = (name for name in fixed if name not in shared and (name in self._captured or name not in self._cells))
        cells = {**self._cells, **{name: CellType(fixed[name]) for name in own}}
        with located(self.location()):
            code = _rewritten(self._found[0], definition, tuple(cells))
        return self._function(code, cells)

    def _function(self, code: CodeType, cells: Mapping[str, CellType]) -> FunctionType:
        original = self.function
        closure = tuple(cells[name] for name in code.co_freevars)
        function = FunctionType(code, original.__globals__, original.__name__, original.__defaults__, closure)
        function.__kwdefaults__, function.__qualname__ = original.__kwdefaults__, original.__qualname__
        return function
