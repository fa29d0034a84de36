"""Turns constants into the kernels' `tl.constexpr` parameters, and the launcher's keywords and variables."""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tl2triton import syntax
from tl2triton.codegen.names import Names
from tl2triton.codegen.standalone import conditions, trees
from tl2triton.codegen.standalone.conditions import Row
from tl2triton.codegen.standalone.draft import ALIASED, STAGES, USUAL
from tl2triton.codegen.standalone.formulas import formula
from tl2triton.codegen.standalone.numbers import Probe

_OWN_NAMES = {ALIASED: ("aliased",), USUAL: ("aligned",), STAGES: ("stages", "fitted_stages")}
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Name, ast.operator, ast.USub, ast.Load)
_LINE = 100


def add_parameters(function: ast.FunctionDef, order: Sequence[str], last: Sequence[str] = ()) -> list[str]:
    """The source's names in their `order`, then the launcher's own, and then `last`, whether used or not."""
    used = [name for name in trees.constants_in(function) if name not in last]
    names = [*(name for name in order if name in used), *(name for name in used if name not in order), *last]
    function.args.args += [ast.arg(trees.constant(name).id, trees.filled("tl.constexpr")) for name in names]
    return names


def static_check(rows: Sequence[Row], names: Sequence[str]) -> list[ast.stmt]:
    """Masks were left out, and numbers worked out, for these values. Others must not run."""
    test = conditions.only(rows, names)
    return [ast.Expr(trees.filled("tl.static_assert(x, 'only these values were checked')", x=test))] if test else []


def spellings(function: ast.FunctionDef, exact: Collection[str] = ()) -> dict[str, str]:
    """A name for each constant that hides nothing in a function. Those of `exact` keep their case."""
    taken, is_jit = trees.names_in(function), bool(function.decorator_list)
    params = (arg.arg[1:] for arg in (*function.args.args, *function.args.kwonlyargs) if arg.arg.startswith("$"))
    found: dict[str, str] = {}
    for name in sorted(dict.fromkeys([*params, *trees.constants_in(function)]), key=lambda x: x.startswith("@")):
        wishes = _OWN_NAMES.get(name.rstrip("'"), (name,) if name in exact else (name, name.upper()))
        legal = [wish if name in exact and not is_jit else Names().fresh(wish, jit=is_jit) for wish in wishes]
        ranked = [wish for wish in wishes if wish in legal] + [legal[-1] + "_" * n for n in range(len(taken) + 1)]
        found[name] = next(wish for wish in ranked if wish not in taken)
        taken.add(found[name])
    return found


def spell(function: ast.FunctionDef, names: Mapping[str, str]) -> None:
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and (name := trees.constant_name(node)):
            node.id = names[name]
        elif isinstance(node, ast.arg) and node.arg.startswith("$"):
            node.arg = names[node.arg[1:]]


def _as_written(text: str | None, rows: Sequence[Row], name: str, known: Collection[str]) -> ast.expr | None:
    """The source's expression for a constant, if that is arithmetic on other constants."""
    tree = syntax.parse(text, mode="eval").body if text else None
    if tree is None or not trees.names_in(tree) or not trees.names_in(tree) <= set(known):
        return None
    if not all(isinstance(x, _ARITHMETIC) or type(getattr(x, "value", None)) in (int, float) for x in ast.walk(tree)):
        return None
    tree = trees.replaced(tree, lambda x: trees.constant(x.id) if isinstance(x, ast.Name) else None)
    with contextlib.suppress(ArithmeticError, TypeError):
        return tree if all(repr(trees.evaluated(tree, row)) == repr(row[name]) for row in rows) else None
    return None


def _as_observed(name: str, rows: Sequence[Row], probes: Sequence[Probe], known: Collection[str]) -> ast.expr | None:
    """The expression that a constant was seen to follow."""
    told = [probe for probe in probes if probe.name != name and name in probe.values]
    movers = [x for x in known if any(probe.name == x and probe.values[name] != rows[0][name] for probe in told)]
    points = [(values, values[name]) for values in (*rows, *(probe.values for probe in told if probe.name in known))]
    return formula(points, movers, "triton.cdiv") if movers else None


def definitions(
    wanted: Collection[str],
    rows: Sequence[Row],
    names: Sequence[str],
    keywords: Sequence[str],
    texts: Mapping[str, str],
    probes: Sequence[Probe],
) -> Iterator[ast.stmt]:
    """Assignments of the `wanted` among `names`, and of what those are made from. `keywords` are already set."""
    values: dict[str, ast.expr] = {}
    needed = set(wanted)
    for position, name in reversed(list(enumerate(names))):
        if name in needed and name not in keywords:
            known = list(dict.fromkeys([*keywords, *names[:position]]))
            written = _as_written(texts.get(name), rows, name, known) or _as_observed(name, rows, probes, known)
            values[name] = written or conditions.choice(rows, [trees.literal(row[name]) for row in rows], keywords)
            needed.update(trees.constants_in(values[name]))
    for is_plain, group in itertools.groupby(reversed(values), lambda name: not trees.constants_in(values[name])):
        for line in _lines(list(group), lambda name: len(f"{name}{rows[0][name]!r}") + 4 if is_plain else _LINE):  # noqa: B023
            yield ast.Assign([_together(map(trees.constant, line))], _together(values[name] for name in line))


def _together(nodes: Iterable[ast.expr]) -> ast.expr:
    items = list(nodes)
    return ast.Tuple(items, ast.Load()) if len(items) > 1 else items[0]


def _lines(names: Sequence[str], width: Callable[[str], int]) -> list[list[str]]:
    lines: list[list[str]] = []
    for name in names:
        if not lines or len(lines[-1]) == 8 or sum(map(width, [*lines[-1], name])) > _LINE:
            lines.append([])
        lines[-1].append(name)
    return lines


def keyword_checks(rows: Sequence[Row], names: Sequence[str], helper: Callable[[str], str]) -> Iterator[ast.stmt]:
    """Each keyword becomes the very value that was checked, since 3.0 equals 3 but makes other code."""

    def one_of(part: Sequence[str]) -> ast.expr:
        label = part[0] if len(part) == 1 else f"({', '.join(part)})"
        check = trees.filled(f"{helper('one_of')}({label!r}, x)", x=_together(map(trees.constant, part)))
        check.args += (_together(map(trees.literal, values)) for values in conditions.projected(rows, part))
        return check

    yield from (ast.Assign([trees.constant(name)], one_of([name])) for name in names)
    yield from (ast.Expr(one_of(part)) for part in conditions.independent(rows, names) if len(part) > 1)


def shown_by(name: str, launcher: Sequence[ast.stmt], check: str) -> Any:
    """The extent of an argument that a constant must equal, if there is one."""
    for stmt in launcher:
        call = getattr(stmt, "value", None)
        for axis, extent in enumerate(getattr(call.args[3], "elts", ())) if trees.is_call(call, check) else ():  # type: ignore[union-attr]
            if trees.constant_name(extent) == name:
                return trees.filled(f"x.shape[{axis}]", x=trees.copied(call.args[1]))  # type: ignore[union-attr]
    return None
