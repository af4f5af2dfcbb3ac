"""Reads each `backlog=` function, from one thread, so that a slow one holds up no pipeline."""

from __future__ import annotations

import math
import numbers
import os
import threading
import weakref
from typing import Any

from pipestats.clock import EPOCH, now
from pipestats.process import after_fork
from pipestats.stats.backlog import Backlog
from pipestats.store import before_read, this_thread
from pipestats.wrap.probe import Probe, UnusableError

_SHORTEST_PAUSE, _LONGEST_PAUSE, _SLOWING = 0.05, 1.0, 1.05  # A short run needs readings too.
_BUSY_SHARE = 0.02  # The thread spends no more of its time in the functions.
_LONGEST_REST = 5.0  # Even a slow function's reading must not grow too old to count.
# A reader asks for a fresh reading while the functions are quick, and waits no longer than this.
_QUICK_SECONDS, _PATIENCE_SECONDS = 0.01, 0.1


class _Reader:
    def __init__(self) -> None:
        self._probes: weakref.WeakSet[Probe] = weakref.WeakSet()
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._asked: list[threading.Event] = []
        self._running, self._is_quick = False, True
        self._rests_until = 0.0

    def add(self, probe: Probe) -> None:
        with self._lock:
            self._probes.add(probe)
            if not self._running:
                threading.Thread(target=self._run, name="pipestats backlog", daemon=True).start()
                self._running = True

    def refresh(self) -> None:
        # A monitor may read at every step, and the loop must not wait for the function each time.
        if self._running and self._is_quick and now() >= self._rests_until:
            self._asked.append(answered := threading.Event())
            self._wake.set()
            # The thread may have ended just now, and would then never answer.
            if self._running and not answered.wait(_PATIENCE_SECONDS):
                self._is_quick = False

    def _run(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            self._wake.clear()
            asked, self._asked, start = self._asked, [], now()
            self._read()
            self._is_quick = (seconds := now() - start) < _QUICK_SECONDS
            rest = min(seconds / _BUSY_SHARE, _LONGEST_REST)
            self._rests_until = start + rest
            for answered in asked:
                answered.set()
            self._wake.wait(max(pause, rest))
            pause = min(pause * _SLOWING, _LONGEST_PAUSE)
            with self._lock:
                if not self._probes:
                    self._running = False
                    for answered in self._asked:
                        answered.set()
                    return

    def _read(self) -> None:
        with self._lock:
            probes = list(self._probes)
        amounts: dict[Any, float] = {}  # by handle. Threads may each wrap the same queue.

        def ask(probe: Probe) -> None:
            amount = probe.options["backlog"]()
            if not isinstance(amount, numbers.Real) or not 0 <= float(amount) < math.inf:
                raise UnusableError(f"a {type(amount).__name__} that is no amount")
            for handle in probe.handles:
                amounts[handle] = max(float(amount), amounts.get(handle, 0.0))

        for probe in probes:
            if not probe.guarded("backlog=", ask, probe):
                probe.guarded("its store", _count_failure, probe)
        for handle, amount in amounts.items():
            section = Backlog({str(os.getpid()): ((now() + EPOCH, amount),)})
            probes[0].guarded("its store", handle.add, section)


def _count_failure(probe: Probe) -> None:
    for handle in probe.handles:
        handle.lane(this_thread()).count("failures", 1)


_reader = _Reader()


def follow(probe: Probe) -> None:
    """Read the probe's function for as long as a wrapper has the probe."""
    _reader.add(probe)


before_read.append(lambda: _reader.refresh())
after_fork(_reader.__init__)  # type: ignore[misc]
