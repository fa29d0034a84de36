"""The safe value of a `T.sblock`. A kernel has one for each buffer, so the block reaches the tensor through a view."""

from __future__ import annotations

import weakref
from dataclasses import replace
from functools import partial
from typing import Any

from tl2triton.frontend.builder import Launch
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Expr, Load
from tl2triton.ir.stmt import Block

VIEWED: weakref.WeakKeyDictionary[Buffer, Buffer] = weakref.WeakKeyDictionary()
"""For each such view, the buffer that the program named."""


def scoped(launch: Launch, items: list[Any], tensor: Buffer, value: Expr) -> list[Any]:
    """A block's items, in which `tensor` has that safe value unless an inner block gave it another."""
    views: dict[Buffer, Buffer] = {}

    def viewed(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer.root is not tensor.root or node.buffer in VIEWED:
            return node
        if (view := views.get(node.buffer)) is None:
            view = views[node.buffer] = replace(node.buffer, base=tensor.root)
            VIEWED[view] = node.buffer
            launch.annotate("safe_values", view, build.cast(value, view.dtype))
        return Load(view, node.indices)

    launch.rewrites.insert(0, partial(_settled, launch, tensor.root))
    for reserved in (item for item in items if isinstance(item, list)):
        reserved[:] = visit.rewrite_block(tuple(reserved), viewed)
    return [item if isinstance(item, list) else visit.rewrite_block((item,), viewed)[0] for item in items]


def _settled(launch: Launch, root: Buffer, body: Block) -> Block:
    """Drops a view that is the tensor's only use. Otherwise the uses outside the blocks keep the kernel's value."""
    given = launch.kernel.safe_values
    users = [buffer for buffer in visit.buffers(body) if buffer.root is root]
    if len(users) == 1 and (view := users[0]) in VIEWED:
        launch.kernel = replace(launch.kernel, safe_values={key: given[key] for key in given if key is not view})
        launch.annotate("safe_values", VIEWED[view], given[view])
        return visit.rewrite_block(body, partial(_unviewed, view))
    outside = next((given[key] for key in given if key.root is root and key not in VIEWED), build.const(0))
    for user in users:
        if user not in given:
            launch.annotate("safe_values", user, build.cast(outside, user.dtype))
    return body


def _unviewed(view: Buffer, node: Expr) -> Expr:
    return Load(VIEWED[view], node.indices) if isinstance(node, Load) and node.buffer is view else node
