"""Turns a Python function into tile IR: the source is rewritten into builder calls, and Python runs it once."""

from tl2triton.frontend.functions import PrimFunc

__all__ = ["PrimFunc"]
