"""Replaces break, continue and early return, which Triton lacks, by conditions."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tl2triton.errors import CompileError
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import BOOL, DType
from tl2triton.ir.expr import Buffer, Load, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Assume, Block, For, If, Jump, Let, Parallel, Stmt, Store, While
from tl2triton.passes.analysis.trips import MAX_UNROLLED_TRIPS, constant_trips, trip_count
from tl2triton.passes.context import Context

_FLAG_NAMES = {"break": "looping", "continue": "stepping", "return": "alive"}


def variable(name: str, dtype: DType) -> Load:
    """A new mutable scalar for each thread."""
    return Load(Buffer(name, dtype, (), Space.LOCAL), ())


@dataclass
class _Flags:
    """For each kind of jump, a variable that is true until it is taken."""

    of: dict[str, Load]

    def inside_loop(self) -> _Flags:
        return _Flags(
            {kind: self.of[kind] if kind == "return" else variable(n, BOOL) for kind, n in _FLAG_NAMES.items()}
        )

    def untaken(self, kinds: set[str]) -> build.Expr:
        return build.all_of(flag for kind, flag in self.of.items() if kind in kinds)


def remove_jumps(kernel: Kernel, context: Context) -> Kernel:
    if not any(isinstance(stmt, Jump) for stmt in visit.walk(kernel.body)):
        return kernel
    body, flags = _nest(kernel.body, "return"), _Flags({"return": variable(_FLAG_NAMES["return"], BOOL)})
    return replace(kernel, body=(*_raised(flags, _escapes(body)), *_guarded(body, flags)))


def _escapes(body: Block) -> set[str]:
    """The kinds of jump that may leave a block."""
    kinds: set[str] = set()
    for stmt in body:
        if isinstance(stmt, Jump):
            kinds.add(stmt.kind)
        for block in visit.blocks(stmt):
            kinds |= _escapes(block) if isinstance(stmt, If) else _escapes(block) & {"return"}
    return kinds


def _nest(body: Block, kind: str) -> Block:
    """Turns `if c: jump` and what follows it into `if not c: ...`, where the jump only skips to the block's end."""
    for position, stmt in enumerate(body):
        if isinstance(stmt, Jump) and stmt.kind == kind:
            return body[:position]
        if isinstance(stmt, If):
            rest = body[position + 1 :]
            leaves = [bool(arm) and isinstance(arm[-1], Jump) and arm[-1].kind == kind for arm in visit.blocks(stmt)]
            if any(leaves) or not rest:
                then, orelse = (
                    _nest(arm if left else arm + rest, kind)
                    for arm, left in zip(visit.blocks(stmt), leaves, strict=True)
                )
                return (*body[:position], replace(stmt, body=then, orelse=orelse))
    return body


def _raised(flags: _Flags, kinds: set[str]) -> Block:
    return tuple(Store(flag, build.TRUE) for kind, flag in flags.of.items() if kind in kinds)


def _guarded(body: Block, flags: _Flags) -> Block:
    out: list[Stmt] = []
    for position, stmt in enumerate(body):
        if isinstance(stmt, Jump):
            return (*out, Store(flags.of[stmt.kind], build.FALSE, loc=stmt.loc))
        if isinstance(stmt, For | While | Parallel):
            out += _loop(stmt, flags.inside_loop())
        else:
            out.append(visit.map_blocks(stmt, lambda block: _guarded(block, flags)))
        kinds = _escapes((stmt,))
        if kinds and body[position + 1 :]:
            return (*out, If(flags.untaken(kinds), _guarded(body[position + 1 :], flags), loc=stmt.loc))
    return tuple(out)


def _loop(loop: For | While | Parallel, flags: _Flags) -> Block:
    body = _nest(loop.body, "continue")
    kinds = _escapes(body)
    ending = kinds - {"continue"}
    body = (*_raised(flags, kinds & {"continue"}), *_guarded(body, flags))
    if not ending:
        return (replace(loop, body=body),)
    if isinstance(loop, Parallel):
        raise CompileError(f"{min(ending)} cannot leave T.Parallel, whose iterations have no order", loop.loc)
    start, going = _raised(flags, kinds & {"break"}), flags.untaken(ending)
    if isinstance(loop, While):
        return (*start, replace(loop, condition=build.all_of((going, loop.condition)), body=body))
    if (trips := constant_trips(loop)) is not None and trips <= MAX_UNROLLED_TRIPS:
        return (*start, replace(loop, body=(If(going, body, loc=loop.loc),)))
    dtype = loop.var.dtype
    first, step, count, done = Var("first", dtype), Var("step", dtype), Var("trips", dtype), Var("done", dtype)
    counter = variable(f"{loop.var.name}_count", dtype)
    bounds = (
        Let(first, loop.start),
        Let(step, loop.step),
        Let(count, trip_count(loop)),
        Store(counter, build.const(0, dtype)),
    )
    head = (
        Let(done, counter),
        Assume(build.all_of((build.binary("ge", done, 0), build.binary("lt", done, count)))),
        Let(loop.var, build.add(first, build.mul(done, step))),
        Store(counter, build.add(done, build.const(1, dtype))),
    )
    repeat = While(build.all_of((going, build.binary("lt", counter, count))), (*head, *body), loc=loop.loc)
    return (*start, *bounds, repeat)
