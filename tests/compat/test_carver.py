"""Each template's hints fit, and its function computes what the template describes."""

import math

import pytest
import torch

import tl2triton
from tests.support import DEVICE


@pytest.fixture
def arch(tilelang):
    return tilelang.carver.arch.CUDA("cuda -arch=sm_80")


def numbers(*shape):
    return torch.randint(-3, 4, shape, device=DEVICE).float()


def run(function, *inputs):
    return tl2triton.compile(function, -1)(*inputs)


def test_elementwise(tilelang, arch):
    template, a = tilelang.carver.ElementwiseTemplate([3, 5, 7], "float32").with_arch(arch), numbers(3, 5, 7)
    assert torch.equal(run(template.equivalent_function(), a), a + 1)
    hints = tilelang.carver.ElementwiseTemplate([4096, 4096]).with_arch(arch).recommend_hints(3)
    assert len(hints) == 3 and all(math.prod(hint.thread) == 128 < math.prod(hint.block) for hint in hints)
    assert tilelang.carver.roller.Hint.from_dict(hints[0].to_dict()) == hints[0]


@pytest.mark.parametrize(("structure", "axes"), [("SRS", 1), ("RSR", (0, 2)), ("RRR", (0, 1, 2))])
def test_reduction(tilelang, arch, structure, axes):
    template, a = tilelang.carver.GeneralReductionTemplate(structure, [3, 5, 7], "float32"), numbers(3, 5, 7)
    assert torch.equal(run(template.with_arch(arch).equivalent_function(), a), a.sum(axes))


def test_convolution(tilelang, arch):
    template = tilelang.carver.ConvTemplate(2, 3, 5, 5, 4, 3, 2, 1, 1, "float16", "float32", "float32").with_arch(arch)
    image, filters = numbers(2, 5, 5, 3), numbers(3, 3, 3, 4)
    expected = torch.conv2d(image.permute(0, 3, 1, 2), filters.permute(3, 2, 0, 1), stride=2, padding=1)
    assert torch.equal(run(template.equivalent_function(), image.half(), filters.half()), expected.permute(0, 2, 3, 1))
    assert template.params_as_dict()["K"] == 3 and template.is_ampere_arch()


def test_attention(tilelang, arch):
    hints = tilelang.carver.FlashAttentionTemplate(4, 32, 128, 512, 512).with_arch(arch).recommend_hints()
    assert hints and all((h.block[0] + 2 * h.pipeline_stage * h.block[1]) * 256 <= arch.smem_cap for h in hints)
    scores, _ = tilelang.carver.FlashAttentionTemplate(1, 2, 8, 5, 7).with_arch(arch).equivalent_function()
    q, k = numbers(2, 5, 8), numbers(2, 7, 8)
    assert torch.equal(run(scores, q.half(), k.half()).float(), q @ k.mT)


def test_architectures(tilelang, arch):
    module = tilelang.carver.arch
    assert module.is_tensorcore_supported_precision("bfloat16", "float32", arch)
    assert not module.is_tensorcore_supported_precision("float8_e4m3", "float32", arch)
    assert module.is_rdna_arch(module.get_arch("hip -mcpu=gfx1201")) and not module.is_rdna_arch(arch)
