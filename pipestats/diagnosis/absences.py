"""Consumers that hang outside any stage or have died, and so leave the work waiting."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.stats import InFlight, Lane, Snapshot, StageStats
from pipestats.stats.absences import Absences, Absent
from pipestats.stats.backlog import Backlog
from pipestats.stats.histogram import NANO
from pipestats.stats.text import duration, printable, quoted

_SAME_SECONDS = 1e-3  # Each process turns the clock into a date with a rounding of its own.
_LEAST_TURNS = 3  # Fewer don't show how long a turn usually takes.
# A stack's line in a function of Python's own queues, locks and pools, up to the function's name.
IN_LIBRARY = r'[/\\](?:queues?|threading|multiprocessing.\w+|futures.\w+)\.py", line \d+, in '
_WAITS_FOR_OTHERS = re.compile(IN_LIBRARY + r"(?:wait|join|get|recv)\b")


@dataclass(frozen=True)
class Absence(InFlight):
    """The time since a consumer last did anything. It is judged like a call."""

    waited: float = 0.0  # For this many of its seconds, work is known to have waited.
    turns: tuple[float, float] | None = None  # the usual and the longest of the earlier ones
    error: str | None = None

    def __str__(self) -> str:
        who, age = printable(self.worker), duration(self.seconds)
        if not self.error:
            return (
                f"loop over {quoted(self.tag)} has been at element {self.index} for {age} ({who})"
            )
        element = "" if self.index is None else f", on element {self.index}"
        return (
            f"loop over {quoted(self.tag)} died {age} ago of "
            f"{printable(self.error)}{element} ({who})"
        )


def absences(snapshot: Snapshot) -> Iterator[Absence]:
    """Those that may be stalls, the longest first."""
    for tag, one, own in sorted(_records(snapshot), key=lambda entry: entry[1].since):
        found, lanes = _absence(snapshot, one, own), snapshot[one.tag].lanes
        if not one.error and _is_away(one, own):
            waited = min(one.waited, _unaided(snapshot, tag, one, own))
            yield replace(found, waited=waited, turns=_turns(lanes, one.longest))
        elif one.error and _has_own_queue(snapshot, tag, one):
            yield found
        elif one.error and _was_last(snapshot, one):
            # Another consumer may only be busy with one long message.
            elsewhere = any(a.position and a.owner[:3] != found.owner[:3] for a in lanes)
            yield replace(found, turns=_turns(lanes, 0)) if one.has_peers or elsewhere else found


def deaths(snapshot: Snapshot) -> Iterator[str]:
    """A sentence for each queue's latest death, if no consumer is left or work waits."""
    latest = {tag: (one, own) for tag, one, own in _records(snapshot) if one.error}
    for one, own in latest.values():
        if one.amount or _was_last(snapshot, one):
            yield f"The {_absence(snapshot, one, own)}."


def has_died(snapshot: Snapshot, tag: str) -> bool:
    """Whether the stream's last read was by a consumer that has died since."""
    return any(
        a.error and a.tag == tag and _was_last(snapshot, a) for _, a, _ in _records(snapshot)
    )


def _records(snapshot: Snapshot) -> Iterator[tuple[str, Absent, list[Lane]]]:
    """Each with the tag that has the backlog, and with its own lanes of the stream."""
    for tag, stage in snapshot.items():
        if Absences.name in stage.sections:
            for one in stage.section(Absences).current(snapshot.end):
                lanes, who = snapshot.get(one.tag, StageStats()).lanes, (one.worker, one.thread)
                if own := [a for a in lanes if (a.worker, a.owner.thread) == who]:
                    yield tag, one, own


def _absence(snapshot: Snapshot, one: Absent, own: list[Lane]) -> Absence:
    place = one.tag, one.worker, own[0].owner, one.index
    age = max(snapshot.end - one.since, 0.0)
    return Absence(*place, one.since, age, stack=one.stack, waited=one.waited, error=one.error)


def _is_away(one: Absent, own: list[Lane]) -> bool:
    """The counters are newer than the look. Tasks share a lane, so it can't tell which moved."""
    return any(a.position and (a.task or a.last <= one.since + _SAME_SECONDS) for a in own)


def _unaided(snapshot: Snapshot, tag: str, one: Absent, own: list[Lane]) -> float:
    """The seconds since any stage moved that may be working for it. Lanes can't tell for whom."""
    if not (any(lane.task for lane in own) or _WAITS_FOR_OTHERS.search(one.stack)):
        return math.inf
    queues = {name for name, stage in snapshot.items() if Backlog.name in stage.sections}
    streams = queues | {tag, one.tag}
    lanes = [lane for lane in snapshot.lanes if lane.owner.origin == own[0].owner.origin]
    while more := {a.tag for a in lanes if (a.caller or a.consumer) in streams} - streams:
        streams |= more
    others = {lane.tag for lane in lanes} - streams
    moments = [lane.last for lane in lanes if lane.tag in others]
    moments += [call.started for call in snapshot.in_flight if call.tag in others]
    return snapshot.end - max(moments, default=-math.inf)


def _was_last(snapshot: Snapshot, one: Absent) -> bool:
    """Whether nobody has read the stream since."""
    is_read = any(call.tag == one.tag and not call.dead for call in snapshot.in_flight)
    lanes = snapshot[one.tag].lanes
    return not is_read and all(lane.last <= one.since + _SAME_SECONDS for lane in lanes)


def _has_own_queue(snapshot: Snapshot, tag: str, one: Absent) -> bool:
    """Consumers that share its queue would read about the same amount."""
    series = snapshot[tag].section(Backlog).current(snapshot.end)
    return any(2 * readings[-1][1] < (one.amount or 0.0) for readings in series)


def _turns(lanes: tuple[Lane, ...], longest: float) -> tuple[float, float] | None:
    """A task's turns are in no timeline, so their mean stands in for the median."""
    if (elements := figures.elements(lanes)) <= _LEAST_TURNS:
        return None
    if seconds := sum(lane.task_gap_ns for lane in lanes) / NANO:
        return seconds / elements, longest
    gaps = np.concatenate([np.empty(0), *(figures.gaps(a) for a in lanes if not a.task)])
    return (float(np.median(gaps)), max(float(gaps.max()), longest)) if len(gaps) else None
