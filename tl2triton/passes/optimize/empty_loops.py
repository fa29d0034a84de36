"""Puts a branch round a loop that leaves its product running, if the loop may have no steps.

Triton waits for the last product after the loop, where the way round an empty loop has already joined. ptxas then
finds the accumulator set on that way, and waits for every instruction of every product. A branch keeps the wait in.
"""

from __future__ import annotations

from dataclasses import replace

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, transform_scoped
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import For, Gemm, If, Stmt
from tl2triton.passes.analysis.footprint import Footprint, has_product
from tl2triton.passes.analysis.uniformity import Uniformity
from tl2triton.passes.context import Context


def skip_empty_loops(kernel: Kernel, context: Context) -> Kernel:
    # Triton flattens no loop under a branch into the loop over blocks.
    if not context.may_reshape_products or context.options.persistent or not has_product(kernel.body):
        return kernel
    if Footprint(kernel, context).waits():
        return kernel
    varies = Uniformity(kernel)

    def change(loop: Stmt, scope: Scope) -> Stmt:
        if not isinstance(loop, For) or not any(isinstance(stmt, Gemm) for stmt in loop.body):
            return loop
        start, stop = (build.cast(bound, loop.var.dtype) for bound in (loop.start, loop.stop))
        runs = build.binary("gt", stop, start)
        if (build.as_int(loop.step) or 0) <= 0 or runs.loads or any(map(varies, visit.expressions(loop))):
            return loop
        return loop if scope.proves(runs) else If(runs, (loop,), loc=loop.loc)

    return replace(kernel, body=transform_scoped(kernel.body, context.scope(kernel), change))
