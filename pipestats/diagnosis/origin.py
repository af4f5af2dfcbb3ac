"""Where a NaN or Inf first appears, in pipeline order."""

from __future__ import annotations

from collections.abc import Collection

from pipestats.diagnosis.graph import Graph
from pipestats.diagnosis.lanes import STREAMS, by_tag, grouped
from pipestats.stats import Finding, Lane, Snapshot


def _predecessors(snapshot: Snapshot) -> dict[str, list[str]]:
    """For each stage, those that its input passed through just before, nearest first."""
    before: dict[str, list[str]] = {tag: [] for tag in snapshot}
    for lanes in grouped(snapshot.lanes, lambda lane: lane.host).values():
        graph = Graph(lanes)
        for tag, own in by_tag(graph.lanes).items():
            before[tag] += reversed(_in_order(graph.upstream(own)))
        # Of the stages that run one after another in one place, each may feed a later function.
        for row in grouped(graph.lanes, lambda lane: (lane.seat, lane.caller)).values():
            order = _in_order(row)
            for lane in row:
                if lane.kind not in STREAMS:
                    before[lane.tag] += reversed(order[: order.index(lane.tag)])
    return before


def _in_order(lanes: list[Lane]) -> list[str]:
    return list(by_tag(sorted(lanes, key=lambda lane: lane.first or float("inf"))))


def _ancestors(tag: str, before: dict[str, list[str]]) -> list[str]:
    found = [tag]
    for known in found:
        found += [other for other in dict.fromkeys(before.get(known, ())) if other not in found]
    return found[1:]


def nonfinite_origin(snapshot: Snapshot, tags: Collection[str] | None = None) -> Finding | None:
    """The first finding of the most upstream stage that has one."""
    findings = {
        tag: stage.first_nonfinite
        for tag, stage in snapshot.items()
        if stage.first_nonfinite and (tags is None or tag in tags)
    }
    if len(findings) < 2:
        return next(iter(findings.values()), None)
    before = _predecessors(snapshot)

    def rank(tag: str) -> tuple[int, float]:
        return sum(other in findings for other in _ancestors(tag, before)), findings[tag].time

    return findings[min(findings, key=rank)]


def stage_before(snapshot: Snapshot, tag: str) -> tuple[str | None, str | None]:
    """The nearest stage upstream that scans, and the nearest that doesn't if it comes first."""
    unscanned = None
    for other in _ancestors(tag, _predecessors(snapshot)):
        if snapshot[other].scans:
            return other, unscanned
        if any(lane.kind != "span" for lane in snapshot[other].lanes):
            unscanned = unscanned or other
    return None, unscanned
