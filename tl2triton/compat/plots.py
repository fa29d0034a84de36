"""`tilelang.tools.plot_layout`: pictures of layouts and fragments. They need matplotlib."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tl2triton.language as T
from tl2triton.compat import tables
from tl2triton.language.tables import row_major

__all__ = ["plot_fragment_tv", "plot_layout"]

_FORMATS = ("pdf", "png", "svg")
Cells = dict[tuple[int, int], tuple[int, str]]
"""For a row and a column, the number that chooses its colour, and its label."""


def _formats(given: str | Sequence[str]) -> Sequence[str]:
    names = [name.strip().lower() for name in (given.split(",") if isinstance(given, str) else given)]
    if set(names) - {*_FORMATS, "all"}:
        raise ValueError(f"formats: expected {', '.join(_FORMATS)} or all, got {given!r}")
    return _FORMATS if "all" in names else names


def _draw(figure: Any, cells: Cells, colormap: str, inches: float, letters: tuple[str, str] = ("", "")) -> None:
    rows, columns = (max(side) + 1 for side in zip(*cells, strict=True))
    shades = np.full((rows, columns), np.nan)
    for at, (shade, _) in cells.items():
        shades[at] = shade
    figure.set_size_inches(columns * inches + 0.5, rows * inches + 0.5)
    axes = figure.add_axes((0, 0, 1, 1))
    mesh = axes.pcolormesh(shades, cmap=colormap, edgecolors="black", linewidth=0.5)
    for (row, column), (shade, label) in cells.items():
        color = "white" if sum(mesh.to_rgba(shade)[:3]) < 1.5 else "black"
        axes.text(column + 0.5, row + 0.5, label, ha="center", va="center", color=color, size=8, in_layout=False)
    for axis, count, letter in zip((axes.yaxis, axes.xaxis), (rows, columns), letters, strict=True):
        axis.set_ticks(np.arange(count) + 0.5, [f"{letter}{n}" for n in range(count)])
    axes.invert_yaxis()
    axes.xaxis.tick_top()


def _save(figure: Any, folder: str | os.PathLike[str], name: str, formats: Sequence[str], dpi: int = 100) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for suffix in formats:
        figure.savefig(path := Path(folder, f"{name}.{suffix}"), bbox_inches="tight", dpi=dpi)
        print(f"saved {path}")


def _holders(fragment: Any) -> tuple[list[np.ndarray], np.ndarray]:
    """The thread of each element in each copy, and its place among that thread's elements."""
    threads = [tables.places(fragment, copy)[0] for copy in range(fragment.copies)]
    if index := tables.places(fragment)[1:]:
        return threads, row_major(index)
    # A fragment that names only the threads has each one's elements in row-major order.
    local = np.zeros_like(threads[0])
    for thread in np.unique(threads[0]):
        local[threads[0] == thread] = np.arange((threads[0] == thread).sum())
    return threads, local


def _cells(layout: Any, view: str, grid_shape: Sequence[int] | None) -> Cells:
    if isinstance(layout, T.Fragment):
        threads, local = _holders(layout)
        owners = ["/".join(map(str, dict.fromkeys(each))) for each in zip(*(t.flat for t in threads), strict=True)]
        shades, labels = threads[0], [f"T{owner}\nL{place}" for owner, place in zip(owners, local.flat, strict=True)]
    else:
        indices = tables.places(layout)
        shades = row_major(indices)
        labels = list(map(str, shades.flat))
        if view == "output":
            width = int(indices[-1].max()) + 1
            return {divmod(int(shades[at]), width): (n, str(at)) for n, at in enumerate(np.ndindex(shades.shape))}
    shades = shades.reshape(grid_shape or (-1, shades.shape[-1]))
    return {at: (int(shades[at]), label) for at, label in zip(np.ndindex(shades.shape), labels, strict=True)}


def plot_layout(
    layout: Any,
    save_directory: str | os.PathLike[str] = "./tmp",
    name: str = "layout",
    colormap: str | None = None,
    verbose: bool = False,
    formats: str | Sequence[str] = "pdf",
    view: str = "input",
    grid_shape: Sequence[int] | None = None,
) -> None:
    """Labels each element with its offset, or with its thread and register. The "output" view draws the storage."""
    from matplotlib.figure import Figure

    if not isinstance(layout, T.Layout):
        raise TypeError(f"expected a T.Layout or a T.Fragment, got {type(layout).__name__}")
    if view not in ("input", "output"):
        raise ValueError(f"view: expected input or output, got {view!r}")
    cells, figure, formats = _cells(layout, view, grid_shape), Figure(), _formats(formats)
    for at, (_, label) in cells.items() if verbose else ():
        print(at, "->", *label.split("\n"))
    _draw(figure, cells, colormap or ("RdPu" if isinstance(layout, T.Fragment) else "Spectral"), 0.5)
    _save(figure, save_directory, name, formats)


def plot_fragment_tv(
    frag: Any,
    save_directory: str | os.PathLike[str] | None = None,
    name: str = "layout",
    apply_idx_fn: Callable[..., Sequence[Any]] = lambda *at: at,
    colormap: str = "RdPu",
    item_scale: float = 0.75,
    formats: str | Sequence[str] = "pdf",
    dpi: int = 80,
) -> None:
    """A column for each thread, with its elements. With no `save_directory` it is left as pyplot's current figure."""
    from matplotlib import pyplot
    from matplotlib.figure import Figure

    threads, local = _holders(frag)
    labels = {at: (n, f"({','.join(map(str, apply_idx_fn(*at)))})") for n, at in enumerate(np.ndindex(local.shape))}
    cells = {(int(local[at]), int(thread[at])): cell for thread in threads for at, cell in labels.items()}
    figure = pyplot.figure() if save_directory is None else Figure()
    _draw(figure, cells, colormap, item_scale, ("I", "T"))
    if save_directory is not None:
        _save(figure, save_directory, name, _formats(formats), dpi)
