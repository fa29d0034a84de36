"""The `T.*` names. Each builds tile IR and knows nothing of Triton; docs/language.md lists them."""

# ruff: noqa: F403
from tl2triton.frontend.functions import PrimFunc, macro, prim_func
from tl2triton.language import (
    atomics,
    barriers,
    copies,
    hints,
    launch,
    loops,
    maths,
    memory,
    products,
    reductions,
    scalars,
    threads,
)
from tl2triton.language.atomics import *
from tl2triton.language.barriers import *
from tl2triton.language.copies import *
from tl2triton.language.hints import *
from tl2triton.language.launch import *
from tl2triton.language.layout import Fragment, Layout, PartialFragment
from tl2triton.language.loops import *
from tl2triton.language.maths import *
from tl2triton.language.memory import *
from tl2triton.language.products import *
from tl2triton.language.reductions import *
from tl2triton.language.scalars import *
from tl2triton.language.threads import *

globals().update(scalars.TYPES)
_M = (atomics, barriers, copies, hints, launch, loops, maths, memory, products, reductions, scalars, threads)
__all__ = [
    "Fragment",
    "Layout",
    "PartialFragment",
    "PrimFunc",
    "macro",
    "prim_func",
    *scalars.TYPES,
    *(name for m in _M for name in m.__all__),
]
