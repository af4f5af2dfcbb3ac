"""The verdict on a loop whose backlog is known."""

from __future__ import annotations

from dataclasses import dataclass

from pipestats.diagnosis import absences, services
from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.speed.handlers import handler_of
from pipestats.diagnosis.speed.pace import INPUT_BOUND, Pace
from pipestats.stats import Kind, Snapshot
from pipestats.stats.backlog import Backlog
from pipestats.stats.text import count, duration, percent, quoted

_SETTLED_SECONDS = 1.0  # A queue that has been empty or not for this long says how things are now.
_MOSTLY = 0.5  # Receiving is blamed if it has lately had this share of the time.
_MANY_PASSES = 20  # Fewer may be consumers that have each had one message so far.
_RECENT_SECONDS = 60.0  # A mean over a longer time than this may not be how things are now.
_DIFFERENT = 0.1  # The recent utilization is told apart if it differs by this much.


@dataclass
class _Queue:
    """What the readings and the times say of a queue and its consumers."""

    snapshot: Snapshot
    name: str  # the stage with the backlog
    tag: str  # the stream that the consumers read

    def __post_init__(self) -> None:
        self.readings = services.readings(self.snapshot, self.name)
        self.since, end = services.waiting_since(self.readings), self.snapshot.end
        self.is_piled_up = self.since is not None and end - self.since >= _SETTLED_SECONDS
        self.busy = services.utilization(self.snapshot, self.tag)
        self.often_waits = 1 - self.busy >= INPUT_BOUND
        start = max(end - _RECENT_SECONDS, (self.is_piled_up and self.since) or 0.0)
        self.recent = services.recent_utilization(self.snapshot, self.tag, start)

    @property
    def rests(self) -> bool:
        waits = [c.seconds for c in self.snapshot.in_flight if c.tag == self.tag and not c.dead]
        return self.since is None and min(waits, default=0.0) >= _SETTLED_SECONDS

    @property
    def receives_slowly(self) -> bool:
        """Whether the consumers often wait although work does."""
        if not self.often_waits:
            return False
        least = services.emptiest(self.snapshot, self.name)
        if self.is_piled_up and self.recent:  # Then only the time since the pile began counts.
            if 1 - self.recent[0] < INPUT_BOUND:
                return False
            if self.recent[0] < _MOSTLY and services.waiting_since(least) is not None:
                return True
        return not services.was_empty(self.snapshot, self.tag, least, 1 - self.busy)


def with_backlog(snapshot: Snapshot, root: str | None, pace: Pace) -> Pace:
    """`pace` is the verdict that the times alone give."""
    if not (path := services.queue_of(snapshot, root)):
        return (root is None and _abandoned(snapshot)) or pace
    # Behind prefetch(), the thread that reads the queue is not the one that handles the work.
    ahead = [one for one in path if any(a.kind == Kind.PREFETCH for a in snapshot[one].lanes)]
    queue = _Queue(snapshot, path[0], ahead[-1] if ahead else path[0])
    load, is_slow = _load(snapshot, queue.tag, queue.busy, queue.recent), queue.receives_slowly
    away = services.unread_seconds(snapshot, queue.tag) or 0.0
    if away >= _SETTLED_SECONDS and absences.has_died(snapshot, queue.tag):
        return _unread(queue.tag, away)
    # Consumers that have long been away may be at work, or may have left.
    if is_away := away >= max(_SETTLED_SECONDS, services.UNSEEN * _covered(snapshot, queue.tag)):
        if not queue.is_piled_up:
            return _unread(queue.tag, away)
        load, is_slow = f"was last read {duration(away)} ago", False
    if queue.rests or (queue.often_waits and not is_slow and not queue.is_piled_up):
        return Pace("idle", f"{quoted(queue.name)} waits for work to arrive; {load}")
    waiting = f"{count(round(queue.readings[-1][1]))} waiting"
    if is_slow and pace.verdict == "input-bound":
        pace.headline += f", with {waiting}"
    # If no work waits, the times of the stages in between say all that there is.
    if is_slow or (len(path) > 1 and queue.since is None):
        return pace
    handler, advice = handler_of(snapshot, queue.tag, queue.since is not None)
    if is_away and any(lane.task for lane in snapshot[queue.tag].lanes):
        handler, advice = None, []  # What has run on their thread since may be other tasks' work.
    return Pace(
        "consumer-bound",
        f"{quoted(queue.name)} has {waiting}, and {load}",
        advice,
        wait_fraction=None if queue.often_waits else pace.wait_fraction,
        max_speedup=pace.max_speedup if pace.verdict == "consumer-bound" else None,
        loop_bottleneck=handler,
    )


def _abandoned(snapshot: Snapshot) -> Pace | None:
    """A queue whose loop has ended has no readings, and is no loop's root."""
    tags = {tag for tag, stage in snapshot.items() if Backlog.name in stage.sections}
    if not tags or any(call.tag in tags and not call.dead for call in snapshot.in_flight):
        return None
    last, tag = max(((a.last, a.tag) for t in tags for a in snapshot[t].lanes), default=(0.0, ""))
    if not last or snapshot.end - last < _SETTLED_SECONDS:
        return None
    return _unread(tag, snapshot.end - last)


def _covered(snapshot: Snapshot, tag: str) -> float:
    """The seconds that the utilization covers, which leave out the start-up before any read."""
    first = min((lane.first for lane in snapshot[tag].lanes if lane.elements), default=0.0)
    return snapshot.end - max(first, snapshot.start)


def _unread(tag: str, seconds: float) -> Pace:
    return Pace("unknown", f"nothing has been taken from {quoted(tag)} for {duration(seconds)}")


def _load(snapshot: Snapshot, tag: str, busy: float, recent: tuple[float, float] | None) -> str:
    lanes = [lane for lane in snapshot[tag].lanes if lane.elements]
    if figures.passes(lanes) > max(figures.elements(lanes) / 2, _MANY_PASSES):
        return "each message is a pass of its own, so the time between them isn't measured"
    several = len({lane.owner for lane in lanes}) > 1 or any(lane.task for lane in lanes)
    who, now, then = ("consumers", "are", "were") if several else ("consumer", "is", "was")
    differs = not recent or abs(recent[0] - busy) >= _DIFFERENT
    if _covered(snapshot, tag) <= _RECENT_SECONDS or not differs:
        return f"its {who} {now} busy {percent(busy)} of the time"
    lately = f"{percent(recent[0])} of the last {duration(recent[1])}, and " if recent else ""
    return f"its {who} {then} busy {lately}{percent(busy)} of the whole run"
