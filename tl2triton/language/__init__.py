"""The `T.*` names. Each builds tile IR and knows nothing of Triton; docs/language.md lists them."""

# ruff: noqa: F403, F405
import difflib
import sys
from typing import Any as _Any

from tl2triton.frontend.functions import PrimFunc, macro, prim_func
from tl2triton.language import elements, hints, refusals
from tl2triton.language.async_copies import *
from tl2triton.language.atomics import *
from tl2triton.language.barriers import *
from tl2triton.language.c_sources import *
from tl2triton.language.checks import *
from tl2triton.language.clusters import *
from tl2triton.language.copies import *
from tl2triton.language.cuda_c import *
from tl2triton.language.descriptors import *
from tl2triton.language.directives import *
from tl2triton.language.elements import *
from tl2triton.language.emitter_kinds import *
from tl2triton.language.emitters import *
from tl2triton.language.externs import *
from tl2triton.language.launch import *
from tl2triton.language.layout import *
from tl2triton.language.loops import *
from tl2triton.language.maths import *
from tl2triton.language.memory import *
from tl2triton.language.prefetches import *
from tl2triton.language.products import *
from tl2triton.language.randoms import *
from tl2triton.language.reducers import *
from tl2triton.language.reductions import *
from tl2triton.language.scalars import *
from tl2triton.language.schedulers import *
from tl2triton.language.statements import *
from tl2triton.language.tensor_cores import *
from tl2triton.language.tensor_maps import *
from tl2triton.language.threads import *
from tl2triton.language.vectors import *
from tl2triton.language.wgmma import *
from tl2triton.language.wgmma_emitters import *

WSID = "tl.ws_op_id"
"""The key under which TileLang's annotations name an operation for a warp schedule."""

_TABLES = {**elements.TYPES, **hints.HINTS, **refusals.REFUSALS}
globals().update(_TABLES)
_PARTS = [part for name, part in sys.modules.copy().items() if name.startswith(f"{__name__}.")]
__all__ = ["PrimFunc", "WSID", "macro", "prim_func", *_TABLES]
__all__ += [name for part in _PARTS for name in getattr(part, "__all__", ())]


def __getattr__(name: str) -> _Any:
    close = "".join(f"; did you mean T.{match}?" for match in difflib.get_close_matches(name, __all__, 1))
    raise AttributeError(f"the language has no T.{name}{close}")
