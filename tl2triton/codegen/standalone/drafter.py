"""Writes the draft of a program from its lowered forms."""

from __future__ import annotations

import ast
import copy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tl2triton.codegen.function import DeviceCode
from tl2triton.codegen.launcher.call import Guard
from tl2triton.codegen.launcher.function import Launches, Specialization, launch_options
from tl2triton.codegen.launcher.values import torch_type
from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import Comment
from tl2triton.codegen.standalone import tidy, trees
from tl2triton.codegen.standalone.branches import Fork
from tl2triton.codegen.standalone.conditions import negated
from tl2triton.codegen.standalone.draft import ALIASED, OPTION, STAGES, USUAL, Draft, Forms, defined, joined
from tl2triton.codegen.standalone.host import ShortCall, expression, parsed
from tl2triton.codegen.standalone.sources import function_at
from tl2triton.errors import located
from tl2triton.hardware.target import PORTABLE
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Const
from tl2triton.ir.stmt import Atomic
from tl2triton.lir.nodes import DescriptorArg, LoweredKernel, PointerArg, ScratchArg

KEEP_SUBNORMALS, OLD_PTXAS = "keep_subnormals", "has_old_ptxas"
_MISCOMPILED = "ptxas before 13.4 may miscompile this kernel for this GPU; use Triton 3.9"
_TRACING = "torch.compiler.is_compiling()"


class _Locals(dict[str, str]):
    """The launcher's own variables, which all forms and kernels share."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def __missing__(self, hint: str) -> str:
        return self.setdefault(hint, self._names.fresh(hint))


class Drafter:
    """Writes the drafts of one program, in all its configurations, into one module."""

    def __init__(self, name: str, device: DeviceCode, helper: Callable[[str], str], fits_stages: bool) -> None:
        self._name, self._code, self._helper, self._fits_stages = name, device, helper, fits_stages
        self._names_before = copy.deepcopy(device.names)
        self._functions: dict[Any, str] = {}
        self._types: dict[tuple[str, str], str] = {}

    def apart(self, helper: Callable[[str], str]) -> Drafter:
        """One that spells kernels as this does, and adds nothing to the module."""
        other = Drafter(self._name, DeviceCode(self._names_before.scope()), helper, self._fits_stages)
        other._functions = dict(self._functions)
        return other

    def draft(self, forms: Forms, keywords: Sequence[str] = ()) -> Draft:
        """`keywords` are names that the launcher must leave free."""
        program, names = forms.plain.program.source, self._code.names.scope()
        for name in keywords:
            names.fresh(name)
        with located(program.loc):
            call, local = ShortCall(program, forms.out_idx, names, self._helper), _Locals(names)
            facts = [form.facts for form in forms.present]
            lines = [*call.check_arguments(), *call.check_sizes(ranges=any(one.wide for one in facts))]
            if forms.needs_new_ptxas:
                lines += call.refusal(f"{self._helper(OLD_PTXAS)}({call.device})", _MISCOMPILED)
            lines += call.allocate([*call.outputs, *call.program.workspaces])
            guards = call.guards()
            served = [guard for guard in guards if any(map(guard.admitted_by, facts))]
            for guard in (guard for guard in guards if guard not in served):
                lines += call.refusal(
                    f"not {_TRACING} and ({guard.test})", f"this module assumes that {guard.assumption}"
                )
            draft = self._launching(forms.plain, call, local)
            if forms.aliased:
                aliased = self._launching(forms.aliased, call, local)
                for kernel in aliased.kernels.values():
                    tidy.drop_repeated_barriers(kernel)
                draft = joined(aliased, draft, Fork(trees.constant(ALIASED)))
            if forms.usual:
                draft = joined(self._launching(forms.usual, call, local), draft, Fork(trees.constant(USUAL)))
            result = parsed([f"return {call.result}"] * bool(call.outputs))
            draft.launcher = [*parsed(lines), *_flags(draft, forms, call, served), *draft.launcher, *result]
        return draft

    def _launching(self, form: Specialization, call: ShortCall, local: _Locals) -> Draft:
        leader = call.name[call.leader] if call.leader else None
        draft = Draft({}, [call.name[param] for param in call.inputs], [], call.device, leader)
        for position, kernel in enumerate(form.program.kernels):
            condition = kernel.source.condition
            if condition is build.FALSE or any(isinstance(x, Const) and x.value <= 0 for x in kernel.grid):
                continue
            with located(kernel.source.loc):
                function = self._function(kernel, position, form)
                body = [*self._fitted_stages(kernel, function, form, call.device)]
                body += self._launch(kernel, function, Launches(call, form, {}), local)
                draft.launcher += (
                    body if condition is build.TRUE else [ast.If(expression(call.value(condition)), body, [])]
                )
            changed, params = _changed_by_a_trial(kernel, call), zip(function.args.args, kernel.args, strict=True)
            draft.written[function.name] = [
                x.arg for x, arg in params if isinstance(arg, PointerArg) and arg.buffer.root in changed
            ]
            draft.kernels[function.name] = function
        return draft

    def _function(self, kernel: LoweredKernel, position: int, form: Specialization) -> ast.FunctionDef:
        """Gluon's code is for one configuration and one form alone, since its PTX counts on its parameters."""
        is_gluon, names = kernel.backend == "gluon", self._code.names
        key = kernel if is_gluon else position
        if key not in self._functions:
            hint = _kernel_name(self._name, form, position)
            is_twin = is_gluon and hint in names and not form.facts.unaligned
            self._functions[key] = names.fresh(re.sub("kernel$", "aligned_kernel", hint) if is_twin else hint, jit=True)
        function = trees.located_at(self._code.kernel(kernel, self._functions[key]), kernel.source.loc)
        types = {(function.name, x.arg): ast.dump(x.annotation) if x.annotation else "" for x in function.args.args}
        if any(self._types.setdefault(param, kind) != kind for param, kind in types.items()):
            function.name = names.fresh(function.name, jit=True)
        for block in trees.all_blocks(function.body):
            block[:] = [stmt for stmt in block if not isinstance(stmt, Comment)]
        if not is_gluon:
            tidy.inline_ranges(function)
            tidy.inline_strides(function)
            trees.replaced(function, tidy.one_quotient)
            tidy.staged_ranges(function, kernel.num_stages == 1)
        return function

    def _launch(self, kernel: LoweredKernel, function: ast.FunctionDef, writer: Launches, local: _Locals) -> list[Any]:
        call, extents = writer.call, list(kernel.grid)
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
        given = [*(f"{name}={value}" for name, value in args.items()), *self._options(kernel, writer.specialization)]
        body: list[Any] = parsed([*lines, f"{function.name}[{local['grid']}]({', '.join(given)})"])
        body[0].is_grid = True
        for keyword in body[-1].value.keywords[len(args) :]:
            keyword.arg = keyword.arg and OPTION + keyword.arg
        return body

    def _options(self, kernel: LoweredKernel, form: Specialization) -> Iterator[str]:
        target = form.facts.target
        for name, value in launch_options(kernel, form.options).items():
            if name == "enable_reflect_ftz" and target.backend != "cuda":
                yield from [f"**{self._helper(KEEP_SUBNORMALS)}"] if target is PORTABLE else ()
            elif (name, value) != ("enable_fp_fusion", True):
                yield f"{name}={value}"

    def _fitted_stages(
        self, kernel: LoweredKernel, function: ast.FunctionDef, form: Specialization, device: str
    ) -> Iterator[ast.stmt]:
        """Where a portable pipeline may not fit a small GPU, the launcher says how many stages it has."""
        each, other = kernel.stage_bytes
        loops: list[Any] = [x for x in ast.walk(function) if isinstance(x, ast.keyword) and x.arg == "num_stages"]
        counts = {loop: loop.value.value for loop in loops}
        large = (count for count in counts.values() if count > 1 and count * each + other > PORTABLE.shared_bytes)
        for number, count in enumerate(
            dict.fromkeys(large) if self._fits_stages and form.facts.target is PORTABLE else ()
        ):
            name = STAGES + "'" * number
            yield defined(
                name, expression(f"{self._helper('fitting_stages')}({device}, {each}, {other}, num_stages={count})")
            )
            for loop in (loop for loop in loops if counts[loop] == count):
                loop.value = trees.constant(name)


def _flags(draft: Draft, forms: Forms, call: ShortCall, guards: Sequence[Guard]) -> Iterator[ast.stmt]:
    """Says which form serves a call, where the forms turned out to differ. A traced call has no addresses."""
    used = trees.constants_in(*draft.launcher, *draft.kernels.values())
    overlaps = [guard for guard in guards if guard.fact == "overlapping"] * (ALIASED in used)
    if overlaps:
        yield defined(ALIASED, expression(call.shares_memory(overlaps)))
    if forms.usual and USUAL in used:
        unusual = [guard for guard in guards if not guard.admitted_by(forms.usual.facts) and guard not in overlaps]
        tests = [expression(_TRACING), *[trees.constant(ALIASED)] * bool(overlaps)]
        tests += map(expression, dict.fromkeys(test for guard in unusual for test in guard.tests))
        yield defined(USUAL, negated(ast.BoolOp(ast.Or(), tests) if tests[1:] else tests[0]))


def _changed_by_a_trial(kernel: LoweredKernel, call: ShortCall) -> set[Any]:
    """The caller's tensors that are written, since one may be another argument too, and any that is updated."""
    body = kernel.source.body
    read: set[Buffer] = {*visit.read(body), *(x.target.buffer for x in visit.walk(body) if isinstance(x, Atomic))}
    updated = {buffer.root for buffer in visit.written(body)} & {buffer.root for buffer in read}
    return {*updated, *(tensor for tensor in call.written if tensor not in call.outputs)}


def _kernel_name(launcher: str, form: Specialization, position: int) -> str:
    """After the launcher; one of several, after the macro that holds it or a tensor that it writes."""
    program, kernels = form.program.source, [kernel.source for kernel in form.program.kernels]
    stem = re.sub(r"^_?(get|make|build)_(?=.+_kernel$)|_?kernel_*$", "", launcher) or program.name
    if len(kernels) > 1:
        loc = kernels[position].loc
        macro = function_at(loc) if loc and loc.caller else None
        results = [
            min((x.root.name.lower() for x in visit.written(k.body) if not x.on_chip), default="") for k in kernels
        ]
        own = results[position] if results.count(results[position]) == 1 else ""
        stem = macro.name if macro else f"{stem}_{own or f'step{position + 1}'}"
    file = os.path.splitext(os.path.basename(program.loc.file))[0] if program.loc else "main"
    name = f"{re.sub('_?kernel_*$', '', stem) or file}_kernel"
    return f"_{name}" if name == launcher else name
