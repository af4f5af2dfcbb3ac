"""The verdict on a loop whose backlog is known."""

from __future__ import annotations

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis import services
from pipestats.diagnosis.speed.pace import INPUT_BOUND, Pace
from pipestats.stats import Kind, Snapshot
from pipestats.stats.backlog import Backlog
from pipestats.stats.text import count, duration, percent, quoted

_SETTLED_SECONDS = 1.0  # A queue that has been empty or not for this long says how things are now.
_MOSTLY = 0.5  # A handler is named, or receiving blamed, if it has this share of the time.
_NEARLY_ALL = 0.95  # A larger share goes without saying.
_MANY_PASSES = 20  # Fewer may be consumers that have each had one message so far.
_RECENT_SECONDS = 60.0  # A mean over a longer time than this may not be how things are now.
_DIFFERENT = 0.1  # The recent utilization is told apart if it differs by this much.


def with_backlog(snapshot: Snapshot, root: str | None, pace: Pace) -> Pace:
    """`pace` is the verdict that the times alone give."""
    if not (path := services.queue_of(snapshot, root)):
        return (root is None and _abandoned(snapshot)) or pace
    found, least = services.readings(snapshot, path[0]), services.emptiest(snapshot, path[0])
    # Behind prefetch(), the thread that reads the queue is not the one that handles the work.
    ahead = [one for one in path if any(a.kind == Kind.PREFETCH for a in snapshot[one].lanes)]
    tag = ahead[-1] if ahead else path[0]
    busy, since = services.utilization(snapshot, tag), services.waiting_since(found)
    waits = [c.seconds for c in snapshot.in_flight if c.tag == tag and not c.dead]
    rests = since is None and bool(waits) and min(waits) >= _SETTLED_SECONDS
    piled_up = since is not None and snapshot.end - since >= _SETTLED_SECONDS
    often_waits = 1 - busy >= INPUT_BOUND
    explained = services.was_empty(snapshot, tag, least, 1 - busy)
    start = max(snapshot.end - _RECENT_SECONDS, (piled_up and since) or 0.0)
    recent = services.recent_utilization(snapshot, tag, start)
    load = _load(snapshot, tag, busy, recent)
    # An earlier lack of work doesn't explain waits since the work piled up.
    all_have_work = piled_up and services.waiting_since(least) is not None
    explained &= not (all_have_work and recent and recent[0] < _MOSTLY)
    # Nor do earlier waits show that receiving is slow now.
    explained |= bool(piled_up and recent and 1 - recent[0] < INPUT_BOUND)
    away = services.unread_seconds(snapshot, tag) or 0.0
    # Consumers that have long been away may be at work, or may have left.
    if away >= max(_SETTLED_SECONDS, services.UNSEEN * snapshot.seconds):
        if not piled_up:
            return _unread(tag, away)
        load, explained = f"was last read {duration(away)} ago", True
    if rests or (often_waits and explained and not piled_up):
        return Pace("idle", f"{quoted(path[0])} waits for work to arrive; {load}")
    waiting = f"{count(round(found[-1][1]))} waiting"
    if often_waits and not explained:  # Work waits, and so does the loop: receiving is slow.
        if pace.verdict == "input-bound":
            pace.headline += f", with {waiting}"
        return pace
    if len(path) > 1 and since is None:  # No work waits, so the times say all that there is.
        return pace
    handler, advice = _handler(snapshot, tag, since is not None)
    headline = f"{quoted(path[0])} has {waiting}, and {load}"
    gain = pace.max_speedup if pace.verdict == "consumer-bound" else None
    return Pace(
        "consumer-bound",
        headline,
        advice,
        None if often_waits else pace.wait_fraction,
        None,
        gain,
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


def _unread(tag: str, seconds: float) -> Pace:
    return Pace("unknown", f"nothing has been taken from {quoted(tag)} for {duration(seconds)}")


def _handler(snapshot: Snapshot, tag: str, is_behind: bool) -> tuple[str | None, list[str]]:
    """The stage that most of the consumers' time goes into, if there is one, and the advice."""
    times = services.handlers(snapshot, tag)
    staged = sum(times.values())
    whole = max(services.handling(snapshot, tag), staged) or 1
    handler = max(times, key=times.__getitem__, default=None)
    if handler and (share := times[handler] / whole) >= _MOSTLY:
        part = "The" if share > _NEARLY_ALL else f"{percent(share)} of the"
        cure = ": make it quicker, or add consumers" if is_behind else ""
        return handler, [f"{part} handling is in {quoted(handler)}{cure}."]
    if not times:
        return None, ["To see where their time goes, make stages of the handlers with stage()."]
    rest = f"{percent(1 - staged / whole)} of the handling is in no stage: wrap it with span()."
    return None, [rest] if staged < _MOSTLY * whole else []


def _load(snapshot: Snapshot, tag: str, busy: float, recent: tuple[float, float] | None) -> str:
    lanes = [lane for lane in snapshot[tag].lanes if lane.elements]
    if figures.passes(lanes) > max(figures.elements(lanes) / 2, _MANY_PASSES):
        return "each message is a pass of its own, so the time between them isn't measured"
    several = len({lane.owner for lane in lanes}) > 1 or any(lane.task for lane in lanes)
    who, now, then = ("consumers", "are", "were") if several else ("consumer", "is", "was")
    differs = not recent or abs(recent[0] - busy) >= _DIFFERENT
    if snapshot.seconds <= _RECENT_SECONDS or not differs:
        return f"its {who} {now} busy {percent(busy)} of the time"
    lately = f"{percent(recent[0])} of the last {duration(recent[1])}, and " if recent else ""
    return f"its {who} {then} busy {lately}{percent(busy)} of the whole run"
