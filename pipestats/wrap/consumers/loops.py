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
from pipestats.wrap.loop_lines import loop_around

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

_local = threading.local()
after_fork(lambda: vars(_local).clear())


class Loop(NamedTuple):
    """It holds no frame, since that would keep the program's variables alive."""

    tag: str  # without a prefix
    state: ThreadState
    worker: str  # The state goes to another thread once this one has ended.
    task: weakref.ref[Any] | None
    fate: Fate
    code: CodeType
    line: int

    def holds(self, places: Iterable[tuple[FrameType, int]]) -> bool:
        """Whether one of these lines is the loop's own. Without source code, none is."""
        lines = loop_around(self.code.co_filename, self.line, self.code.co_firstlineno) or ()
        return any(frame.f_code is self.code and line in lines for frame, line in places)


def loop_here(tag: str) -> Loop | None:
    """The nearest caller that is no generator, since a generator only hands elements on."""
    if hasattr(_local, "loop"):
        return _local.loop  # type: ignore[no-any-return]
    for frame in callers.frames():
        code = frame.f_code
        if callers.package_of(code.co_filename) != callers.STANDARD:
            if not code.co_flags & _GENERATOR:
                state, task = this_thread(), running_task()
                who = state, state.worker, task, fate_here(task and task())
                return Loop(tag, *who, code, frame.f_lineno or 0)
        elif callers.module_of(frame) in ("asyncio.events", "asyncio.base_events"):
            break  # The task was made for this one read, as by `wait_for` before Python 3.12.
    return None


def read_for(loop: Loop | None) -> None:
    """Say that this thread only reads ahead, for a loop on another."""
    _local.loop = loop
