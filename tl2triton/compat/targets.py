"""TVM's target objects, as far as programs use them to ask which GPU they are on."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from tl2triton.compat import cpu
from tl2triton.hardware import target as hardware

_KINDS = {"cuda": "cuda", "hip": "hip", "portable": "llvm"}
_ARCH_KEYS = {"cuda": "arch", "hip": "mcpu"}
_open: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())

TargetConfig = dict[str, object]


class Target:
    """A kind and its attributes, from "cuda", "cuda -arch=sm_90", a dict with a "kind", or a kernel's target."""

    def __init__(self, target: Any = "auto", host: Any = None) -> None:
        if isinstance(target, str) and target.lstrip().startswith("{"):
            target = json.loads(target)
        elif target in (None, "auto"):
            target = Target.current()
        present = target if isinstance(target, hardware.Target) else cpu.target()
        if isinstance(target, Target):
            attrs = target.export()
        elif isinstance(target, Mapping):
            attrs = dict(target)
        elif target in (None, "auto", present):
            attrs = {"kind": _KINDS[present.backend]}
        else:
            attrs = {"kind": target.split()[0], **self.attributes_in(target)}
        self.kind = SimpleNamespace(name=attrs.pop("kind"))
        if self.kind.name == present.backend:
            attrs.setdefault(_ARCH_KEYS[present.backend], present.name)
        self.attrs: dict[str, Any] = attrs
        self.keys = (self.kind.name, "gpu" if self.kind.name in _ARCH_KEYS else "cpu")
        self.arch = self.mcpu = str(attrs.get(_ARCH_KEYS.get(self.kind.name, ""), ""))
        number = re.match(r"sm_(\d+)", self.arch)
        self.capability = int(number[1]) if number else 0

    @staticmethod
    def attributes_in(text: str) -> dict[str, str]:
        return dict(re.findall(r"-(\w+)=(\S+)", text))

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """The target of the innermost `with`."""
        if not (_open.get() or allow_none):
            raise ValueError("there is no current target; use `with Target(...)`")
        return _open.get()[-1] if _open.get() else None

    def export(self) -> dict[str, Any]:
        return {"kind": self.kind.name, **self.attrs}

    def __repr__(self) -> str:
        texts = {name: ",".join(map(str, v)) if isinstance(v, list | tuple) else v for name, v in self.attrs.items()}
        return " ".join([self.kind.name, *(f"-{name}={text}" for name, text in texts.items())])

    def __enter__(self) -> Target:
        """It is now what "auto" means in questions and in `lower`. A call still compiles for its arguments' device."""
        _open.set((*_open.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _open.set(_open.get()[:-1])


TargetInput = TargetLike = str | Mapping[str, object] | Target


def auto_detect_target() -> Target:
    """This machine's, whichever is current."""
    return Target(cpu.target())


def determine_target(target: Any = "auto", return_object: bool = False) -> Any:
    """The target that "auto" stands for on this machine; any other is returned as it came."""
    if return_object:
        return Target(target)
    return Target.current() or Target().kind.name if target == "auto" else target


def _asking(question: Callable[[Target], Any]) -> Callable[..., Any]:
    return lambda target=None: question(Target(target))


def _capability_in(low: int, high: int = 1000) -> Callable[..., bool]:
    return _asking(lambda target: low <= target.capability < high)


target_is_cuda = check_cuda_availability = _asking(lambda target: target.kind.name == "cuda")
target_is_hip = check_hip_availability = _asking(lambda target: target.kind.name == "hip")
target_is_metal = check_metal_availability = _asking(lambda target: target.kind.name == "metal")
target_is_cdna = _asking(lambda target: target.arch.startswith("gfx9"))
target_is_rdna = _asking(lambda target: target.arch.startswith("gfx1"))
target_is_gfx950 = _asking(lambda target: target.arch.startswith("gfx950"))
target_get_warp_size = _asking(lambda target: 64 if target_is_cdna(target) else 32)
target_is_volta = _capability_in(70, 75)
target_is_turing = _capability_in(75, 80)
target_is_ampere = _capability_in(80, 90)
target_is_hopper = _capability_in(90, 100)
target_is_sm100 = _capability_in(100, 120)
target_is_sm120 = _capability_in(120, 130)
target_has_ldmatrix = _capability_in(75)
target_has_async_copy = _capability_in(80)
target_has_bulk_copy = _capability_in(90)


def target_has_stmatrix(target: Any = None, is_m16n8: bool = False) -> bool:
    return Target(target).capability >= (100 if is_m16n8 else 90)
