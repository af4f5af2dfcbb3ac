"""Which stage reads what a pool makes, judged by how well their times keep step."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.lanes import STREAMS, by_owner, by_tag, elements
from pipestats.stats import Kind, Lane, Role

RESOLUTION = 0.001  # A hand-over between threads or processes may take this many seconds.
_NEVER_RESTS = 0.85  # A worker that is at work for this share of a wait is what was waited for.
_CLEAR_MATCH = 0.25  # A mismatch below this shows a consumer even if it began before its pool.
_LEAST_OWN = 0.1  # A stage with a smaller share of self time is not reading from a queue.
_READ_GAP = 1e-6  # The samples of one bulk read follow each other within this many seconds.
_BULK_SHARE = 0.7  # Reads come in bulk if less than this share of them is followed by a gap.
_IDLE_BETWEEN = 0.1  # A bulk read's pool runs across at most this share of those gaps,
_BUSY_DURING = 0.8  # and works for at least this share of the reads.
_QUEUED, _COUNT_SLACK = 2, 50  # A queue may hold two elements, and one more in every fifty.
_REAL_WAIT = 2  # A real wait reaches the mean divided by this, or the median multiplied by it.
_LEAST_WAITS = 2  # It takes this many real waits to show a lag.
_HARDLY_WAITS = 0.05  # Waits below this share of a stage's time are too short to be matched.
_WAITS_AFTER = 0.8  # A stage with this share of its waits after a producer's end doesn't read it.
_LAG_QUANTILE = 0.6  # Most waits of a consumer end just after an element; some end by chance.
_PROBES = 199  # The lag by chance is sampled at this many moments; a prime avoids aliasing.
_CLOSER = 2  # A consumer's lag is at least this many times shorter than that.
_THREAD_HANDOVER, _PROCESS_HANDOVER = RESOLUTION / 4, 2 * RESOLUTION
_LATE_WAIT = 10 * RESOLUTION  # A wait that ends this long after the last element was not for it.
_DENSE_MATCH = 0.9  # The score of elements too dense to show a lag. Equal counts score 1.


def consumer_of(
    outermost: list[Lane], stages: Mapping[str, list[Lane]], pooled: list[Lane], root: str | None
) -> str | None:
    """The one of `stages` that reads a pool's `outermost` lanes. `pooled` has all pools' lanes."""
    scores = {tag: _unlikeness(outermost, lanes, pooled, root) for tag, lanes in stages.items()}
    possible = [tag for tag in scores if scores[tag] < math.inf]
    return min(possible, key=scores.__getitem__, default=None)


def _unlikeness(
    outermost: list[Lane], lanes: list[Lane], pooled: list[Lane], root: str | None
) -> float:
    """Low where the stage of `lanes` seems to read what `outermost` make, or else infinite."""
    together, kind = figures.overlap(outermost, lanes), lanes[0].kind
    first = min(lane.first for lane in lanes)
    early = first < min(a.first for a in outermost) - RESOLUTION
    from_loader = outermost[0].owner.role == Role.LOADER
    if together < -RESOLUTION or (from_loader and early):
        return math.inf
    if from_loader and kind == Kind.LOADER:
        return -1 - together
    if not _may_receive(lanes, root):
        return math.inf
    if from_loader:  # The loader isn't watched, so the only sign is a worker that never rests.
        reads = kind in STREAMS and lanes[0].owner.role != Role.LOADER
        share = max(_share_at_work(worker, lanes) for worker in by_owner(outermost))
        return 1 - share if reads and share > _NEVER_RESTS else math.inf
    if kind == Kind.ITEM and _serves_bulk_reads(outermost, lanes):
        return -1.0
    score = _mismatch(outermost, lanes)
    if not early:
        return score
    # The stage began before the pool, so it needs a clear match and an earlier producer.
    own = by_tag(outermost + lanes)
    others = [lane for lane in pooled if lane.tag not in own]
    return score if score < _CLEAR_MATCH and any(a.first <= first for a in others) else math.inf


def _may_receive(lanes: list[Lane], root: str | None) -> bool:
    """Whether the stage's own time could be a wait on a queue."""
    own, busy = sum(map(figures.steady_self, lanes)), sum(map(figures.steady_busy, lanes))
    may_consume = lanes[0].kind != Kind.SPAN or lanes[0].tag == root
    return may_consume and own >= _LEAST_OWN * busy


def _share_at_work(producers: list[Lane], consumers: list[Lane]) -> float:
    """The part of the consumer's latest waits in which a producer was at work."""
    work, waits = figures.timeline(producers), figures.timeline(consumers)
    if not len(work) or not len(waits):
        return 0.0
    waits = figures.union(waits.clip(work[:, 0].min()))
    waited = figures.length(waits)
    return figures.common(figures.union(work), waits) / waited if waited else 0.0


def _serves_bulk_reads(producers: list[Lane], consumers: list[Lane]) -> bool:
    """A bulk read's samples have no times of their own, but its pool works only while it lasts."""
    reader = max(consumers, key=lambda lane: lane.elements)
    pool = [lane for lane in producers if lane.owner.process == reader.owner.process]
    reads, work = reader.timeline, figures.timeline(pool)
    ends = reads[:-1, 1][reads[1:, 0] - reads[:-1, 1] > _READ_GAP]
    if not len(work) or not 0 < len(ends) < _BULK_SHARE * len(reads):
        return False
    running = ((work[:, :1] < ends) & (ends < work[:, 1:])).any(axis=0)
    return bool(running.mean() < _IDLE_BETWEEN) and _share_at_work(pool, [reader]) > _BUSY_DURING


def _mismatch(producers: list[Lane], consumers: list[Lane]) -> float:
    """Low where the consumer's waits end just after the producer's elements; infinite if not."""
    taken, stages = elements(consumers), by_tag(producers).values()
    slack = len(producers) + _QUEUED + taken // _COUNT_SLACK
    counts_agree = any(0 <= elements(lanes) - taken <= slack for lanes in stages)
    # A function seldom waits on a queue itself, so only the times can show that it does.
    is_stream = consumers[0].kind in STREAMS
    fallback = 1.0 if counts_agree and is_stream else math.inf
    waited = sum(map(figures.steady_self, consumers)) * figures.waiting_share(consumers)
    active = sum(lane.covered_ns - lane.startup_ns + lane.gap_ns for lane in consumers)
    if waited < _HARDLY_WAITS * active:
        return fallback
    ready, waits = figures.timeline(producers)[:, 1], figures.timeline(consumers)
    if not len(ready) or not len(waits):
        return fallback
    lengths = waits[:, 1] - waits[:, 0]
    if lengths[waits[:, 0] > ready[-1]].sum() > _WAITS_AFTER * lengths.sum():
        return math.inf
    shortest = np.minimum(lengths.mean() / _REAL_WAIT, np.median(lengths) * _REAL_WAIT)
    ends = waits[lengths >= shortest, 1]
    ends = ends[(ends >= ready[0]) & (ends <= ready[-1] + _LATE_WAIT)]
    if len(ends) < _LEAST_WAITS:
        return fallback

    def lag(moments: figures.Intervals) -> float:
        latest = ready[ready.searchsorted(moments, "right") - 1]
        return float(np.quantile(moments - latest, _LAG_QUANTILE))

    seen, by_chance = lag(ends), lag(np.linspace(ends[0], ends[-1], _PROBES))
    if seen < by_chance / _CLOSER:
        return seen / by_chance + (0 if is_stream else 1)
    # Elements that come this densely leave no room for a lag to show.
    same_process = producers[0].owner.process == consumers[0].owner.process
    handover = _THREAD_HANDOVER if same_process else _PROCESS_HANDOVER
    return _DENSE_MATCH if is_stream and max(by_chance, seen) < handover else fallback
