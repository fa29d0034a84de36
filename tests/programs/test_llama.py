"""The Llama example, alone and under torchrun."""

import importlib.util

import pytest

from tests.processes import ROOT, python

EXAMPLE = ROOT / "examples/interop/llama.py"
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs the llama extra")


def test_logits_and_gradients_match():
    done = python(EXAMPLE)
    assert done.returncode == 0 and "match the stock Llama" in done.stdout, done.stderr


@pytest.mark.slow
def test_two_processes_train_a_step_with_one_cache(tmp_path):
    """The processes meet through files, and talk on the loopback interface."""
    done = python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"),
        *("--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/agents"),
        *(EXAMPLE, f"--init-method=file://{tmp_path}/workers"),
        GLOO_SOCKET_IFNAME="lo",
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        TL2TRITON_CACHE_DIR=f"{tmp_path}/cache",
    )
    assert done.returncode == 0 and done.stdout.count("the loss fell") == 2, done.stderr
    assert list(tmp_path.glob("cache/**/*.py"))
