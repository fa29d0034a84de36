"""The records that `AutoTuner.run(on_trial=...)` gives out, with TileLang's keys and statuses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tl2triton.autotuner.trials import ProfileArgs, Trial, logger

Sink = Callable[[dict[str, Any]], Any]


class Reporter:
    """A sink that raises is logged and gets no more records, and the tuning goes on."""

    def __init__(self, sink: Sink | None, args: ProfileArgs) -> None:
        if sink is not None and args.early_stop:
            raise ValueError("on_trial cannot be used with early_stop, whose times are only estimates")
        self._sink, self._checks = sink, bool(args.ref_prog) and not args.skip_check

    def cache_hit(self) -> None:
        self._give(status="cache_hit")

    def trial(self, index: int, trial: Trial) -> None:
        which = {"index": index, "config": dict(trial.config)}
        if trial.error is None:
            self._give(
                **which, status="ok", latency_ms=trial.latency, validation="passed" if self._checks else "not_run"
            )
        elif not trial.compiled:
            self._give(**which, status="compile_error", error=trial.reason)
        elif isinstance(trial.error, TimeoutError):
            self._give(**which, status="timeout", validation="unknown")
        else:
            self._give(**which, status="benchmark_error", validation="unknown", error=trial.reason)

    def _give(self, **fields: Any) -> None:
        if self._sink is not None:
            blank = {"index": None, "config": None, "latency_ms": None, "validation": "not_run", "error": None}
            try:
                self._sink(blank | fields)
            except Exception:
                self._sink = None
                logger.warning("on_trial failed, and gets no more records", exc_info=True)
