"""Runs on a GPU what `execute` runs on the CPU, so that the two can be compared."""

import ctypes
import itertools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from triton.backends.nvidia.compiler import get_ptxas

from tests.ptx.grid import extent, packed_params, padded
from tests.ptx.tensormaps import KINDS, SWIZZLES, TensorMap
from tl2triton.hardware.device import cuda_driver
from tl2triton.runtime import cuda

_MAX_DYNAMIC_SHARED_BYTES = 8


def assemble(text, capability=90):
    # Of the two that Triton ships, the later one has fewer faults in `wgmma`.
    ptxas = get_ptxas(100 if "wgmma" in text else capability)
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(text)
        arch = f"--gpu-name=sm_{capability}{'a' * (capability >= 90)}"
        done = subprocess.run([ptxas.path, arch, source, "-o", result], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return result.read_bytes()


def _call(name, *args):
    status = getattr(cuda_driver(), name)(*args)
    assert status == 0, f"{name} gave CUDA error {status}"


def execute(program, grid, block, args, *, shared_bytes=0, ranges=(), **_):
    """Copies the memory that the arguments point into to the GPU, launches, and copies it back."""
    ranges = [*ranges, *(extent(arg) for arg in args if isinstance(arg, torch.Tensor))]
    args = [extent(arg)[0] if isinstance(arg, torch.Tensor) else arg for arg in args]
    maps = {n: arg for n, arg in enumerate(args) if isinstance(arg, TensorMap)}
    args = [maps[n].address if n in maps else arg for n, arg in enumerate(args)]
    moved, mirrors = list(args), []
    for start, end in _merged(ranges):
        if inside := [n for n, arg in enumerate(args) if isinstance(arg, int) and start <= arg < end]:
            host = torch.from_numpy(np.frombuffer((ctypes.c_char * (end - start)).from_address(start), np.uint8))
            # The copy is aligned just as the original is.
            device = torch.empty(start % 256 + len(host), dtype=torch.uint8, device="cuda")[start % 256 :].copy_(host)
            mirrors.append((host, device))
            for n in inside:
                moved[n] += device.data_ptr() - start
    for n, tensor in maps.items():
        moved[n] = _encoded(tensor, moved[n])
    major, minor = torch.cuda.get_device_capability()
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    content = ctypes.create_string_buffer(bytes(packed_params(program, moved)))
    pointers = (ctypes.c_void_p * len(args))(*(ctypes.addressof(content) + offset for _, offset in program.params))
    torch.cuda.synchronize()
    _call("cuModuleLoadData", ctypes.byref(module), assemble(program.text, 10 * major + minor))
    _call("cuModuleGetFunction", ctypes.byref(function), module, program.entry.name.encode())
    _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    _call("cuLaunchKernel", function, *padded(grid), *padded(block), shared_bytes, None, pointers, None)
    torch.cuda.synchronize()
    _call("cuModuleUnload", module)
    for host, device in mirrors:
        host.copy_(device)


def _encoded(tensor, address):
    assert not tensor.pads_with_nan
    layout = {"block_size": tensor.box, "elem_size": tensor.element_size, "elem_type": KINDS.index(tensor.kind)}
    encode = cuda._encoder(layout | {"swizzle": SWIZZLES.index(tensor.swizzle)}, torch.cuda.current_device())
    return encode(address, tensor.shape, tensor.strides)[0]


def _merged(ranges):
    ordered = sorted(ranges)
    reach = list(itertools.accumulate((end for _, end in ordered), max))
    firsts = [n for n, (start, _) in enumerate(ordered) if n == 0 or start >= reach[n - 1]]
    return [(ordered[first][0], reach[after - 1]) for first, after in itertools.pairwise([*firsts, len(ordered)])]
