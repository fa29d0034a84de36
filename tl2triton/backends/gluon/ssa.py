"""One thread's program in single-assignment form. Its values are expressions of tile IR that read no memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from tl2triton.errors import Location
from tl2triton.ir.expr import Buffer, Expr, Var
from tl2triton.lir.nodes import Assembly

Guard = tuple[Expr, ...]
"""Conditions that must all hold."""


@dataclass(frozen=True, eq=False)
class Node:
    loc: Location | None = field(default=None, kw_only=True)


Block = tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Define(Node):
    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Instruction(Node):
    """Inline PTX. One that does not `act` goes if nothing uses its results."""

    assembly: Assembly
    args: tuple[Expr, ...] = ()
    results: tuple[Var, ...] = ()
    acts: bool = True


@dataclass(frozen=True, eq=False)
class Call(Node):
    """An operation of `lir/ops.py` that has no result."""

    op: str
    args: tuple[Expr | str, ...] = ()


@dataclass(frozen=True)
class Place:
    """An address: `base` elements and `offset` bytes into a buffer. `base` is a multiple of `alignment` bytes."""

    buffer: Buffer
    base: Expr
    offset: int
    alignment: int
    start: Expr | None = None
    """The address that a pointer's buffer starts at, of which `alignment` takes no account, or that of the shared
    memory of another block of the cluster."""


@dataclass(frozen=True, eq=False)
class Transfer(Node):
    """An access to one element, which `vectorize` joins with its neighbours."""

    place: Place
    guard: Guard
    iteration: tuple[object, int] | None = field(default=None, kw_only=True)
    """A run of a parallel loop, and a slot. No two slots of one run change each other's elements."""


@dataclass(frozen=True, eq=False)
class Read(Transfer):
    """Gives zero where `checks` fail. Where `guard` does, the result means nothing."""

    checks: Guard
    result: Var


@dataclass(frozen=True, eq=False)
class Write(Transfer):
    value: Expr
    adds: bool = False
    """Whether it is a relaxed atomic addition."""


@dataclass(frozen=True, eq=False)
class Fetch(Transfer):
    """A copy into shared memory that need not be done before the next wait. It writes zero where `checks` fail."""

    source: Place
    checks: Guard


@dataclass(frozen=True)
class Join:
    """A variable that has one of two values: from either arm of a branch, or from before and round a loop."""

    var: Var
    first: Expr
    second: Expr


@dataclass(frozen=True, eq=False)
class Branch(Node):
    condition: Expr
    body: Block
    orelse: Block
    joins: tuple[Join, ...]


@dataclass(frozen=True, eq=False)
class Repeat(Node):
    """Runs `count` times or, with no `index`, while the variable `count` holds. Its joins keep their last values."""

    index: Var | None
    count: Expr
    body: Block
    joins: tuple[Join, ...]


def blocks(node: Node) -> tuple[Block, ...]:
    return (node.body, node.orelse) if isinstance(node, Branch) else (node.body,) if isinstance(node, Repeat) else ()


def map_blocks(node: Node, change: Callable[[Block], Block]) -> Node:
    if isinstance(node, Branch):
        return replace(node, body=change(node.body), orelse=change(node.orelse))
    return replace(node, body=change(node.body)) if isinstance(node, Repeat) else node


def walk(body: Block) -> Iterator[Node]:
    for node in body:
        yield node
        for block in blocks(node):
            yield from walk(block)


def operands(node: Node) -> tuple[Expr, ...]:
    """Of a node that is no `Transfer`, and without its joins."""
    if isinstance(node, Define):
        return (node.value,)
    if isinstance(node, Instruction | Call):
        return tuple(arg for arg in node.args if isinstance(arg, Expr))
    assert isinstance(node, Branch | Repeat)
    return (node.condition if isinstance(node, Branch) else node.count,)


def map_values(body: Block, change: Callable[[Expr], Expr]) -> Block:
    """Rewrites every value, in order."""

    def mapped(node: Node) -> Node:
        if isinstance(node, Define):
            return replace(node, value=change(node.value))
        if isinstance(node, Instruction | Call):
            return replace(node, args=tuple(change(x) if isinstance(x, Expr) else x for x in node.args))  # type: ignore[misc]
        node = map_blocks(node, lambda block: map_values(block, change))
        assert isinstance(node, Branch | Repeat)
        joins = tuple(Join(join.var, change(join.first), change(join.second)) for join in node.joins)
        if isinstance(node, Branch):
            return replace(node, condition=change(node.condition), joins=joins)
        return replace(node, count=change(node.count), joins=joins)

    return tuple(map(mapped, body))


def without_dead_code(body: Block) -> Block:
    sources: dict[Var, tuple[Expr, ...]] = {}
    pending: list[Expr] = []
    for node in walk(body):
        if isinstance(node, Define):
            sources[node.var] = (node.value,)
        elif isinstance(node, Instruction) and not node.acts:
            sources |= dict.fromkeys(node.results, node.args)
        else:
            pending += operands(node)
            sources |= {join.var: (join.first, join.second) for join in getattr(node, "joins", ())}
    live: set[Var] = set()
    while pending:
        for var in pending.pop().variables - live:
            live.add(var)
            pending += sources.get(var, ())

    def kept(body: Block) -> Iterator[Node]:
        for node in body:
            if isinstance(node, Branch | Repeat):
                joins = tuple(join for join in node.joins if join.var in live)
                node = map_blocks(replace(node, joins=joins), lambda block: tuple(kept(block)))
                yield from [node] * bool(joins or any(blocks(node)))
            elif isinstance(node, Define):
                yield from [node] * (node.var in live)
            elif not isinstance(node, Instruction) or node.acts or not live.isdisjoint(node.results):
                yield node

    return tuple(kept(body))
