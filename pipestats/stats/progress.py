"""How far a stage has come in its pass, where the pass's length is known."""

from __future__ import annotations

from typing import NamedTuple

from pipestats.stats import text
from pipestats.stats.histogram import NANO
from pipestats.stats.stage import StageStats


class Progress(NamedTuple):
    done: int
    total: int
    seconds_left: float | None  # at the mean pace so far; None before there is one

    @classmethod
    def of(cls, stage: StageStats) -> Progress | None:
        """It takes the stage of a whole run, and not of a window."""
        done, total = stage.elements - stage.earlier_elements, stage.pass_length
        if not total or not 0 <= done <= total:  # Then the length was wrong.
            return None
        lanes = [lane for lane in stage.lanes if lane.elements > lane.passes]
        # Threads and ranks work side by side, so their rates add up.
        rate = sum(
            (a.elements - a.passes) / max(a.covered_ns + a.gap_ns - a.startup_ns - a.closing_ns, 1)
            for a in lanes
        )
        return cls(done, total, (total - done) / rate / NANO if rate else None)

    def __str__(self) -> str:
        left = f", {text.duration(self.seconds_left)} left" if self.seconds_left else ""
        share = 100 * self.done // self.total
        return f"{text.count(self.done)} of {text.count(self.total)} ({share}%){left}"
