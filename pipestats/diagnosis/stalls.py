"""Which of the calls in flight are stuck, and which of those is the cause."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis import services
from pipestats.diagnosis.absences import IN_LIBRARY, Absence, absences
from pipestats.diagnosis.graph import by_host
from pipestats.stats import InFlight, Kind, Role, Snapshot, StageStats, Worker, text
from pipestats.stats.description import LoopLines
from pipestats.stats.values import LOOP_BLOCKED

LEAST_SECONDS, _MOST_SECONDS = 1.0, 60.0  # The limit that is worked out lies between these.
_LEAST_ABSENCE = 10.0  # A healthy consumer may flush or retry for seconds now and then.
_TIMES_MEDIAN, _TIMES_LONGEST = 10, 2  # A stuck call is this much longer than earlier ones.
SUSPECT = 0.5  # An overdue call may be waiting for any call older than this share of its limit.
_MOST_FANOUT = 2  # A consumer yields at most this many elements for each that it receives.
_FEW_TAKEN = 3  # That ratio isn't checked until the consumer has yielded this many.

_PUTS = re.compile(IN_LIBRARY + r"put\b")
_GETS = re.compile(IN_LIBRARY + r"get\b")
_RECEIVES = re.compile(IN_LIBRARY + r"(?:get|next|result|recv|as_completed)\b")


@dataclass(frozen=True)
class Stall:
    """The innermost stage that is blocked, or in which a worker died."""

    tag: str
    worker: str
    index: int | None
    seconds: float  # since the call began
    stack: str | None = None  # innermost call last; None where it can't be had
    dead: bool = False
    key: str | None = None  # the file that the dataset lists at `index`

    @classmethod
    def of(cls, call: InFlight) -> Stall:
        place = call.tag, call.worker, call.index, call.seconds, call.stack
        if isinstance(call, Absence):
            return Unread(*place, dead=bool(call.error), sentence=f"the {call}")
        return cls(*place, call.dead, call.key)

    def __str__(self) -> str:
        tag, worker = text.quoted(self.tag), text.printable(self.worker)
        element = "an element" if self.index is None else f"element {self.index}"
        element += f", {text.printable(self.key)}" if self.key else ""
        age = text.duration(self.seconds)
        if self.dead:
            return f"{worker} died inside {tag}, at {element} (begun {age} ago)"
        return f"{tag} has been blocked for {age} at {element} ({worker})"


@dataclass(frozen=True)
class Unread(Stall):
    """The loop over a stream with a backlog hangs in code that is no stage, or has died."""

    sentence: str = ""

    def __str__(self) -> str:
        return self.sentence


def queue_hint(snapshot: Snapshot, call: InFlight) -> str | None:
    """For a stuck call that may only be waiting for work."""
    lanes = snapshot.get(call.tag, StageStats()).lanes
    fed = any(lane.consumer == call.tag for lane in snapshot.lanes)
    plain = all(lane.kind == Kind.ITERATOR for lane in lanes) and not fed
    if plain and _GETS.search(call.stack or "") and not services.readings(snapshot, call.tag):
        return (
            f"{text.quoted(call.tag)} waits on a queue. If that is only empty, give watch() "
            "backlog=queue.qsize, and such a wait counts as idle."
        )
    return None


def time_limit(snapshot: Snapshot, given: float | None, call: InFlight) -> float:
    """The seconds after which a call is stuck: `given`, or far more than any before it took."""
    if given:
        return given
    stage = snapshot.get(call.tag)
    # The user hasn't made a loop's body a stage, and it may take hours by design.
    if isinstance(call, Absence):
        if not call.turns:
            return _LEAST_ABSENCE if call.error else math.inf
        return max(_far_beyond(*call.turns, math.inf), _LEAST_ABSENCE)
    if not stage or not stage.elements:
        return math.inf if call in snapshot.turns else LEAST_SECONDS
    most = math.inf if LoopLines.name in stage.sections else _MOST_SECONDS
    latency = stage.latency_seconds
    return _far_beyond(latency.quantile(0.5), latency.max, most)


def _far_beyond(median: float, longest: float, most: float) -> float:
    return min(max(LEAST_SECONDS, _TIMES_MEDIAN * median, _TIMES_LONGEST * longest), most)


def reported(snapshot: Snapshot, stall_after: float | None) -> list[InFlight]:
    """The calls that a report names as stalls."""
    limit = partial(time_limit, snapshot, stall_after)
    found, waiting = stuck(snapshot, limit)
    # If an overdue call waits for one that isn't overdue yet, report the one that it waits for.
    if waiting and all(call.dead for call in found):
        least = min(map(limit, waiting)) * SUSPECT
        return stuck(snapshot, lambda call: min(limit(call), least))[0]
    return found


def stuck(
    snapshot: Snapshot, limit: Callable[[InFlight], float]
) -> tuple[list[InFlight], list[InFlight]]:
    """The overdue calls that are causes, deaths first, and those that only wait for another."""
    causes, waiting = _stuck_calls(snapshot, limit)
    if not waiting and all(call.dead for call in causes):  # A consumer may wait for a stuck stage.
        absent = overdue_absences(snapshot, limit)
        causes += [one for one in absent if one.error or not _PUTS.search(one.stack or "")]
    return causes, waiting


def overdue_absences(snapshot: Snapshot, limit: Callable[[InFlight], float]) -> list[Absence]:
    return [one for one in absences(snapshot) if one.waited >= limit(one)]


def _stuck_calls(
    snapshot: Snapshot, limit: Callable[[InFlight], float]
) -> tuple[list[InFlight], list[InFlight]]:
    calls = _with_dataset_indices(snapshot)
    dead = [call for call in calls if call.dead]
    causes = [call for call in dead if not any(_inside(other, call) for other in dead)]
    overdue = [call for call in calls if not call.dead and call.seconds >= limit(call)]
    if not overdue:
        return causes, []
    graphs = by_host(snapshot.lanes, snapshot.run.root).values()
    pools = [pool for graph in graphs for pool in graph.pools if pool.consumer]
    feeds = {(lane.tag, pool.consumer) for pool in pools for lane in pool.outermost}
    loops = {lane.owner for graph in graphs for lane in graph.roots if lane.elements}
    roots = {graph.root for graph in graphs}
    loop_is_fine = bool(loops) and not any(call.owner in loops for call in overdue)
    # A call that began a little later is waited for until it passes its own limit.
    by_age = sorted(calls, key=lambda call: call.seconds)
    oldest = {(c.tag, c.owner, c.caller, c.consumer): c for c in by_age}
    suspects = [call for call in oldest.values() if not call.dead]
    waiting = []
    for call in sorted(overdue, key=lambda call: -call.seconds):
        others = [other for other in suspects if other.seconds >= limit(call) * SUSPECT]
        if any(_inside(other, call) or _behind(snapshot, other, call, feeds) for other in others):
            waiting.append(call)
        elif services.waits_for_work(snapshot, call, limit(call)):
            continue
        elif not _is_idle(snapshot, call, limit(call), loop_is_fine, roots):
            causes.append(call)
    return causes, waiting


def _with_dataset_indices(snapshot: Snapshot) -> list[InFlight]:
    """A function inside a dataset's `__getitem__` takes the dataset's index, as in a finding."""
    kinds = {(lane.owner, lane.tag, lane.kind) for lane in snapshot.lanes}
    items: dict[tuple[Worker, bool], InFlight] = {}
    calls = []
    for call in sorted(snapshot.in_flight, key=lambda c: (c.started, c.caller is not None)):
        item = items.get((call.owner, call.dead))
        if (call.owner, call.tag, Kind.ITEM) in kinds:
            items[call.owner, call.dead] = call
        elif item and item.index is not None and (call.owner, call.tag, Kind.CALL) in kinds:
            call = replace(call, index=item.index, key=item.key)
        calls.append(call)
    return calls


def _inside(inner: InFlight, outer: InFlight) -> bool:
    nested = inner.owner == outer.owner and outer.tag in (inner.caller, inner.consumer)
    tied = inner.started == outer.started and inner.tag != outer.tag
    return nested and (inner.started > outer.started or tied)


def _behind(
    snapshot: Snapshot, producer: InFlight, consumer: InFlight, feeds: set[tuple[str, str | None]]
) -> bool:
    if producer.tag == consumer.tag:
        return False
    if producer.consumer == consumer.tag or (producer.tag, consumer.tag) in feeds:
        return True
    # Where the times are too few or too dense, the stacks tell which of two waits for the other.
    receives = _RECEIVES.search(consumer.stack or "") and not _RECEIVES.search(producer.stack or "")
    made, taken = (snapshot.get(c.tag, StageStats()).elements for c in (producer, consumer))
    fits = taken < _FEW_TAKEN or _MOST_FANOUT * made >= taken
    return fits and bool(receives) and producer.caller is None and producer.consumer is None


def _is_idle(
    snapshot: Snapshot, call: InFlight, limit: float, loop_is_fine: bool, roots: set[str | None]
) -> bool:
    """Whether it only waits on a queue, or encloses a loop whose own stages would show a stall."""
    if _PUTS.search(call.stack or "") or (loop_is_fine and _RECEIVES.search(call.stack or "")):
        return True
    lanes = [lane for lane in snapshot.lanes if lane.owner == call.owner]
    consumed = {a.tag for a in lanes if a.tag in roots and a.task and a.kind in figures.STREAMS}
    if LOOP_BLOCKED in (call.stack or "") and consumed - {c.tag for c in snapshot.in_flight}:
        return True  # The consumer's step is what blocks the event loop.
    kinds = {lane.kind for lane in lanes if lane.tag == call.tag}
    inside = [lane for lane in lanes if lane.tag != call.tag and lane.last >= call.started]
    if any(lane.task and lane.elements for lane in lanes if lane.tag == call.tag) and not any(
        lane.caller == call.tag for lane in inside
    ):
        inside = []  # Tasks share a thread, so what has moved since is another task's work.
    moving = [lane for lane in inside if snapshot.end - lane.last < limit]
    if Kind.SPAN not in kinds:
        # Reads from a stream are progress. Calls of a function are too, unless a stream's own call
        # has started and has not returned: then they may be retries.
        wanted = {a.tag for a in lanes if a.kind not in (Kind.CALL, Kind.SPAN)}
        pending = any(
            c.owner == call.owner and c.tag in wanted and c.started <= call.started
            for c in snapshot.in_flight
        )
        return Kind.CALL in kinds and any(a.tag in wanted or not pending for a in moving)
    # Without its stack, another process's span may as well be waiting on a queue.
    unknown = call.stack is None and call.owner.role != Role.MAIN and loop_is_fine
    return bool(moving) or unknown or any(lane.kind in figures.STREAMS for lane in inside)
