"""Launches a decoded kernel on tensors in CPU memory."""

import math

import numpy as np
import torch

from tests.ptx.machine import Machine
from tests.ptx.memory import Global, ReadOnly
from tests.ptx.tensormaps import TensorMap
from tests.ptx.threads import Threads

MAX_STEPS = 20_000_000
"""Instructions that one batch of blocks may run."""

_BATCH_THREADS = 8192
_BATCH_BYTES = 1 << 27
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_CLUSTER = 16


def extent(tensor):
    """The range of addresses from a tensor's first byte to its last."""
    start = tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.element_size()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size() * (tensor.numel() > 0)


def padded(shape):
    return (*np.atleast_1d(shape).tolist(), 1, 1)[:3]


def execute(
    program,
    grid,
    block,
    args,
    *,
    shared_bytes=0,
    ranges=(),
    cooperative=False,
    ahead=None,
    max_steps=MAX_STEPS,
    unfenced_copies=False,
):
    """Runs `program` over a grid of blocks. An argument is a tensor, an int, a `TensorMap`, or a parameter's bytes.

    The kernel may touch the tensors among its arguments, and the (start, end) `ranges` of addresses. Blocks run in
    batches of whole clusters, in order; with `cooperative`, all at once. `Machine` says what `ahead` and
    `unfenced_copies` do.
    """
    grid, block = padded(grid), padded(block)
    threads, blocks = math.prod(block), math.prod(grid)
    if not 0 < threads <= 1024 or program.entry.threads not in (None, threads):
        raise ValueError(f"{program.entry.name} cannot run in blocks of {threads} threads")
    if not all(0 <= size <= limit for size, limit in zip(grid, _MAX_GRID, strict=True)):
        raise ValueError(f"a GPU cannot launch a grid of {grid}")
    if (cluster := program.entry.cluster) > _MAX_CLUSTER or grid[0] % cluster:
        raise ValueError(f"a GPU cannot launch a grid of {grid} in clusters of {cluster}")
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    own = [(memory.ctypes.data, memory.ctypes.data + memory.size) for memory in program.globals]
    spaces = {
        "global": Global([span for span in (*ranges, *map(extent, tensors), *own) if span[0] < span[1]]),
        "param": ReadOnly("param", packed_params(program, args)),
        "const": ReadOnly("const", program.constants),
    }
    # A byte of shared memory has up to 24 bytes of records.
    weight = threads * (4 * len(program.register_kinds) + program.sizes["local"]) + 25 * shared_bytes
    batch = blocks if cooperative else min(_BATCH_THREADS // threads, _BATCH_BYTES // weight)
    batch = max(batch // cluster, 1) * cluster
    with np.errstate(all="ignore"):
        for first in range(0, blocks, batch):
            members = Threads(grid, block, range(first, min(first + batch, blocks)), cluster)
            Machine(program, members, spaces, shared_bytes, ahead, max_steps, unfenced_copies).run()


def packed_params(program, args):
    content = bytearray(program.sizes["param"])
    for (param, offset), arg in zip(program.params, args, strict=True):
        arg = extent(arg)[0] if isinstance(arg, torch.Tensor) else arg
        is_raw = isinstance(arg, bytes | TensorMap)
        given = bytes(arg) if is_raw else (arg % 256**param.size).to_bytes(param.size, "little")
        if len(given) != param.size:
            raise ValueError(f"{param.name}: expected {param.size} bytes, got {len(given)}")
        content[offset : offset + param.size] = given
    return content
