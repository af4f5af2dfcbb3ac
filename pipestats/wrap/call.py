"""The general path: one call into a stage, from its start to its record.

Self time comes from running totals on the thread's seat: a call notes `billed` as it begins, and
whatever was added by its end ran inside it. Calls that may be suspended (awaited ones, and spans
in a task) keep a total of their own instead, and find each other through a context variable.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from pipestats import measure
from pipestats.aggregators.seats import Seat, Site, current_seat
from pipestats.aggregators.store import LaneWriter, layout
from pipestats.aggregators.store.lane import Slot
from pipestats.aggregators.store.layout import EPOCH, FIRST, STARTUP, now
from pipestats.stats import Finding, Measurement, NonFiniteError
from pipestats.stats.histogram import NANO
from pipestats.wrap import deferred
from pipestats.wrap.probe import Probe, label

cpu_now = time.thread_time
_QUICK_SIZING = 10e-6  # slower sizing stays on this path, where its cost is measured

_suspendable: ContextVar[Call | None] = ContextVar("pipestats_call", default=None)
awaiting: set[Call] = set()  # the open awaited calls, for their stacks


class _Tasks(Site):
    """A thread's site while suspendable calls are open on it: it sends all calls this way."""

    __slots__ = ("open", "outer")

    def __init__(self, outer: Site) -> None:
        super().__init__(outer.tag, outer.kind, lasting=False)
        self.outer, self.open = outer, 0


def running_task() -> Any:
    asyncio = sys.modules.get("asyncio.tasks")
    loop = asyncio and sys.modules["asyncio.events"]._get_running_loop()
    return asyncio.current_task(loop) if asyncio and loop else None


class Call:
    """`begin`, then either `stop` and `produce`, or `abort`. After any step, `close` is safe."""

    # Defaults, so that a call stores only what differs.
    is_open = False
    suspends = False
    flags = 0
    start = end = 0.0
    carried = carried_inner = 0.0
    inner = 0.0
    cpu = -1.0
    lanes: Sequence[LaneWriter] = ()
    slots: Sequence[Slot] = ()
    above: Call | None = None  # the suspendable call that this one is nested in
    tasks: _Tasks | None = None
    task: Any = None
    awaitable: Any = None
    keyless: Sequence[tuple[Sequence[LaneWriter], Finding]] = ()
    seat: Seat
    site: Site
    outer: Site

    def __init__(self, probe: Probe, index: Any = None) -> None:
        """An `index` of None takes the next position among this thread's calls."""
        self.probe, self.index = probe, index

    def begin(self, first: bool = False, suspends: bool = False) -> None:
        entered = now()
        probe, seat = self.probe, current_seat()
        outer = seat.site
        while type(outer) is _Tasks and not outer.open:
            outer = seat.site = outer.outer
        self.seat, self.outer, self.task = seat, outer, running_task()
        caller, consumer = outer.tag, seat.consumer
        if suspends or type(outer) is _Tasks:
            caller, consumer = self._place_among_tasks(suspends)
        self.nested = caller is not None
        self.where = caller, (None if self.nested else consumer), suspends
        lanes = self.lanes = self._find_lanes(seat)
        site = self.site = lanes[0].site if lanes else Site(probe.tag, probe.kind, lasting=False)
        if self.index is None:
            self.index, site.index = site.index, site.index + 1
            outer.callees.add(site) if site.lasting else None
        if first:
            for callee in site.callees:
                callee.index = 0
        if first or (lanes and lanes[0].fresh and probe.kind != "span"):
            self.flags = FIRST
        # Only the outermost stage's first element is start-up: an inner one may restart often.
        self.was_starting, self.item = seat.starting, seat.item
        if seat.starting or (self.flags and (not self.nested or outer.kind == "span")):
            self.flags |= STARTUP
        self.billed, self.idle = seat.billed, seat.idle
        self.slots = slots = [lane.free_slot() for lane in lanes]
        self.is_open = True
        if suspends:
            self._open_among_tasks()
        else:
            site.in_loop = self.task is not None
            seat.site, seat.starting = site, self.flags >= STARTUP and probe.kind != "span"
            if probe.kind == "item":
                seat.item = self
            if lanes and (lanes[0].sample or not lanes[0].quick):
                self.cpu = cpu_now()
        position = self.index if type(self.index) is int and 0 <= self.index < 2**63 else -1
        self.entered, self.start = entered, now()
        for slot in slots:
            slot.index[0], slot.began[0] = position, self.start

    def _find_lanes(self, seat: Seat) -> list[LaneWriter]:
        try:
            return [handle.lane(seat, *self.where) for handle in self.probe.handles]
        except Exception as error:
            self.probe.complain("its store", error)
            return []

    def _place_among_tasks(self, suspends: bool) -> tuple[str | None, str | None]:
        above, outer = _suspendable.get(), self.outer
        if above and above.is_open and above.seat is self.seat:
            if above.task is self.task is not None:
                self.above = above
                return above.probe.tag, None
            return None, above.probe.tag  # time is never subtracted across tasks
        if suspends:
            return None, (outer.kind != "span" and outer.tag) or self.seat.consumer
        return outer.tag, self.seat.consumer

    def _open_among_tasks(self) -> None:
        self.suspends, self.previous = True, _suspendable.get()
        while (
            self.previous and not self.previous.is_open
        ):  # or a chain of tasks would never be freed
            self.previous = self.previous.previous
        tasks = self.outer if type(self.outer) is _Tasks else _Tasks(self.outer)
        self.seat.site, self.tasks, tasks.open = tasks, tasks, tasks.open + 1
        _suspendable.set(self)
        awaiting.add(self)

    def stop(self) -> None:
        self.end = now()
        seat = self.seat
        if not self.suspends:
            self.inner = min(max(seat.billed - self.billed, 0.0), self.end - self.start)
        if seat is not current_seat():  # a span in a generator that another thread resumed
            self.lanes_begun, self.lanes = self.lanes, self._find_lanes(current_seat())
        elif self.cpu >= 0:
            self._sample_cpu(seat, cpu_now())

    def _sample_cpu(self, seat: Seat, cpu: float) -> None:
        elapsed = self.end - self.start
        idle = max(elapsed - (cpu - self.cpu), 0.0)
        own = elapsed - self.inner
        own_idle = min(max(idle - (seat.idle - self.idle), 0.0), own)
        outside = self.cpu - seat.cpu_mark if seat.cpu_mark and not self.nested else 0.0
        seat.idle = self.idle + idle
        if not self.nested:
            seat.cpu_mark = cpu
        if self.flags < STARTUP:
            for lane in self.lanes:
                words, lane.sample = lane.words, False
                words[layout.SAMPLES] += 1
                words[layout.SAMPLED] += int(own * NANO)
                words[layout.CPU] += int((own - own_idle) * NANO)
                if not self.flags:
                    words[layout.OUTSIDE_CPU] += int(max(outside, 0.0) * NANO)

    def produce(self, element: Any, rows: int | None = None) -> None:
        """Record the element. Raises only the NonFiniteError that the user asked for."""
        self._record(element, self.index, rows, self.start - self.carried, self.end, 1)

    def produce_each(self, elements: Sequence[Any], indices: Sequence[Any]) -> None:
        """Record a bulk read, whose time is shared out evenly."""
        share = (self.end - self.start) / len(elements)
        for number, (element, index) in enumerate(zip(elements, indices, strict=True)):
            start = self.start + number * share
            self._record(element, index, None, start, start + share, len(elements))
            self.flags &= ~FIRST

    def _record(
        self, element: Any, index: Any, rows: int | None, start: float, end: float, parts: int
    ) -> None:
        probe, m = self.probe, None
        probe.used = True
        try:
            m = probe.measure(element, rows)
            inner = min((self.inner + self.carried_inner) / parts, end - start)
            if probe.scans:
                self._scan(element, index, m)
            if self.keyless and parts == 1:
                key = probe.name(element, m)
                for lanes, keyless in self.keyless:
                    for lane in lanes:
                        lane.found(replace(keyless, key=key))
            for lane in self.lanes:
                lane.record(start, end, inner, self.flags, m)
                lane.fresh = False
                if not self.flags:
                    lane.seen, lane.spent = lane.seen + 1, lane.spent + end - start
            m.latency_seconds, m.self_seconds = end - start, end - start - inner
        except Exception as error:
            probe.complain("measuring", error)
            self._add(layout.FAILURES, 1)
            return
        finding = m.finding
        for other in probe.others:
            if not probe.guarded(f"the aggregator {type(other).__name__}", other.record, m):
                self._add(layout.FAILURES, 1)
        if finding and probe.raises:
            raise NonFiniteError(str(finding), finding)

    def _scan(self, element: Any, index: Any, m: Measurement) -> None:
        probe, item = self.probe, self.item
        within_item = probe.kind == "call" and item is not None and item.index is not BULK
        index, worker = item.index if within_item else index, self.seat.worker
        moment = now() + EPOCH

        def note(found: measure.NonFinite, m: Measurement, element: Any) -> None:
            probe.count(found, m)
            if found.kind:
                key, path = probe.name(element, m), found.path or ""
                m.finding = Finding(probe.tag, _label(index), key, path, found.kind, worker, moment)

        waits = probe.raises or probe.others
        found = measure.count_nonfinite(element) if waits else measure.scan_later(element)
        deferred.settle(wait=False)
        if not isinstance(found, measure.NonFinite):
            deferred.add(found, probe, self.lanes, note, element if probe.key else None)
            return
        note(found, m, element)
        if m.finding and within_item and not probe.key and item.probe.key:
            item.keyless = [*item.keyless, (self.lanes, m.finding)]

    def abort(self, error: BaseException | None, ends: type[BaseException] | None = None) -> None:
        """The call gave no element. An `error` of the type `ends` is the stream's end."""
        if not self.is_open or self.end or not self.start:
            return  # it is our own code that raised or was interrupted
        self.stop()
        probe, elapsed = self.probe, self.end - self.start + self.carried
        ended = ends is not None and isinstance(error, ends)
        self._add(layout.BUSY, int(elapsed * NANO))
        self._add(layout.SELF, int(max(elapsed - self.inner - self.carried_inner, 0.0) * NANO))
        if ended:
            deferred.settle(wait=True)
            self._add(layout.CLOSING, int(elapsed * NANO))
            for lane in self.lanes:
                if not self.flags and lane.used and probe.kind != "item":
                    self._add_last_gap(lane)
        elif isinstance(error, Exception):
            self._add(layout.ERRORS, 1)
            for other in probe.others:
                if hook := getattr(other, "record_error", None):
                    probe.guarded(f"the aggregator {type(other).__name__}", hook, probe.tag)

    def _add_last_gap(self, lane: LaneWriter) -> None:
        last = lane.ends[lane.used - 1]
        if last != lane.ended:  # an exhausted iterator may be asked again
            lane.ended = last
            lane.words[layout.GAP] += int(max(self.start - last, 0.0) * NANO)

    def _add(self, word: int, amount: int) -> None:
        for lane in self.lanes:
            try:  # noqa: SIM105 (only a damaged file makes a word overflow)
                lane.words[word] += amount
            except ValueError:
                pass

    def close(self) -> None:
        """Leave the stage. Can be run again if it is interrupted."""
        if not self.is_open:
            return
        seat, closed = self.seat, now()
        for slot in self.slots:
            slot.began[0] = 0.0
        total = closed - self.entered  # so that measuring is billed to no stage
        if self.suspends:
            self._close_among_tasks()
        elif self.probe.kind != "span" or seat.site is self.site:
            seat.site, seat.starting, seat.item = self.outer, self.was_starting, self.item
            seat.billed = self.billed if self.above else self.billed + total
        if self.above:
            self.above.inner += total
        self.is_open, seat.finished = False, self.probe.tag
        for lane, slot in zip(vars(self).get("lanes_begun", self.lanes), self.slots, strict=False):
            if slot is not lane.slot:
                lane.spare.append(slot)
        if self.end:
            self._add(layout.MEASURING, int((total - (self.end - self.start)) * NANO))
            if self.probe.plain and self.lanes:
                self._promote(self.lanes[0], closed - self.end)

    def _promote(self, lane: LaneWriter, measuring: float) -> None:
        usual = not (self.suspends or self.flags or lane.fresh) and self.site is not self.outer
        if (
            usual
            and lane.quick
            and self.outer.lasting
            and self.cpu < 0
            and measuring < _QUICK_SIZING
        ):
            lane.measuring = min(measuring / 4, 1e-6)  # the hot path's usual share of this one's
            self.probe.quick[self.outer] = lane

    def _close_among_tasks(self) -> None:
        awaiting.discard(self)
        if _suspendable.get() is self:
            _suspendable.set(self.previous)
        tasks, self.tasks, self.awaitable, self.task = self.tasks, None, None, None
        if tasks:
            tasks.open -= 1
            if not tasks.open and self.seat.site is tasks:
                self.seat.site = tasks.outer


BULK = object()  # the index of a call that reads many items


def _label(index: Any) -> int | str | None:
    """A dataset's index, unless it is a list of them or something else that could be large."""
    if isinstance(index, str) or (hasattr(index, "__index__") and not getattr(index, "ndim", 0)):
        return label(index if isinstance(index, str) else index.__index__())
    return None
