"""A program's parameters alone, for sizes that may be another library's symbols, as those of `torch.compile` are.

Python computes with such a symbol itself. Where one reaches the program, a variable stands in for it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tl2triton.frontend.builder import Builder
from tl2triton.ir.expr import Buffer, Expr, Var


@dataclass
class Outline:
    """What is declared before the first `T.Kernel`, and the symbol behind each variable that stands for one."""

    kind: type
    params: tuple[Buffer | Var, ...] = ()
    symbols: dict[Var, Any] = field(default_factory=dict)


class _Done(BaseException):
    pass


_DRAWING: ContextVar[Outline | None] = ContextVar("tl2triton_outline", default=None)


def outline(build: Callable[[], Any], kind: type) -> Outline:
    """Runs `build`, which gives a prim_func or a kernel, up to its first `T.Kernel`. Symbols are of the type `kind`."""
    drawn = Outline(kind)
    before = _DRAWING.set(drawn)
    try:
        drawn.params = build().program.params
    except _Done:
        pass
    finally:
        _DRAWING.reset(before)
    return drawn


def end_at_kernel(builder: Builder) -> None:
    if (drawn := _DRAWING.get()) and not builder.probing:
        drawn.params = (*builder.params.values(), *builder.empties)
        raise _Done


def variable_for(value: Any) -> Var | None:
    """None for anything but a symbol of the outline being drawn."""
    drawn = _DRAWING.get()
    if drawn is None or not isinstance(value, drawn.kind):
        return None
    var = next((var for var, symbol in drawn.symbols.items() if symbol is value), None) or Var("size")
    drawn.symbols[var] = value
    return var


def symbol_of(node: Expr) -> Any:
    """None for anything but a variable that stands for a symbol."""
    drawn = _DRAWING.get()
    return drawn.symbols.get(node) if drawn and isinstance(node, Var) else None
