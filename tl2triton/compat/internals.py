"""Names of TVM's and TileLang's own compiler: they import, so that a file loads, and refuse to be used."""

from __future__ import annotations

import functools
import linecache
import sys
from typing import Any, NoReturn

from tl2triton.errors import Location, UnsupportedError


class _Internal(type):
    """A class, so that it may stand in an annotation or a list of bases."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return placeholder(f"{cls.__qualname__}.{name}")

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        frame = sys._getframe(1)
        file, line = frame.f_code.co_filename, frame.f_lineno
        name = next(base for base in reversed(cls.__mro__) if isinstance(base, _Internal)).__qualname__
        raise UnsupportedError(
            f"{name} belongs to TileLang's TVM and CUDA C compiler, which tl2triton replaces",
            Location(file, line, linecache.getline(file, line).strip()),
            "write products with T.gemm; see what a kernel became with kernel.get_kernel_source() or kernel.explain()",
        )

    __call__ = __getitem__ = __iter__ = __bool__ = __instancecheck__ = _refuse


@functools.cache
def placeholder(path: str) -> type:
    return _Internal(path.rpartition(".")[2], (), {"__qualname__": path})
