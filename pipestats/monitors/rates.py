"""Rates between a monitor's polls, over the time that its mode's steps took."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from pipestats.aggregators import InMemoryAggregator
from pipestats.aggregators.memory import poll, store_behind
from pipestats.clock import now
from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.lanes import steady_busy
from pipestats.monitors.base import EveryN
from pipestats.stats import StageStats
from pipestats.stats.histogram import NANO


@dataclass(frozen=True)
class Rates:
    """What passed since the last poll. Without a stage (`tag` is None), only steps are known."""

    tag: str | None
    seconds: float
    steps_per_second: float
    elements_per_second: float
    rows_per_second: float
    bytes_per_second: float | None  # None where the stage took no sizes
    wait_fraction: float


class _Totals(NamedTuple):
    elements: float = 0
    rows: float = 0
    sized: float = 0
    size_bytes: float = 0
    skipped: float = 0
    wait: float = 0

    @classmethod
    def of(cls, stage: StageStats) -> _Totals:
        wait = sum(map(steady_busy, stage.lanes)) / NANO
        sizes = stage.size_bytes
        return cls(stage.elements, stage.rows, sizes.count, sizes.sum, stage.skipped, wait)

    def less(self, other: _Totals) -> _Totals:
        return _Totals(*(a - b for a, b in zip(self, other, strict=True)))


class _Reading(NamedTuple):
    tag: str | None
    step: int
    untimed: int
    seconds: float
    totals: _Totals
    moment: float


class RateMonitor(EveryN):
    """A mode's first poll only takes a reading to compare with, so no rate includes start-up."""

    _tag: str | None = None
    _reading: _Reading | None = None
    _aside: _Totals | None = None  # the totals when another mode took over
    _PER_MODE = (*EveryN._PER_MODE, "_reading", "_aside")

    def _rates(self, step: int) -> Rates | None:
        tag = self._stage()
        totals = self._totals(tag)
        if tag != self._tag and not totals.elements:  # it records into another aggregator
            tag = None
        seconds = self.run._clock.seconds[self._mode] if self.run else now()
        untimed = self.run._clock.untimed[self._mode] if self.run else 0
        reading = _Reading(tag, step, untimed, seconds, totals, now())
        before, self._reading = self._reading, reading
        if before is None or before.tag != tag or self._was_suspended(before.moment):
            return None
        steps, seconds = step - before.step, seconds - before.seconds
        timed = steps - (untimed - before.untimed)
        if timed <= 0 or seconds <= 0:
            return None
        new = totals.less(before.totals)
        whole = seconds * steps / timed  # had the untimed steps kept the others' pace
        # Elements that the budget left unsized are taken to be like the others.
        sample = totals if new.skipped and not new.sized else new
        size_bytes = new.size_bytes + new.skipped * sample.size_bytes / (sample.sized or 1)
        return Rates(
            tag,
            seconds,
            steps / whole,
            (new.elements if tag else steps) / whole,
            new.rows / whole,
            size_bytes / whole if sample.sized or (tag and not new.elements) else None,
            min(max(new.wait / seconds, 0.0), 1.0),
        )

    def _was_suspended(self, since: float) -> bool:
        store = None if self._off() else store_behind(self._source())
        spans = store.suspensions.until(now(), final=False) if store else ()
        return any(start < end > since for start, end in spans)

    def _stage(self) -> str | None:
        if self._tag or self._off():
            return self._tag
        source = self._source()
        if self.run and (root := self.run._roots.get(self._mode)):
            return (source._prefix if isinstance(source, InMemoryAggregator) else "") + root
        if self._reading and self._reading.tag:
            return self._reading.tag
        # Someone else owns the loop: the stage that moved last on this thread feeds it.
        lanes = source.snapshot().lanes
        graph = Graph(lanes)
        peers = [a for a in lanes for root in graph.roots if a.identity == root.identity]
        return max(peers, key=lambda lane: lane.last).tag if peers else None

    def _totals(self, tag: str | None) -> _Totals:
        stage = poll(self._source(), [tag]).get(tag) if tag and not self._off() else None
        return _Totals.of(stage) if stage else _Totals()

    def _switch(self, mode: str) -> None:
        """What another mode draws from the same stage is no part of this one's rate."""
        if self._reading:
            self._aside = self._totals(self._reading.tag)
        super()._switch(mode)
        if self._reading and self._aside:
            own = self._aside.less(self._reading.totals)
            self._reading = self._reading._replace(totals=self._totals(self._reading.tag).less(own))
