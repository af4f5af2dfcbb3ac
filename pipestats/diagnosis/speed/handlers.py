"""The stage that a queue's consumers spend their time on: in their own thread, or in a pool."""

from __future__ import annotations

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis import services
from pipestats.stats import Lane, Snapshot
from pipestats.stats.text import percent, quoted

_MOSTLY = 0.5  # A handler is named if it has this share of the time.
_NEARLY_ALL = 0.95  # A larger share counts as the whole.
_LEAST_READS = 16  # Fewer may follow a pool's calls by chance.
_MOST_READS = 75  # This percentage of the reads must each follow the end of a call closely,
_CLOSELY = 0.2  # which is within this share of the mean time between reads, and between ends.
_WAKING_SECONDS = 1e-3  # A thread that was waiting goes on within this time.


def handler_of(snapshot: Snapshot, tag: str, is_behind: bool) -> tuple[str | None, list[str]]:
    """The stage that most of the consumers' time goes into, if there is one, and the advice."""
    times = services.handlers(snapshot, tag)
    staged = sum(times.values())
    whole = max(services.handling(snapshot, tag), staged) or 1
    handler = max(times, key=times.__getitem__, default=None)
    if handler and (share := times[handler] / whole) >= _MOSTLY:
        part = "The" if share > _NEARLY_ALL else f"{percent(share)} of the"
        cure = ": make it quicker, or add consumers" if is_behind else ""
        return handler, [f"{part} handling is in {quoted(handler)}{cure}."]
    if is_behind and staged < _MOSTLY * whole and (handler := _in_pool(snapshot, tag)):
        return handler, [f"The loop waits for {quoted(handler)}, which runs in a pool."]
    if not times and not _elsewhere(snapshot, tag):
        return None, ["To see where their time goes, make stages of the handlers with stage()."]
    rest = f"{percent(1 - staged / whole)} of the handling is in no stage: wrap it with span()."
    return None, [rest] if staged < _MOSTLY * whole else []


def _elsewhere(snapshot: Snapshot, tag: str) -> list[Lane]:
    """The lanes of the threads and processes that read no stream, and feed no stage."""
    lanes = [lane for lane in snapshot.lanes if lane.elements]
    loops = {a.owner for a in lanes if a.consumer or (a.kind in figures.STREAMS and not a.caller)}
    loops |= {lane.owner for lane in snapshot[tag].lanes}
    return [lane for lane in lanes if lane.owner not in loops]


def _in_pool(snapshot: Snapshot, tag: str) -> str | None:
    """The stage that fills most of the time of a pool, if the loop waits for that pool."""
    reads, others = [a for a in snapshot[tag].lanes if a.elements], _elsewhere(snapshot, tag)
    for calls in figures.by_tag(lane for lane in others if lane.caller is None).values():
        owners = {lane.owner for lane in calls}
        pool = [lane for lane in others if lane.owner in owners]
        start = max(figures.whole_from(reads + pool), min(lane.first for lane in calls))
        if _follow(reads, calls, start):
            times = {name: _own(own, start) for name, own in figures.by_tag(pool).items()}
            handler = max(times, key=times.__getitem__)
            seconds = max(lane.last for lane in pool) - start
            # Calls that fill the time without overlapping are one at a time, on whichever thread.
            busy, every = figures.at_work(pool).clip(start), sum(times.values())
            is_serial = figures.length(busy) >= _NEARLY_ALL * max(seconds, every)
            if times[handler] >= _MOSTLY * (1 if is_serial else len(owners)) * seconds:
                return handler
    return None


def _own(lanes: list[Lane], start: float) -> float:
    """Their seconds since `start`, less those of the stages inside them."""
    return sum(figures.length(a.timeline.clip(start)) * a.self_ns / (a.busy_ns or 1) for a in lanes)


def _follow(reads: list[Lane], calls: list[Lane], start: float) -> bool:
    """Whether the reads begin as calls end, and more steadily so than at a pace of their own."""
    starts, ends = np.sort(figures.timeline(reads)[:, 0]), figures.timeline(calls)[:, 1]
    ends = ends[ends >= start]
    if len(ends) < _LEAST_READS or len(starts := starts[starts >= ends[0]]) < _LEAST_READS:
        return False
    delays, steps = starts - ends[ends.searchsorted(starts, "right") - 1], np.diff(starts)
    # Some call has always just ended, if they are many more than the reads.
    spacing = min(steps.mean(), np.diff(ends).mean())
    is_close = np.percentile(delays, _MOST_READS) <= min(_CLOSELY * spacing, _WAKING_SECONDS)
    return bool(is_close and _spread(delays) <= _spread(steps))


def _spread(values: figures.Intervals) -> float:
    return float(np.median(np.abs(values - np.median(values))))
