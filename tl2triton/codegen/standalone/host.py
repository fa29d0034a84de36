"""The statements of a translated launcher before its launches: one line for each check, and the outputs."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from tl2triton import syntax
from tl2triton.codegen.launcher.call import Call, Guard
from tl2triton.codegen.launcher.values import torch_type_names, tuple_of
from tl2triton.codegen.standalone import tidy, trees
from tl2triton.codegen.standalone.conditions import negated
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Buffer, Expr, Op, Var

_MOST_TENSORS = 12
"""For more, a test of every pair for shared memory costs more than sorting them."""


def parsed(lines: Iterable[str]) -> list[ast.stmt]:
    return [trees.replaced(stmt, _as_cdiv) for stmt in syntax.parse("\n".join(lines)).body]


def expression(text: str) -> ast.expr:
    return trees.replaced(syntax.parse(text, mode="eval").body, _as_cdiv)


def _as_cdiv(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.BinOp(ast.BinOp(top, ast.Add(), ast.Constant(int(less))), ast.FloorDiv(), ast.Constant(int(by))) if (
            less == by - 1
        ):
            quotient = trees.filled("triton.cdiv(a, b)", a=trees.replaced(top, _as_cdiv), b=ast.Constant(by))
            return tidy.one_quotient(quotient) or quotient
    return None


class ShortCall(Call):
    """A tensor's check also gives the sizes that it is the first to show."""

    def value(self, node: Expr) -> str:
        def without_clamp(part: Expr) -> Expr:
            is_clamp = isinstance(part, Op) and part.name == "max" and build.as_int(part.args[1]) == 0
            return part.operands[0] if is_clamp and _is_never_negative(part.operands[0], self) else part

        return super().value(visit.bottom_up(without_clamp)(node))

    def check_arguments(self) -> Iterator[str]:
        if not self._shows_sizes_in_order():
            yield from super().check_arguments()
            return
        yield from (f"{self.name[param]} = {self.scalar(param)}" for param in self.inputs if isinstance(param, Var))
        unused = self.names.fresh("_")
        for tensor in self.tensors:
            if tensor not in self.required:
                yield from self.check_tensor(tensor)
                continue
            sizes, strides = self._shown_by(tensor, "shape"), self._shown_by(tensor, "stride")
            extents = (
                repr(sizes[at].name) if at in sizes else self.value(x) for at, x in enumerate(self.extents(tensor))
            )
            names = tuple_of(self.name[sizes[at]] if at in sizes else unused for at in range(len(tensor.shape)))
            device = None if tensor is self.leader else self.device
            yield f"{names} = " * bool(sizes) + self._check(tensor, tuple_of(extents), device)
            yield from [f"{self.device} = {self.name[tensor]}.device"] * (tensor is self.leader)
            yield from (f"{self.name[size]} = {self.name[tensor]}.stride({at})" for at, size in strides.items())
            yield from self._check_strides(tensor)

    def _shown_by(self, tensor: Buffer, kind: str) -> dict[int, Var]:
        """The sizes that are read from a tensor, by axis."""
        return {
            x.place.axis: x.size for x in self.solutions if x.place and (x.place.tensor, x.place.kind) == (tensor, kind)
        }

    def _shows_sizes_in_order(self) -> bool:
        """Whether each size is simply a number of some tensor, which no tensor before it mentions."""
        known = {param for param in self.inputs if isinstance(param, Var)}
        is_simple = all(x.value is x.given and x.place and not x.place.packed for x in self.solutions)
        if not is_simple or self.mapped or self.program.pointers or self.leader not in self.tensors[:1]:
            return False
        for tensor in self.tensors:
            sizes, strides = self._shown_by(tensor, "shape"), self._shown_by(tensor, "stride")
            fixed = (extent for at, extent in enumerate(tensor.shape) if at not in sizes)
            if any(extent.variables - known for extent in fixed) or (tensor in self.optional and (sizes or strides)):
                return False
            known.update(sizes.values(), strides.values())
            if any(stride.variables - known for stride in tensor.strides or ()):
                return False
        return True

    def _check(self, tensor: Buffer, shape: str, device: str | None) -> str:
        types = [f"torch.{name}" for name in torch_type_names(tensor.dtype)]
        args = [repr(tensor.name), self.name[tensor], f"[{', '.join(types)}]" if types[1:] else types[0], shape]
        args += filter(None, [device, "dense=False" if tensor.strides else None])
        return f"{self.helper('check')}({', '.join(args)})"

    def _check_strides(self, tensor: Buffer) -> Iterator[str]:
        if tensor.strides:
            yield f"{self.helper('check_strides')}({tensor.name!r}, {self.name[tensor]}, {self.strides(tensor)})"

    def tensor_checks(self, tensor: Buffer) -> list[str]:
        return [self._check(tensor, self.shape(tensor), self.home(tensor)), *self._check_strides(tensor)]

    def refusal(self, test: str, message: str, got: Iterable[Var] = (), ending: str = "") -> Iterator[str]:
        holds = ast.unparse(negated(expression(test)))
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

    def shares_memory(self, guards: Iterable[Guard]) -> str:
        """A traced graph has no addresses. PyTorch gives a kernel that writes a tensor a copy, where that matters."""
        given = [tensor for tensor in self.tensors if tensor in self.touched]
        if len(given) > _MOST_TENSORS or any(x.strides or x in self.program.pointers for x in given):
            return f"not torch.compiler.is_compiling() and ({' or '.join(guard.test for guard in guards)})"
        parts = (", ".join(self.name[x] for x in given if (x in self.written) == wanted) for wanted in (True, False))
        return f"{self.helper('share_memory')}({', '.join(f'[{part}]' for part in parts)})"


def _is_never_negative(node: Expr, call: Call) -> bool:
    return any(Scope.of(call.program, kernel).bounds(node)[0] >= 0 for kernel in call.program.kernels[:1])
