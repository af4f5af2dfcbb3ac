"""Ties what goes wrong in the loop, a crash or a NaN loss, to the batch that it received last."""

from __future__ import annotations

import os
import traceback
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from pipestats.callers import package_of
from pipestats.clock import EPOCH, now
from pipestats.notices import pass_signal
from pipestats.process import after_fork
from pipestats.stats.incidents import Batch, Incident, Incidents, LastBatch, Sighting
from pipestats.store import StageHandle, Store, ThreadState, before_read, on_restart, this_thread
from pipestats.wrap import errors
from pipestats.wrap.budget import spender
from pipestats.wrap.probe import Probe

_MOST_AT_ONCE = 65  # A trainer that accumulates gradients takes fewer batches before a step.

Describe = Callable[[], Batch | None]


class Received:
    """One loader's latest batch. Finding its indices is put off until they are wanted."""

    def __init__(self, probe: Probe) -> None:
        self._handles = list(map(weakref.ref, probe.handles))  # The probe would keep its store.
        self.number, self.trains = 0, False
        self.epochs = 0  # the passes that were more than a look at a batch
        self.in_groups = False  # The trainer takes several batches, and then uses them in turn.
        self._name = probe.handles[0].name
        self._spender = spender(probe.tag, "last batch")
        self._unwritten: tuple[Describe, float, str] | None = None

    def add(self, describe: Callable[[Batch], Batch | None], trains: bool) -> None:
        """`describe` fills in the samples. It outlives the pass, so it must not hold the data."""
        self.number += 1
        self.trains |= trains
        state, number, start = this_thread(), self.number, now()
        tag = self._name

        def batch() -> Batch | None:
            return describe(Batch(tag, number, ()))

        self._unwritten = batch, start + EPOCH, state.worker
        _taken[state].add(self, batch)
        state.failed_batch = None
        # A killed program's report needs it in the file, and this process's own asks first.
        if self._spender.skips > 0:
            self._spender.skips -= 1
        else:
            self.write()
            self._spender.charge(now() - start)

    def write(self) -> None:
        unwritten, self._unwritten = self._unwritten, None
        if unwritten:
            section = LastBatch(
                None if self.in_groups else unwritten[0](), *unwritten[1:], self.trains
            )
            for reference in self._handles:
                if (handle := reference()) and handle.store:
                    handle.add(section)


class _Taken:
    """A thread's latest batches, from all of its loaders."""

    def __init__(self) -> None:
        self.batches: deque[tuple[Received, Describe]] = deque(maxlen=_MOST_AT_ONCE)
        self.count = 0

    def add(self, loader: Received, batch: Describe) -> None:
        self.batches.append((loader, batch))
        self.count += 1


_loaders: weakref.WeakKeyDictionary[object, Received] = weakref.WeakKeyDictionary()
_taken: defaultdict[ThreadState, _Taken] = defaultdict(_Taken)


def received(probe: Probe) -> Received:
    """The record that all the passes under this tag share."""
    return _loaders.get(probe.handles[0]) or _loaders.setdefault(probe.handles[0], Received(probe))


def last_batch() -> Batch | None:
    if (taken := _taken.get(this_thread())) is None:
        return None
    loader, batch = taken.batches[-1]
    return None if loader.in_groups else batch()


class Steps:
    """Tells which batches each step of a loop may have used: all since the step before."""

    def __init__(self, reuses: bool = False) -> None:
        """If it `reuses`, a step that took no batch works on those of the step before."""
        self._reuses = reuses
        self._counts: dict[int, tuple[int, int]] = {}  # each thread's, around its latest step

    def batches(self) -> Describe:
        """A step ends. What it returns gives the same answer whenever it is called."""
        if (taken := _taken.get(this_thread()) if _taken else None) is None:
            return lambda: None
        began, ended = self._counts.get(id(taken), (0, 0))
        began = began if self._reuses and ended == taken.count else ended
        self._counts[id(taken)], new = (began, taken.count), min(taken.count - began, _MOST_AT_ONCE)
        latest = [taken.batches[-back] for back in range(new, 0, -1)]
        return lambda: _together([batch() for loader, batch in latest if loader is latest[-1][0]])


def _together(found: list[Batch | None]) -> Batch | None:
    batches = list(filter(None, found))
    if len(batches) < len(found) or len(batches) in (0, _MOST_AT_ONCE):  # Some may be forgotten.
        return None
    if len(batches) == 1 or batches[-1].stream_of:
        return batches[-1] if len(batches) == 1 else None
    indices = tuple(index for one in batches for index in one.indices)
    return replace(batches[-1], indices=indices, batches=len(batches))


def note_loss(
    stores: Sequence[Store], kind: str, label: str, step: str, batch: Batch | None, at: float
) -> None:
    """The `kind` is "loss" for what `backward()` got, and otherwise "logged loss"."""
    sighting = Sighting(at + EPOCH, this_thread().worker, detail=step, batch=batch)
    for store in stores:
        store.add(Incidents((Incident(kind, label, (sighting,), "loss"),)))


def note_crash(stores: Sequence[Store], error: BaseException) -> None:
    """The program, or a block of it, has ended with this exception. Ctrl-C is no crash."""
    while (turn := this_thread().turn) and not turn.loop.is_running():
        turn.end_with(error)
    if not isinstance(error, Exception):
        return
    frames = traceback.walk_tb(error.__traceback__)
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    own = [one for one in lines if not (package_of(one[0]) or one[0].startswith("<"))]
    place = "".join(f" at {os.path.basename(file)}:{line}" for file, line in own[-1:])
    state = this_thread()
    batch = (errors.came_from_stage(error) and state.failed_batch) or last_batch()
    sighting = Sighting(now() + EPOCH, state.worker, detail=place, batch=batch)
    origin = "stage" if errors.came_from_stage(error) or errors.left_span(error) else None
    crash = Incident("crash", type(error).__name__, (sighting,), origin)
    for store in stores:
        store.add(Incidents((crash, *errors.causes(error, sighting))))


def _write_all() -> None:
    for reference in _loaders.keyrefs():
        if (handle := reference()) and (loader := _loaders.get(handle)):
            try:
                loader.write()
            except Exception as error:
                pass_signal(error)


def _start_afresh(handles: list[StageHandle]) -> None:
    _taken.clear()
    for handle in handles:
        _loaders.pop(handle, None)


before_read.append(_write_all)
on_restart.append(_start_afresh)
after_fork(_loaders.clear)
after_fork(_taken.clear)
