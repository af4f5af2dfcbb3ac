"""The code between two reads of a loop, as a span that the program didn't have to write.

Nothing tells of a `break`. So a turn counts only once the same loop reads again, and any stage that
begins outside the loop drops it. It is a call in flight only where a stack shows the loop.
"""

from __future__ import annotations

import dis
import inspect
import linecache
import sys
import traceback
from types import FrameType
from typing import NamedTuple

from pipestats import callers
from pipestats.adapters import naming
from pipestats.clock import now
from pipestats.stats.description import LoopLines
from pipestats.store import StageContext, ThreadState
from pipestats.wrap.call import Call
from pipestats.wrap.hot_call import HotCall
from pipestats.wrap.lines.by_monitoring import monitoring
from pipestats.wrap.loop_lines import loop_around
from pipestats.wrap.probe import Probe
from pipestats.wrap.record import Outcome
from pipestats.wrap.span import unlink

_LONG_TURN, _TURNS_BEFORE_LONG = 0.5, 30
_AWAITS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Loop(NamedTuple):
    frame: int  # This is an id, since the frame would keep its variables alive.
    file: str
    lines: range

    @property
    def section(self) -> LoopLines:
        return LoopLines(self.file, self.lines.start, self.lines[-1])

    def is_running(self, frame: FrameType | None = None) -> bool:
        """Whether the frame, or else the caller, is inside the loop."""
        frame, wanted = frame or sys._getframe(1), self.frame
        while frame and id(frame) != wanted:
            frame = frame.f_back
        return bool(
            frame and frame.f_code.co_filename == self.file and frame.f_lineno in self.lines
        )

    def is_advancing(self) -> bool:
        """Whether it is a `for` that is asking for its next element, and not running its body."""
        for frame in self.frames()[:1]:
            steps = frame.f_code.co_code[frame.f_lasti :: 2]
            return next(step for step in steps if step != dis.EXTENDED_ARG) == dis.opmap["FOR_ITER"]
        return False

    def is_while(self) -> bool:
        return linecache.getline(self.file, self.lines.start).lstrip().startswith("while")

    def frames(self) -> list[FrameType]:
        """The loop's frame and the user's inside it, outermost first, unless it has been left."""
        found = []
        for frame in filter(naming.is_users, callers.frames()) if self.is_running() else ():
            found.append(frame)
            if id(frame) == self.frame:
                break
        return found[::-1]


def lines_of_loop(frame: FrameType) -> range | None:
    """Those of the innermost loop that the frame is in."""
    return loop_around(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_firstlineno)


def reading_loop() -> Loop | None:
    """The user's loop that is reading now. A generator only passes the element on to it."""
    users = [frame for frame in callers.frames() if naming.is_users(frame)]
    users = [frame for frame in users if not frame.f_code.co_flags & inspect.CO_GENERATOR]
    # Without a loop statement, one line does the looping, as in `concat(f(x) for x in reader)`.
    for frame in [frame for frame in users if lines_of_loop(frame)][:1] or users[:1]:
        if not frame.f_code.co_flags & _AWAITS:  # Other tasks would run in the middle of a turn.
            lines = lines_of_loop(frame) or range(frame.f_lineno, frame.f_lineno + 1)
            return Loop(id(frame), frame.f_code.co_filename, lines)
    return None


class _Body(Call):
    def _choose_trace(self, context: StageContext) -> None:
        """`settrace` may double a turn's time, so a long turn waits until the run is long too."""
        lane = self.lanes[0]
        if monitoring or lane.spent < lane.seen * _LONG_TURN or lane.seen >= _TURNS_BEFORE_LONG:
            super()._choose_trace(context)


class Turn:
    """One run of a loop's body. It begins as it is made."""

    __slots__ = ("_around", "_file", "_is_shown", "call", "lane", "loop", "reader")

    def __init__(
        self, probe: Probe, state: ThreadState, loop: Loop, reader: int, index: int
    ) -> None:
        """`reader` is the number of the one that gave the loop the element at `index`."""
        self.loop, self.reader, self._is_shown = loop, reader, False
        lane = probe.hot_lanes.get(state.context)
        call = self.call = HotCall(probe, state, lane, index) if lane else _Body(probe, index)
        call.begin()
        self._around: Turn | None = state.turn  # that of the loop which this one is nested in
        state.turn, self.lane = self, lane
        state.spans.append(call)
        if lane:
            lane.began[0] = 0.0
        elif isinstance(call, Call):
            self._begin_general(call)

    def show(self, file: str | None) -> None:
        """The turn works on its element. So a hang or a crash in it may name that, and its file."""
        self._file, self._is_shown, call = file, True, self.call
        if isinstance(call, HotCall):
            call.lane.began[0] = -call.start
        else:
            for _, slot in call.slots:
                slot.began[0] = -call.start

    def _begin_general(self, call: Call) -> None:
        self.lane = call.lanes[0] if call.lanes else None
        for _, slot in call.slots:
            slot.began[0] = 0.0
        if (trace := call.trace) and (frames := self.loop.frames()):
            trace.within = self.loop.lines
            call.start_trace(frames[0])
            for frame in frames[1:]:
                if trace.enter(frame, trace.mark):
                    trace.follow(frame, trace.stack[-1].code)

    def finish(self, counts: bool) -> None:
        call = self.call
        state = call.state
        nested = state.nested_seconds
        try:
            if counts:
                call.complete(None)
            elif isinstance(call, Call) and call.paused:
                call.paused.has_gap = True
        finally:
            state.turn = self._around
            unlink(call)
            call.close()
            if not counts:  # Its time stays with the code around it.
                state.nested_seconds = nested

    def end_with(self, error: BaseException) -> None:
        """The loop has been left. The error is this turn's if it came out of the loop."""
        call, lane, loop = self.call, self.lane, self.loop
        frames = traceback.walk_tb(error.__traceback__) if self._is_shown else ()
        if lane and any(id(a) == loop.frame and loop.section.has(loop.file, n) for a, n in frames):
            # An error's turn gets no time, since the program may have cleaned up for long.
            end = call.start if isinstance(error, Exception) else now()
            outcome = Outcome(call.probe, (lane,), call.state, lane.where, call.start, end, 0.0)
            if isinstance(error, Exception | KeyboardInterrupt):
                outcome.record_nothing(error, False, call.index, self._file)
        self.finish(counts=False)

    def drop_if_left(self, frame: FrameType | None = None) -> None:
        call = self.call
        if call.state.context is call.context and not self.loop.is_running(frame):
            self.finish(counts=False)
            if self._around:
                self._around.drop_if_left(frame)
