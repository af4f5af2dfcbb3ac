"""One call's events, turned into the seconds of each line. Subclasses supply the events.

The time between two events goes to one *path*: the current line of each frame that is followed.
A trace keeps ids and never frames, so it keeps no local alive.
"""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from collections.abc import Container
from types import FrameType

from pipestats.callers import OURS
from pipestats.clock import CPU_CLOCK_IS_FINE, cpu_now, now, starved_seconds
from pipestats.wrap.lines.code import Code, known, learn

# The frames that are followed: so many in all, and so many in a row within one library.
_DEEPEST, _LIBRARY_DEPTH = 12, 3
# Through these methods one library's dataset or transform hands its work to another's.
_PROTOCOL = {"__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward"}
# Before Python 3.13 tracing refreshes the dictionary that these read, so such code is left alone.
READS_LOCALS = frozenset(("locals", "vars", "exec", "eval") if sys.version_info < (3, 13) else ())

_LONG_SECONDS = 50e-6  # A shorter time between two events is taken to be CPU time.
_WAIT_SECONDS = 200e-6  # A callback that takes longer may have waited for a core.
_WINDOW = 64  # After this many events, a loop that caused them may be muted.
_DENSE_SECONDS = 3e-6  # Events that come faster than this would mostly time themselves.
_TURNS = 4  # A line that has run this often in one window is in a loop.
# Past the first number of events no library is entered, past the second every loop is muted, and
# past the third the trace ends.
_MANY_EVENTS, _TOO_MANY_EVENTS, _MOST_EVENTS = 1000, 3000, 5000
_STAGE_SECONDS, _STAGE_EVENTS = 40e-6, 25  # What a nested stage's call costs on the general path.

running: dict[int, Trace] = {}  # by thread


class Open:
    """A frame that is being followed."""

    __slots__ = ("code", "depth", "id", "line", "loop", "prefix", "recent", "under_user")

    def __init__(self, frame: FrameType, code: Code, prefix: str, above: Open | None) -> None:
        self.id, self.code, self.prefix = id(frame), code, f"{prefix} {code.key}:"
        self.line = frame.f_lineno or code.code.co_firstlineno
        goes_on = above and above.code.package == code.package
        self.depth: int = above.depth + 1 if above and goes_on else 1
        if code.code.co_name in _PROTOCOL and not (above and above.under_user):
            self.depth = 1
        self.under_user: bool = code.package is None or bool(above and above.under_user)
        self.recent: list[int] = []  # the lines that it ran in this window
        self.loop: set[int] = set()  # the lines of its latest muted loop

    def span(self, last: int) -> str:
        """The path for the lines from its loop, or else from its current line, to `last`."""
        first = min(self.loop) if self.line in self.loop else self.line
        return f"{self.prefix}{first}-{max(first, last)}"


class Trace:
    """`start`, then `pause` and `resume` around each nested stage, then `end` and `settle`."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.cpu: defaultdict[str, float] = defaultdict(float)
        self._starved = 0.0  # `seconds` leaves out the waits for a core at first.
        self._starved_mark = self._cpu_mark = self._cpu_at = 0.0
        self.codes: dict[str, Code] = {}  # by their names in the paths
        self.cheap: Container[str] = ()  # From these paths no library is entered.
        self.within: Container[int] | None = None  # It ends if the first frame leaves these lines.
        self.stack: list[Open] = []
        self.path, self.mark = "", 0.0  # Time since `mark` is this path's.
        self.muted: Open | None = None  # While this frame stays in its loop, nothing is timed.
        self.events = self._roots = 0
        self.cost = 0.0  # the CPU time that tracing has taken
        self._window, self._window_seconds, self._window_ours = _WINDOW, 0.0, 0.0
        self.is_on = self.is_paused = self.is_spoiled = self.met_rival = False
        self.has_ended = self.is_settled = self._encloses = False
        self.thread = threading.get_ident()
        self.has_gap = False  # It was paused for time that counts as the stage's own.

    def attach(self) -> None:
        """Turn the events on."""

    def detach(self, for_good: bool) -> None:
        """Turn them off. It may be called again."""

    def follow(self, frame: FrameType, code: Code) -> None:
        """Ask for the lines of a frame that is running already."""

    def start(self, frame: FrameType | None = None) -> None:
        """A span passes the frame that it lies in."""
        self.is_on, running[self.thread] = True, self
        self.resume()
        if frame and self.enter(frame, self.mark):
            self._encloses = True
            self.follow(frame, self.stack[0].code)

    def pause(self, moment: float) -> None:
        self.detach(for_good=False)
        self.charge(moment)
        self.is_paused = True
        if self.is_on:
            self.events += _STAGE_EVENTS
            self.cost += _STAGE_SECONDS
            if self.events > _MOST_EVENTS:
                self.give_up()

    def resume(self) -> None:
        self.is_paused = False
        self._set_mark()
        if self.is_on:
            self.attach()
            self.mark = now()

    def stop(self) -> None:
        self.is_on = False
        self.detach(for_good=True)

    def end(self) -> None:
        """The call is over. This may be called again."""
        self.has_ended = True
        self.stop()
        if running.get(self.thread) is self:
            del running[self.thread]

    def spoil(self) -> None:
        self.is_spoiled = True
        self.stop()

    def give_up(self) -> None:
        """There are too many events. The rest of the call goes to all the lines that remain."""
        self.path = ""
        for one in self.stack if self._roots == 1 else ():
            self._find_loop(one)
            self.path = one.span(one.code.last)
            if one.line < one.code.last or one.line in one.loop:
                break
        self.stop()

    def charge(self, moment: float) -> float:
        """Give the time since the mark to the current path. Returns the CPU time in it."""
        seconds = cpu = moment - self.mark
        if seconds <= 0:
            return 0.0
        if seconds > _LONG_SECONDS and CPU_CLOCK_IS_FINE:
            cpu = min(max(cpu_now() - self._cpu_mark - (self.mark - self._cpu_at), 0.0), seconds)
            if seconds - cpu > _LONG_SECONDS:
                before, self._starved_mark = self._starved_mark, starved_seconds() or 0.0
                starved = min(self._starved_mark - before, seconds - cpu)
                seconds, self._starved = seconds - starved, self._starved + starved
        self.seconds[self.path] += seconds
        self.cpu[self.path] += cpu
        self._window_seconds += seconds
        self.mark = moment
        return cpu

    def _set_mark(self) -> None:
        """Leave out the time since the last charge. The CPU clock is too slow for each event."""
        moment = now()
        if moment - self._cpu_at > _LONG_SECONDS:
            self._cpu_mark, self._cpu_at = cpu_now(), (moment := now())
        if moment - self.mark > _WAIT_SECONDS:  # Any wait for a core that came in it was ours.
            self._starved_mark = starved_seconds() or 0.0
            self._cpu_mark, self._cpu_at = cpu_now(), (moment := now())
        else:
            self._window_ours += moment - self.mark
        self.mark = moment

    def settle(self, own: float, cpu: float, usual_cpu: float) -> float:
        """Make `seconds` final, from the call's self time and CPU time. Returns what was added."""
        if self.has_gap or self.is_paused:
            return 0.0
        self.is_settled = True
        # Once a trace has given up, it isn't told of nested stages.
        nested = max(sum(self.seconds.values()) + self._starved - own, 0.0)
        for times in (self.seconds, self.cpu):
            times[self.path] = max(times[self.path] - nested, 0.0)
        traced = sum(self.cpu.values()) or 1.0
        self._correct(usual_cpu)
        self.cost += max(cpu - sum(self.cpu.values()), 0.0)
        # Where a wait for a core falls is chance, and a few calls are too few to even that out.
        starved = self._starved * sum(self.cpu.values()) / traced
        stretch = 1 + starved / (sum(self.seconds.values()) or 1.0)
        for path in self.seconds:
            self.seconds[path] *= stretch
        return min(max(own - sum(self.seconds.values()), 0.0), own)

    def enter(self, frame: FrameType, moment: float) -> bool:
        """A frame starts or resumes. Returns whether it is followed."""
        code = known.get(id(frame.f_code)) or learn(frame)
        if code.is_rival:
            self.met_rival = True
            self.spoil()
        if self.muted or not self.is_on or not self._follows(frame, code):
            return False
        self.charge(moment)
        if not code.key:
            code.prepare()
        above = self.stack[-1] if self.stack else None
        self.stack.append(one := Open(frame, code, self.path, above))
        self._roots += above is None
        self.codes[code.key], self.path = code, f"{one.prefix}{one.line}"
        self._count()
        return self.is_on

    def _follows(self, frame: FrameType, code: Code) -> bool:
        if code.package == OURS or len(self.stack) >= _DEEPEST:
            return False
        if code.package and self.stack:
            if self.path in self.cheap or self.events > _MANY_EVENTS:
                return False
            top, caller = self.stack[-1], known.get(id(frame.f_back and frame.f_back.f_code))
            if caller and caller.package == OURS:
                return False
            within = top.code.package == code.package and top.depth < _LIBRARY_DEPTH
            if top.code.package and not within:
                is_protocol = not top.under_user and code.code.co_name in _PROTOCOL
                if not (is_protocol and id(frame.f_back) == top.id):
                    return False
        return READS_LOCALS.isdisjoint(code.code.co_names)

    def line(self, line: int, moment: float) -> None:
        """The innermost followed frame begins this line."""
        self.charge(moment)
        top = self.stack[-1]
        if self.within and top is self.stack[0] and line not in self.within:
            return self.spoil()
        if self.muted:
            self.unmute()
        top.line, self.path = line, f"{top.prefix}{line}"
        top.recent.append(line)
        if line in top.loop:
            self._mute(top)
        self._count()

    def leave(self, depth: int, moment: float) -> None:
        """All but this many frames have returned, yielded or raised."""
        self.charge(moment)
        if self.muted in self.stack[depth:]:
            self.unmute()
        self.path = self.stack[depth].prefix.rpartition(" ")[0]
        del self.stack[depth:]
        if self._encloses and not depth:  # A generator has yielded in the middle of a span.
            self.spoil()
        self._count()

    def unmute(self) -> None:
        self.muted = None

    def _mute(self, one: Open) -> None:
        del self.stack[self.stack.index(one) + 1 :]
        self.muted, self.path = one, one.span(max(one.loop))

    def _count(self) -> None:
        """Ends each event. Our own time is left out, by moving the mark."""
        self.events += 1
        if self.events >= self._window and self.is_on:
            if self.events > _MOST_EVENTS:
                self.give_up()
            elif self._is_dense() or self.events > _TOO_MANY_EVENTS:
                self._mute_cause()
            for one in self.stack:
                one.recent.clear()
            self._window, self._window_seconds, self._window_ours = self.events + _WINDOW, 0.0, 0.0
        self._set_mark()

    def _is_dense(self) -> bool:
        """On a slow machine the callbacks' own time tells better than a constant does."""
        ours = min(self._window_ours, _WINDOW * _DENSE_SECONDS * 3)
        return self._window_seconds < max(_WINDOW * _DENSE_SECONDS, ours)

    def _mute_cause(self) -> None:
        """Mute the outermost loop, or else a line from which native code keeps calling back."""
        still = [one for one in self.stack if not one.recent]
        if looping := next(filter(self._find_loop, self.stack), None):
            self._mute(looping)
        elif still and self.events > _MANY_EVENTS:
            still[-1].loop = {still[-1].line}
            self._mute(still[-1])

    def _find_loop(self, one: Open) -> bool:
        """The loop's lines are those of the last few turns, and of any muted loop inside it."""
        turns = [at for at, line in enumerate(one.recent) if line == one.line]
        if len(turns) < _TURNS:
            return False
        lines = set(one.recent[turns[-_TURNS] :])
        one.loop = lines | one.loop if lines & one.loop else lines
        return True

    def _correct(self, usual_cpu: float) -> None:
        """Take out of `seconds` and `cpu` what tracing added outside our own callbacks."""
