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

Run = Mapping[tuple[str, str], Result]


class Pair(NamedTuple):
    """One call on both sides, with its times in microseconds."""

    defined: str
    scratch: bool
    ours: float
    theirs: float
    verdict: Verdict


class Row(NamedTuple):
    """One kernel: the geometric mean of its calls' ratios, and the times of its worst call."""

    ratio: float
    ours: float
    theirs: float
    defined: str
    notes: str


@dataclass(frozen=True)
class Suite:
    name: str
    outcomes: Mapping[str, Mapping[str, int]]
    """For each side, how many tests ended in each way."""
    rows: Sequence[Row]
    faults: Sequence[str] = ()
    """Results that differ, and tests that only upstream passes."""

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(row.ratio for row in self.rows)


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
                yield Pair(x["defined"], x["scratch"], x["us"], y["us"], judge(x["samples"], y["samples"]))
        elif others:
            x, y = (min(calls, key=lambda call: call["us"]) for calls in (mine, others))
            yield Pair(x["defined"], x["scratch"], x["us"], y["us"], Verdict(Kind.NOT_COMPARED))


def _suite(name: str, ours: Run, theirs: Run) -> Suite:
    kernels, rows, faults = defaultdict(list), [], []
    for key, result in ours.items():
        if result.outcome != "passed" and key in theirs and theirs[key].outcome == "passed":
            faults.append(f"`{result.test}`: {result.outcome}; {result.reason}")
        for pair in pairs(result, theirs.get(key)):
            kernels[pair.defined].append(pair)
    for defined, calls in kernels.items():
        verdict = max(call.verdict for call in calls)
        if verdict.kind is Kind.DIFFERS:
            faults.append(f"`{defined}`: {verdict}")
        if timed := [call for call in calls if max(call.ours, call.theirs) >= SHORTEST_US]:
            ratio = statistics.geometric_mean(call.theirs / call.ours for call in timed)
            worst = min(timed, key=lambda call: call.theirs / call.ours)
            notes = "; ".join(filter(None, ("scratch" * worst.scratch, str(verdict))))
            rows.append(Row(ratio, worst.ours, worst.theirs, defined, notes))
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


def text(machine: str, found: Sequence[Suite]) -> str:
    lines = [machine, "", _line("Suite", "Kernels", "Geometric mean", "Worst kernel"), "|---|--:|--:|---|"]
    for suite in found:
        worst = min(suite.rows, default=None)
        figures = (f"{suite.mean:.2f}×", f"{worst.ratio:.2f}×, `{worst.defined}`") if worst else ("-", "-")
        lines.append(_line(suite.name, len(suite.rows), *figures))
    return "\n".join([*lines, *(line for suite in found for line in _section(suite))]) + "\n"
