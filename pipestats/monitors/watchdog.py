"""The Watchdog: a thread that reports a stage which has stopped moving."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable

from pipestats.aggregators import Aggregators, StatsAggregator, readable
from pipestats.aggregators.memory import poll, store_behind
from pipestats.diagnosis import Stall
from pipestats.diagnosis.absences import Absence
from pipestats.diagnosis.problems.uneven import hangs
from pipestats.diagnosis.stalls import overdue_absences, queue_hint, stuck
from pipestats.disk import job
from pipestats.monitors.base import BaseMonitor
from pipestats.monitors.live import with_stacks
from pipestats.monitors.run import Run
from pipestats.notices import check_callable, check_number
from pipestats.stats import InFlight, Snapshot, StageStats, text
from pipestats.store import View
from pipestats.wrap.stacks import stack_of

logger = logging.getLogger("pipestats")

_LONGEST_PAUSE = 0.4  # seconds between two looks
_IDLE_PAUSE = 0.1  # A call that was found idle is judged again after this share of the limit.

Key = tuple[object, str, float]


def _key(call: InFlight) -> Key:
    return call.owner.id, call.tag, call.started


class Watchdog(BaseMonitor):
    """Reports the innermost stage that has been blocked for `after` seconds, or a dead worker.

    It also reports a rank that hangs because another has fewer batches.

    It logs each stall once, with its stack, and then the recovery. `on_stall(stall)` is called on
    the watchdog's thread. Use it as a monitor of a `Run`, or in a `with` block of its own.
    """

    run_on_all_workers = True

    def __init__(
        self,
        after: float = 60,
        on_stall: Callable[[Stall], object] | None = None,
        aggregator: Aggregators = None,
    ) -> None:
        check_callable("on_stall", on_stall)
        if aggregator is not None:
            readable(aggregator)
        self._after = check_number("after", after)
        self._on_stall, self._aggregator = on_stall, aggregator
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Watchdog:
        self.begin()
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        source = self._source() if self._aggregator is None else readable(self._aggregator)
        if self._off():
            return
        self._event("stall", 0)
        self._notice_suspensions(source)
        self._stop, self._pid = threading.Event(), os.getpid()
        arguments = _Watch(source, self._after, self._stalled), self._stop
        self._thread = threading.Thread(
            target=self._patrol, args=arguments, name="pipestats watchdog", daemon=True
        )
        self._thread.start()

    def end(self, session: Run | None = None) -> None:
        super().end(session)
        thread, self._thread = self._thread, None
        if thread and self._pid == os.getpid():
            vars(self).pop("_stop").set()  # an Event would keep the monitor from being pickled
            if thread is not threading.current_thread():
                thread.join(1)  # not for ever: `on_stall` may be stuck itself

    def _patrol(self, watch: _Watch, stop: threading.Event) -> None:
        failed, stopping = False, False
        while not stopping:
            # One last look on the way out finds a recovery or a death that just happened.
            stopping = stop.wait(min(self._after / 4, _LONGEST_PAUSE))
            try:
                watch.look()
            except Exception:
                if not failed:
                    logger.exception("pipestats: the watchdog could not read its aggregator")
                failed = True

    def _stalled(self, stall: Stall) -> None:
        stack = "".join(f"\n{text.printable(line)}" for line in (stall.stack or "").splitlines())
        logger.warning("pipestats: %s%s", stall, stack)
        self._event("stall")
        try:
            if self._on_stall:
                self._on_stall(stall)
        except Exception:
            logger.exception("pipestats: on_stall raised")


class _Watch:
    """The watchdog's memory. It takes its time from the snapshots, and has no clock."""

    def __init__(
        self, source: StatsAggregator, after: float, tell: Callable[[Stall], None]
    ) -> None:
        self._source, self._after, self._tell = source, after, tell
        self._reported = {_key(call): call for call in poll(source, ()).in_flight if call.dead}
        self._excused: dict[Key, float] = {}  # when a call was last seen waiting for another
        self._idle: dict[Key, float] = {}  # until when a call is taken to be waiting for work
        self._stacks: dict[Key, tuple[float, str | None]] = {}
        self._left: set[Key] = set()  # the turns of loops that were found to have been left
        self._hung: set[tuple[str, int | None]] = set()
        self._hinted: set[str] = set()
        self._compared = 0.0  # when the ranks were last compared
        self._absent: dict[Key, InFlight] = {}
        self._sought = 0.0  # when consumers were last looked for

    def look(self) -> None:
        snapshot = poll(self._source, ())
        self._compare_ranks(snapshot)
        self._look_for_consumers(snapshot)
        turns = [turn for turn in snapshot.turns if _key(turn) not in self._left]
        news = filter(self._is_news, (*snapshot.in_flight, *turns))
        if any(call.dead or self._idle.get(_key(call), 0) <= snapshot.end for call in news):
            snapshot = with_stacks(self._source.snapshot(), self._limit, self._stack)
            self._left = {*map(_key, filter(self._is_news, snapshot.turns))}
            causes, waiting = stuck(snapshot, self._limit)
            self._excused.update(dict.fromkeys(map(_key, waiting), snapshot.end))
            idle = {*map(_key, filter(self._is_news, snapshot.in_flight))}
            idle -= {*map(_key, causes + waiting)}
            self._idle = dict.fromkeys(idle, snapshot.end + _IDLE_PAUSE * self._after)
            calls = (call for call in causes if not isinstance(call, Absence))  # told above
            for call in filter(self._is_news, calls):
                # A call that was waiting for another is timed from when that one recovered.
                if call.dead or snapshot.end - self._excused.get(_key(call), 0) >= self._after:
                    self._reported[_key(call)] = call
                    self._tell(Stall.of(call))
                    if (hint := queue_hint(snapshot, call)) and call.tag not in self._hinted:
                        self._hinted.add(call.tag)
                        logger.warning("pipestats: %s", hint)
            self._reported.update({_key(call): call for call in snapshot.in_flight if call.dead})
        flying = set(map(_key, (*snapshot.in_flight, *snapshot.turns)))
        for key in self._reported.keys() - flying:
            if not (call := self._reported.pop(key)).dead:
                self._log_end(call, snapshot.end - call.started)
        self._excused = {key: when for key, when in self._excused.items() if key in flying}
        self._stacks = {key: entry for key, entry in self._stacks.items() if key in flying}

    def _compare_ranks(self, polled: Snapshot) -> None:
        """It takes a whole snapshot, so it is done only twice in the limit, and only in a job."""
        store, rank = store_behind(self._source), None
        if polled.end - self._compared < self._after / 2 or (store and not job.path()):
            return
        self._compared = polled.end
        if store and (view := getattr(self._source, "_view", None)) and view.own_rank:
            rank = store.rank()  # Each rank has a watchdog of its own.
        found = hangs(store.snapshot(view=View(whole_job=True)) if store else polled, self._after)
        own = {(one.worker, one.index): one for one in found if rank in (None, one.rank)}
        known, self._hung = self._hung, set(own)
        for key in own.keys() - known:
            self._tell(own[key])

    def _look_for_consumers(self, polled: Snapshot) -> None:
        """One that is in no stage shows only in a whole snapshot, so this is done seldom too."""
        store = store_behind(self._source)
        is_away = not store or store.absent
        if not (is_away or self._absent) or polled.end - self._sought < self._after / 4:
            return
        self._sought, snapshot = polled.end, self._source.snapshot() if store else polled
        current = set(map(_key, overdue_absences(snapshot, self._limit)))
        for key in self._absent.keys() - current:
            self._log_end(call := self._absent.pop(key), snapshot.end - call.started)
        if current - self._absent.keys():
            causes, _ = stuck(with_stacks(snapshot, self._limit, self._stack), self._limit)
            for call in causes:
                if _key(call) in current - self._absent.keys():
                    self._absent[_key(call)] = call
                    self._tell(Stall.of(call))

    def _log_end(self, call: InFlight, seconds: float) -> None:
        lanes = poll(self._source, [call.tag]).get(call.tag, StageStats()).lanes
        moved = any(
            a.owner == call.owner and (a.last > call.started or a.closing_ns) for a in lanes
        )
        logger.warning(
            "pipestats: %s (%s) %s after about %s",
            text.quoted(call.tag),
            text.printable(call.worker),
            "recovered" if moved else "gave up",
            text.duration(seconds),
        )

    def _limit(self, call: InFlight) -> float:
        return self._after

    def _is_news(self, call: InFlight) -> bool:
        known = self._reported.get(_key(call))
        reported = known is not None and known.dead == call.dead
        return not reported and (call.dead or call.seconds >= self._after)

    def _stack(self, call: InFlight) -> str | None:
        """Asks once per length of the limit, so that a worker isn't signalled at every look."""
        age = call.seconds // self._after
        if self._stacks.get(_key(call), (None,))[0] != age:
            self._stacks[_key(call)] = age, stack_of(call, self._source)
        return self._stacks[_key(call)][1]
