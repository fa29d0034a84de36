"""`tilelang.layout.cute`: CuTe's algebra of layouts, each a nested shape with a stride for every extent."""

# ruff: noqa: F403
from tl2triton.compat.cute.layouts import *
from tl2triton.compat.cute.swizzled import *
from tl2triton.compat.cute.tilings import *
from tl2triton.compat.cute.tuples import *
