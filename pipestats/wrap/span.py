"""`span`: a timed block."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext

from pipestats.aggregators import Aggregators
from pipestats.notices import disabled
from pipestats.stats import Kind
from pipestats.store import this_thread
from pipestats.wrap.call import Call, running_task
from pipestats.wrap.hot_call import HotCall
from pipestats.wrap.options import check
from pipestats.wrap.probe import Probe


def span(
    tag: str, aggregator: Aggregators = None, *, lines: bool | None = None
) -> AbstractContextManager[None]:
    """Time a block as one element of the stage `tag`. It has no size."""
    options = {"aggregator": aggregator, "size": None, "lines": lines}
    if disabled():
        check(tag, options)
        return nullcontext()
    return _Span(Probe(tag, Kind.SPAN, options))


class _Span:
    """It may be entered again, and from several threads or tasks at once."""

    _open: list[Call] = []  # noqa: RUF012 (for `__del__`, should `__init__` be interrupted)

    def __init__(self, probe: Probe) -> None:
        self._probe, self._open = probe, []

    def __enter__(self) -> None:
        call, state = Call(self._probe), this_thread()
        try:
            # In a task the block may await, unless it lies inside a sync stage.
            call.begin(suspends=running_task() is not None and not state.context.in_loop)
            self._open.append(call)
            if not call.suspends:
                state.spans.append(call)
            if call.trace:
                call.start_trace(sys._getframe(1))
        except BaseException:
            self._close(call)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        here = this_thread(), running_task()
        call = ([c for c in self._open if (c.state, c.task) == here] or self._open)[-1]
        try:
            if error is None:
                call.stop()
                call.produce(None)
            else:
                call.abort(error)
            self._close(call)
        except BaseException:
            self._close(call)
            raise

    def _close(self, call: Call) -> None:
        if call.is_open:
            unlink(call)
            call.close()
        if call in self._open:
            self._open.remove(call)

    def __del__(self) -> None:
        """An interrupt can keep `__exit__` from being called at all."""
        for call in self._open[::-1]:
            self._close(call)


def unlink(call: Call | HotCall) -> None:
    """Spans in generators may close in any order, so a later one must not restore this context."""
    spans = call.state.spans
    if call in spans:
        at = spans.index(call)
        del spans[at]
        for later in spans[at:]:
            if later.outer is call.context:
                later.outer = call.outer
                break
