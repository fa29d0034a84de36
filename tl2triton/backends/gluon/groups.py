"""Sizes the consumers' work: the tiles of their products, and the warp groups that divide them."""

from __future__ import annotations

from dataclasses import replace

from tl2triton.backends.gluon.liveness import fragment_words
from tl2triton.backends.gluon.products import WARP_GROUP
from tl2triton.backends.gluon.refusal import Crowded, Inexpressible
from tl2triton.backends.gluon.stages import least_bytes
from tl2triton.backends.gluon.stmts import Plan
from tl2triton.backends.gluon.threads import shows_threads
from tl2triton.ir import visit
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Gemm
from tl2triton.passes.analysis.footprint import blocks_per_sm
from tl2triton.passes.context import Context
from tl2triton.passes.optimize.coarsen import fuse_steps, merge_blocks
from tl2triton.passes.optimize.masks import confine_masks, fold_accumulators
from tl2triton.passes.optimize.strength import cheapen_conversions

_WORDS = {1: 184, 2: 184, 3: 112}
"""By the number of groups, what each thread's fragments may take of its registers."""
_WORDS_ALONE = 224
"""The same with no producer."""
_SLACK = 16
"""With this many more, a few spills cost less than a producer gains."""


def fits_registers(words: int, threads: int) -> bool:
    return words <= _WORDS[threads // WARP_GROUP] * threads


def reshape_products(kernel: Kernel, context: Context, plan: Plan) -> Kernel:
    """The rewrites of products that the tile back end makes too. They take no account of threads."""
    if plan.owned:
        return kernel
    kernel = fold_accumulators(kernel, context)
    if not shows_threads(kernel):
        kernel = fuse_steps(merge_blocks(kernel, context, hides_waits=True), context)
    return cheapen_conversions(confine_masks(kernel, context), context)


def choose_groups(kernel: Kernel, context: Context) -> Kernel:
    """One group, if a multiprocessor then holds several blocks. Else two, which hide each other's waits."""
    words = fragment_words(kernel.body)
    products = [stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, Gemm)]
    if not shows_threads(kernel) and 2 * sum(x.c.extents[0] % 64 == 0 for x in products) > len(products):
        is_tall = sum(x.c.extents[0] % 128 == 0 for x in products) * 2 > len(products)
        shares = blocks_per_sm(kernel, context) > 1 and 2 * least_bytes(kernel) < context.facts.target.shared_bytes
        is_one = fits_registers(words, WARP_GROUP) and (shares or not is_tall)
        is_three = kernel.threads == 3 * WARP_GROUP and all(x.c.extents[0] % 192 == 0 for x in products)
        threads = WARP_GROUP * (3 if is_three else 1 if is_one else 2)
        if threads > kernel.threads and not is_tall and words <= _WORDS_ALONE * kernel.threads:
            raise Crowded("one warp group needs all its registers, and two could not divide the rows", kernel.loc)
        if threads != kernel.threads:
            reason = "several blocks then share a multiprocessor" if is_one else "they divide the accumulators"
            context.note("launch", kernel.name, f"{threads} threads", reason, kernel.loc)
        kernel = replace(kernel, threads=threads)
    if kernel.threads % WARP_GROUP or kernel.threads // WARP_GROUP not in _WORDS:
        raise Inexpressible("a producer serves one to three whole warp groups", kernel.loc)
    if words > (_WORDS[kernel.threads // WARP_GROUP] + _SLACK) * kernel.threads:
        raise Crowded("the fragments leave no registers for a producer", kernel.loc)
    return kernel
