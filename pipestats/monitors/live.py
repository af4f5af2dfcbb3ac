"""A report on a running program: a snapshot, the stacks of what is stuck, and the diagnosis."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pipestats.aggregators import Aggregators, StatsAggregator, readable
from pipestats.diagnosis import Report, diagnose
from pipestats.diagnosis.stalls import SUSPECT, time_limit
from pipestats.notices import check_number
from pipestats.stats import InFlight, Snapshot, StageStats
from pipestats.stats.description import LoopLines
from pipestats.wrap.stacks import stack_of

_MOST_STACKS = 16  # a worker's stack takes some tens of milliseconds to get
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in ', re.MULTILINE)


def report(
    snapshot: Snapshot | Aggregators = None,
    *,
    aggregator: Aggregators = None,
    root: str | None = None,
    stall_after: float | None = None,
) -> Report:
    """Say why the pipeline is slow, where it is stuck and which element was bad.

    It reports on a snapshot (a window, or a saved one), or else on an aggregator as it is now.
    `root` is the stage that the verdict is about. A call counts as stalled after `stall_after`
    seconds; by default, once it has taken a second and far longer than the stage's earlier calls.
    """
    if snapshot is not None and aggregator is not None:
        raise TypeError("report() takes a snapshot or an aggregator, not both")
    if stall_after is not None:
        check_number("stall_after", stall_after)
    if isinstance(snapshot, Snapshot):
        return diagnose(snapshot, root, stall_after)
    live = readable(aggregator if snapshot is None else snapshot)
    return diagnose(live_snapshot(live, stall_after), root, stall_after)


def live_snapshot(aggregator: StatsAggregator, stall_after: float | None = None) -> Snapshot:
    """A snapshot with the stacks of what is stuck."""
    taken = aggregator.snapshot()
    limit = partial(time_limit, taken, stall_after)
    return with_stacks(taken, limit, lambda call: stack_of(call, aggregator))


def with_stacks(
    snapshot: Snapshot, limit: Callable[[InFlight], float], stack: Callable[[InFlight], str | None]
) -> Snapshot:
    """If a call is overdue, add the stacks of all that may be its cause."""
    snapshot = _with_turns(snapshot, limit, stack)
    calls = [call for call in snapshot.in_flight if not call.dead]
    limits = [limit(call) for call in calls if call.seconds >= limit(call)]
    if not limits:
        return snapshot
    old = [call for call in calls if call.seconds >= min(limits) * SUSPECT]
    callers = {(call.owner, call.caller) for call in old}
    innermost = [call for call in old if (call.owner, call.tag) not in callers]
    recursive = [c for c in calls if c.caller == c.tag][-1:]
    stacks = {id(c): c.stack or stack(c) for c in (innermost + recursive)[:_MOST_STACKS]}
    found = (replace(call, stack=stacks.get(id(call))) for call in snapshot.in_flight)
    return replace(snapshot, in_flight=tuple(found))


def _with_turns(
    snapshot: Snapshot, limit: Callable[[InFlight], float], stack: Callable[[InFlight], str | None]
) -> Snapshot:
    """An overdue turn is a call in flight if its thread is still inside the loop."""
    overdue = [turn for turn in snapshot.turns if turn.seconds >= limit(turn)]
    for turn in overdue[:_MOST_STACKS]:
        loop, text = snapshot.get(turn.tag, StageStats()).section(LoopLines), stack(turn)
        if any(loop.has(file, int(line)) for file, line in _FRAME.findall(text or "")):
            calls = (*snapshot.in_flight, replace(turn, stack=text))
            others = tuple(other for other in snapshot.turns if other is not turn)
            snapshot = replace(snapshot, in_flight=calls, turns=others)
    return snapshot
