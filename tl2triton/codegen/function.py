"""Lowered kernels as `@triton.jit` functions."""

from __future__ import annotations

import ast
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tl2triton import syntax
from tl2triton.codegen import dialect, helpers
from tl2triton.codegen.embed import Carrier
from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import Comment, verbatim
from tl2triton.codegen.variables import Variables
from tl2triton.errors import Location, UnsupportedError, located
from tl2triton.ir import dtypes
from tl2triton.lir import nodes, ops
from tl2triton.lir.nodes import (
    Assembly,
    Assign,
    Block,
    Call,
    Combiner,
    Do,
    Expand,
    If,
    Item,
    Items,
    Literal,
    Loop,
    LoweredKernel,
    Return,
    ScalarArg,
    Stmt,
    Symbol,
    UserFunction,
    Value,
    While,
)
from tl2triton.lir.ops import Form
from tl2triton.lir.visit import form_of, op_of, operands, walk

_TYPE_NAMES = {
    dtypes.BOOL: "int1",
    dtypes.E4M3: "float8e4nv",
    dtypes.E5M2: "float8e5",
    dtypes.E4M3FNUZ: "float8e4b8",
    dtypes.E5M2FNUZ: "float8e5b16",
}
_UNARY: dict[str, Any] = {"-": ast.USub, "~": ast.Invert, "not": ast.Not}
_BINARY: dict[str, Any] = {
    **{"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv, "%": ast.Mod},
    **{"&": ast.BitAnd, "|": ast.BitOr, "^": ast.BitXor, "<<": ast.LShift, ">>": ast.RShift},
}
_COMPARISONS: dict[str, Any] = {"<": ast.Lt, "<=": ast.LtE, ">": ast.Gt, ">=": ast.GtE, "==": ast.Eq, "!=": ast.NotEq}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_STAND_INS = {
    "libdevice.exp": "tl.exp",
    **{f"libdevice.fast_{name}f": f"tl.{name}" for name in ("log", "log2", "sin", "cos")},
}
"""What the interpreter computes precisely, under a name that a GPU would compute differently."""


def triton_type(dtype: dtypes.DType) -> str:
    """The name of a type in `triton.language`."""
    if dtype.bits < 8 or dtype is dtypes.E8M0:
        raise UnsupportedError(f"Triton has no {dtype} type")
    return _TYPE_NAMES.get(dtype, dtype.name)


def source_tag(loc: Location) -> str:
    """How a comment in generated code names a source line."""
    return f"{os.path.basename(loc.file)}:{loc.line}"


class DeviceCode(Carrier):
    """Writes a module's Triton functions, and collects the `imports()` and `definitions` that they need."""

    def __init__(self, names: Names) -> None:
        super().__init__(names)
        self._stood_in: set[str] = set()
        self._inline: dict[Assembly | str, str] = {}

    def inline(self, assembly: Assembly | str) -> str:
        """The name of the function that holds some PTX or, given its name, that reserves shared memory."""
        if assembly not in self._inline:
            if isinstance(assembly, str):
                name = self.names.fresh(assembly, jit=True)
                text = dialect.reserving_function(assembly, name)
            else:
                name = self.names.fresh(assembly.name, jit=True)
                text = dialect.assembly_function(assembly, name)
            self._inline[assembly] = name
            self.definitions.append(verbatim(text))
        return self._inline[assembly]

    def resolve(self, path: str) -> str:
        """The expression for a function, given its spelling in the table of operations."""
        module, _, name = path.partition(".")
        if module == "helpers":
            return self.refer(getattr(helpers, name))
        if module == "dialect":
            return self.inline(name)
        if path in _STAND_INS and path not in self._stood_in:
            self._stood_in.add(path)
            text = "if triton.knobs.runtime.interpret:  # Triton's interpreter has no libdevice\n"
            self.module("triton")
            text += f"    {path} = lambda x: {self.resolve(_STAND_INS[path])}(x)"
            self.definitions.append(verbatim(text))
        return f"{self.module(module)}.{name}"

    def kernel(self, kernel: LoweredKernel, name: str) -> ast.FunctionDef:
        """Scalars are annotated, or Triton would type each by its value and turn a 1 into a constant."""
        params = {arg.symbol: arg.value.dtype if isinstance(arg, ScalarArg) else None for arg in kernel.args}
        with located(kernel.source.loc):
            return self._define(name, params, kernel.body, kernel.backend)

    def function(
        self, hint: str, params: Mapping[Symbol, dtypes.DType | None], body: Block, language: str = "triton"
    ) -> ast.FunctionDef:
        return self._define(self.names.fresh(hint, jit=True), params, body, language)

    def _define(
        self, name: str, params: Mapping[Symbol, dtypes.DType | None], body: Block, language: str
    ) -> ast.FunctionDef:
        writer = _Writer(self, name, body, language == "gluon")
        args = [ast.arg(writer.name(arg), writer.literal(dtype) if dtype else None) for arg, dtype in params.items()]
        node = syntax.parse(f"@{self.module(language)}.jit\ndef {name}(): pass").body[0]
        assert isinstance(node, ast.FunctionDef)
        node.args.args = args
        node.body = writer.block(body)
        return node


class _Writer:
    """Writes the body of one function."""

    def __init__(self, code: DeviceCode, name: str, body: Block, is_gluon: bool) -> None:
        self._code, self._function, self._is_gluon = code, name, is_gluon
        if is_gluon:
            code.module("gl")
        self._tensors = {stmt.target for stmt in walk(body) if isinstance(stmt, Assign)}
        self._outer: dict[str | UserFunction | Assembly, str] = {}
        """The expression for each function that is called, by its operation's name if it has one."""
        self._tag: str | None = None
        # What the body calls is named first, so that no variable hides it.
        self._survey(body)
        self._variables = Variables(code.names.scope(), body, reuse=not is_gluon)

    def _survey(self, body: Block) -> None:
        for stmt in walk(body):
            pending = list(reversed(operands(stmt)))
            while pending:
                value = pending.pop()
                if (function := _function_of(value)) and function not in self._outer:
                    with located(stmt.loc):
                        self._outer[function] = self._resolve(function)
                pending += reversed(nodes.parts(value))

    def _resolve(self, value: str | UserFunction | Assembly) -> str:
        if isinstance(value, Assembly):
            lines = tuple(line.replace(nodes.KERNEL_NAME, self._function) for line in value.lines)
            return self._code.inline(replace(value, lines=lines))
        if isinstance(value, UserFunction):
            return self._code.refer(value.function, getattr(value.function, "__name__", "function"))
        spelling = ops.row(value).spelling
        return self._code.resolve(dialect.in_gluon(spelling) if self._is_gluon else spelling)

    def name(self, parameter: Symbol) -> str:
        self._tensors.discard(parameter)
        return self._variables.parameter(parameter)

    def stmts(self, body: Block) -> Iterator[ast.stmt]:
        for stmt in body:
            if stmt.loc and source_tag(stmt.loc) != self._tag:
                self._tag = source_tag(stmt.loc)
                yield Comment(f"{self._tag}  {stmt.loc.text.strip()}", stmt.loc)  # type: ignore[call-arg, arg-type]
            with located(stmt.loc):
                statement = self._stmt(stmt)
            statement.loc = stmt.loc  # type: ignore[attr-defined]
            yield statement

    def block(self, body: Block) -> list[ast.stmt]:
        return list(self.stmts(body)) or [ast.Pass()]

    def _stmt(self, stmt: Stmt) -> ast.stmt:
        if isinstance(stmt, Assign):
            value = stmt.value
            target = ast.Name(self._variables.name(stmt.target), ast.Store())
            if isinstance(value, Call) and value.op in _BINARY and value.args[0] is stmt.target:
                return ast.AugAssign(target, _BINARY[value.op](), self.value(value.args[1]))
            return ast.Assign([target], self.value(value))
        if isinstance(stmt, Do):
            return ast.Expr(self.value(stmt.value))
        if isinstance(stmt, Return):
            return ast.Return(self.value(stmt.value))
        if isinstance(stmt, Loop):
            index = ast.Name(self._variables.name(stmt.index), ast.Store())
            return ast.For(index, self._range(stmt), self.block(stmt.body), [])
        if isinstance(stmt, While):
            return ast.While(self.value(stmt.condition), self.block(stmt.body), [])
        assert isinstance(stmt, If)
        return ast.If(self.value(stmt.condition), self.block(stmt.body), list(self.stmts(stmt.orelse)))

    def _range(self, loop: Loop) -> ast.expr:
        bounds = [loop.start, loop.stop, loop.step]
        if loop.step == Literal(1):
            bounds = bounds[1:2] if loop.start == Literal(0) else bounds[:2]
        function = f"{self._code.module('tl')}.range" if loop.options else "range"
        return self._call(_dotted(function), bounds, loop.options)

    def _call(self, function: ast.expr, args: Sequence[Value], keywords: Sequence[tuple[str, Value]]) -> ast.expr:
        named = [ast.keyword(name, self.value(value)) for name, value in keywords]
        return ast.Call(function, [self.value(arg) for arg in args], named)

    def value(self, value: Value) -> ast.expr:
        match value:
            case Symbol():
                return ast.Name(self._variables.name(value), ast.Load())
            case Literal(constant):
                return self.literal(constant)
            case Call():
                return self._operation(value)
            case Combiner(name):
                return _dotted(self._outer[name])
            case Expand(tile, kept):
                axes: list[ast.expr] = [ast.Slice() if keep else ast.Constant(None) for keep in kept]
                index = axes[0] if len(axes) == 1 else ast.Tuple(axes, ast.Load())
                return ast.Subscript(self.value(tile), index, ast.Load()) if axes else self.value(tile)
            case Items(items, brackets):
                return (ast.List if brackets else ast.Tuple)([self.value(item) for item in items], ast.Load())
            case Item(items, position):
                return ast.Subscript(self.value(items), self.literal(position), ast.Load())
        assert isinstance(value, UserFunction | Assembly)
        return _dotted(self._outer[value])

    def _operation(self, call: Call) -> ast.expr:
        as_method = call.op == "cast" and not self._is_gluon and self._is_tensor(call.args[0])
        if as_method and call.type == call.args[0].type and op_of(call.args[0]) != "cast":
            return self.value(call.args[0])
        row = ops.row("to" if as_method else call.op)
        if row.form is Form.FUNCTION:
            named = [] if self._is_gluon else [pair for pair in zip(row.named, call.args, strict=False) if pair[0]]
            unnamed = call.args[: len(call.args) - len(named)]
            return self._call(_dotted(self._outer[call.op]), unnamed, (*named, *call.keywords))  # type: ignore[arg-type]
        if row.form is Form.OPERATOR:
            return self._operator(row.spelling, call.args)
        first = self.value(call.args[0])
        head = first if row.form is Form.INDIRECT else ast.Attribute(first, row.spelling, ast.Load())
        return head if row.form is Form.ATTRIBUTE else self._call(head, call.args[1:], call.keywords)

    def _is_tensor(self, value: Value) -> bool:
        """Whether a value has a tensor's methods. A loop's index, or an argument, may be a Python number."""
        if form_of(value) is Form.OPERATOR:
            return op_of(value) != "not" and any(map(self._is_tensor, nodes.parts(value)))
        if isinstance(value, Call):
            return value.op != "user_function" and (value.op != "cdiv" or self._is_tensor(value.args[0]))
        return isinstance(value, Symbol) and value in self._tensors

    def _operator(self, spelling: str, args: tuple[Value, ...]) -> ast.expr:
        match args:
            case (Literal() as left, right) if spelling in _MIRRORED:
                return _operator(_MIRRORED[spelling], [self.value(right), self.value(left)])
            case (left, Literal(float() as number)) if spelling == "+" and -math.inf < number < 0:
                return _operator("-", [self.value(left), self.literal(-number)])
        return _operator(spelling, [self.value(arg) for arg in args])

    def literal(self, value: Any) -> ast.expr:
        if isinstance(value, dtypes.DType):
            return _dotted(f"{self._code.module('gl' if self._is_gluon else 'tl')}.{triton_type(value)}")
        if isinstance(value, float) and not math.isfinite(value):
            return ast.Call(_dotted("float"), [ast.Constant(str(value))], [])
        if isinstance(value, int | float) and (value < 0 or str(value) == "-0.0"):
            return ast.UnaryOp(ast.USub(), self.literal(-value))
        return ast.Constant(float(value) if isinstance(value, float) else value)


def _function_of(value: Value) -> str | UserFunction | Assembly | None:
    """What a value needs the module to import or define."""
    if isinstance(value, Combiner) or (isinstance(value, Call) and form_of(value) is Form.FUNCTION):
        return value.op
    return value if isinstance(value, UserFunction | Assembly) else None


def _dotted(path: str) -> ast.expr:
    owner, _, name = path.rpartition(".")
    return ast.Attribute(_dotted(owner), name, ast.Load()) if owner else ast.Name(name, ast.Load())


def _operator(spelling: str, args: list[ast.expr]) -> ast.expr:
    if len(args) == 1:
        return ast.UnaryOp(_UNARY[spelling](), args[0])
    left, right = args
    if spelling in _COMPARISONS:
        return ast.Compare(left, [_COMPARISONS[spelling]()], [right])
    return ast.BinOp(left, _BINARY[spelling](), right)
