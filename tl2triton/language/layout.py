"""Layouts: maps from an element's indices to its place in storage, and to the thread that owns it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, parameters, values
from tl2triton.frontend.builder import locating
from tl2triton.frontend.values import Value, plain
from tl2triton.ir import build, stmt, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Expr, Var
from tl2triton.ir.printer import show
from tl2triton.language import tables
from tl2triton.language.annotating import also_named

__all__ = [
    "Fragment",
    "Layout",
    "PartialFragment",
    "get_mma_micro_size",
    "get_swizzle_layout",
    "make_full_bank_swizzled_layout",
    "make_fully_replicated_layout_fragment",
    "make_fully_replicated_partial_fragment",
    "make_gemm_fragment_8x8",
    "make_gemm_fragment_8x8_transposed",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_mma_swizzle_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_tcgen05mma_swizzled_layout",
    "make_volta_swizzled_layout",
    "make_wgmma_swizzled_layout",
]


def _indices(result: Any) -> tuple[Expr, ...]:
    items = result if isinstance(result, tuple | list) else (result,)
    return tuple(values.integer(item, "the result of a layout") for item in items)


class Layout:
    """`forward_fn` takes the indices of an element of `shape`, and gives its indices in storage."""

    swizzle: int | None = None
    """The width in bytes of the panels, where this is one of the hardware's swizzles."""

    @locating
    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        self.extents = parameters.sizes(shape)
        self.axes = tuple(Var(f"i{n}") for n in range(len(self.extents)))
        self.places = _indices(forward_fn(*self.get_forward_vars()))

    def scope(self) -> Scope:
        scope = Scope()
        for axis, extent in zip(self.axes, self.extents, strict=True):
            scope.bind_range(axis, 0, extent)
        return scope

    def _at(self, nodes: Sequence[Expr], indices: Sequence[Any]) -> list[Any]:
        if len(indices) != len(self.axes):
            raise CompileError(f"the layout takes {len(self.axes)} indices, got {len(indices)}")
        given = dict(zip(self.axes, _indices(list(indices)), strict=True))
        return [plain(visit.substitute(node, given)) for node in nodes]

    def _extent(self, node: Expr) -> Any:
        if node in self.axes:
            return plain(self.extents[self.axes.index(node)])  # type: ignore[arg-type]
        return self.scope().bounds(node)[1] + 1

    def get_forward_vars(self) -> list[Value]:
        return [Value(axis) for axis in self.axes]

    def get_forward_index(self) -> list[Any]:
        return [plain(place) for place in self.places]

    def get_input_shape(self) -> list[Any]:
        return [plain(extent) for extent in self.extents]

    index = forward_index = property(lambda self: self.get_forward_index())
    forward_vars, input_size = property(get_forward_vars), property(get_input_shape)

    def get_output_shape(self) -> list[Any]:
        return [self._extent(place) for place in self.places]

    def map_forward_index(self, indices: Sequence[Any]) -> list[Any]:
        return self._at(self.places, indices)

    def get_linearized_forward_index(self) -> Any:
        return self.map_linearized_forward_index(self.axes)

    def map_linearized_forward_index(self, indices: Sequence[Any]) -> Any:
        steps = build.row_major(parameters.sizes(self.get_output_shape()))
        return self._at([build.flatten(self.places, steps)], indices)[0]

    def __call__(self, *indices: Any) -> list[Any]:
        return self.map_forward_index(indices)

    def repeat(self, dim: Any, factor: Any) -> Layout:
        """`factor` copies side by side along `dim`, stored one after another."""
        shape = self.get_input_shape()
        if factor < 1 or not -len(shape) <= dim < len(shape):
            raise ValueError(f"cannot repeat a layout of shape {shape} {factor} times along {dim}")
        dim %= len(shape)
        size, shape[dim] = shape[dim], shape[dim] * factor

        def forward(*at: Any) -> list[Any]:
            return [at[dim] // size, *self(*at[:dim], at[dim] % size, *at[dim + 1 :])]

        return self if factor == 1 else Layout(shape, forward)

    def expand(self, leading_shape: Any) -> Layout:
        """The layout for a stack of such buffers."""
        leading = parameters.sizes(leading_shape)
        return Layout((*leading, *self.extents), lambda *at: [*at[: len(leading)], *self(*at[len(leading) :])])

    def reshape(self, shape: Any, rescale_num: int = 1, rescale_den: int = 1) -> Layout:
        """The same storage, indexed by another shape in row-major order."""
        if rescale_num != rescale_den:
            raise UnsupportedError("a layout cannot be reshaped to elements of another width", hint="write it anew")
        made = copy.copy(self)
        made.extents = parameters.sizes(shape)
        made.axes = tuple(Var(f"i{n}") for n in range(len(made.extents)))
        old = build.unflatten(build.flatten(made.axes, build.row_major(made.extents)), self.extents)
        made.places = _indices(self._at(self.places, old))
        return made

    def inverse(self) -> Layout:
        """The map from storage back to the indices."""
        if len(self.places) == len(self.axes) and set(self.places) == set(self.axes):
            return Layout(self.get_output_shape(), lambda *at: [at[self.places.index(axis)] for axis in self.axes])
        given = tables.grid(self.axes, [values.static(plain(n), "an inverted layout's shape") for n in self.extents])
        places = [table for place in self.places if (table := tables.tabulated(place, given)) is not None]
        if len(places) < len(self.places) or not (digits := tables.inverted(places, list(given.values()))):
            message = "only a layout that reorders the digits of its indices, without gaps, has an inverse"
            raise UnsupportedError(message, hint="write it as a T.Layout")
        return Layout([int(place.max()) + 1 for place in places], lambda *at: [index(*at) for index in digits])

    def is_equal(self, other: Any) -> bool:
        if type(other) is not type(self) or other.extents != self.extents or len(other.places) != len(self.places):
            return False
        scope, theirs = self.scope(), self._in_own_terms(other)
        return all(scope.linear(a) == scope.linear(b) for a, b in zip(self.places, theirs, strict=True))

    def _in_own_terms(self, other: Any) -> tuple[Expr, ...]:
        return _indices(other._at(other.places, self.axes))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({show(self.extents)}, {show(self.axes)} -> {show(self.places)})"


class Fragment(Layout):
    """Which thread owns each element. `forward_fn` gives (thread, index); with `replicate` it also takes a copy."""

    def __init__(
        self,
        shape: Any,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        self.copies, self.copy_axis = values.static(replicate, "replicate"), Var("copy")
        extra = [Value(self.copy_axis)] if self.copies > 1 else []

        def forward(*at: Any) -> list[Any]:
            if forward_fn is not None:
                thread, index = forward_fn(*at, *extra)
            elif forward_thread_fn is not None:
                thread, index = forward_thread_fn(*at, *extra), forward_index_fn(*at) if forward_index_fn else ()
            else:
                raise CompileError("T.Fragment needs forward_fn or forward_thread_fn")
            return [thread, *_indices(index)]

        # The first place is the thread.
        super().__init__(shape, forward)

    def scope(self) -> Scope:
        scope = super().scope()
        scope.bind_range(self.copy_axis, 0, self.copies)
        return scope

    thread = forward_thread = property(lambda self: plain(self.places[0]))
    replicate_size = property(lambda self: self.copies)

    def inverse(self) -> Layout:
        """The map from a thread's indices, and then the thread, to the element's indices and its copy."""

        def forward(*at: Any) -> list[Any]:
            thread, *index = self._mapped(at[:-1], at[-1])
            return [*index, thread]

        return Layout((*self.extents, self.copies), forward).inverse()

    def is_equal(self, other: Any) -> bool:
        return super().is_equal(other) and other.copies == self.copies

    def _in_own_terms(self, other: Any) -> tuple[Expr, ...]:
        return _indices(other._mapped(self.axes, Value(self.copy_axis)))

    def get_forward_index(self) -> list[Any]:
        return super().get_forward_index()[1:]

    def get_output_shape(self) -> list[Any]:
        return super().get_output_shape()[1:]

    def get_thread_size(self) -> int:
        return self._extent(self.places[0])

    def map_forward_index(self, indices: Sequence[Any]) -> list[Any]:
        return self._at(self.places[1:], indices)

    def map_forward_thread(self, indices: Sequence[Any]) -> list[Any]:
        return self._at(self.places[:1], indices)

    def _mapped(self, at: Sequence[Any], copy_index: Any) -> list[Any]:
        nodes = [visit.substitute(place, {self.copy_axis: values.expr(copy_index)}) for place in self.places]
        return self._at(nodes, at)

    def repeat(self, repeats: Any, repeat_on_thread: Any = False, lower_dim_first: bool = True) -> Fragment:
        """Copies side by side, `repeats[n]` along axis n: on further threads, or further on in each thread."""
        shape, rank = self.get_input_shape(), len(self.axes)
        order = range(rank) if lower_dim_first else range(rank)[::-1]

        def forward(*at: Any) -> tuple[Any, Any]:
            thread, *index = self._mapped([at[n] % shape[n] for n in range(rank)], at[rank] if at[rank:] else 0)
            tile = 0
            for n in order:
                tile = tile * repeats[n] + at[n] // shape[n]
            if repeat_on_thread:
                return thread + tile * self.get_thread_size(), index
            return thread, [place + tile * math.prod(self.get_output_shape()) for place in index]

        return Fragment([size * n for size, n in zip(shape, repeats, strict=True)], forward, replicate=self.copies)

    def replicate(self, replicate: int) -> Fragment:
        """The same elements held by `replicate` times as many threads."""

        def forward(*at: Any) -> tuple[Any, Any]:
            thread, *index = self._mapped(at[:-1], at[-1] % self.copies)
            return thread + at[-1] // self.copies * self.get_thread_size(), index

        return self if replicate == 1 else Fragment(self.extents, forward, replicate=self.copies * replicate)

    def condense_rep_var(self) -> Fragment:
        return self

    def owner(self) -> stmt.Layout | None:
        """The one thread that has each element, if there is just one."""
        if self.copy_axis in self.places[0].variables:
            return None
        return stmt.Layout(self.axes, build.cast(self.places[0], INT32))


class PartialFragment(Fragment):
    """The layout of a reducer's partial results, which does not change their total."""

    def __init__(self, *args: Any, combine: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    @staticmethod
    def from_fragment(fragment: Fragment) -> Fragment:
        return fragment

    def as_post_collective(self) -> Fragment:
        return self


def owner_rule(layout: Any, rank: int) -> stmt.Layout | None:
    """What a loop's `loop_layout` says about the thread that runs each iteration."""
    if layout is None:
        return None
    if not isinstance(layout, Fragment) or len(layout.axes) != rank:
        raise CompileError(f"loop_layout must be a T.Fragment of {rank} dimension(s), got {values.describe(layout)}")
    return layout.owner()


def _shape(buffer: Any) -> list[Any]:
    return arrays.region(buffer, "the operand of a layout maker").shape


@also_named(buffer_or_load_or_region="buffer")
def make_linear_layout(buffer: Any) -> Layout:
    """Row-major storage."""
    extents = parameters.sizes(_shape(buffer))
    return Layout(extents, lambda *at: build.flatten(_indices(at), build.row_major(extents)))


def get_swizzle_layout(row_idx: Any, col_idx: Any, row_size: Any, dtype: Any, swizzle_bytes: Any = None) -> Any:
    """(panel, row, column) of an element, where rows are cut into panels whose 16-byte words are permuted by row."""
    bits = values.dtype(dtype).bits
    width, words = 128 // bits, int(swizzle_bytes or min(128, int(row_size) * bits // 8)) // 16
    word, within = divmod(col_idx, width)
    return word // words, row_idx, (word % words ^ row_idx % 8 * words // 8) * width + within


def get_mma_micro_size(dtype: Any) -> tuple[int, int, int]:
    """M, N and K of one tensor-core step."""
    return 16, 16, 32 if values.dtype(dtype).bits == 8 else 16


def _bank_swizzled(buffer: Any, words: int) -> Layout:
    """Rows cut into panels of at most `words` 16-byte words, which are permuted by the row."""
    shape, width = _shape(buffer), 128 // buffer.dtype.bits
    while words > 1 and (len(shape) < 2 or values.constant_of(values.expr(shape[-1] % (words * width))) != 0):
        words //= 2
    if words == 1:
        return make_linear_layout(buffer)
    made = Layout(shape, lambda *at: (*at[:-2], *get_swizzle_layout(at[-2], at[-1], None, buffer.dtype, words * 16)))
    made.swizzle = words * 16
    return made


@also_named(shared_buf="buffer")
def make_swizzled_layout(buffer: Any, *options: Any, **named: Any) -> Layout:
    """Storage that avoids shared-memory bank conflicts."""
    return _bank_swizzled(buffer, 8)


make_volta_swizzled_layout = make_wgmma_swizzled_layout = make_tcgen05mma_swizzled_layout = make_swizzled_layout
make_full_bank_swizzled_layout = make_mma_swizzle_layout = make_swizzled_layout


def make_half_bank_swizzled_layout(buffer: Any) -> Layout:
    """The swizzle of 64-byte panels."""
    return _bank_swizzled(buffer, 4)


def make_quarter_bank_swizzled_layout(buffer: Any) -> Layout:
    """The swizzle of 32-byte panels."""
    return _bank_swizzled(buffer, 2)


def make_gemm_fragment_8x8() -> Fragment:
    """How a warp holds an 8 by 8 tile for its tensor core."""
    return Fragment((8, 8), lambda i, j: (i * 4 + j // 2, j % 2))


def make_gemm_fragment_8x8_transposed() -> Fragment:
    """The transpose of `make_gemm_fragment_8x8`."""
    return Fragment((8, 8), lambda i, j: (j * 4 + i // 2, i % 2))


def make_fully_replicated_partial_fragment(shape: Any, thread_extent: int) -> Fragment:
    """Every thread has every element."""
    rank = len(parameters.sizes(shape))
    return Fragment(shape, lambda *at: (at[rank] if at[rank:] else 0, at[:rank]), replicate=thread_extent)


def make_fully_replicated_layout_fragment(buffer: Any, threads: int) -> Fragment:
    """Every thread has every element of `buffer`."""
    return make_fully_replicated_partial_fragment(_shape(buffer), threads)
