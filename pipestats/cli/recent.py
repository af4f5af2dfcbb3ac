"""What `top` remembers of a program, and the frame that it makes of that. It has no clock."""

from __future__ import annotations

from collections import deque
from dataclasses import asdict, dataclass, replace
from typing import Any

from pipestats.diagnosis import Report, diagnose
from pipestats.diagnosis.rows import StageRow
from pipestats.exporters.windows import Windows
from pipestats.stats import Snapshot
from pipestats.stats.progress import Progress

WINDOW_SECONDS = 10.0
_KEPT_RATES = 120


@dataclass(frozen=True)
class Frame:
    whole: Report  # since the program's start
    judged: Report  # the window's, unless that settles nothing
    window_seconds: float
    rows: list[StageRow]  # totals for `elements`; the window for rates and times
    rates: dict[str, list[float]]  # elements per second between refreshes, oldest first

    def to_dict(self) -> dict[str, Any]:
        stages = self.whole.snapshot.items()
        return {
            "window_seconds": self.window_seconds,
            "verdict": self.judged.verdict,
            "headline": self.judged.headline,
            "bottleneck": self.judged.bottleneck,
            "progress": {tag: p._asdict() for tag, s in stages if (p := Progress.of(s))},
            "problems": [asdict(problem) for problem in self.whole.problems],
            "stalls": [asdict(stall) for stall in self.whole.stalls],
            "stages": [asdict(row) for row in self.rows],
        }


class Recent:
    def __init__(self, first: Snapshot) -> None:
        self._latest, self._windows = first, Windows(WINDOW_SECONDS, first=first)
        self._rates: dict[str, deque[float]] = {}

    def add(self, snapshot: Snapshot) -> None:
        previous = self._latest
        if snapshot.end <= previous.end:  # the program has ended, and recorded nothing more
            self._latest = replace(snapshot, end=previous.end)
            return
        for tag, stage in snapshot.items():
            new = stage.elements - (previous[tag].elements if tag in previous else 0)
            rates = self._rates.setdefault(tag, deque(maxlen=_KEPT_RATES))
            rates.append(new / (snapshot.end - previous.end))
        self._latest = snapshot
        self._windows.keep(snapshot)

    def frame(self) -> Frame:
        latest = self._latest
        # Only the whole run knows how long a call usually takes, so stalls come from there.
        whole = diagnose(latest)
        window = replace(self._windows.last(WINDOW_SECONDS, latest), in_flight=())
        recent = diagnose(window)
        settled = whole.verdict != "stalled" and recent.verdict not in ("unknown", "stalled")
        judged = recent if settled else whole
        lately = {row.tag: row for row in recent.stages}
        shares = {row.tag: row.share for row in judged.stages}
        # The tree is the whole run's too, so that rows keep their places.
        rows = [
            replace(
                row,
                elements_per_second=(
                    window[row.tag].elements / window.seconds if window.seconds else None
                ),
                self_seconds_per_element=lately[row.tag].self_seconds_per_element,
                cpu_share=lately[row.tag].cpu_share,
                share=None if whole.verdict == "stalled" else shares[row.tag],
            )
            for row in whole.stages
        ]
        rates = {tag: list(rates) for tag, rates in self._rates.items()}
        return Frame(whole, judged, window.seconds, rows, rates)
