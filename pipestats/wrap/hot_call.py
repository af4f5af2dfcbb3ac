"""The hot path for a call whose code can't be handed over as a function, such as a loop's body.

A table leaves the CPU's caches cold, and then each attribute that Python has to search for costs
most of a microsecond. So `HotCall` has slots and no subclass, which lets Python find them at once.
"""

from __future__ import annotations

from typing import Any

from pipestats import measure
from pipestats.clock import now
from pipestats.notices import pass_signal
from pipestats.stats import Kind
from pipestats.store import SIZE_OFF, SKIPPED, LaneWriter, ThreadState
from pipestats.wrap.probe import Probe
from pipestats.wrap.record import Outcome
from pipestats.wrap.slowest import name_slow

_SPAN = Kind.SPAN


class HotCall:
    """It stands in for a `Call` whose lane is hot, and does only what hot_path.py would."""

    __slots__ = ("context", "end", "index", "lane", "nested", "outer", "probe", "start", "state")

    def __init__(self, probe: Probe, state: ThreadState, lane: LaneWriter, index: Any) -> None:
        context = self.context = lane.context
        if index is None:
            index, context.index = context.index, context.index + 1
        self.probe, self.state, self.lane, self.index = probe, state, lane, index
        self.outer, self.nested = state.context, state.nested_seconds
        self.start = self.end = 0.0

    def begin(self) -> None:
        self.start = now()
        self.state.context, self.lane.index[0] = self.context, self.index
        self.lane.began[0] = self.start

    def complete(self, table: Any, rows: int | None = None) -> None:
        """Record a table, or None. `rows` spare it from counting them."""
        end = self.end = now()
        probe, lane, start, size = self.probe, self.lane, self.start, None
        try:
            if probe.only_sizes and table is None and probe.size is None:
                size, rows = SIZE_OFF, 1
            elif probe.only_sizes and probe.sampled and (rows := rows or measure.table_rows(table)):
                size = SKIPPED if probe.sampled.skips() else probe.sampled.size(table)
        except Exception as error:  # The general path below says why there is no size.
            pass_signal(error)
        lane.seen, lane.spent = lane.seen + 1, lane.spent + end - start
        if size is None or not rows:
            return self._outcome().record(probe.measure(table, None), table, self.index)
        try:
            if end - start > lane.handle.slow:
                name_slow(probe, lane, None, self.index, start, end)
            inner = self.state.nested_seconds - self.nested
            lane.record(start, end, inner if inner > 0 else 0.0, 0, size, rows, None)
        except Exception as error:
            probe.complain("measuring", error)

    def abort(self, error: BaseException | None, ended: bool = False, argument: Any = None) -> None:
        if self.start and not self.end:  # Otherwise the error came in our own code.
            self.end = now()
            self._outcome().record_nothing(error, ended, self.index, argument)

    def _outcome(self) -> Outcome:
        lane, inner = self.lane, max(self.state.nested_seconds - self.nested, 0.0)
        return Outcome(self.probe, (lane,), self.state, lane.where, self.start, self.end, inner)

    def close(self) -> None:
        if not self.start:
            return
        state, done = self.state, now()
        self.lane.began[0] = 0.0
        if state.context is self.context or self.probe.kind != _SPAN:
            state.context, state.nested_seconds = self.outer, self.nested + done - self.start
        self.start = 0.0
        if self.end:
            self.lane.measured(done - self.end)
