"""The programs that the samples were made of. A change to one changes its keys, so add programs and edit none."""

import torch
import triton
import triton.language as tl

import tl2triton
import tl2triton.language as T
from tl2triton.compat.pass_config import PassConfigKey

f16, f32 = "float16", "float32"
SHIFT, WEIGHT = tl.constexpr(3), tl.constexpr(2.0)


def scale(block=64):
    n = T.dynamic("n")

    @T.prim_func
    def scale(X: T.Tensor((n,), f32), Y: T.Tensor((n,), f32)):
        with T.Kernel(T.ceildiv(n, block), threads=32) as b:
            for i in T.Parallel(block):
                Y[b * block + i] = X[b * block + i] * 2

    return scale


@tl2triton.jit(out_idx=[2], pass_configs={PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True})
def matmul(depth):
    @T.prim_func
    def matmul(A: T.Tensor((64, depth), f16), B: T.Tensor((depth, 64), f16), C: T.Tensor((64, 64), f32)):
        with T.Kernel(1, 1, threads=128) as (bx, by):
            a, b, c = T.alloc_shared((64, 32), f16), T.alloc_shared((32, 64), f16), T.alloc_fragment((64, 64), f32)
            T.use_swizzle(4)
            T.clear(c)
            for k in T.Pipelined(depth // 32, num_stages=2, order=[0, 1, 2], stage=[0, 0, 1]):
                T.copy(A[by * 64, k * 32], a, disable_tma=True)
                T.copy(B[k * 32, bx * 64], b, coalesced_width=4)
                T.gemm(a, b, c, policy=T.GemmWarpPolicy.FullRow)
            T.copy(c, C[by * 64, bx * 64])

    return matmul


@tl2triton.jit
def running_sums(X, step: int = 1):
    n = T.const("n")
    X: T.Tensor((n, 8), f32)
    Y, Totals = T.empty((n, 8), f32), T.empty((n,), f32)
    with T.Kernel(n, threads=32) as row:
        x, total = T.alloc_fragment((1, 8), f32), T.alloc_fragment((1,), f32)
        for j in T.Parallel(8):
            x[0, j] = X[row, j] + step
        T.reduce_sum(x, total, dim=1)
        T.cumsum(x, dim=1)
        T.copy(x, Y[row, 0])
        Totals[row] = total[0]
    return Y, Totals


@T.prim_func
def hand_scheduled(A: T.Tensor((16, 64), f16), B: T.Tensor((64, 16), f16), C: T.Tensor((16, 16), f32)):
    with T.Kernel(1, threads=256):
        a, b = T.alloc_shared((2, 16, 16), f16), T.alloc_shared((2, 16, 16), f16)
        c = T.alloc_fragment((16, 16), f32)
        full, free = T.alloc_barrier([128, 128]), T.alloc_barrier([128, 128])
        with T.ws(1):
            T.dec_max_nreg(24)
            for k in T.serial(4):
                T.barrier_wait(free[k % 2], (k // 2 % 2) ^ 1)
                T.mbarrier_expect_tx(full[k % 2], 1024)
                T.tma_copy(A[0, k * 16], a[k % 2, :, :], barrier=full[k % 2])
                T.tma_copy(B[k * 16, 0], b[k % 2, :, :], barrier=full[k % 2])
                T.barrier_arrive(full[k % 2])
        with T.ws(0):
            T.set_max_nreg(240, 1)
            T.clear(c)
            for k in T.serial(4):
                T.barrier_wait(full[k % 2], k // 2 % 2)
                T.fence_proxy_async()
                T.wgmma_gemm(a[k % 2, :, :], b[k % 2, :, :], c)
                T.wait_wgmma(0)
                T.barrier_arrive(free[k % 2])
            T.copy(c, C)


@T.prim_func
def with_layouts(X: T.Tensor((8, 16), f32), Y: T.Tensor((8, 16), f32)):
    with T.Kernel(1, threads=32):
        staged = T.alloc_shared((8, 16), f32)
        x, y = T.alloc_fragment((8, 16), f32), T.alloc_fragment((8, 16), f32)
        spread = T.Fragment((8, 16), lambda i, j: (i * 4 + j // 4, j % 4))
        T.annotate_layout({staged: T.Layout((8, 16), lambda i, j: (j, i)), x: spread, y: spread})
        T.async_copy(X, staged)
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        T.sync_threads()
        T.copy(staged, x)
        for i, j in T.Parallel(8, 16, loop_layout=spread):
            y[i, j] = x[i, j] + T.get_thread_binding()
        T.copy(y, Y)


@T.prim_func
def per_thread(X: T.Tensor((32,), "int32"), Total: T.Tensor((1,), "int32")):
    with T.Kernel(1, threads=32):
        lane = T.get_thread_binding()
        left, steps = T.alloc_var("int32", init=X[lane]), T.alloc_var("int32", init=0)
        while left > 0:
            if steps == 2:
                T.loop_break()
            left -= 1
            steps += 1
        T.atomic_add(Total[0], T.shfl_xor(steps, 1))


@T.prim_func
def with_assertions(X: T.Tensor((32,), f32), count: T.int32):
    assert count > 0
    assert count % 2 == 0, "count must be even"
    assert count <= 32, f"X has {X.shape[0]} elements"
    with T.Kernel(1, threads=32):
        assert X[0] >= 0, f"{X.dtype} must not be negative"
        X[0] = count


@T.prim_func
def corrected(Counts: T.Tensor((1,), "uint32"), Long: T.Tensor((1,), "uint64"), X: T.Tensor((4,), f32)):
    with T.Kernel(1, threads=1):
        own, largest = T.alloc_local((4,), f32), T.alloc_local((1,), f32)
        for k in T.serial(Counts[0]):
            X[0] += k
        for k in T.serial(Long[0]):
            X[1] += k
        for k in T.serial(4):
            own[k] = X[k]
        T.reduce_absmax(own, largest, dim=0)
        X[3] = largest[0]


@triton.jit
def weighted(x):
    return x * WEIGHT


@triton.jit
def shifted(x):
    # A comment is part of the text.
    return SHIFT + weighted(tl.abs(x))


@T.prim_func
def with_triton(X: T.Tensor((32,), f32), Y: T.Tensor((32,), f32)):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(32):
            Y[i] = T.call_triton(shifted, X[i])


def kernels():
    """Those that can be pickled, by name."""
    return {
        "plain": tl2triton.compile(scale(), -1, target="sm_90", num_warps=2, fast_math=True),
        "jit": matmul(128),
        "eager": running_sums.compile(n=3, step=2),
        "hand_scheduled": tl2triton.compile(hand_scheduled, [2]),
        "with_layouts": tl2triton.compile(with_layouts, [1]),
        "per_thread": tl2triton.compile(per_thread),
    }


def traced_kernels():
    tuned = tl2triton.compile(scale(), -1, tune=True)
    others = {"with_triton": tl2triton.compile(with_triton, -1), "with_assertions": tl2triton.compile(with_assertions)}
    return {**kernels(), **others, "tuned": tuned}


def exported_operators():
    """The names of the operators in an exported graph."""
    kernel, tuned = tl2triton.compile(with_layouts, [1]), tl2triton.compile(scale(), -1, tune=True)

    class Model(torch.nn.Module):
        def forward(self, x):
            return tuned(kernel(x).flatten())

    graph = torch.export.export(Model(), (torch.ones(8, 16),), strict=True).run_decompositions({}).graph
    return [str(node.target) for node in graph.nodes if str(node.target).startswith("tl2triton")]


def tuned_plan(target):
    """The options with which a `tune=True` kernel serves a call."""
    kernel = tl2triton.compile(scale(512), -1, tune=True, target=target)
    assert kernel(torch.ones(600)).tolist() == [2] * 600
    return kernel.variant().options


def autotuned(**settings):
    tuner = tl2triton.autotune(configs=[{"block": 32}, {"block": 64}, {"block": 0}], warmup=1, rep=1, **settings)

    @tl2triton.jit
    def double(X, block: int = 16):
        X: T.Tensor((64,), f32)
        Y = T.empty((64,), f32)
        with T.Kernel(64 // block, threads=32) as b:
            for i in T.Parallel(block):
                Y[b * block + i] = X[b * block + i] * 2
        return Y

    return tuner(double).compile(torch.ones(64))


def doubled(x):
    return x * 2
