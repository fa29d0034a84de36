"""Lets `triton.autotune` choose among the configurations of a kernel."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import verbatim
from tl2triton.codegen.standalone import conditions, trees
from tl2triton.codegen.standalone.branches import is_launch
from tl2triton.codegen.standalone.conditions import Row
from tl2triton.codegen.standalone.draft import OPTION, Draft
from tl2triton.codegen.standalone.family import Family
from tl2triton.codegen.wrap import wrap

_IN_CONFIG = ("num_warps", "num_stages")


@dataclass(frozen=True, eq=False)
class Site:
    """The one launch that the tuned constants bear on, in its block, after the assignment of its grid."""

    kernel: str
    block: list[ast.stmt]
    grid: Any
    call: Any


def find_site(draft: Draft, tuned: Sequence[str]) -> Site | str:
    """Or else why Triton cannot tune them: it times one launch, and changes only its constants, grid and warps."""

    def depends(*nodes: ast.AST) -> bool:
        return not set(tuned).isdisjoint(trees.constants_in(*nodes))

    sites = []
    stmt: Any
    for block in trees.all_blocks(draft.launcher):
        grid = None
        for stmt in block:
            if is_launch(stmt):
                sites.append(Site(stmt.value.func.value.id, block, grid, stmt.value))
            grid = stmt if getattr(stmt, "is_grid", False) else grid
    moved = [x for x in sites if depends(x.call, draft.kernels[x.kernel], *filter(None, [x.grid]))] or sites[:1]
    if len(moved) != 1 or moved[0].grid is None or sum(x.kernel == moved[0].kernel for x in sites) > 1:
        return "they change more than one launch"
    site = moved[0]
    given = {keyword.arg: keyword.value for keyword in site.call.keywords}
    free = {id(site.grid), *(id(given[OPTION + name]) for name in _IN_CONFIG)}
    uses = [x for stmt in trees.statements(draft.launcher) if id(stmt) not in free for x in trees.head(stmt)]
    inside = {id(x) for name in _IN_CONFIG for x in ast.walk(given[OPTION + name])}
    if any(trees.constant_name(x) in tuned and id(x) not in inside for x in uses) or _reads_grid(site):
        return "they change what the launcher checks or allocates"
    if not all(
        isinstance(given[name], ast.Name) or "view" in ast.unparse(given[name]) for name in draft.written[site.kernel]
    ):
        return "Triton could not restore what a trial writes"
    return site


def _reads_grid(site: Site) -> bool:
    between = site.block[site.block.index(site.grid) + 1 : _position(site)]
    return any(trees.targets(site.grid)[0] in trees.names_in(stmt) for stmt in between)


def _position(site: Site) -> int:
    return next(at for at, stmt in enumerate(site.block) if getattr(stmt, "value", None) is site.call)


def autotuned(
    site: Site,
    family: Family,
    tuned: Mapping[str, str],
    chosen: Sequence[str],
    key: Sequence[str],
    names: Names,
    helper: Callable[[str], str],
) -> list[ast.stmt]:
    """Changes the launch, and gives the module's definitions for it: an autotuner for each distinct list of configs.

    `tuned` has the kernel's name for each tuned constant, and `chosen` are the constants that the caller sets.
    """
    draft, rows = family.draft, family.rows
    options = {
        x.arg.removeprefix(OPTION): x.value for x in site.call.keywords if x.arg in [OPTION + n for n in _IN_CONFIG]
    }
    site.call.keywords = [keyword for keyword in site.call.keywords if keyword.value not in options.values()]

    def config(row: Row) -> str:
        values = ", ".join(f'"{spelled}": {_quoted(row[name])}' for name, spelled in tuned.items())
        given = ", ".join(f"{name}={trees.evaluated(value, row)}" for name, value in options.items())
        return "".join(f"{line}\n" for line in wrap(f"    triton.Config({{{values}}}, {given}),"))

    def tuner_of(members: Sequence[int]) -> tuple[str, tuple[str, ...]]:
        """Its configs, and what they write. A tensor that none of them touches may be None."""
        written = (name for at in members for name in family.written[at].get(site.kernel, ()))
        return "".join(dict.fromkeys(config(rows[at]) for at in members)), tuple(dict.fromkeys(written))

    groups = conditions.grouped(range(len(rows)), lambda at: tuple(rows[at][name] for name in chosen))
    tuners = list(map(tuner_of, groups))
    stem, definitions, made = site.kernel.removesuffix("_kernel"), [], {}
    for text, written in dict.fromkeys(tuners):
        configs, tuner = made[text, written] = names.fresh(f"{stem}_configs".upper()), names.fresh(f"{stem}_autotuned")
        args = f"{configs}, key={list(key)}" + f", restore_value={list(written)}" * bool(written)
        definitions += [
            verbatim(f"{configs} = [\n{text}]"),
            trees.filled(f"{tuner} = triton.autotune({args})({site.kernel})"),
        ]
    configs_used, tuner_used = (
        conditions.choice([rows[group[0]] for group in groups], [trees.filled(made[x][part]) for x in tuners], chosen)
        for part in (0, 1)
    )
    local = Names()
    for name in sorted(
        {name for stmt in draft.launcher for name in trees.names_in(stmt)} | {*draft.params, *chosen, *tuned}
    ):
        local.fresh(name)
    meta, pinned, kernel = map(local.fresh, ("meta", "config", "kernel"))
    grid = trees.filled(f"def {trees.targets(site.grid)[0]}({meta}): return x", x=site.grid.value)
    entries = {name: trees.filled(f"{meta}[{spelled!r}]") for name, spelled in tuned.items()}
    trees.replaced(grid, lambda node: trees.copied(entries.get(trees.constant_name(node) or "")))
    choose = trees.filled(f"{pinned} = {helper('pinned')}(x, {draft.device})", x=configs_used)
    choose.value.keywords = [ast.keyword(spelled, trees.constant(name)) for name, spelled in tuned.items()]
    select = trees.filled(f"{kernel} = {site.kernel} if {pinned} else x", x=tuner_used)
    site.call.func.value = trees.filled(kernel)
    site.call.keywords.append(ast.keyword(None, trees.filled(pinned)))
    position = site.block.index(site.grid)
    site.block[position : position + 1] = [choose, select, grid]
    return definitions


def _quoted(value: Any) -> str:
    text = ast.unparse(trees.literal(value))
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text
