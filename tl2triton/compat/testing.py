"""`tilelang.testing`: marks that skip a test on the wrong device, seeds, and latency regression runs."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import operator
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from tl2triton.cache import store
from tl2triton.compat import targets
from tl2triton.compat.regression import process_func as process_func
from tl2triton.compat.regression import regression as regression
from tl2triton.profiler import torch_assert_close as torch_assert_close


class Requirement:
    """A decorator that skips a test unless a condition holds. pytest is imported only when one is used."""

    def __init__(self, what: str, holds: Callable[[], bool]) -> None:
        self.what, self.holds = what, holds

    def marks(self, support_required: str = "compile-and-run") -> list[Any]:
        import pytest

        return [pytest.mark.skipif(not self.holds(), reason=f"needs {self.what}")]

    def __call__(self, test: Any = None, *, support_required: str = "compile-and-run") -> Any:
        return self if test is None else self.marks()[0](test)


def _other_backend(name: str) -> Requirement:
    return Requirement(f"TileLang's {name} back end", lambda: False)


requires_cuda = Requirement("an NVIDIA GPU", targets.target_is_cuda)
requires_rocm = Requirement("an AMD GPU", targets.target_is_hip)
requires_gpu = Requirement("a GPU", lambda: targets.target_is_cuda() or targets.target_is_hip())
requires_cdna = Requirement("a CDNA GPU", targets.target_is_cdna)
requires_gfx950 = Requirement("a gfx950 GPU", targets.target_is_gfx950)
requires_cuda_or_cdna = Requirement("an NVIDIA or CDNA GPU", lambda: requires_cuda.holds() or requires_cdna.holds())
requires_ascend, requires_cutedsl, requires_llvm, requires_metal = map(
    _other_backend, ("Ascend", "CuTeDSL", "LLVM", "Metal")
)
default_target_is_cutedsl, ascend_backend_compiled = requires_cutedsl.holds, requires_ascend.holds


def requires_package(*packages: str) -> Requirement:
    def importable() -> bool:
        try:
            return all(importlib.util.find_spec(package) for package in packages)
        except ImportError:
            return False

    return Requirement(", ".join(packages), importable)


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Requirement:
    if mode not in ("ge", "gt", "le", "lt", "eq"):
        raise ValueError(f"mode must be ge, gt, le, lt or eq, not {mode!r}")
    wanted = major_version * 10 + minor_version
    return Requirement(
        f"compute capability {mode} {major_version}.{minor_version}",
        lambda: targets.target_is_cuda() and getattr(operator, mode)(targets.Target().capability, wanted),
    )


requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")


def main() -> None:
    """Runs pytest on the calling file, and exits."""
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextlib.contextmanager
def without_kernel_cache() -> Iterator[None]:
    was_enabled = store.is_enabled()
    store.disable()
    try:
        yield
    finally:
        (store.enable if was_enabled else store.disable)()
