"""Who feeds whom: the root, the stages nested in it, and those behind its queues."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pipestats.diagnosis import corrections, queues
from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.lanes import STREAMS, by_tag, grouped
from pipestats.stats import Kind, Lane, Role, Snapshot

_ALIKE = 0.5  # A task that is active for this share of the busiest one's time may be its peer.
_OWN_WORK = 0.2  # A thread with this share of its time between elements is more than a reader.
_INTERLEAVED = 0.5  # A sibling runs in at least this share of the gaps that it could fill.
_SLACK = 1.5  # A sibling's recent calls may be this many times shorter than its usual ones.
_LEAST_GAPS = 2  # A sibling with several elements runs in at least this many gaps.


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
        self, lanes: Sequence[Lane], root: str | None = None, dataless: Collection[str] = ()
    ) -> None:
        """`dataless` has the functions that return no data, and so feed nothing."""
        used = [lane for lane in lanes if lane.elements or lane.busy_ns]
        self._dataless = dataless
        self._stages = {lane.tag for lane in used if lane.kind != Kind.SPAN}
        self._hold(corrections.with_inner_loops_steady(corrections.with_successors_joined(used)))
        chains = [self.chain([a]) for a in self.lanes if a.passes > 1 and self.is_outermost(a)]
        if chains:
            self._hold(corrections.with_whole_start_ups(self.lanes, chains))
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
            or (lane.kind != Kind.SPAN and lane.first <= last and lane.tag not in dataless)
        ]
        # Only a stream knows where its passes begin, so the loop is timed by one if there is one.
        streams = by_tag(lane for lane in self.inputs if lane.kind in STREAMS)
        if streams and self.roots[0].kind not in STREAMS:
            self.roots = next(iter(streams.values()))
            self.inputs.sort(key=lambda lane: lane.tag != self.roots[0].tag)
        self.pools = self._pools()
        for pool in self.pools:
            pool.consumer = pool.consumer or self._infer_consumer(pool)

    def _hold(self, lanes: list[Lane]) -> None:
        self.lanes = lanes
        self._callees = grouped(lanes, lambda lane: (lane.owner, lane.caller))

    def is_outermost(self, lane: Lane) -> bool:
        """Whether it ran inside no stage. A span doesn't count, since it consumes nothing."""
        return lane.caller not in self._stages

    def is_pooled_source(self, tag: str) -> bool:
        """Whether the stage runs in a pool, and returns data."""
        pooled = (lane.tag for pool in self.pools for lane in self.chain(pool.outermost))
        return tag not in self._dataless and tag in pooled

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

    def other_streams(self) -> list[Lane]:
        """The streams that the loop's threads read outside any stage, other than its inputs."""
        owners, inputs = {lane.owner for lane in self.roots}, set(map(id, self.inputs))
        return [
            lane
            for lane in self.lanes
            if lane.owner in owners and lane.kind in STREAMS and id(lane) not in inputs
            if self.is_outermost(lane) and not lane.task
        ]

    def workers_behind(self, tag: str) -> list[list[Lane]]:
        return [worker for pool in self.pools_behind(tag) for worker in pool.workers]

    def pools_behind(self, tag: str) -> list[Pool]:
        return [pool for pool in self.pools if pool.consumer == tag]

    def producers(self, lanes: Sequence[Lane]) -> list[Lane]:
        """The lanes that feed these lanes of one stage directly."""
        nested = {id(callee): callee for lane in lanes for callee in self.callees(lane)}
        queued = [top for pool in self.pools_behind(lanes[0].tag) for top in pool.outermost]
        return [lane for lane in (*nested.values(), *queued) if lane.tag != lanes[0].tag]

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
            during = bool(self.roots) and figures.overlap([lane], self.roots) > -queues.RESOLUTION
            # Tasks on one thread run side by side, like workers.
            return consumer, lane.owner, lane.task and lane.tag, bool(consumer) or during

        pools: dict[object, Pool] = {}
        for (consumer, _, _, during), worker in grouped(outermost, assignment).items():
            key = consumer, during, frozenset(by_tag(worker))
            pools.setdefault(key, Pool([], consumer)).workers.append(worker)  # type: ignore[arg-type]
        return list(pools.values())

    def _infer_consumer(self, pool: Pool) -> str | None:
        """Nothing records which stage reads a user's own queue, so the times must tell."""
        outermost = [lane for lane in pool.outermost if lane.elements]
        if not outermost:
            return None
        own = {lane.tag for lane in self.chain(outermost)}
        stages = by_tag(a for a in self.lanes if a.elements and a.tag not in own)
        pooled = [lane for one in self.pools for lane in one.outermost if lane.elements]
        return queues.consumer_of(outermost, stages, pooled, self.root)


def dataless_stages(snapshot: Snapshot) -> set[str]:
    """The stages that return no data."""
    return {tag for tag, s in snapshot.items() if s.size_bytes.count and not s.size_bytes.sum}


def by_host(
    lanes: Iterable[Lane], root: str | None = None, dataless: Collection[str] = ()
) -> dict[str, Graph]:
    hosts = grouped(lanes, lambda lane: lane.host)
    return {host: Graph(own, root, dataless) for host, own in hosts.items()}
