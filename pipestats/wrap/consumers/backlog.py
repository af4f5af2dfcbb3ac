"""Reads each `backlog=` function, on a thread for each stage, so a slow one holds up nothing."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import os
import threading
import weakref
from dataclasses import replace

from pipestats.clock import EPOCH, now
from pipestats.process import after_fork
from pipestats.stats.absences import Absences, Look
from pipestats.stats.backlog import Backlog
from pipestats.stats.sections import Section
from pipestats.store import StageHandle, before_read, this_thread
from pipestats.wrap.consumers.absent import Consumer, Roster
from pipestats.wrap.consumers.deaths import Reader
from pipestats.wrap.consumers.loops import loop_here
from pipestats.wrap.probe import Probe, UnusableError

_SHORTEST_PAUSE, _LONGEST_PAUSE, _SLOWING = 0.05, 1.0, 1.05  # A short run needs readings too.
_BUSY_SHARE = 0.02  # The threads together spend no more of the time in the functions.
_LONGEST_REST = 5.0  # Even a slow function's reading must not grow too old to count.
# A reader asks for a fresh reading while the functions are quick, and waits no longer than this.
_QUICK_SECONDS, _PATIENCE_SECONDS = 0.01, 0.1

Handles = tuple[StageHandle, ...]
Amounts = dict[Probe | None, float]

_readers: dict[Handles, _Reader] = {}
_lock = threading.RLock()


class _Reader:
    """One stage's functions. Threads may each wrap the same queue, so the largest amount counts."""

    def __init__(self, handles: Handles) -> None:
        self._handles, self._wake = handles, threading.Event()
        self.probes: weakref.WeakSet[Probe] = weakref.WeakSet()
        self.roster, self._has_absent = Roster(), True  # An earlier reader may have written some.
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
        """False if the last wrapper has gone, and no dead consumer's queue is left."""
        with _lock:
            probes = list(self.probes)
        amounts: Amounts = {}
        for probe in probes:
            if not probe.guarded("backlog=", _read_into, amounts, probe):
                probe.guarded("its store", _count_failure, probe)
        for death in list(self.roster.dead):
            death.look(_amount)
        if probes:
            probes[0].guarded("its store", self._write, amounts)
        else:
            with contextlib.suppress(Exception):  # The store may have gone as well.
                self._write(amounts)
        with _lock:
            dead = list(self.roster.dead) if all(one.store for one in self._handles) else []
            if self.probes or any(one.is_new or one.record.amount is not None for one in dead):
                return True
            del _readers[self._handles]
            return False

    def _write(self, amounts: Amounts) -> None:
        pid, moment = str(os.getpid()), now() + EPOCH
        dead, found = [one.record for one in list(self.roster.dead)], list(amounts.values())
        # Beside other queues, a dead consumer's counts only while it fills.
        left = [a.amount for a in dead if a.amount is not None and (a.waited or not found)]
        if every := found + left:
            series = {pid: max(every)}
            series |= {f"{pid} least": min(found)} if found and every[1:] else {}
            self.add(Backlog({name: ((moment, amount),) for name, amount in series.items()}))
        if (absent := tuple(self.roster.look(amounts))) or self._has_absent:
            self._has_absent = bool(absent)
            for handle in self._handles:
                named = tuple(replace(one, tag=handle.prefix + one.tag) for one in absent)
                handle.add(Absences({pid: Look(moment, named)}))
                (handle.store.absent.add if absent else handle.store.absent.discard)(handle.name)

    def add(self, section: Section) -> None:
        for handle in self._handles:
            handle.add(section)


def _amount(function: Reader) -> float:
    amount = function()
    if not isinstance(amount, numbers.Real) or not 0 <= float(amount) < math.inf:
        raise UnusableError(f"a {type(amount).__name__} that is no amount")
    return float(amount)


def _read_into(amounts: Amounts, probe: Probe) -> None:
    amounts[probe] = _amount(probe.options["backlog"])


def _count_failure(probe: Probe) -> None:
    for handle in probe.handles:
        handle.lane(this_thread()).count("failures", 1)


def follow(probe: Probe) -> Consumer | None:
    """Read the probe's function for as long as a wrapper has the probe, and watch the caller."""
    try:
        return _meet(tuple(probe.handles), probe) if probe.handles else None
    except Exception as error:
        probe.complain("backlog=", error)
        return None


def _meet(handles: Handles, probe: Probe) -> Consumer | None:
    loop = loop_here(handles[0].tag)
    with _lock:
        reader, is_new = _reader_of(handles)
        reader.probes.add(probe)
        # A thread that reads ahead may outlive the loop that it reads for.
        consumer = reader.roster.meet(loop, probe) if loop and not loop.fate.has_failed else None
    if is_new:  # The loop may end before the first reading.
        reader.add(Backlog())
    if consumer and consumer.meetings == 1:
        listener = functools.partial(_note_death, tuple(map(weakref.ref, handles)), consumer)
        consumer.loop.fate.listen(handles[0], listener)
    return consumer


def _note_death(
    references: tuple[weakref.ref[StageHandle], ...], consumer: Consumer, error: Exception
) -> None:
    handles = tuple(filter(None, (one() for one in references)))
    if consumer.loop.state is this_thread():  # A pool's next job must come by `follow` too.
        for lane in this_thread().lanes():
            lane.demote()
    if death := consumer.death(error):
        with _lock:
            reader = _reader_of(handles)[0]
            reader.roster.dead.append(death)
        reader.ask()


def _reader_of(handles: Handles) -> tuple[_Reader, bool]:
    """The reader, and whether it is new. The caller holds the lock."""
    if is_new := handles not in _readers:
        reader = _Reader(handles)
        threading.Thread(target=reader.run, name="pipestats backlog", daemon=True).start()
        _readers[handles] = reader
    return _readers[handles], is_new


def _refresh() -> None:
    asked = [(reader, answered) for reader in list(_readers.values()) if (answered := reader.ask())]
    deadline = now() + _PATIENCE_SECONDS
    for reader, answered in asked:
        if not answered.wait(deadline - now()):
            reader.is_quick = False


@after_fork
def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _readers.clear()


before_read.append(_refresh)
