"""Per-thread state. A finished thread's state goes to its successor, so the store stays small."""

from __future__ import annotations

import itertools
import re
import threading
import weakref
from collections import deque
from typing import Any

from pipestats import process
from pipestats.stats import Kind, Role
from pipestats.store import family

_SPARE_STATES = 32  # Up to this many free states are reserved for threads of the same pool.
_MOST_CONTEXTS = 10_000


class StageContext:
    """A stage as called from one place on one thread. It holds nothing of any store."""

    # fmt: off
    __slots__ = (
        "__weakref__", "_callees", "in_loop", "index", "kind", "lasting", "origin", "sampling",
        "tag", "twin",
    )
    # fmt: on

    def __init__(self, tag: str | None, kind: Kind | None = None, lasting: bool = True) -> None:
        self.tag = tag
        self.kind = kind
        self.lasting = lasting  # whether later calls will come with this same object
        self.in_loop = False  # whether its latest call was made under a running event loop
        self.index = 0  # a function stage's next position
        self._callees: weakref.WeakSet[StageContext] | None = None
        self.sampling = False  # whether it is a twin, which `sampled` makes
        self.twin: StageContext | None = None
        self.origin: StageContext | None = None  # the context that this one is the twin of

    @property
    def callees(self) -> weakref.WeakSet[StageContext]:
        """It is made on first use, since it takes a kilobyte and most stages call no other."""
        owner = self.origin or self
        if owner._callees is None:
            owner._callees = weakref.WeakSet()
        return owner._callees

    def restart_callees(self) -> None:
        """Number from 0 again the calls of each function that this stage calls, at any depth."""
        found = list(self._callees or ())
        for context in found:
            context.index = 0
            found += [callee for callee in context._callees or () if callee not in found]

    def sampled(self) -> StageContext:
        """The context of a call that samples CPU time. The calls it makes read that clock too."""
        if self.twin is None:
            twin = StageContext(self.tag, self.kind, self.lasting)
            twin.origin, twin.sampling, self.twin = self, True, twin
        return self.twin


class ThreadState:
    """What the stages on one thread share."""

    # fmt: off
    __slots__ = (
        "__weakref__", "_contexts", "_lanes", "abandoned", "consumer", "context", "delivery",
        "failed_batch", "failure", "finished", "general_calls", "generation", "id", "idle_seconds",
        "item", "mark", "nested_seconds", "pool", "role", "root", "spans", "starting",
        "starting_lanes", "starved", "thread", "trace", "turn", "worker",
    )
    # fmt: on

    def __init__(self, pool: str) -> None:
        self.pool = pool
        self.id = f"{pool}#{next(_numbers.setdefault(pool, itertools.count()))}"
        self.root = StageContext(None)
        # It is no set, since another thread couldn't read one while this thread adds to it.
        self._lanes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.generation = 0
        self._occupy()

    def _occupy(self) -> None:
        self.context = self.root  # the innermost open stage
        # These are running totals, so that a call can tell how much of each passed inside it.
        self.nested_seconds = self.idle_seconds = 0.0
        self.general_calls = 0
        # At the latest sample: the clock, the two CPU clocks, and the time waited for a core.
        self.mark: tuple[float, float, float, float | None] = (0.0, 0.0, 0.0, None)
        self.starved = 0.0  # seconds without a core that no history holds yet
        self.starting = False  # inside the outermost stage's first element
        self.starting_lanes: list[Any] = []  # These take the hot path meanwhile.
        self.abandoned = False
        self.item: Any = None  # the open call into a map-style dataset
        self.delivery: Any = None  # the call that a user's `record` is being told about
        self.failure: tuple[object, str, float] = None, "", 0.0  # its latest error, stage and time
        self.failed_batch: Any = None  # the batch that a loader last failed to give
        self.trace: Any = None  # It times the lines of the innermost open call.
        self.turn: Any = None  # the open run of a loop's body, if an adapter times it
        self.spans: list[Any] = []
        self.finished: deque[Any] | None = None  # A Run collects outermost calls' probes here.
        self._contexts: dict[tuple[str, str, str | None], StageContext] = {}
        self.generation += 1
        thread = threading.current_thread()
        main = thread is threading.main_thread()
        self.consumer: str | None = _process_consumer if main else None
        leads = process.is_main_process() or family.is_spawned_rank()
        name = "main" if leads and process.loader_worker() is None else process.process_name()
        self.worker = name if main else f"{name}/{thread.name}".removeprefix("main/")
        self.role = Role.MAIN if main and leads else Role.OTHER
        if main and process.loader_worker() is not None:
            self.role = Role.LOADER
        self.thread = threading.get_native_id()
        for lane in self.lanes():
            lane.demote()

    @property
    def open_stage(self) -> str | None:
        """The innermost one, unless that is a span. Otherwise the one that the thread works for."""
        return (self.context.kind != Kind.SPAN and self.context.tag) or self.consumer

    def abandon(self, abandoned: bool) -> None:
        """While nobody waits for the thread, its calls aren't stalls. Finalizers may call this."""
        self.abandoned = abandoned
        for lane in self.lanes():
            lane.abandoned[0] = abandoned

    def skip(self, start: float, end: float) -> None:
        """Leave a time between epochs, or in an eval, out of the consumer's time in each stage."""
        for lane in self.lanes():
            if not lane.nested:
                lane.skip(start, end)

    def add_lane(self, lane: object) -> None:
        self._lanes[id(lane)] = lane

    def lanes(self) -> list[Any]:
        return [lane for reference in self._lanes.valuerefs() if (lane := reference())]

    def context_without_lane(self, tag: str, kind: Kind, caller: str | None) -> StageContext:
        """A context for a stage with no lane, which records only into a user's own aggregator."""
        if len(self._contexts) > _MOST_CONTEXTS:
            self._contexts.clear()
        key = tag, kind, caller
        if key not in self._contexts:
            self._contexts[key] = StageContext(tag, kind, lasting=False)
        return self._contexts[key]


class _Lease:
    """Lives in the thread's local storage, and frees the state when the thread ends."""

    def __init__(self, state: ThreadState) -> None:
        self.state, self.free = state, _free

    def __del__(self) -> None:
        self.free.append(self.state)


thread_local = threading.local()
_free: list[ThreadState] = []
_numbers: dict[str, itertools.count[int]] = {}
_process_consumer: str | None = None


def pool_of(name: str) -> str:
    """A name without the numbers that tell one pool's members apart."""
    return re.sub(r"\d+", "", name)[:100]


def this_thread() -> ThreadState:
    try:
        state: ThreadState = thread_local.state
    except AttributeError:
        state = _take_state()
        thread_local.lease, thread_local.state = _Lease(state), state
    return state


def _take_state() -> ThreadState:
    thread = threading.current_thread()
    pool = "main" if thread is threading.main_thread() else pool_of(thread.name)
    spare = list(_free)
    # The latest is taken, so that threads which follow each other count as one worker.
    fitting = [state for state in reversed(spare) if state.pool == pool]
    for state in fitting or (spare if len(spare) > _SPARE_STATES and pool != "main" else ()):
        try:
            _free.remove(state)
        except ValueError:  # Another thread took it first.
            continue
        state.pool = pool
        state._occupy()
        return state
    return ThreadState(pool)


def open_stage() -> str | None:
    """The stage that a process started now would work for."""
    return getattr(getattr(thread_local, "state", None), "open_stage", None)


def work_for(consumer: str | None) -> None:
    global _process_consumer
    _process_consumer = consumer


@process.after_fork
def _after_fork() -> None:
    global _free
    work_for(open_stage())
    vars(thread_local).clear()
    _free = []
    _numbers.clear()
