"""NaNMonitor: polls the aggregator for NaN and Inf in the data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pipestats.aggregators.memory import store_behind
from pipestats.diagnosis.origin import nonfinite_origin
from pipestats.monitors.base import Action, EveryN, check_action, check_names
from pipestats.monitors.run import Run
from pipestats.notices import warn
from pipestats.stats import NonFiniteError, Snapshot
from pipestats.stats.text import quoted


class NaNMonitor(EveryN):
    """Acts on NaN or Inf that stages with `on_nonfinite="count"` have found since the last poll.

    Workers run ahead of the loop, so it blames an element, not a step. A callable `action` gets
    the `Finding`, and stops the run by returning True.
    """

    run_on_all_workers = True

    def __init__(
        self,
        tags: str | Iterable[str] | None = None,
        every_n_steps: int = 100,
        action: Action = "raise",
        *,
        every_n_seconds: float | None = None,
    ) -> None:
        super().__init__(every_n_steps, every_n_seconds=every_n_seconds)
        self._tags, self._action = check_names("tags", tags), check_action(action)
        self._seen = Snapshot()
        self._total: int | None = None

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._total = None
        if not self._off():
            self._seen = self._source().snapshot()
            self._event("nonfinite", 0)

    def every_n_step_end(self, step: int, outputs: dict[str, Any]) -> bool:
        return self._poll()

    def end(self, session: Run | None = None) -> None:
        super().end(session)
        self._poll()
        if not self._tags or self._off():
            return
        if unknown := self._tags - set(self._source().snapshot()):
            names = ", ".join(map(quoted, sorted(unknown)))
            warn(f"pipestats: NaNMonitor never saw a stage called {names}.")

    def _poll(self) -> bool:
        if self._off():
            return False
        source = self._source()
        store, total = store_behind(source), -1
        if store and not store.sources:  # the counters alone are much quicker to read
            total = sum(file.total("nan", "inf") for file in store.read(tags=()))
            if total == self._total:
                return False
        snapshot, first = source.snapshot(), self._total is None
        window, self._seen, self._total = snapshot - self._seen, snapshot, total
        if first:
            self._check_scans(snapshot)
        finding = nonfinite_origin(window, self._tags)
        if finding is None:
            return False
        stage = window[finding.tag]
        message = f"{finding}; {stage.nan:,} NaN and {stage.inf:,} Inf there since the last poll"
        return self._act(self._action, "nonfinite", NonFiniteError(message, finding), finding)

    def _check_scans(self, snapshot: Snapshot) -> None:
        stages = {tag: stage for tag, stage in snapshot.items() if tag in (self._tags or snapshot)}
        blind = [tag for tag, stage in stages.items() if not stage.scans]
        if len(blind) == len(stages) or (self._tags and blind):
            names = ", ".join(map(quoted, blind or sorted(self._tags or ())))
            problem = f"no scan runs in {names}" if self._tags else "no stage scans"
            raise ValueError(
                f'NaNMonitor has nothing to poll: {problem}. Give a stage on_nonfinite="count", '
                "wrap it before the Run's first step, and give the Run that stage's aggregator."
            )
