"""Turns the body of a kernel into a program, so that a test of the language needs no scaffolding."""

import inspect

import pytest
import torch

import tl2triton.language as T
from tests.support import check
from tl2triton import CompileError
from tl2triton.frontend import functions
from tl2triton.frontend.source import Source


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


def counting(*shape, dtype=torch.int32):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)


def program(body, *tensors, threads=1, blocks=1):
    """A function with one kernel, whose parameters have the shapes and types of `tensors`."""
    source = Source(body)
    names = inspect.signature(body).parameters
    types = {name: T.Tensor(tuple(tensor.shape), tensor.dtype) for name, tensor in zip(names, tensors, strict=True)}

    def call(arguments):
        with T.Kernel(blocks, threads=threads):
            T.macro(body)(**arguments)

    return functions.collect(source, *functions.trace(source, types, call))


def execute(function, *args):
    """Runs generated code and the reference evaluator, which must agree. The results are left in `args`."""
    return check(function, *args, compiles=False).result


def run(*tensors, **launch):
    """A decorator that executes the body of a kernel on `tensors`."""
    return lambda body: execute(program(body, *tensors, **launch), *tensors)


def fails(message, *tensors, error=CompileError, **launch):
    """A decorator for a body that must be rejected at its line that ends in `# here`."""

    def attempt(body):
        with pytest.raises(error, match=message) as caught:
            program(body, *tensors, **launch)
        assert type(caught.value) is error
        assert caught.value.loc.text.endswith("# here")

    return attempt
