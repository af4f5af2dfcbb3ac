"""Chooses the calls that are timed line by line, and writes down what they show."""

from __future__ import annotations

import random
import statistics
import sys
import threading
import weakref
from collections import defaultdict, deque
from types import CodeType

from pipestats import process
from pipestats.callers import frames, module_of
from pipestats.clock import cpu_now, now
from pipestats.stats.histogram import NANO
from pipestats.stats.lines import LEAST_CALLS, Lines, band_of
from pipestats.store import LaneWriter, StageHandle
from pipestats.wrap import budget
from pipestats.wrap.lines.by_monitoring import MonitoringTrace, monitoring
from pipestats.wrap.lines.by_settrace import SettraceTrace
from pipestats.wrap.lines.code import Code
from pipestats.wrap.lines.trace import Trace, running

# A lane's first calls are timed ahead of the budget, so that a short run has lines too. The count
# is kept in the store, since workers that start anew for each epoch mustn't repeat it.
_EAGER_CALLS, _EAGER_SECONDS = 16, 0.05
_EAGER_COST = 10  # Together they cost no more than so many of the stage's own calls.
_EAGER_LANES = 3  # The other threads of a large pool keep to the budget from the start.
_NEEDED_SECONDS = 0.3  # But the few that a report needs may cost this much.
_FIRST_COST = 10e-3  # A new worker waits until the budget has this much for a first trace.
_CHANCE = 0.6  # The choice is random, so that it can't keep step with a pattern in the data.
_LEAST_PLAIN, _KEPT_PLAIN = 2, 15  # Calls that aren't traced show what a call usually takes.
_LEAST_SECONDS = 100e-6  # A stage with less time of its own in a call isn't worth timing.
_FIRST_SEARCHES, _SEARCH_EVERY, _MOST_FOUND = 3, 4, 300
_CHEAP_SHARE = 0.1  # Most events come from libraries, so a cheaper line is not followed into one.
_SOURCE_SHARE = 0.01  # A function's source is kept once a line in it takes this much of a call.

_timers: weakref.WeakKeyDictionary[LaneWriter, Timer] = weakref.WeakKeyDictionary()
_random = random.Random(0)  # The program's own generator must not be drawn from.


class Timer:
    """One lane's timing of lines."""

    def __init__(self, lane: LaneWriter) -> None:
        self._tag, self._eager = lane.handle.tag, _EAGER_CALLS - lane.counted("traced")
        if lane not in list(lane.handle.lanes.values())[:_EAGER_LANES]:
            self._eager = 0
        self._due_at = now() + budget.wait_after(self._tag, _FIRST_COST) if self._eager <= 0 else 0
        self._lane = weakref.proxy(lane)
        self._plain: deque[float] = deque(maxlen=_KEPT_PLAIN)  # the CPU time of each
        self._mean = self._spent = self._dearest = 0.0
        self._traces = self._written = 0
        self._pending: list[Lines] = []
        self._codes: dict[str, Code] = {}
        self._seconds: defaultdict[str, float] = defaultdict(
            float
        )  # by each path to a line of the user's
        self._cheap: set[str] = set()
        self._found: dict[int, CodeType] = {}

    @classmethod
    def of(cls, lane: LaneWriter) -> Timer:
        return _timers.get(lane) or _timers.setdefault(lane, cls(lane))

    @property
    def is_eager(self) -> bool:
        """Whether it wants to see the lane's next call."""
        return self._eager > 0 and self._mean >= _LEAST_SECONDS

    def saw(self, own: float, cpu: float) -> None:
        """Note the self time and CPU time of a call that wasn't traced."""
        self._plain.append(cpu)
        self._mean += (own - self._mean) / len(self._plain)

    def trace(self) -> Trace | None:
        """A trace for the call that is beginning, if it is to have one."""
        if len(self._plain) < _LEAST_PLAIN or self._mean < _LEAST_SECONDS:
            return None
        if (self._eager <= 0 and now() < self._due_at) or _random.random() > _CHANCE:
            return None
        if threading.get_ident() in running:  # An enclosing stage is being traced.
            return None
        if not (MonitoringTrace if monitoring else SettraceTrace).is_free() or _is_compiling():
            self._eager = 0
            return None
        trace = self._monitoring_trace() if monitoring else SettraceTrace()
        trace.cheap = self._cheap
        return trace

    def _monitoring_trace(self) -> Trace:
        if len(self._found) > _MOST_FOUND:
            self._found.clear()
        often = self._traces < _FIRST_SEARCHES or not self._found
        return MonitoringTrace(self._found, often or not self._traces % _SEARCH_EVERY)

    def added(self, trace: Trace, own: float, cpu: float) -> float:
        """How much of a traced call's self time was due to tracing."""
        return trace.settle(own, cpu, statistics.median(self._plain))

    def _note(self, trace: Trace, latency: float, elements: int) -> None:
        band, least = (
            band_of(latency * NANO / elements),
            sum(trace.seconds.values()) * _SOURCE_SHARE,
        )
        times = {f"{band}{path}": int(s * NANO) for path, s in trace.seconds.items() if s > 0}
        self._pending.append(Lines(1, {str(band): elements}, times))
        self._codes |= trace.codes
        for path in [path for path, seconds in trace.seconds.items() if seconds >= least]:
            for step in path.split():
                key, _, lines = step.partition(":")
                trace.codes[key].load_source(int(lines.partition("-")[0]))

    def _find_cheap(self, trace: Trace) -> None:
        for path, seconds in trace.seconds.items():
            while path and trace.codes[path.rpartition(" ")[2].partition(":")[0]].package:
                path = path.rpartition(" ")[0]
            self._seconds[path] += seconds
        least = sum(self._seconds.values()) * _CHEAP_SHARE
        cheap = {path for path, seconds in self._seconds.items() if path and seconds < least}
        if cheap and not self._cheap:
            self._found.clear()
        self._cheap = cheap

    def add(self, trace: Trace, handles: list[StageHandle], latency: float, elements: int) -> None:
        """A traced call has given so many elements."""
        start, lane, seconds = cpu_now(), self._lane, trace.cost
        if elements and trace.is_settled and not trace.is_spoiled:
            self._note(trace, latency, elements)
            self._find_cheap(trace)
        lane.count("traced", 1)
        self._traces, self._eager = self._traces + 1, self._eager - 1
        is_needed = self._written + len(self._pending) < LEAST_CALLS
        # One trace may meet a garbage collection, which says nothing of what the others cost.
        needed = _NEEDED_SECONDS + min(max(self._dearest, seconds), _NEEDED_SECONDS)
        allowed = needed if is_needed else min(_EAGER_SECONDS, _EAGER_COST * self._mean)
        if self._eager > 0 and self._spent + seconds > allowed:
            lane.count("traced", self._eager)
            self._eager = 0
        # A worker may be stopped at any time, but writing costs more than tracing does.
        if self._pending and (self._eager <= 0 or 4 * len(self._pending) >= self._written):
            functions = {key: code.function() for key, code in self._codes.items()}
            section = Lines.merged([*self._pending, Lines(functions=functions)])
            self._written, self._pending, self._codes = self._written + section.calls, [], {}
            for handle in handles:
                handle.add(section)
        seconds += cpu_now() - start
        self._spent, self._dearest = self._spent + seconds, max(self._dearest, seconds)
        self._due_at = max(self._due_at, now()) + budget.wait_after(self._tag, seconds)
        if trace.met_rival:
            self._eager, self._due_at = 0, float("inf")


def _is_compiling() -> bool:
    """Whether torch.compile is running the caller, and so would compile what a stage calls."""
    is_loaded = "torch._dynamo" in sys.modules
    return is_loaded and "torch._dynamo.eval_frame" in map(module_of, frames())


@process.after_fork
def _after_fork() -> None:
    for trace in running.values():
        trace.spoil()
    running.clear()
    _random.seed(now())
