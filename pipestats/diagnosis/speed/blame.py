"""Whose time the loop's wait is."""

from __future__ import annotations

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph, Pool
from pipestats.diagnosis.lanes import by_tag, steady_busy, steady_self, waiting_share
from pipestats.diagnosis.speed.contention import cpu_time, taking_turns
from pipestats.diagnosis.speed.loop import Loop, Times
from pipestats.stats import Lane
from pipestats.stats.histogram import NANO

_SATURATED = 0.7  # A worker with this share of the busiest one's utilization is busy too.
_PAUSED = 1.5  # Steps that add up to this many times their median's worth include pauses.
_OUT_OF_STEP = 0.1  # A pool with this share of its work outside the waits runs ahead.
_DEEPEST = 20  # The wait is followed through at most this many queues.


class Blame:
    """Follows the wait from the root through each queue, to the stages that were at work."""

    def __init__(self, graph: Graph, loop: Loop) -> None:
        self.graph, self.loop = graph, loop
        self.shares = Times()  # of the wait
        self.unwrapped = Times()  # the part of a tag's share that no producer explains
        self.saturated: dict[str, Pool] = {}  # by consumer
        self.under_gil = Times()  # the CPU time of the stages whose threads queue for the GIL
        self._pauses = _pauses(graph, loop)
        chain = graph.chain(graph.inputs)
        if total := sum(map(steady_self, chain)) + loop.filling.total:
            self._spread(chain, 1 / total, ())
            self._spread_by_cpu(chain)
            self.shares.add(loop.filling, 1 / total)

    def _spread_by_cpu(self, chain: list[Lane]) -> None:
        """Under the GIL, a stage that lets go of it seems slow while one that holds it is."""
        pools = [pool for pool in self.graph.pools if pool.consumer in self.shares]
        lanes = self.graph.chain([*chain, *(lane for pool in pools for lane in pool.outermost)])
        stages = by_tag(taking_turns(self.graph, [lane for lane in lanes if lane.elements]))
        cpu = self.under_gil = Times({tag: cpu_time(own) for tag, own in stages.items()})
        share = sum(self.shares[tag] for tag in cpu)
        for tag, time in cpu.items():
            self.shares[tag], self.unwrapped[tag] = share * time / cpu.total, 0.0

    def _spread(self, chain: list[Lane], weight: float, path: tuple[Pool, ...]) -> None:
        for tag, lanes in by_tag(chain).items():
            own, pools = sum(map(steady_self, lanes)) * weight, self.pools(tag, path)
            waiting = own * waiting_share(lanes) if pools else 0.0
            self.shares[tag] += own - waiting
            if not waiting:
                continue
            pool = max(pools, key=lambda pool: self._explained(pool, lanes))
            explained = self._explained(pool, lanes)
            self.shares[tag] += waiting * (1 - explained)
            self.unwrapped[tag] += waiting * (1 - explained)
            self.saturated[tag] = pool
            # Workers that a straggler holds back are idle, and not to blame.
            least = _SATURATED * max(map(self.utilization, pool.workers))
            busy = [worker for worker in pool.workers if self.utilization(worker) >= least]
            behind = self.graph.chain(lane for worker in busy for lane in worker)
            if total := sum(map(steady_self, behind)):
                self._spread(behind, waiting * explained / total, (*path, pool))

    def pools(self, tag: str, path: tuple[Pool, ...]) -> list[Pool]:
        pools = self.graph.pools_behind(tag) if len(path) < _DEEPEST else []
        # Following a pool that is already blamed under another stage could go on without end.
        elsewhere = [pool for consumer, pool in self.saturated.items() if consumer != tag]
        return [pool for pool in pools if pool not in path and pool not in elsewhere]

    def available(self, worker: list[Lane]) -> float:
        """The time in which the worker could have worked: not between epochs, and not before."""
        active = max(steady_busy(lane) + lane.gap_ns for lane in worker)
        loop = self.loop
        return max(min(active, loop.total / loop.threads), sum(map(steady_busy, worker)), 1)

    def utilization(self, worker: list[Lane]) -> float:
        busy = sum(map(steady_busy, worker))
        return busy / max(self.available(worker) - self._pauses, busy, 1)

    def _explained(self, pool: Pool, consumers: list[Lane]) -> float:
        """The part of the consumer's wait that the pool's stages account for."""
        busiest = max(pool.workers, key=self.utilization)
        waited = sum(map(steady_self, consumers)) * waiting_share(consumers)
        waited /= len({lane.owner for lane in consumers})
        # A pool explains no more of the wait than it has worked, however busy it was.
        enough = sum(lane.covered_ns for lane in pool.outermost) / waited if waited else 1.0
        return min(max(self.utilization(busiest), lockstep(pool, consumers)), enough, 1.0)


def _pauses(graph: Graph, loop: Loop) -> float:
    """The loop's time in rare long steps, such as an eval, during which any worker runs dry."""
    gaps = figures.gaps(graph.roots[0])
    if not len(gaps):
        return 0.0
    usual = float(np.sort(gaps)[len(gaps) // 2]) * NANO * loop.elements
    return (loop.work - usual) / loop.threads if loop.work > _PAUSED * usual else 0.0


def lockstep(pool: Pool, consumers: list[Lane]) -> float:
    """Where the pool works only while it is waited for, the part of that wait which it fills."""
    work, waits = figures.timeline(pool.outermost), figures.timeline(consumers)
    if not len(work) or not len(waits):
        return 0.0
    start = max(waits[:, 0].min(), figures.whole_from(pool.outermost))
    work, waits = (figures.union(times.clip(start, waits[-1, 1])) for times in (work, waits))
    worked, waited = figures.length(work), figures.length(waits)
    both = figures.common(work, waits)
    period = waits[-1, 1] - start
    # A consumer that waits nearly all the time overlaps everything, in step or not.
    if not both or worked - both > _OUT_OF_STEP * worked * (1 - waited / period):
        return 0.0
    return both / waited
