"""Runs the compiled code of a program: on the GPU, or else in the PTX executor."""

import contextlib

import torch

import tl2triton
from tests import ptx
from tests.support import DEVICE, assert_same
from tl2triton import reference
from tl2triton.runtime.sanitize import placed


def whole(*shape, dtype=torch.float32, limit=50):
    """Random whole numbers, so that sums and products are exact in any order."""
    return torch.randint(-limit, limit + 1, shape).to(dtype)


def blank(*shape, dtype=torch.float32):
    return torch.full(shape, 77, dtype=dtype)


def run(program, *args, arch="sm_90", **options):
    """Copies of the arguments, on the CPU, after a call."""
    given = placed(args, DEVICE)
    with ptx.executing(arch) if DEVICE == "cpu" else contextlib.nullcontext():
        tl2triton.compile(program, **options)(*given)
    return placed(given, "cpu")


def check_compiled(program, *args, **options):
    """Compares every tensor, from the compiled code and from the interpreter, with the reference evaluator's."""
    kernel, expected, interpreted = tl2triton.compile(program), placed(args, "cpu"), placed(args, "cpu")
    reference.evaluate(kernel.program, expected)
    kernel(*interpreted)
    for name, results in (("compiled", run(program, *args, **options)), ("interpreted", interpreted)):
        for got, want in zip(results, expected, strict=True):
            if isinstance(want, torch.Tensor):
                assert_same(got, want, 0, 0, name)


def source(program, target="sm_90", **options):
    return tl2triton.compile(program, **options).get_kernel_source(target=target)
