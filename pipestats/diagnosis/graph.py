"""Who feeds whom: the root, the stages nested in it, and those behind its queues."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.lanes import STREAMS, by_owner, by_tag, elements, grouped
from pipestats.stats import Kind, Lane, Role, Snapshot

_RESOLUTION = 0.001  # seconds: what a hand-over between threads or processes may take
_ALIKE = 0.5  # A task that is active for this share of the busiest one's time may be its peer.
_OWN_WORK = 0.2  # A thread with this share of its time between elements is more than a reader.
_INTERLEAVED = 0.5  # A sibling runs in at least this share of the gaps that it could fill.
_NEVER_RESTS = 0.85  # A worker that is at work for this share of a wait is what was waited for.
_CLEAR_MATCH = 0.25  # A mismatch below this shows a consumer even if it began before its pool.
_LEAST_OWN = 0.1  # A stage with a smaller share of self time is not reading from a queue.
_SLACK = 1.5  # A sibling's recent calls are at least its usual ones' length over this.
_LEAST_GAPS = 2  # A sibling with several elements runs in at least this many gaps.
_PASS_RATIO = 2  # An inner loop's passes match the outer loop's elements to within this factor.
_FEW_PASSES = 2  # A stream must be opened more often than this to be an inner loop.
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
_THREAD_HANDOVER, _PROCESS_HANDOVER = _RESOLUTION / 4, 2 * _RESOLUTION
_LATE_WAIT = 10 * _RESOLUTION  # A wait that ends this long after the last element was not for it.
_DENSE_MATCH = 0.9  # The score of elements too dense to show a lag. Equal counts score 1.


@dataclass(eq=False)
class Pool:
    """Workers that run the same stages, for the same consumer."""

    workers: list[list[Lane]]  # each worker's outermost lanes
    consumer: str | None

    @property
    def outermost(self) -> list[Lane]:
        return [lane for worker in self.workers for lane in worker]


class Graph:
    """The lanes of one host, arranged around one root."""

    def __init__(
        self, lanes: Sequence[Lane], root: str | None = None, sinks: Collection[str] = ()
    ) -> None:
        """`sinks` are the functions that return no data, and so feed nothing."""
        self.lanes = _with_inner_loops_steady([a for a in lanes if a.elements or a.busy_ns])
        self._sinks = sinks
        self._stages = {lane.tag for lane in self.lanes if lane.kind != Kind.SPAN}
        self._callees = grouped(self.lanes, lambda lane: (lane.owner, lane.caller))
        if whole := self._whole_start_ups():
            self.lanes = [whole.get(id(lane), lane) for lane in self.lanes]
            self._callees = grouped(self.lanes, lambda lane: (lane.owner, lane.caller))
        self.root = root or self._likeliest_root()
        named = [lane for lane in self.lanes if lane.tag == self.root and lane.caller != lane.tag]
        outermost = [lane for lane in named if self.is_outermost(lane)] or named
        self.roots = [a for a in outermost if a.owner.role == Role.MAIN] or outermost
        self.siblings = self._siblings()
        # The inputs include what else the loop reads, as in a zip or a map that isn't wrapped.
        # If the root was named, functions that first ran after it are the loop's own work.
        last = max(lane.first for lane in self.roots) if root and self.roots else math.inf
        self.inputs = self.roots + [
            lane
            for lane in self.siblings
            if lane.kind in STREAMS
            or (lane.kind != Kind.SPAN and lane.first <= last and lane.tag not in sinks)
        ]
        # Only a stream knows where its passes begin, so the loop is timed by one if there is one.
        streams = by_tag(lane for lane in self.inputs if lane.kind in STREAMS)
        if streams and self.roots[0].kind not in STREAMS:
            self.roots = next(iter(streams.values()))
            self.inputs.sort(key=lambda lane: lane.tag != self.roots[0].tag)
        self.pools = self._pools()
        for pool in self.pools:
            pool.consumer = pool.consumer or self._infer_consumer(pool)

    def is_outermost(self, lane: Lane) -> bool:
        """A span around a loop doesn't consume the loop's elements."""
        return lane.caller not in self._stages

    def is_pooled_source(self, tag: str) -> bool:
        """Whether the stage runs in a pool, and returns data."""
        pooled = (lane.tag for pool in self.pools for lane in self.chain(pool.outermost))
        return tag not in self._sinks and tag in pooled

    def callees(self, lane: Lane) -> list[Lane]:
        return self._callees.get((lane.owner, lane.tag), [])

    def chain(self, outermost: Iterable[Lane]) -> list[Lane]:
        """These lanes, and all that ran inside them."""
        found = {id(lane): lane for lane in outermost}
        pending = list(found.values())
        while pending:
            for lane in self.callees(pending.pop()):
                if id(lane) not in found:
                    found[id(lane)] = lane
                    pending.append(lane)
        return list(found.values())

    def pools_behind(self, tag: str) -> list[Pool]:
        return [pool for pool in self.pools if pool.consumer == tag]

    def producers(self, lanes: Sequence[Lane]) -> list[Lane]:
        """The lanes that feed these lanes of one stage directly."""
        nested = {id(callee): callee for lane in lanes for callee in self.callees(lane)}
        queued = [top for pool in self.pools_behind(lanes[0].tag) for top in pool.outermost]
        return [lane for lane in (*nested.values(), *queued) if lane.tag != lanes[0].tag]

    def _whole_start_ups(self) -> dict[int, Lane]:
        """Corrected lanes, by id. After the first pass, nested calls don't note their start-up.

        They take the hot path by then. What doesn't fit into their caller's steady time is moved.
        """
        corrected = {}
        for top in (a for a in self.lanes if a.passes > 1 and self.is_outermost(a)):
            nested = self.chain([top])[1:]
            noted = sum(lane.startup_self_ns for lane in nested)
            excess = sum(map(figures.steady_self, [top, *nested])) - figures.steady_busy(top)
            factor = min(1 + excess / (noted or 1), top.passes)
            for lane in nested if noted and factor > 1 else ():
                early = {
                    "startup_self_ns": min(int(lane.startup_self_ns * factor), lane.self_ns),
                    "startup_elements": min(round(lane.startup_elements * factor), lane.elements),
                }
                corrected[id(lane)] = replace(lane, counts=lane.counts | early)
        return corrected

    def _likeliest_root(self) -> str | None:
        free = [a for a in self.lanes if self.is_outermost(a) and a.consumer not in self._stages]
        main = [a for a in free if a.owner.role == Role.MAIN and a.kind != Kind.SPAN]
        # Another thread's stream is a loop's only if that thread has work of its own on it.
        others = [a for a in free if a.owner.role == Role.OTHER and a.kind in STREAMS]
        loops = [a for a in others if a.gap_ns > _OWN_WORK * (a.gap_ns + a.covered_ns)]
        stages = by_tag([lane for lane in main if lane.kind in STREAMS] or main or loops)
        if not stages:
            return None
        active = {tag: sum(a.covered_ns + a.gap_ns for a in lanes) for tag, lanes in stages.items()}
        best = max(active, key=active.__getitem__)
        # Tasks joined by a queue are equally active. The one that began last is the consumer.
        rivals = [
            tag
            for tag, lanes in stages.items()
            if tag == best
            or (
                active[tag] > active[best] * _ALIKE
                and lanes[0].task
                and figures.overlap(lanes, stages[best]) > 0
            )
        ]
        return max(rivals, key=lambda tag: min(lane.first for lane in stages[tag]))

    def _siblings(self) -> list[Lane]:
        """Lanes that run between the root's elements, on its thread."""
        found = []
        for root in self.roots:
            ends = root.timeline[:, 1]
            for lane in self.lanes:
                beside = lane.owner == root.owner and lane.caller == root.caller
                if beside and lane.tag != root.tag and not lane.task and len(ends):
                    times = lane.timeline[:, 1]
                    times = times[(times > ends[0]) & (times < ends[-1])]
                    gaps = len(set(ends.searchsorted(times).tolist()))
                    covered = np.count_nonzero(ends >= times[0]) if len(times) else 0
                    # An eval loop fills few gaps with many elements; a zip fills nearly each.
                    enough = min(len(times), covered) * _INTERLEAVED
                    # What takes longer than all of the root's steps ran between its passes.
                    fits = lane.covered_ns * len(times) <= root.gap_ns * lane.elements * _SLACK
                    if lane.kind in STREAMS and lane.passes > 1:
                        gaps -= (root.passes - 1) * len(ends) // root.elements
                    if fits and gaps >= enough and gaps >= min(_LEAST_GAPS, len(times)) > 0:
                        found.append(lane)
        return list({id(lane): lane for lane in found}.values())

    def _pools(self) -> list[Pool]:
        taken = {id(lane) for lane in self.chain(self.inputs + self.siblings)}
        workers = {lane.owner for lane in self.roots}
        productive = {lane.tag for lane in self.lanes if lane.elements}
        outermost = [
            lane
            for lane in self.lanes
            if id(lane) not in taken
            and (lane.task or lane.owner not in workers)
            and lane.caller not in productive
        ]
        known = {lane.tag for lane in self.lanes}

        def assignment(lane: Lane) -> tuple[object, ...]:
            consumer = lane.consumer if lane.consumer in known else None
            during = bool(self.roots) and figures.overlap([lane], self.roots) > -_RESOLUTION
            # Tasks on one thread run side by side, like workers.
            return consumer, lane.owner, lane.task and lane.tag, bool(consumer) or during

        pools: dict[object, Pool] = {}
        for (consumer, _, _, during), worker in grouped(outermost, assignment).items():
            key = consumer, during, frozenset(by_tag(worker))
            pools.setdefault(key, Pool([], consumer)).workers.append(worker)  # type: ignore[arg-type]
        return list(pools.values())

    def _infer_consumer(self, pool: Pool) -> str | None:
        """Nothing ties a user's queue to its two ends, so look for the stage that keeps step."""
        outermost = [lane for lane in pool.outermost if lane.elements]
        if not outermost:
            return None
        own = {lane.tag for lane in self.chain(outermost)}
        stages = by_tag(a for a in self.lanes if a.elements and a.tag not in own)
        scores = {tag: self._unlikeness(outermost, lanes) for tag, lanes in stages.items()}
        possible = [tag for tag in scores if scores[tag] < math.inf]
        return min(possible, key=scores.__getitem__, default=None)

    def _unlikeness(self, outermost: list[Lane], lanes: list[Lane]) -> float:
        """Low where the stage `lanes` seems to read what `outermost` make, else infinite."""
        together, kind = figures.overlap(outermost, lanes), lanes[0].kind
        first = min(lane.first for lane in lanes)
        early = first < min(a.first for a in outermost) - _RESOLUTION
        from_loader = outermost[0].owner.role == Role.LOADER
        if together < -_RESOLUTION or (from_loader and early):
            return math.inf
        if from_loader and kind == Kind.LOADER:
            return -1 - together
        if not self._may_receive(lanes):
            return math.inf
        if from_loader:  # The loader isn't watched, so the only sign is a worker that never rests.
            reads = kind in STREAMS and lanes[0].owner.role != Role.LOADER
            share = max(_at_work(worker, lanes) for worker in by_owner(outermost))
            return 1 - share if reads and share > _NEVER_RESTS else math.inf
        if kind == Kind.ITEM and _serves_bulk_reads(outermost, lanes):
            return -1.0
        score = _mismatch(outermost, lanes)
        if not early:
            return score
        # The stage began before the pool, so it needs a clear match and an earlier producer.
        own = by_tag(outermost + lanes)
        others = [
            a for pool in self.pools for a in pool.outermost if a.tag not in own and a.elements
        ]
        return score if score < _CLEAR_MATCH and any(a.first <= first for a in others) else math.inf

    def _may_receive(self, lanes: list[Lane]) -> bool:
        """Whether the stage's own time could be a wait on a queue."""
        own, busy = sum(map(figures.steady_self, lanes)), sum(map(figures.steady_busy, lanes))
        may_consume = lanes[0].kind != Kind.SPAN or lanes[0].tag == self.root
        return may_consume and own >= _LEAST_OWN * busy


def sinks_of(snapshot: Snapshot) -> set[str]:
    """The stages that return no data."""
    return {tag for tag, s in snapshot.items() if s.size_bytes.count and not s.size_bytes.sum}


def by_host(
    lanes: Iterable[Lane], root: str | None = None, sinks: Collection[str] = ()
) -> dict[str, Graph]:
    hosts = grouped(lanes, lambda lane: lane.host)
    return {host: Graph(own, root, sinks) for host, own in hosts.items()}


def _with_inner_loops_steady(lanes: list[Lane]) -> list[Lane]:
    """A stream that is opened anew for each of another's elements has no start-up of its own."""
    streams = [lane for lane in lanes if lane.kind in STREAMS and lane.caller is None]
    inner = {
        id(lane)
        for worker in by_owner(streams)
        for lane in worker
        if lane.passes > _FEW_PASSES
        and any(
            _PASS_RATIO * outer.passes < lane.passes
            and lane.passes <= outer.elements + 1 <= _PASS_RATIO * lane.passes
            and figures.overlap([lane], [outer]) > 0
            for outer in worker
        )
    }
    edges = dict.fromkeys(("startup_ns", "startup_self_ns", "startup_elements", "closing_ns"), 0)
    return [replace(a, counts=a.counts | edges) if id(a) in inner else a for a in lanes]


def _at_work(producers: list[Lane], consumers: list[Lane]) -> float:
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
    return bool(running.mean() < _IDLE_BETWEEN) and _at_work(pool, [reader]) > _BUSY_DURING


def _mismatch(producers: list[Lane], consumers: list[Lane]) -> float:
    """Low where the consumer's waits end just after the producer's elements; infinite if not."""
    taken, stages = elements(consumers), by_tag(producers).values()
    slack = len(producers) + _QUEUED + taken // _COUNT_SLACK
    counts_agree = any(0 <= elements(lanes) - taken <= slack for lanes in stages)
    # A function seldom waits on a queue itself, so only the times can show that it does.
    is_stream = consumers[0].kind in STREAMS
    fallback = 1.0 if counts_agree and is_stream else math.inf
    waited = sum(map(figures.steady_self, consumers)) * (1 - (figures.cpu_share(consumers) or 0))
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
