"""How a call's tensors and scalars give a value to each size of a program."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tl2triton.errors import CompileError
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import INT32, INT64
from tl2triton.ir.expr import Buffer, Const, Expr, Op, Var
from tl2triton.ir.program import Program

Number = bool | int | float


@dataclass(frozen=True)
class Place:
    """One extent or one declared stride of a tensor parameter, counted in the buffer's own elements."""

    tensor: Buffer
    kind: Literal["shape", "stride"]
    axis: int

    @property
    def expected(self) -> Expr:
        return (self.tensor.shape if self.kind == "shape" else build.strides_of(self.tensor))[self.axis]

    @property
    def packed(self) -> bool:
        """Whether torch's number is half of it: 4-bit elements arrive in pairs along the last axis."""
        return self.tensor.dtype.bits == 4 and (self.axis == len(self.tensor.shape) - 1) == (self.kind == "shape")


@dataclass(frozen=True)
class Solution:
    """`size` is `value`, in which `given` stands for the number at `place`; other variables are already known.

    A size that only absent tensors mention has no place, and is 0.
    """

    size: Var
    place: Place | None
    given: Var
    value: Expr


def places(tensors: Sequence[Buffer]) -> Iterator[Place]:
    """Extents come first, because the stride of an axis of extent 1 means nothing."""
    for tensor in tensors:
        yield from (Place(tensor, "shape", axis) for axis in range(len(tensor.shape)))
    for tensor in tensors:
        yield from (Place(tensor, "stride", axis) for axis in range(len(tensor.strides or ())))


def solve(
    program: Program,
    absent: Collection[Buffer] = (),
    allocated: Collection[Buffer] = (),
    optional: Collection[Buffer] = (),
) -> list[Solution]:
    """Each size, in an order in which they can be computed. The caller then checks every extent and stride.

    `absent` tensors came as None or as a bare address; `allocated` ones are made after the sizes are known;
    `optional` ones are read only for what no other tensor gives.
    """
    tensors = [param for param in program.params if isinstance(param, Buffer)]
    known = {param for param in program.params if isinstance(param, Var)}
    given = list(places([tensor for tensor in tensors if tensor not in absent and tensor not in allocated]))
    given.sort(key=lambda place: (place.tensor in optional, not isinstance(place.expected, Var)))
    solutions: list[Solution] = []
    while solution := next(filter(None, (_solved(place, known) for place in given)), None):
        solutions.append(solution)
        known.add(solution.size)
    excused = {var for place in places([t for t in tensors if t in absent]) for var in place.expected.variables}
    for place in places(tensors):
        for size in sorted(place.expected.variables - known, key=lambda var: var.name):
            if size not in excused:
                raise CompileError(
                    f"no argument gives the size {size.name}, which {place.tensor.name} uses",
                    place.tensor.loc or program.loc,
                    f"pass {size.name} as a scalar parameter, or use it in the shape of an input, linearly",
                )
            solutions.append(Solution(size, None, size, build.const(0, size.dtype)))
            known.add(size)
    return solutions


def _solved(place: Place, known: set[Var]) -> Solution | None:
    unknown = place.expected.variables - known
    if len(unknown) != 1:
        return None
    (size,) = unknown
    given = Var("given", INT64 if size.dtype is INT64 else INT32)
    value = _inverse(place.expected, size, given)
    return None if value is None else Solution(size, place, given, value)


def _inverse(node: Expr, size: Var, result: Expr) -> Expr | None:
    """The value of `size` for which `node` equals `result`."""
    if node is size:
        return result
    line = _line(node, size)
    if line is None or build.as_int(line[0]) == 0:
        return None
    slope, offset = line
    # A slope that is 0 in this call leaves the size free; 1 stands in so that nothing divides by zero.
    divisor = slope if isinstance(slope, Const) else build.select(build.binary("eq", slope, 0), 1, slope)
    return build.binary("floordiv", build.sub(result, offset), divisor)


def _line(node: Expr, size: Var) -> tuple[Expr, Expr] | None:
    """(slope, offset) with node = slope * size + offset."""
    zero = build.as_expr(0)
    if size not in node.variables:
        return zero, node
    if node is size:
        return build.as_expr(1), zero
    if not isinstance(node, Op) or not node.dtype.is_integer:
        return None
    lines = [line for arg in node.args if (line := _line(arg, size))]
    if len(lines) != len(node.args):
        return None
    if node.name == "cast":
        return lines[0]
    if node.name == "neg":
        return build.unary("neg", lines[0][0]), build.unary("neg", lines[0][1])
    if node.name in ("add", "sub"):
        return build.binary(node.name, lines[0][0], lines[1][0]), build.binary(node.name, lines[0][1], lines[1][1])
    if node.name == "mul":
        for (slope, offset), factor in zip(lines, reversed(node.args), strict=True):
            if size not in factor.variables:
                return build.mul(slope, factor), build.mul(offset, factor)
    return None


def evaluate(node: Expr, values: Mapping[Var, Number]) -> Any:
    """The value of an expression of sizes and scalar parameters. int32 is computed in 64 bits, as an extent must be."""

    def widened(part: Expr) -> Expr:
        if isinstance(part, Var):
            return build.const(values[part], INT64 if part.dtype is INT32 else part.dtype)
        return part

    result = visit.bottom_up(widened)(node)
    if not isinstance(result, Const):
        raise ValueError("a size, a grid extent or a launch condition divides by zero")
    return result.value


def measure(place: Place, tensor: Any) -> int:
    """The number at `place` of a torch tensor."""
    number = tensor.shape[place.axis] if place.kind == "shape" else tensor.stride(place.axis)
    return number * 2 if place.packed else number


def bind(program: Program, args: Sequence[Any], allocated: Collection[Buffer] = ()) -> dict[Var, Number]:
    """The value of every size and scalar parameter. `args` has a tensor, a number or None for each parameter."""
    given = dict(zip(program.params, args, strict=True))
    values: dict[Var, Number] = {
        param: arg.data_ptr() if param in program.pointers and hasattr(arg, "data_ptr") else 0 if arg is None else arg
        for param, arg in given.items()
        if isinstance(param, Var)
    }
    absent = [
        p for p, arg in given.items() if isinstance(p, Buffer) and not hasattr(arg, "shape") and p not in allocated
    ]
    for solution in solve(program, absent, allocated):
        number = measure(solution.place, given[solution.place.tensor]) if solution.place else 0
        plain = solution.value is solution.given
        values[solution.size] = number if plain else evaluate(solution.value, {**values, solution.given: number})
    return values
