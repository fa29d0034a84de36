"""Checking and timing a kernel on generated inputs."""

from tl2triton.profiler.bench import do_bench
from tl2triton.profiler.compare import torch_assert_close
from tl2triton.profiler.params import KernelParam, TensorSupplyType, get_tensor_supply
from tl2triton.profiler.profiler import Profiler

__all__ = ["KernelParam", "Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply", "torch_assert_close"]
