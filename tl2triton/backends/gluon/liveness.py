"""Which on-chip buffers hold something that is still to be read, and so how many registers fragments take."""

from __future__ import annotations

from collections.abc import Iterator

from tl2triton.backends.gluon.prefetch import whole_stores
from tl2triton.ir import visit
from tl2triton.ir.expr import Buffer, Space
from tl2triton.ir.stmt import Block, For, If, Stmt, While

Live = frozenset[Buffer]


def overwritten(stmt: Stmt) -> set[Buffer]:
    """The buffers of which a tile operation leaves nothing old."""
    tiles = (x for x in visit.tiles(stmt) if x.element is visit.target_of(stmt))
    whole = {x.target.buffer for x in tiles if sorted(x.extents) == sorted(x.target.buffer.dims)}
    return (whole | {store.target.buffer for store in whole_stores(stmt)}) - visit.read((stmt,))


def _before(stmt: Stmt, after: Live) -> Live:
    own = frozenset(load.buffer for load in visit.loads_of(stmt))
    if isinstance(stmt, If):
        return own.union(*(_live_before(arm, after) for arm in visit.blocks(stmt)))
    if isinstance(stmt, For | While):
        return own | after | _live_before(stmt.body, frozenset())
    return after - overwritten(stmt) | visit.read((stmt,))


def _live_before(body: Block, after: Live) -> Live:
    for stmt in reversed(body):
        after = _before(stmt, after)
    return after


def _sets(body: Block, after: Live) -> Iterator[Live]:
    for stmt in reversed(body):
        before = _before(stmt, after)
        if isinstance(stmt, If | For | While):
            for block in visit.blocks(stmt):
                yield from _sets(block, after if isinstance(stmt, If) else before)
        yield before
        after = before


def fragment_words(body: Block) -> int:
    """The most 32-bit words that all threads together keep in matrices, between two statements."""
    sizes = (sum(x.nbytes for x in live if x.space is Space.FRAGMENT and x.count > 512) for live in _sets(body, Live()))
    return max(sizes, default=0) // 4
