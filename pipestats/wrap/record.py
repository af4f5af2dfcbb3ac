"""What both paths do with a call's outcome: scan the element and record it, or count the error."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pipestats import measure
from pipestats.aggregators.recording import Delivery, write, write_counts
from pipestats.clock import EPOCH, now
from pipestats.measure.results import CLEAN, Found
from pipestats.notices import pass_signal
from pipestats.stats import Finding, Kind, Measurement, NonFiniteError
from pipestats.stats.histogram import NANO
from pipestats.store import FIRST, LaneWriter, ThreadState, Where, this_thread
from pipestats.wrap import deferred, errors
from pipestats.wrap.fields import Collector, flush_all
from pipestats.wrap.keys import key_in
from pipestats.wrap.open_item import BULK, Item
from pipestats.wrap.probe import Probe, label, plain_index
from pipestats.wrap.slowest import name_slow

_STUCK_SECONDS = 0.5  # A call that Ctrl-C interrupts sooner than this was probably not stuck.

Lanes = Sequence[LaneWriter]


def rows_of(count: Callable[[Any, int], int | None] | None, batch: Any, index: int) -> int | None:
    """A batch's rows by an adapter's counter, which may not fit every batch."""
    try:
        return count(batch, index) if count else None
    except Exception as error:
        pass_signal(error)
        return None


@dataclass(slots=True)
class Outcome:
    """A call that has ended: where it ran, and when."""

    probe: Probe
    lanes: Lanes
    state: ThreadState
    where: Where
    start: float
    end: float
    inner: float  # This many of its seconds passed in nested stages.
    flags: int = 0

    def record(self, m: Measurement, element: Any, index: Any) -> None:
        """Raises only the NonFiniteError that the user asked for."""
        probe, start, end, inner = self.probe, self.start, self.end, self.inner
        try:
            is_clean = False
            if (item := self.state.item) and item.probe is probe and item.unseen is not None:
                item.unseen.append((self.lanes, element, index, end))
                is_clean = True
            elif probe.thinning and probe.thinning.skips(element):
                is_clean = True
            elif probe.fields:
                # The element is gone by the time that a problem is found in it.
                key = probe.name(element, m)
                failures, is_clean = _add_fields(probe, self.state, element, index, key, end)
                m.failures += failures
            if not is_clean and probe.needs_scan():
                waits = probe.raises or probe.listeners
                found = measure.count_nonfinite(element) if waits else measure.scan_later(element)
                if found is not CLEAN:
                    self.note_scan(found, m, element, index)
            if probe.key and self.state.item:
                self.state.item.name_findings(probe, element, m)
            for lane in self.lanes[: probe.direct]:
                if end - start > lane.handle.slow:
                    name_slow(probe, lane, element, index, start, end)
                write(lane, m, start, end, inner, self.flags)
        except Exception as error:
            probe.complain("measuring", error)
            add(self.lanes, "failures", 1)
            return
        finding = m.finding
        if probe.listeners:
            m.latency_seconds, m.self_seconds = end - start, max(end - start - inner, 0.0)
            add(self.lanes, "failures", self._tell("record", m, (start, end, inner, self.flags)))
        if finding and probe.raises:
            raise NonFiniteError(str(finding), finding)

    def record_nothing(
        self, error: BaseException | None, ended: bool, index: Any, argument: Any
    ) -> None:
        """The call gave no element: the stream `ended`, it failed, or it was interrupted."""
        lanes, seconds = self.lanes, self.end - self.start
        if isinstance(error, KeyboardInterrupt):
            for lane in lanes if seconds >= _STUCK_SECONDS else ():
                lane.interrupted(self.start, self.end)
            return  # How long someone waited before giving up says nothing of the stage's pace.
        seconds -= lanes[0].suspended(self.start, self.end) if lanes else 0.0
        add(lanes, "busy_ns", int(seconds * NANO))
        add(lanes, "covered_ns", int(seconds * NANO))
        add(lanes, "self_ns", int(max(seconds - self.inner, 0.0) * NANO))
        if ended:
            deferred.settle(wait=True)
            if self.where[0] is None:  # A nested stream may end for each of another's elements.
                flush_all()
            add(lanes, "closing_ns", int(seconds * NANO))
            for lane in () if self.flags & FIRST else lanes:
                with contextlib.suppress(ValueError, OverflowError):  # The file may be damaged.
                    lane.end_pass(self.start, index if type(index) is int else 0)
        elif isinstance(error, Exception):
            add(lanes[: self.probe.direct], "errors", 1)
            self.probe.guarded("measuring", errors.note, self, error, plain_index(index), argument)
            self._tell("record_error", self.probe.tag, None)

    def _tell(self, method: str, argument: object, timing: Any) -> int:
        """Call a method of the user's own aggregators. Returns how many of them raised."""
        probe, state, failed = self.probe, this_thread(), 0
        outer = state.delivery
        try:
            state.delivery = Delivery(probe.tag, probe.kind, self.where, timing)
            for one in probe.listeners:
                if hook := getattr(one, method, None):
                    what = f"the aggregator {type(one).__name__}"
                    failed += not probe.guarded(what, hook, argument)
        finally:
            state.delivery = outer
        return failed

    def note_scan(self, found: Found, m: Measurement, element: Any, index: Any) -> None:
        """Put a scan's result into `m`, or record it later if an accelerator still has it."""
        probe, item, worker = self.probe, self.state.item, self.state.worker
        probe.found_any = True
        in_item = probe.kind == Kind.CALL and item and item.index is not BULK
        index = item.index if in_item else index
        listed = item and (in_item or item.probe is probe) and item.key(index)
        default_key = None if probe.key else label(listed or key_in(element))
        element = None if probe.key is None else element  # Only `key=` needs it to be kept.

        def note(result: measure.NonFinite, into: Measurement) -> None:
            probe.count(result, into)
            if kind := result.kind:
                key, path, moment = (
                    probe.name(element, into) if probe.key else default_key,
                    result.path or "",
                    self.end + EPOCH,
                )
                into.finding = Finding(
                    probe.tag, plain_index(index), key, path, kind, worker, moment
                )

        def record_later(result: measure.NonFinite) -> None:
            late = Measurement(probe.tag)
            note(result, late)
            for lane in self.lanes:
                write_counts(lane, late)

        if not isinstance(found, measure.NonFinite):
            deferred.add(found, probe, record_later)
            return
        note(found, m)
        if m.finding and in_item and item.probe.key and not probe.key:
            item.keyless = [*item.keyless, *((lane, m.finding) for lane in self.lanes)]


def look(probe: Probe, lane: LaneWriter, element: Any, index: Any, end: float) -> None:
    """The hot path's fields and scan."""
    state = this_thread()
    if (item := state.item) and item.probe is probe and item.unseen is not None:
        item.unseen.append(((lane,), element, index, end))
        return
    if lane.used >= lane.limit:  # A later pause would count this work's time a second time.
        lane.pause(end)
    start = now()
    is_row = type(element) is dict and not (item or probe.scans) and probe.collector
    if not (is_row and probe.collector.add_row(element, (index, None, state.worker, end))):
        _look(probe, state, (lane,), element, index, end)
    lane.measured(now() - start)


def look_at_unseen(item: Item, state: ThreadState) -> None:
    """The fields and scans of a batch's samples, in one go.

    Decoding a sample empties the CPU's caches, so this code would start cold for each of them.
    """
    unseen, item.unseen, start = item.unseen, None, now()
    for seen in unseen or ():
        item.probe.guarded("measuring", _look, item.probe, state, *seen)
    if unseen:
        seconds = now() - start
        state.nested_seconds += seconds
        for lane in unseen[-1][0]:
            lane.measured(seconds)


def _look(
    probe: Probe, state: ThreadState, lanes: Lanes, element: Any, index: Any, end: float
) -> None:
    """It makes no Measurement for an element that is clean."""
    is_clean = False
    if probe.fields:
        failures, is_clean = _add_fields(probe, state, element, index, None, end)
        if failures:
            add(lanes, "failures", failures)
    if not is_clean and probe.needs_scan() and (found := measure.scan_later(element)) is not CLEAN:
        m = Measurement(probe.tag)
        Outcome(probe, lanes, state, lanes[0].where, end, end, 0.0).note_scan(
            found, m, element, index
        )
        for lane in lanes:
            write_counts(lane, m)


def _add_fields(
    probe: Probe, state: ThreadState, element: Any, index: Any, key: Any, end: float
) -> tuple[int, bool]:
    """Returns the number of failures, and whether a scan would find nothing."""
    try:
        if item := state.item:
            in_item = item.index is not BULK and probe.kind == Kind.CALL
            index = item.index if in_item else index
            if item.keys and not probe.key and (in_item or item.probe is probe):
                key = item.key(index)
        place = index if type(index) is int else plain_index(index), key, state.worker, end
        return Collector.of(probe).add(probe, element, place)
    except Exception as error:
        probe.complain("measuring its fields", error)
        return 1, False


def add(lanes: Lanes, counter: str, amount: int) -> None:
    for lane in lanes:
        lane.count(counter, amount)
