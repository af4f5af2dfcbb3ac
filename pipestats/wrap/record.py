"""What both paths do with a call's outcome: scan the element and record it, or count the error."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pipestats import measure
from pipestats.aggregators.recording import Delivery, write, write_finding
from pipestats.clock import EPOCH
from pipestats.measure.results import CLEAN
from pipestats.notices import pass_signal
from pipestats.stats import Finding, Kind, Measurement, NonFiniteError
from pipestats.stats.histogram import NANO
from pipestats.store import LaneWriter, ThreadState, this_thread
from pipestats.wrap import deferred
from pipestats.wrap.probe import Probe, label

BULK = object()  # the index of a call that reads many items

_WORTH_TELLING = 0.5  # seconds that an interrupted call has taken

Lanes = Sequence[LaneWriter]


class Item:
    """An open read from a map-style dataset. Functions inside it take its index and its key."""

    __slots__ = ("index", "keyless", "probe")

    def __init__(self, probe: Probe, index: Any) -> None:
        self.probe, self.index = probe, index
        self.keyless: Sequence[tuple[Lanes, Finding]] = ()


def rows_of(count: Callable[[Any, int], int | None] | None, batch: Any, index: int) -> int | None:
    """A batch's rows by an adapter's counter, which may not fit every batch."""
    try:
        return count(batch, index) if count else None
    except Exception as error:
        pass_signal(error)
        return None


def record(
    probe: Probe,
    lanes: Lanes,
    state: ThreadState,
    where: Any,
    m: Measurement,
    element: Any,
    index: Any,
    timing: Any,
) -> None:
    """Raises only the NonFiniteError that the user asked for."""
    start, end, inner, _ = timing
    try:
        if probe.scans:
            waits = probe.raises or probe.listeners
            found = measure.count_nonfinite(element) if waits else measure.scan_later(element)
            if found is not CLEAN:
                _found(found, probe, lanes, state, m, element, index, end)
        if probe.key and (item := state.item) and item.keyless and item.probe is probe:
            key = probe.name(element, m)
            for theirs, keyless in item.keyless:
                for lane in theirs:
                    write_finding(lane, replace(keyless, key=key))
        for lane in lanes[: probe.direct]:
            write(lane, m, *timing)
    except Exception as error:
        probe.complain("measuring", error)
        add(lanes, "failures", 1)
        return
    finding = m.finding
    if probe.listeners:
        m.latency_seconds, m.self_seconds = end - start, max(end - start - inner, 0.0)
        failed = _tell(probe, "record", m, Delivery(probe.tag, probe.kind, where, timing))
        add(lanes, "failures", failed)
    if finding and probe.raises:
        raise NonFiniteError(str(finding), finding)


def _tell(probe: Probe, method: str, argument: object, delivery: Delivery) -> int:
    """Call a method of the user's own aggregators. Returns how many of them raised."""
    state, failed = this_thread(), 0
    outer = state.delivery
    try:
        state.delivery = delivery
        for one in probe.listeners:
            if hook := getattr(one, method, None):
                failed += not probe.guarded(f"the aggregator {type(one).__name__}", hook, argument)
    finally:
        state.delivery = outer
    return failed


def _found(
    found: measure.NonFinite | measure.PendingScan,
    probe: Probe,
    lanes: Lanes,
    state: ThreadState,
    m: Measurement,
    element: Any,
    index: Any,
    end: float,
) -> None:
    item = (
        state.item
        if probe.kind == Kind.CALL and state.item and state.item.index is not BULK
        else None
    )
    note = partial(_note, probe, item.index if item else index, state.worker, end + EPOCH)
    if not isinstance(found, measure.NonFinite):
        deferred.settle(wait=False)
        deferred.add(found, probe, lanes, note, element if probe.key else None)
        return
    note(found, m, element)
    if m.finding and item and item.probe.key and not probe.key:
        item.keyless = [*item.keyless, (lanes, m.finding)]


def _note(
    probe: Probe,
    index: Any,
    worker: str,
    moment: float,
    found: measure.NonFinite,
    m: Measurement,
    element: Any,
) -> None:
    probe.count(found, m)
    if found.kind:
        key, path = probe.name(element, m), found.path or ""
        m.finding = Finding(probe.tag, _index(index), key, path, found.kind, worker, moment)


def _index(index: Any) -> int | str | None:
    """A dataset's index, unless it is a list of them or something else that could be large."""
    try:
        if isinstance(index, str) or getattr(index, "ndim", 0) == 0:
            return label(index if isinstance(index, str) else index.__index__())
    except (AttributeError, TypeError):
        pass
    return None


def record_nothing(
    probe: Probe,
    lanes: Lanes,
    where: Any,
    error: BaseException | None,
    ended: bool,
    start: float,
    end: float,
    inner: float,
) -> None:
    """A call gave no element: the stream `ended`, it failed, or it was interrupted."""
    if isinstance(error, KeyboardInterrupt):
        for lane in lanes if end - start >= _WORTH_TELLING else ():
            lane.interrupted(start, end)
        return  # how long someone waited before giving up says nothing of the stage's pace
    add(lanes, "busy_ns", int((end - start) * NANO))
    add(lanes, "covered_ns", int((end - start) * NANO))
    add(lanes, "self_ns", int(max(end - start - inner, 0.0) * NANO))
    if ended:
        deferred.settle(wait=True)
        add(lanes, "closing_ns", int((end - start) * NANO))
    elif isinstance(error, Exception):
        add(lanes[: probe.direct], "errors", 1)
        _tell(probe, "record_error", probe.tag, Delivery(probe.tag, probe.kind, where, None))


def end_pass(lanes: Lanes, moment: float) -> None:
    for lane in lanes:
        with contextlib.suppress(ValueError, OverflowError):  # only in a damaged file
            lane.end_pass(moment)


def add(lanes: Lanes, counter: str, amount: int) -> None:
    for lane in lanes:
        lane.count(counter, amount)
