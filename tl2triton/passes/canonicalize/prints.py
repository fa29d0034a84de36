"""Lays out what `T.print` shows, while the kernel still has the blocks, threads and loops that the user wrote."""

from __future__ import annotations

from tl2triton.ir.printing import with_lines
from tl2triton.ir.program import Kernel
from tl2triton.passes.context import Context


def lay_out_prints(kernel: Kernel, context: Context) -> Kernel:
    return with_lines(kernel)
