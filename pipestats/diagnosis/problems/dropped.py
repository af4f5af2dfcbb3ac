"""`dropped`: a stage skips its input after errors, or lets none of it through."""

from __future__ import annotations

from collections.abc import Iterator

from pipestats.diagnosis.problems.problem import Problem
from pipestats.stats import Kind, Snapshot, StageStats
from pipestats.stats.incidents import Incidents
from pipestats.stats.text import plural, printable, quoted

_LEAST_ROWS = 100  # Fewer may all fail a sound filter, or be less than a batch that is left out.
_HANDLED = {"skipped": "skipped what it was reading", "stopped": "stopped reading"}


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    for tag, stage in snapshot.items():
        handled = [one for one in stage.section(Incidents).items if one.kind in _HANDLED]
        for one in handled:
            first, *later = one.sightings
            places = [s.place for s in later if s.key is not None]
            message = (
                f"{quoted(tag)} {_HANDLED[one.kind]} after {plural(one.count, 'error')} "
                f"({printable(one.cause)}), and gave {plural(stage.elements, 'element')}. The "
                f"first was at {first.place}{'; others at ' * bool(places)}{'; '.join(places)}. "
                "Its error handler hides this: mend or remove that data."
            )
            yield Problem.of("dropped", message, tag, one)
        if not handled and (taken := _swallowed(snapshot, tag, stage)) >= _LEAST_ROWS:
            message = f"{quoted(tag)} let none of {taken:,} rows through. Check its condition."
            first_time = min(lane.first for lane in snapshot.lanes if lane.elements)
            yield Problem("dropped", message, tag, count=taken, time=first_time)


def _swallowed(snapshot: Snapshot, tag: str, stage: StageStats) -> int:
    """The rows that went into a stream which has ended without giving any."""
    ended = any(lane.closing_ns and lane.kind == Kind.ITERATOR for lane in stage.lanes)
    if stage.rows or stage.errors or stage.failures or not ended:
        return 0
    # A window may hold only the end of a pass, without the stage's earlier elements.
    if not stage.elements and any(lane.last for lane in stage.lanes):
        return 0
    feeds = {(tag, Kind.ITERATOR)}
    return sum(
        one.rows
        for one in snapshot.values()
        if {(lane.caller, lane.kind) for lane in one.lanes if lane.elements} == feeds
    )
