"""Parameters in pinned host memory, named by `T.annotate_host_mapped_buffers`."""

import pytest
import torch

import tl2triton
import tl2triton.language as T
from tl2triton.codegen.launcher.helpers import mapped
from tl2triton.profiler.profiler import copies
from tl2triton.runtime.kernel import Kernel

SIZE = 300
X = torch.arange(SIZE, dtype=torch.float32, device="cpu")


def adding(*names):
    @T.prim_func
    def main(Y: T.Tensor((SIZE,), "float32"), A: T.Tensor((SIZE,), "float32")):
        T.annotate_host_mapped_buffers(*({"Y": Y, "A": A}[name] for name in names))
        with T.Kernel(T.ceildiv(SIZE, 128)) as bx:
            for i in T.Parallel(128):
                Y[bx * 128 + i] += A[bx * 128 + i]

    return main


def test_a_call_whose_other_tensors_are_on_the_cpu_runs_there():
    @tl2triton.jit
    def doubled(Y, A):
        n = T.const("n")
        Y: T.Tensor((n,), "float32")
        A: T.Tensor((n,), "float32")
        with T.Kernel(1):
            T.annotate_host_mapped_buffers(Y)
            for i in T.Parallel(n):
                Y[i] = A[i] * 2

    doubled(y := torch.zeros_like(X), X)
    assert torch.equal(y, X * 2) and doubled.resolve(y, X)[0].program.host_mapped == ("Y",)
    assert "is_pinned" in doubled.resolve(y, X)[0].get_kernel_source()


def test_only_a_named_parameter_that_is_pinned_may_lie_off_the_gpu(monkeypatch):
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor is not X)
    dispatcher, pinned = Kernel(adding("Y", "A"))._dispatcher, X.clone()
    assert dispatcher.arguments((pinned, pinned))[0] == gpu
    with pytest.raises(ValueError, match="A: expected a pinned CPU tensor or one on cuda:0"):
        dispatcher.arguments((pinned, X))
    with pytest.raises(ValueError, match="Y: expected shape"):
        dispatcher.arguments((pinned[1:], pinned))
    assert Kernel(adding("Y"))._dispatcher.arguments((pinned, X))[0] == X.device
    assert mapped("Y", X.to("meta"), gpu) == gpu


def test_the_annotation_names_tensors_that_the_caller_passes():
    assert Kernel(adding("Y")).fingerprint != Kernel(adding()).fingerprint
    with pytest.raises(ValueError, match="Y is host-mapped"):
        Kernel(adding("Y"), 0)
    with pytest.raises(tl2triton.CompileError, match="a tensor that the caller passes, got S"):

        @T.prim_func
        def main(Y: T.Tensor((4,), "float32")):
            with T.Kernel(1):
                S = T.alloc_shared((4,), "float32")
                T.annotate_host_mapped_buffers(S)


@pytest.mark.gpu
@pytest.mark.parametrize("plain", ["0", "1"])
@pytest.mark.parametrize("names", ["Y", "A", "YA"])
def test_a_gpu_reads_and_writes_pinned_tensors_in_place(monkeypatch, names, plain):
    monkeypatch.setenv("TL2TRITON_PLAIN_TRITON", plain)
    kernel = Kernel(adding(*names), tune=True)
    y, a = (X.pin_memory() if name in names else X.cuda() for name in "YA")
    assert [x.is_pinned() for x in copies([y, a])] == [name in names for name in "YA"]
    kernel(y, a)
    kernel.sanitize(y, a)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(y, a)
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(y.cpu(), X * 4)
    kernel(on_gpu := X.cuda(), X.cuda())
    assert torch.equal(on_gpu.cpu(), X * 2)
    with pytest.raises(ValueError, match="expected a pinned CPU tensor"):
        kernel(*(X.clone() if name in names else X.cuda() for name in "YA"))
    with pytest.raises(ValueError, match="A: expected device cuda"):
        Kernel(adding())(X.cuda(), X.pin_memory())
