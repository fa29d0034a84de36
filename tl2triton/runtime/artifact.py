"""What TileLang's `lower` gives, and a kernel's `artifact`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from tl2triton.errors import UnsupportedError


@dataclass(frozen=True)
class CompiledArtifact:
    """It is its own run-time module. Early programs unpack it as `mod, params`."""

    kernel: Any
    target_host = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self, self.params))

    @property
    def params(self) -> list[Any]:
        return self.kernel.params

    @property
    def target(self) -> Any:
        return self.kernel.target

    @property
    def rt_mod(self) -> CompiledArtifact:
        return self

    @property
    def imported_modules(self) -> list[CompiledArtifact]:
        return [self]

    imports = imported_modules

    def get_source(self) -> str:
        return self.kernel.get_kernel_source()

    inspect_source = get_source
    kernel_source = property(get_source)

    @property
    def device_mod(self) -> NoReturn:
        hint = "read kernel_source, or set TL2TRITON_DUMP for the IR after each pass"
        raise UnsupportedError("device_mod and host_mod are TVM's IR, which tl2triton does not build", hint=hint)

    host_mod = device_mod
