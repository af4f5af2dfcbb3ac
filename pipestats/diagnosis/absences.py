"""Consumers that have not come back for work: they hang outside any stage, or have died."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis import services
from pipestats.stats import InFlight, Lane, Snapshot
from pipestats.stats.backlog import Backlog
from pipestats.stats.incidents import Incidents

_UNWINDING_SECONDS = 0.5  # An exception takes no longer to leave a loop and free its wrapper.


@dataclass(frozen=True)
class Absence(InFlight):
    """The time since a queue's consumers last did anything. It is judged like a call."""

    waited: float = 0.0  # For this many of its seconds, a consumer is known to have been missed.
    gaps: tuple[float, float] | None = None  # the median and the longest of the earlier ones
    is_piling_up: bool = False
    raised: str | None = None  # the handler whose exception was the last thing to happen
    task: bool = False


def absences(snapshot: Snapshot) -> Iterator[Absence]:
    for tag, stage in snapshot.items():
        if Backlog.name in stage.sections and (found := _absence(snapshot, tag)):
            yield found


def _absence(snapshot: Snapshot, tag: str) -> Absence | None:
    path = services.downstream(snapshot, tag)
    loops = [lane for lane in snapshot[path[-1]].lanes if lane.position]  # The others have ended.
    if not loops:
        return None
    lane, owners = max(loops, key=lambda lane: lane.last), {lane.owner for lane in loops}
    if any(
        (call.tag in path and not call.dead) or (call.owner in owners and call.started >= lane.last)
        for call in snapshot.in_flight
    ):
        return None
    since = max(one.last for one in snapshot.lanes if one.owner in owners or one.tag in path)
    found, raised = services.readings(snapshot, tag), _raised(snapshot, lane, path, since)
    # The readings end with the wrapper, so a loop that was left by `break` has no work waiting.
    began = max(services.waiting_since(found) or math.inf, since)
    # The longest time between two readings is left out, since the program may have been suspended.
    steps = np.diff([time for time, _ in found if time >= began])
    waited = float(steps.sum() - steps.max(initial=0.0))
    series = snapshot[tag].section(Backlog).by_process.values()
    if raised and all(one[-1][0] <= raised[1] + _UNWINDING_SECONDS for one in series if one):
        waited = snapshot.end - raised[1]  # The exception has ended the loop.
    before = [amount for time, amount in found if time <= since][-1:]
    gaps = np.concatenate([figures.gaps(one) for one in loops])
    seconds, index = snapshot.end - since, None if lane.task else lane.position - 1
    stacks = (t.stack for t in snapshot.turns if (t.tag, t.owner) == (tag, lane.owner))
    return Absence(
        *(tag, lane.worker, lane.owner, index, since, seconds),
        stack=next(stacks, None),
        waited=waited,
        gaps=(float(np.median(gaps)), float(gaps.max())) if len(gaps) else None,
        is_piling_up=bool(found) and found[-1][1] > (before or [found[0][1]])[0],
        raised=raised[0] if raised else None,
        task=lane.task,
    )


def _raised(
    snapshot: Snapshot, lane: Lane, path: list[str], since: float
) -> tuple[str, float] | None:
    """The handler that raised last of all, and when.

    A stream's own exception doesn't count, since `queue.Empty` may be how its loop ends.
    """
    for tag, stage in snapshot.items():
        for incident in () if tag in path else stage.section(Incidents).of("error"):
            if (last := incident.sightings[-1]).worker == lane.worker and last.time >= since:
                return tag, last.time
    return None
