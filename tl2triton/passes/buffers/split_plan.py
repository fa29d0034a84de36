"""Decides where buffers are cut.

An access ties a dimension of a buffer to the loop axis that runs along it. A cut on either is a cut on both, so the
dimensions and axes that are tied together form a group, which is cut as a whole or not at all.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope, padded
from tl2triton.ir.expr import Buffer, Expr, Load, Op, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, Gemm, Parallel, Reduce, Scan, Stmt, Tile, While
from tl2triton.passes.analysis.rewriting import own_loads, thread_bound
from tl2triton.passes.analysis.uniformity import Uniformity, axes_inside

_MAX_PIECES = 64
_MAX_SPLITS = 16
"""The most pieces that one loop axis is split into."""
_MIN_RUN_BYTES = 32
"""A shorter run of global memory wastes part of each transaction."""
_MIN_PRODUCT_SIDE = 16
_FAST_PRODUCT_SIDE = 64
"""The fastest product instructions need this many rows, and narrower products cost more than slicing saves."""

Dimension = tuple[Buffer, int]
Line = Var | Dimension
"""What can be cut: a loop axis, or a dimension of a buffer."""


def pieces(cuts: Iterable[int], extent: int) -> list[range]:
    return [range(start, stop) for start, stop in itertools.pairwise(sorted({0, *cuts, extent}))]


def shared_axes(stmt: Stmt) -> list[tuple[Var, ...]]:
    """The axes that a statement can be split along. Those of different tiles that run together are in one tuple."""
    if isinstance(stmt, Parallel):
        return [(axis,) for axis in stmt.axes]
    if isinstance(stmt, Gemm):
        (m, k), (inner, n), (rows, columns) = stmt.a.axes, stmt.b.axes, stmt.c.axes
        return [(m, rows), (n, columns), (k, inner)]
    if not isinstance(stmt, Reduce | Scan):
        return []
    along = stmt.source.axes[stmt.axis]
    others = ([axis for axis in stmt.source.axes if axis is not along], list(stmt.target.axes))
    if isinstance(stmt, Scan):
        del others[1][stmt.axis]
        return list(zip(*others, strict=True))
    return [*zip(*others, strict=True), (along,)]


@dataclass(frozen=True)
class _Access:
    """An index from `first + step * (axis // repeat)` to `spread` more than that. With no axis, `first` and more."""

    line: Dimension
    first: int
    spread: int
    depth: int
    axis: Var | None = None
    step: int = 1
    repeat: int = 1


@dataclass
class _Group:
    lines: list[Line] = field(default_factory=list)
    accesses: list[_Access] = field(default_factory=list)


Cuts = dict[Line, set[int]]
Rule = Callable[["Survey", _Group], Cuts]


class Survey:
    """How a kernel's loop axes run over its on-chip buffers."""

    def __init__(self, kernel: Kernel, scope: Scope) -> None:
        self.scope = scope
        self.extents: dict[Line, int] = {}
        self.same: dict[Var, Var] = {}
        """For each axis that can be split, the first of those that run with it."""
        self.owners: dict[Var, tuple[Stmt, int]] = {}
        self.shortest: dict[Var, int] = {}
        self.accesses: list[_Access] = []
        bound = thread_bound(kernel, Uniformity(kernel))
        self.fixed = set(visit.buffers(bound))
        self._walk(kernel.body, 0, set(visit.walk(bound)))

    def _walk(self, body: Block, depth: int, bound: set[Stmt]) -> None:
        for stmt in body:
            extents = axes_inside(stmt, {})
            for axes in shared_axes(stmt) if stmt not in bound and not _overwrites_operand(stmt) else ():
                self.same.update(dict.fromkeys(axes, axes[0]))
                self.extents[axes[0]], self.owners[axes[0]] = extents[axes[0]], (stmt, depth)
                self.shortest[axes[0]] = 1
            for load in own_loads(stmt):
                if load.buffer.on_chip:
                    self._on_chip(load, depth)
                elif load.indices:
                    for var in load.indices[-1].variables & self.same.keys():
                        self._keep_runs(var, _MIN_RUN_BYTES * 8 // load.dtype.bits)
            for block in visit.blocks(stmt):
                self._walk(block, depth + isinstance(stmt, For | While), bound)

    def _keep_runs(self, var: Var, length: int) -> None:
        self.shortest[self.same[var]] = max(self.shortest[self.same[var]], length)

    def _on_chip(self, load: Load, depth: int) -> None:
        for dim, (index, extent) in enumerate(zip(load.indices, load.buffer.dims, strict=True)):
            self.extents[load.buffer, dim] = extent
            self.accesses.append(access := self._access((load.buffer, dim), index, depth))
            for var in index.variables & self.same.keys():
                if self.same[var] is not access.axis:
                    # Short pieces of this axis would each have to search the whole tile.
                    self._keep_runs(var, _MIN_PRODUCT_SIDE)

    def _access(self, line: Dimension, index: Expr, depth: int) -> _Access:
        form = self.scope.linear(index)
        low, high = self.scope.range_of(form)
        if form.terms:
            atom = max(form.terms, key=form.terms.__getitem__)
            divided = isinstance(atom, Op) and atom.name == "floordiv"
            var, repeat = (atom.operands[0], build.as_int(atom.operands[1]) or 0) if divided else (atom, 1)
            first, last = self.scope.range_of(form.partition(lambda term: term is atom)[1])
            if isinstance(var, Var) and var in self.same and repeat > 0 and last - first < form.terms[atom]:
                return _Access(line, first, last - first, depth, self.same[var], form.terms[atom], repeat)
        return _Access(line, low, high - low, depth)

    def groups(self) -> Iterator[_Group]:
        ties: dict[Line, list[_Access]] = defaultdict(list)
        for access in self.accesses:
            ties[access.line].append(access)
            if access.axis:
                ties[access.axis].append(access)
        for start in list(ties):
            group, pending = _Group(), [start]
            while pending:
                if accesses := ties.pop(line := pending.pop(), None):
                    group.lines.append(line)
                    group.accesses += () if isinstance(line, Var) else accesses
                    pending += (other for access in accesses for other in (access.line, access.axis) if other)
            if group.lines:
                yield group

    def plan(self, rule: Rule) -> Cuts:
        """The cuts that a rule makes, in each group where they pay."""
        found = (rule(self, group) for group in self.groups())
        return {line: own for cuts in found if self._pays(cuts) for line, own in cuts.items()}

    def spread(self, group: _Group, cuts: Cuts) -> bool:
        """Adds cuts until each access has a piece for each piece of its axis; False if one cannot."""
        count = 0
        while count != (count := sum(map(len, cuts.values()))):
            for access in group.accesses:
                own = cuts.get(access.line, set())
                if access.axis is None:
                    if any(0 < cut - access.first <= access.spread for cut in own):
                        return False
                    continue
                for cut in own:
                    whole, part = divmod(cut - access.first, access.step)
                    position = (whole + (part > 0)) * access.repeat
                    if 0 < part <= access.spread and 0 <= whole * access.repeat < self.extents[access.axis]:
                        return False
                    self.add(cuts, access.axis, position)
                for cut in cuts.get(access.axis, ()):
                    if cut % access.repeat:
                        return False
                    self.add(cuts, access.line, access.first + cut // access.repeat * access.step)
                if max(len(own), len(cuts.get(access.axis, ()))) >= _MAX_PIECES:
                    return False
        return True

    def add(self, cuts: Cuts, line: Line, position: int) -> None:
        if 0 < position < self.extents[line]:
            cuts.setdefault(line, set()).add(position)

    def _pays(self, cuts: Cuts) -> bool:
        for line, own in cuts.items():
            sizes = [len(piece) for piece in pieces(own, self.extents[line])]
            if isinstance(line, Var):
                if len(sizes) > _MAX_SPLITS or min(map(padded, sizes)) < self.shortest[line]:
                    return False
            elif line[0] in self.fixed or sum(map(padded, sizes)) > padded(self.extents[line]):
                return False
        return True

    def products(self, group: _Group) -> Iterator[tuple[Var, Gemm, int]]:
        """The group's axes that belong to a product, each with the product and its depth in loops."""
        for line in group.lines:
            if isinstance(line, Var):
                stmt, depth = self.owners[line]
                if isinstance(stmt, Gemm):
                    yield line, stmt, depth


def _overwrites_operand(stmt: Stmt) -> bool:
    """Whether a later piece of a product, reduction or scan could read what an earlier piece wrote."""
    target = visit.target_of(stmt)
    if not target or not visit.tiles(stmt):
        return False
    reads: Sequence[Expr] = [x for node in visit.expressions(stmt) for x in node.loads if x is not target]
    if isinstance(stmt, Scan):
        reads = [x for x in reads if _renamed(x, stmt.source, stmt.target) is not target]
    return any(
        isinstance(x, Load) and (x.buffer is target.buffer or not (x.buffer.on_chip or target.buffer.on_chip))
        for x in reads
    )


def _renamed(node: Expr, old: Tile, new: Tile) -> Expr:
    return visit.substitute(node, dict(zip(old.axes, new.axes, strict=True)))


def at_slices(survey: Survey, group: _Group) -> Cuts:
    """Cuts at both ends of each constant slice and row."""
    cuts: Cuts = {}
    deepest = -1
    for access in group.accesses:
        length = survey.extents[access.axis] if access.axis else 1
        plain = (access.spread, access.step, access.repeat) == (0, 1, 1)
        if plain and (access.first or padded(length) < padded(survey.extents[access.line])):
            survey.add(cuts, access.line, access.first)
            survey.add(cuts, access.line, access.first + length)
            deepest = max(deepest, access.depth)
    if not cuts or not survey.spread(group, cuts):
        return {}
    for axis, _, depth in survey.products(group):
        # Selecting a slice costs less than narrow products, or than splitting those of an inner loop.
        narrowest = min(padded(len(piece)) for piece in pieces(cuts.get(axis, ()), survey.extents[axis]))
        if axis in cuts and (depth > deepest or narrowest < _FAST_PRODUCT_SIDE):
            return {}
    return cuts


def at_powers_of_two(survey: Survey, group: _Group) -> Cuts:
    """Cuts a long side of a product into powers of two, where that saves a quarter of its padded length."""
    products = list(survey.products(group))
    unit = max((_shortest_side(axis, gemm) for axis, gemm, _ in products), default=1)
    cuts: Cuts = {}
    for axis, _, _ in products:
        extent = survey.extents[axis]
        rounded = -(-extent // unit) * unit
        sizes = [1 << bit for bit in reversed(range(rounded.bit_length())) if rounded >> bit & 1]
        if extent > _FAST_PRODUCT_SIDE and rounded * 4 <= padded(extent) * 3 and len(sizes) <= 3:
            for position in itertools.accumulate(sizes):
                survey.add(cuts, axis, position)
    return cuts if cuts and survey.spread(group, cuts) else {}


def _shortest_side(axis: Var, gemm: Gemm) -> int:
    return _FAST_PRODUCT_SIDE if axis is gemm.a.axes[0] else _MIN_PRODUCT_SIDE * (1 + (gemm.a.element.dtype.bits == 8))
