"""Drivers for libraries that ship TileLang kernels and no tests. They run on tl2triton and on upstream TileLang.

`python -m bench.suites` times them. To run them alone, put the libraries that fetch.sh unpacks on PYTHONPATH:

    tl2triton run -m pytest bench/suites/drivers

With no GPU the large sizes skip themselves, and fla's own Triton kernels need the interpreter:

    TRITON_INTERPRET=1 tl2triton run --cpu -m pytest bench/suites/drivers

A test runs one kernel family on inputs that PyTorch made, so a fault in one kernel hides no other. Its last parameter
set is the one that is timed.
"""

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def seeded(request):
    if "large" in request.node.name and torch.empty(0, device=DEVICE).device.type == "cpu":
        pytest.skip("a large size needs a GPU")
    torch.manual_seed(0)


def normal(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def unit(*shape):
    """Vectors of length 1, as the delta rules expect of their keys."""
    return torch.nn.functional.normalize(normal(*shape, dtype=torch.float32), dim=-1).bfloat16()


def uniform(*shape):
    return torch.rand(shape, device=DEVICE)


def leaf(x):
    return x.detach().float().requires_grad_()


def chunks(x, size):
    """(batch, token, head[, n]) as (batch, chunk, head, token[, n]), in fp32."""
    return x.float().unflatten(1, (-1, size)).transpose(2, 3)


def tokens(x, dtype=torch.float32):
    """The inverse of `chunks`, as a kernel's argument."""
    return x.detach().transpose(2, 3).flatten(1, 2).to(dtype).contiguous()


def running_sum(x, size):
    """Sums over the tokens so far, starting again at each chunk."""
    return tokens(chunks(x, size).cumsum(3))


def decays(g):
    """exp(g[i] - g[j]) where i >= j, and 0 elsewhere."""
    return (g[..., :, None] - g[..., None, :]).tril().exp().tril()


def inverse(lower):
    """The inverse of the identity plus the part of `lower` below its diagonal."""
    eye = torch.eye(lower.shape[-1], device=lower.device)
    return torch.linalg.solve_triangular(eye + lower.tril(-1), eye.expand_as(lower), upper=False)


def assert_near(tolerance=0.02, **pairs):
    """Each (got, want) agrees in norm, and no element is off by more than 3 tolerances of the largest."""
    for name, (got, want) in pairs.items():
        assert got.shape == want.shape, f"{name} has shape {tuple(got.shape)}, not {tuple(want.shape)}"
        error, want = got.detach().float() - want.detach().float(), want.detach().float()
        overall, worst = float(error.norm() / want.norm()), float(error.abs().max() / want.abs().max())
        assert overall <= tolerance and worst <= 3 * tolerance, f"{name} is off by {overall:.2g}, at worst {worst:.2g}"
