"""The dependencies, which pyproject.toml cannot state: whether to ask for Triton depends on the installed torch.

Torch's CUDA and ROCm builds bring a Triton, the latter under another name, which asking for `triton` would overwrite.
Only a CPU build comes with none.
"""

import sysconfig
from pathlib import Path

REQUIRED = ["torch>=2.10", "astor>=0.8.1", "numpy>=1.26", "ml_dtypes>=0.5", "tqdm"]


def dependencies(site_packages: Path) -> list[str]:
    lacks_triton = (site_packages / "torch").is_dir() and not (site_packages / "triton").is_dir()
    return [*REQUIRED, "triton>=3.6,<3.10"] if lacks_triton else REQUIRED


if __name__ == "__main__":
    from setuptools import setup

    # pip hides the environment from a build's imports, but runs it with the environment's own Python.
    setup(install_requires=dependencies(Path(sysconfig.get_path("platlib"))))
