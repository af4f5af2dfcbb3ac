"""The thread and queue behind `prefetch`."""

from __future__ import annotations

import atexit
import collections
import contextvars
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from pipestats.hooks import ask
from pipestats.notices import pass_signal
from pipestats.store import LaneWriter, ThreadState, this_thread
from pipestats.wrap.consumers import loops
from pipestats.wrap.record import rows_of

PATIENCE_SECONDS = 2.0  # The wait for a thread is limited, since its source may never return.


class PrefetchQueue:
    """What the two threads share. It doesn't refer to the consumer, which can thus be dropped."""

    def __init__(self, source: Any, tag: str | None, depth: int) -> None:
        self.source, self.tag, self.depth = source, tag, depth
        self.items: collections.deque[tuple[Any, int | None, BaseException | None]]
        self.items = collections.deque()
        self.changed = threading.Condition()  # reentrant, since a finalizer may stop the queue
        self.stopped = self.finished = self.closes_source = False
        self.lanes: Sequence[LaneWriter] = ()  # These show the queue's size.
        self.thread: threading.Thread | None = None
        self.state: ThreadState | None = None  # the thread's, while it runs
        self.pid = 0

    @property
    def forked(self) -> bool:
        """Whether the thread stayed behind in a parent process, perhaps holding the lock."""
        return self.pid not in (0, os.getpid())

    def _start(self) -> None:
        run, name = contextvars.copy_context().run, f"prefetch {self.tag or ''}"
        try:
            loop = loops.loop_here(self.tag) if self.tag else None
        except Exception as error:
            pass_signal(error)
            loop = None
        thread = threading.Thread(target=run, args=(self._fill, loop), name=name, daemon=True)
        thread.start()
        self.thread, self.pid = thread, os.getpid()

    def _fill(self, loop: loops.Loop | None) -> None:
        iterator = None
        try:
            _running.add(self)
            if self.tag:
                self.state = this_thread()
                self.state.consumer = self.tag
                loops.read_for(loop)
                if self.stopped:
                    self._abandon(True)
            # An abandoned pass may still be reading the source, which may not be thread-safe.
            for other in _running.copy():
                if other.stopped and not self.stopped and other.source is self.source:
                    other._abandon(False)
                    other.join(None)
            iterator = iter(self.source)
            self._read(iterator)
        except BaseException as error:  # the stream's end too, which may carry a return value
            self._put(None, None, error)
        finally:
            with self.changed:
                self.finished, self.state = True, None
                self.changed.notify_all()
            try:
                if self.closes_source:
                    close_source(iterator)
            finally:
                _running.discard(self)

    def _read(self, iterator: Iterator[Any]) -> None:
        count = ask("row_counter", self.source, iterator) if self.tag else None
        position = 0
        while self._wait_for_room():
            try:
                element = next(iterator)
            except StopIteration:
                raise
            except Exception as error:  # some iterators go on after one
                self._put(None, None, error)
            else:
                self._put(element, rows_of(count, element, position), None)
                del element
            position += 1

    def _wait_for_room(self) -> bool:
        with self.changed:
            self.changed.wait_for(lambda: self.stopped or len(self.items) < self.depth)
            return not self.stopped

    def _put(self, element: Any, rows: int | None, error: BaseException | None) -> None:
        with self.changed:
            if not self.stopped:
                self.items.append((element, rows, error))
            self._announce()

    def size(self) -> int:
        """The number of elements, without the StopIteration that may wait behind them."""
        return len(self.items) - bool(self.items and isinstance(self.items[-1][2], StopIteration))

    def _announce(self) -> None:
        for lane in self.lanes:
            lane.count("buffer_size", self.size())
        self.changed.notify_all()

    def show_in(self, lanes: Sequence[LaneWriter]) -> None:
        """A snapshot adds up the lanes, so only the latest consumer's may show the queue."""
        if lanes == self.lanes:
            return
        with self.changed:
            for lane in self.lanes:
                lane.count("buffer_size", 0)
                lane.count("buffer_capacity", 0)
            self.lanes = lanes
            for lane in lanes:
                lane.count("buffer_capacity", self.depth)
            self._announce()

    def take(self) -> tuple[Any, int | None, int]:
        """The next element, its rows, and how many elements were ready."""
        if self.forked:
            raise RuntimeError(
                "this prefetch() iterator was started before a fork, and its thread is in the "
                "parent process: call prefetch() in the worker, or start iterating only there"
            )
        with self.changed:
            found = self.size()
            # Started this late, so that an iterator made before a fork works in the child.
            if self.thread is None and not self.stopped:
                self._start()
            self.changed.wait_for(lambda: self.items or self.finished or self.stopped)
            if not self.items:
                raise StopIteration
            element, rows, error = self.items.popleft()
            self._announce()
        if error is None:
            return element, rows, found
        try:
            raise error
        finally:
            del error  # or its traceback would keep the consumer, and so the thread, alive

    def stop(self) -> None:
        if not self.forked:
            with self.changed:
                self.stopped = True
                self.items.clear()
                self._announce()
                self.lanes = ()
                self._abandon(True)

    def _abandon(self, abandoned: bool) -> None:
        with self.changed:
            if self.state:
                self.state.abandon(abandoned)

    def join(self, seconds: float | None) -> None:
        if self.thread and self.thread is not threading.current_thread() and not self.forked:
            self.thread.join(seconds)


def close_source(iterator: object) -> None:
    if isinstance(iterator, Iterator) and hasattr(iterator, "close"):
        iterator.close()


_running: set[PrefetchQueue] = set()


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside native code when Python exits can abort the process."""
    queues = _running.copy()
    for queue in queues:
        queue.stop()
    for queue in queues:
        queue.join(PATIENCE_SECONDS / len(queues))
