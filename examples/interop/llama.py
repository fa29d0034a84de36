"""A small Hugging Face Llama whose attention and RMSNorm, forward and backward, are TileLang kernels.

    python examples/interop/llama.py                         # compares logits and gradients with the stock model
    torchrun --nproc-per-node 2 examples/interop/llama.py    # trains a step with DistributedDataParallel

The weights are random, so nothing is downloaded. Needs `pip install ".[llama]"`.
"""

import argparse
import copy
import functools
import os
import runpy
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AttentionInterface, AttentionMaskInterface, LlamaConfig, LlamaForCausalLM
from transformers.masking_utils import sdpa_mask
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import tl2triton
import tl2triton.language as T

tl2triton.install()
ATTENTION, RMSNORM = (runpy.run_path(str(Path(__file__).parents[1] / name)) for name in ("attention.py", "rmsnorm.py"))


@tl2triton.jit(out_idx=[3, 4])
def rmsnorm_backward(N, eps, block_M=16):
    """Each block's share of the weight's gradient goes to a row of `Shares`, and a second launch sums them."""
    M = T.dynamic("M")

    @T.prim_func
    def backward(
        X: T.Tensor((M, N), "float32"),
        Weight: T.Tensor((N,), "float32"),
        dY: T.Tensor((M, N), "float32"),
        dX: T.Tensor((M, N), "float32"),
        dWeight: T.Tensor((N,), "float32"),
    ):
        Shares = T.alloc_global((T.ceildiv(M, block_M), N), "float32")
        with T.Kernel(T.ceildiv(M, block_M), threads=128) as m:
            x = T.alloc_fragment((block_M, N), "float32")
            dy = T.alloc_fragment((block_M, N), "float32")
            products = T.alloc_fragment((block_M, N), "float32")
            scale = T.alloc_fragment((block_M,), "float32")
            overlap = T.alloc_fragment((block_M,), "float32")
            share = T.alloc_fragment((N,), "float32")

            T.copy(X[m * block_M, 0], x)
            T.copy(dY[m * block_M, 0], dy)
            for i, j in T.Parallel(block_M, N):
                products[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(products, scale, dim=1)
            for i in T.Parallel(block_M):
                scale[i] = T.rsqrt(scale[i] / N + eps)
            for i, j in T.Parallel(block_M, N):
                x[i, j] *= scale[i]
                products[i, j] = x[i, j] * dy[i, j]
            T.reduce_sum(products, share, dim=0)
            T.copy(share, Shares[m, :])
            for i, j in T.Parallel(block_M, N):
                products[i, j] *= Weight[j]
            T.reduce_sum(products, overlap, dim=1)
            for i, j in T.Parallel(block_M, N):
                dX[m * block_M + i, j] = (dy[i, j] * Weight[j] - x[i, j] * overlap[i] / N) * scale[i]

        with T.Kernel(T.ceildiv(N, 128), threads=128) as n:
            total = T.alloc_fragment((128,), "float32")
            T.clear(total)
            for row in T.serial(T.ceildiv(M, block_M)):
                for j in T.Parallel(128):
                    total[j] += Shares[row, n * 128 + j]
            T.copy(total, dWeight[n * 128])

    return backward


@functools.cache
def rmsnorm_op(width, eps):
    forward = RMSNORM["rmsnorm"](None, width, eps, block_M=16, dtype="float32")
    name = f"llama::rmsnorm_{rmsnorm_op.cache_info().currsize}"
    return tl2triton.register_op(name, forward, backward=rmsnorm_backward(width, eps))


@functools.cache
def attention_op(*shape):
    forward = ATTENTION["attention"](*shape, causal=True, block_M=64, block_N=64, threads=128)
    backward = ATTENTION["attention_backward"](*shape, causal=True)
    return tl2triton.register_op(f"llama::attention_{'_'.join(map(str, shape))}", forward, backward=backward)


class TileRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        width = x.shape[-1]
        return rmsnorm_op(width, self.variance_epsilon)(x.reshape(-1, width).contiguous(), self.weight).view(x.shape)


def tile_attention(module, query, key, value, attention_mask, dropout=0.0, **_):
    """The model gives [batch, heads, seq, dim] in float32; the kernels take [batch, seq, heads, dim] in float16."""
    if attention_mask is not None or dropout or query.shape[2] != key.shape[2]:
        raise ValueError("this attention is causal over whole sequences, with no padding, dropout or cache")
    key, value = (x.repeat_interleave(module.num_key_value_groups, dim=1) for x in (key, value))
    q, k, v = (x.transpose(1, 2).half().contiguous() for x in (query, key, value))
    out, _lse = attention_op(*q.shape)(q, k, v)
    return out.to(query.dtype), None


AttentionInterface.register("tl2triton", tile_attention)
AttentionMaskInterface.register("tl2triton", sdpa_mask)


def with_tile_kernels(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("tl2triton")
    for module in model.modules():
        if isinstance(module, LlamaRMSNorm):
            module.__class__ = TileRMSNorm
    return model


def small_llama(device):
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
        use_cache=False,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    for module in model.modules():
        if isinstance(module, LlamaRMSNorm):
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
    return model.to(device), torch.randint(config.vocab_size, (2, 72)).to(device)


def logits_after_backward(model, tokens):
    result = model(tokens, labels=tokens)
    result.loss.backward()
    return result.logits


def assert_close(name, actual, expected):
    """Attention is in float16, which keeps three digits."""
    error = ((actual - expected).norm() / expected.norm()).item()
    assert error < 5e-3, f"{name} is off by {error:.2%}"


def assert_same_gradients(ours, stock):
    for (name, actual), expected in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert_close(f"the gradient of {name}", actual.grad, expected.grad)


def compare(device):
    stock, tokens = small_llama(device)
    ours = with_tile_kernels(stock)
    assert_close("logits", logits_after_backward(ours, tokens), logits_after_backward(stock, tokens))
    assert_same_gradients(ours, stock)
    assert attention_op.cache_info().currsize and rmsnorm_op.cache_info().currsize
    print("logits and gradients match the stock Llama")


def train(device, init_method):
    """Each process takes a part of the batch, so their mean gradient is the stock model's on the whole."""
    rank, processes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method, rank=rank, world_size=processes)
    stock, tokens = small_llama(device)
    ours = with_tile_kernels(stock)
    parallel = torch.nn.parallel.DistributedDataParallel(ours)
    logits_after_backward(parallel, tokens.chunk(processes)[rank])
    before = stock(tokens, labels=tokens).loss
    before.backward()
    assert_same_gradients(ours, stock)

    torch.optim.SGD(parallel.parameters(), lr=0.05).step()
    stock.load_state_dict(ours.state_dict())
    after = stock(tokens, labels=tokens).loss
    assert after < before
    print(f"process {rank}: the loss fell from {before:.3f} to {after:.3f}\n", end="")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--init-method", default="env://", help="how the processes of torchrun find each other")
    init_method = parser.parse_args().init_method
    gpus = torch.cuda.device_count()
    device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu"
    if "RANK" in os.environ:
        train(device, init_method)
    else:
        compare(device)


if __name__ == "__main__":
    main()
