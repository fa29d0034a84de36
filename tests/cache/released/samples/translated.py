"""Translated from TileLang by tl2triton."""

import torch
import triton
import triton.language as tl


@triton.jit
def matmul_kernel(A, B, C):
    i = tl.arange(0, 64)
    j = tl.arange(0, 32)
    # programs.py:34  T.clear(c)
    c = tl.zeros((64, 64), tl.float32)
    # programs.py:35  for k in T.Pipelined(depth // 32, num_stages=2, order=[0, 1, 2], stage=[0, 0, 1]):
    for k in tl.range(4, num_stages=3):
        # programs.py:36  T.copy(A[by * 64, k * 32], a, disable_tma=True)
        offs_k = k * 32 + j
        a = tl.load(A + (i * 128)[:, None] + offs_k[None, :])
        # programs.py:37  T.copy(B[k * 32, bx * 64], b, coalesced_width=4)
        b = tl.load(B + (offs_k * 64)[:, None] + i[None, :])
        # programs.py:38  T.gemm(a, b, c, policy=T.GemmWarpPolicy.FullRow)
        c = tl.dot(a, b, c)
    # programs.py:39  T.copy(c, C[by * 64, bx * 64])
    tl.store(C + (i * 64)[:, None] + i[None, :], c)


def matmul(A, B):
    device = _checked("A", A, 2).device
    _check_tensor("A", A, [torch.float16], (64, 128), device)
    _check_tensor("B", B, [torch.float16], (128, 64), device)
    C = torch.empty((64, 64), dtype=torch.float32, device=device)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        matmul_kernel[(1,)](A, B, C, num_warps=4, num_stages=1, enable_fp_fusion=True)
    return C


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
