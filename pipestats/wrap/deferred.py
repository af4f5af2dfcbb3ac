"""Scans whose result is still on an accelerator. They are read later, so no step waits.

Only the thread that began a scan asks about it, reads it or frees it. On another thread, a CUDA
call would open a context on GPU 0 or break a graph's capture. In a forked child, freeing the scan's
pinned buffer would abort the process.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from pipestats.hooks import ask
from pipestats.measure import NonFinite, PendingScan
from pipestats.store import before_read, this_thread, thread_local
from pipestats.wrap.probe import Probe

_MOST = 32  # With more scans than this we wait for the oldest, since each may hold its element.


class _Scan(NamedTuple):
    pending: PendingScan
    probe: Probe | None  # A loss belongs to no stage.
    record: Callable[[NonFinite], None]


class _Lifetime:
    """It lives in a thread's local storage, which the thread clears as it ends."""


# The keys are a process and a thread. A forked child keeps its parent's entries, untouched.
_queues: dict[tuple[int, int], deque[_Scan]] = {}
_local = threading.local()


def _owner() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def add(pending: PendingScan, probe: Probe | None, record: Callable[[NonFinite], None]) -> None:
    if _owner() not in _queues:
        _open_queue()
    settle(wait=False)
    _queues[_owner()].append(_Scan(pending, probe, record))


def settle(wait: bool = True) -> None:
    """Record this thread's scans in order: all with `wait`, and otherwise those that are ready."""
    scans = _queues.get(_owner()) if _queues else None
    if scans and ask("is_capturing"):  # Even asking about a scan would break the capture.
        return
    while scans and (wait or len(scans) >= _MOST or scans[0].pending.ready()):
        scan = scans.popleft()
        if scan.probe:
            scan.probe.guarded("measuring", _record, scan)
        else:
            with contextlib.suppress(Exception):
                _record(scan)


def _record(scan: _Scan) -> None:
    scan.record(scan.pending.result())


def _open_queue() -> None:
    import ctypes

    # A child that exits normally frees every module's globals, but for this extra reference.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_queues))
    _queues[_owner()] = deque()
    this_thread()
    _local.lifetime = _Lifetime()
    weakref.finalize(_local.lifetime, _close_queue, _owner(), thread_local.lease).atexit = False


def _close_queue(owner: tuple[int, int], lease: object) -> None:
    """Holding the thread's `lease` keeps a new thread out of its lanes until they are written."""
    if owner == _owner():  # A forked child also clears the storage of its parent's threads.
        settle()
        del _queues[owner]


before_read.append(settle)
