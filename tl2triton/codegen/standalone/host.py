"""The statements of a translated launcher before its launches: one line for each check, and the outputs."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from tl2triton import syntax
from tl2triton.codegen.launcher.call import Call, Guard
from tl2triton.codegen.launcher.values import torch_type, torch_type_names, tuple_of
from tl2triton.codegen.standalone import trees
from tl2triton.codegen.standalone.conditions import negated
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Buffer, Expr, Op, Var

_MOST_TENSORS = 12
"""For more, a test of every pair for shared memory costs more than sorting them."""


def parsed(lines: Iterable[str]) -> list[ast.stmt]:
    return [trees.replaced(stmt, _as_cdiv) for stmt in syntax.parse("\n".join(lines)).body]


def _as_cdiv(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.BinOp(ast.BinOp(top, ast.Add(), ast.Constant(int(less))), ast.FloorDiv(), ast.Constant(int(by))) if (
            less == by - 1
        ):
            return trees.filled("triton.cdiv(a, b)", a=trees.replaced(top, _as_cdiv), b=ast.Constant(by))
    return None


class ShortCall(Call):
    """A contiguous tensor's check also gives the sizes that it is the first to show."""

    def value(self, node: Expr) -> str:
        def without_clamp(part: Expr) -> Expr:
            is_clamp = isinstance(part, Op) and part.name == "max" and build.as_int(part.args[1]) == 0
            return part.operands[0] if is_clamp and _is_never_negative(part.operands[0], self) else part

        return super().value(visit.bottom_up(without_clamp)(node))

    def _is_plain(self, tensor: Buffer) -> bool:
        is_usual = tensor.strides is None and len(torch_type_names(tensor.dtype)) == 1
        return is_usual and tensor not in self.mapped and tensor not in self.program.pointers

    def _check(self, tensor: Buffer, shape: str) -> str:
        args = [repr(tensor.name), self.name[tensor], torch_type(tensor.dtype), shape]
        return f"{self.helper('check')}({', '.join(args + [self.device] * (tensor is not self._first))})"

    def check_arguments(self) -> Iterator[str]:
        shown = {solution.size: solution.place for solution in self.solutions if solution.value is solution.given}
        giving = {place.tensor for place in shown.values() if place and place.kind == "shape"}
        known = {param for param in self.inputs if isinstance(param, Var)}
        is_short = self.leader in self.tensors[:1] and len(shown) == len(self.solutions)
        is_short = is_short and all(place and place.tensor in self.required for place in shown.values())
        is_short = is_short and self._is_plain(self.tensors[0]) and self.program.pointers.isdisjoint(known)
        lines: list[str] = []
        self._first = self.leader if is_short else None
        for tensor in self.tensors if is_short else ():
            new = {place.axis: size for size, place in shown.items() if place and place.tensor is tensor}
            fixed = [extent for axis, extent in enumerate(tensor.shape) if axis not in new]
            if (new and not (tensor in giving and self._is_plain(tensor))) or any(x.variables - known for x in fixed):
                self._first = None
                break
            known.update(new.values())
            if new:
                shape = tuple_of(repr(x.name) if at in new else self.value(x) for at, x in enumerate(tensor.shape))  # type: ignore[attr-defined]
                sizes = tuple_of(self.name[new[at]] if at in new else "_" for at in range(len(tensor.shape)))
                lines.append(f"{sizes} = {self._check(tensor, shape)}")
            else:
                lines += self.check_tensor(tensor)
            lines += [f"{self.device} = {self.name[tensor]}.device"] * (tensor is self._first)
        if self._first is None:
            yield from super().check_arguments()
        else:
            yield from (f"{self.name[param]} = {self.scalar(param)}" for param in self.inputs if isinstance(param, Var))
            yield from lines

    def tensor_check(self, tensor: Buffer) -> str:
        return self._check(tensor, self.shape(tensor)) if self._is_plain(tensor) else super().tensor_check(tensor)

    def refusal(self, test: str, message: str, got: Iterable[Var] = (), ending: str = "") -> Iterator[str]:
        holds = ast.unparse(negated(syntax.parse(test, mode="eval").body))
        values = [f"{self.name[var]}={self.name[var]}" for var in got]
        text = f"{message!r} + str({ending})" if ending else repr(message)
        yield f"{self.helper('expect')}({', '.join([holds, text, *values])})"

    def check_ranges(self, ranges: bool) -> Iterator[str]:
        """All the 32-bit sizes in one line."""
        usual = [size for size in self.sizes if size.dtype is INT32]
        if usual and ranges:
            names = ", ".join(self.name[size] for size in usual)
            largest = f"max({names})" if len(usual) > 1 else names
            yield from self.refusal(f"{largest} >= 2 ** 31", "expected a size that fits int32", usual)
        yield from (line for size in self.sizes if size not in usual for line in self.check_range(size, ranges))

    def any_of(self, guards: Iterable[Guard]) -> str:
        """Whether a call is unusual in one of these ways. Addresses must be at hand."""
        return " or ".join(dict.fromkeys(test for guard in guards for test in guard.tests))

    def shares_memory(self, guards: Iterable[Guard]) -> str:
        """A traced graph has no addresses. PyTorch gives a kernel that writes a tensor a copy, where that matters."""
        given = [tensor for tensor in self.tensors if tensor in self.touched]
        if len(given) > _MOST_TENSORS or any(x.strides or x in self.program.pointers for x in given):
            return f"not torch.compiler.is_compiling() and ({self.any_of(guards)})"
        parts = (", ".join(self.name[x] for x in given if (x in self.written) == wanted) for wanted in (True, False))
        return f"{self.helper('share_memory')}({', '.join(f'[{part}]' for part in parts)})"


def _is_never_negative(node: Expr, call: Call) -> bool:
    return any(Scope.of(call.program, kernel).bounds(node)[0] >= 0 for kernel in call.program.kernels[:1])
