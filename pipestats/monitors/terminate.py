"""TerminateOnNaN: stops the run on a non-finite logged value, after FastEstimator's."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from typing import Any

from pipestats.diagnosis.problems.batches import describe
from pipestats.measure import count_nonfinite
from pipestats.monitors.base import BaseMonitor, check_names
from pipestats.monitors.recorder import number
from pipestats.monitors.run import MODES, Run
from pipestats.notices import check_choice, warn
from pipestats.stats.text import printable, quoted
from pipestats.wrap import loop

logger = logging.getLogger("pipestats")

Names = str | Iterable[str] | None


class _Filter:
    """None is everything; else either a list of names, or of `!` names that are left out."""

    def __init__(self, argument: str, given: Names) -> None:
        names = check_names(argument, given) or frozenset()
        self.excludes = not names or any(name.startswith("!") for name in names)
        self.names = {name.removeprefix("!") for name in names}
        if self.excludes and not all(name.startswith("!") for name in names):
            raise ValueError(f"{argument} must be all plain names or all `!` names, not a mix")
        if "" in self.names:
            raise ValueError(f"{argument} must have a name after `!`")

    def __contains__(self, name: str | None) -> bool:
        return (name in self.names) != self.excludes


class TerminateOnNaN(BaseMonitor):
    """Stops, without raising, when a logged value is NaN or Inf at a step's or an epoch's end.

    `monitor_names` is None for the names that contain "loss", "*" for all, or exact names. `mode`
    and `ds_id` are one name or several, or with `!` those to leave out.
    """

    run_on_all_workers = True

    def __init__(
        self, monitor_names: Names = None, mode: Names = None, ds_id: Names = None
    ) -> None:
        self._names = check_names("monitor_names", monitor_names)
        self._modes_watched, self._datasets = _Filter("mode", mode), _Filter("ds_id", ds_id)
        for name in self._modes_watched.names:
            check_choice("mode", name, MODES, ', each with or without "!"')
        self._filters = mode is not None or ds_id is not None
        self._matched = False
        self._steps = loop.Steps()
        self._unchecked: set[str] = set()

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        self._matched, self._steps = False, loop.Steps()
        self._event("nonfinite", 0)

    def step_end(self, step: int, outputs: dict[str, Any]) -> bool:
        super().step_end(step, outputs)
        bad = self._check(outputs or {}, self._mode, self.run.ds_id if self.run else None)
        batches = self._steps.batches()
        if not bad:
            return False
        when, batch = f"{self._mode} step {step}", batches()
        if batch:
            logger.warning("pipestats: %s at %s, after %s", ", ".join(bad), when, describe(batch))
        if self.run and (losses := [entry for entry in bad if "loss" in entry.lower()]):
            self.run._recorder.loss(losses[0].partition(" ")[0], when, batch)
        return self._stop(bad, when)

    def epoch_end(self, epoch: int) -> bool:
        super().epoch_end(epoch)
        return self._check_epoch(f"the end of epoch {epoch}")

    def end(self, session: Run | None = None) -> None:
        super().end(session)
        self._check_epoch("the end of the run")
        if not self._matched:
            names = ", ".join(map(quoted, sorted(self._names or ()))) or 'containing "loss"'
            warn(
                f"pipestats: TerminateOnNaN checked nothing: no logged name matched ({names}) in "
                "its modes and datasets. Log values with run.log(loss=...)."
            )

    def _between_steps(self, mode: str) -> None:
        self._check_epoch("a moment between steps")

    def _check_epoch(self, when: str) -> bool:
        logged = self.run._epoch_outputs.items() if self.run else ()
        bad = [entry for context, outputs in logged for entry in self._check(outputs, *context)]
        return bool(bad) and self._stop(bad, when)

    def _check(self, outputs: dict[str, Any], mode: str, ds_id: str | None) -> list[str]:
        if self._filters and not (mode in self._modes_watched and ds_id in self._datasets):
            return []
        bad, names = [], self._names
        for name, value in outputs.items():
            if "loss" in str(name).lower() if names is None else name in names or "*" in names:
                self._matched = True
                finite = type(value) is float and math.isfinite(value)
                if not finite and (kind := self._kind(str(name), value)):
                    bad.append(f"{'NaN' if kind == 'nan' else 'Inf'} in {quoted(str(name))}")
        return bad

    def _kind(self, name: str, value: Any) -> str | None:
        """Whether the value holds a "nan" or an "inf". It warns where it can't tell."""
        found = count_nonfinite(value)
        if found.kind or not found.unscanned:
            return found.kind
        if (scalar := number(value)) is not None:
            return count_nonfinite(scalar).kind
        if name not in self._unchecked:
            self._unchecked.add(name)
            warn(
                f"pipestats: TerminateOnNaN can't check {quoted(name)}, because of "
                f"{printable(found.unscanned)}. Log it as a float, such as loss.item()."
            )
        return None

    def _stop(self, bad: list[str], when: str) -> bool:
        self._reason = f"{', '.join(bad)} at {when}"
        self._event("nonfinite")
        return True
