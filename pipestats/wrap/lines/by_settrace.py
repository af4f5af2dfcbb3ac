"""Events from `sys.settrace`, before Python 3.12. It slows all Python code while it is set.

Events can't be turned off for single lines, so there are two coarser ways to have fewer. A *deaf*
trace isn't told of calls. A *blind* one isn't told of the lines of a muted loop's frame, and learns
that the loop has ended only from the frame's next call or its return.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections import defaultdict
from types import FrameType
from typing import Any

from pipestats.clock import now
from pipestats.wrap.lines.code import Code
from pipestats.wrap.lines.trace import READS_LOCALS, Open, Trace

_DEAF: Any = getattr  # Given a frame, "call" and None it returns None, and it runs no Python code.
_MOST_CALLS = 1000  # After so many calls in one line that aren't followed, the trace goes deaf.
# After so many events in a muted loop it goes blind. The second number is for a function in which
# blindness has hidden the lines after the loop.
_FEW_TURNS, _MANY_TURNS = 300, 100_000
_MOST_PROFILED = 50  # After so many calls from inside the loop, only its return is awaited.
_TURN_SECONDS, _CALL_SECONDS = 5e-6, 2e-6  # At most this much Python code goes with each event.
# Without tracing, Python code takes about these shares of its time: in a blind loop, in code full
# of calls, and in a loop whose events all arrive. A guess is wrong by at most the last factor.
_TRUE_BLIND, _TRUE_CALLS, _TRUE_WATCHED, _MOST_ERROR = 0.4, 0.18, 0.05, 5
_MOST_CALLBACK_SECONDS = 100e-6  # A callback that takes longer has waited for a core.
_DEBUGS = frozenset(("breakpoint", "set_trace"))
_IDLE = ("LOAD_FAST", "LOAD_CONST", "STORE_FAST", "BUILD_", "RETURN_", "YIELD_", "POP_", "RESUME")
# Python 3.10 copies a frame's locals into a dictionary before each event, and back after it.
_COPIES_LOCALS = sys.version_info < (3, 11)


class SettraceTrace(Trace):
    def __init__(self) -> None:
        super().__init__()
        # By path: the CPU time that went to Python code, and a guess at that time without tracing.
        self._python: defaultdict[str, float] = defaultdict(float)
        self._guesses: defaultdict[str, float] = defaultdict(float)
        self._calls = self._turns = self._all_turns = self._profiled = 0
        self._is_blind = self._is_deaf = self._loop_calls = False
        self._generators: set[FrameType] = set()
        self._global: Any = self._on_call
        self._local: Any = self._on_event

    @staticmethod
    def is_free() -> bool:
        return sys.gettrace() is None and sys.getprofile() is None

    def attach(self) -> None:
        if self.is_free():
            sys.settrace(_DEAF if self._is_deaf else self._global)
        else:  # A debugger has started inside a nested stage.
            self.spoil()

    def follow(self, frame: FrameType, code: Code) -> None:
        frame.f_trace = self._local

    def detach(self, for_good: bool) -> None:
        if self._global is None:
            return
        if sys.gettrace() in (self._global, _DEAF):
            sys.settrace(None)
        elif not self.is_paused:  # It was replaced, or an interrupt came in a callback.
            self.is_spoiled = True
        if sys.getprofile() == self._on_profile:
            sys.setprofile(None)
        if for_good:
            self._release(sys._getframe())

    def _release(self, frame: FrameType | None) -> None:
        while frame and (self.stack or self._generators):
            if frame.f_trace is self._local:
                frame.f_trace = None
            if self._is_blind and self.muted and self.muted.id == id(frame):
                frame.f_trace_lines = True
            self._generators.discard(frame)  # To clear a running frame's copy would unbind it.
            frame = frame.f_back
        while self._generators:  # Their copies would keep their old elements alive.
            self._generators.pop().f_locals.clear()
        self._global = self._local = None
        self._is_blind = self._is_deaf = False

    def charge(self, moment: float) -> float:
        cpu = super().charge(moment)
        python = self._turns * _TURN_SECONDS + (self._calls + 1) * _CALL_SECONDS
        python = python if python < cpu else cpu
        true = _TRUE_WATCHED if self._turns > self._calls else _TRUE_CALLS
        if self._is_blind or (self._is_deaf and self._turns <= _FEW_TURNS):
            python = cpu
            true = _TRUE_BLIND if self._is_blind and not self._loop_calls else _TRUE_CALLS
        self._python[self.path] += python
        self._guesses[self.path] += python * true
        self._all_turns += self._turns
        self._calls = self._turns = 0
        return cpu

    def _correct(self, usual_cpu: float) -> None:
        """Scale the time of Python code until the call's CPU time is that of a usual one."""
        native = sum(self.cpu.values()) - sum(self._python.values())
        factor = (usual_cpu - native) / (sum(self._guesses.values()) or 1.0)
        factor = min(max(factor, 1 / _MOST_ERROR), _MOST_ERROR)
        for path, python in self._python.items():
            added = max(python - factor * self._guesses[path], 0.0)
            self.seconds[path] -= added
            self.cpu[path] -= added

    def _hear(self, hears: bool) -> None:
        if self._is_deaf == hears and self.is_on and sys.gettrace() in (self._global, _DEAF):
            self._is_deaf = not hears
            sys.settrace(self._global if hears else _DEAF)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._global is None:  # The program has saved this function, and set it again.
            return sys.settrace(None)
        moment = now()
        self._calls += 1
        if self._calls > _MOST_CALLS or self.muted:
            self._hear(False)
        follows = self.enter(frame, moment)
        if _COPIES_LOCALS:
            code = frame.f_code
            generates = code.co_flags & inspect.CO_GENERATOR
            if generates and self.is_on and READS_LOCALS.isdisjoint(code.co_names):
                self._generators.add(frame)
            if code.co_freevars or code.co_cellvars:
                frame.f_locals  # noqa: B018 (another thread may have set one of these meanwhile)
        if follows:
            return self._local
        if self.is_on and (spent := now() - moment) < _MOST_CALLBACK_SECONDS:
            self.mark += spent
        return None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        muted = self.muted
        if muted and event == "line" and frame.f_lineno in muted.loop and id(frame) == muted.id:
            self._turns += 1
            if self._turns + self._all_turns > _MANY_TURNS:
                muted.code.is_watched = False
            if self._turns > _FEW_TURNS and not muted.code.is_watched:
                self._go_blind(frame)
        elif not (self.is_on and self.stack and self.stack[-1].id == id(frame)):
            frame.f_trace = None
        elif event == "line":
            self.line(frame.f_lineno or self.stack[-1].line, now())
            self._hear(True)
        elif event == "return":
            if muted and self._is_blind:
                self._see(muted, frame, frame.f_lineno or 0)
            frame.f_trace = None
            self.leave(len(self.stack) - 1, now())
            self._hear(True)
        if _COPIES_LOCALS and (frame.f_code.co_freevars or frame.f_code.co_cellvars):
            frame.f_locals  # noqa: B018 (as above)

    def _go_blind(self, frame: FrameType) -> None:
        self.charge(now())
        if not _DEBUGS.isdisjoint(frame.f_code.co_names):  # A debugger would be blind too.
            return self.give_up()
        self._loop_calls = self._is_deaf
        self._hear(False)
        self._is_blind, self._profiled, frame.f_trace_lines = True, 0, False
        if self.muted:  # This path holds if a nested stage's call comes before the loop's end.
            self.path = self.muted.span(self.muted.code.last)
        if sys.getprofile() is None:
            sys.setprofile(self._on_profile)
        self._set_mark()

    def _on_profile(self, frame: FrameType, event: str, argument: Any) -> None:
        """A call from a line after the loop shows that the loop has ended."""
        self._profiled += 1
        caller, muted = frame.f_back if event == "call" else frame, self.muted
        if not (muted and self._is_blind) or self._profiled > _MOST_PROFILED:
            sys.setprofile(None)
        elif caller and id(caller) == muted.id and (line := caller.f_lineno) > max(muted.loop):
            self._see(muted, caller, line - 1)
            self.line(line, now())
            self._hear(True)
            if event == "call":
                frame.f_trace = self._on_call(frame, event, None)
        if _COPIES_LOCALS:
            frame.f_locals  # noqa: B018 (as above)

    def _see(self, muted: Open, frame: FrameType, last: int) -> None:
        """End the blindness. Its time may have passed in any line up to `last`."""
        end, code = max(muted.loop), muted.code
        hidden = {line for *_, line in code.code.co_lines() if line and end < line <= last}
        hides = not _only_returns(code, hidden)
        if hides and code.is_watched is None:  # Later traces will tell these lines apart.
            code.is_watched = self.is_spoiled = True
        self.path = muted.span(max(hidden) if hides else end)
        self.charge(now())
        self._is_blind, frame.f_trace_lines = False, True
        if sys.getprofile() == self._on_profile:
            sys.setprofile(None)
        self._set_mark()


def _only_returns(code: Code, lines: set[int]) -> bool:
    """Whether these lines do no work, as in `return total`."""
    raw = code.code.co_code
    spans = (raw[start:end:2] for start, end, line in code.code.co_lines() if line in lines)
    return all(dis.opname[op].startswith(_IDLE) for span in spans for op in span)
