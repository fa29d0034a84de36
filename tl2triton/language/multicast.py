"""A multicast gives each block of its mask the part of a tensor that the lowest rank there names.

Here each of them works out that part and loads it for itself. So none waits for another, and any device can run it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from tl2triton.errors import CompileError, Location, UnsupportedError
from tl2triton.frontend import arrays, values
from tl2triton.frontend.builder import current
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import BOOL
from tl2triton.ir.expr import Buffer, Expr, Var
from tl2triton.ir.printer import show
from tl2triton.ir.stmt import Atomic, Block, For, Let
from tl2triton.language import launch


class _Cluster:
    def __init__(self) -> None:
        self.builder = builder = current()
        self.sizes, self.blocks = builder.launched().cluster, builder.launched().kernel.blocks
        self.lets = {x.var: x.value for frame in builder.frames for x in frame.items if isinstance(x, Let)}
        self.starts = {frame.head.var: frame.head.start for frame in builder.frames if isinstance(frame.head, For)}

    def indices(self, rank: int) -> dict[Var, Expr]:
        """Those of the block with a rank."""
        places = zip(self.blocks, self.sizes, build.unflatten(build.const(rank), self.sizes[::-1])[::-1], strict=True)
        return {var: build.add(build.mul(build.binary("floordiv", var, n), n), at) for var, n, at in places if n > 1}

    def moved(self, node: Expr, indices: dict[Var, Expr]) -> Expr:
        """What an expression comes to in another block, at the same step of the same loops."""
        known = dict(indices)
        for var in node.variables:
            if var in self.starts:
                known[var] = build.add(var, build.sub(self.moved(self.starts[var], indices), self.starts[var]))
            elif var in self.lets and not any(load.buffer.on_chip for load in self.lets[var].loads):
                value = self.moved(self.lets[var], indices)
                known[var] = var if value is self.lets[var] else value
        changed = visit.substitute(node, known)
        return node if changed is node else self.builder.scope.simplify(changed)

    def check_alike(self, held: set[Var | Buffer], loc: Location | None, body: Block) -> Block:
        """Another block's value of a mutable variable is known only if it is the same in all of them."""
        differing: set[Var | Buffer] = set()
        ranks = [self.indices(rank) for rank in range(math.prod(self.sizes))]

        def differs(node: Expr) -> bool:
            forms = {Scope().simplify(visit.substitute(node, indices)) for indices in ranks}
            return len(forms) > 1 or not differing.isdisjoint((*node.variables, *(x.buffer for x in node.loads)))

        def flow(block: Block, inside: bool) -> None:
            for stmt in block:
                own = isinstance(stmt, Atomic) or any(map(differs, visit.expressions(stmt)))
                differing.update(visit.bound_by(stmt) if own else ())
                differing.update(target.buffer for target in visit.targets_of(stmt) if own or inside)
                for inner in visit.blocks(stmt):
                    flow(inner, own or inside)

        count = -1
        while held and count != (count := len(differing)):
            flow(body, False)
        for item in sorted(held & differing, key=lambda item: item.name):
            message = (
                f"the source of this multicast depends on {item.name}, which may differ between a cluster's blocks"
            )
            raise UnsupportedError(message, loc, "compute it from T.get_cluster_id(), or straight from a block's index")
        return body


def multicast(src: Any, mask: Any) -> Any:
    """The part of a tensor that this block gets."""
    if mask is None or not (bits := values.static(mask, "cluster_mask")):
        return src
    builder, cluster, source = current(), _Cluster(), arrays.region(src, "the source of a multicast")
    count = math.prod(cluster.sizes)
    if not 0 < bits < 1 << count or source.array.buffer.on_chip:
        raise CompileError(f"a multicast takes a tensor and a mask of {count} bit(s), got {bits:#b}")
    leader, *others = (cluster.indices(rank) for rank in range(count) if bits >> rank & 1)
    for test in (frame.condition for frame in builder.frames if frame.kind == "branch"):
        if any(Scope().simplify(visit.substitute(builder.expanded(test), x)) is build.FALSE for x in others):
            message = f"`{show(test)}` keeps a block of the mask from this multicast"
            raise UnsupportedError(message, hint="let each of them make the call; only the lowest rank's source counts")
    theirs = [cluster.moved(index, leader) for index in source.origin]
    held: set[Var | Buffer] = {load.buffer for index in theirs for load in index.loads if load.buffer.on_chip}
    held.update(*(index.variables.difference(cluster.blocks, cluster.starts) for index in theirs))
    builder.launched().rewrites.append(partial(cluster.check_alike, held, builder.here()))
    is_masked = build.cast(values.expr(bits >> launch.block_rank_in_cluster() & 1), BOOL)
    pairs = zip(theirs, source.origin, strict=True)
    origin = theirs if len(others) + 1 == count else [build.select(is_masked, new, own) for new, own in pairs]
    return replace(source, origin=tuple(origin))
