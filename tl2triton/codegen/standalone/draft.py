"""A program's kernels and launcher as syntax trees, with every number written out."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tl2triton.codegen.launcher.function import Specialization
from tl2triton.codegen.standalone import branches, trees
from tl2triton.codegen.standalone.branches import Fork

ALIASED, USUAL, STAGES = "@aliased", "@usual", "@stages"
"""Constants that the launcher works out for each call. No name of the user's starts so."""
OPTION = "@"


@dataclass(frozen=True, eq=False)
class Forms:
    """The lowerings that together serve a program's calls. A call that none of them admits is refused."""

    plain: Specialization
    aliased: Specialization | None = None
    """For a call that writes a tensor which shares memory with another."""
    usual: Specialization | None = None
    """For aligned tensors of moderate sizes, where that allows TMA or Gluon's code."""
    out_idx: Sequence[int] = ()

    @property
    def present(self) -> list[Specialization]:
        return [form for form in (self.plain, self.aliased, self.usual) if form]

    @property
    def needs_new_ptxas(self) -> bool:
        return any(form.needs_new_ptxas for form in self.present)


@dataclass(eq=False)
class Draft:
    """A launch gives its kernel's arguments by keyword, and Triton's options by `OPTION` and the keyword."""

    kernels: dict[str, ast.FunctionDef]
    params: list[str]
    launcher: list[ast.stmt]
    device: str
    """The launcher's variable for the device."""
    leader: str | None
    """Its argument that is sure to be a tensor on that device."""
    written: dict[str, list[str]] = field(default_factory=dict)
    """For each kernel, the parameters whose tensors a second run would find changed."""

    @property
    def bodies(self) -> dict[str, list[ast.stmt]]:
        """The launcher's is under the empty name."""
        return {**{name: kernel.body for name, kernel in self.kernels.items()}, "": self.launcher}

    @property
    def has_gluon(self) -> bool:
        return any(map(trees.is_gluon, self.kernels.values()))

    def shape(self) -> Any:
        """Equal for drafts that differ only in literals and in the names of their kernels' variables."""

        def of_kernel(kernel: ast.FunctionDef) -> Any:
            own = trees.own_variables(kernel)
            return kernel.name, ast.dump(kernel.args), trees.block_shape(kernel.body, trees.numbering(own))

        return tuple(map(of_kernel, self.kernels.values())), tuple(self.params), trees.block_shape(self.launcher)

    def host_shape(self) -> Any:
        """The same of the launcher's checks and allocations alone."""
        return trees.block_shape([stmt for stmt in self.launcher if not _is_for_a_launch(stmt)])


def launches(body: Sequence[ast.stmt]) -> Iterator[Any]:
    """The calls `kernel[grid](...)`."""
    stmts: Iterator[Any] = trees.statements(body)
    return (stmt.value for stmt in stmts if branches.is_launch(stmt))


def _is_for_a_launch(stmt: ast.stmt) -> bool:
    """Whether a statement sets a grid, or holds a launch."""
    return hasattr(stmt, "is_grid") or any(launches([stmt]))


def joined(first: Draft, second: Draft, fork: Fork) -> Draft:
    """The draft that is `first` where the fork's test holds, and else `second`. It takes their trees."""
    kernels = {**first.kernels, **second.kernels}
    for name in (name for name in first.kernels if name in second.kernels):
        a, b = first.kernels[name], second.kernels[name]
        _share_parameters((first, a), (second, b))
        branches.rename_like(a, b)
        b.body = fork.merged(a.body, b.body)
    _share_flags(first, second)
    written = {name: [*dict.fromkeys(first.written.get(name, []) + second.written.get(name, []))] for name in kernels}
    launcher = fork.merged(first.launcher, second.launcher, is_host=True)
    return Draft(kernels, second.params, launcher, second.device, second.leader, written)


def _share_flags(*drafts: Draft) -> None:
    """A launch passes every flag that its kernel has in any form, so each form must set them all."""
    set_by = [
        {trees.constant_name(x) for stmt in trees.statements(d.launcher) for x in getattr(stmt, "targets", ())}
        for d in drafts
    ]
    for draft, own in zip(drafts, set_by, strict=True):
        starts = (at for at, stmt in enumerate(draft.launcher) if _is_for_a_launch(stmt))
        start = next(starts, 0)
        for name in sorted(filter(None, set.union(*set_by) - own), reverse=True):
            draft.launcher.insert(start, defined(name, ast.Constant(1 if name.startswith(STAGES) else False)))


def defined(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([trees.constant(name)], value)


def _share_parameters(*pairs: tuple[Draft, ast.FunctionDef]) -> None:
    """Gives two forms of a kernel the same parameters. One that a form does not use gets a stand-in."""
    params = {arg.arg: arg for _, kernel in reversed(pairs) for arg in kernel.args.args}
    for draft, kernel in pairs:
        kernel.args.args = list(params.values())
        for call in (call for call in launches(draft.launcher) if call.func.value.id == kernel.name):
            given = {keyword.arg: keyword for keyword in call.keywords}
            for name, param in params.items():
                stand_in = trees.filled(name) if name in draft.params else ast.Constant(0 if param.annotation else None)
                given.setdefault(name, ast.keyword(name, stand_in))
            call.keywords = [*(given.pop(name) for name in params), *given.values()]
