"""Checks that lowered IR is well formed."""

from __future__ import annotations

from functools import reduce

from tl2triton.ir import dtypes
from tl2triton.ir.verify import InvalidIR
from tl2triton.lir import ops, types
from tl2triton.lir.nodes import (
    Argument,
    Assign,
    Block,
    Call,
    Combiner,
    DescriptorArg,
    Expand,
    If,
    Item,
    Loop,
    LoweredFunction,
    LoweredKernel,
    Return,
    ScalarArg,
    Stmt,
    Symbol,
    Value,
    While,
)
from tl2triton.lir.printer import show_statement
from tl2triton.lir.type_rules import condition, require
from tl2triton.lir.types import STATIC, VOID, Compound, Type
from tl2triton.lir.visit import assigned, operands, post_order, walk


def verify(lowered: LoweredKernel | LoweredFunction) -> None:
    """Raises `InvalidIR`, with the statement at fault, unless all of these hold:

    - each operation has a row, takes operands that suit it, and has the type that the row gives;
    - a symbol is given only values of its type, and is set on every path to each use;
    - conditions are scalar bools, and a loop's index has the type of its bounds and is set by that loop alone;
    - a device function ends in its only `Return`, and a kernel has none.
    """
    is_kernel = isinstance(lowered, LoweredKernel)
    for arg in lowered.args if isinstance(lowered, LoweredKernel) else ():
        require(arg.symbol.type == _passed(arg), f"`{arg.symbol.hint}` is {arg.symbol.type}, but passed {_passed(arg)}")
    returns = tuple(stmt for stmt in walk(lowered.body) if isinstance(stmt, Return))
    require(not returns if is_kernel else returns and returns == lowered.body[-1:], "a return is missing or misplaced")
    _block(lowered.body, set(lowered.params))


def _passed(arg: Argument) -> Type:
    if isinstance(arg, ScalarArg):
        return Type(arg.value.dtype)
    return Type(types.descriptor(arg.dtype, arg.block) if isinstance(arg, DescriptorArg) else types.pointer(arg.dtype))


def _block(body: Block, known: set[Symbol], index: Symbol | None = None) -> set[Symbol]:
    """Gives the symbols that the block is sure to set, and leaves `known` as it was."""
    added = {index} if index else set()
    known |= added
    for stmt in body:
        try:
            _statement(stmt, known)
        except InvalidIR as error:
            place = f" ({stmt.loc})" if stmt.loc else ""
            raise InvalidIR(f"{error}, in this statement{place}:\n{show_statement(stmt)}") from None
        new = {stmt.target} - known if isinstance(stmt, Assign) else set()
        if isinstance(stmt, If):
            new = _block(stmt.body, known) & _block(stmt.orelse, known)
        elif isinstance(stmt, Loop | While):
            _block(stmt.body, known, stmt.index if isinstance(stmt, Loop) else None)
        added |= new
        known |= new
    known -= added
    return added


def _statement(stmt: Stmt, known: set[Symbol]) -> None:
    for value in post_order(operands(stmt)):
        _value(value, known)
    if isinstance(stmt, Assign):
        target = stmt.target
        require(target.type not in (VOID, STATIC), f"a variable cannot be {target.type}")
        require(stmt.value.type == target.type, f"`{target.hint}` is {target.type}, but is given {stmt.value.type}")
    elif isinstance(stmt, If | While):
        condition(stmt.condition)
    elif isinstance(stmt, Loop):
        index, bounds = stmt.index, [bound.type for bound in (stmt.start, stmt.stop, stmt.step)]
        require(all(bound.dtype.is_integer and not bound.shape for bound in bounds), "a bound is no scalar integer")
        widest = Type(reduce(dtypes.promote, (bound.dtype for bound in bounds)))
        require(index.type == widest, f"`{index.hint}` is {index.type}, but its bounds make it {widest}")
        require(index not in known and index not in assigned(stmt.body), f"`{index.hint}` is also set elsewhere")


def _value(value: Value, known: set[Symbol]) -> None:
    match value:
        case Symbol(hint):
            require(value in known, f"`{hint}` is not set on every path")
        case Call():
            _call(value)
        case Combiner(name):
            require(ops.row(name).effect is ops.Effect.NONE, f"`{name}` has an effect, and cannot combine")
        case Expand(tile, kept):
            require(0 < sum(kept) == len(tile.type.shape), f"{tile.type} does not have {sum(kept)} axes to keep")
        case Item(items, position):
            dtype = items.type.dtype
            holds = isinstance(dtype, Compound) and dtype.kind == "tuple" and 0 <= position < dtype.block[0]
            require(holds, f"{items.type} has no item {position}")


def _call(call: Call) -> None:
    rule = ops.row(call.op).result
    try:
        result = rule(*call.args, **dict(call.keywords)) if rule else Type(types.UNKNOWN, call.type.shape)
    except (InvalidIR, TypeError) as error:
        raise InvalidIR(f"`{call.op}`: {error}") from None
    if result != call.type:
        raise InvalidIR(f"`{call.op}` gives {result}, but is typed {call.type}")
