"""Where a call in flight is blocked: a thread's stack, a task's await chain, a worker's stack."""

from __future__ import annotations

import gc
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from pipestats.aggregators import InMemoryAggregator
from pipestats.callers import OURS, package_of
from pipestats.clock import EPOCH
from pipestats.stats import InFlight, StageStats
from pipestats.stats.awaits import Await, Awaits
from pipestats.stats.values import LOOP_BLOCKED
from pipestats.store import Store
from pipestats.wrap.call import awaiting

_FAULTHANDLER_LINE = re.compile(r'\s*File "(.*)", line (\d+) in (.*)')
# Under `pipestats run`, the frames outside this file's are the command's, and not the program's.
_RUNS_SCRIPT = os.path.join(OURS, "cli", "script.py")

Place = tuple[str, int, str]


def stack_of(call: InFlight, aggregator: object) -> str | None:
    """The stack as text, innermost call last, or None where it can't be had."""
    if call.dead or not call.pid:
        return None
    store = aggregator._store if isinstance(aggregator, InMemoryAggregator) else None
    return (_local(call) if call.pid == os.getpid() else store and _remote(call, store)) or None


def as_text(places: list[Place]) -> str:
    start = next((at for at, place in enumerate(places) if place[0].endswith(_RUNS_SCRIPT)), 0)
    summary = [(*place, None) for place in places[start:] if package_of(place[0]) != OURS]
    return "".join(traceback.format_list(summary))


def _local(call: InFlight) -> str:
    for candidate in list(awaiting):
        task = candidate.task and candidate.task()
        if candidate.start + EPOCH == call.started and task is not None:
            text = find(call.thread, task)[1]
            seen = Awaits((Await(candidate.start, text),))
            for handle in candidate.probe.handles:
                candidate.probe.guarded("its store", handle.add, seen)
            return text
    return find(call.thread, None)[1]


def find(thread: int, task: Any) -> tuple[list[FrameType], str]:
    """The frames of a thread of this process, or of a task on it, and the text that shows them."""
    running, chain = _running(thread), _await_chain(task and task.get_coro())
    if not chain or chain[0] in running:  # In the second case the task blocks its event loop.
        return running, as_text(_places(running))
    blocker = as_text(_places(_blocking(running, thread)))
    return chain, as_text(_places(chain)) + (blocker and LOOP_BLOCKED + blocker)


def _running(thread: int) -> list[FrameType]:
    threads = {thread.native_id: thread.ident for thread in threading.enumerate()}
    # After a plain fork, as in Spark and gunicorn, older Pythons keep the parent's native id.
    threads.setdefault(os.getpid(), threading.main_thread().ident)
    frame = sys._current_frames().get(threads.get(thread) or 0)
    return [f for f, _ in traceback.walk_stack(frame)][::-1] if frame else []


def _blocking(running: list[FrameType], thread: int) -> list[FrameType]:
    """The frames of an event loop's callback, if it is still running a moment later."""
    for at, frame in enumerate(running if thread != threading.get_native_id() else ()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("asyncio.events", "_run"):
            time.sleep(0.01)
            return running[at + 1 :] if frame in _running(thread) else []
    return []


def _await_chain(awaitable: Any) -> list[FrameType]:
    frames: list[FrameType] = []
    while awaitable is not None and len(frames) < 1000:
        prefix = next((p for p in ("cr", "ag", "gi") if hasattr(awaitable, f"{p}_frame")), None)
        if prefix is None:
            # What `anext` returns has no attribute that leads to its generator.
            hides = type(awaitable).__name__.startswith(("async_generator_a", "anext_awaitable"))
            awaitable = next(iter(gc.get_referents(awaitable)), None) if hides else None
            continue
        if frame := getattr(awaitable, f"{prefix}_frame"):
            frames.append(frame)
        awaitable = getattr(awaitable, "gi_yieldfrom" if prefix == "gi" else f"{prefix}_await")
    return frames


def _places(frames: Iterable[FrameType]) -> list[Place]:
    return [(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames]


def _remote(call: InFlight, store: Store) -> str:
    # A task's thread may be at rest, or in any other task.
    awaits = store.snapshot([call.tag]).get(call.tag, StageStats()).section(Awaits)
    if seen := awaits.stack(call.started - EPOCH):
        return seen
    lines = reversed((store.stack_dump(call) or "").splitlines())
    found = map(_FAULTHANDLER_LINE.fullmatch, lines)
    return as_text([(match[1], int(match[2]), match[3]) for match in found if match])
