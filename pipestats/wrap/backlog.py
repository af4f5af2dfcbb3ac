"""Reads each `backlog=` function, on a thread for each stage, so a slow one holds up nothing."""

from __future__ import annotations

import inspect
import math
import numbers
import os
import threading
import weakref

from pipestats import callers
from pipestats.clock import EPOCH, now
from pipestats.process import after_fork
from pipestats.stats.backlog import Backlog, Consumer, Consumers
from pipestats.store import StageHandle, before_read, this_thread
from pipestats.wrap.probe import Probe, UnusableError

_SHORTEST_PAUSE, _LONGEST_PAUSE, _SLOWING = 0.05, 1.0, 1.05  # A short run needs readings too.
_BUSY_SHARE = 0.02  # The threads together spend no more of the time in the functions.
_LONGEST_REST = 5.0  # Even a slow function's reading must not grow too old to count.
# A reader asks for a fresh reading while the functions are quick, and waits no longer than this.
_QUICK_SECONDS, _PATIENCE_SECONDS = 0.01, 0.1

Handles = tuple[StageHandle, ...]

_readers: dict[Handles, _Reader] = {}
_lock = threading.Lock()


class _Reader:
    """One stage's functions. Threads may each wrap the same queue, so the largest amount counts."""

    def __init__(self, handles: Handles) -> None:
        self._handles, self._wake = handles, threading.Event()
        self.probes: weakref.WeakSet[Probe] = weakref.WeakSet()
        self._asked: list[threading.Event] = []
        self.is_quick, self._rests_until = True, -math.inf

    def ask(self) -> threading.Event | None:
        """Ask for a fresh reading, if one may be had. The event is set once it is written."""
        # A monitor may read at every step, and the loop must not wait for the function each time.
        if not self.is_quick or now() < self._rests_until:
            return None
        self._asked.append(answered := threading.Event())
        self._wake.set()
        # The thread may have ended just now, and would then never answer.
        return answered if _readers.get(self._handles) is self else None

    def run(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            self._wake.clear()
            asked, self._asked, start = self._asked, [], now()
            if not self._read():
                for answered in asked + self._asked:
                    answered.set()
                return
            self.is_quick = (seconds := now() - start) < _QUICK_SECONDS
            rest = min(seconds * len(_readers) / _BUSY_SHARE, _LONGEST_REST)
            self._rests_until = start + rest
            for answered in asked:
                answered.set()
            self._wake.wait(max(pause, rest))
            pause = min(pause * _SLOWING, _LONGEST_PAUSE)

    def _read(self) -> bool:
        """False if the last wrapper has gone."""
        with _lock:
            if not (probes := list(self.probes)):
                del _readers[self._handles]
                return False
        amounts: list[float] = []
        for probe in probes:
            if not probe.guarded("backlog=", _read_into, amounts, probe):
                probe.guarded("its store", _count_failure, probe)
        names = {str(os.getpid()): max} | ({f"{os.getpid()} least": min} if amounts[1:] else {})
        for handle in self._handles if amounts else ():
            moment = now() + EPOCH
            section = Backlog({name: ((moment, pick(amounts)),) for name, pick in names.items()})
            probes[0].guarded("its store", handle.add, section)
        return True


def _read_into(amounts: list[float], probe: Probe) -> None:
    amount = probe.options["backlog"]()
    if not isinstance(amount, numbers.Real) or not 0 <= float(amount) < math.inf:
        raise UnusableError(f"a {type(amount).__name__} that is no amount")
    amounts.append(float(amount))


def _count_failure(probe: Probe) -> None:
    for handle in probe.handles:
        handle.lane(this_thread()).count("failures", 1)


def follow(probe: Probe) -> None:
    """Read the probe's function for as long as a wrapper has the probe."""
    handles = tuple(probe.handles)
    consumer = _consumer()
    for handle in handles:
        if handle.name not in handle.store.queues:  # The loop may end before the first reading.
            handle.add(Backlog())
        if handle.store.queues.get(handle.name) != consumer and consumer:
            handle.add(Consumers((consumer,)))
        handle.store.queues[handle.name] = consumer
    with _lock:
        if handles not in _readers:
            reader = _Reader(handles)
            threading.Thread(target=reader.run, name="pipestats backlog", daemon=True).start()
            _readers[handles] = reader
        _readers[handles].probes.add(probe)


def _consumer() -> Consumer | None:
    """This thread's place, outside any generator. No stack shows where a task is."""
    for frame in callers.frames():
        code, state = frame.f_code, this_thread()
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            break
        if not code.co_flags & inspect.CO_GENERATOR:
            place = code.co_filename, frame.f_lineno or 0, code.co_firstlineno
            return Consumer(state.worker, os.getpid(), threading.get_native_id(), *place)
    return None


def _refresh() -> None:
    asked = [(reader, answered) for reader in list(_readers.values()) if (answered := reader.ask())]
    deadline = now() + _PATIENCE_SECONDS
    for reader, answered in asked:
        if not answered.wait(deadline - now()):
            reader.is_quick = False


@after_fork
def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _readers.clear()


before_read.append(_refresh)
