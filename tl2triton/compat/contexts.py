"""TVM's `PassContext`, as the pass configs that `lower` takes from around it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tl2triton.errors import UnsupportedError

_open: ContextVar[tuple[PassContext, ...]] = ContextVar("pass_contexts", default=())


def normalize_pass_configs(pass_configs: Mapping[Any, Any] | None) -> dict[str, Any]:
    return {getattr(key, "value", key): value for key, value in (pass_configs or {}).items()}


class PassContext:
    """The choices of which of TVM's passes run have no effect."""

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Sequence[str] | None = None,
        disabled_pass: Sequence[str] | None = None,
        instruments: Sequence[Any] | None = None,
        config: Mapping[Any, Any] | None = None,
    ) -> None:
        if instruments:
            hint = "TL2TRITON_DUMP=DIR writes the IR after each pass"
            raise UnsupportedError("instruments watch TVM's passes, which tl2triton does not run", hint=hint)
        self.opt_level, self.config = opt_level, normalize_pass_configs(config)

    @staticmethod
    def current() -> PassContext:
        return _open.get()[-1] if _open.get() else PassContext()

    def __enter__(self) -> PassContext:
        _open.set((*_open.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _open.set(_open.get()[:-1])


get_pass_context = PassContext.current
