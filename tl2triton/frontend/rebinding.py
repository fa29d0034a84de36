"""Finds names that are rebound under run-time control flow, and then read as if the rebinding were a store.

A loop's body and both arms of a branch are run once, at build time, so a plain name holds whatever was last bound to
it. That is TileLang's meaning too. It gets a warning, or an error where a constant would replace a run-time value.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CellType
from typing import Any

from tl2triton.errors import CompileError, Location
from tl2triton.frontend.builder import Builder, Frame
from tl2triton.frontend.values import Symbolic, Value
from tl2triton.ir.expr import Const
from tl2triton.ir.stmt import For, Parallel

_HINT = "to change a value at run time, allocate it with T.alloc_var before the block"
_WARNED: dict[Any, Any] = {}


@dataclass(eq=False)
class _Binding:
    cell: CellType
    value: Any
    frames: Sequence[Frame]
    """The blocks that were open."""
    loc: Location | None = None
    replaced: _Binding | None = None
    """The binding that Python would still hold had a block not run."""
    read_in: Sequence[Frame] = ()
    stepped: _Binding | None = None
    """The last binding in a loop whose body had read this one."""


def bound(builder: Builder, cell: CellType, value: Any, is_target: bool = False) -> None:
    """Records a binding, before Python makes it. The target of a `for` or `with` owes nothing to an earlier one."""
    old, frames = None if is_target else _held(builder, cell), tuple(builder.frames)
    while old and (old.frames[-1] is frames[-1] or (old.frames[-1].closed and _is_live(old.replaced))):
        old = old.replaced
    if old and old.frames[-1].closed and not any(frame.kind == "branch" for frame in _left(old)):
        old = None
    builder.bindings[id(cell)] = new = _Binding(cell, value, frames, builder.here() if old else None, old)
    while old and _is_live(old):
        if any(frame.kind in ("loop", "parallel") and frame in old.read_in for frame in frames[len(old.frames) :]):
            old.stepped = new
            builder.stepped[old] = None
        old = old.replaced


def read(builder: Builder, cell: CellType, name: str) -> None:
    binding = _held(builder, cell)
    if binding is None:
        return
    binding.read_in, old = tuple(builder.frames), binding.replaced
    if old is None or _is_live(binding) or isinstance(binding.value, Value) or _is_same(old.value, binding.value):
        return
    if all(map(_always_runs, _left(binding))):
        return
    if _is_live(old) and isinstance(old.value, Symbolic) and isinstance(binding.value, int | float):
        message = f"`{name}` has a run-time value, which the constant bound to it at {binding.loc} would always replace"
        raise CompileError(message, hint=_HINT)
    message = (
        f"`{name}` is rebound in a run-time block, and keeps that value at {builder.here()} whether or not it runs"
    )
    builder.warnings.setdefault(binding.loc, message)


def warn(builder: Builder) -> None:
    """Gives the warnings of a finished build."""
    for loc, message in {**dict(_stepped(builder)), **builder.warnings}.items():
        if loc is not None:
            warnings.warn_explicit(f"{message}; {_HINT}", UserWarning, loc.file, loc.line, registry=_WARNED)


def _stepped(builder: Builder) -> Iterator[tuple[Location | None, str]]:
    for old in builder.stepped:
        if not _is_same(old.value, old.stepped.value):
            yield (
                old.stepped.loc,
                "this name is rebound in a run-time loop, but each iteration starts from its first value",
            )


def _held(builder: Builder, cell: CellType) -> _Binding | None:
    """A name with no record is a parameter, or a variable of an enclosing function."""
    if id(cell) not in builder.bindings and cell != CellType():
        builder.bindings[id(cell)] = _Binding(cell, cell.cell_contents, builder.frames[: builder.calls[-1]])
    return builder.bindings.get(id(cell))


def _is_live(binding: _Binding | None) -> bool:
    return binding is not None and not binding.frames[-1].closed


def _left(binding: _Binding) -> list[Frame]:
    return [frame for frame in binding.frames if frame.closed]


def _always_runs(frame: Frame) -> bool:
    head = frame.head
    bounds = (head.start, head.stop) if isinstance(head, For) else head.extents if isinstance(head, Parallel) else None
    return frame.kind == "kernel" or (bounds is not None and all(isinstance(bound, Const) for bound in bounds))


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Value):
        return a.same_as(b)
    if type(a) in (tuple, list) and type(a) is type(b):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (isinstance(a, int | float | str) and isinstance(b, int | float | str) and a == b)
