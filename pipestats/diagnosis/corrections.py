"""Corrections to lanes, for what a writer can't know as it records."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

from pipestats.diagnosis import lanes as figures
from pipestats.diagnosis.lanes import STREAMS, by_owner, by_tag, grouped
from pipestats.stats import Lane, Role, Worker
from pipestats.stats.histogram import NANO

_FEW_ELEMENTS = 2  # A lane needs more elements than this to have a usual pace.
_REST_STEPS = 3  # A gap longer than this many steps is a rest between loops.
_PASS_RATIO = 2  # An inner loop's passes match the outer loop's elements to within this factor.
_FEW_PASSES = 2  # A stream must be opened more often than this to be an inner loop.
_SIDE_BY_SIDE = 0.5  # Workers that do this share of their work at the same time don't take turns.


def in_window(lane: Lane, start: float) -> Lane:
    """The lane in a window that begins at `start`, less any long rest before its first element."""
    if not lane.first < start < lane.last:
        return lane
    whole = len(lane.timeline) == lane.elements > 0
    lane = replace(lane, first=float(lane.timeline[0, 1]) if whole else start)
    inside = max(int((lane.last - start) * NANO) - lane.covered_ns, 0)
    rest, step = lane.gap_ns - inside, (inside + lane.covered_ns) / max(lane.elements, 1)
    if lane.elements > _FEW_ELEMENTS and rest > _REST_STEPS * step:
        return figures.recounted(lane, gap_ns=inside)
    return lane


def with_inner_loops_steady(lanes: list[Lane]) -> list[Lane]:
    """A stream that is opened anew for each of another's elements has no start-up of its own."""
    streams = [lane for lane in lanes if lane.kind in STREAMS and lane.caller is None]
    inner = {
        id(lane)
        for worker in by_owner(streams)
        for lane in worker
        if lane.passes > _FEW_PASSES
        and any(
            _PASS_RATIO * outer.passes < lane.passes
            and lane.passes <= outer.elements + 1 <= _PASS_RATIO * lane.passes
            and figures.overlap([lane], [outer]) > 0
            for outer in worker
        )
    }
    edges = dict.fromkeys(("startup_ns", "startup_self_ns", "startup_elements", "closing_ns"), 0)
    return [figures.recounted(a, **edges) if id(a) in inner else a for a in lanes]


def with_whole_start_ups(lanes: list[Lane], chains: list[list[Lane]]) -> list[Lane]:
    """After the first pass, nested calls take the hot path, which doesn't note their start-up.

    Each chain is a lane and those inside it. What doesn't fit into its steady time was start-up.
    """
    corrected = {}
    for top, *nested in chains:
        noted = sum(lane.startup_self_ns for lane in nested)
        excess = sum(map(figures.steady_self, [top, *nested])) - figures.steady_busy(top)
        factor = min(1 + excess / (noted or 1), top.passes)
        for lane in nested if noted and factor > 1 else ():
            corrected[id(lane)] = figures.recounted(
                lane,
                startup_self_ns=min(int(lane.startup_self_ns * factor), lane.self_ns),
                startup_elements=min(round(lane.startup_elements * factor), lane.elements),
            )
    return [corrected.get(id(lane), lane) for lane in lanes]


def with_successors_joined(lanes: list[Lane]) -> list[Lane]:
    """A loader's worker counts once, though its processes in several epochs had different files.

    That happens where the last epoch's process, or another loader's, was still holding its file.
    """
    # Where several threads or programs read a loader, each has workers of the same names.
    loaders = {tag for tag, own in by_tag(lanes).items() if len({a.owner for a in own}) == 1}
    in_workers = (lane for lane in lanes if lane.owner.role == Role.LOADER)
    first_of: dict[Worker, Worker] = {}
    for namesakes in grouped(in_workers, lambda lane: lane.worker).values():
        distinct: list[list[Lane]] = []
        for own in by_owner(namesakes):
            if first := next((one for one in distinct if _take_turns(one, own, loaders)), None):
                first_of[own[0].owner] = first[0].owner
            else:
                distinct.append(own)
    if not first_of:
        return lanes
    moved = (replace(a, owner=first_of[a.owner]) if a.owner in first_of else a for a in lanes)
    return list(map(_joined, grouped(moved, lambda lane: (lane.tag, lane.identity)).values()))


def _take_turns(one: list[Lane], other: list[Lane], loaders: set[str]) -> bool:
    shared = loaders & {a.consumer for a in one} & {a.consumer for a in other}
    for tag in shared:
        a, b = (figures.at_work(x for x in own if x.consumer == tag) for own in (one, other))
        if figures.common(a, b) > _SIDE_BY_SIDE * min(figures.length(a), figures.length(b)):
            return False
    return bool(shared)


def _joined(parts: list[Lane]) -> Lane:
    """Each part's gaps include the epochs in which another had the turn."""
    if len(parts) == 1:
        return parts[0]
    lane = functools.reduce(operator.add, parts)
    gaps = min(lane.gap_ns, max(int(figures.extent([lane]) * NANO) - lane.covered_ns, 0))
    recent = figures.timeline(parts)
    recent = recent[recent[:, 0] >= figures.whole_from(parts)]
    return replace(figures.recounted(lane, gap_ns=gaps), recent=recent.tobytes())
