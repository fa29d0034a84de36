"""PyTorch's own operation for each example that has one. Each takes the example's inputs and gives a call to time."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def _attend(q, k, v, causal):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.MATH):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal).transpose(1, 2)


def _attention_backward(q, k, v, out, lse, d_out, causal):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = _attend(*leaves, causal)
    return lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)


def _gqa_decode(q, k, v):
    q, k, v = q[:, :, None], k.transpose(1, 2), v.transpose(1, 2)
    return lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)[:, :, 0]


def _gemm_fp8(a, b, scale_a, scale_b):
    scale_a = scale_a.T.contiguous().T  # cuBLAS wants it column-major
    return lambda: torch._scaled_mm(a, b.T, scale_a, scale_b.T, out_dtype=torch.bfloat16)


def _gemm_grouped(a, b, offsets, sizes):
    c = a.new_empty(len(a), b.shape[2])
    products = list(zip(a.split(sizes), b, c.split(sizes), strict=True))

    def run():
        for rows, matrix, out in products:
            torch.mm(rows, matrix, out=out)
        return c

    return run


def _convolution(image, weight):
    image = image.permute(0, 3, 1, 2)
    weight = weight.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return lambda: torch.conv2d(image, weight, padding=1).permute(0, 2, 3, 1)


PEERS = {
    "gemm": lambda a, b: lambda: a @ b,
    "gemm_int8": lambda a, b: lambda: torch._int_mm(a, b.T),
    "gemm_fp8": _gemm_fp8,
    "gemm_split_k": lambda a, b: lambda: torch.mm(a, b, out_dtype=torch.float32),
    "gemm_grouped": _gemm_grouped,
    "gemv": lambda a, x: lambda: torch.mv(a, x),
    "convolution": _convolution,
    "attention": lambda q, k, v, causal: lambda: _attend(q, k, v, causal),
    "attention:backward": _attention_backward,
    "gqa_decode": _gqa_decode,
    "rmsnorm": lambda x, weight: lambda: F.rms_norm(x, weight.shape, weight, 1e-6),
    "softmax": lambda x: lambda: x.softmax(-1),
    "topk_gating": lambda logits, top_k: lambda: logits.topk(top_k).values.softmax(-1),
}
NEED_CUBLAS = {"gemm_fp8", "gemm_split_k"}
