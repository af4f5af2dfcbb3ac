"""A wrapper's state, and the methods that send its calls down the general path."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from numpy import ndarray

from pipestats.clock import now
from pipestats.hooks import ask
from pipestats.measure.libraries.numpy import PLAIN_DTYPES
from pipestats.measure.size import array_size
from pipestats.notices import is_from_signal
from pipestats.stats import Kind, Measurement, Role
from pipestats.stats.histogram import MAX_VALUE, NANO
from pipestats.store import LaneWriter, StageContext, ThreadState, this_thread
from pipestats.wrap.call import Call, running_task
from pipestats.wrap.consumers import backlog
from pipestats.wrap.consumers.absent import Consumer
from pipestats.wrap.hot_call import HotCall
from pipestats.wrap.probe import Probe
from pipestats.wrap.record import Outcome, look, rows_of
from pipestats.wrap.slowest import name_slow

_NO_LANES: dict[StageContext, LaneWriter] = {}
_NOBODY = 0.0, None


class Cursor:
    """A wrapper's state: what it wraps, and where it stands in its pass."""

    # fmt: off
    __slots__ = (
        "__weakref__",
        "_count_rows",
        "carried",
        "carried_inner",
        "dtype",
        "ended",
        "ends",
        "extras_after",
        "first",
        "follower",
        "function",
        "gives_rows",
        "handed",
        "has_extras",
        "hot_lanes",
        "index",
        "keyed",
        "length",
        "probe",
        "reader",
        "sizes",
        "target",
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
        self.sizes, self.keyed = probe.sizes, probe.kind == Kind.ITEM
        self.follower: Any = None  # An adapter's, which is told of each of a loader's batches.
        self.count_rows = None
        self.dtype: Any = None  # An array of this dtype has `nbytes` as its size.
        self.reader: Any = None  # Reads by index go through this second cursor.
        self.length = 0  # of a pass, where the source has told
        self.restart()

    @property
    def count_rows(self) -> Callable[[Any, int], int | None] | None:
        """From a batch and its position to its rows, where an adapter knows them."""
        return self._count_rows

    @count_rows.setter
    def count_rows(self, count: Callable[[Any, int], int | None] | None) -> None:
        probe, self._count_rows = self.probe, count
        self.gives_rows = bool(
            count or self.follower or probe.rows or probe.by or (probe.key and self.keyed)
        )
        self.has_extras = self.gives_rows or probe.looks
        self.extras_after = -1.0  # The hot path calls `write_extras` after a longer call than this.

    def follow(self, loader: Any, iterator: Any) -> None:
        """Begin a pass of a loader."""
        self.follower = ask("follower", iterator, self.probe)
        self.count_rows = ask("row_counter", loader, iterator)
        self.probe.guarded("measuring", self._note_settings, loader)

    def _note_settings(self, loader: Any) -> None:
        if settings := ask("settings", loader):
            for handle in self.probe.handles:
                handle.add(settings)

    def _rows(self, element: Any, index: Any) -> int | None:
        """It is called once for each element."""
        rows = rows_of(self._count_rows, element, index)
        if self.follower:
            self.probe.guarded("measuring", self.follower.batch, 1 if rows is None else rows)
        return rows

    def restart(self) -> None:
        self.index, self.ended, self.first = 0, False, self.ends is not None
        self.carried = self.carried_inner = 0.0
        # When each task got the element that it is handling, and who it is to the backlog's thread.
        self.handed: dict[Any, tuple[float, Consumer | None]] = {}
        self.hot_lanes = _NO_LANES if self.first else self.probe.hot_lanes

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

    def _note_length(self, call: Call) -> None:
        total = self.probe.options["total"]
        # A loader's worker sees only its own part of a pass.
        if (call.outermost or total) and call.state.role != Role.LOADER:
            length = min(total or self.length, MAX_VALUE)
            for lane in call.lanes:
                self.probe.guarded("its store", lane.begin_pass, length)

    def _produce(self, call: Call, element: Any) -> None:
        if self.first:
            self._note_length(call)
        self.first, self.hot_lanes = False, self.probe.hot_lanes
        # A ring holds no names, so the hot path asks for a slow element's. A brief stage is spared
        # that cost if its elements' places are all that there is to know.
        named = self.keyed or self.probe.key or call.state.item
        always = self.gives_rows or self.probe.looks
        self.has_extras = bool(always or named or not all(a.is_brief for a in call.lanes))
        self.extras_after = -1.0
        call.produce(element, self._rows(element, call.index))
        is_plain = type(element) is ndarray and element.dtype in PLAIN_DTYPES
        self.dtype = element.dtype if is_plain and self.sizes.get(ndarray) is array_size else None
        call.close()

    def _abort(self, call: Call | HotCall, error: BaseException, args: Any = ()) -> None:
        try:
            call.abort(error, self._has_ended(error), args[0] if args else None)
        finally:
            call.close()

    def _has_ended(self, error: BaseException) -> bool:
        ended = self.ends is not None and isinstance(error, self.ends)
        if ended:
            self.index, self.ended = self.index - 1, True
        if self.follower:
            self.probe.guarded("measuring", self.follower.stopped, ended)
        return ended

    def call(self, function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        call = self._call()
        try:
            if self.ends and self.probe.options["backlog"]:  # Each thread's first reads come here.
                backlog.follow(self.probe)
            call.begin(self.first)
            element = function(*args, **kwargs) if kwargs else function(*args)
            call.stop()
            self._produce(call, element)
        except BaseException as error:
            self._abort(call, error, args)
            raise
        return element

    def _follow_on(self) -> tuple[float, None]:
        """A new task follows on from a finished one, as under `asyncio.wait_for`."""
        for task in list(self.handed):
            if not (task and task()) or task().done():
                return self.handed.pop(task, _NOBODY)[0], None
        return _NOBODY

    async def wait(
        self, function: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any
    ) -> Any:
        call, since = self._call(), 0.0
        try:
            if has_backlog := self.probe.options["backlog"]:
                call.task = running_task()
                own = self.handed.pop(call.task, None)
                since, consumer = own or self._follow_on()
                if consumer and consumer.trusted:
                    consumer.trusted -= 1
                else:
                    consumer = backlog.follow(self.probe)
            call.begin(self.first, suspends=True)
            if since:
                for lane in call.lanes:
                    lane.count("task_gap_ns", int((call.start - since) * NANO))
            element = await function(*args, **kwargs)
            call.stop()
            if has_backlog:
                self.handed[call.task] = call.end, consumer
                if consumer:
                    consumer.handed = call.end, call.index
            self._produce(call, element)
        except BaseException as error:
            self._abort(call, error, args)
            raise
        return element

    def write_extras(
        self, lane: LaneWriter, element: Any, index: Any, size: int, end: float
    ) -> None:
        """Give the record that the hot path is about to write its rows, group and name."""
        probe = self.probe
        if end - lane.began[0] > lane.handle.slow:
            probe.guarded("measuring", name_slow, probe, lane, element, index, lane.began[0], end)
        if probe.looks:
            if not (probe.thinning and probe.thinning.skips(element)):
                look(probe, lane, element, index, end)
        elif not self.gives_rows:
            self.extras_after = lane.handle.slow
        if not self.gives_rows:
            return
        rows = self._rows(element, index) if self._count_rows or self.follower else None
        rows, group, failures = probe.rows_and_group(element, 1 if rows is None else rows)
        if self.keyed and (item := this_thread().item).keyless:
            item.name_findings(probe, element, m := Measurement(probe.tag))
            failures += m.failures
        if failures:
            lane.count("failures", failures)
        lane.prepare(rows, group, size, end)

    def has_failed(
        self,
        error: BaseException,
        at: tuple[Any, Any],
        lane: LaneWriter,
        state: ThreadState,
        *times: float,
    ) -> bool:
        """Handle an error from the hot path. False means that only the size shortcut failed.

        `at` is the call's index and its first argument.
        """
        start, end, nested = times
        if start and not end:
            ended, inner = self._has_ended(error), state.nested_seconds - nested
            outcome = Outcome(self.probe, (lane,), state, lane.where, start, now(), inner)
            outcome.record_nothing(error, ended, *at)
            state.nested_seconds = nested + now() - start
        return not (end and isinstance(error, Exception)) or is_from_signal(error)

    def finish(
        self, element: Any, index: Any, lane: LaneWriter, state: ThreadState, *times: float
    ) -> Any:
        """Record, for the hot path, an element that needs more than a quick size."""
        start, end, nested = times
        inner = state.nested_seconds - nested
        try:
            m = self.probe.measure(element, self._rows(element, index))
            outcome = Outcome(self.probe, (lane,), state, lane.where, start, end, inner)
            outcome.record(m, element, index)
        finally:
            done = now()
            state.nested_seconds = nested + done - start
            lane.measured(done - end)
        return element
