"""The general path: one call into a stage, from its start to its record.

Self time comes from a running total in the thread's state. A call notes `nested_seconds` as it
begins, and whatever was added by its end ran inside it. Calls that may be suspended (awaited ones,
and spans in a task) keep a total of their own, and find each other through a context variable.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any

from pipestats.clock import CPU_CLOCK_IS_FINE, EPOCH, cpu_now, now, process_cpu_now, starved_seconds
from pipestats.stats import Kind
from pipestats.stats.histogram import NANO
from pipestats.stats.history import Starvation
from pipestats.store import FIRST, STARTUP, LaneWriter, Slot, StageContext, ThreadState, this_thread
from pipestats.wrap import resources
from pipestats.wrap.probe import Probe
from pipestats.wrap.record import Outcome, add

if TYPE_CHECKING:
    from pipestats.wrap.lines.timer import Timer
    from pipestats.wrap.lines.trace import Trace

_WORTH_A_NOTE = 0.2  # Seconds without a core are written down in lumps, since writing is costly.

_suspendable: ContextVar[Call | None] = ContextVar("pipestats_call", default=None)
awaiting: set[Call] = set()  # Open suspendable calls are kept so that their stacks can be shown.


class _Tasks(StageContext):
    """A thread's context while suspendable calls are open on it. No call takes the hot path."""

    __slots__ = ("open", "outer")

    def __init__(self, outer: StageContext) -> None:
        super().__init__(outer.tag, outer.kind, lasting=False)
        self.outer = outer
        self.open: set[Call] = set()


def running_task() -> Any:
    """A reference to the asyncio task. It is weak, so that an abandoned task is still collected."""
    asyncio = sys.modules.get("asyncio.tasks")
    loop = asyncio and sys.modules["asyncio.events"]._get_running_loop()
    task = asyncio.current_task(loop) if asyncio and loop else None
    return task and weakref.ref(task)


class Call:
    """`begin`, then either `stop` and `produce`, or `abort`. After any step, `close` is safe."""

    # Defaults, so that a call stores only what differs.
    is_open = suspends = samples = False
    flags = 0
    start = end = inner = sizing = added = 0.0
    carried = carried_inner = 0.0  # time that `__iter__` took
    cpu = entered_cpu = inside_cpu = -1.0
    lanes: Sequence[LaneWriter] = ()
    slots: Sequence[tuple[LaneWriter, Slot]] = ()
    above: Call | None = None  # the suspendable call that this one is nested in
    previous: Call | None = None
    tasks: _Tasks | None = None
    task: Any = None
    timing: Timer | None = None
    trace: Trace | None = None  # It times this call's lines,
    paused: Trace | None = None  # and this one those of the call that it is nested in.
    elements = 0
    state: ThreadState
    context: StageContext
    outer: StageContext

    def __init__(self, probe: Probe, index: Any = None) -> None:
        """An `index` of None takes the next position among this thread's calls."""
        self.probe, self.index = probe, index

    def begin(self, first: bool = False, suspends: bool = False) -> None:
        self.entered = now()
        probe, state = self.probe, this_thread()
        if probe.never_waits and CPU_CLOCK_IS_FINE:
            self.entered_cpu = cpu_now()
        if state.turn:
            state.turn.drop_if_left()
        if paused := state.trace:
            self.state, self.paused, state.trace = state, paused, None
            paused.pause(self.entered)
            paused.has_gap |= suspends  # Time is never subtracted across tasks.
        outer = state.context
        while type(outer) is _Tasks and not outer.open:
            outer = state.context = outer.outer
        self.state, self.outer, self.task = state, outer, self.task or running_task()
        caller, consumer = outer.tag, state.consumer
        if suspends or type(outer) is _Tasks:
            caller, consumer = self._place_among_tasks(suspends)
        self.where = caller, (consumer if caller is None else None), suspends
        lanes = self.lanes = self._find_lanes(state)
        if lanes:
            context = lanes[0].context
        else:
            context = state.context_without_lane(probe.tag, probe.kind, caller)
        if self.index is None:
            self.index, context.index = context.index, context.index + 1
            if outer is not state.root:  # Only a stage's new pass restarts its callees' numbers.
                outer.callees.add(context)
        if first:
            context.restart_callees()
        if first or (lanes and lanes[0].fresh and probe.kind != Kind.SPAN):
            self.flags = FIRST
        # Only the outermost stage's first element is start-up: an inner one may restart often.
        # Nor is a call on a new thread, once the function has run on an earlier one.
        self.outermost = caller is None or outer.kind == Kind.SPAN
        if state.starting or (self.flags and self.outermost and (first or not lanes[0].used)):
            self.flags |= STARTUP
        # A first span may enclose the whole job, and make every call read the CPU clock.
        is_timed = bool(lanes) and not suspends and not (probe.kind == Kind.SPAN and lanes[0].fresh)
        samples = self.samples = is_timed and lanes[0].due and not state.starting
        self.context = context.sampled() if samples and self.flags < STARTUP else context
        if samples and probe.timer_of and not self.flags:
            self.timing = probe.timer_of(lanes[0])
            self._choose_trace(context)
        self.nested_seconds, self.idle_seconds = state.nested_seconds, state.idle_seconds
        self.general_calls, state.general_calls = state.general_calls, state.general_calls + 1
        self.was_starting, self.suspends = state.starting, suspends
        self.slots = [(lane, lane.free_slot()) for lane in lanes]
        self.is_open = True
        if suspends:
            self._open_among_tasks()
        else:
            self.context.in_loop = self.task is not None
            state.context = self.context
            state.starting = self.flags >= STARTUP and probe.kind != Kind.SPAN
            if samples or (is_timed and outer.sampling):
                self.cpu = cpu_now()
        position = self.index if type(self.index) is int and 0 <= self.index < 2**63 else -1
        self.start = now()
        for _, slot in self.slots:
            slot.index[0], slot.began[0] = position, self.start
        if self.trace and probe.kind != Kind.SPAN:
            self.start_trace()

    def _choose_trace(self, context: StageContext) -> None:
        self.trace = self.timing.trace() if self.timing else None
        if self.trace:  # Nested calls take the general path, which pauses the trace.
            self.context = StageContext(context.tag, context.kind, lasting=False)
            self.context.origin, self.context.sampling = context, True

    def start_trace(self, frame: FrameType | None = None) -> None:
        if self.trace:
            self.state.trace = self.trace
            self.trace.start(frame)

    def _find_lanes(self, state: ThreadState) -> list[LaneWriter]:
        try:
            return [handle.lane(state, self.where) for handle in self.probe.handles]
        except Exception as error:
            self.probe.complain("its store", error)
            return []

    def _place_among_tasks(self, suspends: bool) -> tuple[str | None, str | None]:
        above, outer = _suspendable.get(), self.outer
        if above and above.is_open and above.state is self.state:
            if above.task is self.task is not None:
                self.above = above
                return above.context.tag, None
            return None, above.context.tag  # time is never subtracted across tasks
        if suspends:
            return None, (outer.kind != Kind.SPAN and outer.tag) or self.state.consumer
        return outer.tag, self.state.consumer

    def _open_among_tasks(self) -> None:
        previous = _suspendable.get()
        while previous and not previous.is_open:  # Closed calls are skipped so that they are freed.
            previous = previous.previous
        tasks = self.tasks = self.outer if type(self.outer) is _Tasks else _Tasks(self.outer)
        self.previous, self.state.context = previous, tasks
        tasks.open.add(self)
        awaiting.add(self)
        _suspendable.set(self)

    def stop(self) -> None:
        self.end = now()
        state = self.state
        if self.trace:
            self.trace.end()
            self.trace.charge(self.end)
        if not self.suspends:
            nested = state.nested_seconds - self.nested_seconds
            self.inner = min(max(nested, 0.0), self.end - self.start)
        if state is not this_thread():  # a span in a generator that another thread resumed
            self.lanes = self._find_lanes(this_thread())
        elif self.cpu >= 0 and not self.lanes[0].suspended(self.start, self.end):
            self._sample_cpu(state, cpu_now())

    def _sample_cpu(self, state: ThreadState, cpu: float) -> None:
        """A sample's own calls tell it their idle time. Brief ones are taken to have none."""
        elapsed, lanes = self.end - self.start, self.lanes
        self.inside_cpu = cpu - self.cpu
        idle = max(elapsed - self.inside_cpu, 0.0)
        own = elapsed - self.inner
        own_idle = min(max(idle - (state.idle_seconds - self.idle_seconds), 0.0), own)
        state.idle_seconds = self.idle_seconds + idle
        if not self.samples:
            return
        busy = own - own_idle if CPU_CLOCK_IS_FINE else own
        if self.trace and self.timing:  # The element is recorded as if it hadn't been traced.
            self.added = self.timing.added(self.trace, own, busy)
            own, own_idle = own - self.added, min(own_idle, own - self.added)
        elif self.timing:
            self.timing.saw(own, busy)
        if self.flags < STARTUP and CPU_CLOCK_IS_FINE:
            add(lanes, "samples", 1)
            add(lanes, "sampled_ns", int(own * NANO))
            add(lanes, "cpu_ns", int((own - own_idle) * NANO))
        if self.outermost:
            resources.sample(self.probe)
            whole, starved = process_cpu_now(), starved_seconds()
            wall_before, cpu_before, whole_before, starved_before = state.mark
            state.mark = self.end, cpu, whole, starved
            if wall_before and not self.flags:
                add(lanes, "thread_ns", int((self.end - wall_before) * NANO))
                add(lanes, "thread_cpu_ns", int(max(cpu - cpu_before, 0.0) * NANO))
                add(lanes, "process_cpu_ns", int(max(whole - whole_before, 0.0) * NANO))
                if starved is not None and starved_before is not None:
                    self._note_starved(state, wall_before, max(starved - starved_before, 0.0))
        self.end -= self.added

    def _note_starved(self, state: ThreadState, since: float, seconds: float) -> None:
        add(self.lanes, "thread_starved_ns", int(seconds * NANO))
        state.starved += seconds
        if state.starved >= _WORTH_A_NOTE:
            stretch, state.starved = (since + EPOCH, self.end + EPOCH, state.starved), 0.0
            for handle in self.probe.handles:
                self.probe.guarded("measuring", handle.add, Starvation.over(*stretch))

    def produce(self, element: Any, rows: int | None = None) -> None:
        """Record the element. Raises only the NonFiniteError that the user asked for."""
        self.elements = 1
        self._record(self._outcome(), element, self.index, rows)

    def complete(self, table: Any, rows: int | None = None) -> None:
        """`stop` and `produce` in one step, as `HotCall` has them."""
        self.stop()
        self.produce(table, rows)

    def produce_each(self, elements: Sequence[Any], indices: Sequence[Any]) -> None:
        """Record a bulk read, whose time is shared out evenly."""
        self.elements = len(elements)
        share, inner = (self.end - self.start) / len(elements), self.inner / len(elements)
        for number, (element, index) in enumerate(zip(elements, indices, strict=True)):
            outcome, start = self._outcome(), self.start + number * share
            outcome.start, outcome.end, outcome.inner = start, start + share, inner
            self._record(outcome, element, index, None)
            self.flags &= ~FIRST

    def _outcome(self) -> Outcome:
        times = self.start - self.carried, self.end, self.inner + self.carried_inner
        return Outcome(self.probe, self.lanes, self.state, self.where, *times, self.flags)

    def _record(self, outcome: Outcome, element: Any, index: Any, rows: int | None) -> None:
        probe, before = self.probe, now()
        probe.used = True
        m = probe.measure(element, rows)
        # A costly element that the budget has timed says nothing of those that it leaves out.
        self.sizing = now() - before - (probe.sampled.timed_seconds if probe.sampled else 0.0)
        for lane in self.lanes:
            if lane.fresh and probe.sampled:
                lane.count("budgeted", 1)
            lane.fresh = False
            if not self.flags:
                lane.seen, lane.spent = lane.seen + 1, lane.spent + outcome.end - outcome.start
        outcome.record(m, element, index)

    def abort(self, error: BaseException | None, ended: bool = False, argument: Any = None) -> None:
        """The call gave no element: it failed, or its stream `ended`."""
        if not self.is_open or self.end or not self.start:
            return  # The error or interrupt came in our own code, and not in the stage's.
        self.stop()
        self._outcome().record_nothing(error, ended, self.index, argument)

    def close(self) -> None:
        """Leave the stage. Can be run again if it is interrupted."""
        if not self.is_open:
            return self._resume_trace()
        state = self.state
        for _, slot in self.slots:
            slot.began[0] = 0.0
        if trace := self.trace:
            self._end_trace(trace)
        if self.end:
            self._promote()
        total = now() - self.entered  # The caller's self time leaves out our measuring too.
        if self.suspends:
            self._close_among_tasks()
        elif self.probe.kind != Kind.SPAN or state.context is self.context:
            state.context, state.starting = self.outer, self.was_starting
            while state.starting_lanes and not state.starting:
                state.starting_lanes[-1].flag_startup(False)
                state.starting_lanes.pop()
            state.nested_seconds = self.nested_seconds + (0.0 if self.above else total)
        self.is_open = False
        if self.outermost and self.probe.kind != Kind.SPAN and state.finished is not None:
            state.finished.append(self.probe)
        if self.above:
            self.above.inner += total
        for lane, slot in self.slots:
            if slot is not lane.slot:
                lane.spare.append(slot)
        if self.end:
            spent = total - (self.end - self.start)
            # Among many threads, most of that is a wait for the GIL while the others work.
            in_loop = self.outermost and state.consumer is None
            if min(self.entered_cpu, self.inside_cpu) >= 0 and not in_loop:
                spent = min(spent, cpu_now() - self.entered_cpu - self.inside_cpu + self.added)
            for lane in self.lanes:
                lane.measured(spent)
                if trace:
                    lane.count("tracing_ns", int((total - (self.end - self.start)) * NANO))
        self._resume_trace()

    def _end_trace(self, trace: Trace) -> None:
        trace.end()
        if self.state.trace is trace:
            self.state.trace = None
        self.trace = None
        if self.end and self.timing and self.state is this_thread():
            call = self.probe.handles, self.end - self.start, self.elements
            self.probe.guarded("timing lines", self.timing.add, trace, *call)

    def _resume_trace(self) -> None:
        paused, self.paused = self.paused, None
        if paused and not paused.has_ended:
            self.state.trace = paused
            paused.resume()
            context = self.state.context
            if not paused.is_on and context.origin and context.kind != Kind.SPAN:
                self.state.context = context.origin.sampled()  # The hot path may be taken again.

    def _promote(self) -> None:
        """Let the next calls from here take the hot path, until the lane wants another sample."""
        for lane in self.lanes:
            lane.sampled(self.sizing)
            if self.samples and not self.flags:
                lane.general_calls = self.state.general_calls - self.general_calls
            lane.due |= bool(self.timing and self.timing.is_eager)
        probe, outer = self.probe, self.outer
        if len(self.lanes) != 1 or self.suspends or (probe.kind == Kind.SPAN and self.was_starting):
            return
        lane = self.lanes[0]
        if outer.tag == probe.tag or ((lane.due or self.flags) and not self.was_starting):
            return
        if self.was_starting and not lane.starting:  # A shuffle buffer may take many elements.
            self.state.starting_lanes.append(lane)
            lane.flag_startup(True)
        if outer.lasting and (lane.is_brief or not outer.sampling):
            lane.promote(outer)
        if outer.origin and outer.origin.lasting:  # The caller's next call won't be a sample.
            lane.promote(outer.origin)

    def _close_among_tasks(self) -> None:
        awaiting.discard(self)
        if _suspendable.get() is self:
            _suspendable.set(self.previous)
        if tasks := self.tasks:
            tasks.open.discard(self)
            if not tasks.open and self.state.context is tasks:
                self.state.context = tasks.outer
        self.tasks = self.task = None
