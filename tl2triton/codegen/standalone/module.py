"""The steps from lowered programs to the text of a translated module."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tl2triton.codegen.function import DeviceCode
from tl2triton.codegen.module import HELPERS, Preamble
from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import to_source
from tl2triton.codegen.standalone import autotune, comments, constants, helpers, macros, sources, tidy, trees
from tl2triton.codegen.standalone.draft import OPTION, Draft, Forms, launches
from tl2triton.codegen.standalone.drafter import KEEP_SUBNORMALS, OLD_PTXAS, Drafter
from tl2triton.codegen.standalone.family import Entry, Family, family_of

_HELPERS: dict[str, Any] = {
    **HELPERS,
    **dict(inspect.getmembers(helpers, inspect.isfunction)),
    # Decorated only in the copy, since the decorator imports Dynamo.
    OLD_PTXAS: f"@torch.compiler.assume_constant_result\n{inspect.getsource(helpers.has_old_ptxas)}",
    KEEP_SUBNORMALS: f' {KEEP_SUBNORMALS} = {{}} if torch.version.hip else {{"enable_reflect_ftz": False}}',
}


def generate(
    entries: Sequence[Entry], doc: str | None = None, echo: bool = False, report: Callable[[str], Any] | None = None
) -> str:
    """With `echo`, a comment gives each statement's source line. `report` is told what could not be done."""
    names = Names()
    launchers = [names.fresh(entry.name, public=True) for entry in entries]
    preamble, device = Preamble(names, _HELPERS), DeviceCode(names)
    body: list[ast.stmt] = []
    known: dict[Any, ast.FunctionDef] = {}
    for entry, name in zip(entries, launchers, strict=True):
        body += _Program(entry, name, device, preamble, echo, report).definitions(known)
    header = comments.docstring("\n\n".join(filter(None, [doc, "Translated from TileLang by tl2triton."])), 0)
    return to_source([*header, *preamble.imports(device), *device.definitions, *body, *preamble.copies()])


class _Program:
    def __init__(
        self, entry: Entry, name: str, device: DeviceCode, preamble: Preamble, echo: bool, report: Any
    ) -> None:
        self.entry, self.name, self.names, self.echo = entry, name, device.names, echo
        self.device = device
        self.helper, self.check = preamble.helper, preamble.name("check")
        drafter = Drafter(name, device, self.helper, fits_stages=not entry.tuned)

        def sketch(forms: Forms) -> Draft:
            # It must spell helpers and kernels as the module does, and add nothing to it.
            return drafter.apart(preamble.name).draft(forms, entry.keywords)

        self.family: Family = family_of(entry, lambda forms: drafter.draft(forms, entry.keywords), sketch)
        self.draft, self.rows = self.family.draft, self.family.rows
        site = autotune.find_site(self.draft, entry.tuned) if entry.tuned else None
        if isinstance(site, str) and report:
            report(f"{name} does not autotune {', '.join(entry.tuned)}, since {site}; they are plain keywords")
        self.site = site if isinstance(site, autotune.Site) else None
        self.tuned = list(entry.tuned) if self.site else []
        if self.tuned and report and not entry.is_trusted:
            report(f"{name} autotunes {', '.join(self.tuned)}, which must not change its results")
        self.chosen = [keyword for keyword in entry.keywords if keyword not in self.tuned]
        self.order = self.family.names

    def definitions(self, known: dict[Any, ast.FunctionDef]) -> list[ast.stmt]:
        """The macros that are new to the module, the kernels, their autotuners and the launcher."""
        old, tuners = set(known), []
        calls = list(launches(self.draft.launcher))
        kernels = self.draft.kernels
        for name, kernel in kernels.items():
            own = [call for call in calls if call.func.value.id == name]
            if not trees.is_gluon(kernel):
                stages = (x.value for call in own for x in call.keywords if x.arg == OPTION + "num_stages")
                tidy.plain_ranges(kernel, all(ast.unparse(value) == "1" for value in stages))
                macros.outlined(kernel, self.names, known)
        made = [function for key, function in known.items() if key not in old]
        for function in made:
            self._finish(function, known)
        for name, kernel in kernels.items():
            is_tuned = self.site is not None and self.site.kernel == name
            plain = [arg.arg for arg in kernel.args.args]
            scalars = [arg.arg for arg in kernel.args.args if arg.annotation and "int" in ast.unparse(arg.annotation)]
            spelled = self._finish(kernel, known, self.tuned if is_tuned else ())
            passed = [constant for constant in spelled if constant not in self.tuned]
            for call in (call for call in calls if call.func.value.id == name):
                given = {keyword.arg: keyword.value for keyword in call.keywords}
                call.args = [*(given[param] for param in plain), *map(trees.constant, passed)]
                call.keywords = [keyword for keyword in call.keywords if keyword.arg not in plain]
            if self.site and is_tuned:
                varying = [
                    x for x in passed if x not in self.rows[0] or any(row[x] != self.rows[0][x] for row in self.rows)
                ]
                key = [x for x in scalars if x in self._sizes] + [spelled[x] for x in varying]
                tuned = {constant: spelled[constant] for constant in self.tuned}
                tuners = autotune.autotuned(self.site, self.family, tuned, self.chosen, key, self.names, self.helper)
        for keyword in (keyword for call in calls for keyword in call.keywords):
            keyword.arg = keyword.arg and keyword.arg.removeprefix(OPTION)
        return [*made, *kernels.values(), *tuners, self._launcher()]

    @property
    def _sizes(self) -> set[str]:
        return {size.name for size in self.entry.configurations[0].forms.plain.program.source.sizes}

    def _finish(self, function: Any, known: dict[Any, ast.FunctionDef], tuned: Sequence[str] = ()) -> dict[str, str]:
        """Gives a kernel or a macro its constants, comments and docstring. Returns the constants' names in it."""
        by_name: dict[str, Any] = {macro.name: macro for macro in known.values()}
        for call in [node for node in ast.walk(function) if isinstance(node, ast.Call)]:
            if macro := by_name.get(getattr(call.func, "id", "")):
                call.args += map(trees.constant, macro.constants)
        is_macro = function in by_name.values()
        tidy.share_ranges(function)
        function.constants = constants.add_parameters(function, self.order, tuned)
        if not is_macro:
            function.body[:0] = constants.static_check(self.rows, [x for x in function.constants if x in self.order])
        spelled = constants.spellings(function, tuned)
        constants.spell(function, spelled)
        comments.annotate(function, self.echo)
        doc = sources.docstring_at(trees.loc_of(function))
        function.body[:0] = comments.docstring(doc if is_macro or doc != self.entry.doc else None)
        return {name: spelled[name] for name in function.constants}

    def _launcher(self) -> ast.FunctionDef:
        draft, rows, body = self.draft, self.rows, self.draft.launcher
        if not any(draft.device in trees.names_in(stmt) for stmt in body if draft.device not in trees.targets(stmt)):
            body[:] = [stmt for stmt in body if not draft.leader or draft.device not in trees.targets(stmt)]
        launching = [at for at, stmt in enumerate(body) if next(launches([stmt]), None)]
        if launching:
            index = (
                f"{draft.leader}.get_device()"
                if draft.leader
                else f"{draft.device}.index if {draft.device}.type == 'cuda' else -1"
            )
            device = trees.filled(f"with torch.cuda.device({index}): pass")
            device.body, body[launching[0] : launching[-1] + 1] = body[launching[0] : launching[-1] + 1], [device]
        shown = {name: constants.shown_by(name, body, self.check) for name in self.chosen}
        shown = {name: x for name, x in shown.items() if x and any(row[name] != rows[0][name] for row in rows)}
        lines = [
            trees.filled("x = y if z is None else z", x=trees.constant(name), y=extent, z=trees.constant(name))
            for name, extent in shown.items()
        ]
        lines += constants.keyword_checks(rows, self.chosen, self.helper)
        wanted = [name for name in trees.constants_in(*body) if name not in self.tuned]
        if enlarged := [f"{name} = {value}" for name, value in self.family.enlarged.items() if name in wanted]:
            lines += comments.comment(f"These tiles are faster than the source's {', '.join(enlarged)}.")
        usable = [name for name in self.family.names if name not in self.tuned]
        lines += constants.definitions(wanted, rows, usable, self.chosen, self.entry.texts, self.family.probes)
        function = trees.filled(f"def {self.name}({', '.join(draft.params)}): pass")
        for name in self.entry.keywords:
            function.args.kwonlyargs.append(ast.arg(trees.constant(name).id))
            function.args.kw_defaults.append(trees.literal(None if name in (*self.tuned, *shown) else rows[0][name]))
        function.body = [*comments.docstring(self.entry.doc), *lines, *body] or function.body
        if "triton" in trees.names_in(function):
            self.device.module("triton")
        constants.spell(function, constants.spellings(function, self.entry.keywords))
        return function
