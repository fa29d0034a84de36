"""What `T.print` shows. The evaluator and each back end write the lines that are laid out here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import FLOAT32, FLOAT64, INT32, UINT64, DType
from tl2triton.ir.expr import Buffer, Expr, Space, Var
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, For, If, Jump, Let, Parallel, Print, Stmt, While

Piece = str | Expr


@dataclass(frozen=True, eq=False)
class Line(Print):
    """Each thread or iteration that comes here writes a line. `message` is a format for both C and Python."""

    label: str = ""
    """For a device that cannot format: what to write beside the last value, or alone if not `has_value`."""
    has_value: bool = True


def with_lines(kernel: Kernel) -> Kernel:
    """Each `Print` becomes lines that say where they come from. What all threads would write alike is written once."""
    if not any(type(stmt) is Print for stmt in visit.walk(kernel.body)):
        return kernel
    own = _OwnToThreads(kernel)

    def lay_out(body: Block, axes: tuple[Var, ...]) -> Iterator[Stmt]:
        for stmt in body:
            if type(stmt) is not Print:
                inner = (*axes, *stmt.axes) if isinstance(stmt, Parallel) else axes
                yield visit.map_blocks(stmt, lambda block: lay_out(block, inner))  # noqa: B023
                continue
            by_thread = not axes and stmt in own.stmts
            place: list[Piece] = ["block (", *_listed(kernel.blocks), ")"]
            place += [", thread ", kernel.thread] if by_thread else []
            indexed = {var for piece in stmt.formatted if isinstance(piece, Expr) for var in piece.variables}
            place += [piece for axis in axes if axis not in indexed for piece in (f", {axis.name}=", axis)]
            lines = tuple(_lines(stmt, place))
            yield from lines if axes or by_thread else (If(build.binary("eq", kernel.thread, 0), lines, loc=stmt.loc),)

    return replace(kernel, body=tuple(lay_out(kernel.body, ())))


def element_label(name: str, indices: Sequence[Expr]) -> tuple[Piece, ...]:
    return (name, "[", *_listed(indices), "]") if indices else (name,)


def _listed(items: Sequence[Expr]) -> list[Piece]:
    return [piece for item in items for piece in (", ", item)][1:]


def _lines(stmt: Print, place: list[Piece]) -> Iterator[Line]:
    if stmt.formatted:
        shown = [(stmt.formatted, stmt.values[-1])]
    else:
        is_vector = len(stmt.values) > 1
        shown = [((stmt.message + f"[{lane}]" * is_vector,), value) for lane, value in enumerate(stmt.values)]
    for label, value in shown:
        yield _line([*place, ": ", *label, " = ", value], str(label[0]), stmt)
    if not shown:
        yield replace(_line([*place, ": ", stmt.message], stmt.message, stmt), has_value=False)


def _line(pieces: list[Piece], label: str, stmt: Print) -> Line:
    text = "".join(x.replace("%", "%%") if isinstance(x, str) else _conversion(x.dtype) for x in pieces)
    text = text.replace("\0", "\\0").encode(errors="backslashreplace").decode()
    return Line(text, tuple(_widened(x) for x in pieces if isinstance(x, Expr)), label=label, loc=stmt.loc)


def _conversion(dtype: DType) -> str:
    """With enough digits to tell each float from its neighbours."""
    return "%.17g" if dtype is FLOAT64 else "%.9g" if dtype.is_float else "%lu" if dtype is UINT64 else "%ld"


def _widened(value: Expr) -> Expr:
    return value if value.dtype.bits >= 32 else build.cast(value, FLOAT32 if value.dtype.is_float else INT32)


class _OwnToThreads:
    """Finds the statements that only some threads may reach, or that the threads may run on different values."""

    def __init__(self, kernel: Kernel) -> None:
        self.stmts: set[Stmt] = set()
        self._holders: set[Var | Buffer] = {kernel.thread}
        known = -1
        while known < (known := len(self.stmts) + len(self._holders)):
            self._follow(kernel.body, False, None)

    def _follow(self, body: Block, apart: bool, loop: Stmt | None) -> bool:
        """Gives whether some threads may have returned."""
        returned = False
        for stmt in body:
            is_own = apart or returned or stmt in self.stmts or any(map(self._differs, visit.expressions(stmt)))
            is_own |= isinstance(stmt, Parallel) or not isinstance(stmt, Let | For) and bool(visit.bound_by(stmt))
            if is_own:
                self.stmts.add(stmt)
                self._holders.update(visit.bound_by(stmt))
                self._holders.update(x.buffer.root for x in visit.targets_of(stmt) if x.buffer.space is Space.LOCAL)
            if is_own and isinstance(stmt, Jump):
                returned |= stmt.kind == "return"
                self.stmts.update([loop] if loop else [])
            inner = stmt if isinstance(stmt, For | While | Parallel) else loop
            for block in visit.blocks(stmt):
                returned |= self._follow(block, is_own, inner)
        if returned and loop:
            self.stmts.add(loop)
        return returned

    def _differs(self, node: Expr) -> bool:
        return not self._holders.isdisjoint((*node.variables, *(load.buffer.root for load in node.loads)))
