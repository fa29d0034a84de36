"""Twenty ways in which real kernels go beyond plain tiles. Each gives the right value, and most need no scratch."""

import pytest
import torch

import tl2triton.language as T
from tests.rewrites import whole_numbers
from tests.support import check

f32, f16, i32 = "float32", "float16", "int32"
IN_REGISTERS = []
ANYWHERE = []


def listed_in(idioms):
    """An idiom returns its program, its inputs, and the value of its last parameter."""
    return lambda idiom: idioms.append(idiom) or idiom


@listed_in(IN_REGISTERS)
def not_a_power_of_two():
    @T.prim_func
    def main(X: T.Tensor((2, 24), f32), Y: T.Tensor((2,), f32)):
        with T.Kernel(2) as b:
            x, top = T.alloc_fragment((24,), f32), T.alloc_fragment((1,), f32)
            T.copy(X[b, 0], x)
            T.reduce_max(x, top)
            Y[b] = top[0]

    x = -1 - torch.rand(2, 24)
    return main, [x], x.amax(1)


def _pick_a_row(rows, width):
    @T.prim_func
    def main(X: T.Tensor((rows, width), f32), W: T.Tensor((rows,), f32), Y: T.Tensor((width,), f32)):
        with T.Kernel(1):
            x, w = T.alloc_fragment((rows, width), f32), T.alloc_fragment((rows,), f32)
            y = T.alloc_fragment((width,), f32)
            T.copy(X, x)
            T.copy(W, w)
            T.clear(y)
            for r in T.serial(rows):
                for c in T.Parallel(width):
                    y[c] += w[r] * x[r, c]
            T.copy(y, Y)

    x, w = whole_numbers(rows, width), whole_numbers(rows)
    return main, [x, w], w @ x


@listed_in(IN_REGISTERS)
def pick_a_row():
    return _pick_a_row(4, 96)


@listed_in(IN_REGISTERS)
def pick_a_row_of_many():
    return _pick_a_row(40, 256)


@listed_in(IN_REGISTERS)
def write_a_row():
    @T.prim_func
    def main(G: T.Tensor((2048,), f32), H: T.Tensor((12, 2048), f32)):
        with T.Kernel(1):
            g, h = T.alloc_fragment((2048,), f32), T.alloc_shared((12, 2048), f32)
            T.copy(G, g)
            T.fill(h[0, :], 1)
            for r in T.serial(1, 12):
                for c in T.Parallel(2048):
                    h[r, c] = h[r - 1, c] * g[c]
            T.copy(h, H)

    g = whole_numbers(2048)
    return main, [g], g ** torch.arange(12)[:, None]


@listed_in(IN_REGISTERS)
def strided_read():
    @T.prim_func
    def main(X: T.Tensor((2, 192), f32), Y: T.Tensor((2, 96), f32)):
        with T.Kernel(2) as b:
            x, y = T.alloc_shared((192,), f32), T.alloc_fragment((96,), f32)
            T.copy(X[b, 0], x)
            for c in T.Parallel(96):
                y[c] = x[2 * c] - x[2 * c + 1]
            T.copy(y, Y[b, 0])

    x = torch.randn(2, 192)
    return main, [x], x[:, ::2] - x[:, 1::2]


@listed_in(IN_REGISTERS)
def offset_read():
    @T.prim_func
    def main(X: T.Tensor((16384,), f32), Y: T.Tensor((16381,), f32)):
        with T.Kernel(1):
            x = T.alloc_shared((16384,), f32)
            T.copy(X, x)
            for c in T.Parallel(16381):
                Y[c] = x[c + 3] - x[c]

    x = torch.randn(16384)
    return main, [x], x[3:] - x[:-3]


@listed_in(IN_REGISTERS)
def group_scale():
    @T.prim_func
    def main(X: T.Tensor((2, 256), f32), G: T.Tensor((2, 8), f32), Y: T.Tensor((2, 256), f32)):
        with T.Kernel(2) as b:
            x, g = T.alloc_fragment((256,), f32), T.alloc_fragment((8,), f32)
            T.copy(X[b, 0], x)
            T.copy(G[b, 0], g)
            for c in T.Parallel(256):
                Y[b, c] = x[c] * g[c // 32]

    x, g = torch.randn(2, 256), torch.randn(2, 8)
    return main, [x, g], x * g.repeat_interleave(32, 1)


@listed_in(IN_REGISTERS)
def sub_region():
    @T.prim_func
    def main(X: T.Tensor((16, 96), f16), W: T.Tensor((96, 16), f16), Y: T.Tensor((16, 16), f32)):
        with T.Kernel(1):
            x, y = T.alloc_shared((16, 96), f16), T.alloc_fragment((16, 16), f32)
            u, v = T.alloc_shared((64, 16), f16), T.alloc_shared((32, 16), f16)
            T.copy(X, x)
            T.copy(W[0, 0], u)
            T.copy(W[64, 0], v)
            T.clear(y)
            T.gemm(x[:, :64], u, y)
            T.gemm(x[:, 64:], v, y)
            T.copy(y, Y)

    x, w = whole_numbers(16, 96), whole_numbers(96, 16)
    return main, [x.half(), w.half()], x @ w


@listed_in(IN_REGISTERS)
def ring_buffer():
    @T.prim_func
    def main(X: T.Tensor((21, 64), f32), Y: T.Tensor((64,), f32)):
        with T.Kernel(1):
            q, y = T.alloc_shared((2, 64), f32), T.alloc_fragment((64,), f32)
            T.clear(y)
            T.copy(X[0, :], q[0, :])
            for k in T.serial(21):
                T.copy(X[k + 1, :], q[1 - k % 2, :])
                for c in T.Parallel(64):
                    y[c] += q[k % 2, c] * k
            T.copy(y, Y)

    x = whole_numbers(21, 64)
    return main, [x], torch.arange(21.0) @ x


@listed_in(IN_REGISTERS)
def long_history():
    @T.prim_func
    def main(X: T.Tensor((7, 512), f32), Y: T.Tensor((7, 512), f32)):
        with T.Kernel(1):
            y, log = T.alloc_fragment((512,), f32), T.alloc_shared((7 * 512,), f32)
            T.clear(y)
            for k in T.serial(7):
                for c in T.Parallel(512):
                    y[c] += X[k, c]
                T.copy(y, log[k * 512 : (k + 1) * 512])
            for k in T.serial(7):
                for c in T.Parallel(512):
                    Y[k, c] = y[c] - log[k * 512 + c]

    x = whole_numbers(7, 512)
    return main, [x], x.sum(0) - x.cumsum(0)


@listed_in(IN_REGISTERS)
def aliasing_view():
    @T.prim_func
    def main(X: T.Tensor((2, 256), f32), Y: T.Tensor((2, 256), f32)):
        with T.Kernel(2) as b:
            x = T.alloc_shared((256,), f32)
            T.copy(X[b, 0], x)
            v = T.reshape(x, (8, 32))
            v[1, 2] = 0
            T.copy(x, Y[b, 0])

    x = torch.randn(2, 256)
    return main, [x], x * (torch.arange(256) != 34)


@listed_in(IN_REGISTERS)
def serial_loop_for_each_element():
    @T.prim_func
    def main(X: T.Tensor((48, 9), f32), Len: T.Tensor((48,), i32), Y: T.Tensor((48,), f32)):
        with T.Kernel(1):
            y = T.alloc_fragment((48,), f32)
            T.clear(y)
            for c in T.Parallel(48):
                for k in T.serial(Len[c]):
                    y[c] += X[c, k]
            T.copy(y, Y)

    x, lengths = whole_numbers(48, 9), torch.randint(0, 10, (48,), dtype=torch.int32)
    return main, [x, lengths], (x * (torch.arange(9) < lengths[:, None])).sum(1)


@listed_in(IN_REGISTERS)
def reducer():
    @T.prim_func
    def main(X: T.Tensor((200,), f32), Y: T.Tensor((1,), f32)):
        with T.Kernel(1):
            x, y = T.alloc_fragment((200,), f32), T.alloc_fragment((1,), f32)
            r = T.alloc_reducer((1,), f32, op="sum")
            T.copy(X, x)
            T.reducer_init(r)
            for c in T.Parallel(200):
                T.reducer_update(r[0], x[c])
            T.finalize_reducer(r, y)
            T.copy(y, Y)

    x = whole_numbers(200)
    return main, [x], x.sum(0, keepdim=True)


@listed_in(IN_REGISTERS)
def branch_for_each_element():
    @T.prim_func
    def main(X: T.Tensor((100,), f32), Ids: T.Tensor((100,), i32), Y: T.Tensor((60,), f32)):
        with T.Kernel(1):
            x, ids = T.alloc_fragment((100,), f32), T.alloc_fragment((100,), i32)
            T.copy(X, x)
            T.copy(Ids, ids)
            for c in T.Parallel(100):
                if ids[c] >= 0:
                    Y[ids[c]] = x[c]

    x, ids = torch.randn(100), torch.randperm(100).int() - 40
    return main, [x, ids], x[ids.argsort()][40:]


@listed_in(ANYWHERE)
def gather_and_scatter():
    @T.prim_func
    def main(
        Lut: T.Tensor((16,), f32), Code: T.Tensor((256,), i32), Dest: T.Tensor((256,), i32), Z: T.Tensor((256,), f32)
    ):
        with T.Kernel(1):
            lut, z = T.alloc_shared((16,), f32), T.alloc_shared((256,), f32)
            T.copy(Lut, lut)
            for c in T.Parallel(256):
                z[Dest[c]] = lut[Code[c]]
            T.copy(z, Z)

    lut, code, dest = torch.randn(16), torch.randint(0, 16, (256,)), torch.randperm(256)
    return main, [lut, code.int(), dest.int()], lut[code][dest.argsort()]


@listed_in(ANYWHERE)
def on_chip_atomics():
    @T.prim_func
    def main(Key: T.Tensor((96,), i32), Slots: T.Tensor((4, 96), i32)):
        with T.Kernel(1):
            count = T.alloc_shared((4,), i32)
            T.clear(count)
            for c in T.Parallel(96):
                slot = T.atomic_add(count[Key[c]], 1, return_prev=True)
                Slots[Key[c], slot] = 1

    key = torch.randint(0, 4, (96,))
    return main, [key.int()], (torch.arange(96) < key.bincount()[:, None]).int()


@listed_in(IN_REGISTERS)
def early_exit():
    @T.prim_func
    def main(Stop: T.Tensor((3, 10), i32), Y: T.Tensor((3,), i32)):
        with T.Kernel(3) as b:
            k = T.alloc_var(i32, init=0)
            while k < 10:
                if Stop[b, k] != 0:
                    break
                k += 1
            Y[b] = k

    ends = torch.tensor([0, 6, 10], dtype=torch.int32)
    return main, [(torch.arange(10) >= ends[:, None]).int()], ends


@listed_in(IN_REGISTERS)
def sub_byte_types():
    @T.prim_func
    def main(W: T.Tensor((2, 64), "float4_e2m1fn"), Y: T.Tensor((2, 64), f32)):
        with T.Kernel(2) as b:
            w, wide = T.alloc_shared((64,), "float4_e2m1fn"), T.alloc_fragment((64,), f32)
            T.copy(W[b, 0], w)
            T.copy(w, wide)
            T.copy(wide, Y[b, 0])

    codes, sizes = torch.randint(0, 16, (2, 64)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return main, [packed.view(torch.float4_e2m1fn_x2)], torch.cat([sizes, -sizes])[codes]


@listed_in(IN_REGISTERS)
def array_for_each_thread():
    @T.prim_func
    def main(X: T.Tensor((512,), f32), Y: T.Tensor((128,), f32)):
        with T.Kernel(1, threads=128):
            t, a = T.get_thread_binding(), T.alloc_local((4,), f32)
            for e in T.vectorized(4):
                a[e] = X[4 * t + e]
            Y[t] = a[0] * a[3] - a[1] * a[2]

    x = whole_numbers(128, 4)
    return main, [x.flatten()], x[:, 0] * x[:, 3] - x[:, 1] * x[:, 2]


@listed_in(IN_REGISTERS)
def warp_collectives():
    @T.prim_func
    def main(X: T.Tensor((64,), f32), Y: T.Tensor((64,), f32)):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            v = X[t]
            Y[t] = T.warp_reduce_sum(T.shfl_xor(v, 8) * v)

    x = whole_numbers(64)
    return main, [x], (x * x[torch.arange(64) ^ 8]).view(2, 32).sum(1).repeat_interleave(32)


@listed_in(ANYWHERE)
def exchange_through_shared_memory():
    @T.prim_func
    def main(X: T.Tensor((128,), f32), Y: T.Tensor((128,), f32)):
        with T.Kernel(1, threads=128):
            t, box = T.get_thread_binding(), T.alloc_shared((128,), f32)
            box[t] = X[t] * 2
            T.sync_threads()
            Y[t] = box[127 - t]

    x = torch.randn(128)
    return main, [x], x.flip(0) * 2


@listed_in(IN_REGISTERS)
def tile_operation_under_a_thread_guard():
    @T.prim_func
    def main(X: T.Tensor((32, 8), f32), Y: T.Tensor((2, 32), f32)):
        with T.Kernel(1, threads=96):
            x, y = T.alloc_shared((32, 8), f32), T.alloc_fragment((32,), f32)
            T.copy(X, x)
            if T.get_thread_binding() < 64:
                T.reduce_sum(x, y)
                T.copy(y, Y[0, 0])
            else:
                T.copy(x[:, 3], Y[1, :])

    x = whole_numbers(32, 8)
    return main, [x], torch.stack([x.sum(1), x[:, 3]])


@pytest.mark.parametrize("idiom", IN_REGISTERS + ANYWHERE)
def test_idiom(idiom):
    program, inputs, expected = idiom()
    result = torch.zeros_like(expected)
    kernel = check(program, *inputs, result)
    torch.testing.assert_close(result, expected)
    if idiom in IN_REGISTERS:
        assert [note for note in kernel.lowered().notes if note.decision == "global scratch"] == []
