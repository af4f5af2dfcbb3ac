"""The hot path for a call whose code can't be handed over as a function, such as a loop's body."""

from __future__ import annotations

from typing import Any

from pipestats import measure
from pipestats.clock import now
from pipestats.stats import Kind
from pipestats.store import SIZE_OFF, SKIPPED, LaneWriter, this_thread
from pipestats.wrap.call import Call
from pipestats.wrap.slowest import name_slow


class HotCall(Call):
    """A `Call` that does only what hot_path.py would, whenever its lane is hot."""

    hot: LaneWriter | None = None

    def begin(self, first: bool = False, suspends: bool = False) -> None:
        state = this_thread()
        if state.turn:
            state.turn.drop_if_left()
        outer = state.context
        if first or suspends or (lane := self.probe.hot_lanes.get(outer)) is None:
            return super().begin(first, suspends)
        context = self.context = lane.context
        if self.index is None:
            self.index, context.index = context.index, context.index + 1
        self.state, self.outer, self.nested_seconds = state, outer, state.nested_seconds
        self.hot, self.lanes, self.where, self.is_open = lane, (lane,), lane.where, True
        state.context, lane.index[0] = context, self.index
        lane.began[0] = self.start = now()

    def stop(self) -> None:
        if not self.hot:
            return super().stop()
        self.end = now()
        self.inner = max(self.state.nested_seconds - self.nested_seconds, 0.0)

    def produce(self, element: Any, rows: int | None = None) -> None:
        probe, lane, start, end = self.probe, self.hot, self.start, self.end
        if not (lane and probe.only_sizes):
            return super().produce(element, rows)
        if element is None and probe.size is None:
            size, rows = SIZE_OFF, 1
        elif probe.sampled and (table := measure.table_rows(element)) and probe.sampled.skips():
            size, rows = SKIPPED, table
        else:
            return super().produce(element, rows)
        lane.seen, lane.spent = lane.seen + 1, lane.spent + end - start
        if end - start > lane.handle.slow:
            probe.guarded("measuring", name_slow, probe, lane, element, self.index, start, end)
        probe.guarded("measuring", lane.record, start, end, self.inner, 0, size, rows, None)

    def close(self) -> None:
        if not (self.is_open and (lane := self.hot)):
            return super().close()
        state, done = self.state, now()
        lane.began[0] = 0.0
        if self.probe.kind != Kind.SPAN or state.context is self.context:
            state.context = self.outer
            state.nested_seconds = self.nested_seconds + done - (self.start or done)
        self.is_open = False
        if self.end:
            lane.measured(done - self.end)
