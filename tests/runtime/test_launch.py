"""The GPU's launch path: against a stand-in for the CUDA driver, and on a device where there is one."""

import ctypes
import gc
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

import tl2triton.language as T
from tests.runtime_programs import (
    echo,
    instructions,
    matmul,
    matmul_inputs,
    numbers,
    product,
    rotate,
    scale,
    shuffle_rows,
)
from tl2triton.hardware import device, triton_version
from tl2triton.runtime import cuda, launchers
from tl2triton.runtime.kernel import Kernel
from tl2triton.toolchain import ptxas

STREAM = 0x7F00_0000_1000
COOPERATIVE = 2


class Config(ctypes.Structure):
    _fields_ = [
        *(("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared", ctypes.c_uint)),
        *(("stream", ctypes.c_void_p), ("attributes", ctypes.POINTER(ctypes.c_int)), ("count", ctypes.c_uint)),
    ]


class Driver:
    """Records what it is asked. A call that it does not know succeeds."""

    def __init__(self):
        self.calls, self.maps, self.status = [], [], 0

    def __getattr__(self, name):
        return lambda *args: self.calls.append((name, *args)) or 0

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        self.calls.append(("launch",))
        self.config, self.pointers = Config.from_buffer_copy(config._obj), pointers._obj
        return self.status

    def cuTensorMapEncodeTiled(self, encoded, kind, rank, address, shape, strides, *settings):
        assert ctypes.addressof(encoded) % 128 == 0
        self.maps.append(
            (kind, address.value, np.frombuffer(shape, "u8").tolist(), np.frombuffer(strides, "u8").tolist()[:-1])
        )
        struct.pack_into("Q", encoded, 0, address.value)
        return 0

    def arguments(self, codes):
        """The first items of the last launch's parameters."""
        return [
            struct.unpack(c, ctypes.string_at(p, struct.calcsize(c)))[0]
            for c, p in zip(codes, self.pointers, strict=True)
        ]


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.delenv("TL2TRITON_PLAIN_TRITON", raising=False)
    monkeypatch.setattr(device, "cuda_driver", lambda: driver)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM + index, raising=False)
    monkeypatch.setattr(cuda, "_primary_context", cuda._primary_context.__wrapped__)
    monkeypatch.setattr(cuda, "_LOADED", {})
    return driver


def on_stand_in(prim_func, index=0):
    """A kernel whose calls on CPU tensors go to the driver, as if the tensors were on that GPU."""
    kernel = Kernel(prim_func, target="sm_90")

    def load(where, facts, options):
        built = kernel._build(facts, options)
        pairs = zip(built.variant.lowered.kernels, built, strict=True)
        chosen = {lowered: launchers.on_gpu(lowered, binary, torch.device("cuda", index)) for lowered, binary in pairs}
        return kernel._dispatcher.runner(built.variant.specialization, chosen, where), built.variant

    kernel._load = load
    return kernel


def test_a_launch_passes_the_grid_the_stream_and_the_arguments(driver):
    kernel, x, y = on_stand_in(scale()), torch.zeros(3000), torch.zeros(3000)
    kernel(x, y)
    config, warps = driver.config, kernel.lowered().kernels[0].num_warps
    assert (config.grid[:], config.block[:], config.stream, config.count) == ([3, 1, 1], [32 * warps, 1, 1], STREAM, 0)
    assert driver.arguments("QQiQQ") == [x.data_ptr(), y.data_ptr(), 3000, 0, 0]
    driver.calls.clear()
    kernel(x, y)
    kernel(x[:0], y[:0])
    assert driver.calls.count(("launch",)) == 1
    driver.calls.clear()
    kernel(x, y)
    assert driver.calls == [("launch",)]


@pytest.mark.parametrize(
    ("dtype", "code", "value"),
    [("bool", "?", True), ("int8", "b", -5), ("uint64", "Q", 2**63), ("float16", "e", 1.5), ("float64", "d", 0.1)],
)
def test_scalars_are_packed_as_their_types(driver, dtype, code, value):
    y = torch.zeros(1, dtype=getattr(torch, dtype))
    on_stand_in(echo(dtype))(value, y)
    assert driver.arguments(f"{code}QQQ") == [value, y.data_ptr(), 0, 0]


def test_a_bfloat16_scalar_needs_no_launcher_in_c(driver):
    y = torch.zeros(1, dtype=torch.bfloat16)
    on_stand_in(echo("bfloat16"))(-0.1, y)
    assert driver.arguments("hQQQ") == [torch.tensor(-0.1).bfloat16().view(torch.int16).item(), y.data_ptr(), 0, 0]


def test_descriptors_are_encoded_once_for_each_address_and_shape(driver):
    kernel, (a, b), c = on_stand_in(matmul(T.dynamic("M"))), matmul_inputs(80, device="cpu"), torch.zeros(80, 64)
    kernel(a, b, c)
    kernel(a, b, c)
    assert driver.maps[:2] == [
        (6, a.data_ptr(), [128, 80], [256]),
        (6, b.data_ptr(), [64, 128], [128]),
    ]
    codes = [code[0].replace("1", "Q") for code in cuda._codes(kernel.lowered().kernels[0], kernel.build()[0])]
    assert driver.arguments(codes)[:10] == [a.data_ptr(), 80, 128, 128, 1, b.data_ptr(), 128, 64, 64, 1]
    assert driver.config.shared == kernel.build().shared > 0
    encoded = len(driver.maps)
    kernel(a[:16], b, c[:16])
    assert driver.maps[encoded][1:3] == (a.data_ptr(), [128, 16])
    assert [found[1] for found in driver.maps].count(b.data_ptr()) == 1


def test_a_tensor_on_another_device_is_launched_in_that_devices_context(driver):
    on_stand_in(scale(), index=1)(torch.zeros(16), torch.zeros(16))
    assert [call[0] for call in driver.calls[-3:]] == ["cuCtxPushCurrent_v2", "launch", "cuCtxPopCurrent_v2"]
    assert driver.config.stream == STREAM + 1


def test_each_thread_packs_into_its_own_buffer(driver):
    kernel, x, y = on_stand_in(scale()), torch.zeros(32), torch.zeros(32)
    kernel(x, y)
    mine = driver.pointers
    thread = threading.Thread(target=kernel, args=(x[:16], y[:16]))
    thread.start()
    thread.join()
    assert driver.arguments("QQiQQ")[2] == 16
    driver.pointers = mine
    assert driver.arguments("QQiQQ")[2] == 32


def test_a_cooperative_launch_says_so_and_a_refusal_is_explained(driver):
    kernel, args = on_stand_in(rotate()), torch.zeros(2, 4, dtype=torch.int32)
    kernel(*args)
    assert (driver.config.count, driver.config.attributes[0], driver.config.attributes[2]) == (1, COOPERATIVE, 1)
    driver.status = 720
    with pytest.raises(ValueError, match=r"runtime_programs.py:\d+: T.sync_grid needs all 4 blocks"):
        kernel(*args)
    driver.status = 700
    with pytest.raises(RuntimeError, match=r"CUDA error in the launch of rotate_kernel.*\(700\)"):
        kernel(*args)


@pytest.mark.parametrize("reason", ["release", "setting", "hook", "parameters"])
def test_tritons_launcher_takes_what_ours_is_unsure_of(driver, monkeypatch, reason):
    built = Kernel(scale()).build("sm_90")
    lowered, binary = built.variant.lowered.kernels[0], built[0]
    monkeypatch.setattr(launchers, "Plain", lambda *args: "plain")
    assert isinstance(launchers.on_gpu(lowered, binary, torch.device("cuda", 0)), cuda.Direct)
    if reason == "release":
        monkeypatch.setattr(triton_version, "version", lambda: (4, 0))
    elif reason == "setting":
        monkeypatch.setenv("TL2TRITON_PLAIN_TRITON", "1")
    elif reason == "hook":
        monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    else:
        binary.asm["ptx"] = binary.assembly.replace(".param .u32", ".param .u64", 1)
    assert launchers.on_gpu(lowered, binary, torch.device("cuda", 0)) == "plain"


def test_our_run_of_the_compiler_gives_tritons_own_code(monkeypatch):
    ours = Kernel(matmul()).build("sm_90")
    monkeypatch.setenv("TL2TRITON_PLAIN_TRITON", "1")
    theirs = Kernel(matmul()).build("sm_90")
    assert vars(ours[0].metadata) == vars(theirs[0].metadata)
    assert instructions(ours) == instructions(SimpleNamespace(ptx=ptxas.mended(theirs.ptx)))
    assert "HGMMA" in ours.sass


def test_outputs_skip_the_dispatcher_only_on_the_current_device(driver, monkeypatch):
    quick = torch._C._dynamo.guards._empty_strided_cpu
    monkeypatch.setattr(cuda, "_quick_allocator", lambda device: (0, quick))
    kernel, (a, b) = Kernel(matmul(T.dynamic("M")), -1), matmul_inputs(5, device="cpu")
    assert torch.equal(kernel(a, b), product(a, b))
    assert kernel(a, b).is_contiguous()
    monkeypatch.setattr(cuda, "_quick_allocator", lambda device: (1, pytest.fail))
    assert torch.equal(kernel(a, b), product(a, b))


# On a device


@pytest.mark.gpu
@pytest.mark.parametrize("plain", ["0", "1"])
def test_streams_graphs_and_threads(monkeypatch, plain):
    monkeypatch.setenv("TL2TRITON_PLAIN_TRITON", plain)
    kernel, (a, b) = Kernel(matmul(), -1), matmul_inputs()
    kernel(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        a.neg_()
        streamed = kernel(a, b)
    torch.cuda.synchronize()
    assert torch.equal(streamed, product(a, b))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = kernel(a, b)
    a.add_(1)
    graph.replay()
    assert torch.equal(captured, product(a, b))

    inputs = [matmul_inputs() for _ in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda pair: kernel(*pair), inputs))
    assert all(torch.equal(result, product(*pair)) for result, pair in zip(results, inputs, strict=True))


@pytest.mark.gpu
def test_a_first_call_with_scratch_can_be_captured():
    kernel, x, where = Kernel(shuffle_rows(), -1), numbers(3000, 32), torch.randperm(32, device="cuda").int()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = kernel(x, where)
    graph.replay()
    assert torch.equal(y[:, where], x)


@pytest.mark.gpu
def test_calls_hold_no_memory_and_leave_the_users_allocator_alone():
    from triton.runtime._allocation import _allocator

    kernel, (a, b), before = Kernel(matmul(), -1), matmul_inputs(), _allocator.get()
    gc.collect()
    used = torch.cuda.memory_allocated()
    for _ in range(100):
        kernel(a, b)
    assert (torch.cuda.memory_allocated(), _allocator.get()) == (used, before)


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused_and_each_alone_works():
    kernel, x = Kernel(scale()), numbers(16)
    with pytest.raises(ValueError, match="Y: expected device cuda:0, got cpu"):
        kernel(x, x.cpu())
    for where in ("cpu", *range(torch.cuda.device_count())):
        kernel(x.to(where), y := torch.empty_like(x, device=where))
        assert y.tolist() == (2 * x).tolist()


@pytest.mark.gpu
def test_a_cooperative_grid_that_cannot_be_resident_is_refused():
    with pytest.raises(ValueError, match="T.sync_grid needs all 60000 blocks"):
        Kernel(rotate(60_000), [0, 1])()
