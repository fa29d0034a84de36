"""The README's chart: each row's speed over upstream's."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from bench import report

SERIES = (
    ("same source and tiles", report.same_source, "#1f6fb2", -0.19),
    ("each side's best tiles", report.best, "#e69f00", 0.19),
)
TICKS = (0.125, 0.25, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 3, 4, 8)


def draw(results, path):
    """Writes the chart in the format that the path's suffix names. Bars grow from 1, on a logarithmic axis."""
    rows = results["rows"]
    figure = Figure(figsize=(8, 1.6 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    drawn = [1.0]
    for label, pick, colour, offset in SERIES:
        pairs = report.speedups(rows, pick)
        values = [value or 1 for _, value in pairs]
        drawn += values
        places = [place + offset for place in range(len(rows))]
        legend = f"{label}: mean {report.mean_text(pairs)}"
        bars = axes.barh(places, [value - 1 for value in values], 0.38, left=1, color=colour, label=legend)
        axes.bar_label(bars, [f"{value:.2f}" if value else "failed" for _, value in pairs], padding=3, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(min(drawn) / 1.15, max(drawn) * 1.15)
    axes.xaxis.set(major_locator=FixedLocator(TICKS), minor_locator=NullLocator(), major_formatter="{x:g}x")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False, labelsize=9)
    machine = results["machine"]
    upstream = machine["versions"].get("upstream TileLang", "")
    figure.suptitle(f"Speed of tl2triton over TileLang {upstream} on {machine['device']}")
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.hashsalt": "tl2triton"}):  # the same results give the same file
        figure.savefig(path, dpi=130, metadata={"Date": None})
