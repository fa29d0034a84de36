"""Translated from TileLang by tl2triton."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(X, Y, n: tl.int32):
    i = tl.arange(0, 64)
    # programs.py:20  with T.Kernel(T.ceildiv(n, block), threads=32) as b:
    b = tl.program_id(0)
    # programs.py:22  Y[b * block + i] = X[b * block + i] * 2
    offs_b = b * 64 + i
    mask_b = offs_b < n
    tl.store(Y + offs_b, tl.load(X + offs_b, mask=mask_b, other=0.0) * 2.0, mask=mask_b)


def scale(X):
    device = _checked("X", X, 1).device
    n = _checked("X", X, 1).shape[0]
    _check_tensor("X", X, [torch.float32], (n,), device)
    Y = torch.empty((n,), dtype=torch.float32, device=device)
    if X.data_ptr() % 16 != 0 or n == 0:
        raise ValueError("this module assumes that X starts at a multiple of 16 bytes and is not empty")
    if n == 0:
        raise ValueError("this module assumes that Y starts at a multiple of 16 bytes and is not empty")
    if n % 16 != 0:
        raise ValueError("this module assumes that n is a multiple of 16")
    if n > 2147483647:
        raise ValueError("this module assumes that X spans under 2**31 elements")
    if n > 2147483647:
        raise ValueError("this module assumes that Y spans under 2**31 elements")
    with torch.cuda.device(device if device.type == "cuda" else -1):
        grid_x = (n + 63) // 64
        if grid_x > 0:
            scale_kernel[(grid_x,)](X, Y, n, num_warps=2, num_stages=1, enable_fp_fusion=True)
    return Y


def _checked(name: str, tensor: object, rank: int) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name}: expected a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dim() != rank:
        raise ValueError(f"{name}: expected rank {rank}, got rank {tensor.dim()}, shape {tuple(tensor.shape)}")
    return tensor


def _check_tensor(
    name: str, tensor: object, dtypes: list, shape: tuple, device: torch.device, strides: tuple | None = None
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name}: expected a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name}: expected dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.shape != shape:
        ranks = "" if tensor.dim() == len(shape) else f" (rank {tensor.dim()}, not {len(shape)})"
        raise ValueError(f"{name}: expected shape {shape}, got {tuple(tensor.shape)}{ranks}")
    if tensor.device != device or device.type not in ("cuda", "cpu"):
        wanted = device if device.type in ("cuda", "cpu") else "cuda or cpu"
        raise ValueError(f"{name}: expected device {wanted}, got {tensor.device}")
    if tensor.layout != torch.strided:
        raise ValueError(f"{name}: expected a dense tensor, got {tensor.layout}")
    if type(tensor) is not torch.Tensor and tensor.numel() and not tensor.data_ptr():
        raise TypeError(f"{name}: expected a tensor with memory of its own, got {type(tensor).__name__}")
    if tensor.is_neg():
        raise ValueError(f"{name}: expected the values in memory, got a negated view; call resolve_neg()")
    if strides is None and not tensor.is_contiguous():
        raise ValueError(f"{name}: expected a contiguous tensor, got strides {tensor.stride()}")
    if strides and tensor.numel() and any(n > 1 and tensor.stride(i) != strides[i] for i, n in enumerate(shape)):
        raise ValueError(f"{name}: expected strides {strides}, got {tensor.stride()}")
