"""Python `ast` nodes, with comments among them, as source text."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Sequence
from typing import Any

from tl2triton import syntax
from tl2triton.codegen.wrap import INDENT, WIDTH, wrap
from tl2triton.errors import Location

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    from astor.code_gen import SourceGenerator, set_precedence
    from astor.op_util import Precedence, get_op_symbol

_BITWISE = (ast.BitAnd, ast.BitOr, ast.BitXor, ast.LShift, ast.RShift)
_DIRECTIVE = re.compile(r"(?<=coding)(?=[:=])")
_UNWRAPPED = "\0"
"""Marks a line that is printed as it is. Python source cannot hold this character."""
_COMMENT = _UNWRAPPED * 2


class Comment(ast.stmt):
    """A line of comment. Whatever the text, it stays one harmless line.

    `loc` is the source line that it stands for, as does the code up to the function's next comment.
    """

    _fields = ("text", "loc")
    text: str
    loc: Location | None = None


class Verbatim(ast.stmt):
    """A top-level statement that is printed as its author wrote it. `body` is `text` parsed."""

    _fields = ("text", "body")
    text: str
    body: list[ast.stmt]


def verbatim(text: str) -> ast.stmt:
    return Verbatim(text, syntax.parse(text).body)  # type: ignore[call-arg, arg-type]


def to_source(body: Sequence[ast.stmt]) -> str:
    return to_mapped_source(body)[0]


def to_mapped_source(body: Sequence[ast.stmt]) -> tuple[str, dict[int, Location]]:
    """The text of a module, and by line number, the source line that each line came from.

    The text is parsed again and compared with the nodes, since astor can misprint. Python's own printer, which then
    takes over, writes no comments and gives no map.
    """
    try:
        text, origins = _print(body)
        parsed = syntax.parse(text).body
        if _same(list(body), parsed):
            return text, origins
    except (AttributeError, SyntaxError):
        parsed = None
    plain = ast.unparse(ast.fix_missing_locations(ast.Module(list(body), [])))
    return (text, origins) if parsed and _same(syntax.parse(plain).body, parsed) else (f"{plain}\n", {})


def _print(body: Sequence[ast.stmt]) -> tuple[str, dict[int, Location]]:
    printer = _Printer()
    printer.write(*body)
    lines: list[str] = []
    origins: dict[int, Location] = {}
    comments, loc = iter(printer.comments), None
    for line in "".join(printer.result).lstrip("\n").split("\n"):
        if _COMMENT in line:
            loc = next(comments).loc
        elif not line.startswith(INDENT):
            loc = None
        for piece in [line.replace(_UNWRAPPED, "")] if _UNWRAPPED in line else wrap(line):
            lines.append(piece)
            if loc:
                origins[len(lines)] = loc
    return "\n".join(lines) + "\n", origins


def _same(built: Any, parsed: Any) -> bool:
    if isinstance(built, ast.AST):
        return type(built) is type(parsed) and all(
            _same(getattr(built, name, None), getattr(parsed, name)) for name in parsed._fields if name != "ctx"
        )
    if isinstance(built, list):
        code = [item for item in built if not isinstance(item, Comment)]
        code = [inner for item in code for inner in (item.body if isinstance(item, Verbatim) else (item,))]
        return isinstance(parsed, list) and len(code) == len(parsed) and all(map(_same, code, parsed))
    return (type(built) is type(parsed) and built == parsed) or (built is None and parsed in ([], 0))


def _escaped(text: str) -> str:
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class _Printer(SourceGenerator):
    def __init__(self) -> None:
        super().__init__(INDENT)
        self.comments: list[Comment] = []

    def visit_Comment(self, node: Comment) -> None:
        self.comments.append(node)
        text = _DIRECTIVE.sub(" ", _escaped(node.text.replace("\t", " ")))
        room = max(WIDTH - 4 * self.indentation - 2, 20)
        self.statement(node, _COMMENT, f"# {text if len(text) <= room else text[: room - 3] + '...'}".rstrip())

    def visit_Verbatim(self, node: Verbatim) -> None:
        gap = 2 if isinstance(node.body[0], ast.FunctionDef | ast.ClassDef) else 1
        self.newline(extra=gap)
        self.write(_UNWRAPPED + node.text.rstrip().replace("\n", f"\n{_UNWRAPPED}"))
        self.newline(extra=gap)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        super().visit_FunctionDef(node)
        self.newline(extra=1)

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        """Brackets an `and` inside an `or`."""
        with self.delimit(node, node.op) as delimiters:
            for position, operand in enumerate(node.values):
                set_precedence(Precedence.highest if isinstance(operand, ast.BoolOp) else delimiters.p + 1, operand)
                self.write(get_op_symbol(node.op, " %s ") if position else "", operand)

    def visit_Expr(self, node: ast.Expr) -> None:
        if not (isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)):
            super().visit_Expr(node)
            return
        text = re.sub(r'"(?="|\Z)', r'\\"', node.value.value.replace("\\", "\\\\"))
        lines = f"\n{_UNWRAPPED}".join(map(_escaped, text.split("\n")))
        self.statement(node, f'{_UNWRAPPED}"""{lines}"""')
        if not self.indentation:
            self.newline(extra=1)

    def visit_Constant(self, node: ast.Constant) -> None:
        value = node.value
        if isinstance(value, str):
            text = repr(value)
            self.write(text if '"' in value else f'"{text[1:-1]}"')
        elif isinstance(value, bool):
            self.write(repr(value))
        else:
            super().visit_Constant(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> None:
        text = ast.unparse(node)
        plain = text[1] == "'" and '"' not in text and "'" not in text[2:-1]
        self.write(f'f"{text[2:-1]}"' if plain else text)

    def visit_Tuple(self, node: ast.Tuple) -> None:
        if len(node.elts) == 1:
            set_precedence(Precedence.highest, node)
        super().visit_Tuple(node)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        self.write(node.value, "[")
        several = isinstance(node.slice, ast.Tuple) and len(node.slice.elts) > 1
        self.comma_list(node.slice.elts if several else [node.slice])  # type: ignore[attr-defined]
        self.write("]")

    def visit_Compare(self, node: ast.Compare) -> None:
        """Brackets `a & b` in `(a & b) == 0`, which C would read the other way."""
        with self.delimit(node, node.ops[0]) as delimiters:
            for operand in (node.left, *node.comparators):
                bitwise = isinstance(operand, ast.BinOp) and isinstance(operand.op, _BITWISE)
                set_precedence(Precedence.highest if bitwise else delimiters.p + 1, operand)
            self.write(node.left)
            for operator, operand in zip(node.ops, node.comparators, strict=True):
                self.write(get_op_symbol(operator, " %s "), operand)

    def visit_BinOp(self, node: ast.BinOp) -> None:
        """Brackets the operands of bitwise operators, whose precedence few readers remember."""
        match node:
            case ast.BinOp(ast.Constant(int(base)), ast.Pow(), ast.Constant(int(power))):
                with self.delimit(node, node.op):
                    self.write(f"{base}**{power}")
                return
        if not isinstance(node.op, _BITWISE):
            super().visit_BinOp(node)
            return
        with self.delimit(node, node.op) as delimiters:
            for operand in (node.left, node.right):
                chained = operand is node.left and type(getattr(operand, "op", None)) is type(node.op)
                bracketed = isinstance(operand, ast.BinOp) and not chained
                set_precedence(Precedence.highest if bracketed else delimiters.p, operand)
            self.write(node.left, get_op_symbol(node.op, " %s "), node.right)
