"""The passes that every back end runs: they remove what neither Triton nor Gluon has a form for."""

from __future__ import annotations

from tl2triton.passes.canonicalize.jumps import remove_jumps
from tl2triton.passes.canonicalize.simplify import simplify
from tl2triton.passes.canonicalize.views import resolve_views
from tl2triton.passes.context import Pass
from tl2triton.passes.subbyte.unpack import unpack_subbyte

LEGALIZE: tuple[Pass, ...] = (resolve_views, unpack_subbyte, remove_jumps, simplify)
