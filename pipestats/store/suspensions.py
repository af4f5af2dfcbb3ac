"""When the program was suspended: the thread that witnesses it, and its log in the store.

Nothing that a thread can read tells its own sleep from a SIGSTOP. But a second thread that only
naps shows it, by waking late although it waited neither for a core nor for the GIL.
"""

from __future__ import annotations

import contextlib
import os
import struct
import sys
import threading
import time

from pipestats.clock import starved_seconds
from pipestats.disk import system
from pipestats.notices import pass_signal

_NAP = 0.1  # The start of a suspension is known to within this many seconds.
_LEAST = 0.5  # A shorter one can't be told from a busy machine's delays.
LONG = _LEAST / 2  # A time must be this long to hold most of a suspension.
_PATIENCE, _GLANCE = 250, 0.001  # An overdue witness is waited for so many times, for so long.
_GIL_WAKINGS = 0.25  # A wait for the GIL wakes once per switch interval; this share shows one.
Stretches = list[tuple[float, float]]
_LOG, _BEAT = "suspensions", "witness"
_STRETCH, _SIGN = struct.Struct("2d"), struct.Struct("dq")  # The second is a moment and a pid.


class Log:
    """A store's suspensions. What it says of a time that has ended never changes."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder

    def seconds(self, start: float, end: float, final: bool = True) -> float:
        """For how much of a call or a gap the program was suspended."""
        return within(self.until(end, final), start, end) if end - start >= LONG else 0.0

    def until(self, end: float, final: bool = True) -> Stretches:
        """The entries, once they are complete up to `end`."""
        if not self.folder:
            return []
        try:
            if not _has_caught_up(self.folder, end) and final:
                note(self.folder, end, end)  # No later entry may apply, or counters would fall.
            with system.opened(os.path.join(self.folder, _LOG)) as (descriptor, _):
                log = system.read_start(descriptor, os.fstat(descriptor).st_size)
        except OSError as error:
            pass_signal(error)
            return []
        return list(_STRETCH.iter_unpack(log[: len(log) - len(log) % _STRETCH.size]))


def within(stretches: Stretches, start: float, end: float) -> float:
    seconds = 0.0
    for began, ended in stretches:
        if began == ended >= end:
            break
        common = min(end, ended) - max(start, began)
        # A worker that was not suspended has made many short calls meanwhile.
        seconds += common if common > max((ended - began) / 2, LONG) else 0.0
    return min(seconds, max(end - start, 0.0))


def _has_caught_up(folder: str, end: float) -> bool:
    """All threads resume at once, so the witness may not have written its entry yet."""
    if not os.path.exists(path := os.path.join(folder, _BEAT)):
        return True
    with system.opened(path) as (descriptor, alive):
        for _ in range(_PATIENCE if alive else 0):
            sign = system.read_start(descriptor, _SIGN.size)
            moment, pid = _SIGN.unpack(sign) if len(sign) == _SIGN.size else (end, 0)
            if min(end, time.perf_counter()) < moment + LONG:
                return True
            if system.is_stopped(pid):
                break
            time.sleep(_GLANCE)
    return not alive


def note(folder: str, start: float, end: float) -> None:
    log = system.Held(os.path.join(folder, _LOG), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(log.fileno(), _STRETCH.pack(start, end))
    log.close()


class Witness:
    """A thread that logs this process's suspensions until `stop`. Only one in a store is active."""

    def __init__(self, folder: str | None) -> None:
        self._stop, self._pid = threading.Event(), os.getpid()
        self._thread = threading.Thread(
            target=self._watch, args=(folder,), name="pipestats witness", daemon=True
        )
        self._ready = threading.Event()
        if folder and starved_seconds() is not None:
            self._thread.start()
            self._ready.wait(1)

    def __reduce__(self) -> tuple[object, ...]:
        """A monitor may be copied while it runs, and a thread can't be."""
        return Witness, (None,)

    def stop(self) -> None:
        if self._pid == os.getpid() and self._thread.is_alive():
            self._stop.set()
            self._thread.join(1)

    def _watch(self, folder: str) -> None:
        with contextlib.suppress(OSError):  # The store's own files report a lost directory.
            beat = system.Held(os.path.join(folder, _BEAT), os.O_RDWR | os.O_CREAT)
            try:
                while not system.lock(beat.fileno()):
                    self._ready.set()
                    if self._stop.wait(_NAP):
                        return
                self._patrol(folder, beat)
            finally:
                system.unlock(beat.fileno())  # A forked worker shares the descriptor.
                beat.close()
        self._ready.set()

    def _patrol(self, folder: str, beat: system.Held) -> None:
        before, stopping = _reading(), False
        while not stopping:
            os.pwrite(beat.fileno(), _SIGN.pack(before[0], self._pid), 0)
            self._ready.set()
            stopping = self._stop.wait(_NAP)
            after = _reading()
            seconds, starved, wakings = (b - a for a, b in zip(before, after, strict=True))
            late = seconds - starved - _NAP
            if late >= _LEAST and wakings < _GIL_WAKINGS * late / sys.getswitchinterval():
                note(folder, before[0], after[0])
            before = after


def _reading() -> tuple[float, float, float]:
    """The clock, this thread's wait for a core, and how often it has gone to sleep."""
    import resource

    moment = time.perf_counter()
    return moment, starved_seconds() or 0.0, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
