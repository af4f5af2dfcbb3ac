"""Whose time the loop's own work is: its spans and stages, and the pools that it waits for."""

from __future__ import annotations

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph, Pool
from pipestats.diagnosis.speed.contention import outside_cpu
from pipestats.diagnosis.speed.loop import Loop, Times
from pipestats.stats import Lane
from pipestats.stats.histogram import NANO

_LEAST_STEPS = 5  # Fewer steps can't show that the loop waits for a pool.
_MOST_STEPS = 0.8  # A pool that the loop waits for works in this share of its steps,
_SPILLS = 0.05  # and is still at work after no more than this share of them.
_LOOSER = 1.5  # Spreads that differ by less than this factor may be equal.


def own_work(graph: Graph, loop: Loop) -> Times:
    """By tag, in nanoseconds."""
    body = [lane for lane in graph.siblings if not any(lane is a for a in graph.inputs)]
    times, inside = _self_times(graph, body), graph.chain(body)
    times.add(_inner_loops(graph, loop, inside))
    idle = loop.work - outside_cpu(graph, graph.inputs, loop.steady)
    for pool in graph.pools:
        callers = [lane for lane in inside if lane.tag == pool.consumer]
        if (callers or not pool.consumer) and (waited := _waited(graph, loop, pool)):
            # The wait lies in the stage or span that the pool's work overlaps most, if any.
            busy = figures.at_work(pool.outermost)
            for lane in inside:
                overlap = figures.common(busy, figures.union(lane.timeline))
                times[lane.tag] -= min(waited * overlap / figures.length(busy), times[lane.tag])
            behind = _self_times(graph, pool.outermost)
            times.add(behind, min(waited, idle) / (behind.total or 1))
    return times


def _inner_loops(graph: Graph, loop: Loop, counted: list[Lane]) -> Times:
    """Streams that the body reads now and then, as for a validation every so many steps."""
    streams = [a for a in graph.other_streams() if not any(a is lane for lane in counted)]
    times = _self_times(graph, streams)
    # What doesn't fit between the loop's passes must have run during them.
    inside = times.total - loop.outside if loop.passes else 0.0
    return Times().add(times, inside / times.total) if inside > 0 else Times()


def _self_times(graph: Graph, outermost: list[Lane]) -> Times:
    stages = figures.by_tag(graph.chain(outermost))
    return Times({tag: sum(map(figures.own, lanes)) for tag, lanes in stages.items()})


def _waited(graph: Graph, loop: Loop, pool: Pool) -> float:
    """The loop's time in which the pool worked, if its steps wait for that as in `pool.map`."""
    reads, work = graph.roots[0].timeline, figures.timeline(pool.outermost)
    steps = np.column_stack((reads[:-1, 1], reads[1:, 0]))
    steps = steps[steps[:, 0] >= figures.whole_from(pool.outermost)]
    if not len(work) or len(steps) < _LEAST_STEPS:
        return 0.0
    busy = figures.union(work)
    last = busy[np.maximum(busy[:, 0].searchsorted(steps[:, 1]) - 1, 0)]
    worked = (last[:, 0] < steps[:, 1]) & (last[:, 1] > steps[:, 0])
    if worked.mean() < _MOST_STEPS or (last[worked, 1] > steps[worked, 1]).mean() > _SPILLS:
        return 0.0
    # A step that waits ends a steady time after the pool's work, and any other after its own start.
    ends = steps[worked, 1]
    if _spread(ends - last[worked, 1]) > _LOOSER * _spread(ends - steps[worked, 0]):
        return 0.0
    each = figures.common(busy, steps) / len(steps)
    return min(each * NANO * loop.elements, loop.work)


def _spread(values: figures.Intervals) -> float:
    return float(np.abs(values - np.median(values)).mean())
