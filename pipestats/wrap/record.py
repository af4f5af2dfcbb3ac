"""What both paths do with a call's outcome: scan the element and record it, or count the error."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pipestats import measure
from pipestats.aggregators.seats import Seat
from pipestats.aggregators.store import LaneWriter, layout
from pipestats.aggregators.store.layout import EPOCH
from pipestats.measure.results import CLEAN
from pipestats.stats import Finding, Measurement, NonFiniteError
from pipestats.stats.histogram import NANO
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


def record(
    probe: Probe,
    lanes: Lanes,
    seat: Seat,
    m: Measurement,
    element: Any,
    index: Any,
    start: float,
    end: float,
    inner: float,
    flags: int = 0,
) -> None:
    """Raises only the NonFiniteError that the user asked for."""
    try:
        if probe.scans:
            waits = probe.raises or probe.others
            found = measure.count_nonfinite(element) if waits else measure.scan_later(element)
            if found is not CLEAN:
                _found(found, probe, lanes, seat, m, element, index, end)
        if probe.key and (item := seat.item) and item.keyless and item.probe is probe:
            key = probe.name(element, m)
            for theirs, keyless in item.keyless:
                for lane in theirs:
                    lane.found(replace(keyless, key=key))
        for lane in lanes:
            lane.record(start, end, inner, flags, m)
    except Exception as error:
        probe.complain("measuring", error)
        add(lanes, layout.FAILURES, 1)
        return
    finding = m.finding
    for other in probe.others:
        m.latency_seconds, m.self_seconds = end - start, max(end - start - inner, 0.0)
        if not probe.guarded(f"the aggregator {type(other).__name__}", other.record, m):
            add(lanes, layout.FAILURES, 1)
    if finding and probe.raises:
        raise NonFiniteError(str(finding), finding)


def _found(
    found: measure.NonFinite | measure.PendingScan,
    probe: Probe,
    lanes: Lanes,
    seat: Seat,
    m: Measurement,
    element: Any,
    index: Any,
    end: float,
) -> None:
    item = seat.item if probe.kind == "call" and seat.item and seat.item.index is not BULK else None
    note = partial(_note, probe, item.index if item else index, seat.worker, end + EPOCH)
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
    add(lanes, layout.BUSY, int((end - start) * NANO))
    add(lanes, layout.SELF, int(max(end - start - inner, 0.0) * NANO))
    if ended:
        deferred.settle(wait=True)
        add(lanes, layout.CLOSING, int((end - start) * NANO))
    elif isinstance(error, Exception):
        add(lanes, layout.ERRORS, 1)
        for other in probe.others:
            if hook := getattr(other, "record_error", None):
                probe.guarded(f"the aggregator {type(other).__name__}", hook, probe.tag)


def end_pass(lanes: Lanes, moment: float) -> None:
    for lane in lanes:
        with contextlib.suppress(ValueError, OverflowError):  # only in a damaged file
            lane.end_pass(moment)


def add(lanes: Lanes, word: int, amount: int) -> None:
    for lane in lanes:
        try:  # noqa: SIM105 (only a damaged file makes a word overflow)
            lane.words[word] += amount
        except ValueError:
            pass
