"""The lines of Python that take a call's arguments: checks, sizes, outputs, and tests of the facts.

A module's launcher and the runtime's binder are both made of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tl2triton.codegen.launcher.values import python_expression, torch_type, torch_type_names, tuple_of
from tl2triton.codegen.names import Names
from tl2triton.errors import UnsupportedError, located
from tl2triton.ir import build, sizes, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.alignment import alignable
from tl2triton.ir.dtypes import BOOL, INT32
from tl2triton.ir.expr import Buffer, Const, Expr, Op, Space, Var
from tl2triton.ir.printer import show
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.schedule import without_schedule
from tl2triton.passes.context import Facts

_MAX_GRID = 65_535
_MOST_PAIRS = 5
"""For each tensor. Past this many tests of two tensors for overlap, sorting them all is quicker, and far shorter."""


@dataclass(frozen=True)
class Guard:
    """A way for a call to be unusual: where `test` holds, the field `fact` of `Facts` has `subject`, or is set."""

    fact: str
    subject: str | None
    tests: tuple[str, ...]
    assumption: str
    """What the usual call is like, as the end of an error message."""

    @property
    def test(self) -> str:
        return " or ".join(self.tests)

    def admitted_by(self, facts: Facts) -> bool:
        held = getattr(facts, self.fact)
        return held if self.subject is None else self.subject in held

    def admit(self, facts: Facts) -> Facts:
        changed: Any = {self.fact: self.subject is None or getattr(facts, self.fact) | {self.subject}}
        return replace(facts, **changed)


def written_params(program: Program) -> list[Buffer | Var]:
    """The parameters whose memory a program may change, directly or through an address."""
    body = [stmt for kernel in program.kernels for stmt in kernel.body]
    written: set[Buffer | Var] = set(visit.written(body))
    if any(isinstance(buffer, Buffer) and buffer.space is Space.POINTER for buffer in written):
        written |= program.pointers
        pending = [node for stmt in visit.walk(body) for node in visit.expressions(stmt)]
        for node in pending:
            if isinstance(node, Op) and node.name == "address":
                written.add(node.args[0].loads[-1].buffer.root)
            pending += [operand for operand in node.operands if operand.loads]
    return [param for param in program.params if param in written]


class Call:
    """Writes the host code for one program. Users' names come from `names`, and their text appears only quoted."""

    def __init__(self, program: Program, out_idx: Sequence[int], names: Names, helper: Callable[[str], str]) -> None:
        program = without_schedule(program)
        self.program, self.names, self.helper = program, names, helper
        self.outputs: list[Any] = [program.params[position] for position in out_idx]
        self.inputs = [param for param in program.params if param not in self.outputs]
        self.tensors = [param for param in self.inputs if isinstance(param, Buffer)]
        self._views = [buffer for kernel in program.kernels for buffer in visit.buffers(kernel.body)]
        roots = {buffer.root for buffer in self._views}
        self.touched: list[Any] = [tensor for tensor in (*program.params, *program.workspaces) if tensor in roots]
        self.optional = [tensor for tensor in self.tensors if tensor not in roots or tensor in program.pointers]
        self.required = [tensor for tensor in self.tensors if tensor not in self.optional]
        self.mapped = [tensor for tensor in self.tensors if tensor.name in program.host_mapped]
        self.leader = next((tensor for tensor in self.required if tensor not in self.mapped), None)
        """The tensor that gives the call its device."""
        self.solutions = sizes.solve(program, allocated=self.outputs, optional=self.optional)
        self.sizes = [solution.size for solution in self.solutions]
        named = (*program.params, *self.sizes, *program.workspaces)
        self.name: dict[Any, str] = {item: names.fresh(item.name) for item in named}
        self.device = names.fresh("device")

    def value(self, node: Expr) -> str:
        return python_expression(node, self.name, self.helper)

    def shape(self, tensor: Buffer) -> str:
        return tuple_of(map(self.value, self.extents(tensor)))

    def extents(self, tensor: Buffer) -> list[Expr]:
        """A tensor's shape as torch has it, with 4-bit elements in pairs."""
        extents = list(tensor.shape)
        if tensor.dtype.bits == 4 and extents:
            if len(extents) > 1 and (build.as_int(extents[-1]) or 0) % 2:
                raise UnsupportedError(f"the 4-bit tensor {tensor.name} has rows of odd length", tensor.loc)
            extents[-1] = build.binary("ceildiv", extents[-1], 2)
        return extents

    def strides(self, tensor: Buffer) -> str:
        if tensor.strides is None:
            extents = self.extents(tensor)
            return tuple_of(self._product(extents[axis + 1 :], 1) for axis in range(len(extents)))
        strides = list(tensor.strides)
        if tensor.dtype.bits == 4:
            strides[:-1] = [build.binary("floordiv", stride, 2) for stride in strides[:-1]]
        return tuple_of(map(self.value, strides))

    def present(self, tensor: Buffer) -> str:
        """Whether an optional tensor came as a tensor, or as something that its check will refuse."""
        name = self.name[tensor]
        tests = [f"{name} is not None"] * (tensor not in self.touched)
        return " and ".join(tests + [f"not isinstance({name}, int)"] * (tensor in self.program.pointers))

    def address(self, tensor: Buffer) -> str:
        name = self.name[tensor]
        bare = tensor in self.program.pointers and tensor in self.inputs
        return f"({name} if isinstance({name}, int) else {name}.data_ptr())" if bare else f"{name}.data_ptr()"

    # Checks

    def check_arguments(self) -> Iterator[str]:
        """Checks the inputs, and binds the device, the scalars and the sizes."""
        yield self.find_device(checked=True)
        yield from (f"{self.name[param]} = {self.scalar(param)}" for param in self.inputs if isinstance(param, Var))
        yield from self.solve_sizes(checked=True)
        yield from self.check_tensors()

    def scalar(self, param: Var) -> str:
        """A scalar parameter, checked and converted."""
        given = f"{param.name!r}, {self.name[param]}"
        if param in self.program.pointers:
            return f"{self.helper('as_address')}({given}, {self.device})"
        if param.dtype.is_float:
            number = f"{self.helper('as_float')}({given})"
            narrow = param.dtype.bits < 32
            return f"{self.helper('compute')}('clone', {torch_type(param.dtype)}, {number})" if narrow else number
        number = f"{self.helper('as_int')}({given}, {param.dtype.lowest}, {param.dtype.highest})"
        return f"bool({number})" if param.dtype is BOOL else number

    def find_device(self, checked: bool) -> str:
        if self.leader is not None:
            return f"{self.device} = {self._tensor(self.leader, checked)}.device"
        holders = [p for p in self.inputs if isinstance(p, Buffer) or p in self.program.pointers]
        given = [f"{self.helper('off_host')}({self.name[p]})" if p in self.mapped else self.name[p] for p in holders]
        return f"{self.device} = {self.helper('device_of')}({', '.join(given)})"

    def home(self, tensor: Buffer) -> str:
        """The device that a tensor must be on."""
        if tensor in self.mapped:
            return f"{self.helper('mapped')}({tensor.name!r}, {self.name[tensor]}, {self.device})"
        return self.device

    def _tensor(self, tensor: Buffer, checked: bool) -> str:
        name = self.name[tensor]
        return f"{self.helper('checked')}({tensor.name!r}, {name}, {len(tensor.shape)})" if checked else name

    def solve_sizes(self, checked: bool) -> Iterator[str]:
        """A size that only optional tensors give comes from the first of them that is present, else it is 0."""
        for solution in self.solutions:
            first = solution.place
            assert first is not None
            places = [first]
            if first.tensor in self.optional:
                places += [p for p in sizes.places(self.optional) if p != first and p.expected is first.expected]
            choices = [
                python_expression(solution.value, {**self.name, solution.given: self._read(p, checked)}, self.helper)
                for p in places
            ]
            if first.tensor in self.optional:
                choices = [f"{c} if {self.present(p.tensor)} else" for c, p in zip(choices, places, strict=True)]
                # An address says nothing of the size that the kernel would use.
                needed = next((place for place in places if place.tensor in self.touched), None)
                choices.append(self._read(needed, checked) if needed else "0")
            yield f"{self.name[solution.size]} = {' '.join(choices)}"

    def _read(self, place: sizes.Place, checked: bool) -> str:
        tensor = self._tensor(place.tensor, checked)
        number = f"{tensor}.shape[{place.axis}]" if place.kind == "shape" else f"{tensor}.stride({place.axis})"
        return f"({number} * 2)" if place.packed else number

    def check_tensors(self) -> Iterator[str]:
        return (line for tensor in self.tensors for line in self.check_tensor(tensor))

    def check_tensor(self, tensor: Buffer) -> list[str]:
        lines = self.tensor_checks(tensor)
        return [f"if {self.present(tensor)}:", *(f"    {line}" for line in lines)] if tensor in self.optional else lines

    def tensor_checks(self, tensor: Buffer) -> list[str]:
        types = ", ".join(f"torch.{name}" for name in torch_type_names(tensor.dtype))
        args = [repr(tensor.name), self.name[tensor], f"[{types}]", self.shape(tensor), self.home(tensor)]
        return [f"{self.helper('check_tensor')}({', '.join(args + [self.strides(tensor)] * bool(tensor.strides))})"]

    def refusal(self, test: str, message: str, got: Iterable[Var] = (), ending: str = "") -> Iterator[str]:
        """Raises where `test` holds. The message ends with the values of `got`, or of the expression `ending`."""
        values = "".join(f" + {f', got {var.name} = '!r} + str({self.name[var]})" for var in got)
        yield f"if {test}:"
        yield f"    raise ValueError({message!r}{values}{f' + str({ending})' * bool(ending)})"

    def check_ranges(self, ranges: bool) -> Iterator[str]:
        return (line for size in self.sizes for line in self.check_range(size, ranges))

    def check_range(self, size: Var, ranges: bool) -> Iterator[str]:
        if size.dtype.bits < (64 if ranges else 32):
            name, message = self.name[size], f"{size.name}: expected a size that fits {size.dtype}, got "
            yield from self.refusal(f"{name} > {size.dtype.highest}", message, ending=name)

    def check_sizes(self, ranges: bool) -> Iterator[str]:
        """The program's own conditions, its grids, and with `ranges` that each size fits its type."""
        yield from self.check_ranges(ranges)
        for size in self.program.sizes:
            if size in self.inputs:
                name = self.name[size]
                yield from self.refusal(f"{name} < 0", f"{size.name}: expected a size, got ", ending=name)
        for check in self.program.checks:
            with located(check.loc):
                test = self.value(build.unary("not", build.cast(check.condition, BOOL)))
            message = f"{check.text + ': ' if check.text else ''}expected {show(check.condition)}"
            yield from self.refusal(test, message, sorted(check.condition.variables, key=lambda var: var.name))
        for kernel in self.program.kernels:
            with located(kernel.loc):
                yield from self._check_grid(kernel)

    def _check_grid(self, kernel: Kernel) -> Iterator[str]:
        """An extent of zero runs nothing. A negative one is a mistake, which CUDA refuses too."""
        scope = Scope.of(self.program, kernel)
        for extent in dict.fromkeys(kernel.grid):
            if scope.bounds(extent)[0] < 0 and not scope.proves(build.binary("ge", extent, 0)):
                launched = "" if kernel.condition is build.TRUE else f"{self.value(kernel.condition)} and "
                message = f"{self.program.name}: expected a grid extent of 0 or more, got {show(extent)} = "
                yield from self.refusal(f"{launched}{self.value(extent)} < 0", message, ending=self.value(extent))

    # Results

    def allocate(self, tensors: Sequence[Buffer]) -> Iterator[str]:
        for tensor in tensors:
            with located(tensor.loc):
                yield f"{self.name[tensor]} = {self.empty(tensor)}"

    def empty(self, tensor: Buffer) -> str:
        shape = self.shape(tensor)
        made = f"empty_strided({shape}, {self.strides(tensor)}" if tensor.strides else f"empty({shape}"
        return f"torch.{made}, dtype={torch_type(tensor.dtype)}, device={self.device})"

    @property
    def result(self) -> str:
        names = [self.name[tensor] for tensor in self.outputs]
        return f"[{', '.join(names)}]" if len(names) > 1 else names[0] if names else "None"

    # Facts

    def guards(self, address: Callable[[Buffer], str] | None = None) -> list[Guard]:
        """Every test that tells this program's variants apart."""
        address = address or self.address
        return [*self._alignments(address), *self._divisibilities(), *self._limits(), *self._overlaps(address)]

    def _alignments(self, address: Callable[[Buffer], str]) -> Iterator[Guard]:
        for tensor in self.touched:
            tests = [f"{address(tensor)} % 16 != 0"] if tensor in self.inputs else []
            unsure = (extent for extent in dict.fromkeys(tensor.shape) if not build.as_int(extent))
            tests += ["True" if isinstance(extent, Const) else f"{self.value(extent)} == 0" for extent in unsure]
            if tests:
                assumption = f"{tensor.name} starts at a multiple of 16 bytes and is not empty"
                yield Guard("unaligned", tensor.name, tuple(tests), assumption)

    def _divisibilities(self) -> Iterator[Guard]:
        for var in alignable(self.program):
            yield Guard("ragged", var.name, (f"{self.name[var]} % 16 != 0",), f"{var.name} is a multiple of 16")

    def _limits(self) -> Iterator[Guard]:
        for tensor in self.touched:
            if any(extent.variables for extent in (*tensor.shape, *(tensor.strides or ()))):
                narrowest = min(view.dtype.bits for view in self._views if view.root is tensor)
                span = self._span(tensor, max(tensor.dtype.bits // narrowest, 1))
                yield Guard("wide", None, (f"{span} > {INT32.highest}",), f"{tensor.name} spans under 2**31 elements")
        extents = (extent for kernel in self.program.kernels for extent in kernel.grid[1:] if extent.variables)
        for extent in dict.fromkeys(extents):
            test = f"{self.value(extent)} > {_MAX_GRID}"
            yield Guard("large_grid", None, (test,), f"the grid extent {show(extent)} is at most {_MAX_GRID}")

    @cached_property
    def written(self) -> list[Buffer | Var]:
        return written_params(self.program)

    def _overlaps(self, address: Callable[[Buffer], str]) -> Iterator[Guard]:
        given = [tensor for tensor in self.tensors if tensor in self.touched]
        written = set(self.written).intersection(given)
        if math.comb(len(given), 2) - math.comb(len(given) - len(written), 2) > _MOST_PAIRS * len(given):
            spans = ", ".join(f"({address(tensor)}, {self._bytes(tensor)}, {tensor in written})" for tensor in given)
            test = f"{self.helper('overlap')}({spans})"
            yield Guard("overlapping", None, (test,), "no tensor that is written shares memory with another")
            return
        for a, b in itertools.combinations(given, 2):
            if a in written or b in written:
                test = f"-{self._bytes(a)} < {address(a)} - {address(b)} < {self._bytes(b)}"
                yield Guard("overlapping", None, (test,), f"{a.name} and {b.name} share no memory")

    def _bytes(self, tensor: Buffer) -> str:
        bits = tensor.dtype.bits
        return self._span(tensor, bits // 8) if bits >= 8 else f"(({self._span(tensor, 1)} + 1) // 2)"

    def _span(self, tensor: Buffer, scale: int) -> str:
        """`scale` times the number of elements from a tensor's first to its last."""
        if tensor.strides is None:
            return self._product(tensor.shape, scale)
        steps = zip(tensor.shape, tensor.strides, strict=True)
        return f"({' + '.join([*(self._product((build.sub(n, 1), s), scale) for n, s in steps), str(scale)])})"

    def _product(self, factors: Sequence[Expr], scale: int) -> str:
        """Constants are multiplied here, where they cannot wrap."""
        constant = scale * math.prod(int(factor.value) for factor in factors if isinstance(factor, Const))
        variable = [self.value(factor) for factor in factors if not isinstance(factor, Const)]
        return f"({' * '.join(variable + [str(constant)] * (constant != 1 or not variable))})"
