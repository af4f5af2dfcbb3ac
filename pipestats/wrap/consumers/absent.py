"""Finds the consumers that don't come back while work waits. It runs on the backlog's thread.

A consumer that has left its loop looks the same in every counter. So one counts as absent only on
evidence: its stack shows the loop, or it has ended with an exception that came from there.
"""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from pipestats.callers import package_of
from pipestats.clock import EPOCH, now
from pipestats.stats.absences import Absent
from pipestats.wrap import stacks
from pipestats.wrap.call import awaiting
from pipestats.wrap.consumers.deaths import Fate, Reader, weakly
from pipestats.wrap.consumers.loops import Loop, Place
from pipestats.wrap.errors import chain_of
from pipestats.wrap.probe import Probe

_LEAST_SECONDS = 1.0  # No stack is taken for a shorter absence.
_MOST_SHOWN = 16  # This many of the absent are written down, and as many of the dead.
_REMEMBERED_SECONDS = 86_400.0  # A pause that comes once a day is usual for a consumer.
# Finding a task's place in the code is too costly for each read. Its first may be outside its loop.
_FIRST_MEETINGS, _TRUSTED_READS = 3, 128
_KEPT_READS = 4  # A consumer's latest so many places are kept.


class _Wait:
    """For how long work has waited, over looks that follow each other."""

    def __init__(self) -> None:
        self._first = self._latest = now()
        self._longest = 0.0

    def seconds(self) -> float:
        """The longest time between looks is left out, since the program may have been suspended."""
        moment = now()
        self._longest, self._latest = max(self._longest, moment - self._latest), moment
        return max(moment - self._first - self._longest, 0.0)


class Consumer:
    def __init__(self, loop: Loop, probe: Probe) -> None:
        self.waited = self._since = 0.0
        self.meetings = 0
        self.trusted = 0  # A task makes this many more reads before its place is looked up again.
        self._moved: tuple[float, int | None, int] = 0.0, None, 0  # It changes with each call.
        self._wait: _Wait | None = None
        self._has_left = False
        self._reads: tuple[Place, ...] = ()  # A batch's first element may have a line of its own.
        self.move(loop, probe)

    def move(self, loop: Loop, probe: Probe) -> None:
        """It reads from this place and through this wrapper from now on."""
        self.handed: tuple[float, int] | None = None  # when and which element it last awaited
        self.loop, self.probe = loop, weakref.ref(probe)
        self._store = weakref.ref(probe.handles[0].store)
        self._reads = (*dict.fromkeys((loop.places[0], *self._reads)),)[:_KEPT_READS]
        self._function = weakly(probe.options["backlog"])

    def look(self, amount: float, awaited: Mapping[object, float]) -> float:
        """`amount` waits in its own queue. Returns the length of a pause that has just ended."""
        ended, index, is_busy = self._activity(awaited)
        pause = now() - self._since if self._since and not self._has_left else 0.0
        moved = ended, index, self.meetings if self.handed else 0
        if has_moved := is_busy or moved != self._moved:
            # A call that is under way or gave no element has no end, so the look stands in.
            self._since = ended if ended != self._moved[0] and not is_busy else now()
            self._moved, self._wait, self._has_left = moved, None, False
        is_missed = amount and not (is_busy or self._has_left)
        self._wait = (self._wait or _Wait()) if is_missed else None
        self.waited = self._wait.seconds() if self._wait else 0.0
        return pause if has_moved else 0.0

    def _activity(self, awaited: Mapping[object, float]) -> tuple[float, int | None, bool]:
        """When its latest call ended, the element that it has, and whether it is in a stage."""
        if handed := self.handed:
            return *handed, awaited.get(self.loop.task, 0.0) >= handed[0]
        store, tag = self._store(), self.loop.tag
        lanes = [lane for lane in self.loop.state.lanes() if lane.handle.store is store]
        # Tasks share the lanes of awaited calls, so none of those is its own stream's.
        own = (lane for lane in lanes if lane.handle.tag == tag and not lane.where[2])
        ended = max((lane.last for lane in lanes), default=0.0)
        if not (stream := max(own, key=lambda lane: lane.last, default=None)):
            return ended, None, True
        return ended, stream.index[0], any(lane.began[0] >= stream.last for lane in lanes)

    def absent(self) -> Absent | None:
        loop = self.loop
        frames, stack = stacks.find(loop.state.thread, loop.task and loop.task())
        if not any(place.holds(frames) for place in self._reads):
            self._has_left, self.waited = True, 0.0
            return None
        return self._record(self._since, stack)

    def death(self, error: Exception) -> Death | None:
        """None if the exception has nothing to do with the loop."""
        for one in chain_of(error, implicit=True):
            if self.loop.was_left_by(entries := list(traceback.walk_tb(one.__traceback__))):
                places = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in entries]
                file, line, _ = ([a for a in places if not package_of(a[0])] or places)[-1]
                cause = f"{type(one).__name__} at {os.path.basename(file)}:{line}"
                record = self._record(now(), stacks.as_text(places))
                return Death(replace(record, error=cause, waited=0.0), self._reader)
        return None

    def _reader(self) -> Reader | None:
        return probe.options["backlog"] if (probe := self.probe()) else self._function()

    def _record(self, since: float, stack: str) -> Absent:
        who = self.loop.tag, self.loop.worker, self.loop.state.id
        return Absent(*who, self._activity({})[1], since + EPOCH, self.waited, stack)


class Death:
    """Only work that comes later counts, since a queue may be given up with its consumer."""

    def __init__(self, record: Absent, function: Callable[[], Reader | None]) -> None:
        self.record, self._function = record, function
        self.is_new = True  # Its queue has yet to be read.
        self._wait: _Wait | None = None

    def look(self, read: Callable[[Reader], float]) -> None:
        amount, before = None, self.record.amount
        with contextlib.suppress(Exception):  # The queue may have been closed.
            function = self._function()
            amount = read(function) if function else None
        if amount is None or before is None or amount < before:  # In the last case, others read it.
            self._wait = None
        elif amount > before:
            self._wait = self._wait or _Wait()
        waited = self._wait.seconds() if self._wait else 0.0
        self.record, self.is_new = replace(self.record, amount=amount, waited=waited), False


class Roster:
    """One stream's consumers in this process. Their own threads add to it while it is read."""

    def __init__(self) -> None:
        self.living: dict[Fate, Consumer] = {}
        self.dead: deque[Death] = deque(maxlen=_MOST_SHOWN)  # since the latest consumer began
        self._longest = self._longest_at = 0.0

    def meet(self, loop: Loop, probe: Probe) -> Consumer:
        if not (consumer := self.living.get(loop.fate)):
            self.dead.clear()
            consumer = self.living[loop.fate] = Consumer(loop, probe)
        elif consumer.loop != loop or consumer.probe() is not probe:
            consumer.move(loop, probe)
        consumer.meetings += 1
        consumer.trusted = _TRUSTED_READS if consumer.meetings >= _FIRST_MEETINGS else 0
        return consumer

    def look(self, amounts: Mapping[Probe | None, float]) -> Iterator[Absent]:
        self._look_at_living(amounts)
        away = [one for one in list(self.living.values()) if one.waited >= _LEAST_SECONDS]
        for consumer in sorted(away, key=lambda one: -one.waited)[:_MOST_SHOWN]:
            if record := consumer.absent():
                yield replace(record, longest=self._longest)
        for death in list(self.dead):
            yield replace(death.record, has_peers=bool(self.living))

    def _look_at_living(self, amounts: Mapping[Probe | None, float]) -> None:
        threads, moment = set(threading.enumerate()), now()
        awaited = {call.task: call.start for call in sorted(awaiting.copy(), key=lambda c: c.start)}
        if moment - self._longest_at > _REMEMBERED_SECONDS:
            self._longest = 0.0
        for fate, consumer in self.living.copy().items():
            if fate.has_failed or fate.is_over(threads):
                del self.living[fate]
                continue
            ended = consumer.look(amounts.get(consumer.probe(), 0.0), awaited)
            if ended > self._longest / 2:  # A pause of about the same length renews the memory.
                self._longest, self._longest_at = max(self._longest, ended), moment
