"""The loop that reads a stream: its thread or task, and its place in the code."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pipestats import callers
from pipestats.process import after_fork
from pipestats.store import ThreadState, this_thread
from pipestats.wrap.call import running_task
from pipestats.wrap.consumers.deaths import Fate, fate_here
from pipestats.wrap.loop_lines import loop_around, loops_around

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_EVENT_LOOP = "asyncio.events", "asyncio.base_events", "asyncio.runners"
_MOST_PLACES = 4

_local = threading.local()
after_fork(lambda: vars(_local).clear())


class Place(NamedTuple):
    code: CodeType
    line: int

    def loops(self) -> list[range]:
        return loops_around(self.code.co_filename, self.line, self.code.co_firstlineno)

    def holds(self, frames: Iterable[FrameType]) -> bool:
        """Whether a frame is in the innermost loop around it. An outer one may only be resting."""
        lines = loop_around(self.code.co_filename, self.line, self.code.co_firstlineno) or ()
        return any(frame.f_code is self.code and frame.f_lineno in lines for frame in frames)


class Loop(NamedTuple):
    """It holds no frame, since that would keep the program's variables alive."""

    tag: str  # without a prefix
    state: ThreadState
    worker: str  # The state goes to another thread once this one has ended.
    task: weakref.ref[Any] | None
    fate: Fate
    places: tuple[Place, ...]  # the read, and then the calls that led to it

    def was_left_by(self, entries: Iterable[tuple[FrameType, int]]) -> bool:
        """Whether a traceback passes any loop that leads to the read, such as one over batches."""
        return any(
            frame.f_code is place.code and any(line in lines for lines in place.loops())
            for frame, line in entries
            for place in self.places
        )


def loop_here(tag: str) -> Loop | None:
    """Generators are passed over, since they only hand elements on."""
    if hasattr(_local, "loop"):
        return _local.loop  # type: ignore[no-any-return]
    places: list[Place] = []
    for frame in callers.frames():
        code = frame.f_code
        if callers.module_of(frame) in _EVENT_LOOP or len(places) == _MOST_PLACES:
            break
        is_standard = callers.package_of(code.co_filename) == callers.STANDARD
        if not (is_standard or code.co_flags & _GENERATOR):
            places.append(Place(code, frame.f_lineno or 0))
    if not places:  # A task was made for this one read, as by `wait_for` before Python 3.12.
        return None
    state, task = this_thread(), running_task()
    return Loop(tag, state, state.worker, task, fate_here(task and task()), tuple(places))


def read_for(loop: Loop | None) -> None:
    """Say that this thread only reads ahead, for a loop on another."""
    _local.loop = loop
