"""Readings of how much work was waiting for a stage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pipestats.stats.sections import Section

_SPACING = 1 / 12  # Kept readings lie this share of their age apart, so a year has about 200.
CURRENT_SECONDS = 15.0  # An older reading is of a process that has ended, or whose function hangs.

Reading = tuple[float, float]  # seconds since the epoch, and the amount


@dataclass(frozen=True)
class Backlog(Section, name="backlog"):
    """Each process's readings, oldest first. Processes may share a queue, so they don't add up.

    A process with several functions gives their largest amount, and the least as "PID least".
    """

    by_process: dict[str, tuple[tuple[float, float], ...]] = field(default_factory=dict)

    @classmethod
    def merged(cls, parts: Sequence[Backlog]) -> Backlog:
        found: dict[str, set[Reading]] = {}
        for part in parts:
            for process, readings in part.by_process.items():
                found.setdefault(process, set()).update(readings)
        ordered = {process: sorted(all) for process, all in found.items() if all}
        # Workers come and go, and the readings of one that has ended never count again.
        oldest = max((one[-1][0] for one in ordered.values()), default=0.0) - CURRENT_SECONDS
        return cls({p: _thinned(one) for p, one in ordered.items() if one[-1][0] >= oldest})

    def since(self, earlier: Backlog) -> Backlog:
        start = max((one[-1][0] for one in earlier.by_process.values() if one), default=0.0)
        kept = self.by_process.items()
        return Backlog({p: tuple(r for r in one if r[0] > start) or one[-1:] for p, one in kept})

    def readings(self, moment: float) -> tuple[Reading, ...]:
        """Those of the process with most waiting at that moment, or none if that isn't known."""
        return max(self.current(moment), key=lambda one: one[-1][1], default=())

    def current(self, moment: float, pid: int = 0) -> list[tuple[Reading, ...]]:
        """All that still count, or only that process's if it has any."""
        items = self.by_process.items()
        found = {p: one for p, one in items if one and moment - one[-1][0] < CURRENT_SECONDS}
        own = [one for p, one in found.items() if p.partition(" ")[0] == str(pid)]
        return own or list(found.values())


def _thinned(readings: list[Reading]) -> tuple[Reading, ...]:
    """The first and the last always stay, as do the latest empty one and the one after it."""
    now, empty = readings[-1][0], next((one for one in reversed(readings) if not one[1]), None)
    kept = readings[:1]
    for one in readings[1:]:
        if empty in (one, kept[-1]) or one[0] - kept[-1][0] >= _SPACING * (now - one[0]):
            kept.append(one)
    return tuple(kept)
