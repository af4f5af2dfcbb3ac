"""Who feeds whom: the root, the stages nested in it, and those behind its queues."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.lanes import STREAMS, by_tag, elements, grouped
from pipestats.stats import Lane

_RESOLUTION = 0.001  # seconds: what a hand-over between threads or processes may take


@dataclass(eq=False)
class Crew:
    """Workers that run the same stages, for the same consumer."""

    seats: list[list[Lane]]  # each worker's outermost lanes
    consumer: str | None

    @property
    def tops(self) -> list[Lane]:
        return [lane for seat in self.seats for lane in seat]


class Graph:
    """The lanes of one host, arranged around one root."""

    def __init__(
        self, lanes: Sequence[Lane], root: str | None = None, sinks: Collection[str] = ()
    ) -> None:
        """`sinks` are the functions that return no data, and so feed nothing."""
        self.lanes = _with_inner_loops_steady([a for a in lanes if a.elements or a.busy_ns])
        self._stages = {lane.tag for lane in self.lanes if lane.kind != "span"}
        self._callees = grouped(self.lanes, lambda lane: (lane.seat, lane.caller))
        self.root = root or self._likeliest_root()
        named = [lane for lane in self.lanes if lane.tag == self.root and lane.caller != lane.tag]
        outermost = [lane for lane in named if self.is_outermost(lane)] or named
        self.roots = [a for a in outermost if figures.own_name(a) == "main"] or outermost
        self.siblings = self._siblings()
        # What else the loop draws on, as in a zip or a map that isn't wrapped itself. A root that
        # was named is the last of it; otherwise any function may be.
        last = max(lane.first for lane in self.roots) if root and self.roots else math.inf
        self.inputs = self.roots + [
            lane
            for lane in self.siblings
            if lane.kind in STREAMS
            or (lane.kind != "span" and lane.first <= last and lane.tag not in sinks)
        ]
        # Only a stream knows where its passes begin, so it keeps the loop's time if there is one.
        streams = by_tag(lane for lane in self.inputs if lane.kind in STREAMS)
        if streams and self.roots[0].kind not in STREAMS:
            self.roots = next(iter(streams.values()))
            self.inputs.sort(key=lambda lane: lane.tag != self.roots[0].tag)
        self.crews = self._crews()
        for crew in self.crews:
            crew.consumer = crew.consumer or self._infer_consumer(crew)

    def is_outermost(self, lane: Lane) -> bool:
        """A span around a loop doesn't consume the loop's elements."""
        return lane.caller not in self._stages

    def callees(self, lane: Lane) -> list[Lane]:
        return self._callees.get((lane.seat, lane.tag), [])

    def chain(self, tops: Iterable[Lane]) -> list[Lane]:
        """These lanes, and all that ran inside them."""
        found = {id(lane): lane for lane in tops}
        pending = list(found.values())
        while pending:
            for lane in self.callees(pending.pop()):
                if id(lane) not in found:
                    found[id(lane)] = lane
                    pending.append(lane)
        return list(found.values())

    def feeders(self, tag: str) -> list[Crew]:
        return [crew for crew in self.crews if crew.consumer == tag]

    def upstream(self, lanes: Sequence[Lane]) -> list[Lane]:
        """The lanes that feed these lanes of one stage directly."""
        nested = {id(callee): callee for lane in lanes for callee in self.callees(lane)}
        queued = [top for crew in self.feeders(lanes[0].tag) for top in crew.tops]
        return [lane for lane in (*nested.values(), *queued) if lane.tag != lanes[0].tag]

    def _likeliest_root(self) -> str | None:
        free = [a for a in self.lanes if self.is_outermost(a) and a.consumer not in self._stages]
        main = [a for a in free if figures.own_name(a) == "main" and a.kind != "span"]
        stages = by_tag([lane for lane in main if lane.kind in STREAMS] or main)
        if not stages:
            return None
        active = {tag: sum(a.covered_ns + a.gap_ns for a in lanes) for tag, lanes in stages.items()}
        best = max(active, key=active.__getitem__)
        # Tasks that are joined by a queue are active alike: the last in line consumes.
        rivals = [
            tag
            for tag, lanes in stages.items()
            if tag == best
            or (
                active[tag] > active[best] / 2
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
                beside = lane.seat == root.seat and lane.caller == root.caller
                if beside and lane.tag != root.tag and not lane.task and len(ends):
                    times = lane.timeline[:, 1]
                    times = times[(times > ends[0]) & (times < ends[-1])]
                    gaps = len(set(ends.searchsorted(times).tolist()))
                    covered = np.count_nonzero(ends >= times[0]) if len(times) else 0
                    # An eval loop fills few gaps with many elements; a zip fills nearly each.
                    if gaps >= min(len(times), covered) / 2 and gaps >= min(2, len(times)) > 0:
                        found.append(lane)
        return list({id(lane): lane for lane in found}.values())

    def _crews(self) -> list[Crew]:
        taken = {id(lane) for lane in self.chain(self.inputs + self.siblings)}
        seats = {lane.seat for lane in self.roots}
        tops = [
            lane
            for lane in self.lanes
            if id(lane) not in taken
            and (lane.task or lane.seat not in seats)
            and (
                lane.caller is None or lane.caller not in {a.tag for a in self.lanes if a.elements}
            )
        ]
        known = {lane.tag for lane in self.lanes}

        def posting(lane: Lane) -> tuple[object, ...]:
            consumer = lane.consumer if lane.consumer in known else None
            during = bool(self.roots) and figures.overlap([lane], self.roots) > -_RESOLUTION
            # Tasks on one thread run side by side, like workers.
            return consumer, lane.seat, lane.task and lane.tag, bool(consumer) or during

        crews: dict[object, Crew] = {}
        for (consumer, _, _, during), seat in grouped(tops, posting).items():
            key = consumer, during, frozenset(by_tag(seat))
            crews.setdefault(key, Crew([], consumer)).seats.append(seat)  # type: ignore[arg-type]
        return list(crews.values())

    def _infer_consumer(self, crew: Crew) -> str | None:
        """Nothing ties a user's queue to its two ends, so look for the stage that keeps step."""
        tops = [lane for lane in crew.tops if lane.elements]
        if not tops:
            return None
        own = {lane.tag for lane in self.chain(tops)}
        stages = by_tag(a for a in self.lanes if a.elements and a.tag not in own)
        scores = {tag: self._unlikeness(tops, lanes) for tag, lanes in stages.items()}
        best = min(scores, key=scores.__getitem__, default=None)
        return best if best is not None and scores[best] < math.inf else None

    def _unlikeness(self, tops: list[Lane], lanes: list[Lane]) -> float:
        """Low where the stage `lanes` seems to read what `tops` make; infinite if it doesn't."""
        together, kind = figures.overlap(tops, lanes), lanes[0].kind
        first = min(lane.first for lane in lanes)
        early = first < min(a.first for a in tops) - _RESOLUTION
        from_loader = figures.in_loader_worker(tops[0])
        if together < -_RESOLUTION or (from_loader and early):
            return math.inf
        if from_loader and kind == "loader":
            return -1 - together
        if not self._may_receive(lanes):
            return math.inf
        if from_loader:  # which isn't watched itself, so only workers that never rest tell
            reads = kind in STREAMS and not figures.in_loader_worker(lanes[0])
            share = max(_at_work(seat, lanes) for seat in grouped(tops, lambda a: a.seat).values())
            return 1 - share if reads and share > 0.85 else math.inf
        if kind == "item" and _serves_bulk_reads(tops, lanes):
            return -1.0
        score = _mismatch(tops, lanes)
        if not early:
            return score
        # It moved before the crew did, so it needs another feeder, and only the times count.
        own = by_tag(tops + lanes)
        others = [a for crew in self.crews for a in crew.tops if a.tag not in own and a.elements]
        return score if score < 0.25 and any(a.first <= first for a in others) else math.inf

    def _may_receive(self, lanes: list[Lane]) -> bool:
        """Whether the stage's own time could be a wait on a queue."""
        own, busy = sum(map(figures.steady_self, lanes)), sum(map(figures.steady_busy, lanes))
        return own >= 0.1 * busy and (lanes[0].kind != "span" or lanes[0].tag == self.root)


def _with_inner_loops_steady(lanes: list[Lane]) -> list[Lane]:
    """A stream that is opened anew for each of another's elements has no start-up of its own."""
    streams = [lane for lane in lanes if lane.kind in STREAMS and lane.caller is None]
    inner = {
        id(lane)
        for seat in grouped(streams, lambda lane: lane.seat).values()
        for lane in seat
        if lane.passes > 2
        and any(
            2 * outer.passes < lane.passes <= outer.elements + 1 <= 2 * lane.passes
            and figures.overlap([lane], [outer]) > 0
            for outer in seat
        )
    }
    steady = dict.fromkeys(("startup_ns", "startup_self_ns", "startup_elements", "closing_ns"), 0)
    return [replace(lane, **steady) if id(lane) in inner else lane for lane in lanes]  # type: ignore[arg-type]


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
    pool = [lane for lane in producers if figures.process(lane) == figures.process(reader)]
    reads, work = reader.timeline, figures.timeline(pool)
    ends = reads[:-1, 1][reads[1:, 0] - reads[:-1, 1] > 1e-6]
    if not len(work) or not 0 < len(ends) < 0.7 * len(reads):
        return False
    running = ((work[:, :1] < ends) & (ends < work[:, 1:])).any(axis=0)
    return bool(running.mean() < 0.1) and _at_work(pool, [reader]) > 0.8


def _mismatch(producers: list[Lane], consumers: list[Lane]) -> float:
    """Low where the consumer's waits end just after the producer's elements; infinite if not."""
    taken, stages = elements(consumers), by_tag(producers).values()
    slack = len(producers) + 2 + taken // 50
    counts_agree = any(0 <= elements(lanes) - taken <= slack for lanes in stages)
    # A function seldom waits on a queue itself, so only the times can show that it does.
    is_stream = consumers[0].kind in STREAMS
    fallback = 1.0 if counts_agree and is_stream else math.inf
    waited = sum(map(figures.steady_self, consumers)) * (1 - (figures.cpu_share(consumers) or 0))
    active = sum(lane.covered_ns - lane.startup_ns + lane.gap_ns for lane in consumers)
    if waited < 0.05 * active:  # it hardly waits, so the times say nothing
        return fallback
    ready, waits = figures.timeline(producers)[:, 1], figures.timeline(consumers)
    if not len(ready) or not len(waits):
        return fallback
    lengths = waits[:, 1] - waits[:, 0]
    if lengths[waits[:, 0] > ready[-1]].sum() > 0.8 * lengths.sum():
        return math.inf  # it waits mostly once the producer has finished
    ends = waits[
        (lengths >= np.minimum(lengths.mean() / 2, np.median(lengths) * 2))
        & (waits[:, 1] >= ready[0]),
        1,
    ]
    ends = ends[ends <= ready[-1] + 10 * _RESOLUTION]
    if len(ends) < 2:
        return fallback

    def lag(moments: figures.Intervals) -> float:
        return float(np.quantile(moments - ready[ready.searchsorted(moments, "right") - 1], 0.6))

    seen, by_chance = lag(ends), lag(np.linspace(ends[0], ends[-1], 199))
    if seen < by_chance / 2:
        return seen / by_chance + (0 if is_stream else 1)
    # Elements that come this thick leave no room for a lag to show.
    same_process = figures.process(producers[0]) == figures.process(consumers[0])
    handover = _RESOLUTION / 4 if same_process else 2 * _RESOLUTION
    return 0.9 if is_stream and max(by_chance, seen) < handover else fallback
