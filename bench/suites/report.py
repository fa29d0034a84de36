"""Two sides' timed runs as Markdown. A ratio is upstream's time over ours, so more than 1 is in our favour."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bench.conformance.results import Result
from bench.conformance.samples import Kind, Verdict, judge

SHORTEST_US = 8
"""Where both sides take less, a time is mostly the launch."""

SLOW = (0.9, 0.7)
"""The summary counts the kernels under each of these ratios."""

Call = Mapping[str, Any]
Run = Mapping[tuple[str, str], Result]


class Pair(NamedTuple):
    """The records of one call on both sides."""

    ours: Call
    theirs: Call
    verdict: Verdict

    @property
    def ratio(self) -> float:
        return self.theirs["us"] / self.ours["us"]


class Row(NamedTuple):
    """One kernel: the geometric mean of its calls' ratios, and the times of its worst call."""

    ratio: float
    ours: float
    theirs: float
    defined: str
    notes: str
    has_product: bool = False
    compile_ratio: float | None = None
    """Our longest time to compile it, over upstream's. Shorter ones may be of a cache."""


@dataclass(frozen=True)
class Suite:
    name: str
    outcomes: Mapping[str, Mapping[str, int]]
    """For each side, how many tests ended in each way."""
    rows: Sequence[Row]
    faults: Sequence[str] = ()
    """Results that differ, and tests that only upstream passes."""


def _by_key(result: Result | None) -> dict[str, list[dict[str, Any]]]:
    calls = defaultdict(list)
    for call in result.calls if result else ():
        calls[call["key"]].append(call)
    return calls


def pairs(ours: Result, theirs: Result | None) -> Iterator[Pair]:
    """Calls from one line with the same shapes and dtypes are paired in order: each may be of another kernel.

    Where the sides made different numbers of them, as a tuner may, the fastest are paired and no result is compared.
    """
    their_calls = _by_key(theirs)
    for key, mine in _by_key(ours).items():
        if len(mine) == len(others := their_calls[key]):
            for x, y in zip(mine, others, strict=True):
                yield Pair(x, y, judge(x["samples"], y["samples"]))
        elif others:
            x, y = (min(calls, key=lambda call: call["us"]) for calls in (mine, others))
            yield Pair(x, y, Verdict(Kind.NOT_COMPARED))


def _suite(name: str, ours: Run, theirs: Run) -> Suite:
    kernels, rows, faults = defaultdict(list), [], []
    for key, result in ours.items():
        if result.outcome != "passed" and key in theirs and theirs[key].outcome == "passed":
            faults.append(f"`{result.test}`: {result.outcome}; {result.reason}")
        for pair in pairs(result, theirs.get(key)):
            kernels[pair.ours["defined"]].append(pair)
    for defined, calls in kernels.items():
        verdict = max(call.verdict for call in calls)
        if verdict.kind is Kind.DIFFERS:
            faults.append(f"`{defined}`: {verdict}")
        if timed := [call for call in calls if max(call.ours["us"], call.theirs["us"]) >= SHORTEST_US]:
            ratio = statistics.geometric_mean(call.ratio for call in timed)
            worst, other, _ = min(timed, key=lambda call: call.ratio)
            marks = [mark for mark in ("gluon", "scratch") if any(call.ours.get(mark) for call in calls)]
            marks += ["disturbed"] * any(side.get("disturbed") for call in timed for side in call[:2])
            notes = "; ".join(filter(None, (*marks, str(verdict))))
            mine, others = (max(call[side].get("compile_seconds") or 0 for call in calls) for side in (0, 1))
            compiling = mine / others if mine and others else None
            rows.append(Row(ratio, worst["us"], other["us"], defined, notes, worst.get("product", False), compiling))
    sides = {"tl2triton": ours, "upstream": theirs}
    outcomes = {side: Counter(result.outcome for result in run.values()) for side, run in sides.items()}
    return Suite(name, outcomes, sorted(rows), faults)


def suites(ours: Run, theirs: Run) -> list[Suite]:
    def part(run: Run, name: str) -> Run:
        return {key: result for key, result in run.items() if result.suite == name}

    names = sorted({suite for suite, _ in (*ours, *theirs)}, reverse=True)
    return [_suite(name, part(ours, name), part(theirs, name)) for name in names]


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _section(suite: Suite) -> Iterator[str]:
    yield from ("", f"## {suite.name}", "")
    for side, counts in suite.outcomes.items():
        yield f"- Tests on {side}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items()) or 'none'}"
    yield from (f"- {fault}" for fault in suite.faults)
    yield from ("", _line("Ratio", "Our µs", "Upstream's µs", "Kernel", "Notes"), "|--:|--:|--:|---|---|")
    for row in suite.rows:
        yield _line(f"{row.ratio:.2f}×", f"{row.ours:.1f}", f"{row.theirs:.1f}", f"`{row.defined}`", row.notes)


def _summary(name: str, rows: Sequence[Row]) -> str:
    def mean(ratios: list[float]) -> str:
        return f"{statistics.geometric_mean(ratios):.2f}×" if ratios else "-"

    worst = f"{min(rows).ratio:.2f}×, `{min(rows).defined}`" if rows else "-"
    compiling = mean([row.compile_ratio for row in rows if row.compile_ratio])
    slow = (sum(row.ratio < limit for row in rows) for limit in SLOW)
    return _line(name, len(rows), mean([row.ratio for row in rows]), *slow, worst, compiling)


def text(machine: str, found: Sequence[Suite]) -> str:
    slow = (f"Under {limit}×" for limit in SLOW)
    head = _line("Suite", "Kernels", "Geometric mean", *slow, "Worst kernel", "Time to compile, over upstream's")
    lines = [machine, "", head, "|---|--:|--:|--:|--:|---|--:|", *(_summary(suite.name, suite.rows) for suite in found)]
    lines.append(_summary("Those with no product", [x for suite in found for x in suite.rows if not x.has_product]))
    return "\n".join([*lines, *(line for suite in found for line in _section(suite))]) + "\n"
