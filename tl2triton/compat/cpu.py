"""Runs a script that was written for "cuda" on the CPU.

Tensors asked for on a GPU are made on the CPU. The script's own questions (`is_cuda`, `torch.cuda.is_available()`)
are answered as an H100 would; PyTorch, Triton and tl2triton go on seeing the machine as it is.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._device import DeviceContext

from tl2triton.hardware.device import Attribute, current_target
from tl2triton.hardware.target import TARGETS, Target

TARGET = TARGETS["sm_90"]
PROPERTIES = SimpleNamespace(
    name="CPU standing in for NVIDIA H100",
    major=TARGET.capability // 10,
    minor=TARGET.capability % 10,
    multi_processor_count=TARGET.multiprocessors,
    warp_size=TARGET.warp_size,
    regs_per_multiprocessor=TARGET.registers,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=TARGET.shared_bytes,
    shared_memory_per_multiprocessor=TARGET.shared_bytes + 1024,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)
"""The device that the script is told of."""

ATTRIBUTES: dict[int, int] = {
    Attribute.MAX_THREADS_PER_BLOCK: PROPERTIES.max_threads_per_block,
    Attribute.SHARED_BYTES_PER_BLOCK: PROPERTIES.shared_memory_per_block,
    Attribute.REGISTERS_PER_BLOCK: PROPERTIES.regs_per_multiprocessor,
    Attribute.SHARED_BYTES_PER_MULTIPROCESSOR: PROPERTIES.shared_memory_per_multiprocessor,
    Attribute.SHARED_BYTES_PER_BLOCK_OPT_IN: PROPERTIES.shared_memory_per_block_optin,
    Attribute.PERSISTING_L2_BYTES: 0,
}

_LIBRARIES = ("torch", "triton", "tl2triton")
_FACTORIES = """
    arange as_tensor asarray empty empty_like empty_strided eye full full_like linspace logspace normal ones ones_like
    rand rand_like randint randint_like randn randn_like randperm scalar_tensor sparse_coo_tensor tensor tril_indices
    triu_indices zeros zeros_like bartlett_window blackman_window hamming_window hann_window kaiser_window
    empty_permuted sparse_csr_tensor
"""
_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_MARK = "_stands_in_for_gpu"

_active = False


def is_active() -> bool:
    return _active


def target(device: Any = None) -> Target:
    """The architecture that the script believes it runs on."""
    return TARGET if _active else current_target(device)


class _Stream:
    """Work on the CPU is done when it is queued, so there is nothing to wait for."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.moment = time.perf_counter()

    def synchronize(self, *args: Any) -> None:
        return None

    wait = wait_stream = wait_event = __enter__ = __exit__ = synchronize

    def query(self) -> bool:
        return True


class _Device(_Stream):
    """Stays a class, since PyTorch tests for instances of `torch.cuda.device`."""


class _Event(_Stream):
    def record(self, stream: Any = None) -> None:
        self.moment = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return (end.moment - self.moment) * 1e3


_ANSWERS: dict[str, Any] = {
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": PROPERTIES.name,
    "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
    "get_device_properties": PROPERTIES,
    "mem_get_info": (PROPERTIES.total_memory, PROPERTIES.total_memory),
    "current_stream": _Stream(),
    "default_stream": _Stream(),
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
    **dict.fromkeys(("init", "synchronize", "set_device", "empty_cache", "reset_peak_memory_stats"), None),
    "stream": contextlib.nullcontext(),
}


def _asked_by_library() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "tl2triton").partition(".")[0] in _LIBRARIES


def _answering(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    @functools.wraps(real, updated=())
    def ask(*args: Any, **kwargs: Any) -> Any:
        return real(*args, **kwargs) if _asked_by_library() else answer

    return ask


def _is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, (str, torch.device)) and str(device).startswith("cuda"))


def _is_marked(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), _MARK)


def _marked(tensor: torch.Tensor) -> torch.Tensor:
    """Remembers that a tensor is "on the GPU", because moving it to or from there must copy it."""
    if tensor.layout == torch.strided:
        setattr(tensor.untyped_storage(), _MARK, True)
    return tensor


def _factory(real: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(real)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("pin_memory", None)
        if _is_gpu(kwargs.get("device")):
            return _marked(real(*args, **{**kwargs, "device": "cpu"}))
        return real(*args, **kwargs)

    return make


def _redirect_moves() -> None:
    real_to, real_cpu = torch.Tensor.to, torch.Tensor.cpu

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args and _is_gpu(args[0]):
            args = ("cpu", *args[1:])
        elif _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        else:
            return real_to(tensor, *args, **kwargs)
        moved = real_to(tensor, *args, **kwargs)
        return _marked(moved.clone() if moved is tensor and not _is_marked(tensor) else moved)

    def cpu(tensor: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        return tensor.clone(**kwargs) if _is_marked(tensor) and not _asked_by_library() else real_cpu(tensor, **kwargs)

    real_is_cuda = torch.Tensor.is_cuda
    torch.Tensor.to, torch.Tensor.cpu = to, cpu
    torch.Tensor.cuda = lambda tensor, device=None, non_blocking=False, **kwargs: to(tensor, "cuda", **kwargs)
    torch.Tensor.pin_memory = lambda tensor, *args: tensor.clone()
    torch.Tensor.is_cuda = property(_answering(real_is_cuda.__get__, True))


def _redirect_devices() -> None:
    """Covers `torch.set_default_device`, `with torch.device(...)`, `torch.Generator(device)` and `torch.load`."""
    torch.serialization.register_package(0, lambda _: None, lambda storage, place: storage if _is_gpu(place) else None)
    real_init, real_generator = DeviceContext.__init__, torch.Generator
    DeviceContext.__init__ = lambda context, device: real_init(context, "cpu" if _is_gpu(device) else device)

    class AnyGenerator(type(real_generator)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            return real_generator("cpu" if _is_gpu(device) else device)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real_generator)

    torch.Generator = AnyGenerator("Generator", (real_generator,), {})


def _redirect_traces() -> None:
    """`torch.profiler.profile` traces the CPU, whichever device it is asked for."""
    real_init = torch.profiler.profile.__init__

    def init(profile: Any, **options: Any) -> None:
        real_init(profile, **{**options, "activities": [torch.profiler.ProfilerActivity.CPU]})

    torch.profiler.profile.__init__ = init


def activate() -> None:
    """Redirects "cuda" to the CPU for the rest of the process."""
    global _active
    if _active:
        return
    _active = True
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _METHODS), (torch.fft, "fftfreq rfftfreq")):
        for name in names.split():
            setattr(owner, name, _factory(getattr(owner, name)))
    for name, answer in _ANSWERS.items():
        setattr(torch.cuda, name, _answering(getattr(torch.cuda, name), answer))
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.device = _Stream, _Event, _Device
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.cuda.nvtx.mark = lambda *args: None
    torch.cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    _redirect_moves()
    _redirect_devices()
    _redirect_traces()
