"""Training with our operators under DDP and both forms of FSDP. Run as a module, this is one of the processes."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.processes import python
from tests.pytorch.programs import Layer


def ddp(model, device, low):
    return torch.nn.parallel.DistributedDataParallel(model)


def sharded(model, device, low):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(low, torch.float32))
    return model


def wrapped(model, device, low):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, wrap

    policy, precision = wrap.ModuleWrapPolicy({Layer}), low and MixedPrecision(low, torch.float32)
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, mixed_precision=precision)


def changes(wrap, ours, mode, device, part):
    """Two steps of training, as the changes that they make to the model's results."""
    torch.manual_seed(0)
    low = torch.bfloat16 if mode.startswith("weights") and wrap is not ddp else None
    model = torch.nn.Sequential(*(Layer(ours, follow=mode == "weights") for _ in range(2))).to(device)
    model, x = wrap(model, device, low), torch.randn(8, 8).to(device)
    optimizer, results = torch.optim.SGD(model.parameters(), lr=2), []
    for _ in range(3):
        with torch.autocast(device.type, torch.bfloat16, enabled=mode.endswith("autocast")):
            y = model(x[part]).float()
        optimizer.zero_grad()
        (y - 1).square().mean().backward()
        optimizer.step()
        results.append(y.detach())
    return torch.stack(results[1:]) - results[0]


def train(device, rank, count, meeting):
    backend, device = ("nccl", torch.device("cuda", 0)) if device == "cuda" else ("gloo", torch.device("cpu"))
    dist.init_process_group(backend, meeting, rank=rank, world_size=count)
    part = slice(rank * 8 // count, (rank + 1) * 8 // count)
    expected = changes(lambda model, *_: model, False, "plain", device, slice(None))[:, part]
    for wrap in (ddp, sharded, wrapped):
        for mode in ("plain", "autocast", "weights", "weights and autocast"):
            error = (changes(wrap, True, mode, device, part) - expected).norm() / expected.norm()
            assert error < (1e-5 if mode == "plain" else 2e-2), (wrap.__name__, mode, error)
    dist.destroy_process_group()


def assert_trains(device, count, folder):
    """The processes meet through a file, and talk on the loopback interface."""
    start = partial(python, "-m", __name__, device, count, f"file://{folder}/meeting")
    with ThreadPoolExecutor(count) as pool:
        done = list(
            pool.map(lambda n: start(RANK=str(n), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"), range(count))
        )
    assert not any(process.returncode for process in done), "\n".join(process.stderr for process in done)


@pytest.mark.slow
def test_two_processes_train_as_one_does(tmp_path):
    assert_trains("cpu", 2, tmp_path)


@pytest.mark.gpu
def test_one_rank_trains_on_a_gpu(tmp_path):
    assert_trains("cuda", 1, tmp_path)


if __name__ == "__main__":
    train(sys.argv[1], int(os.environ["RANK"]), int(sys.argv[2]), sys.argv[3])
