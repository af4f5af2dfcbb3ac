"""Whose time the loop's wait is, and what removing a stage's time could gain."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.contention import Relief, cpu_time, outside_cpu
from pipestats.diagnosis.graph import Crew, Graph
from pipestats.diagnosis.lanes import by_tag, cpu_share, elements, steady_busy, steady_self
from pipestats.stats import Lane

_NO_GAIN = 1.15
_DEEPEST = 20  # queues behind queues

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
    seats: int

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
            len({lane.seat for lane in roots}) or 1,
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
        self.unwrapped: Any = Counter()  # the part of a tag's share that no feeder explains
        self.saturated: dict[str, Crew] = {}  # by consumer
        self._pauses = _pauses(graph, loop)
        chain = graph.chain(graph.inputs)
        total = sum(map(steady_self, chain))
        if total:
            self._spread(chain, 1 / total, ())

    def _spread(self, chain: list[Lane], weight: float, path: tuple[Crew, ...]) -> None:
        for tag, lanes in by_tag(chain).items():
            own, crews = sum(map(steady_self, lanes)) * weight, self._crews(tag, path)
            waiting = own * _waiting_share(lanes) if crews else 0.0
            self.shares[tag] += own - waiting
            if not waiting:
                continue
            crew = max(crews, key=lambda crew: self._explained(crew, lanes))
            explained = self._explained(crew, lanes)
            self.shares[tag] += waiting * (1 - explained)
            self.unwrapped[tag] += waiting * (1 - explained)
            self.saturated[tag] = crew
            # Workers that a straggler holds back are idle, and not to blame.
            most = max(map(self.utilization, crew.seats))
            busy = [a for seat in crew.seats if self.utilization(seat) >= 0.7 * most for a in seat]
            behind = self._graph.chain(busy)
            if total := sum(map(steady_self, behind)):
                self._spread(behind, waiting * explained / total, (*path, crew))

    def _crews(self, tag: str, path: tuple[Crew, ...]) -> list[Crew]:
        crews = self._graph.feeders(tag) if len(path) < _DEEPEST else []
        return [crew for crew in crews if crew not in path and crew not in self._elsewhere(tag)]

    def _elsewhere(self, tag: str) -> list[Crew]:
        """Crews already charged under another stage; following them again could be endless."""
        return [crew for consumer, crew in self.saturated.items() if consumer != tag]

    def _span(self, seat: list[Lane]) -> float:
        """The time in which the worker could have worked: not between epochs, and not before."""
        active = max(steady_busy(lane) + lane.gap_ns for lane in seat)
        loop = self._loop
        return max(min(active, loop.total / loop.seats), sum(map(steady_busy, seat)), 1)

    def utilization(self, seat: list[Lane]) -> float:
        busy = sum(map(steady_busy, seat))
        return busy / max(self._span(seat) - self._pauses, busy, 1)

    def _explained(self, crew: Crew, consumers: list[Lane]) -> float:
        """The part of the consumer's wait that the crew's stages account for."""
        busiest = max(crew.seats, key=self.utilization)
        waited = sum(map(steady_self, consumers)) * _waiting_share(consumers)
        waited /= len({lane.seat for lane in consumers})
        # Work that took a tenth of the wait can't explain it, however busy its worker was.
        enough = sum(lane.covered_ns for lane in crew.tops) / waited if waited else 1.0
        return min(max(self.utilization(busiest), _lockstep(crew, consumers)), enough, 1.0)

    def bottleneck(self) -> str:
        """The largest share, unless fixing it gains nothing while another's would.

        That happens beside a saturated thread, above all one that holds the GIL.
        """
        tags = [tag for tag, share in self.shares.most_common(3) if share >= 0.1]
        largest: str = self.shares.most_common(1)[0][0]
        if self.gain(largest)[0] > _NO_GAIN:
            return largest
        gains = {tag: self.gain(tag)[0] for tag in tags}
        best = max(gains, key=gains.__getitem__, default=largest)
        return best if gains.get(best, 0) > _NO_GAIN**2 else largest

    def gain(self, fixed: str) -> tuple[float, str | None]:
        """The speed-up if `fixed` took no time, and the stage (or LOOP) that is then the limit."""
        graph, loop = self._graph, self._loop
        stages = by_tag(graph.lanes)
        self._fixed, self._relief = fixed, Relief(graph, stages[fixed], loop.steady / loop.seats)
        self._limits: list[tuple[float, str | None]] = []
        # Workers that run only while the loop waits take nothing from the loop's own work.
        in_step = any(_lockstep(crew, stages[tag]) for tag, crew in self.saturated.items())
        work = loop.work if in_step else _least_work(graph, loop, self._relief)
        chain = graph.chain(graph.inputs)
        # Measuring goes on after the fix, and is part of the wait.
        overhead = max(loop.wait - sum(map(steady_self, chain)), 0)
        times = self._after(chain, loop.steady, ())
        times[LOOP] = (work + overhead) / loop.steady
        self._limits.append(_total(times))
        period, limit = max(self._limits, key=lambda entry: entry[0])
        return 1 / min(max(period, 1e-4), 1.0), limit

    def _after(self, chain: list[Lane], span: float, path: tuple[Crew, ...]) -> dict[Any, float]:
        """Each stage's time on one thread after the fix, as a share of today's period."""
        times: dict[Any, float] = Counter()  # type: ignore[assignment]
        for tag, lanes in by_tag(chain).items():
            own, crews = sum(map(steady_self, lanes)), self._crews(tag, path)
            waiting = own * _waiting_share(lanes) if crews else 0.0
            if tag != self._fixed:
                cpu, lengths = cpu_time(lanes), np.diff(figures.timeline(lanes)).ravel()
                times[tag] += self._relief.least(lanes, own - waiting, cpu, lengths, span) / span
            # A crew downstream of the saturated one only seems to be in step with the consumer.
            together, cause = [], self.saturated.get(tag)
            for crew in crews:
                period, limit = self._crew_after(crew, tag, (*path, crew))
                if cause and _lockstep(cause, lanes) and _lockstep(crew, lanes):
                    together.append((period, limit))
                else:
                    self._limits.append((period, limit))
            if together:  # the consumer waits for the slowest of them, and nothing overlaps
                period, limit = max(together, key=lambda entry: entry[0])
                times[limit] += min(period, waiting / span)
        return times

    def _crew_after(self, crew: Crew, tag: str, path: tuple[Crew, ...]) -> tuple[float, str | None]:
        """The crew's period after the fix. Work is taken to spread evenly over its workers."""
        loop = self._loop
        # Not just the time in which they worked: they may have run ahead, and finished early.
        span = max(sum(map(self._span, crew.seats)), len(crew.seats) * loop.steady / loop.seats)
        times = self._after(self._graph.chain(crew.tops), span, path)
        if tag != self._fixed:
            for seat in crew.seats:
                times[tag] += outside_cpu(self._graph, seat, self._span(seat)) / span
        return _total(times)


def gain_without_input(graph: Graph, loop: Loop) -> tuple[float, str | None]:
    """The speed-up if the input took no time, and the stage that slows the loop's own work."""
    stages = by_tag(graph.chain(top for crew in graph.crews for top in crew.tops))
    if rival := max(stages, key=lambda tag: cpu_time(stages[tag]), default=None):
        relief = Relief(graph, stages[rival], loop.steady / loop.seats)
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
    usual = (
        float(np.sort(gaps)[len(gaps) // 2]) * 1e9 * (loop.steps + loop.passes)
        if len(gaps)
        else loop.work
    )
    return (loop.work - usual) / loop.seats if loop.work > 1.5 * usual else 0.0


def _total(times: dict[Any, float]) -> tuple[float, str | None]:
    return sum(times.values()), max(times, key=times.__getitem__, default=LOOP)


def _waiting_share(lanes: list[Lane]) -> float:
    return 1 - (cpu_share(lanes) or 0)


def _lockstep(crew: Crew, consumers: list[Lane]) -> float:
    """Where the crew works only while it is waited for, the part of that wait which it fills."""
    work, waits = figures.timeline(crew.tops), figures.timeline(consumers)
    if not len(work) or not len(waits):
        return 0.0
    start = max(
        waits[:, 0].min(), *(a.timeline[0, 0] for a in crew.tops if len(a.timeline) > 99), 0
    )
    work, waits = (figures.union(times.clip(start, waits[-1, 1])) for times in (work, waits))
    worked, waited = figures.length(work), figures.length(waits)
    both = figures.common(work, waits)
    period = waits[-1, 1] - start
    # A consumer that waits nearly all the time overlaps everything, in step or not.
    if not both or worked - both > 0.1 * worked * (1 - waited / period):
        return 0.0
    return both / waited
