"""Calling into a stage: the hot path, and the way to the general one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import FunctionType
from typing import Any

from pipestats.aggregators.seats import Site, current_seat, local
from pipestats.aggregators.store import LaneWriter
from pipestats.aggregators.store.layout import MEASURING, now
from pipestats.measure.libraries.numpy import PLAIN_DTYPES
from pipestats.measure.size import array_size
from pipestats.notices import is_from_signal
from pipestats.stats.histogram import NANO
from pipestats.wrap.call import Call
from pipestats.wrap.probe import Probe
from pipestats.wrap.record import add, end_pass, record, record_nothing

_NO_LANES: dict[Site, LaneWriter] = {}
_NO: Any = object()  # no argument; taking the first apart spares the usual call a tuple


class Cursor:
    """A wrapper's state: what it wraps, and where it stands in its pass."""

    # fmt: off
    __slots__ = (
        "__weakref__", "carried", "carried_inner", "count_rows", "dtype", "ended", "ends", "first",
        "function", "index", "keyed", "probe", "quick", "reader", "sizes", "target",
    )
    # fmt: on

    def __init__(
        self,
        probe: Probe,
        target: Any,
        function: Callable[..., Any] = next,
        ends: type[BaseException] | None = None,
    ) -> None:
        """`ends` is the exception that ends the stream, and None for a function."""
        self.probe, self.target, self.function, self.ends = probe, target, function, ends
        self.sizes, self.keyed = probe.sizes, probe.kind == "item"
        self.count_rows: Callable[[Any, int], int | None] | None = None
        self.dtype: Any = None  # of the latest array, if its payload was its `nbytes`
        self.reader: Any = None  # its twin for reads by index
        self.restart()

    def restart(self) -> None:
        self.index, self.ended, self.first = 0, False, self.ends is not None
        self.carried = self.carried_inner = 0.0
        self.quick = _NO_LANES if self.first else self.probe.quick

    def open(self, start: Callable[[Any], Any], source: Any) -> Any:
        """Make an iterator. An eager source works here, so the first element carries the time."""
        call = Call(self.probe, 0)
        try:
            call.begin(first=True)
            iterator = start(source)
            call.stop()
            self.carried += call.end - call.start
            self.carried_inner += call.inner
            call.close()
        except BaseException as error:
            call.abort(error)
            call.close()
            raise
        return iterator

    def _call(self) -> Call:
        if self.ends is None:
            return Call(self.probe)
        call = Call(self.probe, self.index)
        self.index += 1
        if self.carried:
            call.carried, call.carried_inner, self.carried = self.carried, self.carried_inner, 0.0
        return call

    def _produce(self, call: Call, element: Any) -> None:
        self.first, self.quick = False, self.probe.quick
        call.produce(element, self.count_rows and self.count_rows(element, call.index))
        call.close()

    def _abort(self, call: Call, error: BaseException) -> None:
        try:
            call.abort(error, self._has_ended(error))
        finally:
            call.close()

    def _has_ended(self, error: BaseException) -> bool:
        if self.ends and isinstance(error, self.ends):
            self.index, self.ended = self.index - 1, True
            return True
        return False

    def call(self, function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        call = self._call()
        try:
            call.begin(self.first)
            element = function(*args, **kwargs) if kwargs else function(*args)
            call.stop()
            self._produce(call, element)
        except BaseException as error:
            self._abort(call, error)
            raise
        return element

    async def wait(
        self, function: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any
    ) -> Any:
        call = self._call()
        try:
            call.begin(self.first, suspends=True)
            element = await function(*args, **kwargs)
            call.stop()
            self._produce(call, element)
        except BaseException as error:
            self._abort(call, error)
            raise
        return element

    def fail(self, lane: LaneWriter, error: BaseException, start: float, inner: float) -> None:
        """Finish a call on the hot path that raised."""
        ended = self._has_ended(error)
        record_nothing(self.probe, (lane,), error, ended, start, now(), inner)
        if ended:
            end_pass((lane,), start)


def _all(first: Any, rest: tuple[Any, ...]) -> tuple[Any, ...]:
    return rest if first is _NO else (first, *rest)


def measured(wrapper: Any, first: Any = _NO, /, *args: Any, **kwargs: Any) -> Any:
    """The hot path: a function stage's `__call__` and, as `measured_next`, an iterator's.

    It does what `Call` does in a tenth of the time: with default options no object is made, no
    lock taken and no Python function called but the size rule. The general path puts a lane into
    `quick`, and the lane takes itself out whenever a call should sample CPU time.
    """
    cursor = wrapper._pipestats
    try:
        seat = local.seat
    except AttributeError:
        seat = current_seat()
    outer = seat.site
    lane = cursor.quick.get(outer)
    if lane is None:
        return cursor.call(cursor.function, _all(first, args), kwargs)
    site = lane.site
    if cursor.ends:
        index = cursor.index
        cursor.index = index + 1
    elif cursor.keyed:
        index = first
    else:
        index = site.index
        site.index = index + 1
    billed = seat.billed
    function = cursor.function
    start = end = 0.0
    try:
        try:
            seat.site = site
            lane.index[0] = index
            lane.began[0] = start = now()
            if kwargs or args:
                element = function(*_all(first, args), **kwargs)
            else:
                element = function() if first is _NO else function(first)
            end = now()
            rule = cursor.sizes[type(element)]
            if rule is not array_size:
                size = rule(element)
            elif element.dtype is cursor.dtype:
                size = element.nbytes
            else:
                size = rule(element)
                cursor.dtype = element.dtype if element.dtype in PLAIN_DTYPES else None
            if lane.used >= lane.limit:
                lane.pause()
            i = lane.used
            lane.sizes[i] = size
            lane.starts[i] = start
            lane.ends[i] = end
            if seat.billed is not billed:
                lane.inners[i] = seat.billed - billed
            lane.words[1] = lane.used = i + 1  # USED: this store publishes the record
            lane.began[0] = 0.0
            seat.site = outer
            if lane.nested:
                seat.billed = billed + now() - start
            return element
        except BaseException as error:
            lane.began[0] = 0.0
            seat.site = outer
            inner = seat.billed - billed
            if not (end and isinstance(error, Exception)) or is_from_signal(error):
                if start and not end:
                    cursor.fail(lane, error, start, inner)
                    seat.billed = billed + now() - start
                raise
    except BaseException:  # again, since an interrupt may come just as the handler above begins
        lane.began[0] = 0.0
        seat.site = outer
        raise
    # The element has no quick size, or the stage wants more of it than a size.
    probe = cursor.probe
    m = probe.measure(element, cursor.count_rows and cursor.count_rows(element, index))
    try:
        record(probe, (lane,), seat, m, element, index, start, end, inner)
    finally:
        done = now()
        seat.billed = billed + done - start
        add((lane,), MEASURING, int((done - end) * NANO))
    return element


# The same code as `(wrapper, first=_NO, args=(), kwargs=None)`. For `**kwargs`, Python makes a dict
# on every call, which is a twelfth of an element's cost.
_flags = measured.__code__.co_flags & ~(CO_VARARGS | CO_VARKEYWORDS)
_code = measured.__code__.replace(co_argcount=4, co_flags=_flags)
measured_next = FunctionType(_code, globals(), "__next__", (_NO, (), None))
