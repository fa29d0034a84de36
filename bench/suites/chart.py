"""The README's chart of the open suites: one bar for each kernel, from the slowest beside upstream to the fastest."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from bench.suites.report import Row, Suite

COLOURS = ("#1f6fb2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
TICKS = (1 / 16, 0.125, 0.25, 0.5, 0.7, 1, 1.5, 2, 3, 4, 8, 16, 32)
LABELLED = 6
"""How many of the worst kernels are named."""


def figure_of(found: Sequence[Suite], upstream: str, card: str) -> Figure:
    """Bars grow from 1, on a logarithmic axis."""
    timed = [suite for suite in found if suite.rows]
    ranked = sorted((row, number) for number, suite in enumerate(timed) for row in suite.rows)
    rows = [row for row, _ in ranked]
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for number, suite in enumerate(timed):
        places = [place for place, (_, owner) in enumerate(ranked) if owner == number]
        heights = [rows[place].ratio - 1 for place in places]
        label = f"{suite.name}: {_mean(suite.rows)} over {len(suite.rows)}"
        axes.bar(places, heights, 0.85, bottom=1, color=COLOURS[number % len(COLOURS)], label=label)
    low, high = min(rows[0].ratio / 1.1, 0.5), max(rows[-1].ratio * 1.1, 2)
    axes.axhline(1, color="black", linewidth=0.9)
    axes.set(yscale="log", ylim=(low, high), xlim=(-1, len(rows)), xticks=[], axisbelow=True)
    axes.set(xlabel=f"{len(rows)} kernels; geometric mean {_mean(rows)}", ylabel="TileLang's time over ours")
    axes.yaxis.set(major_locator=FixedLocator(TICKS), minor_locator=NullLocator(), major_formatter="{x:g}×")
    axes.grid(axis="y", color="#e4e4e4")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(loc="upper left", edgecolor="none", framealpha=1, fontsize=9)
    axes.set_title(f"Speed of tl2triton over TileLang {upstream} on {card}")
    _name_worst(axes, rows, low)
    return figure


def _mean(rows: Sequence[Row]) -> str:
    return f"{statistics.geometric_mean(row.ratio for row in rows):.2f}×"


def _name_worst(axes: Any, rows: Sequence[Row], low: float) -> None:
    """The names go under the line, beside the bars that hang from it."""
    slower = [row for row in rows if row.ratio < 1]
    left = max(sum(row.ratio < 0.9 for row in slower), 0.1 * len(rows)) + 0.06 * len(rows)
    heights = np.geomspace(low, 1, LABELLED + 2)[1:]
    paper = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for place, (row, height) in enumerate(zip(slower[:LABELLED], heights, strict=False)):
        text = f"{row.ratio:.2f}×  {row.defined.rpartition('/')[2]}"
        line = {"arrowstyle": "-", "color": "#777777", "linewidth": 0.6, "relpos": (0, 0.5), "shrinkB": 0}
        axes.annotate(text, (place, row.ratio), (left, height), arrowprops=line, bbox=paper, fontsize=9, va="center")


def draw(found: Sequence[Suite], upstream: str, card: str, path: Path) -> None:
    """Writes the chart in the format that the path's suffix names."""
    with matplotlib.rc_context({"svg.hashsalt": "tl2triton"}):  # the same results give the same file
        figure_of(found, upstream, card).savefig(path, dpi=200, metadata={"Date": None})
