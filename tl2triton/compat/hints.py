"""What `tilelang.carver` recommends, and the base of the templates that do."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import tl2triton.language as T
from tl2triton.compat import arch as architectures
from tl2triton.compat.arch import TileDevice

__all__ = ["BaseTemplate", "Hint", "NoRasterization", "Rasterization", "Rasterization2DColumn", "Rasterization2DRow"]


class Rasterization:
    """An order of the blocks."""


class NoRasterization(Rasterization):
    """Blocks run in the grid's own order. A hint holds the class itself, as programs compare with `is`."""


@dataclass(frozen=True)
class Rasterization2DRow(Rasterization):
    """Blocks run in panels, as `T.use_swizzle(panel_width)` orders them."""

    panel_width: int = 8


@dataclass(frozen=True)
class Rasterization2DColumn(Rasterization):
    """The same, with `order="column"`."""

    panel_width: int = 8


@dataclass
class Hint:
    """The tile of a block and the steps along the reduced axes.

    A product has the tile of a `warp`. Other work has the numbers of threads along each axis.
    """

    block: list[int] = field(default_factory=list)
    warp: list[int] = field(default_factory=list)
    rstep: list[int] = field(default_factory=list)
    pipeline_stage: int = 1
    rasterization_plan: Any = NoRasterization
    thread: list[int] = field(default_factory=list)
    reduce_thread: list[int] = field(default_factory=list)

    @property
    def use_tc(self) -> bool:
        return bool(self.warp)

    @property
    def step(self) -> list[int]:
        return [1] * len(self.block)

    @property
    def raxis_order(self) -> list[int]:
        return list(range(len(self.rstep)))

    def tensorcore_legalization(self) -> Hint:
        """Drops the batch axes."""
        self.block, self.warp = self.block[-2:], self.warp[-2:]
        return self

    def to_dict(self) -> dict[str, Any]:
        blank = vars(Hint())
        changed = {name: value for name, value in vars(self).items() if value != blank.get(name)}
        return {"block": self.block, "rstep": self.rstep, **changed, **({"use_tc": True} if self.use_tc else {})}

    @classmethod
    def from_dict(cls, dic: Mapping[str, Any]) -> Hint:
        made = cls()
        vars(made).update({name: value for name, value in dic.items() if name != "use_tc"})
        return made


def _asking(question: Callable[[TileDevice], bool]) -> Callable[[Any], bool]:
    return lambda self: self.has_arch() and question(self.arch)


@dataclass
class BaseTemplate(abc.ABC):
    """A computation whose tiles are to be chosen."""

    arch: TileDevice = field(default_factory=architectures.auto_infer_current_arch, init=False, repr=False)
    _func: Any = field(default=None, init=False, repr=False, compare=False)

    is_volta_arch, is_ampere_arch = _asking(architectures.is_volta_arch), _asking(architectures.is_ampere_arch)
    is_cdna_arch, is_rdna_arch = _asking(architectures.is_cdna_arch), _asking(architectures.is_rdna_arch)

    @abc.abstractmethod
    def get_hardware_aware_configs(self, arch: TileDevice | None = None, topk: int = 10) -> list[Hint]:
        """The tiles that fit the device, best first."""

    def initialize_function(self) -> None:
        """Gives `set_function` the computation, with the first hint's tiles."""
        raise NotImplementedError(f"{type(self).__name__} has no initialize_function")

    def set_function(self, func: Any) -> BaseTemplate:
        self._func = func
        return self

    def equivalent_function(self) -> Any:
        if type(self).initialize_function is not BaseTemplate.initialize_function:
            self.initialize_function()
        return self._func

    def with_arch(self, arch: TileDevice) -> BaseTemplate:
        self.arch = arch
        return self

    def has_arch(self) -> bool:
        return self.arch is not None

    def recommend_hints(self, topk: int = 10) -> list[Hint]:
        return self.get_hardware_aware_configs(self.arch, topk)

    def params_as_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    @property
    def class_attributes(self) -> dict[str, Any]:
        return self.params_as_dict()


def program(function: Callable[..., None], **tensors: Any) -> Any:
    """The prim_func of a function whose parameters are these tensors."""
    function.__annotations__ = tensors
    return T.prim_func(function)
