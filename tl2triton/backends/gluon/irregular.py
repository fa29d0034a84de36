"""The accesses to tensors that Triton makes slowly.

It gives each thread a run of neighbours wherever the addresses allow. If a mask then forbids a wide access, each narrow
one fills only a part of its sectors.
"""

from __future__ import annotations

from tl2triton.backends.gluon.shared import CHUNK
from tl2triton.backends.gluon.sites import Access, Site, long_extents, offset_of
from tl2triton.ir import build, ops, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.expr import Expr, Load, Op, Var
from tl2triton.ir.linear import Linear
from tl2triton.ir.stmt import For, Parallel, Stmt
from tl2triton.passes.analysis.rewriting import inlined


def _split(form: Linear, axis: Var, scope: Scope) -> tuple[Linear, Linear]:
    return scope.expanded(form).partition(lambda atom: axis in inlined(atom, scope).variables)


def _moving_axes(site: Site, access: Access, scope: Scope) -> list[Var]:
    used = inlined(access.load, scope).variables
    return [axis for axis, extent in zip(site.axes, site.extents, strict=True) if extent > 1 and axis in used]


def _run_axis(site: Site, access: Access, scope: Scope) -> Var | None:
    """The axis of a loop along which an access goes from one element to the next."""
    axes = reversed(_moving_axes(site, access, scope))
    return next((x for x in axes if _split(offset_of(access.load, scope), x, scope)[0].terms == {x: 1}), None)


def is_block(element: Load, loop: Stmt, scope: Scope) -> bool:
    """Whether a loop's elements make a rectangle of their tensor."""
    own = {var for stmt in visit.walk((loop,)) if isinstance(stmt, For | Parallel) for var in visit.bound_by(stmt)}
    atoms = (atom for index in element.indices for atom in scope.expanded(scope.linear(index)).terms)
    return all(atom in own or own.isdisjoint(inlined(atom, scope).variables) for atom in atoms)


def is_scattered(site: Site, access: Access, scope: Scope) -> bool:
    """Whether each iteration of a loop has its own element, and no axis runs over neighbours."""
    spans = len(_moving_axes(site, access, scope)) == len(long_extents(site.extents))
    return spans and site.count > 1 and _run_axis(site, access, scope) is None


def has_split_runs(site: Site, access: Access, scope: Scope) -> bool:
    """Whether a mask or an edge of the tensor may fall inside an aligned run of 16 bytes."""
    if (axis := _run_axis(site, access, scope)) is None:
        return False
    run = CHUNK * 8 // max(access.load.dtype.bits, 8)
    if scope.divisor_of(_split(offset_of(access.load, scope), axis, scope)[1]) % run:
        return False
    tests = (*access.conditions, *(test for test in build.bounds_tests(access.load) if not scope.proves(test)))
    return not all(_holds_for_runs(inlined(test, scope), axis, run, scope) for test in tests)


def _holds_for_runs(test: Expr, axis: Var, run: int, scope: Scope) -> bool:
    if axis not in test.variables:
        return True
    if not isinstance(test, Op):
        return False
    if test.name in ("and", "or", "not"):
        return all(_holds_for_runs(arg, axis, run, scope) for arg in test.args)
    if test.name not in ops.COMPARISONS or test.name in ("eq", "ne") or test.args[0].dtype.is_float:
        return False
    (form,) = scope.inequalities(test)
    moving, rest = _split(form, axis, scope)
    edge = rest if moving.terms == {axis: 1} else rest + 1 if moving.terms == {axis: -1} else None
    return edge is not None and scope.divisor_of(edge) % run == 0
