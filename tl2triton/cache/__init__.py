"""What is kept on disk, and the keys that it is kept under."""

from tl2triton.hardware import triton_version

triton_version.require()
