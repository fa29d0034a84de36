"""A program's kernels and launcher as syntax trees, with every number written out."""

from __future__ import annotations

import ast
import copy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tl2triton import syntax
from tl2triton.codegen.function import DeviceCode
from tl2triton.codegen.launcher.function import Launches, Specialization, launch_options
from tl2triton.codegen.launcher.values import torch_type
from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import Comment
from tl2triton.codegen.standalone import branches, tidy, trees
from tl2triton.codegen.standalone.branches import Fork
from tl2triton.codegen.standalone.conditions import negated
from tl2triton.codegen.standalone.host import ShortCall, parsed
from tl2triton.codegen.standalone.sources import function_at
from tl2triton.errors import Location, located
from tl2triton.hardware.target import PORTABLE
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Const
from tl2triton.ir.stmt import Atomic
from tl2triton.lir.nodes import DescriptorArg, LoweredKernel, PointerArg, ScratchArg

ALIASED, USUAL, STAGES = "@aliased", "@usual", "@stages"
"""Constants that the launcher works out for each call. No name of the user's starts so."""


@dataclass(frozen=True, eq=False)
class Forms:
    """The lowerings that together serve a program's calls. A call that none of them admits is refused."""

    plain: Specialization
    aliased: Specialization | None = None
    """For a call that writes a tensor which shares memory with another."""
    usual: Specialization | None = None
    """For aligned tensors of moderate sizes, where that allows TMA or Gluon's code."""
    out_idx: Sequence[int] = ()


@dataclass(eq=False)
class Draft:
    """A launch gives its kernel's arguments by keyword, and Triton's options by `OPTION` and the keyword."""

    kernels: dict[str, ast.FunctionDef]
    params: list[str]
    launcher: list[ast.stmt]
    device: str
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
            own = [name for name in trees.assigned(kernel.body) if name not in {arg.arg for arg in kernel.args.args}]
            return kernel.name, ast.dump(kernel.args), trees.block_shape(kernel.body, trees.numbering(own))

        return tuple(map(of_kernel, self.kernels.values())), tuple(self.params), trees.block_shape(self.launcher)


OPTION = "@"
KEEP_SUBNORMALS = "keep_subnormals"


def launches(body: Sequence[ast.stmt]) -> Iterator[Any]:
    """The calls `kernel[grid](...)`."""
    return (stmt.value for stmt in trees.statements(body) if branches.is_launch(stmt))  # type: ignore[attr-defined]


def joined(first: Draft, second: Draft, fork: Fork) -> Draft:
    """The draft that is `first` where the fork's test holds, and else `second`. It takes their trees."""
    kernels = {**first.kernels, **second.kernels}
    for name in (name for name in first.kernels if name in second.kernels):
        a, b = first.kernels[name], second.kernels[name]
        _share_parameters((first, a), (second, b))
        branches.rename_like(a, b)
        b.body = fork.merged(a.body, b.body)
    written = {name: [*dict.fromkeys(first.written.get(name, []) + second.written.get(name, []))] for name in kernels}
    launcher = fork.merged(first.launcher, second.launcher, is_host=True)
    return Draft(kernels, second.params, launcher, second.device, written)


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


class Drafter:
    """Writes the drafts of one program, in all its configurations, into one module."""

    def __init__(self, name: str, device: DeviceCode, helper: Callable[[str], str], fits_stages: bool) -> None:
        self.name, self._code, self._helper, self._fits_stages = name, device, helper, fits_stages
        self._names: dict[Any, str] = {}
        self._names_before = copy.deepcopy(device.names)
        self._types: dict[tuple[str, str], str] = {}

    def apart(self, helper: Callable[[str], str]) -> Drafter:
        """One that spells kernels as this does, and adds nothing to the module."""
        other = Drafter(self.name, DeviceCode(self._names_before.scope()), helper, self._fits_stages)
        other._names = dict(self._names)
        return other

    def draft(self, forms: Forms, keywords: Sequence[str] = ()) -> Draft:
        """`keywords` are names that the launcher must leave free."""
        program, names = forms.plain.program.source, self._code.names.scope()
        for name in keywords:
            names.fresh(name)
        with located(program.loc):
            call = ShortCall(program, forms.out_idx, names, self._helper)
            known = [form for form in (forms.plain, forms.aliased, forms.usual) if form]
            lines = [*call.check_arguments(), *call.check_sizes(ranges=any(form.facts.wide for form in known))]
            lines += call.allocate([*call.outputs, *call.program.workspaces])
            guards = call.guards()
            served = [guard for guard in guards if any(guard.admitted_by(form.facts) for form in known)]
            for guard in (guard for guard in guards if guard not in served):
                test = f"not torch.compiler.is_compiling() and ({guard.test})"
                lines += call.refusal(test, f"this module assumes that {guard.assumption}")
            body, local = parsed(lines), _Locals(names)
            draft = self._launching(forms.plain, call, local)
            if forms.aliased:
                draft = joined(self._launching(forms.aliased, call, local), draft, Fork(trees.constant(ALIASED)))
            if forms.usual:
                draft = joined(self._launching(forms.usual, call, local), draft, Fork(trees.constant(USUAL)))
            used = trees.constants_in(*draft.launcher, *draft.kernels.values())
            if ALIASED in used:
                overlaps = (guard for guard in served if guard.fact == "overlapping")
                body.append(_defined(ALIASED, syntax.parse(call.shares_memory(overlaps), mode="eval").body))
            if USUAL in used:
                assert forms.usual
                unusual = [guard for guard in served if not guard.admitted_by(forms.usual.facts)]
                unusual = [guard for guard in unusual if guard.fact != "overlapping" or ALIASED not in used]
                tests = ["torch.compiler.is_compiling()", *["aliased"] * (ALIASED in used), call.any_of(unusual)]
                test = parsed([" or ".join(filter(None, tests))])[0].value  # type: ignore[attr-defined]
                if ALIASED in used:
                    test.values[1] = trees.constant(ALIASED)
                body.append(_defined(USUAL, negated(test)))
            result = parsed([f"return {call.result}"] * bool(call.outputs))
        draft.launcher = [*body, *draft.launcher, *result]
        return draft

    def _launching(self, form: Specialization, call: ShortCall, local: _Locals) -> Draft:
        draft = Draft({}, [call.name[param] for param in call.inputs], [], call.device)
        for position, kernel in enumerate(form.program.kernels):
            condition = kernel.source.condition
            if condition is build.FALSE or any(isinstance(x, Const) and x.value <= 0 for x in kernel.grid):
                continue
            with located(kernel.source.loc):
                function = self._function(kernel, position, form)
                body = self._launch(kernel, function, Launches(call, form, {}), local, draft)
                if condition is not build.TRUE:
                    body = [ast.If(parsed([call.value(condition)])[0].value, body, [])]  # type: ignore[attr-defined]
            draft.kernels[function.name] = function
            draft.launcher += body
        return draft

    def _function(self, kernel: LoweredKernel, position: int, form: Specialization) -> ast.FunctionDef:
        """Gluon's code is for one configuration and one form alone, since its PTX counts on its parameters."""
        is_gluon = kernel.backend == "gluon"
        key = kernel if is_gluon else position
        if key not in self._names:
            hint = _kernel_name(self.name, form, position)
            taken = hint in self._code.names and form.facts.unaligned
            self._names[key] = self._code.names.fresh(
                re.sub("kernel$", "general_kernel", hint) if taken else hint, jit=True
            )
        function = trees.located_at(self._code.kernel(kernel, self._names[key]), kernel.source.loc)
        for arg in function.args.args:
            kind = ast.unparse(arg.annotation) if arg.annotation else ""
            if self._types.setdefault((function.name, arg.arg), kind) != kind:
                function.name = self._names[kernel] = self._code.names.fresh(function.name, jit=True)
                break
        for block in [function.body, *(x for stmt in trees.statements(function.body) for x in trees.blocks(stmt))]:
            block[:] = [stmt for stmt in block if not isinstance(stmt, Comment)]
        if not is_gluon:
            tidy.inline_ranges(function)
            tidy.inline_strides(function)
            tidy.staged_ranges(function, kernel.num_stages == 1)
        return function

    def _launch(
        self, kernel: LoweredKernel, function: ast.FunctionDef, writer: Launches, local: _Locals, draft: Draft
    ) -> list[ast.stmt]:
        call, form = writer.call, writer.specialization
        extents = list(kernel.grid)
        while len(extents) > 1 and build.as_int(extents[-1]) == 1:
            extents.pop()
        grid = list(map(call.value, extents))
        if kernel.programs_per_sm is not None:
            grid[0] = f"min({grid[0]}, {writer.resident(kernel)})"
        lines, args = [f"{local['grid']} = ({', '.join(grid)},)"], {}
        programs = " * ".join(f"{local['grid']}[{axis}]" for axis in range(len(grid)))
        for param, arg in zip((param.arg for param in function.args.args), kernel.args, strict=True):
            if isinstance(arg, ScratchArg):
                made = f"{'zeros' if arg.zeroed else 'empty'}({programs} * {arg.count}, dtype={torch_type(arg.dtype)}"
                args[param] = f"torch.{made}, device={call.device})"
            else:
                args[param] = writer.argument(kernel, arg)
            if isinstance(arg, ScratchArg | DescriptorArg):
                lines.append(f"{local[param]} = {args[param]}")
                args[param] = local[param]
        changed, read = ({x.root for x in find(kernel.source.body)} for find in (visit.written, visit.read))
        read |= {stmt.target.buffer.root for stmt in visit.walk(kernel.source.body) if isinstance(stmt, Atomic)}
        again = {*(changed & read), *(tensor for tensor in call.written if tensor not in call.outputs)}
        pointers = zip(args, kernel.args, strict=True)
        draft.written[function.name] = [
            name for name, x in pointers if isinstance(x, PointerArg) and x.buffer.root in again
        ]
        options = launch_options(kernel, form.options)
        if options["enable_fp_fusion"]:
            del options["enable_fp_fusion"]
        more = []
        if form.facts.target.backend != "cuda" and options.pop("enable_reflect_ftz", None) is not None:
            more = [f"**{self._helper(KEEP_SUBNORMALS)}"] * (form.facts.target is PORTABLE)
        given = [f"{name}={value}" for name, value in (*args.items(), *options.items())]
        body = parsed([*lines, f"{function.name}[{local['grid']}]({', '.join(given + more)})"])
        body[0].is_grid = True  # type: ignore[attr-defined]
        for keyword in body[-1].value.keywords[len(args) :]:  # type: ignore[attr-defined]
            keyword.arg = keyword.arg and OPTION + keyword.arg
        return [*self._fitted_stages(kernel, function, form, call.device), *body]

    def _fitted_stages(
        self, kernel: LoweredKernel, function: ast.FunctionDef, form: Specialization, device: str
    ) -> Iterator[ast.stmt]:
        """Where a portable pipeline may not fit a small GPU, the launcher says how many stages it has."""
        each, other = kernel.stage_bytes
        counts = [x for x in ast.walk(function) if isinstance(x, ast.keyword) and x.arg == "num_stages"]
        for number, count in enumerate(dict.fromkeys(x.value.value for x in counts if x.value.value > 1)):  # type: ignore[attr-defined,operator]
            if self._fits_stages and form.facts.target is PORTABLE and count * each + other > PORTABLE.shared_bytes:
                name = STAGES + "'" * number
                yield _defined(
                    name,
                    trees.filled(f"{self._helper('fitting_stages')}({device}, {each}, {other}, num_stages={count})"),
                )
                for keyword in (x for x in counts if getattr(x.value, "value", None) == count):
                    keyword.value = trees.constant(name)


class _Locals(dict[str, str]):
    """The launcher's own variables, which all forms and kernels share."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def __missing__(self, hint: str) -> str:
        return self.setdefault(hint, self._names.fresh(hint))


def _defined(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([trees.constant(name)], value)


def _kernel_name(launcher: str, form: Specialization, position: int) -> str:
    """After the launcher; one of several, after the macro that holds it or a tensor that it writes."""
    kernels = [kernel.source for kernel in form.program.kernels]
    stem = re.sub(r"^(_?get_|_?make_|_?build_)(?=.+_kernel$)|_?kernel_*$", "", launcher) or form.program.source.name
    if len(kernels) > 1:
        loc: Location | None = kernels[position].loc
        macro = function_at(loc) if loc and loc.caller else None
        written = (x.root.name.lower() for x in visit.written(kernels[position].body) if not x.on_chip)
        stem = macro.name if macro else f"{stem}_{min(written, default=str(position + 1))}"
    stem = re.sub(r"_?kernel_*$", "", stem)
    loc = form.program.source.loc
    name = f"{stem or (os.path.splitext(os.path.basename(loc.file))[0] if loc else 'main')}_kernel"
    return f"_{name}" if name == launcher else name
