"""The verdict on a loop whose backlog is known."""

from __future__ import annotations

from pipestats.diagnosis import services
from pipestats.diagnosis.speed.pace import INPUT_BOUND, Pace
from pipestats.stats import Kind, Snapshot
from pipestats.stats.text import count, duration, percent, quoted

_SETTLED_SECONDS = 1.0  # A queue that has been empty or not for this long says how things are now.
_MOSTLY = 0.5  # A handler is named, or receiving blamed, if it has this share of the time.
_RECENT_SECONDS = 60.0  # A mean over a longer time than this may not be how things are now.
_DIFFERENT = 0.1  # The recent utilization is told apart if it differs by this much.


def with_backlog(snapshot: Snapshot, root: str | None, pace: Pace) -> Pace:
    """`pace` is the verdict that the times alone give."""
    if not (path := services.queue_of(snapshot, root)):
        return pace
    found = services.readings(snapshot, path[0])
    # Behind prefetch(), the thread that reads the queue is not the one that handles the work.
    ahead = [one for one in path if any(a.kind == Kind.PREFETCH for a in snapshot[one].lanes)]
    tag = ahead[-1] if ahead else path[0]
    busy, since = services.utilization(snapshot, tag), services.waiting_since(found)
    waits = [c.seconds for c in snapshot.in_flight if c.tag == tag and not c.dead]
    rests = since is None and bool(waits) and min(waits) >= _SETTLED_SECONDS
    piled_up = since is not None and snapshot.end - since >= _SETTLED_SECONDS
    often_waits = 1 - busy >= INPUT_BOUND
    explained = services.was_empty(snapshot, tag, found, 1 - busy)
    start = max(snapshot.end - _RECENT_SECONDS, (piled_up and since) or 0.0)
    recent = services.recent_utilization(snapshot, tag, start)
    load = _load(snapshot, tag, busy, recent)
    # An earlier lack of work doesn't explain waits since the work piled up.
    explained &= not (piled_up and recent and recent[0] < _MOSTLY)
    if rests or (often_waits and explained and not piled_up):
        return Pace("idle", f"{quoted(path[0])} waits for work to arrive; {load}")
    waiting = f"{count(round(found[-1][1]))} waiting"
    if often_waits and not explained:  # Work waits, and so does the loop: receiving is slow.
        if pace.verdict == "input-bound":
            pace.headline += f", with {waiting}"
        return pace
    if len(path) > 1 and since is None:  # No work waits, so the times say all that there is.
        return pace
    times = services.handlers(snapshot, tag)
    handler = max(times, key=times.__getitem__, default=None)
    advice = ["To see where their time goes, make stages of the handlers with stage()."]
    if handler and (share := times[handler] / (sum(times.values()) or 1)) >= _MOSTLY:
        part = "" if len(times) == 1 else f"{percent(share)} of "
        cure = ": make it quicker, or add consumers" if since else ""
        advice = [f"{part}{'the' if part else 'The'} handling is in {quoted(handler)}{cure}."]
    else:
        handler, advice = None, [] if times else advice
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


def _load(snapshot: Snapshot, tag: str, busy: float, recent: tuple[float, float] | None) -> str:
    lanes = [lane for lane in snapshot[tag].lanes if lane.elements]
    several = len({lane.owner for lane in lanes}) > 1 or any(lane.task for lane in lanes)
    who, now, then = ("consumers", "are", "were") if several else ("consumer", "is", "was")
    differs = not recent or abs(recent[0] - busy) >= _DIFFERENT
    if snapshot.seconds <= _RECENT_SECONDS or not differs:
        return f"its {who} {now} busy {percent(busy)} of the time"
    lately = f"{percent(recent[0])} of the last {duration(recent[1])}, and " if recent else ""
    return f"its {who} {then} busy {lately}{percent(busy)} of the whole run"
