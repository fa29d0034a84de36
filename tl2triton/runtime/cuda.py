"""Launches a cubin straight through the CUDA driver.

Triton's launcher is C that is compiled on first use, and it encodes every descriptor again on every call. This is
the one file that uses torch's private, quick ways to find the stream and to allocate.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import operator
import re
import struct
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

from tl2triton.hardware import device as hardware
from tl2triton.lir.nodes import DescriptorArg, LoweredKernel
from tl2triton.toolchain.compiler import Binary

_MAP = "128s"
"""The `struct` code of a CUtensorMap."""
_BFLOAT = "2s"
"""`struct` has no such type. It is the upper half of a float."""
_CONFIG = "7IPPI"
"""A CUlaunchConfig: grid, block, shared memory, stream, attributes and their count."""
_SCALARS = {
    **{"u1": "?", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "u8": "B", "u16": "H", "u32": "I", "u64": "Q"},
    **{"fp16": "e", "bf16": _BFLOAT, "fp32": "f", "fp64": "d"},
}
_SCRATCH_POINTERS = ["Q", "Q"]
"""Triton adds these two parameters to every kernel. We pass null for both."""
_MAP_TYPES = {8: 10, 9: 8, 10: 9}
"""The element types that the driver numbers differently from the device."""
_KEPT_MAPS = 1024
"""Encoded descriptors kept for each argument."""

# Numbers from cuda.h.
_PREFER_SHARED = 1
_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 1, 8
_PROMOTE_128_BYTES = 2
_LARGE_CLUSTERS_ALLOWED, _PORTABLE_CLUSTER = 14, 8
_COOPERATIVE = (c_int * 18)(2, 0, 1)
_COOPERATIVE_LAUNCH_TOO_LARGE = 720
_DEFAULT_SHARED_BYTES = 48 << 10

_LOADED: dict[tuple[bytes, str, int, int], c_void_p] = {}


@functools.cache
def _quick_allocator(device: torch.device) -> tuple[int, Any]:
    """The allocator of `torch.compile`'s output, which skips the dispatcher but serves only the current GPU."""
    return device.index, device.type == "cuda" and getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    index, quick = _quick_allocator(device)
    if quick and torch._C._cuda_getDevice() == index:
        return quick(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _check(status: int, what: str) -> None:
    if status:
        text = c_char_p()
        hardware.cuda_driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error in {what}: {(text.value or b'unknown error').decode()} ({status})")


def _call(name: str, *args: Any) -> None:
    _check(getattr(hardware.cuda_driver(), name)(*args), name)


@functools.cache
def _primary_context(index: int) -> c_void_p:
    """The context that torch uses."""
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


def ensure_context(index: int) -> None:
    """A new thread has no context until torch needs one, and neither a launch nor a descriptor works without."""
    context = c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    if not context.value and torch._C._cuda_getDevice() == index:
        _call("cuCtxSetCurrent", _primary_context(index))


@contextlib.contextmanager
def _on_device(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _function(cubin: bytes, name: str, shared: int, index: int) -> c_void_p:
    """A module is loaded once and never unloaded, since a CUDA graph may outlive the kernel object."""
    key = hashlib.sha256(cubin).digest(), name, shared, index
    if key not in _LOADED:
        _LOADED[key] = _load(cubin, name, shared, index)
    return _LOADED[key]


def _load(cubin: bytes, name: str, shared: int, index: int) -> c_void_p:
    module, function, static = c_void_p(), c_void_p(), c_int()
    with _on_device(index):
        _call("cuModuleLoadData", byref(module), cubin)
        _call("cuModuleGetFunction", byref(function), module, name.encode())
        _call("cuFuncGetAttribute", byref(static), _STATIC_SHARED_BYTES, function)
        if shared + static.value > _DEFAULT_SHARED_BYTES:
            _call("cuFuncSetCacheConfig", function, _PREFER_SHARED)
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared)
    return function


def _codes(kernel: LoweredKernel, binary: Binary) -> list[str | None]:
    """The `struct` code of each of the machine code's parameters; None where there is none."""
    codes: list[str | None] = []
    for arg, kind in zip(kernel.args, binary.request.types, strict=True):
        if isinstance(arg, DescriptorArg):
            codes += [_MAP, *"i" * len(arg.block), *"q" * len(arg.block)]
        else:
            codes.append("Q" if kind.startswith("*") else _SCALARS.get(kind))
    return [*codes, *_SCRATCH_POINTERS]


def can_launch(kernel: LoweredKernel, binary: Binary) -> bool:
    """Whether the kernel needs nothing from Triton's launcher, and its PTX declares just the parameters we pack."""
    metadata = binary.metadata
    entry = re.search(rf"\.entry {re.escape(binary.name)}\(([^)]*)\)", binary.assembly)
    declared = re.findall(r"\.param [^,]*?\.[bsuf](\d+) [^,\[]*(?:\[(\d+)\])?", entry[1]) if entry else []
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    return (
        sizes == [code and struct.calcsize(code) for code in _codes(kernel, binary)]
        and not (metadata.global_scratch_size or metadata.profile_scratch_size)
        and not any(layout["fp4_padded"] for layout in metadata.tensordesc_meta or ())
    )


def _aligned_buffer(size: int) -> Any:
    memory = (ctypes.c_char * (size + 128))()
    return (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % 128)


class Direct:
    """One kernel on one device. A launch packs its configuration and arguments into a buffer, and makes one call."""

    def __init__(self, kernel: LoweredKernel, binary: Binary, index: int) -> None:
        self._index = index
        descriptors = [arg for arg in kernel.args if isinstance(arg, DescriptorArg)]
        self._layouts = dict(zip(descriptors, binary.metadata.tensordesc_meta or (), strict=True))
        self.launch = _launcher(kernel, binary, index)

    def describer(self, arg: DescriptorArg) -> Callable[..., tuple[Any, ...]]:
        """A map depends only on its address, shape and strides, so keeping it keeps no tensor alive."""
        return functools.lru_cache(_KEPT_MAPS)(_encoder(self._layouts[arg], self._index))


def _launcher(kernel: LoweredKernel, binary: Binary, index: int) -> Any:
    layout, offsets = _CONFIG, []
    for code in _codes(kernel, binary):
        assert code
        layout += f"{-struct.calcsize(layout) % struct.calcsize(code)}x"
        offsets.append(struct.calcsize(layout))
        layout += code
    pack = struct.Struct(layout).pack_into
    function = _function(binary.asm["cubin"], binary.name, binary.metadata.shared, index)
    threads, shared = 32 * binary.metadata.num_warps, binary.metadata.shared
    attributes, count, cluster = ctypes.addressof(_COOPERATIVE), int(kernel.cooperative), kernel.cluster
    if cluster > _PORTABLE_CLUSTER:
        _call("cuFuncSetAttribute", function, _LARGE_CLUSTERS_ALLOWED, 1)
    start = hardware.cuda_driver().cuLaunchKernelEx
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    class Frames(threading.local):
        """Each thread has its own buffer."""

        def __init__(self) -> None:
            buffer = _aligned_buffer(struct.calcsize(layout))
            pointers = (c_void_p * len(offsets))(*(ctypes.addressof(buffer) + offset for offset in offsets))
            self.frame = buffer, functools.partial(start, byref(buffer), function, byref(pointers), None)
            ensure_context(index)

    frames = Frames()

    def launch(x: int, y: int, z: int, /, *args: Any) -> None:
        buffer, submit = frames.frame
        pack(buffer, 0, x * cluster, y, z, threads, 1, 1, shared, current_stream(index), attributes, count, *args, 0, 0)
        if current_device() != index or submit():
            # The thread is in another device's context, or the launch has a fault and fails again.
            with _on_device(index):
                status = submit()
            if status == _COOPERATIVE_LAUNCH_TOO_LARGE:
                where = f"{kernel.source.loc}: " if kernel.source.loc else ""
                raise ValueError(f"{where}T.sync_grid needs all {x * y * z} blocks on the device at once; use fewer")
            _check(status, f"the launch of {binary.name}")

    halves = {position for position, code in enumerate(_codes(kernel, binary)) if code == _BFLOAT}

    def launch_with_halves(x: int, y: int, z: int, /, *args: Any) -> None:
        launch(x, y, z, *(struct.pack("<f", arg)[2:] if n in halves else arg for n, arg in enumerate(args)))

    return launch_with_halves if halves else launch


def _encoder(layout: Any, index: int) -> Callable[..., tuple[Any, ...]]:
    """Makes a descriptor as a kernel takes it: map, shape and strides. The driver's first axis is our last."""
    rank, size, kind = len(layout["block_size"]), layout["elem_size"], layout["elem_type"]
    box, steps = (c_uint32 * rank)(*layout["block_size"][::-1]), (c_uint32 * rank)(*[1] * rank)
    kind, settings = _MAP_TYPES.get(kind, kind), (box, steps, 0, layout["swizzle"], _PROMOTE_128_BYTES, 0)
    pack, fill, version = struct.Struct(f"{rank}Q").pack, hardware.cuda_driver().cuTensorMapEncodeTiled, c_int()
    _call("cuDriverGetVersion", byref(version))

    def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, ...]:
        encoded, pitches = _aligned_buffer(128), [stride * size for stride in strides[-2::-1]]
        args = (encoded, kind, rank, c_void_p(address), pack(*shape[::-1]), pack(*pitches, 0), *settings)
        if fill(*args):
            # A new thread may have no context yet.
            with _on_device(index):
                _check(fill(*args), f"a tensor descriptor of shape {shape} and strides {strides}")
        last = size * (sum(map(operator.mul, shape, strides)) - sum(strides))
        if version.value <= 13010 and last + 1 < 128 << 10:
            # These drivers set a bit that is wrong for a small tensor. CUTLASS and Triton 3.9 clear it too.
            (c_uint64 * 16).from_buffer(encoded)[1] &= ~(1 << 21)
        return (encoded.raw, *shape, *strides)

    return encode
