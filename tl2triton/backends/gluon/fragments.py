"""Puts fragments in registers, and converts through shared memory where layouts disagree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tl2triton.backends.gluon.exchange import across_warps
from tl2triton.backends.gluon.inference import Inference
from tl2triton.backends.gluon.layouts import Layout
from tl2triton.backends.gluon.reductions import over
from tl2triton.backends.gluon.refusal import Inexpressible
from tl2triton.backends.gluon.sites import Access, Site
from tl2triton.backends.gluon.stmts import Combine, Plan, Registers
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.printer import brief
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, Stmt, Store
from tl2triton.passes.context import Context


def assign_layouts(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """Afterwards each access to a fragment goes through a view that `plan.registers` knows."""
    while True:
        inference = Inference(kernel, context, plan)
        inference.run()
        misses = list(_misses(inference))
        moved = {access.load.buffer: access for site, access in misses if not _can_copy(site, access, inference)}
        if not moved:
            break
        kernel = _in_shared_memory(kernel, moved, context, plan)
    plan.layouts = inference.layouts
    kernel = _with_copies(misses, inference, context)
    kernel = replace(
        kernel,
        body=visit.transform(
            kernel.body, lambda s: across_warps(s, kernel.thread, plan) if isinstance(s, Combine) else s
        ),
    )
    inference = Inference(kernel, context, plan)
    inference.run()
    plan.layouts = inference.layouts
    for buffer in inference.users:
        if buffer.loc and buffer not in plan.partials:
            layout = plan.layouts[buffer]
            copies = f", and {layout.holders.max()} threads hold each" if layout.is_replicated else ""
            context.note(
                "buffer", buffer.name, "registers", f"a thread holds {layout.slots} elements{copies}", buffer.loc
            )
    return _with_registers(inference)


def _misses(inference: Inference) -> Iterator[tuple[Site, Access]]:
    for users in inference.users.values():
        yield from ((site, x) for site, x in users if not inference.registers_of(site, x, inference.layout_of(site)))


def _can_copy(site: Site, access: Access, inference: Inference) -> bool:
    """Whether a copy made just before a statement can serve one of its reads."""
    buffer = access.load.buffer
    held = inference.layouts.get(buffer)
    if held is None or buffer in visit.written((site.stmt,)) or not held.is_whole:
        return False
    region = _copy_point(site, buffer, inference).region
    return region.is_converged and not (held.primary.valid.any(1) & ~region.active).any()


def _copy_point(site: Site, buffer: Buffer, inference: Inference) -> Site:
    """The outermost statement around a site that leaves a fragment as it is, and runs wherever the site does."""
    around = (pair for pair in inference.regions if pair[0] is site.stmt or _encloses(pair[0], site.stmt))
    candidates = [(stmt, region) for stmt, region in around if buffer not in visit.written((stmt,))]
    held = inference.layouts[buffer].primary.valid.any(1)
    reached = [pair for pair in candidates if pair[1].is_converged and not (held & ~pair[1].active).any()] or candidates
    stmt, region = next((pair for pair in reached if isinstance(pair[0], For)), reached[-1])
    return Site(stmt, region, (), (), ())


def _encloses(outer: Stmt, inner: Stmt) -> bool:
    return bool(visit.blocks(outer)) and any(stmt is inner for stmt in visit.walk((outer,)))


def _in_shared_memory(kernel: Kernel, moved: dict[Buffer, Access], context: Context, plan: Plan) -> Kernel:
    homes = {buffer: replace(buffer, space=Space.SHARED) for buffer in moved}
    for buffer, access in moved.items():
        if buffer in plan.partials and plan.partials[buffer].propagate_nan:
            raise Inexpressible("no atomic passes on NaN as this reduction must", access.stmt.loc)
        reason = f"no layout gives each thread its own {brief(access.load)}"
        context.note("buffer", buffer.name, "shared memory, not registers", reason, access.stmt.loc)

    def change(node: Expr) -> Expr:
        return Load(homes[node.buffer], node.indices) if isinstance(node, Load) and node.buffer in homes else node

    body = visit.transform(kernel.body, lambda stmt: () if isinstance(stmt, Combine) and stmt.buffer in homes else stmt)
    return replace(kernel, body=visit.rewrite_block(body, change))


def _rewritten(stmt: Stmt, loads: dict[Expr, Buffer]) -> Stmt:
    """A statement whose own accesses go to other buffers."""

    def change(node: Expr) -> Expr:
        if not node.loads:
            return node
        operands = tuple(map(change, node.operands))
        return Load(loads[node], operands) if node in loads else build.rebuild(node, operands)

    return visit.map_expressions(stmt, change)


def _rebuilt(body: Block, own: dict[Stmt, dict[Expr, Buffer]], before: dict[Stmt, list[Stmt]]) -> Iterator[Stmt]:
    for stmt in body:
        yield from before.get(stmt, ())
        changed = _rewritten(stmt, own[stmt]) if stmt in own else stmt
        yield visit.map_blocks(changed, lambda block: _rebuilt(block, own, before))


def _with_copies(misses: list[tuple[Site, Access]], inference: Inference, context: Context) -> Kernel:
    plan, kernel = inference.plan, inference.kernel
    copies: dict[tuple[Stmt, Buffer], Buffer] = {}
    own: dict[Stmt, dict[Expr, Buffer]] = defaultdict(dict)
    before: dict[Stmt, list[Stmt]] = defaultdict(list)
    for site, access in misses:
        buffer = access.load.buffer
        point = _copy_point(site, buffer, inference).stmt
        if (point, buffer) not in copies:
            copy = copies[point, buffer] = replace(buffer, name=f"{buffer.name}_copy", space=Space.SHARED, loc=None)
            plan.temporaries.add(copy)
            loop, element = over(copy, access.stmt)
            loop = loop if loop.axes else replace(loop, axes=(Var("i"),), extents=(build.const(1),))
            held = plan.layouts[buffer].primary
            plan.layouts[loop.axes[0]] = held if buffer.shape else Layout.of((1,), [0 * held.flat], held.valid[:, 0])
            before[point].append(replace(loop, body=(Store(element, Load(buffer, element.indices), loc=loop.loc),)))
            reason = f"other threads hold {brief(access.load)}"
            context.note(
                "buffer", buffer.name, "its layout is converted through shared memory", reason, access.stmt.loc
            )
        own[access.stmt][access.load] = copies[point, buffer]
    return replace(kernel, body=tuple(_rebuilt(kernel.body, own, before)))


def _with_registers(inference: Inference) -> Kernel:
    plan = inference.plan
    own: dict[Stmt, dict[Expr, Buffer]] = defaultdict(dict)
    for buffer, users in inference.users.items():
        for site, access in users:
            registers = inference.registers_of(site, access, inference.layout_of(site))
            assert registers, f"{brief(access.load)} has no register"
            view = own[access.stmt].setdefault(access.load, replace(buffer, base=buffer))
            plan.registers[view] = _merged(plan.registers.get(view), registers, access)
    return replace(inference.kernel, body=tuple(_rebuilt(inference.kernel.body, own, {})))


def _merged(known: Registers | None, more: Registers, access: Access) -> Registers:
    """A statement may name one element several times, under different conditions."""
    if known is None:
        return more
    tables = {step: np.maximum(table, more.of_step[step]) for step, table in known.of_step.items()}
    for registers in (known, more):
        if any(((table >= 0) & (table != tables[step])).any() for step, table in registers.of_step.items()):
            raise Inexpressible(f"threads hold {brief(access.load)} in different registers", access.stmt.loc)
    return Registers(known.counters, tables)
