"""The planner's reasons to give a kernel to this back end: what is slow as whole tiles, or gains from a producer.

Triton is at its best on a plain GEMM, and on tiles that stream through once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tl2triton.backends.gluon.divergence import Divergence, Region
from tl2triton.backends.gluon.irregular import has_split_runs, is_block, is_scattered
from tl2triton.backends.gluon.prefetch import source_of
from tl2triton.backends.gluon.products import WARP_GROUP
from tl2triton.backends.gluon.short_blocks import merging_factor
from tl2triton.backends.gluon.sites import Site, sites_of
from tl2triton.backends.gluon.specialize import may_specialize
from tl2triton.errors import Location
from tl2triton.ir import visit
from tl2triton.ir.algebra import Scope, padded
from tl2triton.ir.expr import Op, Space
from tl2triton.ir.printer import brief
from tl2triton.ir.program import Kernel
from tl2triton.ir.schedule import Copy
from tl2triton.ir.stmt import Atomic, Collective, For, Gemm, If, Intrinsic, Parallel, Reduce, Stmt, Store, While
from tl2triton.lir.nodes import DescriptorArg, LoweredKernel
from tl2triton.passes.analysis.rewriting import inlined
from tl2triton.passes.analysis.trips import constant_trips
from tl2triton.passes.context import Context
from tl2triton.passes.serialize.skeleton import is_wait

_MANY_PRODUCTS = 6
_MOST_PADDING = 1.5
_LARGE = 128
"""The fewest iterations of a loop whose accesses matter."""


@dataclass(frozen=True)
class Cliff:
    reason: str
    loc: Location | None


def find_cliff(kernel: Kernel, context: Context) -> Cliff | None:
    divergence = Divergence(kernel, context)
    regions = list(divergence.regions(kernel.body))
    for raw in (stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, Intrinsic)):
        return Cliff("its threads name their own instructions", raw.loc)
    products = [stmt for stmt, _ in regions if isinstance(stmt, Gemm)]
    if products and kernel.threads < WARP_GROUP:
        return Cliff("its products are for fewer warps than Triton would use", products[0].loc)
    for stmt, region in regions:
        sites = sites_of(stmt, region)
        others = (
            _beside_products(stmt, region, products, divergence.scope)
            if products
            else _without_products(stmt, sites, divergence)
        )
        for cliff in (*_in_any_kernel(stmt, region, sites, divergence), *others):
            return cliff
    for stmt, region in regions:
        for site in sites_of(stmt, region):
            for cliff in _slow_accesses(site, bool(products), divergence):
                return cliff
    if not products and merging_factor(kernel, context) > 1:
        return Cliff("its blocks have too little to load", kernel.loc)
    return None


def _slow_accesses(site: Site, has_products: bool, divergence: Divergence) -> Iterator[Cliff]:
    """Beside products only the stores count, and only those of a step's or a block's worth of elements."""
    scope = divergence.scope
    for access in site.accesses:
        name, loc = access.load.buffer.name, access.stmt.loc
        if access.load.buffer.on_chip or (has_products and not (access.writes and site.count >= _LARGE)):
            continue
        if not site.axes and divergence(access.load):
            yield Cliff(f"each thread has its own place in {name}", loc)
        if site.count >= _LARGE and has_split_runs(site, access, scope):
            yield Cliff(f"a mask would narrow the accesses to {name}", loc)
        if site.count >= _LARGE and is_scattered(site, access, scope):
            yield Cliff(f"neighbouring iterations do not touch neighbours in {name}", loc)
        if site.axes and not has_products and len(access.loops) > len(site.region.loops):
            yield Cliff(f"each iteration runs a loop of its own over {name}", loc)


def _suits_wgmma(product: Gemm) -> bool:
    """The blocks of a short and wide 8-bit product are merged, or else it is transposed."""
    rows, columns = product.c.extents
    return rows % 64 == 0 or (columns % 64 == 0 and product.a.element.dtype.bits == 8)


def _product_loops(kernel: Kernel) -> list[Stmt]:
    """Those that load tiles and have a product for wgmma."""
    loops = (
        x for x in visit.walk(kernel.body) if isinstance(x, While) or (isinstance(x, For) and constant_trips(x) != 1)
    )
    return [
        loop
        for loop in loops
        if not all(buffer.on_chip for buffer in visit.read(loop.body))
        and any(isinstance(x, Gemm) and _suits_wgmma(x) for x in visit.walk(loop.body))
    ]


def find_gain(kernel: Kernel, context: Context) -> Cliff | None:
    """What a producer would speed up: a loop of loads and products that has more to do than a plain GEMM's."""
    if not may_specialize(kernel, context) or not (loops := _product_loops(kernel)):
        return None
    stmts, inside = list(visit.walk(kernel.body)), set(visit.walk(loops))
    first, *others = (stmt for stmt in stmts if isinstance(stmt, Gemm))
    if others:
        return Cliff("its products can run beside its arithmetic and its loads", first.loc)
    if first.a.element.dtype.bits == 8:
        return Cliff("its 8-bit products leave little time for anything else", first.loc)
    for stmt in visit.walk(x for x in stmts if isinstance(x, Parallel)):
        if stmt in inside and isinstance(stmt, Store | Atomic) and not source_of(stmt.value):
            return Cliff("its product can run beside its arithmetic and its loads", stmt.loc)
        if isinstance(stmt, If) and not all(buffer.on_chip for buffer in visit.written((stmt,))):
            return Cliff("its masked results can leave by TMA", stmt.loc)
    return None


def find_slow_load(kernel: Kernel, context: Context, tiles: LoweredKernel) -> Cliff | None:
    """A plain GEMM's operand that the tile back end would not load by TMA."""
    described = {arg.buffer.root for arg in tiles.args if isinstance(arg, DescriptorArg)}
    for stmt in visit.walk(_product_loops(kernel)) if may_specialize(kernel, context) else ():
        if isinstance(stmt, Store) and (source := source_of(stmt.value)) and source.buffer.root not in described:
            return Cliff(f"whole tiles would load {source.buffer.name} with the threads that multiply", stmt.loc)
    return None


def _in_any_kernel(stmt: Stmt, region: Region, sites: list[Site], divergence: Divergence) -> Iterator[Cliff]:
    if isinstance(stmt, For | While) and not divergence.inside(stmt, Region(region.active))[0].is_converged:
        yield Cliff("threads leave a loop at different times", stmt.loc)
    for access in () if isinstance(stmt, Gemm) else (access for site in sites for access in site.accesses):
        load, loc = access.load, access.stmt.loc
        if load.buffer.space not in (Space.SHARED, Space.FRAGMENT):
            continue
        if isinstance(access.stmt, Atomic) and access.stmt.result and load is access.stmt.target:
            yield Cliff(f"an atomic on {load.buffer.name} gives its old value", loc)
        counters = {loop.var for loop in access.loops if not loop.stages}
        if any(counters & inlined(index, divergence.scope).variables for index in load.indices[-2:]):
            yield Cliff(f"a serial loop walks through {brief(load)}", loc)


def _beside_products(stmt: Stmt, region: Region, products: list[Gemm], scope: Scope) -> Iterator[Cliff]:
    if len(products) >= _MANY_PRODUCTS:
        yield Cliff(f"{len(products)} products pass tiles to one another", products[0].loc)
    if is_wait(stmt) and len(products) > 1:
        yield Cliff("warp roles hand several products' operands over in shared memory", stmt.loc)
    if isinstance(stmt, Gemm) and any(
        isinstance(x.element, Op) and x.element.name == "select" for x in (stmt.a, stmt.b)
    ):
        yield Cliff("a product's operand is put together element by element", stmt.loc)
    updates = (x for x in visit.walk((stmt,)) if isinstance(x, Atomic) and not x.target.buffer.on_chip)
    is_step = isinstance(stmt, Parallel) and region.loops and len(products) > 2
    if is_step and not all(is_block(update.target, stmt, scope) for update in updates):
        yield Cliff("each step of a chain of products ends in scattered atomics", stmt.loc)


def _without_products(stmt: Stmt, sites: list[Site], divergence: Divergence) -> Iterator[Cliff]:
    if isinstance(stmt, Collective):
        yield Cliff("threads exchange values", stmt.loc)
    if isinstance(stmt, Copy) and stmt.unit == "cp_async" and not stmt.awaited:
        yield Cliff("shared memory is filled ahead by hand", stmt.loc)
    if isinstance(stmt, For) and stmt.stages > 1:
        yield Cliff("a pipelined loop's loads feed no product", stmt.loc)
    elif isinstance(stmt, For | While) and any(map(visit.is_tile_operation, visit.walk(stmt.body))):
        yield Cliff("each step of a loop would wait for its own loads and reductions", stmt.loc)
    if isinstance(stmt, Reduce) and any(n > 1 for n in stmt.source.extents[stmt.axis + 1 :]):
        yield Cliff("a reduction runs down the columns of a tile", stmt.loc)
    for site in sites:
        if math.prod(map(padded, site.extents)) > _MOST_PADDING * site.count and site.count > 1 << 10:
            yield Cliff("a large tile would be much padded", stmt.loc)
        for access in site.accesses:
            buffer = access.load.buffer
            if buffer.space is Space.LOCAL and buffer.count > 1:
                yield Cliff(f"each thread has an array, {buffer.name}", access.stmt.loc)
            elif buffer.on_chip and access.is_atomic:
                yield Cliff(f"many iterations update each element of {buffer.name}", access.stmt.loc)
            elif buffer.on_chip and any(inlined(index, divergence.scope).loads for index in access.load.indices):
                yield Cliff(f"{buffer.name} is indexed by loaded values", access.stmt.loc)
