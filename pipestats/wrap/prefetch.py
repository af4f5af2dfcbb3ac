"""`prefetch`: a background thread that keeps a few elements ready."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

from pipestats.notices import check_integer, disabled
from pipestats.stats import Kind
from pipestats.wrap import picklers
from pipestats.wrap.call import Call
from pipestats.wrap.cursor import Cursor
from pipestats.wrap.lengths import length_of
from pipestats.wrap.options import Options, check
from pipestats.wrap.prefetch_queue import PATIENCE_SECONDS, PrefetchQueue, close_source
from pipestats.wrap.probe import Probe
from pipestats.wrap.watch import check_iterable

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


@overload
def prefetch(
    iterable: Iterator[T], tag: str, depth: int = 2, **options: Unpack[Options]
) -> Iterator[T]: ...
@overload
def prefetch(
    iterable: Iterable[T], tag: str, depth: int = 2, **options: Unpack[Options]
) -> Iterable[T]: ...
def prefetch(
    iterable: Iterable[T], tag: str, depth: int = 2, **options: Unpack[Options]
) -> Iterable[T]:
    """Read up to `depth` elements ahead on a thread. It takes `watch`'s options.

    The stage's latency is the consumer's wait, and its `buffer` tells how full the queue was.
    Given an iterator, it returns an iterator; otherwise each pass has a thread of its own.
    """
    check_iterable(iterable, ("__iter__", "__getitem__"))
    check(tag, options)
    depth = check_integer("depth", depth, 1)
    # The off switch ends the measuring, but the pipeline keeps its thread.
    probe = None if disabled() else Probe(tag, Kind.PREFETCH, options)
    if isinstance(iterable, Iterator):
        return _Consumer(iterable, probe, depth)
    return (_SizedPasses if hasattr(type(iterable), "__len__") else _Passes)(iterable, probe, depth)


class _Source(NamedTuple):
    target: Any
    probe: Probe | None


class _Passes:
    _pipestats_wrapper = True

    def __init__(self, source: Any, probe: Probe | None, depth: int) -> None:
        self._pipestats, self._depth = _Source(source, probe), depth

    def __iter__(self) -> Iterator[Any]:
        return _Consumer(*self._pipestats, self._depth)


class _SizedPasses(_Passes):
    def __len__(self) -> int:
        return len(self._pipestats.target)


class _Consumer(_Passes):
    def __init__(self, source: Any, probe: Probe | None, depth: int) -> None:
        super().__init__(source, probe, depth)
        self._begin()

    def _begin(self) -> None:
        source, probe = self._pipestats
        self._queue = PrefetchQueue(source, probe.tag if probe else None, self._depth)
        self._cursor = probe and _Cursor(probe, self._queue, ends=StopIteration)
        self._ended = False
        self._finalizer = weakref.finalize(self, self._queue.stop)

    def __iter__(self) -> Iterator[Any]:
        # Some iterators rewind in `__iter__`, so each new loop has to reach the source's.
        if self._ended and not self._queue.stopped and isinstance(self._pipestats.target, Iterator):
            self._finalizer()
            self._begin()
        return self

    def __next__(self) -> Any:
        take = self._queue.take
        try:
            element = (self._cursor.call(take) if self._cursor else take())[0]
        except StopIteration:
            self._ended = True
            raise
        return element

    def close(self) -> None:
        """Stop the thread, and close the source's iterator if that has a `close`."""
        queue = self._queue
        if queue.forked:
            return
        with queue.changed:
            queue.closes_source = queue.thread is not None and not queue.finished
            queue.stop()
        queue.join(PATIENCE_SECONDS)
        if not queue.closes_source:
            close_source(self._pipestats.target)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._queue.thread or self._queue.stopped:
            raise TypeError("a prefetch() iterator can't be pickled or copied once it has started")
        source, probe = self._pipestats
        return _Consumer, (picklers.part(source), probe, self._depth)


class _Cursor(Cursor):
    def _produce(self, call: Call, taken: Any) -> None:
        element, rows, found = taken
        for lane in call.lanes:
            lane.count("buffer_found", found)
            lane.count("buffer_room", self.target.depth)
        if self.first:
            source = self.target.source  # An iterator's length may be only what is left of it.
            self.length = 0 if isinstance(source, Iterator) else length_of(source)
            self._note_length(call)
        self.first = False
        call.produce(element, rows)
        self.target.show_in(call.lanes)
        call.close()
