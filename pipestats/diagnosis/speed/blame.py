"""Whose time the loop's wait is, and what removing a stage's time could gain."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph, Pool
from pipestats.diagnosis.lanes import by_tag, cpu_share, elements, steady_busy, steady_self
from pipestats.diagnosis.speed.contention import Relief, cpu_time, outside_cpu
from pipestats.stats import Lane
from pipestats.stats.histogram import NANO

_NO_GAIN = 1.15  # A smaller speed-up can't be told from noise.
_CLEAR_GAIN = _NO_GAIN**2  # A stage with a smaller share must gain this to be the bottleneck.
LEAST_PERIOD = 1e-4  # No fix is taken to leave less than this share of the time.
_SATURATED = 0.7  # A worker with this share of the busiest one's utilization is busy too.
_CANDIDATES, _LEAST_SHARE = 3, 0.1  # Only the largest three shares, from 10% up, are tried.
_PAUSED = 1.5  # Steps that add up to this many times their median's worth include pauses.
_OUT_OF_STEP = 0.1  # A pool with this share of its work outside the waits runs ahead.
_DEEPEST = 20  # The wait is followed through at most this many queues.

LOOP = None  # as a limit: the loop's own work, not a stage


@dataclass(frozen=True)
class Loop:
    """The root's consumer, in nanoseconds."""

    wait: float
    work: float
    startup: float
    closing: float
    steps: int
    passes: int
    threads: int

    @classmethod
    def of(cls, graph: Graph) -> Loop:
        roots, others = graph.roots, graph.inputs[len(graph.roots) :]
        work = sum(lane.gap_ns for lane in roots) - sum(lane.covered_ns for lane in others)
        work -= sum(lane.measuring_ns for lane in graph.inputs)
        passes = sum(lane.passes for lane in roots)
        return cls(
            sum(map(steady_busy, graph.inputs)),
            max(work, 0),
            sum(lane.startup_ns for lane in graph.inputs),
            sum(lane.closing_ns for lane in graph.inputs),
            elements(roots) - passes,
            passes,
            len({lane.owner for lane in roots}) or 1,
        )

    @property
    def steady(self) -> float:
        return self.wait + self.work

    @property
    def total(self) -> float:
        return self.steady + self.startup + self.closing

    @property
    def wait_fraction(self) -> float:
        return self.wait / self.steady if self.steady else 0.0


class Blame:
    """Follows the wait from the root through each queue, to the stages that were at work."""

    def __init__(self, graph: Graph, loop: Loop) -> None:
        self._graph, self._loop = graph, loop
        self.shares: Any = Counter()  # of the wait, by tag
        self.unwrapped: Any = Counter()  # the part of a tag's share that no producer explains
        self.saturated: dict[str, Pool] = {}  # by consumer
        self._pauses = _pauses(graph, loop)
        chain = graph.chain(graph.inputs)
        total = sum(map(steady_self, chain))
        if total:
            self._spread(chain, 1 / total, ())

    def _spread(self, chain: list[Lane], weight: float, path: tuple[Pool, ...]) -> None:
        for tag, lanes in by_tag(chain).items():
            own, pools = sum(map(steady_self, lanes)) * weight, self._pools(tag, path)
            waiting = own * _waiting_share(lanes) if pools else 0.0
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
            behind = self._graph.chain(lane for worker in busy for lane in worker)
            if total := sum(map(steady_self, behind)):
                self._spread(behind, waiting * explained / total, (*path, pool))

    def _pools(self, tag: str, path: tuple[Pool, ...]) -> list[Pool]:
        pools = self._graph.pools_behind(tag) if len(path) < _DEEPEST else []
        # Following a pool that is already blamed under another stage could go on without end.
        elsewhere = [pool for consumer, pool in self.saturated.items() if consumer != tag]
        return [pool for pool in pools if pool not in path and pool not in elsewhere]

    def _span(self, worker: list[Lane]) -> float:
        """The time in which the worker could have worked: not between epochs, and not before."""
        active = max(steady_busy(lane) + lane.gap_ns for lane in worker)
        loop = self._loop
        return max(min(active, loop.total / loop.threads), sum(map(steady_busy, worker)), 1)

    def utilization(self, worker: list[Lane]) -> float:
        busy = sum(map(steady_busy, worker))
        return busy / max(self._span(worker) - self._pauses, busy, 1)

    def _explained(self, pool: Pool, consumers: list[Lane]) -> float:
        """The part of the consumer's wait that the pool's stages account for."""
        busiest = max(pool.workers, key=self.utilization)
        waited = sum(map(steady_self, consumers)) * _waiting_share(consumers)
        waited /= len({lane.owner for lane in consumers})
        # Work that took a tenth of the wait can't explain it, however busy its worker was.
        enough = sum(lane.covered_ns for lane in pool.outermost) / waited if waited else 1.0
        return min(max(self.utilization(busiest), _lockstep(pool, consumers)), enough, 1.0)

    def bottleneck(self) -> str:
        """The largest share, unless fixing it gains nothing while another's would.

        That happens beside a saturated thread, above all one that holds the GIL.
        """
        tags = [tag for tag, share in self.shares.most_common(_CANDIDATES) if share >= _LEAST_SHARE]
        largest: str = self.shares.most_common(1)[0][0]
        if self.gain(largest)[0] > _NO_GAIN:
            return largest
        gains = {tag: self.gain(tag)[0] for tag in tags}
        best = max(gains, key=gains.__getitem__, default=largest)
        return best if gains.get(best, 0) > _CLEAR_GAIN else largest

    def gain(self, fixed: str) -> tuple[float, str | None]:
        """The speed-up if `fixed` took no time, and the stage (or LOOP) that is then the limit."""
        graph, loop = self._graph, self._loop
        stages = by_tag(graph.lanes)
        self._fixed, self._relief = fixed, Relief(graph, stages[fixed], loop.steady / loop.threads)
        self._limits: list[tuple[float, str | None]] = []
        # Workers that run only while the loop waits take nothing from the loop's own work.
        in_step = any(_lockstep(pool, stages[tag]) for tag, pool in self.saturated.items())
        work = loop.work if in_step else _least_work(graph, loop, self._relief)
        chain = graph.chain(graph.inputs)
        # Measuring goes on after the fix, and is part of the wait.
        overhead = max(loop.wait - sum(map(steady_self, chain)), 0)
        times = self._after(chain, loop.steady, ())
        times[LOOP] = (work + overhead) / loop.steady
        self._limits.append(_total(times))
        period, limit = max(self._limits, key=lambda entry: entry[0])
        return 1 / min(max(period, LEAST_PERIOD), 1.0), limit

    def _after(self, chain: list[Lane], span: float, path: tuple[Pool, ...]) -> dict[Any, float]:
        """Each stage's time on one thread after the fix, as a share of today's period."""
        times: dict[Any, float] = Counter()  # type: ignore[assignment]
        for tag, lanes in by_tag(chain).items():
            own, pools = sum(map(steady_self, lanes)), self._pools(tag, path)
            waiting = own * _waiting_share(lanes) if pools else 0.0
            if tag != self._fixed:
                cpu, lengths = cpu_time(lanes), np.diff(figures.timeline(lanes)).ravel()
                times[tag] += self._relief.least(lanes, own - waiting, cpu, lengths, span) / span
            # A pool downstream of the saturated one only seems to be in step with the consumer.
            together, cause = [], self.saturated.get(tag)
            for pool in pools:
                period, limit = self._pool_after(pool, tag, (*path, pool))
                if cause and _lockstep(cause, lanes) and _lockstep(pool, lanes):
                    together.append((period, limit))
                else:
                    self._limits.append((period, limit))
            if together:  # the consumer waits for the slowest of them, and nothing overlaps
                period, limit = max(together, key=lambda entry: entry[0])
                times[limit] += min(period, waiting / span)
        return times

    def _pool_after(self, pool: Pool, tag: str, path: tuple[Pool, ...]) -> tuple[float, str | None]:
        """The pool's period after the fix. Work is taken to spread evenly over its workers."""
        loop = self._loop
        # Not just the time in which they worked: they may have run ahead, and finished early.
        available = len(pool.workers) * loop.steady / loop.threads
        span = max(sum(map(self._span, pool.workers)), available)
        times = self._after(self._graph.chain(pool.outermost), span, path)
        if tag != self._fixed:
            for worker in pool.workers:
                times[tag] += outside_cpu(self._graph, worker, self._span(worker)) / span
        return _total(times)


def gain_without_input(graph: Graph, loop: Loop) -> tuple[float, str | None]:
    """The speed-up if the input took no time, and the stage that slows the loop's own work."""
    stages = by_tag(graph.chain(top for pool in graph.pools for top in pool.outermost))
    if rival := max(stages, key=lambda tag: cpu_time(stages[tag]), default=None):
        relief = Relief(graph, stages[rival], loop.steady / loop.threads)
        if 0 < (work := _least_work(graph, loop, relief)) * _NO_GAIN < loop.work:
            return loop.steady / work, rival
    return loop.steady / loop.work, None


def _least_work(graph: Graph, loop: Loop, relief: Relief) -> float:
    cpu = min(outside_cpu(graph, graph.inputs, loop.steady), loop.work)
    return relief.least(graph.roots, loop.work, cpu, _gaps(graph), loop.steady)


def _gaps(graph: Graph) -> figures.Intervals:
    """The lengths of the loop's latest steps."""
    times = graph.roots[0].timeline
    return times[1:, 0] - times[:-1, 1]


def _pauses(graph: Graph, loop: Loop) -> float:
    """The loop's time in rare long steps, such as an eval, during which any worker runs dry."""
    gaps = _gaps(graph)
    if not len(gaps):
        return 0.0
    usual = float(np.sort(gaps)[len(gaps) // 2]) * NANO * (loop.steps + loop.passes)
    return (loop.work - usual) / loop.threads if loop.work > _PAUSED * usual else 0.0


def _total(times: dict[Any, float]) -> tuple[float, str | None]:
    return sum(times.values()), max(times, key=times.__getitem__, default=LOOP)


def _waiting_share(lanes: list[Lane]) -> float:
    return 1 - (cpu_share(lanes) or 0)


def _lockstep(pool: Pool, consumers: list[Lane]) -> float:
    """Where the pool works only while it is waited for, the part of that wait which it fills."""
    work, waits = figures.timeline(pool.outermost), figures.timeline(consumers)
    if not len(work) or not len(waits):
        return 0.0
    # A timeline holds only the latest elements, so compare from where all of them are whole.
    cut = [a.timeline[0, 0] for a in pool.outermost if 0 < len(a.timeline) < a.elements]
    start = max(waits[:, 0].min(), *cut, 0)
    work, waits = (figures.union(times.clip(start, waits[-1, 1])) for times in (work, waits))
    worked, waited = figures.length(work), figures.length(waits)
    both = figures.common(work, waits)
    period = waits[-1, 1] - start
    # A consumer that waits nearly all the time overlaps everything, in step or not.
    if not both or worked - both > _OUT_OF_STEP * worked * (1 - waited / period):
        return 0.0
    return both / waited
