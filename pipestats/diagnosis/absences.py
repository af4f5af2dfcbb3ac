"""Consumers that hang outside any stage or have died, and so leave the work waiting."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis import services
from pipestats.stats import InFlight, Lane, Snapshot, StageStats
from pipestats.stats.absences import Absences, Absent
from pipestats.stats.histogram import NANO
from pipestats.stats.text import duration, printable, quoted

_SAME_SECONDS = 1e-3  # Each process turns the clock into a date with a rounding of its own.


@dataclass(frozen=True)
class Absence(InFlight):
    """The time since a consumer last did anything. It is judged like a call."""

    waited: float = 0.0  # For this many of its seconds, work is known to have waited.
    turns: tuple[float, float] | None = None  # the usual and the longest of the earlier ones
    error: str | None = None


def absences(snapshot: Snapshot) -> Iterator[Absence]:
    """The longest comes first."""
    for one in sorted((one for _, one in _records(snapshot)), key=lambda one: one.since):
        lanes = snapshot.get(one.tag, StageStats()).lanes
        own = [a for a in lanes if (a.worker, a.owner.thread) == (one.worker, one.thread)]
        if own and (_was_last(snapshot, one) if one.error else _is_away(one, own)):
            age = max(snapshot.end - one.since, 0.0)
            yield Absence(
                *(one.tag, one.worker, own[0].owner, one.index, one.since, age),
                stack=one.stack,
                waited=one.waited,
                turns=_turns(lanes, one.longest),
                error=one.error,
            )


def _records(snapshot: Snapshot) -> Iterator[tuple[str, Absent]]:
    for tag, stage in snapshot.items():
        if Absences.name in stage.sections:
            yield from ((tag, one) for one in stage.section(Absences).current(snapshot.end))


def _is_away(one: Absent, lanes: list[Lane]) -> bool:
    """The counters are newer than the look. Tasks share a lane, so it can't tell which moved."""
    return any(a.position and (a.task or a.last <= one.since + _SAME_SECONDS) for a in lanes)


def _was_last(snapshot: Snapshot, one: Absent) -> bool:
    """Whether nobody has read the stream since."""
    lanes = snapshot.get(one.tag, StageStats()).lanes
    is_read = any(call.tag == one.tag and not call.dead for call in snapshot.in_flight)
    return not is_read and all(lane.last <= one.since + _SAME_SECONDS for lane in lanes)


def _turns(lanes: tuple[Lane, ...], longest: float) -> tuple[float, float] | None:
    """A task's turns are in no timeline, so their mean stands in for the median."""
    if seconds := sum(lane.task_gap_ns for lane in lanes) / NANO:
        return seconds / max(figures.elements(lanes), 1), longest
    gaps = np.concatenate([np.empty(0), *(figures.gaps(a) for a in lanes if not a.task)])
    return (float(np.median(gaps)), max(float(gaps.max()), longest)) if len(gaps) else None


def deaths(snapshot: Snapshot) -> Iterator[str]:
    """A sentence for each queue's latest death, if no consumer is left or work waits."""
    for tag, one in {tag: one for tag, one in _records(snapshot) if one.error}.items():
        if _was_last(snapshot, one) or services.waiting_since(services.readings(snapshot, tag)):
            age = max(snapshot.end - one.since, 0.0)
            yield f"T{death(one.tag, one.worker, str(one.error), one.index, age)[1:]}."


def death(tag: str, worker: str, error: str, index: int | None, seconds: float) -> str:
    element = "" if index is None else f", on element {index}"
    return (
        f"the loop over {quoted(tag)} died {duration(seconds)} ago of "
        f"{printable(error)}{element} ({printable(worker)})"
    )
