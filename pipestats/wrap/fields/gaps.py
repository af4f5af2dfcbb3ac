"""Notices when a field's share of missing values jumps, and at which element that began."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from pipestats.stats.incidents import Sighting
from pipestats.stats.text import percent

_LEAST_BEFORE = 30  # It takes this many values to know the usual share.
_DRIFT, _JUMP = 0.15, 0.25  # A stretch opens this far above the usual share, and counts this far.
# Real data has bursts, such as a day of cancelled flights. So a stretch must also have more missing
# values than usual by this share of the values before it, kept within these two numbers.
_BURST_SHARE, _LEAST_BURST, _MOST_BURST = 0.05, 1000, 2500
_WHOLLY, _LEAST_WHOLLY = 0.9, 100  # Where none was ever missing, so many nearly all missing count.
# A field with gaps from the start may be one that only some kinds of rows have, and a sorted table
# brings one kind after another. So its usual share takes this many values to know.
_LEAST_WITH_GAPS = 500
_OPTIONAL = 0.1  # Above this share of gaps, only their rise to nearly all values counts.


class Gaps:
    """It sums the missing values beyond the usual share, and starts again when that sum is 0."""

    def __init__(self) -> None:
        self._values = self._missing = 0  # before the open stretch
        self._stretch_values = self._stretch_missing = 0
        self._start: Sighting | None = None
        self._said = False
        self.jump: Sighting | None = None  # It is set once, for the collector to take.

    def add(
        self, entries: Iterable[tuple[int, int, int]], place: Callable[[int], Sighting]
    ) -> None:
        """Each entry is an element, its values and how many of those are missing."""
        for element, values, missing in () if self._said else entries:
            usual = self._missing / self._values if self._values else 0.0
            self._stretch_values += values
            self._stretch_missing += missing
            share = self._stretch_missing / (self._stretch_values or 1)
            is_optional = usual > _OPTIONAL
            least = _LEAST_WITH_GAPS if is_optional else _LEAST_BEFORE
            if self._values < least or share <= usual + _DRIFT:
                self._values += self._stretch_values
                self._missing += self._stretch_missing
                self._stretch_values, self._stretch_missing, self._start = 0, 0, None
                continue
            self._start = self._start or place(element)
            burst = max(min(_BURST_SHARE * self._values, _MOST_BURST), _LEAST_BURST)
            excess = self._stretch_missing - usual * self._stretch_values
            wholly = not usual and share >= _WHOLLY and self._stretch_values >= _LEAST_WHOLLY
            if wholly or (share >= max(usual + _JUMP, _WHOLLY * is_optional) and excess >= burst):
                detail = f"from {percent(usual)} to {percent(share)}"
                self.jump, self._said = replace(self._start, detail=detail), True
                return
