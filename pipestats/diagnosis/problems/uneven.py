"""`uneven`: ranks take different numbers of batches, so a collective is left without a partner.

The short rank must have reached the end of its stream. A rank that is behind, has crashed or has
left its loop early has not.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.problems.problem import Problem
from pipestats.diagnosis.stalls import LEAST_SECONDS, Stall
from pipestats.stats import Kind, Lane, Role, Snapshot, text
from pipestats.stats.description import Description
from pipestats.stats.histogram import NANO
from pipestats.stats.incidents import Incidents, LastBatch

_TIMES_STEP = 10  # A step that has taken this many times the mean is stuck.


@dataclass(frozen=True)
class Hang(Stall):
    """A rank that stands still in a step for which another rank has no batch."""

    rank: int | None = None
    cause: str = ""

    def __str__(self) -> str:
        return f"UNEVEN: {self.cause}"


def problems(snapshot: Snapshot) -> Iterator[Problem]:
    if pairs := _pairs(snapshot):
        long, short = max(pairs, key=lambda pair: (bool(pair[0].position), _length(pair[0])))
        step = long.gap_ns / max(long.elements - long.passes, 1) / NANO
        hangs = _has_stood(snapshot, long, max(LEAST_SECONDS, _TIMES_STEP * step))
        crashed = long.position and snapshot.program.section(Incidents).of("crash")
        if hangs or crashed or _may_train(snapshot, long.tag):
            message = _message(snapshot, long, short, hangs)
            yield Problem("uneven", message, long.tag, count=len(pairs), time=short.last)


def _may_train(snapshot: Snapshot, tag: str) -> bool:
    """An adapter also finds the readers of ETL jobs, whose ranks each take a share of any size."""
    stage = snapshot[tag]
    is_found = str(stage.section(Description))
    return bool(not is_found or stage.section(LastBatch).time or any(snapshot.run.steps.values()))


def hangs(snapshot: Snapshot, after: float) -> Iterator[Hang]:
    for long, short in _pairs(snapshot):
        if _has_stood(snapshot, long, after):
            place, seconds = (long.tag, long.worker, long.position - 1), snapshot.end - long.last
            cause = _message(snapshot, long, short, True)
            yield Hang(*place, seconds, rank=long.owner.rank, cause=cause)


def _pairs(snapshot: Snapshot) -> list[tuple[Lane, Lane]]:
    """The lane of each rank that has too many batches, with that of the rank which has fewest."""
    ranks = figures.grouped(_loops(snapshot), lambda lane: lane.owner.rank).values()
    busy = {(call.owner, call.tag) for call in snapshot.in_flight}
    # A rank's longest stream is taken for the one that it trains on.
    mains = sorted((max(own, key=_length) for own in ranks), key=_length)
    ended = [a for a in mains if a.longest_pass and not a.position and (a.owner, a.tag) not in busy]
    pairs: list[tuple[Lane, Lane]] = []
    for own in ranks:
        # One more loader on one rank may shift the numbers in the tags of its others.
        lengths = set(map(_length, own))
        others = (short for short in ended if _length(short) not in lengths)
        found = ((long, short) for short in others for long in own if _exceeds(long, short))
        pairs += filter(None, [next(found, None)])
    return pairs


def _loops(snapshot: Snapshot) -> list[Lane]:
    """The streams that a rank's loop may train on. Other loops need no even shares."""
    steps = {mode for mode, count in snapshot.run.steps.items() if count}
    found = []
    for stage in snapshot.values() if not steps or "train" in steps else ():
        last = stage.section(LastBatch)
        if stage.errors or (last.time and not last.trains):
            continue
        lanes = [
            lane
            for lane in stage.lanes
            if lane.owner.rank is not None
            and lane.owner.role != Role.LOADER
            and lane.kind in figures.STREAMS
            and lane.consumer is None
            and (lane.caller is None or _is_span(snapshot, lane.caller))
        ]
        # A stream that several threads or attempts of a rank have read has no one length there.
        by_rank = figures.grouped(lanes, lambda lane: lane.owner.rank)
        found += [own[0] for own in by_rank.values() if len(own) == 1]
    return found


def _is_span(snapshot: Snapshot, tag: str) -> bool:
    return tag in snapshot and any(lane.kind == Kind.SPAN for lane in snapshot[tag].lanes)


def _length(lane: Lane) -> int:
    return max(lane.longest_pass, lane.position)


def _exceeds(long: Lane, short: Lane) -> bool:
    """Epochs may differ in length, so `short` must have finished the one that shows it.

    Ranks that begin pass after pass until a set step are even, whatever the passes' lengths.
    """
    epochs = long.whole_passes + (long.position > long.longest_pass)
    longer = _length(long) > _length(short) and long.elements > short.elements
    return long.tag == short.tag and longer and epochs <= short.whole_passes


def _has_stood(snapshot: Snapshot, lane: Lane, seconds: float) -> bool:
    reading = any((c.owner, c.tag) == (lane.owner, lane.tag) for c in snapshot.in_flight)
    return bool(lane.position) and not reading and snapshot.end - lane.last >= seconds


def _message(snapshot: Snapshot, long: Lane, short: Lane, hangs: bool) -> str:
    least = "at least " if long.position > long.longest_pass else ""
    evidence = (
        f"{text.quoted(long.tag)} has {least}{_length(long):,} batches in a pass on {long.host}, "
        f"but {_length(short):,} on {short.host}"
    )
    if hangs:
        evidence += (
            f", and {long.host} has taken none for {text.duration(snapshot.end - long.last)}: it "
            f"probably hangs in a collective that {short.host} will not join"
        )
    return (
        f"{evidence}. Ranks that synchronize each step need the same number: use a "
        "DistributedSampler, end each epoch at a fixed step, or run the loop in DDP's join()."
    )
