"""Consumers of a queue whose backlog is known: idle is not stuck, and waiting work is evidence."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from pipestats.diagnosis import lanes as figures
from pipestats.stats import InFlight, Lane, Snapshot, StageStats
from pipestats.stats.backlog import Backlog, Reading
from pipestats.stats.histogram import NANO

_EXPLAINED = 0.5  # An empty queue explains a wait if it was seen empty for this share of it.
UNSEEN = 0.1  # A figure may leave out this share of the time that it covers.


def readings(snapshot: Snapshot, tag: str | None) -> tuple[Reading, ...]:
    stage = snapshot.get(tag or "")
    return stage.section(Backlog).readings(snapshot.end) if stage else ()


def emptiest(snapshot: Snapshot, tag: str, pid: int = 0) -> tuple[Reading, ...]:
    """Consumers of one tag may each have a queue, so only the emptiest says if one must wait."""
    series = snapshot.get(tag, StageStats()).section(Backlog).current(snapshot.end, pid)
    return max(series, key=lambda found: waiting_since(found) or math.inf, default=())


def waiting_since(found: tuple[Reading, ...]) -> float | None:
    """When the queue was first seen not to be empty, if it has not been empty since."""
    held = list(itertools.takewhile(lambda reading: reading[1] > 0, reversed(found)))
    return held[-1][0] if held else None


def root_of(snapshot: Snapshot) -> str | None:
    """The end of the pipeline that has most work waiting, or else most elements."""
    amounts = {tag: found[-1][1] for tag in snapshot if (found := readings(snapshot, tag))}
    tag = max(amounts, key=lambda tag: (amounts[tag], snapshot[tag].elements), default=None)
    return _downstream(snapshot, tag)[-1] if tag else None


def queue_of(snapshot: Snapshot, root: str | None) -> list[str]:
    """The stages from one with a backlog to `root`, or none if no such stage feeds it."""
    paths = (_downstream(snapshot, tag) for tag in snapshot if readings(snapshot, tag))
    return min(
        (path[: path.index(root) + 1] for path in paths if root in path), key=len, default=[]
    )


def _downstream(snapshot: Snapshot, tag: str) -> list[str]:
    """The stage, the stream that reads it, the one that reads that, and so on."""
    path, feeds = [tag], sorted(snapshot.feeds)
    streams = {lane.tag for lane in snapshot.lanes if lane.kind in figures.STREAMS}
    while ends := [to for one, to in feeds if one == path[-1] and to in streams - set(path)]:
        path.append(ends[0])
    return path


def waits_for_work(snapshot: Snapshot, call: InFlight, limit: float) -> bool:
    """Whether the call is, or lies inside, a wait on a queue that has lately been empty."""
    around = [c.tag for c in snapshot.in_flight if c.owner == call.owner and c.tag == call.caller]
    for tag in (call.tag, *around):
        if found := emptiest(snapshot, tag, call.pid):
            since = waiting_since(found)
            return since is None or snapshot.end - since < limit
    return False


def was_empty(
    snapshot: Snapshot, tag: str, found: tuple[Reading, ...], wait_fraction: float
) -> bool:
    """Whether an empty queue explains the loop's wait for the stage."""
    end = snapshot.end
    if not any(call.tag == tag for call in snapshot.in_flight):
        # Work that has piled up since the last wait says nothing about the waits.
        end = max((lane.last for lane in snapshot[tag].lanes), default=end)
        found = tuple(one for one in found if one[0] <= end) or found[:1]
    ends = itertools.pairwise((*found, *((max(end, time), amount) for time, amount in found[-1:])))
    lengths = [(b[0] - a[0], min(a[1], b[1])) for a, b in ends]
    empty = sum(seconds for seconds, amount in lengths if not amount)
    whole = sum(seconds for seconds, _ in lengths)
    return empty >= _EXPLAINED * wait_fraction * whole if whole else not found[-1][1]


def handlers(snapshot: Snapshot, tag: str) -> dict[str, float]:
    """The self time of each stage that the consumers run on what they receive, in nanoseconds."""
    owners = {lane.owner for lane in snapshot[tag].lanes if lane.elements}
    lanes = [a for a in snapshot.lanes if a.owner in owners and a.tag != tag and a.elements]
    sources, inside = {tag}, set[str]()
    while more := {a.tag for a in lanes if a.caller in sources} - sources:
        sources, inside = sources | more, inside | more
    stages = figures.by_tag(
        a for a in lanes if a.tag not in inside and _ran_beside(a, snapshot, tag)
    )
    return {name: float(sum(lane.self_ns for lane in own)) for name, own in stages.items()}


def _ran_beside(lane: Lane, snapshot: Snapshot, tag: str) -> bool:
    return lane.last >= min(one.first for one in snapshot[tag].lanes if one.elements)


def handling(snapshot: Snapshot, tag: str) -> float:
    """The nanoseconds that the consumers have spent on what they received, in stages or not."""
    lanes = snapshot[tag].lanes
    # Tasks share a lane, whose gaps are only the time in which none of them waits.
    if own := sum(lane.task_gap_ns for lane in lanes):
        return own
    staged = sum(handlers(snapshot, tag).values()) if any(a.task for a in lanes) else 0.0
    return max(sum(lane.gap_ns for lane in lanes), staged)


def unread_seconds(snapshot: Snapshot, tag: str) -> float | None:
    """The time since the last read of an unfinished pass, if no consumer has a call under way."""
    loops = [lane for lane in snapshot[tag].lanes if lane.position]
    last, owners = max((a.last for a in snapshot[tag].lanes), default=0.0), {a.owner for a in loops}
    began = min((lane.first for lane in loops), default=0.0)
    calls = (c for c in snapshot.in_flight if not c.dead or c.started >= last)
    if not loops or any(c.tag == tag or (c.owner in owners and c.started >= began) for c in calls):
        return None
    return snapshot.end - last


def _around(snapshot: Snapshot, tag: str) -> set[str]:
    """The stream and the stages that read it. A call of one of them waits while the stream does."""
    found, lanes = {tag}, snapshot.lanes
    while more := {a.caller for a in lanes if a.tag in found and a.caller} - found:
        found |= more
    return found


def utilization(snapshot: Snapshot, tag: str) -> float:
    """The share of their time in which the consumers handle what they have received."""
    lanes, around = snapshot[tag].lanes, _around(snapshot, tag)
    calls = [call for call in snapshot.in_flight if not call.dead]
    waited = sum(lane.busy_ns for lane in lanes) + _ns(snapshot, (c for c in calls if c.tag == tag))
    # A handler's call that has not returned is in no counter. One around the loop is older.
    began = {lane.owner: lane.first for lane in lanes if lane.elements}
    later = [c for c in calls if c.started >= began.get(c.owner, math.inf) and c.tag not in around]
    inner = {tag, *(c.tag for c in later)}
    busy = handling(snapshot, tag) + _ns(snapshot, (c for c in later if c.caller not in inner))
    return busy / (busy + waited) if busy else 0.0


def recent_utilization(snapshot: Snapshot, tag: str, start: float) -> tuple[float, float] | None:
    """The same from `start`, or from where the timelines begin, and the seconds that it covers."""
    lanes = [lane for lane in snapshot[tag].lanes if lane.elements]
    tasks, names = any(lane.task for lane in lanes), handlers(snapshot, tag)
    owners, own = {lane.owner for lane in lanes}, names.keys() - _around(snapshot, tag)
    steps = [a for a in snapshot.lanes if a.owner in owners and a.tag in own]
    steps = [lane for lane in steps if tasks and lane.caller not in own]
    # A wait that gave no element is in no timeline, and would pass for work.
    ended = any(a.closing_ns or (a.passes > 1 and not a.task) for a in lanes)
    # Of a task's work, only what it does in stages is in a timeline.
    partly = tasks and sum(a.busy_ns for a in steps) <= (1 - UNSEEN) * handling(snapshot, tag)
    if ended or snapshot[tag].errors or partly:
        return None
    start = max(start, snapshot.start, figures.whole_from(lanes + steps))
    # A consumer that has long been in no stage may be at work, or may have left its loop.
    seen = {call.owner for call in snapshot.in_flight if call.tag in (tag, *names)}
    unseen = [snapshot.end - lane.last for lane in lanes if lane.owner not in seen]
    if max(unseen, default=0.0) > UNSEEN * (snapshot.end - start):
        return None

    def seconds(times: Iterable[figures.Intervals]) -> float:
        return sum(figures.length(one.clip(start)) for one in times)

    waited = seconds(lane.timeline for lane in lanes)
    gaps = (lane.timeline.ravel()[1:-1].reshape(-1, 2) for lane in lanes)
    busy = seconds((lane.timeline for lane in steps) if tasks else gaps)
    for call in snapshot.in_flight:
        age = 0.0 if call.dead else min(call.seconds, snapshot.end - start)
        waited += age * (call.tag == tag)
        busy += age * (call.owner in owners and call.tag in own and call.caller not in own)
    return (busy / (busy + waited), snapshot.end - start) if busy + waited > 0 else None


def _ns(snapshot: Snapshot, calls: Iterable[InFlight]) -> float:
    return sum(min(call.seconds, snapshot.seconds) for call in calls) * NANO
