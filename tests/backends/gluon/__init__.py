"""Tests of the Gluon back end. Its kernels run on the GPU, or else in the PTX executor."""

import contextlib
import re

import torch

from tests import ptx, support


def on_device(arch="sm_90", ahead=None):
    return contextlib.nullcontext() if torch.cuda.is_available() else ptx.executing(arch, ahead)


def check(prim_func, *args, arch="sm_90", ahead=None, **settings):
    """Compares the back end's code with the reference evaluator, and gives the kernel."""
    with on_device(arch, ahead):
        kernel = support.check(prim_func, *args, backend="gluon", **settings)
    assert {lowered.backend for lowered in kernel.lowered().kernels} == {"gluon"}
    return kernel


def calls(kernel, helper):
    """How often the kernel's code calls the helpers whose names match."""
    return len(re.findall(rf"(?<!def )\b{helper}\(", kernel.get_kernel_source()))


def barriers(kernel):
    return calls(kernel, r"\w*barrier")
