"""A call, from its arguments to the launch."""

from tl2triton.hardware import triton_version

triton_version.require()
