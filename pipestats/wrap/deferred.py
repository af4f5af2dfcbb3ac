"""Scans whose result is still on an accelerator. They are read later, so no step waits."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pipestats.aggregators.recording import write_counts
from pipestats.measure import NonFinite, PendingScan
from pipestats.process import after_fork
from pipestats.stats import Measurement
from pipestats.store import LaneWriter, before_read
from pipestats.wrap.probe import Probe

_MOST = 32  # beyond this many the oldest is waited for, since one may hold its element


class _Scan(NamedTuple):
    pending: PendingScan
    probe: Probe
    lanes: Sequence[LaneWriter]
    note: Callable[[NonFinite, Measurement, Any], None]
    element: Any
    thread: int


_scans: collections.deque[_Scan] = collections.deque()


def add(
    pending: PendingScan,
    probe: Probe,
    lanes: Sequence[LaneWriter],
    note: Callable[[NonFinite, Measurement, Any], None],
    element: Any,
) -> None:
    _scans.append(_Scan(pending, probe, lanes, note, element, threading.get_ident()))


def settle(wait: bool = True) -> None:
    """Record the scans that are ready and, with `wait`, all that this thread began."""
    for _ in range(len(_scans)):
        with contextlib.suppress(IndexError):  # another thread was quicker
            scan = _scans.popleft()
            due = len(_scans) >= _MOST or (wait and scan.thread == threading.get_ident())
            scan.probe.guarded("measuring", _settle, scan, due)


def _settle(scan: _Scan, due: bool) -> None:
    if not due and not scan.pending.ready():
        _scans.append(scan)
        return
    m = Measurement(scan.probe.tag)
    scan.note(scan.pending.result(), m, scan.element)
    for lane in scan.lanes:
        write_counts(lane, m)


before_read.append(settle)
after_fork(_scans.clear)
