"""Calls into CUDA C become inline PTX, which then shows what each of them may do."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import reduce

from tl2triton.backends.gluon import words
from tl2triton.backends.gluon.memory import Memory
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.cuda_c.calls import Compiled, compile_calls
from tl2triton.cuda_c.inlining import Body, Bounds
from tl2triton.cuda_c.wrappers import Word
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import BOOL, UINT32, UINT64
from tl2triton.ir.expr import Expr, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, Intrinsic, Stmt, Store
from tl2triton.lir.nodes import Assembly
from tl2triton.passes.analysis.rewriting import whole_scope
from tl2triton.passes.context import Context


@dataclass(frozen=True)
class Inline:
    """The operation of a compiled call. Its words are those that `body` has marks for, in the order of `$n`."""

    name: str
    body: Body
    inputs: tuple[Word, ...]
    outputs: tuple[Word, ...]
    barriers: tuple[Bounds, ...]
    """The numbers of the named barriers that it may use."""

    @property
    def is_collective(self) -> bool:
        return self.body.is_collective

    @property
    def varies(self) -> bool:
        return self.body.varies


def compile_externs(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    if not (calls := visit.c_calls(kernel.body)):
        return kernel
    options = context.options
    flags = ["--use_fast_math"] * options.fast_math + ["--fmad=false"] * (not options.fp_fusion)
    flags += ["--ftz=true"] * options.flush_subnormals
    compiled, declarations = compile_calls(context.program, calls, context.facts.target.capability, flags)
    plan.declarations = Assembly("declare_c_variables", tuple(declarations), (), ()) if declarations else None
    scope = whole_scope(kernel, context)
    inlined = {call: _inlined(call, result, kernel, scope) for call, result in zip(calls, compiled, strict=True)}
    unchanged = {var for old, new in inlined.items() for var in set(old.outputs) - set(new.outputs)}
    for call in calls:
        context.note("annotation", call.op.name, "CUDA C", "NVRTC compiled it, and its PTX stands inline", call.loc)

    def change(stmt: Stmt) -> Stmt | Block:
        is_idle = isinstance(stmt, Store) and not unchanged.isdisjoint(stmt.value.variables)
        return () if is_idle else inlined.get(stmt, stmt)  # type: ignore[call-overload]

    return replace(kernel, body=visit.transform(kernel.body, change))


def _index(register: str, call: Intrinsic, kernel: Kernel) -> Expr:
    """The launch has other extents than the program: its threads are in one row, and its blocks in any order."""
    name, axis = register[1:-2], "xyz".index(register[-1])
    block, blocks, size = kernel.blocks[axis], kernel.grid[axis], build.const(kernel.cluster[axis])
    return {
        "tid": build.unflatten(kernel.thread, call.op.block[::-1])[2 - axis],
        "ntid": build.const(call.op.block[axis]),
        "ctaid": block,
        "nctaid": blocks,
        "clusterid": build.binary("floordiv", block, size),
        "nclusterid": build.binary("floordiv", blocks, size),
        "cluster_ctaid": build.binary("floormod", block, size),
        "cluster_nctaid": size,
    }[name]


def _inlined(call: Intrinsic, compiled: Compiled, kernel: Kernel, scope: Scope) -> Intrinsic:
    """Keeps only the operands that the PTX reads, and the outputs that it may change."""
    wrapper, body = compiled.wrapper, compiled.body
    args, inputs, text = list(call.args), list(wrapper.inputs), body.text
    for register in body.indices:
        text = text.replace(register, f"<IN {len(inputs)}>")
        inputs.append(((len(args),), 0))
        args.append(build.cast(_index(register, call, kernel), UINT32))

    def bounds(number: int) -> Bounds:
        (position, *more), half = inputs[number]
        is_plain = args[position].dtype.is_integer and args[position].dtype.bits >= 32 and not (more or half)
        return scope.bounds(args[position]) if is_plain else (0, 1 << 32)

    barriers = tuple(replace(body, text=text).barriers(bounds))
    # A value of 64 bits is given back whole, if either half is.
    changed = {word[0] for number, word in enumerate(wrapper.outputs) if number not in body.kept}
    given = [number for number, word in enumerate(wrapper.outputs) if word[0] in changed]
    for number in (number for number in given if number in body.kept):
        text = f"{{ .reg .b32 half; mov.b32 half, <IN {body.kept[number]}>; {text} mov.b32 <OUT {number}>, half; }}"
    read = sorted(set(map(int, re.findall(r"<IN (\d+)>", text))))
    numbers = {f"<OUT {number}>": place for place, number in enumerate(given)}
    numbers |= {f"<IN {number}>": max(len(given), 1) + place for place, number in enumerate(read)}
    text = re.sub(r"<(IN|OUT) \d+>", lambda mark: f"${numbers[mark[0]]}", text)

    def compacted(chosen: list[Word]) -> tuple[list[int], tuple[Word, ...]]:
        kept = {position: None for positions, _ in chosen for position in positions}
        places = {position: place for place, position in enumerate(kept)}
        return list(kept), tuple((tuple(places[n] for n in positions), half) for positions, half in chosen)

    taken, ins = compacted([inputs[number] for number in read])
    made, outs = compacted([wrapper.outputs[number] for number in given])
    return Intrinsic(
        Inline(re.sub(r"\W+", "_", call.op.name).strip("_"), replace(body, text=text, kept={}), ins, outs, barriers),
        tuple(call.outputs[position] for position in made),
        tuple(args[position] for position in taken),
        call.reads if body.opcodes else (),
        call.writes if body.writes else (),
        loc=call.loc,
    )


def call(builder: Memory, stmt: Intrinsic) -> list[Expr]:
    """Gives the outputs. Of the threads that run one iteration, only one makes a call that gives nothing."""
    op, values = stmt.op, [builder.evaluate(arg) for arg in stmt.args]
    inputs = []
    for positions, half in op.inputs:
        word = words.packed([values[position] for position in positions])
        inputs.append(build.cast(build.binary("shr", word, 32) if half else word, UINT32))
    params = [(f"x{n}", UINT32) for n in range(len(inputs))]
    guard = build.all_of((*builder.guard, *[builder.writer] * (not op.outputs and not op.is_collective)))
    lines = [op.body.text]
    if guard is not build.TRUE and not op.body.is_harmless:
        zeros = [f"mov.b32 ${n}, 0;" for n in range(len(op.outputs))]
        lines = ["{", *zeros, f"@!${max(len(op.outputs), 1) + len(inputs)} bra skipped;", *lines, "skipped: }"]
        inputs, params = [*inputs, guard], [*params, ("guard", BOOL)]
    acts = bool(op.body.opcodes) or op.varies
    assembly = Assembly(op.name, tuple(lines), tuple(params), (UINT32,) * len(op.outputs))
    results = builder.run(assembly, *inputs, hint=op.name, acts=acts)
    if op.body.writes:
        builder.recent = {}
    halves: dict[tuple[int, ...], list[Var]] = {}
    for (positions, _), result in zip(op.outputs, results, strict=True):
        halves.setdefault(positions, []).append(result)
    outputs = []
    for positions, parts in halves.items():
        wide = (build.binary("shl", build.cast(part, UINT64), 32 * n) for n, part in enumerate(parts))
        word = parts[0] if len(parts) == 1 else reduce(lambda a, b: build.binary("or", a, b), wide)
        outputs += [_unpacked(word, place, stmt.outputs[position]) for place, position in enumerate(positions)]
    return outputs


def _unpacked(word: Expr, place: int, like: Var) -> Expr:
    if like.dtype is BOOL:
        return build.cast(build.binary("and", build.binary("shr", word, 8 * place), 255), BOOL)
    return words.field(word, place, like.dtype)
