"""Scans whose result is still on an accelerator. They are read later, so no step waits."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import NamedTuple

from pipestats.measure import NonFinite, PendingScan
from pipestats.process import after_fork
from pipestats.store import before_read
from pipestats.wrap.probe import Probe

_MOST = 32  # With more scans than this we wait for the oldest, since each may hold its element.


class _Scan(NamedTuple):
    pending: PendingScan
    probe: Probe
    record: Callable[[NonFinite], None]
    thread: int


_scans: collections.deque[_Scan] = collections.deque()


def add(pending: PendingScan, probe: Probe, record: Callable[[NonFinite], None]) -> None:
    settle(wait=False)
    _scans.append(_Scan(pending, probe, record, threading.get_ident()))


def settle(wait: bool = True) -> None:
    """Record the scans that are ready and, with `wait`, all that this thread began."""
    for _ in range(len(_scans)):
        with contextlib.suppress(IndexError):  # Another thread took the last one.
            scan = _scans.popleft()
            due = len(_scans) >= _MOST or (wait and scan.thread == threading.get_ident())
            scan.probe.guarded("measuring", _settle, scan, due)


def _settle(scan: _Scan, due: bool) -> None:
    if due or scan.pending.ready():
        scan.record(scan.pending.result())
    else:
        _scans.append(scan)


before_read.append(settle)
after_fork(_scans.clear)
