"""Events from `sys.monitoring`, from Python 3.12. Only the code that is followed is slowed.

Events for all code make Python instrument each function anew, so only a few traces *search* with
them. The others follow the functions that those have found.
"""

from __future__ import annotations

import sys
import threading
from types import CodeType, FrameType
from typing import Any

from pipestats.clock import now
from pipestats.wrap.lines.code import Code, known
from pipestats.wrap.lines.trace import Trace

monitoring: Any = getattr(sys, "monitoring", None)

_TOOL, _TOOLS = 4, 6  # Python reserves the numbers 0, 1, 2 and 5 for other kinds of tool.
_NAME = "pipestats"
_MOST_STRAYS = 1000  # So many events may come from other threads and from nested stages.
_MOST_PASSED = 100  # After so many events from library frames that aren't followed, they are off.
_REARM_EVENTS = 10  # Turning a loop's events on again costs as much as so many events.


class MonitoringTrace(Trace):
    def __init__(self, found: dict[int, CodeType], searches: bool) -> None:
        super().__init__()
        self._found, self._searches = found, searches
        self._strays, self._passed, self._has_tool = 0, 0, False
        events = monitoring.events
        self._starts = events.PY_START | events.PY_RESUME
        self._all = self._starts | events.LINE | events.PY_RETURN | events.PY_YIELD
        self._callbacks = {
            **dict.fromkeys((events.PY_START, events.PY_RESUME), self._on_start),
            **dict.fromkeys((events.PY_RETURN, events.PY_YIELD), self._on_return),
            events.LINE: self._on_line,
        }

    @staticmethod
    def is_free() -> bool:
        """A trace on another thread has a tool too."""
        in_use = any(map(monitoring.get_tool, range(_TOOLS)))
        return not in_use and sys.gettrace() is None and sys.getprofile() is None

    def attach(self) -> None:
        if not self._has_tool:
            self._has_tool = True
            try:
                monitoring.use_tool_id(_TOOL, _NAME)
            except ValueError:  # Another thread was quicker.
                self._has_tool = False
                return self.spoil()
            for event, callback in self._callbacks.items():
                monitoring.register_callback(_TOOL, event, callback)
            self._arm(self._all)
            if self._searches:
                monitoring.restart_events()
        if self._searches:
            monitoring.set_events(_TOOL, self._starts)

    def _arm(self, events: int) -> None:
        for code in list(self._found.values()):
            monitoring.set_local_events(_TOOL, code, events)

    def follow(self, frame: FrameType, code: Code) -> None:
        if id(code.code) not in self._found:
            self._found[id(code.code)] = code.code
            monitoring.set_local_events(_TOOL, code.code, self._all)

    def detach(self, for_good: bool) -> None:
        if self._has_tool and monitoring.get_tool(_TOOL) == _NAME:
            monitoring.set_events(_TOOL, 0)
            if for_good:
                self._arm(0)
                for event in self._callbacks:
                    monitoring.register_callback(_TOOL, event, None)
                monitoring.free_tool_id(_TOOL)
                self._has_tool, self._callbacks = False, {}
                self.is_spoiled |= sys.gettrace() is not None

    def unmute(self) -> None:
        super().unmute()
        self.events += _REARM_EVENTS
        self._arm(0)  # This undoes each DISABLE.
        self._arm(self._all)

    def _stray(self) -> Any:
        self._strays += 1
        self.is_spoiled |= self._strays > _MOST_STRAYS
        return monitoring.DISABLE if self.is_spoiled else None

    def _pass_over(self, code: CodeType) -> Any:
        """A frame of this call isn't followed. A library's time goes to its caller in any case."""
        if not ((seen := known.get(id(code))) and seen.package):
            return self._stray()
        self._passed += 1
        return monitoring.DISABLE if self._passed > _MOST_PASSED else None

    def _depth(self, frame: FrameType | None, reach: int) -> int:
        """The place in the stack of this frame, or of one of its nearest callers; else 0.

        A frame that raises sends no event, so the stack may hold frames that have gone.
        """
        while frame and reach and self.stack:
            for depth in range(len(self.stack), 0, -1):
                one = self.stack[depth - 1]
                if one.id == id(frame) and one.code.code is frame.f_code:
                    return depth
            frame, reach = frame.f_back, reach - 1
        return 0

    def _on_start(self, code: CodeType, offset: int) -> Any:
        moment = now()
        if self.is_paused or threading.get_ident() != self.thread:
            return self._stray()
        frame = sys._getframe(1)
        if not self.muted and (depth := self._depth(frame.f_back, -1)) < len(self.stack):
            self.leave(depth, moment)
        if self.enter(frame, moment):
            return self.follow(frame, self.stack[-1].code)
        if self.muted or id(code) not in self._found:
            return monitoring.DISABLE
        return self._pass_over(code)

    def _on_line(self, code: CodeType, line: int) -> Any:
        moment = now()
        if self.is_paused or threading.get_ident() != self.thread:
            return self._stray()
        if not (depth := self._depth(sys._getframe(1), 1)):
            return monitoring.DISABLE if self.muted else self._pass_over(code)
        if depth < len(self.stack):
            self.leave(depth, moment)
        if self.muted and line in self.muted.loop:
            return monitoring.DISABLE
        return self.line(line, moment) if self.is_on else None

    def _on_return(self, code: CodeType, offset: int, value: object) -> Any:
        moment = now()
        if self.is_paused or threading.get_ident() != self.thread:
            return self._stray()
        if depth := self._depth(sys._getframe(1), 1):
            return self.leave(depth - 1, moment)
        return monitoring.DISABLE if self.muted else None
