"""The open suites: outside TileLang code that tl2triton is timed on, beside upstream."""

from __future__ import annotations

from pathlib import Path

_HERE = Path(__file__).resolve().parent


def open_suites(corpus: Path) -> list[list[Path]]:
    """Each suite's root and its list of tests, given the folder that fetch.sh filled."""
    roots = {
        "upstream_examples": corpus / "tilelang-0.1.16",
        "tile_kernels_2": corpus / "tile_kernels-2.1.0",
        "drivers": _HERE / "drivers",
    }
    return [[root, _HERE / "lists" / f"{name}.txt"] for name, root in roots.items()]


def libraries(corpus: Path) -> list[Path]:
    """The folders that the drivers import from."""
    return [corpus / "fla_core-0.6.0", corpus / "flash_qla-0.1.3"]
