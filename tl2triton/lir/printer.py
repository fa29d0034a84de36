"""The lowered IR as text, with its types, for dumps and error messages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tl2triton.lir.nodes import (
    Assembly,
    Assign,
    Block,
    Call,
    Combiner,
    Expand,
    If,
    Item,
    Items,
    Literal,
    Loop,
    LoweredFunction,
    LoweredKernel,
    Return,
    Stmt,
    Symbol,
    UserFunction,
    Value,
    While,
    parts,
)
from tl2triton.lir.visit import blocks, operands, post_order

_LONG = 80
"""A part of a statement that is longer than this, or is used twice, gets a line of its own."""


def show(lowered: LoweredKernel | LoweredFunction) -> str:
    printer = _Printer()
    params = ", ".join(f"{printer.name(symbol)}: {symbol.type}" for symbol in lowered.params)
    kind = "kernel" if isinstance(lowered, LoweredKernel) else "function"
    return "\n".join([f"{kind} {lowered.source.name}({params}):", *printer.block(lowered.body, "  ")])


def show_statement(stmt: Stmt) -> str:
    """A statement without the blocks inside it."""
    return "\n".join(_Printer().head(stmt))


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Symbol, str] = {}
        self._taken: Counter[str] = Counter()
        self._temporaries = 0

    def name(self, symbol: Symbol) -> str:
        if symbol not in self._names:
            self._taken[symbol.hint] += 1
            count = self._taken[symbol.hint]
            self._names[symbol] = symbol.hint if count == 1 else f"{symbol.hint}.{count}"
        return self._names[symbol]

    def block(self, body: Block, indent: str) -> Iterator[str]:
        for stmt in body:
            yield from (indent + line for line in self.head(stmt))
            for number, block in enumerate(blocks(stmt)):
                if number and block:
                    yield f"{indent}else:"
                yield from self.block(block, indent + "  ")

    def head(self, stmt: Stmt) -> Iterator[str]:
        values = list(post_order(operands(stmt)))
        uses = Counter(id(part) for value in values for part in parts(value))
        texts: dict[int, str] = {}
        for value in values:
            text = self._value(value, [texts[id(part)] for part in parts(value)])
            if isinstance(value, Call) and uses[id(value)] > (len(text) <= _LONG):
                self._temporaries += 1
                yield f"%{self._temporaries}: {value.type} = {text}"
                text = f"%{self._temporaries}"
            texts[id(value)] = text
        first, *rest = (texts[id(value)] for value in operands(stmt))
        if isinstance(stmt, Assign):
            yield f"{self.name(stmt.target)}: {stmt.target.type} = {first}"
        elif isinstance(stmt, Loop):
            options = (f"{name}={text}" for (name, _), text in zip(stmt.options, rest[2:], strict=True))
            yield f"for {self.name(stmt.index)}: {stmt.index.type} in range({', '.join([first, *rest[:2], *options])}):"
        elif isinstance(stmt, If | While):
            yield f"{'if' if isinstance(stmt, If) else 'while'} {first}:"
        else:
            yield f"return {first}" if isinstance(stmt, Return) else first

    def _value(self, value: Value, inner: list[str]) -> str:
        match value:
            case Symbol():
                return self.name(value)
            case Literal(constant):
                return repr(constant)
            case Combiner(name) | Assembly(name):
                return name
            case UserFunction(function):
                return getattr(function, "__name__", "function")
            case Expand(_, kept):
                return f"{inner[0]}[{', '.join(':' if keep else 'None' for keep in kept)}]"
            case Item(_, position):
                return f"{inner[0]}[{position}]"
            case Items():
                return f"[{', '.join(inner)}]"
        assert isinstance(value, Call)
        if len(inner) == 2 and not value.op.isidentifier():
            return f"({inner[0]} {value.op} {inner[1]})"
        labels = [""] * len(value.args) + [f"{name}=" for name, _ in value.keywords]
        return f"{value.op}({', '.join(map(str.__add__, labels, inner))})"
