"""Where emission stands: the axes and masks in force, the values in scope, and the statements written so far."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tl2triton import limits
from tl2triton.backends.emit.scalars import reduction
from tl2triton.backends.emit.tensor import Axis, Tensor, arange, conjunction, constant, indices, padding_masks
from tl2triton.errors import Location, UnsupportedError
from tl2triton.ir import build
from tl2triton.ir.algebra import Scope, conjuncts, padded
from tl2triton.ir.expr import Buffer, Expr, Load, Var
from tl2triton.ir.program import Kernel
from tl2triton.lir.nodes import Argument, Assign, Do, Literal, Stmt, Symbol, Value
from tl2triton.lir.ops import call
from tl2triton.lir.types import VOID
from tl2triton.passes.canonicalize.threads import is_static, threads_where
from tl2triton.passes.context import Context


@dataclass(frozen=True)
class Mask:
    """One condition that the running elements meet. `condition` is TRUE where no expression describes it."""

    condition: Expr
    tensor: Tensor


class Builder(abc.ABC):
    """Writes one function. A back end derives from `control_flow.Statements`, and supplies what is abstract there."""

    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self.context = kernel, context
        self.scope = context.scope(kernel)
        self.unmasked_scope = self.scope
        """What holds even if no element is running."""
        self.values: dict[Var, Tensor] = {}
        self.axes: dict[Var, Axis] = {}
        self.masks: tuple[Mask, ...] = ()
        self.loop: Var | None = None
        """The variable of the innermost serial loop."""
        self.preamble: list[Assign] = []
        self.stmts: list[Stmt] = []
        self.loc: Location | None = kernel.loc
        self.arguments: dict[object, Argument] = {}
        self.tiles: dict[Buffer, Symbol] = {}
        """The buffers that are held in variables, not in memory."""
        self.zero_padded: set[Buffer] = set()
        """Those of `tiles` whose padding is known to hold zero here."""
        self.scratch_bases: dict[Buffer, Symbol] = {}
        self._guarded = False
        self._around: list[bool] = []
        self._aranges: dict[tuple[str, int], Symbol] = {}
        self.axes = self.new_axes({kernel.thread: kernel.threads})

    @abc.abstractmethod
    def evaluate(self, node: Expr) -> Tensor:
        """An expression's value over the running axes."""

    @abc.abstractmethod
    def load(self, element: Load) -> Tensor:
        """Reads a buffer, wherever it is stored."""

    @abc.abstractmethod
    def store(self, target: Load, value: Tensor) -> None:
        """Writes a buffer, for the elements that are running."""

    def new_axes(self, extents: Mapping[Var, int]) -> dict[Var, Axis]:
        """Binds loop variables to new axes; one of extent 1 is just zero."""
        axes: dict[Var, Axis] = {}
        for var, extent in extents.items():
            if extent == 1:
                self.values[var] = constant(0, var.dtype)
                continue
            key = (var.name, padded(extent))
            if key not in self._aranges:
                value = arange(key[1])
                self._aranges[key] = Symbol(var.name, value.type)
                self.preamble.append(Assign(self._aranges[key], value))
            axes[var] = Axis(key[1], extent, self._aranges[key])
            self.values[var] = indices(axes[var])
        return axes

    def varies(self, node: Expr) -> frozenset[Var]:
        used = {axis for var in node.variables if var in self.values for axis in self.values[var].axes}
        return frozenset(var for var, axis in self.axes.items() if axis in used)

    def do(self, value: Value) -> None:
        """Computes a value for its effect alone."""
        self.stmts.append(Do(value, loc=self.loc))

    def perform(self, op: str, /, *args: Any, **keywords: Any) -> None:
        """Writes an operation that has no result."""
        self.do(call(op, VOID, *args, **keywords))

    def assign(self, symbol: Symbol, tensor: Tensor) -> Tensor:
        self.stmts.append(Assign(symbol, tensor.value, loc=self.loc))
        return replace(tensor, value=symbol)

    def named(self, hint: str, tensor: Tensor) -> Tensor:
        """The tensor's present value, under a name of its own."""
        return tensor if isinstance(tensor.value, Literal) else self.assign(Symbol(hint, tensor.type), tensor)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        saved = self.scope, self.unmasked_scope, self.axes, self.masks, self.loop
        yield
        self.scope, self.unmasked_scope, self.axes, self.masks, self.loop = saved

    @contextmanager
    def speculating(self, guarded: bool = True) -> Iterator[None]:
        """For evaluating what a condition of the same expression may guard."""
        outer = self._guarded
        self._guarded |= guarded
        yield
        self._guarded = outer

    @property
    def is_speculating(self) -> bool:
        """Whether values are being computed for elements that the program would not compute them for."""
        return self._guarded or bool(self.masks)

    @contextmanager
    def nested(self, is_loop: bool = False) -> Iterator[list[Stmt]]:
        """Collects the statements of a loop or a branch."""
        outer, self.stmts = self.stmts, []
        self._around.append(is_loop)
        if sum(self._around) > limits.MAX_LOOP_DEPTH:
            raise UnsupportedError(f"serial loops are nested more than {limits.MAX_LOOP_DEPTH} deep", self.loc)
        if len(self._around) > limits.MAX_BRANCH_DEPTH:
            message = f"branches are nested more than {limits.MAX_BRANCH_DEPTH} deep"
            raise UnsupportedError(message, self.loc, "all that follows an early exit is one level deeper")
        with self.restoring():
            yield self.stmts
        self._around.pop()
        self.stmts = outer

    def enter_axes(self, axes: dict[Var, Axis]) -> None:
        self.axes = axes
        count = 1
        for axis in axes.values():
            count *= axis.size
        if count > limits.MAX_TILE_ELEMENTS:
            message = f"this needs a tile of {count} elements; the limit is {limits.MAX_TILE_ELEMENTS}"
            raise UnsupportedError(message, self.loc, "use smaller tiles, and a serial loop over them")

    def assume(self, condition: Expr) -> None:
        self.scope = self.scope.assuming(condition)
        if not self.masks:
            self.unmasked_scope = self.scope

    def masks_for(self, condition: Expr) -> list[Mask]:
        """A condition's present value, as one mask for each of its parts."""
        parts = conjuncts(condition)
        with self.speculating(len(parts) > 1):
            return [Mask(part, self.named("", self.evaluate(part))) for part in parts]

    def restrict(self, masks: Collection[Mask]) -> None:
        self.masks = (*self.masks, *masks)
        self.scope = self.scope.assuming(build.all_of(mask.condition for mask in masks))

    def masks_within(self, axes: Collection[Axis]) -> tuple[list[Mask], Scope]:
        """The masks over no other axes than `axes`, and what they alone show."""
        masks = [mask for mask in self.masks if all(axis in axes for axis in mask.tensor.axes)]
        if len(masks) == len(self.masks):
            return masks, self.scope
        return masks, self.unmasked_scope.assuming(build.all_of(mask.condition for mask in masks))

    def running(self, axes: Collection[Axis]) -> list[Tensor]:
        """The masks for an effect over `axes`. A guard that only chooses threads to do the same thing is dropped."""
        thread = self.kernel.thread
        static = [mask for mask in self.masks if is_static(mask.condition, thread)]
        others = [mask.tensor for mask in self.masks if mask not in static]
        axis = self.axes.get(thread)
        alike = static and axis not in axes and not any(axis in mask.axes for mask in others)
        if alike and threads_where(build.all_of(mask.condition for mask in static), thread, self.kernel.threads):
            return others
        return [mask.tensor for mask in self.masks]

    def any_of(self, masks: list[Tensor], keep: Collection[Axis] = ()) -> Tensor:
        """Whether any real element meets all the masks, for each point of the axes in `keep`."""
        over = [axis for axis in conjunction(masks).axes if axis not in keep]
        return reduction("max", conjunction([*masks, *padding_masks(over)]), over)
