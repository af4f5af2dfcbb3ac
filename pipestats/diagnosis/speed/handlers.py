"""The stage that a queue's consumers spend their time on: in their own thread, or in a pool."""

from __future__ import annotations

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis import services
from pipestats.stats import Lane, Snapshot
from pipestats.stats.text import percent, quoted

_MOSTLY = 0.5  # A handler is named if it has this share of the time.
_NEARLY_ALL = 0.95  # A larger share goes without saying.
_LEAST_READS = 16  # Fewer may follow a pool's calls by chance.
_MOST_READS = 75  # This percentage of the reads must each follow the end of a call closely,
_CLOSELY = 0.2  # which is within this share of the mean time between reads.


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
    if is_behind and staged < _MOSTLY * whole and (handler := _in_pool(snapshot, tag, whole)):
        return handler, [f"The loop waits for {quoted(handler)}, which runs in a pool."]
    if not times:
        return None, ["To see where their time goes, make stages of the handlers with stage()."]
    rest = f"{percent(1 - staged / whole)} of the handling is in no stage: wrap it with span()."
    return None, [rest] if staged < _MOSTLY * whole else []


def _in_pool(snapshot: Snapshot, tag: str, handling: float) -> str | None:
    """A stage on other threads or processes whose calls the loop waits for, as for a free slot."""
    reads = [lane for lane in snapshot[tag].lanes if lane.elements]
    owners = {lane.owner for lane in reads}
    others = [a for a in snapshot.lanes if a.owner not in owners and a.elements and not a.consumer]
    for calls in figures.by_tag(a for a in others if a.caller is None).values():
        # With less time than that, its calls may only be ending while the loop hands over the next.
        is_long = sum(lane.busy_ns for lane in calls) >= _MOSTLY * handling
        if is_long and calls[0].kind not in figures.STREAMS and _follow(reads, calls):
            inside = [lane for lane in others if lane.caller == calls[0].tag]
            times = {t: sum(a.self_ns for a in own) for t, own in figures.by_tag(inside).items()}
            times[calls[0].tag] = sum(lane.self_ns for lane in calls)
            return max(times, key=times.__getitem__)
    return None


def _follow(reads: list[Lane], calls: list[Lane]) -> bool:
    """Whether the reads begin as calls end, and more steadily so than at a pace of their own."""
    starts, ends = np.sort(figures.timeline(reads)[:, 0]), figures.timeline(calls)[:, 1]
    since = max(figures.whole_from(reads + calls), ends[0] if len(ends) else np.inf)
    if len(starts := starts[starts >= since]) < _LEAST_READS:
        return False
    delays, steps = starts - ends[ends.searchsorted(starts, "right") - 1], np.diff(starts)
    is_close = np.percentile(delays, _MOST_READS) <= _CLOSELY * steps.mean()
    return bool(is_close and _spread(delays) <= _spread(steps))


def _spread(values: figures.Intervals) -> float:
    return float(np.median(np.abs(values - np.median(values))))
