"""`prefetch`: a background thread that keeps a few elements ready."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pipestats.aggregators.seats import current_seat
from pipestats.aggregators.store import layout
from pipestats.notices import check_integer, check_name, disabled
from pipestats.wrap.call import Call
from pipestats.wrap.cursor import Cursor
from pipestats.wrap.options import Options, checked
from pipestats.wrap.probe import Probe
from pipestats.wrap.watch import check_iterable

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


def prefetch(
    iterable: Iterable[T], tag: str, depth: int = 2, **options: Unpack[Options]
) -> Iterable[T]:
    """Read up to `depth` elements ahead on a thread. It takes `watch`'s options.

    The stage's latency is the consumer's wait, and its `buffer` tells how full the queue was.
    Given an iterator, it returns an iterator; otherwise each pass has a thread of its own.
    """
    check_iterable(iterable, ("__iter__", "__getitem__"))
    check_name("tag", tag)
    depth = check_integer("depth", depth, 1)
    checked(options)
    # The off switch ends the measuring, but the pipeline keeps its thread.
    probe = None if disabled() else Probe(tag, "prefetch", options)
    if isinstance(iterable, Iterator):
        return _Consumer(iterable, probe, depth)
    return (_SizedPasses if hasattr(type(iterable), "__len__") else _Passes)(iterable, probe, depth)


class _Passes(Generic[T]):
    _pipestats_proxy = True

    def __init__(self, source: Any, probe: Probe | None, depth: int) -> None:
        self.target, self.probe, self._depth = source, probe, depth

    @property
    def _pipestats(self) -> Any:
        return self

    def __iter__(self) -> Iterator[T]:
        return _Consumer(self.target, self.probe, self._depth)


class _SizedPasses(_Passes[T]):
    def __len__(self) -> int:
        return len(self.target)


class _Queue:
    """What the two threads share. It doesn't refer to the consumer, which can thus be dropped."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.items: collections.deque[tuple[Any, BaseException | None]] = collections.deque()
        self.changed = threading.Condition()  # reentrant, since a finalizer may close the queue
        self.closed = self.finished = False

    def fill(self, source: Iterable[Any], tag: str | None) -> None:
        current_seat().consumer = tag
        iterator = None
        try:
            iterator = iter(source)
            while self._wait_for_room():
                try:
                    self._put(next(iterator), None)
                except StopIteration:
                    return
                except Exception as error:  # some iterators go on after one
                    self._put(None, error)
        except BaseException as error:
            self._put(None, error)
        finally:
            with self.changed:
                self.finished = True
                self.changed.notify_all()

    def _wait_for_room(self) -> bool:
        with self.changed:
            self.changed.wait_for(lambda: self.closed or len(self.items) < self.depth)
            return not self.closed

    def _put(self, element: Any, error: BaseException | None) -> None:
        with self.changed:
            if not self.closed:
                self.items.append((element, error))
            self.changed.notify_all()

    def take(self) -> Any:
        with self.changed:
            self.changed.wait_for(lambda: self.items or self.finished or self.closed)
            if not self.items:
                raise StopIteration
            element, error = self.items.popleft()
            self.changed.notify_all()
        if error is None:
            return element
        try:
            raise error
        finally:
            del error  # or its traceback would keep the consumer, and so the thread, alive

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.items.clear()
            self.changed.notify_all()


class _Consumer(_Passes[T]):
    def __init__(self, source: Any, probe: Probe | None, depth: int) -> None:
        super().__init__(source, probe, depth)
        self._queue = _Queue(depth)
        self._cursor = probe and _Cursor(probe, self._queue, ends=StopIteration)
        tag = probe.tag if probe else None
        self._thread = threading.Thread(
            target=self._queue.fill, args=(source, tag), name=f"prefetch {tag or ''}", daemon=True
        )
        self._unstarted = [self._thread]
        self.close = weakref.finalize(self, self._queue.close)

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        if self._unstarted:  # not before, so that one made before a fork works in the child
            with self._queue.changed:
                if self._unstarted:
                    self._unstarted.pop().start()
        element: T = self._cursor.take() if self._cursor else self._queue.take()
        return element


class _Cursor(Cursor):
    def take(self) -> Any:
        self.found = len(self.target.items)
        return self.call(self.target.take)

    def _produce(self, call: Call, element: Any) -> None:
        queue = self.target
        for lane in call.lanes:
            lane.words[layout.BUFFER_SIZE] = len(queue.items)
            lane.words[layout.BUFFER_CAPACITY] = queue.depth
            lane.words[layout.BUFFER_FOUND] += self.found
            lane.words[layout.BUFFER_ROOM] += queue.depth
        super()._produce(call, element)
