"""Kernels and macros for other programs to use."""

from tl2triton.hardware import triton_version

triton_version.require()
