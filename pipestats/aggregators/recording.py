"""Writes a Measurement into a lane of the store."""

from __future__ import annotations

from dataclasses import fields, replace
from operator import attrgetter
from typing import NamedTuple

from pipestats.clock import EPOCH, now
from pipestats.stats import Finding, Kind, Measurement
from pipestats.stats.counters import COUNTERS
from pipestats.stats.sections import Findings
from pipestats.store import SIZE_OFF, UNSIZED, LaneWriter, Where

# Each field of a Measurement adds to the counter of its name. The ring holds `rows` and `unsized`.
_COUNTED = [f.name for f in fields(Measurement) if f.name in COUNTERS.keys() - {"rows", "unsized"}]
_counts = attrgetter(*_COUNTED)


class Delivery(NamedTuple):
    """The place and time of a call, kept while its Measurement is with a user's `record`."""

    tag: str
    kind: Kind
    where: Where
    timing: tuple[float, float, float, int] | None  # `write` takes these. An error has none.


def write(
    lane: LaneWriter, m: Measurement, start: float, end: float, inner: float, flags: int
) -> None:
    if m.finding or any(_counts(m)):
        write_counts(lane, m)
    size = m.size_bytes
    if size is None:
        size = UNSIZED if m.unsized else SIZE_OFF
    lane.record(start, end, inner, flags, size, m.rows, m.group)


def write_counts(lane: LaneWriter, m: Measurement) -> None:
    if m.finding:  # It comes first, so that whoever sees the counts can also see where.
        write_finding(lane, m.finding)
    for name, count in zip(_COUNTED, _counts(m), strict=True):
        if count:
            lane.count(name, count)


def write_finding(lane: LaneWriter, finding: Finding) -> None:
    kept = replace(finding, tag=lane.handle.name, time=finding.time or now() + EPOCH)
    lane.handle.add(Findings((kept,)))
