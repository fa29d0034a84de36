"""What became of each test function: the record, its file, and the printed score."""

from __future__ import annotations

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

OUTCOMES = ("passed", "refused", "wrong", "crashed")
NO_VERDICT = ("skipped", "unfinished")
FILE = "results.jsonl"


@dataclass
class Result:
    suite: str
    test: str
    outcome: str = "unfinished"
    reason: str = "not started"
    traceback: str = ""
    seconds: float = 0.0
    kernels: int = 0
    cases: dict[str, str] = field(default_factory=dict)
    """The outcome of each parameter set."""
    fatal: bool = False
    """Whether the process could not go on."""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """At the stage `time`, a record of each kernel call."""

    @property
    def key(self) -> tuple[str, str]:
        return self.suite, self.test

    @property
    def slug(self) -> str:
        """A name for the test's folder."""
        return re.sub(r"\W+", "-", re.sub(r"\.py\b", "", "/".join(self.test.split("/")[-2:])))

    @property
    def idle(self) -> bool:
        return self.outcome == "passed" and not self.kernels


def load(path: Path | None) -> dict[tuple[str, str], Result]:
    """The last result of each test in a run's folder or file. A line that a kill cut short is left out."""
    lines = (path / FILE if path.is_dir() else path).read_text().split("\n")[:-1] if path else []
    return {result.key: result for result in (Result(**json.loads(line)) for line in lines)}


def append(folder: Path, results: Iterable[Result]) -> None:
    with open(folder / FILE, "a") as file:
        file.writelines(json.dumps(asdict(result)) + "\n" for result in results)


def _table(suite: str, results: Sequence[Result], columns: Sequence[str]) -> tuple[list[str], Counter[str]]:
    folders: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        counts = folders[os.path.dirname(result.test.partition("::")[0]) or "."]
        counts.update({result.outcome: 1, "listed": 1, "no kernel": int(result.idle)})
    total = sum(folders.values(), Counter())
    rows = [[suite, *columns], ["---", *("--:" for _ in columns)]]
    rows += [[name, *(str(counts[c]) for c in columns)] for name, counts in [*sorted(folders.items()), ("all", total)]]
    return [f"| {' | '.join(row)} |" for row in rows], total


def report(results: Sequence[Result], stage: str) -> str:
    """Markdown: a table for each suite, the misses by reason, and the totals, last so that a cut log keeps them."""
    seen = {result.outcome for result in results}
    columns = ["listed", *OUTCOMES, *(outcome for outcome in NO_VERDICT if outcome in seen), "no kernel"]
    lines, totals = [], []
    for suite in dict.fromkeys(result.suite for result in results):
        table, total = _table(suite, [result for result in results if result.suite == suite], columns)
        lines += [*table, ""]
        totals.append(f"- {suite} ({stage}): " + ", ".join(f"{total[column]} {column}" for column in columns))
    groups = defaultdict(list)
    for result in results:
        if result.outcome != "passed" or result.idle:
            heading = "passed, but built no kernel" if result.idle else f"{result.outcome}: {result.reason[:200]}"
            groups[heading].append(result.test.rpartition("/")[2])
    for heading, tests in sorted(groups.items()):
        lines += [f"- {heading}", *(f"  - `{test}`" for test in tests)]
    return "\n".join([*lines, "", "Totals:", "", *totals])
