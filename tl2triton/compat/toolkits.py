"""Where the CUDA and ROCm toolkits are. tl2triton needs neither; programs ask, to build extensions of their own."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path


def _home(variables: tuple[str, ...], compiler: str, usual: str) -> str:
    named = next(filter(None, map(os.environ.get, variables)), None)
    found = shutil.which(compiler)
    return named or (str(Path(found).resolve().parent.parent) if found else usual if os.path.isdir(usual) else "")


def cuda_home() -> str:
    return _home(("CUDA_HOME", "CUDA_PATH"), "nvcc", "/usr/local/cuda")


def rocm_home() -> str:
    return _home(("ROCM_HOME", "ROCM_PATH"), "hipcc", "/opt/rocm")


def _required(home: str, name: str) -> str:
    if not home:
        raise RuntimeError(f"there is no {name} toolkit; set {name.upper()}_HOME to its folder")
    return home


def find_cuda_path() -> str:
    return _required(cuda_home(), "CUDA")


def find_rocm_path() -> str:
    return _required(rocm_home(), "ROCm")


def get_nvcc_compiler() -> str:
    return os.path.join(find_cuda_path(), "bin", "nvcc")


def find_hipcc() -> str:
    return os.path.join(find_rocm_path(), "bin", "hipcc")


def get_nvcc_version() -> tuple[int, ...]:
    said = subprocess.check_output([get_nvcc_compiler(), "--version"], text=True)
    if not (found := re.search(r"\bV(\d+(?:\.\d+)+)", said)):
        raise RuntimeError(f"nvcc gave no version: {said!r}")
    return tuple(map(int, found[1].split(".")))


def get_cuda_library_dirs(cuda_path: str | None = None) -> list[str]:
    """Each folder of libraries, followed by that of its stubs."""
    home = Path(cuda_path or find_cuda_path())
    folders = (*sorted(home.glob("targets/*/lib")), home / "lib64", home / "lib")
    return [str(path) for folder in folders for path in (folder, folder / "stubs") if path.is_dir()]
