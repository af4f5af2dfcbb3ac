"""A run's usual rate, and what has changed when a poll falls far below it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.lanes import steady_self
from pipestats.diagnosis.problems.slowdown import Step, unless_starved, whose_time_rose
from pipestats.monitors.rates import Rates
from pipestats.stats import Snapshot, Worker, text
from pipestats.stats.histogram import NANO

_HISTORY = 50  # polls whose median is the usual rate
_LEAST_HISTORY = 2
_SETTLED = 5  # The median of this many polls or more is a rate that the run is held to.


class _Poll(NamedTuple):
    """Seconds for each step."""

    pace: float
    costs: dict[str, float]  # each stage's self time
    starved: dict[Worker, float]  # each thread's wait for a core


@dataclass
class Usual:
    history: tuple[float, ...] = ()
    best: float = 0.0  # the highest usual rate so far
    poll: _Poll | None = None  # one at that rate
    mark: tuple[int, Snapshot] | None = None  # the step of the last poll, and what it saw

    def check(self, step: int, snapshot: Snapshot, rates: Rates | None, most: float) -> list[str]:
        """What to say if the rate is over `most` times below the usual one."""
        mark, self.mark = self.mark, (step, snapshot)
        if not (rates and mark):
            return []
        poll = _between(mark[1], snapshot, step - mark[0], 1 / rates.steps_per_second)
        unit = "rows" if rates.tag else "steps"
        rate, history = getattr(rates, f"{unit}_per_second"), self.history
        usual = sorted(history)[(len(history) - 1) // 2] if len(history) >= _LEAST_HISTORY else 0.0
        # The usual rate never sinks, or it would follow a gradual decline.
        usual = max(usual, self.best)
        self.best = usual if len(history) >= _SETTLED else 0.0
        if rate * most < usual:  # It is kept out of the history.
            said = [f"{text.amount(rate)} {unit}/s, against a usual {text.amount(usual)}"]
            if rates.tag and self.poll and poll.pace > self.poll.pace:
                said.append(_cause(Graph(snapshot.lanes, rates.tag), self.poll, poll))
            return said
        if rate >= usual:
            self.poll = poll
        self.history = (*history[1 - _HISTORY :], rate)
        return []


def _between(earlier: Snapshot, later: Snapshot, steps: int, pace: float) -> _Poll:
    costs: dict[str, float] = {}
    read: Counter[Worker] = Counter()
    starved: Counter[Worker] = Counter()
    for sign, snapshot in ((-1, earlier), (1, later)):
        for lane in snapshot.lanes:
            costs[lane.tag] = costs.get(lane.tag, 0.0) + sign * steady_self(lane) / NANO / steps
            read[lane.owner] += sign * lane.thread_ns
            starved[lane.owner] += sign * lane.thread_starved_ns
    # The waits are read now and then, so the time that was read stands for all of it. It may reach
    # back before the last poll, but new waits are taken to have come since.
    whole = (later.end - earlier.end) * NANO
    shares = {one: starved[one] / max(min(read[one], whole), starved[one], 1) for one in starved}
    return _Poll(pace, costs, {one: pace * share for one, share in shares.items()})


def _cause(graph: Graph, usual: _Poll, slow: _Poll) -> str:
    tag, cause = whose_time_rose(graph, usual.costs, slow.costs, slow.pace - usual.pace)
    in_loop = {lane.owner for lane in graph.roots}
    owners = {lane.owner for lane in graph.lanes if lane.tag == tag} or in_loop
    tags = {lane.tag for lane in graph.lanes if lane.owner in owners}

    def step(poll: _Poll) -> Step:
        own = poll.pace if owners & in_loop else sum(poll.costs.get(one, 0.0) for one in tags)
        return own, sum(poll.starved.get(one, 0.0) for one in owners & in_loop or owners)

    return unless_starved(tag, cause, step(usual), step(slow))[1]
