"""The Python that runs on every call. It is generated for each program, since host time is counted in microseconds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from tl2triton.codegen.launcher.call import Call, Guard
from tl2triton.codegen.launcher.function import Launches, Specialization, indented
from tl2triton.codegen.launcher.values import torch_type, torch_type_names, tuple_of
from tl2triton.codegen.module import HELPERS
from tl2triton.codegen.names import Names
from tl2triton.hardware.target import Target
from tl2triton.ir.expr import Buffer, Var
from tl2triton.ir.program import Program
from tl2triton.lir.nodes import DescriptorArg, LoweredKernel, PointerArg
from tl2triton.passes.analysis.footprint import has_product
from tl2triton.passes.context import Facts
from tl2triton.runtime.cuda import allocate

_PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_LEAST_ADDRESS = 1 << 32
"""A GPU's memory lies above this. A lower address may be sound, and only costs the full checks."""


@functools.cache
def _few_blocks(device: torch.device) -> int:
    """A grid of fewer blocks than this is small. On the CPU none is."""
    return 4 * HELPERS["multiprocessors"](device) if device.type == "cuda" else 0


_HELPERS = {**HELPERS, "allocate": allocate, "few_blocks": _few_blocks}


class Launcher(Protocol):
    """Starts one kernel on one device."""

    def launch(self, x: int, y: int, z: int, /, *args: Any) -> None:
        """Pointers come as addresses, and a descriptor as all the items that its describer gave."""

    def describer(self, arg: DescriptorArg) -> Callable[[int, tuple[int, ...], tuple[int, ...]], tuple[Any, ...]]:
        """A function of an address, a shape and strides."""


@dataclass(frozen=True)
class Situation:
    """What decides which code serves a call."""

    device: torch.device
    guards: tuple[bool, ...]
    magnitudes: tuple[int, ...]
    """The bit length of each size. Only tuned plans depend on it."""


class Dispatcher:
    """Writes and loads the host functions of one program. `caller` and `runner` take new names, so need a lock."""

    def __init__(self, program: Program, out_idx: Sequence[int]) -> None:
        self._names = Names()
        self._globals: dict[str, Any] = {"torch": torch}
        self._known: dict[str, str] = {}
        self._args = self._names.fresh("args")
        self.call = call = _Call(program, out_idx, self._names, self._helper)
        self._addresses = {t: self._names.fresh(f"{t.name}_address") for t in call.touched if t in program.params}
        self.guards = [*call.guards(self._addresses.__getitem__), *call.small_grids()]
        self._scalars = [item for item in (*program.params, *call.sizes) if isinstance(item, Var)]
        self._numbers = [call.name[item] for item in self._scalars]

        result = f"return {call.device}, [{self._params}]"
        self._arguments = self._define("arguments", [*self._checked(), *self._completed(), result])
        body = [f"[{self._params}] = {self._args}", *call.solve_sizes(checked=False), *self._addressed()]
        result = f"return {', '.join(map(tuple_of, (self._tests, self._magnitudes, self._operands)))}"
        self._bind = self._define("bind", [*body, result], f"{call.device}, {self._args}")

    def facts(self, target: Target, held: Iterable[bool]) -> Facts:
        facts = Facts(target)
        for guard, holds in zip(self.guards, held, strict=True):
            facts = guard.admit(facts) if holds else facts
        return facts

    def general_facts(self, target: Target) -> Facts:
        """Facts that any call meets. `small_grid` only steers the plan."""
        return self.facts(target, [guard.fact != "small_grid" for guard in self.guards])

    def arguments(self, args: tuple[Any, ...]) -> tuple[torch.device, list[Any]]:
        """Checks a call, and gives its device and an argument for every parameter, the outputs newly allocated."""
        return self._arguments(args)

    def bind(self, device: torch.device, arguments: Sequence[Any]) -> tuple[Situation, tuple[Any, ...]]:
        """From an argument for every parameter: the call's situation, and the operands of a runner."""
        guards, magnitudes, operands = self._bind(device, arguments)
        return Situation(device, guards, magnitudes), operands

    def caller(self, tuned: bool, prepare: Callable[..., Any], recent: list[Any]) -> Callable[..., Any]:
        """The whole call. In a new situation `prepare` gives a (runner, variant); `recent[0]` is the last one used."""
        call = self.call
        plain, unaligned, key, ready = map(self._names.fresh, ("plain", "unaligned", "key", "ready"))
        others = [f"({guard.test})" for guard in self.guards if guard.fact != "unaligned"]
        table, recent_name = self._share("table", {}), self._share("recent", recent)
        scalars = [param for param in call.inputs if isinstance(param, Var)]
        quick = [self._unpacked, call.find_device(checked=False), *map(self._quick_scalar, scalars)]
        quick += [*call.solve_sizes(checked=False), f"{plain} = {' and '.join(self._quick_tests()) or True}"]
        body = [
            *("try:", *indented(quick), "except Exception:", f"    {plain} = False"),
            *(f"if not {plain}:", *indented(self._checked())),
            *self._completed(),
            *self._addressed(),
            *self._unaligned(unaligned),
            f"{key} = {tuple_of([call.device, unaligned, *others, *self._magnitudes * tuned])}",
            f"{ready} = {table}.get({key})",
            f"if {ready} is None:",
            *indented(call.check_tensors()),
            f"    {ready} = {table}[{key}] = {self._share('prepare', prepare)}({call.device}, [{self._params}])",
            f"{recent_name}[0] = {ready}",
            f"{ready}[0]({', '.join(self._operands)})",
            f"return {call.result}",
        ]
        given = "".join(f" + {f', with {p.name} = '!r} + str({call.name[p]})" for p in scalars)
        refusal = f"raise ValueError({f'{call.program.name}: a size or a grid extent divides by zero'!r}{given})"
        return self._define("call", ["try:", *indented(body), "except ZeroDivisionError:", f"    {refusal}"])

    def runner(
        self, specialization: Specialization, launchers: Mapping[LoweredKernel, Launcher], device: torch.device
    ) -> Any:
        """A function of the operands that launches a variant's kernels."""
        lines = list(_Launches(self, specialization, launchers, device).lines())
        return self._define("run", lines, ", ".join(self._operands))

    def meanings(self, operands: Sequence[Any]) -> tuple[dict[Buffer, int], dict[Var, Any]]:
        """From the operands of a runner: the address of each tensor, and the value of each scalar and size."""
        addresses, numbers = operands[1 : 1 + len(self._addresses)], operands[1 + len(self._addresses) :]
        return dict(zip(self._addresses, addresses, strict=True)), dict(zip(self._scalars, numbers, strict=True))

    # Names

    def _share(self, hint: str, value: Any) -> str:
        """A name by which the generated functions reach a value."""
        name = self._names.fresh(f"_{hint}")
        self._globals[name] = value
        return name

    def _helper(self, name: str) -> str:
        if name not in self._known:
            self._known[name] = self._share(name, _HELPERS[name])
        return self._known[name]

    def _define(self, hint: str, body: Iterable[str], params: str | None = None) -> Any:
        made: dict[str, Any] = {}
        text = "\n".join([f"def {hint}({params or self._args}):", *indented(body)])
        exec(compile(text, "<tl2triton call>", "exec", dont_inherit=True), self._globals, made)
        return made[hint]

    # Lines

    @property
    def _params(self) -> str:
        return ", ".join(self.call.name[param] for param in self.call.program.params)

    @property
    def _operands(self) -> list[str]:
        return [self.call.device, *self._addresses.values(), *self._numbers]

    @property
    def _tests(self) -> list[str]:
        return [f"({guard.test})" for guard in self.guards]

    @property
    def _unpacked(self) -> str:
        return f"[{', '.join(self.call.name[param] for param in self.call.inputs)}] = {self._args}"

    @property
    def _magnitudes(self) -> list[str]:
        return [f"{self.call.name[size]}.bit_length()" for size in self.call.sizes]

    def _checked(self) -> list[str]:
        return [f"{self._share('admit', self._admit)}({self._args})", self._unpacked, *self.call.check_arguments()]

    def _admit(self, args: tuple[Any, ...]) -> None:
        call = self.call
        if len(args) != len(call.inputs):
            wanted = f"{call.program.name} takes {len(call.inputs)} arguments"
            names, made = (", ".join(param.name for param in part) for part in (call.inputs, call.outputs))
            raise TypeError(f"{wanted} ({names}), got {len(args)}{f'; it allocates {made}' if made else ''}")

    def _completed(self) -> list[str]:
        return [*self.call.check_sizes(ranges=True), *self.call.allocate(self.call.outputs)]

    def _addressed(self) -> list[str]:
        return [f"{name} = {self.call.address(tensor)}" for tensor, name in self._addresses.items()]

    def _unaligned(self, name: str) -> list[str]:
        """Binds `name` to what the guards on alignment say, or to None in the usual call, which one test passes.

        That test also finds a tensor whose storage was freed: its address is only its offset in the storage.
        """
        call, guards = self.call, [guard for guard in self.guards if guard.fact == "unaligned"]
        low = " or ".join(f"{a} < {_LEAST_ADDRESS}" for tensor, a in self._addresses.items() if tensor in call.inputs)
        tests = dict.fromkeys(filter(None, (low, *(test for guard in guards for test in guard.tests))))
        unusual = [f"if {low}:", *indented(call.check_tensors())] if low else []
        unusual.append(f"{name} = {tuple_of(f'({guard.test})' for guard in guards)}")
        return [f"{name} = None", f"if {' or '.join(tests) or False}:", *indented(unusual)]

    def _quick_scalar(self, param: Var) -> str:
        name, dtype = self.call.name[param], param.dtype
        convert = f"{name} = {self.call.scalar(param)}"
        if dtype.is_integer and param not in self.call.program.pointers:
            return f"if type({name}) is not int or not {dtype.lowest} <= {name} <= {dtype.highest}: {convert}"
        return f"if type({name}) is not float: {convert}" if dtype.is_float and dtype.bits >= 32 else convert

    def _quick_tests(self) -> Iterator[str]:
        """Enough to pass the usual call. Whatever fails them gets the full checks, which also word the error."""
        call, plain = self.call, self._share("plain", _PLAIN_TENSORS)
        for tensor in call.tensors:
            name = call.name[tensor]
            dtype = self._share("dtype", getattr(torch, torch_type_names(tensor.dtype)[0]))
            tests = [f"type({name}) in {plain}", f"{name}.dtype is {dtype}", f"{name}.shape == {call.shape(tensor)}"]
            tests.append(f"{name}.stride() == {call.strides(tensor)}" if tensor.strides else f"{name}.is_contiguous()")
            # `z.conj().imag` is a strided view whose memory has the other sign.
            tests += [f"not {name}.is_neg()"] * bool(tensor.strides and tensor.dtype.is_float)
            tests += [f"{name}.device == {call.home(tensor)}"] * (tensor is not call.leader)
            test = " and ".join(tests)
            yield f"(not ({call.present(tensor)}) or {test})" if tensor in call.optional else test


class _Call(Call):
    def small_grids(self) -> Iterator[Guard]:
        for kernel in self.program.kernels:
            is_dynamic = any(extent.variables for extent in kernel.grid)
            if is_dynamic and has_product(kernel.body):
                test = f"{self._product(kernel.grid, 1)} < {self.helper('few_blocks')}({self.device})"
                yield Guard("small_grid", None, (f"{self.value(kernel.condition)} and {test}",), "the grid is large")

    def empty(self, tensor: Buffer) -> str:
        args = (self.shape(tensor), self.strides(tensor), torch_type(tensor.dtype), self.device)
        return f"{self.helper('allocate')}({', '.join(args)})"


class _Launches(Launches):
    """Launches through launchers, with addresses in place of tensors."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        specialization: Specialization,
        launchers: Mapping[LoweredKernel, Launcher],
        device: torch.device,
    ) -> None:
        super().__init__(dispatcher.call, specialization, {})
        self.dispatcher, self.launchers, self.device = dispatcher, launchers, device

    def multiprocessors(self) -> str:
        return str(HELPERS["multiprocessors"](self.device))

    def scratch(self, name: str) -> str:
        return f"{name}.data_ptr()"

    def pointer(self, tensor: Buffer, arg: PointerArg | DescriptorArg) -> str:
        return self.dispatcher._addresses.get(tensor) or self.call.address(tensor)

    def descriptor(self, kernel: LoweredKernel, arg: DescriptorArg, pointer: str, shape: str, strides: str) -> str:
        describe = self.dispatcher._share("describe", self.launchers[kernel].describer(arg))
        return f"*{describe}({pointer}, ({shape},), ({strides},))"

    def launch(self, kernel: LoweredKernel, grid: list[str], args: list[str]) -> str:
        launch = self.dispatcher._share("launch", self.launchers[kernel].launch)
        return f"{launch}({', '.join([*grid, '1', '1'][:3] + args)})"
