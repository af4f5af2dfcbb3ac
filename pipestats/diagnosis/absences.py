"""Consumers that hang outside any stage, and so don't come back for the work that waits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis import services
from pipestats.stats import InFlight, Snapshot
from pipestats.stats.backlog import Consumer, Consumers


@dataclass(frozen=True)
class Absence(InFlight):
    """The time since a queue's consumers last did anything. It is judged like a call.

    They may as well have left their loop. It has a `stack` only if that has shown otherwise.
    """

    reader: Consumer | None = None
    waited: float = 0.0  # For this many of its seconds, work is known to have waited.
    gaps: tuple[float, float] | None = None  # the median and the longest of the earlier ones


def absences(snapshot: Snapshot) -> Iterator[Absence]:
    for tag, stage in snapshot.items():
        if Consumers.name in stage.sections and (found := _absence(snapshot, tag)):
            yield found


def _absence(snapshot: Snapshot, tag: str) -> Absence | None:
    readers = {one.worker: one for one in snapshot[tag].section(Consumers).items}
    loops = [lane for lane in snapshot[tag].lanes if lane.position and lane.worker in readers]
    if not loops or services.unread_seconds(snapshot, tag) is None:
        return None
    lane, owners = max(loops, key=lambda lane: lane.last), {lane.owner for lane in loops}
    since = max(one.last for one in snapshot.lanes if one.owner in owners or one.tag == tag)
    found = services.readings(snapshot, tag)
    began = max(services.waiting_since(found) or math.inf, since)
    # The longest time between two readings is left out, since the program may have been suspended.
    steps = np.diff([time for time, _ in found if time >= began])
    gaps = np.concatenate([figures.gaps(one) for one in loops])
    stacks = (t.stack for t in snapshot.turns if (t.tag, t.owner) == (tag, lane.owner))
    reader = readers[lane.worker]
    return Absence(
        *(tag, lane.worker, lane.owner, lane.position - 1, since, snapshot.end - since),
        pid=0 if lane.owner.host else reader.pid,
        thread=reader.thread,
        stack=next(stacks, None),
        reader=reader,
        waited=float(steps.sum() - steps.max(initial=0.0)),
        gaps=(float(np.median(gaps)), float(gaps.max())) if len(gaps) else None,
    )
