"""DataMonitor: polls the aggregator for problems in the data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pipestats.diagnosis import drift
from pipestats.diagnosis.origin import upstream_stages
from pipestats.diagnosis.problems import Problem, problems
from pipestats.diagnosis.problems.data import so_far
from pipestats.monitors.base import Action, EveryN, check_action, check_names
from pipestats.monitors.run import Run
from pipestats.notices import check_choice, warn
from pipestats.stats import Snapshot
from pipestats.stats.signs import Signs
from pipestats.stats.text import quoted

_KINDS = (
    *("nonfinite", "duplicates", "randomness", "schema", "shape", "range", "nulls", "drift"),
    *("order", "padding", "dropped", "expectation"),
)
_GROWTH = 1.05  # Fewer new rows than this can hardly move a distribution, so drift waits for them.


class DataError(ValueError):
    """A `DataMonitor` found something wrong with the data. `problem` says what and where."""

    def __init__(self, message: str = "", problem: Problem | None = None) -> None:
        super().__init__(message)
        self.problem = problem


class DataMonitor(EveryN):
    """Acts once on each new problem in the data, and on drift from an earlier `baseline` snapshot.

    A callable `action` gets the `Problem`, and stops the run by returning True.
    """

    run_on_all_workers = True

    def __init__(
        self,
        tags: str | Iterable[str] | None = None,
        every_n_steps: int = 100,
        kinds: str | Iterable[str] | None = None,
        baseline: Snapshot | None = None,
        action: Action = "warn",
        *,
        every_n_seconds: float | None = None,
    ) -> None:
        super().__init__(every_n_steps, every_n_seconds=every_n_seconds)
        self._tags, self._action = check_names("tags", tags), check_action(action)
        self._kinds = check_names("kinds", kinds) or frozenset(_KINDS)
        for kind in self._kinds:
            check_choice("kinds", kind, _KINDS)
        if not isinstance(baseline, Snapshot | None):
            raise TypeError(f"baseline must be a Snapshot or None, not {type(baseline).__name__}")
        if baseline is None and self._kinds == {"drift"}:
            raise ValueError('kinds="drift" needs a baseline')
        self._baseline = baseline if "drift" in self._kinds else None

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._acted: dict[tuple[str, str | None], list[str | None]] = {}  # tags, by kind and field
        self._compared: dict[str, int] = {}  # each stage's rows when drift was last judged
        self._drift: list[Problem] = []
        if not self._off():
            self._seen = self._source().snapshot()
            found = *problems(self._seen), *so_far(self._seen)
            self._earlier = {(p.kind, p.tag, p.field): p.count for p in found}
            self._event("problem", 0)

    def every_n_step_end(self, step: int, outputs: dict[str, Any]) -> bool:
        return not self._off() and self._poll(last=False)

    def end(self, session: Run | None = None) -> None:
        super().end(session)
        if not self._off():
            self._poll(last=True)
            if blind := self._blind_spot(self._seen):
                warn(f"pipestats: DataMonitor {blind}.")

    def _poll(self, last: bool) -> bool:
        snapshot, previous = self._source().snapshot(), self._seen
        self._seen, growth = snapshot, 1 if last else _GROWTH
        if not last and _evidence(snapshot) == _evidence(previous):
            return False
        found = [*problems(snapshot), *(so_far(snapshot) if last else ())]
        found = [one for one in found if self._is_wanted(one)]
        rows = {tag: s.rows for tag, s in snapshot.items() if s.fields and self._watches(tag)}
        if self._baseline and any(n > growth * self._compared.get(t, 0) for t, n in rows.items()):
            self._compared, self._drift = rows, list(self._drifts(self._baseline, snapshot))
        found += self._drift
        shown, reason = Counter((one.kind, one.field) for one in found), None
        for one in sorted(found, key=lambda one: one.tag in self._tags_of(one)):
            # Counting them keeps a problem old when a late worker moves it to an earlier stage.
            if len(tags := self._tags_of(one)) < shown[one.kind, one.field]:
                tags.append(one.tag)
                self._act(self._action, "problem", DataError(str(one), one), one)
                reason = reason or self._reason
        self._reason = reason
        return reason is not None

    def _tags_of(self, problem: Problem) -> list[str | None]:
        return self._acted.setdefault((problem.kind, problem.field), [])

    def _watches(self, tag: str | None) -> bool:
        return self._tags is None or tag in self._tags

    def _is_wanted(self, one: Problem) -> bool:
        """A loss is no data. A problem from before the run counts only if it has come again."""
        is_loss = (one.kind, one.field) == ("nonfinite", "loss")
        is_new = one.count > self._earlier.get((one.kind, one.tag, one.field), -1)
        return one.kind in self._kinds and self._watches(one.tag) and is_new and not is_loss

    def _drifts(self, baseline: Snapshot, snapshot: Snapshot) -> Iterator[Problem]:
        """Rows are left out, since a run need not be as long as its baseline."""
        changes = [c for c in drift.changes(baseline, snapshot) if self._watches(c.tag)]
        places = {(change.tag, change.field) for change in changes}
        earlier = upstream_stages(snapshot) if len(changes) > 1 else {}
        for change in changes:
            inherited = any((tag, change.field) in places for tag in earlier.get(change.tag, ()))
            if change.field is not None and not inherited:
                message = (
                    f"Since the baseline, {change.message} Check its source, or save a new "
                    "baseline if the change is meant."
                )
                yield Problem("drift", message, change.tag, change.field, time=snapshot.end)

    def _blind_spot(self, snapshot: Snapshot) -> str | None:
        if unknown := [tag for tag in self._tags or () if tag not in snapshot]:
            return f"never saw a stage called {', '.join(map(quoted, sorted(unknown)))}"
        if self._baseline is not None and not any(
            map(self._watches, drift.comparable(self._baseline, snapshot))
        ):
            return "could not look for drift: no stage has fields=True in the run and its baseline"
        stages = [stage for tag, stage in snapshot.items() if self._watches(tag)]
        if not any(stage.scans or stage.section(Signs).elements for stage in stages):
            return "saw no fields: give a stage fields=True, and the Run that stage's aggregator"
        return None


def _evidence(snapshot: Snapshot) -> list[tuple[int, int]]:
    """A worker writes its fields later than it counts its elements."""
    return [(stage.elements, stage.section(Signs).elements) for stage in snapshot.values()]
