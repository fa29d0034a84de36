"""The annotations that change a kernel or its settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tl2triton.errors import CompileError, UnsupportedError
from tl2triton.frontend import arrays, parameters, values
from tl2triton.frontend.arrays import Array
from tl2triton.frontend.builder import Launch, active, current
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Load, Space
from tl2triton.ir.program import BufferLayout, Swizzle
from tl2triton.ir.stmt import Stmt, Store
from tl2triton.language import c_sources
from tl2triton.language.annotating import annotated
from tl2triton.language.layout import Fragment, Layout
from tl2triton.language.safe_values import VIEWED
from tl2triton.language.scopes import innermost_block

__all__ = [
    "annotate_compile_flags",
    "annotate_host_mapped_buffers",
    "annotate_l2_hit_ratio",
    "annotate_layout",
    "annotate_padding",
    "annotate_pass_configs",
    "annotate_safe_value",
    "func_attr",
    "use_swizzle",
]


def use_swizzle(panel_size: Any, order: str = "row", enable: bool = True) -> None:
    """Runs blocks in panels of `panel_size` rows or columns of the grid, for better use of the L2 cache."""
    if order not in ("row", "column", "col"):
        raise CompileError(f'the order of T.use_swizzle must be "row" or "column", got {order!r}')
    launch = current().launched("T.use_swizzle")
    if enable:
        if (panel := values.static(panel_size, "panel_size")) < 1:
            raise CompileError(f"panel_size must be positive, got {panel}")
        launch.kernel = replace(launch.kernel, swizzle=Swizzle(panel, "row" if order == "row" else "column"))


def _entries(table: Any, what: str) -> tuple[Launch, list[tuple[Array, Any]]]:
    if not isinstance(table, Mapping):
        raise CompileError(f"{what} takes a dict with buffers as keys, got {values.describe(table)}")
    return current().launched(what), [(arrays.array(key, f"a key of {what}"), value) for key, value in table.items()]


def annotate_layout(layout_map: Any) -> None:
    """Gives buffers a `T.Layout` or `T.Fragment`. On a tensor it changes addresses; on the chip, only storage."""
    launch, entries = _entries(layout_map, "T.annotate_layout")
    for array, layout in entries:
        if not callable(layout):
            raise CompileError(f"the layout of {array.name} must be a T.Layout, got {values.describe(layout)}")
        layout = layout if isinstance(layout, Layout) else Layout(array.shape, layout)
        if len(layout.axes) != array.rank:
            layout = _fitted(layout, array)
        if array.space is not array.buffer.space:
            current().note(f"the layout of {array.name}", "ignored", "its shape is known only at run time")
        elif not array.buffer.on_chip:
            _move_addresses(launch, array, layout)
        elif isinstance(layout, Fragment):
            if (owner := layout.owner()) and array.combiner is None:
                launch.annotate("owners", array.buffer, owner)
            thread, *index = layout.places
            replica = layout.copy_axis if layout.copies > 1 else None
            _record(launch, BufferLayout(array.buffer, layout.axes, tuple(index), thread, replica, layout.copies))
        else:
            if len(layout.places) == array.rank and set(layout.places) == set(layout.axes):
                launch.annotate("orders", array.buffer, tuple(map(layout.axes.index, reversed(layout.places))))  # type: ignore[arg-type]
            _record(launch, BufferLayout(array.buffer, layout.axes, layout.places, swizzle=layout.swizzle))


def _record(launch: Launch, layout: BufferLayout) -> None:
    launch.kernel = replace(launch.kernel, layouts=(*launch.kernel.layouts, replace(layout, loc=current().here())))


def _fitted(layout: Layout, array: Array) -> Layout:
    """A layout of another rank: for the trailing axes, or for the same elements."""
    leading = array.rank - len(layout.axes)
    if leading > 0 and array.extents[leading:] == layout.extents and not isinstance(layout, Fragment):
        return layout.expand(array.shape[:leading])
    if values.constant_of(build.sub(*(build.row_major((1, *shape))[0] for shape in (layout.extents, array.extents)))):
        raise CompileError(f"a layout of shape {layout.get_input_shape()} does not fit {array.whole()!r}")
    return layout.reshape(array.shape)


def _move_addresses(launch: Launch, array: Array, layout: Layout) -> None:
    tensor = array.buffer
    if isinstance(layout, Fragment) or tensor.space is not Space.GLOBAL or tensor.strides or array.dtype.lanes > 1:
        raise UnsupportedError(f"only a contiguous tensor parameter can take a T.Layout, which {array.name} is not")
    shape = parameters.sizes(layout.get_output_shape())
    is_permutation = len(shape) == array.rank and set(layout.places) == set(layout.axes)
    if is_permutation:
        steps = dict(zip(layout.places, build.row_major(shape), strict=True))
        stored = replace(tensor, strides=tuple(steps[axis] for axis in layout.axes), base=tensor.root)
    else:
        stored = replace(tensor, shape=(build.row_major((1, *tensor.shape))[0],), base=tensor.root)

    def moved(node: Expr) -> Expr:
        if isinstance(node, Load) and VIEWED.get(node.buffer) is tensor:
            raise UnsupportedError(f"{array.name} has a layout, so its safe value must be that of the whole kernel")
        if not isinstance(node, Load) or node.buffer is not tensor:
            return node
        if is_permutation:
            return Load(stored, node.indices)
        place = values.expr(layout.map_linearized_forward_index(node.indices))
        return build.load(stored, [build.select(_in_range(node), place, -1)])

    launch.rewrites.append(partial(visit.rewrite_block, change=moved))
    current().note(array.name, "its layout became " + ("strides" if is_permutation else "address arithmetic"))


def _in_range(load: Load) -> Expr:
    pairs = zip(load.indices, load.buffer.shape, strict=True)
    return build.all_of(test for i, size in pairs for test in (build.binary("ge", i, 0), build.binary("lt", i, size)))


def _fallback(array: Array, value: Any) -> Expr:
    (node,) = values.converted(value, array.buffer.dtype)
    node = current().expanded(node)
    if not current().is_known_at_launch(node):
        raise UnsupportedError(f"the value for {array.name} must be known when the kernel is launched")
    current().check(node)
    return node


def annotate_safe_value(safe_value_map: Any) -> None:
    """Gives the value that a read outside a tensor has in place of 0, throughout its T.sblock or T.Kernel."""
    launch, entries = _entries(safe_value_map, "T.annotate_safe_value")
    for array, value in entries:
        if array.buffer.space is Space.GLOBAL and (block := innermost_block()):
            block.safe_values[array.buffer] = _fallback(array, value)
        elif array.buffer.space is Space.GLOBAL:
            launch.annotate("safe_values", array.buffer, _fallback(array, value))
        else:
            current().note(array.name, "its safe value is unused", "only reads of a tensor are checked")


def _padded(tile: Buffer, padding: Expr, stmt: Stmt) -> Stmt:
    if not isinstance(stmt, Store) or stmt.target.buffer is not tile:
        return stmt
    inside = build.all_of(_in_range(load) for load in stmt.value.loads if load.buffer.space is Space.GLOBAL)
    return replace(stmt, value=build.select(inside, stmt.value, padding))


def annotate_padding(padding_map: Any) -> None:
    """Gives the value that an on-chip buffer gets where what is stored to it reads outside a tensor."""
    launch, entries = _entries(padding_map, "T.annotate_padding")
    for array, value in entries:
        if not array.buffer.on_chip:
            raise CompileError(f"{array.name} is a tensor, so it has no padding", hint="use T.annotate_safe_value")
        launch.rewrites.insert(
            0, partial(visit.transform, change=partial(_padded, array.buffer, _fallback(array, value)))
        )


def annotate_l2_hit_ratio(l2_hit_ratio_map: Any) -> None:
    """Gives the share of a tensor that is worth keeping in the L2 cache; it selects an eviction policy."""
    launch, entries = _entries(l2_hit_ratio_map, "T.annotate_l2_hit_ratio")
    for array, ratio in entries:
        if array.buffer.on_chip or not 0 <= float(ratio) <= 1:
            raise CompileError(f"T.annotate_l2_hit_ratio takes a tensor and a ratio in 0..1, got {array}: {ratio}")
        launch.annotate("l2_hit_ratios", array.buffer, float(ratio))


def annotate_host_mapped_buffers(*buffers: Any) -> None:
    """Lets these parameters be pinned CPU tensors, which a GPU reads and writes in place. The caller waits for it."""
    builder, what = current(), "an argument of T.annotate_host_mapped_buffers"
    for given in () if builder.probing else buffers:
        tensor = arrays.array(given, what).buffer.root
        if tensor not in builder.params.values():
            raise CompileError(f"{what} must be a tensor that the caller passes, got {given.name}")
        builder.host_mapped.add(tensor)


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    """Gives the function's own `pass_configs`; those given to `jit` or `compile` win."""
    current().pass_configs.update({getattr(key, "value", key): value for key, value in configs.items()})


def annotate_compile_flags(flags: Any) -> None:
    """Gives the function's own `compile_flags`; those given to `jit` or `compile` follow them."""
    current().attrs["tilelang_compile_flags"] = [flags] if isinstance(flags, str) else list(flags)


def annotate_block(what: str, attrs: Mapping[str, Any]) -> None:
    """The attributes of a TVM block, in which TileLang's own annotations are tables keyed by a buffer's `data`."""
    obeyed = {
        "layout_map": annotate_layout,
        "safe_value_map": annotate_safe_value,
        "padding_map": annotate_padding,
        "l2_hit_ratio_map": annotate_l2_hit_ratio,
    }
    given = annotated(what, attrs, (*obeyed, "pragma_import_c"))
    c_sources.import_source(given.pop("pragma_import_c", None))
    for key, table in given.items():
        obeyed[key]({getattr(data, "array", data): value for data, value in table.items()})


def func_attr(attrs: Mapping[str, Any]) -> None:
    """Adds to the function's `attrs`."""
    if builder := active():
        builder.attrs.update(attrs)
