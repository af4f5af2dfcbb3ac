"""Figures that are derived from one or several lanes. Times are in nanoseconds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from pipestats.stats import Kind, Lane
from pipestats.stats.histogram import NANO
from pipestats.stats.worker import STREAMS as STREAMS

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Intervals = NDArray[np.float64]

_TYPICAL_SAMPLES = 3  # Sampled calls that are this many times shorter than the mean are untypical.
_MOSTLY_SAMPLED = 0.5  # Samples that cover this share of the time are typical in any case.
_QUEUES = Kind.LOADER, Kind.PREFETCH

T = TypeVar("T")
K = TypeVar("K")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_tag(lanes: Iterable[Lane]) -> dict[str, list[Lane]]:
    return grouped(lanes, lambda lane: lane.tag)


def by_owner(lanes: Iterable[Lane]) -> Iterable[list[Lane]]:
    return grouped(lanes, lambda lane: lane.owner).values()


def elements(lanes: Iterable[Lane]) -> int:
    return sum(lane.elements for lane in lanes)


def passes(lanes: Iterable[Lane]) -> int:
    return sum(lane.passes for lane in lanes)


def recounted(lane: Lane, **counts: int) -> Lane:
    return replace(lane, counts=lane.counts | counts)


def steady_busy(lane: Lane) -> int:
    """Time in the stage, without what each pass pays at its start and its end."""
    return max(lane.covered_ns - lane.startup_ns - lane.closing_ns, 0)


def own(lane: Lane, less: int = 0) -> float:
    """Self time, with overlapping calls counted once."""
    single = min(lane.covered_ns / busy, 1.0) if (busy := lane.busy_ns) else 0.0
    return max(lane.self_ns - less, 0) * single


def steady_self(lane: Lane) -> float:
    """Self time without start-up and a queue's shutdown."""
    shutdown = lane.closing_ns if lane.kind in _QUEUES else 0
    return own(lane, lane.startup_self_ns + shutdown)


def active(outermost: Sequence[Lane]) -> int:
    """How long a thread's passes took, in its stages and between their elements."""
    return max(lane.covered_ns + lane.gap_ns for lane in outermost)


def self_per_element(lanes: Sequence[Lane]) -> float | None:
    """In seconds, and without start-up if any element came after it."""
    time, count = sum(lane.self_ns for lane in lanes), elements(lanes)
    if (steady := count - sum(lane.startup_elements for lane in lanes)) > 0:
        time, count = max(time - sum(lane.startup_self_ns for lane in lanes), 0), steady
    return time / count / NANO if count else None


def cpu_share(lanes: Sequence[Lane]) -> float | None:
    """The part of self time spent on the CPU, or None if the samples aren't typical."""
    sampled, samples = sum(a.sampled_ns for a in lanes), sum(a.samples for a in lanes)
    time = sum(map(steady_self, lanes))
    if not sampled or not samples:
        return None
    # A stage that is brief but for rare long waits is sampled seldom, and mostly when brief.
    mean = time / max(elements(lanes), 1)
    if sampled < time * _MOSTLY_SAMPLED and sampled / samples < mean / _TYPICAL_SAMPLES:
        return None
    return min(sum(lane.cpu_ns for lane in lanes) / sampled, 1.0)


def waiting_share(lanes: Sequence[Lane]) -> float:
    return 1 - (cpu_share(lanes) or 0)


def where(lanes: Sequence[Lane]) -> str:
    """Such as "main", "worker 0" or "2 workers"."""
    workers = {lane.owner: lane.worker for lane in lanes}
    names = set(workers.values())
    if len(names) <= 1:
        return next(iter(names), "")
    return f"{len(workers)} {'threads' if len(processes(lanes)) == 1 else 'workers'}"


def processes(lanes: Iterable[Lane]) -> set[str]:
    return {lane.owner.process for lane in lanes}


def threads(lanes: Sequence[Lane]) -> float:
    """How many threads of one process run these lanes, on average."""
    return len({lane.owner for lane in lanes}) / len(processes(lanes))


def at_once(lanes: Iterable[Lane]) -> int:
    """The most threads that were under way together. A script's programs may run in turn."""
    spans = [(min(map(_began, own)), max(a.last for a in own)) for own in by_owner(lanes)]
    starts, ends = np.sort(np.reshape(spans, (-1, 2)), axis=0).T
    return int(max(np.arange(len(starts)) + 1 - np.searchsorted(ends, starts), default=1)) or 1


def overlap(a: Sequence[Lane], b: Sequence[Lane]) -> float:
    """For how many seconds both were under way; negative if they never were."""
    began = max(min(_began(lane) for lane in lanes) for lanes in (a, b))
    return min(max(lane.last for lane in lanes) for lanes in (a, b)) - began


def extent(lanes: Sequence[Lane]) -> float:
    """The seconds from the first call's start to the last one's end."""
    return max(lane.last for lane in lanes) - min(map(_began, lanes))


def _began(lane: Lane) -> float:
    return lane.first - lane.startup_ns / max(lane.passes, 1) / NANO


def timeline(lanes: Iterable[Lane]) -> Intervals:
    """The latest elements' starts and ends, in order of their ends."""
    times = np.concatenate([lane.timeline for lane in lanes] or [np.empty((0, 2))])
    return times[times[:, 1].argsort()]


def whole_from(lanes: Iterable[Lane]) -> float:
    """The moment from which no timeline lacks an element, since each holds only the latest."""
    cut = (float(a.timeline[0, 0]) for a in lanes if 0 < len(a.timeline) < a.elements)
    return max(cut, default=0.0)


def gaps(lane: Lane) -> Intervals:
    """The lengths of its consumer's latest steps."""
    return lane.timeline[1:, 0] - lane.timeline[:-1, 1]


def union(times: Intervals) -> Intervals:
    """The same stretches of time, as intervals that don't overlap."""
    if not len(times):
        return times
    times = times[times[:, 0].argsort()]
    reach = np.maximum.accumulate(times[:, 1])
    starts = np.flatnonzero(np.append(True, times[1:, 0] > reach[:-1]))
    return np.column_stack((times[starts, 0], reach[np.append(starts[1:] - 1, -1)]))


def at_work(lanes: Iterable[Lane]) -> Intervals:
    """When any of the lanes was in one of its latest calls."""
    return union(timeline(lanes))


def common(a: Intervals, b: Intervals) -> float:
    """The seconds that lie in both unions."""
    return length(a) + length(b) - length(union(np.concatenate((a, b))))


def length(times: Intervals) -> float:
    return float((times[:, 1] - times[:, 0]).sum())
