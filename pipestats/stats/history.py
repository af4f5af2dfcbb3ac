"""The whole run in bounded space: figures by time and by epoch, and the monitors' events."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from pipestats.stats.sections import Section

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import Self

    Floats = NDArray[np.float64]

MOST_BINS = 128
_FINEST, _FARTHEST = 1 / 16, 1e12  # A bin's width and its place lie between these.
_KEPT_EVENTS = 64


@dataclass(frozen=True)
class Bins:
    """Sums in bins of equal width. Where there would be too many, neighbours are joined."""

    COLUMNS: ClassVar[tuple[str, ...]]

    start: float = 0.0
    width: float = _FINEST
    sums: bytes = field(default=b"", repr=False)  # float64, a row for each bin

    def __post_init__(self) -> None:
        fits = _FINEST <= self.width < _FARTHEST and 0 <= self.start < _FARTHEST
        if not fits or len(self.sums) % (8 * len(self.COLUMNS)):
            raise ValueError("a history has impossible bins")

    @property
    def table(self) -> Floats:
        return np.frombuffer(self.sums).reshape(-1, len(self.COLUMNS))

    @property
    def end(self) -> float:
        return self.start + self.width * (len(self.sums) // (8 * len(self.COLUMNS)))

    @property
    def edges(self) -> Floats:
        return self.start + self.width * np.arange(len(self.table) + 1.0)

    def column(self, name: str) -> Floats:
        return self.table[:, self.COLUMNS.index(name)]

    def between(self, name: str, start: float, end: float) -> float:
        """A column's sum over a stretch. A bin that lies partly inside counts in proportion."""
        if not self.sums:
            return 0.0
        running = np.concatenate(((0.0,), self.column(name).cumsum()))
        before, after = np.interp((start, end), self.edges, running).tolist()
        return float(after - before)

    def plus(self, places: Floats, columns: Floats, most: int) -> Self:
        """With more records. `places` ascend, and each column has a value for each place."""
        start = self.start if self.sums else float(places[0])
        span = float(places[-1]) - start
        width = _widened(self.width, span, most)
        old = self._coarse(width, 0.0)
        first = int(max(min(float(places[0]) - start, span), 0.0) / width)
        table = np.zeros((max(len(old), int(span / width) + 1, 1), len(self.COLUMNS)))
        table[: len(old)] = old
        cuts = places.searchsorted(start + width * np.arange(first, len(table)))
        cuts[0] = 0
        filled = np.flatnonzero(cuts < np.append(cuts[1:], len(places)))
        table[first + filled] += np.add.reduceat(columns, cuts[filled], axis=1).T
        return type(self)(start, width, table.tobytes())

    def plus_one(self, first: float, last: float, sums: Sequence[float]) -> Self | None:
        """With the sums of records that all fall into the latest bin, or else None."""
        if not self.sums or not self.end - self.width <= first <= last < self.end:
            return None
        kept = self.sums[: -8 * len(sums)]
        return type(self)(self.start, self.width, kept + (self.table[-1] + sums).tobytes())

    def _coarse(self, width: float, offset: float) -> Floats:
        """The table in wider bins, the first of which begins `offset` before this one's."""
        table, joined = self.table, max(round(width / self.width), 1)
        if joined == 1 or not len(table):
            return table
        cuts = np.arange(-min(round(offset / self.width), joined - 1), len(table), joined)
        return np.add.reduceat(table, np.maximum(cuts, 0))

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        parts = [part for part in parts if part.sums]
        if len(parts) < 2:
            return parts[0] if parts else cls()
        start = min(part.start for part in parts)
        span = max(part.end - part.width / 2 for part in parts) - start
        width = _widened(max(part.width for part in parts), span, MOST_BINS)
        table, used = np.zeros((int(span / width) + 2, len(cls.COLUMNS))), 0
        for part in parts:
            offset = round((part.start - start) / part.width) * part.width
            at, rows = int(offset / width), part._coarse(width, offset % width)
            rows = rows[: len(table) - at]
            table[at : at + len(rows)] += rows
            used = max(used, at + len(rows))
        return cls(start, width, table[:used].tobytes())

    def since(self, earlier: Self) -> Self:
        """The bins that were begun after the earlier one's last."""
        skipped = max(math.ceil((earlier.end - self.start) / self.width), 0)
        start, sums = self.start + skipped * self.width, self.table[skipped:].tobytes()
        return replace(self, start=start, sums=sums) if sums else type(self)()


def _widened(width: float, span: float, most: int) -> float:
    while span >= most * width:
        width *= 2
    return width


class History(Bins, Section, name="history"):
    """A stage's elements by when they were ready, in seconds since the epoch.

    `wait` is their time with upstream, `own` without it, and `gap` the consumer's time before
    them. The start-up of a pass and the time between passes are in none of these.
    """

    COLUMNS = ("elements", "rows", "sized", "bytes", "wait", "own", "gap")


class Epochs(Bins, Section, name="epochs"):
    """The passes of a stream that a loop reads, by their number. `began` adds up their starts."""

    COLUMNS = ("passes", "began", "elements", "startup", "wait", "gap")


class Starvation(Bins, Section, name="starvation"):
    """When the threads whose outermost stage this is waited for a core, in stages or not."""

    COLUMNS = ("seconds",)

    @classmethod
    def over(cls, start: float, end: float, seconds: float) -> Starvation:
        """So many seconds, spread evenly over a stretch."""
        places = np.linspace(start, end, MOST_BINS)
        return cls().plus(places, np.full((1, MOST_BINS), seconds / MOST_BINS), MOST_BINS)


class Event(NamedTuple):
    time: float
    monitor: str
    name: str
    times: int = 1  # It stands for this many, of which it is the first.


@dataclass(frozen=True)
class Events(Section, name="events"):
    """What monitors did, oldest first. Where there are too many, the closest ones are joined."""

    items: tuple[Event, ...] = ()

    @classmethod
    def merged(cls, parts: Sequence[Events]) -> Events:
        items = sorted(event for part in parts for event in part.items)
        while len(items) > _KEPT_EVENTS:
            latest: dict[tuple[str, str], int] = {}
            pairs = []
            for place, event in enumerate(items):
                if (before := latest.get(event[1:3])) is not None:
                    pairs.append((event.time - items[before].time, before, place))
                latest[event[1:3]] = place
            if not pairs:
                break
            _, before, place = min(pairs)
            times = items[before].times + items.pop(place).times
            items[before] = items[before]._replace(times=times)
        return cls(tuple(items))

    def since(self, earlier: Events) -> Events:
        last = earlier.items[-1].time if earlier.items else -1.0
        return Events(tuple(event for event in self.items if event.time > last))
