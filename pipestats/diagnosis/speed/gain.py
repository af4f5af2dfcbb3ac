"""A model of the run: how long would it take if one stage took no time?

A thread takes the sum of its stages' times. A pool that runs ahead of its consumer takes that sum
over its workers, and the slowest thread or pool sets the pace. A pool that works only while it is
waited for adds to its consumer's time instead. Nothing is quicker than all of the CPU time over the
cores. Start-up and closing overlap with nothing, and neither does the time outside the loop.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.graph import Graph, Pool
from pipestats.diagnosis.lanes import by_tag, steady_self, waiting_share
from pipestats.diagnosis.speed.blame import Blame, lockstep
from pipestats.diagnosis.speed.contention import Relief, cpu_time, outside_cpu
from pipestats.diagnosis.speed.loop import Loop, Times, checking, edges
from pipestats.stats import Lane

NO_GAIN = 1.15  # A smaller speed-up can't be told from noise.
_LEAST_TIME = 1e-4  # No fix is taken to leave less than this share of the time.

_LOOP = None  # As a limit, it stands for the loop's own work.


class Gain(NamedTuple):
    whole: float  # the speed-up of the whole run
    in_loop: float  # that of the loop alone
    limit: str | None  # the stage that then sets the pace; None is the loop's own work
    steady: float = 1.0  # the speed-up of the loop's steps, without start-up


def gain_of(
    loop: Loop, left: float, limit: str | None, elsewhere: float = 0.0, checks: float = 0.0
) -> Gain:
    """The loop's time shrinks to `left`, and the time outside it by `elsewhere`.

    A gain is that of the program without costly measuring, of which `checks` lay in the loop.
    """
    total = loop.total - checks
    left = min(max(left, _LEAST_TIME * total), total)
    before = max(loop.outside - loop.checking, 0.0)
    outside = max(before - elsewhere, 0.0)
    measuring = min(loop.measuring - loop.checking, outside)
    whole = (total + before) / (left + outside)
    return Gain(whole, (total + measuring) / (left + measuring), limit)


class Model:
    """The run without the time of the stage `fixed`."""

    def __init__(self, blame: Blame, fixed: str, cores: float) -> None:
        self._graph, self._loop, self._blame = blame.graph, blame.loop, blame
        self._fixed, self._cores = fixed, cores
        self._stages = by_tag(self._graph.lanes)
        self._relief = Relief(self._graph, self._stages[fixed], self._loop)
        self._limits: list[tuple[float, str | None]] = []  # of the pools that run ahead
        self._seen: set[int] = set()
        self._cpu = Times()

    def gain(self, in_body: float = 0.0) -> Gain:
        """`in_body` is the stage's part of the loop's own work."""
        graph, loop = self._graph, self._loop
        # Workers that run only while the loop waits take nothing from the loop's own work.
        pools = self._blame.saturated.items()
        in_step = any(lockstep(pool, self._stages[tag]) for tag, pool in pools)
        work = loop.work if in_step or in_body else self._relief.least_work()
        chain = graph.chain(graph.inputs)
        times = self._thread(chain, 1, loop.steady, ())
        # The usual measuring goes on after the fix, and is part of the wait.
        measuring = max(loop.wait - sum(map(steady_self, chain)), 0)
        checks = min(checking(chain) - checking(graph.inputs), measuring)
        times[_LOOP] = max(work - in_body, 0.0) + measuring - checks
        self._cpu[_LOOP] = min(outside_cpu(graph, graph.inputs, loop.steady), times[_LOOP])
        limits = [(times.total, times.largest), *self._limits]
        if self._cores:
            limits.append((self._cpu.total / self._cores * loop.threads, self._cpu.largest))
        if self._fixed in (turns := self._blame.under_gil):  # The rest still takes turns.
            rest = Times({tag: time for tag, time in turns.items() if tag != self._fixed})
            limits += [(loop.steady * rest.total / turns.total, rest.largest)] if rest else []
        steady, limit = max(limits, key=lambda entry: entry[0])
        paid = loop.startup + loop.closing - edges(graph, graph.inputs)[self._fixed]
        left = min(steady, loop.steady) + max(paid, 0.0)
        gain = gain_of(loop, left, limit, 0.0 if in_body else self._elsewhere(), checks)
        before = loop.steady + loop.filling.total - checks
        after = min(steady, loop.steady) + loop.filling.total - loop.filling.get(self._fixed, 0.0)
        return gain._replace(steady=before / max(after, _LEAST_TIME * before))

    def _thread(self, chain: list[Lane], size: float, span: float, path: tuple[Pool, ...]) -> Times:
        """Each stage's time after the fix, where `size` threads share this chain's work."""
        times = Times()
        self._seen.update(map(id, chain))
        for tag, lanes in by_tag(chain).items():
            own, pools = sum(map(steady_self, lanes)), self._blame.pools(tag, path)
            waiting = own * waiting_share(lanes) if pools else 0.0
            if tag != self._fixed:
                cpu, lengths = cpu_time(lanes), np.diff(figures.timeline(lanes)).ravel()
                least = self._relief.least(lanes, own - waiting, cpu, lengths, span)
                turns = self._blame.under_gil
                times[tag] += (
                    min(least, cpu) if tag in turns and self._fixed in turns else least
                ) / size
                self._cpu[tag] += cpu
            # A pool downstream of the saturated one only seems to be in step with the consumer.
            together, cause = [], self._blame.saturated.get(tag)
            for pool in pools:
                behind = self._pool(pool, tag, (*path, pool))
                if cause and lockstep(cause, lanes) and lockstep(pool, lanes):
                    together.append(behind)
                else:
                    self._limits.append((behind.total, behind.largest))
            if together:  # The consumer waits for the slowest of them, and nothing overlaps.
                slowest = max(together, key=lambda behind: behind.total)
                times[slowest.largest] += min(slowest.total, waiting / size)
        return times

    def _pool(self, pool: Pool, consumer: str, path: tuple[Pool, ...]) -> Times:
        """Work is taken to spread evenly over the pool's workers."""
        graph, loop = self._graph, self._loop
        # Workers that started early, or began in start-up, had more time than the loop's steps.
        least = len(pool.workers) * loop.steady / loop.threads
        span = max(sum(map(self._blame.available, pool.workers)), least)
        size = span / loop.steady
        times = self._thread(graph.chain(pool.outermost), size, span, path)
        if consumer != self._fixed:
            cpu = sum(outside_cpu(graph, one, self._blame.available(one)) for one in pool.workers)
            times[consumer] += cpu / size
            self._cpu[consumer] += cpu
        return times

    def _elsewhere(self) -> float:
        """The stage's time in the other loops on this loop's threads."""
        graph, owners = self._graph, {lane.owner for lane in self._graph.roots}
        others = [lane for lane in self._stages[self._fixed] if id(lane) not in self._seen]
        saved = sum(figures.own(lane) for lane in others if lane.owner in owners)
        for pool in graph.pools:
            waits = [a for a in self._stages.get(pool.consumer or "", ()) if a.owner in owners]
            chain = graph.chain(pool.outermost)
            work = sum(figures.own(a) for a in others if any(a is lane for lane in chain))
            saved += min(work / len(pool.workers), sum(map(figures.own, waits)))
        return saved


def without_input(graph: Graph, loop: Loop, in_body: float = 0.0) -> tuple[Gain, str | None]:
    """The gain if the input took no time, and the stage that slows the loop's own work."""
    stages = by_tag(graph.chain(top for pool in graph.pools for top in pool.outermost))
    rival = max(stages, key=lambda tag: cpu_time(stages[tag]), default=None)
    if rival and not in_body:
        work = Relief(graph, stages[rival], loop).least_work()
        if 0 < work * NO_GAIN < loop.work:
            return gain_of(loop, work, _LOOP), rival
    return gain_of(loop, loop.work - in_body, _LOOP), None
