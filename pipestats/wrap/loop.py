"""Ties what goes wrong in the loop, a crash or a NaN loss, to the batch that it received last."""

from __future__ import annotations

import os
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from pipestats.clock import EPOCH, now
from pipestats.notices import pass_signal
from pipestats.process import after_fork
from pipestats.stats.incidents import Batch, Incident, Incidents, LastBatch, Sighting
from pipestats.store import Store, ThreadState, before_read, this_thread
from pipestats.wrap import errors
from pipestats.wrap.budget import spender
from pipestats.wrap.probe import Probe

_MOST_AT_ONCE = 64  # A trainer that accumulates gradients may take so many batches before a step.
_LIBRARIES = tuple(os.sep + name + os.sep for name in ("site-packages", "dist-packages"))
_LIBRARIES += (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(os.__file__),
    "<",
)

Describe = Callable[[], Batch | None]


class Received:
    """One loader's latest batch. Finding its indices is put off until they are wanted."""

    def __init__(self, probe: Probe) -> None:
        self._handles = list(map(weakref.ref, probe.handles))  # The probe would keep its store.
        self.number, self.trains = 0, False
        self.epochs = 0  # the passes that were more than a look at a batch
        self._name = probe.handles[0].name
        self._spender = spender(probe.tag, "last batch")
        self._unwritten: tuple[Describe, float, str] | None = None

    def add(self, describe: Callable[[Batch], Batch | None], trains: bool) -> None:
        self.number += 1
        self.trains |= trains
        state, number, start = this_thread(), self.number, now()
        tag = self._name

        def batch() -> Batch | None:
            return describe(Batch(tag, number, ()))

        self._unwritten = batch, start + EPOCH, state.worker
        _of(state).append((self, batch))
        # A killed program's report needs it in the file, and this process's own asks first.
        if self._spender.skips > 0:
            self._spender.skips -= 1
        else:
            self.write()
            self._spender.charge(now() - start)

    def write(self) -> None:
        unwritten, self._unwritten = self._unwritten, None
        if unwritten:
            section = LastBatch(unwritten[0](), *unwritten[1:], self.trains)
            for reference in self._handles:
                if (handle := reference()) and handle.store:
                    handle.add(section)


_loaders: weakref.WeakKeyDictionary[object, Received] = weakref.WeakKeyDictionary()
_taken: dict[ThreadState, deque[tuple[Received, Describe]]] = {}  # since the thread's latest step
_stepped: set[ThreadState] = set()


def received(probe: Probe) -> Received:
    """The record that all the passes under this tag share."""
    return _loaders.get(probe.handles[0]) or _loaders.setdefault(probe.handles[0], Received(probe))


def _of(state: ThreadState) -> deque[tuple[Received, Describe]]:
    if state in _stepped or state not in _taken:
        _stepped.discard(state)
        _taken[state] = deque(maxlen=_MOST_AT_ONCE)
    return _taken[state]


def is_followed() -> bool:
    return bool(_taken)


def last_batch() -> Batch | None:
    taken = _taken.get(this_thread())
    return taken[-1][1]() if taken else None


def step_batches() -> Describe:
    """What gives the samples that a step now ending may have used: all since the step before."""
    taken = list(_taken.get(state := this_thread(), ()))
    _stepped.add(state)

    def together() -> Batch | None:
        found = [batch() for loader, batch in taken if loader is taken[-1][0]]
        batches = list(filter(None, found))
        if not batches or len(batches) < len(found):
            return None
        if len(batches) == 1 or batches[-1].stream_of:
            return batches[-1] if len(batches) == 1 else None
        indices = tuple(index for one in batches for index in one.indices)
        return replace(batches[-1], indices=indices, batches=len(batches))

    return together


def note_loss(
    stores: Sequence[Store], label: str, step: str, batch: Batch | None, at: float
) -> None:
    sighting = Sighting(at + EPOCH, this_thread().worker, detail=step, batch=batch)
    for store in stores:
        store.add(Incidents((Incident("loss", label, (sighting,), "loss"),)))


def note_crash(stores: Sequence[Store], error: BaseException) -> None:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    own = [one for one in lines if not any(library in one[0] for library in _LIBRARIES)]
    place = "".join(f" at {os.path.basename(file)}:{line}" for file, line in own[-1:])
    state, in_stage = this_thread(), errors.came_from_stage(error)
    batch = state.failed_batch if in_stage else last_batch()
    sighting = Sighting(now() + EPOCH, state.worker, detail=place, batch=batch)
    crash = Incident("crash", type(error).__name__, (sighting,), "stage" if in_stage else None)
    for store in stores:
        store.add(Incidents((crash,)))


def _write_all() -> None:
    for reference in _loaders.keyrefs():
        if (handle := reference()) and (loader := _loaders.get(handle)):
            try:
                loader.write()
            except Exception as error:
                pass_signal(error)


before_read.append(_write_all)
after_fork(_loaders.clear)
after_fork(_taken.clear)
